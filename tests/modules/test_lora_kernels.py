"""The batched LoRA kernel against torch's own layers. Without a GPU, Triton's interpreter runs it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from sigmaserve.runners.base import Device
from sigmaserve.runners.cuda.lora_cache import DeviceLoraCache
from sigmaserve_models.modules.batched_lora import LoraPool, add_image_lora, add_lora, join_branches
from sigmaserve_models.modules.lora_delta import LayerDelta, LowRank

pytest.importorskip("triton")
from sigmaserve_models.modules import lora_kernels

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
RANKS = (3, 0, 70, 16)  # Of each row. They cover both block sizes, and more than one block.
DTYPES = [
    torch.float32,
    pytest.param(torch.float16, marks=pytest.mark.cuda),
    pytest.param(torch.bfloat16, marks=pytest.mark.cuda),
]


@pytest.fixture(autouse=True)
def real_kernel(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.ops.sigmaserve, "add_lora", lora_kernels.launch_kernel, raising=False)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def run_with_adapters(layers, dtype, function):
    """Call `function` with pooled `layers` and a random adapter in each row. Return its result and the dense deltas."""
    network = nn.ModuleList(layers).to(DEVICE, dtype)
    factors = torch.full((2**20,), torch.nan, dtype=dtype, device=DEVICE)
    pool = LoraPool(dict(network.named_children()), factors, len(RANKS))
    pool.attach(network)
    cache, deltas = DeviceLoraCache(pool, Device(DEVICE)), []
    for rank in RANKS:
        deltas.append({})
        for name, layer in network.named_children():
            down, up = torch.randn(rank, layer.weight[0].numel()), torch.randn(len(layer.weight), rank)
            term = LowRank(down / down.shape[1] ** 0.5, up / max(rank, 1) ** 0.5)
            deltas[-1][name] = LayerDelta(tuple(layer.weight.shape), (term,))
    cache.assign_rows([cache.pack(row_deltas) for row_deltas in deltas])
    output = cache.wrap_network(lambda x, c_noise: function(*network))(torch.empty(len(RANKS)), None)
    return output, [torch.cat([delta.dense for delta in row.values()]).to(DEVICE) for row in deltas]


def assert_close(actual, expected_rows):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 12 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), torch.stack(expected_rows), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("token_shape", "out_features", "layer_count"), [((), 530, 1), ((35,), 72, 3)])
def test_linear_layers_match_dense_deltas(dtype, token_shape, out_features, layer_count):
    x = torch.randn(len(RANKS), *token_shape, 136, device=DEVICE).to(dtype)
    base_output = torch.randn(len(RANKS), *token_shape, layer_count * out_features, device=DEVICE).to(dtype)

    def run_packed(*layers):
        packed = nn.Module()
        packed.lora_branch = join_branches(layers)
        return add_lora(packed, x, base_output.clone())

    output, deltas = run_with_adapters([nn.Linear(136, out_features) for _ in range(layer_count)], dtype, run_packed)
    assert_close(
        output, [base + row.float() @ delta.T for base, row, delta in zip(base_output, x, deltas, strict=True)]
    )
    assert torch.equal(output[1], base_output[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("options", "scale_factor"),
    [({"kernel_size": 3, "padding": 1}, 2), ({"kernel_size": (3, 2), "stride": (2, 1), "padding": (0, 1)}, 1)],
)
def test_convolution_matches_dense_delta(dtype, options, scale_factor):
    layer, x = nn.Conv2d(12, 80, **options), torch.randn(len(RANKS), 12, 3, 4, device=DEVICE).to(dtype)
    upsampled = functional.interpolate(x, scale_factor=scale_factor)

    def run_layer(pooled):
        return add_image_lora(pooled, x, layer(upsampled), is_upsampled=scale_factor == 2)

    output, deltas = run_with_adapters([layer], dtype, run_layer)
    rows = zip(upsampled.float(), deltas, strict=True)
    assert_close(output, [layer._conv_forward(row, layer.weight + delta, layer.bias.float()) for row, delta in rows])
