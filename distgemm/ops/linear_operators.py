"""This module registers the GEMMs as custom operators. They have no gradients; `linear.py` adds those."""

from typing import Any

import torch
from torch import Tensor

from distgemm import fused
from distgemm.comm.group import Group
from distgemm.formats import TensorOrQuantized, get_values
from distgemm.gemm import linear as gemm
from distgemm.gemm.dequantize_weight import dequantize_weight
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS
from distgemm.ops.fp8 import cast_to_fp8
from distgemm.ops.parallel_spec import ALL_GATHER, REDUCE_SCATTER, ParallelMode
from distgemm.ops.registry import register_custom_op


def _allocate_output(x: TensorOrQuantized, weight: TensorOrQuantized, activation: str | None, row_count: int) -> Tensor:
    out_features = weight.shape[0]
    if activation in GLU_ACTIVATIONS:
        out_features //= 2
    return get_values(x).new_empty((row_count, out_features), dtype=x.dtype)


@register_custom_op(lambda x, weight, bias, activation, _: _allocate_output(x, weight, activation, x.shape[0]))
def linear(
    x: TensorOrQuantized, weight: TensorOrQuantized, bias: Tensor | None, activation: str | None, fp8_format: str | None
) -> Tensor:
    return gemm.linear(x, cast_to_fp8(weight, fp8_format), bias, activation)[0]


@register_custom_op(lambda a, b: a.new_empty((*a.shape[:2], b.shape[2])))
def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    return gemm.batched_matmul(a, b)


@register_custom_op(lambda weight, dtype: get_values(weight).new_empty(weight.shape, dtype=dtype))
def dequantize(weight: TensorOrQuantized, dtype: torch.dtype) -> Tensor:
    return dequantize_weight(weight, dtype)


def run_fused_gemm(
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    activation: str | None,
    mode: ParallelMode,
    group: Group,
    sizes: tuple[int, ...],
    save_preactivation: bool = False,
) -> Any:
    """Run a GEMM fused with the collective of `mode`. Return the output, and the pre-activation if it is saved."""
    if mode == ALL_GATHER:
        return fused.all_gather_linear(x, weight, group, sizes, bias, activation, save_preactivation)
    if mode == REDUCE_SCATTER:
        return fused.linear_reduce_scatter(x, weight, group, sizes, bias), None
    return fused.linear_all_reduce(x, weight, group, bias), None


def _fake_parallel_linear(
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    activation: str | None,
    fp8_format: str | None,
    mode: ParallelMode,
    group: Group,
    sizes: tuple[int, ...],
) -> Tensor:
    if mode == ALL_GATHER:
        row_count = sum(sizes)
    elif mode == REDUCE_SCATTER:
        row_count = sizes[group.rank]
    else:
        row_count = x.shape[0]
    return _allocate_output(x, weight, activation, row_count)


@register_custom_op(_fake_parallel_linear)
def parallel_linear(
    x: Tensor,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    activation: str | None,
    fp8_format: str | None,
    mode: ParallelMode,
    group: Group,
    sizes: tuple[int, ...],
) -> Tensor:
    return run_fused_gemm(x, cast_to_fp8(weight, fp8_format), bias, activation, mode, group, sizes)[0]


@register_custom_op(lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
def parallel_linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mode: ParallelMode, group: Group, sizes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the weight, overlapped with their collectives. `mode` is the forward mode."""
    compute_gradients = fused.row_parallel_backward if mode == REDUCE_SCATTER else fused.column_parallel_backward
    grad_x, grad_weight = compute_gradients(grad, x, weight, group, sizes)
    return grad_x, grad_weight
