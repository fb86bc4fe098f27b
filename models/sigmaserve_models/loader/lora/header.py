"""A LoRA's header: its tensors grouped into adapters, whose shapes are checked. This module does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from sigmaserve_models.loader.lora.keys import (
    flatten_name,
    get_unsupported_algorithm,
    is_bundled_embedding,
    is_lora,
    parse_key,
)
from sigmaserve_models.loader.lora.peft_config import PeftConfig, read_configs
from sigmaserve_models.spec import Lora
from sigmaserve_models.utils.errors import SetupError

# An adapter's algorithm is the first that has a role with one of these prefixes.
_ALGORITHM_ROLES = {
    "LoRA": ("down", "up", "mid"),
    "LoHa": ("hada_",),
    "LoKr": ("lokr_",),
    "embedding LoRA": ("embedding_",),
    "replacement": ("replacement",),
    "diff": ("diff",),
}
_FLOAT_DTYPES = ("F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64")
_OPTIONAL_ROLES = ("alpha", "scalar", "dora_scale", "magnitude", "up_bias", "diff_b")


class LoraError(SetupError):
    """A LoRA cannot be applied whole."""

    def __init__(self, label: str, cause: str) -> None:
        super().__init__(label, cause)

    def __str__(self) -> str:
        return "the LoRA {} {}".format(*self.args)


class DeltaShape(NamedTuple):
    """A weight delta as a matrix. A convolution's kernel is part of the columns."""

    rows: int
    columns: int
    rank: int | None = None  # What alpha is divided by.
    factor_rank: int | None = None  # Of the exact low-rank factors, if there are any.
    kronecker_size: int = 0  # The elements of a LoKr's two matrices.


@dataclass(frozen=True)
class Adapter:
    """The tensors that change one layer of the file's layout."""

    component: str
    layer: str
    algorithm: str
    keys: dict[str, str]  # By role.
    shapes: dict[str, list[int]]  # By role.
    delta_shape: DeltaShape | None  # None if only the bias changes.
    config_scale: float  # alpha / rank from PEFT's config, or 1. An alpha tensor overrides it.

    @property
    def key(self) -> str:
        """The key that errors name."""
        return next(key for role, key in self.keys.items() if role != "alpha")

    @property
    def parameter_names(self) -> list[str]:
        """The layer's parameters that change."""
        changes_bias = "diff_b" in self.keys or "up_bias" in self.keys
        return ["weight"] * bool(self.delta_shape) + ["bias"] * changes_bias

    @property
    def magnitude_role(self) -> str | None:
        return next((role for role in ("dora_scale", "magnitude") if role in self.keys), None)

    @property
    def has_input_magnitude(self) -> bool:
        """Whether DoRA has a magnitude for each input channel, as LyCORIS and OneTrainer can, or for each output."""
        shape = self.shapes.get("dora_scale", [])
        return len(shape) > 1 and shape[0] == 1 < shape[1]


@dataclass(frozen=True)
class LoraHeader:
    adapters: list[Adapter]
    skipped_keys: list[str]


def validate_lora(lora: Lora) -> None:
    """Check the path, the scale and the header, without a model."""
    path = Path(lora.file).expanduser()
    if path.suffix != ".safetensors" or not path.is_file():
        raise LoraError(lora.file, "is not a local .safetensors file")
    if not math.isfinite(lora.scale):
        raise LoraError(lora.file, f"has scale={lora.scale}, which must be finite")
    read_lora_header(path, lora.file)


def read_lora_header(path: Path, label: str | None = None) -> LoraHeader:
    """Account for every tensor, or raise `LoraError`. `label` replaces the path in errors."""
    label = label or str(path)
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            shapes = {key: tensor.get_shape() for key, tensor in slices.items()}
            dtypes = {key: tensor.get_dtype() for key, tensor in slices.items()}
    except SafetensorError as error:
        raise LoraError(label, f"is truncated or not a safetensors file ({error})") from None
    except OSError as error:
        raise LoraError(label, f"cannot be read ({error.strerror or type(error).__name__})") from None
    if not is_lora(shapes):
        raise LoraError(label, f"is not an adapter: most of its {len(shapes)} tensors have no LoRA or LyCORIS name")
    try:
        configs = read_configs(path, metadata)
    except (ValueError, RecursionError) as error:
        raise LoraError(label, f"has an invalid PEFT config ({error})") from None

    skipped_keys = list(filter(is_bundled_embedding, shapes))
    try:
        groups = _group_keys({key: dtype for key, dtype in dtypes.items() if not is_bundled_embedding(key)})
        adapters = [_create_adapter(*group, shapes, configs) for group in groups]
    except ValueError as error:
        raise LoraError(label, str(error)) from None
    return LoraHeader(adapters, skipped_keys)


def _group_keys(dtypes: Mapping[str, str]) -> list[tuple[str, str, dict[str, str]]]:
    """Return the component, the layer and the keys by role of each adapter."""
    for key in dtypes:
        if algorithm := get_unsupported_algorithm(key):
            raise ValueError(f"has the {algorithm} tensor {key!r}; only LoRA, DoRA, LoHa and LoKr are supported")
    groups: dict[tuple[str, str], tuple[str, str, dict[str, str]]] = {}
    for key, dtype in dtypes.items():
        if not (parsed := parse_key(key)):
            if key.endswith(".bias"):
                raise ValueError(f"replaces the bias {key!r}; only a change to a bias, `diff_b`, is supported")
            raise ValueError(f"has the tensor {key!r}, whose suffix belongs to no supported algorithm")
        component, layer, role = parsed
        if dtype not in _FLOAT_DTYPES and not (role == "alpha" and dtype.startswith("I")):
            raise ValueError(f"stores {key!r} as {dtype}, which is not a supported floating-point type")
        _, _, keys = groups.setdefault((component, flatten_name(layer)), (component, layer, {}))
        if keys.setdefault(role, key) != key:
            raise ValueError(f"has both {keys[role]!r} and {key!r}, which name the same tensor")
    return list(groups.values())


def _create_adapter(
    component: str, layer: str, keys: dict[str, str], shapes: Mapping[str, list[int]], configs: Mapping[str, PeftConfig]
) -> Adapter:
    algorithms = (name for name, roles in _ALGORITHM_ROLES.items() if any(role.startswith(roles) for role in keys))
    if not (algorithm := next(algorithms, None)):
        raise ValueError(f"has {min(keys.values())!r}, but no factors for that layer")
    reader = _ShapeReader(keys, shapes)
    delta_shape = reader.get_delta_shape(algorithm)
    if unused_roles := keys.keys() - reader.used_roles - {*_OPTIONAL_ROLES}:
        raise ValueError(f"has {keys[min(unused_roles)]!r}, which is no part of that layer's {algorithm}")
    if {"dora_scale", "magnitude"} <= keys.keys():
        raise ValueError(f"has both {keys['dora_scale']!r} and {keys['magnitude']!r}, which name the same tensor")
    if not delta_shape and (role := min(keys.keys() & {"dora_scale", "magnitude"}, default=None)):
        raise ValueError(f"has {keys[role]!r}, but no factors for that layer")
    for key in (keys[role] for role in ("alpha", "scalar") if role in keys):
        if math.prod(shapes[key]) != 1:
            raise ValueError(f"has {key!r} with shape {shapes[key]}, which must be one number")
    if not (delta_shape and delta_shape.rank):  # A full matrix ignores its alpha, which often overflows fp16.
        keys = {role: key for role, key in keys.items() if role != "alpha"}

    config = configs.get(component, configs.get(""))
    has_scale = algorithm not in ("diff", "replacement")
    scale = config.get_scale(layer, delta_shape.rank) if config and delta_shape and has_scale else 1.0
    return Adapter(
        component, layer, algorithm, keys, {role: shapes[key] for role, key in keys.items()}, delta_shape, scale
    )


class _ShapeReader:
    """Derives the shape of an adapter's delta from those of its tensors, and records which roles that used."""

    def __init__(self, keys: Mapping[str, str], shapes: Mapping[str, list[int]]) -> None:
        self._keys, self._shapes = keys, shapes
        self.used_roles: set[str] = set()

    def get_delta_shape(self, algorithm: str) -> DeltaShape | None:
        match algorithm:
            case "LoRA":
                return self._get_product_shape("up", "down", "mid")
            case "embedding LoRA":
                columns, rows, rank, *_ = self._get_product_shape("embedding_B", "embedding_A", "")
                return DeltaShape(rows, columns, rank, rank)
            case "LoHa":
                first, second = (self._get_product_shape(f"hada_w{i}_a", f"hada_w{i}_b", f"hada_t{i}") for i in "12")
                self._check_fit(first[:2] == second[:2], "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
                return first._replace(factor_rank=(first.rank or 0) * (second.rank or 0))
            case "LoKr":
                left, right = self._get_kronecker_shape(1), self._get_kronecker_shape(2)
                return DeltaShape(
                    rows=left.rows * right.rows,
                    columns=left.columns * right.columns,
                    rank=right.rank or left.rank,
                    factor_rank=right.rank and left.rows * right.rank,
                    kronecker_size=left.rows * left.columns + right.rows * right.columns,
                )
        return self._get_matrix_shape(algorithm) if algorithm in self._keys else None

    def _get_kronecker_shape(self, index: int) -> DeltaShape:
        role = f"lokr_w{index}"
        if role in self._keys:
            return self._get_matrix_shape(role)
        return self._get_product_shape(f"{role}_a", f"{role}_b", f"lokr_t{index}")

    def _get_product_shape(self, up_role: str, down_role: str, core_role: str) -> DeltaShape:
        """Return the shape of up @ down, with a Tucker core between them if the file has one."""
        (rows, up_rank, *_), (rank, columns, *_) = self._get_matrix_shape(up_role), self._get_matrix_shape(down_role)
        if core_role not in self._keys:
            self._check_fit(up_rank == rank, up_role, down_role)
            return DeltaShape(rows, columns, rank, rank)
        if core_role != "mid":  # LoHa and LoKr store this factor transposed.
            rows, up_rank = up_rank, rows
        self._get_matrix_shape(core_role)
        core_shape = self._shapes[self._keys[core_role]]
        self._check_fit(core_shape[:2] == [up_rank, rank] and up_rank == rank, up_role, core_role, down_role)
        return DeltaShape(rows, columns * math.prod(core_shape[2:]), rank, rank)

    def _get_matrix_shape(self, role: str) -> DeltaShape:
        if role not in self._keys:
            sibling = next(key for other, key in self._keys.items() if other != "alpha")
            raise ValueError(f"has {sibling!r}, but not that layer's `{role}` tensor")
        shape = self._shapes[self._keys[role]]
        if not shape or 0 in shape:
            raise ValueError(f"has {self._keys[role]!r} with shape {shape}, which is not a matrix")
        self.used_roles.add(role)
        return DeltaShape(shape[0], math.prod(shape[1:]))

    def _check_fit(self, fits: bool, *roles: str) -> None:
        if not fits:
            tensors = ", ".join(f"{self._keys[role]!r} is {self._shapes[self._keys[role]]}" for role in roles)
            raise ValueError(f"has factors that cannot be multiplied: {tensors}")
