"""The OpenVINO runner: agreement with torch, batch invariance, the conversion cache and the fallback."""

import logging
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.runners.factory import create_backend
from sigmaserve.runners.openvino import conversion, module, runner
from sigmaserve.runners.openvino.compiled import CompiledNetwork
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.utils.errors import SetupError
from testing.engines import (
    MIXED_REQUESTS,
    create_engine,
    create_fixed_profile_engine,
    get_max_rmse,
    run_batch,
    run_request,
)
from testing.server import wait_until
from testing.tiny_pipelines import save_tiny_unet

REQUEST = {"seed": 0, "n": 3, "steps": 4, "sampler": "ddim"}


@pytest.fixture
def load_tiny_model(tiny_model_directory):
    """Each engine needs its own instance, because the runner frees the torch weights."""
    return lambda: load_model(str(tiny_model_directory))


def assert_batch_invariant(engine, requests=MIXED_REQUESTS):
    for fields, images in zip(requests, run_batch(engine, requests), strict=True):
        assert np.array_equal(images, run_request(engine, **fields)), fields


def test_matches_torch_at_every_size(load_tiny_model):
    engine = create_engine(load_tiny_model(), precision="fp32")
    reference = create_fixed_profile_engine(load_tiny_model())
    assert engine.served_models["model"].runner == "openvino"
    for size in ({}, {"width": 16, "height": 6}, {"width": 2, "height": 2}):
        assert get_max_rmse(run_request(engine, **REQUEST, **size), run_request(reference, **REQUEST, **size)) < 0.3


@pytest.mark.slow
def test_scale_shift_unet_runs_in_fp32(tmp_path):
    save_tiny_unet(tmp_path, resnet_time_scale_shift="scale_shift")
    engine = create_engine(load_model(str(tmp_path)), precision="fp32")
    reference = create_fixed_profile_engine(load_model(str(tmp_path)))
    assert engine.served_models["model"].runner == "openvino"
    assert get_max_rmse(run_request(engine, seed=0, n=3), run_request(reference, seed=0, n=3)) < 0.5


def test_runners_share_one_core(load_tiny_model, tmp_path, monkeypatch):
    """Destroying a `Core` in another thread would make the next signal segfault."""
    conversion.get_core()
    monkeypatch.setattr(ov, "Core", None)
    assert module.get_native_precisions()
    runner.OpenVinoRunner(load_tiny_model(), "fp32", None, tmp_path)


def test_precision_follows_cpu_capabilities(load_tiny_model, monkeypatch):
    monkeypatch.setattr(module, "get_native_precisions", lambda: ["fp32", "fp16"])
    assert create_backend(("cpu",), 0, ComputeConfig()).create_runner(load_tiny_model()).precision == "fp32"
    with pytest.raises(SetupError, match="bf16; use fp32 or fp16"):
        create_backend(("cpu",), 0, ComputeConfig(precision="bf16"))
    monkeypatch.setattr(module, "get_native_precisions", lambda: ["fp32", "bf16"])
    assert create_backend(("cpu",), 0, ComputeConfig()).create_runner(load_tiny_model()).precision == "bf16"


@pytest.mark.slow
def test_unconvertible_network_falls_back_to_torch_with_one_warning(load_tiny_model, caplog):
    def reject_tracing(module, inputs):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            raise NotImplementedError("a custom kernel")

    model = load_tiny_model()
    model.fingerprint = "unconvertible"
    model.network.register_forward_pre_hook(reject_tracing)
    engine = create_engine(model)
    assert engine.served_models["model"].runner == "torch"
    assert_batch_invariant(engine, [*MIXED_REQUESTS, {"width": 12, "n": 2, "seed": 0}])
    assert caplog.text.count("runs in torch") == 1


# Buckets


@pytest.mark.slow
def test_bucket_with_different_rounding_is_rejected(load_tiny_model, monkeypatch):
    infer = CompiledNetwork.__call__
    monkeypatch.setattr(CompiledNetwork, "__call__", lambda self, inputs: infer(self, inputs) + 0.01 * len(inputs["x"]))
    assert_batch_invariant(create_engine(load_tiny_model()))


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 8])
def test_other_size_compiles_batched_bucket_in_steady_use_with_identical_pixels(load_tiny_model, monkeypatch, n):
    engine, request = create_engine(load_tiny_model()), REQUEST | {"width": 6}
    expected = np.concatenate([run_request(engine, **request | {"seed": seed, "n": 1}) for seed in range(n)])
    batch_sizes, infer = [], CompiledNetwork.__call__

    def record_batch_size(self, inputs):
        batch_sizes.append(len(inputs["x"]))
        return infer(self, inputs)

    def is_batched():
        batch_sizes.clear()
        assert np.array_equal(run_request(engine, **request | {"n": n}), expected)
        return min(batch_sizes) > 1

    monkeypatch.setattr(CompiledNetwork, "__call__", record_batch_size)
    wait_until(is_batched, timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "expected_count"), [("LARGE_NETWORK_BYTES", 2), ("MAX_STATIC_COMPILE_BYTES", 1)])
def test_large_network_limits_compilations_and_frees_torch_weights(tmp_path, monkeypatch, threshold, expected_count):
    save_tiny_unet(tmp_path, sample_size=16, block_out_channels=(64, 64))
    requests = [{"seed": 0, "steps": 3, "width": width, "n": 2} for width in (16, 6, 12, 20, 32)]
    expected_images = run_batch(create_fixed_profile_engine(load_model(str(tmp_path))), requests)
    compilations = []

    def record_compilation(*args, **kwargs):
        compilations.append(args)
        return CompiledNetwork(*args, **kwargs)

    monkeypatch.setattr(module, "CompiledNetwork", record_compilation)
    for name in {"LARGE_NETWORK_BYTES", threshold}:
        monkeypatch.setattr(runner, name, 0)
    model = load_model(str(tmp_path))
    engine = create_engine(model, precision="fp32")
    for fields, actual, expected in zip(requests, run_batch(engine, requests), expected_images, strict=True):
        assert get_max_rmse(actual, expected) < 0.3
        assert np.array_equal(actual, run_request(engine, **fields))
    assert len(compilations) == expected_count
    assert all(weight.is_meta for weight in model.network.parameters())


# Conversion and its cache


@pytest.mark.slow
def test_cached_graph_keeps_input_names(tmp_path):
    save_tiny_unet(tmp_path, num_class_embeds=3)
    graph = conversion.load_denoiser_graph(load_model(str(tmp_path)), tmp_path)
    assert conversion.get_input_names(graph) == ["x", "c_noise", "class_labels"]


@pytest.mark.slow
def test_conversion_is_cached_and_corrupt_entry_is_rebuilt(load_tiny_model, tmp_path, caplog):
    def start_and_generate():
        caplog.clear()
        with caplog.at_level(logging.INFO):
            images = run_request(create_engine(load_tiny_model(), cache_dir=tmp_path), **REQUEST)
        return images, "Converting" in caplog.text

    expected, was_converted = start_and_generate()
    assert was_converted
    (weights,) = tmp_path.glob("openvino/*/network.bin")
    for modify_entry, should_convert in [
        (lambda: weights.write_bytes(bytes(weights.stat().st_size)), True),
        (lambda: weights.with_suffix(".xml").write_text("<net"), True),
        (lambda: weights.with_name("checksum").unlink(), True),
        (lambda: None, False),
    ]:
        modify_entry()
        images, was_converted = start_and_generate()
        assert was_converted == should_convert
        assert np.array_equal(images, expected)


@pytest.mark.slow
def test_cache_key_covers_conversion_code(load_tiny_model, tmp_path, monkeypatch):
    assert Path(conversion.__file__) in conversion._CONVERSION_SOURCES
    source = tmp_path / "conversion.py"
    monkeypatch.setattr(conversion, "_CONVERSION_SOURCES", [source])
    for code, expected_count in [("version = 1", 1), ("version = 1", 1), ("version = 2", 2)]:
        source.write_text(code)
        conversion.load_denoiser_graph(load_tiny_model(), tmp_path)
        assert len(list(tmp_path.glob("openvino/*"))) == expected_count


@pytest.mark.slow
def test_entry_of_another_model_is_rejected(load_tiny_model, tmp_path):
    cache_dir = tmp_path / "cache"
    save_tiny_unet(tmp_path / "other", seed=1)
    create_engine(load_model(str(tmp_path / "other")), cache_dir=cache_dir)
    (other_entry,) = cache_dir.glob("openvino/*")
    expected = run_request(create_engine(load_tiny_model(), cache_dir=cache_dir), **REQUEST)
    (entry,) = set(cache_dir.glob("openvino/*")) - {other_entry}
    for file in other_entry.iterdir():
        file.replace(entry / file.name)
    assert np.array_equal(run_request(create_engine(load_tiny_model(), cache_dir=cache_dir), **REQUEST), expected)


@pytest.mark.slow
@pytest.mark.parametrize("disk", ["unwritable", "full"])
def test_runs_without_cache_if_write_fails(load_tiny_model, tmp_path, caplog, monkeypatch, disk):
    expected = run_request(create_engine(load_tiny_model()), **REQUEST)
    if disk == "full":
        save_model = ov.save_model

        def save_to_full_disk(graph, path, **options):
            path.with_suffix(".bin").symlink_to("/dev/full")
            save_model(graph, path, **options)

        monkeypatch.setattr(ov, "save_model", save_to_full_disk)
    else:
        (tmp_path / "openvino").touch()  # A file blocks the directory even for root, unlike permissions.
    engine = create_engine(load_tiny_model(), cache_dir=tmp_path)
    assert "without a cache" in caplog.text
    assert engine.served_models["model"].runner == "openvino"
    assert np.array_equal(run_request(engine, **REQUEST), expected)
    assert not list(tmp_path.glob("openvino/*"))


@pytest.mark.slow
def test_cache_evicts_least_recently_used_entry(tmp_path, monkeypatch):
    def load_and_list_entries(seed):
        save_tiny_unet(tmp_path / str(seed), seed=seed)
        conversion.load_denoiser_graph(load_model(str(tmp_path / str(seed))), tmp_path)
        return set(tmp_path.glob("openvino/*/network.bin"))

    (first,) = load_and_list_entries(0)
    monkeypatch.setattr(conversion, "_MAX_CACHE_BYTES", 2.5 * first.stat().st_size)
    (second,) = load_and_list_entries(1) - {first}
    load_and_list_entries(0)
    assert load_and_list_entries(2) & {first, second} == {first}


@pytest.mark.slow
def test_staging_directory_of_killed_process_is_removed_but_active_one_is_kept(load_tiny_model, tmp_path, monkeypatch):
    def save_while_replica_starts(graph, path, save_model=ov.save_model, **options):
        monkeypatch.undo()
        conversion.load_denoiser_graph(load_tiny_model(), tmp_path)
        assert path.parent.exists()
        save_model(graph, path, **options)

    monkeypatch.setattr(ov, "save_model", save_while_replica_starts)
    conversion.load_denoiser_graph(load_tiny_model(), tmp_path)
    (entry,) = tmp_path.glob("openvino/*")
    (tmp_path / "openvino/tmpkilled" / entry.name).mkdir(parents=True)
    conversion.load_denoiser_graph(load_tiny_model(), tmp_path)
    assert list(tmp_path.glob("openvino/*")) == [entry]
