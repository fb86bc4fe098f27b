"""Plans, checkpoints, output directories and image metadata that version 0.1.0 wrote still work."""

import hashlib
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from sigmaserve.library import OwnNetwork, SetupError, Studio, settings_of
from sigmaserve_models.sampling.plan import Plan, find_plans
from testing.engines import create_fixed_profile_engine, get_max_rmse, run_request
from tests.support.mixture import MixtureModel
from tests.support.stored_formats import FORMATS, TRAINED_MODEL, assert_directory_resumes

PLAN_ID = "2-26d2668fb0bf"
TRAINED_MODEL_OUTPUT = FORMATS / "output-directories-1/trained-model"


class FixedNetwork(torch.nn.Module):
    """Its weights are exact in fp32, so its weights hash is the same on every processor."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 3, 3, padding=1, bias=False)
        self.layer.weight.data = (torch.arange(81).reshape(3, 3, 3, 3) % 7 - 3) / 32

    def forward(self, x, c_noise):
        return self.layer(x) * c_noise.reshape(-1, 1, 1, 1).tanh()


@pytest.fixture(scope="module")
def trained_studio():
    return Studio(TRAINED_MODEL, device="cpu", precision="fp32")


def test_plan_keeps_its_id_and_table(tmp_path):
    stored = json.loads((FORMATS / "plan-1.json").read_text())
    plan = Plan.load(FORMATS / "plan-1.json")
    assert plan.id == PLAN_ID
    assert json.loads(json.dumps(plan.table)) == [*stored["plan"]["table"], []]  # It has no corrections.
    assert [step.sigma for step in plan.table.steps] == pytest.approx([5, 0.6])
    assert json.loads(plan.save(tmp_path).read_text()) == stored


def test_plan_generates_the_same_image():
    engine = create_fixed_profile_engine(MixtureModel("epsilon", labels=()))
    served = engine.served_models["model"]
    engine.served_models["model"] = replace(served, plans=find_plans([FORMATS], {"model": served.info})["model"])
    (image,) = run_request(engine, seed=0, plan=PLAN_ID)
    assert image[::3, ::3, 0] == pytest.approx(np.array([[75, 122, 129], [179, 157, 186], [105, 157, 173]]), abs=1)


def test_trained_model_generates_the_same_image(trained_studio):
    assert hashlib.sha256(TRAINED_MODEL.read_bytes()).hexdigest().startswith("965980dbbb93ebfc")
    with Image.open(TRAINED_MODEL_OUTPUT / "images/0.png") as expected:
        assert get_max_rmse(np.stack(trained_studio.generate(seed=0)), np.asarray(expected)[None]) < 1


def test_finished_output_directory_accepts_more_seeds(trained_studio, tmp_path):
    shutil.copytree(TRAINED_MODEL_OUTPUT, tmp_path, dirs_exist_ok=True)
    trained_studio.fill(tmp_path, "0-1")
    assert (tmp_path / "images/0.png").read_bytes() == (TRAINED_MODEL_OUTPUT / "images/0.png").read_bytes()
    with Image.open(tmp_path / "images/1.png") as image, np.load(tmp_path / "images.npz") as archive:
        assert image.size == (4, 4)
        assert len(archive["arr_0"]) == 2


def test_own_network_output_directory_resumes(tmp_path):
    network = OwnNetwork(FixedNetwork(), prediction="edm", size=8, sigma_range=(0.002, 80), sigma_data=0.5)
    assert_directory_resumes("own-network", tmp_path / "output", Studio(network, device="cpu", precision="fp32").fill)


def test_initial_noise_output_directory_resumes(trained_studio, tmp_path):
    noise = (np.arange(48).reshape(3, 4, 4) % 7 - 3) / 2
    assert_directory_resumes("initial-noise", tmp_path / "output", partial(trained_studio.fill, noise=noise, eta=1))
    with pytest.raises(SetupError, match="noise"):
        trained_studio.fill(tmp_path / "output", "0-3", noise=-noise, eta=1)


def test_inpainting_output_directory_resumes(trained_studio, tmp_path):
    image, mask = FORMATS / "inputs/image.png", FORMATS / "inputs/mask.png"
    assert_directory_resumes("inpainting", tmp_path / "output", partial(trained_studio.fill, image=image, mask=mask))
    with pytest.raises(SetupError, match="mask"):
        trained_studio.fill(tmp_path / "output", "0-3", image=image, mask=image)


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_image_metadata_reproduces_the_image(trained_studio, image_format):
    path = FORMATS / f"metadata-1/image.{image_format}"
    settings = settings_of(path)
    assert settings.items() >= {"seed": 5, "sampler": "ddim", "eta": 0.5, "steps": 3, "format": image_format}.items()
    (image,) = trained_studio.generate(**settings)
    assert settings_of(image) == settings
    with Image.open(path) as expected:
        assert get_max_rmse(np.asarray(image)[None], np.asarray(expected)[None]) < 2
