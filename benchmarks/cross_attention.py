"""What a UNet's step would save on the CPU if its cross-attention keys and values were computed once for a request.

Each kind of transformer block runs at full width in OpenVINO on one thread: as it is served, and with its keys and
values as inputs that are gathered from slots, as the engine gathers all conditioning. The projections are also timed
alone, which bounds the saving with less noise. Times are CPU times of one row.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from benchmarks.report import print_table
from sigmaserve.runners.openvino.conversion import convert_module
from sigmaserve.runners.openvino.module import CompileOptions, OpenVinoModule

TEXT_TOKENS = 77
PROJECTED_BLOCKS = 8  # So that the weights do not stay in the processor's cache.
# The text width, and each kind of block as (count, width, heads, tokens).
MODELS = {
    "SD 1.5": (768, [(5, 320, 8, 4096), (5, 640, 8, 1024), (5, 1280, 8, 256), (1, 1280, 8, 64)]),
    "SDXL": (2048, [(10, 640, 10, 4096), (60, 1280, 20, 1024)]),
}


class _Half(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, keys_values):
        return keys_values.chunk(2, dim=-1)[self.index]


class _Network(nn.Module):
    def __init__(self, width: int, heads: int, text_width: int, *, is_cached: bool) -> None:
        super().__init__()
        self.block = BasicTransformerBlock(width, heads, width // heads, cross_attention_dim=text_width)
        if is_cached:
            self.block.attn2.to_k, self.block.attn2.to_v = _Half(0), _Half(1)

    def forward(self, x, c_noise, text):
        return self.block(x, encoder_hidden_states=text)


class _Projections(nn.Module):
    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(text_width, width, bias=False) for _ in range(2 * PROJECTED_BLOCKS))

    def forward(self, text):
        return torch.stack([layer(text) for layer in self.layers])


def measure_projections(precision: str, width: int, text_width: int, repeats: int) -> float:
    """Return the milliseconds of one block's keys and values."""
    inputs = {"text": torch.randn(1, TEXT_TOKENS, text_width)}
    graph = convert_module(_Projections(width, text_width), inputs)
    call = partial(OpenVinoModule(graph, CompileOptions(precision, 1), inputs), **inputs)
    return statistics.median(measure_milliseconds(call) for _ in range(1 + repeats)) / PROJECTED_BLOCKS


def create_call(precision: str, width: int, heads: int, tokens: int, text_width: int, *, is_cached: bool):
    slots = torch.randn(2, TEXT_TOKENS, 2 * width if is_cached else text_width)
    network = _Network(width, heads, text_width, is_cached=is_cached).eval()
    graph = convert_module(network, {"x": torch.randn(2, 9, width), "c_noise": torch.zeros(2), "text": slots})
    inputs = {"x": torch.randn(1, tokens, width), "c_noise": torch.zeros(1)}
    module = OpenVinoModule(graph, CompileOptions(precision, 1), inputs)
    return lambda: module(**inputs, text=slots.index_select(0, torch.ones(1, dtype=torch.long)))


def measure_milliseconds(call) -> float:
    start_time = time.process_time()
    call()
    return 1000 * (time.process_time() - start_time)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--repeats", type=int, default=20)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for name, (text_width, blocks) in MODELS.items():
        total = projections = saving = variance = 0.0
        for count, *sizes in blocks:
            create = partial(create_call, options.precision, *sizes, text_width)
            calls = [create(is_cached=is_cached) for is_cached in (False, True)]
            pairs = [[measure_milliseconds(call) for call in calls] for _ in range(1 + options.repeats)][1:]
            differences = [served - cached for served, cached in pairs]
            total += count * statistics.median(served for served, _ in pairs)
            projections += count * measure_projections(options.precision, sizes[0], text_width, options.repeats)
            saving += count * statistics.median(differences)
            variance += count**2 * statistics.variance(differences) / options.repeats
        cache_bytes = sum(count * 2 * width for count, width, *_ in blocks) * TEXT_TOKENS * 4
        times = f"{total:.0f}", f"{projections:.1f}", f"{saving:.0f} ± {variance**0.5:.0f}"
        rows.append([name, *times, f"{cache_bytes / 1e6:.1f}"])
    print_table(["Model", "Transformer blocks, ms", "Projections, ms", "Saving, ms", "Cache of a row, MB"], rows)


if __name__ == "__main__":
    main()
