"""A full-size text-to-image model with random weights, against both peers. Text encoding and decoding are included."""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.load_generator import run_load
from benchmarks.memory import sample_private_gigabytes
from benchmarks.peers import TunedPipeline, start_plain_peer
from benchmarks.report import print_table
from benchmarks.weights import PIPELINE_FACTORIES, save_random_pipeline
from sigmaserve.runners.factory import resolve_devices
from sigmaserve.runners.torch_runner import DTYPES
from testing.server import Server

# Extends a prompt into a second CLIP chunk. The peers truncate it to 75 tokens, which is in their favor.
_LONG_PROMPT_SUFFIX = " a" * 110
_UNET_FAMILIES = ("sd15", "sd15_checked", "sdxl", "tiny")


def make_unique_prompts(count: int) -> list[str]:
    """Return prompts that never repeat, so that no side benefits from an embedding cache."""
    return [f"lighthouse {time.time_ns()} {index}" for index in range(count)]


def measure_image_seconds(
    url: str,
    family: str,
    steps: int,
    client_count: int = 1,
    requests_per_client: int = 1,
    prompt_suffix: str = "",
    **size: int,
) -> float:
    schedule = "leading" if family in _UNET_FAMILIES else "flow"
    sampling = {"sampler": "euler", "schedule": schedule, "steps": steps, "seed": 0, **size}
    prompts = make_unique_prompts(client_count * requests_per_client)
    requests = [sampling | {"prompt": prompt + prompt_suffix} for prompt in prompts]
    return run_load(url, requests, client_count).seconds / len(requests)


def measure_server(url: str, options: argparse.Namespace, prompt_suffix: str = "", **size: int) -> list[float]:
    """Return the seconds per image for each of `options.clients`."""
    measure_image_seconds(url, options.family, 1, prompt_suffix=prompt_suffix, **size)  # Warm-up.
    return [
        measure_image_seconds(
            url, options.family, options.steps, count, options.requests_per_client, prompt_suffix, **size
        )
        for count in options.clients
    ]


def measure_plain_peer(directory: str, device: str, options: argparse.Namespace) -> list[float]:
    """It serves one request at a time, so one measurement holds for every client count."""
    with start_plain_peer(directory, device) as url:
        measure_image_seconds(url, options.family, 1)  # Warm-up.
        return [measure_image_seconds(url, options.family, options.steps)] * len(options.clients)


def measure_tuned_peer(pipeline: TunedPipeline, device: str, options: argparse.Namespace, **size: int) -> list[float]:
    image_seconds = []
    for client_count in options.clients:
        batch_size = min(client_count, 8 if options.family == "sd15" else 2)
        # Triggers compilation and, on CUDA, graph capture.
        pipeline.measure_seconds(make_unique_prompts(batch_size), 1 if device == "cpu" else 3, batch_size, **size)
        prompts = make_unique_prompts(client_count * options.requests_per_client)
        image_seconds.append(pipeline.measure_seconds(prompts, options.steps, batch_size, **size) / len(prompts))
    return image_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=PIPELINE_FACTORIES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--requests-per-client", type=int, default=1)
    parser.add_argument("--peers", nargs="*", choices=["plain", "tuned"], default=["plain", "tuned"])
    parser.add_argument("--other-size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="for the long prompt")
    parser.add_argument("--work-dir", type=Path, help="keeps the weights and the cache between runs")
    options = parser.parse_args()
    device = resolve_devices((options.device,))[0]
    other_size = dict(zip(("width", "height"), options.other_size or (), strict=False))
    long_case = ", twice the tokens" + (", {width}×{height}".format(**other_size) if other_size else "")
    results: dict[str, list[float]] = {}

    def record_result(name: str, image_seconds: list[float]) -> None:
        results[name] = image_seconds
        print(f"{name}: {', '.join(f'{seconds:.4g}' for seconds in image_seconds)} s per image", flush=True)

    # The sides run sequentially, because they do not fit in memory together.
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.work_dir or Path(temporary_directory)
        directory = str(save_random_pipeline(options.family, work_directory / options.family, device))
        start = time.perf_counter()
        with (
            Server(directory, "--device", device, "--cache-dir", work_directory) as server,
            sample_private_gigabytes(server) as gigabytes,
        ):
            precision = server.wait_until_ready(timeout=3600).client.get("/models").json()["models"][0]["precision"]
            start_up = [f"{time.perf_counter() - start:.0f}", f"{max(gigabytes):.1f}", f"{gigabytes[-1]:.1f}"]
            ready_index = len(gigabytes) - 1
            record_result("sigmaserve", measure_server(server.url, options))
            record_result(
                f"sigmaserve{long_case}", measure_server(server.url, options, _LONG_PROMPT_SUFFIX, **other_size)
            )
            header = ("Seconds to ready", "Peak GB until ready", "GB when ready", "Peak GB while serving")
            print_table(header, [[*start_up, f"{max(gigabytes[ready_index:]):.1f}"]])
        if "plain" in options.peers:
            record_result("Plain peer", measure_plain_peer(directory, device, options))
        if "tuned" in options.peers:
            gc.collect()
            torch.cuda.empty_cache()
            pipeline = TunedPipeline(directory, device, DTYPES[precision])
            record_result("Tuned peer", measure_tuned_peer(pipeline, device, options))
            if other_size:
                record_result(f"Tuned peer{long_case}", measure_tuned_peer(pipeline, device, options, **other_size))

    print(f"\n{options.family}, {device}, {precision}, {options.steps} Euler steps: s per image (ratio to sigmaserve)")
    rows = []
    for name, image_seconds in results.items():
        references = results[f"sigmaserve{long_case}" if name == f"Tuned peer{long_case}" else "sigmaserve"]
        pairs = zip(image_seconds, references, strict=True)
        rows.append([name, *(f"{seconds:.4g} ({seconds / reference:.2f}×)" for seconds, reference in pairs)])
    print_table(["", *(f"Concurrency {count}" for count in options.clients)], rows)


if __name__ == "__main__":
    main()
