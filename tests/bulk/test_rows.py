"""Runs whose rows set request fields: defaults, the manifest, resuming and the exports."""

import asyncio
import contextlib
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import BPE

from sigmaserve.bulk.config import BulkConfig, parse_seeds
from sigmaserve.bulk.rows import merge_row_fields
from sigmaserve.bulk.runner import run_bulk
from sigmaserve.config import Limits
from sigmaserve.protocol import BatchProfile, ServedModel
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.outputs.encoding import encode_image
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve_models.info import PromptLimit
from sigmaserve_models.sampling.plan import Plan
from sigmaserve_models.utils.errors import SetupError
from tests.support.mixture import MixtureModel
from tests.support.stored_formats import FORMATS

PLAN = Plan.load(FORMATS / "plan-1.json").model_copy(update={"size": (8, 8), "guidance": (1, 5)})
# What version 0.1.0 wrote for `RecordingClient`'s model, and a prompts file with an empty second line.
FORMAT_1_MANIFEST = FORMATS / "manifest-1-prompts.json"


class RecordingClient:
    """Resolves requests as a server does, for a text model whose default is a plan, and returns blank images."""

    def __init__(self, plans=(PLAN,), **defaults):
        info = replace(
            MixtureModel("epsilon", labels=()).info,
            prompt_limits=(PromptLimit(77, Tokenizer(BPE()).to_str()),),
            guidance_mode="cfg",
            defaults={"steps": 2, "guidance": 3} | defaults,
        )
        self.models = {"model": ServedModel(info, "torch", "fp32", BatchProfile(4, 4, 0.001), plans)}
        self.parameters_by_prompt = {}

    async def resolve(self, fields):
        return process_request(parse_fields(fields.items()), self.models, Limits(), "id").describe()

    async def get_capacity(self, model):
        return 4, 64

    async def generate(self, fields):
        description = await self.resolve(fields)
        parameters = self.parameters_by_prompt[fields["prompt"]] = description["parameters"]
        data = encode_image(Image.new("RGB", (parameters["width"], parameters["height"])), "png")
        return description, [EncodedImage(fields["seed"] + index, data) for index in range(fields["n"])]


def run_rows(directory, rows, seeds="0", client=None, **fields):
    """Return the resolved parameters of the requests that ran, by prompt."""
    client = client or RecordingClient()
    asyncio.run(run_bulk(BulkConfig(fields, parse_seeds(seeds), directory, rows), contextlib.nullcontext(client)))
    return client.parameters_by_prompt


@pytest.mark.parametrize("run_fields", [{}, {"steps": 3}])
@pytest.mark.parametrize(
    "row",
    [{}, {"sampler": "heun"}, {"eta": 0.5}, {"steps": 30}, {"width": 16}, {"guidance": 9}, {"true_cfg_scale": 1}],
)
def test_row_gets_the_defaults_of_an_equal_request(tmp_path, run_fields, row):
    row = row | {"prompt": "a fox"}
    expected = asyncio.run(RecordingClient().resolve(run_fields | row | {"seed": 0}))["parameters"]
    assert ("plan" in expected) == (not run_fields and row.keys() <= {"prompt", "true_cfg_scale"})
    assert run_rows(tmp_path, {1: row}, **run_fields) == {"a fox": expected}


@pytest.mark.parametrize(
    ("run_fields", "row", "kept_fields"),
    [
        ({"sampler": "ddim", "eta": 1, "schedule": "karras"}, {"sampler": "heun"}, {"schedule": "karras"}),
        ({"sampler": "ddim", "eta": 1}, {"sampler": "dpmpp_2m_sde"}, {"eta": 1}),
        ({"sampler": "dpmpp_2m_sde"}, {"eta": 0.5}, {"sampler": "dpmpp_2m_sde"}),
        ({"rho": 3, "sigma_min": 1}, {"schedule": "exponential"}, {"sigma_min": 1}),
        ({"steps": 3, "rho": 3, "eta": 1}, {"sigmas": [2, 1]}, {"eta": 1}),
        ({"sigmas": [2, 1]}, {"steps": 3}, {}),
        ({"plan": "2-abc", "width": 8}, {"sampler": "heun"}, {"width": 8}),
        ({"sampler": "heun", "steps": 3}, {"plan": "2-abc"}, {}),
        ({"guidance": 3}, {"guidance_scale": 5}, {}),
    ],
)
def test_row_replaces_only_the_run_fields_that_conflict(run_fields, row, kept_fields):
    assert merge_row_fields(run_fields, row) == kept_fields | row


def test_invalid_row_fails_before_the_first_image(tmp_path):
    with pytest.raises(SetupError, match="Line 2 of the prompts file: width=9"):
        run_rows(tmp_path, {1: {"prompt": "a fox"}, 2: {"prompt": "a cat", "width": 9}})
    assert not list(tmp_path.glob("images/*"))


def test_resuming_allows_new_rows_and_rejects_changed_row_settings(tmp_path):
    fox, cat = {"prompt": "a fox", "sampler": "heun"}, {"prompt": "a cat", "width": 16}
    run_rows(tmp_path, {1: fox})
    assert run_rows(tmp_path, {2: cat}).keys() == {"a cat"}
    assert run_rows(tmp_path, {1: fox | {"width": 8}, 2: cat}) == {}
    with pytest.raises(SetupError, match="sampler of line 1 was 'heun', now 'euler'"):
        run_rows(tmp_path, {1: fox | {"sampler": "euler"}, 2: cat})
    with pytest.raises(SetupError, match="width of line 2 was 16, now 8"):
        run_rows(tmp_path, {1: fox, 2: {"prompt": "a cat"}})


NEWER_PLAN = PLAN.model_copy(update={"table": PLAN.table._replace(steps=PLAN.table.steps[:1])})


@pytest.mark.parametrize("run_fields", [{}, {"sampler": "auto"}, {"guidance_scale": 3}], ids=str)
def test_resuming_keeps_the_plan_and_defaults_of_the_manifest(tmp_path, run_fields):
    rows = {1: {"prompt": "a"}, 2: {"prompt": "b", "guidance": 2}, 3: {"prompt": "c", "sampler": "heun"}}
    expected = run_rows(tmp_path, rows, **run_fields)
    manifest = (tmp_path / "manifest.json").read_bytes()
    (tmp_path / "images/2-0.png").unlink()  # The run was killed before this row started.
    client = RecordingClient((NEWER_PLAN, PLAN), steps=1, guidance=4, negative_prompt="blur")
    assert asyncio.run(client.resolve({"prompt": "a"}))["parameters"]["plan"] == NEWER_PLAN.id
    resumed = run_rows(tmp_path, rows, "1", client, **run_fields)
    assert resumed == {prompt: parameters | {"seed": 1} for prompt, parameters in expected.items()}
    assert (tmp_path / "manifest.json").read_bytes() == manifest


def test_new_row_keeps_its_own_step_count_in_a_resumed_directory(tmp_path):
    rows = {1: {"prompt": "a"}, 2: {"prompt": "b", "steps": 1}}
    run_rows(tmp_path, {1: rows[1]})
    assert run_rows(tmp_path, rows, client=RecordingClient((NEWER_PLAN, PLAN), steps=1))["b"]["plan"] == NEWER_PLAN.id


@pytest.mark.parametrize(("plans", "fields"), [((NEWER_PLAN,), {}), ((NEWER_PLAN, PLAN), {"steps": 1})])
def test_resuming_rejects_a_missing_plan_or_another_step_count(tmp_path, plans, fields):
    run_rows(tmp_path, {1: {"prompt": "a"}})
    with pytest.raises(SetupError, match=f"plan was '{PLAN.id}', now '{NEWER_PLAN.id}'"):
        run_rows(tmp_path, {1: {"prompt": "a"}}, "1", RecordingClient(plans, steps=1), **fields)


def test_exports_hold_images_of_different_sizes(tmp_path):
    rows = {1: {"prompt": "a", "height": 16}, 2: {"prompt": "b", "width": 16}, 3: {"prompt": "c", "height": 16}}
    run_rows(tmp_path, rows, "0-1")
    with np.load(tmp_path / "images.npz") as archive, Image.open(tmp_path / "sheet.png") as grid:
        assert {name: archive[name].shape for name in archive} == {"8x16": (4, 16, 8, 3), "16x8": (2, 8, 16, 3)}
        assert (np.asarray(grid)[..., 0] == 0).sum() == 6 * 64 * 32  # No tile is cropped or covered.


def test_format_1_manifest_resumes_unchanged_and_migrates_when_rows_are_added(tmp_path):
    manifest_path, rows = tmp_path / "manifest.json", {1: {"prompt": "a fox"}, 3: {"prompt": "a cat"}}
    manifest_path.write_bytes(FORMAT_1_MANIFEST.read_bytes())
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "images/1-0.png")
    assert run_rows(tmp_path, rows).keys() == {"a cat"}
    assert manifest_path.read_bytes() == FORMAT_1_MANIFEST.read_bytes()
    with pytest.raises(SetupError, match="width of line 1 was 8, now 16"):  # Version 0.1.0 ignored this column.
        run_rows(tmp_path, rows | {1: {"prompt": "a fox", "width": 16}})

    assert run_rows(tmp_path, rows | {4: {"prompt": "a dog", "guidance": 1}}).keys() == {"a dog"}
    expected = json.loads(FORMAT_1_MANIFEST.read_text())
    expected["prompts"]["4"] = "a dog"
    row_settings = {"4": {"guidance": 1, "negative_prompt": None}}
    assert json.loads(manifest_path.read_text()) == expected | {"format": 2, "row_settings": row_settings}


@pytest.mark.parametrize(("first_seed", "added_seed"), [(3, 2**32 + 3), (2**33 + 3, 3)])
def test_added_seed_that_collides_with_an_existing_image_is_rejected(tmp_path, first_seed, added_seed):
    run_rows(tmp_path, {1: {"prompt": "a fox"}}, str(first_seed))
    for seeds in (f"{added_seed}", f"{first_seed} {added_seed}", f"7 {2**32 + 7}"):
        with pytest.raises(SetupError, match="equal modulo"):
            run_rows(tmp_path, {1: {"prompt": "a fox"}}, seeds)
    assert run_rows(tmp_path, {2: {"prompt": "a cat"}}, str(added_seed))


def test_directory_that_already_has_colliding_seeds_resumes(tmp_path):
    run_rows(tmp_path, {1: {"prompt": "a fox"}})
    (tmp_path / f"images/1-{2**32}.png").hardlink_to(tmp_path / "images/1-0.png")
    assert run_rows(tmp_path, {1: {"prompt": "a fox"}}, f"0-1 {2**32}")["a fox"]["seed"] == 1


def test_next_run_removes_only_its_own_temporary_files(tmp_path):
    run_rows(tmp_path, {1: {"prompt": "a fox"}})
    for name in (".manifest.json.part", ".images.npz.part", ".sheet.png.part", "images/.1-9.png.part", ".notes.part"):
        (tmp_path / name).touch()
    run_rows(tmp_path, {1: {"prompt": "a fox"}})
    assert list(tmp_path.rglob("*.part")) == [tmp_path / ".notes.part"]
