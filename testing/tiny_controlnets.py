"""ControlNets with random weights that fit a pipeline of any size."""

import inspect

import diffusers
import torch

_ATTENTION_GAIN = 20


def make_controlnet(pipeline, seed=0, output_gain=3, **config):
    """`num_control_type` for SDXL, or `num_mode` for FLUX.1, makes a Union ControlNet.

    Without `output_gain`, random residuals would barely change the image.
    """
    if "unet" in pipeline.components:
        width, level_count = pipeline.unet.config.block_out_channels[0], len(pipeline.vae.config.block_out_channels)
        model_class = diffusers.ControlNetUnionModel if "num_control_type" in config else diffusers.ControlNetModel
        defaults = dict(pipeline.unet.config, in_channels=4, num_trans_channel=width, num_proj_channel=width)
        defaults["conditioning_embedding_out_channels"] = (16, 32, 96, 256)[:level_count]
    else:
        model_class, defaults = diffusers.FluxControlNetModel, dict(pipeline.transformer.config)
    parameters = inspect.signature(model_class.__init__).parameters
    torch.manual_seed(seed)
    controlnet = model_class(**{key: value for key, value in defaults.items() if key in parameters} | config)
    for name, layer in controlnet.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            if not layer.weight.any():  # Training starts with zeros in the outputs.
                layer.reset_parameters()
            if name.startswith(("controlnet_", "input_hint_block")):
                layer.weight.data *= output_gain
        elif name.endswith("norm_added_k"):  # Otherwise the token of a Union's mode is one of 513 equal ones.
            layer.weight.data *= _ATTENTION_GAIN
    return controlnet.eval().requires_grad_(False)


def save_controlnet(pipeline, directory, seed=0, **config):
    controlnet = make_controlnet(pipeline, seed, **config)
    controlnet.save_pretrained(directory)
    return controlnet
