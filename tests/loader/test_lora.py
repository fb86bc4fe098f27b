"""Reading LoRAs and merging them at load, against merges computed by hand."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.merge import MAX_ROUNDING_ERROR, LoraMerger
from sigmaserve_models.loader.lora.names import LayerIndex
from sigmaserve_models.modules.lora import LoraLayer
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.engines import create_fixed_profile_engine, get_max_rmse, run_request
from testing.tiny_pipelines import FAMILY_FACTORIES, make_sd3, save_pipeline, save_tiny_unet
from tests.support.lora_files import (
    MATRIX_ALGORITHMS,
    LoraData,
    LoraWriter,
    get_algorithms,
    get_components,
    get_layouts,
    get_writer,
)

FAMILIES = ("pixel_unet", *FAMILY_FACTORIES)
LAYOUT_CASES = [(family, name) for family in FAMILIES for name in get_layouts(family)]


def merge_weights(modules, loras):
    """Return each component's parameters, merged in fp32 and concatenated."""
    merger, merged = LoraMerger(loras, modules), {}
    for component, module in modules.items():
        tensors = {key: tensor.detach() for key, tensor in module.named_parameters()}
        merge = merger.for_component(component, tensors.__getitem__)
        results = [
            merge.merge_tensor(key, tensor, torch.float32) if key in merge else tensor
            for key, tensor in tensors.items()
        ]
        merged[component] = torch.cat([tensor.flatten() for tensor in results])
    return merged


def check_merge(writer, directory, *scaled_loras):
    loras = [Lora(lora.save(directory, f"lora{i}"), scale) for i, (lora, scale) in enumerate(scaled_loras)]
    expected = writer.compute_merged_weights(*scaled_loras)
    torch.testing.assert_close(merge_weights(writer.modules, loras), expected, rtol=1e-4, atol=1e-5)


def generate_image(model):
    fields = {"prompt": "a red fox"} if model.info.prompt_limits else {}
    return run_request(create_fixed_profile_engine(model), seed=3, steps=2, **fields)


@pytest.mark.parametrize(("family", "layout"), LAYOUT_CASES)
def test_every_layer_matches_manual_merge(tmp_path, family, layout):
    writer = get_writer(family)
    check_merge(writer, tmp_path, (writer.create(get_layouts(family)[layout]), 0.7))


@pytest.mark.parametrize("algorithm", MATRIX_ALGORITHMS)
@pytest.mark.parametrize("family", ["stable_diffusion", "flux"])  # Convolutions, and fused projections.
def test_algorithm_matches_manual_merge(tmp_path, family, algorithm):
    writer = get_writer(family)
    check_merge(writer, tmp_path, (writer.create(get_layouts(family)["comfyui"], [algorithm]), -0.6))


def test_sd35_dual_attention_and_norms_match_manual_merge(tmp_path):
    writer = LoraWriter(get_components(make_sd3(qk_norm="rms_norm", dual_attention_layers=(0,))))
    check_merge(writer, tmp_path, (writer.create(get_layouts("sd3")["comfyui"], ["diff"]), 1))


@settings(max_examples=40)
@given(
    case=st.sampled_from(LAYOUT_CASES),
    algorithms=st.lists(st.sampled_from(MATRIX_ALGORITHMS), min_size=1, unique=True),
    ranks=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    seed=st.integers(0, 2**16),
    fraction=st.floats(0.05, 0.3),
)
def test_no_tensor_is_dropped(tmp_path_factory, case, algorithms, ranks, seed, fraction):
    """The file merges exactly, and corrupting any one tensor changes the result or is an error."""
    (family, name), directory = case, tmp_path_factory.mktemp("lora")
    writer, layout = get_writer(family), get_layouts(family)[name]
    algorithms = [algorithm for algorithm in algorithms if algorithm in get_algorithms(layout)] or ["lora"]
    lora = writer.create(layout, algorithms, seed=seed, fraction=fraction, ranks=ranks)
    assume(lora.tensors)
    check_merge(writer, directory, (lora, 1))

    # Reading a NaN is an error, so a tensor that raises none was never read. Two full LoKr matrices have no alpha.
    unused_keys = {key.replace(".lokr_w2", ".alpha") for key in lora.tensors if key.endswith(".lokr_w2")}
    keys = sorted(lora.tensors.keys() - unused_keys)
    key = keys[seed % len(keys)]
    lora.tensors[key] = torch.full_like(lora.tensors[key], torch.nan)
    with pytest.raises(SetupError, match=re.escape(key)):
        merge_weights(writer.modules, [Lora(lora.save(directory))])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_image_matches_manual_merge(tmp_path, family):
    """Loads one LoRA in each layout, all at once."""
    if family == "pixel_unet":
        scheduler = diffusers.DDPMScheduler(prediction_type="v_prediction")
        pipeline = diffusers.DDPMPipeline(save_tiny_unet(tmp_path / "base", scheduler), scheduler)
    else:
        pipeline = save_pipeline(FAMILY_FACTORIES[family], tmp_path / "base")
    writer, layouts = LoraWriter(get_components(pipeline)), get_layouts(family).values()
    scaled_loras = [
        (writer.create(layout, get_algorithms(layout), seed=seed, size=0.1, fraction=0.5), (0.7, -0.4)[seed % 2])
        for seed, layout in enumerate(layouts)
    ]
    for name, weights in writer.compute_merged_weights(*scaled_loras).items():
        nn.utils.vector_to_parameters(weights, writer.modules[name].parameters())
    pipeline.save_pretrained(tmp_path / "merged")

    loras = tuple(Lora(lora.save(tmp_path, f"lora{i}"), scale) for i, (lora, scale) in enumerate(scaled_loras))
    defaults = {"width": 16, "height": 16} if "text_encoder" in writer.modules else {}
    base = ModelSpec(str(tmp_path / "base"), defaults=defaults)
    image = generate_image(load_model(replace(base, loras=loras)))
    assert get_max_rmse(image, generate_image(load_model(replace(base, source=str(tmp_path / "merged"))))) <= 0.1
    assert get_max_rmse(image, generate_image(load_model(base))) > 2


def test_mixed_layouts_in_one_file_are_added(tmp_path):
    """kohya's `input_blocks` beside diffusers' `up_blocks`, where some layers are named both ways."""
    writer, layouts = get_writer("sdxl"), get_layouts("sdxl")
    first = writer.create(layouts["kohya"], pattern="put_blocks|label_emb", fraction=0.5)
    second = writer.create(layouts["musubi"], pattern="up_blocks|add_embedding", seed=1)
    deltas = {name: first.deltas[name] + second.deltas[name] for name in first.deltas}
    check_merge(writer, tmp_path, (LoraData(first.tensors | second.tensors, deltas), 1))


def test_copy_of_fused_projection_is_applied_once(tmp_path):
    writer = get_writer("z_image")
    lora = writer.create(get_layouts("z_image")["comfyui"], pattern="qkv")
    for key, tensor in list(lora.tensors.items()):
        blocks = tensor.chunk(3) if "lora_up" in key else [tensor] * 3
        lora.tensors |= {
            key.replace("qkv", f"to_{kind}"): block.clone() for kind, block in zip("qkv", blocks, strict=True)
        }
    check_merge(writer, tmp_path, (lora, 1))


def test_omi_names_of_fused_blocks_are_read(tmp_path):
    writer = get_writer("flux")
    lora = writer.create(get_layouts("flux")["onetrainer"], pattern=r"^single.*(to_k|proj_mlp)")
    for old, new in (("single_transformer", "single"), ("attn.to_k", "linear1.1"), ("proj_mlp", "linear1.3")):
        lora.tensors = {key.replace(old, new): tensor for key, tensor in lora.tensors.items()}
    check_merge(writer, tmp_path, (lora, 1))


def test_embeddings_and_unused_layers_are_skipped_with_warning(tmp_path, caplog):
    writer = get_writer("flux")
    lora = writer.create(get_layouts("flux")["kohya"], fraction=0.2)
    lora.tensors |= {"bundle_emb.fox.clip_l": torch.ones(2, 16), "lora_te1_text_projection.diff": torch.ones(16, 16)}
    check_merge(writer, tmp_path, (lora, 1))
    assert "Skipping 2 tensors" in caplog.text
    assert "bundle_emb.fox.clip_l" in caplog.text


@pytest.mark.parametrize("method", ["lora", "rslora", "dora", "loha", "lokr"])
def test_file_from_peft_matches_its_own_merge(tmp_path, method):
    import peft

    options = {"r": 4, "rank_pattern": {"to_v": 2}, "alpha_pattern": {r"up_blocks.*\.to_q": 1}}
    options["target_modules"] = ["to_q", "to_v", "conv1", "conv_shortcut"]
    if method in ("loha", "lokr"):
        config_class = peft.LoHaConfig if method == "loha" else peft.LoKrConfig
        config = config_class(**options, alpha=6, use_effective_conv2d=True)
    else:
        options["target_modules"] += [] if method == "dora" else ["class_embedding"]
        config = peft.LoraConfig(**options, lora_alpha=6, use_rslora=method == "rslora", use_dora=method == "dora")
    unet = save_tiny_unet(tmp_path / "base", num_class_embeds=3)
    adapted = peft.get_peft_model(copy.deepcopy(unet), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = nn.utils.parameters_to_vector(adapted.merge_and_unload().parameters())
    merged = merge_weights({"unet": unet}, [Lora(str(tmp_path / "adapter_model.safetensors"))])
    torch.testing.assert_close(merged["unet"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["stable_diffusion", "flux"])
def test_factors_are_exact_and_within_declared_size(tmp_path, family):
    writer = get_writer(family)
    lora = writer.create(get_layouts(family)["kohya"], MATRIX_ALGORITHMS)
    file = LoraFile(Path(lora.save(tmp_path)), LayerIndex(writer.modules))
    for layer_id, delta in file.read_deltas(
        lambda layer: writer.modules[layer.component].get_submodule(layer.name).weight
    ):
        down, up = delta.to_factors()
        assert len(down) <= file.get_rank(layer_id)
        torch.testing.assert_close(
            (up @ down.reshape(len(down), -1)).view(delta.weight_shape), delta.dense, rtol=1e-4, atol=1e-5
        )
        if file.index.layers[layer_id].kind != "other":
            layer = LoraLayer(writer.modules[layer_id.component].get_submodule(layer_id.name), delta)
            assert sum(buffer.numel() for buffer in layer.buffers()) <= file.count_elements(layer_id)


def create_wrapped_and_merged(directory, family, algorithms):
    """Return two copies of the denoiser with the same two LoRAs: one has wrapped layers, and one merged weights."""
    writer, layout = get_writer(family), get_layouts(family)["comfyui"]
    component, denoiser = next(iter(writer.modules.items()))
    scaled_loras = [(writer.create(layout, algorithms, seed=seed), scale) for seed, scale in enumerate((0.7, -0.4))]
    loras = [Lora(lora.save(directory, f"lora{i}"), scale) for i, (lora, scale) in enumerate(scaled_loras)]
    wrapped, merged = copy.deepcopy(denoiser), copy.deepcopy(denoiser)
    nn.utils.vector_to_parameters(writer.compute_merged_weights(*scaled_loras)[component], merged.parameters())
    merge = LoraMerger(loras, writer.modules).for_component(component, denoiser.state_dict().__getitem__)
    for key, parameter in wrapped.named_parameters():
        if key in merge and not isinstance(wrapped.get_submodule(key.rpartition(".")[0]), nn.Linear | nn.Conv2d):
            parameter.data = merge.merge_tensor(key, parameter.data, torch.float32)
    merge.wrap_unmerged_layers(wrapped)
    return wrapped, merged


@pytest.mark.parametrize("family", ["stable_diffusion", "flux"])
def test_unmerged_layers_match_merged_layers(tmp_path, family):
    wrapped, merged = create_wrapped_and_merged(tmp_path, family, MATRIX_ALGORITHMS)
    for name, layer in merged.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            x = (
                torch.randn(2, 3, layer.in_features)
                if isinstance(layer, nn.Linear)
                else torch.randn(2, layer.in_channels, 6, 6)
            )
            assert isinstance(wrapped.get_submodule(name), LoraLayer)
            torch.testing.assert_close(wrapped.get_submodule(name)(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "size", "is_merged"),
    [
        (torch.bfloat16, 0.003, False),
        (torch.bfloat16, 0.01, False),
        (torch.bfloat16, 0.1, True),
        (torch.float16, 0.001, False),
        (torch.float16, 0.01, True),
        (torch.float32, 0.001, True),
    ],
)
def test_delta_survives_rounding(tmp_path, dtype, size, is_merged):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(256, 256, bias=False)).to(dtype).float()
    writer, base = LoraWriter({"unet": module}), module[0].weight.detach().clone()
    lora = writer.create(get_layouts("pixel_unet")["musubi"], size=size, ranks=[8])
    merger = LoraMerger([Lora(lora.save(tmp_path))], {"unet": module})
    merge = merger.for_component("unet", {}.__getitem__)
    module[0].weight.data = merge.merge_tensor("0.weight", base, dtype).to(dtype)
    merge.wrap_unmerged_layers(module)

    applied, expected = module.float()(torch.eye(256)).T - base, lora.deltas["unet"].view(256, 256)
    assert isinstance(module[0], LoraLayer) != is_merged
    assert (applied - expected).norm() / expected.norm() < (MAX_ROUNDING_ERROR if is_merged else 0.01)
    assert merger.get_hash_modifiers() == ([] if is_merged else ["unmerged lora"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_unmerged_layers_trace_in_openvino_and_dynamo(tmp_path):
    import openvino

    network = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)), *(nn.Linear(8, 8) for _ in range(4)))
    writer, layout, x = LoraWriter({"unet": network}), get_layouts("pixel_unet")["lycoris"], torch.randn(2, 8, 8, 8)
    algorithms = ("dora_input", "dora_output", "lokr", "lokr", "lora_bias", "dora_input", "diff")
    loras = [writer.create(layout, [name], pattern=str(i), ranks=[2]) for i, name in enumerate(algorithms)]
    merger = LoraMerger([Lora(lora.save(tmp_path, str(i))) for i, lora in enumerate(loras)], writer.modules)
    merger.for_component("unet", network.state_dict().__getitem__).wrap_unmerged_layers(network)
    assert all(isinstance(layer, LoraLayer) for layer in network)
    assert "unmerged lora" not in merger.get_hash_modifiers()  # These layers compute what merged ones would.

    converted = openvino.convert_model(network, example_input=x[:1])
    compiled = openvino.Core().compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(torch.from_numpy(compiled(x.numpy())[0]), network(x))
    torch.testing.assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))


def test_trained_scalar_multiplies_delta(tmp_path):
    writer = get_writer("stable_diffusion")
    lora = writer.create(get_layouts("stable_diffusion")["musubi"], fraction=0.2)
    for key in [key for key in lora.tensors if key.endswith(".alpha")]:
        lora.tensors |= {key: lora.tensors[key] * 4, key.replace(".alpha", ".scalar"): torch.tensor(0.25)}
    check_merge(writer, tmp_path, (lora, 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.safetensors", Lora("a.safetensors")),
        ("a.safetensors:0.5", Lora("a.safetensors", 0.5)),
        ("x:y/a.safetensors", Lora("x:y/a.safetensors")),
    ],
)
def test_lora_option_is_parsed(text, expected):
    assert Lora.parse(text) == expected
