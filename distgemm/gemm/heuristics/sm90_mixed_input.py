"""This module holds the candidates and the cost model of Hopper's mixed-input GEMMs (W4A16, W4A8, 2:4 sparse)."""

from dataclasses import replace
from typing import NamedTuple

from distgemm.formats import BLOCK
from distgemm.gemm.config import CLUSTER_K_CHOICES, GemmConfig, GemmProblem, WeightKind
from distgemm.gemm.heuristics.cost_model import CostModel, LaunchOverheads, estimate_total_us, smooth_max
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

TILES = (
    GemmConfig(8, 64, 256, warp_specialized=True, ctas_per_sm=3),
    GemmConfig(8, 64, 512, warp_specialized=True, ctas_per_sm=2, warpgroups_k=2),
    GemmConfig(16, 64, 256, warp_specialized=True, ctas_per_sm=3),
    GemmConfig(16, 64, 512, warp_specialized=True, ctas_per_sm=2, warpgroups_k=2),
    GemmConfig(32, 64, 128, warp_specialized=True, ctas_per_sm=3),
    GemmConfig(32, 64, 256, warp_specialized=True, ctas_per_sm=2, warpgroups_k=2),
    GemmConfig(32, 64, 512, warp_specialized=True, warpgroups_k=4),
    GemmConfig(64, 64, 128, warp_specialized=True, ctas_per_sm=2),
    GemmConfig(64, 64, 256, warp_specialized=True, warpgroups_k=2),
    GemmConfig(64, 192, 128, warp_specialized=True),
    GemmConfig(128, 64, 128, warp_specialized=True),
    GemmConfig(128, 128, 128, warp_specialized=True),
    GemmConfig(128, 192, 128, warp_specialized=True),
)
# The instructions that dequantize a pair of values.
DEQUANT_INSTRUCTIONS = {WeightKind.SPARSE: 2, WeightKind.INTEGERS: 4.5, WeightKind.FLOATS: 6}


class MixedInputCostParams(NamedTuple):
    """These are the constants of the mixed-input cost model. A warpgroup's times are for 128 columns along K."""

    dequant_instruction_ns: float
    mma_row_ns: float  # for each row of x in the tile
    k_tile_ns: float  # the fixed cost of a K iteration
    stored_elements_per_ns: float
    cold_start_ns: float  # a CTA that could not start early has prefetched nothing into L2
    warpgroup_reduce_ns: float  # if warpgroups_k > 1
    memory_bytes_per_ns: float  # achieved by a whole H100; scaled by the target's relative bandwidth
    single_warpgroup_factor: float  # one warpgroup alone cannot fill the issue slots
    imbalance_factor: float  # CTAs that start during the previous kernel are distributed unevenly over the SMs
    overheads: LaunchOverheads


# Fitted on an H100.
H100_PARAMS = MixedInputCostParams(
    dequant_instruction_ns=22,
    mma_row_ns=1.78,
    k_tile_ns=101,
    stored_elements_per_ns=14.6,
    cold_start_ns=598,
    warpgroup_reduce_ns=401,
    memory_bytes_per_ns=2430,
    single_warpgroup_factor=1.09,
    imbalance_factor=1.45,
    overheads=LaunchOverheads(
        launch_ns=1860, cluster_k_ns=688, reduce_launch_ns=1430, tail_launch_ns=1760, reduce_bytes_per_ns=2140
    ),
)


def get_tile_configs(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return one configuration for each kernel that may be compiled for this kind of problem."""
    assert problem.weight_encoding
    needs_full_block = problem.itemsize == 1 or problem.needs_promotion(target) or problem.is_sparse
    largest_tile = GemmConfig(256, 128, BLOCK if needs_full_block else 64, warp_specialized=True)
    configs = []
    for config in (*TILES, largest_tile):
        if config.warpgroups_k > 1 and not problem.is_standalone_dense:
            continue
        if problem.weight_encoding.bits > 8 and config.block_k // config.warpgroups_k > BLOCK:
            config = replace(config, block_k=config.block_k // 2)
        if _fits_in_registers(config, problem) and _fits_in_shared_memory(config, problem, target):
            configs.append(config)
    return configs


def _fits_in_registers(config: GemmConfig, problem: GemmProblem) -> bool:
    """Return whether the registers hold the accumulator, any unscaled partial, and the next chunk of the weight."""
    assert problem.weight_encoding
    if problem.overlaps_comm:
        return max(config.block_m, config.block_n) <= 128
    if not problem.weight_encoding.scales_accumulator:
        return True
    group_size = problem.weight_encoding.group_size or BLOCK
    needs_few_registers = problem.itemsize == 1 and group_size == BLOCK
    return needs_few_registers or config.block_m * config.block_n <= 128 * 128


def _fits_in_shared_memory(config: GemmConfig, problem: GemmProblem, target: Target) -> bool:
    """Return whether every resident CTA has shared memory for two pipeline stages and its split-K partials."""
    cta_bytes = 2 * config.get_stage_bytes(problem) + config.split_k_smem_bytes
    return config.ctas_per_sm * cta_bytes <= 0.97 * target.shared_bytes


def expand_candidates(tiles: list[GemmConfig], problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the `tiles` that suit the problem's M, with their split-K or cluster variants."""
    min_block_m = min(problem.m, 256) / 4
    block_m_limit = max(2 * problem.m, 16)
    if problem.m > 32:
        block_m_limit += 64
    candidates = []
    for tile in tiles:
        if not min_block_m <= tile.block_m < block_m_limit:
            continue
        candidates.append(tile)
        if tile.block_m > 32 and tile.warpgroups_k == 1:
            candidates += tile.get_split_k_variants(problem, target)
        elif _fits_in_shared_memory(replace(tile, cluster_k=max(CLUSTER_K_CHOICES)), problem, target):
            candidates += tile.get_cluster_k_variants(problem, target)
    return candidates


def estimate_us(config: GemmConfig, problem: GemmProblem, target: Target, params: MixedInputCostParams) -> float:
    """Estimate waves of tiles. Dequantization and MMAs compete for an SM's issue slots, so their times add up."""
    num_warpgroups = config.block_n // 64 * config.warpgroups_k
    relative_mma_cost = 0.75 if problem.itemsize == 1 or problem.is_sparse else 1
    mma_ns = config.block_m * relative_mma_cost * params.mma_row_ns
    dequant_ns = _count_dequant_instructions(problem) * params.dequant_instruction_ns
    warpgroup_ns = (dequant_ns + mma_ns) * config.block_k / config.warpgroups_k / BLOCK
    serial_ns = params.single_warpgroup_factor * warpgroup_ns + params.k_tile_ns
    memory_bytes_per_ns = params.memory_bytes_per_ns * target.relative_memory_bandwidth

    def estimate_launch_ns(num_ctas: int, num_k_tiles: int, problem_fraction: float) -> float:
        resident_ctas = 1
        if num_ctas > target.sms:
            resident_ctas = min(config.ctas_per_sm, cdiv(int(num_ctas * params.imbalance_factor), target.sms))
        k_tile_ns = smooth_max(resident_ctas * num_warpgroups * warpgroup_ns, serial_ns, p_norm=4)
        epilogue_ns = resident_ctas * config.block_m * config.block_n / params.stored_elements_per_ns
        tile_ns = num_k_tiles * k_tile_ns + epilogue_ns
        if config.warpgroups_k > 1:
            tile_ns += params.warpgroup_reduce_ns
        if resident_ctas == config.ctas_per_sm:
            tile_ns += params.cold_start_ns
        compute_ns = cdiv(num_ctas, config.get_wave_size(target)) * tile_ns
        memory_ns = problem_fraction * problem.memory_traffic_bytes / memory_bytes_per_ns
        return smooth_max(compute_ns, memory_ns, p_norm=8)

    return estimate_total_us(config, problem, target, estimate_launch_ns, params.overheads)


def _count_dequant_instructions(problem: GemmProblem) -> float:
    """Return the number of instructions that dequantize a pair of the weight's values."""
    encoding = problem.weight_encoding
    assert encoding
    count = DEQUANT_INSTRUCTIONS[encoding.kind]
    if encoding.group_size == 16:
        count += 2
    if encoding.bits > 6 and encoding.kind != WeightKind.SPARSE:
        count += 2
    return count


COST_MODEL = CostModel(formula=estimate_us, params=H100_PARAMS)
