"""Qwen's vision-language models as text encoders that also read the reference images."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from sigmaserve_models.info import Pixels, PromptLimit
from sigmaserve_models.modules.offload import get_execution_device

_MAX_PROMPT_TOKENS = 512
_USER_ROLE = "<|im_start|>user\n"
_IMAGE_TOKEN = "<|image_pad|>"
IMAGE_PLACEHOLDER = f"<|vision_start|>{_IMAGE_TOKEN}<|vision_end|>"
_SPECIAL_TOKEN = re.compile(r"(<\|\w+\|>)")


class EncodedPrompt(NamedTuple):
    hidden_states: Tensor  # [tokens, width], on the encoder's device.
    is_image: Tensor  # bool [tokens], on the host.


class VisionLanguageEncoder:
    """Encodes a user's message after `system_prompt`, whose own hidden states are dropped."""

    def __init__(self, tokenizer: Any, network: Any, image_processor: Any, system_prompt: str) -> None:
        self._tokenizer, self._network, self._image_processor = tokenizer, network.base_model, image_processor
        # Without its added tokens, "<|image_pad|>" in a prompt is text. As a token it would require another image.
        tokenizer_json = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []})
        self._text_tokenizer = Tokenizer.from_str(tokenizer_json)
        self._text_tokenizer.no_padding()
        self._text_tokenizer.no_truncation()
        self.prompt_limit = PromptLimit(_MAX_PROMPT_TOKENS, tokenizer_json)
        self._system_ids = self._tokenize(f"<|im_start|>system\n{system_prompt}<|im_end|>\n")
        self.role_token_count = len(self._tokenize(_USER_ROLE))  # The hidden states start with these tokens.

    def encode(self, prompt: str, images: Sequence[Pixels], header: str) -> EncodedPrompt:
        """`header` precedes the prompt, and has one `IMAGE_PLACEHOLDER` for each of `images`, which are RGB or RGBA."""
        device, inputs, image_token_counts = get_execution_device(self._network), {}, []
        if images:
            inputs = dict(self._image_processor(list(map(_composite_over_white, images)), return_tensors="pt"))
            image_token_counts = (inputs["image_grid_thw"].prod(-1) // self._image_processor.merge_size**2).tolist()
        template = f"{_USER_ROLE}{header}{{}}<|im_end|>\n<|im_start|>assistant\n"
        # The publisher writes an empty prompt as a space.
        input_ids = torch.tensor([self._system_ids + self._tokenize(template, prompt or " ", image_token_counts)])
        is_image = input_ids == self._tokenizer.convert_tokens_to_ids(_IMAGE_TOKEN)
        # By default, Qwen2.5-VL would silently give an image's tokens the 1D positions of text.
        positions, _ = self._network.get_rope_index(input_ids, is_image.long(), inputs.get("image_grid_thw"))
        inputs |= {"input_ids": input_ids, "position_ids": positions}
        output = self._network(**{name: tensor.to(device) for name, tensor in inputs.items()}, use_cache=False)
        start = len(self._system_ids)
        return EncodedPrompt(output.last_hidden_state[0, start:], is_image[0, start:])

    def _tokenize(self, template: str, text: str = "", image_token_counts: Sequence[int] = ()) -> list[int]:
        """Return the ids of `template` with `text` in place of "{}". Only the template has special tokens."""
        token_ids, counts = [], iter(image_token_counts)
        for piece in _SPECIAL_TOKEN.split(template):
            if _SPECIAL_TOKEN.fullmatch(piece):
                count = next(counts) if piece == _IMAGE_TOKEN else 1
                token_ids += [self._tokenizer.convert_tokens_to_ids(piece)] * count
            else:
                token_ids += self._text_tokenizer.encode(piece.replace("{}", text), add_special_tokens=False).ids
        return token_ids


def _composite_over_white(pixels: Pixels) -> Image.Image:
    image = Image.fromarray(pixels).convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
