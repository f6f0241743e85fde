"""All-gather overlapped with the GEMM that consumes it: the forward pass of a column-parallel linear layer.

`all_gather_linear` decides once per shape whether to overlap. If so, `build_all_gather_gemm` gives three launches:

1. Handshake: copy the local rows into this rank's receive buffer, and tell each peer that the buffer is free.
2. Transfer: push the local rows to the same offset of every peer's receive buffer, with one flag per 16 KiB chunk.
3. GEMM, concurrent with 2: read the receive buffer in place, local rows first. Each tile waits for the flags of its
   rows (`AllGatherScheduler.wait_for_inputs`).

The buffer is free again when the last GEMM that reads it ends; the next operation's handshake tells the peers.
docs/overlap.md has the timeline.
"""

from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.algorithm import cache_by_shape
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import as_bytes, sizes_to_slices
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.fused.chunking import merge_rounds, plan_rounds, split_rounds
from distgemm.fused.launch_order import LaunchOrder, order_launches
from distgemm.fused.overlap import OverlapQuery, get_chunk_rate_limit, log_decision, should_overlap_by_rows
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_current_options
from distgemm.gemm.dequantize_weight import maybe_dequantize_weight
from distgemm.gemm.linear import check_linear, has_kernel, linear
from distgemm.gemm.quantize_activations import ActivationQuantizer, get_quantizer
from distgemm.kernels.comm.bulk import CopyReceiver, LocalCopy, PushSender, RankSlices
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES, DeviceComm
from distgemm.kernels.gemm.tile_schedulers import AllGatherScheduler
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, get_arch, supports_kernels

OPERATION = "all_gather_linear"


def all_gather_linear(
    x: Tensor,
    weight: TensorOrQuantized,
    group: Group,
    split_sizes: tuple[int, ...],
    bias: Tensor | None = None,
    activation: str | None = None,
    save_preactivation: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute `activation(all_gather(x) @ weight.T + bias)`.

    Args:
        x: This rank's rows, [split_sizes[rank], K].
        weight: This rank's shard, [N, K], in the dtype of `x` or quantized.
        group: The tensor-parallel group.
        split_sizes: The row count of each rank. Their sum is M.
        bias: [N].
        activation: The name of an activation. A gated one halves the output's columns.
        save_preactivation: Whether to return the values before the activation too.

    Returns:
        The output [M, N], and the pre-activation [M, N] or None.

    Raises:
        ValueError: The shapes, dtypes or devices do not match.
    """
    options = get_current_options(x.dtype, activation, save_preactivation)
    quantizer, rounds = _plan_all_gather(group, x, weight, bias, split_sizes, options)
    transport = group.peer_transport

    # No overlap: gather, then multiply.
    if not (rounds and transport):
        gathered: TensorOrQuantized
        if quantizer and quantizer.interleave:  # quantize first, so that fewer bytes travel
            quantized_rows = run_builder(quantizer.build_quantize, x.device, x)[0]
            gathered = quantizer.unpack(collectives.all_gather(quantized_rows, group, split_sizes, OPERATION))
        else:
            gathered = collectives.all_gather(x, group, split_sizes, OPERATION)
        return linear(gathered, weight, bias, activation, save_preactivation, allow_clusters=False)

    # Overlap. `run` calls the builder once per shape, caches its launches, and replays them on later calls.
    if len(rounds) == 1:
        return transport.run(build_all_gather_gemm, x.contiguous(), weight, bias, split_sizes, options)

    # The gathered rows exceed the receive buffer: repeat the overlapped operation for each round.
    x_rounds = x.contiguous().split([round_sizes[group.rank] for round_sizes in rounds])
    results = [
        transport.run(build_all_gather_gemm, x_round, weight, bias, round_sizes, options, split_sizes)
        for x_round, round_sizes in zip(x_rounds, rounds, strict=True)
    ]
    outputs, preactivations = zip(*results, strict=True)
    out = merge_rounds(outputs, rounds)
    preactivation = merge_rounds(preactivations, rounds) if save_preactivation else None
    return out, preactivation


class _AllGatherPlan(NamedTuple):
    """The decisions that depend only on shapes."""

    quantizer: ActivationQuantizer | None  # quantizes x for a quantized GEMM
    rounds: list[tuple[int, ...]]  # the split sizes of each overlapped round; empty for no overlap


@cache_by_shape
def _plan_all_gather(
    group: Group,
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    split_sizes: tuple[int, ...],
    options: GemmOptions,
) -> _AllGatherPlan:
    """Validate the arguments, and decide whether to overlap and in how many rounds."""
    collectives.check_device(x, group)
    check_linear(x, weight, bias, options.activation)
    num_rows = sum(split_sizes)
    num_columns = x.shape[1]

    # If the weight permutes the columns of x, x is gathered unchanged and `linear` permutes it afterwards.
    permutes_columns = isinstance(weight, QuantizedTensor) and weight.permutation is not None
    quantizer = None
    if not permutes_columns and supports_kernels(x.device) and num_columns:
        quantizer = get_quantizer(x, weight, get_arch(x.device))
    row_bytes = quantizer.row_bytes if quantizer else num_columns * x.itemsize

    byte_slices = sizes_to_slices(split_sizes, row_bytes)
    query = OverlapQuery(
        operation=OPERATION,
        collective="all_gather",
        algorithm=collectives.select_sharded_algorithm(group, "all_gather", byte_slices, torch.uint8),
        num_rows=num_rows,
        num_columns=num_columns,
        row_bytes=row_bytes,
    )
    if permutes_columns:
        overlaps = log_decision(query, False, "the weight permutes the columns of x")
    elif not has_kernel(x.dtype, isinstance(weight, QuantizedTensor)):
        overlaps = log_decision(query, False, f"no GEMM kernel takes dtype={x.dtype} with this weight")
    else:
        overlaps = should_overlap_by_rows(group, query)
    if not (overlaps and group.peer_transport):
        return _AllGatherPlan(quantizer=quantizer, rounds=[])

    slot_bytes = group.peer_transport.workspace.slot_bytes  # the receive buffer has one slot per rank
    if num_rows * row_bytes <= slot_bytes * group.size:
        return _AllGatherPlan(quantizer=quantizer, rounds=[split_sizes])
    return _AllGatherPlan(quantizer=quantizer, rounds=plan_rounds(split_sizes, slot_bytes // row_bytes))


def build_all_gather_gemm(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    split_sizes: tuple[int, ...],
    options: GemmOptions,
    full_split_sizes: tuple[int, ...] = (),
) -> BuildResult:
    """Return `[out, preactivation]` and the launches of one overlapped round.

    If there are several rounds, `full_split_sizes` gives the row counts of all rounds together. It is part of the
    collective signature, which the handshake compares between ranks.
    """
    check_linear(x, weight, bias, options.activation)
    rank = workspace.rank
    num_rows = sum(split_sizes)
    num_columns = x.shape[1]
    first_local_row = sum(split_sizes[:rank])
    quantizer = get_quantizer(x, weight, target.arch)
    row_bytes = quantizer.row_bytes if quantizer else num_columns * x.itemsize
    signature = encode_signature(
        OPERATION, x.dtype, num_rows * num_columns, num_columns, split_sizes, full_split_sizes, quantizer
    )
    comm = workspace.make_device_comm(signature)

    # The receive buffer holds all ranks' rows in rank order. It is the GEMM's A operand.
    recv_buffer = workspace.recv_buffer[: num_rows * row_bytes].view(num_rows, row_bytes)
    byte_offsets, byte_counts = zip(*sizes_to_slices(split_sizes, row_bytes), strict=True)
    recv_slices = RankSlices(recv_buffer, byte_offsets, byte_counts)
    gathered = quantizer.unpack(recv_buffer) if quantizer else recv_buffer.view(x.dtype)
    weight, launches = maybe_dequantize_weight(target, gathered, weight, options)

    # 1. Write the local rows into the receive buffer, and send the handshake.
    no_checks = (0,) * len(split_sizes)  # the signature already covers every rank's size
    if quantizer:
        launches.append(quantizer.make_launch(x, recv_buffer[first_local_row:][: len(x)]))
        launches.append(peer_launches.build_handshake(comm, recv_slices, no_checks))
    else:
        alignment = peer_launches.get_alignment(recv_slices, RankSlices(x, (), ()))
        local_copy = LocalCopy(as_bytes(x), (byte_offsets[rank], byte_counts[rank]), alignment)
        launches.append(peer_launches.build_handshake(comm, recv_slices, no_checks, local_copy, target))

    # 2. Push the local rows to every peer.
    transfer = _make_transfer_launch(target, comm, recv_slices, rank, no_checks)

    # 3. Multiply while the other ranks' rows arrive.
    gemm = GemmBuilder(target, gathered, weight, bias, options, overlaps_comm=True, allocation_source=x)
    out, preactivation = gemm.allocate_outputs()
    build_gemm = None
    if out.numel():  # a rank with an empty weight shard still sends and receives
        scheduler = _make_scheduler(gemm, comm, recv_slices, split_sizes, rank)
        build_gemm = partial(gemm.build_with, scheduler, gemm.make_epilogue(out, preactivation))

    send_bytes = (len(split_sizes) - 1) * byte_counts[rank]
    rate_limit = get_chunk_rate_limit(gemm, workspace, send_bytes)
    launches += order_launches(LaunchOrder.TRANSFER_FIRST, transfer, build_gemm, rate_limit)
    return [out, preactivation], launches


def _make_transfer_launch(
    target: Target, comm: DeviceComm, recv_slices: RankSlices, rank: int, checks: tuple[int, ...]
) -> KernelLaunch:
    """Return the launch that pushes this rank's slice of the receive buffer to every peer, with one CTA per SM."""
    world_size = len(recv_slices.starts)
    local_offset = recv_slices.starts[rank]
    local_bytes = recv_slices.sizes[rank]
    send_slices = RankSlices(recv_slices.base, (local_offset,) * world_size, (local_bytes,) * world_size)
    alignment = peer_launches.get_alignment(recv_slices)

    # Rank r multiplies the rows of r, r + 1, r + 2, ..., so it sends to r - 1, r - 2, ...: a ring stride of -1.
    ring_stride = world_size - 1
    sender = PushSender(
        source=send_slices,
        size_checks=checks,
        stride=ring_stride,
        gemm_dependency=None,
        interval_ns=None,
        align=alignment,
    )
    # The GEMM reads the buffer in place, so the one receiver CTA copies nothing. It waits for every flag, so that no
    # store is in flight when the next operation starts.
    receiver = CopyReceiver(
        recv_slices=recv_slices, out=None, local_source=send_slices, stride=ring_stride, align=alignment
    )
    # The GEMM starts only once all of these CTAs are resident, and it leaves space for one on each SM.
    num_sender_ctas = max(target.sms - 1, 1)
    return peer_launches.make_send_recv_launch(comm, sender, num_sender_ctas, receiver, num_receiver_ctas=1)


def _make_scheduler(
    gemm: GemmBuilder, comm: DeviceComm, recv_slices: RankSlices, split_sizes: tuple[int, ...], rank: int
) -> AllGatherScheduler:
    """Return a tile scheduler that starts at the local rows and makes each tile wait for its chunk flags."""
    block_m = gemm.config.block_m
    num_rows, row_bytes = recv_slices.base.shape

    # Round up to a whole tile: one that also holds rows of the previous rank goes last, because those arrive last.
    first_row = sum(split_sizes[:rank]) + block_m - 1
    tile_order = gemm.make_swizzled_scheduler(first_row=first_row, raster_rows=max(split_sizes))

    # The chunk at byte b from rank r has flag b // CHUNK_BYTES + r. The flags of the local rows are never set.
    first_local_chunk = recv_slices.starts[rank] // CHUNK_BYTES.value
    last_local_chunk = (recv_slices.starts[rank] + recv_slices.sizes[rank]) // CHUNK_BYTES.value
    return AllGatherScheduler(
        count=tile_order.count,
        inner=tile_order,
        comm=comm,
        rank_offsets=(*recv_slices.starts, num_rows * row_bytes),
        tile_bytes=min(block_m, num_rows) * row_bytes,
        first_local_flag=first_local_chunk + rank,
        num_local_flags=last_local_chunk - first_local_chunk + 1,
    )


# The backward pass of a row-parallel layer is the same operation on the output's gradient, plus a wgrad GEMM.


def row_parallel_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, group: Group, split_sizes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of `linear_reduce_scatter`. Dgrad and wgrad both read the gathered gradient in place.

    Args:
        grad_output: The gradient of this rank's output rows, [sizes[rank], N].
        x: The forward input, [M, K].
        weight: This rank's shard, [N, K].
        group: The tensor-parallel group.
        split_sizes: The row count of each rank. Their sum is M.

    Returns:
        The gradients of `x` [M, K] and of `weight` [N, K], in the dtype of `x`.
    """
    options = get_current_options(x.dtype)
    rounds = _plan_all_gather(group, grad_output, weight.mT, None, split_sizes, options).rounds
    transport = group.peer_transport
    if not (rounds and transport):
        gathered = collectives.all_gather(grad_output, group, split_sizes, OPERATION)
        grad_x = linear(gathered, weight.mT, allow_clusters=False)[0]
        grad_weight = linear(gathered.mT, x.mT)[0]
        return grad_x, grad_weight
    if len(rounds) == 1:
        return transport.run(build_row_parallel_backward, grad_output, x, weight, split_sizes, options)

    grad_rounds = grad_output.split([round_sizes[group.rank] for round_sizes in rounds])
    results = [
        transport.run(build_row_parallel_backward, grad_round, x_round, weight, round_sizes, options, split_sizes)
        for grad_round, x_round, round_sizes in zip(grad_rounds, split_rounds(x, rounds), rounds, strict=True)
    ]
    grad_x_rounds, grad_weight_partials = zip(*results, strict=True)
    grad_x = merge_rounds(grad_x_rounds, rounds)
    grad_weight = reduce(Tensor.add_, grad_weight_partials).to(x.dtype)
    return grad_x, grad_weight


def build_row_parallel_backward(
    target: Target,
    workspace: SymmetricWorkspace,
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    split_sizes: tuple[int, ...],
    options: GemmOptions,
    full_split_sizes: tuple[int, ...] = (),
) -> BuildResult:
    """Return `[grad_x, grad_weight]` and the launches of one round. With several rounds, `grad_weight` is FP32."""
    # Dgrad overlaps with the all-gather.
    (grad_x, _), launches = build_all_gather_gemm(
        target, workspace, grad_output, weight.mT, None, split_sizes, options, full_split_sizes
    )

    # Wgrad reads the gathered gradient, which is still in the receive buffer.
    num_rows = len(x)
    num_columns = len(weight)
    recv_buffer = workspace.recv_buffer[: num_rows * num_columns * x.itemsize]
    gathered = recv_buffer.view(x.dtype).view(num_rows, num_columns)
    wgrad_options = options._replace(fp32_output=bool(full_split_sizes))
    wgrad = GemmBuilder(target, gathered.mT, x.mT, None, wgrad_options, allocation_source=x)
    grad_weight = wgrad.allocate_outputs()[0]
    if x.numel():
        launches += wgrad.build_launches(grad_weight)
    return [grad_x, grad_weight], launches
