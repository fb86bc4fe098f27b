"""`sigmaserve train --lora-rank`."""

import pytest
import torch
from safetensors.torch import load_file

from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import make_example_inputs
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.trainer import Trainer
from sigmaserve_models.utils.errors import SetupError
from tests.support.color_dataset import save_color_dataset
from tests.training.test_loop import train_on_cpu


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return save_color_dataset(tmp_path_factory.mktemp("colors"))


@pytest.mark.slow
def test_resumed_lora_serves_the_trained_network(dataset, tiny_model_directory, tmp_path, monkeypatch):
    base, trainers = str(tiny_model_directory), []
    config = {"init": base, "lora_rank": 2, "steps": 5, "batch_size": 4, "learning_rate": 0.05}

    def step_or_interrupt(trainer, optimizer_step=Trainer.optimizer_step):
        trainers.append(trainer)
        if len(trainers) == 3:
            raise KeyboardInterrupt
        optimizer_step(trainer)

    monkeypatch.setattr(Trainer, "optimizer_step", step_or_interrupt)
    path, uninterrupted_path = tmp_path / "lora.safetensors", tmp_path / "uninterrupted.safetensors"
    with pytest.raises(KeyboardInterrupt):
        train_on_cpu(dataset, path, **config)
    for output_path in (path, uninterrupted_path):
        train_on_cpu(dataset, output_path, **config)
    assert path.read_bytes() == uninterrupted_path.read_bytes()
    assert {min(tensor.shape) for tensor in load_file(path).values()} == {2}

    model = load_model(ModelSpec(base, loras=(Lora(str(path)),)))
    inputs = make_example_inputs(model, model.info.get_state_shape(model.info.width, model.info.height), {}, 2)
    expected = trainers[-1].ema_model(**inputs)
    torch.testing.assert_close(model.network(**inputs), expected, atol=1e-4, rtol=0)
    assert (load_model(base).network(**inputs) - expected).abs().max() > 0.01
    with pytest.raises(SetupError, match="is a LoRA"):
        load_model(str(path))


def test_lora_requires_base_model():
    with pytest.raises(SetupError, match="--lora-rank needs --init"):
        TrainingConfig(lora_rank=4)


def test_lora_cannot_add_classes(dataset, tiny_model_directory, tmp_path):
    with pytest.raises(SetupError, match="has no class 'blue'"):
        train_on_cpu(dataset, tmp_path / "a.safetensors", init=str(tiny_model_directory), lora_rank=2, classes=True)
