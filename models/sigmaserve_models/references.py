"""How each family resizes reference images. The API process calls these rules, so this module does not import torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]  # Width and height, in pixels.


@dataclass(frozen=True)
class ReferenceRule:
    """Scales a reference image up or down to about `area` pixels, with each side rounded to a `multiple`."""

    multiple: int
    area: int = 1024**2
    # The index of the reference that sets the default output size.
    output_size_index: int = 0
    min_side: int = 1
    max_aspect_ratio: float = 8

    def get_size(self, width: int, height: int) -> Size:
        """Return the size at which the VAE encodes a reference of this size."""
        scaled_width = math.sqrt(self.area * (width / height))
        columns, rows = (round(side / self.multiple) for side in (scaled_width, scaled_width / (width / height)))
        return max(1, columns) * self.multiple, max(1, rows) * self.multiple

    def get_output_size(self, sizes: Sequence[Size]) -> Size:
        """Return the default output size for references of these original sizes."""
        return self.get_size(*sizes[self.output_size_index])

    def resize(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Convert [height, width, channels] to the size that `get_size` returns."""
        image = Image.fromarray(pixels)
        return np.asarray(image.resize(self.get_size(*image.size), Image.Resampling.LANCZOS))


@dataclass(frozen=True)
class NearestSizeRule(ReferenceRule):
    """FLUX.1 Kontext's rule: stretch an image to the one of `sizes` with the nearest aspect ratio."""

    sizes: tuple[Size, ...] = ()

    def get_size(self, width: int, height: int) -> Size:
        aspect_ratio = (width // self.multiple) / (height // self.multiple)
        return min(self.sizes, key=lambda size: abs(aspect_ratio - size[0] / size[1]))


@dataclass(frozen=True)
class CroppingRule(ReferenceRule):
    """FLUX.2's rule: scale down only an image larger than `area`, then center-crop each side to a `multiple`."""

    def get_size(self, width: int, height: int) -> Size:
        columns, rows = (side // self.multiple for side in self._limit_area(width, height))
        return columns * self.multiple, rows * self.multiple

    def resize(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        image = Image.fromarray(pixels)
        width, height = self.get_size(*image.size)
        image = image.resize(self._limit_area(*image.size), Image.Resampling.LANCZOS)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return np.asarray(image.crop((left, top, left + width, top + height)))

    def _limit_area(self, width: int, height: int) -> Size:
        scale = min(1, math.sqrt(self.area / (width * height)))
        return int(width * scale), int(height * scale)
