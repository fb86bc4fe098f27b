"""Single and split files of the editing families, and how they are told from their base models'."""

import re
import shutil
from functools import cache

import gguf
import pytest
import torch
from safetensors.torch import save_file

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.single_file import SingleFile
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_editing_pipelines import EDITING_FACTORIES
from testing.tiny_pipelines import save_pipeline
from tests.support.loading import assert_weights_match, copy_configs
from tests.support.offloading import create_planner
from tests.support.original_layout import convert_denoiser, convert_text_encoder, rename_keys, save_gguf, save_tensors

MARKER = {"__index_timestep_zero__": torch.empty(0)}
KONTEXT, QWEN = "black-forest-labs/FLUX.1-Kontext-dev", "Qwen/Qwen-Image"
_RESNET_LAYERS = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
# For one residual block in each level of the encoder, and two in the decoder.
WAN_22_VAE_RULES = {
    r"(?<=\d\.)(norm|conv)[12]": lambda match: _RESNET_LAYERS[match[0]],
    "conv_shortcut": "shortcut",
    r"mid_block.resnets.(\d)": lambda match: f"middle.{2 * int(match[1])}",
    "mid_block.attentions.0": "middle.1",
    r"(down|up)_blocks.(\d).resnets": r"\1samples.\2.\1samples",
    r"down_blocks.(\d).downsampler": r"downsamples.\1.downsamples.1",
    r"up_blocks.(\d).upsampler": r"upsamples.\1.upsamples.2",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}


@pytest.fixture(scope="module")
def get_editing_pipeline(tmp_path_factory):
    root = tmp_path_factory.mktemp("editing")
    return cache(lambda family: (root / family, save_pipeline(EDITING_FACTORIES[family], root / family)))


@pytest.fixture
def save_denoiser(get_editing_pipeline, tmp_path):
    def save(family, name, markers=None, title=""):
        tensors = convert_denoiser(get_editing_pipeline(family)[1].transformer) | (markers or {})
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / name, {"modelspec.title": title})
        return tmp_path / name

    return save


def save_gguf_encoder(encoder, directory):
    """Return the language model's file and the mmproj file, with the names that llama.cpp's own tables give."""
    text_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3VL, 2)
    vision_map, text, vision = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), {}, {}
    # llama.cpp's converter renames these before it uses the table. The one deepstack merger follows block 1.
    qwen3_rules = {
        "merger.linear_fc1": "merger.mlp.0",
        "merger.linear_fc2": "merger.mlp.2",
        "merger.norm": "merger.ln_q",
    }
    for name, tensor in rename_keys(encoder.state_dict(), {r"^model\.": ""} | qwen3_rules).items():
        layer, _, suffix = name.rpartition(".")
        if not name.startswith("visual"):
            text[f"{text_map.get_name(layer.replace('language_model', 'model'))}.{suffix}"] = tensor
        elif "deepstack" in name:
            vision[re.sub(r".*list\.0\.(linear_)?", "v.deepstack.1.", name)] = tensor
        elif tensor.dim() == 5:
            vision["v.patch_embd.weight"], vision["v.patch_embd.weight.1"] = tensor.unbind(2)
        elif layer.endswith("qkv") and encoder.config.model_type == "qwen2_5_vl":
            for kind, part in zip("qkv", tensor.chunk(3), strict=True):
                vision[f"{vision_map.get_name(layer.replace('qkv', kind))}.{suffix}"] = part
        else:
            vision[f"{vision_map.get_name(layer)}.{suffix}"] = tensor
    return save_gguf(text, directory / "encoder.gguf"), save_gguf(vision, directory / "mmproj.gguf")


@pytest.mark.parametrize(
    ("family", "name", "markers", "source"),
    [
        ("flux_kontext", "flux1-dev-kontext_fp8_scaled", None, KONTEXT),
        ("flux_kontext", "fluxKontextMerge_v2", None, KONTEXT),
        ("flux_kontext", "flux1-dev-kontextual", None, "black-forest-labs/FLUX.1-dev"),
        ("qwen_image_edit", "qwen_image_edit_fp8_e4m3fn", None, f"{QWEN}-Edit"),
        ("qwen_image_edit", "Qwen_Image_Edit-Q4_K_M", None, f"{QWEN}-Edit"),
        ("qwen_image_edit", "qwen_image_edit_2509_bf16", None, f"{QWEN}-Edit-2509"),
        ("qwen_image_edit", "qwenImageEdit2511", None, f"{QWEN}-Edit-2511"),
        ("qwen_image_edit", "Qwen-Rapid-AIO-v19", MARKER, f"{QWEN}-Edit-2511"),
        ("qwen_image_edit", "qwen_image_2512_special_edition", None, QWEN),
        ("qwen_image21", "edit_2511", None, f"{QWEN}-2.1"),
    ],
)
def test_marker_or_name_selects_the_configs(save_denoiser, family, name, markers, source):
    assert SingleFile(save_denoiser(family, f"{name}.safetensors", markers)).architecture.config_source == source


@pytest.mark.parametrize(
    ("family", "name", "markers", "title"),
    [
        ("flux_kontext", "merge", None, "FLUX.1 Kontext"),
        ("qwen_image_edit_2511", "myQwenEdit_v2", None, ""),
        ("qwen_image_edit_2511", "qwen_2511", None, ""),
        ("qwen_image_edit_2511", "qwen_image_edit_2509", MARKER, ""),
    ],
)
def test_hint_or_conflict_requires_parts(get_editing_pipeline, save_denoiser, family, name, markers, title):
    path, (directory, pipeline) = (
        save_denoiser(family, f"{name}.safetensors", markers, title),
        get_editing_pipeline(family),
    )
    with pytest.raises(SetupError, match=r"it has the keys of .*, but .* set `parts` to .*(Kontext-dev|Edit-2511) or"):
        locate_files(ModelSpec(str(path)))
    assert_weights_match(ModelSpec(str(path), parts=str(directory)), pipeline)


def test_marked_file_loads_with_downloaded_processor(get_editing_pipeline, save_denoiser, hub, tmp_path):
    directory, pipeline = get_editing_pipeline("qwen_image_edit_2511")
    hub.repositories[f"{QWEN}-Edit-2511"] = directory
    encoder = save_tensors(convert_text_encoder(pipeline.text_encoder), tmp_path / "qwen_2.5_vl_7b.safetensors")
    path = save_denoiser("qwen_image_edit_2511", "a-Lightning-8steps.safetensors", MARKER)
    spec = ModelSpec(str(path), text_encoders=(encoder,))
    info = load_model(spec).info
    assert (info.family, info.max_reference_images) == ("qwen_image_edit", 3)
    assert (info.defaults["steps"], info.defaults["guidance"], info.preconditioner.flow_shift) == (8, 1, 3)
    assert hub.get_downloaded_weights() == ["vae/diffusion_pytorch_model.safetensors"]
    assert_weights_match(spec, pipeline)


@pytest.mark.parametrize("vision_prefix", ["model.visual", "visual"])
def test_qwen_image21_loads_from_comfyui_files(get_editing_pipeline, tmp_path, vision_prefix):
    directory, pipeline = get_editing_pipeline("qwen_image21")
    denoiser = dict(pipeline.transformer.state_dict())
    for key in [key for key in denoiser if "gate_layer" in key]:
        parts = denoiser.pop(key), denoiser.pop(key.replace("gate_layer", "proj"))
        denoiser[key.replace("gate_layer", "gate_up")] = torch.cat(parts)
    encoder = rename_keys(pipeline.text_encoder.state_dict(), {"language_model.": "", "model.visual": vision_prefix})
    vae = rename_keys(pipeline.vae.state_dict(), WAN_22_VAE_RULES)
    vae = {
        key: tensor[:, :, None] if "residual" in key and tensor.dim() == 4 else tensor for key, tensor in vae.items()
    }
    spec = ModelSpec(
        save_tensors(denoiser, tmp_path / "denoiser.safetensors"),
        parts=copy_configs(directory, tmp_path / "parts"),
        vae=save_tensors(vae, tmp_path / "vae.safetensors"),
        text_encoders=(save_tensors(encoder, tmp_path / "encoder.safetensors"),),
    )
    assert_weights_match(spec, pipeline)


def test_fused_gate_up_lora_is_split_between_its_layers(get_editing_pipeline, tmp_path):
    directory, pipeline = get_editing_pipeline("qwen_image21")
    mlp, stem = (
        pipeline.transformer.transformer_blocks[1].img_mlp,
        "diffusion_model.transformer_blocks.1.img_mlp.gate_up",
    )
    down, up = torch.randn(2, mlp.proj.in_features), torch.randn(2 * mlp.proj.out_features, 2)
    lora = save_tensors({f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}, tmp_path / "a.safetensors")
    merged = load_model(ModelSpec(str(directory), loras=(Lora(lora),))).network.denoiser.transformer_blocks[1].img_mlp
    actual, base = (torch.cat([each.gate_layer.weight, each.proj.weight]) for each in (merged, mlp))
    torch.testing.assert_close(actual, base + up @ down)


@pytest.mark.parametrize("family", ["qwen_image_edit_2511", "qwen_image21"])
def test_gguf_encoder_needs_its_mmproj(get_editing_pipeline, tmp_path, monkeypatch, family):
    directory, pipeline = get_editing_pipeline(family)
    architecture, writer_class = "qwen3vl" if family == "qwen_image21" else "qwen2vl", gguf.GGUFWriter
    monkeypatch.setattr(gguf, "GGUFWriter", lambda path, _: writer_class(path, architecture))
    text, mmproj = save_gguf_encoder(pipeline.text_encoder, tmp_path)
    spec = ModelSpec(str(directory), text_encoders=(mmproj, text))
    assert_weights_match(spec, pipeline)
    assert [str(path) for path in locate_files(spec).weights["text_encoder"].paths] == [text, mmproj]
    with pytest.raises(SetupError, match=r"encoder\.gguf has no vision tower, .* its one mmproj GGUF file, and has 0"):
        load_model(ModelSpec(str(directory), text_encoders=(text,)))
    with pytest.raises(SetupError, match=r"mmproj\.gguf, which only completes the GGUF text encoder"):
        load_model(ModelSpec(str(directory), text_encoders=(mmproj,)))


def test_missing_processor_is_named(get_editing_pipeline, tmp_path):
    directory, _ = get_editing_pipeline("qwen_image_edit_2511")
    shutil.copytree(directory, tmp_path / "model", ignore=shutil.ignore_patterns("processor"))
    with pytest.raises(SetupError, match="has no processor; copy that directory"):
        load_model(str(tmp_path / "model"))


def test_memory_plan_reserves_nothing_for_controlnets_on_kontext(get_editing_pipeline):
    create_plan = create_planner(ModelSpec(str(get_editing_pipeline("flux_kontext")[0])))
    assert create_plan(Placement("cuda", has_controlnets=True)).usage == create_plan(Placement("cuda")).usage
