"""Peers report a rank that is killed, raises, stalls or calls another collective. Each test ends its processes."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.spawn import pool
from distgemm.testing import RankError, run_ranks

GPU_COUNT = torch.cuda.device_count()
if GPU_COUNT == 0:
    PROCESS_MODES = ["cpu", "cpu-interpreted"]
    THREAD_MODES = []
    PATHS = ["peer"]
else:
    PROCESS_MODES = ["gpus", "shared"] if GPU_COUNT >= 3 else ["shared"]
    THREAD_MODES = ["sliced"]
    PATHS = ["peer", "nccl"]
TIMEOUT_S = 100  # of the groups. No test may take this long

process_modes = pytest.mark.parametrize("mode", PROCESS_MODES)
all_modes = pytest.mark.parametrize("mode", PROCESS_MODES + THREAD_MODES)
all_paths = pytest.mark.parametrize("path", PATHS)


@pytest.fixture
def collect_errors(monkeypatch, capfd):
    """Return a function that runs `function(group, x)` on all ranks, and returns each rank's expected error."""
    monkeypatch.setattr(pool, "GRACE_PERIOD_S", TIMEOUT_S / 4)

    def run_and_collect(function, mode, world_size=2, path="peer"):
        def run_rank(group):
            group.path = path
            function(group, torch.ones(8, 64, device=group.device))

        rank_mode = mode.removesuffix("-interpreted")
        start_time = time.monotonic()
        with pytest.raises(RankError) as caught:
            run_ranks(run_rank, world_size, mode=rank_mode, interpret=rank_mode != mode, timeout=TIMEOUT_S)
        assert time.monotonic() - start_time < TIMEOUT_S

        # A process that its watchdog aborts reports its error only on stderr.
        stderr_lines = capfd.readouterr().err.splitlines()
        print(caught.value, *stderr_lines, sep="\n")
        errors = []
        for outcome in caught.value.outcomes:
            printed_errors = [line for line in stderr_lines if f"CommError: rank {outcome.rank} " in line[:30]]
            errors.append(" ".join([outcome.error, *printed_errors]))
        return errors

    return run_and_collect


def warm_up(group, call):
    """Compile the kernels of `call` on all ranks, so that compilation does not count against a timeout."""
    call()
    dg.barrier(group)


def wait_until_all_peers_fail(group):
    while len(group.status_table.get_failed_peers()) < group.size - 1:
        time.sleep(0.05)


def kill_process(group, x):
    os.kill(os.getpid(), signal.SIGKILL)


def raise_exception(group, x):
    raise KeyError("the cause")


def reject_arguments(group, x):
    with pytest.raises(ValueError, match="so weight must be"):
        dg.all_gather_linear(x, x.T, group)
    wait_until_all_peers_fail(group)
    expected = "rank 1 has a collective sequence mismatch with rank 0, which continued after rank 1 rejected"
    with pytest.raises(dg.CommError, match=expected):
        dg.all_gather_linear(x, x, group)


def close_group(group, x):
    group.close()


EXPECTED_REASONS = {
    kill_process: "rank 1 failed: its process died",
    raise_exception: "rank 1 failed: it raised KeyError: 'the cause'",
    reject_arguments: "rank 1 rejected its arguments: ValueError: x is [8, 64], so weight must be [out, 64]",
    close_group: "rank 1 closed the group",
}


def check_peers_report_rank_1(collect_errors, mode, inject_fault, path, world_size=2, wait=dg.Group.synchronize):
    def fail_on_rank_1(group, x):
        x = x.bfloat16()
        warm_up(group, lambda: dg.all_gather_linear(x, x, group))
        if group.rank == 1:
            time.sleep(0.3)
            inject_fault(group, x)
        else:
            dg.all_gather_linear(x, x, group)
            wait(group)

    errors = collect_errors(fail_on_rank_1, mode, world_size, path)
    operation = "" if mode == "sliced" else "all_gather_linear"  # threads may fail in their host barrier instead
    for rank in set(range(world_size)) - {1}:
        assert f"rank {rank} aborted {operation}" in errors[rank]
        assert f"because {EXPECTED_REASONS[inject_fault]}" in errors[rank]
    if inject_fault not in (kill_process, raise_exception):
        assert not errors[1]


@process_modes
@pytest.mark.parametrize(("path", "world_size"), [("packets", 2), ("bulk", 3)])
def test_a_killed_rank_is_reported_before_the_timeout(collect_errors, mode, path, world_size):
    check_peers_report_rank_1(collect_errors, mode, kill_process, path, world_size)


@all_modes
@pytest.mark.parametrize(
    "inject_fault", [raise_exception, reject_arguments, close_group], ids=lambda function: function.__name__
)
def test_a_rank_that_raises_rejects_or_closes_is_reported_before_the_timeout(collect_errors, mode, inject_fault):
    check_peers_report_rank_1(collect_errors, mode, inject_fault, "bulk")


@process_modes
@all_paths
def test_a_stalled_rank_is_reported_after_the_timeout(collect_errors, mode, path):
    def stall_on_rank_1(group, x):
        warm_up(group, lambda: dg.all_reduce(x, group))
        group.set_timeout(1)
        if group.rank == 1:
            wait_until_all_peers_fail(group)
        else:
            dg.all_reduce(x, group)

    expected = (
        "rank 0 timed out waiting for rank 1 in all_reduce of 512 float32 values: "
        "it died, or did not respond within timeout=1 s"
    )
    assert expected in collect_errors(stall_on_rank_1, mode, path=path)[0]


@process_modes
@all_paths
def test_ctrl_c_ends_a_wait(collect_errors, mode, path):
    def interrupt_rank_0(group, x):
        warm_up(group, lambda: dg.all_reduce(x, group))
        if group.rank == 1:
            wait_until_all_peers_fail(group)
            return
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            dg.all_reduce(x, group)[0, 0].item()
        finally:
            time.sleep(0)  # torch raises first, and Python handles the signal only at its next call

    expected = "rank 0 was interrupted while waiting" if path == "nccl" else "KeyboardInterrupt"
    assert expected in collect_errors(interrupt_rank_0, mode, path=path)[0]


def test_a_rank_that_does_not_create_the_group_is_reported(collect_errors):
    def create_group_on_rank_0(group, x):
        if group.rank == 0:
            dg.Group(group.process_group, timeout=0.2)
        else:
            wait_until_all_peers_fail(group)

    errors = collect_errors(create_group_on_rank_0, PROCESS_MODES[0])
    assert "rank 0 timed out waiting for rank 1 in Group" in errors[0]


@all_modes
@pytest.mark.parametrize(
    ("rank_1_call", "rank_1_description"),
    [
        (lambda x, group: dg.all_gather(x, group), "all_gather of 1024 float32 values"),
        (lambda x, group: dg.all_reduce(x.repeat(2**10, 1), group), "all_reduce of 524288 float32 values"),
        (lambda x, group: dg.all_reduce(x.int(), group), "all_reduce of 512 int32 values"),
    ],
    ids=["operation", "size", "dtype"],
)
def test_a_mismatch_reports_both_calls(collect_errors, mode, rank_1_call, rank_1_description):
    def make_mismatched_calls(group, x):
        call = rank_1_call if group.rank == 1 else dg.all_reduce
        call(x, group)

    errors = collect_errors(make_mismatched_calls, mode)
    if mode == "sliced":  # the first trap ends all the threads' kernels, so only one rank is sure to know the cause
        errors = [max(errors, key=lambda error: "called" in error)]
    for error in errors:
        assert "all_reduce of 512 float32 values" in error
        assert rank_1_description in error


@process_modes
def test_a_mismatch_in_a_pairs_sizes_is_reported(collect_errors, mode):
    def make_mismatched_calls(group, x):
        recv_sizes = [4, 5] if group.rank == 0 else [4, 4]
        dg.all_to_all(x, group, [4, 4], recv_sizes)

    for error in collect_errors(make_mismatched_calls, mode):
        assert "different shapes, sizes or options" in error


@pytest.mark.ranks(3, interpret="both")
def test_a_call_that_all_its_ranks_reject_is_harmless_even_if_they_are_late(group):
    x = torch.ones(8, device=group.device)
    if group.rank == 0:
        time.sleep(1.2)
    with pytest.raises(ValueError, match="unknown op"):
        dg.all_reduce(x, group, "mean")
    if group.rank < 2:
        call = dg.send if group.rank == 0 else dg.recv
        with pytest.raises(ValueError, match="has no gradient"):
            call(x.clone().requires_grad_(), group, 1 - group.rank)
    if group.rank == 1:
        time.sleep(0.2)
    assert_equal(dg.all_reduce(x, group), 3 * x)


if GPU_COUNT:

    @process_modes
    def test_a_mismatch_on_nccl_reports_both_calls(collect_errors, mode):
        def make_mismatched_calls(group, x):
            warm_up(group, lambda: dg.all_reduce(x, group))
            dg.all_reduce(x[group.rank :], group)
            group.synchronize()

        for error in collect_errors(make_mismatched_calls, mode, path="nccl"):
            assert "all_reduce of 512 float32 values" in error
            assert "all_reduce of 448 float32 values" in error

    @process_modes
    def test_groups_can_be_closed_after_a_trap(collect_errors, mode):
        def trap_and_close(group, x):
            with dg.Group(group.process_group, path="peer") as new_group:
                dg.all_reduce(x[group.rank :], new_group)
                with pytest.raises(dg.CommError):
                    new_group.synchronize()
            raise KeyError("it is still alive")

        errors = collect_errors(trap_and_close, mode)
        assert any("it is still alive" in error for error in errors)
        assert all("it is still alive" in error or "but rank" in error for error in errors)

    @pytest.mark.parametrize("keeps_group", [True, False], ids=["at exit", "dropped"])
    def test_an_error_after_the_last_call_sets_the_exit_code(keeps_group):
        program = f"""
import torch, distgemm as dg
group = dg.init(path="peer")
dg.all_reduce(torch.ones(1 + group.rank, device=group.device), group)
group = group if {keeps_group} else None
"""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            free_port = listener.getsockname()[1]
        job_env = os.environ | {
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port),
        }

        def run_rank(rank):
            command = [sys.executable, "-c", program]
            env = job_env | {"RANK": str(rank)}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)

        with ThreadPoolExecutor() as threads:
            for rank, process in enumerate(threads.map(run_rank, range(2))):
                assert process.returncode == 1
                assert f"CommError: rank {rank} called all_reduce of {1 + rank} float32 values" in process.stderr

    @process_modes
    @all_paths
    @pytest.mark.parametrize("inject_fault", [kill_process, reject_arguments], ids=lambda function: function.__name__)
    def test_ranks_that_are_blocked_in_torch_report_a_failed_peer(collect_errors, mode, inject_fault, path):
        def wait_in_torch(group):
            if group.rank == 0:
                torch.ones((), device=group.device).item()
            else:
                torch.cuda.synchronize()

        check_peers_report_rank_1(collect_errors, mode, inject_fault, path, world_size=3, wait=wait_in_torch)
