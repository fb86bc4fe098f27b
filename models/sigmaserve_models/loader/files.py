"""Locating a model's files, downloading those that are missing. Only configs and headers are read here."""

import contextlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sigmaserve_models.families.components import Config
from sigmaserve_models.families.registry import Family, find_family, get_component_class
from sigmaserve_models.loader.architectures import Tensors, is_vision_tower
from sigmaserve_models.loader.checkpoint import Checkpoint, MissingFileError
from sigmaserve_models.loader.lora.header import validate_lora
from sigmaserve_models.loader.replacements import assign_text_encoders, merge_vae_configs, read_vae_tensors
from sigmaserve_models.loader.single_file import DENOISER_NAMES, SingleFile, is_weight_file
from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError

log = logging.getLogger(__name__)

_COMPONENT_ADVICE = {
    "lora": "serve its base model, and pass this file as --lora",
    "vae": "serve a model, and set `vae` in --settings to this file",
    "text_encoder": "serve a model, and add this file to `text_encoders` in --settings",
}


class ComponentWeights(NamedTuple):
    """Where one component is stored."""

    origin: str  # The file, directory or Hub id, as the user would name it.
    paths: list[Path]  # Empty if the weights are not downloaded.
    tensors: Tensors  # Under the stored keys, without the component's prefix.
    is_single_file: bool = False  # False for the files of a diffusers directory.


@dataclass(frozen=True)
class ModelFiles:
    """The configs of a model, and the location of each component's weights."""

    family: Family
    checkpoint: Checkpoint  # For a single file, the source of its configs and of the components that it lacks.
    single_file: SingleFile | None
    model_index: Config
    configs: dict[str, Config]  # Of each module, of "scheduler" and, with a safety checker, of "feature_extractor".
    config_origins: dict[str, str]  # The directory or Hub id of each config.
    weights: dict[str, ComponentWeights]  # For each module to load, in the registry's order.

    def get_weight_paths(self, exclude: str | None = None) -> list[Path]:
        """Return every weight file but those of component `exclude`, in the order of the weights hash."""
        paths = (path for name, weights in self.weights.items() if name != exclude for path in weights.paths)
        return list(dict.fromkeys(paths))


def locate_files(spec: ModelSpec, *, prefer_fp16: bool = False, download_weights: bool = True) -> ModelFiles:
    """Find the files of `spec` and read their headers. The Hub is contacted only if a file is missing.

    `prefer_fp16` downloads fp16 variants, which suffice for half precision. Without `download_weights`, only configs
    and tokenizers are downloaded.
    """
    for lora in spec.loras:
        validate_lora(lora)
    locator = _Locator(spec, prefer_fp16=prefer_fp16, download_weights=download_weights)
    try:
        return locator.find_files(allow_download=False)
    except MissingFileError:
        return locator.find_files(allow_download=True)


class _Locator:
    """Opens the local files of a spec once, since the search for the rest is repeated if it needs a download."""

    def __init__(self, spec: ModelSpec, *, prefer_fp16: bool, download_weights: bool) -> None:
        self._spec, self._prefer_fp16, self._download_weights = spec, prefer_fp16, download_weights
        self._single_file = _open_model_file(spec) if is_weight_file(spec.source) else None
        if spec.parts and not self._single_file:
            raise SetupError(f"parts={spec.parts!r} requires a source that is a single .safetensors or .gguf file")
        self._vae_file = SingleFile(Path(spec.vae).expanduser()) if spec.vae and is_weight_file(spec.vae) else None
        if name := next((name for name in spec.text_encoders if not is_weight_file(name)), None):
            raise SetupError(f"text_encoders has {name!r}, which is not a .safetensors or .gguf file")
        files = [SingleFile(Path(name).expanduser()) for name in spec.text_encoders]
        self._vision_tower_files = [file for file in files if is_vision_tower(file.tensors)]
        self._text_encoder_files = [file for file in files if file not in self._vision_tower_files]

    def find_files(self, *, allow_download: bool) -> ModelFiles:
        checkpoint = self._open_checkpoint(allow_download=allow_download)
        model_index = checkpoint.read_model_index()
        family = find_family(model_index)  # Rejects an unsupported model before its weights are downloaded.
        names = self._get_component_names(family, model_index)
        configs = {name: checkpoint.read_config(name) for name in names}
        weights = self._get_file_weights(configs)
        weights |= self._add_vision_tower(family, weights.get("text_encoder"))
        configs["scheduler"] = checkpoint.read_config("scheduler", "scheduler_config.json")
        if "safety_checker" in names:
            configs["feature_extractor"] = checkpoint.read_config("feature_extractor", "preprocessor_config.json")

        sources = dict.fromkeys(configs, checkpoint)
        if "vae" in configs:
            configs["vae"] |= self._get_vae_overrides(has_own_weights="vae" in weights)
        if self._spec.vae and not self._vae_file:
            sources["vae"] = Checkpoint.open(self._spec.vae, allow_download=allow_download)
            configs["vae"] = merge_vae_configs(configs["vae"], sources["vae"].read_config("vae"), self._spec.vae)
        weights = {name: weights.get(name) or self._find_weights(sources[name], name, configs[name]) for name in names}
        config_origins = {name: source.source for name, source in sources.items()}
        return ModelFiles(family, checkpoint, self._single_file, model_index, configs, config_origins, weights)

    def _open_checkpoint(self, *, allow_download: bool) -> Checkpoint:
        if not self._single_file:
            return Checkpoint.open(self._spec.source, allow_download=allow_download)
        source = self._spec.parts or str(self._single_file.architecture.config_source)
        if not self._spec.parts and not allow_download and source.startswith("sd2-community/"):
            with contextlib.suppress(MissingFileError):  # The cache may have the repository that this one mirrors.
                return Checkpoint.from_cache(source.replace("sd2-community/", "stabilityai/"))
        try:
            return Checkpoint.open(source, allow_download=allow_download)
        except SetupError as error:
            hint = "A single file takes its configs from there, unless `parts` in --settings names another source"
            raise type(error)(f"{error}. {hint}") from error

    def _get_component_names(self, family: Family, model_index: Config) -> list[str]:
        spec = self._spec
        names = [*family.components, *filter(partial(get_component_class, model_index), family.optional_components)]
        # An inferred source is no part of the model: it supplies only what the file cannot run without.
        if "safety_checker" in names and ((self._single_file and not spec.parts) or not spec.safety_checker):
            names.remove("safety_checker")
        if spec.vae and "vae" not in names:
            raise SetupError(f"vae={spec.vae!r} requires a model with a VAE; this one has only {', '.join(names)}")
        return names

    def _get_file_weights(self, configs: dict[str, Config]) -> dict[str, ComponentWeights]:
        """Return the components that are in single files. Those that the spec names replace the model's own."""
        found: dict[str, tuple[SingleFile, Tensors]] = {}
        if file := self._single_file:
            found = {name: (file, file.get_component_tensors(name, config)) for name, config in configs.items()}
        if self._spec.vae:
            found.pop("vae", None)
        if file := self._vae_file:
            found["vae"] = file, read_vae_tensors(file)
        found |= {
            name: (file, file.tensors) for name, file in assign_text_encoders(self._text_encoder_files, configs).items()
        }
        return {
            name: ComponentWeights(str(file.path), [file.path], tensors, is_single_file=True)
            for name, (file, tensors) in found.items()
            if tensors or name in DENOISER_NAMES
        }

    def _add_vision_tower(self, family: Family, encoder: ComponentWeights | None) -> dict[str, ComponentWeights]:
        """Return `encoder` with the tensors of its mmproj file, if it is a GGUF language model that needs one."""
        towers = self._vision_tower_files
        if not (family.has_vision_tower and encoder and "token_embd.weight" in encoder.tensors):
            if towers:
                raise SetupError(
                    f"text_encoders has the mmproj file {towers[0].path}, which only completes the GGUF text encoder "
                    "of Qwen-Image-Edit or Qwen-Image-2.1; remove it"
                )
            return {}
        if len(towers) != 1:
            raise SetupError(
                f"{encoder.origin} has no vision tower, which this model needs to read reference images; "
                f"text_encoders must also have its one mmproj GGUF file, and has {len(towers)}"
            )
        (tower,) = towers
        origin, tensors = f"{encoder.origin} with {tower.path}", {**encoder.tensors, **tower.tensors}
        return {"text_encoder": ComponentWeights(origin, [*encoder.paths, tower.path], tensors, is_single_file=True)}

    def _get_vae_overrides(self, *, has_own_weights: bool) -> Config:
        overrides: Config = {}
        # A config that allows fp16 describes other weights, and the usual VAE of SDXL overflows.
        if self._vae_file or (has_own_weights and not self._spec.parts):
            overrides["force_upcast"] = True
        if self._single_file and {"edm_mean", "edm_std"} <= (tensors := self._single_file.tensors).keys():
            mean, std = (tensors[key].read().flatten().tolist() for key in ("edm_mean", "edm_std"))
            overrides |= {"latents_mean": mean, "latents_std": std, "scaling_factor": 0.5}  # Playground v2.5.
        return overrides

    def _find_weights(self, checkpoint: Checkpoint, name: str, config: Config) -> ComponentWeights:
        may_run_in_fp32 = name == "vae" and config.get("force_upcast", True)
        if self._download_weights or not checkpoint.is_on_hub:
            paths = checkpoint.find_weights(name, prefer_fp16=self._prefer_fp16 and not may_run_in_fp32)
        else:
            try:
                paths = replace(checkpoint, allow_download=False).find_weights(name)
            except MissingFileError:
                paths = []
        tensors = {key: tensor for path in paths for key, tensor in read_tensor_file(path).tensors.items()}
        return ComponentWeights(checkpoint.source, paths, tensors)


def _open_model_file(spec: ModelSpec) -> SingleFile:
    file = SingleFile(Path(spec.source).expanduser())
    name, reason, config_source, kind = file.architecture
    if kind in _COMPONENT_ADVICE:
        raise SetupError(f"the file is a {name}; {_COMPONENT_ADVICE[kind]}")
    if kind == "ambiguous" and not spec.parts:
        raise SetupError(reason)
    if not (config_source or spec.parts):
        problem = "is not recognized" if kind == "unknown" else f"is {name}, which is unsupported"
        raise SetupError(f"the architecture {problem} ({reason}); if it is a supported one, set `parts` in --settings")
    if keys := file.stray_lora_keys:
        log.warning("%s has %d LoRA tensors, such as %s, which are not applied", file.path, len(keys), keys[0])
    return file
