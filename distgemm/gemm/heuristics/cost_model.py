"""This module holds what the cost models share: launch overheads, split-K accounting and the smooth maximum."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

# This estimates one launch in nanoseconds, from its CTA count, each CTA's K iterations and its fraction of the problem.
LaunchEstimator = Callable[[int, int, float], float]


class CostModel(NamedTuple):
    """A cost model is a formula and its fitted constants. `distgemm.bench.fit_heuristics` fits the constants.

    Attributes:
        formula: a function of a configuration, a problem, a target and `params` that returns microseconds.
        params: a named tuple of constants, which may contain further named tuples.
    """

    formula: Callable[[GemmConfig, GemmProblem, Target, Any], float]
    params: Any


class LaunchOverheads(NamedTuple):
    """These are the fitted costs outside the main loop."""

    launch_ns: float
    cluster_k_ns: float  # multiplied by the square root of the number of additional CTAs in a cluster
    reduce_launch_ns: float  # the launch that reduces the split-K partials
    tail_launch_ns: float  # the launch of a split-K wave after full waves
    reduce_bytes_per_ns: float


def estimate_total_us(
    config: GemmConfig,
    problem: GemmProblem,
    target: Target,
    estimate_launch_ns: LaunchEstimator,
    overheads: LaunchOverheads,
) -> float:
    """Return the time of all of a GEMM's launches: the unsplit tiles, the split-K tiles and their reduction."""
    num_tiles = config.get_tile_count(problem)
    num_split_tiles = config.get_split_tile_count(problem, target)
    num_unsplit_tiles = num_tiles - num_split_tiles
    num_k_tiles = cdiv(problem.k, config.block_k)
    total_ns = overheads.launch_ns + overheads.cluster_k_ns * (config.cluster_k - 1) ** 0.5
    if num_unsplit_tiles:
        num_ctas = num_unsplit_tiles * config.cluster_k
        total_ns += estimate_launch_ns(num_ctas, cdiv(num_k_tiles, config.cluster_k), 1 - num_split_tiles / num_tiles)
    if num_split_tiles:
        num_ctas = num_split_tiles * config.split_k
        split_ns = estimate_launch_ns(num_ctas, cdiv(num_k_tiles, config.split_k), num_split_tiles / num_tiles)
        total_ns += split_ns + overheads.reduce_launch_ns
        if num_unsplit_tiles:
            total_ns += overheads.tail_launch_ns
        partial_bytes = num_ctas * config.block_m * config.block_n * 4
        total_ns += partial_bytes / overheads.reduce_bytes_per_ns
    return total_ns / 1e3


def smooth_max(*times: float, p_norm: float) -> float:
    """Return the p-norm of `times`, with p = `p_norm`. Bottlenecks that nearly tie also delay each other."""
    return sum(time**p_norm for time in times) ** (1 / p_norm)
