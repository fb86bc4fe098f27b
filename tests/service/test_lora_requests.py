"""What LoRAs and `prompt_syntax` change in a resolved request, its image metadata and a bulk run's manifest."""

import asyncio
import contextlib
import hashlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from sigmaserve.bulk.config import BulkConfig
from sigmaserve.bulk.prompts import parse_prompts
from sigmaserve.bulk.runner import run_bulk
from sigmaserve.config import ComputeConfig, Limits
from sigmaserve.errors import FieldError
from sigmaserve.service.adapters.controlnets import ControlNetStore
from sigmaserve.service.adapters.loras import LoraStore, has_loras
from sigmaserve.service.inputs.inversion import process_inversion
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.outputs.encoding import encode_image
from sigmaserve.service.outputs.metadata import build_metadata, get_stored_request
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.info import PromptLimit
from sigmaserve_models.sampling.plan import Plan
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_pipelines import make_clip_tokenizer
from tests.service.test_inputs import make_served_model
from tests.service.test_lora_store import serialize_lora
from tests.support.stored_formats import FORMATS

PLAN = Plan.load(FORMATS / "plan-1.json").model_copy(update={"size": (32, 32)})
PROMPT_LIMIT = PromptLimit(40, make_clip_tokenizer().backend_tokenizer.to_str())
MODELS = {
    "text": make_served_model("epsilon", prompt_limits=(PROMPT_LIMIT,), guidance_mode="cfg"),
    "pixel": replace(make_served_model("epsilon", defaults={"steps": PLAN.steps}), plans=(PLAN,)),
}
IMAGE = Image.new("RGB", (32, 32))
HASHES = {name: hashlib.sha256(serialize_lora(index)).hexdigest() for index, name in enumerate(("ink", "lcm-turbo"))}


class ResolvingClient:
    """A bulk `Client` that resolves requests as the service does, and records them instead of running a model."""

    def __init__(self, root, models=MODELS):
        self.root, self.requests, self._models = root, [], models
        compute = ComputeConfig(cache_dir=root / "cache", lora_dir=root / "loras", controlnet_dir=root / "controlnets")
        self._store, self.controlnets = LoraStore(compute), ControlNetStore(compute)

    def write_lora(self, name, value):
        (self.root / f"loras/{name}.safetensors").write_bytes(serialize_lora(value))

    async def process_async(self, fields, processor=process_request):
        request = parse_fields(fields.items())
        with contextlib.ExitStack() as resources:
            if has_loras(request):
                request = await self._store.acquire(
                    SimpleNamespace(resources=resources, tenant=DEFAULT_TENANT), request
                )
            if request.controlnets:
                request = await self.controlnets.acquire(
                    SimpleNamespace(resources=resources, tenant=DEFAULT_TENANT), request
                )
            return processor(request, self._models, Limits(), "id")

    def process(self, **fields):
        return asyncio.run(self.process_async(fields))

    async def resolve(self, fields):
        return json.loads(json.dumps((await self.process_async(fields)).describe()))

    async def get_capacity(self, model):
        return 1, 1

    async def generate(self, fields):
        processed = await self.process_async(fields)
        self.requests.append(processed.engine_request)
        return processed.describe(), [EncodedImage(fields["seed"], encode_image(IMAGE, "png"))]

    def run_bulk(self, seed_count, prompts=None, **fields):
        """Return the stored manifest, and each new image's prompt and (name, scale) of LoRAs."""
        self.requests.clear()
        rows = prompts and parse_prompts(prompts, ".txt")
        config = BulkConfig(fields, [range(seed_count)], self.root / "out", rows, write_npz=False)
        asyncio.run(run_bulk(config, contextlib.nullcontext(self)))
        conditionings = (request.conditionings[0] for request in self.requests)
        images = sorted((each.prompt, [(lora.name, lora.scale) for lora in each.loras]) for each in conditionings)
        return json.loads((self.root / "out/manifest.json").read_text()), images


@pytest.fixture
def client(tmp_path):
    (tmp_path / "loras").mkdir()
    client = ResolvingClient(tmp_path)
    for index, name in enumerate(HASHES):
        client.write_lora(name, index)
    return client


@pytest.mark.parametrize("fields", [{"prompt": "a fox <lora:INK:-1>"}, {"model": "pixel", "prompt": "<lora:ink:-1>"}])
def test_parameters_and_metadata_reproduce_request(client, fields):
    processed = client.process(**fields, loras=[{"name": "lcm-turbo"}], metadata="all")
    assert processed.parameters["loras"] == [{"name": "lcm-turbo", "scale": 1}, {"name": "ink", "scale": -1}]
    metadata = json.loads(build_metadata(processed, 0))
    assert (metadata["sigmaserve"], metadata["lora_hashes"], processed.describe()["lora_hashes"]) == (2, HASHES, HASHES)
    # The last has the original prompt, which a file does not store by default.
    for stored in (processed.parameters, get_stored_request(metadata), processed.parameters | fields):
        repeated = client.process(**stored)
        assert repeated.engine_request == processed.engine_request
        assert build_metadata(repeated, 0) == build_metadata(processed, 0)


def test_plan_runs_only_without_loras(client):
    assert client.process(model="pixel").parameters["plan"] == PLAN.id
    assert client.process(model="pixel", prompt="<lora:ink:0>").parameters["plan"] == PLAN.id
    assert client.process(model="pixel", prompt="<lora:ink>").parameters["sampler"] == "unipc"
    with pytest.raises(FieldError, match=f"plan={PLAN.id} conflicts with loras"):
        client.process(model="pixel", prompt="<lora:ink>", plan=PLAN.id)


def test_lora_name_changes_no_default_and_tag_counts_no_tokens(client):
    expected = client.process(prompt="a" * 40, seed=0).parameters | {"loras": [{"name": "lcm-turbo", "scale": 1}]}
    assert client.process(prompt="a" * 40 + " <lora:lcm-turbo>", seed=0).parameters == expected


def test_inversion_keeps_loras(client):
    processed = asyncio.run(client.process_async({"prompt": "<lora:ink>", "image": IMAGE}, process_inversion))
    assert processed.engine_request.conditionings[0].loras[0].sha256 == HASHES["ink"]
    assert processed.parameters["loras"] == [{"name": "ink", "scale": 1}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"negative_prompt": "<lora:ink>", "guidance": 3}, "<lora:ink> in negative_prompt cannot apply"),
        ({"prompt": "<lo<lora:ink>ra:other>"}, "<lora:other> in prompt cannot apply"),
        ({"model": "pixel", "prompt": "a fox <lora:ink>"}, "pixel has no text encoder"),
        ({"prompt_syntax": "other"}, "Use one of: weighted, a1111, literal"),
    ],
)
def test_text_that_cannot_apply_is_rejected(client, fields, message):
    with pytest.raises(FieldError, match=message):
        client.process(**fields)


def test_metadata_without_tags_stays_in_format_1_which_is_literal(client):
    processed = client.process(prompt="a fox", seed=0)
    assert processed.parameters["prompt_syntax"] == "weighted"
    metadata = json.loads(build_metadata(processed, 0))
    assert metadata["sigmaserve"] == 1
    assert "prompt_syntax" not in metadata["parameters"]
    (conditioning,) = client.process(**get_stored_request(metadata), prompt="<lora:ink>").engine_request.conditionings
    assert (conditioning.prompt, conditioning.loras) == ("<lora:ink>", ())
    assert get_stored_request({"parameters": {"prompt": "<lora:ink>"}})["prompt_syntax"] == "literal"


def test_bulk_rows_set_loras_by_column_or_tag(client):
    prompts = "prompt,loras,prompt_syntax\na,,\nb <lora:ink:2>,,\nc,ink:3,\nd <lora:ink>,[],literal\n"
    manifest, images = client.run_bulk(1, prompts, loras=[{"name": "lcm-turbo"}])
    run_lora = ("lcm-turbo", 1)
    assert images == [("a", [run_lora]), ("b", [run_lora, ("ink", 2)]), ("c", [("ink", 3)]), ("d <lora:ink>", [])]
    assert (manifest["format"], manifest["row_settings"]["3"]["lora_hashes"]) == (3, HASHES)
    assert client.run_bulk(2, prompts, loras=[{"name": "lcm-turbo"}]) == (manifest, images)


def test_bulk_row_with_tag_does_not_inherit_plan(client):
    manifest, images = client.run_bulk(1, "<lora:ink>\n", model="pixel")
    assert images == [("", [("ink", 1)])]
    assert (manifest["settings"]["plan"], manifest["row_settings"]["1"]["plan"]) == (PLAN.id, None)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"prompt": "<lora:ink>"}, {"prompt": "<lora:ink>"}),
        ({"prompts": "a <lora:ink>"}, {"prompts": "a <lora:ink>"}),
        ({"prompts": "a <lora:ink>"}, {"prompts": "\nb <lora:ink>"}),
    ],
)
def test_resume_rejects_another_version_of_lora(client, first, second):
    client.run_bulk(1, **first)
    client.write_lora("ink", 9)
    with pytest.raises(SetupError, match=f"another version of LoRA ink \\(sha256 was {HASHES['ink'][:12]}, now"):
        client.run_bulk(2, **second)
    client.write_lora("ink", 0)
    assert client.run_bulk(2, **second)[1]


def test_resume_rejects_other_scale_or_syntax(client):
    client.run_bulk(1, "a <lora:ink>", loras=[{"name": "ink"}])
    with pytest.raises(SetupError, match="prompt_syntax of line 1 was 'weighted', now 'literal'"):
        client.run_bulk(2, "a <lora:ink>", loras=[{"name": "ink"}], prompt_syntax="literal")
    with pytest.raises(SetupError, match=r"the scale of LoRA ink was 1\.0, now 2\.0"):
        client.run_bulk(2, "a", loras=[{"name": "ink", "scale": 2}])


@pytest.mark.parametrize("name", ["ink", "INK"])
def test_lora_replaced_or_shadowed_during_run_stops_it_before_any_image_is_saved(client, monkeypatch, name):
    async def replace_lora(model):
        client.write_lora(name, 9)
        return 1, 1

    monkeypatch.setattr(client, "get_capacity", replace_lora)
    with pytest.raises(SetupError, match=f"LoRA {name} changed"):
        client.run_bulk(2, "a <lora:INK>")
    assert not list(client.root.glob("out/images/*"))


def test_format_2_manifest_is_kept_without_tags_and_resumes_its_tags_as_text(client):
    manifest, _ = client.run_bulk(1, "a")
    assert manifest["format"] == 2
    assert "prompt_syntax" not in manifest["settings"]
    (client.root / "out/manifest.json").write_text(json.dumps(manifest | {"prompts": {1: "a <lora:ink>"}}))
    for seed_count in (2, 3):
        assert client.run_bulk(seed_count, "a <lora:ink>")[1] == [("a <lora:ink>", [])]
