"""The engine's time per image for other shapes than the native one, and the longest stall that their captures cause."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.report import print_table
from benchmarks.weights import PIPELINE_FACTORIES, save_random_pipeline
from sigmaserve.config import ComputeConfig
from sigmaserve.engine import Engine
from sigmaserve.protocol import RequestFailed
from sigmaserve.runners.factory import create_backend
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.spec import ModelSpec
from testing.engines import create_engine_with_runner, make_request


def measure_clients(engine: Engine, fields: dict, client_count: int, image_count: int) -> tuple[float, float]:
    """Return the seconds per image and those of the longest engine step. A client sends one request at a time."""
    start, max_step_seconds, sent_count, finished_count = time.perf_counter(), 0.0, 0, 0
    while finished_count < image_count:
        while sent_count < min(image_count, finished_count + client_count):
            sent_count += 1
            prompt = f"{fields.get('prompt', '')} {time.time_ns()}"  # No embedding is cached.
            engine.add_request(make_request(engine, **fields | {"prompt": prompt}))
        step_start, events = time.perf_counter(), engine.step().events
        max_step_seconds = max(max_step_seconds, time.perf_counter() - step_start)
        assert not any(isinstance(event, RequestFailed) for event in events), events
        finished_count += len(events)
    return (time.perf_counter() - start) / image_count, max_step_seconds


def measure_model(spec: ModelSpec, options: argparse.Namespace) -> bool:
    """Print a table, and return whether the model has a safety checker."""
    placement, create_runner = create_backend((options.device,), 0, ComputeConfig())
    engine = create_engine_with_runner(load_model(spec, placement), create_runner)
    info, rows = engine.served_models["model"].info, []
    tall = {"width": info.width, "height": info.height * 3 // 2 // info.stride * info.stride}
    for name, fields in {"Native": {}, "Half as tall again": tall, "Long prompt": {"prompt": "a " * 70}}.items():
        for count in options.clients:
            first, later = (
                measure_clients(engine, fields | {"steps": options.steps}, count, 2 * count) for _ in range(2)
            )
            rows.append([name, count, *(f"{1000 * seconds:.1f}" for seconds in (*first, *later))])
    print(f"\n{options.family}, {options.steps} steps, safety checker: {info.has_safety_checker}. In milliseconds:")
    print_table(["Shape", "Clients", "First use: image", "Longest step", "Later: image", "Longest step"], rows)
    engine.unload_model("model")
    return info.has_safety_checker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=PIPELINE_FACTORIES)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        spec = ModelSpec(str(save_random_pipeline(options.family, Path(directory), options.device)))
        if measure_model(spec, options):
            measure_model(replace(spec, safety_checker=False), options)


if __name__ == "__main__":
    main()
