"""This module quantizes a large weight tile by tile, since quantization needs up to 32 temporary bytes per value."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distgemm.formats.quantized import QuantizedTensor
from distgemm.formats.schemes import BLOCK, Scheme
from distgemm.int_math import cdiv

TILE_COUNT = 16  # which keeps the result and the temporaries within twice the size of a 16-bit input
MAX_TILE_ELEMENTS = 2**26
# Below these sizes, the fixed cost of each torch call would dominate.
MIN_CPU_TILE_ELEMENTS = 2**16
MIN_GPU_TILE_ELEMENTS = 2**20

Tile = tuple[slice, ...]  # a slice for each dimension of the weight


def choose_tile_elements(weight: Tensor) -> int:
    """Return how many elements of `weight` may be quantized at once."""
    if torch.compiler.is_compiling() or weight.is_meta:  # the compiler fuses the temporaries away
        return MAX_TILE_ELEMENTS
    min_elements = MIN_CPU_TILE_ELEMENTS if weight.is_cpu else MIN_GPU_TILE_ELEMENTS
    return min(max(weight.numel() // TILE_COUNT, min_elements), MAX_TILE_ELEMENTS)


def list_tiles(shape: torch.Size, scheme: Scheme, tile_elements: int) -> list[Tile]:
    """Cover a nonempty matrix or stack with tiles that split no group or block."""
    *expert_dims, row_count, column_count = shape
    row_unit = BLOCK if scheme.scaling == "block" else 1
    max_column_blocks = max(tile_elements // row_unit // BLOCK, 1)
    tile_columns = min(max_column_blocks, cdiv(column_count, BLOCK)) * BLOCK
    max_row_units = max(tile_elements // tile_columns // row_unit, 1)
    tile_rows = min(max_row_units, cdiv(row_count, row_unit)) * row_unit
    tile_experts = max(tile_elements // (tile_rows * tile_columns), 1)
    steps = [tile_experts] * len(expert_dims) + [tile_rows, tile_columns]
    slices = [
        [slice(start, start + step) for start in range(0, size, step)] for size, step in zip(shape, steps, strict=True)
    ]
    return list(itertools.product(*slices))


def assemble_tiles(
    shape: torch.Size, tiles: list[Tile], quantize_tile: Callable[[Tile], QuantizedTensor]
) -> QuantizedTensor:
    """Quantize each tile, and copy its components into one tensor of `shape`."""
    quantized_tiles = map(quantize_tile, tiles)
    first = next(quantized_tiles)
    result = _allocate_like(first, shape)
    for tile, quantized in zip(tiles, itertools.chain([first], quantized_tiles), strict=True):
        # The components of a tensor that ends where the tile starts have the tile's offsets as their shapes.
        preceding = QuantizedTensor.get_component_specs(quantized.scheme, [span.start for span in tile])
        for name, source in quantized.components.items():
            destination = result.components[name]
            for dim, (offset, size) in enumerate(zip(preceding[name].shape, source.shape, strict=True)):
                # A scale that all tiles along `dim` share fills that dimension of its component.
                destination = destination.narrow(dim, 0 if size == destination.shape[dim] else offset, size)
            destination.copy_(source)
    return result


def _allocate_like(tile: QuantizedTensor, shape: torch.Size) -> QuantizedTensor:
    """Return an uninitialized tensor of `shape`, with the scheme and the components of `tile`."""
    specs = QuantizedTensor.get_component_specs(tile.scheme, shape)
    # Each component starts as one broadcast element, and `clone` gives it the kernels' strides.
    components: Any = {
        name: component.new_empty(()).expand(specs[name].shape) for name, component in tile.components.items()
    }
    return QuantizedTensor(tile.scheme, tile.dtype, shape[-1], **components).clone()
