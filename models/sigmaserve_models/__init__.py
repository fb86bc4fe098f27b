"""Diffusion models as one denoiser D(x, σ), and samplers as tables of coefficients."""

import os

# huggingface_hub reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
