"""The generation parameters that an image file stores: one ASCII JSON object, in a PNG text chunk or in EXIF.

The object starts with the key "sigmaserve", whose value is the format version, and ends with "parameters". A reader
with no image decoder, such as the playground, can therefore find it in the file's bytes.

Format 2 adds the hashes of adapters and input images, and the parameters `loras`, `controlnets`, `prompt_syntax`,
`clip_skip`, `guidance_rescale`, `guidance_interval` and `step_cache`. An image that needs none is stored in format 1,
whose prompts are literal.
"""

import contextlib
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import ExifTags, Image

from sigmaserve.errors import FieldError
from sigmaserve.service.inputs.conditioning import depends_on_syntax
from sigmaserve.service.inputs.schemas import PROMPT_FIELDS, MetadataMode
from sigmaserve_models.utils.exif import read_exif_entry
from sigmaserve_models.utils.images import ImageSource, read_image_info

if TYPE_CHECKING:
    from sigmaserve.service.inputs.processor import ProcessedRequest

METADATA_KEY = "sigmaserve"
_FORMAT_2_KEYS = {"lora_hashes", "controlnet_hashes", "image_hashes"}
_FORMAT_2_KEYS |= {"clip_skip", "guidance_rescale", "guidance_interval", "step_cache"}
_MAX_JPEG_METADATA_BYTES = 65_000  # A JPEG's EXIF data must fit in one segment.


class MetadataTemplate(NamedTuple):
    """The JSON of a request's images before and after the seed, which alone differs between them."""

    prefix: str
    suffix: str


def build_metadata_template(
    mode: MetadataMode, parameters: dict[str, Any], provenance: dict[str, Any], binary_fields: tuple[str, ...]
) -> MetadataTemplate | None:
    """The stored "parameters", plus the fields listed in "needs", reproduce an image."""
    if mode == "none":
        return None
    parameters = parameters | {"n": 1, "seed": 0}
    has_new_fields = not _FORMAT_2_KEYS.isdisjoint(parameters | provenance)
    version = 2 if has_new_fields or depends_on_syntax(parameters) else 1
    if version == 1:
        parameters.pop("prompt_syntax", None)
    omitted = [name for name in PROMPT_FIELDS if parameters.get(name) and mode != "all"]
    metadata = {
        METADATA_KEY: version,
        **provenance,
        "needs": [*omitted, *binary_fields],
        "parameters": {name: _normalize_number(value) for name, value in parameters.items() if name not in omitted},
    }
    # No string contains the separator, because a string's quotes are escaped.
    prefix, _, suffix = json.dumps(metadata, separators=(",", ":")).rpartition('"seed":0')
    return MetadataTemplate(f'{prefix}"seed":', suffix)


def build_metadata(processed: "ProcessedRequest", index: int) -> str | None:
    """Return the JSON for image `index`."""
    template = processed.metadata
    return f"{template.prefix}{processed.engine_request.seed + index}{template.suffix}" if template else None


def check_metadata_size(processed: "ProcessedRequest") -> None:
    if processed.output.format != "jpeg" or processed.engine_request.output_type != "image":
        return
    size = len(build_metadata(processed, 0) or "")
    if size > _MAX_JPEG_METADATA_BYTES:
        message = f"The metadata has {size} bytes, which exceeds the limit of {_MAX_JPEG_METADATA_BYTES} for a JPEG."
        raise FieldError("metadata", f"{message} Use format=png, format=webp or metadata=none.", "limit")


def build_exif(metadata: str) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = metadata
    return exif


def read_metadata(source: ImageSource) -> dict[str, Any] | None:
    """Return the stored object, or None if it is absent or corrupt. Raise `InvalidImageError` for a non-image."""
    info = read_image_info(source)
    description = read_exif_entry(info, ExifTags.Base.ImageDescription)
    with contextlib.suppress(ValueError, RecursionError):
        metadata = json.loads(info.get(METADATA_KEY) or (bytes(description.value).rstrip(b"\0") if description else ""))
        if isinstance(metadata, dict) and METADATA_KEY in metadata and isinstance(metadata.get("parameters"), dict):
            return metadata
    return None


def get_stored_request(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the request fields of a stored object, with `prompt_syntax` wherever format 1 depends on it."""
    parameters: dict[str, Any] = metadata["parameters"]
    needs = metadata.get("needs")
    omits_prompt = isinstance(needs, list) and any(name in needs for name in PROMPT_FIELDS)
    return {"prompt_syntax": "literal"} | parameters if omits_prompt or depends_on_syntax(parameters) else parameters


def _normalize_number(value: object) -> object:
    """Write 12.0 as 12: a default of 12 is parsed as 12.0 when it is posted back, and must give the same file."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
