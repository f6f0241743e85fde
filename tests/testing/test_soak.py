"""The soak passes on correct kernels, and detects a missing wait and a memory leak."""

import time

import pytest
import torch
import triton
import triton.language as tl

from distgemm.cases import collectives
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm import bulk
from distgemm.testing import RankError, choose_mode, run_ranks, soak
from distgemm.testing.soak import OPERATIONS, SoakError, SoakOperation, run_soak


@pytest.mark.ranks(2, interpret=True)
def test_a_short_soak_runs_every_operation(group):
    call_count = {"sliced": 20_000, "gpus": 20_000, "shared": 300, "cpu": 30}[group.mode]
    report = run_soak(group, call_count, seed=1)
    assert set(report.call_counts) == {operation.name for operation in OPERATIONS}
    assert sum(report.call_counts.values()) >= call_count


@triton.jit
def skip_wait(comm, epoch, flags, source_rank):
    return tl.cast(0, tl.int32)


def test_the_soak_detects_a_receiver_that_does_not_wait():
    def soak_with_missing_wait(group):
        bulk.wait_chunks = skip_wait
        soak.OPERATIONS = (
            SoakOperation("all_gather", collectives.sample_all_gather, paths=("bulk",)),
            SoakOperation("all_reduce", collectives.sample_all_reduce, paths=("bulk",)),
        )
        soak.prepare = lambda *_: 0  # its worker processes would compile the unpatched kernel
        if group.device.type == "cpu" and group.rank == 1:  # without a delay, interpreted ranks stay in lockstep
            wait_flags = ptx.wait_flags

            def wait_flags_then_sleep(*args):
                result = wait_flags(*args)
                time.sleep(0.1)
                return result

            ptx.wait_flags = wait_flags_then_sleep
        run_soak(group, 2000 if group.device.type == "cuda" else 20)

    mode = choose_mode(2)
    env = {"ISOLATED_PROCESSES": "1"}  # no other test reuses ranks with this environment
    with pytest.raises(RankError, match=r"SoakError: rank . got wrong results within \d+ calls: all_\w+ by bulk"):
        run_ranks(soak_with_missing_wait, 2, mode=mode, interpret=mode == "cpu", env=env)


@pytest.mark.ranks(2, modes=("cpu",))
def test_the_soak_detects_a_leak_into_freed_heap_pages(group):
    def allocate_blocks():
        return [torch.ones(2**14) for _ in range(2**10)]

    _heap_top = allocate_blocks()[-1]  # keeps the freed blocks below it in the heap
    leaked_blocks = []

    def leak_once(_):
        if not leaked_blocks:
            leaked_blocks.extend(allocate_blocks())

    with pytest.raises(SoakError, match="grew by"):
        run_soak(group, 200, progress=leak_once)
