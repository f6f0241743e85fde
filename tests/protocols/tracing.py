"""This module runs real operations on meta tensors, to record what each rank launches."""

from functools import cache

import torch

from distgemm.comm.group import Group
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.hardware import DeviceTopology
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.runtime.target import Target

SLOT_BYTES = 2**17  # the bytes of each rank's slot in the receive buffer


class RecordingTransport(PeerMemoryTransport):
    """Records the launches of each builder, and runs none of them."""

    def __init__(self, rank, world_size, arch):
        memory = torch.empty(get_recv_offset(world_size) + world_size * SLOT_BYTES, dtype=torch.uint8, device="meta")
        peer_bases = tuple(2**40 + peer * 2**30 for peer in range(world_size))
        workspace = SymmetricWorkspace(memory=memory, peer_bases=peer_bases, rank=rank, multicast_base=2**41)
        super().__init__(workspace, timeout=1)
        self.target = Target(arch, 132)
        self.launch_lists = []

    def run(self, builder, *args, participants=None):
        outputs, launches = builder(self.target, self.workspace, *args)
        self.launch_lists.append([launch for launch in launches if launch])
        return outputs


@cache
def trace_operation(operation, rank, world_size, arch):
    """Return a list of launches for each builder that `operation(group)` runs."""
    transport = RecordingTransport(rank, world_size, arch)
    operation(Group.from_transport(transport, DeviceTopology.from_name("h100"), "sliced", supports_nvls=True))
    return transport.launch_lists
