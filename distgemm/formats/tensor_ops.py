"""This module concatenates, stacks and slices quantized tensors, without requantizing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from distgemm.formats.dtypes import INT4_ZERO
from distgemm.formats.quantized import COLUMN_DIM, ROW_DIM, QuantizedTensor
from distgemm.formats.schemes import BLOCK


def cat(parts: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    """Concatenate quantized tensors along their rows or experts, such as a gate and an up projection.

    Every part keeps its scales, so no value changes. Along rows, tensor scaling therefore becomes row scaling, and
    block scaling becomes group scaling unless every part but the last has a multiple of 128 rows.

    Args:
        parts: One or more matrices, or stacks, with the same scheme and the same sizes except along `dim`.
        dim: The dimension of the rows or of the experts. It may be negative.

    Returns:
        A copy, with the dtype of the first part.

    Raises:
        ValueError: `dim` selects the columns, or the parts differ in scheme, columns or permutation (`desc_act`).
    """
    num_dims = len(parts[0].shape)
    negative_dim = dim % num_dims - num_dims
    if negative_dim == COLUMN_DIM:
        raise ValueError(f"cat: dim={dim} selects the columns of {parts[0]}; only rows or experts can be concatenated")
    if negative_dim == ROW_DIM and len(parts) > 1:
        is_block_scaled = all(part.scheme.scaling == "block" for part in parts)
        has_partial_block = any(part.shape[ROW_DIM] % BLOCK for part in parts[:-1])
        if not is_block_scaled or has_partial_block:
            parts = [_expand_scales_to_rows(part) for part in parts]
    if any(part.zeros is not None for part in parts):
        parts = [_add_default_zeros(part) for part in parts]
    first = parts[0]
    for part in parts:
        _check_compatible(first, part)
    names = first.components.keys() - {"permutation"}
    components: Any = {name: torch.cat([part.components[name] for part in parts], negative_dim) for name in names}
    return replace(first, **components).clone()


def stack(experts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Stack quantized matrices along a new first dimension. Every matrix keeps its scales.

    Args:
        experts: One or more matrices [rows, columns], with the same scheme and shape.

    Returns:
        A copy, [len(experts), rows, columns].

    Raises:
        ValueError: The matrices differ in scheme or columns, or one has permuted columns (`desc_act`).
    """
    if any(expert.permutation is not None for expert in experts):
        raise ValueError("stack: experts cannot have permuted columns; quantize them with desc_act=False")
    return cat([expert.map(lambda component: component[None]) for expert in experts])


def take_rows(tensor: QuantizedTensor, rows: slice) -> QuantizedTensor:
    """Return a copy of any slice of the rows, with the same values.

    Rows that shared a scale each get a copy of it: tensor scaling becomes row scaling, and block scaling becomes
    group scaling.

    Args:
        tensor: A matrix, or a stack, of which every matrix is sliced.
        rows: The rows to take. The slice may have a step, such as `slice(1, None, 2)` for interleaved up rows.
    """
    tensor = _expand_scales_to_rows(tensor)
    # The permutation is the only component with one dimension, and all rows share it.
    return tensor.map(lambda component: component if component.dim() == 1 else component[..., rows, :]).clone()


def slice_rows(tensor: QuantizedTensor, start: int, length: int) -> QuantizedTensor:
    """Return a copy of a contiguous range of rows, which keeps its scaling if the range splits no block."""
    end = start + length
    splits_block = any(bound % BLOCK and bound != tensor.shape[ROW_DIM] for bound in (start, end))
    if splits_block:
        return take_rows(tensor, slice(start, end))
    return tensor.narrow(ROW_DIM, start, length)


def _check_compatible(first: QuantizedTensor, part: QuantizedTensor) -> None:
    if (
        part.scheme != first.scheme
        or part.columns != first.columns
        or part.components.keys() != first.components.keys()
    ):
        raise ValueError(f"cannot concatenate {first} and {part}: their formats or columns differ")
    if part.permutation is not None and not part.permutation.equal(first.components["permutation"]):
        raise ValueError(f"cannot concatenate {first} and {part}: their column permutations (desc_act) differ")


def _expand_scales_to_rows(tensor: QuantizedTensor) -> QuantizedTensor:
    """Return an equal tensor in which no two rows share a scale."""
    rows = tensor.shape[ROW_DIM]
    if tensor.scheme.scaling == "block":
        rows_per_scale = BLOCK
        scaling = "group"
    elif tensor.scheme.scaling == "tensor":
        rows_per_scale = rows
        scaling = "row"
    else:
        return tensor
    scales = tensor.components["scales"].repeat_interleave(rows_per_scale, ROW_DIM)[..., :rows, :]
    return replace(tensor, scheme=tensor.scheme._replace(scaling=scaling), scales=scales)


def _add_default_zeros(tensor: QuantizedTensor) -> QuantizedTensor:
    """Return an equal tensor that has explicit zero points, if its format is INT4."""
    if tensor.zeros is not None or tensor.format != "int4":
        return tensor
    return replace(tensor, zeros=torch.full_like(tensor.components["scales"], INT4_ZERO, dtype=torch.uint8))
