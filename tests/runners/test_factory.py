"""The resolution of `--device` and `--precision`, with the driver and torch's CUDA API mocked."""

import re
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.runners import factory
from sigmaserve.runners.factory import resolve_devices
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.utils.errors import SetupError
from testing.engines import make_convolution_model
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_machine(monkeypatch):
    """Return a function that sets what torch sees, and what `nvidia-smi` prints if `driver` is given."""

    def mock(gpu_count=0, cuda="13.0", driver=None, capability=(9, 0), architectures=CUDA_13_ARCHITECTURES):
        def run_nvidia_smi(command, **options):
            if driver == "broken":
                return subprocess.CompletedProcess(command, 18, "Driver/library version mismatch\n", "")
            if "--query-gpu=compute_cap" not in command:
                return subprocess.CompletedProcess(command, 0, f"{driver}, NVIDIA Card\n", "")
            return subprocess.CompletedProcess(
                command, 0 if capability else 2, "{}.{}\n".format(*capability or "??"), ""
            )

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(shutil, "which", lambda name: driver and name)
        monkeypatch.setattr(subprocess, "run", run_nvidia_smi)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("Error 802: system not yet initialized")))
        results = {"device_count": gpu_count, "is_available": gpu_count > 0, "get_arch_list": architectures}
        for name, result in (results | {"get_device_capability": capability, "get_device_name": "NVIDIA Card"}).items():
            monkeypatch.setattr(torch.cuda, name, Mock(return_value=result))

    return mock


@pytest.mark.parametrize(
    ("gpu_count", "requested", "expected"),
    [
        (0, "auto", "cpu"),
        (2, "auto", "cuda:0,cuda:1"),
        (2, "cuda", "cuda:0,cuda:1"),
        (2, "cuda:1,cuda:1", "cuda:1,cuda:1"),
        (2, "cpu,cpu", "cpu,cpu"),
        (0, "cuda", SetupError("needs a GPU")),
        (1, "cuda:1", SetupError("does not exist; available: cuda:0")),
        (1, "cuda:0,cpu", SetupError("of one device type")),
        (1, "gpu", SetupError("must be auto, cpu, cuda")),
    ],
)
def test_resolve_devices(mock_machine, gpu_count, requested, expected):
    mock_machine(gpu_count)
    if isinstance(expected, SetupError):
        with pytest.raises(SetupError, match=re.escape(str(expected))):
            resolve_devices(tuple(requested.split(",")))
    else:
        assert ",".join(resolve_devices(tuple(requested.split(",")))) == expected


@pytest.mark.parametrize("requested", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"driver": "580.65.06", "cuda": None}, "has no CUDA support; .*whl/cu130"),
        ({"driver": "580.65.06", "cuda": None, "capability": (6, 1)}, "has no CUDA support; .*whl/cu126"),
        ({"driver": "550.54.15"}, "driver 550.54.15, but torch .* for CUDA 13.0 needs 580 or newer; .*whl/cu126"),
        ({"driver": "570.86", "capability": (12, 0)}, "needs 580 or newer; .*whl/cu129"),
        ({"driver": "470.82", "capability": None}, "needs 580 or newer; install NVIDIA driver 580"),
        ({"driver": "470.82", "capability": (3, 7)}, "no supported torch build runs on this GPU"),
        ({"driver": "580.65.06"}, "cannot initialize CUDA .Error 802"),
        ({"gpu_count": 1, "capability": (7, 0)}, "capability 7.0, but torch .* only for sm_75, .*whl/cu126"),
        ({"gpu_count": 1, "capability": (12, 0), "cuda": "12.6", "architectures": ["sm_90"]}, "whl/cu129"),
    ],
)
def test_gpu_that_torch_cannot_use_is_an_error_with_the_remedy(mock_machine, machine, message, requested):
    mock_machine(**machine)
    with pytest.raises(SetupError, match=f"NVIDIA Card.*{message}.*--device cpu"):
        resolve_devices((requested,))
    assert resolve_devices(("cpu",)) == ("cpu",)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (10, 3), (12, 1), (13, 0)])
def test_later_minor_version_or_ptx_is_supported(mock_machine, capability):
    mock_machine(1, capability=capability)
    assert resolve_devices(("auto",)) == ("cuda:0",)


def test_auto_uses_cpu_if_gpus_are_hidden(mock_machine, monkeypatch, caplog):
    mock_machine(driver="580.65.06")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (resolve_devices(("auto",)), caplog.messages) == (("cpu",), [])


def test_failure_of_nvidia_smi_is_reported(mock_machine, caplog):
    mock_machine(driver="broken")
    assert resolve_devices(("auto",)) == ("cpu",)
    assert "version mismatch" in caplog.text
    with pytest.raises(SetupError, match="version mismatch"):
        resolve_devices(("cuda",))


def create_simulated_backend(monkeypatch, device, has_bf16, precision="auto"):
    monkeypatch.setattr(factory, "CudaDevice", lambda name, deterministic: device)
    monkeypatch.setattr(factory, "supports_bf16", lambda device: has_bf16)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, "")  # So that it is restored.
    return factory.create_backend((str(device.torch),), 0, ComputeConfig(precision=precision))


@pytest.mark.parametrize(
    ("family", "has_bf16", "precision", "expected"),  # Expected: the denoiser, the text encoder and the VAE.
    [
        ("stable_diffusion", True, "auto", "fp16 fp16 bf16"),
        ("sdxl", False, "auto", "fp16 fp16 fp32"),
        ("sdxl", True, "bf16", "bf16 bf16 bf16"),
        ("flux", True, "auto", "bf16 bf16 bf16"),
        ("qwen_image", False, "auto", "fp32 fp32 fp32"),
        ("z_image", False, "auto", "fp32 fp32 fp32"),
        ("z_image", True, "auto", "bf16 bf16 bf16"),
    ],
)
def test_auto_precision_is_declared_by_family(tmp_path, monkeypatch, device, family, has_bf16, precision, expected):
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    placement, create_runner = create_simulated_backend(monkeypatch, device, has_bf16, precision)
    model = load_model(str(tmp_path), placement)
    modules = model.network.denoiser, model.components["text_encoder"], model.components["vae"]
    assert [module.dtype for module in modules] == [factory.DTYPES[name] for name in expected.split()]
    assert create_runner(model).precision == expected.split()[0]


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_of_user_module_is_never_fp16(monkeypatch, device, has_bf16, expected):
    backend = create_simulated_backend(monkeypatch, device, has_bf16)
    assert backend.create_runner(make_convolution_model()).precision == expected
