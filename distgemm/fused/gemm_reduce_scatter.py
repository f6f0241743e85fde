"""A GEMM overlapped with the reduce-scatter or all-reduce of its output: the forward pass of a row-parallel layer.

With the bulk protocol, the GEMM computes the other ranks' rows first and sets a local flag for each finished tile.
Concurrent sender CTAs push those rows to their destination ranks while the GEMM continues with the local rows. With
the low-latency (LL) protocol, the GEMM's epilogue sends each tile itself. In both cases the GEMM never waits for a
peer, and the protocol frees its buffers as it does for a plain collective. docs/overlap.md has the timeline.

FP16 partial sums are sent and reduced in FP32 (`gemm/partials.py`). Their sum is cast to FP16 before any all-gather.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.algorithm import cache_by_shape
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import (
    CollectiveDesc,
    Slice,
    chunk_sizes,
    describe_all_gather,
    describe_reduce_scatter,
    sizes_to_slices,
)
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.fused.chunking import plan_rounds, split_rounds
from distgemm.fused.launch_order import LaunchOrder, order_launches
from distgemm.fused.overlap import (
    OverlapQuery,
    get_chunk_rate_limit,
    select_raster_rows,
    select_scatter_config,
    should_overlap_by_rows,
)
from distgemm.gemm.backends.mainloops import FP16_DTYPES
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_current_options, make_problem
from distgemm.gemm.dequantize_weight import maybe_dequantize_weight
from distgemm.gemm.linear import check_linear, uses_kernel
from distgemm.gemm.partials import compute_partial, get_partial_dtype, get_partial_options
from distgemm.gemm.quantize_activations import build_quantized_input, permute_columns
from distgemm.kernels.comm.bulk import GemmTileDependency
from distgemm.kernels.comm.low_latency import LL_LINE_WORDS
from distgemm.kernels.comm.signal_pad import MAX_TILES
from distgemm.kernels.gemm.epilogues import LLSendEpilogue, SignalingEpilogue
from distgemm.runtime.launch import LaunchBuilder
from distgemm.runtime.target import Target

logger = logging.getLogger(__name__)

MAX_LL_ROWS = 64  # with more rows, the small tiles that the LL epilogue needs cost more than it saves

# A planned operation: `(x, weight, the bias to add on this rank, group) -> output`.
GemmReduceFn = Callable[[Tensor, TensorOrQuantized, Tensor | None, Any], Tensor]


def linear_reduce_scatter(
    x: Tensor, weight: TensorOrQuantized, group: Group, split_sizes: tuple[int, ...], bias: Tensor | None = None
) -> Tensor:
    """Compute `reduce_scatter(x @ weight.T) + bias`.

    Args:
        x: This rank's columns of the input, [M, K].
        weight: This rank's shard, [N, K], in the dtype of `x` or quantized.
        group: The tensor-parallel group.
        split_sizes: The number of output rows of each rank. Their sum is M.
        bias: [N]. All ranks pass it, and it is added once.

    Returns:
        This rank's rows of the sum, [split_sizes[rank], N], in the dtype of `x`.

    Raises:
        ValueError: The shapes, dtypes or devices do not match.
    """
    options = get_current_options(x.dtype)
    run = _plan_reduce_scatter(group, x, weight, bias, options, split_sizes, "linear_reduce_scatter")
    return run(x, weight, bias if group.rank == 0 else None, group)


def linear_all_reduce(x: Tensor, weight: TensorOrQuantized, group: Group, bias: Tensor | None = None) -> Tensor:
    """Compute `all_reduce(x @ weight.T) + bias`.

    The arguments and errors are those of `linear_reduce_scatter`. Every rank gets the whole [M, N] sum.
    """
    run = _plan_all_reduce(group, x, weight, bias, get_current_options(x.dtype))
    return run(x, weight, bias if group.rank == 0 else None, group)


@cache_by_shape
def _plan_reduce_scatter(
    group: Group,
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    options: GemmOptions,
    split_sizes: tuple[int, ...],
    operation: str,
) -> GemmReduceFn:
    """Validate the arguments, choose the algorithm, and return a function that runs the GEMM and reduce-scatter."""
    collectives.check_reducible(x, group, "sum")
    check_linear(x, weight, bias, None)
    num_rows = len(x)
    num_columns = weight.shape[0]
    partial_dtype = get_partial_dtype(x.dtype)
    signature = encode_signature(operation, x.dtype, num_rows * num_columns, (num_rows, num_columns), split_sizes)
    slices = sizes_to_slices(split_sizes, num_columns)
    query = OverlapQuery(
        operation=operation,
        collective="reduce_scatter",
        algorithm=collectives.select_sharded_algorithm(group, "reduce_scatter", slices, partial_dtype),
        num_rows=num_rows,
        num_columns=num_columns,
        row_bytes=num_columns * partial_dtype.itemsize,
    )

    def describe_round(round_sizes: tuple[int, ...]) -> CollectiveDesc:
        round_slices = sizes_to_slices(round_sizes, num_columns)
        output_shape = round_sizes[group.rank], num_columns
        return describe_reduce_scatter(signature, round_slices, group.rank, output_shape, "sum")

    if should_overlap_by_rows(group, query) and group.peer_transport:
        rounds = plan_rounds(split_sizes, group.peer_transport.workspace.slot_bytes // query.row_bytes)
        round_fns = [
            _make_gemm_reduce_fn(group, x, weight, options, describe_round(round_sizes), "bulk")
            for round_sizes in rounds
        ]
        return round_fns[0] if len(rounds) == 1 else _make_multi_round_fn(round_fns, rounds)
    if query.algorithm == "packets":
        return _make_gemm_reduce_fn(group, x, weight, options, describe_round(split_sizes), "packets")
    reduce_scatter = collectives.plan_sharded_collective(partial_dtype, group, describe_round(split_sizes))
    return _make_unfused_fn(collectives.add_cast(reduce_scatter, partial_dtype, x.dtype))


@cache_by_shape
def _plan_all_reduce(
    group: Group, x: Tensor, weight: TensorOrQuantized, bias: Tensor | None, options: GemmOptions
) -> GemmReduceFn:
    """Validate the arguments, choose the algorithm, and return a function that runs the GEMM and all-reduce."""
    collectives.check_reducible(x, group, "sum")
    check_linear(x, weight, bias, None)
    operation = "linear_all_reduce"
    num_rows = len(x)
    num_columns = weight.shape[0]
    shape = num_rows, num_columns
    numel = num_rows * num_columns
    partial_dtype = get_partial_dtype(x.dtype)

    # An NVLS reduction cannot start before the GEMM ends, whereas the first half of a two-shot all-reduce overlaps.
    fits_ll = peer_launches.fits_ll_protocol([numel], partial_dtype, "sum")
    unsupported = ("switch",) if fits_ll else ("switch", "packets")
    algorithm = group.explain("all_reduce", numel * partial_dtype.itemsize, unsupported).method
    signature = encode_signature(operation, x.dtype, numel, shape, "sum", algorithm)

    if algorithm == "packets":  # one shot: every rank sends its whole partial sum to every rank
        full_slices = (Slice(0, numel),) * group.size
        desc = CollectiveDesc(signature, full_slices, full_slices, shape, "sum")
        return _make_gemm_reduce_fn(group, x, weight, options, desc, algorithm)

    # Two shots: a reduce-scatter fused with the GEMM, then an all-gather.
    slices = sizes_to_slices(chunk_sizes(numel, group.size, 128 // x.itemsize))
    if (
        algorithm == "two_shot"
        and collectives.select_sharded_algorithm(group, "reduce_scatter", slices, partial_dtype) == "packets"
    ):
        desc = describe_reduce_scatter(signature, slices, group.rank, [slices[group.rank].size], "sum")
        reduce_scatter = _make_gemm_reduce_fn(group, x, weight, options, desc, "packets")
    elif group.no_peers or group.path == "nccl" or num_rows < group.size:
        reason = "there are fewer rows than ranks" if num_rows < group.size else "the group does not use peer memory"
        logger.debug("%s: all_reduce of %s does not overlap with the GEMM: %s", operation, list(shape), reason)
        return _make_unfused_fn(collectives.plan_all_reduce(group, shape, partial_dtype, x.dtype, "sum", operation))
    else:
        split_sizes = chunk_sizes(num_rows, group.size)
        reduce_scatter = _plan_reduce_scatter(group, x, weight, bias, options, split_sizes, operation)
        slices = sizes_to_slices(split_sizes, num_columns)
    gather_desc = describe_all_gather(signature, slices, group.rank, shape)
    all_gather = collectives.plan_sharded_collective(x.dtype, group, gather_desc)
    return lambda x, weight, bias, group: all_gather(reduce_scatter(x, weight, bias, group), group)


def _make_gemm_reduce_fn(
    group: Group, x: Tensor, weight: TensorOrQuantized, options: GemmOptions, desc: CollectiveDesc, algorithm: str
) -> GemmReduceFn:
    """Return a function that runs the GEMM and the reduction `desc` over peer memory, fused if this rank can fuse.

    Peers cannot tell whether this rank fuses, so a rank with an empty shard of K need not.
    """
    max_slice_size = max(send.size for send in desc.sends if send)
    partial_dtype = get_partial_dtype(x.dtype)

    def make_fused_fn(builder: LaunchBuilder) -> GemmReduceFn:
        return lambda x, weight, bias, group: group.peer_transport.run(
            builder, permute_columns(x, weight), weight, bias, options, desc
        )[0]

    if not uses_kernel(x, weight):
        unsupported_reason = "the local GEMM is empty or has no kernel"
    elif algorithm == "bulk":
        return collectives.add_cast(make_fused_fn(build_bulk_gemm_reduce_scatter), partial_dtype, x.dtype)
    else:
        unsupported_reason = _get_ll_unsupported_reason(x, weight, options, desc, max_slice_size)

    shapes = list(x.shape), list(weight.shape)
    if not unsupported_reason:
        logger.debug("GEMM of x=%s and weight=%s sends its output from the epilogue (LL protocol)", *shapes)
        return make_fused_fn(build_ll_gemm_reduce)
    logger.debug("GEMM of x=%s and weight=%s runs before its reduction: %s", *shapes, unsupported_reason)
    reduce_partials = collectives.make_collective_fn(group, desc, algorithm, max_slice_size)
    return _make_unfused_fn(collectives.add_cast(reduce_partials, partial_dtype, x.dtype))


def _get_ll_unsupported_reason(
    x: Tensor, weight: TensorOrQuantized, options: GemmOptions, desc: CollectiveDesc, max_slice_size: int
) -> str:
    """Return why the GEMM's epilogue cannot send with the LL protocol, or "" if it can."""
    has_equal_slices = all(send and send.size == max_slice_size for send in desc.sends)
    if not has_equal_slices or max_slice_size % (2 * LL_LINE_WORDS.value):
        return "the ranks' slices are not equal whole numbers of LL lines"
    if get_partial_dtype(x.dtype) not in FP16_DTYPES or weight.shape[0] % 2:
        return "the partial sums are not pairs of 16-bit values"
    if len(x) > MAX_LL_ROWS:
        return f"it has more than {MAX_LL_ROWS} rows"
    if options.batch_invariant:
        return "batch invariance fixes the tile shape"
    if isinstance(weight, QuantizedTensor) and (weight.scheme.is_packed or not weight.scheme.activations):
        return "it is a mixed-input GEMM"
    return ""


def _make_unfused_fn(collective: collectives.CollectiveFn) -> GemmReduceFn:
    """Return a function that runs the whole GEMM and then `collective`."""
    return lambda x, weight, bias, group: collective(compute_partial(x, weight, bias).contiguous(), group)


def _make_multi_round_fn(round_fns: list[GemmReduceFn], rounds: list[tuple[int, ...]]) -> GemmReduceFn:
    """Return a function that runs each of `round_fns` on its rows of x, and concatenates the outputs."""

    def run_rounds(x: Tensor, weight: TensorOrQuantized, bias: Tensor | None, group: Group) -> Tensor:
        fns_and_inputs = zip(round_fns, split_rounds(x, rounds), strict=True)
        return torch.cat([run(x_round, weight, bias, group) for run, x_round in fns_and_inputs])

    return run_rounds


def build_bulk_gemm_reduce_scatter(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    options: GemmOptions,
    desc: CollectiveDesc,
) -> BuildResult:
    """Return `[out]`, in the dtype of the partial sums, and the launches of one round with the bulk protocol."""
    options = get_partial_options(options, x.dtype)
    itemsize = get_partial_dtype(x.dtype).itemsize
    operand, quantize_launches = build_quantized_input(target, x, weight)
    weight, launches = maybe_dequantize_weight(target, operand, weight, options)
    launches += quantize_launches

    num_columns = weight.shape[0]
    row_bytes = num_columns * itemsize
    shards = [send for send in desc.sends if send]
    max_shard_size = max(shard.size for shard in shards)
    if not (options.batch_invariant or options.config):
        problem = make_problem(target, operand, weight, options)._replace(overlaps_comm=True)
        config = select_scatter_config(problem, target, workspace, max_shard_size * itemsize)
        options = options._replace(config=config)
    gemm = GemmBuilder(target, operand, weight, bias, options, overlaps_comm=True)
    partial_sum = gemm.allocate_outputs()[0]
    out = partial_sum.new_empty(desc.shape)

    # Start with the next rank's rows, so that the local rows, which need no link, come last.
    first_row = shards[(workspace.rank + 1) % len(shards)].start // num_columns
    raster_rows = select_raster_rows(gemm, workspace, max_shard_size // num_columns, row_bytes)
    scheduler = gemm.make_swizzled_scheduler(first_row, raster_rows)

    if scheduler.count > MAX_TILES or gemm.config.split_k > 1:
        logger.debug(
            "GEMM of x=%s runs before its reduce-scatter: overlap needs split_k=1 and at most %d tiles, not %d and %d",
            list(x.shape),
            MAX_TILES,
            gemm.config.split_k,
            scheduler.count,
        )
        launches += gemm.build_launches(partial_sum)
        launches += peer_launches.build_bulk_round(target, workspace, partial_sum, out, desc, 0)
        return [out], launches

    # The epilogue sets one flag per tile, and the senders wait for those flags.
    epilogue = SignalingEpilogue(gemm.make_epilogue(partial_sum), workspace.make_device_comm(desc.signature))
    tile_row_bytes = min(gemm.config.block_m, len(x)) * row_bytes
    dependency = GemmTileDependency(scheduler, tile_row_bytes)
    handshake, transfer = peer_launches.build_bulk_round(target, workspace, partial_sum, out, desc, 0, dependency)
    build_gemm = partial(gemm.build_with, scheduler, epilogue)
    rate_limit = get_chunk_rate_limit(gemm, workspace, partial_sum.nbytes - out.nbytes)
    launches.append(handshake)
    launches += order_launches(LaunchOrder.GEMM_FIRST, transfer, build_gemm, rate_limit)
    return [out], launches


def build_ll_gemm_reduce(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    options: GemmOptions,
    desc: CollectiveDesc,
) -> BuildResult:
    """Return `[out]` and the launches of a GEMM whose epilogue sends LL lines, and of the kernel that sums them."""
    operand, launches = build_quantized_input(target, x, weight)
    gemm = GemmBuilder(target, operand, weight, bias, options, ll_epilogue=True)
    out = x.new_empty(desc.shape)
    slice_size = max(send.size for send in desc.sends if send)
    is_all_reduce = slice_size == len(x) * weight.shape[0]
    epilogue = LLSendEpilogue(
        comm=workspace.make_device_comm(desc.signature),
        bias=gemm.make_bias_view(),
        rows=len(x),
        columns=weight.shape[0],
        block_m=gemm.out_block_m,
        block_n=gemm.config.block_n,
        dtype=FP16_DTYPES[x.dtype],
        words_per_rank=None if is_all_reduce else slice_size // 2,
    )
    launches += gemm.build_with(gemm.make_swizzled_scheduler(), epilogue)
    launches.append(peer_launches.make_ll_launch(workspace, None, out, desc, slice_size))
    return [out], launches
