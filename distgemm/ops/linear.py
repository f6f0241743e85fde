"""This module holds the public GEMMs. Each describes its collective with a `ParallelSpec` for `parallel_linear`."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.transfer import get_gather_sizes, get_scatter_sizes
from distgemm.formats import TensorOrQuantized
from distgemm.ops import linear_operators
from distgemm.ops.parallel_linear import apply_autocast, parallel_linear, should_fall_back_to_torch
from distgemm.ops.parallel_spec import (
    ALL_GATHER,
    ALL_REDUCE,
    LOCAL,
    REDUCE_SCATTER,
    ParallelSpec,
)
from distgemm.ops.tensor_checks import needs_check
from distgemm.ops.weight_lists import LIST_TYPES, parallel_linear_list, unflatten_rows

Weights = TensorOrQuantized | Sequence[TensorOrQuantized]
Biases = Tensor | Sequence[Tensor | None] | None


def linear(x: TensorOrQuantized, weight: Weights, bias: Biases = None, activation: str | None = None) -> Any:
    """Compute `activation(x @ weight.T + bias)` on one device, with the bias and activation in the GEMM's epilogue.

    x, `weight` and `bias` have first and second derivatives. A quantized weight gets no gradient, and x gets its
    gradient through the dequantized weight. Autocast applies as in `F.linear`.

    Args:
        x: [..., in_features]. BF16, FP16 and FP32 have kernels, and torch computes other dtypes. With a quantized
            weight, it may also be a quantized matrix.
        weight: [out_features, in_features], in the dtype of x or quantized. For a gated activation it is
            [2 * out_features, in_features], with the gate's rows first. It may also be a list of weights, such as
            [query, key, value], or [gate, up] with a gated activation. Dense weights that are adjacent in one tensor's
            memory, as after `torch.cat(weights).split(sizes)`, run as one GEMM with no copy.
        bias: [weight.shape[0]], in the dtype of x. For a list of weights, a list that has a bias or None for each.
        activation: "relu", "gelu", "gelu_tanh" or "silu", or one of the gated "reglu", "geglu", "geglu_tanh", "swiglu"
            and "clamped_swiglu".

    Returns:
        [..., out_features], in the dtype of x. For a list of weights, a tuple of one output for each, unless the
        activation is gated.

    Raises:
        ValueError: The shapes, dtypes or devices do not match, `activation` is unknown, or an argument is a DTensor.
            It is also raised for a tangent or a `torch.func` transform with a quantized weight or in batch-invariant
            mode.
    """
    multiply: Any = parallel_linear_list if type(weight) in LIST_TYPES else parallel_linear
    return multiply(x, weight, bias, activation, LOCAL)


@report_validation_errors
def all_gather_linear(
    x: Tensor,
    weight: Weights,
    group: Group,
    sizes: Sequence[int] | None = None,
    *,
    bias: Biases = None,
    activation: str | None = None,
) -> Any:
    """Compute `linear(all_gather(x), weight, bias, activation)`, with the all-gather overlapped with the GEMM.

    This is a column-parallel linear layer with sequence parallelism. The gradient of x is reduce-scattered. The
    backward pass all-gathers x again for the weight's gradient, so only the local shard of x is saved.

    Args:
        x: [local_tokens, ..., in_features], this rank's shard of the first dimension, on `group.device`.
        weight: This rank's [out_features, in_features], or a list of weights that share the all-gather, as in
            `linear`. If it is quantized and takes quantized activations, x is sent quantized.
        group: The tensor-parallel group.
        sizes: Each rank's `local_tokens`, if they differ. A size may be 0.
        bias: This rank's [weight.shape[0]], in the dtype of x, or a list as in `linear`.
        activation: An activation name, as in `linear`.

    Returns:
        [total_tokens, ..., out_features], in the dtype of x, or a tuple of outputs as in `linear`.

    Raises:
        ValueError: x has fewer than 2 dimensions, `sizes` does not match x or the group, `linear` would reject the
            operands, or the call is under forward-mode differentiation or a `torch.func` transform.
        CommError: A peer failed, timed out or made a different call.
    """
    shape = x.shape
    if len(shape) < 2:
        _raise_missing_token_dim("all_gather_linear", shape)
    sizes = get_gather_sizes(shape[0], sizes, group.rank, group.size)
    multiply: Any = parallel_linear_list if type(weight) in LIST_TYPES else parallel_linear
    # The hot paths build the spec by position, since keywords add 200 ns.
    if len(shape) == 2:
        return multiply(x, weight, bias, activation, ParallelSpec(ALL_GATHER, group, sizes))
    output = multiply(x, weight, bias, activation, ParallelSpec(ALL_GATHER, group, _get_row_counts(shape, sizes)))
    return unflatten_rows(output, (sum(sizes), *shape[1:-1]))


@report_validation_errors
def linear_reduce_scatter(
    x: Tensor,
    weight: TensorOrQuantized,
    group: Group,
    sizes: Sequence[int] | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute `reduce_scatter(linear(x, weight)) + bias`, with the reduce-scatter overlapped with the GEMM.

    This is a row-parallel linear layer with sequence parallelism. The backward pass all-gathers the output's gradient,
    and all-reduces the gradient of the bias.

    Args:
        x: [total_tokens, ..., in_features], this rank's shard of the last dimension, on `group.device`.
        weight: This rank's [out_features, in_features], in the dtype of x or quantized.
        group: The tensor-parallel group.
        sizes: Each rank's `local_tokens`, which sum to `total_tokens`. A size may be 0. By default they are equal.
        bias: [out_features], in the dtype of x. Every rank passes it, and it is added once.

    Returns:
        [local_tokens, ..., out_features], in the dtype of x.

    Raises:
        ValueError: x has fewer than 2 dimensions or is complex, `sizes` does not match x or the group, `linear` would
            reject the operands, or the call is under forward-mode differentiation or a `torch.func` transform.
        CommError: A peer failed, timed out or made a different call.
    """
    shape = x.shape
    if len(shape) < 2:
        _raise_missing_token_dim("linear_reduce_scatter", shape)
    sizes = get_scatter_sizes(shape[0], sizes, group.size)
    if len(shape) == 2:
        return parallel_linear(x, weight, bias, None, ParallelSpec(REDUCE_SCATTER, group, sizes))
    spec = ParallelSpec(REDUCE_SCATTER, group, _get_row_counts(shape, sizes))
    output = parallel_linear(x, weight, bias, None, spec)
    return output.view(sizes[group.rank], *shape[1:-1], output.shape[-1])


@report_validation_errors
def linear_all_reduce(x: Tensor, weight: TensorOrQuantized, group: Group, *, bias: Tensor | None = None) -> Tensor:
    """Compute `all_reduce(linear(x, weight)) + bias`, with the all-reduce overlapped with the GEMM.

    As for `all_reduce`, the backward pass all-reduces the output's gradient, so it differentiates the sum of the ranks'
    losses. `RowParallelLinear` instead counts a replicated loss once.

    Args:
        x: [..., in_features], this rank's shard of the last dimension, on `group.device`.
        weight: This rank's [out_features, in_features], in the dtype of x or quantized.
        group: The tensor-parallel group.
        bias: [out_features], in the dtype of x. Every rank passes it, and it is added once.

    Returns:
        [..., out_features], in the dtype of x, equal on all ranks.

    Raises:
        ValueError: x is complex, `linear` would reject the operands, or the call is under forward-mode
            differentiation or a `torch.func` transform.
        CommError: A peer failed, timed out or made a different call.
    """
    return parallel_linear(x, weight, bias, None, ParallelSpec(ALL_REDUCE, group))


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply two tensors on one device, with the broadcasting rules of `torch.matmul`.

    Both operands have first and second derivatives. Autocast applies.

    Args:
        a: [..., M, K] or [K].
        b: [..., K, N] or [K], in the dtype of `a`.
        out: A tensor with the result's shape and dtype, which the result is copied into.

    Returns:
        [..., M, N] in the operands' dtype, without M or N where an operand is a vector. It is `out`, if given.

    Raises:
        ValueError: An operand is a scalar or a DTensor, the operands' K, dtypes or devices differ, or `out` does not
            match the result.
        RuntimeError: The batch dimensions do not broadcast.
    """
    if out is not None:
        return _copy_to_out(out, matmul(a, b))
    if needs_check(a, b) and should_fall_back_to_torch("matmul", a=a, b=b):
        return torch.matmul(a, b)
    if not a.dim() or not b.dim() or a.shape[-1] != b.shape[-min(b.dim(), 2)]:
        raise ValueError(
            f"matmul: cannot multiply {list(a.shape)} by {list(b.shape)}; "
            "a must be [..., M, K] or [K], and b must be [..., K, N] or [K]"
        )
    if b.dim() == 1:
        return linear(a, b[None]).squeeze(-1)
    if b.dim() == 2:
        return linear(a, b.mT)
    if a.dim() == 1:
        return matmul(a[None], b).squeeze(-2)
    batch_shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = apply_autocast(a).expand(*batch_shape, -1, -1).flatten(0, -3)
    b = apply_autocast(b).expand(*batch_shape, -1, -1).flatten(0, -3)
    return _BmmFunction.apply(a, b).view(*batch_shape, a.shape[1], b.shape[2])


class _BmmFunction(torch.autograd.Function):
    """This is the autograd function of a batched GEMM of a [batch, M, K] and b [batch, K, N]."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return linear_operators.batched_matmul(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        needs_grad_a, needs_grad_b = ctx.needs_input_grad
        grad_a = matmul(grad, b.mH) if needs_grad_a else None
        grad_b = matmul(a.mH, grad) if needs_grad_b else None
        return grad_a, grad_b


def _copy_to_out(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(f"matmul: out must be {result.dtype} {list(result.shape)}, not {out.dtype} {list(out.shape)}")
    return out.copy_(result)


def _raise_missing_token_dim(operation: str, shape: torch.Size) -> NoReturn:
    raise ValueError(f"{operation}: x must be [tokens, ..., features], not {list(shape)}")


def _get_row_counts(shape: torch.Size, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Convert each rank's size along the first dimension of `shape` to its row count in the flattened matrix."""
    rows_per_token = math.prod(shape[1:-1])
    return tuple(size * rows_per_token for size in sizes)
