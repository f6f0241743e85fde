"""This module defines `GemmBackend`, which is all that the builder and the heuristics know about a main loop."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.kernels.gemm.operands import DenseOperands, DynamicNOperands
from distgemm.kernels.gemm.tile_schedulers import TileScheduler
from distgemm.kernels.struct import KernelStruct
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target


class GemmArgs(NamedTuple):
    """These are the kernel arguments that every main loop takes.

    Attributes:
        operands: the views of x and the weight, with their scales.
        scheduler: the order of the tiles.
        epilogue: what to do with each tile's accumulator.
        prefetcher: what to prefetch into L2 while the previous kernel ends, if anything.
        overlap_previous: whether the kernel runs concurrently with the previous kernel, instead of waiting for it.
        tile_counter: the atomic counter for dynamic tile scheduling, if any. A main loop may ignore it.
    """

    operands: KernelStruct
    scheduler: TileScheduler
    epilogue: KernelStruct
    prefetcher: KernelStruct | None
    overlap_previous: bool
    tile_counter: Tensor | None


class GemmBackend(ABC):
    """A backend proposes configurations for the problems that it supports, and launches those that it implements.

    The two are looked up separately. A backend may propose another backend's tiles, as Hopper's does for grouped GEMMs
    with small M, and batch-invariant mode runs a generic configuration for any problem.

    Attributes:
        name: the backend's name in log messages.
        uses_gluon: whether the kernel is written in Gluon, and manages its own shared memory. Such a kernel takes
            modified TMA boxes, loads group scales through TMA, and stores only 16-bit outputs through TMA.
    """

    name: str
    uses_gluon = False

    # Selecting a configuration.

    @abstractmethod
    def supports(self, problem: GemmProblem, target: Target) -> bool:
        """Return whether this backend can propose configurations for `problem`."""

    @abstractmethod
    def get_tile_configs(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        """Return one configuration for each kernel that may be compiled for this kind of problem, whatever its size."""

    @abstractmethod
    def get_candidates(self, problem: GemmProblem, target: Target) -> list[GemmConfig]:
        """Return the configurations to select from. Of two with equal estimates, the earlier one is selected."""

    @abstractmethod
    def get_cost_model(self, config: GemmConfig, problem: GemmProblem, target: Target) -> CostModel:
        """Return the cost model that applies to `config` on a supported `problem`."""

    def estimate_us(self, config: GemmConfig, problem: GemmProblem, target: Target) -> float:
        """Return the estimated time of `problem` with `config`, in microseconds."""
        model = self.get_cost_model(config, problem, target)
        return model.formula(config, problem, target, model.params)

    def get_n_alignment(self, problem: GemmProblem, weight: Tensor, gate_up_stacked: bool) -> int:
        """Return the granularity of `active_n` for `problem`, or 0 if this backend has no dynamic N for it."""
        return 0

    # Launching a configuration.

    @abstractmethod
    def implements(self, config: GemmConfig) -> bool:
        """Return whether this backend's main loop runs `config`."""

    @abstractmethod
    def get_warpgroup_tile(self, config: GemmConfig, problem: GemmProblem) -> tuple[int, int]:
        """Return the rows and columns of the accumulator that the operands and the epilogue handle at a time."""

    def convert_dense_operands(self, config: GemmConfig, operands: DenseOperands) -> DenseOperands | DynamicNOperands:
        """Return `operands` in the form that this backend's kernel takes."""
        return operands

    @abstractmethod
    def build_launch(self, config: GemmConfig, problem: GemmProblem, target: Target, args: GemmArgs) -> KernelLaunch:
        """Return the launch of the main loop, with its grid, warps, stages and registers."""
