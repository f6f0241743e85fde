"""This module concatenates the rows of several weights, with no copy if they are adjacent in memory."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from distgemm.formats import QuantizedTensor, TensorOrQuantized, cat

PLAIN_TYPES = (Tensor, nn.Parameter)
PACKED_POSITION = "packed_position"  # an attribute of the views from `pack_quantized_rows`


def are_adjacent(tensors: Sequence[Tensor]) -> bool:
    """Return whether the tensors are contiguous, and follow each other within the memory of the first one's storage."""
    first = tensors[0]
    if type(first) not in PLAIN_TYPES:  # such as a fake tensor, which has no address
        return False
    address = first.data_ptr()
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.data_ptr() != address or tensor.dtype != first.dtype:
            return False
        if tensor.shape[1:] != first.shape[1:] or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
            return False
        address += tensor.nbytes
    storage = first.untyped_storage()
    return not first.is_meta and address <= storage.data_ptr() + storage.nbytes()


def view_adjacent_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(tensors)` as a view, given that `are_adjacent` holds. The view has no gradient."""
    first = tensors[0]
    row_count = sum(tensor.shape[0] for tensor in tensors)
    strides = (first.shape[1], 1) if first.dim() == 2 else (1,)
    return first.detach().as_strided((row_count, *first.shape[1:]), strides)


def concatenate_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(tensors)` of matrices or vectors, without autograd. It may be a view of them."""
    return view_adjacent_rows(tensors) if are_adjacent(tensors) else torch.cat(list(tensors))


def pack_quantized_rows(weights: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    """Copy quantized matrices into one, and return views of it, from which `find_packed_weight` recovers it.

    Raises:
        ValueError: the matrices differ in scheme, columns or permutation.
    """
    packed = cat(weights)
    views = []
    start = 0
    for index, weight in enumerate(weights):
        view = packed.view_range(0, start, weight.shape[0])
        start += weight.shape[0]
        # Comparing the addresses of every component in each call would take longer than a launch.
        vars(view)[PACKED_POSITION] = packed, index, len(weights)
        views.append(view)
    return views


def find_packed_weight(weights: Sequence[TensorOrQuantized]) -> TensorOrQuantized | None:
    """Return the weights' concatenated rows if that takes no copy, and otherwise None. It has no gradient."""
    if isinstance(weights[0], Tensor):
        dense_weights = cast(Sequence[Tensor], weights)
        can_view = not is_dynamo_compiling() and are_adjacent(dense_weights)
        return view_adjacent_rows(dense_weights) if can_view else None
    packed = getattr(weights[0], PACKED_POSITION, (None,))[0]
    for index, weight in enumerate(weights):
        source, source_index, count = getattr(weight, PACKED_POSITION, (None, -1, 0))
        if source is not packed or source_index != index or count != len(weights):
            return None
    return packed
