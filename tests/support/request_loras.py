"""Tiny models with a set of LoRA files, requests that name them, and the pixels of the hand-merged model."""

import functools
import re
from dataclasses import replace

import torch

from sigmaserve.runners.base import Device
from sigmaserve.runners.torch_runner import TorchRunner
from sigmaserve_models.info import LoraReference
from testing.engines import (
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    load_small_model,
    make_request,
    run_to_completion,
)
from testing.server import wait_until
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline, save_tiny_unet
from tests.support.lora_files import MATRIX_ALGORITHMS, LoraWriter, get_components, get_layouts

FAMILIES = ["pixel_unet", *FAMILY_FACTORIES]
_LINEAR_LAYERS = r"to_[qkv]$|to_out|time_emb_proj|_proj$"
_LORA_OPTIONS = {
    "linear": {"pattern": _LINEAR_LAYERS, "size": 1},
    "other_linear": {"pattern": _LINEAR_LAYERS, "size": 1, "fraction": 0.6},
    "every_layer": {"ranks": (1, 4, 20)},
    "lycoris": {"algorithms": ("loha", "lokr", "tucker")},
    "every_algorithm": {"algorithms": [name for name in MATRIX_ALGORITHMS if name not in ("diff", "replacement")]},
    "dora": {"algorithms": ("dora_input", "dora_output"), "fraction": 0.6},
}
# The scale of each LoRA, for each request of a batch.
MIXED_LORAS = [
    {"linear": 1},
    {},
    {"every_algorithm": 0.7, "dora": -0.5},
    {"other_linear": -0.8, "linear": 0.5},
    {"every_layer": 1, "lycoris": 0.6},
]
# Only sums of low-rank terms, which a GPU reads from its pool.
PACKED_LORAS = [scales for scales in MIXED_LORAS if "dora" not in scales]


class LoraCase:
    """One saved pipeline, and one LoRA for each entry of `_LORA_OPTIONS`."""

    def __init__(self, family, directory):
        self.directory = directory / "model"
        if family == "pixel_unet":
            # Wide enough for OpenVINO's Winograd rewrite.
            modules = {"unet": save_tiny_unet(self.directory, block_out_channels=(64, 16))}
        else:
            modules = get_components(save_pipeline(FAMILY_FACTORIES[family], self.directory))
        self.writer, self.layout = LoraWriter(modules), get_layouts(family)["onetrainer"]
        self._prompt = "" if family in ("qwen_image", "krea2") else "fox"  # It must have the padded length of warm-up.
        self._loras = {}
        for name, options in _LORA_OPTIONS.items():
            self.add_lora(name, **options)
        self._expected_pixels = {}

    def add_lora(self, name, **options):
        lora = self.writer.create(self.layout, seed=len(self._loras), **options)
        self._loras[name] = lora, lora.save(self.directory.parent, name)

    def make_request(self, engine, scales, **fields):
        info = engine.served_models["model"].info
        optional = {"prompt": self._prompt, "negative_prompt": "", "class_label": 1, "guidance": 3}
        fields = {name: value for name, value in optional.items() if name in info.accepted_inputs} | fields
        request = make_request(engine, **{"seed": 0, "steps": 2, "sampler": "ddim"} | fields)
        loras = tuple(LoraReference(name, name, self._loras[name][1], scale) for name, scale in scales.items())
        return replace(request, conditionings=tuple(replace(each, loras=loras) for each in request.conditionings))

    def run_batch(self, engine, batch, **fields):
        """Run one request for each entry of `batch`, all in the same steps where the engine can."""
        return run_requests(engine, [self.make_request(engine, scales, **fields) for scales in batch])

    def get_expected_pixels(self, scales, **fields):
        """Return the pixels of a model whose weights have the hand-computed deltas added."""
        if (key := repr((scales, fields))) not in self._expected_pixels:
            engine, model = self._reference
            merged = self.writer.compute_merged_weights(*((self._loras[name][0], scales[name]) for name in scales))
            for component, vector in merged.items():
                module = model.components.get(component) or model.network.denoiser
                sources, targets = dict(self.writer.modules[component].named_parameters()), module.state_dict()
                values = vector.split([source.numel() for source in sources.values()])
                with torch.inference_mode():
                    for (name, source), value in zip(sources.items(), values, strict=True):
                        if not re.search(r"visual|lm_head|^model\.(layers\.27|norm)", name):  # The loader omits these.
                            targets[name].copy_(value.view(source.shape))
            model.clear_caches()
            self._expected_pixels[key] = self.run_batch(engine, [{}], **fields)[0]
        return self._expected_pixels[key]

    def assert_matches_merged(self, batch, results, max_rmse=0.5, **fields):
        base_pixels = self.get_expected_pixels({}, **fields)
        for scales, pixels in zip(batch, results, strict=True):
            expected = self.get_expected_pixels(scales, **fields)
            assert not scales or get_max_rmse(expected, base_pixels) > max(2, max_rmse), f"{scales} has no effect"
            assert get_max_rmse(pixels, expected) <= max_rmse, scales

    @functools.cached_property
    def _reference(self):
        model = load_small_model(self.directory)
        return create_fixed_profile_engine(model), model


def create_lora_engine(model, device=None, deterministic=True):
    """Return an engine with the torch runner in fp32, by default on the CPU."""
    options = {"device": device or Device(), "deterministic": deterministic, "has_request_loras": True}
    return create_engine_with_runner(model, functools.partial(TorchRunner, precision="fp32", **options))


def run_requests(engine, requests):
    """Encode all requests first, so that they share their steps. Return their results in order."""
    for request in requests:
        engine.add_request(request)
    wait_for_inputs(engine)
    results = run_to_completion(engine)
    return [results[request.id] for request in requests]


def wait_for_inputs(engine):
    """Read and encode every request without stepping, so that all of them are in the first batch."""
    requests = engine._scheduler.requests
    wait_until(lambda: engine._loras.update(requests) or all(each.inputs.done() for each in requests.values()))
