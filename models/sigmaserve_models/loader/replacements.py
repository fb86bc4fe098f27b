"""Matching the `vae` and `text_encoders` of a spec to the components of its model."""

from collections.abc import Sequence

from sigmaserve_models.families.components import Config
from sigmaserve_models.loader.architectures import (
    Tensors,
    TextEncoderSignature,
    recognize_text_encoder,
    recognize_vae,
)
from sigmaserve_models.loader.single_file import SingleFile
from sigmaserve_models.utils.errors import SetupError

# The denoiser was trained on latents with this normalization, whichever VAE decodes them.
_NORMALIZATION_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_DEFAULT_SCALING_FACTOR = 0.18215  # Of diffusers' AutoencoderKL.


def assign_text_encoders(files: Sequence[SingleFile], configs: dict[str, Config]) -> dict[str, SingleFile]:
    """Return the files by the component whose kind and width they have."""
    names = {_get_signature(config): name for name, config in configs.items() if name.startswith("text_encoder")}
    assigned: dict[str, SingleFile] = {}
    for file in files:
        signature = recognize_text_encoder(file.tensors, file.metadata)
        if signature is None or signature not in names:
            expected = " and ".join(map(str, names)) or "no text encoder"
            actual = signature or f"not a text encoder ({_describe_file(file)})"
            raise SetupError(f"text_encoders has {file.path}, which is {actual}; the model takes {expected}")
        if (other := assigned.setdefault(names[signature], file)) is not file:
            raise SetupError(f"text_encoders has {other.path} and {file.path}, which are both {signature}")
    return assigned


def read_vae_tensors(file: SingleFile) -> Tensors:
    """Return the tensors of a VAE file, or those of the VAE in a whole model."""
    tensors = file.get_component_tensors("vae", {}) or file.tensors
    if not recognize_vae(tensors):
        raise SetupError(f"vae={str(file.path)!r} is not a VAE ({_describe_file(file)})")
    return tensors


def merge_vae_configs(own: Config, replacement: Config, source: str) -> Config:
    """Return the config of the replacement VAE from `source`, with the latent normalization of the model's own."""
    expected, actual = _describe_latent_space(own), _describe_latent_space(replacement)
    if own.get("latents_mean"):  # Playground v2.5 has the VAE of SDXL, with another normalization.
        del expected["scaling_factor"]
    for key, value in expected.items():
        if actual[key] != value:
            raise SetupError(f"vae={source!r} is for another model: it has {key}={actual[key]}, expected {value}")
    config = {key: value for key, value in replacement.items() if key not in _NORMALIZATION_KEYS}
    return config | {key: own[key] for key in _NORMALIZATION_KEYS if key in own}


def _describe_latent_space(config: Config) -> Config:
    """Only `scaling_factor` distinguishes the VAEs of Stable Diffusion 1 and SDXL, or those of SD 3 and FLUX."""
    return {
        "_class_name": config.get("_class_name"),
        "latent_channels": config.get("latent_channels", config.get("z_dim")),
        "block count": len(config.get("block_out_channels") or config.get("dim_mult") or ()),
        "scaling_factor": config.get("scaling_factor", _DEFAULT_SCALING_FACTOR),
    }


def _get_signature(config: Config) -> TextEncoderSignature:
    if config.get("model_type") == "t5":
        return TextEncoderSignature("T5", config["d_model"])
    kind = {"clip_text_model": "CLIP", "qwen3_vl": "Qwen3-VL"}.get(config.get("model_type", ""), "language model")
    return TextEncoderSignature(kind, config.get("text_config", config)["hidden_size"])


def _describe_file(file: SingleFile) -> str:
    return f"{file.architecture.name}: {file.architecture.reason}"
