"""The names that other key layouts give to the layers of diffusers' and transformers' modules.

Each rule rewrites the name of a layer that the model has. Layers that get the same name, followed by "#" and a
position, are the row blocks of one fused projection.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

_Rules = Mapping[str, str | Callable[[re.Match[str]], str]]

SWAPPED = "~"  # Marks a modulation layer whose two halves, shift and scale, are in the other order.


def _create_qkv_rules(pattern: str, fused_name: str) -> dict[str, str]:
    return {pattern.replace("{}", kind) + "$": f"{fused_name}#{position}" for position, kind in enumerate("qkv")}


def _create_block_rules(block_pattern: str, block_name: str, rules: Mapping[str, str]) -> dict[str, str]:
    return {rf"^{block_pattern}\.{pattern}": f"{block_name}.{name}" for pattern, name in rules.items()}


_DOUBLE_BLOCK, _SINGLE_BLOCK = r"transformer_blocks\.(\d+)", r"single_transformer_blocks\.(\d+)"

# Black Forest Labs' layout, which kohya and ComfyUI use.
_FLUX = {
    **_create_block_rules(
        _DOUBLE_BLOCK,
        r"double_blocks.\1",
        {
            **_create_qkv_rules("attn.to_{}", "img_attn.qkv"),
            **_create_qkv_rules("attn.add_{}_proj", "txt_attn.qkv"),
            "attn.to_out.0": "img_attn.proj",
            "attn.to_add_out": "txt_attn.proj",
            "attn.norm_q": "img_attn.norm.query_norm",
            "attn.norm_k": "img_attn.norm.key_norm",
            "attn.norm_added_q": "txt_attn.norm.query_norm",
            "attn.norm_added_k": "txt_attn.norm.key_norm",
            "ff.net.0.proj": "img_mlp.0",
            "ff.net.2": "img_mlp.2",
            "ff_context.net.0.proj": "txt_mlp.0",
            "ff_context.net.2": "txt_mlp.2",
            "norm1.linear": "img_mod.lin",
            "norm1_context.linear": "txt_mod.lin",
        },
    ),
    **_create_block_rules(
        _SINGLE_BLOCK,
        r"single_blocks.\1",
        {
            **_create_qkv_rules("attn.to_{}", "linear1"),
            "proj_mlp": "linear1#3",
            "proj_out": "linear2",
            "norm.linear": "modulation.lin",
            "attn.norm_q": "norm.query_norm",
            "attn.norm_k": "norm.key_norm",
        },
    ),
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    "^time_text_embed.timestep_embedder": "time_in",
    "^time_text_embed.text_embedder": "vector_in",
    "^time_text_embed.guidance_embedder": "guidance_in",
    "linear_1$": "in_layer",
    "linear_2$": "out_layer",
    "^norm_out.linear": f"final_layer.adaLN_modulation.1{SWAPPED}",
    "^proj_out": "final_layer.linear",
}
_FLUX_XLABS = {
    **_create_block_rules(
        _DOUBLE_BLOCK,
        r"double_blocks.\1.processor",
        {
            **_create_qkv_rules("attn.to_{}", "qkv1"),
            **_create_qkv_rules("attn.add_{}_proj", "qkv2"),
            "attn.to_out.0": "proj1",
            "attn.to_add_out": "proj2",
        },
    ),
    **_create_block_rules(
        _SINGLE_BLOCK, r"single_blocks.\1.processor", {**_create_qkv_rules("attn.to_{}", "qkv"), "proj_out": "proj"}
    ),
}
_FLUX_COMFYUI_QKV = _create_qkv_rules(rf"^{_SINGLE_BLOCK}.attn.to_{{}}", r"single_blocks.\1.linear1_qkv")
_FLUX_DIFFSYNTH = {
    **_create_block_rules(
        _DOUBLE_BLOCK,
        r"blocks.\1",
        {
            **_create_qkv_rules("attn.to_{}", "attn.a_to_qkv"),
            **_create_qkv_rules("attn.add_{}_proj", "attn.b_to_qkv"),
            "attn.to_out.0": "attn.a_to_out",
            "attn.to_add_out": "attn.b_to_out",
            "ff.net.0.proj": "ff_a.0",
            "ff.net.2": "ff_a.2",
            "ff_context.net.0.proj": "ff_b.0",
            "ff_context.net.2": "ff_b.2",
            "norm1.linear": "norm1_a.linear",
            "norm1_context.linear": "norm1_b.linear",
        },
    ),
    **_create_block_rules(
        _SINGLE_BLOCK,
        r"single_blocks.\1",
        {
            **_create_qkv_rules("attn.to_{}", "to_qkv_mlp"),
            "proj_mlp": "to_qkv_mlp#3",
            "proj_out": "proj_out",
            "norm.linear": "norm.linear",
        },
    ),
}

# The single blocks are fused in both layouts, so FLUX.1's rules find nothing more in them than the norms.
_FLUX2: _Rules = {
    rf"^{_SINGLE_BLOCK}.attn.to_qkv_mlp_proj": r"single_blocks.\1.linear1",
    rf"^{_SINGLE_BLOCK}.attn.to_out": r"single_blocks.\1.linear2",
    rf"^{_DOUBLE_BLOCK}.ff.linear_(in|out)": lambda m: f"double_blocks.{m[1]}.img_mlp.{2 * (m[2] == 'out')}",
    rf"^{_DOUBLE_BLOCK}.ff_context.linear_(in|out)": lambda m: f"double_blocks.{m[1]}.txt_mlp.{2 * (m[2] == 'out')}",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    "^time_guidance_embed": "time_text_embed",
    **_FLUX,
}
# diffusers' names for fused projections, which LyCORIS and OneTrainer can adapt.
_FUSED_PROJECTIONS = [
    _create_qkv_rules("attn.to_{}", f"attn.{prefix}qkv")
    | _create_qkv_rules("attn.add_{}_proj", f"attn.{prefix}added_qkv")
    for prefix in ("to_", "")
]

_KREA2: _Rules = {
    "^transformer_blocks": "blocks",
    "^text_fusion": "txtfusion",
    "attn.to_([qkv])$": r"attn.w\1",
    "attn.to_out.0": "attn.wo",
    "attn.to_gate": "attn.gate",
    "attn.norm_([qk])": r"attn.qknorm.\1norm",
    r"\.ff\.": ".mlp.",
    r"\.norm1": ".prenorm",
    r"\.norm2": ".postnorm",
    "^img_in": "first",
    r"^time_embed.linear_(\d)": lambda m: f"tmlp.{2 * int(m[1]) - 2}",
    "^time_mod_proj": "tproj.1",
    "^txt_in.norm": "txtmlp.0",
    r"^txt_in.linear_(\d)": lambda m: f"txtmlp.{2 * int(m[1]) - 1}",
    "^final_layer": "last",
}

_Z_IMAGE = {
    **_create_qkv_rules("attention.to_{}", "attention.qkv"),
    "attention.to_out.0": "attention.out",
    "attention.norm_([qk])": r"attention.\1_norm",
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
}

# diffusers before PEFT kept a LoRA in each attention's processor.
_ATTENTION_PROCESSOR = {r"\.(to_[qkv]|to_out)(\.0)?$": r".processor.\1"}
_CLIP_ATTENTION_PROCESSOR = {r"self_attn\.(\w+)_proj": r"self_attn.to_\1"}


def _create_sd3_rules(layers: Collection[str]) -> _Rules:
    """Stability AI's layout. The last block's text stream has a final norm, with two modulation vectors."""
    last_block = sum(name.endswith(".norm1.linear") for name in layers) - 1
    block_rules = {
        **_create_qkv_rules("(attn2?).to_{}", r"x_block.\2.qkv"),
        **_create_qkv_rules("attn.add_{}_proj", "context_block.attn.qkv"),
        "(attn2?).to_out.0": r"x_block.\2.proj",
        "attn.to_add_out": "context_block.attn.proj",
        "(attn2?).norm_([qk])": r"x_block.\2.ln_\3",
        "attn.norm_added_([qk])": r"context_block.attn.ln_\2",
        "ff.net.0.proj": "x_block.mlp.fc1",
        "ff.net.2": "x_block.mlp.fc2",
        "ff_context.net.0.proj": "context_block.mlp.fc1",
        "ff_context.net.2": "context_block.mlp.fc2",
        "norm1.linear": "x_block.adaLN_modulation.1",
        "norm1_context.linear": "context_block.adaLN_modulation.1",
    }
    return {
        rf"^transformer_blocks\.{last_block}\.norm1_context.linear": rf"\g<0>{SWAPPED}",
        **_create_block_rules(_DOUBLE_BLOCK, r"joint_blocks.\1", block_rules),
        "^pos_embed.proj": "x_embedder.proj",
        "^time_text_embed.timestep_embedder": "t_embedder",
        "^time_text_embed.text_embedder": "y_embedder",
        "linear_1$": "mlp.0",
        "linear_2$": "mlp.2",
        "^norm_out.linear": f"final_layer.adaLN_modulation.1{SWAPPED}",
        "^proj_out": "final_layer.linear",
    }


def _create_unet_rules(layers: Collection[str]) -> _Rules:
    """CompVis' layout, which numbers the ResNet blocks of each half consecutively."""
    stride = sum(bool(re.fullmatch(r"up_blocks\.0\.resnets\.\d+\.conv1", name)) for name in layers)
    positions = {"resnets": 0, "attentions": 1}

    def rename_upsampler(match: re.Match[str]) -> str:
        has_attention = f"up_blocks.{match[1]}.attentions.0.proj_in" in layers
        return f"output_blocks.{stride * int(match[1]) + stride - 1}.{1 + has_attention}"

    return {
        r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
        r"^add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
        "^conv_in": "input_blocks.0.0",
        "^conv_norm_out": "out.0",
        "^conv_out": "out.2",
        r"(resnets\.\d+)\.norm1": r"\1.in_layers.0",
        r"(resnets\.\d+)\.conv1": r"\1.in_layers.2",
        r"(resnets\.\d+)\.norm2": r"\1.out_layers.0",
        r"(resnets\.\d+)\.conv2": r"\1.out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
        r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        "^mid_block.attentions.0": "middle_block.1",
        r"^down_blocks.(\d).downsamplers.0.conv": lambda m: f"input_blocks.{stride * int(m[1]) + stride}.0.op",
        r"^down_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
            f"input_blocks.{stride * int(m[1]) + int(m[3]) + 1}.{positions[m[2]]}"
        ),
        r"^up_blocks.(\d).upsamplers.0": rename_upsampler,
        r"^up_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
            f"output_blocks.{stride * int(m[1]) + int(m[3])}.{positions[m[2]]}"
        ),
    }


def _get_layouts(class_name: str, layers: Collection[str]) -> list[_Rules]:
    match class_name:
        case "UNet2DConditionModel":
            return [_create_unet_rules(layers), _ATTENTION_PROCESSOR]
        case "SD3Transformer2DModel":
            return [_create_sd3_rules(layers)]
        case "FluxTransformer2DModel":
            return [_FLUX, _FLUX_XLABS, _FLUX_COMFYUI_QKV, _FLUX_DIFFSYNTH]
        case "Flux2Transformer2DModel":
            return [_FLUX2, *_FUSED_PROJECTIONS]
        case "Krea2Transformer2DModel":
            return [_KREA2, {r"to_out\.0": "to_out"}]
        case "QwenImage21Transformer2DModel":  # ComfyUI fuses the two input projections of the MLP.
            return [{"img_mlp.gate_layer": "img_mlp.gate_up#0", "img_mlp.proj": "img_mlp.gate_up#1"}]
        case "ZImageTransformer2DModel":
            return [_Z_IMAGE]
        case "CLIPTextModel" | "CLIPTextModelWithProjection":
            return [_CLIP_ATTENTION_PROCESSOR]
    return [_ATTENTION_PROCESSOR]


def iterate_aliases(class_name: str, layers: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (alias, layer) for each other name of each of `layers`, which belong to a module of `class_name`."""
    for rules in _get_layouts(class_name, layers):
        compiled_rules = [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]
        for layer in layers:
            alias = layer
            for pattern, replacement in compiled_rules:
                alias = pattern.sub(replacement, alias)
            if alias != layer:
                yield alias, layer
