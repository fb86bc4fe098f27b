"""Each component as a module without weights, and the lazy tensors that belong in it. Only headers are read."""

import copy
import threading
from collections import defaultdict
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sigmaserve_models.families.components import Config
from sigmaserve_models.families.registry import get_component_class
from sigmaserve_models.loader.files import ModelFiles
from sigmaserve_models.loader.key_conversion import convert_keys
from sigmaserve_models.loader.tensors import LazyTensor
from sigmaserve_models.utils.errors import SetupError

_LIBRARY_MODULES = {"stable_diffusion": "diffusers.pipelines.stable_diffusion"}
_thread_state = threading.local()


class LazyModule(NamedTuple):
    """A component before its weights are read."""

    skeleton: nn.Module  # In eval mode. Its parameters are on the meta device, and its computed buffers on the CPU.
    # By the names of the skeleton's state dict, with its shapes. A tied parameter appears once, under its name in
    # `named_parameters`. It is empty if the weights are not downloaded.
    tensors: dict[str, LazyTensor]


def read_lazy_modules(files: ModelFiles) -> dict[str, LazyModule]:
    """Return every component, in the registry's order. A weight that does not match its config is an error."""
    return {name: _read_lazy_module(files, name) for name in files.weights}


def create_skeleton(library: str, class_name: str, config: Config) -> Any:
    """Build a module of model_index.json, with its parameters on the meta device."""
    module_class = getattr(import_library(library), class_name)
    _thread_state.is_building_skeleton = True
    try:
        if class_name == "SD3Transformer2DModel":  # Its only buffer is in the file, and takes gigabytes to compute.
            with torch.device("meta"):
                return module_class.from_config(config).eval()
        if library == "diffusers":
            return module_class.from_config(config).eval()
        return module_class(module_class.config_class.from_dict(copy.deepcopy(config))).eval()
    finally:
        _thread_state.is_building_skeleton = False


def import_library(library: str) -> Any:
    """Import a library of model_index.json, without warnings or progress bars. Pixel models skip transformers."""
    for name in ("diffusers",) if library == "diffusers" else ("diffusers", "transformers"):
        import_module(name).logging.set_verbosity_error()
        import_module(name).logging.disable_progress_bar()
    return import_module(_LIBRARY_MODULES.get(library, library))


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """`torch.device("meta")` would also lose the computed buffers, and `init_empty_weights` affects all threads."""
    if getattr(_thread_state, "is_building_skeleton", False) and not parameter.is_meta:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)
    return None


register_module_parameter_registration_hook(_move_to_meta)  # type: ignore[arg-type]  # A hook may return a value.


def _read_lazy_module(files: ModelFiles, name: str) -> LazyModule:
    library, _ = files.model_index[name]
    skeleton = create_skeleton(library, str(get_component_class(files.model_index, name)), files.configs[name])
    for unused_name in files.family.unused_modules.get(name, ()):
        skeleton.set_submodule(unused_name, nn.Identity().eval())
    weights = files.weights[name]
    if not weights.paths:
        return LazyModule(skeleton, {})
    try:
        tensors = dict(convert_keys(weights.tensors, skeleton))
    except KeyError as error:
        raise _create_mismatch_error(files, name, "missing", [error.args[0]]) from None
    if _has_identity_projection(files, name):
        skeleton.text_projection = nn.Identity().eval()
    return LazyModule(skeleton, _match_tensors(files, name, skeleton, tensors))


def _has_identity_projection(files: ModelFiles, name: str) -> bool:
    """Stable Diffusion 3 does not project the output of CLIP-L, so the original files have no such weight.

    Other files have an unused one: ComfyUI's whole models, and fine-tunes of OpenAI's CLIP-L.
    """
    has_projection = get_component_class(files.model_index, name) == "CLIPTextModelWithProjection"
    return name == "text_encoder" and has_projection and files.weights[name].is_single_file


def _match_tensors(
    files: ModelFiles, name: str, skeleton: nn.Module, tensors: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Return the tensor for each entry of the skeleton's state dict."""
    state_dict, aliases = skeleton.state_dict(keep_vars=True), defaultdict(list)
    for key, value in state_dict.items():
        aliases[id(value)].append(key)
    matched, problems = {}, defaultdict(list)
    for keys in aliases.values():
        tensor, shape = next((tensors[key] for key in keys if key in tensors), None), tuple(state_dict[keys[0]].shape)
        if tensor is None:
            problems["missing"].append(keys[0])
        elif _squeeze_shape(tensor.shape) != _squeeze_shape(shape):  # A linear layer may be stored as a convolution.
            problems["mismatched"].append(f"{keys[0]} of shape {list(tensor.shape)}, expected {list(shape)}")
        else:
            matched[keys[0]] = tensor if tensor.shape == shape else tensor.reshape(shape)
    # Text encoders often have unused heads and layers, and single files have markers, which are not weights.
    if files.model_index[name][0] == "diffusers":
        suffixes = (".weight", ".bias") if files.weights[name].is_single_file else ""
        problems["unexpected"] = [key for key in tensors if key not in state_dict and key.endswith(suffixes)]
    for kind in ("missing", "mismatched", "unexpected"):
        if problems[kind]:
            raise _create_mismatch_error(files, name, kind, problems[kind])
    return matched


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _create_mismatch_error(files: ModelFiles, name: str, kind: str, keys: list[str]) -> SetupError:
    weights, details = files.weights[name], f"{len(keys)} {kind}, such as {min(keys)}"
    if not weights.is_single_file:
        return SetupError(f"the {name} weights do not match config.json: {details}")
    problem = f"lacks some {name} weights" if kind == "missing" else f"has other {name} weights than expected"
    return SetupError(f"{weights.origin} {problem}, or it does not match {files.config_origins[name]}: {details}")
