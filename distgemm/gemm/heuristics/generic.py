"""This module holds the candidates and the cost model of the generic (`tl.dot`) main loop."""

from typing import NamedTuple

from distgemm.formats import BLOCK
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.cost_model import CostModel, LaunchOverheads, estimate_total_us, smooth_max
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

# Each tile is block_m, block_n, and the bytes of one row in a K iteration.
SMALL_M_TILES = ((16, 64, 256), (16, 64, 512), (32, 64, 256), (32, 64, 512))
LARGE_M_TILES = ((64, 64, 256), (64, 128, 128), (128, 128, 128), (128, 256, 128))


class GenericCostParams(NamedTuple):
    """These are the constants of the generic cost model. Rates are those of one SM, except for the memory's."""

    flops_per_ns: float  # for 16-bit operands
    load_bytes_per_ns: float
    stored_elements_per_ns: float
    min_mma_n: float  # a narrower MMA takes as long as this one
    min_promotion_n: float  # likewise for the accumulator promotion
    k_tile_ns: float  # the fixed cost of a K iteration
    promotion_ns: float
    small_m_k_tile_ns: float  # the memory latency divided by the few stages in flight
    memory_bytes_per_ns: float  # achieved by a whole H100; scaled by the target's relative bandwidth
    partial_wave_gain: float  # a partly filled wave leaves power and bandwidth to the active SMs
    overheads: LaunchOverheads


# Fitted on an H100.
H100_PARAMS = GenericCostParams(
    flops_per_ns=6550,
    load_bytes_per_ns=147,
    stored_elements_per_ns=25,
    min_mma_n=76,
    min_promotion_n=96,
    k_tile_ns=45,
    promotion_ns=112,
    small_m_k_tile_ns=420,
    memory_bytes_per_ns=2730,
    partial_wave_gain=0.3,
    overheads=LaunchOverheads(
        launch_ns=2570, cluster_k_ns=0, reduce_launch_ns=1100, tail_launch_ns=1800, reduce_bytes_per_ns=1700
    ),
)
# No other architecture has been fitted, so they differ from the H100 only in the MMA rate.
PARAMS_BY_ARCH = {
    80: H100_PARAMS._replace(flops_per_ns=2800),
    90: H100_PARAMS,
    100: H100_PARAMS._replace(flops_per_ns=12000),
    103: H100_PARAMS._replace(flops_per_ns=12000),
}
DEFAULT_PARAMS = H100_PARAMS._replace(flops_per_ns=2400)


def get_tile_configs(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return one configuration for each kernel that may be compiled for this kind of problem."""
    if problem.weight_encoding:
        return _get_encoded_weight_tiles(problem, target)
    if problem.blockwise_scaled and (problem.mma_kind == "fp32" or not problem.aligned):
        return [GemmConfig(16, 16, BLOCK)]
    if problem.mma_kind == "fp32":  # without Tensor Cores, so this is used only where torch cannot be
        return [GemmConfig(64, 64, 16)]
    if not problem.aligned:  # every element takes its own load and register
        return [GemmConfig(16, 64, 32), GemmConfig(64, 64, 32), GemmConfig(128, 128, 32)]
    configs = get_small_m_tiles(problem, target) + _get_large_m_tiles(problem, target)
    return filter_by_shared_memory(configs, problem, target)


def filter_by_shared_memory(configs: list[GemmConfig], problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the configurations for which at least two pipeline stages fit in shared memory."""
    return [config for config in configs if 2 * config.get_stage_bytes(problem) <= target.shared_bytes]


def _get_encoded_weight_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the tiles for a block-scaled MMA, or for a weight that the main loop dequantizes."""
    assert problem.weight_encoding
    if not problem.dequantizes:
        return [GemmConfig(32, 128, 256), GemmConfig(128, 128, 128)]
    scales_accumulator = problem.weight_encoding.scales_accumulator
    group_size = problem.weight_encoding.group_size or BLOCK
    block_k = group_size if scales_accumulator else 64
    if problem.mma_kind == "fp32":
        return [GemmConfig(16, 16, block_k)]
    if not problem.aligned:
        return [GemmConfig(16, 32, block_k), GemmConfig(64, 32, block_k)]
    # Hopper's small-M tile is kept too narrow for `wgmma`, which has a race here before Triton 3.8.
    small_m_block_n = 32 if target.has_wgmma else 64
    return [
        GemmConfig(16, small_m_block_n, block_k if scales_accumulator else 128),
        GemmConfig(64, 64, block_k),
        GemmConfig(128, 64 if scales_accumulator else 128, block_k),
    ]


def get_small_m_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the `swap_ab` tiles, for decoding."""
    configs = []
    for block_m, block_n, row_bytes in SMALL_M_TILES:
        # MMAs that wait for promotion need a second CTA on the SM, and the larger block_k leaves it no shared memory.
        if row_bytes > 256 and problem.needs_promotion(target):
            continue
        block_k = BLOCK if problem.blockwise_scaled else row_bytes // problem.itemsize
        configs.append(GemmConfig(block_m, block_n, block_k))
    return configs


def _get_large_m_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the tiles of 64 rows or more.

    Without TMA, pointers occupy the registers that a larger block_k or a second accumulator would need.
    """
    promotes = problem.needs_promotion(target)
    if promotes:
        max_block_n = 128 if target.has_tma else 64
    elif (target.has_wgmma or target.has_tmem) and problem.itemsize < 4:
        max_block_n = 256
    else:
        max_block_n = 128
    can_specialize = target.has_tmem and problem.tma_compatible and not (problem.overlaps_comm or promotes)
    configs = []
    for block_m, block_n, tma_row_bytes in LARGE_M_TILES:
        if block_n > max_block_n:
            continue
        row_bytes = tma_row_bytes if target.has_tma else 128
        block_k = BLOCK if promotes else row_bytes // problem.itemsize
        configs.append(GemmConfig(block_m, block_n, block_k, warp_specialized=can_specialize and block_m == 128))
    return configs


def expand_candidates(tiles: list[GemmConfig], problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the `tiles` that suit the problem's M, and their split-K variants. `tiles` is in ascending size."""
    uses_small_m_tiles = (problem.m <= 32 or problem.ll_epilogue) and tiles[0].swap_ab
    skips_small_m_tiles = problem.m > 48 and tiles[-1].warp_specialized and not problem.ll_epilogue
    max_block_m = 32 if uses_small_m_tiles else 256
    min_block_m = 64 if skips_small_m_tiles else 0
    candidates = []
    for tile in tiles:
        if not min_block_m <= tile.block_m <= max_block_m or limits_occupancy(tile, problem, target):
            continue
        candidates.append(tile)
        if not _small_m_tile_fills_sm(tile, problem):
            candidates += tile.get_split_k_variants(problem, target)
    return candidates


def _small_m_tile_fills_sm(config: GemmConfig, problem: GemmProblem) -> bool:
    """Return whether this is a small-M tile whose stages leave no shared memory for a second CTA."""
    has_long_k_tile = config.block_k * problem.itemsize > 256
    return config.swap_ab and has_long_k_tile and not problem.blockwise_scaled and not problem.weight_encoding


def limits_occupancy(config: GemmConfig, problem: GemmProblem, target: Target) -> bool:
    """Return whether a small-M tile fills its SM although there are enough tiles to saturate the memory without."""
    return _small_m_tile_fills_sm(config, problem) and config.get_tile_count(problem) > 0.6 * target.sms


def get_cost_model(target: Target) -> CostModel:
    """Return the generic cost model with the constants of the target's architecture."""
    return CostModel(formula=estimate_us, params=PARAMS_BY_ARCH.get(target.arch, DEFAULT_PARAMS))


def estimate_us(config: GemmConfig, problem: GemmProblem, target: Target, params: GenericCostParams) -> float:
    """Estimate waves of tiles. A K iteration is bound by its MMA or its loads, and the launch by the memory."""
    k_tile_ns = _estimate_k_tile_ns(config, problem, target, params)
    epilogue_ns = config.block_m * config.block_n / params.stored_elements_per_ns
    memory_bytes_per_ns = params.memory_bytes_per_ns * target.relative_memory_bandwidth
    gain = params.partial_wave_gain

    def estimate_launch_ns(num_ctas: int, num_k_tiles: int, problem_fraction: float) -> float:
        num_waves = (1 - gain) * cdiv(num_ctas, target.sms) + gain * num_ctas / target.sms
        compute_ns = num_waves * (num_k_tiles * k_tile_ns + epilogue_ns)
        memory_ns = problem_fraction * problem.memory_traffic_bytes / memory_bytes_per_ns
        return smooth_max(compute_ns, memory_ns, p_norm=4)

    return estimate_total_us(config, problem, target, estimate_launch_ns, params.overheads)


def _estimate_k_tile_ns(config: GemmConfig, problem: GemmProblem, target: Target, params: GenericCostParams) -> float:
    """Return the time of one K iteration."""
    mma_m = config.block_n if config.swap_ab else config.block_m
    mma_n = config.block_m if config.swap_ab else config.block_n
    mma_ns = mma_m * max(mma_n, params.min_mma_n) * config.block_k * problem.itemsize / params.flops_per_ns
    loaded_rows = min(config.block_m, problem.m) + config.block_n
    load_ns = loaded_rows * config.block_k * problem.itemsize / params.load_bytes_per_ns
    k_tile_ns = max(mma_ns, load_ns)
    if problem.needs_promotion(target):
        num_promotions = config.block_k / BLOCK * min(max(mma_n, params.min_promotion_n) / 128, 1)
        k_tile_ns += num_promotions * params.promotion_ns
    k_tile_ns += params.k_tile_ns
    return max(k_tile_ns, params.small_m_k_tile_ns) if config.swap_ab else k_tile_ns
