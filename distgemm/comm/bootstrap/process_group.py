"""This module selects this process's device and creates torch's default process group, under any launcher."""

import atexit
import os
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from distgemm.comm.bootstrap.launchers import (
    LaunchEnv,
    abort_mpi_on_exception,
    connect_store,
    read_launch_env,
    unlink_mpi_memory,
)
from distgemm.comm.signature import CommError
from distgemm.runtime.target import get_device_uuid

# torch's timeout is longer than distgemm's by this much, since torch's error does not name the late rank.
TORCH_TIMEOUT_MARGIN = timedelta(seconds=10)
_SELECTED = "selected"  # published in place of a UUID by a rank whose GPU the program has selected

# torch cannot tell `set_device(0)` from no call at all, so this records distgemm's own last call.
_assigned_device: torch.device | None = None


def is_launched() -> bool:
    """Return whether torchrun, mpirun or srun started this process."""
    return read_launch_env().launcher is not None


def init_process_group(timeout: float) -> torch.device:
    """Select this rank's device and join the default process group. A group that the caller created is kept."""
    if dist.group.WORLD is not None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        return _select_device(resolve_gpu(dist.group.WORLD, timeout).index)
    launch_env = read_launch_env()
    store_timeout = timedelta(seconds=timeout)
    try:
        return join_process_group(launch_env, connect_store(launch_env, store_timeout), store_timeout)
    finally:
        # This comes last, because torch's init_process_group wraps the previous excepthook in one that buffers stderr.
        if launch_env.uses_mpi:
            abort_mpi_on_exception()
            unlink_mpi_memory()


def join_process_group(launch_env: LaunchEnv, store: dist.Store, timeout: timedelta) -> torch.device:
    """Select the device and create the default process group, for ranks that already share a store."""
    rank = launch_env.rank
    world_size = launch_env.size
    device = _select_device(launch_env.local_rank)
    if launch_env.one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    uuids = _gather_from_store(store, "distgemm/gpu", get_device_uuid(device) or "none", rank, world_size, timeout)
    if device.type == "cuda" and len(set(uuids)) < world_size:
        # NCCL rejects two ranks on one GPU unless they appear to be on separate hosts, which then use sockets.
        os.environ.update(NCCL_HOSTID=f"distgemm-rank-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("default_pg", store),
        rank=rank,
        world_size=world_size,
        timeout=timeout + TORCH_TIMEOUT_MARGIN,
    )
    # gloo's threads release a collective's tensors just after it ends, and abort the process if Python has begun to
    # shut down by then. Destroying the group would wait for them, but also for NCCL's peers, which may be hung.
    atexit.register(time.sleep, 0.2)
    return device


def resolve_device(process_group: dist.ProcessGroup, device: torch.device | str | None, timeout: float) -> torch.device:
    """Return this rank's device in a group. The default is its GPU if the process group has NCCL, else the CPU."""
    if device is None:
        has_nccl = torch.cuda.is_available() and "nccl" in dist.get_backend_config(process_group)
        device = "cuda" if has_nccl else "cpu"
    device = torch.device(device)
    return resolve_gpu(process_group, timeout, device.index) if device.type == "cuda" else device


def resolve_gpu(process_group: dist.ProcessGroup, timeout: float, index: int | None = None) -> torch.device:
    """Return this rank's GPU in a process group that the caller created. All of the group's ranks call it.

    It is GPU `index`, else the group's `device_id`, else the current device. If the program has selected no device,
    the local rank's GPU becomes the current one.
    """
    if index is None and process_group.bound_device_id:
        index = process_group.bound_device_id.index
    was_initialized = torch.cuda.is_initialized()
    current_device = torch.device("cuda", torch.cuda.current_device() if was_initialized else 0)
    if index is None and current_device.index != 0 and current_device != _assigned_device:
        index = current_device.index

    # A rank on cuda:0 may have selected it or not, which only the other ranks' devices show. They are compared through
    # the store, since NCCL fails between ranks on one GPU.
    store = process_group.get_group_store()
    rank = process_group.rank()
    call_count = store.add(f"distgemm/device calls/{rank}", 1)
    prefix = f"distgemm/device/{call_count}"
    if index is not None:
        store.set(f"{prefix}/{rank}", _SELECTED)
        return torch.device("cuda", index)
    uuid = str(get_device_uuid(current_device))
    if current_device == _assigned_device:
        store.set(f"{prefix}/{rank}", uuid)
        return current_device
    values = _gather_from_store(store, prefix, uuid, rank, process_group.size(), timedelta(seconds=timeout))
    if was_initialized and (_SELECTED in values or values.count(uuid) == 1):
        return current_device
    return _select_device(_get_local_rank())


def _get_local_rank() -> int:
    """Return the launcher's local rank, else the global rank, as for processes from `torch.multiprocessing.spawn`."""
    with suppress(RuntimeError):  # the caller's process group needs no supported launcher
        launch_env = read_launch_env()
        if launch_env.launcher:
            return launch_env.local_rank
    return dist.get_rank()


def _select_device(local_rank: int) -> torch.device:
    """Make the local rank's GPU the current device, and return it. Without a GPU, return the CPU."""
    global _assigned_device
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    _assigned_device = device
    return device


def _gather_from_store(
    store: dist.Store, prefix: str, value: str, rank: int, world_size: int, timeout: timedelta
) -> list[str]:
    """Return every rank's `value`. This polls, since the store's own wait would name no rank and block Ctrl-C."""
    keys = [f"{prefix}/{peer}" for peer in range(world_size)]
    deadline = time.monotonic() + timeout.total_seconds()
    store.set(keys[rank], value)
    poll_interval = 0.001
    while not store.check(keys):
        if time.monotonic() > deadline:
            missing_ranks = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if missing_ranks:
                raise CommError(
                    f"rank {rank} timed out waiting for ranks {missing_ranks} in init, "
                    f"after timeout={timeout.total_seconds():g} s"
                )
        poll_interval = min(1.2 * poll_interval, 0.5)
        time.sleep(poll_interval)
    return [encoded_value.decode() for encoded_value in store.multi_get(keys)]
