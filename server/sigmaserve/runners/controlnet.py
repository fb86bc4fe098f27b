"""Per-request ControlNets: reading them for one model, and the interface through which a runner prepares them."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch

from sigmaserve_models.info import ControlInput
from sigmaserve_models.loader.controlnet import load_controlnet
from sigmaserve_models.model import Model, NetworkInputs
from sigmaserve_models.modules.controlnet import ControlNet, ControlNetError
from sigmaserve_models.sampling.step import Network

log = logging.getLogger(__name__)

# Takes a factory of one row's example inputs. Returns the optimized `ControlNet.forward` for such rows.
PrepareFunction = Callable[[Callable[[], NetworkInputs]], Future[Network]]


class LoadedControlNet(NamedTuple):
    module: ControlNet
    prepare: PrepareFunction
    byte_count: int  # On the host.


class ControlNetLoader(ABC):
    """Reads ControlNets for one model. `load` may run on any thread."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        self._model = model
        self._device = device
        self.dtype = dtype  # Of the denoiser's weights.

    @torch.no_grad()
    def load(self, control: ControlInput) -> LoadedControlNet:
        with convert_errors(control.name):
            module = load_controlnet(control, self._model, self._device, self.dtype)
            byte_count = sum(weight.nbytes for weight in module.parameters())
            return LoadedControlNet(module, self._optimize(module, control.sha256, byte_count), byte_count)

    def clear_cache(self) -> None:
        """Free the device memory that only saves time. No step may run meanwhile."""
        return

    @abstractmethod
    def _optimize(self, module: ControlNet, sha256: str, byte_count: int) -> PrepareFunction: ...


@contextlib.contextmanager
def convert_errors(name: str) -> Iterator[None]:
    """Raise any error as a `ControlNetError`. Only the log gets an unexpected one's message, which may have a path."""
    try:
        yield
    except ControlNetError:
        raise
    except Exception as error:
        log.exception("Loading the ControlNet %r failed", name)
        raise ControlNetError(name, f"cannot be loaded: {type(error).__name__}") from None
