"""Loads full-size models with random weights on the CPU. Linux only.

`flux` compares peak and resident memory for FLUX.1 dev from fp8 files. It needs 17 GB of disk and 19 GB of memory.
`sdxl` counts the bytes that a second start reads from each file. It needs strace, and 12 GB of disk.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.report import print_table
from sigmaserve.library import ModelSpec, Studio

_DEFAULTS = {"width": 64, "height": 64, "steps": 1}
_MIN_LISTED_BYTES = 10**7
_TRACED_READ = re.compile(r"^\w+\(\d+<(/[^>]+)>.* = (\d+)$", re.MULTILINE)


def measure_memory(spec: ModelSpec, generate: bool) -> None:
    """Start the model in this process. The peak covers loading, hashing and warm-up."""
    start_time, process = time.monotonic(), psutil.Process()
    studio = Studio(spec, device="cpu")
    rows = []

    def add_row(stage: str) -> None:
        peak, resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, process.memory_info().rss
        sizes = f"{peak / 1e9:.2f}", f"{resident / 1e9:.2f}", f"{peak / resident:.2f}"
        rows.append((stage, *sizes, round(time.monotonic() - start_time)))

    add_row("Ready")
    if generate:
        (image,) = studio.generate(prompt="a red fox", seed=0)
        assert np.std(image) > 1, "the image is blank"
        add_row(f"After a {image.width}×{image.height} image")
    print_table(("Stage", "Peak RSS, GB", "RSS, GB", "Ratio", "Seconds since start"), rows)
    mapped = [(each.path, each.rss) for each in process.memory_maps() if each.path.endswith((".bin", ".safetensors"))]
    if mapped:
        print_table(("Memory-mapped file", "Resident MB"), ((path, round(size / 1e6)) for path, size in mapped))


def count_reads(command: list[str]) -> None:
    """Run `command`, and print how many bytes it reads from each large file."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as directory:
        options = "-ff", "-y", "-s0", "--seccomp-bpf", "-e", "trace=read,pread64,readv,preadv,preadv2"
        subprocess.run(["strace", *options, "-o", f"{directory}/trace", *command], check=True)
        for trace in Path(directory).iterdir():
            for path, count in _TRACED_READ.findall(trace.read_text()):
                counts[Path(path)] += int(count)
    sizes = {path: path.stat().st_size for path in sorted(counts) if path.is_file()}
    rows = (
        (path, f"{size / 1e6:.1f}", f"{counts[path] / 1e6:.1f}", f"{counts[path] / size:.3f}")
        for path, size in sizes.items()
        if size >= _MIN_LISTED_BYTES and ".so" not in path.name
    )
    print_table(("File", "Size, MB", "Read, MB", "Ratio"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=("flux", "sdxl"))
    parser.add_argument("directory", type=Path, help="where the checkpoints are written, or found")
    parser.add_argument("--start-once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    directory = options.directory / options.family
    if options.start_once:
        measure_memory(ModelSpec(str(directory), defaults=_DEFAULTS), generate=False)
        return

    import torch

    from benchmarks.large_files import save_flux_split_files, save_tiled_pipeline

    if options.family == "flux":
        measure_memory(ModelSpec(**save_flux_split_files(directory), defaults=_DEFAULTS), generate=True)
    else:
        save_tiled_pipeline("sdxl", directory, torch.float16)
        command = [sys.executable, "-m", "benchmarks.loading", *sys.argv[1:], "--start-once"]
        subprocess.run(command, check=True)
        count_reads(command)


if __name__ == "__main__":
    main()
