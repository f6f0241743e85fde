"""This module maps each architecture to its GEMM backends."""

from distgemm.gemm.backends.base import GemmBackend
from distgemm.gemm.backends.generic import GenericBackend
from distgemm.gemm.backends.sm90 import Sm90Backend
from distgemm.gemm.backends.sm90_dynamic_n import Sm90DynamicNBackend
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.runtime.target import Target

# Each architecture's backends are in order of preference. The generic backend follows them, on every architecture.
BACKENDS_BY_ARCH: dict[int, tuple[GemmBackend, ...]] = {
    90: (Sm90DynamicNBackend(), Sm90Backend()),
}
GENERIC_BACKEND = GenericBackend()


def get_backends(target: Target) -> tuple[GemmBackend, ...]:
    """Return the backends of `target`, in order of preference."""
    return *BACKENDS_BY_ARCH.get(target.arch, ()), GENERIC_BACKEND


def get_problem_backend(problem: GemmProblem, target: Target) -> GemmBackend:
    """Return the backend that proposes and estimates configurations for `problem`."""
    return next(backend for backend in get_backends(target) if backend.supports(problem, target))


def get_config_backend(config: GemmConfig, target: Target) -> GemmBackend:
    """Return the backend whose main loop runs `config`."""
    return next(backend for backend in get_backends(target) if backend.implements(config))
