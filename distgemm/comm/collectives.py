"""This module implements the collectives along dimension 0, without autograd.

Each collective validates its arguments and selects its algorithm once for each shape, in a `_plan_*` function. That
returns a `CollectiveFn`, which later calls only apply. A `CollectiveFn` takes the group as an argument, and must not
capture it, since the cache would then keep the group alive.

Where a function takes a `name`, that is the public operation to which its signature and errors refer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distgemm.comm.algorithm import cache_by_shape
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import (
    EMPTY_SLICE,
    CollectiveDesc,
    Slice,
    chunk_sizes,
    describe_all_gather,
    describe_reduce_scatter,
    get_gather_sizes,
    get_scatter_sizes,
    sizes_to_slices,
)
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.process_group import NCCL_DTYPES
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.gemm.partials import get_partial_dtype

CollectiveFn = Callable[[Tensor, Any], Tensor]  # takes a contiguous x and the group
Sizes = Sequence[int] | None

_REDUCIBLE_DTYPES = (*NCCL_DTYPES, torch.int16, torch.int8, torch.uint8)
# Above this size of FP32 partials, gathering their sum in FP16 saves more time than a second NCCL call costs.
_MAX_FP32_ALL_REDUCE_BYTES = 2**20
# Up to this size, an all-reduce over torch.distributed's sends and receives sends its whole input to every peer.
_MAX_ONE_SHOT_P2P_BYTES = 2**16
_SHARD_ALIGNMENT_BYTES = 128  # the data of one LL line


def all_reduce(x: Tensor, group: Group, op: str = "sum", name: str = "all_reduce") -> Tensor:
    """Return the elementwise "sum" or "max" of `x` over the ranks."""
    return _plan_checked_all_reduce(group, x, op, name)(_make_contiguous(x), group)


def all_reduce_partial(partial: Tensor, group: Group, output_dtype: torch.dtype, name: str) -> Tensor:
    """Sum a contiguous `partial` in `get_partial_dtype(output_dtype)` over the ranks. The result has `output_dtype`."""
    return _plan_partial_all_reduce(group, partial, output_dtype, name)(partial, group)


def all_gather(x: Tensor, group: Group, sizes: Sizes = None, name: str = "all_gather") -> Tensor:
    """Concatenate the ranks' `x`. `sizes` gives every rank's row count, if they differ."""
    return _plan_all_gather(group, x, _make_hashable(sizes), name)(_make_contiguous(x), group)


def reduce_scatter(x: Tensor, group: Group, sizes: Sizes = None, name: str = "reduce_scatter") -> Tensor:
    """Return this rank's rows of the sum of `x`. `sizes` gives every rank's row count, if they differ."""
    return _plan_reduce_scatter(group, x, _make_hashable(sizes), name)(_make_contiguous(x), group)


def all_to_all(x: Tensor, group: Group, send_sizes: Sizes = None, recv_sizes: Sizes = None) -> Tensor:
    """Send `send_sizes[r]` rows to rank r and receive `recv_sizes[r]` from it. By default, all counts are equal."""
    collective_fn = _plan_all_to_all(group, x, _make_hashable(send_sizes), _make_hashable(recv_sizes))
    return collective_fn(_make_contiguous(x), group)


def broadcast(x: Tensor, group: Group, src: int) -> Tensor:
    """Return a copy of rank `src`'s `x`."""
    return _plan_broadcast(group, x, src)(_make_contiguous(x), group)


def send_recv(x: Tensor, group: Group, src: int, dst: int) -> Tensor:
    """Return a copy of rank `src`'s `x` on rank `dst`. Both call it, and on `dst`, `x` gives only shape and dtype."""
    return _plan_send_recv(group, x, src, dst)(_make_contiguous(x), group)


def barrier(group: Group) -> None:
    """Return once every rank's earlier work on its current stream has ended."""
    all_reduce(torch.zeros(1, dtype=torch.float32, device=group.device), group, name="barrier")
    group.synchronize()


@cache_by_shape
def _plan_checked_all_reduce(group: Group, x: Tensor, op: str, name: str) -> CollectiveFn:
    check_reducible(x, group, op)
    return plan_all_reduce(group, tuple(x.shape), x.dtype, x.dtype, op, name)


@cache_by_shape
def _plan_partial_all_reduce(group: Group, partial: Tensor, output_dtype: torch.dtype, name: str) -> CollectiveFn:
    check_device(partial, group)
    return plan_all_reduce(group, tuple(partial.shape), partial.dtype, output_dtype, "sum", name)


def plan_all_reduce(
    group: Group, shape: tuple[int, ...], input_dtype: torch.dtype, output_dtype: torch.dtype, op: str, name: str
) -> CollectiveFn:
    """Plan an all-reduce. `input_dtype` is `output_dtype`, or the dtype of its partial results."""
    element_count = math.prod(shape)
    nbytes = element_count * input_dtype.itemsize
    unsupported = _get_unsupported_algorithms(group, (element_count,), input_dtype, op)
    fits_nvls = op == "sum" and input_dtype in peer_launches.NVLS_DTYPE_NAMES and nbytes > 0 and nbytes % 16 == 0
    if not fits_nvls:
        unsupported += ("switch",)
    algorithm = group.explain("all_reduce", nbytes, unsupported).method
    # The signature covers the algorithm, since a one-shot LL exchange looks like the first half of a two-shot one.
    signature = encode_signature(name, output_dtype, element_count, shape, op, algorithm)

    gathers_in_fp16 = output_dtype is torch.float16 and 4 * element_count > _MAX_FP32_ALL_REDUCE_BYTES
    if algorithm == "switch" and group.peer_transport:
        collective_fn = _make_nvls_fn(signature)
    elif algorithm == "nccl" and _supports_nccl_collective(group, input_dtype, op) and not gathers_in_fp16:
        collective_fn = _make_nccl_fn("all_reduce", signature, input_dtype, shape, op)
    elif algorithm == "two_shot" or (algorithm == "nccl" and nbytes > _MAX_ONE_SHOT_P2P_BYTES):
        return _plan_two_shot(group, signature, shape, input_dtype, output_dtype, op, algorithm)
    else:
        full_slices = (Slice(start=0, size=element_count),) * group.size
        desc = CollectiveDesc(signature=signature, sends=full_slices, receives=full_slices, shape=shape, op=op)
        collective_fn = make_collective_fn(group, desc, algorithm, element_count)
    return add_cast(collective_fn, input_dtype, output_dtype)


def _plan_two_shot(
    group: Group,
    signature: int,
    shape: tuple[int, ...],
    input_dtype: torch.dtype,
    output_dtype: torch.dtype,
    op: str,
    algorithm: str,
) -> CollectiveFn:
    """Plan an all-reduce as a reduce-scatter, a cast to `output_dtype` and an all-gather."""
    # The shards are multiples of an LL line, so that both collectives can use the LL protocol.
    alignment = _SHARD_ALIGNMENT_BYTES // output_dtype.itemsize
    shards = sizes_to_slices(chunk_sizes(math.prod(shape), group.size, alignment))
    scatter_desc = describe_reduce_scatter(signature, shards, group.rank, [shards[group.rank].size], op)
    scatter = plan_sharded_collective(input_dtype, group, scatter_desc, algorithm)
    scatter_and_cast = add_cast(scatter, input_dtype, output_dtype)
    gather_desc = describe_all_gather(signature, shards, group.rank, shape)
    gather = plan_sharded_collective(output_dtype, group, gather_desc, algorithm)
    return lambda x, group: gather(scatter_and_cast(x, group), group)


@cache_by_shape
def _plan_all_gather(group: Group, x: Tensor, sizes: Sizes, name: str) -> CollectiveFn:
    check_device(x, group)
    sizes = get_gather_sizes(len(x), sizes, group.rank, group.size)
    row_shape = x.shape[1:]
    shape = (sum(sizes), *row_shape)
    shards = sizes_to_slices(sizes, row_shape.numel())
    signature = encode_signature(name, x.dtype, math.prod(shape), shape, sizes)
    return plan_sharded_collective(x.dtype, group, describe_all_gather(signature, shards, group.rank, shape))


@cache_by_shape
def _plan_reduce_scatter(group: Group, x: Tensor, sizes: Sizes, name: str) -> CollectiveFn:
    check_reducible(x, group, "sum")
    sizes = get_scatter_sizes(len(x), sizes, group.size)
    row_shape = x.shape[1:]
    shards = sizes_to_slices(sizes, row_shape.numel())
    signature = encode_signature(name, x.dtype, x.numel(), tuple(x.shape), sizes)
    desc = describe_reduce_scatter(signature, shards, group.rank, (sizes[group.rank], *row_shape), "sum")
    return plan_sharded_collective(x.dtype, group, desc)


@cache_by_shape
def _plan_all_to_all(group: Group, x: Tensor, send_sizes: Sizes, recv_sizes: Sizes) -> CollectiveFn:
    check_device(x, group)
    if (send_sizes is None) != (recv_sizes is None):
        raise ValueError(
            "all_to_all takes both send_sizes and recv_sizes, or neither; "
            f"got send_sizes={send_sizes}, recv_sizes={recv_sizes}"
        )
    send_rows = get_scatter_sizes(len(x), send_sizes, group.size, "send_sizes")
    if recv_sizes is None:
        recv_rows = send_rows
    else:
        recv_rows = get_scatter_sizes(sum(recv_sizes), recv_sizes, group.size, "recv_sizes")
    rank = group.rank
    if send_rows[rank] != recv_rows[rank]:
        raise ValueError(
            f"all_to_all: send_sizes[{rank}]={send_rows[rank]} must equal recv_sizes[{rank}]={recv_rows[rank]}, "
            f"since both count the rows that rank {rank} sends to itself"
        )
    row_shape = x.shape[1:]
    sends = sizes_to_slices(send_rows, row_shape.numel())
    receives = sizes_to_slices(recv_rows, row_shape.numel())

    # With explicit sizes, a rank knows only the sizes of its own pairs, so the signature and the algorithm must not
    # depend on them.
    is_even = send_sizes is None
    if is_even:
        element_count = x.numel()
        unsupported = _get_unsupported_algorithms(group, (sends[0].size,), x.dtype, None)
        algorithm = group.explain("all_to_all", x.nbytes, unsupported).method
    else:
        element_count = row_shape.numel()
        algorithm = group.explain("all_to_all", 0, ("packets",)).method
    signature = encode_signature("all_to_all", x.dtype, element_count, tuple(row_shape), is_even)
    desc = CollectiveDesc(signature=signature, sends=sends, receives=receives, shape=(sum(recv_rows), *row_shape))
    return make_collective_fn(group, desc, algorithm, sends[0].size)


@cache_by_shape
def _plan_broadcast(group: Group, x: Tensor, src: int) -> CollectiveFn:
    check_device(x, group)
    _check_rank("broadcast", "src", src, group)
    unsupported = _get_unsupported_algorithms(group, (x.numel(),), x.dtype, None)
    algorithm = group.explain("broadcast", x.nbytes, unsupported).method
    signature = encode_signature("broadcast", x.dtype, x.numel(), tuple(x.shape), src)
    if algorithm == "nccl" and _supports_nccl_collective(group, x.dtype, None):
        return lambda x, group: group.process_group_transport.run_nccl_collective(
            "broadcast", signature, x, x.shape, src
        )
    full_slice = Slice(start=0, size=x.numel())
    send_slice = full_slice if group.rank == src else EMPTY_SLICE
    receives = tuple(full_slice if rank == src else EMPTY_SLICE for rank in range(group.size))
    desc = CollectiveDesc(signature=signature, sends=(send_slice,) * group.size, receives=receives, shape=x.shape)
    return make_collective_fn(group, desc, algorithm, x.numel())


@cache_by_shape
def _plan_send_recv(group: Group, x: Tensor, src: int, dst: int) -> CollectiveFn:
    check_device(x, group)
    full_slice = Slice(start=0, size=x.numel())
    shape: tuple[int, ...]
    if group.rank == src:
        _check_rank("send", "dst", dst, group)
        peer = dst
        send_slice = full_slice
        recv_slice = EMPTY_SLICE
        shape = (0,)
    else:
        _check_rank("recv", "src", src, group)
        peer = src
        send_slice = EMPTY_SLICE
        recv_slice = full_slice
        shape = x.shape
    if src == dst:
        raise ValueError(f"send/recv: src={src} equals dst={dst}, but a rank cannot send to itself")
    desc = CollectiveDesc(
        signature=encode_signature("send/recv", x.dtype, x.numel(), tuple(x.shape), src, dst),
        sends=tuple(send_slice if rank == peer else None for rank in range(group.size)),
        receives=tuple(recv_slice if rank == peer else None for rank in range(group.size)),
        shape=shape,
    )
    algorithm = group.explain("send", x.nbytes, ("packets",)).method
    return make_collective_fn(group, desc, algorithm, participants=(src, dst))


def select_sharded_algorithm(
    group: Group, collective: str, shards: Sequence[Slice], dtype: torch.dtype, excluded: tuple[str, ...] = ()
) -> str:
    """Select the algorithm of an "all_gather" or a "reduce_scatter". The largest shard determines its time."""
    sizes = tuple(shard.size for shard in shards)
    op = "sum" if collective == "reduce_scatter" else None
    unsupported = _get_unsupported_algorithms(group, sizes, dtype, op) + excluded
    return group.explain(collective, max(sizes) * group.size * dtype.itemsize, unsupported).method


def plan_sharded_collective(
    dtype: torch.dtype, group: Group, desc: CollectiveDesc, all_reduce_algorithm: str | None = None
) -> CollectiveFn:
    """Plan an all-gather, or a reduce-scatter if `desc` has an op.

    If it is one half of an all-reduce, it uses NCCL exactly when `all_reduce_algorithm` is "nccl".
    """
    collective = "reduce_scatter" if desc.op else "all_gather"
    slices = desc.sends if desc.op else desc.receives
    shards = [shard for shard in slices if shard is not None]
    if all_reduce_algorithm == "nccl":
        algorithm = "nccl"
    else:
        excluded = ("nccl",) if all_reduce_algorithm else ()
        algorithm = select_sharded_algorithm(group, collective, shards, dtype, excluded)
    distinct_sizes = {shard.size for shard in shards}
    if algorithm == "nccl" and len(distinct_sizes) == 1 and _supports_nccl_collective(group, dtype, desc.op):
        return _make_nccl_fn(collective, desc.signature, dtype, desc.shape, desc.op)
    return make_collective_fn(group, desc, algorithm, max(distinct_sizes))


def make_collective_fn(
    group: Group,
    desc: CollectiveDesc,
    algorithm: str,
    max_slice_size: int = 0,
    participants: Sequence[int] | None = None,
) -> CollectiveFn:
    """Return the function that runs `desc` as a single exchange of slices.

    Args:
        algorithm: "nccl" (torch.distributed's sends and receives), "packets" or "bulk".
        max_slice_size: the size of the largest slice on any rank, in elements. Only "packets" needs it.
        participants: the ranks that make the call, unless all do.
    """
    if algorithm == "nccl" or group.peer_transport is None:
        return lambda x, group: group.process_group_transport.run(x, desc)
    if algorithm == "packets":
        return lambda x, group: group.peer_transport.run(
            peer_launches.build_ll_collective, _align_to_word(x), desc, max_slice_size
        )[0]
    return lambda x, group: group.peer_transport.run(
        peer_launches.build_bulk_collective, x, desc, participants=participants
    )[0]


def add_cast(function: Callable[..., Tensor], dtype: torch.dtype, output_dtype: torch.dtype) -> Callable[..., Tensor]:
    """Wrap `function`, whose result has `dtype`, so that it returns `output_dtype`."""
    if dtype is output_dtype:
        return function
    return lambda *args: function(*args).to(output_dtype)


def _make_nvls_fn(signature: int) -> CollectiveFn:
    return lambda x, group: group.peer_transport.run(peer_launches.build_nvls_all_reduce, x, signature)[0]


def _make_nccl_fn(
    collective: str, signature: int, dtype: torch.dtype, shape: Sequence[int], op: str | None
) -> CollectiveFn:
    """Return a call of NCCL's own collective. NCCL accumulates in its input's dtype, so FP16 is summed as FP32."""
    sum_dtype = get_partial_dtype(dtype) if op else dtype
    if sum_dtype is dtype:
        return lambda x, group: group.process_group_transport.run_nccl_collective(collective, signature, x, shape)
    return lambda x, group: group.process_group_transport.run_nccl_collective(
        collective, signature, x.to(sum_dtype), shape
    ).to(dtype)


def check_device(x: Tensor, group: Group) -> None:
    """Raise ValueError unless `x` is on the group's device."""
    if x.device != group.device:
        raise ValueError(f"x is on {x.device}, but the group is on {group.device}: move x to group.device")


def check_reducible(x: Tensor, group: Group, op: str) -> None:
    """Raise ValueError unless the group can reduce `x` with `op`."""
    check_device(x, group)
    if op not in ("sum", "max"):
        raise ValueError(f"unknown op {op!r}: use 'sum' or 'max'")
    if x.dtype not in _REDUCIBLE_DTYPES:
        raise ValueError(f"cannot reduce {x.dtype}: convert x to a float of 16 bits or more, or to an integer")


def _check_rank(operation: str, parameter: str, rank: int, group: Group) -> None:
    if not 0 <= rank < group.size:
        raise ValueError(f"{operation}: {parameter}={rank} must be a rank of the group, from 0 to {group.size - 1}")


def _make_hashable(sizes: Sizes) -> Sizes:
    return None if sizes is None else tuple(map(int, sizes))


def _make_contiguous(x: Tensor) -> Tensor:
    """Return `x` with its values contiguous in memory, which also takes resolving a lazy conjugation or negation."""
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    return x.contiguous()


def _align_to_word(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 4 else x


def _supports_nccl_collective(group: Group, dtype: torch.dtype, op: str | None) -> bool:
    """Return whether NCCL's own collective can be used, in place of sends and receives.

    NCCL's max may drop a NaN, and the order of its sum depends on the message's size.
    """
    if group.device.type != "cuda" or group.process_group_transport is None:
        return False
    return op is None or (op == "sum" and dtype in NCCL_DTYPES and not is_batch_invariant())


def _get_unsupported_algorithms(
    group: Group, sizes: tuple[int, ...], dtype: torch.dtype, op: str | None
) -> tuple[str, ...]:
    """Return the algorithms to rule out for slices of these sizes."""
    unsupported: tuple[str, ...] = ()
    if not peer_launches.fits_ll_protocol(sizes, dtype, op):
        unsupported += ("packets",)
    # For an FP16 sum, NCCL would send twice the bytes that peer memory does.
    if op == "sum" and get_partial_dtype(dtype) is not dtype and group.path != "nccl":
        unsupported += ("nccl",)
    return unsupported
