"""Text encoders. None truncates a prompt: the service rejects a prompt that exceeds `prompt_limit`."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sigmaserve_models.info import PromptLimit, PromptSyntax
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.offload import get_execution_device
from sigmaserve_models.prompt_syntax import Token, split_chunks

_MAX_CLIP_CHUNKS = 6
_MAX_MEAN_CORRECTION = 50  # A larger factor could overflow fp16.
_MAX_LANGUAGE_MODEL_TOKENS = 512
# A language model's output is padded to a multiple of this, so that most prompts can share a batch.
_PADDING_MULTIPLE = 128


class TextEncoder:
    """A tokenizer and its network. A subclass adds `encode`."""

    def __init__(self, tokenizer: Any, network: Any, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._network = network
        self.prompt_limit = PromptLimit(max_tokens, tokenizer.backend_tokenizer.to_str())

    def get_padded_length(self, prompt: str, syntax: PromptSyntax) -> int:
        """Return the length to pass to `encode`, in the encoder's own unit. It is 0 if the length is fixed."""
        return 0

    def _run_network(self, token_ids: list[int], **options: Any) -> Any:
        input_ids = torch.tensor([token_ids], device=get_execution_device(self._network))
        return self._network(input_ids=input_ids, **options)


class ClipOutput(NamedTuple):
    last_hidden_state: Tensor  # [tokens, width]: layer `-clip_skip`, after the final layer norm.
    penultimate_hidden_state: Tensor  # [tokens, width]: layer `-max(clip_skip, 2)`, without the final layer norm.
    pooled: Tensor  # [width], from the last layer of the first chunk, without prompt weights.


class ClipEncoder(TextEncoder):
    """CLIP has a context of 75 tokens, so a longer prompt is encoded in chunks that are concatenated."""

    def __init__(self, tokenizer: Any, network: Any) -> None:
        self._chunk_size = min(tokenizer.model_max_length, network.config.max_position_embeddings) - 2  # BOS and EOS.
        super().__init__(tokenizer, network, _MAX_CLIP_CHUNKS * self._chunk_size)
        self.prompt_limit = self.prompt_limit._replace(chunk_size=self._chunk_size)
        self.config = network.config

    def get_padded_length(self, prompt: str, syntax: PromptSyntax) -> int:
        """Return the number of chunks."""
        return len(self._split_chunks(prompt, syntax))

    def encode(self, prompt: str, chunk_count: int, syntax: PromptSyntax = "literal", clip_skip: int = 1) -> ClipOutput:
        """Encode the first `chunk_count` chunks of the prompt, padding it if it has fewer."""
        chunks = [*self._split_chunks(prompt, syntax), *[[]] * chunk_count][:chunk_count]
        last, penultimate, pooled = zip(*(self._encode_chunk(chunk, clip_skip) for chunk in chunks), strict=True)
        return ClipOutput(torch.cat(last), torch.cat(penultimate), pooled[0])

    def _split_chunks(self, prompt: str, syntax: PromptSyntax) -> list[list[Token]]:
        return split_chunks(prompt, syntax, partial(_tokenize, self._tokenizer), self._chunk_size)

    def _encode_chunk(self, chunk: list[Token], clip_skip: int) -> ClipOutput:
        tokenizer = self._tokenizer
        padding = [tokenizer.pad_token_id] * (self._chunk_size - len(chunk))
        input_ids = [tokenizer.bos_token_id, *(token.id for token in chunk), tokenizer.eos_token_id, *padding]
        output = self._run_network(input_ids, output_hidden_states=True)
        last, penultimate = output.last_hidden_state[0], output.hidden_states[-max(clip_skip, 2)][0]
        if clip_skip > 1:
            last = getattr(self._network, "text_model", self._network).final_layer_norm(penultimate)
        weights = [1.0, *(token.weight for token in chunk), *[1.0] * (1 + len(padding))]
        pooled = output.text_embeds if "text_embeds" in output else output.pooler_output
        return ClipOutput(apply_prompt_weights(last, weights), apply_prompt_weights(penultimate, weights), pooled[0])


class T5Encoder(TextEncoder):
    """Pads to `sequence_length` with no attention mask, as the denoisers were trained."""

    def __init__(self, tokenizer: Any, network: Any, sequence_length: int) -> None:
        super().__init__(tokenizer, network, sequence_length - 1)
        self._sequence_length = sequence_length

    def encode(self, prompt: str) -> Tensor:
        """Return [sequence_length, width]."""
        token_ids = [*_tokenize(self._tokenizer, prompt), self._tokenizer.eos_token_id]
        padding = [self._tokenizer.pad_token_id] * (self._sequence_length - len(token_ids))
        hidden_states: Tensor = self._run_network(token_ids + padding)[0][0]
        return hidden_states


class LanguageModelEncoder(TextEncoder):
    """The hidden states of a chat model at `layer`, for the prompt in place of "{}" in `template`.

    The first `dropped_tokens` tokens of the template are not passed to the denoiser.
    """

    def __init__(self, tokenizer: Any, network: Any, template: str, *, layer: int, dropped_tokens: int = 0) -> None:
        self._prefix, _, self._suffix = template.partition("{}")
        self._layer = layer
        self._dropped_tokens = dropped_tokens
        template_length = len(_tokenize(tokenizer, self._prefix + self._suffix)) - dropped_tokens
        super().__init__(tokenizer, network.base_model, _MAX_LANGUAGE_MODEL_TOKENS - template_length)

    def get_padded_length(self, prompt: str, syntax: PromptSyntax) -> int:
        token_count = len(self._tokenize_with_template(prompt)) - self._dropped_tokens
        return math.ceil(token_count / _PADDING_MULTIPLE) * _PADDING_MULTIPLE

    def encode(self, prompt: str, padded_length: int) -> Condition:
        """Return `encoder_hidden_states` [padded_length, width], and `text_length`, their count before padding."""
        output = self._run_network(self._tokenize_with_template(prompt), output_hidden_states=True, use_cache=False)
        states = output.hidden_states[self._layer][0, self._dropped_tokens :]
        padded = nn.functional.pad(states, (0, 0, 0, padded_length - len(states)))
        return {"encoder_hidden_states": padded, "text_length": torch.tensor(len(states))}

    def _tokenize_with_template(self, prompt: str) -> list[int]:
        return _tokenize(self._tokenizer, self._prefix + prompt + self._suffix)


def apply_prompt_weights(hidden_states: Tensor, weights: list[float]) -> Tensor:
    """Scale each token of one chunk, [tokens, width], then restore the chunk's mean, as A1111 does."""
    if all(weight == 1 for weight in weights):
        return hidden_states
    original = hidden_states.float()
    weighted = original * torch.tensor(weights, device=original.device)[:, None]
    correction = original.mean() / weighted.mean()
    # If the weighted values cancel, the correction is unbounded or is rounding error.
    is_stable = (correction.abs() <= _MAX_MEAN_CORRECTION) & (weighted.mean().abs() > 1e-5 * weighted.abs().mean())
    return (weighted * torch.where(is_stable, correction, 1.0)).to(hidden_states.dtype)


def _tokenize(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
