"""The modifiers that LoRAs add to the weights hash.

Stored manifests and plans name a model by a hash of its files. Without a modifier, that hash stands for the merge that
diffusers 0.44 computes. Where ours gives other images, it must have another hash, or a resumed run would mix the two.
"""

import math
import re
import statistics
from collections.abc import Iterator, Sequence

from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.header import Adapter
from sigmaserve_models.loader.lora.peft_config import find_config_file

# The adapters of a kohya FLUX file that diffusers keeps.
_KEPT_FLUX_KEY = re.compile(
    r"(lora_unet_|diffusion_model\.)(double|single)_blocks|lora_transformer_"
    r"|(lora_te1?_|text_encoders\.clip_l\.transformer\.)text_model.encoder"
)
_UNET_ATTENTION_KEY = re.compile(r"lora_unet_.*_attn[12]_to_")
_FLUX_OUTPUT_KEY = re.compile(r".*\.proj_out\.")
_DROPPED_Z_IMAGE_KEY = re.compile(r"lora_unet_(x_embedder|final_layer)")


def get_hash_modifiers(loras: Sequence[tuple[LoraFile, float]], has_avoided_rounding: bool) -> list[str]:
    """Return the modifiers for `loras`, each a file and its scale."""
    modifiers = ["unmerged lora"] if has_avoided_rounding else []
    for position, (file, scale) in enumerate(loras):
        # The hash of the file does not cover a config beside it.
        config_scales = [adapter.config_scale for adapter in file.header.adapters if find_config_file(file.path)]
        if scale and set(config_scales) - {1}:
            modifiers.append(f"lora {position} with scales {config_scales}")
        if scale and _differs_from_diffusers(file, is_first_at_full_scale=(position, scale) == (0, 1)):
            modifiers.append(f"exact lora {position}")
    return modifiers


def _differs_from_diffusers(file: LoraFile, *, is_first_at_full_scale: bool) -> bool:
    """The result is arbitrary for a file that diffusers cannot load, since no stored hash names one."""
    adapters = file.header.adapters
    # PEFT scales a DoRA before it normalizes, and normalizes the weights that earlier LoRAs left.
    if not is_first_at_full_scale and any(adapter.magnitude_role for adapter in adapters):
        return True
    wrong_adapters = [adapter for adapter in adapters if adapter.algorithm != "LoRA"]
    class_names = file.index.class_names.values()
    if "UNet2DConditionModel" in class_names:
        wrong_adapters += _find_wrong_alphas(file, _UNET_ATTENTION_KEY)
    elif "FluxTransformer2DModel" in class_names:
        wrong_adapters += _find_wrong_flux_adapters(file)
    elif "ZImageTransformer2DModel" in class_names:
        wrong_adapters += [adapter for adapter in adapters if _DROPPED_Z_IMAGE_KEY.match(adapter.key)]
    # Extraction tools write zeros for the layers that did not change.
    keys = [adapter.keys.get("up", adapter.key) for adapter in wrong_adapters]
    keys += [adapter.keys["diff_b"] for adapter in adapters if "diff_b" in adapter.keys]
    return any(file.read_tensor(key).any() for key in keys)


def _find_wrong_flux_adapters(file: LoraFile) -> list[Adapter]:
    adapters = [adapter for adapter in file.header.adapters if adapter.algorithm == "LoRA"]
    if not any(adapter.keys["down"].endswith(".lora_down.weight") for adapter in adapters):
        # The alpha of the last layer, proj_out, also goes to the blocks' layers of that name.
        has_last_layer = any(adapter.layer == "proj_out" for adapter in adapters)
        return list(_find_wrong_alphas(file, _FLUX_OUTPUT_KEY if has_last_layer else None))
    if any(adapter.key.startswith("transformer.") for adapter in adapters):  # diffusers ignores these alphas.
        return [adapter for adapter in adapters if not math.isclose(file.read_scale(adapter), 1)]
    return [adapter for adapter in adapters if not _KEPT_FLUX_KEY.match(adapter.key)]


def _find_wrong_alphas(file: LoraFile, affected_keys: re.Pattern[str] | None) -> Iterator[Adapter]:
    """diffusers gives a component's most common alpha to `affected_keys`, and to layers that have none."""
    for component in {adapter.component for adapter in file.header.adapters}:
        adapters = [adapter for adapter in file.header.adapters if adapter.component == component]
        alphas = {
            adapter.key: file.read_tensor(key).item() for adapter in adapters if (key := adapter.keys.get("alpha"))
        }
        common_alphas = set(statistics.multimode(alphas.values()))
        for adapter in adapters:
            alpha = alphas.get(adapter.key, adapter.delta_shape and adapter.delta_shape.rank)
            is_affected = adapter.key not in alphas or (affected_keys and affected_keys.match(adapter.key))
            if is_affected and common_alphas - {alpha}:
                yield adapter
