"""The Triton kernels and fused blocks, compared with torch and diffusers. Without a GPU, Triton's interpreter runs."""

import copy

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn

from testing.tiny_pipelines import save_tiny_unet

pytest.importorskip("triton")
from sigmaserve_models.modules import kernels
from sigmaserve_models.modules.fused_blocks import (
    FusedAttention,
    FusedGroupNorm,
    FusedResnetBlock,
    FusedTransformer2D,
    FusedUpsample,
    fuse_blocks,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FUSED_CLASSES = {FusedAttention, FusedGroupNorm, FusedResnetBlock, FusedTransformer2D, FusedUpsample}


@pytest.fixture(autouse=True)
def seeded_fp32():
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class AdapterLayer(nn.Module):
    """Wraps a layer as PEFT's LoRA layers do: it exposes the base layer's weights but computes something else."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "base_layer" else getattr(self.base_layer, name)

    def forward(self, x):
        return 2 * self.base_layer(x)


def randomize_parameters(module):
    """Norms are initialized to the identity, which would hide a misindexed weight."""
    for parameter in module.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return module.eval().to(DEVICE, memory_format=torch.channels_last)


def create_text_unet(**config):
    return UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=12,
        **config,
    )


def create_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(**blocks, block_out_channels=(8, 16), norm_num_groups=2)


def get_fused_classes(network):
    return {type(module) for module in network.modules()} & FUSED_CLASSES


def get_storage_bytes(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages.values())


def assert_fused_matches(network, run_network, expected_classes):
    fused = copy.deepcopy(randomize_parameters(network))
    fuse_blocks(fused)
    assert get_fused_classes(fused) == expected_classes
    torch.testing.assert_close(run_network(fused).sample, run_network(network).sample, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # In masked lanes of the interpreter's sigmoid.
@pytest.mark.parametrize(("shape", "group_count"), [((2, 8, 1, 1), 4), ((3, 80, 9, 31), 8), ((1, 6, 4500), 2)])
def test_group_norm_is_batch_invariant_and_accurate_with_large_mean(shape, group_count):
    norm = randomize_parameters(nn.GroupNorm(group_count, shape[1]))
    x, shift = 300 + torch.randn(shape, device=DEVICE), torch.randn(shape[:2], device=DEVICE)
    actual = kernels.group_norm(norm, x, shift, silu=True)
    assert torch.equal(actual[-1:], kernels.group_norm(norm, x[-1:], shift[-1:], silu=True))
    expected = nn.functional.silu(norm.double()(x.double() + shift.view(*shift.shape, *[1] * (x.dim() - 2))))
    assert (actual - expected).abs().max() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "unfused_classes"),
    [
        ({}, set()),
        ({"resnet_time_scale_shift": "scale_shift"}, {FusedResnetBlock}),
        ({"upsample_type": "resnet"}, {FusedUpsample}),
    ],
)
def test_fused_pixel_unet_matches(tmp_path, config, unfused_classes):
    inputs = torch.randn(2, 3, 8, 12, device=DEVICE), torch.tensor([3, 900], device=DEVICE)
    expected_classes = FUSED_CLASSES - {FusedTransformer2D} - unfused_classes
    assert_fused_matches(save_tiny_unet(tmp_path, **config), lambda unet: unet(*inputs), expected_classes)


@pytest.mark.slow
@pytest.mark.parametrize(("use_linear_projection", "width"), [(False, 8), (True, 7)])
def test_fused_text_unet_matches(use_linear_projection, width):
    x, text = torch.randn(2, 4, 6, width, device=DEVICE), torch.randn(2, 5, 12, device=DEVICE)
    unet = create_text_unet(use_linear_projection=use_linear_projection)
    assert_fused_matches(unet, lambda unet: unet(x, 500, text), FUSED_CLASSES)


@pytest.mark.slow
def test_fused_vae_matches():
    image = torch.randn(1, 3, 8, 12, device=DEVICE)
    assert_fused_matches(create_vae(), lambda vae: vae(image), FUSED_CLASSES - {FusedTransformer2D})


def test_fused_transformer_applies_attention_mask():
    blocks = randomize_parameters(create_text_unet().down_blocks[0].attentions)
    inputs = torch.randn(1, 16, 4, 4, device=DEVICE), torch.randn(1, 3, 12, device=DEVICE)
    options = {"encoder_attention_mask": torch.tensor([[1, 1, 0]], device=DEVICE), "return_dict": False}
    expected = blocks[0](*inputs, **options)
    fuse_blocks(blocks)
    assert isinstance(blocks[0], FusedTransformer2D)
    torch.testing.assert_close(blocks[0](*inputs, **options), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("create_network", [create_text_unet, create_vae])
def test_fusion_preserves_module_names_and_state_dict(create_network):
    network = randomize_parameters(create_network())
    expected_names, expected_state = list(dict(network.named_modules())), copy.deepcopy(network.state_dict())
    fuse_blocks(network)
    assert get_fused_classes(network) >= FUSED_CLASSES - {FusedTransformer2D}
    assert list(dict(network.named_modules())) == expected_names
    assert list(network.state_dict()) == list(expected_state)
    torch.testing.assert_close(network.state_dict(), expected_state, atol=0, rtol=0)


@pytest.mark.parametrize("create_network", [create_text_unet, create_vae], ids=["without-bias", "with-bias"])
def test_packed_projections_use_no_extra_memory(create_network):
    network = randomize_parameters(create_network())
    expected_bytes = get_storage_bytes(network.parameters())
    fuse_blocks(network)
    packed_tensors = [buffer for name, buffer in network.named_buffers() if ".packed_" in name]
    assert packed_tensors
    assert get_storage_bytes([*network.parameters(), *packed_tensors]) == expected_bytes


@pytest.mark.parametrize("modification", ["wrapper", "hook"])
@pytest.mark.parametrize(
    ("block_name", "layer_name"),
    [
        ("down_blocks.1.resnets.0", "conv1"),
        ("down_blocks.1.resnets.0", "conv2"),
        ("down_blocks.1.resnets.0", "conv_shortcut"),
        ("down_blocks.1.resnets.0", "time_emb_proj"),
        ("up_blocks.0.upsamplers.0", "conv"),
        ("mid_block.attentions.0", "proj_in"),
        ("mid_block.attentions.0", "proj_out"),
        ("mid_block.attentions.0.transformer_blocks.0.attn1", "to_q"),
        ("mid_block.attentions.0.transformer_blocks.0.attn2", "to_v"),
    ],
)
def test_block_with_modified_layer_is_not_fused(block_name, layer_name, modification):
    unet = create_text_unet()
    control, block = copy.deepcopy(unet), unet.get_submodule(block_name)
    layer = block.get_submodule(layer_name)
    if modification == "wrapper":
        block.add_module(layer_name, AdapterLayer(layer))
    else:
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    fuse_blocks(nn.ModuleList([unet, control]))
    assert unet.get_submodule(block_name) is block
    assert type(control.get_submodule(block_name)) in FUSED_CLASSES
