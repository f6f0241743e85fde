"""This module describes which collective a tensor-parallel GEMM is fused with, in each pass."""

from enum import StrEnum
from typing import Any, NamedTuple


class ParallelMode(StrEnum):
    """The mode names the collective of a GEMM's forward pass."""

    LOCAL = "local"  # no collective in either pass
    REPLICATED = "replicated"  # column-parallel: every rank holds x, so only the gradient of x is all-reduced
    ALL_GATHER = "gather"  # column-parallel with sequence parallelism: x is all-gathered before the GEMM
    REDUCE_SCATTER = "scatter"  # row-parallel with sequence parallelism: the output is reduce-scattered
    ALL_REDUCE = "reduce"  # row-parallel: the output is all-reduced


# On Python 3.11, reading a member from its enum class takes 100 ns. Hot paths use these aliases.
REPLICATED = ParallelMode.REPLICATED
ALL_GATHER = ParallelMode.ALL_GATHER
REDUCE_SCATTER = ParallelMode.REDUCE_SCATTER
ALL_REDUCE = ParallelMode.ALL_REDUCE

# These modes run no collective in the forward pass.
LOCAL_FORWARD_MODES = (ParallelMode.LOCAL, REPLICATED)

# This maps a forward mode to the mode of its dgrad GEMM. The dgrad GEMM of any other mode is local.
BACKWARD_MODE = {ALL_GATHER: REDUCE_SCATTER, REDUCE_SCATTER: ALL_GATHER, REPLICATED: ALL_REDUCE}


class ParallelSpec(NamedTuple):
    """The spec tells `parallel_linear` how to communicate, and whether to cast its operands to FP8.

    Attributes:
        mode: The collective of the forward pass.
        group: The tensor-parallel `Group`. It may be None in `LOCAL` mode.
        sizes: Each rank's row count, in `ALL_GATHER` and `REDUCE_SCATTER` mode.
        replicated_loss: In `ALL_REDUCE` mode, whether all ranks compute the same loss from the output. That loss then
            counts once, and the output's gradient is not all-reduced.
        fp8_format: For FP8 training, the format that x is cast to. The weight is then cast to E4M3.
    """

    mode: ParallelMode
    group: Any = None
    sizes: tuple[int, ...] = ()
    replicated_loss: bool = False
    fp8_format: str | None = None


LOCAL = ParallelSpec(ParallelMode.LOCAL)


def make_row_spec(group: Any) -> ParallelSpec:
    """Return the spec of a row-parallel layer, from whose output all ranks compute the same loss."""
    return ParallelSpec(ALL_REDUCE, group, replicated_loss=True)
