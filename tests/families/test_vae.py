"""Tiled decoding and the preview decoder."""

import torch

from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules import vae
from testing.engines import create_fixed_profile_engine, get_max_rmse, run_request
from testing.tiny_pipelines import make_sdxl, make_vae, save_pipeline


def test_large_image_is_decoded_in_tiles(tmp_path, monkeypatch):
    save_pipeline(make_sdxl, tmp_path)
    request = {"seed": 0, "steps": 2, "width": 32, "height": 32}
    untiled = run_request(create_fixed_profile_engine(load_model(str(tmp_path))), **request)
    monkeypatch.setattr(vae, "MAX_TILE_SIZE", 24)
    model, sides = load_model(str(tmp_path)), []
    model.vae.set_max_untiled_area(30**2)
    model.components["vae"].decoder.register_forward_hook(lambda _, __, output: sides.extend(output.shape[2:]))
    assert get_max_rmse(run_request(create_fixed_profile_engine(model), **request), untiled) < untiled.std() / 2
    assert max(sides) == 24


def test_preview_decoder_inverts_an_affine_encoder():
    kernel = torch.randn(4, 3, 1, 1, generator=torch.Generator().manual_seed(0)).expand(-1, -1, 2, 2)

    class AffineAutoencoder(vae.Autoencoder):
        def encode(self, image):
            return torch.conv2d(image, kernel, stride=2) + 0.3

    autoencoder = AffineAutoencoder(make_vae(), 1.0)
    color = torch.tensor([0.5, -0.7, 0.1]).reshape(3, 1, 1)
    preview = autoencoder.preview_decoder(autoencoder.encode(color.expand(3, 8, 6))[None])
    assert preview.shape == (1, 3, 4, 3)
    assert (preview - color).abs().max() < 0.01
