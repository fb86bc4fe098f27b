"""`LoraFile`: a LoRA matched to a model's layers, from which each layer's delta is read on demand."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sigmaserve_models.loader.lora.algorithms import compute_dora_gain, create_term
from sigmaserve_models.loader.lora.header import Adapter, LoraError, read_lora_header
from sigmaserve_models.loader.lora.names import LayerId, LayerIndex, Target
from sigmaserve_models.loader.lora.summary import guess_family
from sigmaserve_models.modules.lora_delta import Dense, LayerDelta, Term

WeightReader = Callable[[LayerId], Tensor]


class LoraFile:
    """The constructor reads only the header, and raises `LoraError` unless every tensor fits the model."""

    def __init__(self, path: Path, index: LayerIndex, label: str | None = None) -> None:
        self.path, self.index = path, index
        self._label = label or str(path)
        self.header = read_lora_header(path, self._label)
        self.skipped_keys = list(self.header.skipped_keys)
        # A layer has several adapters if the file names it in several layouts.
        self.layers: dict[LayerId, list[tuple[Adapter, Target]]] = {}
        self._dora_gains: dict[str, Tensor] = {}  # The layers of a fused projection share one.
        for adapter in self.header.adapters:
            if not (target := self._find_target(adapter)):
                self.skipped_keys += adapter.keys.values()
                continue
            self._check_shapes(adapter, target)
            for layer_id in target.layers:
                self.layers.setdefault(layer_id, []).append((adapter, target))

    def get_rank(self, layer_id: LayerId) -> int:
        """Return the maximum rank of the layer's `LayerDelta.to_factors`, from the header."""
        rows, *column_sizes = self.index.layers[layer_id].weight_shape
        full_rank = min(rows, math.prod(column_sizes))
        shapes = [adapter.delta_shape for adapter, _ in self.layers[layer_id] if adapter.delta_shape]
        return min(full_rank, sum(shape.factor_rank or full_rank for shape in shapes))

    def count_elements(self, layer_id: LayerId) -> int:
        """Return how many values a `LoraLayer` holds for the layer's delta, at most, from the header."""
        kind, (rows, *column_sizes), _ = self.index.layers[layer_id]
        columns, adapters = math.prod(column_sizes), [adapter for adapter, _ in self.layers[layer_id]]
        vector_size = 4 * rows + columns  # The bias, DoRA's gains and LoKr's row indices.
        if kind == "linear" and all(adapter.algorithm == "LoKr" and not adapter.magnitude_role for adapter in adapters):
            return vector_size + sum(adapter.delta_shape.kronecker_size for adapter in adapters if adapter.delta_shape)
        return vector_size + min(rows * columns, self.get_rank(layer_id) * (rows + columns))

    def read_deltas(self, read_weight: WeightReader) -> Iterator[tuple[LayerId, LayerDelta]]:
        """Yield the delta of each layer. `read_weight` returns a base weight, which DoRA and replacements need."""
        for layer_id in self.layers:
            yield layer_id, self.read_delta(layer_id, read_weight)

    def read_delta(self, layer_id: LayerId, read_weight: WeightReader) -> LayerDelta:
        deltas: list[LayerDelta] = []
        for adapter, target in self.layers[layer_id]:
            delta = self._read_fused_delta(adapter, target, read_weight)
            if target != Target((layer_id,)):
                delta = delta.select_rows(self._get_rows(layer_id, target))
            # A file that is meant for several programs has a fused projection and a copy of each of its blocks.
            if not any(map(delta.is_close, deltas)):
                deltas.append(delta)
        return functools.reduce(LayerDelta.add, deltas)

    def read_tensor(self, key: str) -> Tensor:
        """Return one tensor in fp32."""
        try:
            tensor: Tensor = self._file.get_tensor(key).float()  # type: ignore[no-untyped-call]
        except (SafetensorError, OSError):
            raise LoraError(self._label, f"changed or became unreadable before {key!r} was read") from None
        if not math.isfinite(tensor.sum()):
            raise LoraError(self._label, f"has NaN or infinite values in {key!r}")
        return tensor

    def read_scale(self, adapter: Adapter) -> float:
        """Return the multiplier of the adapter's product. A full matrix has no rank, and ignores its alpha."""
        rank, scale = adapter.delta_shape and adapter.delta_shape.rank, adapter.config_scale
        if rank and "alpha" in adapter.keys:
            scale = self.read_tensor(adapter.keys["alpha"]).item() / rank
        return scale * self.read_tensor(adapter.keys["scalar"]).item() if "scalar" in adapter.keys else scale

    @functools.cached_property
    def _file(self) -> safe_open:
        return safe_open(self.path, "pt", backend="pread")  # A mapped file would crash the process if truncated.

    def _read_fused_delta(self, adapter: Adapter, target: Target, read_weight: WeightReader) -> LayerDelta:
        """Return the delta of the whole target, with its rows in the file's order."""

        def read_fused_weight() -> Tensor:
            weight = torch.cat([read_weight(layer_id).to("cpu", torch.float32) for layer_id in target.layers])
            return weight.roll(len(weight) // 2, 0) if target.is_swapped else weight

        tensors = {role: self.read_tensor(key) for role, key in adapter.keys.items()}
        scale, shape = self.read_scale(adapter), self._get_shape(target)
        terms: tuple[Term, ...] = ()
        if adapter.algorithm == "replacement":
            terms = (Dense((tensors["replacement"].reshape(shape) - read_fused_weight()).view(shape[0], -1)),)
        elif adapter.delta_shape:
            terms = (create_term(adapter.algorithm, tensors).scale(scale),)
        biases = [
            tensors[role].flatten() * factor for role, factor in (("diff_b", 1), ("up_bias", scale)) if role in tensors
        ]
        delta = LayerDelta(shape, terms, bias=functools.reduce(torch.add, biases) if biases else None)
        if not (role := adapter.magnitude_role):
            return delta
        axis = int(adapter.has_input_magnitude)
        if adapter.key not in self._dora_gains:
            self._dora_gains[adapter.key] = compute_dora_gain(delta.apply(read_fused_weight()), tensors[role], axis)
        return delta.apply_gain(self._dora_gains[adapter.key], axis)

    def _get_shape(self, target: Target) -> tuple[int, ...]:
        shapes = [self.index.layers[layer_id].weight_shape for layer_id in target.layers]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def _get_rows(self, layer_id: LayerId, target: Target) -> Tensor:
        """Return the position in the target of each row of the layer."""
        row_counts = [self.index.layers[other].weight_shape[0] for other in target.layers]
        rows: Tensor = torch.arange(sum(row_counts)).split(row_counts)[target.layers.index(layer_id)]
        return rows.roll(len(rows) // 2) if target.is_swapped else rows

    def _find_target(self, adapter: Adapter) -> Target | None:
        """Return None for a layer that no image depends on."""
        if not (component := self.index.find_component(adapter.component)):
            raise self._create_mismatch_error(f"{adapter.key!r} is for {adapter.component}, which the model lacks")
        target = self.index.find_target(component, adapter.layer)
        if not target and not self.index.is_unused_layer(component, adapter.layer):
            class_name = self.index.class_names[component]
            raise self._create_mismatch_error(f"{adapter.key!r} names no layer of its {component} ({class_name})")
        return target

    def _check_shapes(self, adapter: Adapter, target: Target) -> None:
        shape, first_layer = self._get_shape(target), target.layers[0]
        subject = f"{first_layer.component}.{first_layer.name}" + (" and its fused layers" * (len(target.layers) > 1))
        expected = [shape[0], math.prod(shape[1:])]
        if adapter.delta_shape and (actual := list(adapter.delta_shape[:2])) != expected:
            raise self._create_mismatch_error(
                f"{adapter.key!r} changes a {actual} weight, but {subject} has {expected}"
            )
        for role in adapter.keys.keys() & {"diff_b", "up_bias", "dora_scale", "magnitude"}:
            key, size = adapter.keys[role], math.prod(adapter.shapes[role])
            axis = int(role == "dora_scale" and adapter.has_input_magnitude)
            if role == adapter.magnitude_role and len(shape) < 2:
                raise self._create_mismatch_error(f"{key!r} is a DoRA magnitude, but {subject} has no matrix")
            if size != shape[axis]:
                raise self._create_mismatch_error(f"{key!r} has {size} values, but {subject} needs {shape[axis]}")
            info = self.index.layers[first_layer]
            if role != adapter.magnitude_role and info.kind == "other" and not info.has_bias:
                raise self._create_mismatch_error(f"{key!r} changes a bias, but {subject} has none")

    def _create_mismatch_error(self, cause: str) -> LoraError:
        family = guess_family(self.header)
        hint = f"; the file seems to be for {family}" if family else ""
        return LoraError(self._label, f"does not fit this model: {cause}{hint}")
