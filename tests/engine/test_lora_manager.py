"""Reading and caching the LoRAs of requests."""

import gc
import threading
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import save_file

from sigmaserve.runners import lora
from testing.engines import load_small_model, make_convolution_model, run_to_completion
from tests.support.request_loras import create_lora_engine, wait_for_inputs


@pytest.fixture
def case(get_lora_case):
    return get_lora_case("pixel_unet")


@pytest.fixture
def engine(case):
    return create_lora_engine(load_small_model(case.directory))


@pytest.fixture
def reads(monkeypatch):
    """The name of each LoRA that is read. Reading "dora" blocks until `reads.release` is set."""

    class Reads(list):
        release = threading.Event()

    def read_file(path, index, label, create_file=lora.LoraFile):
        reads.append(path.stem)
        assert path.stem != "dora" or reads.release.wait(120)
        return create_file(path, index, label)

    reads = Reads()
    monkeypatch.setattr(lora, "LoraFile", read_file)
    yield reads
    reads.release.set()


def add_request(case, engine, scales, **fields):
    engine.add_request(request := case.make_request(engine, scales, **fields))
    return request.id


def step_until_finished(engine, *request_ids):
    finished_ids = []
    while not set(request_ids) <= set(finished_ids):
        finished_ids += [event.request_id for event in engine.step().events]
    return finished_ids


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("truncated", "safetensors"), ("missing", ""), ("foreign", "does not fit"), ("norm", "cannot differ between")],
)
def test_invalid_lora_fails_only_its_request(case, get_lora_case, engine, tmp_path, fault, cause):
    path = tmp_path / "bad.safetensors"
    if fault == "truncated":
        path.write_bytes((case.directory.parent / "linear.safetensors").read_bytes()[:100])
    elif fault == "foreign":
        path = get_lora_case("dit").directory.parent / "linear.safetensors"
    elif fault == "norm":
        save_file({"unet.conv_norm_out.diff": case.writer.modules["unet"].conv_norm_out.weight.detach()}, path)
    request = case.make_request(engine, {"linear": 1, "dora": 1})
    first, second = request.conditionings[0].loras
    loras = first, second._replace(name="my style", path=str(path))
    engine.add_request(replace(request, conditionings=(replace(request.conditionings[0], loras=loras),)))
    other_id = add_request(case, engine, {"linear": 1})
    results = run_to_completion(engine)
    assert results[request.id].code == "invalid_lora"
    assert results[request.id].message.startswith("The LoRA 'my style' ")
    assert cause in results[request.id].message
    assert str(path.parent) not in results[request.id].message
    case.assert_matches_merged([{"linear": 1}], [results[other_id]])


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "Cannot allocate memory")])
def test_out_of_memory_while_reading_does_not_blame_the_file(case, engine, monkeypatch, error):
    with monkeypatch.context() as patch:
        patch.setattr(lora.LoraFile, "read_tensor", mock.Mock(side_effect=error))
        (failure,) = case.run_batch(engine, [{"linear": 1}])
    assert failure.code == "out_of_memory"
    assert failure.message.startswith("The LoRA 'linear' ")
    case.assert_matches_merged([{"linear": 1}], case.run_batch(engine, [{"linear": 1}]))


def test_oversized_loras_and_custom_networks_are_rejected(case, engine, monkeypatch):
    monkeypatch.setattr(lora, "MAX_POOL_ELEMENTS", 1000)
    assert "merge it at load with --lora" in case.run_batch(engine, [{"linear": 1}])[0].message
    (failure,) = case.run_batch(create_lora_engine(make_convolution_model()), [{"linear": 1}])
    assert (failure.code, failure.message) == (
        "invalid_lora",
        "The LoRA 'linear' cannot apply: model='model' takes no LoRAs.",
    )


def test_blocked_read_delays_no_other_request_and_outlives_its_own(case, engine, reads):
    aborted_id, blocked_id = (add_request(case, engine, {"dora": 1}) for _ in range(2))
    other_ids = [add_request(case, engine, scales) for scales in ({}, {"linear": 1})]
    assert sorted(step_until_finished(engine, *other_ids)) == sorted(other_ids)
    engine.abort_request(aborted_id)
    reads.release.set()
    results = run_to_completion(engine)
    assert list(results) == [blocked_id]
    assert sorted(reads) == ["dora", "linear"]
    case.assert_matches_merged([{"dora": 1}], [results[blocked_id]])


def test_least_recently_used_entry_is_evicted(case, engine, reads):
    engine._loras.max_entries = 2
    for name in ("linear", "other_linear", "linear", "lycoris", "linear", "other_linear"):
        case.run_batch(engine, [{name: 1}])
    assert reads == ["linear", "other_linear", "lycoris", "other_linear"]


def test_full_cache_delays_a_read_and_later_hits_do_not_starve_it(case, engine, reads):
    engine._loras.max_bytes = 1
    running_id = add_request(case, engine, {"linear": 1}, steps=4)
    wait_for_inputs(engine)
    waiting_id, later_id = (add_request(case, engine, {name: 1}, steps=1) for name in ("lycoris", "linear"))
    assert step_until_finished(engine, running_id) == [running_id]
    assert reads == ["linear"]
    assert run_to_completion(engine).keys() == {waiting_id, later_id}


def test_prompt_cache_separates_only_text_encoder_loras(get_lora_case):
    case = get_lora_case("stable_diffusion")
    case.add_lora("text_only", pattern="self_attn")
    case.add_lora("unet_only", pattern="to_v")
    model = load_small_model(case.directory)
    engine, batch = create_lora_engine(model), [{}, {"text_only": 1}, {"text_only": 2}, {"unet_only": 1}, {}]
    model.clear_caches()
    results = [case.run_batch(engine, [scales])[0] for scales in batch]
    assert model._encode_prompt_cached.cache_info().currsize == 6  # Two prompts, with three sets of weights.
    assert np.array_equal(results[0], results[-1])
    case.assert_matches_merged(batch, results)

    reference = weakref.ref(model.components["text_encoder"].get_submodule("encoder.layers.0.self_attn.q_proj"))
    del model
    engine.unload_model("model")
    gc.collect()
    assert reference() is None
