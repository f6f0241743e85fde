"""This backend launches the generic main loop, which uses `tl.dot` and runs any problem on any architecture."""

from distgemm.gemm.backends.base import GemmArgs, GemmBackend
from distgemm.gemm.backends.mainloops import (
    OVERLAP_MAX_REGISTERS,
    get_available_smem_bytes,
    get_epilogue_smem_bytes,
    get_padded_stage_bytes,
)
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics import generic as heuristics
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.kernels.gemm.generic.mainloop import MainloopConfig, generic_gemm_kernel
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target

MAX_REGISTERS = 255
SMALL_M_MAX_SMEM_BYTES = 104 * 1024  # two CTAs fit on an SM, so the next kernel's CTA can start during this one's


class GenericBackend(GemmBackend):
    """This is the fallback on every architecture. The compiler pipelines the loads and selects the MMA instruction."""

    name = "generic"

    def supports(self, problem: GemmProblem, target: Target) -> bool:
        return True

    def get_tile_configs(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        return heuristics.get_tile_configs(problem, target)

    def get_candidates(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        return heuristics.expand_candidates(self.get_tile_configs(problem, target), problem, target)

    def get_cost_model(self, config: GemmConfig, problem: GemmProblem, target: Target) -> CostModel:
        return heuristics.get_cost_model(target)

    def implements(self, config: GemmConfig) -> bool:
        return True

    def get_warpgroup_tile(self, config: GemmConfig, problem: GemmProblem) -> tuple[int, int]:
        return config.block_m, config.block_n

    def build_launch(self, config: GemmConfig, problem: GemmProblem, target: Target, args: GemmArgs) -> KernelLaunch:
        # The flattened persistent loop cannot run a grouped GEMM, whose tile bounds are loaded from memory.
        persistent = config.is_persistent and target.has_tma and not problem.grouped
        warp_specialized = persistent and config.warp_specialized
        mainloop_config = MainloopConfig(persistent=persistent, warp_specialized=warp_specialized)
        return KernelLaunch(
            kernel=generic_gemm_kernel,
            grid=_get_grid_size(config, problem, target, args.scheduler.count),
            args=(
                args.operands,
                args.scheduler,
                args.epilogue,
                args.prefetcher,
                mainloop_config,
                args.overlap_previous,
            ),
            num_warps=_get_warp_count(config, problem, target),
            num_stages=_get_stage_count(config, problem, target),
            maxnreg=_get_register_limit(problem, target, warp_specialized),
        )


def _get_grid_size(config: GemmConfig, problem: GemmProblem, target: Target, num_work_tiles: int) -> int:
    num_ctas = min(num_work_tiles, target.sms) if config.is_persistent else num_work_tiles
    if problem.grouped:
        # `num_work_tiles` is for the worst-case routing, so limit the grid to twice the expected tile count.
        max_ctas = max(2 * config.get_tile_count(problem), config.get_wave_size(target))
        return min(num_ctas, max_ctas)
    return num_ctas


def _get_warp_count(config: GemmConfig, problem: GemmProblem, target: Target) -> int:
    """Return 4 if four warps' registers hold the tile, because eight warps wait longer for each other."""
    promotes = problem.needs_promotion(target)
    if problem.mma_kind == "fp32" or not problem.aligned or (promotes and not target.has_tma):
        max_tile_elements = 32 * 64
    elif target.has_wgmma and problem.itemsize < 4 and not promotes:
        max_tile_elements = 128 * 128
    else:
        max_tile_elements = 64 * 128
    return 4 if config.block_m * config.block_n <= max_tile_elements else 8


def _get_stage_count(config: GemmConfig, problem: GemmProblem, target: Target) -> int:
    """Return the number of pipeline stages that fit in shared memory, and at least 2."""
    available_bytes = get_available_smem_bytes(problem, target)
    stages_in_registers = 0
    if config.is_persistent and target.has_tma:
        available_bytes -= get_epilogue_smem_bytes(config, problem)
    elif config.is_persistent:
        # Without TMA the epilogue reuses the pipeline's buffers, and Triton keeps one stage in registers.
        stages_in_registers = 1
    elif config.swap_ab and config.get_stage_bytes(problem) < 2**15:
        available_bytes = min(available_bytes, SMALL_M_MAX_SMEM_BYTES)
    num_stages = available_bytes // get_padded_stage_bytes(config, problem) + stages_in_registers
    max_stages = 3 if problem.mma_kind == "fp32" else 6
    return max(min(num_stages, max_stages), 2)


def _get_register_limit(problem: GemmProblem, target: Target, warp_specialized: bool) -> int | None:
    if problem.overlaps_comm and target.has_pdl:
        return OVERLAP_MAX_REGISTERS
    if warp_specialized:
        return None
    # Without an explicit limit, the assembler spills a few registers to fit more CTAs on an SM.
    return MAX_REGISTERS
