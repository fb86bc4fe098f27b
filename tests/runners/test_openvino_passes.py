"""The OpenVINO graph passes, compared with torch on the original network."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import openvino as ov
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from sigmaserve.runners.base import prepare_network
from sigmaserve.runners.openvino import vae
from sigmaserve.runners.openvino.conversion import compile_graph, convert_module
from sigmaserve.runners.openvino.module import CompileOptions, OpenVinoModule, get_native_precisions
from sigmaserve.runners.openvino.passes import dynamic_winograd
from sigmaserve.runners.openvino.passes.rewrite import WinogradRewriter
from sigmaserve.runners.openvino.passes.rotary import replace_pair_rotations
from sigmaserve.runners.openvino.runner import OpenVinoRunner
from sigmaserve_models.loader import memory_estimate
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement
from sigmaserve_models.modules.vae import Autoencoder
from testing.tiny_pipelines import save_tiny_unet

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning"),  # OpenVINO's converter calls it.
]


class MixedBlock(nn.Module):
    """Contains every operation that the rewriter handles, and three convolutions that it must leave unchanged."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(8, 64)
        self.norm.weight.data.normal_()
        self.norm.bias.data.normal_()
        self.conv = nn.Conv2d(64, 72, 3, padding=1)
        self.pointwise = nn.Conv2d(136, 64, 1)
        self.unsupported = nn.Sequential(
            nn.Conv2d(64, 64, 3, stride=2, padding=1), nn.Conv2d(64, 64, 3, padding=2, dilation=2), nn.Conv2d(64, 64, 3)
        )

    def forward(self, x):
        y = self.conv(nn.functional.silu(self.norm(x + 30)))
        y = nn.functional.interpolate(self.pointwise(torch.cat([y, x], 1)) * x, scale_factor=2)
        return y, self.unsupported(y)


def convert_and_rewrite(network, x, budget_bytes=2**30):
    graph = ov.convert_model(network.eval(), example_input=x, input=[x.shape])
    WinogradRewriter(budget_bytes).rewrite(graph)
    return graph


def count_convolutions(graph):
    return sum(node.get_type_name() == "Convolution" for node in graph.get_ops())


@pytest.mark.parametrize("shape", [(1, 64, 16, 16), (3, 64, 13, 22), (2, 64, 61, 3)], ids=str)
@torch.no_grad()
def test_rewritten_graph_matches_torch(shape):
    torch.manual_seed(0)
    network, x = MixedBlock(), torch.randn(shape)
    graph = convert_and_rewrite(network, x)
    assert count_convolutions(graph) == len(network.unsupported)
    outputs = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x.numpy()).to_tuple()
    for actual, expected in zip(outputs, network(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_winograd_weights_stay_within_budget():
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(5)))
    graph = convert_and_rewrite(network, torch.randn(1, 64, 16, 16), budget_bytes=2 * 64 * 64 * 36 * 4)
    assert count_convolutions(graph) == 3


@pytest.mark.slow
@pytest.mark.skipif("bf16" not in get_native_precisions(), reason="needs a processor with bf16")
@pytest.mark.parametrize("channels", [32, 64], ids=["direct", "winograd"])
@torch.no_grad()
def test_bf16_does_not_round_timesteps(tmp_path, cache_dir, channels):
    save_tiny_unet(tmp_path, sample_size=16, block_out_channels=(channels, channels))
    reference = load_model(str(tmp_path)).network
    model = load_model(str(tmp_path), Placement("cpu", torch.bfloat16))
    network = prepare_network(OpenVinoRunner(model, "bf16", None, cache_dir), model)
    x = torch.randn(1, 3, 16, 16).expand(2, -1, -1, -1)
    timesteps = torch.tensor([898.1, 901.9])  # bf16 rounds both to 900.
    actual, expected = (each(x, timesteps).diff(dim=0).flatten() for each in (network, reference))
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.7


def test_dynamic_winograd_matches_torch_at_any_size_and_skips_small_feature_maps(monkeypatch):
    monkeypatch.setattr(dynamic_winograd, "_MIN_CHANNELS", 8)
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 12, 3, padding=1), nn.Conv2d(12, 8, 3, stride=2, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    network = nn.Sequential(*layers).bfloat16().requires_grad_(False)
    graph = convert_module(_Bfloat16Network(network), {"x": torch.zeros(2, 8, 5, 7)})
    rewrite = partial(dynamic_winograd.rewrite_convolutions, native_shape=(1, 8, 16, 16))
    module = OpenVinoModule(graph, CompileOptions("fp32", 1), {"x": torch.zeros(1, 8, 16, 16)}, dynamic_pass=rewrite)
    assert (count_convolutions(graph), count_convolutions(module._optimized_graph)) == (3, 2)
    for shape in [(1, 8, 16, 16), (3, 8, 13, 22), (2, 8, 1, 3)]:
        x = torch.randn(shape)
        torch.testing.assert_close(module(x=x), copy.deepcopy(network).float()(x), atol=0.02, rtol=0)


class _Bfloat16Network(nn.Sequential):
    def forward(self, x):
        return super().forward(x.bfloat16()).float()


@pytest.mark.slow
@pytest.mark.skipif(not CompileOptions("fp32", 1).supports_winograd, reason="needs an x86 processor")
@torch.inference_mode()
def test_compiled_vae_matches_torch_with_tiles_and_after_eviction(cache_dir, monkeypatch):
    monkeypatch.setattr(memory_estimate, "_MIN_COMPILED_VAE_PARAMETERS", 0)
    monkeypatch.setattr(vae, "_IMAGE_AREAS", range(16**2, 32**2 + 1))
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    network = AutoencoderKL(**blocks, block_out_channels=(64, 64), mid_block_add_attention=False).eval()
    actual, expected = (Autoencoder(each, 1) for each in (network, copy.deepcopy(network)))
    vae.compile_vae(SimpleNamespace(components={"vae": network}), CompileOptions("fp32", 1), cache_dir)
    for autoencoder in (actual, expected):
        autoencoder.set_max_untiled_area(32**2)
    latent = torch.randn(4, 9, 14)
    image = actual.decode(latent)
    assert 0 < (image - expected.decode(latent)).abs().max() < 1e-3
    assert 0 < (actual.encode(image) - expected.encode(image)).abs().max() < 1e-3
    tiled, small = torch.randn(4, 16, 20), torch.randn(4, 3, 3)
    assert 0 < (actual.decode(tiled) - expected.decode(tiled)).abs().max() < 1e-3
    assert torch.equal(actual.decode(small), expected.decode(small))
    assert torch.equal(actual.decode(latent), image)


class _RotaryNetwork(nn.Module):
    def forward(self, x):
        real, imaginary = x.bfloat16().reshape(*x.shape[:2], 3, 8).reshape(*x.shape[:2], 3, -1, 2).unbind(-1)
        return torch.stack([-imaginary, real], dim=-1).flatten(3).float()


def test_pair_rotation_becomes_an_exact_matmul():
    graph = convert_module(_RotaryNetwork(), {"x": torch.zeros(2, 5, 24)})
    graph.reshape([2, 7, 24])
    replace_pair_rotations(graph)
    assert "Split" not in {node.get_type_name() for node in graph.get_ops()}
    x = torch.randn(2, 7, 24).bfloat16().float()
    assert torch.equal(OpenVinoModule(graph, CompileOptions("fp32", 1))(x=x), _RotaryNetwork()(x))


class _TransformerNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = BasicTransformerBlock(80, num_attention_heads=2, attention_head_dim=40, cross_attention_dim=12)

    def forward(self, x, text):
        dtype = self.block.norm1.weight.dtype
        return self.block(x.to(dtype), encoder_hidden_states=text.to(dtype)).float()


@pytest.mark.parametrize("is_static", [False, True])
def test_padded_values_and_split_geglu_keep_a_transformer_block_output(is_static):
    torch.manual_seed(0)
    network = _TransformerNetwork().bfloat16().eval()
    graph = convert_module(network, {"x": torch.zeros(2, 5, 80), "text": torch.zeros(2, 3, 12)})
    inputs = {"x": torch.randn(1, 33, 80), "text": torch.randn(1, 7, 12)}
    module = OpenVinoModule(graph, CompileOptions("fp32", 1), inputs if is_static else None)

    with mock.patch("sigmaserve.runners.openvino.module.compile_graph", wraps=compile_graph) as compiler:
        actual = module(**inputs)
    nodes = compiler.call_args.args[0].get_ordered_ops()
    attentions = [node for node in nodes if node.get_type_name() == "ScaledDotProductAttention"]
    assert [node.input_value(2).partial_shape[-1] for node in attentions] == [48, 48]
    assert "VariadicSplit" not in {node.get_type_name() for node in nodes}
    with torch.no_grad():
        torch.testing.assert_close(actual, network.float()(**inputs), atol=0.03, rtol=0)
