"""This module implements `distgemm soak`."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated

import torch
import typer

from distgemm.cli.options import Mode, Ranks
from distgemm.cli.ranks import is_rank_zero, run_on_ranks
from distgemm.cli.tables import print_table
from distgemm.comm.group import Group
from distgemm.testing.soak import SoakReport, run_soak

GROUP_TIMEOUT_S = 300  # long enough for rank 0 to compile while the other ranks wait
SINGLE_GPU_RANKS = 8

# This script occupies the GPU for a fifth of the time, until its parent closes the pipe or dies.
_PREEMPTING_SCRIPT = """
import select, sys, time, torch
x = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
while not select.select([sys.stdin], [], [], 0.4)[0]:
    deadline = time.monotonic() + 0.1
    while time.monotonic() < deadline:
        (x @ x).sum().item()
"""


def soak(
    calls: Annotated[int, typer.Option(min=1, help="The number of calls on each rank.")] = 1_000_000,
    ranks: Ranks = None,
    mode: Mode = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    preempt: Annotated[bool, typer.Option(help="Preempt the first GPU from another process.")] = True,
) -> None:
    """Run mixed operations under adverse timing, and check every result exactly."""

    def run_on_rank(group: Group) -> SoakReport:
        start_time = time.monotonic()
        printed_decile = -1
        group.set_timeout(GROUP_TIMEOUT_S)

        def print_progress(verified_count: int) -> None:
            nonlocal printed_decile
            decile = 10 * verified_count // calls
            if group.rank == 0 and decile > printed_decile:
                print(f"{verified_count} calls verified after {time.monotonic() - start_time:.0f} s", file=sys.stderr)
                printed_decile = decile

        return run_soak(group, calls, seed, print_progress)

    gpu_count = torch.cuda.device_count()
    default_ranks = SINGLE_GPU_RANKS if gpu_count == 1 else None
    should_preempt = preempt and is_rank_zero() and gpu_count > 0
    with _run_preempting_process() if should_preempt else nullcontext():
        report = run_on_ranks(run_on_rank, ranks, mode, default_ranks)
    if is_rank_zero():
        _print_report(report)


def _print_report(report: SoakReport) -> None:
    rows = [[name, str(count)] for name, count in sorted(report.call_counts.items())]
    print_table(["operation", "calls"], rows, 1)
    print(f"All {sum(report.call_counts.values())} calls were correct on every rank.")
    print(f"{report.graph_call_count} ran in CUDA graphs, of up to {report.max_calls_per_graph} calls.")
    print(f"They took {report.run_seconds:.0f} s, after {report.setup_seconds:.0f} s to compile and capture.")
    print(
        f"Memory grew by {report.device_growth_bytes} bytes on the device and {report.host_growth_bytes} on the host."
    )


@contextmanager
def _run_preempting_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _PREEMPTING_SCRIPT], stdin=subprocess.PIPE) as process:
        yield
        if process.poll() is not None:
            raise OSError(f"soak: the preempting process exited early, with code {process.returncode}")
