"""What a LoRA's header decides: rejections, the summary, and the modifiers of the weights hash."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.header import LoraError
from sigmaserve_models.loader.lora.keys import is_lora
from sigmaserve_models.loader.lora.merge import LoraMerger
from sigmaserve_models.loader.lora.names import LayerIndex
from sigmaserve_models.loader.lora.summary import LoraSummary, describe_lora
from sigmaserve_models.spec import Lora
from tests.support.lora_files import LoraData, get_layouts, get_writer

LAYER = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k"  # Its weight is [32, 16].
DOWN, UP = f"{LAYER}.lora_down.weight", f"{LAYER}.lora_up.weight"


def create_tensors(changes):
    """Return a valid LoRA's tensors with `changes`: a shape or a tensor for each key, or None to remove it."""
    shapes = {DOWN: (2, 16), UP: (32, 2), f"{LAYER}.alpha": ()} | changes
    return {
        key: torch.ones(value) if isinstance(value, tuple) else value
        for key, value in shapes.items()
        if value is not None
    }


def open_lora(path, family="stable_diffusion"):
    return LoraFile(Path(path), LayerIndex(get_writer(family).modules), "ink")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, "lora_down.weight', but not that layer's `up` tensor"),
        ({"lora_unet_conv_in.alpha": ()}, "'lora_unet_conv_in.alpha', but no factors"),
        ({UP: (32, 3)}, r"cannot be multiplied: .*lora_up.weight' is \[32, 3\], .*lora_down.weight' is \[2, 16\]"),
        ({DOWN: (2, 2048)}, r"changes a \[32, 2048\] weight, but unet.mid_block.*to_k has \[32, 16\].*for SDXL"),
        ({DOWN: (0, 16), UP: (32, 0)}, r"with shape \[32, 0\], which is not a matrix"),
        ({DOWN: torch.ones(2, 16, dtype=torch.int8)}, "lora_down.weight' as I8"),
        ({f"{LAYER}.alpha": (2,)}, r"alpha' with shape \[2\], which must be one number"),
        ({f"{LAYER}.dora_scale": (1, 32)}, "dora_scale' has 32 values, but unet.mid_block.*to_k needs 16"),
        ({f"{LAYER}.diff_b": (5,)}, "diff_b' has 5 values"),
        ({f"{LAYER}.hada_w1_a": (32, 2)}, "hada_w1_a', which is no part of that layer's LoRA"),
        ({f"{LAYER}.lora_A.weight": (2, 16)}, "has both .*lora_A.weight' and .*lora_down.weight'"),
        ({f"{LAYER}.oft_blocks": (4, 8, 8)}, "has the OFT tensor .*oft_blocks'"),
        ({"unet.conv_in.bias": (16,)}, "replaces the bias 'unet.conv_in.bias'"),
        ({f"{LAYER}.unknown": (1,)}, "to_k.unknown', whose suffix belongs to no supported algorithm"),
        ({"lora_unet_other.diff": (4, 4)}, r"'lora_unet_other.diff' names no layer of its unet \(UNet2DCond"),
        ({"lora_te2_text_model_final_layer_norm.diff": (24,)}, "is for text_encoder_2, which the model lacks"),
        ({f"layer{i}.weight": (1,) for i in range(3)}, "is not an adapter: most of its 6 tensors"),
    ],
)
def test_invalid_file_is_rejected_with_key_and_cause(tmp_path, changes, message):
    with pytest.raises(LoraError, match=f"^the LoRA ink .*{message}"):
        open_lora(LoraData(create_tensors(changes)).save(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_factors_and_integer_alpha_are_read(tmp_path, dtype):
    changes = {DOWN: torch.ones(2, 16).to(dtype), UP: torch.ones(32, 2).to(dtype), f"{LAYER}.alpha": torch.tensor(3)}
    [(_, delta)] = open_lora(LoraData(create_tensors(changes)).save(tmp_path)).read_deltas(None)
    assert torch.equal(delta.dense, torch.full((32, 16), 3.0))


def test_alpha_of_full_lokr_may_overflow(tmp_path):
    """Trainers select full matrices with a rank such as 100000, and save that as alpha in fp16."""
    changes = {DOWN: None, UP: None, f"{LAYER}.lokr_w1": (4, 4), f"{LAYER}.lokr_w2": (8, 4)}
    path = LoraData(create_tensors(changes | {f"{LAYER}.alpha": torch.tensor(1e5).half()})).save(tmp_path)
    [(_, delta)] = open_lora(path).read_deltas(None)
    assert torch.equal(delta.dense, torch.ones(32, 16))
    assert get_modifiers("stable_diffusion", path)


def test_sdxl_embedding_of_ai_toolkit_is_skipped(tmp_path):
    path = LoraData(create_tensors({"clip_l": (1, 16), "clip_g": (1, 24)})).save(tmp_path)
    assert sorted(open_lora(path).skipped_keys) == ["clip_g", "clip_l"]


def test_lora_of_another_family_is_named(tmp_path):
    path = get_writer("flux").create(get_layouts("flux")["comfyui_peft"]).save(tmp_path)
    with pytest.raises(LoraError, match=r"double_blocks.* names no layer of its transformer.*seems to be for FLUX\.1"):
        open_lora(path, "sd3")


def test_truncated_file_is_rejected(tmp_path):
    path = Path(LoraData(create_tensors({})).save(tmp_path))
    file = open_lora(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(LoraError, match="is truncated"):
        open_lora(path)
    with pytest.raises(LoraError, match="changed or became unreadable"):
        list(file.read_deltas(None))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "Expecting property name"),
        ("[]", "not a JSON object"),
        (json.dumps({"unet.r": 0}), "r: Input should be greater than 0"),
        (json.dumps({"alpha_pattern": {f"a{i}.*": 1 for i in range(65)}}), "65 regular expressions, .* is 64"),
        (json.dumps({"rank_pattern": {"[": 1}}), "is not a regular expression"),
        (json.dumps({"init_lora_weights": "pissa"}), "'pissa' trains against modified base weights"),
    ],
)
def test_invalid_peft_config_is_rejected(tmp_path, config, message):
    save_file(create_tensors({}), path := tmp_path / "lora.safetensors", {"lora_adapter_metadata": config})
    with pytest.raises(LoraError, match=f"has an invalid PEFT config .*{message}"):
        open_lora(path)


@pytest.mark.parametrize("pattern", ["(.+)+!", "(.|.)" * 60 + "!"], ids=["nested", "alternatives"])
def test_peft_pattern_does_not_backtrack(tmp_path, pattern):
    """A backtracking engine takes exponential time on these."""
    config = {"lora_alpha": 6, "alpha_pattern": {pattern: 1, ".*to_k": 4}}
    save_file(create_tensors({}), path := tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(config)})
    assert [adapter.config_scale for adapter in open_lora(path).header.adapters] == [2]


def test_checkpoint_with_stray_key_is_not_lora():
    assert not is_lora([*get_writer("stable_diffusion").modules["unet"].state_dict(), DOWN, UP])
    assert not is_lora([])
    assert is_lora([DOWN, UP, *(f"bundle_emb.word{i}.clip_l" for i in range(5))])


def test_summary_describes_header(tmp_path):
    changes = {DOWN: (2, 768), f"{LAYER}.dora_scale": (32, 1), "bundle_emb.fox.clip_l": (1, 768)}
    changes |= {
        f"lora_te_fc1.lokr_{name}": shape for name, shape in {"w1": (2, 2), "w2_a": (9, 4), "w2_b": (4, 9)}.items()
    }
    assert describe_lora(Path(LoraData(create_tensors(changes)).save(tmp_path))) == LoraSummary(
        algorithms=("DoRA", "LoKr"),
        layout="kohya",
        min_rank=2,
        max_rank=4,
        layer_counts={"text_encoder": 1, "denoiser": 1},
        family="Stable Diffusion 1",
        skipped_keys=("bundle_emb.fox.clip_l",),
    )


@pytest.mark.parametrize(
    ("family", "layout", "expected"),
    [
        ("flux", "xlabs", ("XLabs", "FLUX.1")),
        ("flux", "onetrainer_legacy", ("OneTrainer", "FLUX.1")),
        ("sd3", "kohya", ("kohya", "Stable Diffusion 3")),
        ("qwen_image", "diffsynth", ("PEFT", "Qwen-Image")),
        ("z_image", "ai_toolkit", ("ComfyUI", "Z-Image")),
        ("dit", "diffusers", ("diffusers", "DiT")),
        ("pixel_unet", "lycoris", ("LyCORIS", None)),
    ],
)
def test_summary_names_layout_and_family(tmp_path, family, layout, expected):
    summary = describe_lora(Path(get_writer(family).create(get_layouts(family)[layout]).save(tmp_path)))
    assert (summary.layout, summary.family) == expected


def get_modifiers(family, path, scale=1.0):
    return LoraMerger([Lora(path, scale)], get_writer(family).modules).get_hash_modifiers()


@pytest.mark.parametrize(
    ("family", "layout", "pattern", "has_modifier"),
    [
        ("sdxl", "kohya", r"attn\d", True),  # diffusers gives attention layers the most common alpha.
        ("sdxl", "kohya", r"ff\.|text_model", False),
        ("sdxl", "diffusers", "", False),
        ("sdxl", "diffusers_metadata", "", False),
        ("flux", "onetrainer", "attn.to", True),  # It ignores these alphas.
        ("flux", "kohya", "_blocks|SelfAttention", True),  # It drops T5's layers,
        ("flux", "kohya", "_blocks|img_in", True),  # and those outside the blocks.
        ("flux", "kohya", "_blocks|text_model.encoder", False),
        ("flux", "xlabs", "", False),
        ("flux", "peft", "", True),  # It does not read adapter_config.json.
        ("qwen_image", "musubi", "transformer_blocks", False),
        ("z_image", "ai_toolkit", "", False),
        ("z_image", "kohya", "layers", False),
        ("z_image", "kohya", "layers|final_layer", True),
    ],
)
def test_hash_has_modifier_only_if_diffusers_merges_differently(tmp_path, family, layout, pattern, has_modifier):
    path = get_writer(family).create(get_layouts(family)[layout], pattern=pattern).save(tmp_path)
    assert bool(get_modifiers(family, path)) == has_modifier
    assert not get_modifiers(family, path, scale=0)


def test_one_alpha_keeps_hash(tmp_path):
    lora = get_writer("sdxl").create(get_layouts("sdxl")["kohya"])
    lora.tensors |= {key: torch.tensor(4.0) for key in lora.tensors if key.endswith(".alpha")}
    assert not get_modifiers("sdxl", lora.save(tmp_path))


def test_scaled_dora_changes_hash(tmp_path):
    path = get_writer("flux").create(get_layouts("flux")["diffusers"], ["dora_peft"], pattern="to_q").save(tmp_path)
    assert not get_modifiers("flux", path)
    assert get_modifiers("flux", path, scale=0.5)


def test_config_beside_file_is_part_of_hash(tmp_path):
    lora = get_writer("dit").create(get_layouts("dit")["peft"])
    modifiers = get_modifiers("dit", lora.save(tmp_path))
    assert modifiers != get_modifiers("dit", replace(lora, config={"lora_alpha": 3}).save(tmp_path))
