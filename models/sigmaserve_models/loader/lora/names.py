"""`LayerIndex`: a model's layers, under every name that a LoRA may give them."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from torch import Tensor, nn

from sigmaserve_models.loader.lora.keys import DENOISER, flatten_name
from sigmaserve_models.loader.lora.layouts import SWAPPED, iterate_aliases
from sigmaserve_models.modules.lora import LoraLayer

# Whether a text encoder's layers have these prefixes depends on its class and on the version of transformers.
_TEXT_ENCODER_PREFIX = re.compile(r"^(text_model_|language_model_|model_)+")
_UNUSED_TEXT_ENCODER_LAYER = re.compile(r"visual_|vision_tower_|multi_modal_projector_|lm_head$|text_projection$")


class LayerId(NamedTuple):
    component: str
    name: str  # As in the component's `named_modules`.


class LayerInfo(NamedTuple):
    kind: Literal["linear", "conv", "other"]
    weight_shape: tuple[int, ...]
    has_bias: bool


class Target(NamedTuple):
    """The layers whose rows, concatenated, are one weight of a file's layout."""

    layers: tuple[LayerId, ...]
    is_swapped: bool = False  # Whether the two halves of the rows are in the other order.


class LayerIndex:
    """Keeps only names and shapes, so `modules` may be on the meta device."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.layers: dict[LayerId, LayerInfo] = {}
        self.class_names = {component: type(module).__name__ for component, module in modules.items()}
        self._components = {component: component for component in modules}
        self._targets: dict[tuple[str, str], Target] = {}
        self._unloaded_prefixes: dict[str, tuple[str, ...]] = {}
        for component, module in modules.items():
            unloaded = (name for name, child in module.named_modules() if isinstance(child, nn.Identity))
            self._unloaded_prefixes[component] = tuple(f"{_normalize_name(name)}_" for name in unloaded)
            self._add_component(component, module)
            if component in ("unet", "transformer"):
                self._components[DENOISER] = component
            elif self.class_names[component] == "T5EncoderModel":
                self._components["text_encoder_3"] = component

    def find_component(self, name: str) -> str | None:
        """Return the model's component for `Adapter.component`."""
        return self._components.get(name)

    def find_target(self, component: str, name: str) -> Target | None:
        return self._targets.get((component, _normalize_name(name)))

    def is_unused_layer(self, component: str, name: str) -> bool:
        """Return whether a text encoder that lacks this layer does so because generating an image never calls it."""
        name = _normalize_name(name)
        is_unused = _UNUSED_TEXT_ENCODER_LAYER.match(name) or f"{name}_".startswith(self._unloaded_prefixes[component])
        return component.startswith("text_encoder") and bool(is_unused)

    def _add_component(self, component: str, module: nn.Module) -> None:
        layers: dict[str, LayerId] = {}
        embeddings: dict[int, LayerId] = {}
        wrapped_names = {f"{name}.base": name for name, layer in module.named_modules() if isinstance(layer, LoraLayer)}
        for path, layer in module.named_modules():
            name = wrapped_names.get(path, path)
            if info := _get_layer_info(layer):
                layer_id = LayerId(component, name)
                # T5 has one table under two names.
                layers[name] = embeddings.setdefault(id(layer.weight), layer_id) if info.kind == "other" else layer_id
                self.layers[layers[name]] = info
                self._add_target(component, name, Target((layers[name],)))

        fused: dict[str, dict[str, LayerId]] = {}
        for alias, name in iterate_aliases(self.class_names[component], layers):
            fused_name, _, position = alias.partition("#")
            if position:
                fused.setdefault(fused_name, {})[position] = layers[name]
            # OneTrainer's OMI layout names a block of a fused projection by its position.
            target = Target((layers[name],), is_swapped=alias.endswith(SWAPPED))
            self._add_target(component, alias.removesuffix(SWAPPED).replace("#", "."), target)
        for name, blocks in fused.items():
            self._add_target(component, name, Target(tuple(blocks[position] for position in sorted(blocks))))

    def _add_target(self, component: str, name: str, target: Target) -> None:
        self._targets.setdefault((component, _normalize_name(name)), target)


def _normalize_name(name: str) -> str:
    return _TEXT_ENCODER_PREFIX.sub("", flatten_name(name))


def _get_layer_info(layer: nn.Module) -> LayerInfo | None:
    weight = layer._parameters.get("weight")
    if weight is None:
        return None
    shape = tuple(getattr(layer, "weight_shape", weight.shape))  # A quantized layer's `weight` is empty.
    has_bias = isinstance(getattr(layer, "bias", None), Tensor)
    if isinstance(layer, nn.Linear):
        return LayerInfo("linear", shape, has_bias)
    return LayerInfo("conv" if isinstance(layer, nn.Conv2d) and layer.groups == 1 else "other", shape, has_bias)
