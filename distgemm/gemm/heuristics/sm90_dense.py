"""This module holds the candidates and the cost model of Hopper's Gluon main loops for dense operands."""

from dataclasses import replace
from typing import NamedTuple

import triton

from distgemm.compat.versions import has_version
from distgemm.formats import BLOCK
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.cost_model import CostModel, LaunchOverheads, estimate_total_us, smooth_max
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

# Each tile is block_m and block_n.
FIXED_N_TILES = ((64, 128), (128, 64), (128, 128), (128, 256), (192, 64), (192, 128))
DYNAMIC_N_TILES = ((64, 64), *FIXED_N_TILES, (64, 256))
TRITON_HOISTS_OFFSETS = has_version(triton, ">=3.9")
CLUSTER_SHAPES = ((1, 2), (2, 1), (2, 2), (1, 4), (4, 1))  # cluster_m and cluster_n
# Each variant is the bytes of one row in a K iteration, and ctas_per_sm.
SMALL_M_VARIANTS = ((256, 2), (512, 1))
SMALL_M_PROMOTED_VARIANTS = ((128, 2), (128, 3))

MAX_MMA_N = 256
MAX_PROMOTED_MMA_N = 192  # the second accumulator takes registers
MAX_OVERLAPPED_MMA_N = 208  # the communication kernel takes registers
CLUSTER_OF_4_PENALTY = 1.025  # clusters of four leave SMs idle, and usually lose a near tie


class DenseCostParams(NamedTuple):
    """These are the constants of the dense cost model. Times are for 128 bytes of each row along K."""

    mma_column_ns: float  # of one warpgroup
    min_mma_n: float  # a narrower MMA takes as long as this one
    stored_elements_per_ns: float
    promotion_ns: float
    fixed_n_k_tile_ns: float  # the fixed cost of a K iteration in the fixed-N main loop
    fixed_n_promotion_factor: float
    fixed_n_padded_row_ns: float  # for each out-of-bounds row that TMA zero-fills
    load_latency_ns: float
    l2_bytes_per_ns: float
    memory_bytes_per_ns: float  # achieved by a whole H100; scaled by the target's relative bandwidth
    sm_bytes_per_ns: float
    x_multicast_2_saving: float  # the fraction of L2 reads that multicast to 2 or 4 CTAs saves
    x_multicast_4_saving: float
    weight_multicast_2_saving: float
    weight_multicast_4_saving: float
    reread_fraction: float  # the additional memory traffic if several rows of tiles read the weight
    imbalance_factor: float  # for CTAs that are distributed unevenly over the SMs
    partial_wave_gain: float  # a partly filled wave leaves power and bandwidth to the active SMs
    dynamic_n_prologue_ns: float
    multicast_prologue_ns: float
    full_occupancy_ns: float  # if all of an SM's several CTA slots are occupied
    unit_p_norm: float  # combines the bottlenecks within a K iteration
    memory_p_norm: float  # combines the compute time and the memory time
    overheads: LaunchOverheads


# Fitted on an H100.
H100_PARAMS = DenseCostParams(
    mma_column_ns=1.15,
    min_mma_n=48,
    stored_elements_per_ns=22,
    promotion_ns=43,
    fixed_n_k_tile_ns=46,
    fixed_n_promotion_factor=1.07,
    fixed_n_padded_row_ns=7.6,
    load_latency_ns=1060,
    l2_bytes_per_ns=13500,
    memory_bytes_per_ns=2970,
    sm_bytes_per_ns=119,
    x_multicast_2_saving=0.2,
    x_multicast_4_saving=0.55,
    weight_multicast_2_saving=0.23,
    weight_multicast_4_saving=0.8,
    reread_fraction=0.08,
    imbalance_factor=0.15,
    partial_wave_gain=0.27,
    dynamic_n_prologue_ns=300,
    multicast_prologue_ns=220,
    full_occupancy_ns=270,
    unit_p_norm=4.4,
    memory_p_norm=3,
    overheads=LaunchOverheads(
        launch_ns=2080, cluster_k_ns=730, reduce_launch_ns=1640, tail_launch_ns=1120, reduce_bytes_per_ns=1320
    ),
)
# The fused operations estimate the cost of reading a weight again with these.
MEMORY_BYTES_PER_NS = H100_PARAMS.memory_bytes_per_ns
MEMORY_SHARPNESS = H100_PARAMS.memory_p_norm


def get_max_mma_n(problem: GemmProblem, target: Target) -> int:
    """Return the largest `active_n` that one MMA computes.

    A wider tile is computed in halves, by a separate kernel: with both forms in one kernel, the assembler inserts a
    wait after every MMA.
    """
    if problem.needs_promotion(target):
        return MAX_PROMOTED_MMA_N
    return MAX_OVERLAPPED_MMA_N if problem.overlaps_comm else MAX_MMA_N


def get_supported_n(config: GemmConfig, problem: GemmProblem, target: Target) -> tuple[int, ...]:
    """Return the values of `active_n` that the kernel of `config` supports, in descending order."""
    step = max(problem.n_alignment, min(config.block_n // 8, 16))
    stop = config.block_n // 2 if config.block_n > 64 else 8  # from half down, the next smaller tile is used
    max_mma_n = get_max_mma_n(problem, target)
    uses_halves = config.effective_n > max_mma_n
    return tuple(active_n for active_n in range(config.block_n, stop, -step) if (active_n > max_mma_n) == uses_halves)


def get_small_m_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the `swap_ab` tiles of the fixed-N main loop. They are not persistent, so they need a standalone GEMM."""
    if not problem.is_standalone_dense:
        return []
    variants = SMALL_M_PROMOTED_VARIANTS if problem.needs_promotion(target) else SMALL_M_VARIANTS
    return [
        GemmConfig(block_m, 64, row_bytes // problem.itemsize, warp_specialized=True, ctas_per_sm=ctas_per_sm)
        for block_m in (16, 32)
        for row_bytes, ctas_per_sm in variants
    ]


def get_fixed_n_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the tiles of 64 rows or more of the fixed-N main loop."""
    block_k = BLOCK // problem.itemsize
    # A K iteration has a fixed cost in this main loop, so the narrowest tiles use a larger block_k.
    narrow_block_k = block_k if problem.needs_promotion(target) else 2 * block_k
    tiles = [GemmConfig(64, block_n, narrow_block_k, warp_specialized=True) for block_n in (32, 64)]
    tiles += [GemmConfig(block_m, block_n, block_k, warp_specialized=True) for block_m, block_n in FIXED_N_TILES]
    return _filter_by_registers(tiles, problem)


def get_dynamic_n_tiles(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return one configuration for each kernel of the dynamic-N main loop, with its largest `active_n`."""
    block_k = BLOCK // problem.itemsize
    tiles = [
        GemmConfig(block_m, block_n, block_k, warp_specialized=True, active_n=block_n)
        for block_m, block_n in DYNAMIC_N_TILES
    ]
    # A tile that is wider than one MMA has a second kernel, for the values of active_n that one MMA covers.
    max_mma_n = get_max_mma_n(problem, target)
    single_mma_tiles = []
    for tile in tiles:
        if tile.block_n > max_mma_n:
            supported_n = get_supported_n(replace(tile, active_n=max_mma_n), problem, target)
            if supported_n:
                single_mma_tiles.append(replace(tile, active_n=supported_n[0]))
    return _filter_by_registers(tiles + single_mma_tiles, problem)


def needs_split_offsets(config: GemmConfig, problem: GemmProblem) -> bool:
    """Return whether the kernel spills without `RowVectorView.splits_offsets`."""
    is_rowwise_8bit = problem.itemsize == 1 and not problem.blockwise_scaled
    return TRITON_HOISTS_OFFSETS and is_rowwise_8bit and config.active_n > 0 and config.block_n == 256


def _filter_by_registers(tiles: list[GemmConfig], problem: GemmProblem) -> list[GemmConfig]:
    """Drop the tiles that need the registers of an overlapped communication kernel.

    Those are the tiles with three consumer warpgroups, and the widest tile if the operands have scales.
    """
    if not problem.overlaps_comm:
        return tiles
    max_block_n = 128 if problem.itemsize == 1 else 256
    return [tile for tile in tiles if tile.block_m <= 128 and tile.block_n <= max_block_n]


def expand_candidates(tiles: list[GemmConfig], problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the `tiles` that suit the problem's M, with their dynamic-N, cluster and split-K variants."""
    candidates = []
    for tile in tiles:
        if tile.swap_ab:
            if tile.block_m / 2 < max(problem.m, 16) <= tile.block_m:
                candidates.append(tile)
                candidates += tile.get_cluster_k_variants(problem, target)
        elif tile.block_m < max(problem.m, 64) + 64:
            if tile.active_n:
                candidates += _get_dynamic_n_variants(tile, problem, target)
                can_split = tile.active_n == tile.block_n and problem.n % tile.block_n == 0
            else:
                candidates.append(tile)
                can_split = True
            if can_split:
                candidates += tile.get_split_k_variants(problem, target)
    return candidates


def _get_dynamic_n_variants(tile: GemmConfig, problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return `tile` with each supported `active_n`, alone and in each multicast cluster that fits the problem."""
    cluster_shapes = CLUSTER_SHAPES if problem.is_standalone and problem.allow_clusters else ()
    multicast_row_alignment = min(problem.n_alignment, 16)  # of each CTA's slice of the weight's TMA box
    variants = []
    for active_n in get_supported_n(tile, problem, target):
        if active_n > problem.n:
            continue
        variants.append(replace(tile, active_n=active_n))
        for cluster_m, cluster_n in cluster_shapes:
            has_enough_sms = cluster_m * cluster_n <= target.sms
            has_enough_rows = problem.m > (cluster_m - 1) * tile.block_m and problem.m >= tile.block_m
            has_enough_columns = problem.n > (cluster_n - 1) * active_n
            has_aligned_slices = active_n % (cluster_m * multicast_row_alignment) == 0
            if has_enough_sms and has_enough_rows and has_enough_columns and has_aligned_slices:
                variants.append(replace(tile, active_n=active_n, cluster_m=cluster_m, cluster_n=cluster_n))
    return variants


def estimate_us(config: GemmConfig, problem: GemmProblem, target: Target, params: DenseCostParams) -> float:
    """Estimate waves of tiles. A K iteration is bound by its slowest hardware unit, and the launch by the memory."""
    wave_size = config.get_wave_size(target)
    epilogue_ns = config.block_m * config.effective_n / params.stored_elements_per_ns
    memory_bytes_per_ns = params.memory_bytes_per_ns * target.relative_memory_bandwidth
    gain = params.partial_wave_gain
    traffic_bytes = problem.memory_traffic_bytes
    if problem.m > config.block_m and config.cluster_m == 1:
        traffic_bytes *= 1 + params.reread_fraction

    def estimate_launch_ns(num_ctas: int, num_k_tiles: int, problem_fraction: float) -> float:
        k_tile_ns = _estimate_k_tile_ns(config, problem, target, params, min(num_ctas, wave_size))
        num_waves = (1 - gain) * cdiv(num_ctas, wave_size) + gain * max(num_ctas / wave_size, 1)
        compute_ns = num_waves * (num_k_tiles * k_tile_ns + epilogue_ns)

        active_sms = min(num_ctas, target.sms)
        max_ctas_on_sm = cdiv(num_ctas, target.sms)
        sm_bytes_per_ns = active_sms * params.sm_bytes_per_ns
        ns_per_byte = smooth_max(1 / memory_bytes_per_ns, 1 / sm_bytes_per_ns, p_norm=params.unit_p_norm)
        imbalance = max_ctas_on_sm * active_sms / num_ctas - 1
        memory_ns = (1 + params.imbalance_factor * imbalance) * problem_fraction * traffic_bytes * ns_per_byte

        launch_ns = smooth_max(compute_ns, memory_ns, p_norm=params.memory_p_norm)
        if 1 < config.ctas_per_sm <= max_ctas_on_sm:
            launch_ns += params.full_occupancy_ns
        return launch_ns

    total_us = estimate_total_us(config, problem, target, estimate_launch_ns, params.overheads)
    if config.multicast_size > 2:
        total_us *= CLUSTER_OF_4_PENALTY
    prologue_ns = params.dynamic_n_prologue_ns if config.active_n else 0
    if config.multicast_size > 1:
        prologue_ns += params.multicast_prologue_ns
    return total_us + prologue_ns / 1e3


def _estimate_k_tile_ns(
    config: GemmConfig, problem: GemmProblem, target: Target, params: DenseCostParams, active_ctas: int
) -> float:
    """Return the time of one K iteration while `active_ctas` CTAs run."""
    num_warpgroups = 1 if config.swap_ab else config.block_m // 64
    mma_n = config.block_m if config.swap_ab else config.effective_n
    k_units = config.block_k * problem.itemsize / 128
    is_fixed_n = not config.active_n

    # The Tensor Cores serve all warpgroups on the SM, and each warpgroup also has its own serial work.
    warpgroups_on_sm = cdiv(active_ctas, target.sms) * num_warpgroups
    tensor_core_ns = warpgroups_on_sm * max(mma_n, params.min_mma_n) * params.mma_column_ns
    warpgroup_mma_ns = mma_n * params.mma_column_ns
    warpgroup_ns = warpgroup_mma_ns + params.fixed_n_k_tile_ns / k_units if is_fixed_n else 0
    if problem.needs_promotion(target):
        if is_fixed_n:
            tensor_core_ns *= params.fixed_n_promotion_factor
        warpgroup_ns = max(warpgroup_ns, warpgroup_mma_ns) + params.promotion_ns

    # TMA zero-fills out-of-bounds rows, and the stages in shared memory must cover the load latency.
    padded_rows = -problem.m % 64 if is_fixed_n and problem.m > 32 else 0
    padding_ns = padded_rows * params.fixed_n_padded_row_ns
    stage_rows = config.block_m + config.effective_n
    latency_ns = params.load_latency_ns * stage_rows * 128 * config.ctas_per_sm / target.shared_bytes

    # All CTAs share the L2 bandwidth. The SMs of a cluster also share their path to L2.
    x_rows = min(config.block_m, problem.m)
    x_saving = {1: 0, 2: params.x_multicast_2_saving, 4: params.x_multicast_4_saving}[config.cluster_n]
    weight_saving = {1: 0, 2: params.weight_multicast_2_saving, 4: params.weight_multicast_4_saving}[config.cluster_m]
    saved_rows = x_rows * x_saving + config.effective_n * weight_saving
    l2_readers = max(active_ctas, target.sms) if config.multicast_size > 1 else active_ctas
    l2_ns = l2_readers * (x_rows + config.effective_n - saved_rows) * 128 / params.l2_bytes_per_ns

    unit_ns = smooth_max(tensor_core_ns, warpgroup_ns, padding_ns, latency_ns, l2_ns, p_norm=params.unit_p_norm)
    return k_units * unit_ns


COST_MODEL = CostModel(formula=estimate_us, params=H100_PARAMS)
