"""Writes full-size checkpoints at the speed of the disk, by repeating blocks of random weights in little memory."""

import functools
import json
import math
from pathlib import Path

import accelerate
import torch

from benchmarks.weights import PIPELINE_FACTORIES

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # The shape and the dtype of each tensor.

_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}
_BLOCK_SIZE = 1_048_573  # A prime, so that no two rows of a weight are equal.
_FP8_SCALE = 2**-11
_FLUX_WIDTH = 3072


def save_tiled_pipeline(family: str, directory: Path, dtype: torch.dtype, skip: tuple[str, ...] = ()) -> Path:
    """Save a diffusers directory, unless it exists. The components in `skip` get a config but no weights."""
    if (directory / "model_index.json").exists():
        return directory
    pipeline = _make_skeleton(family)
    for name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module):
            is_diffusers = hasattr(component, "save_config")
            (component.save_config if is_diffusers else component.config.save_pretrained)(directory / name)
            if name not in skip:
                filename = "diffusion_pytorch_model.safetensors" if is_diffusers else "model.safetensors"
                _save_layout(_get_layout(component, dtype), directory / name / filename)
        elif component is not None:
            component.save_pretrained(directory / name)
    pipeline.save_config(directory)
    return directory


def save_flux_split_files(directory: Path) -> dict:
    """Save FLUX.1 dev as split files, with the denoiser and T5 in scaled fp8. Return its `ModelSpec` fields."""
    skip = ("transformer", "text_encoder", "text_encoder_2")
    parts = save_tiled_pipeline("flux", directory / "parts", torch.bfloat16, skip)
    pipeline = _make_skeleton("flux")
    layouts = {
        "flux1-dev-fp8-scaled": _convert_to_scaled_fp8(_get_original_flux_layout()),
        "clip_l": _get_layout(pipeline.text_encoder, torch.float16),
        "t5xxl-fp8-scaled": _convert_to_scaled_fp8(_get_layout(pipeline.text_encoder_2, torch.float16)),
    }
    source, *encoders = (_save_layout(layout, directory / f"{name}.safetensors") for name, layout in layouts.items())
    return {"source": str(source), "parts": str(parts), "text_encoders": tuple(map(str, encoders))}


def _make_skeleton(family: str):
    with accelerate.init_empty_weights():
        return PIPELINE_FACTORIES[family]()


def _get_layout(module: torch.nn.Module, dtype: torch.dtype) -> Layout:
    return {name: (tuple(parameter.shape), dtype) for name, parameter in module.named_parameters()}


def _get_original_flux_layout() -> Layout:
    width = _FLUX_WIDTH
    layers = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, size in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (width, size), f"{name}.out_layer": (width, width)}
    streams = [f"double_blocks.{index}.{stream}_" for index in range(19) for stream in ("img", "txt")]
    blocks = [f"single_blocks.{index}." for index in range(38)]
    for prefixes, multiples in (
        (streams, {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}),
        (blocks, {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}),
    ):
        layers |= {prefix + name: (m * width, n * width) for prefix in prefixes for name, (m, n) in multiples.items()}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    for prefix in (*(f"{stream}attn." for stream in streams), *blocks):
        shapes |= {f"{prefix}norm.{kind}_norm.scale": (128,) for kind in ("query", "key")}
    return {name: (shape, torch.bfloat16) for name, shape in shapes.items()}


def _convert_to_scaled_fp8(layout: Layout) -> Layout:
    converted = layout | {"scaled_fp8": ((0,), torch.float8_e4m3fn)}
    for name, (shape, _) in layout.items():
        if len(shape) == 2 and "block" in name and "attention_bias" not in name:
            converted[name] = (shape, torch.float8_e4m3fn)
            converted[name.removesuffix("weight") + "scale_weight"] = ((), torch.float32)
    return converted


def _save_layout(layout: Layout, path: Path) -> Path:
    """Stream a safetensors file, unless it exists. The library's writer needs every tensor in memory."""
    if path.exists():
        return path
    header, offset = {}, 0
    for name, (shape, dtype) in layout.items():
        end = offset + math.prod(shape) * dtype.itemsize
        header[name], offset = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (offset, end)}, end
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for index, (name, (shape, dtype)) in enumerate(layout.items()):
            block, shift = _get_block(*_get_distribution(name, shape, dtype), dtype), index * dtype.itemsize
            block = block[shift:] + block[:shift]  # OpenVINO would store equal tensors only once.
            block_count, remainder = divmod(math.prod(shape) * dtype.itemsize, len(block))
            file.writelines([*[block] * block_count, block[:remainder]])
    return partial_path.rename(path)


def _get_distribution(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[float, float]:
    """Return a mean and a standard deviation that keep activations near unit variance."""
    if name.endswith("scale_weight"):
        return _FP8_SCALE, 0
    if math.prod(shape[1:]) == 1:
        return (0, 0.01) if name.endswith("bias") else (1, 0)
    is_scaled = dtype == torch.float8_e4m3fn
    return 0, (3 * math.prod(shape[1:])) ** -0.5 / (_FP8_SCALE if is_scaled else 1)


@functools.cache
def _get_block(mean: float, std: float, dtype: torch.dtype) -> bytes:
    values = mean + std * torch.randn(_BLOCK_SIZE, generator=torch.Generator().manual_seed(0))
    return values.to(dtype).view(torch.uint8).numpy().tobytes()
