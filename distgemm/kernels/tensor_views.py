"""Views load and store the tiles of a matrix: by TMA where the GPU and the alignment allow, or by masked pointers.

Every matrix is [batches, rows, columns], and is addressed by (batch, tile_row, tile_column). The host builds views in
`distgemm/runtime/tensor_views.py`. There are two special layouts:

- A *gate/up stacked* matrix holds the weight of a gated layer as two batches. The first half of a tile is gate rows,
  and the second half is the matching up rows.
- A matrix with a `row_map` has a logical row order that differs from its order in memory, so that a GEMM gathers its
  input rows or scatters its output rows.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.compat.triton_api import arange, is_present, tma_store
from distgemm.kernels.struct import KernelStruct, Pointer, require_field

# In a dynamic-N tile of a gate/up stacked matrix, gate rows and up rows alternate in segments of this many rows.
GATE_UP_INTERLEAVE = tl.constexpr(8)


class RowIndexMap(KernelStruct):
    """This struct maps the logical rows of a matrix to its rows in memory."""

    indices: Tensor  # One per logical row; -1 for a padding row.
    indices_per_row: tl.constexpr  # Index i refers to row i // indices_per_row in memory; top_k for expanded tokens.

    @triton.jit
    def map_rows(self, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Return the memory row of each logical row, and a mask that is false for padding."""
        indices = tl.load(self.indices + rows)
        return indices // self.indices_per_row, indices >= 0


class TmaView(KernelStruct):
    """This view accesses a matrix by TMA, one box per tile."""

    descriptor: TensorDescriptor
    last_batch: int  # Batch coordinates are clamped to it, so 0 broadcasts one matrix to all batches.
    transposed: bool  # The descriptor is [batches, columns, rows].
    epilogue_smem: None = None  # A Gluon main loop sets it, in the kernel, to the staging buffer of TMA stores.
    row_map: None = None

    @triton.jit
    def get_coordinates(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor) -> tl.tuple:
        """Return the TMA coordinates of a tile, in elements."""
        box_shape: tl.constexpr = self.descriptor.block_shape
        outer = tile_column if self.transposed else tile_row
        inner = tile_row if self.transposed else tile_column
        return tl.minimum(batch * box_shape[0], self.last_batch), outer * box_shape[1], inner * box_shape[2]

    @triton.jit
    def load(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor) -> tl.tensor:
        box = self.descriptor.load(self.get_coordinates(self, batch, tile_row, tile_column))
        values = box.reshape(box.shape[0] * box.shape[1], box.shape[2])
        return values.T if self.transposed else values

    @triton.jit
    def store(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor, values: tl.tensor) -> None:
        values = values.to(self.descriptor.dtype)
        if is_present(self.epilogue_smem):
            # Wait until the previous TMA store has read the staging buffer.
            tma.store_wait(0)
            self.epilogue_smem.reshape(values.shape).store(values)
            # Make the threads' writes visible to the async proxy, through which TMA reads them.
            hopper.fence_async_shared()
            tma_store(self.descriptor, self.get_coordinates(self, batch, tile_row, tile_column), self.epilogue_smem)
        else:
            coordinates = self.get_coordinates(self, batch, tile_row, tile_column)
            self.descriptor.store(coordinates, values.reshape(1, values.shape[0], values.shape[1]))


# `replace_field` takes a field's name, and skips the structs that have no such field. This fails at import instead.
EPILOGUE_SMEM_FIELD = tl.constexpr(require_field(TmaView, "epilogue_smem"))


class ClippedTmaView(TmaView):
    """This view stores only the first `active_n` columns of a tile, which it receives as `num_subtiles` subtiles.

    Its descriptor is [batches, windows, rows, active_n], with one window starting at every 8th column, so TMA clips
    the other columns. The last tile is shifted left to end with the matrix, and so overlaps the previous tile.
    """

    active_n: int = 0
    num_subtiles: tl.constexpr = 1
    last_window: int = 0

    @triton.jit
    def get_coordinates(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor) -> tl.tuple:
        """Return the TMA coordinates of a subtile. `tile_column` counts subtiles."""
        box_shape: tl.constexpr = self.descriptor.block_shape
        window = tl.minimum(tile_column // self.num_subtiles * (self.active_n // 8), self.last_window)
        return batch, window, tile_row * box_shape[2], tile_column % self.num_subtiles * box_shape[3]


@triton.jit
def _get_tile_rows(
    tile_row: tl.tensor, offsets: tl.tensor, block_rows: tl.constexpr, gate_up_stacked: tl.constexpr
) -> tl.tuple:
    """Return the half (0 for gate, 1 for up) of each row offset in a tile, and its row within that half."""
    rows_per_half: tl.constexpr = block_rows // 2 if gate_up_stacked else block_rows
    if gate_up_stacked:
        return offsets // rows_per_half, offsets % rows_per_half + tile_row * rows_per_half
    else:
        return 0, offsets + tile_row * rows_per_half


@triton.jit
def _get_first_row(view: KernelStruct, tile_row: tl.tensor) -> tl.tensor:
    """Return the first row of a dynamic-N tile."""
    first_row = tl.minimum(tile_row * view.active_rows, view.rows - view.active_rows)
    return first_row // GATE_UP_INTERLEAVE * GATE_UP_INTERLEAVE  # The same value, with a known alignment.


@triton.jit
def _resolve_rows(view: KernelStruct, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the memory row of each logical row of `view`, and a mask of the valid rows."""
    if is_present(view.row_map):
        return view.row_map.map_rows(view.row_map, rows)
    else:
        return rows, rows < view.rows


class PointerView(KernelStruct):
    """This view accesses a matrix with any strides through masked pointers. Strides are in elements."""

    base: Pointer
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int
    contiguous: str  # "rows" if column_stride is 1, "columns" if row_stride is 1, or "neither".
    block_rows: tl.constexpr
    block_columns: tl.constexpr
    gate_up_stacked: bool
    row_map: RowIndexMap | None = None

    @triton.jit
    def get_row_pointers(
        self, batch: tl.tensor, tile_row: tl.tensor, offsets: tl.tensor
    ) -> tuple[tl.tensor, tl.tensor]:
        """Return a pointer to the start of the tile's row at each of `offsets`, and a mask of the valid rows."""
        half, rows = _get_tile_rows(tile_row, offsets, self.block_rows, self.gate_up_stacked)
        rows, mask = _resolve_rows(self, rows)
        row_offsets = rows if self.contiguous == "columns" else rows.to(tl.int64) * self.row_stride
        batch_offsets = tl.cast(half + batch * (1 + self.gate_up_stacked), tl.int64) * self.batch_stride
        return self.base + batch_offsets + row_offsets, mask

    @triton.jit
    def offset_columns(self, rows: tl.tuple, tile_column: tl.tensor, offsets: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Extend `rows`, which is (pointers, mask), to the tile's columns at `offsets`. Returns (pointers, mask)."""
        columns = offsets + tile_column * self.block_columns
        column_offsets = columns if self.contiguous == "rows" else columns.to(tl.int64) * self.column_stride
        pointers = rows[0][:, None] + column_offsets[None, :]
        mask = rows[1][:, None] & (columns < self.columns)[None, :]
        return pointers, mask

    @triton.jit
    def get_pointers(
        self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor
    ) -> tuple[tl.tensor, tl.tensor]:
        """Return the pointers and the mask of a tile, both [block_rows, block_columns]."""
        rows = self.get_row_pointers(self, batch, tile_row, arange(self.block_rows))
        return self.offset_columns(self, rows, tile_column, arange(self.block_columns))

    @triton.jit
    def load(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor) -> tl.tensor:
        pointers, mask = self.get_pointers(self, batch, tile_row, tile_column)
        return tl.load(pointers, mask, other=0.0)

    @triton.jit
    def store(self, batch: tl.tensor, tile_row: tl.tensor, tile_column: tl.tensor, values: tl.tensor) -> None:
        pointers, mask = self.get_pointers(self, batch, tile_row, tile_column)
        # In Gluon, the broadcasts give the pointers and the mask the layout of `values`.
        pointers = tl.broadcast(pointers, values)[0]
        mask = tl.broadcast(mask, values)[0]
        tl.store(pointers, values.to(self.base.dtype.element_ty), mask)


MatrixView = TmaView | PointerView


class RowVectorView(KernelStruct):
    """This view reads one value per row of a matrix: a bias, a row scale, or a scale for each K tile."""

    base: Tensor
    rows: int  # Per half, if gate/up stacked.
    row_stride: int
    k_tile_stride: int
    rows_per_value: tl.constexpr  # Consecutive rows that use the same value.
    block_rows: tl.constexpr
    gate_up_stacked: bool
    batch_stride: int | None
    row_map: RowIndexMap | None = None
    active_rows: int | None = None  # Per half of a dynamic-N tile. The last tile is shifted to end with the matrix.
    splits_offsets: bool = False  # Whether to compute a dynamic-N tile's rows with fewer registers.

    @triton.jit
    def get_dynamic_n_rows(self, tile_row: tl.tensor, offsets: tl.tensor) -> tl.tuple:
        """Return the half of each row offset in a dynamic-N tile, and its row within that half.

        Gate and up rows alternate in segments, so each pair of segments is a tile of its own.
        """
        SEGMENT: tl.constexpr = GATE_UP_INTERLEAVE
        segment_pair = offsets // (2 * SEGMENT)
        if self.splits_offsets:
            # Only `offsets % SEGMENT` differs between threads. If it is added to the segment's offset first, Triton 3.9
            # hoists one sum per segment out of the tile loop, and for the widest tile those 32 registers spill.
            half, segment = _get_tile_rows(segment_pair, offsets // SEGMENT % 2, 2, self.gate_up_stacked)
            return half, (_get_first_row(self, tile_row) + offsets % SEGMENT) + segment * SEGMENT
        else:
            half, rows = _get_tile_rows(segment_pair, offsets % (2 * SEGMENT), 2 * SEGMENT, self.gate_up_stacked)
            return half, rows + _get_first_row(self, tile_row)

    @triton.jit
    def get_pointers(
        self, batch: tl.tensor, tile_row: tl.tensor, offsets: tl.tensor, k_tile: tl.tensor
    ) -> tuple[tl.tensor, tl.tensor]:
        """Return a pointer to the value of the tile's row at each of `offsets`, and a mask of the valid rows."""
        if self.active_rows is None:
            half, rows = _get_tile_rows(tile_row, offsets, self.block_rows, self.gate_up_stacked)
        else:
            half, rows = self.get_dynamic_n_rows(self, tile_row, offsets)
        rows, mask = _resolve_rows(self, rows)
        value_rows = (half * self.rows + rows) // self.rows_per_value
        value_offsets = value_rows.to(tl.int64) * self.row_stride + k_tile * self.k_tile_stride
        if self.batch_stride is not None:
            value_offsets += tl.cast(batch, tl.int64) * self.batch_stride
        return self.base + value_offsets, mask

    @triton.jit
    def load(self, batch: tl.tensor, tile_row: tl.tensor, k_tile: tl.tensor, offsets: tl.tensor = None) -> tl.tensor:
        """Return the FP32 values of the tile's rows at `offsets`, or of all its rows."""
        row_offsets = arange(self.block_rows) if offsets is None else offsets
        pointers, mask = self.get_pointers(self, batch, tile_row, row_offsets, k_tile)
        return tl.load(pointers, mask, other=0.0).to(tl.float32)


class GroupScaleView(KernelStruct):
    """This view reads one scale or zero point per row and quantization group."""

    table: Any  # A RowVectorView, indexed by group instead of by K tile. None if there is a descriptor.
    descriptor: TensorDescriptor | None  # For the sm_90 main loop: [batches, groups, halves, rows].
    num_groups: int  # Groups per row.
    groups_per_k_tile: tl.constexpr
    k_tiles_per_group: tl.constexpr  # K tiles per group.

    @triton.jit
    def get_first_group(self, k_tile: tl.tensor) -> tl.tensor:
        return tl.minimum(k_tile * self.groups_per_k_tile // self.k_tiles_per_group, self.num_groups - 1)

    @triton.jit
    def get_pointers(
        self,
        batch: tl.tensor,
        tile_row: tl.tensor,
        k_tile: tl.tensor,
        row_offsets: tl.tensor,
        group_offsets: tl.tensor,
    ) -> tl.tuple:
        """Return the pointers and the mask for the given rows and groups, which are relative to the tile."""
        groups = group_offsets + self.get_first_group(self, k_tile)
        pointers, row_mask = self.table.get_pointers(self.table, batch, tile_row, row_offsets, groups)
        return pointers, row_mask & (groups < self.num_groups)

    @triton.jit
    def load(self, batch: tl.tensor, tile_row: tl.tensor, k_tile: tl.tensor) -> tl.tensor:
        """Return [block_rows, groups_per_k_tile] values, in their stored dtype."""
        row_offsets = arange(self.table.block_rows)[:, None]
        group_offsets = arange(self.groups_per_k_tile)[None, :]
        pointers, mask = self.get_pointers(self, batch, tile_row, k_tile, row_offsets, group_offsets)
        return tl.load(pointers, mask, other=0.0)
