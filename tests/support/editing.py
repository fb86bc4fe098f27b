"""Requests with reference images, for an engine and for the diffusers pipeline of the same checkpoint."""

from functools import cache, cached_property

import torch

from sigmaserve_models.loader.load import load_model
from sigmaserve_models.spec import ModelSpec
from testing.engines import create_fixed_profile_engine, make_request
from testing.images import image_to_bytes, make_smooth_image
from testing.tiny_editing_pipelines import EDITING_FACTORIES, REFERENCE_SIDE
from testing.tiny_pipelines import save_pipeline
from tests.support.request_loras import run_requests

MAX_RMSE = 0.5
MIN_CONTROL_RMSE = 4 * MAX_RMSE  # A negative control must differ by more than this.
PROMPT, NEGATIVE_PROMPT = "make it red", "blur"
# After resizing, the first two have equal token counts and so share a batch.
WIDE, TALL, OTHER_WIDE = make_smooth_image(96, 48, 1), make_smooth_image(48, 96, 2), make_smooth_image(96, 48, 3)


class EditingCase:
    """One saved pipeline of `EDITING_FACTORIES`. It requires `shrink_references`."""

    def __init__(self, family, directory, factory=None):
        self.family, self.directory = family, directory
        self.pipeline = save_pipeline(lambda: _amplify_references((factory or EDITING_FACTORIES[family])()), directory)
        side = 32 if family == "qwen_image21" else 8
        self.spec = ModelSpec(str(directory), defaults={"width": 2 * side, "height": 2 * side})
        self.size = {"width": 3 * side, "height": side}
        self.fields = {"prompt": PROMPT, "seed": 3, "steps": 3, "guidance": 3, **self.size}
        self.fields |= {} if family == "flux_kontext" else {"negative_prompt": NEGATIVE_PROMPT}

    @cached_property
    def engine(self):
        return create_fixed_profile_engine(load_model(self.spec))

    def make_request(self, engine, references, **fields):
        return make_request(engine, **self.fields | fields, reference_images=list(map(image_to_bytes, references)))

    def generate(self, references, engine=None, **fields):
        engine = engine or self.engine
        return run_requests(engine, [self.make_request(engine, references, **fields)])[0]

    def generate_expected(self, references, **options):
        """Run the diffusers pipeline."""
        if self.family == "flux_kontext":
            arguments = {"guidance_scale": 3, "max_area": self.size["width"] * self.size["height"]}
        else:
            arguments = {"true_cfg_scale": 3, "negative_prompt": NEGATIVE_PROMPT}
        if self.family == "qwen_image21":
            arguments["output_resolution"] = REFERENCE_SIDE
        arguments |= {"prompt": PROMPT, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(3)}
        image = references[0] if len(references) == 1 else list(references) or None
        return (self.pipeline(image=image, output_type="np", **self.size | arguments | options).images * 255).round()


@cache
def encode_photo():
    return image_to_bytes(make_smooth_image(4000, 3000), "jpeg")


def _amplify_references(pipeline):
    """At their initial size, a reference's latents and its time modulation would barely change the image."""
    pipeline.vae.encoder.conv_out.weight.data *= 8
    for name, weight in pipeline.transformer.named_parameters():
        if name.endswith(("norm_q.weight", "modulation.1.weight", "timestep_embedder.linear_2.weight")):
            weight.data *= 3
    return pipeline
