"""This module simulates a node's links on one GPU (mode "scale").

One real rank runs on an eighth of the GPU. Its peers are simulated, and their workspaces lie in host memory, across
PCIe. What the rank sends to the peer at ring distance d returns as the data of the peer at distance -d. Kernels in
another green context copy each chunk or row back once it has arrived, which is a little later than a real peer's data
would arrive. So the peers appear to hold the rank's own weights. Shards must be equal, and calls must be eager.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver as cu

from distgemm.comm.group import Group
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import SymmetricWorkspace, allocate_local_memory
from distgemm.hardware import get_link_gbs
from distgemm.int_math import cdiv
from distgemm.kernels.comm import bulk, low_latency
from distgemm.kernels.comm.moe_all_to_all import CombineSender, DispatchSender, RoutingSender, barrier_kernel
from distgemm.kernels.comm.signal_pad import LL_BUFFER_OFFSET, DeviceComm
from distgemm.runtime.driver import call_driver
from distgemm.runtime.launch import KernelLaunch, LaunchBuilder
from distgemm.spawn.green_contexts import create_slice_streams, get_sliced_topology
from distgemm.spawn.simulated_peer_kernels import (
    SLOTS_PER_CTA,
    answer_handshake_kernel,
    loopback_chunks_kernel,
    loopback_routing_kernel,
    loopback_rows_kernel,
)

SCALE = 8  # the rank has 1 / SCALE of the GPU's SMs, and of its link's bandwidth
WORKSPACE_BYTES = 2**28
NUM_LOOPBACK_CTAS = 32


class LoopbackTransport(PeerMemoryTransport):
    """Adds the simulated peers' kernels, on `peer_stream`, to the launches of each operation."""

    def __init__(self, workspace: SymmetricWorkspace, timeout: float, peer_stream: torch.cuda.Stream) -> None:
        super().__init__(workspace, timeout)
        self._peer_stream = peer_stream
        self._counters = torch.zeros(2, dtype=torch.int64, device=self.device)
        self._wrapped_builders: dict[LaunchBuilder, LaunchBuilder] = {}  # launch plans are cached by their builder

    def run(self, builder: LaunchBuilder, *args: Any, participants: Sequence[int] | None = None) -> Any:
        if participants is not None:
            raise ValueError("mode='scale' does not support send or recv")
        wrapped_builder = self._wrapped_builders.setdefault(builder, partial(self._build_with_peers, builder))
        return super().run(wrapped_builder, *args)

    def _build_with_peers(self, builder: LaunchBuilder, *args: Any) -> tuple[Any, Sequence[Any]]:
        outputs, launches = builder(*args)
        if any(launch.kernel is low_latency.ll_collective_kernel for launch in launches):
            raise ValueError("mode='scale' does not support path='packets': use path='bulk', or a larger message")
        is_moe = any(launch.kernel is barrier_kernel for launch in launches)
        peer_launches = self._build_moe_loopback(launches) if is_moe else self._build_bulk_loopback(launches)
        return outputs, [*launches, *peer_launches]

    def _build_bulk_loopback(self, launches: Sequence[KernelLaunch]) -> list[KernelLaunch]:
        """Return the peers' launches for each round of the bulk protocol."""
        handshakes = [launch for launch in launches if launch.kernel is bulk.handshake_kernel]
        send_recvs = [launch for launch in launches if launch.kernel is bulk.send_recv_kernel]
        peer_launches = []
        for handshake, send_recv in zip(handshakes, send_recvs, strict=True):
            recv_slices = handshake.args[1]
            comm, sender = send_recv.args[:2]
            peer_launches += [
                self._make_peer_launch(answer_handshake_kernel, 1, comm, recv_slices.starts, sender.size_checks),
                self._make_peer_launch(loopback_chunks_kernel, NUM_LOOPBACK_CTAS, comm, recv_slices, sender),
            ]
        return peer_launches

    def _build_moe_loopback(self, launches: Sequence[KernelLaunch]) -> list[KernelLaunch]:
        """Return the peers' launches for the barriers and the senders of the MoE protocol."""
        peer_launches = []
        for launch in launches:
            if launch.kernel is barrier_kernel:
                comm = launch.args[0]
                zeros = (0,) * len(comm.peer_bases)
                peer_launches.append(self._make_peer_launch(answer_handshake_kernel, 1, comm, zeros, zeros))
            elif launch.kernel is bulk.send_recv_kernel:
                comm, sender = launch.args[:2]
                if isinstance(sender, RoutingSender):
                    peer_launches.append(self._make_routing_loopback(comm, sender))
                elif isinstance(sender, DispatchSender | CombineSender):
                    peer_launches.append(self._make_rows_loopback(comm, sender))
        return peer_launches

    def _make_routing_loopback(self, comm: DeviceComm, sender: RoutingSender) -> KernelLaunch:
        if sender.rows:
            raise ValueError("mode='scale' does not support moe's low-latency mode: pass a larger max_tokens")
        self._top_k = sender.top_k  # for the dispatch and the combine that follow
        num_remote_slots = (len(comm.peer_bases) - 1) * sender.slots.capacity
        return self._make_peer_launch(loopback_routing_kernel, num_remote_slots // sender.slots_per_flag, comm, sender)

    def _make_rows_loopback(self, comm: DeviceComm, sender: DispatchSender | CombineSender) -> KernelLaunch:
        num_remote_slots = (len(comm.peer_bases) - 1) * sender.slots.capacity
        num_ctas = max(cdiv(num_remote_slots, SLOTS_PER_CTA.value), NUM_LOOPBACK_CTAS)
        is_combine = isinstance(sender, CombineSender)
        return self._make_peer_launch(loopback_rows_kernel, num_ctas, comm, sender.slots, self._top_k, is_combine)

    def _make_peer_launch(self, kernel: Any, num_ctas: int, *args: Any) -> KernelLaunch:
        return KernelLaunch(
            kernel=kernel,
            grid=num_ctas,
            args=(*args, self._counters),
            launch_pdl=False,
            stream=self._peer_stream.cuda_stream,
        )


def _allocate_peer_workspace(device_index: int) -> int:
    """Allocate a simulated peer's workspace for the lifetime of the process, and return its address.

    Its buffers lie in host memory. Its signal pad stays on the GPU: a real peer polls its own memory, and polls across
    the link would delay the rank's release stores.
    """
    signal_pad_bytes = LL_BUFFER_OFFSET.value
    on_device = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    on_host = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    numa_attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
    numa_node = max(call_driver(cu.cuDeviceGetAttribute, numa_attribute, device_index), 0)

    base = int(call_driver(cu.cuMemAddressReserve, WORKSPACE_BYTES, 0, 0, 0))
    _map_new_memory(base, signal_pad_bytes, on_device, device_index)
    _map_new_memory(base + signal_pad_bytes, WORKSPACE_BYTES - signal_pad_bytes, on_host, numa_node)

    access = cu.CUmemAccessDesc()
    access.location.type = on_device
    access.location.id = device_index
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call_driver(cu.cuMemSetAccess, base, WORKSPACE_BYTES, [access], 1)
    call_driver(cu.cuMemsetD8, base, 0, signal_pad_bytes)
    return base


def _map_new_memory(address: int, nbytes: int, location_type: Any, location_id: int) -> None:
    """Allocate physical memory on a device or a NUMA node, and map it at a reserved address."""
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = location_type
    properties.location.id = location_id
    handle = call_driver(cu.cuMemCreate, nbytes, properties, 0)
    call_driver(cu.cuMemMap, address, nbytes, 0, handle, 0)


class LinkSimulator:
    """Owns the thread, the stream and the group of the one real rank, which is rank 0."""

    def __init__(self, world_size: int, timeout: float) -> None:
        self._stream, peer_stream = create_slice_streams(2, SCALE)
        memory = allocate_local_memory(WORKSPACE_BYTES, self._stream.device)
        remote_bases = [_allocate_peer_workspace(memory.device.index) for _ in range(world_size - 1)]
        topology = get_sliced_topology()
        workspace = SymmetricWorkspace(
            memory=memory,
            peer_bases=(memory.data_ptr(), *remote_bases),
            rank=0,
            link_gbs=get_link_gbs(topology, world_size) / SCALE,
        )
        self._group = Group.from_transport(LoopbackTransport(workspace, timeout, peer_stream), topology, "scale")
        self._group.path = "bulk"
        torch.cuda.synchronize()
        self._thread = ThreadPoolExecutor(1)

    def run(self, fn: Callable[[Group], Any]) -> list[Future[Any]]:
        """Start `fn(group)` on the real rank, and return its future."""
        return [self._thread.submit(self._run_rank, fn)]

    def _run_rank(self, fn: Callable[[Group], Any]) -> Any:
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            return fn(self._group)

    def close(self) -> None:
        self._thread.shutdown()
        self._group.close()
