"""Prefetchers load the start of a CTA's first weight tile into L2 while the previous kernel finishes.

They run before the PDL wait, when the previous kernel may still write the weight. That is safe for a prefetch into L2,
but would not be for a load into shared memory or registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct


class ScalePrefetcher(KernelStruct):
    """This struct prefetches scales that are stored group-major, as [groups, N]."""

    scales: Tensor
    num_groups: int  # Groups per weight row.
    row_stride: int  # Bytes from one group to the next.
    itemsize: tl.constexpr
    block_k: tl.constexpr
    group_size: tl.constexpr
    max_groups: tl.constexpr  # The maximum number of groups to prefetch.

    @triton.jit
    def prefetch(self, first_row: tl.tensor, row_count: tl.tensor, k_tile: tl.tensor) -> None:
        """Prefetch the scales of `row_count` weight rows, starting at the first group of `k_tile`."""
        first_group = k_tile * self.block_k // self.group_size
        address = self.scales.to(tl.int64) + first_group.to(tl.int64) * self.row_stride + first_row * self.itemsize
        group_count = tl.minimum(self.num_groups - first_group, self.max_groups)
        bytes_per_group = (row_count * self.itemsize + 15) & -16  # A bulk prefetch takes multiples of 16 bytes.
        ptx.prefetch_l2(address, self.row_stride, group_count, bytes_per_group)


class WeightPrefetcher(KernelStruct):
    """This struct prefetches a row-major weight. A gate/up stacked weight has two halves, and any other has one."""

    weight: Tensor
    rows: int  # Per half.
    row_stride: int  # In bytes.
    row_bytes: int
    k_tile_bytes: tl.constexpr  # Per row.
    max_bytes_per_row: tl.constexpr  # The maximum number of bytes to prefetch per row.
    block_n: int  # Tile rows per half.
    num_halves: tl.constexpr
    scales: ScalePrefetcher | None

    @triton.jit
    def prefetch(self, scheduler: KernelStruct) -> None:
        """Prefetch the first K tiles of this CTA's first work tile."""
        first_row = scheduler.get_tile(scheduler, tl.program_id(0)).tile_n * self.block_n
        k_begin = tl.cast(scheduler.get_k_range(scheduler, tl.program_id(0))[0], tl.int32)
        first_byte = k_begin * self.k_tile_bytes
        row_count = tl.minimum(self.rows - first_row, self.block_n)
        bytes_per_row = tl.minimum(self.row_bytes - first_byte, self.max_bytes_per_row)
        for half in tl.static_range(self.num_halves):
            base = self.weight.to(tl.int64)
            row = first_row + half * self.rows
            address = base + row.to(tl.int64) * self.row_stride + first_byte
            ptx.prefetch_l2(address, self.row_stride, row_count, bytes_per_row)
            if is_present(self.scales):
                self.scales.prefetch(self.scales, row, row_count, k_begin)
