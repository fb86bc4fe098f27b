"""Language models whose hidden states at several layers condition the denoiser."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sigmaserve_models.info import PromptSyntax
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.offload import get_execution_device
from sigmaserve_models.modules.text_encoders import LanguageModelEncoder

_SEQUENCE_LENGTH = 512


class StackedEncoder(LanguageModelEncoder):
    """For a denoiser that masks the padding."""

    def __init__(self, tokenizer: Any, network: Any, template: str, layers: Sequence[int], dropped_tokens: int) -> None:
        super().__init__(tokenizer, network, template, layer=max(layers), dropped_tokens=dropped_tokens)
        self._layers = layers

    def encode(self, prompt: str, padded_length: int) -> Condition:
        """Return `encoder_hidden_states` [padded_length, layers, width], and `text_length`, without the padding."""
        states = self._stack_states(self._tokenize_with_template(prompt))
        padded = nn.functional.pad(states, (0, 0, 0, 0, 0, padded_length - len(states)))
        return {"encoder_hidden_states": padded, "text_length": torch.tensor(len(states))}

    def _stack_states(self, token_ids: list[int], **options: Any) -> Tensor:
        states = self._run_network(token_ids, output_hidden_states=True, use_cache=False, **options).hidden_states
        return torch.stack([states[layer][0, self._dropped_tokens :] for layer in self._layers], dim=1)


class FixedLengthEncoder(StackedEncoder):
    """For a denoiser that also attends to the states of the padding tokens, so that those must be computed."""

    def __init__(
        self, tokenizer: Any, network: Any, template: str, layers: Sequence[int], padding_side: Literal["left", "right"]
    ) -> None:
        super().__init__(tokenizer, network, template, layers, dropped_tokens=0)
        self._padding_side = padding_side
        network.config.get_text_config().num_hidden_layers = max(layers)  # The later layers are not loaded.

    def get_padded_length(self, prompt: str, syntax: PromptSyntax) -> int:
        return _SEQUENCE_LENGTH

    def encode(self, prompt: str, padded_length: int) -> Condition:
        """Return `encoder_hidden_states` [padded_length, layers · width]."""
        token_ids = torch.tensor(self._tokenize_with_template(prompt))
        count = padded_length - len(token_ids)
        padding = (count, 0) if self._padding_side == "left" else (0, count)
        mask = nn.functional.pad(torch.ones_like(token_ids), padding)[None].to(get_execution_device(self._network))
        padded_ids = nn.functional.pad(token_ids, padding, value=self._tokenizer.pad_token_id).tolist()
        return {"encoder_hidden_states": self._stack_states(padded_ids, attention_mask=mask).flatten(1)}
