"""These kernels simulate the peers of rank 0 in mode "scale", by copying what it sends back into its workspace.

They all take `counters`, an int64 [2] tensor that holds the simulated peers' sequence number and rank 0's epoch.
"""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.bulk import PushSender, RankSlices, copy_chunk, count_chunks, locate_chunk
from distgemm.kernels.comm.moe_all_to_all import RoutingSender, TokenBufferLayout
from distgemm.kernels.comm.signal_pad import (
    CHUNK_FLAG_OFFSET,
    DeviceComm,
    as_pointer,
    get_handshake_address,
    increment_counter,
    next_power_of_2,
    select_from_tuple,
    write_handshake,
)

SLOTS_PER_CTA = tl.constexpr(64)  # the token slots whose flags one CTA polls


@triton.jit
def answer_handshake_kernel(
    comm: DeviceComm, dst_offsets: tl.tuple, size_checks: tl.tuple, counters: tl.tensor
) -> None:
    """Wait for rank 0's handshake message, answer it for every peer, and store its epoch in `counters`."""
    world_size: tl.constexpr = len(comm.peer_bases)
    sequence = increment_counter(counters)
    address = get_handshake_address(comm.peer_bases[1], 0, sequence)
    address += ptx.wait_flags((address, 4, 8, 0, 0), sequence, 0xFF, comm.status, comm.signature, (0, 0))
    epoch = tl.load(as_pointer(address + 8, tl.int64), volatile=True) >> 8
    for peer in range(1, world_size):
        dst_offset = select_from_tuple(dst_offsets, world_size - peer)
        words = (comm.signature, epoch, dst_offset, select_from_tuple(size_checks, peer))
        write_handshake(get_handshake_address(comm.local_base, peer, sequence), sequence, words, True, "relaxed")
    tl.store(counters + 1, epoch)


@triton.jit
def loopback_chunks_kernel(comm: DeviceComm, recv_slices: RankSlices, sender: PushSender, counters: tl.tensor) -> None:
    """Copy each chunk back as soon as it has arrived. The first three arguments are those of rank 0's kernels."""
    world_size: tl.constexpr = len(comm.peer_bases)
    cta = tl.program_id(0)
    num_ctas = tl.num_programs(0)
    epoch = tl.load(counters + 1)
    for peer_offset in range(1, world_size):
        # What rank 0 sends to `peer` returns as the data of rank world_size - peer.
        peer = peer_offset * sender.stride % world_size
        peer_base = comm.get_peer_base(comm, peer)
        dst_offset = select_from_tuple(recv_slices.starts, world_size - peer)
        nbytes = select_from_tuple(recv_slices.sizes, world_size - peer)
        num_chunks = count_chunks(dst_offset, nbytes)
        for chunk in range(cta, num_chunks, num_ctas):
            start, chunk_bytes, flag_index = locate_chunk(dst_offset, nbytes, chunk)
            peer_flag = peer_base + CHUNK_FLAG_OFFSET + 8 * flag_index
            start += ptx.wait_flags((peer_flag, 1, 8, 0, 0), epoch, -1, comm.status, comm.signature, (0, 0))
            offset = comm.recv_offset + dst_offset + start
            copy_chunk(comm.local_base + offset, peer_base + offset, chunk_bytes, sender.align)
            local_flag = comm.local_base + CHUNK_FLAG_OFFSET + 8 * (flag_index + world_size - peer)
            ptx.store_flag_release(local_flag, epoch, "gpu")
        cta = (cta + num_ctas - num_chunks % num_ctas) % num_ctas


@triton.jit
def loopback_routing_kernel(comm: DeviceComm, sender: RoutingSender, counters: tl.tensor) -> None:
    """Copy MoE routing metadata back to the same token slots. Each CTA copies one batch of tokens."""
    world_size: tl.constexpr = len(comm.peer_bases)
    capacity = sender.slots.capacity
    epoch = tl.load(counters + 1)

    # Wait for the batch. The first `capacity` slots hold rank 0's own tokens.
    batch = capacity // sender.slots_per_flag + tl.program_id(0)
    peer_base = comm.get_peer_base(comm, batch * sender.slots_per_flag // capacity)
    flag_offset = CHUNK_FLAG_OFFSET + 8 * (world_size * capacity + batch)
    peer_base += ptx.wait_flags((peer_base + flag_offset, 1, 8, 0, 0), epoch, -1, comm.status, comm.signature, (0, 0))

    # Copy its top-k ids and weights, then release its flag.
    offsets = tl.arange(0, sender.slots_per_flag * next_power_of_2(sender.top_k))
    indices = batch * sender.slots_per_flag * sender.top_k + offsets
    mask = offsets < sender.slots_per_flag * sender.top_k
    ids = tl.load(as_pointer(peer_base + sender.slots.byte_offsets[0], tl.int32) + indices, mask, cache_modifier=".cg")
    weights = tl.load(
        as_pointer(peer_base + sender.slots.byte_offsets[1], tl.int32) + indices, mask, cache_modifier=".cg"
    )
    tl.store(as_pointer(comm.local_base + sender.slots.byte_offsets[0], tl.int32) + indices, ids, mask)
    tl.store(as_pointer(comm.local_base + sender.slots.byte_offsets[1], tl.int32) + indices, weights, mask)
    ptx.store_flag_release(comm.local_base + flag_offset, epoch, "gpu")


@triton.jit
def _get_slot_destination(
    layout: TokenBufferLayout, slot: tl.tensor, world_size: tl.constexpr, is_combine: tl.constexpr
) -> tl.tensor:
    """Return the peer to which rank 0 sends the row in `slot`. A combine reverses the direction of the dispatch."""
    return world_size - slot // layout.capacity if is_combine else slot // layout.capacity


@triton.jit
def loopback_rows_kernel(
    comm: DeviceComm, layout: TokenBufferLayout, top_k: tl.tensor, is_combine: tl.constexpr, counters: tl.tensor
) -> None:
    """Copy each row of an MoE dispatch or combine back to the same token slot, as soon as it has arrived."""
    world_size: tl.constexpr = len(comm.peer_bases)
    slots = layout.capacity + tl.program_id(0) + tl.arange(0, SLOTS_PER_CTA) * tl.num_programs(0)
    epoch = tl.load(counters + 1)

    # A slot gets a row only if its first expert id is not negative.
    id_pointers = as_pointer(comm.local_base + layout.byte_offsets[0], tl.int32) + slots * top_k
    first_ids = tl.load(id_pointers, slots < world_size * layout.capacity, other=-1)
    peers = _get_slot_destination(layout, slots, world_size, is_combine)
    flag_addresses = comm.get_peer_base(comm, peers) + CHUNK_FLAG_OFFSET + 8 * slots
    is_pending = first_ids >= 0
    deadline = ptx.read_globaltimer() + tl.load(as_pointer(comm.status, tl.int64))

    # Poll the pending slots' flags, and copy one row that has arrived in each iteration.
    while tl.max((is_pending & (ptx.read_globaltimer() < deadline)).to(tl.int32)) > 0:
        flags = tl.load(as_pointer(flag_addresses, tl.int64), is_pending, 0, volatile=True)
        slot = tl.max(tl.where(is_pending & (flags == epoch), slots, 0))
        if slot > 0:
            peer = _get_slot_destination(layout, slot, world_size, is_combine)
            flag_offset = CHUNK_FLAG_OFFSET + 8 * slot
            slot_vector = tl.zeros((1,), tl.int32) + slot
            peer_flag = comm.get_peer_base(comm, peer) + flag_offset
            # The flag is already set. This wait is the acquire that orders the row's loads after it.
            slot_vector += ptx.wait_flags((peer_flag, 1, 8, 0, 0), epoch, -1, comm.status, comm.signature, (0, 0))
            dst = layout.get_rows_address(layout, comm, 0, slot_vector, tl.uint8)
            src = layout.get_rows_address(layout, comm, peer, slot_vector, tl.uint8)
            layout.copy_rows(layout, dst, src, slot_vector > 0)
            ptx.store_flag_release(comm.local_base + flag_offset, epoch, "gpu")
            is_pending &= slots != slot
        else:
            ptx.sleep_until(ptx.read_globaltimer() + 256)
