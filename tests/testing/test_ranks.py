"""These tests cover `run_ranks`: its results, its error reports, and the lifetime of its processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.testing import ModeError, RankError, choose_mode, close_pools, run_ranks

pytestmark = pytest.mark.skipif(is_launched(), reason="these tests start and kill their own processes")


@triton.jit
def arange_kernel(out, start):
    tl.store(out + tl.arange(0, 4), start + tl.arange(0, 4))


def run_on_cpus(fn, world_size=2, **options):
    return run_ranks(fn, world_size, mode="cpu", **options)


def catch_rank_error(fn, world_size=2, **options):
    """Run `fn` on CPU ranks, and return the RankError that this must raise."""
    with pytest.raises(RankError) as exc_info:
        run_on_cpus(fn, world_size, **options)
    return exc_info.value


def get_pid(group):
    return os.getpid()


def is_running(pid):
    """Return whether a process has a live thread. A zombie main thread may have other threads that still run."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "(zombie)" not in status or "Threads:\t1\n" not in status


def wait_for_exit(pids, timeout=10):
    """Return whether all the processes exit within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def test_closure_runs_on_every_rank():
    weight = torch.tensor([1.0, 10.0])

    def sum_over_ranks(group):
        x = weight * (group.rank + 1)
        dist.all_reduce(x, group=group.process_group)
        return group.rank, group.size, group.mode, x.tolist()

    assert run_on_cpus(sum_over_ranks, 3) == [(rank, 3, "cpu", [6.0, 60.0]) for rank in range(3)]


def test_returned_tensors_of_any_dtype_stay_valid_after_the_ranks_exit():
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16]
    results = run_on_cpus(lambda group: [torch.full((1 << 20,), group.rank + 2).to(dtype) for dtype in dtypes])
    close_pools()
    assert [(x.dtype, x[-1].item()) for x in results[1]] == [(dtype, 3) for dtype in dtypes]


def test_processes_are_reused_until_a_rank_fails():
    initial_pids = run_on_cpus(get_pid)
    assert run_on_cpus(get_pid) == initial_pids
    catch_rank_error(lambda group: 1 / group.rank)
    assert wait_for_exit(initial_pids, timeout=0)
    assert set(run_on_cpus(get_pid)).isdisjoint(initial_pids)


def test_pool_is_replaced_if_an_idle_rank_dies():
    initial_pids = run_on_cpus(get_pid)
    os.kill(initial_pids[1], signal.SIGKILL)
    assert wait_for_exit(initial_pids[1:])
    assert set(run_on_cpus(get_pid)).isdisjoint(initial_pids)


def test_fourth_pool_evicts_the_oldest():
    pids_by_pool = [run_on_cpus(get_pid, 1, env={"POOL": str(index)}) for index in range(4)]
    assert [wait_for_exit(pids, timeout=0) for pids in pids_by_pool] == [True, False, False, False]


def test_error_reports_the_first_failure_and_keeps_every_outcome():
    def fail_by_rank(group):
        if group.rank == 2:
            raise KeyError("root cause")
        if group.rank == 0:
            time.sleep(0.5)
            raise RuntimeError("secondary failure")
        if group.rank == 1:
            time.sleep(600)
        return "success"

    error = catch_rank_error(fail_by_rank, 4)
    assert error.rank == 2
    assert 'raise KeyError("root cause")' in str(error)
    assert 'raise RuntimeError("secondary failure")' not in str(error)
    assert [outcome.state for outcome in error.outcomes] == ["raised", "unfinished", "raised", "returned"]
    assert error.outcomes[0].error == "RuntimeError: secondary failure"
    assert error.outcomes[3].value == "success"


@pytest.mark.parametrize(
    ("terminate_process", "expected_reason"),
    [
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL", id="signal"),
        pytest.param(lambda: os._exit(7), "exit code 7", id="exit"),
    ],
)
def test_error_names_the_dead_rank_and_not_its_peer(terminate_process, expected_reason):
    error = catch_rank_error(lambda group: terminate_process() if group.rank == 1 else dist.barrier())
    assert str(error).startswith(f"rank 1 died: {expected_reason}")
    assert error.outcomes[0].state == "raised"


def test_timeout_reports_the_stack_and_kills_the_rank_with_its_children(tmp_path):
    pid_file = tmp_path / "pids"

    def wait_for_child(group):
        if group.rank == 1:
            child = subprocess.Popen(["sleep", "600"])
            pid_file.write_text(f"{os.getpid()} {child.pid}")
            child.wait()

    run_on_cpus(get_pid, timeout=2)  # starts the pool, so that its startup is not timed
    start_time = time.monotonic()
    error = catch_rank_error(wait_for_child, timeout=2)
    assert time.monotonic() - start_time < 6
    assert error.rank == 1
    assert "in wait_for_child" in str(error)
    assert wait_for_exit(pid_file.read_text().split())


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["sliced", "shared"])
def test_gpu_ranks_return_cpu_tensors_and_report_errors(mode):
    results = run_ranks(lambda group: torch.tensor(group.rank, device=group.device), 2, mode=mode)
    assert [(x.item(), x.device.type) for x in results] == [(0, "cpu"), (1, "cpu")]
    with pytest.raises(RankError, match="^rank 1 raised: ZeroDivisionError"):
        run_ranks(lambda group: 1 / (1 - group.rank), 2, mode=mode)


def test_unpicklable_result_is_an_error_of_its_rank():
    error = catch_rank_error(lambda group: (x for x in []) if group.rank == 1 else None)
    assert str(error).startswith("rank 1 raised: TypeError: cannot pickle 'generator'")


def test_reused_ranks_inherit_the_current_streams_and_working_directory(capfd, tmp_path, monkeypatch):
    with capfd.disabled():
        run_on_cpus(get_pid)
    monkeypatch.chdir(tmp_path)
    run_on_cpus(lambda group: print(group.rank, os.getcwd(), file=sys.stderr if group.rank == 1 else sys.stdout))
    assert tuple(capfd.readouterr()) == (f"0 {tmp_path}\n", f"1 {tmp_path}\n")


def test_cpu_ranks_get_env_one_thread_no_gpu_and_distinct_seeds():
    def get_settings_and_sample(group):
        settings = (os.environ["TEST_VARIABLE"], torch.get_num_threads(), torch.cuda.device_count())
        return settings, torch.rand(4).tolist()

    results = run_on_cpus(get_settings_and_sample, env={"TEST_VARIABLE": "value"})
    settings, samples = zip(*results, strict=True)
    assert settings == (("value", 1, 0),) * 2
    assert samples[0] != samples[1]


def test_kernels_are_interpreted_only_on_request():
    def launch_arange(group):
        out = torch.zeros(4, dtype=torch.int32)
        arange_kernel[(1,)](out, 10 * group.rank)
        return out.tolist()

    assert run_ranks(launch_arange, 2, interpret=True) == [[0, 1, 2, 3], [10, 11, 12, 13]]
    assert run_on_cpus(lambda group: type(arange_kernel).__name__) == ["JITFunction"] * 2


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "SIGINT"])
def test_all_processes_exit_with_the_parent(signal_number, tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import os, signal, time\n"
        "from distgemm.testing import run_ranks\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def print_pids_and_sleep(group):\n"
        "    os.write(1, f'{os.getpid()} {os.getppid()}\\n'.encode())\n"
        "    time.sleep(600)\n"
        "run_ranks(print_pids_and_sleep, 2, mode='cpu')\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        pids = [pid for _ in range(2) for pid in parent.stdout.readline().split()]
        parent.send_signal(signal_number)
    assert len(pids) == 4
    assert wait_for_exit(pids)


@pytest.mark.parametrize(
    ("gpu_count", "world_size", "expected_mode"),
    [(0, 1, "cpu"), (1, 1, "gpus"), (4, 4, "gpus"), (1, 8, "sliced"), (1, 9, "cpu")],
)
def test_default_mode_depends_on_the_gpu_count(gpu_count, world_size, expected_mode, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert choose_mode(world_size) == expected_mode


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"ranks": 0}, ValueError, "at least 1; got 0"),
        ({"ranks": 2, "mode": "tpu"}, ValueError, "one of gpus, .*; got 'tpu'"),
        ({"ranks": 2, "mode": "sliced", "interpret": True}, ValueError, "needs mode 'cpu'"),
        ({"ranks": 2, "timeout": 0}, ValueError, "positive number of seconds"),
        ({"ranks": 999, "mode": "gpus"}, ModeError, "needs 999 GPU"),
    ],
)
def test_invalid_arguments_are_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        run_ranks(get_pid, **options)
