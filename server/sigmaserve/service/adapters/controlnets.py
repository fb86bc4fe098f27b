"""The ControlNets of a request: single files or diffusers directories in `--controlnet-dir`."""

import re
from pathlib import Path

from sigmaserve.config import ComputeConfig
from sigmaserve.errors import ControlNetNotFoundError
from sigmaserve.service.adapters.files import AdapterKind, InvalidAdapterError
from sigmaserve.service.adapters.store import AdapterStore
from sigmaserve.service.inputs.schemas import MAX_CONTROLNETS, GenerateRequest, PinnedControlNet
from sigmaserve.service.request_handle import RequestHandle

_SHARD_SUFFIX = re.compile(r"-\d+-of-(\d+)")
_PREFERRED_VARIANTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors")


def _find_files(name: str, path: Path) -> tuple[list[Path], Path | None]:
    """For a directory, return the shards of one variant: the default, else fp16, else the only one."""
    if not path.is_dir():
        return [path], None
    variants: dict[str, list[Path]] = {}
    for file in sorted(path.glob("[!.]*.safetensors")):
        variants.setdefault(_SHARD_SUFFIX.sub("", file.name), []).append(file)
    candidates = [variant for variant in _PREFERRED_VARIANTS if variant in variants][:1] or list(variants)
    if len(candidates) != 1:
        predicate = f"has {len(candidates)} safetensors files and no {_PREFERRED_VARIANTS[0]}; it needs exactly one"
        raise InvalidAdapterError(CONTROLNET, name, predicate)
    shards = variants[candidates[0]]
    if (match := _SHARD_SUFFIX.search(shards[0].name)) and len(shards) != int(match[1]):
        raise InvalidAdapterError(CONTROLNET, name, f"is incomplete: it has {len(shards)} of {int(match[1])} shards")
    return shards, path / CONTROLNET.config_filename


CONTROLNET: AdapterKind = AdapterKind(
    label="ControlNet",
    max_bytes=2**34,
    max_count=MAX_CONTROLNETS,
    weights_filename=_PREFERRED_VARIANTS[0],
    config_filename="config.json",
    find_files=_find_files,
    not_found_error=ControlNetNotFoundError,
    directory_marker="config.json",
)


class ControlNetStore(AdapterStore):
    def __init__(self, compute: ComputeConfig) -> None:
        super().__init__(CONTROLNET, compute.controlnet_dir, compute.cache_dir)

    async def _pin_request(self, request: GenerateRequest, handle: RequestHandle) -> GenerateRequest:
        """A name may repeat, with another control image or mode."""
        entries = request.controlnets or []
        sources = await self._find_sources([(entry.name, "controlnets") for entry in entries], handle.tenant)
        snapshots = await self._pin_sources(sources, handle.resources)
        controlnets = []
        for entry, source, snapshot in zip(entries, sources, snapshots, strict=True):
            path = snapshot if source.version.config else snapshot / CONTROLNET.weights_filename
            fields = dict(entry) | {"name": source.name, "sha256": snapshot.name, "path": str(path)}
            controlnets.append(PinnedControlNet.model_validate(fields))
        return request.model_copy(update={"controlnets": controlnets})
