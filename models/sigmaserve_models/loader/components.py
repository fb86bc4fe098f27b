"""The stages of loading: headers to `LazyComponents`, those to a memory plan, and both to `Components`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sigmaserve_models.families.components import Components
from sigmaserve_models.families.registry import PIXEL_UNET, Family
from sigmaserve_models.loader.checkpoint import Checkpoint
from sigmaserve_models.loader.detection import Detection, detect_settings
from sigmaserve_models.loader.files import ModelFiles
from sigmaserve_models.loader.hashing import compute_fingerprint, compute_weights_hash
from sigmaserve_models.loader.lora.merge import LoraMerger
from sigmaserve_models.loader.materialize import materialize_module
from sigmaserve_models.loader.memory_plan import MemoryPlan, plan_memory
from sigmaserve_models.loader.placement import FreeMemory, get_free_memory
from sigmaserve_models.loader.scheduler_config import read_clip_sample, read_preconditioner
from sigmaserve_models.loader.skeletons import LazyModule, create_skeleton, import_library, read_lazy_modules
from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.loader.tensors import FileVersion
from sigmaserve_models.loader.trained import Header
from sigmaserve_models.model import Placement
from sigmaserve_models.modules.quantized import enable_fp8_matmul, has_fp8_tensor_cores
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError


@dataclass
class LazyComponents:
    """A model before any weight is read. Every check that needs no weights has passed."""

    spec: ModelSpec
    family: Family
    modules: dict[str, LazyModule]
    description: Components  # Without modules and hashes.
    detection: Detection
    hashed_paths: list[Path]
    checkpoint: Checkpoint | None = None  # The source of the tokenizers. A trained file has none.

    def __post_init__(self) -> None:
        self._versions = {tensor.file for lazy in self.modules.values() for tensor in lazy.tensors.values()}
        self._versions.update(FileVersion.from_path(Path(lora.file).expanduser()) for lora in self.spec.loras)
        self._merger = LoraMerger(self.spec.loras, {name: lazy.skeleton for name, lazy in self.modules.items()})

    @classmethod
    def from_files(cls, spec: ModelSpec, files: ModelFiles) -> "LazyComponents":
        detection = detect_settings(spec, files)
        description = Components(
            denoiser_name=files.family.denoiser_name,
            configs=files.configs,
            preconditioner=read_preconditioner(detection.scheduler_config),
            model_index=files.model_index,
            distillation=detection.distillation,
            clip_sample=read_clip_sample(detection.scheduler_config),
            data_range=detection.scheduler_config.get("clip_sample_range", 1.0),
        )
        # The safety checker changes no pixel, so turning it off must not change the hash.
        paths = files.get_weight_paths(exclude="safety_checker")
        return cls(spec, files.family, read_lazy_modules(files), description, detection, paths, files.checkpoint)

    @classmethod
    def from_trained_file(cls, spec: ModelSpec, path: Path, header: Header) -> "LazyComponents":
        unet = LazyModule(create_skeleton("diffusers", "UNet2DModel", header.unet), read_tensor_file(path).tensors)
        shapes = {name: tuple(tensor.shape) for name, tensor in unet.skeleton.state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in unet.tensors.items()}:
            raise SetupError("the file's tensors do not match the network in its header")
        description = Components(
            denoiser_name="unet",
            configs={"unet": header.unet | {"_class_name": "UNet2DModel"}},
            preconditioner=header.noise.to_preconditioner(),
            model_index={"id2label": {str(index): label for index, label in enumerate(header.labels)}},
            clip_sample=header.clips,
            data_range=header.data_range,
        )
        return cls(spec, PIXEL_UNET, {"unet": unet}, description, Detection({}), [path])

    def create_plan(self, placement: Placement, free: FreeMemory | None = None) -> MemoryPlan:
        if self.checkpoint is None:  # A trained file is loaded in fp32, and the runner casts it.
            placement = Placement(*placement._replace(dtype=torch.float32))
        lora_sizes = {name: sum(self._merger.count_unmerged_elements(name).values()) for name in self.modules}
        configs, free = self.description.configs, free or get_free_memory(placement)
        return plan_memory(self.family, configs, self.modules, placement, free, self.spec.quantization, lora_sizes)

    def load(self, plan: MemoryPlan, placement: Placement) -> Components:
        """Read the weights into the skeletons, so this can be called only once."""
        names = [name.replace("text_encoder", "tokenizer") for name in self.modules if "text_encoder" in name]
        tokenizers = {name: _load_tokenizer(self.checkpoint, name) for name in names if self.checkpoint}
        processor = _load_image_processor(self.checkpoint) if self.checkpoint and self.family.has_vision_tower else None
        modules = {name: self._load_module(name, plan, placement) for name in self.modules}

        quantization = [] if self.spec.quantization == "none" else [f"quantization={self.spec.quantization}"]
        modifiers = [*self._merger.get_hash_modifiers(), *quantization, *self.detection.hash_modifiers]
        weights_hash = compute_weights_hash(self.hashed_paths, self.spec.loras, modifiers)
        for version in self._versions:  # Otherwise the hash would not be that of the loaded weights.
            version.check_unchanged()
        name = self.family.denoiser_name
        fingerprint = compute_fingerprint(
            weights_hash, self.description.configs[name], plan.components[name].storage.dtype
        )
        loaded = replace(self.description, modules=modules, tokenizers=tokenizers, image_processor=processor)
        return replace(loaded, weights_hash=weights_hash, fingerprint=fingerprint)

    def _load_module(self, name: str, plan: MemoryPlan, placement: Placement) -> Any:
        lazy, component = self.modules[name], plan.components[name]
        merge = self._merger.for_component(name, lambda key: lazy.tensors[key].read())

        def merge_tensor(key: str, tensor: torch.Tensor, rounding_dtype: torch.dtype | None) -> torch.Tensor:
            if rounding_dtype == torch.float32 and name == self.family.denoiser_name and placement.device == "cpu":
                rounding_dtype = placement.dtype  # A small denoiser is loaded in fp32, and the runner casts it.
            return merge.merge_tensor(key, tensor, rounding_dtype or torch.float32) if key in merge else tensor

        module = materialize_module(lazy, component.storage, component.get_device, merge_tensor)
        if component.storage.quantization == "fp8" and has_fp8_tensor_cores(placement.device):
            enable_fp8_matmul(module)
        merge.wrap_unmerged_layers(module)
        return module


def _load_tokenizer(checkpoint: Checkpoint, name: str) -> Any:
    directory = checkpoint.directory / name
    if not directory.exists():  # Qwen-Image-2.1 has its tokenizer only as part of its processor.
        directory = checkpoint.directory / "processor"
    # Without these files, transformers would silently create a tokenizer with an empty vocabulary.
    if not any((directory / filename).exists() for filename in ("tokenizer.json", "vocab.json", "spiece.model")):
        raise SetupError(f"{checkpoint.source} has no {name}; copy that directory from the base model")
    return import_library("transformers").AutoTokenizer.from_pretrained(directory, local_files_only=True)


def _load_image_processor(checkpoint: Checkpoint) -> Any:
    """Return the PIL implementation, since the default one requires torchvision."""
    directory = checkpoint.directory / "processor"
    if not any(directory.glob("*processor_config.json")):
        raise SetupError(f"{checkpoint.source} has no processor; copy that directory from the base model")
    return import_library("transformers").Qwen2VLImageProcessorPil.from_pretrained(directory, local_files_only=True)
