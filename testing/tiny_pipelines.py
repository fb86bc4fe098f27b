"""A tiny diffusers pipeline with random weights for each family. The tokenizers emit one token per character."""

import string
from functools import partial

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers.pre_tokenizers import ByteLevel

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_ENCODER_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
# Narrow, since FLUX.2 reads the 27th or 30th layer. The larger weights keep its hidden states near unit variance.
_DEEP_ENCODER_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
_DEEP_ENCODER_SIZES |= {"head_dim": 8, "vocab_size": 259, "initializer_range": 0.2}
_MISTRAL_TEMPLATE = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT][INST]{{ messages[1].content[0].text }}[/INST]"
)
_BYTE_TOKENS = sorted(ByteLevel.alphabet())
_CHAT_TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


def make_ddim_scheduler(**config):
    return diffusers.DDIMScheduler(**{**BETAS, "clip_sample": False, "steps_offset": 1} | config)


def make_clip_tokenizer(**options):
    tokens = [*_BYTE_TOKENS, *(token + "</w>" for token in _BYTE_TOKENS), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer({token: i for i, token in enumerate(tokens)}, [], model_max_length=77, **options)


def make_clip(width=16, projected=False, **config):
    vocabulary = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    sizes = _ENCODER_SIZES | {"hidden_size": width, "projection_dim": width}
    config = transformers.CLIPTextConfig(**sizes | vocabulary | config)
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)


def make_t5(width):
    """Return the encoder and its tokenizer."""
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    config = transformers.T5Config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), transformers.T5Tokenizer(pieces, extra_ids=0)


def make_qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer({token: i for i, token in enumerate([*_BYTE_TOKENS, "<|endoftext|>"])}, [])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def make_klein_tokenizer():
    tokenizer = make_qwen_tokenizer()
    tokenizer.chat_template += "<think>\n\n</think>\n\n{# Jinja strips a final newline. #}"
    return tokenizer


def _make_autoencoder(model_class, **config):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return model_class(**blocks, block_out_channels=(8, 16), norm_num_groups=4, **config)


def make_vae(**config):
    return _make_autoencoder(diffusers.AutoencoderKL, latent_channels=4, **{"scaling_factor": 0.7} | config)


def make_unet(**config):
    defaults = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": 16,
    }
    return diffusers.UNet2DConditionModel(**defaults | config)


def make_safety_checker(threshold):
    """Return pipeline arguments for a checker that flags a cosine similarity (-1 to 1) above `threshold`."""
    vision = _ENCODER_SIZES | {"hidden_size": 16, "image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.data.fill_(threshold)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    return {"safety_checker": checker, "feature_extractor": processor}


def make_stable_diffusion(scheduler=None, safety_checker=None, **unet_config):
    safety = safety_checker or {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    components = make_vae(), make_clip(), make_clip_tokenizer(), make_unet(**unet_config)
    return diffusers.StableDiffusionPipeline(*components, scheduler or make_ddim_scheduler(), **safety)


def make_sdxl(scheduler=None, **vae_config):
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    sizes = {"projection_class_embeddings_input_dim": 6 * 8 + 24, "cross_attention_dim": 40}
    unet = make_unet(**added, **sizes, use_linear_projection=True, transformer_layers_per_block=2)
    encoders = make_clip(), make_clip(24, projected=True), make_clip_tokenizer(), make_clip_tokenizer(pad_token="!")
    scheduler = scheduler or make_ddim_scheduler()
    return diffusers.StableDiffusionXLPipeline(make_vae(**vae_config), *encoders, unet, scheduler)


def make_dit():
    config = {"attention_head_dim": 8, "num_attention_heads": 2, "num_layers": 2, "sample_size": 8, "out_channels": 8}
    pipeline = diffusers.DiTPipeline(diffusers.DiTTransformer2DModel(**config), make_vae(), make_ddim_scheduler())
    pipeline.register_to_config(id2label={index: f"class {index}" for index in range(1000)})
    return pipeline


def make_latent_unet():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(8, **blocks, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4)
    vqvae = _make_autoencoder(diffusers.VQModel, num_vq_embeddings=16, scaling_factor=0.7)
    vqvae.quantize.embedding.weight.data.normal_(std=8)
    return diffusers.LDMPipeline(vqvae, unet, make_ddim_scheduler())


def make_sd3(with_t5=True, **config):
    sizes = {"joint_attention_dim": 48, "caption_projection_dim": 16, "pooled_projection_dim": 40}
    transformer = diffusers.SD3Transformer2DModel(
        8, 2, 4, 2, 8, 2, **sizes, out_channels=4, pos_embed_max_size=12, **config
    )
    clip_l = make_clip(projected=True), make_clip_tokenizer()
    torch.nn.init.eye_(clip_l[0].text_projection.weight)  # The original model does not project this encoder's output.
    clip_g = make_clip(24, projected=True), make_clip_tokenizer(pad_token="!")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    t5 = make_t5(48) if with_t5 else (None, None)
    vae = make_vae(shift_factor=0.06)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *clip_l, *clip_g, *t5)


def make_flux(dev):
    transformer = diffusers.FluxTransformer2DModel(1, 16, None, 1, 1, 16, 2, 24, 16, dev, (4, 6, 6))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev)
    vae = make_vae(shift_factor=0.1)
    return diffusers.FluxPipeline(scheduler, vae, make_clip(), make_clip_tokenizer(), *make_t5(24), transformer)


def make_qwen_image():
    rope = {"mrope_section": [1, 1, 2], "rope_type": "default", "rope_theta": 1e6}
    text = _ENCODER_SIZES | {"hidden_size": 16, "num_key_value_heads": 2, "vocab_size": 259, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    moments = {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [1.5, 0.8, 1.1, 2.0]}
    shifts = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        diffusers.AutoencoderKLQwenImage(8, 4, [1, 2], 1, temperal_downsample=[False], **moments),
        transformers.Qwen2_5_VLForConditionalGeneration(config),
        make_qwen_tokenizer(),
        diffusers.QwenImageTransformer2DModel(2, 16, 4, 2, 16, 2, 16, axes_dims_rope=(4, 6, 6)),
    )


def make_z_image():
    config = transformers.Qwen3Config(
        **_ENCODER_SIZES, hidden_size=16, num_key_value_heads=2, vocab_size=259, head_dim=8
    )
    sizes = {"in_channels": 4, "dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [4, 6, 6]}
    transformer = diffusers.ZImageTransformer2DModel(n_layers=2, n_refiner_layers=1, **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.data.normal_()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoder = transformers.Qwen3Model(config)
    return diffusers.ZImagePipeline(scheduler, make_vae(shift_factor=0.1), encoder, make_qwen_tokenizer(), transformer)


def _make_flux2_components(guidance_embeds):
    vae = _make_autoencoder(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 24, "axes_dims_rope": [4] * 4}
    transformer = diffusers.Flux2Transformer2DModel(1, 16, None, 1, 1, **sizes, guidance_embeds=guidance_embeds)
    # Open the gates, sharpen the attention and spread the latents, so that references and their positions matter.
    vae.quant_conv.weight.data *= 6
    for name, weight in transformer.named_parameters():
        weight.data *= 5 if "modulation" in name else 2 if "norm_q" in name or "add_v_proj" in name else 1
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return {"vae": vae, "transformer": transformer, "scheduler": scheduler}


def make_flux2_klein(is_distilled=False):
    config = transformers.Qwen3Config(**_DEEP_ENCODER_SIZES, num_hidden_layers=28)
    text = {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": make_klein_tokenizer()}
    return diffusers.Flux2KleinPipeline(**_make_flux2_components(False), **text, is_distilled=is_distilled)


def make_flux2_dev():
    """The tokenizer stands in for Pixtral's processor, which requires torchvision."""
    text = {"model_type": "mistral", "num_hidden_layers": 31, **_DEEP_ENCODER_SIZES}
    vision = _ENCODER_SIZES | {"model_type": "pixtral", "hidden_size": 8}
    encoder = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(vision_config=vision, text_config=text)
    )
    tokenizer = make_qwen_tokenizer()
    tokenizer.padding_side, tokenizer.chat_template = "left", _MISTRAL_TEMPLATE
    return diffusers.Flux2Pipeline(**_make_flux2_components(True), text_encoder=encoder, tokenizer=tokenizer)


def make_krea2(is_distilled=False):
    rope = {"mrope_section": [2, 1, 1], "rope_type": "default", "rope_theta": 5e6}
    text = _DEEP_ENCODER_SIZES | {"num_hidden_layers": 4, "hidden_size": 16, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    text_sizes = {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 32}
    text_sizes |= {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
    transformer = diffusers.Krea2Transformer2DModel(
        16, 2, 16, 2, 1, 32, 32, 16, 3, **text_sizes, axes_dims_rope=(4, 6, 6)
    )
    for name, weight in transformer.named_parameters():
        if "norm" in name or "scale_shift" in name:  # They are initialized to zero.
            weight.data.normal_(std=1 if "scale_shift" in name else 0.3)
        if name.endswith("norm_q.weight"):  # Sharper attention lets the prompt stand out from its template.
            weight.data += 3
    transformer.txt_in.linear_2.weight.data *= 6
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    components = make_qwen_image().vae, transformers.Qwen3VLModel(config), make_qwen_tokenizer(), transformer
    return diffusers.Krea2Pipeline(scheduler, *components, (1, 2, 3), is_distilled)


# One pipeline of every latent family. `save_tiny_unet` saves a pixel-space model.
FAMILY_FACTORIES = {
    "latent_unet": make_latent_unet,
    "dit": make_dit,
    "stable_diffusion": make_stable_diffusion,
    "sdxl": make_sdxl,
    "sd3": make_sd3,
    "flux": partial(make_flux, dev=True),
    "qwen_image": make_qwen_image,
    "z_image": make_z_image,
    "flux2_klein": make_flux2_klein,
    "krea2": make_krea2,
}


def save_tiny_unet(directory, scheduler=None, seed=0, **config):
    """Save an 8×8 pixel-space model, with v-prediction by default, and return its UNet."""
    torch.manual_seed(seed)
    defaults = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    unet = diffusers.UNet2DModel(**defaults | config).eval()
    scheduler = scheduler or diffusers.DDPMScheduler(prediction_type="v_prediction")
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory)
    return unet


def amplify_conditioning(denoiser):
    """Scale up the conditioning weights: at their initial size, the prompt would barely change the image."""
    for name, weight in denoiser.named_parameters():
        if name.endswith(("to_v.weight", "add_v_proj.weight", "to_out.0.weight", "add_k_proj.weight")):
            weight.data *= 3
        if name.endswith("cond_proj.weight"):
            weight.data *= 20
    if denoiser.config.in_channels == 9:
        denoiser.conv_in.weight.data[:, 4:] *= 10


def save_pipeline(factory, directory):
    """Build a pipeline from seed 0, save it to `directory`, and return it in eval mode."""
    torch.manual_seed(0)
    pipeline = factory()
    amplify_conditioning(getattr(pipeline, "unet", None) or pipeline.transformer)
    (getattr(pipeline, "vae", None) or pipeline.vqvae).decoder.conv_out.weight.data *= 2
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained(directory)
    return pipeline
