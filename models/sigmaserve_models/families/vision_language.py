"""The base class of the families whose text encoder reads the reference images."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from sigmaserve_models.families.base import LatentModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning, ImageInputs, Pixels
from sigmaserve_models.model import Condition, Embeddings
from sigmaserve_models.modules.vision_language import VisionLanguageEncoder

_PADDING_MULTIPLE = 128  # So that most prompts can share a batch.


class VisionLanguageModel(LatentModel):
    """Embeddings depend on the references and can have thousands of tokens, so they are not cached."""

    def __init__(self, components: Components, network: nn.Module, system_prompt: str) -> None:
        super().__init__(components, network)
        self.encoder = VisionLanguageEncoder(*components.get_text_encoder(), components.image_processor, system_prompt)
        self.info = replace(self.info, prompt_limits=(self.encoder.prompt_limit,))

    @abstractmethod
    def encode_prompt(self, prompt: str, references: Sequence[Pixels]) -> tuple[Condition, Condition]:
        """Return the tensors of the text, each [tokens, ...] without padding, and those of the references."""

    def encode_conditioning(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Embeddings:
        prompts = [conditioning.prompt, conditioning.negative_prompt] if conditioning.do_cfg else [conditioning.prompt]
        encoded = [self.encode_prompt(prompt, image_inputs.references) for prompt in prompts]
        max_length = max(len(text["encoder_hidden_states"]) for text, _ in encoded)
        padded_length = math.ceil(max_length / _PADDING_MULTIPLE) * _PADDING_MULTIPLE
        conditions = [_pad_text(text, padded_length) | references for text, references in encoded]
        return Embeddings(conditions[0], conditions[1] if conditioning.do_cfg else None)


def _pad_text(text: Condition, padded_length: int) -> Condition:
    """Return `text` with zeros appended, and with `text_length`, its token count before that."""
    length = len(text["encoder_hidden_states"])
    padded = {name: torch.cat([t, t.new_zeros(padded_length - length, *t.shape[1:])]) for name, t in text.items()}
    return padded | {"text_length": torch.tensor(length)}
