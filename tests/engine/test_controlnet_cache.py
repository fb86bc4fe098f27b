"""Reading and caching the ControlNets of requests."""

import gc
import json
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sigmaserve.runners import controlnet
from testing.engines import create_fixed_profile_engine, load_small_model, run_to_completion
from tests.support.controlnets import Control
from tests.support.original_layout import get_unet_key_rules, rename_keys


@pytest.fixture
def case(get_controlnet_case):
    return get_controlnet_case("stable_diffusion")


@pytest.fixture
def engine(case):
    return create_fixed_profile_engine(load_small_model(case.directory))


@pytest.fixture
def reads(monkeypatch):
    """The name of each ControlNet that is read. Reading "bgr" blocks until `reads.release` is set."""

    class Reads(list):
        release = threading.Event()

    def load_controlnet(control, *args, load=controlnet.load_controlnet):
        reads.append(control.name)
        assert control.name != "bgr" or reads.release.wait(120)
        return load(control, *args)

    reads = Reads()
    monkeypatch.setattr(controlnet, "load_controlnet", load_controlnet)
    yield reads
    reads.release.set()


def convert_to_original_layout(module, unet):
    rules = {
        r"^controlnet_cond_embedding.conv_in": "input_hint_block.0",
        r"^controlnet_cond_embedding.conv_out": "input_hint_block.14",
        r"^controlnet_cond_embedding.blocks.(\d)": lambda match: f"input_hint_block.{2 * int(match[1]) + 2}",
        r"^controlnet_down_blocks.(\d+)": r"zero_convs.\1.0",
        r"^controlnet_mid_block": "middle_block_out.0",
    }
    return rename_keys(module.state_dict(), rules | get_unet_key_rules(unet))


@pytest.mark.parametrize(
    ("family", "control", "prefix"),
    [
        ("deep_stable_diffusion", Control("canny"), "control_model."),
        ("sdxl_stride_8", Control("canny"), ""),
        ("stable_diffusion", Control("shuffle"), None),
        ("sdxl", Control("small"), None),
        ("sdxl", Control("union", mode=2), None),
        ("flux", Control("flux_union", mode=2), None),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_single_file_equals_its_directory(get_controlnet_case, tmp_path, family, control, prefix):
    """A `prefix` selects the original key layout."""
    case, path = get_controlnet_case(family), tmp_path / "file.safetensors"
    tensors = (module := case.get_controlnet(control.name)).state_dict()
    if prefix is not None:
        original = convert_to_original_layout(module, case.pipeline.unet)
        tensors = {prefix + key: tensor for key, tensor in original.items()}
    save_file(tensors, path)
    from_directory, from_file = (case.generate([each], steps=1) for each in (control, control._replace(path=path)))
    assert np.array_equal(from_file, from_directory)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("truncated", "cannot be read: its file is truncated or corrupt"),
        ("missing", "cannot be loaded: FileNotFoundError"),
        ("sdxl", "its text width is 40, and this model's is 16"),
        ("flux", "its text width is 24, and this model's is 16"),
        ("unet", "is not a ControlNet"),
        ("incomplete", "does not fit this model: it has no conv_in.bias"),
        ("extra", "'adapter.weight' names no layer"),
        ("wide", "conv_in.weight has shape [16, 9, 3, 3], expected [16, 4, 3, 3]"),
        ("nan", "has a NaN or an infinity in conv_in.bias"),
        ("difference", "holds the difference from a base model"),
        ("config", "has a freq_shift in config.json that is not a number"),
    ],
)
def test_invalid_controlnet_fails_only_its_request(case, get_controlnet_case, tmp_path, fault, cause):
    path, tensors = tmp_path / "bad.safetensors", case.get_controlnet("canny").state_dict()
    changes = {
        "extra": {"adapter.weight": torch.ones(1)},
        "wide": {"conv_in.weight": torch.ones(16, 9, 3, 3)},
        "nan": {"conv_in.bias": torch.full((16,), torch.nan)},
        "difference": {"difference": torch.ones(1)},
    }
    if fault in ("sdxl", "flux"):
        tensors = get_controlnet_case(fault).get_controlnet("canny").state_dict()
    elif fault == "unet":
        tensors = case.pipeline.unet.state_dict()
    elif fault == "incomplete":
        del tensors["conv_in.bias"]
    save_file(tensors | changes.get(fault, {}), path)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    elif fault == "missing":
        path.unlink()
    elif fault == "config":
        path = shutil.copytree(case.root / "canny", tmp_path / "directory")
        (path / "config.json").write_text(json.dumps({"freq_shift": "0"}))
    batch = [[Control("canny"), Control("my edges", path=path)], [Control("canny")]]
    failure, pixels = case.run_batch(case.engine, [{"controls": controls, "steps": 1} for controls in batch])
    assert failure.code == "invalid_controlnet"
    assert failure.message.startswith("The ControlNet 'my edges' ")
    assert cause in failure.message
    assert str(tmp_path) not in failure.message
    assert isinstance(pixels, np.ndarray)


@pytest.mark.parametrize(
    ("control", "message"),
    [
        (Control("union"), "The ControlNet 'union' got no mode; a Union needs a mode from 0 to 5."),
        (Control("union", mode=6), "The ControlNet 'union' got mode=6; a Union needs a mode from 0 to 5."),
        (Control("small", mode=0), "The ControlNet 'small' got mode=0, but it is not a Union ControlNet; remove mode."),
    ],
)
def test_invalid_mode_is_rejected(get_controlnet_case, control, message):
    failure = get_controlnet_case("sdxl").generate([control])
    assert (failure.code, failure.message) == ("invalid_controlnet", message)


def test_blocked_read_delays_no_other_request(case, engine, reads):
    batch = [[Control("bgr")], [Control("canny")], []]
    blocked, *others = requests = [case.make_request(engine, controls, steps=1) for controls in batch]
    for request in requests:
        engine.add_request(request)
    finished_ids = set()
    while len(finished_ids) < len(others):
        finished_ids |= {event.request_id for event in engine.step().events}
    assert finished_ids == {request.id for request in others}
    reads.release.set()
    assert isinstance(run_to_completion(engine)[blocked.id], np.ndarray)


def test_request_may_exceed_the_cache_and_eviction_frees_the_weights(case, engine, reads):
    engine._controlnets.max_bytes = 1
    case.generate([Control("canny"), Control("depth"), Control("canny", 1)], engine, steps=1)
    references = [weakref.ref(loaded.module) for loaded in engine._controlnets._cache.values()]
    for name in ("depth", "shuffle"):
        case.generate([Control(name)], engine, steps=1)
    assert reads == ["canny", "depth", "shuffle"]
    gc.collect()
    assert [reference() for reference in references] == [None, None]
