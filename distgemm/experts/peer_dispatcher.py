"""Build the dispatch and combine launches over peer memory. `kernels/comm/moe_all_to_all.py` has the protocol."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import as_bytes
from distgemm.comm.transports.peer_launches import make_send_recv_launch
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.experts.local_forward import ExpertForwardBuilder, ExpertWeights
from distgemm.formats import TensorOrQuantized
from distgemm.fused.launch_order import GemmLaunchBuilder, LaunchOrder, RateLimit, order_launches
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.grouped_builder import DispatchDependency, GroupedGemmBuilder
from distgemm.gemm.partials import get_partial_dtype
from distgemm.gemm.permute import SortLayout, make_unpermute_params
from distgemm.gemm.quantize_activations import get_quantizer
from distgemm.int_math import cdiv
from distgemm.kernels.comm.bulk import GemmTileDependency
from distgemm.kernels.comm.moe_all_to_all import (
    SLOT_BITS,
    CombineReceiver,
    CombineSender,
    DispatchReceiver,
    DispatchSender,
    RoutingReceiver,
    RoutingSender,
    TokenBufferLayout,
    TokenSource,
    barrier_kernel,
)
from distgemm.kernels.comm.signal_pad import MAX_TILES
from distgemm.kernels.gemm.epilogues import SignalingEpilogue
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.kernels.struct import AlignedInt
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target

logger = logging.getLogger(__name__)

LOW_LATENCY_MAX_TOKENS = 256  # up to this many tokens per rank, inference uses the low-latency mode
ROUTING_SLOTS_PER_FLAG = 64
PERMUTED_ROWS_PER_FLAG = 4

# The limits of what a workspace's flags can serve, over all source ranks.
MAX_SLOTS = 2**SLOT_BITS.value
MAX_DISPATCHED_ENTRIES = 2**21

# What a sender CTA moves between two flag releases.
DISPATCH_BATCH_BYTES = 2**14
COMBINE_BATCH_BYTES = 2**16
MAX_BATCH_ROWS = 16

COMBINE_SEND_TILE_ELEMENTS = 4096
COMBINE_RECV_TILE_ELEMENTS = 1024


class DispatchConfig(NamedTuple):
    """The settings on which all ranks must agree. They are part of the collective signature."""

    num_experts: int  # of all ranks
    tokens_per_round: int  # each rank's token capacity in one round
    max_tokens: int  # each rank's token capacity over all rounds
    training: str = ""  # "forward" or "backward" in training, and empty in inference


def get_slot_bytes(x: Tensor, top_k: int) -> int:
    """Return the bytes that one token slot needs. It holds a token and later its partial sum, which may be wider."""
    row_bytes = x.shape[1] * get_partial_dtype(x.dtype).itemsize
    return row_bytes + 256 + 8 * top_k  # with scales and routing metadata


def get_token_capacity(workspace: SymmetricWorkspace, x: Tensor, top_k: int) -> int:
    """Return how many tokens from each rank fit in the workspace."""
    world_size = len(workspace.peer_bases)
    return min(
        workspace.slot_bytes // get_slot_bytes(x, top_k),
        MAX_SLOTS // world_size,
        MAX_DISPATCHED_ENTRIES // (world_size * top_k),
    )


class PeerTokenDispatcher:
    """Builds the communication of one MoE pass. Use it inside a launch builder.

    A pass calls `build_routing_exchange`, then `build_dispatch`, and then one of the `build_combine` methods.
    `num_local_entries` bounds the entries that this rank receives, if the ranks have counted them on the host.

    Attributes:
        recv_ids: Each slot's local expert ids, [num_slots, top_k], in the receive buffer.
        recv_weights: Each slot's routing weights, [num_slots, top_k], in the receive buffer.
        recv_rows: Each slot's token, as it was sent, in the receive buffer.
        barrier: The launch that starts a collective. Once it has ended, every peer's receive buffer is free.
    """

    def __init__(
        self,
        target: Target,
        workspace: SymmetricWorkspace,
        x: Tensor,
        topk_ids: Tensor,
        experts: ExpertWeights,
        config: DispatchConfig,
        num_local_entries: int | None,
    ) -> None:
        self._target = target
        self._workspace = workspace
        self._x = x
        self._topk_ids = topk_ids
        self._experts = experts
        self._config = config
        self._num_local_entries = num_local_entries
        self._world_size = len(workspace.peer_bases)
        self._capacity = config.tokens_per_round
        self._num_slots = self._world_size * self._capacity
        self._top_k = topk_ids.shape[1]
        self._experts_per_rank = cdiv(config.num_experts, self._world_size)
        self._sum_dtype = get_partial_dtype(x.dtype)
        self._is_low_latency = config.tokens_per_round <= LOW_LATENCY_MAX_TOKENS and not config.training

        # Tokens travel in the format that fc1 takes.
        self._quantizer = get_quantizer(x, experts.gate_up, target.arch)
        self._send_rows = x
        self._quantize_launches: list[KernelLaunch] = []
        if self._quantizer:
            (self._send_rows,), self._quantize_launches = self._quantizer.build_quantize(target, x)

        signature = encode_signature(
            "moe", x.dtype, config.max_tokens, config, self._top_k, x.shape[1], self._quantizer
        )
        self._comm = workspace.make_device_comm(signature)
        self.barrier = KernelLaunch(barrier_kernel, self._world_size, (self._comm,))

        # The receive buffer holds all slots' ids, then their weights, then their rows, each aligned to 128 bytes.
        table_bytes = cdiv(self._num_slots * self._top_k * 4, 128) * 128
        self._weights_offset = table_bytes
        self._rows_offset = 2 * table_bytes
        self.recv_ids = self._view_slots(0, self._top_k, torch.int32)
        self.recv_weights = self._view_slots(self._weights_offset, self._top_k, torch.float32)
        self.recv_rows = self._view_slots(self._rows_offset, self._send_rows.shape[1], self._send_rows.dtype)

        # The routing exchange fills these two tables. Sorting the second gives the order in which tokens are sent.
        self._combine_row_map = x.new_empty((self._capacity, self._world_size + 1), dtype=torch.int32)
        self._first_expert_ids = x.new_empty(self._num_slots, dtype=torch.int32)
        send_layout = SortLayout(
            num_tokens=self._num_slots,
            top_k=1,
            num_experts=self._experts_per_rank,
            row_alignment=1,
            max_local_entries=self._num_slots,
        )
        sort_buffer, self._send_order_launches = send_layout.build_sort(self._first_expert_ids, x)
        self._send_order = send_layout.view_metadata(sort_buffer)

    def _view_slots(self, byte_offset: int, num_columns: int, dtype: torch.dtype) -> Tensor:
        """Return a [num_slots, num_columns] view of the receive buffer."""
        nbytes = self._num_slots * num_columns * dtype.itemsize
        return self._workspace.recv_buffer[byte_offset:][:nbytes].view(dtype).view(-1, num_columns)

    def _make_buffer_layout(self, rows: Tensor) -> TokenBufferLayout:
        """Return the layout of slots that each hold one of `rows`."""
        row_bytes = rows.shape[1] * rows.itemsize
        recv_offset = self._comm.recv_offset
        return TokenBufferLayout(
            capacity=self._capacity,
            byte_offsets=(recv_offset, recv_offset + self._weights_offset, recv_offset + self._rows_offset),
            row_bytes=AlignedInt(row_bytes),
            align=math.gcd(16, row_bytes, rows.data_ptr()),
        )

    def get_received_tokens(self) -> TensorOrQuantized:
        """Return `recv_rows` as an operand of fc1."""
        return self._quantizer.unpack(self.recv_rows) if self._quantizer else self.recv_rows

    def make_sort_layout(self, options: GemmOptions) -> tuple[SortLayout, float]:
        """Return the layout of the received entries once sorted, and an estimate of the rows per expert."""
        if self._num_local_entries is None:
            max_entries = self.recv_ids.numel()
            rows_per_expert = max(self._topk_ids.numel(), 1) * self._world_size / self._config.num_experts
        else:
            max_entries = max(self._num_local_entries, 1)
            rows_per_expert = max_entries / self._experts.num_local_experts
        layout = self._experts.make_sort_layout(
            self.recv_ids, max_entries, rows_per_expert, self._x.dtype, self._target.arch, options
        )

        reason = self._get_no_overlap_reason(layout)
        decision = f"do not overlap with the GEMMs: {reason}" if reason else "overlap with the GEMMs"
        logger.debug("moe: for x=%s and %s, dispatch and combine %s", list(self._x.shape), self._config, decision)
        return layout, rows_per_expert

    def _get_no_overlap_reason(self, layout: SortLayout) -> str | None:
        if self._is_low_latency:
            return "low-latency mode sends the tokens with their routing metadata"
        if self._target.arch < 90:
            return "GPUs before sm_90 have no programmatic dependent launch"
        if layout.row_alignment < WGMMA_M.value:
            return f"the experts have too few rows for tiles of {WGMMA_M.value}"
        return None

    def should_overlap(self, layout: SortLayout) -> bool:
        """Return whether dispatch and combine run concurrently with the grouped GEMMs."""
        return self._get_no_overlap_reason(layout) is None

    def can_permute_on_arrival(self, layout: SortLayout) -> bool:
        """Return whether the dispatch's receivers can copy each token to its sorted rows as it arrives."""
        return self.should_overlap(layout) and layout.max_padded_rows <= PERMUTED_ROWS_PER_FLAG * MAX_TILES

    # Routing metadata

    def build_routing_exchange(self, topk_weights: Tensor, entry_map: Tensor | None = None) -> list[KernelLaunch]:
        """Return the launches that fill `recv_ids` and `recv_weights`, and in low-latency mode `recv_rows` too.

        They also fill `entry_map`, if it is given, as `RoutingSender` describes.
        """
        slots_per_flag = 1 if self._is_low_latency else ROUTING_SLOTS_PER_FLAG
        sender = RoutingSender(
            slots=self._make_buffer_layout(self._send_rows),
            topk_ids=self._topk_ids,
            topk_weights=topk_weights,
            num_tokens=len(self._topk_ids),
            top_k=self._top_k,
            experts_per_rank=self._experts_per_rank,
            num_experts=self._config.num_experts,
            combine_row_map=self._combine_row_map,
            first_expert_ids=None if self._is_low_latency else self._first_expert_ids,
            entry_map=entry_map,
            rows=_make_token_source(self._send_rows) if self._is_low_latency else None,
            slots_per_flag=slots_per_flag,
        )
        receiver = RoutingReceiver(capacity=self._capacity, slots_per_flag=slots_per_flag)
        num_sender_ctas = min(self._num_slots // slots_per_flag, 4 * self._target.sms)
        transfer = make_send_recv_launch(self._comm, sender, num_sender_ctas, receiver, self._world_size)
        launches = [*self._quantize_launches, self.barrier, transfer]
        if not self._is_low_latency:
            launches += self._send_order_launches
        return launches

    # Dispatch

    def make_dispatch_dependency(self, layout: SortLayout, permutes: bool = False) -> DispatchDependency | None:
        """Return the flags for which a GEMM that reads the dispatched rows must wait, or None without overlap."""
        if not self.should_overlap(layout):
            return None
        flags_per_block = layout.row_alignment // _get_rows_per_flag(layout, permutes)
        return DispatchDependency(self._comm, flags_per_block)

    def build_dispatch(
        self,
        forward: ExpertForwardBuilder,
        build_gemm: GemmLaunchBuilder,
        rows: Tensor | None = None,
        permuted: Tensor | None = None,
    ) -> list[KernelLaunch]:
        """Return the launches of a dispatch and of the GEMM that follows it, overlapped where possible.

        The dispatch sends x, or else other `rows` with the same routing. They arrive in `recv_rows`, and are also
        copied to their sorted rows of `permuted` if it is given.
        """
        if self._is_low_latency:  # the routing exchange has already sent the tokens
            return build_gemm(overlap_previous=False)
        num_sms = self._target.sms
        overlaps = self.should_overlap(forward.layout)
        sender = self._make_dispatch_sender(rows)
        receiver = DispatchReceiver(
            slots=sender.slots,
            metadata=forward.metadata,
            top_k=self._top_k,
            permuted_rows=None if permuted is None else as_bytes(permuted),
            rows_per_flag=_get_rows_per_flag(forward.layout, permutes=permuted is not None),
        )
        if overlaps:  # the GEMM leaves space for one CTA per SM; receivers that copy need more of them
            num_receiver_ctas = max(num_sms // 16 if permuted is None else num_sms // 2, 1)
            num_sender_ctas = max(num_sms - num_receiver_ctas, 1)
        else:
            num_receiver_ctas = 2 * num_sms
            num_sender_ctas = 2 * num_sms
        transfer = make_send_recv_launch(self._comm, sender, num_sender_ctas, receiver, num_receiver_ctas)

        remote_fraction = 1 - 1 / self._world_size
        batch_bytes = sender.batch_rows * sender.slots.row_bytes
        rate_limit = RateLimit(bytes_per_interval=batch_bytes * remote_fraction, link_gbs=self._workspace.link_gbs)
        return order_launches(LaunchOrder.TRANSFER_FIRST, transfer, build_gemm, rate_limit, overlaps)

    def build_dispatch_without_experts(self, rows: Tensor | None = None) -> list[KernelLaunch]:
        """Return the dispatch of a rank that has no experts, and therefore only sends."""
        if self._is_low_latency:
            return []
        sender = self._make_dispatch_sender(rows)
        return [make_send_recv_launch(self._comm, sender, 2 * self._target.sms, sender, num_receiver_ctas=0)]

    def _make_dispatch_sender(self, rows: Tensor | None) -> DispatchSender:
        rows = self._send_rows if rows is None else rows
        slots = self._make_buffer_layout(rows)
        return DispatchSender(
            slots=slots,
            rows=_make_token_source(rows),
            send_order=self._send_order,
            interval_ns=0,
            batch_rows=_get_batch_rows(DISPATCH_BATCH_BYTES, slots.row_bytes),
        )

    # Combine

    def build_combine(
        self, forward: ExpertForwardBuilder, gemm: GroupedGemmBuilder, rows: Tensor, out: Tensor, apply_weights: bool
    ) -> list[KernelLaunch]:
        """Return the launches of `gemm`, which writes the sorted `rows`, and of their combine into `out`.

        With overlap, the senders follow the GEMM's tile flags. `apply_weights` multiplies by the routing weights.
        """
        scheduler = gemm.make_grouped_scheduler(reversed_rows=True)
        overlaps = self.should_overlap(forward.layout) and scheduler.count <= MAX_TILES
        if overlaps:
            dependency = GemmTileDependency(scheduler, gemm.config.block_m)  # in units of rows
            build_gemm = partial(gemm.build_with, scheduler, SignalingEpilogue(gemm.make_epilogue(rows), self._comm))
            num_tail_ctas = 2 * self._target.sms
        else:
            dependency = None
            build_gemm = partial(gemm.build_with, gemm.make_grouped_scheduler(), gemm.make_epilogue(rows))
            num_tail_ctas = 0
        sender = self._make_combine_sender(forward, rows, apply_weights, dependency, overlaps)
        transfer = self._make_combine_launch(out, sender, sender.num_persistent_ctas + num_tail_ctas)
        rate_limit = self._get_combine_rate_limit(sender)
        return [self.barrier, *order_launches(LaunchOrder.GEMM_FIRST, transfer, build_gemm, rate_limit, overlaps)]

    def build_combine_with_independent_gemm(
        self, forward: ExpertForwardBuilder, build_gemm: GemmLaunchBuilder, rows: Tensor, out: Tensor
    ) -> list[KernelLaunch]:
        """Return the launches that combine the finished `rows` into `out`, overlapped with another GEMM if possible."""
        overlaps = self.should_overlap(forward.layout)
        sender = self._make_combine_sender(forward, rows, apply_weights=False, dependency=None, overlaps=overlaps)
        transfer = self._make_combine_launch(out, sender, sender.num_persistent_ctas)
        rate_limit = self._get_combine_rate_limit(sender)
        return [self.barrier, *order_launches(LaunchOrder.SEND_GEMM_RECV, transfer, build_gemm, rate_limit, overlaps)]

    def build_combine_without_experts(self, out: Tensor) -> list[KernelLaunch]:
        """Return the combine of a rank that has no experts, and therefore only receives."""
        return [self.barrier, self._make_combine_launch(out, sender=None, num_sender_ctas=0)]

    def _get_combine_rate_limit(self, sender: CombineSender) -> RateLimit:
        """The interval is per CTA: in each, every persistent CTA may send one sum."""
        bytes_per_interval = sender.num_persistent_ctas * sender.slots.row_bytes
        return RateLimit(bytes_per_interval=bytes_per_interval, link_gbs=self._workspace.link_gbs, link_fraction=1.0)

    def _make_combine_sender(
        self,
        forward: ExpertForwardBuilder,
        rows: Tensor,
        apply_weights: bool,
        dependency: GemmTileDependency | None,
        overlaps: bool,
    ) -> CombineSender:
        slots = self._make_buffer_layout(rows)
        sums_in_fp32 = self._sum_dtype is not rows.dtype
        if sums_in_fp32:  # `align` must still hold for `rows`, which the kernel prefetches
            slots = replace(slots, row_bytes=AlignedInt(rows.shape[1] * self._sum_dtype.itemsize))
        batch_rows = _get_batch_rows(COMBINE_BATCH_BYTES, slots.row_bytes) if overlaps else 1

        # The FP32 stores of FP16 experts take more registers, so their tile is smaller.
        tile_elements = COMBINE_SEND_TILE_ELEMENTS // (self._sum_dtype.itemsize // self._x.itemsize)
        weights = self.recv_weights if apply_weights else None
        row_map = forward.metadata.expanded_to_sorted
        unpermute = make_unpermute_params(rows, row_map, weights, self._top_k, tile_elements)
        return CombineSender(
            slots=slots,
            unpermute=replace(unpermute, unroll=2, matches_fp32_stores=sums_in_fp32),
            metadata=forward.metadata,
            gemm_dependency=dependency,
            num_persistent_ctas=self._target.sms if overlaps else 4 * self._target.sms,
            interval_ns=0,
            batch_rows=batch_rows,
            sums_in_flight=min(tile_elements // unpermute.block_n, batch_rows),
            sums_in_fp32=sums_in_fp32,
        )

    def _make_combine_launch(self, out: Tensor, sender: CombineSender | None, num_sender_ctas: int) -> KernelLaunch:
        """Return the launch of `sender` and of the receivers that add the ranks' sums into `out`."""
        recv_sums = self._view_slots(self._rows_offset, out.shape[1], self._sum_dtype)
        num_terms = self._world_size + 1  # the last marks a token with an invalid expert id
        unpermute = make_unpermute_params(recv_sums, self._combine_row_map, None, num_terms, COMBINE_RECV_TILE_ELEMENTS)
        block_m = min(COMBINE_RECV_TILE_ELEMENTS // unpermute.block_n, MAX_BATCH_ROWS)

        # With few tokens, split each token's columns between CTAs.
        max_ctas = 4 * self._target.sms
        num_token_blocks = max(cdiv(len(out), block_m), 1)
        num_column_blocks = cdiv(unpermute.num_columns, unpermute.block_n)
        num_column_splits = max(min(max_ctas // num_token_blocks, num_column_blocks), 1)
        receiver = CombineReceiver(
            unpermute=replace(unpermute, unroll=min(num_terms, 9)),
            out=out,
            num_tokens=len(out),
            num_column_splits=num_column_splits,
            block_m=block_m,
        )
        num_receiver_ctas = min(num_token_blocks * num_column_splits, max_ctas)
        launch = make_send_recv_launch(self._comm, sender or receiver, num_sender_ctas, receiver, num_receiver_ctas)
        if self._target.arch < 90:  # no GEMM shares the SM, so the kernel may use more registers
            return replace(launch, maxnreg=128)
        return launch


def _make_token_source(rows: Tensor) -> TokenSource:
    return TokenSource(base=as_bytes(rows), row_stride=AlignedInt(rows.shape[1] * rows.itemsize))


def _get_rows_per_flag(layout: SortLayout, permutes: bool) -> int:
    """Return how many sorted rows share one of the flags that the dispatch's receivers set."""
    return PERMUTED_ROWS_PER_FLAG if permutes else layout.row_alignment


def _get_batch_rows(batch_bytes: int, row_bytes: int) -> int:
    return min(previous_power_of_2(batch_bytes // row_bytes), MAX_BATCH_ROWS)


def previous_power_of_2(count: int) -> int:
    """Return the largest power of two up to `count`, and at least 1."""
    return max(next_power_of_2(count + 1) // 2, 1)
