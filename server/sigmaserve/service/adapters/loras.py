"""The LoRAs of a request: the entries of `loras` and the tags of its prompt, from `--lora-dir`."""

from pathlib import Path

from sigmaserve.config import ComputeConfig
from sigmaserve.errors import FieldError, LoraNotFoundError
from sigmaserve.service.adapters.files import AdapterKind, AdapterSource
from sigmaserve.service.adapters.store import AdapterStore
from sigmaserve.service.inputs.lora_syntax import extract_tags, find_tags
from sigmaserve.service.inputs.schemas import MAX_LORAS, GenerateRequest, PinnedLora, RequestLora
from sigmaserve.service.request_handle import RequestHandle
from sigmaserve_models.loader.lora.peft_config import find_config_file


def _find_files(name: str, path: Path) -> tuple[list[Path], Path | None]:
    return [path], find_config_file(path)  # PEFT stores the alphas in a second file.


LORA = AdapterKind(
    label="LoRA",
    max_bytes=2**32,
    max_count=MAX_LORAS,
    weights_filename="adapter_model.safetensors",  # PEFT's names, under which the loader finds a LoRA's config.
    config_filename="adapter_config.json",
    find_files=_find_files,
    not_found_error=LoraNotFoundError,
)


def has_loras(request: GenerateRequest) -> bool:
    return bool(request.loras or (request.prompt_syntax != "literal" and find_tags(request.prompt)))


class LoraStore(AdapterStore):
    def __init__(self, compute: ComputeConfig) -> None:
        super().__init__(LORA, compute.lora_dir, compute.cache_dir)

    async def _pin_request(self, request: GenerateRequest, handle: RequestHandle) -> GenerateRequest:
        """Replace `loras` and the prompt's tags by one list of `PinnedLora`."""
        prompt, entries = request.prompt, [(lora, "loras") for lora in request.loras or ()]
        if prompt and request.prompt_syntax != "literal":
            prompt, tags = extract_tags(prompt)
            entries += [(lora, "prompt") for lora in tags]
            _check_count(len(tags))
        sources = await self._find_sources([(lora.name, field) for lora, field in entries], handle.tenant)
        scales = _merge_entries(sources, entries)
        snapshots = await self._pin_sources(scales, handle.resources)
        loras = [
            PinnedLora(name=source.name, scale=scale, sha256=path.name, path=str(path / LORA.weights_filename))
            for (source, scale), path in zip(scales.items(), snapshots, strict=True)
        ]
        return request.model_copy(update={"prompt": prompt, "loras": loras})


def _merge_entries(sources: list[AdapterSource], entries: list[tuple[RequestLora, str]]) -> dict[AdapterSource, float]:
    """Return the scale of each file. A tag may repeat an entry of `loras`, as when stored settings are reused."""
    scales: dict[str, tuple[AdapterSource, float]] = {}
    seen: set[tuple[str, str]] = set()
    for source, (lora, field) in zip(sources, entries, strict=True):
        _, scale = scales.setdefault(source.name, (source, lora.scale))
        if scale != lora.scale or (source.name, field) in seen:  # Some tools add the scales, and others keep one.
            message = f"LoRA {source.name} is set twice, with the scales {scale:g} and {lora.scale:g}. Set it once."
            raise FieldError(field, message, "conflict")
        seen.add((source.name, field))
    _check_count(len(scales))
    return dict(scales.values())


def _check_count(lora_count: int) -> None:
    if lora_count > MAX_LORAS:
        message = f"The request has {lora_count} LoRAs, which exceeds the limit of {MAX_LORAS}."
        raise FieldError("loras", message, "limit")
