"""`sigmaserve inspect`."""

import pytest
import torch
from typer.testing import CliRunner

from sigmaserve.cli import app
from sigmaserve_models.loader.tensors import LazyTensor
from testing.server import ROOT
from testing.tiny_pipelines import make_sdxl, save_pipeline
from tests.support.original_layout import convert_vae, save_single_file, save_tensors


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("inspect")
    pipeline = save_pipeline(make_sdxl, root / "parts")
    save_single_file(pipeline, root / "mixLightning.safetensors", {"v_pred": torch.empty(0)}, torch.float16)
    save_tensors(convert_vae(pipeline.vae), root / "vae.safetensors")
    layer = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    factors = {f"{layer}.lora_down.weight": torch.ones(4, 2048), f"{layer}.lora_up.weight": torch.ones(640, 4)}
    save_tensors(factors, root / "lora.safetensors")
    save_tensors({"\x1b[2Jkey": torch.ones(1)}, root / "other.safetensors")
    (root / "models.toml").write_text('[mixLightning]\nparts = "parts"\n[unrelated]\n')
    return root


def run_inspect(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
    assert result.exit_code == exit_code, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def keep_logging(monkeypatch):
    monkeypatch.setattr("sigmaserve.cli.options.configure_logging", lambda: None)


def test_checkpoint_report_reads_no_weights(root, monkeypatch):
    monkeypatch.delattr(LazyTensor, "read")
    arguments = root / "mixLightning.safetensors", "--settings", root / "models.toml", "--max-device-memory"
    report = run_inspect(*arguments, 8)
    assert "prediction = v, by the marker v_pred" in report
    assert "distillation = lightning, by 'lightning' in mixLightning.safetensors" in report
    assert "MB of float16" in report
    assert "of 8.0 GB" in report
    assert "It does not fit" in run_inspect(*arguments, 0.01)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("vae", ["VAE"]), ("lora", ["Type: LoRA", "Layout: kohya", "Rank: 4", "Base model: SDXL"])],
)
def test_component_files(root, name, expected):
    report = run_inspect(root / f"{name}.safetensors", "--device", "cpu")
    assert all(text in report for text in expected)


def test_trained_file():
    report = run_inspect(ROOT / "tests/formats/trained-1.safetensors", "--device", "cpu")
    assert "sigmaserve train" in report
    assert "Memory on cpu" in report


def test_unknown_file_is_described_with_escapes(root, caplog):
    assert r"\x1b[2Jkey" in run_inspect(root / "other.safetensors", "--device", "cpu", exit_code=1)
    assert "not recognized" in caplog.text
