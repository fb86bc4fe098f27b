"""The error that `--quantization` adds, against the same model without it.

By default it runs on the CPU in fp32: whole images of the default model and of tiny random pipelines.
`--gpu` times one step of a FLUX.1 transformer with random weights, at full width and a seventh of its depth.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import diffusers
import numpy as np
import torch

from benchmarks.report import print_table
from sigmaserve.config import DEFAULT_MODEL
from sigmaserve.runners.cuda.compile import CompiledBlock
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.materialize import Storage, materialize_module
from sigmaserve_models.loader.skeletons import LazyModule
from sigmaserve_models.modules.quantized import QuantizedLayer, enable_fp8_matmul, has_fp8_tensor_cores
from sigmaserve_models.spec import ModelSpec
from testing.engines import create_fixed_profile_engine, run_request
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline

# The value of `quantization`, and whether activations are quantized as on a GPU with fp8 tensor cores.
_VARIANTS = {"int8": ("int8", False), "fp8, weights only": ("fp8", False), "fp8, tensor cores": ("fp8", True)}
_RANDOM_FAMILIES = ("sdxl", "sd3", "flux", "qwen_image", "z_image")


def measure_image_errors(source: str, defaults: dict, **fields) -> list[str]:
    """Return the fraction of weights that is quantized, and each variant's median and largest RMSE over images."""

    def generate(quantization: str, quantizes_activations: bool) -> tuple[np.ndarray, int]:
        model = load_model(ModelSpec(source, quantization=quantization, defaults=defaults))
        if quantizes_activations:
            enable_fp8_matmul(model.network)
        layers = [layer for layer in model.network.modules() if isinstance(layer, QuantizedLayer)]
        count = sum(layer.weight_data.numel() for layer in layers) or sum(map(torch.numel, model.network.parameters()))
        return run_request(create_fixed_profile_engine(model), seed=0, **fields).astype(float), count

    expected, parameter_count = generate("none", False)
    cells = []
    for variant in _VARIANTS.values():
        pixels, quantized_count = generate(*variant)
        errors = np.sqrt(((pixels - expected) ** 2).mean(axis=(1, 2, 3)))
        cells.append(f"{np.median(errors):.2f} ({errors.max():.2f})")
    return [f"{quantized_count / parameter_count:.0%}", *cells]


def print_image_errors(image_count: int) -> None:
    errors = measure_image_errors(DEFAULT_MODEL, {}, n=image_count, sampler="dpmpp_2m", steps=10)
    rows = [(DEFAULT_MODEL, *errors)]
    for family in _RANDOM_FAMILIES:
        with tempfile.TemporaryDirectory() as directory:
            save_pipeline(FAMILY_FACTORIES[family], Path(directory))
            errors = measure_image_errors(directory, {"width": 16, "height": 16}, n=4, prompt="a red fox", steps=10)
        rows.append((f"{family}, tiny and random", *errors))
    print_table(("Model", "Weights quantized", *_VARIANTS), rows)


@torch.no_grad()
def print_gpu_steps() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        original = diffusers.FluxTransformer2DModel(num_layers=3, num_single_layers=5).bfloat16().eval()
        shapes = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096)}
        shapes |= {"pooled_projections": (1, 768), "timestep": (1,), "img_ids": (4096, 3), "txt_ids": (512, 3)}
        inputs = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    expected, rows = original(**inputs).sample.float(), []
    torch._dynamo.config.recompile_limit = 64
    for name, (quantization, quantizes_activations) in ({"bf16": ("none", False)} | _VARIANTS).items():
        if quantizes_activations and not has_fp8_tensor_cores("cuda"):
            continue
        lazy = LazyModule(copy.deepcopy(original), {})
        network = materialize_module(lazy, Storage(torch.bfloat16, quantization), lambda _: "cuda")
        if quantizes_activations:
            enable_fp8_matmul(network)
        eager_output, eager_milliseconds = _measure_step(network, inputs)
        for blocks in (network.transformer_blocks, network.single_transformer_blocks):
            for index, block in enumerate(blocks):
                blocks[index] = CompiledBlock(block)
        output, milliseconds = _measure_step(network, inputs)
        errors = (float((output - other).norm() / other.norm()) for other in (expected, eager_output))
        rows.append((name, f"{eager_milliseconds:.1f}", f"{milliseconds:.1f}", *(f"{error:.1%}" for error in errors)))
    print_table(("Weights", "Eager, ms", "Compiled, ms", "Error against bf16", "Compiled against eager"), rows)


def _measure_step(network: torch.nn.Module, inputs: dict) -> tuple[torch.Tensor, float]:
    seconds = []
    for _ in range(7):
        start_time = time.perf_counter()
        output = network(**inputs).sample
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return output.float(), 1000 * statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--images", type=int, default=16, help="of the default model")
    options = parser.parse_args()
    if options.gpu:
        print_gpu_steps()
    else:
        print_image_errors(options.images)


if __name__ == "__main__":
    main()
