"""A grid of thumbnails."""

import math
from collections.abc import Iterable

from PIL import Image

_MIN_TILE_SIDE, _MAX_TILE_SIDE = 64, 192
_PADDING = 2


def make_image_grid(images: Iterable[Image.Image], columns: int) -> Image.Image:
    """Arrange images in row-major order on a white background, each centered in a cell that fits the largest."""
    tiles = [_make_tile(image) for image in images]
    width, height = (max(tile.size[axis] for tile in tiles) + _PADDING for axis in (0, 1))
    rows = math.ceil(len(tiles) / columns)
    grid = Image.new("RGB", (columns * width + _PADDING, rows * height + _PADDING), "white")
    for index, tile in enumerate(tiles):
        left, top = (width + _PADDING - tile.width) // 2, (height + _PADDING - tile.height) // 2
        grid.paste(tile, (index % columns * width + left, index // columns * height + top))
    return grid


def _make_tile(image: Image.Image) -> Image.Image:
    """Upscale a small image by an integer factor with nearest-neighbor resampling, or downscale a large one."""
    scale = max(1, _MIN_TILE_SIDE // max(image.size))
    tile = image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)
    tile.thumbnail((_MAX_TILE_SIDE, _MAX_TILE_SIDE))
    return tile
