"""Reference images as extra tokens of the denoiser."""

import hashlib
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sigmaserve_models.info import Pixels
from sigmaserve_models.model import Condition, pixels_to_tensor
from sigmaserve_models.modules.vae import Autoencoder
from sigmaserve_models.references import ReferenceRule

_CACHE_SIZE = 16  # In images. Their latents are on the host, at about 2 MB each.

# Maps a reference's index and its grid of tokens, (index, rows, columns), to the coordinates of its first token.
OriginFunction = Callable[[int, int, int], tuple[int, int, int]]


class ReferenceLatentEncoder:
    """Resizes and encodes reference images, with an LRU cache: a sequence of edits often repeats its references."""

    def __init__(self, vae: Autoencoder, rule: ReferenceRule) -> None:
        self._vae, self._rule = vae, rule
        self._cache: dict[tuple[tuple[int, ...], bytes], Tensor] = {}
        self._lock = threading.Lock()

    def encode_latents(self, pixels: Pixels) -> Tensor:
        """Return [channels, height, width], on the host."""
        key = pixels.shape, hashlib.sha256(pixels.tobytes()).digest()
        with self._lock:
            latent = self._cache.pop(key, None)
            if latent is None:
                latent = self._vae.encode(pixels_to_tensor(self._rule.resize(pixels)) * 2 - 1).cpu()
            self._cache[key] = latent
            if len(self._cache) > _CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
        return latent


class ReferenceEncoder(ReferenceLatentEncoder):
    def __init__(self, vae: Autoencoder, rule: ReferenceRule, get_origin: OriginFunction, patch_size: int = 2) -> None:
        super().__init__(vae, rule)
        self._get_origin, self._patch_size = get_origin, patch_size

    def encode(self, references: Sequence[Pixels]) -> Condition:
        """Return the tokens of all `references` in order, on the host. Without references there are 0 tokens.

        `reference_tokens` is [tokens, channels · patch_size²], as `pack_latents` orders it. `reference_positions` is
        [tokens, 3]: the frame, row and column of each token, as integers. The images' count and sizes are thus data, so
        one traced graph serves all of them, and requests with equal token counts share a batch.
        """
        tokens = [torch.zeros(0, self._vae.channels * self._patch_size**2)]
        positions = [torch.zeros(0, 3, dtype=torch.long)]
        for index, pixels in enumerate(references):
            grid = torch.nn.functional.pixel_unshuffle(self.encode_latents(pixels), self._patch_size)
            _, rows, columns = grid.shape
            offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
            tokens.append(grid.flatten(1).T)
            positions.append(offsets + torch.tensor(self._get_origin(index, rows, columns)))
        return {"reference_tokens": torch.cat(tokens), "reference_positions": torch.cat(positions)}
