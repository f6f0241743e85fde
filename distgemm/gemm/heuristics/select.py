"""This module selects the candidate configuration with the shortest estimated time."""

from collections.abc import Iterable
from functools import lru_cache

from distgemm.gemm.backends.registry import get_problem_backend
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.tiles import get_candidates, get_tile_configs
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target


def estimate_us(config: GemmConfig, problem: GemmProblem, target: Target) -> float:
    """Return the estimated time of `problem` with `config`, in microseconds."""
    return get_problem_backend(problem, target).estimate_us(config, problem, target)


def select_fastest(configs: Iterable[GemmConfig], problem: GemmProblem, target: Target) -> GemmConfig:
    """Return the first of `configs` with the shortest estimated time."""
    backend = get_problem_backend(problem, target)
    return min(configs, key=lambda config: backend.estimate_us(config, problem, target))


def select_config(problem: GemmProblem, target: Target) -> GemmConfig:
    """Return the candidate with the shortest estimated time."""
    # Dynamic N has hundreds of candidates, so values of M with the same tile counts share one cached search.
    # Above 256 rows, every candidate's block_m is a multiple of 64 and fits in M.
    if problem.n_alignment and problem.m > 256:
        problem = problem._replace(m=cdiv(problem.m, 64) * 64)
    return _search_candidates(problem, target)


@lru_cache(2**14)
def _search_candidates(problem: GemmProblem, target: Target) -> GemmConfig:
    return select_fastest(get_candidates(problem, target), problem, target)


def select_invariant_config(problem: GemmProblem, target: Target) -> GemmConfig:
    """Return a configuration that does not depend on M, the operands' layout or overlap, and never splits K."""
    canonical_problem = problem._replace(
        m=1024, batches=1, aligned=True, tma_compatible=False, overlaps_comm=True, ll_epilogue=False
    )
    return select_fastest(get_tile_configs(canonical_problem, target), canonical_problem, target)
