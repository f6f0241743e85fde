"""This module holds the public collectives, and Megatron's tensor-parallel mappings for the layers.

A collective's gradient is its transpose, so `backward` on every rank differentiates the sum of the ranks' losses. The
mappings (`*_parallel_region`) instead count a loss that all ranks compute only once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.comm.group import Group
from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.transfer import get_gather_sizes
from distgemm.gemm.rms_norm import check_norm
from distgemm.ops import collective_operators
from distgemm.ops.deferred_tensor import resolve_deferred
from distgemm.ops.norm import add_rms_norm
from distgemm.ops.tensor_checks import check_tensors, needs_check

LinearMap = Callable[[Tensor], Tensor]
ShardedCollective = Callable[[Tensor, Group, Sequence[int] | None], Tensor]


@report_validation_errors
def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Tensor:
    """Reduce x elementwise over all ranks.

    The gradient of a sum is the all-reduced gradient of the output. A maximum has no gradient.

    Args:
        x: A tensor on `group.device`, with the same shape and dtype on every rank. Its dtype is an integer type, or a
            floating-point type of 16 bits or more.
        group: The ranks that take part.
        op: "sum" or "max".

    Returns:
        A new tensor with the shape and dtype of x, equal on all ranks.

    Raises:
        ValueError: `op` is unknown, x has an unsupported dtype or device, or `op` is "max" and x requires a gradient.
        CommError: A peer failed, timed out or made a different call.
    """
    if op == "max":
        _check_no_gradient("all_reduce with op='max'", "x", x)
    return apply_with_backward(
        x,
        lambda x: collective_operators.all_reduce(x, group, op, "all_reduce"),
        lambda grad: collective_operators.all_reduce_sum(grad, group),
        "all_reduce",
    )


@report_validation_errors
def all_gather(x: Tensor, group: Group, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Concatenate every rank's x along `dim`, in rank order.

    The gradient is a reduce-scatter of the output's gradient.

    Args:
        x: This rank's shard, of any dtype, on `group.device`. All dimensions but `dim` are equal on all ranks.
        group: The ranks that take part.
        dim: The dimension to concatenate along.
        sizes: Each rank's `x.shape[dim]`, if they differ. A size may be 0.

    Returns:
        A new tensor with the dtype of x. Its size along `dim` is `sum(sizes)`, or `x.shape[dim] * group.size`.

    Raises:
        ValueError: x is a scalar or on another device, or `sizes` does not match x or the group.
        CommError: A peer failed, timed out or made a different call.
    """
    return _apply_along_dim(
        x, dim, group, sizes, collective_operators.all_gather, collective_operators.reduce_scatter, "all_gather"
    )


@report_validation_errors
def reduce_scatter(x: Tensor, group: Group, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Sum x over all ranks, and return this rank's shard of the sum along `dim`.

    The gradient is an all-gather of the output's gradient.

    Args:
        x: A tensor on `group.device`, with the same shape and dtype on every rank. Its dtype is an integer type, or a
            floating-point type of 16 bits or more.
        group: The ranks that take part.
        dim: The dimension to shard.
        sizes: Each rank's shard size, which sum to `x.shape[dim]`. A size may be 0. By default the shards are equal.

    Returns:
        A new tensor with the dtype of x. Its size along `dim` is `sizes[group.rank]`, or `x.shape[dim] // group.size`.

    Raises:
        ValueError: x is a scalar or has an unsupported dtype or device, `sizes` does not match x or the group, or
            `sizes` is None and `group.size` does not divide `x.shape[dim]`.
        CommError: A peer failed, timed out or made a different call.
    """
    return _apply_along_dim(
        x, dim, group, sizes, collective_operators.reduce_scatter, collective_operators.all_gather, "reduce_scatter"
    )


@report_validation_errors
def all_to_all(
    x: Tensor, group: Group, send_sizes: Sequence[int] | None = None, recv_sizes: Sequence[int] | None = None
) -> Tensor:
    """Split x along its first dimension, send the r-th split to rank r, and concatenate the received splits.

    This corresponds to `torch.distributed.all_to_all_single`. The gradient is the reverse all-to-all.

    Args:
        x: [sum(send_sizes), ...], of any dtype, on `group.device`.
        group: The ranks that take part.
        send_sizes: The number of rows to send to each rank. By default the splits are equal.
        recv_sizes: The number of rows to receive from each rank. By default the splits are equal.

    Returns:
        A new tensor [sum(recv_sizes), ...] with the dtype of x, in order of source rank.

    Raises:
        ValueError: x is a scalar or on another device, or the split sizes do not match x or the group.
        CommError: A peer failed, timed out or made a different call.
    """
    _check_not_scalar("all_to_all", x)
    return apply_with_backward(
        x,
        lambda x: collective_operators.all_to_all(x, group, send_sizes, recv_sizes),
        lambda grad: collective_operators.all_to_all(grad, group, recv_sizes, send_sizes),
        "all_to_all",
    )


@report_validation_errors
def broadcast(x: Tensor, group: Group, src: int) -> Tensor:
    """Copy the x of rank `src` to all ranks.

    The gradient is the sum of all ranks' output gradients on rank `src`, and zero on the other ranks.

    Args:
        x: A tensor of any dtype on `group.device`. On ranks other than `src`, it only gives the shape and dtype.
        group: The ranks that take part.
        src: The source rank, within `group`.

    Returns:
        A new tensor with the shape and dtype of x. x is not modified.

    Raises:
        ValueError: `src` is not a rank of the group, or x is on another device.
        CommError: A peer failed, timed out or made a different call.
    """

    def reduce_to_source(grad: Tensor) -> Tensor:
        grad_sum = collective_operators.all_reduce_sum(grad, group)
        return grad_sum if group.rank == src else torch.zeros_like(grad_sum)

    return apply_with_backward(
        x, lambda x: collective_operators.broadcast(x, group, src), reduce_to_source, "broadcast"
    )


@report_validation_errors
def send(x: Tensor, group: Group, dst: int) -> None:
    """Send x to rank `dst`. It has no gradient.

    Later work on the current stream waits until `dst` has called `recv`, so two ranks must not both send first.

    Args:
        x: A tensor of any shape and dtype on `group.device`.
        group: The group of both ranks.
        dst: The destination rank, within `group`.

    Raises:
        ValueError: `dst` is not another rank of the group, x is on another device, or x requires a gradient.
        CommError: The peer failed, timed out or made a different call.
    """
    if needs_check(x):
        check_tensors("send", x=x)
    _check_no_gradient("send", "x", x)
    collective_operators.send_recv(x, group, group.rank, dst)


@report_validation_errors
def recv(out: Tensor, group: Group, src: int) -> Tensor:
    """Receive the tensor that rank `src` sends into `out`. It has no gradient.

    Args:
        out: A tensor on `group.device`, with the shape and dtype of the tensor that is sent.
        group: The group of both ranks.
        src: The source rank, within `group`.

    Returns:
        `out`.

    Raises:
        ValueError: `src` is not another rank of the group, `out` is on another device, or `out` requires a gradient.
        CommError: The peer failed, timed out or made a different call.
    """
    if needs_check(out):
        check_tensors("recv", out=out)
    _check_no_gradient("recv", "out", out)
    return out.copy_(collective_operators.send_recv(out, group, src, group.rank))


@report_validation_errors
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, group: Group, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """All-reduce x, add the residual and apply RMSNorm.

    x, `residual` and `weight` get the gradients of the three separate operations. The add and the norm are one kernel
    in each pass of an eager call.

    Args:
        x: [..., hidden_size], this rank's partial sum, in a floating-point dtype of 16 bits or more.
        residual: A tensor with the shape and dtype of x.
        weight: [hidden_size], the norm's weight.
        group: The ranks to sum over.
        eps: The value that is added to the mean square.

    Returns:
        `rms_norm(new_residual) * weight` and `new_residual = all_reduce(x) + residual`, both with the shape and dtype
        of x.

    Raises:
        ValueError: The shapes, dtypes or devices do not match.
        CommError: A peer failed, timed out or made a different call.
    """
    if needs_check(x, residual, weight):
        check_tensors("all_reduce_rms_norm", x=x, residual=residual, weight=weight)
    check_norm(x, residual, weight)

    def sum_over_ranks(x: Tensor) -> Tensor:
        return collective_operators.all_reduce(x, group, "sum", "all_reduce_rms_norm")

    # The norm kernel reads `residual` and `weight` before the previous kernel ends (programmatic dependent launch),
    # so any copy of them must be launched before the collective.
    residual = residual.contiguous()
    if not is_dynamo_compiling() and (residual.is_neg() or weight.is_neg()):
        residual = residual.resolve_neg()
        weight = weight.resolve_neg()
    x_sum = apply_with_backward(x, sum_over_ranks, sum_over_ranks, "all_reduce_rms_norm")
    return add_rms_norm(x_sum, residual, weight, eps, x.dtype)


def gather_from_parallel_region(x: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
    """All-gather x along its last dimension, whose size on each rank is in `sizes`. The backward pass splits."""
    sizes = get_gather_sizes(x.shape[-1], sizes, group.rank, group.size)
    return apply_with_backward(
        x, lambda x: all_gather(x, group, -1, sizes), lambda grad: grad.split(list(sizes), -1)[group.rank]
    )


def scatter_to_parallel_region(x: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
    """Split a replicated x along its last dimension, and return this rank's shard. The backward pass all-gathers."""
    return apply_with_backward(
        x, lambda x: x.split(list(sizes), -1)[group.rank], lambda grad: all_gather(grad, group, -1, sizes)
    )


def copy_to_parallel_region(x: Tensor, group: Group | None) -> Tensor:
    """Return a replicated x unchanged. The backward pass all-reduces, since each rank uses x differently."""
    if group is None or group.size == 1:
        return x
    return apply_with_backward(x, lambda x: x.view_as(x), lambda grad: collective_operators.all_reduce_sum(grad, group))


def reduce_from_parallel_region(x: Tensor, group: Group | None) -> Tensor:
    """All-reduce x. The backward pass is the identity, since all ranks compute the same loss from the sum."""
    if group is None or group.size == 1:
        return x
    return apply_with_backward(x, lambda x: collective_operators.all_reduce_sum(x, group), lambda grad: grad)


def apply_with_backward(
    x: Tensor, forward: LinearMap, backward: LinearMap, operation: str = "a parallel layer"
) -> Tensor:
    """Apply the linear map `forward` to x, with its transpose `backward` as the gradient. Errors name `operation`."""
    if needs_check(x):
        x = resolve_deferred(x)
        check_tensors(operation, x=x)
    if x.requires_grad and torch.is_grad_enabled():
        return _CollectiveFunction.apply(x, forward, backward)
    return forward(x)


class _CollectiveFunction(torch.autograd.Function):
    """This function applies a linear map. Its backward pass swaps the two maps, so it is differentiable too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward_map: LinearMap, backward_map: LinearMap) -> Tensor:
        ctx.forward_map = forward_map
        ctx.backward_map = backward_map
        return forward_map(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if is_dynamo_compiling():
            return ctx.backward_map(grad), None, None
        return (
            apply_with_backward(grad, ctx.backward_map, ctx.forward_map, "the backward pass of a collective"),
            None,
            None,
        )


def _apply_along_dim(
    x: Tensor,
    dim: int,
    group: Group,
    sizes: Sequence[int] | None,
    forward: ShardedCollective,
    backward: ShardedCollective,
    operation: str,
) -> Tensor:
    """Apply a collective that works on the first dimension along `dim`."""
    if dim != 0:
        output = _apply_along_dim(x.movedim(dim, 0), 0, group, sizes, forward, backward, operation)
        return output.movedim(0, dim).contiguous()
    _check_not_scalar(operation, x)
    return apply_with_backward(
        x, lambda x: forward(x, group, sizes), lambda grad: backward(grad, group, sizes), operation
    )


def _check_not_scalar(operation: str, x: Tensor) -> None:
    if not x.dim():
        raise ValueError(f"{operation}: x is a scalar, with no dimension to split or concatenate along; pass x[None]")


def _check_no_gradient(operation: str, name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{operation} has no gradient, but {name} has requires_grad=True; pass {name}.detach()")
