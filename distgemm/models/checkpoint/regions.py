"""This module converts a region of a tensor to the coordinates of a shape in which some dimensions are merged.

A weight is stored as [heads * head_dim, hidden] or as [heads, head_dim, hidden], depending on the world size. Shards of
both are compared in the first, merged shape.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple


class Region(NamedTuple):
    """A region is a part of a chunk that is rectangular in the merged shape."""

    slices: tuple[slice, ...]  # select it from the chunk's values
    offsets: tuple[int, ...]  # in the merged shape
    shape: tuple[int, ...]


def group_dims(shape: Sequence[int], merged_shape: Sequence[int]) -> list[range] | None:
    """Return the dimensions of `shape` that form each of `merged_shape`, or None if merging cannot give it."""
    groups = []
    start = 0
    for size in merged_shape:
        end = start + 1
        while end < len(shape) and math.prod(shape[start:end]) < size:
            end += 1
        if end > len(shape) or math.prod(shape[start:end]) != size:
            return None
        groups.append(range(start, end))
        start = end
    return groups if start == len(shape) else None


def iter_regions(
    offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int], merged_shape: Sequence[int]
) -> Iterator[Region]:
    """Split the chunk at `offsets` with `sizes`, of a tensor of `shape`, into regions of `merged_shape`."""
    groups = group_dims(shape, merged_shape)
    assert groups is not None
    ranges_by_dim = [_list_ranges(offsets, sizes, shape, dims) for dims in groups]
    for ranges in product(*ranges_by_dim):
        yield Region(
            slices=tuple(dim_slice for dim_range in ranges for dim_slice in dim_range.slices),
            offsets=tuple(dim_range.offsets[0] for dim_range in ranges),
            shape=tuple(dim_range.shape[0] for dim_range in ranges),
        )


def _list_ranges(offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int], dims: range) -> list[Region]:
    """Return the contiguous ranges that a chunk covers of the one dimension into which `dims` merge."""
    last_partial_dim = max((dim for dim in dims if sizes[dim] != shape[dim]), default=dims.start)
    inner_dims = range(last_partial_dim, dims.stop)
    length = math.prod(sizes[dim] for dim in inner_dims)
    ranges = []
    for outer_index in product(*(range(sizes[dim]) for dim in range(dims.start, last_partial_dim))):
        start = 0
        for dim, index in zip(dims, (*outer_index, *(0 for _ in inner_dims)), strict=True):
            start = start * shape[dim] + offsets[dim] + index
        slices = (*(slice(index, index + 1) for index in outer_index), *(slice(None) for _ in inner_dims))
        ranges.append(Region(slices=slices, offsets=(start,), shape=(length,)))
    return ranges
