"""The KV cache of Qwen-Image-2.1's references: each is computed once, within the planned memory."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import QwenImage21Transformer2DModel

from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader import memory_estimate
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules.quantized import QuantizedLayer
from testing.engines import create_fixed_profile_engine, get_max_rmse
from testing.tiny_editing_pipelines import shrink_references
from tests.support.editing import MAX_RMSE, OTHER_WIDE, TALL, WIDE, EditingCase
from tests.support.request_loras import run_requests

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning:diffusers")

TEXT_TOKENS, REFERENCE_TOKENS, IMAGE_TOKENS = 128, 8, 12


@pytest.fixture(autouse=True)
def use_small_references(monkeypatch):
    shrink_references(monkeypatch)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return EditingCase("qwen_image21", tmp_path_factory.mktemp("prefill"))


def create_recording_engine(case, **memory):
    """Return an engine, and a list that gets the rows and the image tokens of each call of a block."""
    model, calls = load_model(case.spec), []
    model.memory = model.memory._replace(**memory)
    engine = create_fixed_profile_engine(model, deterministic=bool(memory))
    block = model.network.denoiser.transformer_blocks[0]
    block.register_forward_pre_hook(lambda _, inputs: calls.append((len(inputs[0]), inputs[0].shape[1] - TEXT_TOKENS)))
    return engine, calls


def test_each_reference_is_computed_once_for_all_rows_and_steps(case):
    engine, calls = create_recording_engine(case)
    case.generate([WIDE, TALL], engine, n=2)
    assert calls == [(1, REFERENCE_TOKENS)] * 2 + [(4, IMAGE_TOKENS)] * 3


def test_ten_references_match_diffusers(case):
    references = [WIDE, TALL, OTHER_WIDE] * 3 + [TALL]
    assert get_max_rmse(case.generate(references), case.generate_expected(references)) <= MAX_RMSE


@pytest.mark.parametrize("cached_count", [1, 2])
def test_eviction_changes_no_pixel(case, cached_count):
    """Two requests take turns. With room for one result, each turn computes it again."""
    inputs = ImageInputs(64, 64, references=(np.asarray(WIDE.convert("RGBA")),))
    byte_count = load_model(case.spec).encode_conditioning(Conditioning(), inputs).prefill.byte_count
    engine, calls = create_recording_engine(case, prefill_bytes=cached_count * byte_count)
    expected = [case.generate([image], engine, steps=8) for image in (WIDE, OTHER_WIDE)]
    calls.clear()
    results = run_requests(engine, [case.make_request(engine, [image], steps=8) for image in (WIDE, OTHER_WIDE)])
    assert np.array_equal(results, expected)
    assert (calls.count((1, REFERENCE_TOKENS)) == 2) == (cached_count == 2)


def test_cache_is_freed_with_its_request(case):
    model, caches = load_model(case.spec), []
    engine = create_fixed_profile_engine(model)
    model.network.register_forward_pre_hook(
        lambda _, arguments, inputs: caches.append(weakref.ref(inputs["kv_cache"].untyped_storage())), with_kwargs=True
    )
    gc.disable()  # Gigabytes must not wait for the collection of a reference cycle.
    try:
        case.generate([WIDE], engine)
        assert [cache() for cache in caches] == [None] * 4
    finally:
        gc.enable()


def test_quantized_model_matches_diffusers_with_equal_weights(tmp_path):
    case = EditingCase("qwen_image21", tmp_path)
    model = load_model(replace(case.spec, quantization="fp8"))
    layers = [item for item in model.network.denoiser.named_modules() if isinstance(item[1], QuantizedLayer)]
    assert layers
    for name, layer in layers:
        case.pipeline.transformer.get_submodule(name).weight.data = layer.dequantize()
    actual = case.generate([WIDE, TALL], create_fixed_profile_engine(model))
    assert get_max_rmse(actual, case.generate_expected([WIDE, TALL])) <= MAX_RMSE


def test_plan_has_room_for_a_reference_of_the_native_size(case):
    model = load_model(case.spec)
    inputs = ImageInputs(64, 64, references=(np.asarray(WIDE.convert("RGBA")),))
    native_bytes = model.encode_conditioning(Conditioning(), inputs).prefill.byte_count // REFERENCE_TOKENS * 64**2
    assert memory_estimate.estimate_prefill_bytes(model.network.denoiser, 4) == native_bytes
    assert native_bytes <= model.memory.prefill_bytes < model.memory.device_bytes
    with torch.device("meta"):
        assert memory_estimate.estimate_prefill_bytes(QwenImage21Transformer2DModel(), 2) == 2**31
