"""Writers of single-file checkpoints in the key layouts of their publishers and of ComfyUI, and of LoRA files."""

import re

import gguf
import torch
from safetensors.torch import save_file

_RESNET_KEYS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_UNET_RULES = {
    r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d.)(\w+)": lambda m: m[1] + _RESNET_KEYS[m[2]],
    r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block.attentions.0": "middle_block.1",
}
_VAE_ATTENTION_KEYS = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
_OPEN_CLIP_RULES = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}
_TIME_EMBEDDER = r"^time_text_embed.{}_embedder.linear_(\d)"
_OUTPUT_RULES = {"^proj_out": "final_layer.linear", "^norm_out.linear": "final_layer.adaLN_modulation.1"}
_SD3_RULES = _OUTPUT_RULES | {
    "^pos_embed.pos_embed": "pos_embed",
    "^pos_embed.proj": "x_embedder.proj",
    _TIME_EMBEDDER.format("timestep"): lambda m: f"t_embedder.mlp.{2 * int(m[1]) - 2}",
    _TIME_EMBEDDER.format("text"): lambda m: f"y_embedder.mlp.{2 * int(m[1]) - 2}",
    "^transformer_blocks": "joint_blocks",
    r"(attn2?).to_q": r"x_block.\1.qkv",
    r"(attn2?).to_out.0": r"x_block.\1.proj",
    r"(attn2?).norm_([qk])": r"x_block.\1.ln_\2",
    "attn.add_q_proj": "context_block.attn.qkv",
    "attn.to_add_out": "context_block.attn.proj",
    "attn.norm_added_([qk])": r"context_block.attn.ln_\1",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    r"ff(_context)?.net.(0.proj|2)": lambda m: f"{'context' if m[1] else 'x'}_block.mlp.fc{1 + (m[2] == '2')}",
}
_FLUX_LAYERS = {"1": "in_layer", "2": "out_layer"}
_FLUX_NORMS = {"q": "norm.query_norm.scale", "k": "norm.key_norm.scale"}
_FLUX_RULES = _OUTPUT_RULES | {
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    _TIME_EMBEDDER.format("timestep"): lambda m: f"time_in.{_FLUX_LAYERS[m[1]]}",
    _TIME_EMBEDDER.format("text"): lambda m: f"vector_in.{_FLUX_LAYERS[m[1]]}",
    _TIME_EMBEDDER.format("guidance"): lambda m: f"guidance_in.{_FLUX_LAYERS[m[1]]}",
    "^single_transformer_blocks": "single_blocks",
    r"^(single.*)attn.to_q": r"\1linear1",
    r"^(single.*)proj_out": r"\1linear2",
    r"^(single.*)norm.linear": r"\1modulation.lin",
    r"^(single.*)attn.norm_([qk]).weight": lambda m: m[1] + _FLUX_NORMS[m[2]],
    "^transformer_blocks": "double_blocks",
    "attn.to_q": "img_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.add_q_proj": "txt_attn.qkv",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_(added_)?([qk]).weight": lambda m: f"{'txt' if m[1] else 'img'}_attn.{_FLUX_NORMS[m[2]]}",
    "norm1(_context)?.linear": lambda m: f"{'txt' if m[1] else 'img'}_mod.lin",
    r"ff(_context)?.net.(\d)(.proj)?": lambda m: f"{'txt' if m[1] else 'img'}_mlp.{m[2]}",
}
_FLUX2_RULES = {
    "^time_guidance_embed": "time_text_embed",
    r"(?<=modulation)(\w*).linear": r"\1.lin",
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.to_out.weight": "linear2.weight",
    "linear_in": "net.0.proj",
    "linear_out": "net.2",
} | {pattern.replace("^(single.*)", "^(single_blocks.*)"): name for pattern, name in _FLUX_RULES.items()}
_KREA2_RULES = {
    r"norm\w*.weight": lambda m: m[0].replace("weight", "scale"),
    "^img_in": "first",
    "^time_embed.linear_1": "tmlp.0",
    "^time_embed.linear_2": "tmlp.2",
    "^time_mod_proj": "tproj.1",
    "^txt_in.(norm|linear_1|linear_2)": lambda m: "txtmlp." + {"norm": "0", "linear_1": "1", "linear_2": "3"}[m[1]],
    "^text_fusion": "txtfusion",
    "^transformer_blocks": "blocks",
    "^final_layer.scale_shift_table": "last.modulation.lin",
    "^final_layer": "last",
    "scale_shift_table": "mod.lin",
    "to_gate": "gate",
    r"to_([qkvo])(ut.0)?": r"w\1",
    "norm_([qk])": r"qknorm.\1norm",
    r"\.ff\.": ".mlp.",
    "norm1": "prenorm",
    "norm2": "postnorm",
}
_Z_IMAGE_RULES = {r"^all_(\w+).2-1": r"\1", "to_q": "qkv", "to_out.0": "out", "norm_([qk])": r"\1_norm"}
_TRANSFORMER_RULES = {
    "SD3Transformer2DModel": _SD3_RULES,
    "FluxTransformer2DModel": _FLUX_RULES,
    "Flux2Transformer2DModel": _FLUX2_RULES,
    "ZImageTransformer2DModel": _Z_IMAGE_RULES,
}
_WAN_RESNET_KEYS = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
_WAN_VAE_RULES = {
    r"(?<=\d\.)(norm|conv)[12]": lambda m: _WAN_RESNET_KEYS[m[0]],
    "conv_shortcut": "shortcut",
    r"mid_block.resnets.(\d)": lambda m: f"middle.{2 * int(m[1])}",
    "mid_block.attentions.0": "middle.1",
    "down_blocks": "downsamples",
    r"up_blocks.(\d).resnets.(\d)": lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}",
    r"up_blocks.(\d).upsamplers.0": lambda m: f"upsamples.{4 * int(m[1]) + 3}",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}
# As transformers 4 saved them, which is what the published files have.
_TEXT_ENCODER_RULES = {
    "clip_text_model": {"^(?!text_projection)": "text_model."},
    "qwen2_5_vl": {"^model.visual": "visual", "^model.language_model": "model"},
    "qwen3": {"^(?!model|lm_head)": "model."},
    "qwen3_vl": {"^": "model."},
    "mistral3": {"^model.language_model": "model", "^model.(?=vision|multi)": ""},
    "t5": {},
}
_COMFY_ENCODER_NAMES = {"t5": "t5xxl", "qwen2_5_vl": "qwen25_7b", "qwen3": "qwen3_4b"}
_COMFY_ENCODER_NAMES |= {"qwen3_vl": "qwen3vl_4b", "mistral3": "mistral3_24b"}


def rename_keys(state_dict, rules):
    tensors = {}
    for name, tensor in state_dict.items():
        name = name.removeprefix("text_model.")
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return tensors


def get_unet_key_rules(unet):
    stride = unet.config.layers_per_block + 1
    offset = {"resnets": 0, "attentions": 1}

    def rename_upsampler(m):
        after_attention = hasattr(unet.up_blocks[int(m[1])], "attentions")
        return f"output_blocks.{stride * int(m[1]) + stride - 1}.{1 + after_attention}"

    return _UNET_RULES | {
        r"^down_blocks.(\d).downsamplers.0.conv": lambda m: f"input_blocks.{stride * int(m[1]) + stride}.0.op",
        r"^down_blocks.(\d).(\w+).(\d)": lambda m: f"input_blocks.{stride * int(m[1]) + int(m[3]) + 1}.{offset[m[2]]}",
        r"^up_blocks.(\d).upsamplers.0": rename_upsampler,
        r"^up_blocks.(\d).(\w+).(\d)": lambda m: f"output_blocks.{stride * int(m[1]) + int(m[3])}.{offset[m[2]]}",
    }


def convert_denoiser(denoiser):
    """Return the state dict in the original layout. For Qwen-Image and models without text, that is diffusers'."""
    tensors, class_name = dict(denoiser.state_dict()), type(denoiser).__name__
    if class_name == "UNet2DConditionModel":
        return rename_keys(tensors, get_unet_key_rules(denoiser))
    if class_name == "Krea2Transformer2DModel":
        tensors = rename_keys(tensors, _KREA2_RULES)
        return {name: tensor.flatten() if name.endswith("mod.lin") else tensor for name, tensor in tensors.items()}
    if class_name not in _TRANSFORMER_RULES:
        return tensors
    for name in list(tensors):
        if match := re.search(r"\.(to|add)_q(?!kv)", name):
            names = [name.replace(match[0], match[0].replace("q", kind)) for kind in "qkv"]
            names += [name.replace("attn.to_q", "proj_mlp")] if name.startswith("single") else []
            tensors[name] = torch.cat([tensors.pop(part) for part in names])
    # The norms without gates have the shift first, where diffusers has the scale first.
    ungated_norms = ["norm_out."]
    if class_name == "SD3Transformer2DModel":
        ungated_norms.append(f"transformer_blocks.{denoiser.config.num_layers - 1}.norm1_context.")
    for name in [name for name in tensors if name.startswith(tuple(ungated_norms))]:
        tensors[name] = tensors[name].roll(len(tensors[name]) // 2, dims=0)
    return rename_keys(tensors, _TRANSFORMER_RULES[class_name])


def convert_text_encoder(encoder):
    """Return the state dict as in ComfyUI's split files."""
    tensors = rename_keys(encoder.state_dict(), _TEXT_ENCODER_RULES[encoder.config.model_type])
    return {name: tensor for name, tensor in tensors.items() if name != "encoder.embed_tokens.weight"}


def convert_vae(vae):
    if type(vae).__name__ == "AutoencoderKLQwenImage":
        return rename_keys(vae.state_dict(), _WAN_VAE_RULES)
    rules = {
        "conv_norm_out": "norm_out",
        "conv_shortcut": "nin_shortcut",
        r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block.attentions.0.(.*)(?=\.\w+$)": lambda m: f"mid.attn_1.{_VAE_ATTENTION_KEYS[m[1]]}",
        "down_blocks": "down",
        r"up_blocks.(\d)": lambda m: f"up.{len(vae.decoder.up_blocks) - 1 - int(m[1])}",
        "resnets": "block",
        "samplers.0": "sample",
    }
    if type(vae).__name__ == "AutoencoderKLFlux2":
        rules |= {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"}
    tensors = rename_keys(vae.state_dict(), rules)
    return {name: tensor[..., None, None] if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


def _convert_open_clip(encoder):
    tensors = rename_keys(encoder.state_dict(), _OPEN_CLIP_RULES)
    # Stable Diffusion 2 has a projection that it does not use.
    tensors["text_projection"] = tensors.pop("text_projection.weight", torch.eye(encoder.config.hidden_size)).T
    for name in [name for name in tensors if ".q_proj." in name]:
        projections = [tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(projections)
    return tensors


def _convert_other_components(pipeline):
    """Return the state dicts of the VAE and the text encoders, by their prefixes in a whole model."""
    encoders = [module for name, module in pipeline.components.items() if name.startswith("text_encoder") and module]
    if hasattr(pipeline, "transformer"):
        components = {"vae.": convert_vae(pipeline.vae)}
        for clip_name, encoder in zip(("clip_l", "clip_g", None), encoders, strict=False):
            name = _COMFY_ENCODER_NAMES.get(encoder.config.model_type, clip_name)
            components[f"text_encoders.{name}.transformer."] = convert_text_encoder(encoder)
        components.get("text_encoders.clip_l.transformer.", {}).pop("text_projection.weight", None)
        return components
    components = {"first_stage_model.": convert_vae(pipeline.vae)}
    if len(encoders) == 2:
        components["conditioner.embedders.0.transformer."] = convert_text_encoder(encoders[0])
        components["conditioner.embedders.1.model."] = _convert_open_clip(encoders[1])
    elif encoders[0].config.hidden_act == "gelu":  # Stable Diffusion 2.
        components["cond_stage_model.model."] = _convert_open_clip(encoders[0])
    else:
        components["cond_stage_model.transformer."] = convert_text_encoder(encoders[0])
    return components


def save_tensors(tensors, path):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return str(path)


def save_gguf(tensors, path):
    """A NumPy array in `tensors` holds Q8_0 blocks."""
    writer = gguf.GGUFWriter(path, "test")
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            writer.add_tensor(name, tensor.contiguous().numpy())
        else:
            writer.add_tensor(name, tensor, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def save_single_file(pipeline, path, markers=None, dtype=torch.float32):
    """Save a text-to-image pipeline as one file."""
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    components = {"model.diffusion_model.": convert_denoiser(denoiser)} | _convert_other_components(pipeline)
    tensors = {
        prefix + name: tensor.to(dtype)
        for prefix, state_dict in components.items()
        for name, tensor in state_dict.items()
    }
    return save_tensors(tensors | (markers or {}), path)


def save_lora(pipeline, layout, path, seed=0):
    """Save a rank-2 LoRA on attention projections, in the "kohya" or "peft" layout. Return each layer's delta."""
    torch.manual_seed(seed)
    denoiser = "unet" if hasattr(pipeline, "unet") else "transformer"
    has_two_encoders = hasattr(pipeline, "text_encoder_2")
    kohya_prefixes = {denoiser: "lora_unet", "text_encoder": "lora_te1" if has_two_encoders else "lora_te"}
    tensors, deltas = {}, {}
    for component in (denoiser, "text_encoder"):
        for name, layer in getattr(pipeline, component).named_modules():
            if not name.endswith(("to_v", ".v_proj", ".out_proj")):
                continue
            down, up = torch.randn(2, layer.in_features) / 2, torch.randn(layer.out_features, 2) / 2
            name = name if component == denoiser else "text_model." + name.removeprefix("text_model.")
            if layout == "peft":
                tensors |= {f"{component}.{name}.lora_A.weight": down, f"{component}.{name}.lora_B.weight": up}
            else:
                if component == "unet" and has_two_encoders:  # For SDXL, kohya uses the original key layout.
                    for pattern, replacement in get_unet_key_rules(pipeline.unet).items():
                        name = re.sub(pattern, replacement, name)
                stem = f"{kohya_prefixes[component]}_{name.replace('.', '_')}"
                tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
                tensors[f"{stem}.alpha"] = torch.tensor(1.0)
            deltas[layer] = up @ down / (1 if layout == "peft" else 2)  # kohya scales by alpha / rank.
    save_file(tensors, path)
    return deltas
