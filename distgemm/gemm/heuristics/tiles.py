"""This module lists the configurations of a problem, by asking the backend that supports it."""

from distgemm.gemm.backends.registry import get_problem_backend
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.runtime.target import Target


def get_tile_configs(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return one configuration for each kernel that may be compiled for this kind of problem, whatever its size."""
    return get_problem_backend(problem, target).get_tile_configs(problem, target)


def get_candidates(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the configurations to select from: the tiles that suit the problem's size, with their variants."""
    return get_problem_backend(problem, target).get_candidates(problem, target)
