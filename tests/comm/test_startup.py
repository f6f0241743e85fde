"""How jobs start and end under each launcher, and how a rank reads its launcher's environment."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from distgemm.comm.bootstrap import process_group
from distgemm.comm.bootstrap.launchers import LaunchEnv, connect_store, get_first_host, read_launch_env, serve_store
from distgemm.comm.signature import CommError

from ..jobs import skip_under_launcher
from ..marks import PROCESSES

LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"
TIMEOUT = timedelta(seconds=5)

needs_open_mpi = pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")

# Each rank writes a report to the directory argv[1]. If there is an argv[2], the ranks execute it and then all-reduce.
PROGRAM = """
import json, os, signal, socket, stat, sys, threading, time
import torch, torch.distributed as dist
import distgemm as dg
from distgemm.comm.bootstrap.process_group import is_launched

def get_listening_addresses():
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if os.path.exists(f"/proc/self/fd/{descriptor}") and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with socket.socket(fileno=os.dup(descriptor)) as sock:
                if sock.family != socket.AF_UNIX and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    yield sock.getsockname()

inherited = set(get_listening_addresses())  # MPICH's launcher leaves its own socket open in the ranks
group = dg.init(timeout=600)
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
hosts = [address[0] for address in set(get_listening_addresses()) - inherited]
shm_paths = [line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/" in line]
with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
    report = {"total": total.item(), "launched": is_launched(), "listening": hosts}
    json.dump({**report, "pid": os.getpid(), "shm_paths": shm_paths}, file)
dist.barrier()
if sys.argv[2:]:
    exec(sys.argv[2])
    dg.all_reduce(total, group)
dist.destroy_process_group()
"""

MOCK_SRUN = """#!/bin/sh
shift
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=localhost
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""

MPICH = {"MPIRUN": "mpirun -hosts 127.0.0.1 -iface lo"}
OPEN_MPI = {"MPIRUN": "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"}
ON_LOOPBACK = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
}


@pytest.fixture
def launch_job(tmp_path):
    """Yield a function that starts PROGRAM. Its job's `wait()` returns the exit code, stderr and the ranks' reports."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "srun").write_text(MOCK_SRUN)
    (tmp_path / "srun").chmod(0o755)
    search_path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    processes = []

    def start_job(command, env, *failing_code):
        report_directory = tmp_path / f"job{len(processes)}"
        report_directory.mkdir()
        process = subprocess.Popen(
            [*command, tmp_path / "program.py", report_directory, *failing_code],
            env={**os.environ, **ON_LOOPBACK, "PATH": search_path, "CUDA_VISIBLE_DEVICES": "", **env},
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)

        def wait():
            _, stderr = process.communicate(timeout=120)
            reports = [json.loads(file.read_text()) for file in sorted(report_directory.iterdir())]
            return process.returncode, stderr, reports

        return SimpleNamespace(wait=wait)

    yield start_job
    for process in processes:
        process.terminate()
        process.wait()


def wait_for_failure(job):
    """Return the stderr of a job that must fail, and must leave no process and no shared memory behind."""
    exit_code, stderr, reports = job.wait()
    assert exit_code != 0
    assert len(reports) == 2
    for report in reports:
        with suppress(ProcessLookupError), open(os.pidfd_open(report["pid"])) as pidfd:
            has_exited = select.select([pidfd], [], [], 10)[0]
            assert has_exited
    assert [path for report in reports for path in report["shm_paths"] if os.path.exists(path)] == []
    return stderr


@skip_under_launcher
def test_plain_python_is_one_rank(launch_job):
    exit_code, stderr, reports = launch_job([sys.executable], {}).wait()
    assert exit_code == 0, stderr
    assert [(report["total"], report["launched"]) for report in reports] == [(1, False)]


@skip_under_launcher
@pytest.mark.parametrize(
    ("command", "env"),
    [
        pytest.param(
            [LAUNCH_DIRECTORY / "torchrun.sh", "2"], {"SLURM_STEP_NUM_TASKS": "8"}, id="torchrun-inside-slurm"
        ),
        pytest.param([LAUNCH_DIRECTORY / "mpirun.sh", "2"], MPICH, id="mpich"),
        pytest.param([LAUNCH_DIRECTORY / "mpirun.sh", "2"], OPEN_MPI, id="open-mpi", marks=needs_open_mpi),
        pytest.param([LAUNCH_DIRECTORY / "slurm.sh"], {}, id="srun"),
    ],
)
def test_two_jobs_start_at_once_and_listen_on_loopback(launch_job, command, env):
    jobs = [launch_job(command, {**env, "SLURM_JOB_ID": str(os.getpid() + index)}) for index in range(2)]
    for job in jobs:
        exit_code, stderr, reports = job.wait()
        assert exit_code == 0, stderr
        assert [(report["total"], report["launched"]) for report in reports] == [(3, True)] * 2
        assert {address for report in reports for address in report["listening"]} == {"127.0.0.1"}


@skip_under_launcher
@pytest.mark.parametrize("env", [MPICH, pytest.param(OPEN_MPI, marks=needs_open_mpi)], ids=["mpich", "open-mpi"])
def test_an_exception_on_one_rank_ends_an_mpi_job(launch_job, env):
    job = launch_job([*env["MPIRUN"].split(), "-n", "2", "python"], {}, "1 / (1 - group.rank)")
    assert "ZeroDivisionError" in wait_for_failure(job)


@skip_under_launcher
def test_a_rank_that_exits_early_ends_an_mpi_job(launch_job):
    job = launch_job([LAUNCH_DIRECTORY / "mpirun.sh", "2"], MPICH, "group.rank and sys.exit(0)")
    assert "rank 0 aborted all_reduce of 1 int64 values because rank 1 exited" in wait_for_failure(job)


@skip_under_launcher
def test_ctrl_c_ends_a_torchrun_job_whose_ranks_wait_for_each_other(launch_job):
    ctrl_c = "threading.Timer(0.5, os.kill, [os.getppid(), signal.SIGINT]).start()"
    deadlock = f"other = dg.Group(dist.new_group()); group.rank and ({ctrl_c}, dg.barrier(other))"
    stderr = wait_for_failure(launch_job([LAUNCH_DIRECTORY / "torchrun.sh", "2"], {}, deadlock))
    assert "KeyboardInterrupt" in stderr
    assert "forcefully" not in stderr  # torchrun prints this when it resorts to SIGKILL


@skip_under_launcher
@pytest.mark.parametrize(
    ("library", "message"),
    [
        pytest.param("libmpi.so.40", "MPICH started 2 ranks, but mpi4py loaded Open MPI", marks=needs_open_mpi),
        ("libabsent.so", "MPICH started this job, but mpi4py cannot load MPI: set MPI4PY_LIBMPI"),
    ],
    ids=["mismatched", "missing"],
)
def test_the_error_names_a_mismatched_or_missing_mpi_library(launch_job, library, message):
    exit_code, stderr, reports = launch_job(
        [LAUNCH_DIRECTORY / "mpirun.sh", "2"], {**MPICH, "MPI4PY_LIBMPI": library}
    ).wait()
    assert exit_code != 0
    assert message in stderr
    assert not reports


@pytest.fixture
def environ(monkeypatch):
    """Replace the environment with an empty one, and return it."""
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def parse_variables(text):
    return dict(assignment.split("=") for assignment in text.split())


SLURM_STEP = "SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=11 SLURM_LOCALID=3"
OPEN_MPI_RANK = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM_STEP, LaunchEnv("srun", rank=11, size=16, local_rank=3, one_node=False)),
        (f"{SLURM_STEP} PMI_RANK=11 PMI_SIZE=16", LaunchEnv("srun", rank=11, size=16, local_rank=3, one_node=False)),
        (f"{SLURM_STEP} {OPEN_MPI_RANK}", LaunchEnv("Open MPI", rank=5, size=8, local_rank=1, one_node=False)),
        (
            f"{OPEN_MPI_RANK} RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2",
            LaunchEnv("torchrun", rank=1, size=2, local_rank=1),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", LaunchEnv()),
    ],
    ids=["srun", "srun-with-pmi", "mpirun-inside-slurm", "torchrun-inside-mpirun", "batch-script"],
)
def test_the_innermost_launcher_takes_precedence(environ, variables, expected):
    environ.update(parse_variables(variables))
    assert read_launch_env() == expected


POD = "RANK=0 WORLD_SIZE=1"
PALS_RANK = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{POD} {OPEN_MPI_RANK}", LaunchEnv("Open MPI", rank=5, size=8, local_rank=1, one_node=False)),
        (f"{POD} LOCAL_RANK=0 {SLURM_STEP}", LaunchEnv("srun", rank=11, size=16, local_rank=3, one_node=False)),
        (
            f"{POD} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            LaunchEnv("MPICH", rank=1, size=2, local_rank=1),
        ),
        (f"RANK=1 WORLD_SIZE=2 {OPEN_MPI_RANK}", LaunchEnv("Open MPI", rank=5, size=8, local_rank=1, one_node=False)),
        (f"{POD} LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none {SLURM_STEP}", LaunchEnv("torchrun")),
        (POD, LaunchEnv("torchrun")),
        ("RANK=1 WORLD_SIZE=2 PMIX_RANK=1", LaunchEnv("torchrun", rank=1, size=2, local_rank=1, one_node=False)),
    ],
    ids=["open-mpi", "srun", "mpich", "two-pods", "one-rank-torchrun", "no-launcher", "exported-for-each-rank"],
)
def test_a_pods_variables_do_not_hide_its_launcher(environ, variables, expected):
    environ.update(parse_variables(variables))
    assert read_launch_env() == expected


@pytest.mark.parametrize("size_name", ["PMI_SIZE", "WORLD_SIZE"])
def test_cray_pals_ranks_form_one_mpi_job(environ, size_name):
    environ.update(parse_variables(f"{PALS_RANK} {size_name}=8"))
    assert read_launch_env() == LaunchEnv("Cray PALS", rank=5, size=8, local_rank=1, one_node=False)
    assert read_launch_env().uses_mpi


def test_one_cray_pals_rank_needs_no_size(environ):
    environ.update(parse_variables("PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1"))
    assert read_launch_env() == LaunchEnv()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=first WORLD_SIZE=2", "RANK='first' must be a non-negative integer"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        (PALS_RANK, "WORLD_SIZE is not set: run `mpiexec -n N --env WORLD_SIZE=N`"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "Cray PALS started several ranks"),
        ("PMI_RANK=0 PMI_SIZE=4", "PMI_SIZE=4 shows a job of several ranks"),
        (f"{POD} PMIX_RANK=3", "PMIX_RANK=3 shows a job of several ranks"),
    ],
)
def test_the_error_names_a_malformed_or_missing_variable(environ, variables, message):
    environ.update(parse_variables(variables))
    with pytest.raises(RuntimeError, match=message):
        connect_store(read_launch_env(), TIMEOUT)


def test_ranks_share_torchruns_store_but_not_the_keys_from_before_a_restart(environ):
    agent_store = serve_store(0, one_node=True, timeout=TIMEOUT)
    environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(agent_store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    connect_store(LaunchEnv("torchrun", rank=0, size=2), TIMEOUT).set("key", "value")
    assert connect_store(LaunchEnv("torchrun", rank=1, size=2), TIMEOUT).get("key") == b"value"
    environ.update(TORCHELASTIC_RESTART_COUNT="1")
    assert not connect_store(LaunchEnv("torchrun", rank=1, size=2), TIMEOUT).check(["key"])


def test_the_timeout_names_a_rank_that_never_starts(environ):
    store = dist.HashStore()
    store.set("distgemm/gpu/1", "none")
    with pytest.raises(CommError, match=r"rank 0 timed out waiting for ranks \[2\] in init, after timeout=0.1 s"):
        process_group.join_process_group(LaunchEnv("torchrun", rank=0, size=3), store, timedelta(seconds=0.1))


def test_the_error_names_a_port_in_use(environ):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        with pytest.raises(RuntimeError, match=f"cannot listen on port {port}: set MASTER_PORT"):
            connect_store(LaunchEnv("torchrun", rank=0, size=2), TIMEOUT)


@pytest.mark.parametrize(
    ("node_list", "expected_host"), [("a,b", "a"), ("gpu[07-09,12],big1", "gpu07"), ("r[1-2]n[03,05].dc", "r1n03.dc")]
)
def test_rank_0_is_on_the_first_node_of_a_slurm_list(node_list, expected_host):
    assert get_first_host(node_list) == expected_host


@pytest.mark.parametrize(
    ("visible_count", "peer_uuid", "expected_index", "shares_gpu"),
    [(8, "other", 3, False), (1, "other", 0, False), (1, "local", 0, True)],
    ids=["all-visible", "one-visible-gpu", "shared-gpu"],
)
def test_local_rank_3_selects_its_gpu(environ, monkeypatch, visible_count, peer_uuid, expected_index, shares_gpu):
    selected_devices = []
    backends = []
    monkeypatch.setattr(process_group, "_assigned_device", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="local"))
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: backends.append(backend))
    store = dist.HashStore()
    store.set("distgemm/gpu/0", peer_uuid)

    device = process_group.join_process_group(LaunchEnv("torchrun", rank=1, size=2, local_rank=3), store, TIMEOUT)
    assert selected_devices == [device] == [torch.device("cuda", expected_index)]
    assert backends == ["cpu:gloo,cuda:nccl"]
    assert ("NCCL_HOSTID" in environ) == shares_gpu
    assert "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES" not in environ


@pytest.mark.ranks(2, modes=PROCESSES)
def test_the_callers_process_group_is_kept(group):
    world = dist.group.WORLD
    assert process_group.init_process_group(timeout=5) == group.device
    assert dist.group.WORLD is world


@pytest.mark.ranks(2, modes=PROCESSES)
def test_torch_collectives_take_tensors_on_the_cpu_and_on_the_device(group):
    for device in ("cpu", group.device):
        x = torch.tensor([group.rank + 1.0], device=device)
        dist.all_reduce(x)
        assert x.item() == 3
