"""This module creates a group's transports, and tests its peer memory before it is used.

Every decision here is made from values that the ranks have gathered, so all ranks decide alike.
"""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from distgemm.comm.bootstrap import multicast, self_test
from distgemm.comm.bootstrap.multicast import NoMulticast
from distgemm.comm.bootstrap.reasons import NoPeerMemory
from distgemm.comm.health.signature_log import SignatureLog
from distgemm.comm.health.status_table import RankStatusTable
from distgemm.comm.health.watchdog import get_watchdog
from distgemm.comm.shared_file import create_shared_file
from distgemm.comm.transports import workspace as workspaces
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.process_group import ProcessGroupTransport
from distgemm.comm.transports.transport_set import TransportSet
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.hardware import (
    DeviceTopology,
    detect_topology,
    find_gpus_without_nvlink,
    get_link_gbs,
    get_reference_topology,
)
from distgemm.kernels.comm.signal_pad import MAX_RANKS
from distgemm.runtime.target import get_device_uuid, supports_kernels

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class GroupSetup:
    """Holds the finished transports from which a `Group` is built, and what was learned in creating them."""

    rank: int
    world_size: int
    device: torch.device
    topology: DeviceTopology  # what the cost model assumes
    mode: str  # "gpus", "shared" (some ranks share a GPU), "cpu", or a mode of the rank spawner
    process_group_transport: ProcessGroupTransport | None = None
    peer_transport: PeerMemoryTransport | None = None
    status_table: RankStatusTable | None = None
    no_peers: str | None = None  # why there is no `peer_transport`, as text for users
    no_peers_code: NoPeerMemory | None = None
    supports_nvls: bool = False
    no_multicast: NoMulticast | None = None  # why a switch that can reduce is not used for it


class RankInfo(NamedTuple):
    """Holds what a rank tells its peers about itself."""

    node: str
    gpu_uuid: str | None
    topology: DeviceTopology
    supports_kernels: bool
    arena_bytes: int
    rendezvous_count: int
    device_index: int | None
    gpus_without_nvlink: frozenset[str]  # the UUIDs of the node's GPUs that have no NVLink path to this one
    allows_overlap: bool  # the user has set multicast.OVERLAP_VARIABLE
    disables_multicast: bool


class _SetupError(Exception):
    """A step of the setup failed on at least one rank. All ranks raise it."""


def setup_peer_memory(
    process_group: dist.ProcessGroup, device: torch.device, timeout: float, arena_bytes: int | None, reserved_sms: int
) -> GroupSetup:
    """Create the transports of a new group, including peer memory if it is usable. All ranks call it.

    Raises:
        ValueError: `arena_bytes` is out of range, or differs between ranks.
        CommError: a rank does not call it within `timeout` seconds.
    """
    _wait_for_ranks(process_group, device, timeout)
    arena_bytes = arena_bytes or workspaces.DEFAULT_BYTES[device.type]
    rank_infos = _all_gather(process_group, _get_rank_info(device, arena_bytes))
    setup = _setup_process_group(process_group, device, timeout, rank_infos)

    if unsupported := _find_unsupported_reason(rank_infos):
        code, text = unsupported
        return _disable_peer_memory(setup, code, text)
    _check_arena_bytes(rank_infos)

    try:
        workspace = _create_workspace(process_group, setup, rank_infos)
        _run_on_all_ranks(process_group, self_test.send_probes, workspace)
        _run_on_all_ranks(process_group, self_test.check_probes, workspace)
        transport = PeerMemoryTransport(workspace, timeout, reserved_sms, setup.status_table)
        _check_all_reduce(process_group, transport, ["packets", "bulk"], [torch.bfloat16])
    except _SetupError as error:
        text = f"{NoPeerMemory.FAILED_CHECK.value} ({error})"
        _warn_on_rank_zero(setup.rank, f"{text}, so the group uses torch.distributed")
        return _disable_peer_memory(setup, NoPeerMemory.FAILED_CHECK, text)
    setup = replace(setup, peer_transport=transport)

    has_multicast = all(_all_gather(process_group, bool(workspace.multicast_base)))
    if not (has_multicast and setup.topology.supports_nvls):
        return _disable_nvls(setup, _find_no_multicast_reason(setup, rank_infos))
    try:
        _check_all_reduce(process_group, transport, ["switch"], [torch.bfloat16, torch.float16, torch.float32])
    except _SetupError as error:
        _warn_on_rank_zero(setup.rank, f"{NoMulticast.FAILED_CHECK.value}, and is off ({error})")
        return _disable_nvls(setup, NoMulticast.FAILED_CHECK)
    return replace(setup, supports_nvls=True)


def _wait_for_ranks(process_group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
    """Wait until all ranks have arrived. The later steps use torch's collectives, whose errors name no rank."""
    transport = ProcessGroupTransport(process_group, timeout)
    with get_watchdog().watch(TransportSet(device=device, process_group_transport=transport)):
        transport.wait_for_peers()


def _get_rank_info(device: torch.device, arena_bytes: int) -> RankInfo:
    gpu_uuid = get_device_uuid(device)
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return RankInfo(
        node=os.environ.get("DISTGEMM_NODE", f"{socket.gethostname()} {boot_id}"),
        gpu_uuid=gpu_uuid,
        topology=detect_topology(gpu_uuid),
        supports_kernels=supports_kernels(device),
        arena_bytes=arena_bytes,
        rendezvous_count=workspaces.rendezvous_count,
        device_index=device.index,
        gpus_without_nvlink=find_gpus_without_nvlink(gpu_uuid) if gpu_uuid else frozenset(),
        allows_overlap=multicast.is_enabled(multicast.OVERLAP_VARIABLE),
        disables_multicast=multicast.is_enabled(multicast.DISABLE_VARIABLE),
    )


def _setup_process_group(
    process_group: dist.ProcessGroup, device: torch.device, timeout: float, rank_infos: list[RankInfo]
) -> GroupSetup:
    """Return the setup of a group that has only the process-group transport."""
    status_table = None
    signature_log = None
    if len(rank_infos) > 1 and _is_on_one_node(rank_infos):
        status_table = _open_shared_table(process_group, RankStatusTable)
        signature_log = _open_shared_table(process_group, SignatureLog)
    mode = _get_mode(rank_infos)
    return GroupSetup(
        rank=process_group.rank(),
        world_size=process_group.size(),
        device=device,
        topology=_get_topology(mode, rank_infos),
        mode=mode,
        process_group_transport=ProcessGroupTransport(process_group, timeout, status_table, signature_log),
        status_table=status_table,
    )


def _open_shared_table(process_group: dist.ProcessGroup, table_type: Callable[[int, int, int], T]) -> T | None:
    """Open a new file of rank 0 on all ranks, and return `table_type(descriptor, rank, world_size)`.

    Returns None if any rank cannot open it. That is so for ranks in separate containers, which have only timeouts.
    """
    descriptor = None
    with create_shared_file() as local_file:
        shared_file = _all_gather(process_group, local_file)[0]
        with suppress(OSError):
            descriptor = os.open(shared_file.path, os.O_RDWR)
        _all_gather(process_group, None)  # a barrier: rank 0 must keep the file open until all have opened it
    table = None
    if descriptor is not None:  # only now, since closing the creator's descriptor releases the process's locks
        with suppress(OSError):
            table = table_type(descriptor, process_group.rank(), process_group.size())
    return table if all(_all_gather(process_group, table is not None)) else None


def _get_mode(rank_infos: list[RankInfo]) -> str:
    gpu_uuids = {info.gpu_uuid for info in rank_infos}
    if gpu_uuids == {None}:
        return "cpu"
    return "gpus" if len(gpu_uuids) == len(rank_infos) else "shared"


def _get_topology(mode: str, rank_infos: list[RankInfo]) -> DeviceTopology:
    """Return the topology for the cost model. Ranks that lack GPUs of their own use that of a reference node."""
    topology = rank_infos[0].topology
    if mode != "gpus":
        return get_reference_topology(topology)
    if _find_pair_without_nvlink(rank_infos):
        return DeviceTopology(topology.name, topology.gpu_spec)  # without its NVLink
    return topology


def _is_on_one_node(rank_infos: list[RankInfo]) -> bool:
    return len({info.node for info in rank_infos}) == 1


def _find_pair_without_nvlink(rank_infos: list[RankInfo]) -> tuple[int, int] | None:
    """Return the first two ranks whose GPUs have no NVLink path between them, according to NVML."""
    rank_by_uuid = {info.gpu_uuid: rank for rank, info in enumerate(rank_infos)}
    for rank, info in enumerate(rank_infos):
        unreachable_peers = [rank_by_uuid[uuid] for uuid in info.gpus_without_nvlink if uuid in rank_by_uuid]
        if unreachable_peers:
            return rank, min(unreachable_peers)
    return None


def _find_unsupported_reason(rank_infos: list[RankInfo]) -> tuple[NoPeerMemory, str] | None:
    """Return the code and the text of the reason why these ranks cannot have peer memory, or None if they can."""
    world_size = len(rank_infos)
    is_on_one_gpu = len({info.gpu_uuid for info in rank_infos}) == 1
    if world_size == 1:
        code = NoPeerMemory.SINGLE_RANK
    elif not all(info.supports_kernels for info in rank_infos):
        code = NoPeerMemory.UNSUPPORTED_GPU
    elif not _is_on_one_node(rank_infos) or world_size > MAX_RANKS:
        code = NoPeerMemory.MULTI_NODE
    elif not is_on_one_gpu and not all(info.topology.get_nvlink_gbs(world_size) for info in rank_infos):
        code = NoPeerMemory.NO_NVLINK
    elif pair := _find_pair_without_nvlink(rank_infos):
        return NoPeerMemory.NO_NVLINK, f"NVLink does not join the GPUs of ranks {pair[0]} and {pair[1]}"
    else:
        return None
    return code, code.value


def _check_arena_bytes(rank_infos: list[RankInfo]) -> None:
    sizes = [info.arena_bytes for info in rank_infos]
    if len(set(sizes)) > 1:
        raise ValueError(f"Group: all ranks must pass the same arena_bytes, but they passed {sizes}")
    workspaces.check_arena_bytes(sizes[0], len(rank_infos))


def _create_workspace(
    process_group: dist.ProcessGroup, setup: GroupSetup, rank_infos: list[RankInfo]
) -> SymmetricWorkspace:
    """Allocate this rank's workspace and map its peers'. Raises _SetupError if any rank cannot."""
    if len({info.rendezvous_count for info in rank_infos}) > 1:
        raise _SetupError("some ranks have made more groups than others: make the wider groups first")
    arena_bytes = rank_infos[0].arena_bytes
    link_gbs = get_link_gbs(setup.topology, setup.world_size)
    # This must be the same on all ranks: one that tried to create a multicast object would wait for the others.
    needs_overlap = _find_overlap_reason(rank_infos) is not None
    with create_shared_file() as file:
        memory = _run_on_all_ranks(process_group, workspaces.allocate_shared_memory, arena_bytes, setup.device, file)
        files = _all_gather(process_group, file)
        with multicast.allow_overlapping_devices() if needs_overlap else nullcontext():
            return _run_on_all_ranks(process_group, workspaces.map_peer_memory, memory, files, process_group, link_gbs)


def _check_all_reduce(
    process_group: dist.ProcessGroup, transport: PeerMemoryTransport, algorithms: list[str], dtypes: list[torch.dtype]
) -> None:
    """Run the self-test of these algorithms under the watchdog, since its kernels wait for the peers."""
    transports = TransportSet(device=transport.device, peer_transport=transport, status_table=transport.status_table)
    with get_watchdog().watch(transports):
        try:
            _run_on_all_ranks(process_group, self_test.check_all_reduce, transport, algorithms, dtypes)
        except _SetupError:  # the group continues without these algorithms
            raise
        except BaseException as error:  # such as Ctrl-C: there will be no group to tell the peers
            transports.abandon(error)
            raise


def _find_overlap_reason(rank_infos: list[RankInfo]) -> NoMulticast | None:
    """Return why the rendezvous must allow overlapping devices, or None if it need not."""
    if rank_infos[0].gpu_uuid is None:
        return None
    if len({info.gpu_uuid for info in rank_infos}) < len(rank_infos):
        return NoMulticast.SHARED_GPU
    if len({info.device_index for info in rank_infos}) < len(rank_infos):
        return NoMulticast.EQUAL_INDICES
    if any(info.allows_overlap for info in rank_infos):
        return NoMulticast.OVERLAP_ALLOWED
    return None


def _find_no_multicast_reason(setup: GroupSetup, rank_infos: list[RankInfo]) -> NoMulticast | None:
    """Return why the rendezvous gave no multicast address, or None if the switch could not have used one."""
    if setup.mode == "cpu" or not setup.topology.supports_nvls:
        return None
    if overlap_reason := _find_overlap_reason(rank_infos):
        return overlap_reason
    is_disabled = any(info.disables_multicast for info in rank_infos)
    return NoMulticast.DISABLED if is_disabled else NoMulticast.UNAVAILABLE


def _disable_peer_memory(setup: GroupSetup, code: NoPeerMemory, text: str) -> GroupSetup:
    logger.debug("rank %d of %d has no peer memory (%s): %s", setup.rank, setup.world_size, code.name, text)
    return replace(setup, no_peers=text, no_peers_code=code)


def _disable_nvls(setup: GroupSetup, code: NoMulticast | None) -> GroupSetup:
    if code is not None:
        logger.debug("rank %d of %d has no NVLS (%s): %s", setup.rank, setup.world_size, code.name, code.value)
    return replace(setup, no_multicast=code)


def _warn_on_rank_zero(rank: int, message: str) -> None:
    if rank == 0:
        warnings.warn(message, stacklevel=4)  # at the caller of `Group`


def _all_gather(process_group: dist.ProcessGroup, value: T) -> list[T]:
    values = [value] * process_group.size()
    dist.all_gather_object(values, value, process_group)
    return values


def _run_on_all_ranks(process_group: dist.ProcessGroup, step: Callable[..., T], *args: object) -> T:
    """Return `step(*args)` once all ranks have run it. If it fails on any rank, all raise _SetupError."""
    failure = None
    try:
        result = step(*args)
    except (RuntimeError, OSError) as error:
        failure = str(error).partition("\n")[0]
    for rank, rank_failure in enumerate(_all_gather(process_group, failure)):
        if rank_failure is not None:
            raise _SetupError(f"rank {rank}: {rank_failure}")
    return result
