"""A full-size model with one ControlNet and random weights, against the tuned peer, from prompt to image."""

import argparse
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from benchmarks.load_generator import run_load
from benchmarks.peers import TunedControlNetPipeline
from benchmarks.report import print_table
from benchmarks.text import make_unique_prompts
from benchmarks.weights import save_random_pipeline
from sigmaserve.runners.factory import resolve_devices
from sigmaserve.runners.torch_runner import DTYPES
from testing.images import image_to_base64, make_smooth_image
from testing.server import Server
from testing.tiny_controlnets import make_controlnet

_NATIVE_SIDES = {"sd15": 512, "sdxl": 1024, "tiny": 16}
_ROUNDS = 2  # Each figure is the fastest round, since the speed of a machine drifts.


def save_random_controlnet(model_directory: Path, directory: Path) -> None:
    if not (directory / "config.json").exists():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(model_directory, dtype=torch.float16)
        make_controlnet(pipeline, output_gain=1).half().save_pretrained(directory)


def measure_image_seconds(url: str, steps: int, image_count: int, **fields: object) -> float:
    sampling = {"sampler": "euler", "schedule": "leading", "steps": steps, "seed": 0}
    requests = [sampling | fields | {"prompt": prompt} for prompt in make_unique_prompts(image_count)]
    return run_load(url, requests, client_count=1).seconds / image_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=_NATIVE_SIDES, nargs="?", default="sd15")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--images", type=int, default=1, help="in each measurement")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--work-dir", type=Path, help="keeps the weights and the cache between runs")
    options = parser.parse_args()
    device, results = resolve_devices((options.device,))[0], {}

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.work_dir or Path(temporary_directory)
        model_directory = save_random_pipeline(options.family, work_directory / options.family, device)
        controlnet_directory = work_directory / "random_controlnets" / options.family
        save_random_controlnet(model_directory, controlnet_directory)
        arguments = "--device", device, "--cache-dir", work_directory, "--controlnet-dir", controlnet_directory.parent
        with Server(model_directory, *arguments) as server:
            model = server.wait_until_ready(timeout=3600).client.get("/models").json()["models"][0]
            image = make_smooth_image(*[_NATIVE_SIDES[options.family]] * 2)
            fields = {"controlnets": [{"name": options.family, "image": image_to_base64(image)}], "timeout": 3600}
            first, second = (measure_image_seconds(server.url, 1, 1, **fields) for _ in range(2))
            print(f"The first use adds {first - second:.1f} s", flush=True)
            measure_image_seconds(server.url, 1, 1)  # Requests with no ControlNet use another graph: warm it up too.
            cases = {"sigmaserve": fields, "sigmaserve, no ControlNet": {}}
            for name in [*cases] * _ROUNDS:
                seconds = measure_image_seconds(server.url, options.steps, options.images, **cases[name])
                results[name] = min(seconds, results.get(name, seconds))
            print(f"sigmaserve: {results['sigmaserve']:.4g} s per image", flush=True)
        if not options.no_peer:  # It runs after the server has exited, because they do not fit in memory together.
            start, dtype = time.perf_counter(), DTYPES[model["precision"]]
            peer = TunedControlNetPipeline(str(model_directory), str(controlnet_directory), image, device, dtype)
            peer.measure_seconds(make_unique_prompts(1), 1 if device == "cpu" else 3, batch_size=1)
            print(f"The peer took {time.perf_counter() - start:.0f} s to compile", flush=True)
            rounds = (make_unique_prompts(options.images) for _ in range(_ROUNDS))
            results["Tuned peer"] = (
                min(peer.measure_seconds(each, options.steps, 1) for each in rounds) / options.images
            )

    print(f"\n{options.family} with a ControlNet, {device}, {model['precision']}, {options.steps} Euler steps")
    rows = ([name, f"{seconds:.4g}", f"{seconds / results['sigmaserve']:.2f}×"] for name, seconds in results.items())
    print_table(["", "Seconds per image", "Ratio to sigmaserve"], rows)


if __name__ == "__main__":
    main()
