"""This module assembles the launches of one GEMM from its operands, tile scheduler, epilogue and main loop."""

import logging
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.compat.triton_api import INTERPRETED
from distgemm.formats import BLOCK, QuantizedTensor, TensorOrQuantized, get_values
from distgemm.gemm.backends.base import GemmArgs
from distgemm.gemm.backends.mainloops import uses_epilogue_subtiles
from distgemm.gemm.backends.registry import get_backends, get_config_backend
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.select import select_config, select_invariant_config
from distgemm.gemm.heuristics.tuning_table import find_tuned_config
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.gemm.operands import OperandBuilder
from distgemm.gemm.prefetch import make_prefetcher
from distgemm.gemm.weight_encoding import get_weight_encoding, has_tma_compatible_scales
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS
from distgemm.kernels.gemm.epilogues import BiasActivationEpilogue, Epilogue, SplitKPartialEpilogue
from distgemm.kernels.gemm.generic.mainloop import MainloopConfig, generic_gemm_kernel
from distgemm.kernels.gemm.operands import SplitKPartials
from distgemm.kernels.gemm.tile_schedulers import (
    AllGatherScheduler,
    ClusterScheduler,
    SplitKReduceScheduler,
    SwizzledScheduler,
    TileScheduler,
)
from distgemm.kernels.tensor_views import GATE_UP_INTERLEAVE, MatrixView, RowIndexMap, RowVectorView
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import (
    is_aligned,
    is_tma_compatible,
    make_clipped_store_view,
    make_pointer_view,
    make_store_view,
)

logger = logging.getLogger(__name__)

SPLIT_K_REDUCE_BLOCK_SIZE = 1024  # the output elements that one CTA of the split-K reduction computes


class GemmOptions(NamedTuple):
    """These options determine a GEMM together with its tensors.

    Attributes:
        activation: the name of the epilogue's activation function, if any.
        save_preactivation: whether to also store the values before the activation.
        tf32: whether FP32 operands use TF32 Tensor Cores.
        batch_invariant: whether the configuration must be independent of M.
        config: a configuration to use in place of the heuristics' selection.
        interleaved: whether the gate and up rows of a GLU's weight alternate.
        fp32_output: whether the output is FP32, in place of the dtype of x.
        allow_clusters: whether the kernel may use thread block clusters.
    """

    activation: str | None = None
    save_preactivation: bool = False
    tf32: bool = False
    batch_invariant: bool = False
    config: GemmConfig | None = None
    interleaved: bool = False
    fp32_output: bool = False
    allow_clusters: bool = True

    @property
    def gate_up_stacked(self) -> bool:
        """Whether the weight's first half of rows is the gate projection, and its second half the up projection."""
        return self.activation in GLU_ACTIVATIONS and not self.interleaved


_get_cached_options = lru_cache(GemmOptions)


def get_current_options(
    dtype: torch.dtype, activation: str | None = None, save_preactivation: bool = False, allow_clusters: bool = True
) -> GemmOptions:
    """Return options that follow torch's TF32 setting and the batch-invariant mode."""
    tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    batch_invariant = is_batch_invariant()
    # Most arguments are positional because this is on the hot path, where keywords make the cache lookup slower.
    return _get_cached_options(activation, save_preactivation, tf32, batch_invariant, allow_clusters=allow_clusters)


def make_problem(
    target: Target, x: TensorOrQuantized, weight: TensorOrQuantized, options: GemmOptions, grouped: bool = False
) -> GemmProblem:
    """Return the problem of multiplying x [..., M, K] by a weight [..., N, K], with no overlapped communication."""
    x_values = get_values(x)
    weight_values = get_values(weight)
    n, k = weight.shape[-2:]
    gate_up_stacked = options.gate_up_stacked
    encoding = get_weight_encoding(x, weight)
    scaling = weight.scheme.scaling if isinstance(weight, QuantizedTensor) and not encoding else None

    def is_readable_by_tma(tensor: Tensor, is_stacked: bool) -> bool:
        if is_tma_compatible(tensor, is_stacked):
            return True
        can_transpose = (grouped or target.has_wgmma) and tensor.itemsize == 2 and not is_stacked and not encoding
        return can_transpose and is_tma_compatible(tensor.mT)

    # Each half of a tile must have one weight scale for each K iteration.
    splits_scale_block = scaling == "block" and gate_up_stacked and n % (2 * BLOCK) != 0
    tma_compatible = (
        target.has_tma
        and is_readable_by_tma(x_values, is_stacked=False)
        and is_readable_by_tma(weight_values, is_stacked=gate_up_stacked)
        and scaling != "group"
        and not splits_scale_block
    )
    if grouped and k * x_values.itemsize % 16:  # rows are gathered in 16-byte vectors
        tma_compatible = False
    if isinstance(weight, QuantizedTensor) and encoding and not has_tma_compatible_scales(weight, gate_up_stacked):
        tma_compatible = False

    problem = GemmProblem(
        m=x.shape[-2],
        n=n,
        k=k,
        mma_kind=_get_mma_kind(x_values.dtype, options),
        blockwise_scaled=scaling in ("group", "block"),
        batches=len(x_values) if x_values.dim() == 3 else 1,
        aligned=tma_compatible or (is_aligned(x_values) and is_aligned(weight_values)),
        tma_compatible=tma_compatible and not INTERPRETED,
        grouped=grouped,
        weight_encoding=encoding,
        allow_clusters=options.allow_clusters,
    )
    # The dynamic-N epilogue stores only 16-bit values, and interleaves the gate and up rows itself.
    if x.dtype.itemsize != 2 or options.fp32_output or options.interleaved:
        return problem
    alignments = [backend.get_n_alignment(problem, weight_values, gate_up_stacked) for backend in get_backends(target)]
    return problem._replace(n_alignment=max(alignments))


def _get_mma_kind(dtype: torch.dtype, options: GemmOptions) -> str:
    if dtype == torch.int8:
        return "int8"
    if dtype.itemsize == 4:
        return "tf32" if options.tf32 else "fp32"
    return {2: "16-bit", 1: "fp8"}[dtype.itemsize]


def get_group_m(target: Target) -> int:
    """Return the number of tile rows in a raster group.

    The group's rows of x must stay in L2. A kernel's part of L2 grows with the cache's size and with its SM count.
    """
    l2_weighted_sms = int(target.sms * target.relative_l2_size)
    return min(max(next_power_of_2(l2_weighted_sms // 8), 4), 16)


class GemmBuilder:
    """This class selects a configuration for x [M, K] by a weight [N, K], or batches of them, and builds the launches.

    `build_launches` builds a GEMM that only stores its output. A fused operation wraps the scheduler or the epilogue
    that this class makes, and passes them to `build_with`.

    Attributes:
        problem: the problem that the tensors define.
        config: the selected configuration.
        backend: the backend whose main loop runs `config`.
        out_block_m: the number of rows that the epilogue gets at a time.
    """

    grouped = False
    x_row_map: RowIndexMap | None = None
    out_row_map: RowIndexMap | None = None
    tile_counter: Tensor | None = None

    def __init__(
        self,
        target: Target,
        x: TensorOrQuantized,
        weight: TensorOrQuantized,
        bias: Tensor | None,
        options: GemmOptions,
        overlaps_comm: bool = False,
        ll_epilogue: bool = False,
        allocation_source: Tensor | None = None,
    ) -> None:
        """Select the configuration.

        Args:
            target: the GPU to build for.
            x: [M, K] or [batches, M, K], already quantized if the weight asks for that.
            weight: [N, K] or [batches, N, K].
            bias: [N], or None.
            options: the activation and the other options.
            overlaps_comm: whether the kernel shares its SMs with communication CTAs.
            ll_epilogue: whether the epilogue will send the output with the LL protocol.
            allocation_source: an argument of the launch builder, on whose device outputs are allocated. It defaults to
                x, and is needed if x is at a fixed address, as in the symmetric-memory workspace.
        """
        self.target = target
        self.x = x
        self.weight = weight
        self.bias = bias
        self.options = options
        self._allocation_source = get_values(x) if allocation_source is None else allocation_source
        self._is_gated = options.activation in GLU_ACTIVATIONS
        problem = make_problem(target, x, weight, options, self.grouped)
        self.problem = problem._replace(overlaps_comm=overlaps_comm, ll_epilogue=ll_epilogue)

        if options.config is None:
            config, reason = self._select_config()
        else:
            config = options.config
            reason = "given by the caller"
        self._num_split_tiles = config.get_split_tile_count(self.problem, target)
        self.config = config if self._num_split_tiles else replace(config, split_k=1)
        self.backend = get_config_backend(self.config, target)
        logger.debug("GEMM %s: %s backend with %s (%s)", self.problem, self.backend.name, self.config, reason)

        self._warpgroup_m, self._warpgroup_n = self.backend.get_warpgroup_tile(self.config, self.problem)
        self.out_block_m = self._warpgroup_m
        if self._num_split_tiles:  # the reduction kernel runs the epilogue
            self.out_block_m = min(SPLIT_K_REDUCE_BLOCK_SIZE // self._warpgroup_n, self.config.block_m)
        self._operand_builder = OperandBuilder(
            target=target,
            backend=self.backend,
            config=self.config,
            problem=self.problem,
            block_m=self._warpgroup_m,
            block_n=self._warpgroup_n,
            gate_up_stacked=options.gate_up_stacked,
            interleaved=options.interleaved,
            x_row_map=self.x_row_map,
        )

    def _select_config(self) -> tuple[GemmConfig, str]:
        """Return the configuration, and the reason for the log."""
        if self.options.batch_invariant:
            return select_invariant_config(self.problem, self.target), "batch-invariant mode"
        tuned_config = find_tuned_config(self.problem, self.target)
        if tuned_config is not None:
            return tuned_config, "from the tuning table"
        return select_config(self.problem, self.target), "shortest estimated time"

    def allocate_outputs(self) -> tuple[Tensor, Tensor | None]:
        """Return the output [..., M, N] (N / 2 for a GLU), and the pre-activation [M, N] if it is to be saved."""
        dtype = torch.float32 if self.options.fp32_output else self.x.dtype
        preactivation = None
        if self.options.save_preactivation:
            preactivation = self._allocation_source.new_empty((self.problem.m, self.problem.n), dtype=dtype)
        out_features = self.problem.n // 2 if self._is_gated else self.problem.n
        out = self._allocation_source.new_empty((*self.x.shape[:-1], out_features), dtype=dtype)
        return out, preactivation

    def build_launches(self, out: Tensor, preactivation: Tensor | None = None) -> list[KernelLaunch]:
        """Return all launches of a GEMM that only stores its output."""
        scheduler = self.make_swizzled_scheduler()
        epilogue = self.make_epilogue(out, preactivation)
        if not self._num_split_tiles:
            return self.build_with(self._make_unsplit_scheduler(scheduler.count), epilogue)
        if not scheduler.first_tile:
            return self.build_with(scheduler, epilogue)

        # The full waves run unsplit in a first launch. The CTAs of the split-K wave start as those CTAs end.
        unsplit_options = self.options._replace(config=replace(self.config, split_k=1))
        unsplit = GemmBuilder(
            self.target, self.x, self.weight, self.bias, unsplit_options, allocation_source=self._allocation_source
        )
        launches = unsplit.build_with(
            unsplit._make_unsplit_scheduler(scheduler.first_tile), unsplit.make_epilogue(out, preactivation)
        )
        return launches + self.build_with(scheduler, epilogue, overlap_previous=True)

    def _make_unsplit_scheduler(self, num_tiles: int) -> TileScheduler:
        """Return a scheduler of the first `num_tiles` tiles."""
        scheduler = self.make_swizzled_scheduler()
        if not self.config.active_n:
            return replace(scheduler, count=num_tiles)
        if self.config.cluster_m > 1:  # the raster order is transposed
            group_m = get_group_m(self.target) // 2
            scheduler = replace(scheduler, tiles_m=scheduler.tiles_n, tiles_n=scheduler.tiles_m, group_m=group_m)
        # Dynamic-N tiles use this scheduler even without clusters, so that one kernel serves both cases.
        return ClusterScheduler(
            count=num_tiles,
            inner=scheduler,
            log2_cluster_m=self.config.cluster_m.bit_length() - 1,
            log2_cluster_n=self.config.cluster_n.bit_length() - 1,
        )

    def make_swizzled_scheduler(self, first_row: int = 0, raster_rows: int | None = None) -> SwizzledScheduler:
        """Return a scheduler that visits the tiles in raster groups. With `split_k`, it visits only the split tiles.

        Args:
            first_row: a row of x that the first tiles contain.
            raster_rows: the approximate maximum number of rows in a raster group.
        """
        config = self.config
        tiles_m, tiles_n = config.get_tile_grid(self.problem)
        num_tiles = config.get_tile_count(self.problem)
        group_m = get_group_m(self.target)
        if raster_rows:
            # A group has at least one wave's rows, because adjacent CTAs load a shared weight tile faster.
            tile_rows_per_wave = max(config.get_wave_size(self.target) // max(tiles_n, 1), 1)
            group_m = min(max(raster_rows // config.block_m, tile_rows_per_wave), group_m)
        scheduler = SwizzledScheduler(
            count=num_tiles,
            tiles_m=tiles_m,
            tiles_n=tiles_n,
            num_k_tiles=cdiv(self.problem.k, config.block_k),
            group_m=group_m,
            first_tile_m=first_row // config.block_m % tiles_m,
            batch_tiles=tiles_m * tiles_n if self.problem.batches > 1 else None,
        )
        if config.cluster_k > 1:
            return replace(scheduler, count=num_tiles * config.cluster_k, split_k=config.cluster_k)
        if not self._num_split_tiles:
            return scheduler
        return replace(
            scheduler,
            count=self._num_split_tiles * config.split_k,
            first_tile=num_tiles - self._num_split_tiles,
            split_k=config.split_k,
        )

    def make_bias_view(self) -> RowVectorView | None:
        """Return the view through which an epilogue loads the bias, if there is one."""
        if self.bias is None:
            return None
        return self._operand_builder.make_channel_view(self.bias[..., None])

    def make_epilogue(self, out: Tensor, preactivation: Tensor | None = None) -> BiasActivationEpilogue:
        """Return the epilogue that adds the bias, applies the activation, and stores the outputs."""
        activation = self.options.activation
        subtiled = self._is_gated or uses_epilogue_subtiles(self.config, self.problem)
        preactivation_view = None
        if preactivation is not None:
            if self._is_gated:  # the gate and up halves become two batches
                preactivation = preactivation.unflatten(1, (2, -1)).transpose(0, 1)
            preactivation_view = self._make_output_view(preactivation, subtiled)
        interleave_size = GATE_UP_INTERLEAVE.value if self.config.active_n else int(self.options.interleaved)
        return BiasActivationEpilogue(
            out=self._make_output_view(out, subtiled),
            preactivation=preactivation_view,
            bias=self.make_bias_view(),
            activation=GLU_ACTIVATIONS.get(activation or "", activation),
            gated=self._is_gated,
            interleave_size=interleave_size,
            subtiled=subtiled,
        )

    def _make_output_view(self, tensor: Tensor, subtiled: bool) -> MatrixView:
        block_n = self._warpgroup_n // 2 if subtiled else self._warpgroup_n
        active_columns = self._operand_builder.active_weight_rows
        if active_columns and not self._num_split_tiles:
            num_subtiles = 2 if subtiled and not self._is_gated else 1
            return make_clipped_store_view(tensor, self.out_block_m, block_n, active_columns, num_subtiles)
        # A Gluon kernel's staging buffer holds only 16-bit values, and TMA cannot scatter rows.
        supports_dtype = tensor.itemsize <= 2 or not self.backend.uses_gluon
        if self.config.is_persistent and supports_dtype and self.out_row_map is None:
            return make_store_view(tensor, self.out_block_m, block_n, self.target)
        return make_pointer_view(tensor, self.out_block_m, block_n, row_map=self.out_row_map)

    def build_with(
        self, scheduler: TileScheduler, epilogue: Epilogue, overlap_previous: bool = False
    ) -> list[KernelLaunch]:
        """Return the main loop's launch and, with `split_k`, the launch that reduces the partials.

        Args:
            scheduler: one of this builder's schedulers, or a wrapper around it.
            epilogue: what to do with each output tile. With `split_k`, the reduction kernel runs it.
            overlap_previous: whether the main loop runs concurrently with the previous kernel.
        """
        if self._num_split_tiles:
            return self._build_split_k(scheduler, epilogue, overlap_previous)
        return [self._build_mainloop(scheduler, epilogue, overlap_previous)]

    def _build_mainloop(self, scheduler: TileScheduler, epilogue: Epilogue, overlap_previous: bool) -> KernelLaunch:
        prefetcher = None
        if not overlap_previous:
            gate_up_stacked = self.options.gate_up_stacked
            prefetcher = make_prefetcher(self.weight, self.config, self.problem, self.target, gate_up_stacked)
        args = GemmArgs(
            operands=self._operand_builder.make_operands(self.x, self.weight),
            scheduler=scheduler,
            epilogue=epilogue,
            prefetcher=prefetcher,
            overlap_previous=overlap_previous,
            tile_counter=self.tile_counter,
        )
        return self.backend.build_launch(self.config, self.problem, self.target, args)

    def _build_split_k(
        self, scheduler: TileScheduler, epilogue: Epilogue, overlap_previous: bool
    ) -> list[KernelLaunch]:
        """Return a main loop that stores FP32 partial accumulators, and the split-K reduction that sums them."""
        config = self.config
        raster_order = scheduler.inner if isinstance(scheduler, AllGatherScheduler) else scheduler
        assert isinstance(raster_order, SwizzledScheduler)

        # The workspace stacks the split tiles' subtiles, which are one warpgroup wide, along its rows.
        subtile_n = self._warpgroup_n
        subtiles_n = config.block_n // subtile_n
        rows_per_tile = subtiles_n * config.block_m
        workspace_shape = config.split_k, self._num_split_tiles * rows_per_tile, subtile_n
        workspace = self._allocation_source.new_empty(workspace_shape, dtype=torch.float32)
        partial_epilogue = SplitKPartialEpilogue(
            partials=make_pointer_view(workspace, self._warpgroup_m, subtile_n),
            first_tile=raster_order.first_tile * rows_per_tile // self._warpgroup_m,
        )
        mainloop_launch = self._build_mainloop(scheduler, partial_epilogue, overlap_previous)

        # The reduction is the generic main loop, with the partials as its operand.
        partials = SplitKPartials(
            partials=make_pointer_view(workspace, self.out_block_m, subtile_n), num_splits=config.split_k
        )
        slices_m = config.block_m // self.out_block_m
        reduce_scheduler = SplitKReduceScheduler(
            count=self._num_split_tiles * subtiles_n * slices_m,
            inner=replace(raster_order, split_k=None),
            num_slices=slices_m,
            subtiles_n=subtiles_n,
            num_k_tiles=cdiv(config.split_k, partials.unroll),
        )
        reduce_config = MainloopConfig(persistent=False, warp_specialized=False, trigger_dependents_early=True)
        # The reduction has no prefetcher, and waits for the main loop.
        reduce_args = partials, reduce_scheduler, epilogue, None, reduce_config, False
        reduce_launch = KernelLaunch(kernel=generic_gemm_kernel, grid=reduce_scheduler.count, args=reduce_args)
        return [mainloop_launch, reduce_launch]
