"""The training loop. A step's randomness depends only on the seed, the step and the rank, so resuming is exact."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sigmaserve_models.families.trained_unet import get_network_config
from sigmaserve_models.loader.trained import Header
from sigmaserve_models.sampling.preconditioning import FloatArray
from sigmaserve_models.training.checkpoint import CheckpointStore
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.data.archive import open_archive
from sigmaserve_models.training.data.dataset import DatasetSummary, ImageDataset, get_median_size
from sigmaserve_models.training.data.directory import open_directory
from sigmaserve_models.training.distributed import DistributedContext
from sigmaserve_models.training.initialization import InitialModel, init_from_pretrained, init_from_scratch
from sigmaserve_models.training.lora import get_lora_weights
from sigmaserve_models.training.loss import DenoisingLoss
from sigmaserve_models.training.trainer import Trainer
from sigmaserve_models.training.visualization import STAGE_COUNT, LossCurves, save_sample_grid
from sigmaserve_models.utils.errors import SetupError

_LABEL_DROPOUT = 0.1
_DEFAULT_BATCH_SIZES = {"cpu": 32, "cuda": 128}
_MIN_SIGMA_DATA = 0.02


class TrainingRun:
    """One process's part of a run. The constructor reads the images and restores the last checkpoint."""

    def __init__(
        self, images: Path, store: CheckpointStore, config: TrainingConfig, context: DistributedContext, use_bf16: bool
    ) -> None:
        self._store, self._config, self._context = store, config, context
        self.batch_size = config.batch_size or _DEFAULT_BATCH_SIZES[context.device.type]

        source = (open_directory if images.is_dir() else open_archive)(images, classes=config.classes)
        image_size = get_median_size(source.iter_entries(), images)
        torch.manual_seed(config.seed)
        if config.init:
            model = init_from_pretrained(config, config.init, source.labels)
        else:
            model = init_from_scratch(config, image_size, source.channels, source.labels)

        entries = source.iter_shard(context.rank, context.world_size)
        self.dataset = ImageDataset(entries, model.size, model.channels, store.run_directory)
        shards = context.all_gather(self.dataset.summary)
        skipped_files = [file for shard in shards for file in shard.skipped_files]
        # Files that are named like images come first.
        skipped_files.sort(key=lambda file: (not file.is_candidate, file.description))
        self.skipped_files = [file.description for file in skipped_files]
        if context.is_main_process:
            store.save_skipped_files(self.skipped_files)
        if not all(shard.image_count for shard in shards):
            raise SetupError(f"{images} has too few images for {context.world_size} processes")
        if empty_classes := set(range(len(source.labels))).difference(*(shard.label_indices for shard in shards)):
            label = source.labels[min(empty_classes)]
            raise SetupError(f"Class {label!r} has no readable image; {store.skipped_path} lists the skipped files")
        self.image_count = sum(shard.image_count for shard in shards)
        self.header = self._build_header(model, source.labels, shards)

        preconditioner = self.header.noise.to_preconditioner()
        network, loss = model.network.to(context.device), DenoisingLoss.from_config(config, preconditioner)
        self.trainer = Trainer(network, loss, model.learning_rate, config.steps, use_bf16=use_bf16)
        self._loss_curves = LossCurves(preconditioner.sigma_min, preconditioner.sigma_max)
        self.checkpoint_step = self._load_checkpoint()

    def train(self, on_step: Callable[[float], None], checkpoint_seconds: float) -> None:
        """Train up to `config.steps`, calling `on_step` with the mean loss of each step."""
        total_steps, checkpoint_time = self._config.steps, time.monotonic()
        while self.checkpoint_step < total_steps:
            step = self.trainer.step
            # This precedes the checkpoint, so only weights that give a finite gradient are ever saved.
            sigmas, losses = self._compute_gradients()
            stage = step * STAGE_COUNT // total_steps
            is_new_stage = stage > max(0, step - 1) * STAGE_COUNT // total_steps
            is_due = is_new_stage or time.monotonic() - checkpoint_time > checkpoint_seconds
            if is_due and step > self.checkpoint_step:
                if self._context.is_main_process:
                    self._save_checkpoint(with_figures=is_new_stage)
                self.checkpoint_step, checkpoint_time = step, time.monotonic()
            if step < total_steps:
                self._loss_curves.record_losses(stage, sigmas, losses)
                self.trainer.optimizer_step()
                on_step(float(losses.mean()))
        if self._context.is_main_process:
            self._store.remove_state()

    def _build_header(self, model: InitialModel, labels: list[str], shards: list[DatasetSummary]) -> Header:
        digest = hashlib.sha256("".join(shard.digest for shard in shards).encode()).hexdigest()
        data_rms = round(math.sqrt(sum(shard.sum_of_mean_squares for shard in shards) / self.image_count), 4)
        noise = model.get_noise_config(self._config, max(_MIN_SIGMA_DATA, data_rms))
        # These keys are part of format 1.
        settings = asdict(self._config) | {
            "batch_size": self.batch_size,
            "learning_rate": model.learning_rate,
            "prediction": noise.prediction,
            "size": model.size,
            "init": model.pretrained.weights_hash if model.pretrained else None,
            "processes": self._context.world_size,
            "labels": labels,
            "pictures": f"{self.image_count}, hash {digest[:16]}",
        }
        if not self._config.lora_rank:
            del settings["lora_rank"]
        return Header(
            unet=get_network_config(model.network),
            noise=noise,
            labels=labels,
            clips=model.pretrained.clip_sample if model.pretrained else False,
            data_range=model.pretrained.data_range if model.pretrained else 1.0,
            settings=json.loads(json.dumps(settings)),  # Tuples become lists, to compare equal to a stored header.
        )

    def _compute_gradients(self) -> tuple[FloatArray, Tensor]:
        """Backpropagate this step's batch, and return its sigmas and losses."""
        config, trainer, device = self._config, self.trainer, self._context.device
        rng = np.random.default_rng([config.seed, trainer.step, self._context.rank])
        torch.manual_seed(int(rng.integers(2**32)))
        x0, labels = self.dataset.sample_batch(self.batch_size, rng, flip=config.flip)
        labels[torch.from_numpy(rng.random(len(labels)) < _LABEL_DROPOUT)] = len(self.header.labels)
        sigmas = trainer.loss.sample_sigmas(self.batch_size, rng)
        condition = {"class_labels": labels.to(device)} if config.classes else {}
        losses = trainer.compute_gradients(x0.to(device), sigmas, condition)
        if losses is None:
            saved = f"{self._store.model_path} holds step {self.checkpoint_step}. " if self.checkpoint_step else ""
            hint = "Use a lower --learning-rate and another --out"
            raise SetupError(f"The loss is NaN or infinite after step {trainer.step}. {saved}{hint}")
        return sigmas, losses

    def _load_checkpoint(self) -> int:
        """Restore the main process's last checkpoint on every rank, and return its step."""
        checkpoint = self._store.load(self.header.settings) if self._context.is_main_process else (0, None)
        step, state = self._context.broadcast(checkpoint)
        if state:
            self.trainer.load_state_dict(state, step)
            self._loss_curves.sums.copy_(state["loss_sums"])
        return step

    def _save_checkpoint(self, *, with_figures: bool) -> None:
        trainer, directory, total_steps = self.trainer, self._store.run_directory, self._config.steps
        header = self.header.model_copy(update={"step": trainer.step})
        unet = trainer.ema_model.get_submodule("denoiser")
        weights = get_lora_weights(unet) if header.is_lora else unet.state_dict()
        self._store.save(header, weights, trainer.state_dict() | {"loss_sums": self._loss_curves.sums})
        if with_figures:
            self._loss_curves.save_plot(directory / "loss.png", total_steps)
            path = directory / f"samples-{trainer.step:0{len(str(total_steps))}}.png"
            with trainer.autocast():
                save_sample_grid(path, trainer.ema_model, header, self.batch_size)
