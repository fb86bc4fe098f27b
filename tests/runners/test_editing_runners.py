"""The editing families on each runner, in batches that mix reference shapes, LoRAs and plain requests."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from sigmaserve.config import ComputeConfig
from sigmaserve.runners import torch_runner
from sigmaserve.runners.factory import create_gpu_backend
from sigmaserve_models.info import LoraReference
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import Lora
from testing.engines import create_engine, create_engine_with_runner, create_fixed_profile_engine, get_max_rmse
from testing.tiny_editing_pipelines import EDITING_FACTORIES, shrink_references
from tests.support.editing import MAX_RMSE, MIN_CONTROL_RMSE, TALL, WIDE, EditingCase
from tests.support.lora_files import LoraWriter, get_components, get_layouts
from tests.support.offloading import create_planner, find_streaming_budget
from tests.support.request_loras import run_requests

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("family", ["flux_kontext", "qwen_image_edit_2511", "qwen_image21"]),
]

# The references of each request, and whether it has the LoRA. The first three have equal shapes.
WORKLOAD = [([WIDE], False), ([TALL], True), ([WIDE], True), ([], False)]
# It includes the layers that also run at time 0, which must use the LoRA of their own row.
LORA_LAYERS = r"to_v$|mod\.1$|modulation\.1$|timestep_embedder\.linear_2$"


@pytest.fixture(autouse=True)
def use_small_references(monkeypatch):
    shrink_references(monkeypatch)


class Workload:
    """A checkpoint with one LoRA, and the pixels of each request alone, with the LoRA merged at load."""

    def __init__(self, family, directory, factory=None):
        self.case = case = EditingCase(family, directory / "model", factory)
        writer = LoraWriter({"transformer": get_components(case.pipeline)["transformer"]})
        self._lora = writer.create(get_layouts("flux")["diffusers"], pattern=LORA_LAYERS, size=1).save(directory)
        merged = create_fixed_profile_engine(load_model(replace(case.spec, loras=(Lora(self._lora),))))
        self._expected = [case.generate(images, merged if has_lora else None) for images, has_lora in WORKLOAD]
        assert get_max_rmse(self._expected[0], self._expected[2]) > MIN_CONTROL_RMSE

    def make_requests(self, engine, **fields):
        requests = []
        for images, has_lora in WORKLOAD:
            request = self.case.make_request(engine, images, **fields)
            loras = (LoraReference("lora", "lora", self._lora, 1.0),) * has_lora
            requests.append(replace(request, conditionings=(replace(request.conditionings[0], loras=loras),)))
        return requests

    def assert_matches(self, engine):
        results = run_requests(engine, self.make_requests(engine))
        for index, (actual, expected) in enumerate(zip(results, self._expected, strict=True)):
            assert get_max_rmse(actual, expected) <= MAX_RMSE, index
        return results


def make_deep_pipeline(family):
    """Streaming saves memory only with more blocks than its two buffers hold."""
    pipeline = EDITING_FACTORIES[family]()
    config = {key: value for key, value in pipeline.transformer.config.items() if not key.startswith("_")}
    pipeline.register_modules(transformer=type(pipeline.transformer)(**config | {"num_layers": 4}))
    return pipeline


def test_openvino_pixels_match_torch_and_do_not_depend_on_the_batch(tmp_path, family, monkeypatch):
    if family != "qwen_image21":  # Its prefill needs dynamic shapes at any size, as the others have at full size.
        for limit in ("LARGE_NETWORK_BYTES", "MAX_STATIC_COMPILE_BYTES"):
            monkeypatch.setattr(f"sigmaserve.runners.openvino.runner.{limit}", 0)
    workload = Workload(family, tmp_path)
    engine = create_engine(load_model(workload.case.spec), precision="fp32", lora_dir=tmp_path)
    assert engine.served_models["model"].runner == "openvino"
    pixels, request = workload.assert_matches(engine)[1], workload.make_requests(engine)[1]
    assert np.array_equal(pixels, run_requests(engine, [request])[0])


def test_offloaded_model_matches_cpu_on_simulated_device(tmp_path, family, fixed_batch_profile, monkeypatch, caplog):
    pytest.importorskip("triton")
    from testing.simulated_cuda import SimulatedCudaDevice

    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 4)
    workload = Workload(family, tmp_path, lambda: make_deep_pipeline(family))
    create_plan = create_planner(workload.case.spec)
    with SimulatedCudaDevice() as device:
        compute = ComputeConfig(precision="fp32", lora_dir=tmp_path)
        placement, create_runner = create_gpu_backend(device, compute, has_bf16=True)
        plan = create_plan(placement, find_streaming_budget(lambda budget: create_plan(placement, budget)))
        plan = replace(plan, usage=plan.usage._replace(max_batch_size=2**16))
        monkeypatch.setattr("sigmaserve_models.loader.components.plan_memory", lambda *_: plan)
        model = load_model(workload.case.spec, placement)
        engine = create_engine_with_runner(model, create_runner)
        device.synchronizations.clear()
        workload.assert_matches(engine)

        engine.add_request(workload.make_requests(engine, stream=True)[0])
        previews = []
        while engine.has_unfinished_requests:
            previews += [each.preview for each in engine.step().progress]
    assert previews
    assert all(preview.std() > 1 for preview in previews)
    assert "_block_streamer" in vars(model.network)
    assert [cause for thread, cause in device.synchronizations if thread == threading.current_thread().name] == []
    assert "Running without" not in caplog.text


@pytest.mark.cuda
def test_cuda_matches_cpu(tmp_path, family, caplog):
    workload = Workload(family, tmp_path)
    model = load_model(workload.case.spec, Placement("cuda:0"))
    workload.assert_matches(create_engine(model, "cuda:0", precision="fp32", lora_dir=tmp_path))
    assert "Running without" not in caplog.text
