"""This backend launches Hopper's warp-specialized Gluon main loop, whose tiles have a fixed N."""

from dataclasses import replace
from typing import NamedTuple

import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.gemm.backends.base import GemmArgs, GemmBackend
from distgemm.gemm.backends.mainloops import (
    FP16_DTYPES,
    OVERLAP_MAX_REGISTERS,
    get_available_smem_bytes,
    get_epilogue_smem_bytes,
    get_padded_stage_bytes,
)
from distgemm.gemm.config import CLUSTER_K_CHOICES, GemmConfig, GemmProblem
from distgemm.gemm.heuristics import generic, sm90_dense, sm90_mixed_input
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.kernels.gemm.epilogues import SignalingEpilogue
from distgemm.kernels.gemm.operands import RowwiseScaledOperands
from distgemm.kernels.gemm.sm90.mainloop import Sm90Config, sm90_gemm_kernel
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M, DenseMma, PromotedMma
from distgemm.kernels.gemm.sm90.mma_mixed_input import GroupScaledMma, MixedInputMma, MmaSyncMixedInput
from distgemm.kernels.gemm.sm90.mma_sparse import SparseMma
from distgemm.kernels.gemm.sm90.split_k import BARRIER_BYTES, SplitKReducer
from distgemm.kernels.struct import KernelStruct
from distgemm.runtime.compiler import flatten_args, lower_args
from distgemm.runtime.driver import get_box_bytes
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target

SM_REGISTER_BUDGET = 512  # 65,536 registers per SM / 128 threads per warpgroup
OVERLAP_REGISTER_BUDGET = 2 * OVERLAP_MAX_REGISTERS  # leaves 96 for one 128-thread communication CTA
MAX_CONSUMER_REGISTERS = 232
PRODUCER_REGISTERS = 32
GATHER_PRODUCER_REGISTERS = 40  # for a producer that gathers the rows of x with cp.async
REGISTER_GRANULARITY = 8  # setmaxnreg takes multiples of 8
MAX_STAGES = 12
MMA_SYNC_MAX_BLOCK_M = 16  # up to this block_m, a 16-bit mixed-input GEMM uses mma.sync in place of wgmma


class Sm90Backend(GemmBackend):
    """This backend runs mixed-input GEMMs, grouped GEMMs, small-M tiles, and dense GEMMs without dynamic N."""

    name = "sm90"
    uses_gluon = True

    def supports(self, problem: GemmProblem, target: Target) -> bool:
        needs_block_scaled_mma = problem.weight_encoding is not None and not problem.dequantizes
        return supports_gluon(problem) and not needs_block_scaled_mma

    def get_tile_configs(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        if problem.dequantizes:
            return sm90_mixed_input.get_tile_configs(problem, target)
        large_m_tiles = sm90_dense.get_fixed_n_tiles(problem, target)
        if not problem.grouped:
            return sm90_dense.get_small_m_tiles(problem, target) + large_m_tiles
        # Experts with few rows run in the generic main loop.
        small_m_tiles = [] if problem.blockwise_scaled else generic.get_small_m_tiles(problem, target)
        return generic.filter_by_shared_memory(small_m_tiles + large_m_tiles, problem, target)

    def get_candidates(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        tiles = self.get_tile_configs(problem, target)
        if problem.dequantizes:
            return sm90_mixed_input.expand_candidates(tiles, problem, target)
        if problem.grouped:
            return generic.expand_candidates(tiles, problem, target)
        return sm90_dense.expand_candidates(tiles, problem, target)

    def get_cost_model(self, config: GemmConfig, problem: GemmProblem, target: Target) -> CostModel:
        if problem.dequantizes:
            return sm90_mixed_input.COST_MODEL
        if config.warp_specialized and not problem.grouped:
            return sm90_dense.COST_MODEL
        return generic.get_cost_model(target)

    def implements(self, config: GemmConfig) -> bool:
        return config.warp_specialized

    def get_warpgroup_tile(self, config: GemmConfig, problem: GemmProblem) -> tuple[int, int]:
        if problem.weight_encoding or config.swap_ab:  # the weight is the MMA's A operand
            return config.block_m, WGMMA_M.value
        return WGMMA_M.value, config.block_n

    def build_launch(self, config: GemmConfig, problem: GemmProblem, target: Target, args: GemmArgs) -> KernelLaunch:
        operands = unwrap_scaled_operands(args.operands)
        warpgroup_m, warpgroup_n = self.get_warpgroup_tile(config, problem)
        warpgroups_m = config.block_m // warpgroup_m
        warpgroups_n = config.block_n // warpgroup_n
        num_warpgroups = warpgroups_m * warpgroups_n * config.warpgroups_k

        # The producer loads through TMA what has a descriptor, and the rest with cp.async.
        gathers_x = operands.x.row_map is not None
        # A cluster barrier also counts idle warps, so in a cluster the producer is a whole warpgroup.
        num_producer_warps = 4 if gathers_x or config.cluster_k > 1 else 1
        producer_registers = GATHER_PRODUCER_REGISTERS if gathers_x else PRODUCER_REGISTERS
        weight_views = [operands.weight]
        if problem.weight_encoding:
            weight_views += [view for view in (operands.extra, operands.scales, operands.zeros) if view is not None]
        weight_descriptors = [view.descriptor for view in weight_views if view.descriptor is not None]
        uses_cp_async = gathers_x or problem.blockwise_scaled or len(weight_descriptors) < len(weight_views)
        tma_bytes_per_stage = warpgroups_n * sum(map(get_box_bytes, weight_descriptors))
        if not gathers_x:
            tma_bytes_per_stage += warpgroups_m * get_box_bytes(operands.x.descriptor)

        split_k_reducer = None
        extra_shared_bytes = 0
        if config.warpgroups_k > 1 or config.cluster_k > 1:
            split_k_reducer = SplitKReducer(
                num_warpgroups=config.warpgroups_k,
                num_ctas=config.cluster_k if config.cluster_k > 1 else None,
                partial_bytes=4 * warpgroup_m * warpgroup_n,
            )
            extra_shared_bytes = config.split_k_smem_bytes + BARRIER_BYTES.value

        mma = _select_mma(problem, target, operands)
        registers = allocate_registers(config, problem, num_warpgroups, producer_registers)
        epilogue_smem = get_epilogue_smem_layout(args.epilogue)
        mainloop_config = Sm90Config(
            mma=mma,
            num_warpgroups=num_warpgroups,
            warpgroups_m=warpgroups_m,
            warpgroups_n=warpgroups_n,
            mixed_input=problem.weight_encoding is not None,
            sparse=isinstance(mma, SparseMma),
            num_stages=_get_stage_count(config, problem, target),
            consumer_registers=registers.consumer_registers,
            num_producer_warps=num_producer_warps,
            producer_registers=producer_registers,
            num_cp_async_threads=32 * num_producer_warps if uses_cp_async else 0,
            tma_bytes_per_stage=tma_bytes_per_stage,
            epilogue_smem_dtype=epilogue_smem.dtype,
            epilogue_smem_shape=epilogue_smem.shape,
            split_k_reducer=split_k_reducer,
            signals_tiles=isinstance(args.epilogue, SignalingEpilogue),
            tile_counter=args.tile_counter,
        )
        return KernelLaunch(
            kernel=sm90_gemm_kernel,
            grid=_get_grid_size(config, problem, target, args.scheduler.count),
            args=(
                args.operands,
                args.scheduler,
                args.epilogue,
                args.prefetcher,
                mainloop_config,
                args.overlap_previous,
            ),
            maxnreg=registers.maxnreg,
            cluster_size=config.cluster_k,
            extra_shared_bytes=extra_shared_bytes,
        )


class RegisterAllocation(NamedTuple):
    """These are the register counts of one thread."""

    maxnreg: int  # at launch
    consumer_registers: int  # in a consumer warpgroup, after setmaxnreg


class SmemLayout(NamedTuple):
    """This is the element type and shape of a shared-memory buffer."""

    dtype: tl.dtype
    shape: list[int]


def supports_gluon(problem: GemmProblem) -> bool:
    """Return whether Hopper's Gluon main loops can load the operands and run the epilogue of `problem`."""
    return problem.tma_compatible and problem.aligned and problem.itemsize < 4 and not problem.ll_epilogue


def unwrap_scaled_operands(operands: KernelStruct) -> KernelStruct:
    """Return the struct that holds the views of x and the weight."""
    return operands.dense if isinstance(operands, RowwiseScaledOperands) else operands


def allocate_registers(
    config: GemmConfig, problem: GemmProblem, num_consumer_warpgroups: int, producer_registers: int
) -> RegisterAllocation:
    """Divide the SM's register file between one producer warpgroup and the consumer warpgroups.

    The producer keeps `producer_registers` for each thread, and the consumers split what it releases.
    """
    num_warpgroups = num_consumer_warpgroups + 1
    if config.ctas_per_sm > 1:
        maxnreg = SM_REGISTER_BUDGET // config.ctas_per_sm // num_warpgroups
    else:
        budget = OVERLAP_REGISTER_BUDGET if problem.overlaps_comm else SM_REGISTER_BUDGET
        maxnreg = budget // max(num_warpgroups, 3)
    maxnreg -= maxnreg % REGISTER_GRANULARITY
    consumer_registers = (maxnreg * num_warpgroups - producer_registers) // num_consumer_warpgroups
    consumer_registers -= consumer_registers % REGISTER_GRANULARITY
    return RegisterAllocation(maxnreg=maxnreg, consumer_registers=min(consumer_registers, MAX_CONSUMER_REGISTERS))


def get_epilogue_smem_layout(epilogue: KernelStruct) -> SmemLayout:
    """Return the staging buffer for a warpgroup's TMA stores, or a minimal one if `epilogue` does not use TMA."""
    for _, argument in flatten_args(lower_args(epilogue)):
        if isinstance(argument, TensorDescriptor):
            return SmemLayout(dtype=FP16_DTYPES[argument.base.dtype], shape=list(argument.block_shape))
    return SmemLayout(dtype=tl.float16, shape=[1, 8, 8])


def _get_grid_size(config: GemmConfig, problem: GemmProblem, target: Target, num_work_tiles: int) -> int:
    num_ctas = min(num_work_tiles, target.sms) if config.is_persistent else num_work_tiles
    if problem.grouped:  # `num_work_tiles` is for the worst-case routing
        return min(num_ctas, config.get_wave_size(target))
    return num_ctas


def _get_stage_count(config: GemmConfig, problem: GemmProblem, target: Target) -> int:
    """Return the number of pipeline stages that fit in shared memory."""
    available_bytes = get_available_smem_bytes(problem, target)
    if config.is_persistent:
        available_bytes -= get_epilogue_smem_bytes(config, problem)
    else:
        # Reserve the partials of the largest cluster, so that one kernel serves every cluster_k.
        largest_cluster = replace(config, cluster_k=max(CLUSTER_K_CHOICES)) if config.cluster_k > 1 else config
        # The SM has 1 KiB more than one CTA may use, because the driver reserves that much for each resident CTA.
        resident_cta_bytes = (target.shared_bytes + 1024) // config.ctas_per_sm - 1536
        available_bytes = min(available_bytes, resident_cta_bytes) - largest_cluster.split_k_smem_bytes
    stage_bytes = get_padded_stage_bytes(config, problem)
    if problem.blockwise_scaled:
        stage_bytes += 4 * config.block_m  # the FP32 scales of x
    return min(available_bytes // stage_bytes, MAX_STAGES)


def _select_mma(problem: GemmProblem, target: Target, operands: KernelStruct) -> KernelStruct:
    """Return the struct that implements the consumer's K iteration."""
    if not problem.weight_encoding:
        return PromotedMma() if problem.needs_promotion(target) else DenseMma()
    if problem.is_sparse:
        weight_dtype = FP16_DTYPES.get(operands.weight.descriptor.base.dtype)
        if weight_dtype == operands.dequant_params.dtype:
            return SparseMma()
    if operands.block_m <= MMA_SYNC_MAX_BLOCK_M and problem.itemsize == 2:
        return MmaSyncMixedInput()
    return GroupScaledMma() if operands.scales_accumulator else MixedInputMma()
