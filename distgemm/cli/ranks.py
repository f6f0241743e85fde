"""Run a command's function on a group of ranks."""

from collections.abc import Callable
from typing import TypeVar

import torch

from distgemm.comm.bootstrap.launchers import read_launch_env
from distgemm.comm.group import Group
from distgemm.testing import run_ranks

Result = TypeVar("Result")

TIMEOUT_SECONDS = 3600.0


def run_on_ranks(
    function: Callable[[Group], Result], ranks: int | None, mode: str | None, default_ranks: int | None = None
) -> Result:
    """Run `function` on every rank, and return rank 0's result.

    The world size is `ranks`, else the launcher's, else `default_ranks`, else the GPU count (at least 2).
    """
    launch_env = read_launch_env()
    if ranks:
        world_size = ranks
    elif launch_env.launcher:
        world_size = launch_env.size
    else:
        world_size = default_ranks or max(torch.cuda.device_count(), 2)
    return run_ranks(function, world_size, mode=mode, timeout=TIMEOUT_SECONDS)[0]


def is_rank_zero() -> bool:
    """Return whether this process prints. Under a launcher, every process runs the command."""
    return read_launch_env().rank == 0
