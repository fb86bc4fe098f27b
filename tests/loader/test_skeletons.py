"""Building modules without weights."""

from concurrent.futures import ThreadPoolExecutor

import diffusers
import torch

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.skeletons import create_skeleton, read_lazy_modules
from sigmaserve_models.spec import ModelSpec


def test_parameters_are_meta_and_computed_buffers_are_real(get_saved_pipeline):
    directory, pipeline = get_saved_pipeline("z_image")
    skeleton = read_lazy_modules(locate_files(ModelSpec(str(directory))))["text_encoder"].skeleton
    assert all(parameter.is_meta for parameter in skeleton.parameters())
    assert torch.equal(skeleton.rotary_emb.inv_freq, pipeline.text_encoder.rotary_emb.inv_freq)


def test_tied_weight_has_one_tensor(get_saved_pipeline):
    directory, _ = get_saved_pipeline("flux")
    skeleton, tensors = read_lazy_modules(locate_files(ModelSpec(str(directory))))["text_encoder_2"]
    assert skeleton.encoder.embed_tokens.weight is skeleton.shared.weight
    assert tensors.keys() == dict(skeleton.named_parameters()).keys()


def test_other_threads_build_real_modules_meanwhile(monkeypatch):
    def build_on_both_threads(config):
        with ThreadPoolExecutor() as executor:
            return torch.nn.Sequential(torch.nn.Linear(1, 1), executor.submit(torch.nn.Linear, 1, 1).result())

    monkeypatch.setattr(diffusers.UNet2DModel, "from_config", build_on_both_threads)
    assert [layer.weight.is_meta for layer in create_skeleton("diffusers", "UNet2DModel", {})] == [True, False]
    assert not torch.nn.Linear(1, 1).weight.is_meta
