"""Throughput and latency of the default model through HTTP, against the plain and the tuned peer in the same run."""

import argparse
import contextlib
import itertools
import tempfile
import time
from pathlib import Path

from benchmarks.breadth import print_breadth_table
from benchmarks.load_generator import run_load
from benchmarks.memory import get_resident_gigabytes
from benchmarks.peers import PeakConvolution, TunedPeer, start_plain_peer
from benchmarks.report import measure_medians, print_table
from benchmarks.weights import save_random_cifar_unet
from sigmaserve.config import DEFAULT_MODEL
from sigmaserve.runners.factory import resolve_devices
from sigmaserve.runners.torch_runner import DTYPES
from sigmaserve_models.loader.checkpoint import Checkpoint
from sigmaserve_models.loader.load import load_model
from testing.server import Server

CLIENT_COUNT = 16
GIGAFLOP_PER_EVALUATION = 12.1
SAMPLERS = ("ddim", "ddpm", "euler", "heun", "dpmpp_2m", "dpmpp_2m_sde", "unipc", "lcm")
START_TIMEOUT = 3600


def make_ddim_requests(count: int) -> list[dict]:
    return [{"sampler": "ddim", "steps": 20, "seed": seed} for seed in range(count)]


def make_mixed_requests(count: int) -> list[dict]:
    settings = zip(range(count), itertools.cycle(SAMPLERS), itertools.cycle(range(12, 12 + CLIENT_COUNT)))
    return [{"sampler": sampler, "steps": steps, "seed": seed} for seed, sampler, steps in settings]


def start_server(stack: contextlib.ExitStack, title: str, *arguments: object) -> Server:
    """Start a server that `stack` will kill, and print its start-up time and memory."""
    start = time.perf_counter()
    server = stack.enter_context(Server(*arguments)).wait_until_ready(timeout=START_TIMEOUT)
    seconds = time.perf_counter() - start
    print(f"{title}: ready in {seconds:.1f} s, {get_resident_gigabytes(server):.2f} GB resident", flush=True)
    return server


def print_speed_table(
    url: str, plain_url: str, tuned: TunedPeer, peak: PeakConvolution, scale: int, rounds: int
) -> None:
    """`scale` multiplies the request counts, so that each measurement also lasts seconds on a GPU."""
    for warm_up_url in (url, plain_url):
        run_load(warm_up_url, make_ddim_requests(2), 2)

    def measure_evaluations_per_second(target_url: str, requests: list[dict]) -> float:
        return run_load(target_url, requests, CLIENT_COUNT).evaluations_per_second

    medians = measure_medians(
        {
            "plain_nfe": lambda: measure_evaluations_per_second(plain_url, make_ddim_requests(CLIENT_COUNT)),
            "ddim_nfe": lambda: measure_evaluations_per_second(url, make_ddim_requests(CLIENT_COUNT * scale)),
            "peak_nfe": lambda: peak.measure_gigaflops() / GIGAFLOP_PER_EVALUATION,
            "tuned_images": lambda: tuned.measure_images_per_second(32 * scale),
            "default_images": lambda: run_load(url, [{}] * 96 * scale, 24).images_per_second,
            "batched_images": lambda: run_load(url, [{"n": 64}] * scale, 12).images_per_second,
            "mixed_nfe": lambda: measure_evaluations_per_second(url, make_mixed_requests(CLIENT_COUNT * scale)),
            "plain_latency_ms": lambda: run_load(plain_url, make_ddim_requests(2), 1).seconds / 2 * 1e3,
            "latency_ms": lambda: run_load(url, make_ddim_requests(4), 1).seconds / 4 * 1e3,
        },
        rounds,
    )
    medians["tuned_nfe"] = medians["tuned_images"] * tuned.EVALUATIONS
    comparisons = [
        ("Images/s at standard quality: `{}`, 24 clients", "default_images", "tuned_images", "tuned peer"),
        ("The same, 64 images per request", "batched_images", "tuned_images", "tuned peer"),
        ("Evaluations/s, DDIM 20, 16 clients", "ddim_nfe", "plain_nfe", "plain peer"),
        ("The same", "ddim_nfe", "tuned_nfe", f"tuned peer, batch size {tuned.batch_size}"),
        ("The same", "ddim_nfe", "peak_nfe", "peak convolution rate"),
        ("The same, mixed samplers and step counts", "mixed_nfe", "ddim_nfe", "all DDIM"),
        ("Latency in ms, one client, DDIM 20", "latency_ms", "plain_latency_ms", "plain peer"),
    ]
    rows = (
        (
            title,
            f"{medians[name]:.4g}",
            f"{medians[baseline]:.4g} ({peer})",
            f"{medians[name] / medians[baseline]:.2f}×",
        )
        for title, name, baseline, peer in comparisons
    )
    print_table(("Measurement", "sigmaserve", "Baseline", "Ratio"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network access")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-batches", type=int, nargs="+", help="batch sizes; the tuned peer uses the fastest")
    parser.add_argument("--breadth", action="store_true", help="also time small, large and unusual requests")
    options = parser.parse_args()
    device = resolve_devices((options.device,))[0]

    with contextlib.ExitStack() as stack:
        work_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = str(save_random_cifar_unet(work_directory / "model")) if options.random_weights else DEFAULT_MODEL
        load_model(source)  # Keeps the download out of the start-up time.
        model_directory = str(Checkpoint.from_cache(source).directory)

        arguments = "--device", device, "--cache-dir", work_directory, "--plan-dir", work_directory / "model/plans"
        server = start_server(stack, "Cold start", source, *arguments)
        server.process.terminate()
        server.wait_for_exit()
        server = start_server(stack, "Warm start", source, *arguments)
        (model_card,) = server.client.get("/models").json()["models"]
        assert "plan" in model_card["defaults"]

        dtype = DTYPES[model_card["precision"]]
        batch_sizes = options.peer_batches or ([4, 8, 16] if device == "cpu" else [128, 512])
        tuned = TunedPeer(model_directory, device, dtype, batch_sizes)
        plain_url = stack.enter_context(start_plain_peer(model_directory, device))

        print(f"\n{device}, {model_card['precision']}, median of {options.rounds} rounds", flush=True)
        scale = 1 if device == "cpu" else 64
        print_speed_table(server.url, plain_url, tuned, PeakConvolution(device, dtype), scale, options.rounds)
        print(f"\nAfter the load: {get_resident_gigabytes(server):.2f} GB resident", flush=True)
        if options.breadth:
            with Server(f"a={source}", f"b={source}", *arguments) as two_model_server:
                print_breadth_table(two_model_server.wait_until_ready(timeout=START_TIMEOUT).url, tuned)


if __name__ == "__main__":
    main()
