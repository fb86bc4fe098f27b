"""Throughput of `sigmaserve generate` on many 32×32 images, each saved as a PNG file."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.interfaces import measure_command_throughput
from benchmarks.report import print_table
from benchmarks.weights import save_random_cifar_unet
from sigmaserve.config import DEFAULT_MODEL
from testing.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network access")
    options = parser.parse_args()

    def measure_row(title: str, *arguments: object) -> tuple[object, ...]:
        throughput = measure_command_throughput(options.images, "--no-npz", *arguments)
        return title, options.images, f"{options.images / throughput:.1f}", f"{throughput:.1f}"

    with tempfile.TemporaryDirectory() as directory:
        source = save_random_cifar_unet(Path(directory)) if options.random_weights else DEFAULT_MODEL
        arguments = source, "--device", options.device, "--plan-dir", Path(directory, "plans")
        with Server(*arguments) as server:
            assert "plan" in server.wait_until_ready(timeout=3600).generate().json()["parameters"]
            http_row = measure_row("Through HTTP", "--server", server.url)
        print_table(("", "Files", "Seconds", "Images/s"), [http_row, measure_row("Local workers", *arguments)])


if __name__ == "__main__":
    main()
