"""Full-size models with random weights under a memory budget, against diffusers' group offloading at the same budget.

Each side runs in its own process, where torch's allocator is limited to the budget. An image's time includes encoding
a new prompt and decoding. No weights are written to disk.
"""

import argparse
import contextlib
import functools
import json
import logging
import math
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import accelerate
import torch
from diffusers.hooks import apply_group_offloading

from benchmarks.report import print_table
from benchmarks.weights import PIPELINE_FACTORIES
from sigmaserve.config import ComputeConfig
from sigmaserve.protocol import RequestFailed
from sigmaserve.runners.base import Device
from sigmaserve.runners.factory import create_backend
from sigmaserve_models.families.components import Components
from sigmaserve_models.families.registry import find_family
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader.materialize import Storage, materialize_module
from sigmaserve_models.loader.memory_plan import apply_memory_plan, plan_memory
from sigmaserve_models.loader.placement import get_free_memory
from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.loader.skeletons import LazyModule
from sigmaserve_models.model import MAX_UNTILED_AREA, CastNetwork, make_example_inputs
from testing.engines import create_engine_with_runner, run_request

DEVICE = "cuda:0"
SIGMASERVE = "sigmaserve"


class Case(NamedTuple):
    budget: float  # In GB.
    side: int
    steps: int
    # How diffusers holds the denoiser. Its text encoders are always offloaded by leaf, and its VAE is resident.
    peers: tuple[str, ...] = ("block_level", "leaf_level")


CASES = {
    # A UNet's top-level blocks are too large to prefetch, but the UNet alone fits.
    "sdxl": Case(8, 1024, 20, ("leaf_level", "resident", "resident_compiled")),
    "flux": Case(12, 1024, 8),
    "qwen_image": Case(24, 1328, 4),
}

# Generates one image for a step count and a side in pixels.
Generate = Callable[[int, int], None]


@functools.cache
def _get_random_tensor(shape: torch.Size, dtype: torch.dtype, is_bias: bool) -> torch.Tensor:
    """Return pinned values that keep activations near unit variance."""
    fan_in = math.prod(shape[1:])
    mean, std = (0, (3 * fan_in) ** -0.5) if fan_in > 1 else (float(not is_bias), 0.01)
    values = torch.empty(shape, dtype=dtype, device=DEVICE).normal_(mean, std)
    return torch.empty(shape, dtype=dtype, pin_memory=values.is_cuda).copy_(values)


def _create_weight(name: str, skeleton_tensor: torch.Tensor, dtype: torch.dtype, *, is_shared: bool) -> torch.Tensor:
    if not skeleton_tensor.is_meta:
        return skeleton_tensor
    values = _get_random_tensor(skeleton_tensor.shape, dtype, name.endswith("bias"))
    return values if is_shared else values.clone()


def create_skeleton_pipeline(family: str):
    """Return a full-size pipeline on the meta device, and its modules."""
    with accelerate.init_empty_weights():
        pipeline = PIPELINE_FACTORIES[family]()
    modules = {name: module for name, module in pipeline.components.items() if isinstance(module, torch.nn.Module)}
    return pipeline, {name: LazyModule(module.eval(), {}) for name, module in modules.items()}


def _find_family(pipeline):
    return find_family({**pipeline.config, "_class_name": type(pipeline).__name__})


def plan_skeleton_pipeline(pipeline, lazy, placement, free, quantization="none"):
    family, configs = _find_family(pipeline), {name: {} for name in lazy}
    return plan_memory(family, configs, {family.denoiser_name: None} | lazy, placement, free, quantization)


def create_components(pipeline, modules):
    """Return the family of a skeleton pipeline, and what its adapter takes."""
    family = _find_family(pipeline)
    scheduler_config = {**pipeline.scheduler.config, "_class_name": type(pipeline.scheduler).__name__}
    return family, Components(
        denoiser_name=family.denoiser_name,
        modules=modules,
        configs={name: {} for name in modules},
        preconditioner=read_preconditioner(scheduler_config),
        tokenizers=pipeline.components,
    )


def start_sigmaserve(family_name: str, budget: float) -> Generate:
    placement, create_runner = create_backend((DEVICE,), 0, ComputeConfig(max_device_memory=budget))
    pipeline, lazy = create_skeleton_pipeline(family_name)
    plan = plan_skeleton_pipeline(pipeline, lazy, placement, get_free_memory(placement))
    modules = {}
    for name, component in plan.components.items():

        def create_weight(key, tensor, dtype, component=component):
            return _create_weight(key, tensor, dtype, is_shared=component.get_device(key) != "cpu")

        modules[name] = materialize_module(lazy[name], component.storage, component.get_device, create_weight)
    family, components = create_components(pipeline, modules)
    model = family.create_model(components)
    apply_memory_plan(model, components, plan)
    engine = create_engine_with_runner(model, create_runner)
    logging.info("%s; %s", model.memory, engine.served_models["model"].profile)
    _log_measured_memory(model)

    def generate(steps: int, side: int) -> None:
        prompts = dict.fromkeys(model.info.accepted_inputs & {"prompt", "negative_prompt"}, _make_unique_prompt())
        prompts["prompt"] += " lighthouse"
        result = run_request(engine, **prompts, seed=0, sampler="euler", steps=steps, width=side, height=side)
        assert not isinstance(result, RequestFailed), result

    return generate


@torch.inference_mode()
def _log_measured_memory(model) -> None:
    """Log the allocated peaks that the plan's reserves must cover."""
    info, device = model.info, Device(DEVICE)
    shape, size = info.get_state_shape(info.width, info.height), ImageInputs(info.width, info.height)
    condition = model.encode_conditioning(Conditioning(), size).conditional
    inputs = device.upload_inputs(make_example_inputs(model, shape, condition, 2))
    network = CastNetwork(model.network, model.network.denoiser.dtype, torch.channels_last)
    image = torch.zeros(3, info.height, info.width)
    calls = {
        "two rows": lambda: network(**inputs),
        "text encoders": lambda: model.encode_conditioning(Conditioning("a"), size),
        "VAE decoder": lambda: model.decode(inputs["x"][:1]),
        "VAE encoder": lambda: model.encode_image(image),
    }
    torch.cuda.empty_cache()
    logging.info(
        "idle: %.2f GB allocated, %.2f reserved",
        torch.cuda.memory_allocated() / 1e9,
        torch.cuda.memory_reserved() / 1e9,
    )
    with torch.compiler.set_stance("eager_on_recompile"):
        for name, call in calls.items():
            torch.cuda.reset_peak_memory_stats()
            initial_bytes = torch.cuda.memory_allocated()
            with contextlib.suppress(torch.OutOfMemoryError):  # The log then shows a lower bound.
                call()
            logging.info("%s: %.2f GB", name, (torch.cuda.max_memory_allocated() - initial_bytes) / 1e9)


def start_peer(family: str, budget: float, mode: str) -> Generate:
    """Tensors of one shape share their pinned memory, which saves set-up time and slows no transfer."""
    torch.cuda.set_per_process_memory_fraction(budget * 1e9 / torch.cuda.mem_get_info(DEVICE)[1], DEVICE)
    pipeline, lazy = create_skeleton_pipeline(family)
    storage = Storage(torch.float16 if family == "sdxl" else torch.bfloat16)
    for name in lazy:
        create_weight = functools.partial(_create_weight, is_shared=True)
        module = materialize_module(lazy[name], storage, lambda _: "cpu", create_weight)
        level = "resident" if name == "vae" else "leaf_level" if name.startswith("text_encoder") else mode
        if level.startswith("resident"):
            module.to(DEVICE)
            if family != "qwen_image":  # Its VAE has 3D convolutions.
                module.to(memory_format=torch.channels_last)
        else:
            options = {"use_stream": True, "record_stream": True, "num_blocks_per_group": 1}
            apply_group_offloading(module, torch.device(DEVICE), offload_type=level, **options)
        if level == "resident_compiled":
            module.compile_repeated_blocks()
    pipeline.vae.register_to_config(force_upcast=False)  # As with SDXL's fp16 VAE. fp32 would exceed the budget.
    pipeline.set_progress_bar_config(disable=True)

    def generate(steps: int, side: int) -> None:
        prompt = _make_unique_prompt()
        cfg = {} if family == "flux" else {"negative_prompt": prompt}
        pipeline(f"{prompt} lighthouse", **cfg, num_inference_steps=steps, width=side, height=side, output_type="np")

    if mode == "resident_compiled":
        generate(2, CASES[family].side)
    return generate


def _make_unique_prompt() -> str:
    return f"prompt {time.time_ns()}"


def measure_side(family: str, side_name: str) -> None:
    """Set up, print a line, wait for a line, and print the measurements as JSON."""
    case = CASES[family]
    logging.basicConfig(level=logging.INFO, format=f"{family}, {side_name}, %(relativeCreated)d ms: %(message)s")
    is_peer = side_name != SIGMASERVE
    generate = start_peer(family, case.budget, side_name) if is_peer else start_sigmaserve(family, case.budget)
    torch.cuda.empty_cache()
    print("ready", flush=True)
    input()

    def measure_seconds(steps: int, side: int = case.side) -> float:
        start = time.perf_counter()
        generate(steps, side)
        return time.perf_counter() - start

    generate(2, case.side)  # diffusers records the order of the layers in its first pass.
    short_seconds, seconds = measure_seconds(2), min(measure_seconds(case.steps) for _ in range(2))
    result = [seconds, (seconds - short_seconds) / (case.steps - 2), torch.cuda.max_memory_reserved() / 1e9]
    print(json.dumps(result), flush=True)
    if not is_peer:  # The plan must also hold for the largest untiled image, and for a tiled one.
        for side in (math.isqrt(MAX_UNTILED_AREA), 2048):
            logging.info("%d×%d in 2 steps: %.2f s", side, side, measure_seconds(2, side))


def _start_side(family: str, side_name: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.offload", family, "--side", side_name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+", choices=CASES)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--parallel", action="store_true", help="set up all sides at once, which needs more memory")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return measure_side(options.families[0], options.side)

    sides = [
        (family, name)
        for family in options.families
        for name in (SIGMASERVE, *(() if options.no_peers else CASES[family].peers))
    ]
    rows = []
    for group in [sides] if options.parallel else [[side] for side in sides]:
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(_start_side(*side)) for side in group]
            for process in processes:
                process.stdout.readline()
            for (family, name), process in zip(group, processes, strict=True):  # One at a time, on an idle machine.
                output, _ = process.communicate("\n")
                cells = [f"{value:.3g}" for value in json.loads(output)] if output else ["failed", "", ""]
                rows.append([family, CASES[family].budget, CASES[family].steps, name, *cells])
                print(*rows[-1], file=sys.stderr, flush=True)
    return print_table(("Model", "Budget, GB", "Steps", "Side", "s per image", "s per step", "Peak GB"), rows)


if __name__ == "__main__":
    main()
