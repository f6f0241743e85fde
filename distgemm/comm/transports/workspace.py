"""This module allocates and maps a rank's workspace: symmetric memory that its peers can write.

`kernels/comm/signal_pad.py` defines its layout. Users set its size with `arena_bytes`.
"""

import ctypes
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distgemm.comm.shared_file import SharedFile
from distgemm.compat.symmetric_memory import allocate_symmetric_memory, rendezvous
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES, MAX_RECV_BYTES, DeviceComm, get_recv_offset

DEFAULT_BYTES = {"cuda": 512 * 2**20, "cpu": 16 * 2**20}

# The number of times that this process has called torch's rendezvous. That numbers its messages with one counter for
# all groups, so it hangs among ranks whose counts differ.
rendezvous_count = 0


@dataclass(eq=False)
class SymmetricWorkspace:
    """Holds one rank's workspace and the addresses of its peers' workspaces."""

    memory: Tensor  # uint8
    peer_bases: tuple[int, ...]  # the address of every rank's workspace in this process, including this rank's
    rank: int
    multicast_base: int = 0  # the NVLS multicast address of all the workspaces, or 0
    mappings: Any = None  # keeps the peers' memory mapped
    link_gbs: float = math.inf  # the bandwidth at which this rank can send, in GB/s
    status: Tensor = field(init=False)  # the timeouts and the error word, in pinned host memory

    def __post_init__(self) -> None:
        word_count = 2 + 2 * self.world_size
        self.status = torch.zeros(word_count, dtype=torch.int64, device="cpu", pin_memory=self.memory.is_cuda)

    @property
    def world_size(self) -> int:
        return len(self.peer_bases)

    @property
    def recv_buffer(self) -> Tensor:
        """The receive buffer, as a uint8 view."""
        return self.memory[get_recv_offset(len(self.peer_bases)) :]

    @property
    def slot_bytes(self) -> int:
        """The size of each rank's slot when the receive buffer is divided equally, in whole chunks."""
        chunks_per_slot = len(self.recv_buffer) // (len(self.peer_bases) * CHUNK_BYTES.value)
        return chunks_per_slot * CHUNK_BYTES.value

    def make_device_comm(self, signature: int) -> DeviceComm:
        """Return the kernel argument for the operation with this signature."""
        return DeviceComm(
            peer_bases=self.peer_bases,
            local_base=self.peer_bases[self.rank],
            recv_offset=get_recv_offset(self.world_size),
            status=self.status.data_ptr(),
            rank=self.rank,
            signature=signature,
        )


def check_arena_bytes(arena_bytes: int, world_size: int) -> None:
    """Raise ValueError unless a workspace of this size holds one chunk from each rank, and has flags for all."""
    min_bytes = get_recv_offset(world_size) + world_size * CHUNK_BYTES.value
    if not min_bytes <= arena_bytes <= MAX_RECV_BYTES:
        raise ValueError(
            f"Group: arena_bytes={arena_bytes} must be from {min_bytes} to {MAX_RECV_BYTES} for world_size={world_size}"
        )


def allocate_local_memory(nbytes: int, device: torch.device) -> Tensor:
    """Allocate a workspace's zeroed memory, for ranks that share a process."""
    return torch.zeros(nbytes, dtype=torch.uint8, device=device)


def allocate_shared_memory(nbytes: int, device: torch.device, file: SharedFile) -> Tensor:
    """Allocate a workspace's zeroed memory so that other processes can map it. On CPUs, `file` backs it."""
    if device.type != "cuda":
        return _map_file(file, nbytes)
    memory = allocate_symmetric_memory(nbytes, device).zero_()
    torch.cuda.current_stream(device).synchronize()  # it must be zero before any peer learns its address
    return memory


def map_peer_memory(
    memory: Tensor, files: list[SharedFile], process_group: dist.ProcessGroup, link_gbs: float
) -> SymmetricWorkspace:
    """Map every rank's memory. All ranks call it, with the files that they passed to `allocate_shared_memory`."""
    global rendezvous_count
    rank = process_group.rank()
    if not memory.is_cuda:
        mappings = [_map_file(file, len(memory)) for file in files]
        peer_bases = tuple(mapping.data_ptr() for mapping in mappings)
        return SymmetricWorkspace(
            memory=mappings[rank], peer_bases=peer_bases, rank=rank, mappings=mappings, link_gbs=link_gbs
        )
    rendezvous_count += 1
    handle = rendezvous(memory, process_group)
    workspace = SymmetricWorkspace(
        memory=memory,
        peer_bases=tuple(handle.buffer_ptrs),
        rank=rank,
        multicast_base=handle.multicast_ptr,
        mappings=handle,
        link_gbs=link_gbs,
    )
    weakref.finalize(workspace, _release_symmetric_memory, memory, handle)
    return workspace


def _map_file(file: SharedFile, nbytes: int) -> Tensor:
    return torch.from_file(file.path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")


def _release_symmetric_memory(memory: Tensor, handle: Any) -> None:
    """Let the memory and its handle be freed, or leak them after a trap, when freeing would abort the process."""
    try:
        torch.cuda.synchronize(memory.device)
    except RuntimeError:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((memory, handle)))
