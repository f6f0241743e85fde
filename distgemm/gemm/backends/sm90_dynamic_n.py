"""This backend launches Hopper's dynamic-N main loop for dense operands.

A tile computes only `active_n` of its `block_n` columns. That is a run-time argument, selected so that the tiles fill
the SMs evenly. The CTAs of a cluster multicast their TMA loads.
"""

import math
from dataclasses import replace
from functools import cache

from torch import Tensor

from distgemm.formats import BLOCK
from distgemm.gemm.backends.base import GemmArgs, GemmBackend
from distgemm.gemm.backends.sm90 import (
    PRODUCER_REGISTERS,
    allocate_registers,
    get_epilogue_smem_layout,
    supports_gluon,
    unwrap_scaled_operands,
)
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics import generic, sm90_dense
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.kernels.gemm.epilogues import SignalingEpilogue
from distgemm.kernels.gemm.operands import DenseOperands, DynamicNOperands
from distgemm.kernels.gemm.sm90.mainloop_dynamic_n import (
    BARRIER_BYTES,
    DynamicNConfig,
    TmaLoader,
    dynamic_n_gemm_kernel,
)
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.kernels.gemm.sm90.wgmma_codegen import (
    MAX_STAGES,
    ROW_BYTES,
    TRANSPOSED_ROWS,
    WgmmaLoopBuilder,
    WgmmaOperand,
)
from distgemm.kernels.tensor_views import GATE_UP_INTERLEAVE, TmaView
from distgemm.runtime.driver import flatten_kernel_params
from distgemm.runtime.launch import KernelLaunch, get_runtime_args
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import is_tma_compatible, replace_descriptor_fields

SMEM_ALIGNMENT_BYTES = 1024  # of swizzled pipeline stages
# The values of `TmaLoader.layout`.
ROW_MAJOR = "rows"
COLUMN_MAJOR = "columns"
GATE_UP_INTERLEAVED = "interleaved"


class Sm90DynamicNBackend(GemmBackend):
    """This backend runs dense GEMMs with a 16-bit output and 64 or more rows in a tile."""

    name = "sm90_dynamic_n"
    uses_gluon = True

    def supports(self, problem: GemmProblem, target: Target) -> bool:
        return problem.n_alignment > 0 and _is_dense_in_gluon(problem)

    def get_tile_configs(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        # The small-M tiles run in the fixed-N main loop.
        return sm90_dense.get_small_m_tiles(problem, target) + sm90_dense.get_dynamic_n_tiles(problem, target)

    def get_candidates(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        return sm90_dense.expand_candidates(self.get_tile_configs(problem, target), problem, target)

    def get_cost_model(self, config: GemmConfig, problem: GemmProblem, target: Target) -> CostModel:
        return sm90_dense.COST_MODEL if config.warp_specialized else generic.get_cost_model(target)

    def get_n_alignment(self, problem: GemmProblem, weight: Tensor, gate_up_stacked: bool) -> int:
        if not _is_dense_in_gluon(problem):
            return 0
        if problem.blockwise_scaled:  # each half of a tile is one scale block, so tiles have their full width
            return 2 * BLOCK if problem.n % (2 * BLOCK) == 0 else 0
        interleave_size = GATE_UP_INTERLEAVE.value
        if not is_tma_compatible(weight, gate_up_stacked):
            n_alignment = TRANSPOSED_ROWS  # whole transposed TMA boxes
        elif gate_up_stacked or problem.mma_kind == "int8":
            n_alignment = 2 * interleave_size
        else:
            n_alignment = interleave_size
        is_supported = problem.n % (2 * interleave_size) == 0 and problem.n >= n_alignment
        return n_alignment if is_supported else 0

    def implements(self, config: GemmConfig) -> bool:
        return config.active_n > 0

    def get_warpgroup_tile(self, config: GemmConfig, problem: GemmProblem) -> tuple[int, int]:
        return WGMMA_M.value, config.block_n

    def convert_dense_operands(self, config: GemmConfig, operands: DenseOperands) -> DynamicNOperands:
        """Replace the views by TMA loaders of x, of the weight, and of the last, partial tile of x.

        The kernel addresses their descriptors by parameter index, so they must be its first parameters, in this order.
        """
        x = operands.x
        weight = operands.weight
        assert isinstance(x, TmaView)
        assert isinstance(weight, TmaView)
        m = _get_row_count(x)
        n = _get_row_count(weight)
        x_loader = _make_tma_loader(x, tile_rows=config.block_m, last_row=m, multicast_size=config.cluster_n)
        weight_loader = _make_tma_loader(
            weight,
            tile_rows=config.effective_n,
            last_row=n - config.active_n,
            multicast_size=config.cluster_m,
            cta_rank_stride=config.cluster_n,
        )
        if x.transposed:
            tail_loader = _make_tma_loader(x, tile_rows=config.block_m, last_row=m)
        else:
            tail_rows = m % config.block_m or 8  # without a partial tile, the box only has to be valid
            tail_loader = _make_tma_loader(x, tile_rows=tail_rows, last_row=max(m - tail_rows, 0))
        weight_loader = replace(weight_loader, param_index=_count_kernel_params(x_loader))
        tail_param_index = _count_kernel_params(x_loader, weight_loader)
        return DynamicNOperands(
            x=x_loader,
            weight=weight_loader,
            tail=replace(tail_loader, tile_stride=config.block_m, param_index=tail_param_index),
            block_m=operands.block_m,
            block_n=operands.block_n,
            acc_dtype=operands.acc_dtype,
            blockwise_scaled=operands.blockwise_scaled,
        )

    def build_launch(self, config: GemmConfig, problem: GemmProblem, target: Target, args: GemmArgs) -> KernelLaunch:
        operands = unwrap_scaled_operands(args.operands)
        num_warpgroups = config.block_m // WGMMA_M.value
        registers = allocate_registers(config, problem, num_warpgroups, PRODUCER_REGISTERS)

        # The pipeline gets the shared memory that remains after the barriers, alignment and epilogue staging buffers.
        epilogue_smem = get_epilogue_smem_layout(args.epilogue)
        available_bytes = target.shared_bytes - 2048 - num_warpgroups * math.prod(epilogue_smem.shape) * 2
        if problem.overlaps_comm:
            available_bytes -= 1024
        stage_bytes = (config.block_m + config.active_n) * ROW_BYTES.value
        num_stages = min(available_bytes // stage_bytes, MAX_STAGES.value)

        supported_n = sm90_dense.get_supported_n(config, problem, target)
        loop_builder = _make_wgmma_loop_builder(config, problem, target, operands.x, operands.weight)
        mainloop_config = DynamicNConfig(
            code=_generate_cached_ptx(loop_builder, supported_n),
            loop_index=supported_n.index(config.effective_n),
            promotes=loop_builder.promotes,
            pingpong=loop_builder.pingpong,
            num_full_tiles_m=problem.m // config.block_m,
            num_stages=num_stages,
            stage_bytes=stage_bytes,
            cluster_size=config.multicast_size if problem.is_standalone else None,
            num_warpgroups=num_warpgroups,
            consumer_registers=registers.consumer_registers,
            producer_registers=PRODUCER_REGISTERS,
            epilogue_smem_dtype=epilogue_smem.dtype,
            epilogue_smem_shape=epilogue_smem.shape,
            signals_tiles=isinstance(args.epilogue, SignalingEpilogue),
        )
        return KernelLaunch(
            kernel=dynamic_n_gemm_kernel,
            grid=min(args.scheduler.count, config.get_wave_size(target)),
            args=(
                args.operands,
                args.scheduler,
                args.epilogue,
                args.prefetcher,
                mainloop_config,
                args.overlap_previous,
            ),
            maxnreg=registers.maxnreg,
            cluster_size=config.multicast_size,
            extra_shared_bytes=SMEM_ALIGNMENT_BYTES + num_stages * stage_bytes + BARRIER_BYTES.value,
        )


def _is_dense_in_gluon(problem: GemmProblem) -> bool:
    return supports_gluon(problem) and not problem.weight_encoding and not problem.grouped


def _get_row_count(view: TmaView) -> int:
    """Return the number of rows of the matrix, including both halves of a stacked gate/up weight."""
    row_dimension = 2 if view.transposed else 1
    num_halves = view.descriptor.block_shape[0]
    return view.descriptor.shape[row_dimension] * num_halves


def _count_kernel_params(*loaders: TmaLoader) -> int:
    """Return the number of kernel parameters that `loaders` occupy."""
    all_params = list(flatten_kernel_params(get_runtime_args(loaders)))
    implicit_params = list(flatten_kernel_params(()))
    return len(all_params) - len(implicit_params)


def _make_tma_loader(
    view: TmaView, tile_rows: int, last_row: int, multicast_size: int = 1, cta_rank_stride: int = 1
) -> TmaLoader:
    """Return a loader that divides each tile of `view` into TMA boxes.

    Args:
        view: x or the weight.
        tile_rows: the number of rows in a tile.
        last_row: the largest row index at which a tile may start.
        multicast_size: the number of CTAs that share the tile. Each loads one slice of it for all.
        cta_rank_stride: the distance between those CTAs' ranks in the cluster.
    """
    source = view.descriptor
    num_halves, _, block_k = source.block_shape
    box_rows = tile_rows // multicast_size
    if view.transposed:
        layout = COLUMN_MAJOR
        box_rows = TRANSPOSED_ROWS
        descriptor = replace_descriptor_fields(source, block_shape=[1, source.block_shape[1], TRANSPOSED_ROWS])
    elif num_halves == 1:
        layout = ROW_MAJOR
        descriptor = replace_descriptor_fields(source, block_shape=[1, 8, block_k], box_override=(1, box_rows))
    else:
        # A fourth dimension makes TMA interleave segments of gate rows with the matching up rows in shared memory.
        layout = GATE_UP_INTERLEAVED
        interleave_size = GATE_UP_INTERLEAVE.value
        _, rows_per_half, k = source.shape
        half_stride, row_stride, _ = source.strides
        descriptor = replace_descriptor_fields(
            source,
            shape=[rows_per_half // interleave_size, 2, interleave_size, k],
            strides=[interleave_size * row_stride, half_stride, row_stride, 1],
            block_shape=[1, 2, interleave_size, block_k],
            box_override=(0, box_rows // 2 // interleave_size),
        )
    return TmaLoader(
        descriptor=descriptor,
        param_index=0,
        layout=layout,
        last_batch=view.last_batch,
        last_row=last_row,
        tile_stride=tile_rows,
        box_rows=box_rows,
        num_boxes=tile_rows // box_rows,
        multicast_size=multicast_size,
        multicast_shift=cta_rank_stride.bit_length() - 1,
        multicast_mask=sum(1 << (index * cta_rank_stride) for index in range(multicast_size)),
    )


def _make_wgmma_loop_builder(
    config: GemmConfig, problem: GemmProblem, target: Target, x: TmaLoader, weight: TmaLoader
) -> WgmmaLoopBuilder:
    """Return the generator of the consumer's K loop, which is inline PTX."""
    promotes = problem.needs_promotion(target)
    uses_halves = config.effective_n > sm90_dense.get_max_mma_n(problem, target)
    if not problem.blockwise_scaled:
        scale_interleave = 0
    elif weight.layout == GATE_UP_INTERLEAVED:
        scale_interleave = GATE_UP_INTERLEAVE.value
    else:
        scale_interleave = config.block_n // 2
    return WgmmaLoopBuilder(
        x=WgmmaOperand(dtype=x.descriptor.base.dtype, transposed=x.layout == COLUMN_MAJOR),
        weight=WgmmaOperand(dtype=weight.descriptor.base.dtype, transposed=weight.layout == COLUMN_MAJOR),
        block_n=config.block_n,
        max_mma_n=config.block_n // 2 if uses_halves else config.block_n,
        promotes=promotes,
        pingpong=promotes and config.block_m > WGMMA_M.value,
        scale_interleave=scale_interleave,
    )


_generate_cached_ptx = cache(WgmmaLoopBuilder.generate_ptx)
