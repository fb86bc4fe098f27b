"""Full-size models with random weights, for machines with no network access. They cost as much as trained ones."""

from pathlib import Path

import diffusers
import torch
import transformers
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from sigmaserve_models.loader.load import load_model
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, Plan
from testing.tiny_pipelines import (
    BETAS,
    make_clip,
    make_clip_tokenizer,
    make_klein_tokenizer,
    make_qwen_tokenizer,
    make_stable_diffusion,
    make_t5,
)

_QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}


def save_random_cifar_unet(directory: Path) -> Path:
    """Save the CIFAR-10 UNet of Ho et al. (2020).

    `directory`/plans gets the bundled plans under the new weights hash, so `{}` costs what it does on real weights.
    """
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(directory)
    new_hash = {"weights_hash": load_model(str(directory)).info.weights_hash}
    (directory / "plans").mkdir()
    for path in BUNDLED_PLAN_DIRECTORY.glob("*.json"):
        Plan.load(path).model_copy(update=new_hash).save(directory / "plans")
    return directory


def _make_clip(width=768, layer_count=12, **options):
    sizes = {"num_hidden_layers": layer_count, "num_attention_heads": width // 64, "intermediate_size": 4 * width}
    return make_clip(width, vocab_size=49408, **sizes, **options)


def _make_vae(**config):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, **config)


def _make_euler_scheduler():
    return diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading", steps_offset=1)


def _make_sd15():
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    components = _make_vae(), _make_clip(), make_clip_tokenizer(), unet, _make_euler_scheduler()
    return diffusers.StableDiffusionPipeline(*components, None, None, requires_safety_checker=False)


def _make_checked_sd15():
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = transformers.CLIPConfig(vision_config=vision | {"patch_size": 14}, projection_dim=768)
    pipeline, processor = _make_sd15(), transformers.CLIPImageProcessorPil()
    pipeline.register_modules(safety_checker=StableDiffusionSafetyChecker(config), feature_extractor=processor)
    return pipeline


def _make_sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    encoders = _make_clip(), _make_clip(1280, 32, projected=True), make_clip_tokenizer(), make_clip_tokenizer()
    return diffusers.StableDiffusionXLPipeline(_make_vae(sample_size=1024), *encoders, unet, _make_euler_scheduler())


def _make_flux():
    config = transformers.T5Config(
        d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu"
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        _make_vae(latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611),
        _make_clip(),
        make_clip_tokenizer(),
        transformers.T5EncoderModel(config),
        make_t5(8)[1],
        diffusers.FluxTransformer2DModel(guidance_embeds=True),
    )


def _make_qwen_image():
    rope = {"mrope_section": [16, 24, 24], "rope_type": "default", "rope_theta": 1e6}
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    text = sizes | {"num_attention_heads": 28, "num_key_value_heads": 4, "rope_parameters": rope}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    shifts = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        diffusers.AutoencoderKLQwenImage(),
        transformers.Qwen2_5_VLForConditionalGeneration(config),
        make_qwen_tokenizer(),
        diffusers.QwenImageTransformer2DModel(),
    )


def make_klein_4b(head_count=24, block_counts=(5, 20), **encoder_sizes):
    config = transformers.Qwen3Config(**_QWEN3_4B | encoder_sizes)
    transformer = diffusers.Flux2Transformer2DModel(
        1, 128, None, *block_counts, num_attention_heads=head_count, joint_attention_dim=7680, guidance_embeds=False
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    text = transformers.Qwen3ForCausalLM(config), make_klein_tokenizer()
    return diffusers.Flux2KleinPipeline(scheduler, diffusers.AutoencoderKLFlux2(), *text, transformer, True)


def _make_krea2():
    vision = {"depth": 1, "out_hidden_size": 2560}  # It is never loaded.
    encoder = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=_QWEN3_4B, vision_config=vision))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    vae, transformer = diffusers.AutoencoderKLQwenImage(), diffusers.Krea2Transformer2DModel()
    return diffusers.Krea2Pipeline(scheduler, vae, encoder, make_qwen_tokenizer(), transformer)


PIPELINE_FACTORIES = {
    "sd15": _make_sd15,
    "sd15_checked": _make_checked_sd15,
    "sdxl": _make_sdxl,
    "flux": _make_flux,
    "qwen_image": _make_qwen_image,
    "flux2_klein": make_klein_4b,
    "krea2": _make_krea2,
    "tiny": lambda: make_stable_diffusion(_make_euler_scheduler()),
}


def save_random_pipeline(family: str, directory: Path, device: str) -> Path:
    """Save a pipeline in half precision, as checkpoints are published, unless `directory` already contains one."""
    if not (directory / "model_index.json").exists():
        torch.manual_seed(0)
        dtype = torch.float16 if family in ("sd15", "sd15_checked", "sdxl", "tiny") else torch.bfloat16
        with torch.device(device):
            PIPELINE_FACTORIES[family]().to(dtype).save_pretrained(directory)
        torch.cuda.empty_cache()
    return directory
