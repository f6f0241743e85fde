"""This module builds the views through which kernels address tensors: TMA descriptors, or pointers and strides.

With `gate_up_stacked`, the first half of a weight's rows is the gate projection and the second half is the up
projection. The view treats the halves as two batches, and a tile holds gate rows and the matching up rows.
"""

from dataclasses import replace
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.kernels.struct import AlignedInt, UnswizzledDescriptor
from distgemm.kernels.tensor_views import (
    ClippedTmaView,
    GroupScaleView,
    MatrixView,
    PointerView,
    RowIndexMap,
    RowVectorView,
    TmaView,
)
from distgemm.runtime.driver import TmaDescriptor
from distgemm.runtime.target import Target

TMA_ALIGNMENT_BYTES = 16  # of the base address and of every stride
MAX_TMA_STRIDE_BYTES = 2**40
MIN_TMA_BOX_BYTES = 128


def get_half_count(gate_up_stacked: bool) -> int:
    """Return the number of separate row ranges that a tile of the weight reads."""
    return 2 if gate_up_stacked else 1


def make_row_vector_view(
    values: Tensor,
    rows: int,
    block_rows: int,
    gate_up_stacked: bool = False,
    rows_per_value: int = 1,
    is_weight: bool = True,
) -> RowVectorView:
    """Return a view of per-row values, such as scales or a bias.

    Args:
        values: [rows / rows_per_value, k_tiles], or [1, k_tiles] to broadcast, with an optional batch dimension.
        rows: the number of rows of the matrix that the values belong to.
        block_rows: the number of rows in a tile.
        gate_up_stacked: whether the rows are stacked gate and up halves.
        rows_per_value: the number of consecutive rows that share a value.
        is_weight: whether the kernel may be specialized on the sizes. Those of activations change from call to call.
    """
    row_stride = values.stride(-2) if values.shape[-2] > 1 else 0
    rows //= get_half_count(gate_up_stacked)
    if is_weight and row_stride in (0, 1):
        # With a constant stride, the loads are vectorized and have constant offsets.
        rows = AlignedInt(rows)
        row_stride = tl.constexpr(row_stride)
    return RowVectorView(
        base=values,
        rows=rows,
        row_stride=row_stride,
        k_tile_stride=values.stride(-1),
        rows_per_value=rows_per_value,
        block_rows=block_rows,
        gate_up_stacked=gate_up_stacked,
        batch_stride=AlignedInt(values.stride(0)) if values.dim() == 3 else None,
    )


def make_group_scale_view(
    values: Tensor,
    rows: int,
    block_rows: int,
    block_k: int,
    group_size: int | None,
    gate_up_stacked: bool = False,
    rows_per_value: int = 1,
) -> GroupScaleView:
    """Return a pointer view of scales or zero points, with one value for every `group_size` columns of a row."""
    group_size = group_size or block_k
    return GroupScaleView(
        table=make_row_vector_view(values, rows, block_rows, gate_up_stacked, rows_per_value),
        descriptor=None,
        num_groups=values.shape[-1],
        groups_per_k_tile=max(block_k // group_size, 1),
        k_tiles_per_group=max(group_size // block_k, 1),
    )


def make_group_descriptor(
    values: Tensor, block_rows: int, groups_per_k_tile: int, gate_up_stacked: bool
) -> TensorDescriptor | None:
    """Return a TMA descriptor of group-major scales or zero points, or None if TMA cannot read their layout."""
    num_halves = get_half_count(gate_up_stacked)
    batched = values if values.dim() == 3 else values[None]
    halves = batched.mT.unflatten(2, (num_halves, -1))  # [batches, groups, halves, rows]
    num_batches, num_groups, _, rows_per_half = halves.shape
    group_stride = halves.stride(1)
    batch_stride = halves.stride(0) if num_batches > 1 else num_groups * group_stride
    half_stride = rows_per_half if gate_up_stacked else group_stride
    strides = [batch_stride, group_stride, half_stride]
    has_aligned_strides = all(stride * values.itemsize % TMA_ALIGNMENT_BYTES == 0 for stride in strides)
    if halves.stride(3) != 1 or values.data_ptr() % TMA_ALIGNMENT_BYTES or not has_aligned_strides:
        return None
    box_groups = max(groups_per_k_tile, MIN_TMA_BOX_BYTES // (block_rows * values.itemsize))
    block_shape = [1, box_groups, num_halves, block_rows // num_halves]
    return UnswizzledDescriptor(halves, list(halves.shape), [*strides, 1], block_shape)


def make_pointer_view(
    tensor: Tensor,
    block_rows: int,
    block_columns: int,
    gate_up_stacked: bool = False,
    row_map: RowIndexMap | None = None,
) -> PointerView:
    """Return a view that addresses tiles of a 2-D or 3-D tensor through pointers. Any strides are allowed."""
    tensor = _view_as_batches(tensor, gate_up_stacked)
    num_batches, rows, columns = tensor.shape
    batch_stride, row_stride, column_stride = tensor.stride()
    # Only the contiguous dimension gets divisibility hints: the other is usually the token count, which varies.
    if column_stride == 1:
        contiguous = "rows"
        columns = AlignedInt(columns)
        row_stride = AlignedInt(row_stride)
    elif row_stride == 1:
        contiguous = "columns"
        rows = AlignedInt(rows)
        column_stride = AlignedInt(column_stride)
    else:
        contiguous = "neither"
    return PointerView(
        base=tensor,
        rows=rows,
        columns=columns,
        batch_stride=AlignedInt(batch_stride if num_batches > 1 else 0),
        row_stride=row_stride,
        column_stride=column_stride,
        contiguous=contiguous,
        block_rows=block_rows,
        block_columns=block_columns,
        gate_up_stacked=gate_up_stacked,
        row_map=row_map,
    )


def is_aligned(tensor: Tensor) -> bool:
    """Return whether the rows, or the columns, of `tensor` can be loaded as aligned 16-byte vectors."""
    return any(is_tma_compatible(view) and _has_aligned_row_length(view) for view in (tensor, tensor.mT))


def is_tma_compatible(tensor: Tensor, gate_up_stacked: bool = False) -> bool:
    """Return whether TMA can read `tensor` without transposing it."""
    return _make_descriptor(_view_as_batches(tensor, gate_up_stacked), [1, 16, 16]) is not None


def make_load_view(
    tensor: Tensor, block_rows: int, block_columns: int, target: Target, gate_up_stacked: bool = False
) -> MatrixView:
    """Return a view that loads tiles of a 2-D or 3-D tensor, through TMA if possible and otherwise through pointers."""
    batches = _view_as_batches(tensor, gate_up_stacked)
    if target.has_tma:
        num_halves = get_half_count(gate_up_stacked)
        last_batch = len(batches) - 1
        descriptor = _make_descriptor(batches, [num_halves, block_rows // num_halves, block_columns])
        if descriptor is not None:
            return TmaView(descriptor=descriptor, last_batch=last_batch, transposed=False)
        if not gate_up_stacked:
            descriptor = _make_descriptor(batches.mT, [1, block_columns, block_rows])
            if descriptor is not None:
                return TmaView(descriptor=descriptor, last_batch=last_batch, transposed=True)
    return make_pointer_view(tensor, block_rows, block_columns, gate_up_stacked)


def shrink_tma_box(view: MatrixView, box_row_choices: tuple[int, ...]) -> MatrixView:
    """Shrink the TMA box of a matrix with few rows, because TMA is slow to zero-fill out-of-bounds rows.

    Only the Gluon main loop accepts such a view. The rest of the shared-memory tile keeps its old contents, which
    affect only output rows that are never stored. Each of `box_row_choices` compiles to a separate kernel.
    """
    if not isinstance(view, TmaView) or view.transposed:
        return view
    rows = view.descriptor.shape[1]
    block_rows = view.descriptor.block_shape[1]
    for box_rows in box_row_choices:
        if rows <= box_rows < block_rows:
            return replace(view, descriptor=replace_descriptor_fields(view.descriptor, box_override=(1, box_rows)))
    return view


def with_l2_promotion(view: MatrixView) -> MatrixView:
    """Return `view` with 256-byte L2 promotion, which suits a matrix that is streamed from memory."""
    if not isinstance(view, TmaView):
        return view
    return replace(view, descriptor=replace_descriptor_fields(view.descriptor, l2_promotion_bytes=256))


def make_store_view(tensor: Tensor, block_rows: int, block_columns: int, target: Target) -> MatrixView:
    """Return a view that stores tiles, through TMA if possible and otherwise through pointers."""
    batches = _view_as_batches(tensor, gate_up_stacked=False)
    # A TMA store would write past the end of a row, up to the next multiple of 16 bytes.
    if target.has_tma and _has_aligned_row_length(tensor):
        descriptor = _make_descriptor(batches, [1, block_rows, block_columns])
        if descriptor is not None:
            return TmaView(descriptor=descriptor, last_batch=len(batches) - 1, transposed=False)
    return make_pointer_view(tensor, block_rows, block_columns)


def make_clipped_store_view(
    tensor: Tensor, block_rows: int, block_columns: int, active_n: int, num_subtiles: int
) -> ClippedTmaView:
    """Return a TMA view that stores only the first `active_n` columns of each tile.

    The descriptor has an extra dimension of overlapping windows, each `active_n` columns wide and 8 columns after the
    previous one, so TMA's bounds check clips the store. `tensor` must have 16-bit elements, and both `active_n` and
    its column count must be multiples of 8.
    """
    unclipped = _make_descriptor(_view_as_batches(tensor, gate_up_stacked=False), [1, block_rows, block_columns])
    assert unclipped is not None
    num_batches, rows, columns = unclipped.shape
    batch_stride, row_stride, _ = unclipped.strides
    num_windows = (columns - active_n) // 8 + 1
    descriptor = TensorDescriptor(
        base=unclipped.base,
        shape=[num_batches, num_windows, rows, active_n],
        strides=[batch_stride, 8, row_stride, 1],
        block_shape=[1, 1, block_rows, block_columns],
    )
    return ClippedTmaView(
        descriptor=descriptor,
        last_batch=num_batches - 1,
        transposed=False,
        active_n=active_n,
        num_subtiles=num_subtiles,
        last_window=num_windows - 1,
    )


def replace_descriptor_fields(descriptor: TensorDescriptor, **changes: Any) -> TmaDescriptor:
    """Return a copy of `descriptor` as a `TmaDescriptor`, with `changes` applied."""
    return TmaDescriptor(**vars(descriptor) | changes)


def _has_aligned_row_length(tensor: Tensor) -> bool:
    return tensor.shape[-1] * tensor.itemsize % TMA_ALIGNMENT_BYTES == 0


def _view_as_batches(tensor: Tensor, gate_up_stacked: bool) -> Tensor:
    """Return `tensor` as [batches, rows, columns]. A broadcast batch dimension becomes one batch."""
    if gate_up_stacked:
        return tensor.view(2 * tensor.shape[:-2].numel(), tensor.shape[-2] // 2, tensor.shape[-1])
    if tensor.dim() == 2:
        return tensor[None]
    return tensor[:1] if tensor.stride(0) == 0 else tensor


def _make_descriptor(tensor: Tensor, block_shape: list[int]) -> TensorDescriptor | None:
    """Return a TMA descriptor of a [batches, rows, columns] tensor, or None if TMA cannot address its layout."""
    num_batches, rows, columns = tensor.shape
    row_stride = tensor.stride(1)
    batch_stride = tensor.stride(0) if num_batches > 1 else rows * row_stride
    for stride in (batch_stride, row_stride):
        stride_bytes = stride * tensor.itemsize
        if stride_bytes % TMA_ALIGNMENT_BYTES or not 0 < stride_bytes < MAX_TMA_STRIDE_BYTES:
            return None
    is_row_major = tensor.stride(2) == 1 and row_stride >= columns
    if tensor.data_ptr() % TMA_ALIGNMENT_BYTES or not is_row_major or not tensor.numel():
        return None
    return TensorDescriptor(tensor, list(tensor.shape), [batch_stride, row_stride, 1], block_shape)
