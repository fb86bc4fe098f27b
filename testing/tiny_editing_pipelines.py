"""Tiny diffusers pipelines of FLUX.1 Kontext, Qwen-Image-Edit and Qwen-Image-2.1, with small reference sizes."""

from dataclasses import replace
from functools import partial

import diffusers
import transformers

from testing.tiny_pipelines import make_flux, make_qwen_image, make_qwen_tokenizer

_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Jinja would drop a final newline.
_CHAT_TEMPLATE = "<|im_start|>system\n{{ messages[0].content[0].text }}<|im_end|>\n{{ '' }}"
_KONTEXT_SIZES = ((16, 32), (32, 32), (32, 16))
REFERENCE_SIDE = 48


def _make_processor(processor_class, **options):
    """Return the processor with the PIL image processor, and without the video processor that needs torchvision."""
    tokenizer = make_qwen_tokenizer()
    tokenizer.add_tokens(_VISION_TOKENS, special_tokens=True)
    processor = processor_class.__new__(processor_class)
    processor.check_argument_for_proper_class = lambda *_: None
    processor.__init__(transformers.Qwen2VLImageProcessorPil(**options), tokenizer, chat_template=_CHAT_TEMPLATE)
    del processor.check_argument_for_proper_class

    def save_pretrained(directory, **_):
        tokenizer.save_pretrained(directory)
        processor.image_processor.save_pretrained(directory)

    processor.save_pretrained = save_pretrained
    return processor


def _make_encoder(model_class, tokenizer, vision, **text):
    """At the default `initializer_range`, attention would be uniform and positions would have no effect."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.3}
    rope = {"mrope_section": [1, 1, 2], "rope_type": "default", "rope_theta": 10.0}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    config = model_class.config_class(
        text_config=sizes | text | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None},
        vision_config=sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 16} | vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(_VISION_TOKENS), strict=True)),
    )
    return model_class(config)


def _add_token_types(model, arguments, options):
    """diffusers 0.44 omits `mm_token_type_ids`, so transformers 5 loses the 3D positions that the model expects."""
    return arguments, options | {"mm_token_type_ids": (options["input_ids"] == model.config.image_token_id).long()}


def make_flux_kontext():
    return diffusers.FluxKontextPipeline(**make_flux(dev=True).components)


def make_qwen_image_edit(pipeline_class=diffusers.QwenImageEditPlusPipeline, *, zero_cond_t=False):
    base, processor = make_qwen_image(), _make_processor(transformers.Qwen2VLProcessor)
    vision = {"fullatt_block_indexes": [1], "window_size": 56}
    encoder = _make_encoder(transformers.Qwen2_5_VLForConditionalGeneration, processor.tokenizer, vision)
    encoder.register_forward_pre_hook(_add_token_types, with_kwargs=True)
    config = {key: value for key, value in base.transformer.config.items() if not key.startswith("_")}
    transformer = type(base.transformer)(**config | {"zero_cond_t": zero_cond_t})
    pipeline = pipeline_class(base.scheduler, base.vae, encoder, processor.tokenizer, processor, transformer)
    # The pipeline has this count for the published tokenizer.
    prefix = "".join(pipeline.prompt_template_encode.partition("<|im_start|>user\n")[:2])
    pipeline.prompt_template_encode_start_idx = len(processor.tokenizer.encode(prefix))
    return pipeline


def make_qwen_image21(sample_sigmas=None):
    options = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 32**2}
    processor = _make_processor(transformers.Qwen3VLProcessor, **options)
    vision = {"deepstack_visual_indexes": [1], "num_position_embeddings": 16}
    encoder = _make_encoder(transformers.Qwen3VLForConditionalGeneration, processor.tokenizer, vision, head_dim=8)
    moments = {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [1.5, 0.8, 1.1, 2.0]}
    vae = diffusers.AutoencoderKLQwenImage21(4, 6, 4, [1, 2, 2, 2, 2], 1, **moments)
    transformer = diffusers.QwenImage21Transformer2DModel(1, 4, 4, 2, 16, 2, 16, axes_dims_rope=(4, 6, 6))
    # With a low `max_image_seq_len`, the shift depends on the token count even at these sizes.
    shifts = {"use_dynamic_shifting": True, "base_image_seq_len": 1, "max_image_seq_len": 16, "shift_terminal": 0.02}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**{} if sample_sigmas else shifts)
    return diffusers.QwenImage21Pipeline(scheduler, vae, encoder, processor, transformer, sample_sigmas)


EDITING_FACTORIES = {
    "flux_kontext": make_flux_kontext,
    "qwen_image_edit": partial(make_qwen_image_edit, diffusers.QwenImageEditPipeline),
    "qwen_image_edit_2509": make_qwen_image_edit,
    "qwen_image_edit_2511": partial(make_qwen_image_edit, zero_cond_t=True),
    "qwen_image21": make_qwen_image21,
}


def shrink_references(monkeypatch):
    """Make the adapters and diffusers scale references to `REFERENCE_SIDE`, where they would use 1024 pixels."""
    from diffusers.pipelines.flux import pipeline_flux_kontext
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

    from sigmaserve_models.families import flux, qwen_image21, qwen_image_edit

    area, vision_area = REFERENCE_SIDE**2, 80**2
    monkeypatch.setattr(flux, "KONTEXT_RULE", replace(flux.KONTEXT_RULE, sizes=_KONTEXT_SIZES))
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", _KONTEXT_SIZES)
    for module in (qwen_image_edit, qwen_image21):
        monkeypatch.setattr(module, "REFERENCE_RULE", replace(module.REFERENCE_RULE, area=area))
    monkeypatch.setattr(qwen_image_edit, "VISION_RULE", replace(qwen_image_edit.VISION_RULE, area=vision_area))
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", area)
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "CONDITION_IMAGE_SIZE", vision_area)
    get_size = pipeline_qwenimage_edit.calculate_dimensions
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", lambda _, ratio: get_size(area, ratio))
