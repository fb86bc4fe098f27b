"""16 clients on 16 different rank-16 LoRAs, against no LoRA and against the tuned peer switching adapters."""

import argparse
import gc
import itertools
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.load_generator import run_load
from benchmarks.peers import AdapterSwitcher, TunedPeer, TunedPipeline
from benchmarks.report import measure_medians, print_table
from benchmarks.text import make_unique_prompts
from benchmarks.weights import save_random_cifar_unet, save_random_pipeline
from sigmaserve.config import DEFAULT_MODEL
from sigmaserve.runners.factory import resolve_devices
from sigmaserve.runners.torch_runner import DTYPES
from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.skeletons import read_lazy_modules
from sigmaserve_models.modules.lora_hooks import find_layers
from sigmaserve_models.spec import ModelSpec
from testing.server import Server

CLIENT_COUNT = 16
RANK = 16
FIRST_USE_COUNT = 3  # Further LoRAs, which only the measurement of the first use requests.
# The layers that each kind of LoRA adapts. For Stable Diffusion these are kohya's default and LoCon.
PIXEL_LAYERS = {"Linear layers": r"\.to_|time_emb_proj", "With convolutions": r"\.to_|time_emb_proj|\.conv"}
TEXT_LAYERS = {"Transformer blocks": r"\.attentions\.", "With convolutions": r"\.attentions\.|time_emb_proj|\.conv"}


def save_random_loras(skeleton: torch.nn.Module, pattern: str, paths: list[Path]) -> None:
    """Save LoRAs in diffusers' layout and fp16, each from its own seed."""
    shapes = {name: layer.weight.shape for name, layer in find_layers(skeleton).items() if re.search(pattern, name)}
    for seed, path in enumerate(paths):
        torch.manual_seed(seed)
        tensors = {}
        for name, (rows, *column_sizes) in shapes.items():
            tensors[f"unet.{name}.lora_A.weight"] = torch.randn(RANK, *column_sizes)
            tensors[f"unet.{name}.lora_B.weight"] = torch.randn(rows, RANK, *[1] * (len(column_sizes) - 1))
        save_file({key: (0.03 * tensor).half() for key, tensor in tensors.items()}, path)


def make_requests(options: argparse.Namespace, paths: list[Path], count: int, steps: int) -> list[dict]:
    """Return `count` requests that use `paths` in turn."""
    requests = [{"sampler": "unipc", "steps": steps, "seed": seed} for seed in range(count)]
    for index, (fields, prompt) in enumerate(zip(requests, make_unique_prompts(count), strict=True)):
        if options.family != "default":
            fields |= {"sampler": "euler", "schedule": "leading", "prompt": prompt}
        if paths:
            fields["loras"] = [{"name": paths[index % len(paths)].stem}]
    return requests


def measure_rate(url: str, options: argparse.Namespace, paths: list[Path]) -> float:
    return run_load(url, make_requests(options, paths, options.images, options.steps), CLIENT_COUNT).images_per_second


def measure_first_use(url: str, options: argparse.Namespace, path: Path) -> tuple[float, float, float]:
    """Return the seconds to read a LoRA's file, and the latency of its first and its second one-step request."""
    start = time.perf_counter()
    for tensor in load_file(path).values():
        tensor.float()
    read_seconds = time.perf_counter() - start
    first, second = run_load(url, make_requests(options, [path], 2, steps=1), 1).responses
    return read_seconds, first.seconds, second.seconds


def measure_peer_rate(
    source: str, device: str, dtype: torch.dtype, loras: AdapterSwitcher, options: argparse.Namespace
) -> float:
    """Requests with different LoRAs cannot share a batch, so the peer runs them one at a time."""
    gc.collect()
    torch.compiler.reset()
    if options.family == "default":
        peer = TunedPeer(source, device, dtype, [1], loras)
    else:
        peer = TunedPipeline(source, device, dtype, loras)

    def generate_image(index: int, steps: int) -> np.ndarray:
        loras.switch(index)
        return peer.generate_images(range(1), steps)

    # These also trigger compilation and, on CUDA, graph capture.
    first, second = (generate_image(index, 1 if device == "cpu" else 3) for index in range(2))
    assert not np.array_equal(first, second), "switching the adapter has no effect"
    start, image_count = time.perf_counter(), options.peer_images or options.images
    for index in range(image_count):
        generate_image(index, options.steps)
    return image_count / (time.perf_counter() - start)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["default", "sd15", "sdxl", "tiny"], nargs="?", default="default")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--images", type=int, default=48, help="in each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--convolutions", action="store_true", help="also measure LoRAs that adapt convolutions")
    parser.add_argument("--peers", nargs="*", choices=["swapping", "merging"], default=["swapping", "merging"])
    parser.add_argument("--peer-images", type=int, help="default: --images")
    parser.add_argument("--random-weights", action="store_true", help="for the default model, with no download")
    parser.add_argument("--work-dir", type=Path, help="keeps the weights and the cache between runs")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    device, is_pixel_model = resolve_devices((options.device,))[0], options.family == "default"
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory, lora_directory = (
            options.work_dir or Path(temporary_directory),
            Path(temporary_directory, "loras"),
        )
        if not is_pixel_model:
            source = str(save_random_pipeline(options.family, work_directory / options.family, device))
        elif options.random_weights:
            source = str(save_random_cifar_unet(Path(temporary_directory, "cifar")))
        else:
            source = DEFAULT_MODEL
        skeleton = read_lazy_modules(locate_files(ModelSpec(source)))["unet"].skeleton
        lora_directory.mkdir()
        patterns = list((PIXEL_LAYERS if is_pixel_model else TEXT_LAYERS).items())[: 1 + options.convolutions]
        lora_sets = {}
        for index, (name, pattern) in enumerate(patterns):
            paths = [lora_directory / f"{index}-{seed}.safetensors" for seed in range(CLIENT_COUNT + FIRST_USE_COUNT)]
            save_random_loras(skeleton, pattern, paths)
            lora_sets[name] = paths

        arguments = "--device", device, "--cache-dir", work_directory, "--lora-dir", lora_directory, "--max-wait", 86400
        with Server(source, *arguments) as server:
            precision = server.wait_until_ready(timeout=3600).client.get("/models").json()["models"][0]["precision"]
            measure = partial(measure_rate, server.url, options)
            rates = measure_medians(
                {"No LoRA": partial(measure, [])}
                | {name: partial(measure, paths[:CLIENT_COUNT]) for name, paths in lora_sets.items()},
                options.rounds,
            )
            latencies = {
                name: [measure_first_use(server.url, options, path) for path in paths[CLIENT_COUNT:]]
                for name, paths in lora_sets.items()
            }
            print(*re.findall(r"Running without.*", server.log), sep="\n")
        print(f"\n{options.family}, {device}, {precision}, {options.steps} steps, {CLIENT_COUNT} clients")
        rows = ([name, f"{rate:.4g}", f"{rate / rates['No LoRA']:.0%}"] for name, rate in rates.items())
        print_table(["LoRAs", "Images per second", "Of no LoRA"], rows)
        rows = []
        for name, samples in latencies.items():
            read, first, second = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
            megabytes = lora_sets[name][0].stat().st_size / 1e6
            rows.append([name, f"{megabytes:.1f}", f"{read:.0f}", f"{first - second:.0f}", f"{second:.0f}"])
        print_table(["LoRAs", "MB", "Reading the file, ms", "Added at first use, ms", "One cached step, ms"], rows)

        rows = []  # The peers run after the server has exited, because they do not fit in memory together.
        for name, method in itertools.product(lora_sets, options.peers):
            loras = AdapterSwitcher(lora_sets[name][:CLIENT_COUNT], merges=method == "merging")
            rate = measure_peer_rate(source, device, DTYPES[precision], loras, options)
            rows.append([name, method, f"{rate:.4g}", f"{rates[name] / rate:.2f}×"])
        print_table(["LoRAs", "Tuned peer", "Images per second", "sigmaserve's ratio"], rows)


if __name__ == "__main__":
    main()
