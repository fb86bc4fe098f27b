"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray 2016), which needs a quarter of the multiplications.

Each 4×4 output tile is Aᵀ[(G·w·Gᵀ) ⊙ (Bᵀ·d·B)]A, where d is the 6×6 input patch around it. Summed over the input
channels, the elementwise product ⊙ becomes 36 matmuls.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from sigmaserve.runners.openvino.passes.graph import Value, gather_pixels, get_shape, matmul, reshape

_TILE_SIZE, _PATCH_SIZE = 4, 6
WEIGHT_EXPANSION = _PATCH_SIZE**2 // 3**2  # The size of a transformed weight relative to the original.

# Toom-Cook interpolation points, in addition to ∞. Among the sets whose transforms are exact in bf16, this one
# amplifies rounding errors least.
_POINTS = [0, 1, -1, 2, -0.5]


def build_transforms(points: list[float]) -> list[NDArray[np.float32]]:
    """Return G, Bᵀ and Aᵀ for flattened 2D weights, patches and products. A patch's side is len(points) + 1."""
    x, patch_size = np.array(points), len(points) + 1

    def build_vandermonde(term_count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(x, term_count, increasing=True), np.eye(term_count)[-1]])

    # The Lagrange denominators are folded into the weight transform.
    denominators = np.append([np.prod(point - x[point != x]) for point in x], 1)[:, None]
    input_transform = (np.linalg.inv(build_vandermonde(patch_size)).T * denominators).round(9)
    transforms = build_vandermonde(3) / denominators, input_transform, build_vandermonde(patch_size - 2).T
    return [np.kron(transform, transform).astype(np.float32) for transform in transforms]


_WEIGHT_TRANSFORM, _INPUT_TRANSFORM, _OUTPUT_TRANSFORM = build_transforms(_POINTS)


def is_same_convolution(convolution: ov.Node, kernel_size: int) -> bool:
    """Return whether `convolution` has this `kernel_size`, stride 1, dilation 1 and "same" padding."""
    padding = [kernel_size // 2] * 2
    expected = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": padding, "pads_end": padding}
    has_size = list(convolution.input_value(1).partial_shape)[2:] == [kernel_size, kernel_size]
    return bool(has_size and expected.items() <= convolution.get_attributes().items())


def get_tile_grid(height: int, width: int) -> tuple[int, int]:
    """Return the number of tiles along each axis."""
    return -(-height // _TILE_SIZE), -(-width // _TILE_SIZE)


def transform_weight(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """Transform [out_channels, in_channels, 3, 3] to [36, out_channels, in_channels]."""
    return (_WEIGHT_TRANSFORM @ weight.reshape(-1, 9).T).reshape(-1, *weight.shape[:2])


def convolve(x: Value, weight: NDArray[np.float32]) -> Value:
    """Convolve x, [batch, height, width, in_channels], with a transformed `weight`, at stride 1 and padding 1."""
    batch_size, height, width, in_channels = get_shape(x)
    out_channels, patch_area = weight.shape[1], _PATCH_SIZE**2
    patches = gather_pixels(x, _get_patch_indices(batch_size, height, width))
    patches = reshape(matmul(_INPUT_TRANSFORM, reshape(patches, patch_area, -1)), patch_area, -1, in_channels)
    products = ops.matmul(patches, ops.constant(weight, shared_memory=True), transpose_a=False, transpose_b=True)
    tiles = reshape(matmul(_OUTPUT_TRANSFORM, reshape(products, patch_area, -1)), -1, out_channels)
    return gather_pixels(tiles, _get_output_indices(batch_size, height, width))


def _get_patch_indices(batch_size: int, height: int, width: int) -> NDArray[np.int64]:
    """Return the flat input index of each element of each patch. Padding has an index out of range."""
    shape = (_PATCH_SIZE, _PATCH_SIZE, batch_size, *get_tile_grid(height, width))
    offset_y, offset_x, row, tile_y, tile_x = np.indices(shape, sparse=True)
    y, x = _TILE_SIZE * tile_y + offset_y - 1, _TILE_SIZE * tile_x + offset_x - 1
    in_bounds = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return np.where(in_bounds, (row * height + y) * width + x, batch_size * height * width).ravel()


def _get_output_indices(batch_size: int, height: int, width: int) -> NDArray[np.int64]:
    """Return the flat index of each output pixel among the tiles."""
    row, y, x = np.indices((batch_size, height, width))
    index = (y % _TILE_SIZE, x % _TILE_SIZE, row, y // _TILE_SIZE, x // _TILE_SIZE)
    return np.asarray(np.ravel_multi_index(index, (_TILE_SIZE, _TILE_SIZE, batch_size, *get_tile_grid(height, width))))
