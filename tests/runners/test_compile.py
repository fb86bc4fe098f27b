"""`torch.compile` of transformer blocks, with Dynamo's graphs run eagerly because Inductor would take minutes."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from sigmaserve.runners import base, torch_runner
from sigmaserve.runners.base import Device
from sigmaserve.runners.cuda.compile import CompiledBlock
from sigmaserve_models.loader.load import load_model
from testing.engines import create_engine_with_runner, create_fixed_profile_engine, get_max_rmse, run_request
from testing.images import image_to_bytes, make_smooth_image
from testing.tiny_editing_pipelines import EDITING_FACTORIES, shrink_references
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline

pytest.importorskip("triton")
from sigmaserve_models.modules import kernels
from sigmaserve_models.modules.fused_blocks import fuse_blocks

pytestmark = pytest.mark.slow

FACTORIES = FAMILY_FACTORIES | {name: EDITING_FACTORIES[name] for name in ("qwen_image_edit_2511", "qwen_image21")}
TEXT_REQUEST = {"seed": 0, "steps": 2, "n": 2, "prompt": "a fox", "width": 16, "height": 16}


@pytest.fixture
def create_engine(tmp_path, monkeypatch):
    """Return a function that creates a compiling engine and its model."""
    torch.compiler.reset()
    monkeypatch.setattr(kernels, "add_bias", None)  # Triton's interpreter is slow, so make its trial launch fail.
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 4)
    monkeypatch.setattr(base, "measure_seconds", lambda function: 0.001)
    device = Device()
    device.supports_fusion = True
    create_runner = partial(torch_runner.TorchRunner, device=device, precision="fp32", deterministic=False)

    def create(family, backend):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        save_pipeline(FACTORIES[family], tmp_path)
        model = load_model(str(tmp_path))
        if model.info.resizable:  # Dynamo would specialize the single token of a smaller image.
            model.info = replace(model.info, width=4 * model.info.stride, height=4 * model.info.stride)
        parameter_names = list(model.network.state_dict())
        for name, module in model.network.named_modules():
            if name.endswith("transformer_blocks"):
                fuse_blocks(module)  # Dynamo must trace `FusedAttention`, which needs no Triton kernel.
        engine = create_engine_with_runner(model, create_runner)
        assert list(model.network.state_dict()) == parameter_names
        assert [module for module in model.network.modules() if "forward" in vars(module)] == []
        return engine, model

    return create


@pytest.mark.parametrize("family", sorted(FACTORIES.keys() - {"latent_unet"}))  # That has no transformer block.
def test_every_block_runs_compiled_at_any_size_and_prompt_length(create_engine, monkeypatch, caplog, family):
    shrink_references(monkeypatch)
    graphs, compiled_calls, block_calls = [], [], []

    def count_compilations(graph, example_inputs):
        graphs.append(graph)
        return lambda *args: compiled_calls.append(graph) or graph(*args)

    engine, model = create_engine(family, count_compilations)
    assert "without torch.compile" not in caplog.text
    for block in model.network.modules():
        if isinstance(block, CompiledBlock):
            block.register_forward_hook(lambda *_: block_calls.append(True))
    info, warm_up_graph_count = model.info, len(graphs)
    sizes = [(info.width, info.height), (info.width - info.stride, 2 * info.height), (2 * info.width, 3 * info.stride)]
    references = [image_to_bytes(make_smooth_image(96, 48))]
    for index, (width, height) in enumerate(sizes if info.resizable else sizes[:1]):
        optional = {"prompt": "a " * (1, 100, 1)[index], "class_label": 1, "reference_images": references[: index % 2]}
        fields = {name: value for name, value in optional.items() if value and name in info.accepted_inputs}
        compiled_calls.clear()
        assert run_request(engine, seed=0, steps=1, n=1 + index, width=width, height=height, **fields).std() > 1
        assert len(compiled_calls) == len(block_calls) > 0, (width, height)
        block_calls.clear()
    assert len(graphs) == warm_up_graph_count


@pytest.mark.parametrize(
    ("corrupt_output", "cause"),
    [(lambda outputs: 9 * outputs[0], "relative error"), (None, "not callable")],
    ids=["wrong-result", "exception"],
)
def test_failed_validation_restores_original_blocks(create_engine, tmp_path, caplog, corrupt_output, cause):
    def compile_incorrectly(graph, example_inputs):
        return lambda *args: (corrupt_output(graph(*args)),)

    engine, model = create_engine("stable_diffusion", compile_incorrectly)
    reference = create_fixed_profile_engine(load_model(str(tmp_path)))
    assert any(cause in message and "without torch.compile" in message for message in caplog.messages)
    assert CompiledBlock not in map(type, model.network.modules())
    assert get_max_rmse(run_request(engine, **TEXT_REQUEST), run_request(reference, **TEXT_REQUEST)) < 0.3
