"""Tiny pipelines that are deep enough to stream, and budgets that make the planner offload them."""

import bisect

from sigmaserve_models.loader import memory_estimate, memory_plan
from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.placement import FreeMemory
from sigmaserve_models.loader.skeletons import read_lazy_modules
from testing.engines import NATIVE_SIDE
from testing.tiny_pipelines import FAMILY_FACTORIES, make_safety_checker, make_stable_diffusion, save_pipeline

# `latent_unet` has neither transformer blocks nor a text encoder.
STREAMED_FAMILIES = [family for family in FAMILY_FACTORIES if family != "latent_unet"]
_BLOCK_COUNTS = {
    "dit": {"num_layers": 5},
    "sd3": {"num_layers": 5},
    "flux": {"num_layers": 3, "num_single_layers": 2},
    "flux2_klein": {"num_layers": 3, "num_single_layers": 2},
    "krea2": {"num_layers": 5},
    "qwen_image": {"num_layers": 5},
    "z_image": {"n_layers": 3},
}


def save_deep_pipeline(family, directory):
    """Save a pipeline with at least five transformer blocks, since the two stream buffers hold two blocks."""

    def make_pipeline():
        if family == "stable_diffusion":
            return make_stable_diffusion(safety_checker=make_safety_checker(2), transformer_layers_per_block=2)
        pipeline = FAMILY_FACTORIES[family]()
        if family in _BLOCK_COUNTS:
            config = {key: value for key, value in pipeline.transformer.config.items() if not key.startswith("_")}
            deep = type(pipeline.transformer)(**config | _BLOCK_COUNTS[family])
            for name, parameter in deep.named_parameters():
                if name.endswith("pad_token"):  # Z-Image leaves these uninitialized.
                    parameter.data.normal_()
            pipeline.register_modules(transformer=deep)
        return pipeline

    return save_pipeline(make_pipeline, directory)


def plan_for_small_images(monkeypatch):
    """Plan for the native resolution of `load_small_model`. The simulated device's libraries need no memory."""
    monkeypatch.setattr(memory_plan, "LIBRARY_BYTES", 0)
    monkeypatch.setattr(memory_estimate, "SAMPLE_SIZES", dict.fromkeys(memory_estimate.SAMPLE_SIZES, NATIVE_SIDE // 2))


def create_planner(spec):
    """Return a function from a placement and the free bytes to the model's plan."""
    files = locate_files(spec)
    lazy_modules = read_lazy_modules(files)

    def create_plan(placement, device_bytes=2**40, host_bytes=2**40):
        free = FreeMemory(device_bytes, host_bytes)
        return memory_plan.plan_memory(files.family, files.configs, lazy_modules, placement, free, spec.quantization)

    return create_plan


def find_streaming_budget(create_plan):
    """Return the largest budget at which `create_plan(budget)` streams blocks."""
    resident = create_plan(2**40).usage.total_bytes

    def is_resident(budget):
        try:
            return not next(iter(create_plan(budget).components.values())).offloaded
        except memory_plan.InsufficientMemoryError:
            return False

    return bisect.bisect_left(range(resident + 1), True, key=is_resident) - 1
