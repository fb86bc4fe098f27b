"""A bulk run: resolve the settings, generate the missing images, and write the exports."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sigmaserve.bulk.clients import Client
from sigmaserve.bulk.concurrency import AdaptiveLimiter, run_concurrently
from sigmaserve.bulk.config import BulkConfig
from sigmaserve.bulk.exports import write_image_grid, write_npz
from sigmaserve.bulk.http_client import AllServersUnreachableError
from sigmaserve.bulk.manifest import (
    HASH_SETTINGS,
    LORA_HASHES,
    Manifest,
    get_adapter_hashes,
    get_defaulted_settings,
    hash_input,
)
from sigmaserve.bulk.output_directory import NPZ_FILENAME, OutputDirectory
from sigmaserve.bulk.rows import RowFields, merge_row_fields
from sigmaserve.errors import ApiError
from sigmaserve.progress import progress_bar
from sigmaserve.service.inputs.lora_syntax import find_tags
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.schemas import BINARY_FIELDS, FILE_FIELDS, GenerateRequest
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve_models.sampling.params import SAMPLING_FIELDS
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import lock_directory

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BATCHES_IN_FLIGHT = 4  # Two on the devices, and two in transit.
_MAX_CONCURRENT_REQUESTS = 64
_CONCURRENT_ROW_CHECKS = 4
_INITIAL_UPLOAD_BYTES = 2**22  # With larger inputs, a run starts with fewer requests and adds more as they succeed.
_FIRST_CONTACT_TIMEOUT = 10  # A server that has never responded is more likely mistyped than restarting.


class _Batch(NamedTuple):
    """The images of one request."""

    line_number: int | None  # None without a prompts file.
    seeds: range


async def run_bulk(config: BulkConfig, open_client: AbstractAsyncContextManager[Client]) -> None:
    """Generate the images that `config.output_directory` lacks. Finished images are kept if the run fails.

    Args:
        open_client: Entered after the fields and the directory are validated, because it may load a model.

    Raises:
        SetupError: For any expected failure, including a rejected request.
    """
    try:
        request = parse_fields(config.request_fields.items())
        with lock_directory(config.output_directory):
            directory = OutputDirectory(config.output_directory)
            async with open_client as client:
                await _BulkRunner(config, request, directory, client).run()
            exports = asyncio.create_task(asyncio.to_thread(_write_exports, directory, config))
            try:
                await asyncio.shield(exports)
            finally:
                await exports  # Cancellation does not stop the thread, so keep the lock until it returns.
    except BaseException as error:
        while isinstance(error, BaseExceptionGroup):  # The first failure cancelled the other tasks.
            error = error.exceptions[0]
        raise SetupError(str(error)) if isinstance(error, ApiError) else error from None


class _BulkRunner:
    def __init__(
        self, config: BulkConfig, request: GenerateRequest, directory: OutputDirectory, client: Client
    ) -> None:
        self._config = config
        self._rows = config.rows or {}
        self._line_numbers: list[int | None] = list(self._rows) or [None]
        self._directory = directory
        self._client = client
        self._call_with_retry = partial(call_with_retry, config.retry_timeout)
        self._limiter = AdaptiveLimiter(max(2, _INITIAL_UPLOAD_BYTES // max(1, request.upload_bytes)))
        self._run_fields = request.get_set_fields()
        self._inputs = {name: self._run_fields[name] for name in BINARY_FIELDS if name in self._run_fields}
        # Every default is resolved once and then sent with each request, so that no server can choose another.
        self._pinned_fields: dict[str, Any] = {}  # With `HASH_SETTINGS`, which are not sent.
        self._row_settings: dict[int, dict[str, Any]] = {}  # As in `Manifest`.
        self._provenance: dict[str, Any] = {}
        self._started_settings = directory.get_started_settings()

    async def run(self) -> None:
        await self._resolve_settings()
        self._directory.check_new_seeds(self._line_numbers, self._config.seeds)
        total_count = self._config.image_count
        existing_count = total_count - sum(len(batch.seeds) for batch in self._iter_missing(total_count))
        print(f"{total_count:,} images, {existing_count:,} already exist.", flush=True)
        if self._rows:  # An invalid prompt should fail now, not hours into the run.
            line_numbers = dict.fromkeys(batch.line_number for batch in self._iter_missing(total_count))
            await run_concurrently(self._check_prompt, line_numbers, _CONCURRENT_ROW_CHECKS)

        if existing_count < total_count:
            self._directory.remove_exports()
        batch_size, concurrency = await self._choose_batching()
        with progress_bar("images", total_count, existing_count) as advance:
            await run_concurrently(partial(self._generate_batch, advance), self._iter_missing(batch_size), concurrency)

    async def _resolve_settings(self) -> None:
        """Resolve the settings of the run and of its rows, and write the manifest."""
        fields = self._run_fields
        if "prompt_syntax" not in fields and self._directory.has_literal_prompts():
            logger.warning("Resuming with prompt_syntax=literal, as the manifest has: tags and weights stay text")
            fields = fields | {"prompt_syntax": "literal"}
        current = await self._call_with_retry(self._client.resolve, fields)
        description = await self._restore_defaults(fields, current, self._started_settings.get(None))
        model, parameters = description["parameters"]["model"], self._select_parameters(description)
        self._pinned_fields = parameters | {"model": model, "timeout": fields.get("timeout")}
        self._provenance = {key: description[key] for key in ("weights_hash", "preconditioning", "precision")}
        await self._resolve_rows(fields | {"model": model}, parameters, self._select_parameters(current))

        files = {name: data for name, data in self._inputs.items() if name in FILE_FIELDS}
        input_hashes = {name: await asyncio.to_thread(hash_input, data) for name, data in files.items()}
        settings = parameters | input_hashes | self._provenance
        prompts = {line_number: row["prompt"] for line_number, row in self._rows.items()} or None
        self._directory.start_run(
            Manifest(model=model, settings=settings, prompts=prompts, row_settings=self._row_settings)
        )

        print(f"{model} in {description['precision']}, weights {description['weights_hash'][:12]}")
        print(", ".join(f"{name} {value!r}" for name, value in parameters.items() if name not in HASH_SETTINGS))
        print(f"{description['evaluations']} evaluations per image.", flush=True)
        if prompts:
            print(f"{len(prompts):,} prompts, starting with {next(iter(prompts.values()))[:80]!r}")
        if names := dict.fromkeys(itertools.chain(*self._row_settings.values())):
            print(f"{len(self._row_settings):,} rows have other settings: {', '.join(names)}")

    async def _restore_defaults(
        self, fields: dict[str, Any], description: dict[str, Any], stored: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Resolve `fields` again with `stored` as their defaults, since a default plan or setting may have changed.

        If that does not give `stored`, return `description`, whose differences `merge_manifests` then reports.
        """
        if not stored or (kept := get_defaulted_settings(stored)) == get_defaulted_settings(description["parameters"]):
            return description
        explicit = {name: value for name, value in fields.items() if not (name in kept and value == "auto")}
        try:
            restored = await self._call_with_retry(self._client.resolve, kept | explicit)
        except ApiError as error:
            if error.retry_after is not None:  # The servers are unreachable.
                raise
            return description
        return restored if get_defaulted_settings(restored["parameters"]) == kept else description

    async def _resolve_rows(
        self, run_fields: dict[str, Any], run_parameters: dict[str, Any], current_parameters: dict[str, Any]
    ) -> None:
        """Resolve each distinct row from `run_fields`, because defaults depend on its size, sampler and LoRAs.

        Args:
            current_parameters: `run_parameters` as they would be in a new directory.
        """
        restored = _get_differences(run_parameters, current_parameters)
        lines_by_fields: dict[str, list[int]] = {}
        for line_number, row in self._rows.items():
            if (settings := _keep_only_tags(row)) != {"prompt": None}:
                lines_by_fields.setdefault(repr(settings), []).append(line_number)

        async def resolve_lines(line_numbers: list[int]) -> None:
            row = _keep_only_tags(self._rows[line_numbers[0]])
            fields = merge_row_fields(run_fields, row)
            description = await self._resolve_line(line_numbers[0], fields)
            stored = next(filter(None, map(self._started_settings.get, line_numbers)), None)
            if not stored:  # A row with no images takes those of the run's defaults that it does not replace.
                own = {*row, *_get_differences(description["parameters"], current_parameters)}
                own.update(() if own.isdisjoint(SAMPLING_FIELDS) else SAMPLING_FIELDS)
                stored = description["parameters"] | {name: restored[name] for name in restored.keys() - own}
            parameters = self._select_parameters(await self._restore_defaults(fields, description, stored))
            if differences := _get_differences(parameters, run_parameters):
                self._row_settings |= dict.fromkeys(line_numbers, differences)

        await run_concurrently(resolve_lines, lines_by_fields.values(), _CONCURRENT_ROW_CHECKS)
        self._row_settings = dict(sorted(self._row_settings.items()))

    def _select_parameters(self, description: dict[str, Any]) -> dict[str, Any]:
        """Return the resolved parameters and hashes that the manifest stores as settings."""
        excluded = ("model", "seed", "n", "prompt") if self._rows else ("model", "seed", "n")
        settings = {name: value for name, value in description["parameters"].items() if name not in excluded}
        settings |= {key: description[key] for key in HASH_SETTINGS if key in description}
        if LORA_HASHES not in settings and settings.get("prompt_syntax") == "weighted":
            del settings["prompt_syntax"]  # `Manifest.apply_format` restores it if a prompt depends on it.
        return settings

    async def _choose_batching(self) -> tuple[int, int]:
        """Return the maximum images per request, and the number of concurrent requests that saturates the devices."""
        full_batch_size, max_images = await self._call_with_retry(
            self._client.get_capacity, self._pinned_fields["model"]
        )
        # The total pixels of a request are limited, and an edit's outputs are as large as its source image.
        batch_size = 1 if "image" in self._inputs else min(full_batch_size, max_images)
        typical_batch_size = min(batch_size, max(map(len, self._config.seeds)))
        concurrency = math.ceil(_BATCHES_IN_FLIGHT * full_batch_size / typical_batch_size)
        return batch_size, min(concurrency, _MAX_CONCURRENT_REQUESTS)

    def _iter_missing(self, max_batch_size: int) -> Iterator[_Batch]:
        """Yield the missing images in batches of consecutive seeds."""
        for line_number, seeds in itertools.product(self._line_numbers, self._config.seeds):
            for exists, group in itertools.groupby(seeds, partial(self._directory.has_image, line_number)):
                while not exists and (chunk := list(itertools.islice(group, max_batch_size))):
                    yield _Batch(line_number, range(chunk[0], chunk[-1] + 1))

    def _build_fields(self, line_number: int | None) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the pinned fields of a line, without the binary inputs, and its adapters' hashes. None is unset."""
        fields = dict(self._pinned_fields)
        if line_number is not None:
            fields |= self._row_settings.get(line_number, {}) | {"prompt": self._rows[line_number]["prompt"]}
        omitted = (*HASH_SETTINGS, *BINARY_FIELDS)
        return {name: value for name, value in fields.items() if name not in omitted}, get_adapter_hashes(fields)

    async def _check_prompt(self, line_number: int | None) -> None:
        """The input images are left out, so that they are not uploaded and decoded once more for each line."""
        await self._resolve_line(line_number, self._build_fields(line_number)[0] | {"strength": None})

    async def _resolve_line(self, line_number: int | None, fields: dict[str, Any]) -> dict[str, Any]:
        try:
            return await self._call_with_retry(self._client.resolve, fields)
        except ApiError as error:
            if error.retry_after is not None:  # The servers are unreachable.
                raise
            raise SetupError(f"Line {line_number} of the prompts file: {error}") from None

    async def _generate_batch(self, on_saved: Callable[[int], None], batch: _Batch) -> None:
        fields, adapter_hashes = self._build_fields(batch.line_number)
        fields |= self._inputs | {"seed": batch.seeds[0], "n": len(batch.seeds)}
        description, images = await self._call_with_retry(self._generate_within_limit, fields)
        for key, expected in self._provenance.items():
            if description[key] != expected:
                raise SetupError(f"A server returned {key}={description[key]}, but the manifest has {key}={expected}")
        used_hashes = get_adapter_hashes(description)
        for name in adapter_hashes | used_hashes:  # A name can come to match a new file.
            if (actual := used_hashes.get(name)) != (expected := adapter_hashes.get(name)):
                raise SetupError(f"{name} changed: a server used sha256={actual}, but the manifest has {expected}")
        await asyncio.to_thread(self._directory.save_images, batch.line_number, images)
        on_saved(len(batch.seeds))

    async def _generate_within_limit(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[EncodedImage]]:
        async with self._limiter.acquire_slot():
            return await self._client.generate(fields)


async def call_with_retry(retry_timeout: float, method: Callable[..., Awaitable[T]], argument: object) -> T:
    """Retry indefinitely while a server is busy or loading, and up to the timeout while none is reachable."""
    outage_start_time = None  # The first failure, not the call, because a request may run longer than the timeout.
    while True:
        try:
            return await method(argument)
        except ApiError as error:
            if error.retry_after is None:
                raise
            if isinstance(error, AllServersUnreachableError):
                outage_start_time = outage_start_time or time.monotonic()
                timeout = min(retry_timeout, math.inf if error.had_contact else _FIRST_CONTACT_TIMEOUT)
                if time.monotonic() - outage_start_time >= timeout:
                    raise
            else:
                outage_start_time = None
            delay = error.retry_after
        await asyncio.sleep(delay)


def _get_differences(parameters: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `parameters` that differ from `base`, with None for a missing one."""
    return {name: parameters.get(name) for name in parameters | base if parameters.get(name) != base.get(name)}


def _keep_only_tags(row: RowFields) -> RowFields:
    """Return `row` without the text of its prompt, which does not affect the resolved settings."""
    return row | {"prompt": " ".join(find_tags(row["prompt"])) or None}


def _write_exports(directory: OutputDirectory, config: BulkConfig) -> None:
    filenames = directory.list_images()
    if filenames:
        write_image_grid(directory.path, filenames)
        if config.write_npz and len(array_names := write_npz(directory.path, directory.group_images_by_size())) > 1:
            print(f"{NPZ_FILENAME} has one array for each size, and no arr_0: {', '.join(array_names)}")
    flagged = f" The safety checker flagged {len(directory.flagged_stems):,}." if directory.flagged_stems else ""
    print(f"{directory.path} contains {len(filenames):,} images.{flagged}", flush=True)
