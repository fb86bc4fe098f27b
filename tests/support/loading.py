"""Comparisons of what the loader finds with the pipeline that was saved."""

import shutil
from dataclasses import replace

import torch

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.skeletons import read_lazy_modules
from testing.engines import NATIVE_SIDE, create_fixed_profile_engine, run_request


def copy_configs(source, target):
    return str(shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors")))


def generate(spec):
    """Return the pixels of a text-to-image model."""
    spec = replace(spec, defaults={"width": NATIVE_SIDE, "height": NATIVE_SIDE})
    return run_request(create_fixed_profile_engine(load_model(spec)), prompt="a red fox", seed=3, steps=4)


def read_weights(spec, component):
    return {key: tensor.read() for key, tensor in read_lazy_modules(locate_files(spec))[component].tensors.items()}


def assert_weights_match(spec, pipeline):
    """Assert that every parameter that `spec` loads has the value that it has in `pipeline`."""
    for name, (skeleton, tensors) in read_lazy_modules(locate_files(spec)).items():
        expected = getattr(pipeline, name).state_dict()
        for key, _ in skeleton.named_parameters():
            assert torch.equal(tensors[key].read(), expected[key]), (name, key)
