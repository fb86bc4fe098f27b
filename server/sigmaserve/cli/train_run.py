"""The body of `sigmaserve train`: selects the device and the precision, and reports progress."""

import contextlib
from pathlib import Path

from sigmaserve.config import ComputeConfig
from sigmaserve.progress import progress_bar
from sigmaserve.runners.base import is_out_of_memory, supports_bf16
from sigmaserve.runners.factory import resolve_devices
from sigmaserve_models.training.checkpoint import CheckpointStore
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.distributed import DistributedContext, init_distributed
from sigmaserve_models.training.loop import TrainingRun
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import lock_directory

_LOSS_SMOOTHING = 0.05
_MAX_PRINTED_FILE_COUNT = 10


def run_training(
    images: Path, output_path: Path, config: TrainingConfig, compute: ComputeConfig, checkpoint_seconds: float
) -> None:
    if compute.precision == "fp16":
        raise SetupError("--precision fp16 can overflow in training; use auto, bf16 or fp32")
    store = CheckpointStore(output_path)
    with init_distributed(resolve_devices(compute.devices)) as context, contextlib.ExitStack() as stack:
        if context.is_main_process:
            store.check_ownership()  # Fail before the slow read of the images.
            stack.enter_context(lock_directory(store.run_directory))
            store.remove_temporary_files()
        context.barrier()
        store.run_directory.mkdir(parents=True, exist_ok=True)  # Other nodes cache their images here too.
        use_bf16 = compute.precision == "bf16" or (compute.precision == "auto" and supports_bf16(context.device))
        try:
            run = TrainingRun(images, store, config, context, use_bf16=use_bf16)
            stack.callback(run.dataset.close)
            if context.is_main_process:
                _print_skipped_files(run.skipped_files, store.skipped_path)
                _print_summary(run, context, use_bf16)
            _train_with_progress(run, config.steps, checkpoint_seconds, quiet=not context.is_main_process)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise SetupError(f"{context.device} ran out of memory; reduce --batch-size or --size") from None
            raise
        if context.is_main_process:
            arguments = f"{config.init} --lora {output_path}" if config.lora_rank else output_path
            print(f"Finished. The figures are in {store.run_directory}. To serve it: sigmaserve serve {arguments}")


def _print_skipped_files(descriptions: list[str], list_path: Path) -> None:
    for description in descriptions[:_MAX_PRINTED_FILE_COUNT]:
        print(f"Skipped: {description}.")
    if len(descriptions) > _MAX_PRINTED_FILE_COUNT:
        print(f"{list_path} lists all {len(descriptions):,} skipped files.")


def _print_summary(run: TrainingRun, context: DistributedContext, use_bf16: bool) -> None:
    labels, noise, settings = run.header.labels, run.header.noise, run.header.settings
    width, height = settings["size"]
    first_labels = ", ".join(f"{index}: {name!r}" for index, name in enumerate(labels[:5]))
    classes = f", in {len(labels)} classes ({first_labels}{', …' if labels[5:] else ''})" if labels else ""
    parameter_count = sum(weight.numel() for weight in run.trainer.network.parameters() if weight.requires_grad)
    print(
        f"{run.image_count:,} images at {width}×{height}{classes}. Skipped files: {len(run.skipped_files):,}.\n"
        f"{parameter_count / 1e6:.1f} million parameters, {noise.prediction} prediction, σ_data {noise.sigma_data:g}, "
        f"{settings['noise']} noise, {settings['weighting']} weighting.\n"
        f"{settings['steps']:,} steps of {run.batch_size * context.world_size} images at learning rate "
        f"{settings['learning_rate']:g}, on {context.device.type} in {'bf16' if use_bf16 else 'fp32'}, "
        f"from step {run.checkpoint_step:,}.",
        flush=True,
    )


def _train_with_progress(run: TrainingRun, total_steps: int, checkpoint_seconds: float, *, quiet: bool) -> None:
    smoothed_loss = 0.0
    with progress_bar("steps", total_steps, run.checkpoint_step, quiet=quiet) as advance:

        def report_loss(loss: float) -> None:
            nonlocal smoothed_loss
            smoothed_loss += (loss - smoothed_loss) * (_LOSS_SMOOTHING if smoothed_loss else 1)
            advance(suffix=f", loss {smoothed_loss:.4f}")

        run.train(report_loss, checkpoint_seconds)
