"""This module builds GEMMs over rows that are sorted by expert. Only the device knows each expert's row count."""

import math
from typing import NamedTuple

from torch import Tensor

from distgemm.formats import TensorOrQuantized
from distgemm.gemm.builder import GemmBuilder, GemmOptions
from distgemm.gemm.config import GemmConfig
from distgemm.gemm.heuristics.generic import limits_occupancy
from distgemm.gemm.heuristics.select import select_fastest, select_invariant_config
from distgemm.gemm.heuristics.tiles import get_tile_configs
from distgemm.int_math import cdiv
from distgemm.kernels.comm.signal_pad import DeviceComm
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.kernels.gemm.tile_schedulers import KGroupedScheduler, MGroupedScheduler
from distgemm.kernels.moe.sort import SortMetadata
from distgemm.kernels.tensor_views import RowIndexMap
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target

MAX_BLOCK_M = 128
SMS_PER_RASTER_ROW = 16  # a raster group has one row of tiles for this many SMs
ROW_COUNT_MARGIN = 2.0  # the standard deviations above an expert's mean row count that one tile should hold


def get_row_alignment(rows_per_expert: float, options: GemmOptions, has_small_m_tiles: bool) -> int:
    """Return the multiple to which each expert's rows are padded, which is also the largest usable block_m."""
    if options.batch_invariant:
        return MAX_BLOCK_M
    # In training, the weight gradient consumes these rows in whole K iterations.
    min_alignment = 16 if has_small_m_tiles and not options.save_preactivation else WGMMA_M.value
    required_rows = max(min_alignment, rows_per_expert + ROW_COUNT_MARGIN * rows_per_expert**0.5)
    return next((alignment for alignment in (16, 32, 64) if alignment >= required_rows), MAX_BLOCK_M)


class DispatchDependency(NamedTuple):
    """This makes a grouped GEMM wait for sorted rows that an overlapped dispatch is still receiving."""

    comm: DeviceComm
    flags_per_block: int  # for each block of `row_alignment` rows


class GroupedGemmBuilder(GemmBuilder):
    """This class builds an M-grouped GEMM of sorted rows [rows, K] by weights [experts, N, K]."""

    grouped = True

    def __init__(
        self,
        target: Target,
        x: TensorOrQuantized,
        weight: TensorOrQuantized,
        bias: Tensor | None,
        options: GemmOptions,
        metadata: SortMetadata,
        rows_per_expert: float,
        gather_top_k: int = 0,
        scatter_top_k: int = 0,
        overlaps_comm: bool = False,
    ) -> None:
        """Select the configuration.

        Args:
            target: the GPU to build for.
            x: [rows, K], sorted by expert unless `gather_top_k` is set.
            weight: [experts, N, K].
            bias: [experts, N], or None.
            options: the activation and the other options.
            metadata: the output of the sort by expert.
            rows_per_expert: the expected row count of an expert. Only speed depends on it.
            gather_top_k: if not 0, x is in token order, and each of its rows has this many expanded indices.
            scatter_top_k: the same for the output.
            overlaps_comm: whether the kernel shares its SMs with communication CTAs.
        """
        self._metadata = metadata
        self._rows_per_expert = rows_per_expert
        self.tile_counter = metadata.tile_counter
        if gather_top_k:
            self.x_row_map = RowIndexMap(indices=metadata.sorted_to_expanded, indices_per_row=gather_top_k)
        if scatter_top_k:
            self.out_row_map = RowIndexMap(indices=metadata.sorted_to_expanded, indices_per_row=scatter_top_k)
        super().__init__(target, x, weight, bias, options, overlaps_comm, allocation_source=metadata.sorted_to_expanded)

    def _select_config(self) -> tuple[GemmConfig, str]:
        """Resize `self.problem` to the expected routing, and select among the largest tiles that the padding allows."""
        # With Poisson-distributed row counts, this many experts have any rows.
        active_experts = self.weight.shape[0] * (1 - math.exp(-self._rows_per_expert))
        self.problem = self.problem._replace(
            m=max(round(self._rows_per_expert), 1), batches=max(round(active_experts), 1)
        )
        if self.options.batch_invariant:
            return select_invariant_config(self.problem, self.target), "batch-invariant mode"
        tiles = get_tile_configs(self.problem, self.target)
        block_m = max(tile.block_m for tile in tiles if tile.block_m <= self._metadata.row_alignment)
        candidates = [
            tile for tile in tiles if tile.block_m == block_m and not limits_occupancy(tile, self.problem, self.target)
        ]
        return select_fastest(candidates, self.problem, self.target), "shortest estimated time for the row alignment"

    def make_grouped_scheduler(
        self, dependency: DispatchDependency | None = None, reversed_rows: bool = False
    ) -> MGroupedScheduler:
        """Return a scheduler whose tile count is that of the worst-case routing.

        Args:
            dependency: the dispatch that each tile waits for, if any.
            reversed_rows: whether to visit the rows from last to first.
        """
        metadata = self._metadata
        config = self.config
        tiles_n = cdiv(self.problem.n, config.block_n)
        max_tiles_m = len(metadata.sorted_to_expanded) // config.block_m
        return MGroupedScheduler(
            count=max_tiles_m * tiles_n,
            tile_expert_ids=metadata.tile_expert_ids,
            expert_offsets=metadata.expert_offsets,
            tokens_per_expert=metadata.tokens_per_expert,
            num_padded_rows=metadata.num_padded_rows,
            row_alignment=metadata.row_alignment,
            block_m=config.block_m,
            tiles_n=tiles_n,
            num_k_tiles=cdiv(self.problem.k, config.block_k),
            group_m=1 if config.swap_ab else max(self.target.sms // SMS_PER_RASTER_ROW, 1),
            reversed_rows=reversed_rows,
            comm=dependency.comm if dependency else None,
            flags_per_block=dependency.flags_per_block if dependency else 1,
        )

    def build_launches(self, out: Tensor, preactivation: Tensor | None = None) -> list[KernelLaunch]:
        return self.build_with(self.make_grouped_scheduler(), self.make_epilogue(out, preactivation))


class GroupedWgradBuilder(GemmBuilder):
    """This class builds a K-grouped GEMM, which computes `grad[rows].T @ x[rows]` over each expert's rows."""

    grouped = True

    def __init__(
        self,
        target: Target,
        grad: Tensor,
        x: Tensor,
        options: GemmOptions,
        metadata: SortMetadata,
        overlap_previous: bool = False,
    ) -> None:
        """Select the configuration.

        Args:
            target: the GPU to build for.
            grad: [rows, N], sorted by expert, with zeros in the padding rows.
            x: [rows, K], likewise.
            options: the GEMM's options.
            metadata: the output of the sort by expert.
            overlap_previous: whether the kernel runs concurrently with the previous, communication kernel.
        """
        self._metadata = metadata
        self.tile_counter = metadata.tile_counter
        super().__init__(target, grad.mT, x.mT, None, options, overlaps_comm=overlap_previous)

    def _select_config(self) -> tuple[GemmConfig, str]:
        """Resize `self.problem` to an even routing, and select among the tiles whose block_k divides the padding."""
        num_experts = len(self._metadata.expert_offsets)
        self.problem = self.problem._replace(k=cdiv(self.problem.k, num_experts), batches=num_experts)
        tiles = get_tile_configs(self.problem, self.target)
        candidates = [tile for tile in tiles if tile.block_k <= WGMMA_M.value and not tile.swap_ab]
        return select_fastest(candidates, self.problem, self.target), "shortest estimated time for a weight gradient"

    def build_launches(self, out: Tensor, preactivation: Tensor | None = None) -> list[KernelLaunch]:
        raster_order = self.make_swizzled_scheduler()
        scheduler = KGroupedScheduler(
            count=raster_order.count,
            inner=raster_order,
            expert_offsets=self._metadata.expert_offsets,
            tokens_per_expert=self._metadata.tokens_per_expert,
            block_k=self.config.block_k,
        )
        return self.build_with(scheduler, self.make_epilogue(out), overlap_previous=self.problem.overlaps_comm)
