"""The planner's reserves, against the live tensors of full-size networks that run on the meta device."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.offload import create_components, create_skeleton_pipeline, plan_skeleton_pipeline
from sigmaserve_models.loader import memory_estimate
from sigmaserve_models.loader.placement import FreeMemory
from sigmaserve_models.model import AutoPlacement, CastNetwork

pytest.importorskip("triton")
from sigmaserve_models.modules import fused_blocks, kernels


class PeakMemoryMode(TorchDispatchMode):
    """Counts the storages that operations allocate, while they are alive."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and not func._schema.is_mutable:
            self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        return result


def measure_peak_bytes(function):
    with torch.no_grad(), PeakMemoryMode() as mode:
        function()
    return mode.peak_bytes


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    """Allocate as the GPU's kernels do. On the meta device, attention would materialize its scores."""
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query.clone())
    monkeypatch.setattr(kernels, "group_norm", lambda norm, x, *_, **__: x.clone())
    monkeypatch.setattr(kernels, "add_bias", lambda x, *_, **__: x)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdxl", "flux", "qwen_image", "flux2_klein", "krea2"])
def test_reserves_cover_full_size_activations(family):
    pipeline, lazy = create_skeleton_pipeline(family)
    usage = plan_skeleton_pipeline(pipeline, lazy, AutoPlacement("cuda", torch.bfloat16), FreeMemory(2**40, 0)).usage
    modules = {name: torch.nn.Module.to(each.skeleton, "meta", torch.bfloat16) for name, each in lazy.items()}
    adapter_family, components = create_components(pipeline, modules)
    for name, child in components.denoiser.named_children():
        if name.endswith("transformer_blocks"):  # All blocks have the same peak.
            del child[2:]
    model = adapter_family.create_model(components)
    fused_blocks.fuse_blocks(modules["vae"])
    info, network = model.info, CastNetwork(model.network, torch.bfloat16, torch.channels_last)
    condition = {"encoder_hidden_states": torch.empty(2, 512, memory_estimate._get_text_width(components.denoiser))}
    condition |= {
        "sdxl": {"text_embeds": torch.empty(2, 1280), "time_ids": torch.zeros(2, 6).long()},
        "flux": {"pooled_projections": torch.empty(2, 768), "guidance_millionths": torch.zeros(2).long()},
        "qwen_image": {"text_length": torch.zeros(2).long()},
        "flux2_klein": {"reference_tokens": torch.empty(2, 0, 128), "reference_positions": torch.zeros(2, 0, 3).long()},
        "krea2": {"encoder_hidden_states": torch.empty(2, 512, 12, 2560), "text_length": torch.zeros(2).long()},
    }[family]
    inputs = condition | {
        "x": torch.empty(2, *info.get_state_shape(info.width, info.height)),
        "c_noise": torch.empty(2),
    }
    inputs = {name: tensor.to("meta") for name, tensor in inputs.items()}
    latent = torch.empty(1, *info.get_state_shape(1344, 1344), device="meta")
    image = torch.empty(3, 1344, 1344, device="meta")

    row_bytes = memory_estimate.estimate_row_bytes(components.denoiser, 2)
    step_peak = measure_peak_bytes(lambda: network(**inputs))
    vae_peak = max(map(measure_peak_bytes, (lambda: model.decode(latent), lambda: model.encode_image(image))))
    # The margin is for the libraries' workspaces and the allocator's fragmentation.
    assert 1.2 < 2 * row_bytes / step_peak < 2
    assert 1.2 < usage.vae_bytes / vae_peak < 2
