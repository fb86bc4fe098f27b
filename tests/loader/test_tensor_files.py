"""Lazy tensors from safetensors and GGUF files, and the quantization formats that are rejected."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.loader.tensors import FileVersion
from sigmaserve_models.utils.errors import SetupError
from tests.support.quantized_files import SAFETENSORS_FORMATS, encode_marker, save_quantized, write_gguf

FORMATS = (*SAFETENSORS_FORMATS, *(quant_type.name for quant_type in SUPPORTED_GGUF_QUANT_TYPES))
FP8 = torch.zeros(4, 16, dtype=torch.float8_e4m3fn)
INT8 = torch.zeros(4, 16, dtype=torch.int8)
PACKED = torch.zeros(4, 8, dtype=torch.uint8)
ONE = torch.tensor(1.0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each format, the lazy tensors and the dequantized twin. GGUF blocks span the rows of `narrow`."""
    torch.manual_seed(0)
    shapes = {"wide.weight": (12, 256), "narrow.weight": (16, 48), "conv.weight": (16, 16, 3, 3), "wide.bias": (12,)}
    tensors, directory = {key: torch.randn(shape) for key, shape in shapes.items()}, tmp_path_factory.mktemp("files")
    saved = {name: save_quantized(tensors, directory / name, name) for name in FORMATS}
    return {name: (read_tensor_file(path).tensors, twin) for name, (path, twin) in saved.items()}


@pytest.mark.parametrize("format_name", FORMATS)
def test_file_equals_dequantized_twin(files, format_name):
    tensors, twin = files[format_name]
    assert tensors.keys() == twin.keys()
    assert tensors["wide.weight"].is_quantized == (format_name != "BF16")
    for key, tensor in tensors.items():
        assert torch.equal(tensor.read(torch.float32), twin[key]), key
        weight = tensor.read_quantized()
        assert tensor.stored_bytes == weight.data.nbytes + (0 if weight.scale is None else weight.scale.nbytes)


@given(st.data())
def test_lazy_views_equal_views_of_twin(files, data):
    tensors, twin = files[data.draw(st.sampled_from(FORMATS))]
    key = data.draw(st.sampled_from(sorted(twin)))
    lazy, expected = tensors[key], twin[key]
    for operation in data.draw(st.lists(st.sampled_from(["select_rows", "reshape", "transpose"]), max_size=4)):
        if operation == "select_rows":
            indices = torch.tensor(data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=16)))
            lazy, expected = lazy.select_rows(indices), expected[indices]
        elif operation == "reshape":
            shape = data.draw(st.sampled_from([(len(expected), -1), (*expected.shape, 1), (-1,), (1, -1)]))
            lazy, expected = lazy.reshape(shape), expected.reshape(shape)
        elif expected.ndim == 2:
            lazy, expected = lazy.transpose(), expected.T
    assert lazy.shape == expected.shape
    assert torch.equal(lazy.read(torch.float32), expected)


@pytest.mark.parametrize("format_name", ["int8_row", "Q4_K"])
def test_selected_rows_stay_quantized_and_only_their_bytes_are_read(files, format_name, monkeypatch):
    tensors, twin = files[format_name]
    counts, read_bytes = [], FileVersion.read_bytes
    monkeypatch.setattr(FileVersion, "read_bytes", lambda *args: counts.append(args[2]) or read_bytes(*args))
    weight = tensors["wide.weight"].select_rows(torch.arange(4, 8)).read_quantized()
    assert counts[0] == weight.data.nbytes == 4 * (256 if format_name == "int8_row" else 144)
    assert torch.equal(weight.dequantize(torch.float32), twin["wide.weight"][4:8])


def test_scalars_integers_and_metadata_are_read(tmp_path):
    expected = {"alpha": ONE.half(), "marker": torch.zeros(0), "position_ids": torch.arange(5)[None]}
    save_file(expected, tmp_path / "file.sft", {"title": "σ"})
    tensors, metadata = read_tensor_file(tmp_path / "file.sft")
    torch.testing.assert_close({key: tensor.read() for key, tensor in tensors.items()}, expected, rtol=0, atol=0)
    assert metadata == {"title": "σ"}


def test_file_that_changes_after_its_header_is_read_is_rejected(tmp_path):
    save_file({"x": ONE}, path := tmp_path / "file.safetensors")
    tensor = read_tensor_file(path).tensors["x"]
    save_file({"first": ONE * 2, "x": ONE}, path)
    with pytest.raises(SetupError, match="changed while it was loading"):
        tensor.read()


@pytest.mark.parametrize("format_name", ["e4m3", "Q8_0"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.9])
def test_truncated_file_is_rejected(tmp_path, format_name, fraction):
    path, _ = save_quantized({"a.weight": torch.ones(64, 32)}, tmp_path / "file", format_name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(SetupError, match="is truncated or corrupt"):
        read_tensor_file(path)


@pytest.mark.parametrize("item_type", [gguf.GGUFValueType.UINT8, gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY])
def test_gguf_array_longer_than_file_is_rejected(tmp_path, item_type):
    field = struct.pack("<Q1sIIQ", 1, b"a", gguf.GGUFValueType.ARRAY, item_type, 2**60)
    (path := tmp_path / "file.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 0, 1) + field)
    with pytest.raises(SetupError, match="is truncated or corrupt"):
        read_tensor_file(path)


def test_gguf_vocabulary_is_skipped(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "file.gguf", "qwen3")
    writer.add_token_list([f"token{index}é" for index in range(100)])
    writer.add_token_scores([0.5] * 100)
    writer.add_name("encoder")
    writer.add_tensor("a.weight", np.arange(6, dtype=np.float32))
    write_gguf(writer)
    tensors, metadata = read_tensor_file(tmp_path / "file.gguf")
    assert (tensors["a.weight"].read().tolist(), metadata["general.name"]) == ([0, 1, 2, 3, 4, 5], "encoder")


def test_empty_tensor_has_no_rows(tmp_path):
    save_file({"edm_mean": torch.empty(2**40, 0)}, tmp_path / "file.safetensors")
    assert read_tensor_file(tmp_path / "file.safetensors").tensors["edm_mean"].read().shape == (0,)


def make_layer(weight, scale=ONE, **marker):
    return {"a.weight": weight, "a.weight_scale": scale, "a.comfy_quant": encode_marker(marker)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight": PACKED, "a.weight.quant_state.bitsandbytes__nf4": ONE}, "with bitsandbytes nf4, which is"),
        (make_layer(PACKED, format="nvfp4"), "with nvfp4, which is"),
        (make_layer(FP8, format="mxfp8"), "with mxfp8, which is"),
        ({"a.weight": FP8, "a.weight_scale_inv": ONE}, "with block-wise fp8"),
        ({"a.qweight": INT8, "a.wscales": ONE}, "with Nunchaku"),
        ({"a.weight": INT8, "a.weight_scale": ONE}, "int8 weights that have no comfy_quant marker"),
        (make_layer(FP8, format="int8_tensorwise"), "marked as int8_tensorwise, but its weight is float8_e4m3fn"),
        (make_layer(PACKED, format="float8_e4m3fn"), "marked as float8_e4m3fn, but its weight is uint8"),
        (make_layer(FP8, torch.ones(1, 4), format="float8_e4m3fn"), r"scale of shape \[1, 4\]"),
        (make_layer(INT8, format="int8_tensorwise", convrot=True), "convrot_groupsize=256, .* in_features=16"),
        ({"a.weight": FP8, "a.comfy_quant": encode_marker({"format": "float8_e4m3fn"})}, "has no weight_scale"),
        ({"a.weight": FP8, "a.comfy_quant": encode_marker([1])}, "invalid comfy_quant marker"),
    ],
)
def test_unsupported_quantization_is_rejected_by_name(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "file.safetensors")
    with pytest.raises(SetupError, match=message):
        read_tensor_file(tmp_path / "file.safetensors")


def test_unsupported_gguf_type_is_rejected_by_name(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "file.gguf", "flux")
    writer.add_tensor("a.weight", np.zeros((2, 66), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ2_XXS)
    write_gguf(writer)
    with pytest.raises(SetupError, match=r"GGUF type IQ2_XXS; supported: .*Q4_K"):
        read_tensor_file(tmp_path / "file.gguf")


@pytest.mark.parametrize("is_required", [False, True])
def test_both_layouts_can_require_unquantized_activations(tmp_path, is_required):
    marker = {"format": "float8_e4m3fn", "full_precision_matrix_mult": is_required}
    metadata = {"_quantization_metadata": json.dumps({"layers": {"new": marker}})}
    old = {"old.scaled_fp8": torch.zeros(2 * is_required), "old.a.weight": FP8, "old.a.scale_weight": ONE}
    save_file(old | {"new.weight": FP8.clone(), "new.weight_scale": ONE * 2}, tmp_path / "file.safetensors", metadata)
    tensors = read_tensor_file(tmp_path / "file.safetensors").tensors
    assert [tensor.format.allow_fp8_matmul for tensor in tensors.values()] == [not is_required] * 2
