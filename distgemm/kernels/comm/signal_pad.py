"""This module defines the signal pad at the start of each rank's workspace, and the handshake of every operation.

Each pair of ranks counts the operations in which both took part: their *sequence number*. A rank starts an operation
by writing a *handshake message* (a clear-to-send) to each peer in it. The message says that the rank has finished all
earlier operations, so that its receive buffer is free. It has four words:

    signature    the collective that the rank is calling
    epoch        the value that the peer must store in this rank's flags
    dst_offset   where in this rank's receive buffer the peer must write
    size_check   a digest of the sizes that the pair exchanges

A peer whose signature or size check differs records the mismatch and traps.

The messages are double-buffered. A rank reaches sequence number s + 2 only after it has read the peer's message s + 1,
which the peer wrote when it was done with message s. The low byte of every word holds that of the sequence number, and
a buffer is rewritten in every other operation, so the number may wrap. Epochs have 55 bits and only grow, so a stale
flag never matches and flags are never cleared.

docs/protocols.md has a diagram of the workspace.
"""

import triton
import triton.language as tl

from distgemm.hardware import MAX_LL_BYTES
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct

MAX_RANKS = 128
MAX_TILES = 2**18
MAX_RECV_BYTES = 2**31
CHUNK_BYTES = tl.constexpr(16 * 1024)  # the data under one flag
LL_SLOT_BYTES = tl.constexpr(2 * MAX_LL_BYTES)  # half of each LL word is its flag

# Byte offsets in a workspace, in address order. The receive buffer follows the LL buffer.
# int64 [peer]: copies of one number, so that each CTA of a handshake increments a copy of its own.
EPOCH_OFFSET = tl.constexpr(0)
# int64 [peer]
SEQUENCE_OFFSET = tl.constexpr(EPOCH_OFFSET.value + 8 * MAX_RANKS)
# int64 [peer][2][signature, epoch, dst_offset, size_check]
HANDSHAKE_OFFSET = tl.constexpr(SEQUENCE_OFFSET.value + 8 * MAX_RANKS)
# uint32 [line]: the flag of each LL line's latest use.
LL_FLAG_OFFSET = tl.constexpr(HANDSHAKE_OFFSET.value + 64 * MAX_RANKS)
# int64 [tile]: set by a local GEMM.
TILE_FLAG_OFFSET = tl.constexpr(2**15)
# int64 [chunk]: set by the peers.
CHUNK_FLAG_OFFSET = tl.constexpr(TILE_FLAG_OFFSET.value + 8 * MAX_TILES)
# [rank][2] slots of LL_SLOT_BYTES.
LL_BUFFER_OFFSET = tl.constexpr(2**22)

# `DeviceComm.status` is an int64 array in pinned host memory:
#     [0]              the timeout, in nanoseconds, of a wait whose source rank is unknown
#     [1]              this rank's error: (peer + 2) << 56 | signature, or 0
#     [2 + 2 * peer]   the timeout of a wait for that peer
#     [3 + 2 * peer]   that peer's signature, if its handshake did not match
STATUS_ERROR_INDEX = tl.constexpr(1)
STATUS_PEER_SIGNATURE_INDEX = tl.constexpr(3)


def get_recv_offset(world_size: int) -> int:
    """Return the byte offset of the receive buffer in a workspace."""
    return LL_BUFFER_OFFSET.value + world_size * 2 * LL_SLOT_BYTES.value


@triton.constexpr_function
def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@triton.jit
def select_from_tuple(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Return `values[index]` for a run-time `index`."""
    selected = values[0]
    for i in tl.static_range(1, len(values)):
        selected = tl.where(index == i, values[i], selected)
    return selected


@triton.jit
def as_pointer(address: tl.tensor, dtype: tl.constexpr, align: tl.constexpr = 1) -> tl.tensor:
    """Cast an address, which is a multiple of `align` bytes, to a pointer to `dtype`."""
    pointer = tl.cast(address, tl.int64).to(tl.pointer_type(dtype))
    return tl.multiple_of(pointer, align) if align > 1 else pointer


class DeviceComm(KernelStruct):
    """Holds one rank's device-side view of its group during one operation."""

    peer_bases: tuple[int, ...]  # the address of every rank's workspace, including this rank's
    local_base: int  # peer_bases[rank]
    recv_offset: tl.constexpr  # of the receive buffer in a workspace
    status: int  # the address of the status words
    rank: int
    signature: int

    @triton.jit
    def get_peer_base(self, rank: tl.tensor) -> tl.tensor:
        return select_from_tuple(self.peer_bases, rank)


@triton.jit
def load_epoch(comm: DeviceComm) -> tl.tensor:
    """Load the value that marks this rank's flags as set in the current operation."""
    return tl.load(as_pointer(comm.local_base + EPOCH_OFFSET, tl.int64), volatile=True)


@triton.jit
def load_sequence(comm: DeviceComm, peer: tl.tensor) -> tl.tensor:
    """Load the sequence number of this rank and `peer`."""
    return tl.load(as_pointer(comm.local_base + SEQUENCE_OFFSET + 8 * peer, tl.int64), volatile=True)


@triton.jit
def increment_counter(address: tl.tensor) -> tl.tensor:
    """Increment an int64 counter that only this CTA writes, and return its new value."""
    count = tl.load(as_pointer(address, tl.int64), volatile=True) + 1
    tl.debug_barrier()  # every warp reads before any writes
    tl.store(as_pointer(address, tl.int64), count)
    return count


@triton.jit
def get_handshake_address(base: tl.tensor, sender: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Return the address of rank `sender`'s handshake message in the workspace at `base`."""
    return base + HANDSHAKE_OFFSET + 64 * sender + 32 * (sequence & 1)


@triton.jit
def write_handshake(
    address: tl.tensor, sequence: tl.tensor, words: tl.tuple, mask: tl.tensor, memory_order: tl.constexpr
) -> None:
    """Store the four `words` of a handshake message. `address` is a scalar, or a column with a row for each message."""
    word_indices = tl.arange(0, 4)[None, :]
    word_addresses = address + 8 * word_indices
    tagged_words = select_from_tuple(words, word_indices).to(tl.int64) << 8 | sequence & 0xFF
    ptx.store_words(word_addresses, tagged_words, mask, memory_order)


@triton.jit
def send_handshake(
    comm: DeviceComm, peer: tl.tensor, epoch: tl.tensor, dst_offset: tl.tensor, size_check: tl.tensor
) -> tl.tensor:
    """Tell `peer` that it may write to this rank's receive buffer, and return the pair's new sequence number."""
    sequence = increment_counter(comm.local_base + SEQUENCE_OFFSET + 8 * peer)
    address = get_handshake_address(comm.get_peer_base(comm, peer), comm.rank, sequence)
    write_handshake(address, sequence, (comm.signature, epoch, dst_offset, size_check), True, "release")
    return sequence


@triton.jit
def wait_handshake(
    comm: DeviceComm, peer: tl.tensor, sequence: tl.tensor, size_check: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Wait for the handshake message of `peer`, and trap unless its signature and size check match this rank's.

    Returns:
        The peer's epoch, and the offset in the peer's receive buffer at which this rank must write.
    """
    address = get_handshake_address(comm.local_base, peer, sequence)
    # The message is complete when the low byte of all four words matches the sequence number.
    address += ptx.wait_flags((address, 4, 8, 0, 0), sequence, 0xFF, comm.status, comm.signature, (peer, 0))
    peer_signature = tl.load(as_pointer(address, tl.int64)) >> 8
    epoch = tl.load(as_pointer(address + 8, tl.int64)) >> 8
    dst_offset = tl.load(as_pointer(address + 16, tl.int64)) >> 8
    peer_size_check = tl.load(as_pointer(address + 24, tl.int64)) >> 8
    if (peer_signature != comm.signature) | (peer_size_check != size_check):
        tl.store(as_pointer(comm.status, tl.int64) + STATUS_PEER_SIGNATURE_INDEX + 2 * peer, peer_signature)
        error_pointer = as_pointer(comm.status, tl.int64) + STATUS_ERROR_INDEX
        tl.store(error_pointer, (tl.cast(peer, tl.int64) + 2) << 56 | comm.signature)
        ptx.trap()
    return epoch, dst_offset


@triton.jit
def wait_chunks(comm: DeviceComm, epoch: tl.tensor, flags: tl.tuple, source_ranks: tl.tuple) -> tl.tensor:
    """Wait until some of this rank's chunk flags equal `epoch`. Like `ptx.wait_flags`, it returns 0.

    Args:
        flags: (index of the first flag, count, stride in flags, first flag to skip, number of flags to skip).
        source_ranks: (rank, step). Flag i is set by rank + i * step, which a timeout reports.
    """
    first_flag, count, stride, skip_start, skip_count = flags
    flags = (comm.local_base + CHUNK_FLAG_OFFSET + 8 * first_flag, count, 8 * stride, skip_start, skip_count)
    return ptx.wait_flags(flags, epoch, -1, comm.status, comm.signature, source_ranks)


@triton.jit
def read_clock_kernel(out: tl.tensor) -> None:
    """Store the GPU's global timer, in nanoseconds, once the previous kernel has ended."""
    ptx.griddep_wait()
    tl.store(out, ptx.read_globaltimer())


@triton.jit
def probe_peers_kernel(comm: DeviceComm) -> None:
    """Write rank + 1 to int64 number `rank` of every receive buffer. CTA p writes to rank p."""
    ptx.pdl_wait_then_trigger()
    address = comm.get_peer_base(comm, tl.program_id(0)) + comm.recv_offset + 8 * comm.rank
    ptx.store_flag_release(address, comm.rank + 1, "sys")
