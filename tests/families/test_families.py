"""Every family and prediction type, served through OpenVINO in fp32, against its diffusers pipeline."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from sigmaserve.config import ComputeConfig
from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.protocol import BatchProfile
from sigmaserve.runners.base import Device
from sigmaserve.runners.factory import create_backend
from sigmaserve.runners.torch_runner import TorchRunner
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec
from testing.engines import (
    create_engine,
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    run_batch,
    run_request,
    to_pixels,
)
from testing.images import image_to_bytes, make_right_half_mask, make_smooth_image
from testing.tiny_pipelines import (
    BETAS,
    make_ddim_scheduler,
    make_dit,
    make_flux,
    make_latent_unet,
    make_qwen_image,
    make_sd3,
    make_sdxl,
    make_stable_diffusion,
    make_z_image,
    save_pipeline,
)
from tests.support import textbook
from tests.support.mixture import make_noise_sampler

# Both warnings come from the diffusers reference.
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning:diffusers",
    "ignore:The configuration file of this scheduler:FutureWarning",
)

MAX_RMSE = 0.5
MIN_CONTROL_RMSE = 4 * MAX_RMSE  # A negative control must differ by more than this.
PROMPT, NEGATIVE_PROMPT = "a red fox", "blur"
NATIVE_SIZE = {"width": 16, "height": 16}
WIDE_SIZE = {"width": 24, "height": 8}


@dataclass
class Case:
    factory: Callable
    request_fields: dict = field(default_factory=dict)
    pipeline_options: dict = field(default_factory=dict)
    guidance: float | None = 4
    has_negative_prompt: bool = True


LEADING = {"sampler": "ddim", "schedule": "leading"}
TRAILING = {"sampler": "ddim", "schedule": "trailing"}
ZERO_SNR = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
MOMENTS = {"latents_mean": [-1.6, 1.3, 0.2, 1.8], "latents_std": [1.4, 0.9, 2.0, 1.1], "scaling_factor": 0.5}
COSXL = {"prediction_type": "v_prediction", "sigma_data": 1.0, "sigma_max": 120.0, "sigma_schedule": "exponential"}
EULER_SCHEDULER = partial(diffusers.EulerDiscreteScheduler, **BETAS, timestep_spacing="leading", steps_offset=1)
TRAILING_SCHEDULER = partial(make_ddim_scheduler, timestep_spacing="trailing")
CASES = {
    "sd-epsilon": Case(lambda: make_stable_diffusion(EULER_SCHEDULER()), LEADING | {"sampler": "euler"}),
    "sd-v": Case(
        lambda: make_stable_diffusion(make_ddim_scheduler(prediction_type="v_prediction"), use_linear_projection=True),
        LEADING,
    ),
    "sd-zero-snr": Case(
        lambda: make_stable_diffusion(make_ddim_scheduler(**ZERO_SNR)), TRAILING | {"eta": 1}, {"eta": 1.0}
    ),
    "sd-lcm": Case(
        lambda: make_stable_diffusion(diffusers.LCMScheduler(**BETAS), time_cond_proj_dim=8), has_negative_prompt=False
    ),
    "sdxl": Case(make_sdxl, LEADING),
    "sdxl-turbo": Case(lambda: make_sdxl(TRAILING_SCHEDULER()), {}, {"eta": 1.0, "guidance_scale": 0}, None),
    "sdxl-lightning": Case(lambda: make_sdxl(TRAILING_SCHEDULER()), {}, {"guidance_scale": 0}, None),
    "sdxl-lcm": Case(lambda: make_sdxl(diffusers.LCMScheduler(**BETAS))),
    "playground": Case(lambda: make_sdxl(diffusers.EDMDPMSolverMultistepScheduler(), **MOMENTS)),
    "cosxl": Case(
        lambda: make_sdxl(diffusers.EDMEulerScheduler(**COSXL)), {"sampler": "euler", "schedule": "exponential"}
    ),
    "sd3": Case(make_sd3),
    "sd3.5": Case(partial(make_sd3, with_t5=False, qk_norm="rms_norm", dual_attention_layers=(0,))),
    "flux-dev": Case(partial(make_flux, dev=True), has_negative_prompt=False),
    "flux-schnell": Case(partial(make_flux, dev=False), {}, {"max_sequence_length": 256}, None),
    "qwen-image": Case(make_qwen_image),
    "z-image": Case(make_z_image),
}
ONE_PER_FAMILY = ["sd-v", "sdxl", "sd3", "flux-dev", "qwen-image", "z-image"]
# Every case needs an OpenVINO conversion, so all but this one are marked slow.
QUICK_CASE = "flux-dev"


def parametrize_cases(names):
    marks = {name: () if name == QUICK_CASE else pytest.mark.slow for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in names])


class Harness:
    """One saved checkpoint, with the diffusers pipeline and the engine that run it."""

    def __init__(self, case, directory):
        self.case = case
        self.pipeline = save_pipeline(case.factory, directory)
        self.spec = ModelSpec(str(directory), defaults=NATIVE_SIZE)
        self.request = {"prompt": PROMPT, "seed": 3, "steps": 4, **case.request_fields}
        if case.guidance:
            self.request["guidance"] = case.guidance
            self.request["negative_prompt"] = NEGATIVE_PROMPT if case.has_negative_prompt else None

    @cached_property
    def engine(self):
        return create_engine(load_model(self.spec), precision="fp32")

    def generate(self, **fields):
        return run_request(self.engine, **self.request | fields)

    def generate_reference(self, task=None, **options):
        """Run the diffusers pipeline, or its "Img2Img" or "Inpaint" variant."""
        pipeline = self.pipeline
        if task:
            pipeline_class = getattr(diffusers, type(pipeline).__name__.replace("Pipeline", f"{task}Pipeline"))
            pipeline = pipeline_class(**pipeline.components)
            pipeline.set_progress_bar_config(disable=True)
        parameters = inspect.signature(pipeline.__call__).parameters
        guidance_name = "true_cfg_scale" if "Qwen" in type(pipeline).__name__ else "guidance_scale"
        arguments = {guidance_name: self.case.guidance, "negative_prompt": self.request.get("negative_prompt")}
        arguments |= {name: side for name, side in WIDE_SIZE.items() if name in parameters}
        arguments |= self.case.pipeline_options | options
        arguments = {name: value for name, value in arguments.items() if value is not None}
        generator = torch.Generator().manual_seed(3)
        output = pipeline(prompt=PROMPT, num_inference_steps=4, generator=generator, output_type="np", **arguments)
        return (output.images * 255).round()


@pytest.fixture(scope="module")
def get_harness(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: Harness(CASES[name], root / name))


@pytest.fixture(autouse=True)
def use_posterior_mode(monkeypatch):
    """diffusers would sample the VAE posterior, and so advance the generator of the initial noise."""
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode())


def make_inpainting_fields():
    image, mask = make_smooth_image(**NATIVE_SIZE), make_right_half_mask(**NATIVE_SIZE)
    return {"image": image_to_bytes(image), "mask": image_to_bytes(mask)}


@parametrize_cases(CASES)
def test_text_to_image_matches_diffusers(get_harness, name):
    harness = get_harness(name)
    assert harness.engine.served_models["model"].runner == "openvino"
    expected, generate = harness.generate_reference(), partial(harness.generate, **WIDE_SIZE)
    assert get_max_rmse(generate(), expected) <= MAX_RMSE
    if not harness.case.guidance:  # As in its pipeline, guidance=0 means no guidance for a distilled model.
        assert get_max_rmse(generate(guidance=0), expected) <= MAX_RMSE

    assert get_max_rmse(generate(prompt="the quiet sea by night"), expected) > MIN_CONTROL_RMSE
    if harness.case.guidance:
        assert get_max_rmse(generate(guidance=9), expected) > MIN_CONTROL_RMSE
    misconfigured = create_fixed_profile_engine(load_model(replace(harness.spec, prediction="x0")))
    assert get_max_rmse(run_request(misconfigured, **harness.request, **WIDE_SIZE), expected) > MIN_CONTROL_RMSE


@parametrize_cases(CASES)
def test_img2img_matches_diffusers(get_harness, name):
    harness = get_harness(name)
    image, other_image = (make_smooth_image(**WIDE_SIZE, seed=seed) for seed in (0, 1))
    expected = harness.generate_reference("Img2Img", image=image, strength=0.5)
    assert get_max_rmse(harness.generate(image=image_to_bytes(image), strength=0.5), expected) <= MAX_RMSE
    assert get_max_rmse(harness.generate(image=image_to_bytes(other_image), strength=0.5), expected) > MIN_CONTROL_RMSE


@pytest.mark.slow
def test_inpainting_unet_matches_diffusers(tmp_path):
    harness = Harness(Case(partial(make_stable_diffusion, in_channels=9), LEADING), tmp_path)
    image, mask = make_smooth_image(**WIDE_SIZE), make_right_half_mask(**WIDE_SIZE)
    expected = harness.generate_reference("Inpaint", image=image, mask_image=mask, strength=0.75)
    inpaint = partial(harness.generate, image=image_to_bytes(image), strength=0.75)
    assert get_max_rmse(inpaint(mask=image_to_bytes(mask)), expected) <= MAX_RMSE
    assert get_max_rmse(inpaint(mask=image_to_bytes(mask.rotate(180))), expected) > MIN_CONTROL_RMSE


@pytest.mark.slow
@pytest.mark.parametrize("is_img2img", [False, True])
@pytest.mark.parametrize("factory", [make_dit, make_latent_unet])
@torch.inference_mode()
def test_models_without_text_match_textbook_loop(tmp_path, factory, is_img2img):
    pipeline = save_pipeline(factory, tmp_path)
    is_dit = factory is make_dit
    vae, width, height = (pipeline.vae, 16, 16) if is_dit else (pipeline.vqvae, 24, 12)
    alphas_cumprod = pipeline.scheduler.alphas_cumprod
    timesteps = {float(((1 - alphas_cumprod[t]) / alphas_cumprod[t]).sqrt()): t for t in (999, 749, 499, 249)}

    def denoise(x, sigma):
        inputs = x / (1 + sigma**2) ** 0.5, torch.tensor([timesteps[sigma]])
        if not is_dit:
            return x - sigma * pipeline.unet(*inputs).sample
        conditional, unconditional = (pipeline.transformer(*inputs, torch.tensor([i])).sample[:, :4] for i in (7, 1000))
        return x - sigma * (unconditional + 3 * (conditional - unconditional))

    request = {"seed": 3, "steps": 4, "sampler": "euler", "width": width, "height": height}
    request |= {"class_label": "class 7", "guidance": 3} if is_dit else {}
    sigmas = [*timesteps, 0]
    sample_noise = make_noise_sampler(3, (1, 4 if is_dit else 3, height // 2, width // 2), torch.float32)
    if is_img2img:
        image = make_smooth_image(width, height)
        encoded = vae.encode(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1)
        sigmas, request = sigmas[2:], request | {"image": image_to_bytes(image), "strength": 0.5}
        x = (encoded.latent_dist.mode() if is_dit else encoded.latents) * 0.7 + sigmas[0] * sample_noise()
    else:
        x = (1 + sigmas[0] ** 2) ** 0.5 * sample_noise()
    expected = to_pixels(vae.decode(textbook.euler(denoise, x, sigmas, sample_noise) / 0.7).sample)

    engine = create_engine(load_model(str(tmp_path)), precision="fp32")
    assert engine.served_models["model"].runner == "openvino"
    assert get_max_rmse(run_request(engine, **request), expected) <= MAX_RMSE
    control = request | ({"class_label": 8} if is_dit else {"seed": 4})
    assert get_max_rmse(run_request(engine, **control), expected) > MIN_CONTROL_RMSE


@parametrize_cases(ONE_PER_FAMILY)
def test_pixels_do_not_depend_on_other_requests(get_harness, name):
    engine, inpainting = get_harness(name).engine, make_inpainting_fields()
    requests = [
        {"prompt": PROMPT, "n": 3},
        {"prompt": "fox" * 50, "guidance": 2, "sampler": "ddim", "eta": 1},
        {"prompt": "", "guidance": engine.served_models["model"].info.neutral_guidance},
        {"prompt": "the sea", **WIDE_SIZE, "n": 2},
        {"prompt": "a hill", "image": inpainting["image"], "sampler": "heun"},
        {"prompt": "a lake", **inpainting, "guidance": 6},
    ]
    requests = [{"seed": seed, "steps": 3} | fields for seed, fields in enumerate(requests)]
    for fields, images in zip(requests, run_batch(engine, requests), strict=True):
        assert np.array_equal(images, run_request(engine, **fields)), fields


@parametrize_cases(ONE_PER_FAMILY)
def test_long_prompt_is_not_truncated(get_harness, name):
    harness = get_harness(name)
    prefix = "fox" * 34
    fields = harness.request | {"negative_prompt": ""}
    prompts = [PROMPT, prefix + "a" * 40, prefix + "z" * 40]
    short, first, second = run_batch(harness.engine, [fields | {"prompt": prompt} for prompt in prompts])
    assert get_max_rmse(first, second) > MIN_CONTROL_RMSE
    assert np.array_equal(short, run_request(harness.engine, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_bf16_weights_run_on_both_runners(get_harness, name, monkeypatch):
    harness = get_harness(name)
    expected = harness.generate(guidance=1.5)
    monkeypatch.setattr("sigmaserve_models.loader.placement.MIN_HALF_PRECISION_PARAMETERS", 0)
    openvino_model, torch_model = (load_model(harness.spec, Placement("cpu", torch.bfloat16)) for _ in range(2))
    assert {weight.dtype for weight in openvino_model.network.parameters()} == {torch.bfloat16}
    openvino_engine = create_engine(openvino_model)
    assert openvino_engine.served_models["model"].runner == "openvino"
    for engine in (openvino_engine, create_fixed_profile_engine(torch_model, precision="bf16")):
        assert get_max_rmse(run_request(engine, **harness.request | {"guidance": 1.5}), expected) < 4


@parametrize_cases(ONE_PER_FAMILY)
def test_step_has_no_host_synchronization(get_harness, name, monkeypatch):
    """Meta tensors have no values, so any read that would break a CUDA graph capture raises an error."""
    monkeypatch.setattr(torch.amp, "autocast", lambda *_, **__: nullcontext())  # It rejects the meta device.
    model, device = load_model(get_harness(name).spec), Device("meta")
    condition = model.encode_conditioning(Conditioning(), ImageInputs(**NATIVE_SIZE)).conditional
    batch = InputBatch(model, device, model.info.get_state_shape(**NATIVE_SIZE), condition, slot_count=2)
    runner, outputs = TorchRunner(model, device, "bf16", deterministic=False), []
    model.network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    runner.prepare(batch, BatchProfile(2, 2, 1)).result().run(batch.make_padding(2))
    assert [(output.device.type, output.shape) for output in outputs] == [("meta", (2, 4, 8, 8))]
    assert batch.get_final_states([SimpleNamespace(slot=1)], None).shape == (1, 4, 8, 8)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "max_rmse"), [("fp32", MAX_RMSE), ("bf16", 4)])
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_cuda_matches_cpu(get_harness, name, precision, max_rmse):
    harness = get_harness(name)
    placement, create_runner = create_backend(("cuda:0",), 0, ComputeConfig(precision=precision))
    engine = create_engine_with_runner(load_model(harness.spec, placement), create_runner)
    variants = {"n": 3}, WIDE_SIZE, make_inpainting_fields()
    requests = [harness.request | {"guidance": 1.5} | fields for fields in variants]
    for actual, expected in zip(run_batch(engine, requests), run_batch(harness.engine, requests), strict=True):
        assert get_max_rmse(actual, expected) <= max_rmse
