"""This module implements the LL (low-latency) protocol, which takes one hop and no fence.

As in NCCL's LL protocol, each 4 bytes of data travel in one 8-byte store with a 4-byte flag. Every rank writes to its
own slot in the LL buffer of every rank, and polls only local memory.

Words are grouped in lines. All ranks count the uses of each line, and that count is the line's flag. A use writes the
whole line to every rank, into one of two slots according to the flag's parity. A rank starts use n + 2 only after it
has received use n + 1 from every rank, which they sent after reading use n, so the slot is free. A store always
overwrites data that is two uses old, so flags may wrap.
"""

import triton
import triton.language as tl

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.reductions import reduce_in_order
from distgemm.kernels.comm.signal_pad import (
    LL_BUFFER_OFFSET,
    LL_FLAG_OFFSET,
    LL_SLOT_BYTES,
    SEQUENCE_OFFSET,
    DeviceComm,
    as_pointer,
    get_handshake_address,
    increment_counter,
    load_sequence,
    next_power_of_2,
    wait_handshake,
    write_handshake,
)
from distgemm.kernels.struct import KernelStruct, Pointer

LL_LINE_WORDS = tl.constexpr(32)  # 4-byte data words in a line
BLOCK_WORDS = tl.constexpr(256)  # for each CTA, one per thread
MAX_SPIN_POLLS = tl.constexpr(64)  # before a poll loop falls back to a wait that has a timeout


class LLSlices(KernelStruct):
    """Describes one slice of a tensor for each rank, in 4-byte words."""

    base: Pointer
    starts: tuple[int, ...]
    counts: tuple[int, ...]

    @triton.jit
    def get_pointers(self, rank: tl.constexpr, word_indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Return pointers to some words of a rank's slice, and the mask of those that lie inside it."""
        pointers = as_pointer(self.base, tl.uint32) + self.starts[rank] + word_indices
        return pointers, word_indices < self.counts[rank]


@triton.jit
def _get_flag_pointers(comm: DeviceComm, word_indices: tl.tensor) -> tl.tensor:
    return as_pointer(comm.local_base + LL_FLAG_OFFSET, tl.uint32) + word_indices // LL_LINE_WORDS


@triton.jit
def load_ll_flags(comm: DeviceComm, word_indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return each word's flag in the current operation, which is one more than in its line's previous use."""
    return tl.load(_get_flag_pointers(comm, word_indices), mask, other=0, volatile=True) + 1


@triton.jit
def _get_word_addresses(base: tl.tensor, sender: tl.tensor, word_indices: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Return the addresses of rank `sender`'s words in the workspace at `base`. The flag's parity selects the slot."""
    return base + LL_BUFFER_OFFSET + (2 * sender + (flags & 1).to(tl.int32)) * LL_SLOT_BYTES + 8 * word_indices


@triton.jit
def send_ll_lines(
    comm: DeviceComm, peer_base: tl.tensor, word_indices: tl.tensor, data: tl.tensor, flags: tl.tensor, mask: tl.tensor
) -> None:
    """Store `data`, each word with its flag, in this rank's slot of the workspace at `peer_base`."""
    addresses = _get_word_addresses(peer_base, comm.rank, word_indices, flags)
    ptx.store_words(addresses, flags.to(tl.int64) << 32 | data.to(tl.int64), mask, "relaxed")


@triton.jit
def _poll_lines(
    comm: DeviceComm, word_indices: tl.tensor, flags: tl.tensor, mask: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Read the words once. Return every rank's data, and the index of a word that has not arrived, or -1."""
    data = ()  # type: tl.tuple
    is_missing = mask & False
    for rank in tl.static_range(len(comm.peer_bases)):
        addresses = _get_word_addresses(comm.local_base, rank, word_indices, flags)
        words = tl.load(as_pointer(addresses, tl.int64), mask, other=0, volatile=True)
        data += (words.to(tl.uint32),)
        is_missing |= mask & ((words >> 32).to(tl.uint32) != flags)
    return data, tl.max(tl.where(is_missing, word_indices, -1))


@triton.jit
def _receive_lines(comm: DeviceComm, word_indices: tl.tensor, flags: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Wait until the words have arrived from every rank, and return every rank's data."""
    data, missing_index = _poll_lines(comm, word_indices, flags, mask)
    poll_count = 0
    while missing_index >= 0:
        poll_count += 1
        if poll_count > MAX_SPIN_POLLS:
            # Wait for that word from all ranks, comparing only its upper half. This wait can time out.
            flag = load_ll_flags(comm, missing_index, True)
            address = _get_word_addresses(comm.local_base, 0, missing_index, flag)
            flag_range = (address, len(comm.peer_bases), 2 * LL_SLOT_BYTES, 0, 0)
            ptx.wait_flags(flag_range, flag.to(tl.int64) << 32, -(2**32), comm.status, comm.signature, (0, 1))
        data, missing_index = _poll_lines(comm, word_indices, flags, mask)
    return data


@triton.jit
def _reduce_words(data: tl.tuple, dtype: tl.constexpr, op: tl.constexpr) -> tl.tensor:
    """Reduce the ranks' uint32 words, each of which holds one 32-bit value or two 16-bit values of `dtype`."""
    if dtype.primitive_bitwidth == 32:
        return reduce_in_order([word.to(dtype, bitcast=True) for word in data], op).to(tl.uint32, bitcast=True)
    else:
        low = reduce_in_order([word.to(tl.uint16).to(dtype, bitcast=True) for word in data], op)
        high = reduce_in_order([(word >> 16).to(tl.uint16).to(dtype, bitcast=True) for word in data], op)
        low_bits = low.to(tl.uint16, bitcast=True).to(tl.uint32)
        high_bits = high.to(tl.uint16, bitcast=True).to(tl.uint32)
        return low_bits | high_bits << 16


@triton.jit
def _check_signatures(comm: DeviceComm) -> None:
    """Exchange handshakes with all peers at once, and trap if a peer's signature differs."""
    world_size: tl.constexpr = len(comm.peer_bases)

    # Send a message to every peer.
    peers = tl.arange(0, next_power_of_2(world_size))[:, None]
    is_remote = (peers < world_size) & (peers != comm.rank)
    sequences = increment_counter(comm.local_base + SEQUENCE_OFFSET + 8 * peers)
    remote_addresses = get_handshake_address(comm.get_peer_base(comm, peers), comm.rank, sequences)
    write_handshake(remote_addresses, sequences, (comm.signature, 0, 0, 0), is_remote, "relaxed")

    # Fast path: poll the first word of all the peers' messages.
    signature_pointers = as_pointer(get_handshake_address(comm.local_base, peers, sequences), tl.int64)
    poll_count = 0
    pending = 1
    while pending != 0 and poll_count < MAX_SPIN_POLLS:
        first_words = tl.load(signature_pointers, is_remote, other=0, volatile=True)
        differs = first_words != comm.signature << 8 | sequences & 0xFF
        pending = tl.max((is_remote & differs).to(tl.int32))
        poll_count += 1

    # Slow path: a message is late or differs, so wait for each in order. Each warp has polled independently, but
    # `wait_handshake` needs the whole CTA, so `pending` is first reduced over all warps.
    if tl.max(pending + tl.zeros((BLOCK_WORDS,), tl.int32)) != 0:
        for peer in range(world_size):
            if peer != comm.rank:
                wait_handshake(comm, peer, load_sequence(comm, peer), 0)


@triton.jit
def ll_collective_kernel(
    comm: DeviceComm, source: LLSlices, out: LLSlices, num_lines: tl.tensor, op: tl.constexpr
) -> None:
    """Send each rank its slice of `source`, then copy what arrives to `out`, or reduce it with `op`.

    If `source` is None, the epilogue of the previous GEMM sends the lines, and this kernel starts before that GEMM
    ends. CTA 0 only exchanges handshakes, off the critical path, so that ranks whose calls differ trap.
    """
    world_size: tl.constexpr = len(comm.peer_bases)
    cta = tl.program_id(0)
    overlap_previous: tl.constexpr = not is_present(source)
    ptx.pdl_prologue(overlap_previous)
    if cta == 0:
        _check_signatures(comm)
    else:
        word_indices = (cta - 1) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
        line_mask = word_indices // LL_LINE_WORDS < num_lines
        flags = load_ll_flags(comm, word_indices, line_mask)

        # Send whole lines, padded with zeros.
        if is_present(source):
            outgoing = ()  # type: tl.tuple
            for rank in tl.static_range(world_size):
                pointers, mask = source.get_pointers(source, rank, word_indices)
                outgoing += (tl.load(pointers, mask, other=0),)
            for rank in tl.static_range(world_size):
                send_ll_lines(comm, comm.peer_bases[rank], word_indices, outgoing[rank], flags, line_mask)
        else:
            ptx.griddep_wait()  # the GEMM reads the flags that this kernel updates, and polling would slow its loads

        # Receive, reduce and store.
        data = _receive_lines(comm, word_indices, flags, line_mask)
        if op is not None:
            data = (_reduce_words(data, out.base.dtype.element_ty, op),)
        for rank in tl.static_range(len(data)):
            pointers, mask = out.get_pointers(out, rank, word_indices)
            tl.store(pointers, data[rank], mask)

        # The first thread of each line records this use.
        tl.store(_get_flag_pointers(comm, word_indices), flags, line_mask & (word_indices % LL_LINE_WORDS == 0))
