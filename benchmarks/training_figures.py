"""Writes the figures of docs/training.md: fine-tuning, LoRAs, and a comparison of the loss weightings."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.figures import save_grid, save_plot
from sigmaserve.cli.train_run import run_training
from sigmaserve.config import DEFAULT_MODEL, ComputeConfig
from sigmaserve.library import Studio
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.training.config import TrainingConfig, Weighting
from sigmaserve_models.training.loss import DenoisingLoss

_SHIP_LABEL, _FROG_LABEL = 8, 6
_HELD_OUT_COUNT = 256
_CHECKPOINT_SECONDS = 600


def save_fine_tuning_figures(images: np.ndarray, work_directory: Path) -> None:
    dataset_path, model_path = work_directory / "ships.npz", work_directory / "ships.safetensors"
    np.savez(dataset_path, images)
    config = TrainingConfig(init=DEFAULT_MODEL, steps=150, batch_size=8, flip=True)
    run_training(dataset_path, model_path, config, ComputeConfig(), _CHECKPOINT_SECONDS)
    for model, name in ((DEFAULT_MODEL, "before"), (model_path, "after")):
        samples = Studio(model).generate(seed=0, n=24, sampler="unipc", schedule="karras", steps=16)
        save_grid(np.stack(samples), 12, 2, f"fine-tuning-{name}.png")


def train_lora(images: np.ndarray, output_path: Path) -> None:
    np.savez(dataset_path := output_path.with_suffix(".npz"), images)
    config = TrainingConfig(
        init=DEFAULT_MODEL, lora_rank=16, steps=400, batch_size=8, flip=True, log_mean=0.7, log_std=1.0
    )
    run_training(dataset_path, output_path, config, ComputeConfig(), _CHECKPOINT_SECONDS)


def save_lora_figure(lora_directory: Path) -> None:
    """Send one request for each LoRA, and one with none, at the same time."""
    studio = Studio(lora_dir=lora_directory)
    with ThreadPoolExecutor() as pool:
        selections = [], [{"name": "ships"}], [{"name": "frogs"}]
        rows = pool.map(lambda loras: studio.generate(seed=0, n=12, sampler="unipc", steps=16, loras=loras), selections)
    save_grid(np.concatenate([np.stack(row) for row in rows]), 12, 2, "loras.png")


def save_weighting_figure(images: np.ndarray, work_directory: Path) -> None:
    """Train the same network under each weighting on images downsampled to 8 px, and plot its held-out loss."""
    downsampled = images.reshape(-1, 8, 4, 8, 4, 3).mean(axis=(2, 4)).round().astype(np.uint8)
    np.savez(dataset_path := work_directory / "downsampled.npz", downsampled[_HELD_OUT_COUNT:])
    held_out = torch.from_numpy(downsampled[:_HELD_OUT_COUNT]).permute(0, 3, 1, 2) / 127.5 - 1
    sigmas, figure = np.geomspace(0.005, 80, 22), Figure(figsize=(10, 3.8), layout="constrained")
    weight_axes, loss_axes = figure.subplots(1, 2)
    for weighting in get_args(Weighting):
        model_path, config = work_directory / f"{weighting}.safetensors", TrainingConfig(steps=400, weighting=weighting)
        run_training(dataset_path, model_path, config, ComputeConfig(), _CHECKPOINT_SECONDS)
        model = load_model(str(model_path))
        training_loss = DenoisingLoss.from_config(config, model.info.preconditioner)
        weight_axes.loglog(sigmas, training_loss.get_weights(sigmas), label=weighting)
        karras_loss = DenoisingLoss.from_config(TrainingConfig(weighting="karras"), model.info.preconditioner)
        torch.manual_seed(0)
        losses = [
            karras_loss.compute_losses(model.network, held_out, np.full(_HELD_OUT_COUNT, sigma), {}).mean()
            for sigma in sigmas
        ]
        loss_axes.semilogx(sigmas, losses, label=weighting)
    weight_axes.set(title="Loss weight w(σ)")
    loss_axes.set(title="Held-out loss, relative to an untrained network")
    for axes in figure.axes:
        axes.set_xlabel("σ")
        axes.grid(alpha=0.3)
        axes.legend()
    save_plot(figure, "weightings.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test_set", type=Path, help="an .npz with CIFAR-10's `images` and `labels`")
    test_set = np.load(parser.parse_args().test_set)
    with tempfile.TemporaryDirectory() as directory:
        save_fine_tuning_figures(test_set["images"][test_set["labels"] == _SHIP_LABEL], Path(directory))
        (lora_directory := Path(directory) / "loras").mkdir()
        for name, label in (("ships", _SHIP_LABEL), ("frogs", _FROG_LABEL)):
            train_lora(test_set["images"][test_set["labels"] == label], lora_directory / f"{name}.safetensors")
        save_lora_figure(lora_directory)
        save_weighting_figure(test_set["images"], Path(directory))


if __name__ == "__main__":
    main()
