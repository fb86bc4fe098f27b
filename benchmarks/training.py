"""`sigmaserve train` against a plain diffusers loop on the same network, and its memory against the dataset size."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel

from benchmarks.memory import measure_peak_megabytes
from benchmarks.report import measure_medians, print_table
from sigmaserve.runners.base import supports_bf16
from sigmaserve.runners.factory import resolve_devices
from sigmaserve_models.training.checkpoint import CheckpointStore
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.distributed import DistributedContext
from sigmaserve_models.training.loop import TrainingRun
from testing.server import SIGMASERVE


class _StopTrainingError(Exception):
    """Raised from the step callback to leave the training loop."""


def save_random_images(path: Path, count: int, size: int) -> Path:
    np.savez(path, images=np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8))
    return path


def measure_step_seconds(run: TrainingRun, step_count: int) -> float:
    timestamps = []

    def record_step(loss: float) -> None:
        timestamps.append(time.perf_counter())
        if len(timestamps) > step_count:
            raise _StopTrainingError

    with contextlib.suppress(_StopTrainingError):
        run.train(record_step, checkpoint_seconds=3600)
    return (timestamps[-1] - timestamps[0]) / step_count


class PlainLoop:
    """The loop of diffusers' training example in fp32, with no EMA and no data loading."""

    def __init__(self, run: TrainingRun, device: torch.device) -> None:
        self._unet = UNet2DModel(**run.header.unet).to(device).train()
        self._optimizer = torch.optim.AdamW(self._unet.parameters(), 1e-4)
        self._scheduler = DDPMScheduler()
        self._x0 = run.dataset.sample_batch(run.batch_size, np.random.default_rng(0))[0].contiguous().to(device)

    def measure_step_seconds(self, step_count: int) -> float:
        start = time.perf_counter()
        for _ in range(step_count):
            noise, timesteps = torch.randn_like(self._x0), torch.randint(1000, (len(self._x0),), device=self._x0.device)
            output = self._unet(self._scheduler.add_noise(self._x0, noise, timesteps), timesteps).sample
            loss = torch.nn.functional.mse_loss(output, noise)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._unet.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            loss.item()  # Synchronizes with the device, as logging the loss would.
        return (time.perf_counter() - start) / step_count


def measure_throughput_row(work_directory: Path, size: int, device: torch.device) -> tuple[str, ...]:
    store = CheckpointStore(work_directory / f"{size}.safetensors")
    store.run_directory.mkdir()
    images = save_random_images(work_directory / f"{size}.npz", 1000, size)
    config, context = TrainingConfig(steps=10**6), DistributedContext(device)
    run = TrainingRun(images, store, config, context, use_bf16=supports_bf16(device))
    plain_loop, rng = PlainLoop(run, device), np.random.default_rng(0)
    plain_loop.measure_step_seconds(2)  # Warm-up.
    step_count = 4 if device.type == "cpu" else 40

    def measure_loading_seconds() -> float:
        start = time.perf_counter()
        run.dataset.sample_batch(run.batch_size, rng)
        return time.perf_counter() - start

    measurements = {
        "step_seconds": lambda: measure_step_seconds(run, step_count),
        "plain_step_seconds": lambda: plain_loop.measure_step_seconds(step_count),
        "loading_seconds": measure_loading_seconds,
    }
    seconds, plain_seconds, loading_seconds = measure_medians(measurements, 3).values()
    throughputs = f"{run.batch_size / seconds:.1f}", f"{run.batch_size / plain_seconds:.1f}"
    return f"{size} px", *throughputs, f"{plain_seconds / seconds:.2f}×", f"{loading_seconds / seconds:.2%}"


def measure_memory_row(work_directory: Path, image_count: int, device: torch.device) -> tuple[str, str]:
    images = save_random_images(work_directory / f"dataset-{image_count}.npz", image_count, 32)
    command = [SIGMASERVE, "train", images, "--out", images.with_suffix(".safetensors"), "--device", str(device)]
    process = subprocess.Popen([*command, "--steps", "1", "--batch-size", "2"], stdout=subprocess.DEVNULL)
    return f"{image_count:,} ({images.stat().st_size / 1e6:.0f} MB)", f"{measure_peak_megabytes(process)[0]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--image-sizes", type=int, nargs="*", default=[16, 32], help="for the throughput table")
    parser.add_argument("--image-counts", type=int, nargs="*", default=[1000, 200_000], help="for the memory table")
    options = parser.parse_args()
    device = torch.device(resolve_devices((options.device,))[0])
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_throughput_row(Path(directory), size, device) for size in options.image_sizes]
        print_table(("Image size", "sigmaserve, images/s", "Plain loop", "Ratio", "Time in data loading"), rows)
        rows = [measure_memory_row(Path(directory), count, device) for count in options.image_counts]
        print_table(("Images", "Peak MB"), rows)


if __name__ == "__main__":
    main()
