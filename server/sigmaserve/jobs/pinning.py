"""Converts a resolved request to its stored form and back, so that every run of a job gives the same images."""

import json
import math
from typing import Any

from sigmaserve.errors import RequestFailedError
from sigmaserve.jobs.job import Files, JobRequest
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import FILE_FIELDS, GenerateRequest
from sigmaserve.service.outputs.metadata import build_metadata

_MAX_BYTES_PER_PIXEL = 4
_MAX_HEADER_BYTES = 1024


def extract_files(request: GenerateRequest) -> Files:
    """Return the input files, which `parameters` omits."""
    files = {name: getattr(request, name) for name in FILE_FIELDS}
    files |= {f"reference_images.{index}": data for index, data in enumerate(request.reference_images or ())}
    files |= {f"controlnets.{index}": entry.image for index, entry in enumerate(request.controlnets or ())}
    return {name: data for name, data in files.items() if data is not None}


def restore_request(request: JobRequest, files: Files) -> GenerateRequest:
    """Return the acknowledged request. It streams, since only then do the workers report its steps."""
    reference_count = sum(name.startswith("reference_images.") for name in files)
    controlnets = enumerate(request.parameters.get("controlnets", ()))
    fields = {
        **request.parameters,
        **{name: files.get(name) for name in FILE_FIELDS},
        "reference_images": [files[f"reference_images.{index}"] for index in range(reference_count)] or None,
        "controlnets": [entry | {"image": files[f"controlnets.{index}"]} for index, entry in controlnets] or None,
        "timeout": request.timeout,
        "stream": True,
    }
    return parse_fields(fields.items())


def check_unchanged(request: JobRequest, processed: ProcessedRequest) -> None:
    """Fail a job that now resolves to other weights, adapters or parameters than it was acknowledged with."""
    expected, actual = _flatten_description(request.description), _flatten_description(processed.describe())
    if changed := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        message = f"The job would give another image: {', '.join(changed)} changed after it was accepted."
        raise RequestFailedError("model_changed", f"{message} Create it again.")


def estimate_output_bytes(processed: ProcessedRequest) -> int:
    """Return an upper bound on the size of all image files."""
    header_bytes = _MAX_HEADER_BYTES + len(build_metadata(processed, 0) or "")
    return processed.engine_request.n * (header_bytes + _MAX_BYTES_PER_PIXEL * math.prod(processed.output_size))


def _flatten_description(description: dict[str, Any]) -> dict[str, Any]:
    """The precision is omitted: each replica chooses it for its own device, and the image's metadata records it."""
    values: dict[str, Any] = json.loads(json.dumps(description | description["parameters"]))
    del values["parameters"], values["precision"]
    return values
