"""Per-request LoRAs on a real GPU, with the kernel, compilation and graphs."""

import numpy as np
import pytest
import torch

from testing.engines import create_engine, load_small_model
from tests.support.request_loras import MIXED_LORAS, PACKED_LORAS

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def create_cuda_engine(case, precision, **compute):
    model = load_small_model(case.directory, "cuda:0", precision)
    return create_engine(model, "cuda:0", precision=precision, lora_dir=case.directory, **compute)


@pytest.mark.parametrize(
    ("family", "precision", "max_rmse"),
    [("pixel_unet", "bf16", 4), ("stable_diffusion", "fp32", 0.5), ("flux", "fp32", 0.5)],
)
def test_loras_match_merged_model(get_lora_case, caplog, family, precision, max_rmse):
    case = get_lora_case(family)
    engine = create_cuda_engine(case, precision)
    for batch, fields in ((PACKED_LORAS, {}), (MIXED_LORAS, {}), (PACKED_LORAS, {"width": 24})):
        case.assert_matches_merged(batch, case.run_batch(engine, batch, **fields), max_rmse, **fields)
    assert "Running without" not in caplog.text


def test_deterministic_pixels_do_not_depend_on_other_loras(get_lora_case):
    case = get_lora_case("pixel_unet")
    engine = create_cuda_engine(case, "bf16", deterministic=True)
    for scales, pixels in zip(MIXED_LORAS, case.run_batch(engine, MIXED_LORAS), strict=True):
        assert np.array_equal(case.run_batch(engine, [scales])[0], pixels), scales
