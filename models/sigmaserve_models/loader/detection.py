"""Determines how a checkpoint must be sampled, before its weights are loaded.

The evidence is the operator's settings, marker tensors, metadata, one weight statistic and whole words of the names.
Evidence that conflicts, or only hints, is an error that names the setting, since a wrong guess gives noise.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from sigmaserve_models.families.components import Config, DistillationInfo
from sigmaserve_models.loader.files import ModelFiles
from sigmaserve_models.loader.release_names import ReleaseName, get_release_name, parse_release_name
from sigmaserve_models.loader.scheduler_config import apply_overrides, apply_prediction, read_preconditioner
from sigmaserve_models.loader.single_file import SingleFile
from sigmaserve_models.spec import ModelSpec, Prediction
from sigmaserve_models.utils.errors import SetupError

V_PREDICTION_ADVICE = (
    'In --settings, set prediction = "v" and, unless it is Stable Diffusion 2 or its publisher says otherwise, '
    'zero_terminal_snr = true; or else set prediction = "epsilon"'
)
_STABLE_DIFFUSION = "UNet2DConditionModel"
_DENOISERS_WITH_TURBO_RELEASE = ("SD3Transformer2DModel", "ZImageTransformer2DModel")
_METADATA_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v": "v"}
# The standard deviation of this bias exceeds the threshold in Stable Diffusion 2's v models, and not in its ε models.
_SD2_BIAS_KEYS = [
    f"{block}.transformer_blocks.0.norm1.bias" for block in ("output_blocks.11.1", "up_blocks.3.attentions.2")
]
_SD2_THRESHOLD = 0.09
_SD2_EPSILON_SIDE = 512
# Merges with a distilled model are published for about these values, where the original takes 4 steps and no CFG.
_MERGE_STEPS, _MERGE_GUIDANCE = 8, 2.0
_QWEN_LIGHTNING_SCHEDULER = {"use_dynamic_shifting": False, "shift": 3.0, "shift_terminal": None}
_KREA_TURBO_SCHEDULER = {"use_dynamic_shifting": False, "shift": math.exp(1.15)}
# These have a base and a distilled release with the same keys, and `is_distilled` in model_index.json.
_DUAL_RELEASE_PIPELINES = {"Flux2Klein", "Krea2"}
_Z_IMAGE_TURBO_SHIFT, _Z_IMAGE_BASE_SHIFT = 3.0, 6.0


@dataclass
class Detection:
    scheduler_config: Config
    distillation: DistillationInfo = field(default_factory=DistillationInfo)
    defaults: dict[str, Any] = field(default_factory=dict)  # Request fields, which `ModelSpec.defaults` overrides.
    reasons: list[str] = field(default_factory=list)  # One line for each setting that was detected or assumed.
    needs_probe: bool = False  # Whether the loaded network's behaviour must confirm the prediction type.
    # What detection changed in the scheduler config, where no resolved request field would show that the images differ.
    hash_modifiers: list[str] = field(default_factory=list)


def detect_settings(spec: ModelSpec, files: ModelFiles) -> Detection:
    denoiser_class, denoiser_config = files.family.denoiser_class, files.configs[files.family.denoiser_name]
    detection = Detection(files.configs["scheduler"])
    if denoiser_class == _STABLE_DIFFUSION:
        _detect_prediction(detection, spec, files.single_file, denoiser_config)
    detection.scheduler_config = apply_overrides(detection.scheduler_config, spec)
    if any(name.startswith("text_encoder") for name in files.family.components):
        _detect_distillation(detection, spec, files)
    return detection


def _detect_prediction(detection: Detection, spec: ModelSpec, file: SingleFile | None, unet_config: Config) -> None:
    name, evidence = parse_release_name(get_release_name(spec.source)), dict[Prediction, str]()
    is_sd2 = unet_config.get("use_linear_projection") and not unet_config.get("addition_embed_type")
    if file:
        evidence, detection.scheduler_config = _read_markers(file, detection.scheduler_config)
        # Trainers declare EDM models as "epsilon" or "v" too.
        declared = _METADATA_PREDICTIONS.get(file.metadata.get("modelspec.prediction_type", ""))
        if declared and not evidence.keys() & {"edm", "edm_v"}:
            evidence.setdefault(declared, "modelspec.prediction_type in its metadata")
        bias = next(filter(None, map(file.denoiser_tensors.get, _SD2_BIAS_KEYS)), None)
        if is_sd2 and bias and not evidence:
            deviation = bias.read(torch.float32).std(correction=0)
            is_v = deviation > _SD2_THRESHOLD and unet_config["in_channels"] == unet_config["out_channels"]
            evidence["v" if is_v else "epsilon"] = "a weight statistic of Stable Diffusion 2"
            if not (is_v or spec.prediction) and detection.scheduler_config.get("prediction_type") == "v_prediction":
                detection.hash_modifiers.append("prediction=epsilon")
    if name.mentions_x0:  # Nothing else in that release says so.
        evidence = {"x0": "its name"}

    if spec.prediction:
        evidence = {spec.prediction: "the settings"}
    elif len(evidence) > 1:
        claims = " and ".join(f"{prediction} by {source}" for prediction, source in evidence.items())
        raise SetupError(f"its prediction type is {claims}. {V_PREDICTION_ADVICE}")
    if evidence:
        ((prediction, reason),) = evidence.items()
        detection.scheduler_config = apply_prediction(detection.scheduler_config, prediction)
        detection.reasons.append(f"prediction = {prediction}, by {reason}")
    else:
        prediction = read_preconditioner(detection.scheduler_config).prediction
        reason = "assumed from its base model, since it has no markers" if file else "by its scheduler config"
        detection.reasons.append(f"prediction = {prediction}, {reason}")
    if name.mentions_v and prediction not in ("v", "edm_v") and not spec.prediction:
        raise SetupError(f"its name suggests v prediction, which its files do not declare. {V_PREDICTION_ADVICE}")
    detection.needs_probe = not spec.prediction and prediction in ("epsilon", "v")
    # All Stable Diffusion 2 files get the configs of the 768-pixel v model.
    if file and is_sd2 and prediction == "epsilon" and unet_config["sample_size"] == 96:
        detection.defaults |= {"width": _SD2_EPSILON_SIDE, "height": _SD2_EPSILON_SIDE}


def _read_markers(file: SingleFile, config: Config) -> tuple[dict[Prediction, str], Config]:
    """Return the prediction type that marker tensors declare, and `config` with the values that they imply."""
    tensors = file.tensors
    if "edm_vpred.sigma_max" in tensors:
        bounds = {key: f"edm_vpred.{key}" for key in ("sigma_min", "sigma_max")}
        sigma_range = {key: float(tensors[marker].read()) for key, marker in bounds.items() if marker in tensors}
        return {"edm_v": "the marker edm_vpred"}, config | {"sigma_min": 0.002, "sigma_data": 1.0} | sigma_range
    if "edm_mean" in tensors:
        return {"edm": "the marker edm_mean"}, config | {"sigma_min": 0.002, "sigma_max": 80.0, "sigma_data": 0.5}
    if "v_pred" in tensors or file.metadata.get("modelspec.prediction_type") == "v":
        config = config | {"rescale_betas_zero_snr": "ztsnr" in tensors}
    return {"v": "the marker v_pred"} if "v_pred" in tensors else {}, config


def _detect_distillation(detection: Detection, spec: ModelSpec, files: ModelFiles) -> None:
    file, denoiser_class = files.single_file, files.family.denoiser_class
    is_distilled_release, release_reason = _detect_release(spec, files)
    config, is_stable_diffusion = detection.scheduler_config, denoiser_class == _STABLE_DIFFUSION
    if spec.distillation:
        distillation, reason = DistillationInfo(spec.distillation), "by the settings"
    elif str(config["_class_name"]).startswith("LCM"):
        distillation, reason = DistillationInfo("lcm"), "by its scheduler config"
    elif is_distilled_release:
        steps = parse_release_name(get_release_name(spec.source)).steps
        distillation, reason = DistillationInfo("turbo", steps), release_reason
    elif name := _find_distilled_name(spec, file, denoiser_class):
        ((method, words),) = name.methods.items()
        distillation, reason = DistillationInfo(method, name.steps, name.is_official), f"by {words!r} in {name.text}"
        if is_stable_diffusion and not (name.is_official or name.steps):
            distillation = distillation._replace(steps=_MERGE_STEPS)
            detection.defaults["guidance"] = _MERGE_GUIDANCE
    elif is_distilled_release is None:
        raise SetupError(
            "its base and distilled releases have the same keys, and its name does not tell which this is. "
            "In --settings, set distillation to turbo for the few-step release, or none for the base"
        )
    else:
        distillation, reason = DistillationInfo(), release_reason
    detection.reasons.append(f"distillation = {distillation.method}, {reason}")

    is_distilled = distillation.method != "none"
    if is_stable_diffusion and distillation.method == "lcm":
        config = config | {"_class_name": "LCMScheduler"}
    if denoiser_class == "QwenImageTransformer2DModel" and is_distilled:
        config = config | _QWEN_LIGHTNING_SCHEDULER
        detection.hash_modifiers.append(f"shift={config['shift']}")
    if denoiser_class == "Krea2Transformer2DModel" and is_distilled:
        config = config | _KREA_TURBO_SCHEDULER
    # Z-Image's two models have the same keys, so a single file gets Turbo's configs.
    is_z_image_file = file and denoiser_class == "ZImageTransformer2DModel"
    if is_z_image_file and not is_distilled and config.get("shift") == _Z_IMAGE_TURBO_SHIFT:
        config = config | {"shift": _Z_IMAGE_BASE_SHIFT}
        detection.hash_modifiers.append(f"shift={config['shift']}")
    detection.scheduler_config, detection.distillation = config, distillation


def _detect_release(spec: ModelSpec, files: ModelFiles) -> tuple[bool | None, str]:
    """Return whether this is the distilled one of two releases, or None if nothing tells, and the reason."""
    if _DUAL_RELEASE_PIPELINES.isdisjoint(files.family.pipelines):
        return False, "assumed, since no name says otherwise"
    name = parse_release_name(get_release_name(spec.source))
    if name.is_klein_kv:  # Its reference tokens have another timestep and attention mask, which no key shows.
        raise SetupError("its name says that it is FLUX.2 klein KV, which is unsupported; use FLUX.2 klein")
    if files.single_file and (name.is_distilled_release is not None or not spec.parts):
        return name.is_distilled_release, f"by the name {name.text}"
    return bool(files.model_index.get("is_distilled")), "by is_distilled in model_index.json"


def _find_distilled_name(spec: ModelSpec, file: SingleFile | None, denoiser_class: str) -> ReleaseName | None:
    """Return the name of the checkpoint or of a LoRA that says how it was distilled."""
    has_turbo_release = denoiser_class in _DENOISERS_WITH_TURBO_RELEASE
    names = [parse_release_name(get_release_name(spec.source), has_turbo_release=has_turbo_release)]
    names += (parse_release_name(get_release_name(lora.file), is_lora=True) for lora in spec.loras if lora.scale)
    if file:  # A merge may inherit its title, which is therefore only a hint.
        names.append(parse_release_name(file.metadata.get("modelspec.title", "")[:200])._replace(is_definite=False))
    names = [name for name in names if name.methods]
    if not names:
        return None
    definite = [name for name in names if name.is_definite]
    methods = {
        method: f"{words!r} in {name.text!r}" for name in definite or names for method, words in name.methods.items()
    }
    if not definite or len(methods) > 1:
        raise SetupError(
            f"{' and '.join(methods.values())} may mean that it is distilled for few steps. "
            f"In --settings, set distillation to {', '.join(methods)} or none"
        )
    return max(definite, key=lambda name: (bool(name.steps), name.is_official))
