"""First-block caching, as in ParaAttention and diffusers' `FirstBlockCache`, for any transformer denoiser.

With h0 and h1 the tokens of x before and after the first block, and hN those after the last one, the head residual is
h1 − h0 and the tail residual is hN − h1. A step whose head residual has hardly changed reuses the last tail residual.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

TAIL_RESIDUAL = "tail_residual"  # The name of the network's input.

# diffusers' names for the lists of blocks, in execution order, and for the layer that takes hN.
_BLOCK_LISTS = ("transformer_blocks", "single_transformer_blocks", "layers")
_OUTPUT_LAYERS = ("norm_out", "final_layer", "all_final_layer")


def supports_step_cache(denoiser: nn.Module) -> bool:
    return all(any(hasattr(denoiser, name) for name in names) for names in (_BLOCK_LISTS, _OUTPUT_LAYERS))


def run_with_cache(run: Callable[[], Tensor], denoiser: Any, tail_residual: Tensor, has_leading_text: bool) -> Tensor:
    """Call `run`, which calls `denoiser`'s layers. No other thread may call those meanwhile.

    Args:
        tail_residual: [batch, tokens · width] replaces the later blocks. With [batch, 0] they run.
        has_leading_text: Whether the tokens of x end the blocks' sequence. Otherwise they start it.

    Returns:
        [batch, elements]: the output, the head residual and, if the later blocks ran, the tail residual.
    """

    def select_tokens(state: Tensor) -> Tensor:
        element_count = states[2][0].numel()
        return state.flatten(1)[:, -element_count:] if has_leading_text else state.flatten(1)[:, :element_count]

    def add_tail(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (select_tokens(states[1]) + tail_residual).view(arguments[0].shape), *arguments[1:]

    with contextlib.ExitStack() as stack:
        states = stack.enter_context(record_states(denoiser))
        if is_reused := tail_residual.shape[1] > 0:
            stack.enter_context(_remove_later_blocks(denoiser))
            stack.enter_context(_get_output_layer(denoiser).register_forward_pre_hook(add_tail))
        output = run()
    h0, h1, h_last = map(select_tokens, states)
    return torch.cat([output.flatten(1), h1 - h0, *([] if is_reused else [h_last - h1])], dim=1)


@contextlib.contextmanager
def record_states(denoiser: Any) -> Iterator[list[Tensor]]:
    """Yield a list that one call fills with h0, h1 and hN: [batch, tokens, width]. h0 and h1 have further tokens."""
    states: list[Tensor] = []

    def record_block(_: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor], output: Any) -> None:
        h0 = arguments[0] if arguments else keywords["hidden_states"]
        # A block with two streams returns the text first.
        candidates = reversed(output) if isinstance(output, tuple) else [output]
        states.extend([h0, next(each for each in candidates if each.shape == h0.shape)])

    first_block = getattr(denoiser, _get_block_lists(denoiser)[0])[0]
    with (
        first_block.register_forward_hook(record_block, with_kwargs=True),
        _get_output_layer(denoiser).register_forward_pre_hook(lambda _, arguments: states.append(arguments[0])),
    ):
        yield states


@contextlib.contextmanager
def _remove_later_blocks(denoiser: Any) -> Iterator[None]:
    originals = {name: getattr(denoiser, name) for name in _get_block_lists(denoiser)}
    try:
        for index, (name, blocks) in enumerate(originals.items()):
            denoiser._modules[name] = nn.ModuleList([] if index else [blocks[0]])
        yield
    finally:
        denoiser._modules.update(originals)


def _get_block_lists(denoiser: nn.Module) -> list[str]:
    return [name for name in _BLOCK_LISTS if hasattr(denoiser, name)]


def _get_output_layer(denoiser: nn.Module) -> nn.Module:
    layer: nn.Module = next(getattr(denoiser, name) for name in _OUTPUT_LAYERS if hasattr(denoiser, name))
    return next(layer.children()) if isinstance(layer, nn.ModuleDict) else layer  # Z-Image's is keyed by patch size.
