"""The latency of a request to a fast model, alone and beside a request whose steps take 100 times as long."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_table
from benchmarks.weights import save_random_cifar_unet
from testing.server import Server, wait_until
from testing.tiny_pipelines import save_tiny_unet


def measure_seconds(server: Server, **fields: object) -> float:
    start = time.perf_counter()
    server.generate(**fields).raise_for_status()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    slow_fields = {"model": "slow", "sampler": "ddim", "width": 64, "height": 64, "n": 2}
    rows, is_within_bound = [], True
    with tempfile.TemporaryDirectory() as directory:
        fast_model, slow_model = Path(directory, "fast"), Path(directory, "slow")
        save_tiny_unet(fast_model)
        with Server(fast_model, save_random_cifar_unet(slow_model), "--device", options.device) as server:
            measure_seconds(server.wait_until_ready(), **slow_fields, steps=60)  # Compiles and probes batch sizes.
            slow_step = measure_seconds(server, **slow_fields, steps=10) / 10
            for steps in (10, 100, 1000):
                fields = {"model": "fast", "sampler": "ddim", "steps": steps}
                wait_until(server.is_idle)
                alone = statistics.median(measure_seconds(server, **fields) for _ in range(options.rounds))
                slow_events = server.stream_events(**slow_fields, steps=1000)
                next(name for name, _ in slow_events if name == "progress")
                beside = max(measure_seconds(server, **fields) for _ in range(options.rounds))
                slow_events.close()
                bound = 3 * alone + slow_step
                is_within_bound &= beside <= bound
                milliseconds = (f"{seconds * 1e3:.0f}" for seconds in (alone, beside, bound))
                rows.append((steps, f"{slow_step * steps / alone:.0f}×", *milliseconds))
    print(f"A slow step takes {slow_step * 1e3:.0f} ms. The bound is 3× the time alone, plus one slow step.")
    print_table(("Steps", "Step time ratio", "Alone, median ms", "Beside it, maximum ms", "Bound, ms"), rows)
    sys.exit(0 if is_within_bound else "A request exceeded the bound")


if __name__ == "__main__":
    main()
