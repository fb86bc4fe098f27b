"""Each feature through each interface, small and large, on tiny models so that the overhead shows.

A cell is the median of the milliseconds for one request, with one client. `generate` runs against the same server, and
its cell is the mean over its requests. The first use of a workload, which reads files and compiles, has its own column.
"""

import argparse
import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.interfaces import measure_command_throughput
from benchmarks.loras import save_random_loras
from benchmarks.report import print_table
from sigmaserve.library import Studio
from sigmaserve.service.inputs.parser import map_files
from testing.images import make_smooth_image
from testing.server import Server
from testing.tiny_controlnets import save_controlnet
from testing.tiny_pipelines import make_flux2_klein, make_stable_diffusion, save_pipeline

Fields = dict[str, Any]  # A file is a `Path`.

_LORA_COUNT = 5000
_MODEL_COUNT = 1000
_COMMON_FIELDS = {"model": "text", "prompt": "a red fox", "steps": 2}


def save_files(root: Path) -> None:
    pipeline = save_pipeline(make_stable_diffusion, root / "models/text")
    save_pipeline(make_flux2_klein, root / "models/edit")
    for name in ("int8", "swapped"):
        shutil.copytree(root / "models/text", root / "models" / name)
    (root / "settings.toml").write_text('[int8]\nquantization = "int8"\n')
    for index in range(_MODEL_COUNT):
        (root / f"models/unused-{index}.safetensors").touch()
    for index in range(3):
        save_controlnet(pipeline, root / f"controlnets/control-{index}", index)
    paths = [root / f"loras/author-{index % 50}/style-{index}.safetensors" for index in range(_LORA_COUNT)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    save_random_loras(pipeline.unet, r"\.attentions\.", paths[:64])
    for name, (width, height) in {"small.png": (32, 32), "large.png": (2048, 1536), "photo.jpg": (4032, 3024)}.items():
        grain = np.random.default_rng(0).integers(0, 12, (height, width, 3), np.uint8)
        Image.fromarray(np.asarray(make_smooth_image(width, height)) + grain).save(root / name, compress_level=1)


def make_workloads(root: Path) -> dict[str, Callable[[], Fields]]:
    """Return a function for each workload, which returns the fields of its next request."""
    small, large, photo = root / "small.png", root / "large.png", root / "photo.jpg"
    size, unused_indices = {"width": 16, "height": 16}, itertools.count(8)

    def select_loras(*indices: int) -> Fields:
        return {"loras": [{"name": f"author-{index % 50}/style-{index}"} for index in indices]}

    def select_controlnets(*images: Path) -> Fields:
        return size | {"controlnets": [{"name": f"control-{i}", "image": image} for i, image in enumerate(images)]}

    return {
        "No feature": dict,
        "n = 64": lambda: {"n": 64},
        "int8": lambda: {"model": "int8"},
        f"A model in another case, among {_MODEL_COUNT:,}": lambda: {"model": "TEXT"},
        f"One LoRA among {_LORA_COUNT:,}": lambda: select_loras(0),
        "The same as a tag, without its directory": lambda: {"prompt": "a red fox <lora:style-0>"},
        "8 LoRAs": lambda: select_loras(*range(8)),
        "A new LoRA each time": lambda: select_loras(next(unused_indices)),
        "One LoRA, n = 64": lambda: select_loras(0) | {"n": 64},
        "A ControlNet": lambda: select_controlnets(small),
        "A ControlNet, n = 64": lambda: select_controlnets(small) | {"n": 64},
        "3 ControlNets with 3 MP PNGs": lambda: select_controlnets(large, large, large),
        "No reference": lambda: size | {"model": "edit"},
        "A reference": lambda: size | {"model": "edit", "reference_images": [small]},
        "A reference, n = 64": lambda: size | {"model": "edit", "reference_images": [small], "n": 64},
        "img2img from a 12 MP JPEG": lambda: size | {"image": photo},
    }


def time_calls(call: Callable[[], object], count: int) -> float:
    def time_call() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return 1e3 * statistics.median(time_call() for _ in range(count))


@cache
def _read_base64(_: str, path: Path) -> str:
    return b64encode(path.read_bytes()).decode()


def post_fields(server: Server, path: str, fields: Fields) -> None:
    body = {name: map_files(name, value, _read_base64) for name, value in fields.items()}
    if "controlnets" in body:
        body["controlnets"] = list(map(dict, body["controlnets"]))
    response = server.client.post(path, json=body)
    assert response.is_success, response.text


def call_openai(server: Server, fields: Fields) -> None:
    """An edit is a form, as OpenAI's clients send it."""
    images = fields.get("reference_images") or ([fields["image"]] if "image" in fields else [])
    if not images:
        post_fields(server, "/v1/images/generations", fields)
        return
    data = {name: value for name, value in fields.items() if name not in ("image", "reference_images")}
    files = [("image[]", image.read_bytes()) for image in images]
    response = server.client.post("/v1/images/edits", data=data, files=files)
    assert response.is_success, response.text


def time_command(server: Server, fields: Fields, request_count: int) -> float:
    """Return the milliseconds for the images of one request."""
    n, arguments = fields.pop("n", 1), [fields.pop("model"), "--server", server.url, "--no-npz"]
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item = item["name"] if name == "loras" else "name={name},image={image}".format(**item)
            arguments += [f"--{name.replace('_', '-')}", item]
    return 1e3 * n / measure_command_throughput(n * request_count, *arguments)


@contextlib.contextmanager
def measure_cpu_seconds(process: psutil.Process, results: list[float]) -> Iterator[None]:
    def get_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()) if not _is_worker(each))

    start = get_seconds()
    yield
    results.append(get_seconds() - start)


def _is_worker(process: psutil.Process) -> bool:
    return "sigmaserve.worker" in process.cmdline()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5, help="for each cell")
    parser.add_argument("--only", default="", help="text in the titles of the workloads to run")
    parser.add_argument("--no-library", action="store_true", help="it loads each model a second time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_files(root := Path(directory))
        directories = {"lora_dir": root / "loras", "controlnet_dir": root / "controlnets"}
        arguments = itertools.chain(*((f"--{name.replace('_', '-')}", path) for name, path in directories.items()))

        @cache
        def load_studio(name: str) -> Studio:
            return Studio(root / "models" / name, quantization="int8" if name == "int8" else None, **directories)

        def call_library(fields: Fields) -> None:
            load_studio(fields.pop("model").lower()).generate(**fields)

        def measure_row(title: str, get_fields: Callable[[], Fields]) -> list[str]:
            def time_interface(call: Callable[[Fields], object], count: int = options.requests) -> float:
                return time_calls(lambda: call(_COMMON_FIELDS | get_fields()), count)

            call_http, cpu_seconds = partial(post_fields, server, "/generate"), []
            cells = [time_interface(call_http, 1)]
            with measure_cpu_seconds(psutil.Process(server.process.pid), cpu_seconds):
                cells.append(time_interface(call_http))
            cells += [1e3 * cpu_seconds[0] / options.requests, time_interface(partial(call_openai, server))]
            cells.append(time_command(server, _COMMON_FIELDS | get_fields(), options.requests))
            if not options.no_library:
                time_interface(call_library, 1)
                cells.append(time_interface(call_library))
            return [title, *(f"{cell:,.0f}" for cell in cells)]

        def swap_model() -> None:
            server.client.post("/models/unload", json={"model": "swapped"}).raise_for_status()
            post_fields(server, "/generate", _COMMON_FIELDS | {"model": "swapped"})

        with Server("--model-dir", root / "models", "--settings", root / "settings.toml", *arguments) as server:
            server.wait_until_ready()
            header = "Workload", "First use", "HTTP", "CPU outside the worker", "OpenAI", "`generate`", "Library"
            rows = (measure_row(*item) for item in make_workloads(root).items() if options.only in item[0])
            print_table(header, rows)
            if not options.only:
                print(f"\nUnloading a model, and a request that loads it: {time_calls(swap_model, 3):,.0f} ms")
                print(f"GET /loras: {time_calls(partial(server.client.get, '/loras'), 3):,.0f} ms")
                print(f"GET /models: {time_calls(partial(server.client.get, '/models'), 3):,.0f} ms")


if __name__ == "__main__":
    main()
