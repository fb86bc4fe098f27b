"""Narrow vision models with random weights, as directories that `--features` takes."""

import json

import torch
from transformers import Dinov2Config, Dinov2Model

CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


def save_feature_model(directory, model=None):
    torch.manual_seed(0)
    (model or Dinov2Model(Dinov2Config(**CONFIG))).save_pretrained(directory)
    preprocessing = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return str(directory)
