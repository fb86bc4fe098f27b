"""Tiny models with a set of ControlNets, requests that name them, and the pixels of diffusers' pipelines."""

import functools
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import diffusers
import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from sigmaserve_models.info import ControlInput, LoraReference
from sigmaserve_models.utils.file_hashes import hash_files
from testing.engines import create_fixed_profile_engine, load_small_model, make_request, run_to_completion
from testing.images import make_smooth_image
from testing.server import wait_until
from testing.tiny_controlnets import save_controlnet
from testing.tiny_pipelines import make_flux, make_sdxl, make_stable_diffusion, make_unet, save_pipeline
from tests.support.lora_files import LoraWriter, get_components, get_layouts

SIZE = {"width": 32, "height": 16}
STEPS = 4


def use_stride_8(pipeline):
    """Give `pipeline` a VAE with the published stride, which the original key layout and hint blocks assume."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL.from_config(pipeline.vae.config, **blocks, block_out_channels=[8] * 4)
    return type(pipeline)(**pipeline.components | {"vae": vae})


def _make_deep_flux(dev=True):
    pipeline = make_flux(dev)
    config = {key: value for key, value in pipeline.transformer.config.items() if not key.startswith("_")}
    pipeline.register_modules(transformer=diffusers.FluxTransformer2DModel(**config | {"num_layers": 3}))
    return pipeline


def _make_deep_stable_diffusion():
    """It has the twelve input blocks of the published UNet."""
    down, up = ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"], ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3
    unet = make_unet(down_block_types=down, up_block_types=up, block_out_channels=(8, 8, 16, 16), layers_per_block=2)
    pipeline = make_stable_diffusion()
    pipeline.register_modules(unet=unet)
    return use_stride_8(pipeline)


_PIPELINE_FACTORIES = {
    "stable_diffusion": make_stable_diffusion,
    "deep_stable_diffusion": _make_deep_stable_diffusion,
    "sdxl": make_sdxl,
    "sdxl_stride_8": lambda: use_stride_8(make_sdxl()),
    "flux": _make_deep_flux,
    "schnell_stride_8": lambda: use_stride_8(_make_deep_flux(dev=False)),
}
_CONTROLNET_CONFIGS = {
    "canny": {},
    "depth": {"seed": 1},
    "shuffle": {"global_pool_conditions": True},
    "bgr": {"controlnet_conditioning_channel_order": "bgr", "mid_block_type": "UNetMidBlock2D"},
    "small": {"down_block_types": ["DownBlock2D"] * 2, "transformer_layers_per_block": 0},
    "union": {"num_control_type": 6},
    "shallow": {"num_layers": 2, "num_single_layers": 0},
    "flux_union": {"num_layers": 2, "num_mode": 4},
    "hint": {"num_layers": 2, "guidance_embeds": True, "conditioning_embedding_channels": 4, "patch_size": 2},
}


def run_together(engine, requests):
    """Read and encode every request before the first step, so that they share batches. Return their results."""
    scheduled = engine._scheduler.requests
    for request in requests:
        engine.add_request(request)

    def is_ready():
        engine._loras.update(scheduled)
        engine._controlnets.update(scheduled)
        return all(future.done() for each in scheduled.values() for future in each.get_futures())

    wait_until(is_ready)
    results = run_to_completion(engine)
    return [results[request.id] for request in requests]


class Control(NamedTuple):
    name: str
    image_seed: int = 0
    scale: float = 1.0
    start: float = 0.0
    end: float = 1.0
    mode: int | None = None
    path: object = None  # The default is the case's ControlNet `name`.


class ControlNetCase:
    """One saved pipeline. Each ControlNet of `_CONTROLNET_CONFIGS` is saved on first use."""

    def __init__(self, family, root):
        self.root, self.directory, self._family = root, root / "model", family
        self.pipeline = save_pipeline(_PIPELINE_FACTORIES[family], self.directory)
        self.get_controlnet = functools.cache(
            lambda name: save_controlnet(self.pipeline, root / name, **_CONTROLNET_CONFIGS[name])
        )
        self._fields = {"prompt": "a fox", "seed": 3, "steps": STEPS}
        if "unet" in self.pipeline.components:
            self._fields |= {"sampler": "ddim", "schedule": "leading"}
        if family != "schnell_stride_8":
            self._fields["guidance"] = 3.5

    @functools.cached_property
    def engine(self):
        return create_fixed_profile_engine(load_small_model(self.directory), deterministic=True)

    @functools.cached_property
    def lora(self):
        lora = LoraWriter(get_components(self.pipeline)).create(get_layouts(self._family)["onetrainer"])
        return LoraReference("lora", "lora", lora.save(self.root, "lora"), 1.0)

    def make_control_input(self, control, width, height):
        name, image_seed, *settings, path = control
        if path is None:
            self.get_controlnet(name)
        sha256 = name if path else hash_files(sorted((self.root / name).iterdir()))
        pixels = np.asarray(make_smooth_image(width, height, image_seed))
        return ControlInput(name, sha256, str(path or self.root / name), pixels, *settings)

    def make_request(self, engine, controls=(), loras=(), **fields):
        request = make_request(engine, **self._fields | SIZE | fields)
        inputs = request.image_inputs
        controls = tuple(self.make_control_input(control, inputs.width, inputs.height) for control in controls)
        conditionings = tuple(replace(each, loras=tuple(loras)) for each in request.conditionings)
        return replace(request, image_inputs=replace(inputs, controls=controls), conditionings=conditionings)

    def run_batch(self, engine, batch):
        return run_together(engine, [self.make_request(engine, **options) for options in batch])

    def generate(self, controls, engine=None, **options):
        return self.run_batch(engine or self.engine, [{"controls": controls, **options}])[0]

    def generate_reference(self, controls, task="", size=SIZE, **options):
        """Run diffusers' ControlNet pipeline, or its "Img2Img" variant."""

        def get_values(values):
            return values[0] if len(controls) == 1 else list(values)

        names, seeds, scales, starts, ends, modes, _ = zip(*controls, strict=True)
        kind, controlnet = type(self.pipeline).__name__, get_values([self.get_controlnet(name) for name in names])
        variant = "ControlNet" + "Union" * (names[0] == "union") + task
        pipeline_class = getattr(diffusers, kind.replace("Pipeline", f"{variant}Pipeline"))
        pipeline = pipeline_class(**self.pipeline.components, controlnet=controlnet)
        pipeline.set_progress_bar_config(disable=True)
        image_name = "image" if variant == "ControlNet" and kind != "FluxPipeline" else "control_image"
        options |= {
            image_name: get_values([make_smooth_image(**size, seed=seed) for seed in seeds]),
            "controlnet_conditioning_scale": get_values(scales),
            "control_guidance_start": get_values(starts),
            "control_guidance_end": get_values(ends),
            **({} if modes[0] is None else {"control_mode": get_values(modes)}),
            **({"max_sequence_length": 256} if self._family == "schnell_stride_8" else {}),
        }
        options |= size | {"num_inference_steps": STEPS, "guidance_scale": 3.5, "output_type": "np"}
        # diffusers would sample the VAE's posterior, and so advance the generator of the initial noise.
        with mock.patch.object(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode()):
            images = pipeline(prompt="a fox", generator=torch.Generator().manual_seed(3), **options).images
        return (images * 255).round()
