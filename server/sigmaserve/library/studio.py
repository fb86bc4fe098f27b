"""A synchronous facade over the server's `Service`, with the engine in the caller's process."""

import asyncio
import atexit
import contextlib
import gc
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import torch
from PIL import Image

from sigmaserve.bulk.clients import ServiceClient
from sigmaserve.bulk.config import BulkConfig, merge_ranges, parse_seeds
from sigmaserve.bulk.prompts import read_prompts
from sigmaserve.bulk.runner import run_bulk
from sigmaserve.config import DEFAULT_MODEL, NO_QUEUE_LIMITS, ComputeConfig, Offload, PrecisionChoice, ServerConfig
from sigmaserve.errors import ApiError, UnavailableError
from sigmaserve.executor.in_process import InProcessExecutor
from sigmaserve.library.arguments import parse_request, split_noise_batch
from sigmaserve.library.generation import Generation, Output
from sigmaserve.service.inputs.inversion import process_inversion
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.metadata import get_stored_request, read_metadata
from sigmaserve.service.service import Service
from sigmaserve.settings_file import parse_model_entry
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.spec import ModelSpec, Quantization
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.images import MODES
from sigmaserve_models.utils.named_files import resolve_directory

Result = TypeVar("Result")

_LIMITS = replace(NO_QUEUE_LIMITS, max_images=2**16, max_memory_mb=2**40)
_EXIT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.1
_CLOSED_MESSAGE = "This Studio is closed; create another"


class Studio:
    """One model on one device. The methods take the fields of `POST /generate`, and raise `ApiError`.

    Concurrent calls from several threads share batches. `close`, or else garbage collection, frees the model.
    The arguments are the options of `sigmaserve serve`, and `vae` and `text_encoders` those of its settings file.
    """

    def __init__(
        self,
        model: str | Path | ModelSpec | OwnNetwork = DEFAULT_MODEL,
        *,
        device: str = "auto",
        precision: PrecisionChoice = "auto",
        deterministic: bool = False,
        plan_dir: str | Path | None = None,
        lora_dir: str | Path | None = None,
        controlnet_dir: str | Path | None = None,
        max_device_memory: float | None = None,
        offload: Offload = "auto",
        quantization: Quantization | None = None,
        vae: str | Path | None = None,
        text_encoders: str | Path | Iterable[str | Path] = (),
    ) -> None:
        overrides = _get_spec_overrides(quantization, vae, text_encoders)
        if isinstance(model, OwnNetwork):
            if overrides and overrides != {"quantization": "none"}:
                raise SetupError(f"An OwnNetwork is used as it is; omit {' and '.join(overrides)}")
            name, spec = model.name, ModelSpec(model.name)
            create_executor = partial(InProcessExecutor, model_loader=lambda *_: model.to_model())
        else:
            spec = replace(model if isinstance(model, ModelSpec) else ModelSpec(str(model)), **overrides)
            name, create_executor = parse_model_entry(spec.source)[0], partial(InProcessExecutor)
        _check_choice("offload", offload, Offload)
        compute = ComputeConfig(
            (device,), precision, deterministic, max_device_memory=max_device_memory, offload=offload
        )
        compute = replace(
            compute,
            lora_dir=resolve_directory("lora_dir", None if lora_dir is None else Path(lora_dir)),
            controlnet_dir=resolve_directory(
                "controlnet_dir", None if controlnet_dir is None else Path(controlnet_dir)
            ),
        )
        config = ServerConfig({name: spec}, compute=compute, limits=_LIMITS)
        service = Service(replace(config, plan_dir=Path(plan_dir or config.plan_dir)), create_executor)
        self._open_service: Service | None = service
        # The event loop gets its own thread, because the caller's may already run one, as in a notebook.
        started: Future[asyncio.AbstractEventLoop] = Future()
        stopped: Future[None] = Future()
        main = _run_service(service, started, stopped)
        self._thread = threading.Thread(target=asyncio.run, args=[main], name="sigmaserve-service", daemon=True)
        self._thread.start()
        # At exit, stop and then join: a daemon thread that is inside torch during finalization aborts the process.
        self._stop = weakref.finalize(self, stopped.set_result, None)
        atexit.register(self._thread.join, _EXIT_TIMEOUT_SECONDS)
        atexit.register(self._stop)
        self._loop = started.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and stop its threads. Running and later calls raise `SetupError`. Idempotent."""
        self._stop()
        self._thread.join()
        if self._open_service:
            self._open_service = None
            gc.collect()  # A model has reference cycles.
            torch.cuda.empty_cache()

    def generate(
        self,
        *,
        output: Output = "pil",
        trajectory: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
        **fields: Any,
    ) -> Any:
        """Generate `n` images. Each input image may be a PIL image or a path, and `noise` an array or a batch of them.

        Args:
            output: "pil" returns a list of images, and "array" one float32 array [n, channels, height, width] that is
                neither clamped to [-1, 1] nor rounded.
            trajectory: Return the pair of that output and a `Trajectory`.
            on_progress: Called in this thread with the finished and the total number of network evaluations.
        """
        _check_choice("output", output, Output)
        requests = split_noise_batch(parse_request(fields))
        generation = Generation(requests, output, has_trajectory=trajectory, has_progress=on_progress is not None)
        report_progress = on_progress and partial(generation.report_progress, on_progress)
        images, states = self._call(partial(generation.run, self._service), report_progress)
        return (images, states) if trajectory else images

    def invert(self, image: Image.Image | str | Path, **fields: Any) -> dict[str, Any]:
        """Run DDIM inversion. Return the arguments of `generate` that reconstruct `image`, including `noise`."""
        return self._call(partial(_invert_image, self._service, parse_request(fields | {"image": image})))

    def fill(
        self,
        folder: str | Path,
        seeds: int | str | Iterable[int],
        *,
        prompts: str | Path | None = None,
        encoding: str | None = None,
        npz: bool = True,
        **fields: Any,
    ) -> None:
        """Start or resume a bulk run in the directory `folder`, like `sigmaserve generate`. Raises `SetupError`."""
        (model,) = self._service.models.values()
        if (channels := model.info.channels) not in MODES:
            raise SetupError(f'An image cannot have {channels} channels. Use generate with output="array"')
        ranges = (
            parse_seeds(str(seeds)) if isinstance(seeds, int | str) else merge_ranges(range(s, s + 1) for s in seeds)
        )
        try:
            request_fields = parse_request(fields).get_set_fields()
        except ApiError as error:
            raise SetupError(str(error)) from None
        rows = None if prompts is None else read_prompts(Path(prompts).expanduser(), encoding)
        config = BulkConfig(request_fields, ranges, Path(folder).expanduser(), rows, npz)
        self._call(partial(run_bulk, config, contextlib.nullcontext(ServiceClient(self._service))))

    @property
    def _service(self) -> Service:
        if not (self._open_service and self._stop.alive):
            raise SetupError(_CLOSED_MESSAGE)
        return self._open_service

    def _call(self, function: Callable[[], Awaitable[Result]], poll: Callable[[], None] | None = None) -> Result:
        """Await `function()` on the service's event loop, and call `poll` meanwhile and at the end.

        On Ctrl-C, or if `poll` raises, cancel it and wait for its cleanup.
        """
        running = threading.Lock()

        async def run_locked() -> Result:
            with running:
                return await function()

        future = asyncio.run_coroutine_threadsafe(run_locked(), self._loop)
        try:
            while poll:
                is_done = wait([future], _POLL_SECONDS).done
                poll()
                if is_done:
                    break
            return future.result()
        except (CancelledError, UnavailableError):
            if self._stop.alive:
                raise
            raise SetupError(_CLOSED_MESSAGE) from None
        finally:
            future.cancel()
            with running:
                del future  # It refers to the exception, whose traceback refers to this frame.


def settings_of(file: str | Path | Image.Image) -> dict[str, Any] | None:
    """Return the request fields in an image's metadata, or None. The caller adds any prompts and input images."""
    metadata = read_metadata(file if isinstance(file, Image.Image) else Path(file).read_bytes())
    return metadata and get_stored_request(metadata)


def _get_spec_overrides(
    quantization: Quantization | None, vae: str | Path | None, text_encoders: str | Path | Iterable[str | Path]
) -> dict[str, Any]:
    """Return the fields of `ModelSpec` that the arguments set."""
    if quantization is not None:
        _check_choice("quantization", quantization, Quantization)
    files = [text_encoders] if isinstance(text_encoders, str | Path) else text_encoders or ()
    fields = {"quantization": quantization, "vae": vae and str(vae), "text_encoders": tuple(map(str, files))}
    return {name: value for name, value in fields.items() if value}


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise SetupError(f"{name}={value!r} must be one of: {', '.join(get_args(choices))}")


async def _run_service(service: Service, started: Future[asyncio.AbstractEventLoop], stopped: Future[None]) -> None:
    try:
        async with service.start():
            started.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(stopped)
    except Exception as error:
        started.set_exception(error)


async def _invert_image(service: Service, request: GenerateRequest) -> dict[str, Any]:
    async with service.submit(request, processor=process_inversion) as handle:
        return handle.processed.parameters | {"noise": await handle.get_noise()}
