"""Quantized layers against their dequantized twins, on the CPU and on a GPU."""

import copy

import pytest
import torch
from torch import nn

from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.modules import quantized_weight
from sigmaserve_models.modules.quantized import enable_fp8_matmul, has_fp8_tensor_cores, set_quantized_weight
from sigmaserve_models.modules.quantized_weight import QuantizedWeight, WeightFormat, quantize_weight
from tests.support.quantized_files import SAFETENSORS_FORMATS, save_quantized

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FORMATS = (*SAFETENSORS_FORMATS, "Q8_0", "Q4_0", "Q4_K", "IQ4_NL")
# e4m3 has three mantissa bits, which gives normally distributed values an RMS error of 2.7%.
FP8_ERROR, INT8_ERROR = 0.03, 0.01


def quantize_layer(layer, format_name, directory, dtype, device):
    """Return `layer` loaded from a quantized file, and its twin."""
    path, tensors = save_quantized({"a.weight": layer.weight.data}, directory / "layer", format_name)
    twin = copy.deepcopy(layer)
    twin.weight.data = tensors["a.weight"]
    set_quantized_weight([layer], read_tensor_file(path).tensors["a.weight"].read_quantized(), torch.float32, "cpu")
    return layer.to(device, dtype), twin.to(device, dtype)


def get_relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def fp8_device(request):
    if request.param == "cuda" and not has_fp8_tensor_cores("cuda"):
        pytest.skip("needs compute capability 8.9")
    return request.param


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format_name", FORMATS)
def test_layer_equals_twin_bit_for_bit(tmp_path, monkeypatch, format_name, device):
    for name in ("_CPU_CHUNK_SIZE", "_GPU_CHUNK_SIZE"):  # Several chunks, and a shorter last one.
        monkeypatch.setattr(quantized_weight, name, 5 * 256)
    cases = [
        (nn.Linear(256, 12), torch.randn(2, 3, 256)),
        (nn.Linear(48, 16, bias=False), torch.randn(2, 48)),
        (nn.Conv2d(16, 16, 3, stride=2, padding=1), torch.randn(2, 16, 5, 5)),
        (nn.Embedding(10, 256), torch.tensor([[9, 0, 9]])),
        (nn.Embedding(16, 48), torch.tensor([3, 1])),
    ]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for original, x in cases:
            layer, twin = quantize_layer(copy.deepcopy(original), format_name, tmp_path, dtype, device)
            inputs = x.to(device, dtype if x.is_floating_point() else None)
            assert torch.equal(layer(inputs), twin(inputs)), (original, dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_every_e4m3_value_is_decoded_exactly(device):
    data = torch.tensor([[byte for byte in range(256) if byte & 0x7F != 0x7F]], dtype=torch.uint8)  # Without NaN.
    weight = QuantizedWeight(data.to(device), None, WeightFormat(torch.float8_e4m3fn), (1, 254))
    assert torch.equal(weight.dequantize(torch.float32).cpu(), data.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(("dtype", "max_error"), [(torch.float8_e4m3fn, FP8_ERROR), (torch.int8, INT8_ERROR)])
def test_quantization_error_does_not_depend_on_row_magnitude(dtype, max_error):
    weight = torch.randn(5, 2**17) * torch.tensor([[1e-6], [0.02], [1], [1e6], [0]])
    weight = weight.clamp(-4 * weight.std(1, keepdim=True), 4 * weight.std(1, keepdim=True))
    restored = quantize_weight(weight, dtype).dequantize(torch.float32)
    assert max(map(get_relative_error, restored[:4], weight[:4])) < max_error
    assert not restored[4].any()


@pytest.mark.parametrize("fp8_device", DEVICES, indirect=True)
@pytest.mark.parametrize("format_name", ["e4m3", "comfy_fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_matmul_is_close_to_twin_and_rows_are_independent(tmp_path, format_name, dtype, fp8_device):
    layer, twin = quantize_layer(nn.Linear(256, 64), format_name, tmp_path, dtype, fp8_device)
    enable_fp8_matmul(layer)
    x = torch.randn(3, 7, 256).to(fp8_device, dtype)
    output = layer(x)
    assert output.dtype == dtype
    assert 0.01 < get_relative_error(output, twin(x)) < FP8_ERROR
    x[1], x[2] = x[1] * 1000, 0
    assert torch.equal(layer(x)[0], output[0])
    assert torch.equal(layer(x)[2, 0], layer.bias.bfloat16().to(dtype))


@pytest.mark.parametrize(("format_name", "out_features"), [("comfy_fp8", 12), ("e5m2", 16), ("int8_row", 16)])
def test_layer_that_tensor_cores_cannot_run_keeps_its_activations(tmp_path, format_name, out_features):
    layer, twin = quantize_layer(nn.Linear(32, out_features), format_name, tmp_path, torch.float32, "cpu")
    enable_fp8_matmul(layer)
    x = torch.randn(2, 32)
    assert torch.equal(layer(x), twin(x))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format_name", ["comfy_fp8", "int8_convrot", "Q4_K", "fp8_matmul"])
def test_layer_compiles_to_one_graph(tmp_path, format_name, device):
    if format_name == "fp8_matmul" and device == "cuda" and not has_fp8_tensor_cores(device):
        pytest.skip("needs compute capability 8.9")
    stored_format = format_name.replace("fp8_matmul", "comfy_fp8")
    layer, _ = quantize_layer(nn.Linear(256, 64), stored_format, tmp_path, torch.bfloat16, device)
    if format_name == "fp8_matmul":
        enable_fp8_matmul(layer)
    x = torch.randn(2, 5, 256).to(device, torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    assert get_relative_error(compiled(x), layer(x)) < 0.01


@pytest.mark.cuda
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("uses_tensor_cores", [False, True])
def test_layer_can_be_captured_in_cuda_graph(tmp_path, format_name, uses_tensor_cores):
    layer, _ = quantize_layer(nn.Linear(256, 64), format_name, tmp_path, torch.bfloat16, "cuda")
    if uses_tensor_cores and has_fp8_tensor_cores("cuda"):
        enable_fp8_matmul(layer)
    x = torch.randn(5, 256).to("cuda", torch.bfloat16)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(output, layer(x))
