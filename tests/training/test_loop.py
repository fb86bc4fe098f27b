"""Whole training runs in this process: checkpoints, resuming, fine-tuning and invalid input."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from sigmaserve.cli.train_run import run_training
from sigmaserve.config import ComputeConfig
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.trainer import Trainer
from sigmaserve_models.utils.errors import SetupError
from testing.engines import create_fixed_profile_engine, get_max_rmse, run_request
from testing.images import image_to_bytes, make_smooth_image
from tests.support.color_dataset import save_color_dataset

TINY_CONFIG = {"steps": 10, "batch_size": 4, "size": (4, 4), "network_width": 16}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return save_color_dataset(tmp_path_factory.mktemp("colors"))


def train_on_cpu(images, model_path, **config):
    run_training(images, model_path, TrainingConfig(**config), ComputeConfig(("cpu",)), checkpoint_seconds=120)


@pytest.mark.slow
def test_nan_loss_keeps_last_finite_checkpoint(dataset, tmp_path, monkeypatch):
    def step_and_inject_nan(trainer, optimizer_step=Trainer.optimizer_step):
        optimizer_step(trainer)
        if trainer.step == 6:
            for network in (trainer.network, trainer.ema_model):
                next(network.parameters()).data.fill_(torch.nan)

    model_path = tmp_path / "nan.safetensors"
    monkeypatch.setattr(Trainer, "optimizer_step", step_and_inject_nan)
    with pytest.raises(SetupError, match=r"NaN or infinite after step 6\. .* holds step 4"):
        train_on_cpu(dataset, model_path, **TINY_CONFIG)
    (tmp_path / "nan.training/state.safetensors").unlink()
    with pytest.raises(SetupError, match="partially trained"):  # Restarting from step 0 would overwrite the file.
        train_on_cpu(dataset, model_path, **TINY_CONFIG)
    assert torch.cat([tensor.flatten() for tensor in load_file(model_path).values()]).isfinite().all()


@pytest.mark.slow
def test_output_of_another_run_is_not_overwritten(dataset, tmp_path):
    model_path = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(1)}, model_path)
    with pytest.raises(SetupError, match="not written by sigmaserve train"):
        train_on_cpu(dataset, model_path, **TINY_CONFIG)
    assert load_file(model_path).keys() == {"weight"}
    model_path.unlink()
    train_on_cpu(dataset, model_path, **TINY_CONFIG)
    modification_time = model_path.stat().st_mtime_ns
    train_on_cpu(dataset, model_path, **TINY_CONFIG)
    with pytest.raises(SetupError, match="weighting was 'karras', now 'x0'"):
        train_on_cpu(dataset, model_path, **TINY_CONFIG, weighting="x0")
    with pytest.raises(SetupError, match="pictures was '300, hash"):
        train_on_cpu(dataset / "red", model_path, **TINY_CONFIG)
    assert model_path.stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_fine_tuning_keeps_pretrained_weights_and_preconditioning(dataset, tiny_model_directory, tmp_path):
    model_path, init = tmp_path / "tuned.safetensors", str(tiny_model_directory)
    train_on_cpu(dataset, model_path, init=init, steps=1, batch_size=2, learning_rate=1e-9, classes=True)
    pretrained, tuned = load_model(init), load_model(str(model_path))
    assert (tuned.info.preconditioner.prediction, tuned.info.labels) == ("v", ("blue", "red"))
    assert np.array_equal(tuned.info.preconditioner.log_sigmas, pretrained.info.preconditioner.log_sigmas)
    images = [run_request(create_fixed_profile_engine(model), seed=0, sampler="ddim") for model in (pretrained, tuned)]
    assert get_max_rmse(*images) < 0.5
    with pytest.raises(SetupError, match="--prediction is fixed by --init"):
        train_on_cpu(dataset, tmp_path / "other.safetensors", init=init, prediction="edm")


@pytest.mark.parametrize(
    ("images", "config", "message"),
    [
        ("empty", {}, "contains no readable image"),
        ("missing", {}, "does not exist"),
        ("empty", {"classes": True}, "each subdirectory"),
        ("corrupt_class", {"classes": True}, "Class 'b' has no readable image"),
        ("floats.npz", {}, "must be uint8"),
        ("truncated.npz", {}, "nor a valid .npz"),
        ("empty", {"rho": 3.0}, "--rho is not a parameter of --noise lognormal"),
        ("empty", {"learning_rate": float("nan")}, "--learning-rate must be finite"),
        ("empty", {"sigma_min": 0.0}, "--sigma-min must be positive"),
    ],
)
def test_invalid_input_raises_setup_error(tmp_path, images, config, message):
    for name in ("empty", "corrupt_class/a", "corrupt_class/b"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "corrupt_class/a/image.png")
    (tmp_path / "corrupt_class/b/image.png").write_text("a Git LFS pointer")
    np.savez(tmp_path / "floats.npz", np.zeros((2, 8, 8, 3)))
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "floats.npz").read_bytes()[:999])
    with pytest.raises(SetupError, match=message):
        train_on_cpu(tmp_path / images, tmp_path / "model.safetensors", **config)


@pytest.mark.slow
def test_skipped_files_are_named_with_their_reason(tmp_path, capsys):
    images, model_path = tmp_path / "images", tmp_path / "model.safetensors"
    images.mkdir()
    (images / "truncated.png").write_bytes(image_to_bytes(make_smooth_image(8, 8))[:80])
    for index in range(12):
        (images / f"caption-{index}.txt").touch()
    with pytest.raises(SetupError, match=r"no readable image: truncated\.png is corrupt or truncated"):
        train_on_cpu(images, model_path, **TINY_CONFIG)
    make_smooth_image(8, 8).convert("LAB").save(images / "lab.tiff")
    train_on_cpu(images, model_path, **TINY_CONFIG | {"steps": 1})
    output = capsys.readouterr().out
    assert output.startswith("Skipped: truncated.png is corrupt or truncated.")
    assert "skipped.txt lists all 13 skipped files" in output
    assert len((tmp_path / "model.training/skipped.txt").read_text().splitlines()) == 13


@pytest.mark.slow
def test_next_run_removes_temporary_files_of_killed_checkpoint(dataset, tmp_path, monkeypatch):
    def leave_temporary_file(tensors, path, metadata):
        path.with_name(".tmpAb12Cd").touch()  # As safetensors names it.
        raise KeyboardInterrupt

    model_path, config = tmp_path / "model.safetensors", TINY_CONFIG | {"steps": 1}
    monkeypatch.setattr("sigmaserve_models.training.checkpoint.save_file", leave_temporary_file)
    with pytest.raises(KeyboardInterrupt):
        train_on_cpu(dataset, model_path, **config)
    monkeypatch.undo()
    for name in ("model.training/.state.safetensors.part", "model.training/.samples-0.png.part", ".tmpOthers"):
        (tmp_path / name).touch()
    train_on_cpu(dataset, model_path, **config)
    assert {path.name for path in tmp_path.rglob(".*")} == {".lock", ".tmpOthers"}
