"""MoE dispatch and combine over peer memory.

Dispatch sends each token to the ranks that hold its experts. Combine returns one weighted sum from each of them.

Every rank has the same token `capacity` for each source rank, itself included. Token t of rank `rank - peer_offset`
has slot `peer_offset * capacity + t`. A slot consists of a row of the receive buffer, a flag, and the token's routing
metadata: its local expert ids and its weights. In the combine, the sum for token t from rank `rank + peer_offset`
returns to the slot with that same number.

Dispatch and combine are separate collectives, and each starts with `barrier_kernel`: once that has ended, every peer's
receive buffer is free. A sender stores a row and then releases its flag. The routing metadata of every slot goes first,
so the receiver knows which flags will be set, and it waits for all of them. Rows do not overwrite the metadata, so a
later dispatch can reuse it.

The sender and receiver structs run inside `bulk.send_recv_kernel`, which numbers the CTAs of each from 0.
"""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.bulk import THREADS, GemmTileDependency
from distgemm.kernels.comm.signal_pad import (
    CHUNK_FLAG_OFFSET,
    EPOCH_OFFSET,
    TILE_FLAG_OFFSET,
    DeviceComm,
    as_pointer,
    get_handshake_address,
    increment_counter,
    load_epoch,
    load_sequence,
    next_power_of_2,
    send_handshake,
    wait_chunks,
    wait_handshake,
)
from distgemm.kernels.moe.permute import UnpermuteParams
from distgemm.kernels.moe.sort import INVALID, SKIPPED, SortMetadata
from distgemm.kernels.struct import KernelStruct, Pointer

SLOT_BITS = tl.constexpr(17)  # `CombineSender` packs a slot number into this many bits


@triton.jit
def barrier_kernel(comm: DeviceComm) -> None:
    """Start a new epoch, and wait until every peer has done so. CTA p exchanges handshakes with peer p."""
    ptx.pdl_wait_then_trigger()
    peer = tl.program_id(0)
    epoch = increment_counter(comm.local_base + EPOCH_OFFSET + 8 * peer)
    sequence = send_handshake(comm, peer, epoch, 0, 0)
    wait_handshake(comm, peer, sequence, 0)


@triton.jit
def _load_peer_epoch(comm: DeviceComm, peer: tl.tensor) -> tl.tensor:
    """Return the epoch in the peer's latest handshake, which is the value that it expects in its flags."""
    handshake = get_handshake_address(comm.local_base, peer, load_sequence(comm, peer))
    return tl.load(as_pointer(handshake + 8, tl.int64), volatile=True) >> 8


@triton.jit
def _release_slots(comm: DeviceComm, peers: tl.tensor, slot_ids: tl.tensor, mask: tl.tensor) -> None:
    """Set the slots' flags on their peers. Exactly one thread stores each, so no duplicate store can arrive late."""
    thread_ids = tl.arange(0, THREADS)
    indices = tl.minimum(thread_ids, slot_ids.shape[0] - 1)
    peers = tl.gather(peers, indices, 0)
    slot_ids = tl.gather(tl.where(mask, slot_ids, -1), indices, 0)
    flags = comm.get_peer_base(comm, peers) + CHUNK_FLAG_OFFSET + 8 * slot_ids
    epochs = _load_peer_epoch(comm, peers)
    tl.debug_barrier()  # all threads' stores of the rows precede the release
    ptx.store_words(flags, epochs, (thread_ids == indices) & (slot_ids >= 0), "release")


class TokenBufferLayout(KernelStruct):
    """The position of the token slots in each rank's workspace."""

    capacity: int  # slots per source rank
    byte_offsets: tuple[int, int, int]  # the byte offsets of the expert ids, the routing weights and the rows
    row_bytes: int
    align: tl.constexpr  # of each row, in bytes

    @triton.jit
    def get_rows_address(
        self, comm: DeviceComm, peers: tl.tensor, slot_ids: tl.tensor, dtype: tl.constexpr
    ) -> tl.tensor:
        """Return a pointer to each slot's row in the workspace of its peer."""
        addresses = comm.get_peer_base(comm, peers) + self.byte_offsets[2] + slot_ids.to(tl.int64) * self.row_bytes
        return as_pointer(addresses, dtype, self.align)

    @triton.jit
    def copy_rows(self, dst_rows: tl.tensor, src_rows: tl.tensor, row_mask: tl.tensor) -> None:
        """Copy `row_bytes` bytes from each of the byte pointers `src_rows` to its entry of `dst_rows`."""
        block_bytes: tl.constexpr = THREADS * self.align * 8 // dst_rows.shape[0]
        for start in range(0, self.row_bytes, block_bytes):
            offsets = tl.multiple_of(start, block_bytes) + tl.arange(0, block_bytes)[None, :]
            mask = row_mask[:, None] & (offsets < self.row_bytes)
            dst_ptrs = dst_rows[:, None] + offsets
            tl.store(dst_ptrs, tl.load(src_rows[:, None] + offsets, mask, cache_modifier=".cg"), mask)


class TokenSource(KernelStruct):
    """This rank's tokens, as bytes."""

    base: Tensor
    row_stride: int

    @triton.jit
    def send(
        self, comm: DeviceComm, layout: TokenBufferLayout, peers: tl.tensor, slot_ids: tl.tensor, mask: tl.tensor
    ) -> None:
        """Copy each slot's token into that slot on its peer. The caller releases the flags."""
        src_rows = self.base + (slot_ids % layout.capacity).to(tl.int64) * self.row_stride
        dst_rows = layout.get_rows_address(layout, comm, peers, slot_ids, tl.uint8)
        layout.copy_rows(layout, dst_rows, src_rows, mask)


class RoutingSender(KernelStruct):
    """Sends the routing metadata of every slot. In low-latency mode the tokens go with it, under the same flag.

    Its flags follow the `world_size * capacity` flags of the rows.
    """

    slots: TokenBufferLayout
    topk_ids: Tensor
    topk_weights: Tensor
    num_tokens: int
    top_k: tl.constexpr
    experts_per_rank: int  # the last ranks may have fewer
    num_experts: int
    combine_row_map: Tensor  # out: [capacity, world_size + 1], the slot of each rank's sum for each token
    first_expert_ids: Tensor | None  # out: each slot's lowest local expert id on its destination rank
    # Out: for each local entry, its index among the routing weights of this rank's slots on all ranks, in rank order.
    entry_map: Tensor | None
    rows: TokenSource | None  # only in low-latency mode
    slots_per_flag: tl.constexpr  # slots per flag

    @triton.jit
    def run(self, comm: DeviceComm, cta_id: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        padded_top_k: tl.constexpr = next_power_of_2(self.top_k)
        capacity = self.slots.capacity
        k_offsets = tl.arange(0, padded_top_k)[None, :]
        for batch in range(cta_id, world_size * capacity // self.slots_per_flag, num_ctas):
            # Load the routing of a batch of tokens. All slots of a batch are on one peer.
            first_slot = tl.cast(batch, tl.int32) * self.slots_per_flag
            peer_offset = first_slot // capacity
            slot_ids = first_slot + tl.arange(0, self.slots_per_flag)
            peer = (comm.rank + peer_offset) % world_size
            token_ids = slot_ids - peer_offset * capacity
            entries = token_ids[:, None] * self.top_k + k_offsets
            entry_mask = (token_ids < self.num_tokens)[:, None] & (k_offsets < self.top_k)
            ids = tl.load(self.topk_ids + entries, entry_mask, other=-1)
            weights = tl.load(self.topk_weights + entries, entry_mask, other=0.0)

            # Convert to the peer's local expert ids, and store the entries that it serves first.
            is_on_peer = (ids >= peer * self.experts_per_rank) & (
                ids < tl.minimum((peer + 1) * self.experts_per_rank, self.num_experts)
            )
            local_ids = tl.where(is_on_peer, ids - peer * self.experts_per_rank, -1).to(tl.int32)
            k_order = tl.sort(tl.where(is_on_peer, k_offsets, k_offsets + padded_top_k), 1) % padded_top_k
            peer_base = comm.get_peer_base(comm, peer)
            dst_offsets = slot_ids[:, None] * self.top_k + k_offsets
            ids_address = peer_base + self.slots.byte_offsets[0]
            weights_address = peer_base + self.slots.byte_offsets[1]
            local_ids = tl.gather(local_ids, k_order, 1)
            weights = weights.to(tl.float32)
            tl.store(as_pointer(ids_address, tl.int32, 16) + dst_offsets, local_ids, k_offsets < self.top_k)
            weight_ptrs = as_pointer(weights_address, tl.float32, 16) + dst_offsets
            tl.store(weight_ptrs, tl.gather(weights, k_order, 1), k_offsets < self.top_k)

            # Record locally which sums the combine will receive. A token with an invalid expert id must still wait
            # for its flags, so the extra last column, which belongs to no rank, marks it.
            first_expert = tl.min(tl.where(local_ids < 0, self.experts_per_rank, local_ids), 1)
            is_sent = first_expert < self.experts_per_rank
            has_invalid_expert = tl.max(((ids >= self.num_experts) & (weights != 0)).to(tl.int32), 1) > 0
            tl.store(self.combine_row_map + token_ids * (world_size + 1) + peer, tl.where(is_sent, slot_ids, SKIPPED))
            marker_ptrs = self.combine_row_map + token_ids * (world_size + 1) + world_size
            tl.store(marker_ptrs, tl.where(has_invalid_expert, INVALID, SKIPPED), peer_offset == 0)
            if is_present(self.entry_map):
                first_indices = (peer * capacity + token_ids[:, None]) * self.top_k
                indices = first_indices + tl.cumsum(is_on_peer.to(tl.int32), 1) - 1
                is_on_no_rank = entry_mask & (peer_offset == 0) & ((ids < 0) | (ids >= self.num_experts))
                tl.store(self.entry_map + entries, tl.where(is_on_peer, indices, SKIPPED), is_on_peer | is_on_no_rank)

            # Send the tokens now, or record the key by which `DispatchSender` orders them. Then release the flag.
            if is_present(self.rows):
                self.rows.send(self.rows, comm, self.slots, peer, slot_ids, is_sent)
            else:
                tl.store(self.first_expert_ids + slot_ids, tl.where(is_sent, first_expert, -1))
            flag = peer_base + CHUNK_FLAG_OFFSET + 8 * (world_size * capacity + batch)
            ptx.store_flag_release(flag, _load_peer_epoch(comm, peer), "sys")


class RoutingReceiver(KernelStruct):
    """Waits for the routing metadata of all slots, with one CTA per source rank."""

    capacity: int
    slots_per_flag: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, peer_offset: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        first_flag = world_size * self.capacity + peer_offset * (self.capacity // self.slots_per_flag)
        num_flags = self.capacity // self.slots_per_flag
        epoch = load_epoch(comm)
        source_rank = (comm.rank + world_size - peer_offset) % world_size
        wait_chunks(comm, epoch, (first_flag, num_flags, 1, 0, 0), (source_rank, 0))


class DispatchSender(KernelStruct):
    """Sends the tokens in the order in which the destination ranks' grouped GEMMs first need them."""

    slots: TokenBufferLayout
    rows: TokenSource
    send_order: SortMetadata  # the slots, sorted by their first local expert
    interval_ns: int  # the minimum time from one batch to the next, over all CTAs
    batch_rows: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta_id: tl.tensor, num_ctas: tl.tensor) -> None:
        num_rows = tl.load(self.send_order.num_padded_rows)
        send_time = ptx.read_globaltimer() + cta_id * self.interval_ns
        for start in range(cta_id * self.batch_rows, num_rows, num_ctas * self.batch_rows):
            indices = start + tl.arange(0, self.batch_rows)
            slot_ids = tl.load(self.send_order.sorted_to_expanded + indices, indices < num_rows, other=0)
            mask = indices < num_rows
            peers = (comm.rank + slot_ids // self.slots.capacity) % len(comm.peer_bases)
            ptx.sleep_until(send_time)
            send_time += num_ctas * self.interval_ns
            self.rows.send(self.rows, comm, self.slots, peers, slot_ids, mask)
            _release_slots(comm, peers, slot_ids, mask)


class DispatchReceiver(KernelStruct):
    """Waits for the tokens of each batch of sorted rows, and then sets a tile flag for the concurrent GEMM."""

    slots: TokenBufferLayout
    metadata: SortMetadata
    top_k: tl.constexpr
    permuted_rows: Tensor | None  # if present, the rows are permuted into it before their flag is set
    rows_per_flag: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta_id: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        epoch = load_epoch(comm)
        for batch in range(cta_id, tl.load(self.metadata.num_padded_rows) // self.rows_per_flag, num_ctas):
            rows = batch * self.rows_per_flag + tl.arange(0, self.rows_per_flag)
            entries = tl.load(self.metadata.sorted_to_expanded + rows)
            slot_ids = entries // self.top_k
            source_ranks = (comm.rank + world_size - slot_ids // self.slots.capacity) % world_size
            flags = comm.local_base + CHUNK_FLAG_OFFSET + 8 * slot_ids
            ptx.wait_flags_per_thread(flags, entries >= 0, epoch, comm.status, comm.signature, source_ranks)
            if is_present(self.permuted_rows):
                dst_rows = self.permuted_rows + rows.to(tl.int64) * self.slots.row_bytes
                src_rows = self.slots.get_rows_address(self.slots, comm, comm.rank, slot_ids, tl.uint8)
                self.slots.copy_rows(self.slots, dst_rows, src_rows, entries >= 0)
            ptx.store_flag_release(comm.local_base + TILE_FLAG_OFFSET + 8 * batch, epoch, "gpu")


class CombineSender(KernelStruct):
    """Follows the GEMM backwards through the sorted rows. At a token's last row to finish, it sends the token's sum.

    Most tokens are complete only near the end. The very last rows belong to local tokens, which need no link.
    """

    slots: TokenBufferLayout
    unpermute: UnpermuteParams  # sums the rows of a slot
    metadata: SortMetadata
    gemm_dependency: GemmTileDependency | None
    num_persistent_ctas: int  # any further CTAs become resident when the GEMM ends, and each takes one final batch
    interval_ns: int  # the minimum time that a CTA takes per sum, on average
    batch_rows: tl.constexpr  # rows per release
    sums_in_flight: tl.constexpr
    sums_in_fp32: bool  # the rows are FP16, and a slot is twice as long as a row

    @triton.jit
    def run(self, comm: DeviceComm, cta_id: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        num_batches = tl.load(self.metadata.num_padded_rows) // self.batch_rows
        num_ready_tiles = 0
        send_time = tl.cast(ptx.read_globaltimer(), tl.int32)

        # The persistent CTAs stride through the first batches, and each tail CTA takes one of the rest.
        num_strided_batches = tl.maximum(num_batches - (num_ctas - self.num_persistent_ctas), 0)
        begin = tl.where(
            cta_id < self.num_persistent_ctas, cta_id, num_strided_batches + cta_id - self.num_persistent_ctas
        )
        end = tl.where(cta_id < self.num_persistent_ctas, num_strided_batches, tl.minimum(begin + 1, num_batches))
        for batch in range(begin, end, self.num_persistent_ctas):
            first_row = (num_batches - 1 - batch) * self.batch_rows
            offsets = tl.arange(0, self.batch_rows)
            slot_ids, term_counts = self.get_finished_rows(self, first_row + offsets)
            num_finished = tl.sum((term_counts > 0).to(tl.int32))
            if num_finished > 0:
                if is_present(self.gemm_dependency):
                    num_ready_tiles = self.gemm_dependency.wait(
                        self.gemm_dependency, comm, first_row, self.batch_rows, num_ready_tiles
                    )
                # Sort by term count, so that the sums in flight together take similar times.
                work_items = tl.sort(term_counts << SLOT_BITS | slot_ids, descending=True)
                for start in range(0, num_finished, self.sums_in_flight):
                    items_in_flight = tl.gather(work_items, start + tl.arange(0, self.sums_in_flight), 0)
                    send_time = self.send_sums(self, comm, items_in_flight, send_time)
                peers = (comm.rank + world_size - slot_ids // self.slots.capacity) % world_size
                _release_slots(comm, peers, slot_ids, term_counts > 0)

    @triton.jit
    def get_finished_rows(self, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Return each row's slot, and the number of rows to sum if it is that token's last to finish, or else 0."""
        entries = tl.load(self.metadata.sorted_to_expanded + rows)
        k_offsets = tl.arange(0, next_power_of_2(self.unpermute.top_k))[None, :]
        slot_ids = tl.maximum(entries, 0) // self.unpermute.top_k
        mask = (entries >= 0)[:, None] & (k_offsets < self.unpermute.top_k)
        row_map_ptrs = self.metadata.expanded_to_sorted + slot_ids[:, None] * self.unpermute.top_k + k_offsets
        token_rows = tl.load(row_map_ptrs, mask, other=-1)
        is_last = tl.min(tl.where(token_rows < 0, 2**30, token_rows), 1) == rows
        if is_present(self.gemm_dependency) and self.slots.align == 16:
            # The token's other rows were written earlier and have left L2, so prefetch them.
            row_bytes = self.slots.row_bytes // 2 if self.sums_in_fp32 else self.slots.row_bytes
            addresses = self.unpermute.rows.to(tl.int64) + token_rows.to(tl.int64) * row_bytes
            thread_limit = tl.where(is_last[:, None] & (token_rows > rows[:, None]), THREADS, 0)
            ptx.prefetch_l2(addresses, 0, thread_limit, row_bytes)
        return slot_ids, tl.where(is_last, tl.sum((token_rows >= 0).to(tl.int32), 1), 0)

    @triton.jit
    def send_sums(self, comm: DeviceComm, work_items: tl.tensor, send_time: tl.tensor) -> tl.tensor:
        """Send the sums of `work_items`, each `term_count << SLOT_BITS | slot`, and return the next send time.

        Send times are the low 32 bits of the global timer, and wrap around.
        """
        world_size: tl.constexpr = len(comm.peer_bases)
        slot_ids = work_items & (1 << SLOT_BITS.value) - 1
        term_counts = work_items >> SLOT_BITS
        peer_offsets = slot_ids // self.slots.capacity

        # Apply the rate limit, to remote sums only. A CTA that has fallen behind may catch up by one batch.
        now = ptx.read_globaltimer()
        max_lag = self.batch_rows * self.interval_ns
        delay = send_time - tl.cast(now, tl.int32)
        delay = tl.where((delay < -max_lag) | (delay > max_lag), -max_lag, delay)
        ptx.sleep_until(now + delay)
        start_time = tl.cast(now, tl.int32) + delay
        send_time = start_time + tl.sum(tl.where((term_counts > 0) & (peer_offsets > 0), self.interval_ns, 0))

        # Store each sum directly into its slot on the token's source rank.
        peers = (comm.rank + world_size - peer_offsets) % world_size
        dtype: tl.constexpr = tl.float32 if self.sums_in_fp32 else self.unpermute.rows.dtype.element_ty
        dst_rows = self.slots.get_rows_address(self.slots, comm, peers, slot_ids, dtype)
        mask = term_counts > 0
        num_column_blocks = tl.cdiv(self.unpermute.num_columns, self.unpermute.block_n)
        self.unpermute.store_sums(self.unpermute, slot_ids, mask, dst_rows, (0, num_column_blocks), tl.max(term_counts))
        return send_time


class CombineReceiver(KernelStruct):
    """Waits for the ranks' sums for each local token, and adds them in rank order."""

    unpermute: UnpermuteParams  # its row map is `RoutingSender.combine_row_map`
    out: Pointer
    num_tokens: int
    num_column_splits: int  # the number of CTAs that share a token's columns
    block_m: tl.constexpr

    @triton.jit
    def run(self, comm: DeviceComm, cta_id: tl.tensor, num_ctas: tl.tensor) -> None:
        world_size: tl.constexpr = len(comm.peer_bases)
        epoch = load_epoch(comm)
        peers = tl.arange(0, next_power_of_2(world_size))[None, :]
        num_column_blocks = tl.cdiv(self.unpermute.num_columns, self.unpermute.block_n)
        for index in range(cta_id, tl.cdiv(self.num_tokens, self.block_m) * self.num_column_splits, num_ctas):
            token_ids = tl.arange(0, self.block_m) + index // self.num_column_splits * self.block_m
            split = index % self.num_column_splits
            token_mask = token_ids < self.num_tokens

            # Wait for every rank to which these tokens were dispatched.
            row_map_ptrs = self.unpermute.row_map + token_ids[:, None] * self.unpermute.top_k + peers
            slot_ids = tl.load(row_map_ptrs, token_mask[:, None] & (peers < world_size), other=-1)
            flags = comm.local_base + CHUNK_FLAG_OFFSET + 8 * slot_ids
            ptx.wait_flags_per_thread(flags, slot_ids >= 0, epoch, comm.status, comm.signature, peers)

            # Sum this CTA's columns.
            out_ptrs = self.out + token_ids.to(tl.int64) * self.unpermute.num_columns
            first_block = split * num_column_blocks // self.num_column_splits
            end_block = (split + 1) * num_column_blocks // self.num_column_splits
            self.unpermute.store_sums(
                self.unpermute, token_ids, token_mask, out_ptrs, (first_block, end_block), self.unpermute.top_k
            )
