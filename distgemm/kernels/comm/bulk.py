"""This module implements the bulk protocol: ranks push chunks into their peers' receive buffers, with a flag for each.

`handshake_kernel` sends this rank's handshake messages. In `send_recv_kernel`, the first CTAs send: each waits for the
peer's message, which says that its receive buffer is free, then copies a chunk and releases the chunk's flag. The other
CTAs wait for local flags and consume the data. Every flag is waited for, so none is in flight when the next operation
starts.

Chunk boundaries are multiples of CHUNK_BYTES in the receive buffer. The chunk at byte b from rank r has flag
b // CHUNK_BYTES + r, and a rank's last chunk may be empty. If the ranks' slices lie in rank order, then flags are
distinct, and a contiguous range of bytes has a contiguous range of flags.

The CTAs are small enough to share an SM with a GEMM. There the senders are rate-limited to just under the link's
bandwidth, which keeps its queue short: a long queue stalls the GEMM's loads. Each of their instructions delays the
GEMM's MMAs, so they issue few per chunk.
"""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.reductions import reduce_in_order
from distgemm.kernels.comm.signal_pad import (
    CHUNK_BYTES,
    CHUNK_FLAG_OFFSET,
    EPOCH_OFFSET,
    TILE_FLAG_OFFSET,
    DeviceComm,
    as_pointer,
    increment_counter,
    load_epoch,
    load_sequence,
    select_from_tuple,
    send_handshake,
    wait_chunks,
    wait_handshake,
)
from distgemm.kernels.gemm.tile_schedulers import MGroupedScheduler, SwizzledScheduler, divmod_u32
from distgemm.kernels.struct import KernelStruct, Pointer

THREADS = tl.constexpr(128)  # per CTA
MAX_REGISTERS = 96  # per thread: with 4 warps, this is what an overlapped GEMM leaves free on an SM


class RankSlices(KernelStruct):
    """Describes one slice of a tensor for each rank, in bytes. A size of -1 excludes that rank from the operation."""

    base: Tensor
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @triton.jit
    def get_address(self, rank: tl.tensor) -> tl.tensor:
        return self.base.to(tl.int64) + select_from_tuple(self.starts, rank)


@triton.constexpr_function
def _get_copy_dtype(align: int) -> tl.dtype:
    """Return the widest unsigned type, up to 32 bits, that addresses with this alignment allow."""
    if align >= 4:
        return tl.uint32
    return tl.uint16 if align == 2 else tl.uint8


@triton.jit
def copy_chunk(dst: tl.tensor, src: tl.tensor, nbytes: tl.tensor, align: tl.constexpr) -> None:
    """Copy up to CHUNK_BYTES between two addresses. Both addresses and `nbytes` are multiples of `align`."""
    dtype: tl.constexpr = _get_copy_dtype(align)
    itemsize: tl.constexpr = dtype.primitive_bitwidth // 8
    src = as_pointer(src, dtype, align)
    dst = as_pointer(dst, dtype, align)
    if (nbytes == CHUNK_BYTES) & (align == 16):  # a full chunk needs no loop and no mask
        chunk_offsets = tl.arange(0, CHUNK_BYTES // 4)
        tl.store(dst + chunk_offsets, tl.load(src + chunk_offsets, cache_modifier=".cg"))
    else:
        BLOCK: tl.constexpr = CHUNK_BYTES // 4 if align == 16 else 1024
        count = nbytes.to(tl.int32) // align * (align // itemsize)  # in this form, its divisibility is known
        for block_start in range(0, count, BLOCK):
            offsets = block_start + tl.arange(0, BLOCK)
            tl.store(dst + offsets, tl.load(src + offsets, offsets < count, cache_modifier=".cg"), offsets < count)


@triton.jit
def copy_slice(
    dst: tl.tensor, src: tl.tensor, nbytes: tl.tensor, cta: tl.tensor, num_ctas: tl.tensor, align: tl.constexpr
) -> None:
    """Copy `nbytes` with `num_ctas` CTAs, which take the chunks round-robin."""
    for chunk in range(cta, tl.cdiv(nbytes, CHUNK_BYTES).to(tl.int32), num_ctas):
        offset = tl.cast(chunk, tl.int64) * CHUNK_BYTES
        copy_chunk(dst + offset, src + offset, tl.minimum(nbytes - offset, CHUNK_BYTES), align)


@triton.jit
def count_chunks(dst_offset: tl.tensor, nbytes: tl.tensor) -> tl.tensor:
    """Count the chunks of a slice at `dst_offset` in a receive buffer, including an empty last one."""
    return ((dst_offset + nbytes) // CHUNK_BYTES - dst_offset // CHUNK_BYTES + 1).to(tl.int32)


@triton.jit
def locate_chunk(dst_offset: tl.tensor, nbytes: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a chunk's byte offset in its slice, its size, and the index of its flag minus the sender's rank."""
    flag_index = dst_offset // CHUNK_BYTES + chunk
    start = tl.maximum(flag_index * CHUNK_BYTES - dst_offset, 0)
    end = tl.minimum((flag_index + 1) * CHUNK_BYTES - dst_offset, nbytes)
    return start, end - start, flag_index


class LocalCopy(KernelStruct):
    """Describes a copy into this rank's own receive buffer."""

    source: Tensor
    dst_range: tuple[int, int]  # offset and size, in bytes
    align: tl.constexpr


@triton.jit
def handshake_kernel(comm: DeviceComm, recv_slices: RankSlices, size_checks: tl.tuple, local_copy: LocalCopy) -> None:
    """Start an operation. Either of `recv_slices` and `local_copy` may be None.

    CTA p advances its copy of the epoch and tells rank p where its data goes. All CTAs share `local_copy`.
    """
    ptx.pdl_wait_then_trigger()
    cta = tl.program_id(0)
    if is_present(recv_slices):
        if cta < len(comm.peer_bases):
            epoch = increment_counter(comm.local_base + EPOCH_OFFSET + 8 * cta)
            if (cta != comm.rank) & (select_from_tuple(recv_slices.sizes, cta) >= 0):
                dst_offset = select_from_tuple(recv_slices.starts, cta)
                send_handshake(comm, cta, epoch, dst_offset, select_from_tuple(size_checks, cta))
    if is_present(local_copy):
        dst = comm.local_base + comm.recv_offset + local_copy.dst_range[0]
        num_ctas = tl.num_programs(0)
        copy_slice(dst, local_copy.source.to(tl.int64), local_copy.dst_range[1], cta, num_ctas, local_copy.align)


class GemmTileDependency(KernelStruct):
    """Makes a sender wait for the tiles of a GEMM that is still writing the source, and that signals each tile."""

    scheduler: SwizzledScheduler | MGroupedScheduler
    tile_bytes: int  # of one row of tiles. The output fits in a receive buffer, so its offsets fit in 32 bits

    @triton.jit
    def wait(self, comm: DeviceComm, offset: tl.tensor, nbytes: tl.tensor, finished_tiles: tl.tensor) -> tl.tensor:
        """Wait until the GEMM has written `nbytes` at `offset` of its output.

        `finished_tiles` is the number of tiles, in the scheduler's order, that are known to be finished. Its new value
        is returned.
        """
        first_tile_m = divmod_u32(offset, self.tile_bytes)[0]
        last_tile_m = divmod_u32(offset + nbytes - 1, self.tile_bytes)[0]
        required_tiles = self.scheduler.count_tiles_through(self.scheduler, first_tile_m, last_tile_m)
        if (nbytes > 0) & (required_tiles > finished_tiles):
            flags = (comm.local_base + TILE_FLAG_OFFSET + 8 * finished_tiles, required_tiles - finished_tiles, 8, 0, 0)
            zero = ptx.wait_flags(flags, load_epoch(comm), -1, comm.status, comm.signature, (-1, 0))
            finished_tiles = required_tiles + zero
        return finished_tiles

    @triton.jit
    def get_ready_end(self, offset: tl.tensor) -> tl.tensor:
        """Return the end, in bytes, of the raster group that holds `offset`. A wait for `offset` covers all of it."""
        tile_m = divmod_u32(offset, self.tile_bytes)[0]
        return self.scheduler.get_raster_group_end(self.scheduler, tile_m).to(tl.int64) * self.tile_bytes


class PushSender(KernelStruct):
    """Sends each peer its slice, in the ring order rank + stride, rank + 2 * stride, and so on."""

    source: RankSlices
    size_checks: tuple[int, ...]  # the size check of each peer's handshake
    stride: int
    gemm_dependency: GemmTileDependency | None
    interval_ns: int | None  # the rate limit: the minimum time from one chunk to the next, over all CTAs
    align: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        finished_tiles = 0
        for peer_offset in range(1, world_size):
            peer = (comm.rank + peer_offset * self.stride) % world_size
            nbytes = select_from_tuple(self.source.sizes, peer)
            max_chunks = ((nbytes + 2 * CHUNK_BYTES - 1) // CHUNK_BYTES).to(tl.int32)  # at any dst_offset
            if (nbytes >= 0) & (cta <= max_chunks):
                # Wait until the peer's receive buffer is free.
                sequence = load_sequence(comm, peer)
                epoch, dst_offset = wait_handshake(comm, peer, sequence, select_from_tuple(self.size_checks, peer))
                peer_base = comm.get_peer_base(comm, peer)
                src = self.source.get_address(self.source, peer)
                src_offset = select_from_tuple(self.source.starts, peer)
                ready_bytes = tl.cast(0, tl.int64)  # of this slice, which the GEMM is known to have written
                send_time = tl.cast(0, tl.int64)
                for chunk in range(cta, count_chunks(dst_offset, nbytes), num_ctas):
                    start, chunk_bytes, flag_index = locate_chunk(dst_offset, nbytes, chunk)

                    # Wait for the GEMM's tiles.
                    if is_present(self.gemm_dependency):
                        if start + chunk_bytes > ready_bytes:
                            finished_tiles = self.gemm_dependency.wait(
                                self.gemm_dependency, comm, src_offset + start, chunk_bytes, finished_tiles
                            )
                            last_byte = src_offset + start + chunk_bytes - 1
                            ready_end = self.gemm_dependency.get_ready_end(self.gemm_dependency, last_byte)
                            ready_bytes = ready_end - src_offset

                    # Apply the rate limit. The CTAs' first chunks are staggered by one interval each.
                    if self.interval_ns is not None:
                        if chunk == cta:
                            send_time = ptx.read_globaltimer() + cta * self.interval_ns
                        else:
                            send_time += num_ctas * self.interval_ns
                        ptx.sleep_until(send_time)

                    # Copy the chunk, then release its flag.
                    copy_chunk(peer_base + comm.recv_offset + dst_offset + start, src + start, chunk_bytes, self.align)
                    ptx.store_flag_release(peer_base + CHUNK_FLAG_OFFSET + 8 * (flag_index + comm.rank), epoch, "sys")
            cta = (cta + num_ctas - max_chunks % num_ctas) % num_ctas  # the round-robin continues with the next peer


class NvlsReducer(KernelStruct):
    """Sums this rank's slice of all the receive buffers in place, with multimem instructions (NVLS).

    Each rank copies its input into its receive buffer before it sends its handshakes.
    """

    multicast_base: int
    shard_range: tuple[int, int]  # offset and size of this rank's slice, in bytes
    dtype_name: str  # "bf16", "fp16" or "fp32"

    @triton.jit
    def run(self, comm: DeviceComm, cta: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)

        # Wait for every rank's input, and collect the epochs. `peers` has an element for each thread: with fewer,
        # several threads would store each flag, and a duplicate store could arrive during the next operation.
        peers = tl.arange(0, THREADS)
        epochs = tl.zeros(peers.shape, tl.int64) + load_epoch(comm)
        for peer in range(world_size):
            if peer != comm.rank:
                epochs = tl.where(peers == peer, wait_handshake(comm, peer, load_sequence(comm, peer), 0)[0], epochs)
        ptx.fence_proxy_alias()

        for chunk in range(cta, count_chunks(self.shard_range[0], self.shard_range[1]), num_ctas):
            # Reduce the chunk in the switch, and multicast the sum.
            start, chunk_bytes, flag_index = locate_chunk(self.shard_range[0], self.shard_range[1], chunk)
            offsets = 16 * tl.arange(0, CHUNK_BYTES // 16)
            address = self.multicast_base + comm.recv_offset + self.shard_range[0] + start
            ptx.multimem_all_reduce(address + offsets, offsets < chunk_bytes, comm.peer_bases, self.dtype_name)
            ptx.fence_proxy_alias()
            tl.debug_barrier()

            # Release its flag on every rank.
            flag_addresses = comm.get_peer_base(comm, peers) + CHUNK_FLAG_OFFSET + 8 * (flag_index + comm.rank)
            ptx.store_words(flag_addresses, epochs, peers < world_size, "release")


class CopyReceiver(KernelStruct):
    """Copies each rank's slice from the receive buffer to `out`, in order of arrival. Without `out`, it only waits."""

    recv_slices: RankSlices
    out: RankSlices | None
    local_source: RankSlices | None  # holds this rank's slice, unless that arrives in the receive buffer too
    stride: int  # the senders'
    align: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        epoch = load_epoch(comm)

        # Copy the local slice.
        if is_present(self.local_source) and is_present(self.out):
            local_dst = self.out.get_address(self.out, comm.rank)
            local_src = self.local_source.get_address(self.local_source, comm.rank)
            copy_slice(local_dst, local_src, select_from_tuple(self.out.sizes, comm.rank), cta, num_ctas, self.align)

        # Receive the other slices, in the reverse of the senders' ring order.
        first_peer_offset: tl.constexpr = 1 if is_present(self.local_source) else 0
        for peer_offset in range(first_peer_offset, world_size):
            peer = (comm.rank + peer_offset * (world_size - self.stride)) % world_size
            slice_offset = select_from_tuple(self.recv_slices.starts, peer)
            nbytes = select_from_tuple(self.recv_slices.sizes, peer)
            num_chunks = tl.where(nbytes < 0, 0, count_chunks(slice_offset, nbytes))
            if not is_present(self.out):
                wait_chunks(comm, epoch, (slice_offset // CHUNK_BYTES + peer, num_chunks, 1, 0, 0), (peer, 0))
            else:
                for chunk in range(cta, num_chunks, num_ctas):
                    start, chunk_bytes, flag_index = locate_chunk(slice_offset, nbytes, chunk)
                    start += wait_chunks(comm, epoch, (flag_index + peer, 1, 1, 0, 0), (peer, 0))
                    dst = self.out.get_address(self.out, peer) + start
                    copy_chunk(dst, comm.local_base + comm.recv_offset + slice_offset + start, chunk_bytes, self.align)
                cta = (cta + num_ctas - num_chunks % num_ctas) % num_ctas  # continues the round-robin


class ReduceReceiver(KernelStruct):
    """Reduces this rank's slice with the peers' slices, each of which arrives in its slot of the receive buffer."""

    out: Pointer
    local_source: Pointer
    sizes: tuple[int, int]  # of a slice and of a slot, in bytes
    op: str
    align: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        dtype: tl.constexpr = self.out.dtype.element_ty
        itemsize: tl.constexpr = dtype.primitive_bitwidth // 8
        loads_per_thread: tl.constexpr = 2 if world_size <= 4 else 1  # from each rank
        BLOCK: tl.constexpr = 128 * self.align // itemsize * loads_per_thread
        nbytes, slot_bytes = self.sizes
        epoch = load_epoch(comm)
        for chunk in range(cta, count_chunks(0, nbytes), num_ctas):
            # Wait for this chunk from every rank but this one.
            start, chunk_bytes, _ = locate_chunk(0, nbytes, tl.cast(chunk, tl.int64))
            start += wait_chunks(comm, epoch, (chunk, world_size, slot_bytes // CHUNK_BYTES + 1, comm.rank, 1), (0, 1))

            # Reduce it in rank order.
            count = chunk_bytes.to(tl.int32) // self.align * (self.align // itemsize)
            for block_start in range(0, count, BLOCK):
                offsets = block_start + tl.arange(0, BLOCK)
                values = ()  # type: tl.tuple
                for rank in tl.static_range(world_size):
                    src = tl.where(
                        rank == comm.rank,
                        self.local_source.to(tl.int64),
                        comm.local_base + comm.recv_offset + rank * slot_bytes,
                    )
                    src_pointers = as_pointer(src + start, dtype, self.align) + offsets
                    values += (tl.load(src_pointers, offsets < count, cache_modifier=".cg"),)
                out_pointers = as_pointer(self.out.to(tl.int64) + start, dtype, self.align) + offsets
                tl.store(out_pointers, reduce_in_order(values, self.op), offsets < count)


@triton.jit
def send_recv_kernel(
    comm: DeviceComm,
    sender: KernelStruct,
    receiver: KernelStruct,
    num_sender_ctas: tl.tensor,
    overlap_previous: tl.constexpr,
) -> None:
    """Run `sender` on the first CTAs and `receiver` on the rest, so that no waiting CTA keeps a sender off the SMs.

    With `overlap_previous`, the senders run concurrently with the previous kernel, which is a GEMM.
    """
    ptx.pdl_prologue(overlap_previous)
    cta = tl.program_id(0)
    if cta < num_sender_ctas:
        sender.run(sender, comm, cta, num_sender_ctas)
    else:
        if overlap_previous:
            ptx.griddep_wait()  # the GEMM writes this rank's own slice last
        receiver.run(receiver, comm, cta - num_sender_ctas, tl.num_programs(0) - num_sender_ctas)


@triton.jit
def overlapped_recv_kernel(comm: DeviceComm, receiver: KernelStruct) -> None:
    """Run `receiver` concurrently with the previous kernel: a GEMM that was launched after the senders."""
    ptx.griddep_launch_dependents()
    receiver.run(receiver, comm, tl.program_id(0), tl.num_programs(0))
    # One CTA keeps this kernel from ending before the GEMM. The others exit, to free their SMs' resources.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        ptx.griddep_wait()
