"""The optimization of one network: its optimizer, learning rate schedule and EMA."""

import contextlib
import copy
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.lr_scheduler import LambdaLR

from sigmaserve_models.model import Condition
from sigmaserve_models.sampling.preconditioning import FloatArray
from sigmaserve_models.training.loss import DenoisingLoss

_WARMUP_FRACTION = 0.05
_MAX_WARMUP_STEPS = 1000
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# The power function EMA of Karras et al. (2024) weights step t by t to this power. It spans about the last tenth of a
# run of any length, and gives the initial weights no weight.
_EMA_POWER = 6.94


def get_learning_rate(step: int, peak: float, total_steps: int) -> float:
    """Return the learning rate after `step` completed steps: a linear warmup times a cosine decay."""
    warmup = min(1.0, (step + 1) / min(_WARMUP_FRACTION * total_steps, _MAX_WARMUP_STEPS))
    decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    return peak * warmup * decay


class Trainer:
    """Trains the unfrozen parameters of `network`, which is on its device in fp32.

    With `use_bf16`, the forward pass runs under autocast.
    """

    def __init__(
        self, network: nn.Module, loss: DenoisingLoss, learning_rate: float, total_steps: int, *, use_bf16: bool
    ) -> None:
        self.loss = loss
        self.network: nn.Module = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.train()
        self._forward = nn.parallel.DistributedDataParallel(network) if distributed.is_initialized() else network
        self.ema_model = copy.deepcopy(network).eval().requires_grad_(False)
        self._use_bf16 = use_bf16
        self._parameters: dict[str, Tensor] = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._ema_parameters: dict[str, Tensor] = {
            name: self.ema_model.get_parameter(name) for name in self._parameters
        }
        # LambdaLR multiplies by the base rate. With a base of 1, it applies `get_learning_rate` with no rounding.
        self._optimizer = torch.optim.Adam(self._parameters.values(), lr=1.0, betas=(0.9, 0.99), fused=True)
        self._lr_lambda = partial(get_learning_rate, peak=learning_rate, total_steps=total_steps)
        self._scheduler = LambdaLR(self._optimizer, self._lr_lambda)

    @property
    def step(self) -> int:
        """The number of completed optimizer steps."""
        return self._scheduler.last_epoch

    def compute_gradients(self, x0: Tensor, sigmas: FloatArray, condition: Condition) -> Tensor | None:
        """Return the losses [batch] of x0 [batch, ...], or None on every rank if the gradient is not finite."""
        self._optimizer.zero_grad()
        with self.autocast():
            losses = self.loss.compute_losses(self._forward, x0, sigmas, condition)
        losses.mean().backward()
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), max_norm=1.0, foreach=True)
        return losses.detach() if norm.isfinite() else None

    @torch.no_grad()
    def optimizer_step(self) -> None:
        """Apply the gradients, advance the learning rate and update the EMA."""
        self._optimizer.step()
        self._scheduler.step()
        ema_weight = 1 - (1 - 1 / self.step) ** (_EMA_POWER + 1)
        torch._foreach_lerp_(list(self._ema_parameters.values()), list(self._parameters.values()), ema_weight)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Select the precision and the attention backend of a forward pass."""
        device_type = next(self.network.parameters()).device.type
        # On a CPU, flash attention's backward pass is several times slower than the math backend's.
        attention = sdpa_kernel(SDPBackend.MATH) if device_type == "cpu" else contextlib.nullcontext()
        with torch.autocast(device_type, torch.bfloat16, enabled=self._use_bf16), attention:
            yield

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state as `KIND.NAME`, as format 1 stores it. KIND is weights, average or a key of Adam's state."""
        names = list(self._parameters)
        state = {f"weights.{name}": self._parameters[name].detach() for name in names}
        state |= {f"average.{name}": self._ema_parameters[name].detach() for name in names}
        for index, parameter_state in self._optimizer.state_dict()["state"].items():
            state |= {f"{kind}.{names[index]}": tensor for kind, tensor in parameter_state.items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor], step: int) -> None:
        """Restore the result of `state_dict` after `step` optimizer steps."""
        for kind, parameters in (("weights", self._parameters), ("average", self._ema_parameters)):
            for name, parameter in parameters.items():
                parameter.detach().copy_(state[f"{kind}.{name}"])
        optimizer_state = self._optimizer.state_dict()
        for index, (name, parameter) in enumerate(self._parameters.items()):
            # Stored tensors are contiguous, but fused Adam requires the strides of the channels-last parameter.
            moments = {kind: torch.empty_like(parameter).copy_(state[f"{kind}.{name}"]) for kind in _ADAM_MOMENTS}
            optimizer_state["state"][index] = moments | {"step": state[f"step.{name}"].clone()}
        self._optimizer.load_state_dict(optimizer_state)
        self._scheduler = LambdaLR(self._optimizer, self._lr_lambda, last_epoch=step - 1)
