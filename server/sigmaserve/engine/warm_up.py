"""The requests with which an engine warms up a model, and their errors."""

import contextlib
from collections.abc import Iterator, Sequence

from sigmaserve.protocol import EngineRequest
from sigmaserve.runners.base import is_out_of_memory
from sigmaserve_models.info import ImageInputs, ModelInfo
from sigmaserve_models.sampling.samplers import Sampler
from sigmaserve_models.utils.errors import SetupError, get_first_line


def make_warm_up_requests(name: str, info: ModelInfo, sizes: Sequence[tuple[int, int]]) -> list[EngineRequest]:
    """Return a one-step request for the native resolution, then one for each other size in `sizes`."""
    native_size, (max_width, max_height) = (info.width, info.height), info.max_size
    for width, height in sizes:
        is_in_range = width <= max_width and height <= max_height and width % info.stride == height % info.stride == 0
        if (width, height) != native_size and not (info.resizable and is_in_range):
            limit = f"multiples of {info.stride} up to" if info.resizable else "only"
            raise SetupError(f"{name} cannot warm up {width}x{height}: it takes {limit} {max_width}x{max_height}")
    table = Sampler("euler").build_table([info.preconditioner.sigma_max, 0.0])
    return [
        EngineRequest("warm-up", name, table, 0, ImageInputs(*each)) for each in dict.fromkeys([native_size, *sizes])
    ]


@contextlib.contextmanager
def convert_out_of_memory(request: EngineRequest, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        size = f"width={request.image_inputs.width}, height={request.image_inputs.height}"
        message = f"{request.model} has no memory for one image with {size} ({get_first_line(error)})"
        raise SetupError(f"{message}; {hint}, or use a larger device") from None
