"""This module reads a job's description from its launcher's environment, and connects the job's ranks to one store."""

import os
import re
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_MPI_LAUNCHERS = ("Open MPI", "MPICH", "Cray PALS")
# Variables of launchers that distgemm does not support, each with its value in a job of one rank.
_SINGLE_RANK_VALUES = {
    "PMI_SIZE": "1",
    "PMI_RANK": "0",
    "PMIX_RANK": "0",
    "MV2_COMM_WORLD_SIZE": "1",
    "FLUX_TASK_RANK": "0",
}


@dataclass(frozen=True)
class LaunchEnv:
    """Describes this process's position in its job. The defaults describe a process that no launcher started."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1  # the world size
    local_rank: int = 0
    one_node: bool = True

    @property
    def uses_mpi(self) -> bool:
        return self.launcher in _MPI_LAUNCHERS and self.size > 1


class _LauncherVariables(NamedTuple):
    """Names the environment variables that a launcher sets."""

    launcher: str
    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


_TORCHRUN = _LauncherVariables(
    launcher="torchrun",
    rank="RANK",
    world_size="WORLD_SIZE",
    local_rank="LOCAL_RANK",
    local_world_size="LOCAL_WORLD_SIZE",
)
_OPEN_MPI = _LauncherVariables(
    launcher="Open MPI",
    rank="OMPI_COMM_WORLD_RANK",
    world_size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_world_size="OMPI_COMM_WORLD_LOCAL_SIZE",
)
_MPICH = _LauncherVariables(
    launcher="MPICH",
    rank="PMI_RANK",
    world_size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_world_size="MPI_LOCALNRANKS",
)
_CRAY_PALS = _LauncherVariables(
    launcher="Cray PALS",
    rank="PALS_RANKID",
    world_size="PMI_SIZE",
    local_rank="PALS_LOCAL_RANKID",
    local_world_size="PALS_LOCAL_SIZE",
)


def read_launch_env() -> LaunchEnv:
    """Read the job from the environment. Launchers nest (torchrun inside srun), so the innermost comes first.

    Raises:
        RuntimeError: the variables are malformed, or show a job of several ranks without describing it fully.
    """
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return _read_cluster_env()
    torchrun_env = _read_variables(_TORCHRUN)
    if "TORCHELASTIC_RUN_ID" in os.environ or (torchrun_env.size > 1 and "LOCAL_RANK" in os.environ):
        return torchrun_env
    # A pod may export RANK and WORLD_SIZE for itself, and every process that mpirun starts in it inherits them.
    cluster_env = _read_cluster_env(is_required=torchrun_env.size == 1)
    return cluster_env if cluster_env.size > torchrun_env.size else torchrun_env


def _read_cluster_env(is_required: bool = True) -> LaunchEnv:
    """Read the job of an MPI launcher or of srun. If `is_required`, one that is not fully described is an error."""
    if _OPEN_MPI.rank in os.environ:
        return _read_variables(_OPEN_MPI)
    if _MPICH.local_rank in os.environ:  # srun can set PMI_RANK too, but not this
        return _read_variables(_MPICH)
    if _CRAY_PALS.rank in os.environ and is_required:
        return _read_pals_env()
    # A batch script has SLURM_NTASKS without being a step, and a step of one task is often just a shell.
    task_count = _read_int("SLURM_STEP_NUM_TASKS", default=1)
    if task_count > 1:
        node_count = _read_int("SLURM_STEP_NUM_NODES")
        return LaunchEnv(
            launcher="srun",
            rank=_read_int("SLURM_PROCID"),
            size=task_count,
            local_rank=_read_int("SLURM_LOCALID"),
            one_node=node_count == 1,
        )
    if is_required:
        _reject_unsupported_launcher()
    return LaunchEnv()


def _read_pals_env() -> LaunchEnv:
    """Read the job of Cray's mpiexec. It sets PMI_SIZE only with Cray's PMI; with PMIx, the user sets WORLD_SIZE."""
    size_variable = "PMI_SIZE" if "PMI_SIZE" in os.environ else "WORLD_SIZE"
    rank = _read_int(_CRAY_PALS.rank)
    local_world_size = _read_int(_CRAY_PALS.local_world_size, default=1)
    if _read_int(size_variable, default=1) < max(rank + 1, local_world_size):
        raise RuntimeError(
            f"Cray PALS started several ranks (PALS_RANKID={rank}, PALS_LOCAL_SIZE={local_world_size}), but "
            f"{size_variable} is {os.environ.get(size_variable, 'not set')}: run `mpiexec -n N --env {size_variable}=N`"
        )
    if size_variable not in os.environ:
        return LaunchEnv()
    return _read_variables(_CRAY_PALS._replace(world_size=size_variable))


def _reject_unsupported_launcher() -> None:
    """Raise if this process is one of several ranks, each of which would otherwise run as a job of its own."""
    for variable, single_rank_value in _SINGLE_RANK_VALUES.items():
        value = os.environ.get(variable, single_rank_value)
        if value != single_rank_value:
            raise RuntimeError(
                f"{variable}={value} shows a job of several ranks, from a launcher that distgemm does not "
                "support: set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT in each rank, or call "
                "torch.distributed.init_process_group first"
            )


def _read_variables(variables: _LauncherVariables) -> LaunchEnv:
    rank = _read_int(variables.rank)
    world_size = _read_int(variables.world_size)
    if rank >= world_size:
        raise RuntimeError(f"{variables.rank}={rank} must be less than {variables.world_size}={world_size}")
    local_world_size = _read_int(variables.local_world_size, default=0)
    return LaunchEnv(
        launcher=variables.launcher,
        rank=rank,
        size=world_size,
        local_rank=_read_int(variables.local_rank, default=rank),
        one_node=world_size in (1, local_world_size),
    )


def _read_string(variable: str) -> str:
    value = os.environ.get(variable)
    if not value:
        raise RuntimeError(f"the environment describes a job of several ranks, but {variable} is not set")
    return value


def _read_int(variable: str, default: int | None = None) -> int:
    if default is not None and variable not in os.environ:
        return default
    value = _read_string(variable)
    if not value.isdecimal():
        raise RuntimeError(f"{variable}={value!r} must be a non-negative integer")
    return int(value)


def connect_store(launch_env: LaunchEnv, timeout: timedelta) -> dist.Store:
    """Return a store that all the job's ranks share."""
    if launch_env.size == 1:
        return dist.HashStore()
    if launch_env.uses_mpi:
        return _connect_mpi_store(launch_env, timeout)
    if launch_env.launcher == "srun":
        return _connect_slurm_store(launch_env, timeout)
    return _connect_torchrun_store(launch_env, timeout)


def serve_store(port: int, one_node: bool, timeout: timedelta) -> dist.TCPStore:
    """Host a store on `port`, or on a free port if that is 0. With `one_node`, it listens on loopback only."""
    try:
        # TCPStore's own socket would listen on every interface.
        if one_node:
            listener = socket.create_server((LOOPBACK, port))
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
    except OSError as error:
        raise RuntimeError(f"rank 0 cannot listen on port {port}: set MASTER_PORT to a free one ({error})") from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _connect_tcp_store(host: str, port: int, launch_env: LaunchEnv, timeout: timedelta) -> dist.Store:
    """Host the store on rank 0, and connect to it on the other ranks."""
    if launch_env.rank == 0:
        return serve_store(port, launch_env.one_node, timeout)
    return dist.TCPStore(LOOPBACK if launch_env.one_node else host, port, timeout=timeout)


def _connect_torchrun_store(launch_env: LaunchEnv, timeout: timedelta) -> dist.Store:
    host = _read_string("MASTER_ADDR")
    port = _read_int("MASTER_PORT")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _connect_tcp_store(host, port, launch_env, timeout)
    # torchrun's own store outlives a restart, and so do the keys of the attempt that failed.
    attempt = _read_int("TORCHELASTIC_RESTART_COUNT", default=0)
    return dist.PrefixStore(f"attempt {attempt}", dist.TCPStore(host, port, timeout=timeout))


def _connect_slurm_store(launch_env: LaunchEnv, timeout: timedelta) -> dist.Store:
    job_id = _read_int("SLURM_JOB_ID")
    step_id = _read_int("SLURM_STEP_ID")
    # The tasks cannot communicate yet, so each derives the same port, below Linux's ephemeral range.
    port = _read_int("MASTER_PORT", default=20000 + (job_id * 97 + step_id) % 12000)
    host = os.environ.get("MASTER_ADDR") or get_first_host(_read_string("SLURM_STEP_NODELIST"))
    return dist.PrefixStore(f"step {job_id}.{step_id}", _connect_tcp_store(host, port, launch_env, timeout))


def get_first_host(node_list: str) -> str:
    """Return the first name in a Slurm node list: gpu07 for `gpu[07-09,12],big1`."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.split(",")[0]


def _connect_mpi_store(launch_env: LaunchEnv, timeout: timedelta) -> dist.Store:
    """Host the store on a free port of rank 0, which broadcasts its address over MPI."""
    comm_world = _get_comm_world(launch_env)
    if launch_env.rank != 0:
        host, port = comm_world.bcast(None)
        return dist.TCPStore(host, port, timeout=timeout)
    store = serve_store(0, launch_env.one_node, timeout)
    host = LOOPBACK
    if not launch_env.one_node:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    comm_world.bcast((host, store.port))
    return store


def _get_comm_world(launch_env: LaunchEnv) -> Any:
    """Return MPI_COMM_WORLD. Raises RuntimeError unless mpi4py loads the launcher's own MPI library."""
    launcher = launch_env.launcher
    hint = f"set MPI4PY_LIBMPI to the path of {launcher}'s libmpi, or use the mpirun of distgemm[mpi]"
    try:
        mpi = load_mpi(launcher)
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"{launcher} started this job, but mpi4py cannot load MPI: {hint}") from error
    if mpi.COMM_WORLD.size != launch_env.size:
        raise RuntimeError(
            f"{launcher} started {launch_env.size} ranks, but mpi4py loaded {mpi.get_vendor()[0]}, "
            f"which sees {mpi.COMM_WORLD.size}: {hint}"
        )
    return mpi.COMM_WORLD


def load_mpi(launcher: str | None) -> Any:
    """Return mpi4py's MPI module. Raises ImportError or RuntimeError if it finds no library."""
    if launcher == _OPEN_MPI.launcher:  # mpi4py would prefer the mpich wheel's library, if that is installed
        os.environ.setdefault("MPI4PY_LIBMPI", f"{sys.prefix}/lib/libmpi.so.40{os.pathsep}libmpi.so.40")
    from mpi4py import MPI

    return MPI


def abort_mpi_on_exception() -> None:
    """Abort the job on an uncaught exception. Otherwise the rank would wait for its peers in MPI_Finalize."""
    from mpi4py import MPI

    previous_excepthook = sys.excepthook

    def report_and_abort(*exception_info: Any) -> None:
        previous_excepthook(*exception_info)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(1)  # an abort makes the launcher drop any output that it has not yet forwarded
        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort


def unlink_mpi_memory() -> None:
    """Unlink MPICH's shared memory, which a failed job would leave behind. All ranks have mapped it by now."""
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    for path in re.findall(r" (/dev/shm/mpich_shm_\w+)$", mappings, re.MULTILINE):
        Path(path).unlink(missing_ok=True)
