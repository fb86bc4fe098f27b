"""`sigmaserve sweep`, and the example notebook."""

import asyncio
import csv
import subprocess

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

from sigmaserve.cli.sweep import _parse_grid
from sigmaserve.config import Limits, ServerConfig
from sigmaserve.errors import FieldError
from sigmaserve.protocol import BatchProfile, ServedModel
from sigmaserve.research.cells import list_cells, pin_defaults
from sigmaserve.service.inputs.model_defaults import attach_plans
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.processor import process_request
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.server import API_KEY, ROOT, SIGMASERVE, get_pixels, wait_until
from tests.support.feature_models import save_feature_model


@pytest.fixture(scope="module")
def resolve_grid(real_model):
    """Returns each cell's parameters on the default model, which has plans and clips by default."""
    served = ServedModel(real_model.info, "torch", "fp32", BatchProfile(1, 1, 1))
    models = attach_plans(ServerConfig({"model": ModelSpec("model")}), {"model": served})

    async def resolve(fields):
        return process_request(parse_fields(fields.items()), models, Limits(), "id").describe()

    def resolve_entries(*entries, **fields):
        cells = asyncio.run(pin_defaults(list_cells(_parse_grid(entries), fields), resolve))
        return [description["parameters"] for _, description in cells]

    return resolve_entries


@pytest.mark.parametrize(
    ("entries", "varying"),
    [
        (["steps=4,10,30"], {"steps"}),
        (["width=32,16"], {"width"}),
        (["sampler=ddim,euler"], {"sampler", "eta", "s_churn", "s_tmin", "s_noise"}),
        (["variance=small,large"], {"variance"}),
        (["clip=false,true"], {"clip"}),
        (["steps=10,20", "eta=0,1"], {"steps", "eta"}),
        (["rho=3,7"], {"rho"}),
        (["sampler=auto", "steps=4,10"], {"steps", "plan"}),
    ],
)
def test_cells_differ_only_in_what_the_grid_sets(resolve_grid, entries, varying):
    cells = resolve_grid(*entries)
    names = {name for cell in cells for name in cell} - {"seed"}
    assert {name for name in names if len({cell.get(name) for cell in cells}) > 1} == varying


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["steps=10,ten"], "steps=ten: "),
        (["steps=10,5000"], "steps=5000: .*max_steps"),
        (["sampler=ddim,heun", "eta=1"], "sampler=heun, eta=1: eta does not apply"),
        (["stepz=1"], "stepz"),
        (["seed=1,2"], "seed=1,2"),
        (["steps=1,1"], "repeats steps"),
        (["format=png"], "format is set both"),
    ],
)
def test_invalid_grid_is_named(resolve_grid, entries, message):
    with pytest.raises(SetupError, match=message):
        resolve_grid(*entries, format="png")


def test_rejected_value_that_the_sweep_pinned_is_explained():
    async def resolve(fields):
        own_sigma = int(fields["model"])
        if fields.get("sigma_max", 0) > own_sigma:
            raise FieldError("sigma_max", "Too large.")
        return {"parameters": {"sigma_max": own_sigma}, "evaluations": 1}

    with pytest.raises(SetupError, match=r"model=14: Too large\. The sweep holds sigma_max fixed"):
        asyncio.run(pin_defaults(list_cells(_parse_grid(["model=80,14"]), {}), resolve))


def test_killed_sweep_resumes_to_the_same_results(multi_model_server, tmp_path):
    def read_rows(name):
        with (tmp_path / name / "results.csv").open(encoding="utf-8") as file:
            return [row | {"seconds_per_image": None} for row in csv.DictReader(file)]

    server, prompts = multi_model_server, ["=1+$x$", "a fox, red"]
    np.savez(tmp_path / "reference.npz", get_pixels(server.generate(model="text", n=12, seed=100)))
    command = [SIGMASERVE, "sweep", "text", "--server", server.url, "--api-key", API_KEY, "--seeds", "0-9"]
    command += ["--grid", "steps=2,12", "--grid", 'prompt==1+$x$, "a fox, red"', "--sampler", "euler"]
    scoring = ["--reference", tmp_path / "reference.npz", "--features", save_feature_model(tmp_path / "features")]
    with subprocess.Popen([*command, "--out", tmp_path / "resumed"]) as process:
        wait_until(lambda: len(list(tmp_path.glob("resumed/cells/*"))) > 1)
        process.kill()
    assert not (tmp_path / "resumed/results.csv").exists()
    for name in ("resumed", "whole"):
        subprocess.run([*command, *scoring, "--out", tmp_path / name], check=True)

    rows = read_rows("resumed")
    assert rows == read_rows("whole")
    expected = [(steps, prompt, "10", "euler") for steps in ("2", "12") for prompt in (f"'{prompts[0]}", prompts[1])]
    assert [(row["nfe"], row["prompt"], row["images"], row["sampler"]) for row in rows] == expected
    assert [float(row["rmse"]) > 0 for row in rows] == [True, True, False, False]
    assert len({float(row["kid"]) for row in rows}) == 4
    expected_pixels = get_pixels(server.generate(model="text", prompt=prompts[1], steps=2, sampler="euler", seed=3))
    assert np.array_equal(Image.open(tmp_path / "resumed" / rows[1]["directory"] / "images/3.png"), expected_pixels[0])
    assert all(Image.open(tmp_path / "resumed" / name).width > 300 for name in ("quality.png", "grid.png"))


def test_example_notebook_plots_samples_that_end_on_its_data():
    notebook = nbformat.read(ROOT / "docs/trajectory.ipynb", as_version=4)
    check = "assert torch.cdist(torch.tensor(samples).flatten(1), module.points).amin(1).max() < 0.01"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=300).execute()
    assert "image/png" in notebook.cells[-2].outputs[-1].data
