"""A collective overlapped with an independent GEMM, like Transformer Engine's bulk overlap.

The backward pass of a column-parallel layer has two such pairs: the all-gather of x with dgrad, and the reduce-scatter
of x's gradient with wgrad. The sender CTAs start first, and the GEMM runs concurrently with them. The receiver CTAs
take the senders' SM resources as those exit. Peers see a plain collective, so a rank with an empty GEMM need not fuse.
"""

from functools import partial

from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.algorithm import cache_by_shape
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import (
    CollectiveDesc,
    chunk_sizes,
    describe_all_gather,
    describe_reduce_scatter,
    sizes_to_slices,
)
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.fused.gemm_reduce_scatter import linear_all_reduce, linear_reduce_scatter
from distgemm.fused.launch_order import LaunchOrder, order_launches
from distgemm.fused.overlap import OverlapQuery, get_chunk_rate_limit, should_overlap
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_current_options
from distgemm.gemm.linear import linear, uses_kernel
from distgemm.gemm.partials import compute_partial, get_partial_options
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target


def column_parallel_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, group: Group, split_sizes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of a column-parallel linear layer.

    Args:
        grad_output: The gradient of this rank's output columns, [M, N].
        x: The forward input: [sizes[rank], K] with sequence parallelism, and otherwise [M, K].
        weight: This rank's shard, [N, K].
        group: The tensor-parallel group.
        split_sizes: The row count of each rank with sequence parallelism. Empty if `x` is replicated.

    Returns:
        The gradient of `x`, summed over the ranks, and the gradient of `weight`, in their shapes and dtypes.
    """
    if split_sizes:
        partial_grad_x, gathered_x = _run_gemm_with_collective(
            grad_output, weight.mT, "all_gather", x, group, split_sizes, is_partial=True
        )
        grad_weight, grad_x = _run_gemm_with_collective(
            grad_output.mT, gathered_x.mT, "reduce_scatter", partial_grad_x, group, split_sizes
        )
        if grad_x.dtype is not x.dtype:
            grad_x = grad_x.to(x.dtype)
        return grad_x, grad_weight

    # x is replicated, so its gradient needs an all-reduce. Where possible, its reduce-scatter overlaps with dgrad and
    # its all-gather with wgrad.
    split_sizes = chunk_sizes(len(x), group.size)
    if _plan_overlapped_collective(group, "all_gather", x, split_sizes):
        grad_x_shard = linear_reduce_scatter(grad_output, weight.mT, group, split_sizes)
        grad_weight, grad_x = _run_gemm_with_collective(
            grad_output.mT, x.mT, "all_gather", grad_x_shard, group, split_sizes
        )
    else:
        grad_x = linear_all_reduce(grad_output, weight.mT, group)
        grad_weight = linear(grad_output.mT, x.mT)[0]
    return grad_x, grad_weight


@cache_by_shape
def _plan_overlapped_collective(
    group: Group, collective: str, collective_input: Tensor, split_sizes: tuple[int, ...]
) -> CollectiveDesc | None:
    """Describe the collective if it should overlap with a GEMM, and otherwise return None."""
    num_rows = sum(split_sizes)
    num_columns = collective_input.shape[1]
    dtype = collective_input.dtype
    slices = sizes_to_slices(split_sizes, num_columns)
    query = OverlapQuery(
        operation="column_parallel_backward",
        collective=collective,
        algorithm=collectives.select_sharded_algorithm(group, collective, slices, dtype),
        num_rows=num_rows,
        num_columns=num_columns,
        row_bytes=num_columns * dtype.itemsize,
    )
    if not should_overlap(group, query):
        return None
    signature = encode_signature(collective, dtype, num_rows * num_columns, (num_rows, num_columns), split_sizes)
    if collective == "all_gather":
        return describe_all_gather(signature, slices, group.rank, (num_rows, num_columns))
    return describe_reduce_scatter(signature, slices, group.rank, (split_sizes[group.rank], num_columns), "sum")


def _run_gemm_with_collective(
    x: Tensor,
    weight: Tensor,
    collective: str,
    collective_input: Tensor,
    group: Group,
    split_sizes: tuple[int, ...],
    is_partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `x @ weight.T` and the collective's result. `is_partial` says that the ranks will sum the former."""
    run_gemm = compute_partial if is_partial else _run_plain_gemm
    transport = group.peer_transport
    desc = _plan_overlapped_collective(group, collective, collective_input, split_sizes) if transport else None
    if not (transport and desc):
        run_collective = collectives.all_gather if collective == "all_gather" else collectives.reduce_scatter
        return run_gemm(x, weight), run_collective(collective_input, group, split_sizes)

    collective_input = collective_input.contiguous()
    if not uses_kernel(x, weight):  # the peers may overlap, so this rank must still use the bulk protocol
        return run_gemm(x, weight), collectives.make_collective_fn(group, desc, "bulk")(collective_input, group)
    options = get_current_options(x.dtype)
    if is_partial:
        options = get_partial_options(options, x.dtype)
    return transport.run(build_overlapped_collective, x, weight, collective_input, options, desc)


def _run_plain_gemm(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight, allow_clusters=False)[0]


def build_overlapped_collective(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    weight: Tensor,
    collective_input: Tensor,
    options: GemmOptions,
    desc: CollectiveDesc,
) -> BuildResult:
    """Return `[gemm_output, collective_output]` and the launches. Only the collective's last round overlaps."""
    gemm = GemmBuilder(target, x, weight, None, options, overlaps_comm=True)
    collective_output = collective_input.new_empty(desc.shape)
    gemm_output = gemm.allocate_outputs()[0]
    build_round = partial(peer_launches.build_bulk_round, target, workspace, collective_input, collective_output, desc)

    *earlier_offsets, last_offset = peer_launches.get_round_offsets(workspace, collective_input, desc)
    launches: list[KernelLaunch] = []
    for offset in earlier_offsets:
        launches += build_round(offset)

    handshake, transfer = build_round(last_offset)
    remote_slices = [send for peer, send in enumerate(desc.sends) if send and peer != workspace.rank]
    send_elements = sum(max(send.size - last_offset, 0) for send in remote_slices)
    rate_limit = get_chunk_rate_limit(gemm, workspace, send_elements * collective_input.itemsize)
    build_gemm = partial(gemm.build_with, gemm.make_swizzled_scheduler(), gemm.make_epilogue(gemm_output))
    launches.append(handshake)
    launches += order_launches(LaunchOrder.SEND_GEMM_RECV, transfer, build_gemm, rate_limit)
    return [gemm_output, collective_output], launches
