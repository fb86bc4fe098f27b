"""Many different LoRAs and model swaps under traffic, with worker kills, on tiny models.

It fails on a lost request, on an image that differs from its solo run on another server, or on growing memory.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import torch
import uvloop
from safetensors.torch import save_file

from benchmarks.load_generator import Response, create_session, run_load, send_request
from benchmarks.report import print_table
from sigmaserve.config import ComputeConfig
from sigmaserve.runners.factory import create_backend
from sigmaserve_models.loader.load import plan_model
from sigmaserve_models.spec import ModelSpec
from testing.server import Server
from testing.tiny_pipelines import save_tiny_unet

CLIENT_COUNT = 6  # Beside one that uses only the first model, which must go on serving while the others swap.
STEADY_DELAY_SECONDS = 0.1  # Between the requests of that one, which leaves the loads most of the cores.
MAX_RSS_GROWTH_MB = 30
UNLOAD_INTERVAL = 4  # Every fourth swap is explicit, and the others are evictions.
# Three residual blocks and one attention layer. Compiling takes most of a swap's time, and grows with the layers.
UNET_CONFIG = {
    "block_out_channels": (16,),
    "down_block_types": ("AttnDownBlock2D",),
    "mid_block_type": None,
    "up_block_types": ("UpBlock2D",),
}

Fields = dict[str, Any]


class ChurnConfig(NamedTuple):
    lora_count: int = 1000
    swap_count: int = 50
    kill_count: int = 3  # All in the first third, so that one worker lives long enough to show a leak.
    model_count: int = 4


class Usage(NamedTuple):
    """What one process holds."""

    rss_mb: float
    thread_count: int
    descriptor_count: int


class ChurnResult(NamedTuple):
    request_count: int
    lost: list[Response]
    wrong: list[Fields]
    unload_count: int
    restart_count: int
    usages: dict[str, list[Usage]]  # By process: after each swap since the last kill.
    seconds: float


def save_files(root: Path, config: ChurnConfig) -> None:
    """Save models that differ only in their weights, and LoRAs of random ranks on random layers."""
    for index in range(config.model_count):
        unet = save_tiny_unet(root / f"models/model-{index}", seed=index, **UNET_CONFIG)
    layers = {name: layer for name, layer in unet.named_modules() if ".to_" in name and hasattr(layer, "weight")}
    (root / "loras").mkdir()
    generator = random.Random(0)
    for index in range(config.lora_count):
        tensors = {}
        for name in generator.sample(sorted(layers), len(layers) * 3 // 4):
            (rows, columns), rank = layers[name].weight.shape, generator.choice([1, 2, 4, 8, 16])
            tensors[f"unet.{name}.lora_A.weight"] = torch.randn(rank, columns) / columns**0.5
            tensors[f"unet.{name}.lora_B.weight"] = torch.randn(rows, rank) / rank**0.5
        save_file(tensors, root / f"loras/lora-{index}.safetensors")


def build_workload(config: ChurnConfig) -> tuple[list[Fields], list[list[Fields]]]:
    """Return the first model's requests, and those of each swap. All have one seed, and no two the same weights."""

    def build_request(model_index: int, *loras: tuple[int, float]) -> Fields:
        references = [{"name": f"lora-{index % config.lora_count}", "scale": scale} for index, scale in loras]
        return {"model": f"model-{model_index}", "seed": 0, "steps": 3, "metadata": "none", "loras": references}

    steady = [build_request(0), *(build_request(0, (index, 1)) for index in range(min(20, config.lora_count)))]
    phases: list[list[Fields]] = [[] for _ in range(config.swap_count + 1)]
    for index in range(config.lora_count):
        phase = index * len(phases) // config.lora_count
        second = [(index + 7, -0.5)] if index % 5 == 0 else []
        phases[phase].append(build_request(1 + phase % (config.model_count - 1), (index, 1), *second))
    return steady, phases


def get_budget_gb(root: Path) -> float:
    """Return a budget for two models."""
    placement = create_backend(("cpu",), 0, ComputeConfig(lora_dir=root / "loras")).placement
    usage = plan_model(ModelSpec(str(root / "models/model-0")), placement).usage
    return (usage.total_bytes + 1.5 * usage.device_bytes) / 1e9


def get_output(response: Response) -> tuple[str, ...]:
    return response.body["images"][0]["b64"], response.body["weights_hash"], repr(response.body.get("lora_hashes"))


def measure_usage(process: psutil.Process) -> Usage:
    return Usage(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


class Churn:
    def __init__(self, server: Server, config: ChurnConfig, expected: dict[str, tuple[str, ...]]) -> None:
        self._server, self._config, self._expected = server, config, expected
        self._request_count = 0
        self._lost: list[Response] = []
        self._wrong: list[Fields] = []

    async def run(self, steady: list[Fields], phases: list[list[Fields]]) -> ChurnResult:
        server, generator, start = self._server, random.Random(0), time.perf_counter()
        kill_count = self._config.kill_count
        kill_phases = {1 + index * len(phases) // 3 // kill_count for index in range(kill_count)}
        usages: dict[str, list[Usage]] = {"API": [], "worker": []}
        is_finished = False
        async with create_session(server.url) as session:
            background = itertools.takewhile(lambda _: not is_finished, itertools.cycle(steady))
            steady_client = asyncio.create_task(self._run_client(session, background, STEADY_DELAY_SECONDS))
            for index, requests in enumerate(phases):
                pending = iter(requests)
                tasks = [self._run_client(session, pending) for _ in range(CLIENT_COUNT)]
                if index in kill_phases:
                    tasks.append(self._kill_worker(generator.uniform(0, 2)))
                if index % UNLOAD_INTERVAL == UNLOAD_INTERVAL - 1:
                    tasks.append(self._unload_model(session, phases[index - 1][0]["model"]))
                await asyncio.gather(*tasks)
                if index > max(kill_phases, default=0):
                    usages["API"].append(measure_usage(psutil.Process(server.process.pid)))
                    usages["worker"].append(measure_usage(*server.get_workers()))
                    sizes = ", ".join(f"{name} {values[-1].rss_mb:.0f} MB" for name, values in usages.items())
                    print(f"Swap {index} of {self._config.swap_count}: {sizes}", file=sys.stderr, flush=True)
            is_finished = True
            await steady_client
        counts = (int(server.get_metric(name)) for name in ("model_unloads_total", "worker_restarts_total"))
        return ChurnResult(self._request_count, self._lost, self._wrong, *counts, usages, time.perf_counter() - start)

    async def _run_client(
        self, session: aiohttp.ClientSession, requests: Iterable[Fields], delay_seconds: float = 0
    ) -> None:
        for fields in requests:
            response = await send_request(session, fields)
            self._request_count += 1
            if response.status != 200:
                self._lost.append(response)
            elif get_output(response) != self._expected[repr(fields)]:
                self._wrong.append(fields)
            await asyncio.sleep(delay_seconds)

    async def _kill_worker(self, delay_seconds: float) -> None:
        """The delay spreads the kills over evictions, loads and steps."""
        await asyncio.sleep(delay_seconds)
        for worker in self._server.get_workers():
            worker.kill()

    async def _unload_model(self, session: aiohttp.ClientSession, name: str) -> None:
        async with session.post("/models/unload", json={"model": name}) as response:
            assert response.status == 200, await response.text()


def run_churn(root: Path, config: ChurnConfig) -> ChurnResult:
    save_files(root, config)
    steady, phases = build_workload(config)
    requests = [*steady, *itertools.chain(*phases)]
    arguments = ("--model-dir", root / "models", "--lora-dir", root / "loras", "--device", "cpu")
    with Server(*arguments) as server:
        responses = run_load(server.wait_until_ready().url, requests, client_count=1).responses
    expected = {repr(fields): get_output(response) for fields, response in zip(requests, responses, strict=True)}
    image_count = len({output[0] for output in expected.values()})
    assert image_count == len(requests), f"only {image_count} of {len(requests)} solo images differ from each other"
    with Server(*arguments, "--max-device-memory", get_budget_gb(root)) as server:
        return uvloop.run(Churn(server.wait_until_ready(), config, expected).run(steady, phases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field, default in ChurnConfig()._asdict().items():
        parser.add_argument(f"--{field.replace('_', '-')}", type=int, default=default)
    config = ChurnConfig(**vars(parser.parse_args()))
    with tempfile.TemporaryDirectory() as directory:
        result = run_churn(Path(directory), config)

    counts = [result.request_count, result.unload_count, result.restart_count, len(result.lost), len(result.wrong)]
    header = ["LoRAs", "Requests", "Model swaps", "Worker kills", "Lost", "Wrong images", "Seconds"]
    print_table(header, [[config.lora_count, *counts, round(result.seconds)]])
    rows, growths = [], []
    for name, usages in result.usages.items():
        third = len(usages) // 3  # The first third warms the caches up.
        before, after = (
            Usage(*map(statistics.median, zip(*part, strict=True))) for part in (usages[third:-third], usages[-third:])
        )
        rows.append([name, *(f"{first:.0f} → {second:.0f}" for first, second in zip(before, after, strict=True))])
        growths.append(after.rss_mb - before.rss_mb)
    print_table([f"Process, over {third} swaps", "RSS (MB)", "Threads", "Open files"], rows)
    assert not result.lost, result.lost[0]
    assert not result.wrong, result.wrong[0]
    assert result.unload_count >= config.swap_count, f"only {result.unload_count} models were unloaded"
    assert max(growths) <= MAX_RSS_GROWTH_MB, f"RSS grew by {max(growths):.0f} MB"


if __name__ == "__main__":
    main()
