"""The loader's entry points: from a Hugging Face id, a directory or a single file to a `Model`."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from sigmaserve_models.loader.components import LazyComponents
from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.memory_plan import InsufficientMemoryError, MemoryPlan, apply_memory_plan
from sigmaserve_models.loader.prediction_probe import check_prediction
from sigmaserve_models.loader.skeletons import read_lazy_modules
from sigmaserve_models.loader.trained import read_header
from sigmaserve_models.model import Model, Placement
from sigmaserve_models.sampling.defaults import apply_configured_defaults
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError, get_first_line

log = logging.getLogger(__name__)

_DEFAULT_PLACEMENT = Placement()


def fetch_model(spec: ModelSpec, *, prefer_fp16: bool = False) -> None:
    """Download any missing files and validate them, without loading weights."""
    with convert_errors(spec):
        if not read_header(Path(spec.source).expanduser()):
            read_lazy_modules(locate_files(spec, prefer_fp16=prefer_fp16))


def plan_model(spec: ModelSpec, placement: Placement) -> MemoryPlan:
    """Return the plan that `load_model` would follow now, without loading weights."""
    with convert_errors(spec):
        return _read_headers(spec, placement).create_plan(placement)


def load_model(spec: ModelSpec | str, placement: Placement = _DEFAULT_PLACEMENT) -> Model:
    """Locate, load and adapt a model. Any failure raises a one-line SetupError."""
    spec = ModelSpec(spec) if isinstance(spec, str) else spec
    with convert_errors(spec):
        lazy = _read_headers(spec, placement)
        for reason in lazy.detection.reasons:
            log.info("%s: %s", spec.source, reason)
        plan = lazy.create_plan(placement)
        components = lazy.load(plan, placement)
        model = lazy.family.create_model(components)
        apply_memory_plan(model, components, plan)
        check_prediction(model, lazy.detection, placement.device)
        model.info = apply_configured_defaults(model.info, lazy.detection.defaults | spec.defaults)
    return model


def _read_headers(spec: ModelSpec, placement: Placement) -> LazyComponents:
    path = Path(spec.source).expanduser()
    if not (header := read_header(path)):
        return LazyComponents.from_files(spec, locate_files(spec, prefer_fp16=placement.dtype != torch.float32))
    if header.is_lora:
        raise SetupError("the file is a LoRA; serve its base model, and pass this file as --lora")
    if replace(spec, loras=(), quantization="none", safety_checker=True, defaults={}, warmup_sizes=()) != ModelSpec(
        spec.source
    ):
        accepted = "loras, quantization, warmup_sizes and defaults"
        raise SetupError(f"a file from `sigmaserve train` accepts no setting except {accepted}")
    return LazyComponents.from_trained_file(spec, path, header)


@contextlib.contextmanager
def convert_errors(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # diffusers and transformers raise many exception types for invalid files.
        error_class = InsufficientMemoryError if isinstance(error, InsufficientMemoryError) else SetupError
        raise error_class(f"Cannot load {spec.source}: {get_first_line(error)}") from error
