"""This module runs a norm and the GEMM that follows it from one launch plan, for eager inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.compat.torch_api import is_any_autocast_enabled
from distgemm.gemm.adjacent_weights import find_packed_weight
from distgemm.gemm.builder import get_current_options
from distgemm.gemm.linear import uses_kernel
from distgemm.gemm.rms_norm import build_norm_linear, has_norm_kernel
from distgemm.ops.tensor_checks import needs_check
from distgemm.ops.weight_lists import concatenate_biases, split_output
from distgemm.runtime.launch import run_builder


def try_norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weights: Sequence[Any],
    biases: Sequence[Tensor | None],
    activation: str | None,
) -> tuple[Any, Tensor] | None:
    """Run `add_rms_norm` and a local `parallel_linear_list` from one launch plan, and return the latter and the sum.

    The norm's kernel also quantizes the activations, if the weights ask for that. This is for eager inference on packed
    weights. For any other call, nothing runs and the result is None.
    """
    if is_dynamo_compiling() or torch.is_grad_enabled() or is_any_autocast_enabled():
        return None
    if needs_check(x, residual, weights[0]) or not has_norm_kernel(x, needs_grad=False):
        return None
    weight = find_packed_weight(weights)
    if weight is None or not uses_kernel(x, weight) or getattr(weight, "permutation", None) is not None:
        return None
    x = x.contiguous()
    bias = concatenate_biases(weights, biases)
    options = get_current_options(x.dtype, activation)
    arguments = x, residual, norm_weight, eps, weight, bias, options
    output, residual_sum = run_builder(build_norm_linear, x.device, *arguments)
    return split_output(output, weights, activation), x if residual is None else residual_sum
