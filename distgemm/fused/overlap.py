"""Heuristics for overlapped operations: whether to overlap, the senders' rate limit, and the GEMM's tile order."""

import logging
from typing import NamedTuple

from distgemm.comm.group import Group
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.fused.launch_order import RateLimit
from distgemm.gemm.builder import GemmBuilder, get_group_m
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.cost_model import smooth_max
from distgemm.gemm.heuristics.select import estimate_us
from distgemm.gemm.heuristics.sm90_dense import MEMORY_BYTES_PER_NS, MEMORY_SHARPNESS
from distgemm.gemm.heuristics.tiles import get_candidates
from distgemm.hardware import predict_collective_us, predict_gemm_us
from distgemm.int_math import cdiv
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES
from distgemm.runtime.target import Target, get_arch

logger = logging.getLogger(__name__)

GEMM_TIME_WEIGHT = 0.25  # this fraction of a GEMM's time counts as cost even where the transfer would hide it


class OverlapQuery(NamedTuple):
    """A collective that may overlap with a GEMM. Every field is the same on all ranks."""

    operation: str  # for the log
    collective: str  # "all_gather" or "reduce_scatter"
    algorithm: str  # the best one for the collective alone
    num_rows: int  # of all ranks
    num_columns: int
    row_bytes: int


def should_overlap(group: Group, query: OverlapQuery) -> bool:
    """Return whether to overlap the collective with its GEMM, and log the reason. Call it once per shape."""
    if not query.num_rows:
        return log_decision(query, False, "there are no rows")
    if get_arch(group.device) < 90:
        return log_decision(query, False, "GPUs before sm_90 have no programmatic dependent launch")
    if query.algorithm == "bulk":
        return log_decision(query, True, "the bulk protocol can share the SMs with a GEMM")
    if query.algorithm != "nccl":
        return log_decision(query, False, "the message is latency-bound")
    if group.no_peers or group.path == "nccl":
        return log_decision(query, False, "the group does not use peer memory")

    # NCCL cannot overlap, so it wins only if its advantage exceeds what the GEMM hides. The ranks' weights may differ
    # in size and all ranks must decide alike, so assume a narrow GEMM instead of reading the local weight's shape.
    nbytes = query.num_rows * query.row_bytes
    bulk_us = predict_collective_us(query.collective, nbytes, group.size, group.topology, "bulk")
    nccl_us = predict_collective_us(query.collective, nbytes, group.size, group.topology, "nccl")
    gemm_n = max(query.num_columns // group.size, 1)
    gemm_us = predict_gemm_us(query.num_rows, gemm_n, query.num_columns, "bf16", group.topology)
    reason = f"NCCL would save {bulk_us - nccl_us:.1f} us, and the GEMM can hide {gemm_us:.1f} us"
    return log_decision(query, bulk_us - nccl_us < gemm_us, reason)


def should_overlap_by_rows(group: Group, query: OverlapQuery) -> bool:
    """Return `should_overlap` for an operation that needs at least one whole row per rank in the receive buffer."""
    if not group.peer_transport:
        return log_decision(query, False, "the group has no peer memory")
    slot_bytes = group.peer_transport.workspace.slot_bytes
    if not 0 < query.row_bytes <= slot_bytes:
        return log_decision(query, False, f"row_bytes={query.row_bytes} is not from 1 to slot_bytes={slot_bytes}")
    return should_overlap(group, query)


def log_decision(query: OverlapQuery, overlaps: bool, reason: str) -> bool:
    """Log whether the operation overlaps and why, and return `overlaps`."""
    logger.debug(
        "%s: %s of [%d, %d] (algorithm alone: %s) %s with the GEMM: %s",
        query.operation,
        query.collective,
        query.num_rows,
        query.num_columns,
        query.algorithm,
        "overlaps" if overlaps else "does not overlap",
        reason,
    )
    return overlaps


def get_chunk_rate_limit(gemm: GemmBuilder, workspace: SymmetricWorkspace, send_bytes: int) -> RateLimit:
    """Return the rate limit for sending `send_bytes` in chunks during `gemm`. A link-bound transfer is not limited."""
    rate_limit = RateLimit(bytes_per_interval=CHUNK_BYTES.value, link_gbs=workspace.link_gbs)
    transfer_ns = send_bytes / (rate_limit.link_fraction * rate_limit.link_gbs)
    gemm_ns = 1e3 * estimate_us(gemm.config, gemm.problem, gemm.target)
    return rate_limit if transfer_ns < gemm_ns else rate_limit._replace(bytes_per_interval=0)


def select_raster_rows(gemm: GemmBuilder, workspace: SymmetricWorkspace, shard_rows: int, row_bytes: int) -> int:
    """Return how many output rows a GEMM + reduce-scatter computes per raster group.

    One shard per group starts the link earliest, but the GEMM reads the whole weight once per group.
    """
    config = gemm.config
    problem = gemm.problem
    gemm_ns = 1e3 * estimate_us(config, problem, gemm.target)
    weight_bytes = problem.n * problem.k * problem.weight_itemsize
    memory_bytes_per_ns = MEMORY_BYTES_PER_NS * gemm.target.relative_memory_bandwidth
    tiles_n = max(config.get_tile_grid(problem)[1], 1)
    rows_per_wave = config.get_wave_size(gemm.target) * config.block_m / tiles_n
    min_rows = max(shard_rows, config.block_m)
    max_rows = get_group_m(gemm.target) * config.block_m

    def estimate_cost_ns(num_rows: int) -> float:
        num_weight_reads = max(problem.m / max(num_rows, rows_per_wave), 1)
        weight_read_ns = num_weight_reads * weight_bytes / memory_bytes_per_ns
        link_delay_ns = (num_rows - min_rows) * row_bytes / workspace.link_gbs
        return smooth_max(gemm_ns, weight_read_ns, p_norm=MEMORY_SHARPNESS) + link_delay_ns

    larger_groups = [num_rows for num_rows in (2 * min_rows, 4 * min_rows) if num_rows <= max_rows]
    return min([min_rows, *larger_groups], key=estimate_cost_ns)


def select_scatter_config(
    problem: GemmProblem, target: Target, workspace: SymmetricWorkspace, shard_bytes: int
) -> GemmConfig:
    """Return the GEMM configuration that finishes a GEMM + reduce-scatter earliest.

    The link is idle until all tiles of the first shard are done, so smaller tiles can win although the GEMM is slower.
    """
    world_size = len(workspace.peer_bases)
    shard_send_us = shard_bytes / workspace.link_gbs / 1e3
    shard_rows = cdiv(problem.m, world_size)

    def estimate_cost_us(config: GemmConfig) -> float:
        gemm_us = estimate_us(config, problem, target)
        tiles_m, tiles_n = config.get_tile_grid(problem)
        wave_size = config.get_wave_size(target)
        num_waves = cdiv(tiles_m * tiles_n, wave_size)
        end_us = gemm_us
        for num_shards in range(1, world_size):
            if config.split_k > 1:  # no row is final before the split-K reduction
                needed_tiles_m = tiles_m
            else:
                needed_rows = shard_rows % config.block_m + num_shards * shard_rows
                needed_tiles_m = min(cdiv(needed_rows, config.block_m), tiles_m)
            ready_us = gemm_us * cdiv(needed_tiles_m * tiles_n, wave_size) / num_waves
            end_us = max(end_us, ready_us + (world_size - num_shards) * shard_send_us)
        return end_us + GEMM_TIME_WEIGHT * gemm_us

    return min(get_candidates(problem, target), key=estimate_cost_us)
