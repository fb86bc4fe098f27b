"""A user-defined `nn.Module` as a `Model`."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from sigmaserve_models.families.base import BaseAdapter, DenoiserWrapper
from sigmaserve_models.families.unet_2d import UNetNetwork, get_sample_size
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.model import Model
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, Preconditioner
from sigmaserve_models.spec import Prediction
from sigmaserve_models.utils.errors import SetupError, get_first_line
from sigmaserve_models.utils.images import MODES

# Output manifests store the weights hash, so this text is frozen: it must not follow changes to `Preconditioner`.
_HASH_PREFIX = (
    "Preconditioner(prediction={0.prediction!r}, sigma_min={0.sigma_min!r}, sigma_max={0.sigma_max!r}, "
    "steps_offset=0, sigma_data={0.sigma_data!r}, flow_shift=1.0, flow_time_scale={0.flow_time_scale!r}, "
    "shift_growth=None, flow_terminal=None, consistency=None) {1}"
)


@dataclass(frozen=True)
class OwnNetwork:
    """A module whose call `module(c_in·x, c_noise)` returns `prediction`, for images in [-1, 1].

    c_noise is ln(σ)/4 by default, the timestep with `betas`, and the time in [0, 1] for a flow model.
    With `labels`, a third positional argument holds the class index of each row.
    """

    module: nn.Module
    _: KW_ONLY
    prediction: Prediction
    size: int | tuple[int, int] | None = None  # (width, height) of x. Default: a diffusers UNet's own.
    channels: int | None = None  # Of x. Default: a diffusers UNet's own, else 3.
    sigma_range: tuple[float, float] | None = None  # Default: the range of `betas`, else 0.002 to 80 (∞ for flow).
    sigma_data: float = 0.5
    betas: Sequence[float] | Tensor | None = None
    integer_timesteps: bool = False  # Round the timestep to an int64, as an embedding table needs.
    decoder: Callable[[Tensor], Tensor] | None = None  # From a batch of x to images in [-1, 1].
    labels: Sequence[str] = ()
    guidable: bool = False  # Whether index `len(labels)` is the null class, which enables CFG.
    name: str = "own"

    def to_model(self) -> Model:
        """Validate the arguments, and return a model that holds copies of the modules."""
        if self.prediction not in get_args(Prediction):
            raise SetupError(f"prediction={self.prediction!r} must be one of {', '.join(get_args(Prediction))}")
        channels, height, width = shape = self._get_shape()
        network, preconditioner = self._build_network(), self._build_preconditioner()
        # The last timestep and class are tried too, because a compiled network does not check its indices.
        x, c_noise = torch.zeros(2, *shape), torch.tensor([0.0, max(0, preconditioner.num_train_timesteps - 1)])
        class_labels = torch.tensor([0, len(self.labels) - (not self.guidable)]) if self.labels else None
        try:
            output = network(x, c_noise, class_labels)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            hint = "Check size, channels, labels, guidable, betas and integer_timesteps"
            raise SetupError(f"module failed on x of shape {list(x.shape)}: {get_first_line(error)}. {hint}") from error
        if getattr(output, "shape", None) != x.shape:
            raise SetupError(f"module must return one tensor with the shape of its input, {list(x.shape)}")
        decoder = _copy_module(self.decoder) if isinstance(self.decoder, nn.Module) else self.decoder
        weights_hash = _hash_weights([network, decoder], preconditioner, "integer" * self.integer_timesteps)
        info = ModelInfo("own", weights_hash, preconditioner, width, height, stride=1, resizable=False)
        info = replace(info, channels=channels, labels=tuple(self.labels), accepts_image=channels in MODES)
        if self.guidable and self.labels:
            info = replace(info, guidance_mode="cfg")
        return _OwnLatentModel(network, info, decoder) if decoder else BaseAdapter(network, info, fingerprint=None)

    def _get_shape(self) -> tuple[int, int, int]:
        config = self.module.config if isinstance(self.module, UNet2DModel) else {}
        size = self.size or (config.get("sample_size") and get_sample_size(config))
        if not size:
            raise SetupError("size is required: the side of x, or its (width, height)")
        width, height = (size, size) if isinstance(size, int) else size
        channels = config.get("in_channels", 3) if self.channels is None else self.channels
        if min(channels, width, height) < 1:
            raise SetupError(f"channels={channels} and size={size} must be positive")
        return channels, height, width

    def _build_network(self) -> nn.Module:
        is_unet = type(self.module).forward is UNet2DModel.forward  # A subclass may have its own signature.
        needs_timesteps = is_unet and self.prediction in ("epsilon", "v", "x0") and not self.sigma_range
        if self.betas is None and (self.integer_timesteps or needs_timesteps):
            raise SetupError("A network that takes timesteps needs betas, as in betas=scheduler.betas")
        module = UNetNetwork(_copy_module(self.module)) if is_unet else _copy_module(self.module)
        return _PositionalNetwork(module, has_integer_timesteps=self.integer_timesteps)

    def _build_preconditioner(self) -> Preconditioner:
        if self.betas is None:
            sigma_max = PURE_NOISE_SIGMA if self.prediction == "flow" else 80.0
            default = Preconditioner(self.prediction, 0.002, sigma_max, sigma_data=self.sigma_data, flow_time_scale=1)
        else:
            betas = torch.as_tensor(self.betas, dtype=torch.float64).numpy(force=True)
            default = Preconditioner.from_alphas_cumprod(self.prediction, np.cumprod(1 - betas))
        sigma_min, sigma_max = self.sigma_range or (default.sigma_min, default.sigma_max)
        if not 0 < sigma_min < sigma_max < np.inf:
            raise SetupError(f"sigma_range=({sigma_min}, {sigma_max}) must satisfy 0 < sigma_min < sigma_max < inf")
        return replace(default, sigma_min=sigma_min, sigma_max=sigma_max)


class _PositionalNetwork(DenoiserWrapper):
    """Calls the user's module positionally, so that its parameter names do not matter."""

    def __init__(self, module: nn.Module, *, has_integer_timesteps: bool) -> None:
        super().__init__(module)
        self._has_integer_timesteps = has_integer_timesteps

    def forward(self, x: Tensor, c_noise: Tensor, class_labels: Tensor | None = None) -> Tensor:
        c_noise = c_noise.round().long() if self._has_integer_timesteps else c_noise
        return _unwrap(self.denoiser(x, c_noise) if class_labels is None else self.denoiser(x, c_noise, class_labels))


class _OwnLatentModel(BaseAdapter):
    has_auxiliary_networks = True

    def __init__(self, network: nn.Module, info: ModelInfo, decoder: Callable[[Tensor], Tensor]) -> None:
        """`info` describes x."""
        self._decoder = decoder
        with torch.no_grad():
            shape = list(self.decode(torch.zeros(1, info.channels, info.height, info.width)).shape)
        stride = shape[-1] // info.width if len(shape) == 4 else 0
        if not stride or shape[2:] != [stride * info.height, stride * info.width]:
            raise SetupError(f"decoder must return [batch, channels, height, width] at a multiple of size, not {shape}")
        info = replace(info, latent_channels=info.channels, latent_stride=stride, stride=stride, accepts_image=False)
        super().__init__(network, replace(info, channels=shape[1], height=shape[2], width=shape[3]), fingerprint=None)

    def decode(self, x: Tensor) -> Tensor:
        """A module follows x to its device. A function gets x on the host, and moves it where it needs it."""
        decoder = self._decoder
        output = decoder.to(x.device)(x) if isinstance(decoder, nn.Module) else decoder(x.cpu())
        return torch.as_tensor(_unwrap(output)).to(x.device, torch.float32)

    def get_preview_decoder(self) -> Callable[[Tensor], Tensor]:
        return lambda x: x[:, :1]


def _unwrap(output: Any) -> Tensor:
    """diffusers' modules return an object that holds the tensor."""
    tensor: Tensor = getattr(output, "sample", output)
    return tensor


def _copy_module(module: nn.Module) -> nn.Module:
    """Runners cast, move and free their network, so they must not get the user's instance."""
    try:
        return copy.deepcopy(module).cpu().float().eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise SetupError(f"module must support copy.deepcopy (the legacy weight_norm does not): {error}") from None


def _hash_weights(modules: list[object], preconditioner: Preconditioner, modifier: str) -> str:
    prefix = _HASH_PREFIX.format(preconditioner, preconditioner.log_sigmas.tolist())
    digest = hashlib.sha256(f"{prefix}{modifier}".encode())
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()) if isinstance(module, nn.Module) else ():
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
