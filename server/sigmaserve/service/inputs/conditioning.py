"""Validates a request's prompts, class label, guidance scale and LoRAs, and builds each image's `Conditioning`."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, get_args

from tokenizers import Tokenizer

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.inputs.aliases import find_name, suggest_choices
from sigmaserve.service.inputs.lora_syntax import LITERAL_HINT, find_tags
from sigmaserve.service.inputs.schemas import PROMPT_FIELDS, GenerateRequest, PinnedLora
from sigmaserve_models.info import Conditioning, LoraReference, ModelInfo, PromptLimit, PromptSyntax
from sigmaserve_models.prompt_syntax import PromptSyntaxError, check_syntax, count_tokens, remove_syntax
from sigmaserve_models.sampling.defaults import convert_guidance_fields, get_default_guidance


def get_unsupported_fields(info: ModelInfo) -> dict[str, str]:
    """Return the conditioning fields that are not in `info.accepted_inputs`, each with the reason."""
    is_conditional = info.labels or info.prompt_limits
    no_guidance = "was not trained for guidance" if is_conditional else "is unconditional"
    reasons = {
        "negative_prompt": "does not use classifier-free guidance" if info.prompt_limits else "has no text encoder",
        "prompt": "has no text encoder",
        "clip_skip": "has no CLIP layer to select",
        "class_label": "has no classes",
        "guidance": no_guidance,
        "guidance_scale": "takes its CFG scale as true_cfg_scale" if info.guidance_mode == "cfg" else no_guidance,
        "true_cfg_scale": "takes only a distilled guidance scale" if info.guidance_mode == "embedded" else no_guidance,
        "guidance_rescale": "does not use classifier-free guidance",
        "guidance_interval": "does not use classifier-free guidance",
        "step_cache": "is not a transformer, so it has no blocks to skip",
        **dict.fromkeys(("image", "mask"), "cannot encode an image"),
        "reference_images": "takes no reference images",
        "controlnets": "takes no ControlNets",
    }
    return {field: reason for field, reason in reasons.items() if field not in info.accepted_inputs}


def get_supported_syntaxes(info: ModelInfo) -> list[PromptSyntax]:
    """`weighted` applies LoRA tags on every model."""
    return [syntax for syntax in get_args(PromptSyntax) if syntax != "a1111" or info.supports_prompt_weights]


def check_fields_supported(request: GenerateRequest, model_name: str, info: ModelInfo) -> None:
    # Clients send these values by default, and they have no effect.
    no_op_values: dict[str, tuple[object, ...]] = {
        "prompt": ("",) if request.loras else (),  # It had only tags.
        "negative_prompt": ("",),
        "guidance": (0, 1) if info.guidance_distilled else (),
        "guidance_scale": (0, 1),
        "true_cfg_scale": (1,),
        "guidance_rescale": (0,),
        "step_cache": (0,),
        "clip_skip": (1,),
        "reference_images": ([],),
        "controlnets": ([],),
    }
    for field, reason in get_unsupported_fields(info).items():
        if getattr(request, field) not in (None, *no_op_values.get(field, ())):
            raise FieldError(field, f"{model_name} {reason}. Remove {field}.", "unsupported_field")
    if request.prompt_syntax not in (None, *(syntaxes := get_supported_syntaxes(info))):
        message = f"{model_name} cannot weight prompts, which prompt_syntax={request.prompt_syntax} requires."
        raise FieldError("prompt_syntax", f"{message} Use {' or '.join(syntaxes)}.")
    if (request.clip_skip or 1) > max(1, info.max_clip_skip):
        message = f"clip_skip={request.clip_skip} exceeds max_clip_skip={info.max_clip_skip}."
        raise FieldError("clip_skip", message, "limit")


def resolve_conditioning(
    request: GenerateRequest, info: ModelInfo, seeds: range
) -> tuple[tuple[Conditioning, ...], dict[str, Any]]:
    """Return one `Conditioning` for each seed, and the resolved request fields (None where one does not apply)."""
    request_fields = request.get_set_fields()
    scales = convert_guidance_fields(request_fields, info)
    if len(set(scales.values())) > 1:
        raise FieldError("guidance", f"{' and '.join(scales)} set different guidance scales. Set one.", "conflict")
    guidance = float(next(iter(scales.values()), get_default_guidance(info)))
    if guidance == 0 and info.guidance_distilled:
        guidance = info.neutral_guidance
    do_cfg = info.guidance_mode == "cfg" and guidance != info.neutral_guidance
    for field in ("negative_prompt", "guidance_rescale", "guidance_interval"):
        if request_fields.get(field) and not do_cfg:
            message = f"{field} has no effect at guidance={guidance:g}. Increase guidance or remove it."
            raise FieldError(field, message, "conflict")

    fields = info.defaults | request_fields
    prompt = fields.get("prompt", "")
    negative_prompt = fields.get("negative_prompt", "") if do_cfg else ""
    if request.prompt_syntax != "literal":
        _check_no_tags("prompt", prompt)
        _check_no_tags("negative_prompt", negative_prompt)
    syntax: PromptSyntax = (request.prompt_syntax or "weighted") if info.supports_prompt_weights else "literal"
    clip_skip = fields.get("clip_skip") if info.max_clip_skip else None
    rescale = float(fields["guidance_rescale"]) if do_cfg and "guidance_rescale" in fields else None
    interval = _parse_interval(fields["guidance_interval"]) if do_cfg and "guidance_interval" in fields else None
    step_cache = _resolve_step_cache(request, info)
    _check_prompt("prompt", prompt, syntax, info)
    _check_prompt("negative_prompt", negative_prompt, syntax, info)

    class_label = _find_class_index(fields["class_label"], info.labels) if "class_label" in fields else None
    # Without class_label the seed selects the class, so that consecutive seeds cover the classes evenly.
    labels = [seed % len(info.labels) if class_label is None and info.labels else class_label for seed in seeds]
    parameters = {
        "prompt": prompt if info.prompt_limits else None,
        "negative_prompt": negative_prompt if info.prompt_limits and do_cfg else None,
        "prompt_syntax": request.prompt_syntax or ("weighted" if info.prompt_limits else None),
        "clip_skip": clip_skip,
        "loras": [{"name": lora.name, "scale": lora.scale} for lora in request.loras or ()] or None,
        "class_label": class_label,
        "guidance": None if info.guidance_mode == "none" else guidance,
        "guidance_rescale": rescale,
        "guidance_interval": interval and list(interval),
        "step_cache": step_cache,
    }
    loras = tuple(lora for lora in get_lora_references(request) if lora.scale)
    shared_fields = (guidance, do_cfg, loras, syntax, clip_skip or 1, rescale or 0.0, interval, step_cache or 0.0)
    # Images share equal objects, which a message to a worker then holds once.
    by_label = {label: Conditioning(prompt, negative_prompt, label, *shared_fields) for label in set(labels)}
    return tuple(by_label[label] for label in labels), parameters


def adapt_required_prompt(request: GenerateRequest, info: ModelInfo) -> dict[str, str | None]:
    """Return field updates for clients that require a prompt. With no text encoder, it is at most the class label."""
    if info.prompt_limits:
        return {}
    label = (request.prompt or "").strip()
    return {"prompt": None} | ({"class_label": label} if label and info.labels and request.class_label is None else {})


def depends_on_syntax(fields: Mapping[str, Any]) -> bool:
    """Return whether a record of these request fields needs `prompt_syntax`, without which its prompts are literal."""
    prompts = (text for name in PROMPT_FIELDS if isinstance(text := fields.get(name), str))
    return fields.get("prompt_syntax") == "a1111" or any(
        find_tags(text) or remove_syntax(text, "weighted") != text for text in prompts
    )


def get_lora_references(request: GenerateRequest) -> Iterator[LoraReference]:
    for lora in request.loras or ():
        assert isinstance(lora, PinnedLora), "LoraStore.acquire must run before the processor"
        yield LoraReference(lora.name, lora.sha256, lora.path, lora.scale)


def _parse_interval(interval: list[float]) -> tuple[float, float]:
    low, high = map(float, interval)
    if low > high:
        message = f"guidance_interval=[{low:g}, {high:g}] must be ascending. Write it as [{high:g}, {low:g}]."
        raise FieldError("guidance_interval", message)
    return low, high


def _resolve_step_cache(request: GenerateRequest, info: ModelInfo) -> float | None:
    """A reused residual would hold the ControlNets' output of an earlier step, so these turn a default off."""
    if request.step_cache and request.controlnets:
        message = f"step_cache={request.step_cache:g} conflicts with controlnets. Remove one."
        raise FieldError("step_cache", message, "conflict")
    threshold = info.defaults.get("step_cache") if request.step_cache is None else request.step_cache
    if threshold is None or not info.accepts_step_cache:
        return None
    return 0.0 if request.controlnets else float(threshold)


def _check_no_tags(field: str, text: str) -> None:
    """The tags of a request's own prompt were removed earlier. Any other would be encoded as text."""
    if tags := find_tags(text):
        message = f"{sanitize_text(tags[0])} in {field} cannot apply: a tag belongs in the prompt of a request."
        raise FieldError(field, f"{message} Move it, or {LITERAL_HINT}.")


def _check_prompt(field: str, text: str, syntax: PromptSyntax, info: ModelInfo) -> None:
    """Brackets and weights count no tokens. The padding that BREAK adds does."""
    if not text:
        return
    try:
        check_syntax(text, syntax, is_negative=field == "negative_prompt")
    except PromptSyntaxError as error:
        raise FieldError(field, f"{field} {error}. Change it, or {LITERAL_HINT}.") from None
    for limit in info.prompt_limits:
        token_count = count_tokens(text, syntax, partial(_tokenize, limit), limit.chunk_size)
        if token_count > limit.max_tokens:
            message = f"{field} has {token_count} tokens, which exceeds max_prompt_tokens={limit.max_tokens}."
            raise FieldError(field, message, "limit")


def _tokenize(limit: PromptLimit, text: str) -> list[int]:
    return list(_load_tokenizer(limit).encode(text, add_special_tokens=False).ids)


@cache
def _load_tokenizer(limit: PromptLimit) -> Tokenizer:
    tokenizer = Tokenizer.from_str(limit.tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _find_class_index(class_label: int | str, labels: tuple[str, ...]) -> int:
    if isinstance(class_label, str) and re.fullmatch(r"[-_.\s\d]*", class_label):
        # Name matching ignores separators, so it would read "-1" as 1 and "1-2" as 12.
        number = class_label.strip()
        if number in labels or (number := number.removesuffix(".0")) in labels:
            return labels.index(number)
        if number in map(str, range(len(labels))):
            return int(number)
    elif isinstance(class_label, str):
        # ImageNet's class names are lists of synonyms, such as "tabby, tabby cat".
        synonyms = {word.strip(): label for label in reversed(labels) for word in label.split(",")}
        if label := find_name(class_label, labels) or find_name(class_label, (), synonyms):
            return labels.index(label)
    elif 0 <= class_label < len(labels):
        return class_label
    text = str(class_label)
    message = f"class_label={sanitize_text(text)} is neither an index from 0 to {len(labels) - 1} nor a class name."
    raise FieldError("class_label", f"{message} {suggest_choices(text, labels)}")
