"""Call a function on several ranks."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.comm.group import Group
from distgemm.spawn import serialization
from distgemm.spawn.external_ranks import get_external_ranks
from distgemm.spawn.modes import DEFAULT_TIMEOUT, ModeError, RankConfig, get_unsupported_reason
from distgemm.spawn.outcome import unwrap_outcomes
from distgemm.spawn.pool import run_in_pool

T = TypeVar("T")


def choose_mode(ranks: int) -> str:
    """Return the best mode for `ranks` ranks: a GPU for each, else slices of one GPU, else CPUs.

    Under a launcher, this is the mode of the launched processes.
    """
    if is_launched():
        return get_external_ranks().group.mode
    return next(mode for mode in ("gpus", "sliced", "cpu") if not get_unsupported_reason(mode, ranks))


def run_ranks(
    fn: Callable[[Group], T],
    ranks: int,
    *,
    mode: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    interpret: bool = False,
    env: Mapping[str, str] | None = None,
) -> list[T]:
    """Call `fn(group)` on each rank and return the results in rank order, with tensors on the CPU.

    Each rank gets its own copy of `fn`. The processes and their group are kept for the next call with the same
    arguments. Under torchrun, mpirun or srun, the launched processes are the ranks.

    Args:
        mode: "gpus", "sliced", "shared", "cpu" or "scale" (which returns one result); by default `choose_mode(ranks)`.
        timeout: seconds for the whole call, not counting the start of the processes.
        interpret: run the kernels in Triton's interpreter, in mode "cpu".
        env: variables to set in the ranks, before Triton is imported and CUDA starts.

    Raises:
        RankError: a rank raised, died or timed out.
        ModeError: this machine or launch cannot provide such ranks.
    """
    mode = mode or ("cpu" if interpret else choose_mode(ranks))
    variables = tuple(sorted((env or {}).items()))
    return run_setup(fn, RankConfig(mode=mode, ranks=ranks, interpret=interpret, env=variables, timeout=timeout))


def run_setup(fn: Callable[[Group], T], config: RankConfig) -> list[T]:
    """Call `fn(group)` on the ranks that `config` describes, as `run_ranks` does."""
    if is_launched():
        external_ranks = get_external_ranks()
        if reason := external_ranks.get_unsupported_reason(config):
            raise ModeError(reason)
        outcomes = external_ranks.run(serialization.dumps(fn), config.timeout)
    else:
        if reason := get_unsupported_reason(config.mode, config.ranks):
            raise ModeError(reason)
        outcomes = run_in_pool(serialization.dumps(fn), config)
    return unwrap_outcomes(outcomes)
