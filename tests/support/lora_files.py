"""Writers of LoRA files in each trainer's layout, with the hand-computed merge of each.

A writer adapts the weights as its trainer sees them, fused projections included. It never names the model's own
layers: each weight is a view, a tensor of indices into the component's concatenated parameters.
"""

import copy
import functools
import json
import math
import random
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch import nn

from testing.tiny_pipelines import FAMILY_FACTORIES, save_tiny_unet
from tests.support.original_layout import convert_denoiser

KOHYA_SUFFIXES = (".lora_down.weight", ".lora_up.weight")
PEFT_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
MATRIX_ALGORITHMS = (
    *("lora", "tucker", "loha", "loha_tucker", "lokr", "lokr_full", "lokr_both", "lokr_tucker"),
    *("dora_input", "dora_output", "dora_peft", "dora_loha", "dora_lokr", "diff", "replacement", "lora_bias"),
)


def get_components(pipeline):
    """Return the denoiser, then the text encoders."""
    names = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")
    return {name: module for name in names if (module := getattr(pipeline, name, None))}


def flatten_parameters(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def _create_index_module(module):
    module = copy.deepcopy(module).double()
    nn.utils.vector_to_parameters(torch.arange(len(flatten_parameters(module))).double(), module.parameters())
    return module


def get_diffusers_tensors(module):
    tensors = {name: tensor for name, tensor in module.named_parameters() if not re.search(r"visual\.|lm_head", name)}
    if type(module).__name__ == "CLIPTextModel":  # Trainers use the names of transformers 4.
        return {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
    return tensors


def get_original_tensors(module):
    return convert_denoiser(module) if "diffusers" in type(module).__module__ else get_diffusers_tensors(module)


def _rename_tensors(tensors, rules):
    """Keep the tensors that a rule matches."""
    return {
        re.sub(pattern, replacement, name): tensor
        for name, tensor in tensors.items()
        for pattern, replacement in rules.items()
        if re.search(pattern, name)
    }


def _get_xlabs_tensors(module):
    tensors = convert_denoiser(module)
    tensors = {
        name: tensor[: 3 * module.inner_dim] if "linear1" in name else tensor for name, tensor in tensors.items()
    }
    rules = {r"img_attn.(qkv|proj)": r"processor.\1_lora1", r"txt_attn.(qkv|proj)": r"processor.\1_lora2"}
    return _rename_tensors(tensors, rules | {"linear1": "processor.qkv_lora", "linear2": "processor.proj_lora"})


def _get_diffsynth_tensors(module):
    rules = {"linear1": "to_qkv_mlp", "linear2": "proj_out", "modulation.lin": "norm.linear"}
    for stream, letter in (("img", "a"), ("txt", "b")):
        names = {
            "attn.qkv": "attn.{}_to_qkv",
            "attn.proj": "attn.{}_to_out",
            "mlp": "ff_{}",
            "mod.lin": "norm1_{}.linear",
        }
        rules |= {rf"double_(blocks.\d+).{stream}_{old}": r"\1." + new.format(letter) for old, new in names.items()}
    return _rename_tensors(convert_denoiser(module), rules)


def _get_fused_diffusers_tensors(module):
    rules = {"double_blocks(.*)img_attn.qkv": r"transformer_blocks\1attn.to_qkv"}
    rules["double_blocks(.*)txt_attn.qkv"] = r"transformer_blocks\1attn.to_added_qkv"
    return _rename_tensors(convert_denoiser(module), rules)


def _get_attention_processor_tensors(module):
    rules = {r"(attn\d)\.(to_[qkv]|to_out)(\.0)?": r"\1.processor.\2_lora", r"attn\.(\w+)_proj": r"attn.to_\1_lora"}
    return _rename_tensors(get_diffusers_tensors(module), rules)


@dataclass(frozen=True)
class Layout:
    prefixes: tuple[str, ...]  # Of the denoiser, then of each text encoder that is adapted. "{}" is the component.
    get_tensors: Callable = get_diffusers_tensors
    suffixes: tuple[str, str] = PEFT_SUFFIXES
    alpha_storage: str | None = None  # "tensor", "metadata" or "file"; the last two are PEFT's config.
    use_rslora: bool = False


_DIFFUSERS_PREFIXES = ("{}.",) * 4
_NUMBERED_ENCODERS = ("lora_te1_", "lora_te2_", "lora_te3_")
_KOHYA = {"suffixes": KOHYA_SUFFIXES, "alpha_storage": "tensor"}
_COMFYUI_ENCODERS = {
    "stable_diffusion": ["clip_l"],
    "sdxl": ["clip_l", "clip_g"],
    "sd3": ["clip_l", "clip_g", "t5xxl"],
    "flux": ["clip_l", "t5xxl"],
    "qwen_image": ["qwen25_7b"],
    "z_image": ["qwen3_4b"],
    "flux2_klein": ["qwen3_4b"],
    "krea2": ["qwen3vl_4b"],
}


def get_layouts(family):
    """Return by name each layout that some trainer writes for `family`, a key of `FAMILY_FACTORIES`."""
    encoders = [f"text_encoders.{name}.transformer." for name in _COMFYUI_ENCODERS.get(family, [])]
    kohya_encoders = {0: (), 1: ("lora_te_",)}.get(len(encoders), _NUMBERED_ENCODERS)
    if family == "flux":
        kohya_encoders = ("lora_te1_", "lora_te3_")
    is_unet = family in ("pixel_unet", "latent_unet", "stable_diffusion", "sdxl")
    layouts = {
        "diffusers": Layout(_DIFFUSERS_PREFIXES),
        "diffusers_metadata": Layout(_DIFFUSERS_PREFIXES, alpha_storage="metadata"),
        "diffusers_alpha": Layout(_DIFFUSERS_PREFIXES, alpha_storage="tensor"),
        "diffusers_lora_dot": Layout(_DIFFUSERS_PREFIXES, suffixes=(".lora.down.weight", ".lora.up.weight")),
        "peft": Layout(("base_model.model.",), alpha_storage="file"),
        "peft_rslora": Layout(("base_model.model.",), alpha_storage="file", use_rslora=True),
        "diffsynth": Layout(("",), suffixes=(".lora_A.default.weight", ".lora_B.default.weight")),
        "lycoris": Layout(("lycoris_",), **_KOHYA),
        "musubi": Layout(("lora_unet_", *kohya_encoders), **_KOHYA),  # Also kohya's layout for Stable Diffusion 1.
        "onetrainer": Layout(_DIFFUSERS_PREFIXES, **_KOHYA),
        "onetrainer_legacy": Layout(("lora_unet_" if is_unet else "lora_transformer_", *_NUMBERED_ENCODERS), **_KOHYA),
        "ai_toolkit": Layout(("diffusion_model.",)),
    }
    if encoders:
        layouts["kohya"] = Layout(("lora_unet_", *kohya_encoders), get_original_tensors, **_KOHYA)
        layouts["comfyui"] = Layout(("diffusion_model.", *encoders), get_original_tensors, **_KOHYA)
        layouts["comfyui_peft"] = Layout(("diffusion_model.",), get_original_tensors)
        layouts["original"] = Layout(("",), get_original_tensors, alpha_storage="tensor")
    if is_unet and encoders:
        suffixes = (".down.weight", ".up.weight")
        layouts["attention_processor"] = Layout(_DIFFUSERS_PREFIXES, _get_attention_processor_tensors, suffixes)
    if family == "flux":
        layouts["xlabs"] = Layout(("",), _get_xlabs_tensors, (".down.weight", ".up.weight"))
        layouts["diffsynth_fused"] = Layout(("",), _get_diffsynth_tensors, layouts["diffsynth"].suffixes)
    if family == "flux2_klein":
        layouts["lycoris_fused"] = Layout(("lycoris_",), _get_fused_diffusers_tensors, **_KOHYA)
    return layouts


def get_algorithms(layout):
    """The layouts of XLabs and of attention processors hold only plain LoRAs."""
    return ("lora",) if layout.suffixes[0] == ".down.weight" else MATRIX_ALGORITHMS


def _split_size(size):
    return next(((factor, size // factor) for factor in (4, 3, 2) if size % factor == 0), (1, size))


def _create_product(shape, rank, names, *, tucker=False):
    """Return a low-rank tensor of `shape`, and its factors under `names`: LyCORIS' up, down and Tucker core."""
    rows, columns, *kernel = shape
    if tucker and kernel:
        up, down, core = torch.randn(rank, rows), torch.randn(rank, columns), torch.randn(rank, rank, *kernel)
        return torch.einsum("abhw,ao,bi->oihw", core, up, down), dict(zip(names, (up, down, core), strict=True))
    up, down = torch.randn(rows, rank), torch.randn(rank, math.prod(shape[1:]))
    return (up @ down).view(shape), {names[0]: up, names[1]: down}


def _create_delta(algorithm, shape, rank, suffixes):
    """Return an algorithm's product before alpha / rank, and its tensors by suffix. The first tensor is linear."""
    rows, columns, *kernel = shape
    tucker = "tucker" in algorithm
    if "loha" in algorithm:
        first, second = (
            _create_product(shape, rank, (f".hada_w{i}_a", f".hada_w{i}_b", f".hada_t{i}"), tucker=tucker) for i in "12"
        )
        return first[0] * second[0], first[1] | second[1]
    if "lokr" in algorithm:
        left_shape, right_shape = zip(_split_size(rows), _split_size(columns), strict=True)
        left, right = torch.randn(left_shape), torch.randn(*right_shape, *kernel)
        left_tensors, right_tensors = {".lokr_w1": left}, {".lokr_w2": right}
        if algorithm == "lokr_both":
            left, left_tensors = _create_product(left_shape, rank, (".lokr_w1_a", ".lokr_w1_b"))
        if algorithm != "lokr_full":
            right, right_tensors = _create_product(
                right.shape, rank, (".lokr_w2_a", ".lokr_w2_b", ".lokr_t2"), tucker=tucker
            )
        return torch.einsum("ab,cd...->acbd...", left, right).reshape(shape), left_tensors | right_tensors
    up, down = torch.randn(rows, rank, *[1] * len(kernel)), torch.randn(rank, *shape[1:])
    if tucker and kernel:
        down, mid = torch.randn(rank, columns, 1, 1), torch.randn(rank, rank, *kernel)
        product = torch.einsum("oa,abhw,bi->oihw", up[:, :, 0, 0], mid, down[:, :, 0, 0])
        return product, {suffixes[1]: up, suffixes[0]: down, ".lora_mid.weight": mid}
    return (up.flatten(1) @ down.flatten(1)).view(shape), {suffixes[1]: up, suffixes[0]: down}


def create_adapter(algorithm, weight, rank, scale, size, suffixes=KOHYA_SUFFIXES):
    """Return one layer's tensors by suffix, and its adapted weight. The delta's RMS is `size` times the weight's."""
    target_rms = size * (weight.square().mean().sqrt() or 1)
    if algorithm in ("diff", "replacement"):
        delta = target_rms * torch.randn_like(weight)
        return {".diff": delta} if algorithm == "diff" else {".set_weight": weight + delta}, weight + delta
    product, tensors = _create_delta(algorithm, weight.shape, rank, suffixes)
    scale = 1 if algorithm == "lokr_full" else scale  # Without a rank, alpha is unused.
    factor = target_rms / (scale * product).square().mean().sqrt()
    tensors[next(iter(tensors))] = tensors[next(iter(tensors))] * factor
    adapted = weight + scale * factor * product
    if algorithm.startswith("dora"):
        kept_axis = int(algorithm in ("dora_input", "dora_lokr") and weight.shape[1] > 1)
        axes = [axis for axis in range(weight.ndim) if axis != kept_axis]
        norms = adapted.square().sum(axes, keepdim=True).sqrt()
        magnitude = norms * (1 + size * torch.randn_like(norms))
        adapted = magnitude * adapted / norms
        tensors |= (
            {".lora_magnitude_vector": magnitude.flatten()} if algorithm == "dora_peft" else {".dora_scale": magnitude}
        )
    return tensors, adapted


@dataclass
class LoraData:
    """A LoRA's file contents, and what it adds to each component's `flatten_parameters` at scale 1."""

    tensors: dict = field(default_factory=dict)
    deltas: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    has_config_file: bool = False

    def save(self, directory, name="lora"):
        """Write the file into `directory`, and return its path."""
        path = directory / f"{name}.safetensors"
        metadata = {"lora_adapter_metadata": json.dumps(self.config)} if self.config else None
        if self.has_config_file:
            path, metadata = directory / name / "adapter_model.safetensors", None
            path.parent.mkdir(exist_ok=True)
            path.with_name("adapter_config.json").write_text(json.dumps(self.config))
        save_file({key: tensor.contiguous() for key, tensor in self.tensors.items()}, path, metadata)
        return str(path)


class LoraWriter:
    """Creates LoRAs for `modules`, the result of `get_components`."""

    def __init__(self, modules):
        self.modules = modules
        self.weights = {name: flatten_parameters(module) for name, module in modules.items()}
        self._index_modules = {name: _create_index_module(module) for name, module in modules.items()}

    def create(self, layout, algorithms=("lora",), *, seed=0, size=0.3, fraction=1.0, pattern="", ranks=(1, 2, 3, 5)):
        """Adapt a random `fraction` of the layers that match `pattern`, with random ranks, alphas and algorithms."""
        torch.manual_seed(seed)
        generator, lora = random.Random(seed), LoraData(has_config_file=layout.alpha_storage == "file")
        for (component, module), prefix in zip(self._index_modules.items(), layout.prefixes, strict=False):
            weights, views = self.weights[component], layout.get_tensors(module)
            deltas = lora.deltas[component] = torch.zeros_like(weights)
            config = {"r": 2, "lora_alpha": 1, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": layout.use_rslora}
            for key, view in views.items():
                layer, _, parameter = key.rpartition(".")
                if (
                    parameter not in ("weight", "scale")
                    or not re.search(pattern, layer)
                    or generator.random() > fraction
                ):
                    continue
                algorithm, rank, alpha = (
                    generator.choice(algorithms),
                    generator.choice(ranks),
                    generator.choice((1, 2.5, 8)),
                )
                is_matrix = view.ndim > 1 and not re.search(
                    r"(embedding|embedding_table|embed_tokens|shared|_bias)$", layer
                )
                if not is_matrix and algorithm not in ("diff", "replacement"):
                    continue
                scale = alpha / (math.sqrt(rank) if layout.use_rslora else rank) if layout.alpha_storage else 1
                indices = view.detach().long()
                tensors, adapted = create_adapter(algorithm, weights[indices], rank, scale, size, layout.suffixes)
                deltas[indices] = adapted - weights[indices]
                if algorithm in ("diff", "lora_bias") and (bias_view := views.get(f"{layer}.bias")) is not None:
                    bias = size / 10 * torch.randn(len(bias_view))
                    tensors |= {".diff_b": bias} if algorithm == "diff" else {".lora_B.bias": bias / scale}
                    deltas[bias_view.detach().long()] = bias
                if layout.alpha_storage == "tensor" and algorithm not in ("diff", "replacement"):
                    tensors[".alpha"] = torch.tensor(float(alpha))
                config["rank_pattern"][f"^{layer}"] = rank
                config["alpha_pattern"][f"^{layer}"] = alpha / scale if algorithm == "lokr_full" else alpha
                stem = prefix + layer.replace(".", "_") if prefix.endswith("_") else prefix.format(component) + layer
                lora.tensors |= {stem + suffix: tensor for suffix, tensor in tensors.items()}
            if layout.alpha_storage in ("metadata", "file"):
                config_prefix = f"{component}." if layout.alpha_storage == "metadata" else ""
                lora.config |= {config_prefix + name: value for name, value in config.items()}
        return lora

    def compute_merged_weights(self, *scaled_loras):
        """Return each component's `flatten_parameters` with every (LoraData, scale) merged."""
        return {
            name: weights + sum(scale * lora.deltas.get(name, 0) for lora, scale in scaled_loras)
            for name, weights in self.weights.items()
        }


@functools.cache
def get_writer(family):
    """Return a shared writer for the tiny pipeline of `family`. Its modules must not be changed."""
    torch.manual_seed(0)
    if family == "pixel_unet":
        with tempfile.TemporaryDirectory() as directory:
            return LoraWriter({"unet": save_tiny_unet(directory)})
    return LoraWriter(get_components(FAMILY_FACTORIES[family]()))
