"""The safety checker against diffusers' own, which preprocesses and decides on the host."""

import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessorPil

from sigmaserve_models.model import tensor_to_pixels
from sigmaserve_models.modules.safety_checker import SafetyChecker
from testing.simulated_cuda import SimulatedCudaDevice
from testing.tiny_pipelines import make_safety_checker


def make_images(count, height, width):
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1


def preprocess_with_pillow(processor, images):
    return processor(list(map(Image.fromarray, tensor_to_pixels(images).numpy())), return_tensors="pt").pixel_values


@pytest.mark.parametrize(("height", "width"), [(512, 512), (512, 776), (328, 256), (64, 96)])
def test_preprocessing_is_within_one_level_of_pillow(height, width):
    config = {"size": 224, "crop_size": 224, "resample": 3}  # As Stable Diffusion 1 publishes it.
    processor, images = CLIPImageProcessorPil.from_dict(config), make_images(1, height, width)
    error = SafetyChecker(None, config).preprocess(images) - preprocess_with_pillow(processor, images)
    assert error.abs().max() * 255 * min(processor.image_std) < 2.01  # One level for each axis.
    assert (error.abs() > 1e-4).float().mean() < 0.01


@pytest.mark.parametrize("special_care_threshold", [2, -2])
@torch.inference_mode()
def test_flags_equal_those_of_diffusers_with_no_synchronization(special_care_threshold):
    torch.manual_seed(0)
    network, processor = make_safety_checker(0).values()
    network.concept_embeds.normal_()
    network.special_care_embeds_weights.fill_(special_care_threshold)
    images = make_images(64, 16, 16) * torch.rand(64, 3, 1, 1)
    inputs = preprocess_with_pillow(processor, images)
    embeddings = network.visual_projection(network.vision_model(inputs)[1])
    similarities = torch.cosine_similarity(embeddings[:, None], network.concept_embeds, dim=-1)
    network.concept_embeds_weights.fill_(similarities.amax(1).median())
    expected = network(inputs, images.clone())[1]
    assert 16 < sum(expected) < 64
    with SimulatedCudaDevice() as device:
        checker = SafetyChecker(network.to(device.torch), processor.to_dict())
        device.synchronizations.clear()
        flags = checker.flag_images(device.upload(images))
        assert device.synchronizations == []
        assert flags.tolist() == expected
