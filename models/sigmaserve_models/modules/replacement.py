"""Replaces submodules with optimized equivalents, keeping every parameter's name and value."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class ReplacementModule(nn.Module):
    """Base class of modules that take the position of `original` in its parent.

    The replacement shares the original's submodules, parameters, buffers, hooks and attributes. The `state_dict`
    therefore does not change, and a parent can still read attributes such as `block.norm1`.
    """

    __getattr__: Callable[..., Any]  # For type checkers: the original determines the attributes.
    _original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        # The base classes' constructors are skipped, because they would allocate new weights.
        vars(self).update(vars(original), _original=original)


def replace_modules(root: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Set each descendant of `root` to `replace(descendant)`, children before their parents."""
    for name, child in list(root.named_children()):
        replace_modules(child, replace)
        if (replacement := replace(child)) is not child:
            root.add_module(name, replacement)


def get_original(module: nn.Module) -> nn.Module:
    return get_original(module._original) if isinstance(module, ReplacementModule) else module


@contextlib.contextmanager
def use_original_modules(root: nn.Module) -> Iterator[None]:
    """Undo the replacements in `root` until the block exits. No other thread may call `root` meanwhile."""
    replacements = [
        (parent._modules, name, child)
        for parent in root.modules()
        for name, child in parent._modules.items()
        if isinstance(child, ReplacementModule)
    ]
    try:
        for children, name, child in replacements:
            children[name] = get_original(child)
        yield
    finally:
        for children, name, child in replacements:
            children[name] = child


@contextlib.contextmanager
def restore_modules_on_error(*roots: nn.Module) -> Iterator[None]:
    """If the block raises, undo its replacements in `roots` and drop the buffers that it added. No weight is copied."""
    modules = [module for root in roots for module in root.modules()]
    tables: list[dict[str, Any]] = [table for module in modules for table in (module._modules, module._buffers)]
    snapshots = [table.copy() for table in tables]
    try:
        yield
    except Exception:
        for table, snapshot in zip(tables, snapshots, strict=True):
            table.clear()
            table.update(snapshot)
        raise
