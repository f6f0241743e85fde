"""This module builds the kernel launches that run a collective over peer memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distgemm.comm.transfer import EMPTY_SLICE, CollectiveDesc, Slice, as_bytes
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.hardware import MAX_LL_BYTES
from distgemm.int_math import cdiv
from distgemm.kernels.comm import bulk, low_latency, signal_pad
from distgemm.kernels.comm.bulk import (
    CopyReceiver,
    GemmTileDependency,
    LocalCopy,
    NvlsReducer,
    PushSender,
    RankSlices,
    ReduceReceiver,
)
from distgemm.kernels.comm.low_latency import BLOCK_WORDS, LL_LINE_WORDS, LLSlices
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES, DeviceComm
from distgemm.kernels.struct import KernelStruct
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target

BuildResult = tuple[Sequence[Tensor | None], list[KernelLaunch]]  # an operation's outputs and its launches

NVLS_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_LL_WORD_BYTES = 4  # of data
_VECTOR_BYTES = 16  # of the widest load, and of one multimem instruction
_EXCLUDED = -1  # in `RankSlices.sizes`


def fits_ll_protocol(sizes: Sequence[int], dtype: torch.dtype, op: str | None) -> bool:
    """Return whether the LL protocol can send slices with these element counts, and reduce them with `op`."""
    if op is not None and dtype.itemsize not in (2, 4):
        return False
    sizes_bytes = [size * dtype.itemsize for size in sizes]
    return all(nbytes % _LL_WORD_BYTES == 0 and nbytes <= MAX_LL_BYTES for nbytes in sizes_bytes)


def build_ll_collective(
    target: Target, workspace: SymmetricWorkspace, x: Tensor, desc: CollectiveDesc, max_slice_size: int
) -> BuildResult:
    """Build a collective with the LL protocol. `max_slice_size` is the largest slice on any rank, in elements."""
    out = x.new_empty(desc.shape)
    return [out], [make_ll_launch(workspace, x, out, desc, max_slice_size)]


def make_ll_launch(
    workspace: SymmetricWorkspace, x: Tensor | None, out: Tensor, desc: CollectiveDesc, max_slice_size: int
) -> KernelLaunch:
    """Return the launch of an LL collective. If `x` is None, the previous GEMM's epilogue sends the data."""

    def make_ll_slices(tensor: Tensor, slices: Sequence[Slice | None]) -> LLSlices:
        present_slices = [element_slice or EMPTY_SLICE for element_slice in slices]
        return LLSlices(
            base=tensor if desc.op else as_bytes(tensor),  # so that one compiled kernel copies every dtype
            starts=tuple(start * out.itemsize // _LL_WORD_BYTES for start, _ in present_slices),
            counts=tuple(size * out.itemsize // _LL_WORD_BYTES for _, size in present_slices),
        )

    num_lines = cdiv(max_slice_size * out.itemsize // _LL_WORD_BYTES, LL_LINE_WORDS.value)
    num_data_ctas = cdiv(num_lines * LL_LINE_WORDS.value, BLOCK_WORDS.value)
    comm = workspace.make_device_comm(desc.signature)
    source = None if x is None else make_ll_slices(x, desc.sends)
    return KernelLaunch(
        kernel=low_latency.ll_collective_kernel,
        grid=1 + num_data_ctas,  # CTA 0 exchanges the handshakes
        args=(comm, source, make_ll_slices(out, desc.receives), num_lines, desc.op),
        num_warps=BLOCK_WORDS.value // 32,
        maxnreg=64,
    )


def build_bulk_collective(
    target: Target, workspace: SymmetricWorkspace, x: Tensor, desc: CollectiveDesc
) -> BuildResult:
    """Build a collective with the bulk protocol, in as many rounds as the receive buffer requires."""
    out = x.new_empty(desc.shape)
    launches: list[KernelLaunch] = []
    for round_offset in get_round_offsets(workspace, x, desc):
        launches += build_bulk_round(target, workspace, x, out, desc, round_offset)
    return [out], launches


def get_round_offsets(workspace: SymmetricWorkspace, x: Tensor, desc: CollectiveDesc) -> range:
    """Return the offset in each slice, in elements, at which each round starts.

    A round moves at most one slot of the receive buffer between each pair. Both ranks of a pair know how many rounds
    they need, so the ranks need not agree on the total.
    """
    max_slice_size = max((element_slice or EMPTY_SLICE).size for element_slice in (*desc.sends, *desc.receives))
    return range(0, max(max_slice_size, 1), workspace.slot_bytes // x.itemsize)


def build_bulk_round(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    out: Tensor,
    desc: CollectiveDesc,
    round_offset: int,
    gemm_dependency: GemmTileDependency | None = None,
    interval_ns: int | None = None,
) -> tuple[KernelLaunch, KernelLaunch]:
    """Return the handshake launch and the send/recv launch of one round of the bulk protocol.

    Args:
        round_offset: how many elements of each slice the earlier rounds have moved.
        gemm_dependency: the GEMM that writes `x` while the senders run, if any.
        interval_ns: the minimum time between two chunks, in nanoseconds, or None for no rate limit.
    """
    rank = workspace.rank
    world_size = workspace.world_size
    slot_bytes = workspace.slot_bytes
    comm = workspace.make_device_comm(desc.signature)
    is_active = [
        _is_pair_active(send, recv, round_offset) for send, recv in zip(desc.sends, desc.receives, strict=True)
    ]

    def make_rank_slices(tensor: Tensor, slices: Sequence[Slice | None]) -> RankSlices:
        starts = []
        sizes = []
        for peer, element_slice in enumerate(slices):
            start, size = element_slice or EMPTY_SLICE
            remaining_bytes = max(size - round_offset, 0) * x.itemsize
            starts.append((start + round_offset) * x.itemsize)
            sizes.append(min(remaining_bytes, slot_bytes) if is_active[peer] else _EXCLUDED)
        return RankSlices(base=as_bytes(tensor), starts=tuple(starts), sizes=tuple(sizes))

    send_slices = make_rank_slices(x, desc.sends)
    out_slices = make_rank_slices(out, desc.receives)
    slot_offsets = tuple(range(0, world_size * slot_bytes, slot_bytes))
    recv_slices = RankSlices(base=workspace.recv_buffer, starts=slot_offsets, sizes=out_slices.sizes)
    size_checks = tuple(desc.compute_size_check(rank, peer) for peer in range(world_size))
    align = get_alignment(send_slices, out_slices)

    sender = PushSender(
        source=send_slices,
        size_checks=size_checks,
        stride=1,
        gemm_dependency=gemm_dependency,
        interval_ns=interval_ns,
        align=align,
    )
    remote_send_sizes = [size for peer, size in enumerate(send_slices.sizes) if peer != rank]
    num_sender_ctas = min(target.sms, _count_chunks(remote_send_sizes))  # one chunk in flight per SM fills the link

    receiver: KernelStruct
    if desc.op is None:
        receiver = CopyReceiver(
            recv_slices=recv_slices, out=out_slices, local_source=send_slices, stride=1, align=align
        )
    elif out_slices.sizes[rank] <= 0:  # nothing is left to reduce, but the peers' empty chunks still have flags
        receiver = CopyReceiver(recv_slices=recv_slices, out=None, local_source=send_slices, stride=1, align=align)
    else:
        receiver = ReduceReceiver(
            out=out.view(-1)[round_offset:],
            local_source=x.view(-1)[send_slices.starts[rank] // x.itemsize :],
            sizes=(out_slices.sizes[rank], slot_bytes),
            op=desc.op,
            align=align,
        )
    output_sizes = [out_slices.sizes[rank]] if desc.op else out_slices.sizes
    num_receiver_ctas = min(4 * target.sms, _count_chunks(output_sizes))

    handshake = build_handshake(comm, recv_slices, size_checks)
    send_recv = make_send_recv_launch(
        comm, sender, num_sender_ctas, receiver, num_receiver_ctas, overlap_previous=gemm_dependency is not None
    )
    return handshake, send_recv


def _is_pair_active(send_slice: Slice | None, recv_slice: Slice | None, round_offset: int) -> bool:
    """Return whether a pair takes part in a round. It always does in the first, even if both slices are empty."""
    if send_slice is None or recv_slice is None:
        return False
    return round_offset == 0 or round_offset < max(send_slice.size, recv_slice.size)


def build_nvls_all_reduce(target: Target, workspace: SymmetricWorkspace, x: Tensor, signature: int) -> BuildResult:
    """Build an all-reduce that sums in the NVSwitch. The size of `x` is a multiple of 16 bytes."""
    out = x.new_empty(x.shape)
    comm = workspace.make_device_comm(signature)
    world_size = workspace.world_size
    max_round_bytes = world_size * workspace.slot_bytes
    launches = []
    for round_offset in range(0, x.nbytes, max_round_bytes):
        # Every rank copies its input into its own receive buffer, and reduces one shard of all the buffers.
        round_bytes = min(x.nbytes - round_offset, max_round_bytes)
        shard_bytes = cdiv(round_bytes, _VECTOR_BYTES * world_size) * _VECTOR_BYTES
        starts = tuple(min(rank * shard_bytes, round_bytes) for rank in range(world_size))
        sizes = tuple(min(shard_bytes, round_bytes - start) for start in starts)
        recv_slices = RankSlices(base=workspace.recv_buffer, starts=starts, sizes=sizes)
        out_slices = RankSlices(base=as_bytes(out)[round_offset:], starts=starts, sizes=sizes)
        local_copy = LocalCopy(
            source=as_bytes(x)[round_offset:], dst_range=(0, round_bytes), align=math.gcd(_VECTOR_BYTES, x.data_ptr())
        )
        reducer = NvlsReducer(
            multicast_base=workspace.multicast_base,
            shard_range=(starts[workspace.rank], sizes[workspace.rank]),
            dtype_name=NVLS_DTYPE_NAMES[x.dtype],
        )
        receiver = CopyReceiver(
            recv_slices=recv_slices, out=out_slices, local_source=None, stride=1, align=_VECTOR_BYTES
        )
        launches += [
            # The copy is a launch of its own, because the handshake tells the peers that it is complete.
            build_handshake(comm, None, (), local_copy, target),
            build_handshake(comm, recv_slices, (0,) * world_size),
            make_send_recv_launch(comm, reducer, target.sms, receiver, 2 * target.sms),
        ]
    return [out], launches


def build_peer_probe(target: Target, workspace: SymmetricWorkspace) -> BuildResult:
    """Build the first step of the startup self-test, which writes one word to every rank."""
    comm = workspace.make_device_comm(0)
    return [], [KernelLaunch(kernel=signal_pad.probe_peers_kernel, grid=workspace.world_size, args=(comm,))]


def build_handshake(
    comm: DeviceComm,
    recv_slices: RankSlices | None,
    size_checks: tuple[int, ...],
    local_copy: LocalCopy | None = None,
    target: Target | None = None,
) -> KernelLaunch:
    """Return the launch that sends this rank's handshakes, runs `local_copy`, or both. A copy needs the `target`."""
    num_copy_ctas = 0
    if local_copy and target:
        _, copy_bytes = local_copy.dst_range
        num_copy_ctas = min(8 * target.sms, cdiv(copy_bytes, CHUNK_BYTES.value))
    return KernelLaunch(
        kernel=bulk.handshake_kernel,
        grid=max(len(comm.peer_bases), num_copy_ctas),
        args=(comm, recv_slices, size_checks, local_copy),
    )


def make_send_recv_launch(
    comm: DeviceComm,
    sender: KernelStruct,
    num_sender_ctas: int,
    receiver: KernelStruct,
    num_receiver_ctas: int,
    overlap_previous: bool = False,
    launch_pdl: bool = True,
) -> KernelLaunch:
    """Return a launch of `send_recv_kernel`. With `overlap_previous`, its senders overlap the previous GEMM."""
    return KernelLaunch(
        kernel=bulk.send_recv_kernel,
        grid=num_sender_ctas + num_receiver_ctas,
        args=(comm, sender, receiver, num_sender_ctas, overlap_previous),
        maxnreg=bulk.MAX_REGISTERS,
        launch_pdl=launch_pdl,
    )


def split_send_recv(launch: KernelLaunch) -> tuple[KernelLaunch, KernelLaunch]:
    """Split a send/recv launch into its senders and its receivers, to be launched before and after a GEMM.

    The senders are launched without PDL, because their CTAs spread most evenly over an idle GPU.
    """
    comm, _, receiver, num_sender_ctas, _ = launch.args
    send_launch = replace(launch, grid=num_sender_ctas, launch_pdl=False)
    recv_launch = replace(
        launch, kernel=bulk.overlapped_recv_kernel, grid=launch.grid - num_sender_ctas, args=(comm, receiver)
    )
    return send_launch, recv_launch


def get_alignment(*rank_slices: RankSlices) -> int:
    """Return the largest power of 2, up to 16, that divides all the slices' addresses and sizes."""
    alignment = _VECTOR_BYTES
    for slices in rank_slices:
        byte_counts = [value for value in (*slices.starts, *slices.sizes) if value > 0]
        alignment = math.gcd(alignment, slices.base.data_ptr(), *byte_counts)
    return alignment


def _count_chunks(sizes: Sequence[int]) -> int:
    """Count the chunks of slices that start at chunk boundaries. An excluded slice has none. The minimum is 1."""
    return max(sum(size // CHUNK_BYTES.value + 1 for size in sizes), 1)
