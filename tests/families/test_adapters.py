"""The contracts of the registry and of every adapter, checked without an engine."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn

from sigmaserve_models.families import base
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.families.registry import FAMILIES, find_family
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import make_example_inputs
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_pipelines import FAMILY_FACTORIES, make_stable_diffusion, save_pipeline

FACTORIES = FAMILY_FACTORIES | {
    "inpainting": partial(make_stable_diffusion, in_channels=9),
    "lcm": partial(make_stable_diffusion, time_cond_proj_dim=8),
}
CONDITION_NAMES = {
    "latent_unet": set(),
    "dit": {"class_labels"},
    "stable_diffusion": {"encoder_hidden_states"},
    "inpainting": {"encoder_hidden_states", "mask", "masked_image_latents"},
    "lcm": {"encoder_hidden_states", "timestep_cond"},
    "sdxl": {"encoder_hidden_states", "text_embeds", "time_ids"},
    "sd3": {"encoder_hidden_states", "pooled_projections"},
    "flux": {"encoder_hidden_states", "pooled_projections", "guidance_millionths"},
    "qwen_image": {"encoder_hidden_states", "text_length"},
    "z_image": {"encoder_hidden_states", "text_length"},
    "flux2_klein": {"encoder_hidden_states", "reference_tokens", "reference_positions"},
    "krea2": {"encoder_hidden_states", "text_length"},
}


def make_model_index(pipeline, **components):
    model_index = {name: ["diffusers", class_name] for name, class_name in components.items()}
    return model_index | ({"_class_name": pipeline} if pipeline else {})


@pytest.mark.parametrize("name", FACTORIES)
@torch.inference_mode()
def test_network_takes_the_named_condition(tmp_path, name):
    save_pipeline(FACTORIES[name], tmp_path)
    model = load_model(str(tmp_path))
    conditioning = Conditioning("fox", "blur" * 40, class_label=1, guidance=2, do_cfg=True)
    conditional, unconditional, _ = model.encode_conditioning(conditioning, ImageInputs(16, 16))
    assert conditional.keys() == CONDITION_NAMES[name]
    if conditional:
        assert [(key, t.shape) for key, t in unconditional.items()] == [
            (key, t.shape) for key, t in conditional.items()
        ]

    inputs = make_example_inputs(model, model.info.get_state_shape(16, 16), conditional, batch_size=2)
    assert inputs.keys() <= inspect.signature(model.network.forward).parameters.keys()
    assert model.network(**inputs).shape == inputs["x"].shape
    modules = [module for root in (model.network, *model.components.values()) for module in root.modules()]
    assert not [module for module in modules if "forward" in vars(module) or module.training]


@torch.inference_mode()
def test_prompt_cache_evicts_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PROMPT_CACHE_SIZE", 2)
    save_pipeline(make_stable_diffusion, tmp_path)
    model, calls = load_model(str(tmp_path)), []
    model.components["text_encoder"].register_forward_hook(lambda *_: calls.append(1))
    for prompt in "ababca":
        model.encode_conditioning(Conditioning(prompt), ImageInputs(16, 16))
    assert len(calls) == 4


def test_own_network_is_called_positionally():
    class Network(nn.Module):
        def forward(self, image, time, category, /):
            return image + (10 * time + category)[:, None, None, None]

    model = OwnNetwork(Network(), prediction="x0", size=1, channels=1, labels=("a", "b")).to_model()
    output = model.network(x=torch.zeros(1, 1, 1, 1), c_noise=torch.tensor([2.0]), class_labels=torch.tensor([1]))
    assert output.item() == 21


@pytest.mark.parametrize(
    ("model_index", "adapter"),
    [
        (make_model_index(None, unet="UNet2DModel"), "unet_2d:PixelUNet"),
        (make_model_index("DDIMPipeline", unet="UNet2DModel"), "unet_2d:PixelUNet"),
        (make_model_index("LDMPipeline", unet="UNet2DModel", vqvae="VQModel"), "unet_2d:LatentUNet"),
        (make_model_index("DDPMPipeline", unet="UNet2DModel", vae="AutoencoderKL"), "unet_2d:LatentUNet"),
        (make_model_index("DiTPipeline", transformer="Transformer2DModel", vae="AutoencoderKL"), "dit:DiT"),
        (
            make_model_index("StableDiffusionInpaintPipeline", unet="UNet2DConditionModel", vae="V", text_encoder="T"),
            "stable_diffusion:StableDiffusion",
        ),
    ],
)
def test_registry_selects_the_adapter(model_index, adapter):
    assert find_family(model_index).adapter == adapter


@pytest.mark.parametrize(
    ("model_index", "message"),
    [
        (make_model_index("FluxFillPipeline", transformer="FluxTransformer2DModel"), "FluxFillPipeline .* unsupported"),
        (make_model_index("DDPMPipeline", unet="UNet1DModel"), "UNet1DModel is unsupported"),
        (
            make_model_index(
                "StableDiffusionXLImg2ImgPipeline", unet="UNet2DConditionModel", vae="V", text_encoder=None
            ),
            "no text_encoder; is it a refiner",
        ),
    ],
)
def test_registry_rejects_unsupported_pipelines(model_index, message):
    with pytest.raises(SetupError, match=message):
        find_family(model_index)


def test_registry_lists_components_in_the_stored_hash_order():
    order = [
        "unet",
        "transformer",
        "vae",
        "vqvae",
        "text_encoder",
        "text_encoder_2",
        "text_encoder_3",
        "safety_checker",
    ]
    for family in FAMILIES:
        names = [*family.components, *family.optional_components]
        assert names == sorted(names, key=order.index)
