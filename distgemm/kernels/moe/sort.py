"""A stable counting sort of entries by expert.

An entry is a (token, k) pair, with the expanded index `token * top_k + k`. Each CTA sorts a fixed range of entries and
uses no atomics, so the order never depends on timing.
"""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct

BLOCK_ENTRIES = tl.constexpr(128)  # per loop iteration

# The values of `expanded_to_sorted` for entries that have no row.
SKIPPED = tl.constexpr(-1)  # the expert id is negative
INVALID = tl.constexpr(-2)  # the expert id is num_experts or more


class SortInput(KernelStruct):
    """The keys to sort: one expert id per entry."""

    expert_ids: Tensor
    num_entries: int
    num_experts: int
    entries_per_cta: int
    num_bins: tl.constexpr  # a power of two, at least num_experts

    @triton.jit
    def load(self, start: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Return the indices of BLOCK_ENTRIES entries, their clamped expert ids, and a mask of the valid ids."""
        entries = start + tl.arange(0, BLOCK_ENTRIES)
        expert_ids = tl.load(self.expert_ids + entries, entries < self.num_entries, other=-1)
        expert_ids = tl.minimum(tl.maximum(expert_ids, -1), self.num_experts).to(tl.int32)
        return entries, expert_ids, (expert_ids >= 0) & (expert_ids < self.num_experts)

    @triton.jit
    def compute_histogram(self, start: tl.tensor) -> tl.tensor:
        _, expert_ids, mask = self.load(self, start)
        return tl.histogram(tl.where(mask, expert_ids, 0), self.num_bins, mask=mask)


class SortMetadata(KernelStruct):
    """The result of the sort, in int32. Each expert's rows start at a multiple of `row_alignment`."""

    sorted_to_expanded: Tensor  # the entry of each row; -1 for padding
    expanded_to_sorted: Tensor  # the row of each entry, or SKIPPED or INVALID
    tile_expert_ids: Tensor  # the expert of each `row_alignment` rows
    expert_offsets: Tensor  # the first row of each expert
    tokens_per_expert: Tensor
    num_padded_rows: Tensor  # one element: the rows in use, padding included
    tile_counter: Tensor  # one element: the work counter of the grouped GEMMs
    row_alignment: int


@triton.jit
def histogram_kernel(keys: SortInput, histograms: tl.tensor) -> None:
    """Count each CTA's entries per expert, into `histograms` [num_ctas, num_bins]."""
    ptx.pdl_trigger_then_wait()
    pid = tl.program_id(0)
    counts = tl.zeros((keys.num_bins,), tl.int32)
    for start in range(pid * keys.entries_per_cta, (pid + 1) * keys.entries_per_cta, BLOCK_ENTRIES):
        counts += keys.compute_histogram(keys, start)
    tl.store(histograms + pid * keys.num_bins + tl.arange(0, keys.num_bins), counts)


@triton.jit
def scatter_indices_kernel(keys: SortInput, histograms: tl.tensor, metadata: SortMetadata) -> None:
    """Assign each entry its sorted row, and fill `metadata`. `histograms` is None for up to BLOCK_ENTRIES entries."""
    ptx.pdl_trigger_then_wait()
    pid = tl.program_id(0)

    # Find each expert's first row, and the first that belongs to this CTA.
    if is_present(histograms):
        counts, preceding_counts = _sum_histograms(histograms, keys.num_bins)
    else:
        counts = keys.compute_histogram(keys, 0)
        preceding_counts = 0
    padded_counts = (counts + metadata.row_alignment - 1) // metadata.row_alignment * metadata.row_alignment
    expert_offsets = tl.cumsum(padded_counts) - padded_counts
    next_rows = expert_offsets + preceding_counts

    # Scatter. An entry follows the earlier entries of the same expert, which makes the sort stable.
    offsets = tl.arange(0, BLOCK_ENTRIES)
    for start in range(pid * keys.entries_per_cta, (pid + 1) * keys.entries_per_cta, BLOCK_ENTRIES):
        entries, expert_ids, mask = keys.load(keys, start)
        precedes = (expert_ids[:, None] == expert_ids[None, :]) & (offsets[:, None] < offsets[None, :])
        num_preceding = tl.sum(precedes.to(tl.int32), 0)
        rows = tl.gather(next_rows, tl.where(mask, expert_ids, 0), 0) + num_preceding
        tl.store(metadata.sorted_to_expanded + rows, entries, mask)
        rows = tl.where(mask, rows, tl.where(expert_ids < 0, SKIPPED, INVALID))
        tl.store(metadata.expanded_to_sorted + entries, rows, entries < keys.num_entries)
        if is_present(histograms):
            next_rows += keys.compute_histogram(keys, start)

    _store_expert_metadata(metadata, keys.num_experts, expert_offsets, counts, padded_counts)


@triton.jit
def _sum_histograms(histograms: tl.tensor, NUM_BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each expert's entry count over all CTAs, and over the CTAs before this one."""
    block_ctas: tl.constexpr = 4096 // NUM_BINS
    counts = tl.zeros((NUM_BINS,), tl.int32)
    preceding_counts = tl.zeros((NUM_BINS,), tl.int32)
    for start in range(0, tl.num_programs(0), block_ctas):
        pids = start + tl.arange(0, block_ctas)[:, None]
        ptrs = histograms + pids * NUM_BINS + tl.arange(0, NUM_BINS)[None, :]
        cta_counts = tl.load(ptrs, pids < tl.num_programs(0), other=0)
        counts += tl.sum(cta_counts, 0)
        preceding_counts += tl.sum(tl.where(pids < tl.program_id(0), cta_counts, 0), 0)
    return counts, preceding_counts


@triton.jit
def _store_expert_metadata(
    metadata: SortMetadata,
    num_experts: tl.tensor,
    expert_offsets: tl.tensor,
    counts: tl.tensor,
    padded_counts: tl.tensor,
) -> None:
    """Store the per-expert tables from CTA 0. All CTAs share the padding rows and the tiles' expert ids."""
    pid = tl.program_id(0)
    num_ctas = tl.num_programs(0)
    expert_ids = tl.arange(0, expert_offsets.shape[0])
    tl.store(metadata.expert_offsets + expert_ids, expert_offsets, (expert_ids < num_experts) & (pid == 0))
    tl.store(metadata.tokens_per_expert + expert_ids, counts, (expert_ids < num_experts) & (pid == 0))
    tl.store(
        metadata.num_padded_rows + 0 * expert_ids,  # one pointer per bin, of which only the last stores
        expert_offsets + padded_counts,
        (expert_ids == expert_offsets.shape[0] - 1) & (pid == 0),
    )
    tl.store(metadata.tile_counter, 0, pid == 0)
    for padding_row in range(pid, metadata.row_alignment - 1, num_ctas):
        padding_ptrs = metadata.sorted_to_expanded + expert_offsets + counts + padding_row
        tl.store(padding_ptrs, -1, counts + padding_row < padded_counts)
    for tile in range(pid, tl.max(padded_counts) // metadata.row_alignment, num_ctas):
        tile_ptrs = metadata.tile_expert_ids + expert_offsets // metadata.row_alignment + tile
        tl.store(tile_ptrs, expert_ids, tile * metadata.row_alignment < padded_counts)
