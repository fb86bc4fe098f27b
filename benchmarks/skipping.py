"""The time that `guidance_interval` and `step_cache` save, against the time that their skipped work predicts.

Usage: python -m benchmarks.skipping [--device cpu] [--layers 12] [--rounds 3]. The model is a DiT-S/2 with random
weights and a tiny VAE, so the thresholds say nothing about real weights. The prediction counts block evaluations.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import diffusers

from benchmarks.report import measure_medians, print_table
from sigmaserve.engine.cached_batch import CachedBatch
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement
from testing.engines import create_engine, make_request, run_request
from testing.tiny_pipelines import make_dit, save_pipeline

_FIELDS = {"seed": 0, "class_label": 1, "guidance": 4, "sampler": "euler", "steps": 20}
_VARIANTS = [
    {},
    {"guidance_interval": [0.5, 4]},
    {"step_cache": 1e-9},  # It never reuses, which shows the overhead.
    {"step_cache": 0.2},
    {"step_cache": 0.5},
    {"step_cache": 0.2, "guidance_interval": [0.5, 4]},
]


def make_pipeline(layer_count):
    pipeline, sizes = make_dit(), {"num_attention_heads": 6, "attention_head_dim": 64, "sample_size": 32}
    pipeline.transformer = diffusers.DiTTransformer2DModel(**sizes, num_layers=layer_count, out_channels=8)
    return pipeline


def count_blocks(engine, fields, layer_count):
    """Run the request, which also compiles its graphs. Return its block evaluations, summed over rows."""
    counts, evaluate = [], CachedBatch._evaluate

    def count_and_evaluate(batch, samples, run, *, is_reusing):
        counts.append(sum(sample.row_count for sample in samples) * (1 if is_reusing else layer_count))
        return evaluate(batch, samples, run, is_reusing=is_reusing)

    with mock.patch.object(CachedBatch, "_evaluate", count_and_evaluate):
        run_request(engine, **fields)
    return sum(counts) or sum(make_request(engine, **fields).get_row_counts()) * layer_count


def measure_seconds(engine, fields, clock):
    start_time = clock()
    run_request(engine, **fields)
    return clock() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, for a machine that is not idle.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_pipeline(partial(make_pipeline, arguments.layers), path := Path(directory) / "model")
        engine = create_engine(load_model(str(path), Placement(arguments.device)), arguments.device)
    requests = {str(variant): _FIELDS | variant for variant in _VARIANTS}
    blocks = {name: count_blocks(engine, fields, arguments.layers) for name, fields in requests.items()}
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    measurements = {name: partial(measure_seconds, engine, fields, clock) for name, fields in requests.items()}
    seconds = measure_medians(measurements, arguments.rounds)
    rows = (
        [
            f"`{name}`",
            count,
            f"{seconds[name]:.2f}",
            f"{count / blocks['{}']:.2f}",
            f"{seconds[name] / seconds['{}']:.2f}",
        ]
        for name, count in blocks.items()
    )
    print_table(["Fields", "Blocks", "Seconds", "Predicted fraction", "Measured fraction"], rows)


if __name__ == "__main__":
    main()
