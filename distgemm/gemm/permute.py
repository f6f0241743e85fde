"""Sort entries by expert, and permute rows between token order and sorted order.

An entry is a (token, k) pair, with the expanded index `token * top_k + k`.
"""

from functools import reduce
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from distgemm.gemm.linear import DTYPES
from distgemm.int_math import cdiv
from distgemm.kernels.moe.permute import (
    UnpermuteParams,
    permute_tokens_kernel,
    unpermute_tokens_kernel,
    zero_padding_kernel,
)
from distgemm.kernels.moe.sort import BLOCK_ENTRIES, SortInput, SortMetadata, histogram_kernel, scatter_indices_kernel
from distgemm.kernels.struct import AlignedInt
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

MAX_EXPERTS = 4096
MAX_ENTRIES = 2**30
MAX_SORT_CTAS = 128
TABLE_ALIGNMENT = 4  # int32 elements, so that each table of the sort starts at a multiple of 16 bytes
TILE_ELEMENTS = 2048  # per CTA of a permute or an unpermute
MAX_TILE_ROWS = 16


class SortLayout(NamedTuple):
    """The sizes of a sort's buffers, which hold for any routing."""

    num_tokens: int
    top_k: int
    num_experts: int
    row_alignment: int  # each expert's rows are padded to a multiple of it
    max_local_entries: int  # an upper bound on the entries that select one of these experts

    @property
    def max_padded_rows(self) -> int:
        """The number of sorted rows, padding included, under the worst routing."""
        max_padding_rows = min(self.max_local_entries, self.num_experts) * (self.row_alignment - 1)
        num_tiles = (self.max_local_entries + max_padding_rows) // self.row_alignment
        return max(num_tiles, 1) * self.row_alignment

    def _get_table_sizes(self) -> dict[str, int]:
        """Return the length of each tensor of `SortMetadata`, in the order of their memory."""
        return {
            "sorted_to_expanded": self.max_padded_rows,
            "expanded_to_sorted": self.num_tokens * self.top_k,
            "tile_expert_ids": self.max_padded_rows // self.row_alignment,
            "expert_offsets": self.num_experts,
            "tokens_per_expert": self.num_experts,
            "num_padded_rows": 1,
            "tile_counter": 1,
        }

    def view_metadata(self, sort_buffer: Tensor) -> SortMetadata:
        """Return the tables as views of the buffer that `build_sort` returns."""
        tables = {}
        offset = 0
        for name, size in self._get_table_sizes().items():
            tables[name] = sort_buffer[offset : offset + size]
            offset += cdiv(size, TABLE_ALIGNMENT) * TABLE_ALIGNMENT
        return SortMetadata(**tables, row_alignment=self.row_alignment)

    def build_sort(self, expert_ids: Tensor, like: Tensor) -> tuple[Tensor, list[KernelLaunch]]:
        """Return an int32 buffer for the tables, and the launches that fill it from the contiguous `expert_ids`.

        Call it inside a launch builder. `like` is one of that builder's tensor arguments, to allocate from.
        """
        buffer_size = sum(size + TABLE_ALIGNMENT for size in self._get_table_sizes().values())
        sort_buffer = like.new_empty(buffer_size, dtype=torch.int32)
        num_blocks = max(cdiv(expert_ids.numel(), BLOCK_ENTRIES.value), 1)
        blocks_per_cta = cdiv(num_blocks, MAX_SORT_CTAS)
        num_ctas = cdiv(num_blocks, blocks_per_cta)
        num_bins = max(next_power_of_2(self.num_experts), 32)
        keys = SortInput(
            expert_ids=expert_ids,
            num_entries=expert_ids.numel(),
            num_experts=self.num_experts,
            entries_per_cta=blocks_per_cta * BLOCK_ENTRIES.value,
            num_bins=num_bins,
        )
        launches = []
        histograms = None
        if num_ctas > 1:
            histograms = like.new_empty((num_ctas, num_bins), dtype=torch.int32)
            launches.append(KernelLaunch(histogram_kernel, num_ctas, (keys, histograms)))
        launches.append(
            KernelLaunch(scatter_indices_kernel, num_ctas, (keys, histograms, self.view_metadata(sort_buffer)))
        )
        return sort_buffer, launches


def unpermute_tokens(rows: Tensor, row_map: Tensor) -> Tensor:
    """Return `out[t]`, the sum over k of `rows[row_map[t, k]]`. A SKIPPED entry adds 0, and an INVALID one NaN."""
    if supports_kernels(rows.device) and rows.dtype in DTYPES and rows.numel() and len(row_map):
        return run_builder(_build_unpermute_tokens, rows.device, rows, row_map)[0]
    acc_dtype = torch.promote_types(rows.dtype, torch.float32)
    invalid_row = rows.new_full(rows.shape[1:], torch.nan)
    skipped_row = rows.new_zeros(rows.shape[1:])
    padded = torch.cat([rows, torch.stack([invalid_row, skipped_row])])  # INVALID is index -2, and SKIPPED -1
    terms = (padded[src_rows].to(acc_dtype) for src_rows in row_map.T)
    return reduce(torch.add, terms).to(rows.dtype)


def _build_unpermute_tokens(target: Target, rows: Tensor, row_map: Tensor) -> tuple[list[Tensor], list[KernelLaunch]]:
    out = rows.new_empty((len(row_map), rows.shape[1]))
    return [out], [build_unpermute(rows, row_map, None, out)]


def _select_block_n(num_columns: int, max_block_n: int) -> int:
    """Return the widest power-of-two tile that pads the columns by at most 20%, but do not narrow it below 256."""
    block_n = min(max_block_n, next_power_of_2(num_columns))
    while block_n > 256 and cdiv(num_columns, block_n) * block_n > 1.2 * num_columns:
        block_n //= 2
    return block_n


def make_unpermute_params(
    rows: Tensor, row_map: Tensor, weights: Tensor | None, top_k: int, max_block_n: int
) -> UnpermuteParams:
    """Return the kernel struct that sums `top_k` of `rows` per token. `rows` must have a column stride of 1."""
    return UnpermuteParams(
        rows=rows,
        num_columns=AlignedInt(rows.shape[1]),
        row_stride=AlignedInt(rows.stride(0)),
        row_map=row_map,
        weights=weights,
        top_k=top_k,
        block_n=_select_block_n(rows.shape[1], max_block_n),
        unroll=min(top_k, 8),
    )


def build_unpermute(rows: Tensor, row_map: Tensor, weights: Tensor | None, out: Tensor) -> KernelLaunch:
    """Return the launch that writes the weighted sum of each token's rows to `out`."""
    num_tokens = len(out)
    top_k = row_map.numel() // num_tokens
    if num_tokens > 1024:
        params = make_unpermute_params(rows, row_map, weights, top_k, TILE_ELEMENTS)
        block_m = min(TILE_ELEMENTS // params.block_n, MAX_TILE_ROWS)
    else:  # smaller tiles give more CTAs
        params = make_unpermute_params(rows, row_map, weights, top_k, TILE_ELEMENTS // 2)
        block_m = 1
    num_ctas = cdiv(num_tokens, block_m) * cdiv(params.num_columns, params.block_n)
    return KernelLaunch(unpermute_tokens_kernel, num_ctas, (params, out, num_tokens, tl.constexpr(block_m)))


def build_permute(x: Tensor, metadata: SortMetadata, out: Tensor) -> KernelLaunch:
    """Return the launch that copies each token of `x` to its sorted rows of `out`. Padding rows are not written."""
    num_tokens, num_columns = x.shape
    top_k = len(metadata.expanded_to_sorted) // num_tokens
    block_n = _select_block_n(num_columns, TILE_ELEMENTS)
    block_m = min(TILE_ELEMENTS // block_n, MAX_TILE_ROWS)
    tokens = make_pointer_view(x, block_m, block_n)
    permuted = make_pointer_view(out, block_m, block_n)
    args = tokens, permuted, metadata.expanded_to_sorted, tl.constexpr(top_k)
    return KernelLaunch(permute_tokens_kernel, cdiv(num_tokens, block_m) * cdiv(num_columns, block_n), args)


def build_zero_padding(out: Tensor, row_map: Tensor) -> KernelLaunch:
    """Return the launch that zeroes each row of `out` whose entry of `row_map` is negative.

    With `sorted_to_expanded` those are the padding rows, and with `expanded_to_sorted` the tokens that have no expert.
    """
    view = make_pointer_view(out, MAX_TILE_ROWS, 256)
    return KernelLaunch(zero_padding_kernel, cdiv(len(out), MAX_TILE_ROWS), (view, row_map))
