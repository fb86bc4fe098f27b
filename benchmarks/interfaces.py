"""Throughput of each interface against POST /generate in the same run, and the memory and resume time of bulk runs."""

import argparse
import asyncio
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.load_generator import create_session
from benchmarks.memory import measure_peak_megabytes
from benchmarks.report import measure_medians, print_table
from sigmaserve.library import Studio
from testing.server import SIGMASERVE, Server
from testing.tiny_pipelines import save_tiny_unet

CLIENT_COUNT = 16


def measure_http_throughput(url: str, image_count: int, path: str, fields: dict) -> float:
    """Return images per second. Response bodies are read but not parsed, so they may be SSE streams."""
    pending_seeds = iter(range(image_count))

    async def run_client(session: aiohttp.ClientSession) -> None:
        for seed in pending_seeds:
            async with session.post(path, json=fields | {"seed": seed}) as response:
                body = await response.read()
                assert response.status == 200, body
                assert b'"error"' not in body, body

    return measure_clients(url, run_client, image_count)


def measure_job_throughput(url: str, image_count: int, headers: dict[str, str]) -> float:
    """Return images per second. Each client creates a job, polls it at Replicate's interval, and downloads it."""
    pending_seeds = iter(range(image_count))

    async def run_client(session: aiohttp.ClientSession) -> None:
        for seed in pending_seeds:
            job = await (await session.post("/v1/predictions", json={"input": {"seed": seed}}, headers=headers)).json()
            while not job["completed_at"]:
                await asyncio.sleep(0.5)
                job = await (await session.get(job["urls"]["get"])).json()
            await (await session.get(job["output"][0], raise_for_status=True)).read()

    return measure_clients(url, run_client, image_count)


def measure_clients(url: str, run_client: Callable, image_count: int) -> float:
    async def run_clients() -> float:
        async with create_session(url) as session:
            start = time.perf_counter()
            await asyncio.gather(*(run_client(session) for _ in range(CLIENT_COUNT)))
            return image_count / (time.perf_counter() - start)

    return uvloop.run(run_clients())


def start_generate_command(output_directory: Path, image_count: int, *arguments: object) -> subprocess.Popen:
    options = "--out", output_directory, "--seeds", f"0-{image_count - 1}", *map(str, arguments)
    command = [SIGMASERVE, "generate", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def measure_command_throughput(image_count: int, *arguments: object) -> float:
    """Return images per second, from when the command prints its image count until it has written its exports."""
    with (
        tempfile.TemporaryDirectory() as directory,
        start_generate_command(Path(directory), image_count, *arguments) as process,
    ):
        timestamps = [time.perf_counter() for line in process.stdout if " images" in line]
    assert process.returncode == 0, f"{process.args} exited with code {process.returncode}"
    start, end = timestamps
    return image_count / (end - start)


def measure_library_throughput(studio: Studio, image_count: int) -> float:
    start = time.perf_counter()
    return len(studio.generate(n=image_count, seed=0)) / (time.perf_counter() - start)


def print_throughput_table(image_count: int, round_count: int) -> None:
    studio, openai_path = Studio(), "/v1/images/generations"
    with Server() as server:
        measure_route = partial(measure_http_throughput, server.wait_until_ready().url, image_count)
        measure_job_throughput(server.url, 1, {"Prefer": "wait"})  # The first job opens the store.
        measurements = {
            "`/generate` with previews": lambda: measure_route("/generate", {"stream": True}),
            "OpenAI generations": lambda: measure_route(openai_path, {"prompt": "a"}),
            "`/generate`": lambda: measure_route("/generate", {}),
            "OpenAI generations with 3 partial images": lambda: measure_route(
                openai_path, {"prompt": "a", "stream": True, "partial_images": 3}
            ),
            "A1111's txt2img": lambda: measure_route("/sdapi/v1/txt2img", {}),
            "Jobs with `Prefer: wait`": lambda: measure_job_throughput(server.url, image_count, {"Prefer": "wait"}),
            "Jobs, polled": lambda: measure_job_throughput(server.url, image_count, {}),
            "`generate --server`": lambda: measure_command_throughput(image_count, "--server", server.url),
            "`generate`": lambda: measure_command_throughput(image_count),
            "The library": lambda: measure_library_throughput(studio, image_count),
        }
        throughputs = measure_medians(measurements, round_count)
    rows = ((name, f"{value:.2f}", f"{value / throughputs['`/generate`']:.0%}") for name, value in throughputs.items())
    print_table(("Interface", "Images/s", "Relative to `/generate`"), rows)


def print_scaling_table(image_counts: list[int]) -> None:
    """Runs a tiny network for one step, so that the overhead outside the network dominates."""
    with tempfile.TemporaryDirectory() as directory:

        def measure_row(title: str, image_count: int, *arguments: object) -> tuple[str, ...]:
            start = time.perf_counter()
            process = start_generate_command(Path(directory, str(image_count)), image_count, "--steps", 1, *arguments)
            command_peak, worker_peak = measure_peak_megabytes(process)
            return title, f"{time.perf_counter() - start:.1f}", f"{command_peak:.0f}", f"{worker_peak:.0f}"

        model, max_count = Path(directory, "tiny"), max(image_counts)
        save_tiny_unet(model)
        with Server(model) as server:
            server.wait_until_ready()
            rows = [measure_row(f"{count:,} images", count, model) for count in image_counts]
            rows.append(measure_row(f"Resuming the finished {max_count:,}", max_count, model))
            rows.append(measure_row("The same with `--server`", max_count, "--server", server.url))
    print_table(("Run", "Seconds", "Peak MB, command", "Peak MB, worker"), rows)


def measure_help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([SIGMASERVE, "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=64, help="per round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bulk-images", type=int, nargs="+", default=[1000, 10_000, 50_000], help="per bulk run")
    options = parser.parse_args()
    print(f"`sigmaserve --help`: {measure_medians({'help': measure_help_seconds}, 9)['help']:.2f} s")
    print_throughput_table(options.images, options.rounds)
    print_scaling_table(options.bulk_images)


if __name__ == "__main__":
    main()
