"""A group releases its descriptors, threads and memory, and exposes nothing outside its node."""

import os
import socket
import stat
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from cuda.bindings import driver as cu

import distgemm as dg
from distgemm.comm.shared_file import SharedFile, create_shared_file

from ..marks import PROCESSES

two_processes = pytest.mark.ranks(2, modes=PROCESSES, interpret="both")


class ResourceUsage(NamedTuple):
    counts: dict[str, int]  # these must not change at all
    host_bytes: int
    device_bytes: int


def list_descriptors():
    """Return the target of each open file descriptor, except the one that lists them."""
    targets = {int(link.name): os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    return {descriptor: path for descriptor, path in targets.items() if os.path.exists(f"/proc/self/fd/{descriptor}")}


def measure_resources(group):
    mappings = Path("/proc/self/maps").read_text()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = {
        "descriptors": len(list_descriptors()),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": mappings.count("memfd:distgemm"),
    }
    if group.device.type == "cuda":
        counts["pinned bytes"] = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    return ResourceUsage(
        counts=counts,
        host_bytes=resident_pages * os.sysconf("SC_PAGE_SIZE"),
        device_bytes=torch.cuda.memory_allocated(),
    )


def is_mapped(address):
    retain_status, handle = cu.cuMemRetainAllocationHandle(address)
    if retain_status != cu.CUresult.CUDA_SUCCESS:
        return False
    return cu.cuMemRelease(handle)[0] == cu.CUresult.CUDA_SUCCESS


@two_processes
def test_closed_groups_leak_no_resources(group):
    closed_groups = []

    def create_and_close_groups(group_count):
        for _ in range(group_count):
            with dg.Group(group.process_group, path="peer") as new_group:
                assert (new_group.peer_transport is None) == (group.peer_transport is None)
                assert dg.all_reduce(torch.ones((), device=group.device), new_group) == 2
                peer_bases = new_group.peer_transport.workspace.peer_bases if group.device.type == "cuda" else ()
                assert all(map(is_mapped, peer_bases))
            assert not any(map(is_mapped, peer_bases))
            closed_groups.append(new_group)

    is_interpreted = group.peer_transport and group.device.type == "cpu"
    create_and_close_groups(1)
    before = measure_resources(group)
    create_and_close_groups(2 if is_interpreted else 100)
    after = measure_resources(group)
    assert after.counts == before.counts
    assert after.host_bytes - before.host_bytes < 8 * 2**20
    # torch never frees the two address tables of a rendezvous.
    assert after.device_bytes - before.device_bytes <= 100 * 1024
    with pytest.raises(RuntimeError, match="this group is closed"):
        dg.barrier(closed_groups[0])


@two_processes
def test_every_backend_listens_on_loopback_only(group):
    with group.using("nccl"):
        dg.barrier(group)
    hosts = set()
    socket_descriptors = [descriptor for descriptor, path in list_descriptors().items() if "socket:" in path]
    for descriptor in socket_descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as sock:
            if sock.family != socket.AF_UNIX and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                hosts.add(sock.getsockname()[0])
    assert hosts
    assert hosts <= {"127.0.0.1", "::1"}


@two_processes
def test_shared_memory_has_no_name_that_could_outlive_the_job(group):
    with group.using("nccl"):
        dg.barrier(group)
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    shared_mapping_paths = [fields[-1] for fields in mappings if fields[1].endswith("s")]
    paths = [*list_descriptors().values(), *shared_mapping_paths]
    shared_memory_paths = [path for path in paths if "distgemm" in Path(path).name or path.startswith("/dev/shm/")]
    assert shared_memory_paths
    assert [path for path in shared_memory_paths if not path.endswith("(deleted)")] == []


def test_shared_memory_is_private_and_is_not_mistaken_for_another_file():
    with create_shared_file() as file, create_shared_file() as other_file:
        assert stat.S_IMODE(os.stat(file.path).st_mode) == 0o600
        with pytest.raises(FileNotFoundError, match="not a peer's memory"):
            _ = SharedFile(link=other_file.link, inode=file.inode).path
