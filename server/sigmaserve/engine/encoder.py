"""Converts a request's prompts, source image and sampler table into the tensors that its steps read."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sigmaserve.engine.step_inputs import StepTemplates, get_step_templates
from sigmaserve.protocol import EngineRequest
from sigmaserve.runners.base import Device
from sigmaserve.runners.controlnet import LoadedControlNet, convert_errors
from sigmaserve.runners.lora import Adapter, LoadedLoras
from sigmaserve_models.info import ControlInput
from sigmaserve_models.model import (
    Condition,
    Embeddings,
    InitLatents,
    Model,
    Shape,
    make_example_inputs,
    pixels_to_tensor,
)
from sigmaserve_models.modules.controlnet import ControlNet, ControlNetError
from sigmaserve_models.modules.lora_hooks import apply_deltas
from sigmaserve_models.sampling.step import Network


class BatchKey(NamedTuple):
    """Samples with equal keys can share a forward pass."""

    model: str
    state_shape: tuple[int, ...]
    condition_shapes: tuple[tuple[int, ...], ...]
    has_controls: bool = False
    prefill_bytes: int = 0  # It grows with the tokens that a step attends to, and so with its duration.
    has_step_cache: bool = False


class EncodedControl(NamedTuple):
    settings: ControlInput
    module: ControlNet
    condition: Condition  # The embedding of the control map, on the device.
    network: Future[Network]  # Pending while the request's shape compiles.


class EncodedInputs(NamedTuple):
    batch_key: BatchKey
    embeddings: list[Embeddings]  # One for each image.
    init_latents: InitLatents | None
    templates: StepTemplates
    preview_decoder: Callable[[Tensor], Tensor] | None  # None if previews are not requested or not allowed.
    adapter: Adapter | None  # The request's LoRAs for the denoiser.
    controls: tuple[EncodedControl, ...] = ()

    def is_compiled(self) -> bool:
        """Return whether every ControlNet can run. Raise if the compilation of one has failed."""
        for control in self.controls:
            if not control.network.done():
                return False
            with convert_errors(control.settings.name):
                control.network.result()
        return True


def encode_request(
    request: EngineRequest,
    model: Model,
    device: Device,
    loras: LoadedLoras | None = None,
    controlnets: Sequence[LoadedControlNet] = (),
) -> EncodedInputs:
    """Run the text encoders and the VAE encoder. This may be called on a background thread."""
    device.set_current()
    info, image_inputs = model.info, request.image_inputs
    text_tensors = loras.text_encoder_tensors if loras else {}
    unique = {id(each): each for each in request.conditionings}  # Equal ones are one object, and hashing is slower.
    if loras and not text_tensors:  # LoRAs that change no text encoder share the cached embeddings of the base model.
        unique = {key: replace(each, loras=()) for key, each in unique.items()}
    with apply_deltas(text_tensors) if text_tensors else nullcontext():
        encoded = {key: model.encode_conditioning(each, image_inputs) for key, each in unique.items()}
    embeddings = [encoded[id(conditioning)] for conditioning in request.conditionings]
    condition_shapes = tuple(tensor.shape for tensor in embeddings[0].conditional.values())
    shape, prefill = info.get_state_shape(image_inputs.width, image_inputs.height), embeddings[0].prefill
    controls = tuple(
        _encode_control(settings, controlnet, model, device, shape, embeddings[0].conditional)
        for settings, controlnet in zip(image_inputs.controls, controlnets, strict=True)
    )
    prefill_bytes, has_step_cache = prefill.byte_count if prefill else 0, bool(request.conditionings[0].step_cache)
    return EncodedInputs(
        BatchKey(request.model, shape, condition_shapes, bool(controls), prefill_bytes, has_step_cache),
        embeddings,
        model.prepare_init_latents(image_inputs),
        get_step_templates(request, info),
        model.get_preview_decoder() if request.previews and not info.has_safety_checker else None,
        loras.adapter if loras else None,
        controls,
    )


def _encode_control(
    settings: ControlInput,
    controlnet: LoadedControlNet,
    model: Model,
    device: Device,
    shape: Shape,
    example_condition: Condition,
) -> EncodedControl:
    module, mode = controlnet.module, settings.mode
    if module.mode_count and mode not in range(module.mode_count):
        value = "no mode" if mode is None else f"mode={mode}"
        raise ControlNetError(settings.name, f"got {value}; a Union needs a mode from 0 to {module.mode_count - 1}")
    if not module.mode_count and mode is not None:
        raise ControlNetError(settings.name, f"got mode={mode}, but it is not a Union ControlNet; remove mode")
    condition = module.encode(device.upload(pixels_to_tensor(settings.image)), mode, model.encode_image)
    make_inputs = partial(make_example_inputs, model, shape, module.select_inputs(example_condition) | condition, 1)
    return EncodedControl(settings, module, condition, controlnet.prepare(make_inputs))
