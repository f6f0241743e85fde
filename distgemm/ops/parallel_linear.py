"""This module dispatches and differentiates a linear layer with any collective.

`parallel_linear` runs a local GEMM from `distgemm.gemm` or an overlapped one from `distgemm.fused`. The dgrad of an
all-gather GEMM is a GEMM with a reduce-scatter, and vice versa.
"""

import logging
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from distgemm.compat.torch_api import is_any_autocast_enabled
from distgemm.compat.torch_autograd import DUAL_LEVEL, FORWARD_AD_STATE, is_functorch_active
from distgemm.formats import QuantizedTensor, TensorOrQuantized, get_values
from distgemm.gemm import linear as gemm
from distgemm.gemm.activation_backward import compute_preactivation_grad
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.kernels.elementwise.activations import activate_reference, check_activation
from distgemm.ops import collective_operators, linear_operators
from distgemm.ops.collectives import all_gather, copy_to_parallel_region, reduce_from_parallel_region
from distgemm.ops.fp8 import FORWARD_FORMAT, GRADIENT_FORMAT, Fp8TrainingWeight, cast_to_fp8
from distgemm.ops.parallel_spec import (
    ALL_GATHER,
    ALL_REDUCE,
    BACKWARD_MODE,
    LOCAL,
    LOCAL_FORWARD_MODES,
    REDUCE_SCATTER,
    REPLICATED,
    ParallelMode,
    ParallelSpec,
)
from distgemm.ops.tensor_checks import (
    PLAIN_TYPES,
    check_subclasses,
    check_tensors,
    is_creating_graph,
    is_transform_active,
    needs_check,
)

logger = logging.getLogger(__name__)

OPERATION_NAMES = {  # for error messages
    ALL_GATHER: "all_gather_linear",
    REDUCE_SCATTER: "linear_reduce_scatter",
    ALL_REDUCE: "linear_all_reduce",
}


def parallel_linear(
    x: Any, weight: TensorOrQuantized, bias: Tensor | None, activation: str | None, spec: ParallelSpec
) -> Tensor:
    """Compute `linear(x, weight, bias, activation)` with the collective of `spec`, and record it for autograd.

    Host time dominates a GEMM with small M, so eager inference returns through as few calls as possible.

    Args:
        x: [..., in_features].
        weight: A dense or quantized weight, or an `Fp8TrainingWeight`.
        bias: As in `linear`.
        activation: As in `linear`.
        spec: The collective to fuse. Its `sizes` count rows of x after all leading dimensions are flattened.

    Returns:
        [rows, out_features] if `spec.sizes` is set, and otherwise [..., out_features].
    """
    # Handle arguments that are not plain tensors. The condition is `needs_check`, inlined to save the call.
    is_compiling = is_dynamo_compiling()
    if (
        is_compiling
        or type(x) not in PLAIN_TYPES
        or type(weight) not in PLAIN_TYPES
        or (bias is not None and type(bias) not in PLAIN_TYPES)
        or FORWARD_AD_STATE[DUAL_LEVEL] >= 0
        or is_functorch_active()
    ):
        if type(weight) is Fp8TrainingWeight:
            weight = weight.master
            spec = ParallelSpec(spec.mode, spec.group, spec.sizes, spec.replicated_loss, FORWARD_FORMAT)
        if needs_check(x, weight, bias):
            if spec is not LOCAL:
                check_tensors(OPERATION_NAMES.get(spec.mode, "linear"), x=x, weight=weight, bias=bias)
            elif should_fall_back_to_torch("linear", x=x, weight=weight, bias=bias):
                check_activation(activation)
                return activate_reference(F.linear(x, get_values(weight), bias), activation)
    if is_any_autocast_enabled():
        x = apply_autocast(x)
        weight = apply_autocast(weight)
        bias = apply_autocast(bias)
    needs_grad = is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )

    # Eager inference skips `run_forward`.
    if not (needs_grad or is_compiling):
        if spec is LOCAL:
            return gemm.linear(x, weight, bias, activation)[0]
        if not spec.fp8_format:
            if spec.mode in LOCAL_FORWARD_MODES or spec.group.size == 1:
                return gemm.linear(x, weight, bias, activation)[0]
            if len(x.shape) == 2:
                mode, group, sizes, _, _ = spec
                return linear_operators.run_fused_gemm(x, weight, bias, activation, mode, group, sizes)[0]

    # Every other path takes x as a matrix.
    shape = x.shape
    if len(shape) != 2:
        if is_compiling or not (shape and isinstance(x, Tensor) and shape[-1:] == weight.shape[1:]):
            gemm.check_linear(x, weight, bias, activation)  # before flattening, so that errors name the given shape
        x = gemm.flatten_rows(x)
    if not needs_grad:
        output = run_forward(x, weight, bias, activation, spec, save_preactivation=False)[0]
    elif is_compiling:  # with a separate activation, the compiler fuses the activation's gradient
        output = activate_reference(_LinearFunction.apply(x, weight, bias, None, spec), activation)
    elif activation:
        output = _LinearFunction.apply(x, weight, bias, activation, spec)[0]
    else:
        output = _LinearFunction.apply(x, weight, bias, None, spec)
    if len(shape) == 2 or spec.sizes:
        return output
    return output.view(*shape[:-1], output.shape[-1])


def should_fall_back_to_torch(operation: str, **tensors: Any) -> bool:
    """Return whether torch must compute a local GEMM so that a transform can trace it.

    Raises:
        ValueError: Neither torch nor the kernels can take these arguments.
    """
    is_dense = not any(isinstance(tensor, QuantizedTensor) for tensor in tensors.values())
    if is_transform_active() and is_dense and not is_batch_invariant():
        check_subclasses(operation, **tensors)
        if logger.isEnabledFor(logging.DEBUG):
            shapes = [f"{name}={list(tensor.shape)}" for name, tensor in tensors.items() if tensor is not None]
            _log_torch_fallback(operation, ", ".join(shapes))
        return True
    check_tensors(operation, **tensors)
    return False


@lru_cache(maxsize=1024)
def _log_torch_fallback(operation: str, shapes: str) -> None:
    logger.debug("%s(%s) runs in torch: forward-mode AD or a torch.func transform is active", operation, shapes)


def run_forward(
    x: Any,
    weight: Any,
    bias: Tensor | None,
    activation: str | None,
    spec: ParallelSpec,
    save_preactivation: bool,
) -> Any:
    """Run one GEMM on a matrix x, without autograd. Return the output, and the pre-activation if it is saved.

    Under `torch.compile`, `weight` may be a list of dense matrices, whose rows the operator concatenates.
    """
    mode, group, sizes, _, fp8_format = spec
    is_local = mode in LOCAL_FORWARD_MODES or group.size == 1
    if is_dynamo_compiling():
        if not is_local:
            return linear_operators.parallel_linear(x, weight, bias, activation, fp8_format, mode, group, sizes), None
        if activation or fp8_format or not isinstance(weight, Tensor) or is_batch_invariant():
            return linear_operators.linear(x, weight, bias, activation, fp8_format), None
        gemm.check_linear(x, weight, bias, None)
        return F.linear(x, weight, bias), None  # with nothing to fuse, a custom operator would only add host time
    if fp8_format:
        weight = cast_to_fp8(weight, fp8_format)
    if is_local:
        return gemm.linear(x, weight, bias, activation, save_preactivation)
    return linear_operators.run_fused_gemm(x, weight, bias, activation, mode, group, sizes, save_preactivation)


class _LinearFunction(torch.autograd.Function):
    """This is the autograd function of `parallel_linear`, for a matrix x.

    With an activation it also returns the pre-activation, since second derivatives flow through it.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Any, weight: TensorOrQuantized, bias: Tensor | None, activation: str | None, spec: ParallelSpec
    ) -> Any:
        output, preactivation, *_ = run_forward(
            x, weight, bias, activation, spec, save_preactivation=activation is not None
        )
        ctx.activation = activation
        ctx.spec = spec if spec.group and spec.group.size > 1 else LOCAL
        ctx.grad_fp8_format = GRADIENT_FORMAT if spec.fp8_format else None
        ctx.quantized_weight = weight if isinstance(weight, QuantizedTensor) else None
        # A quantized weight's components are saved so that autograd detects in-place changes to them.
        weight_tensors = [weight] if isinstance(weight, Tensor) else [None, *weight.components.values()]
        needs_dgrad = ctx.needs_input_grad[0]
        needs_wgrad = ctx.needs_input_grad[1]
        ctx.save_for_backward(
            x if needs_wgrad else None,
            preactivation if activation else None,
            *(weight_tensors if needs_dgrad else [None]),
        )
        if not activation:
            return output
        ctx.set_materialize_grads(False)
        return output, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_preactivation: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if needs_check(grad, grad_preactivation):
            check_tensors("the backward pass of linear", grad=grad, grad_preactivation=grad_preactivation)
        x, preactivation, weight, *_ = ctx.saved_tensors
        needs_dgrad = ctx.needs_input_grad[0]
        if ctx.activation:
            grad = _sum_preactivation_gradients(grad, grad_preactivation, preactivation, ctx.activation)
        if grad.dtype.is_complex:
            if needs_dgrad and ctx.spec.mode in (ALL_GATHER, REPLICATED):
                raise ValueError(
                    f"the gradient of x is a sum over the ranks, which cannot reduce {grad.dtype}: "
                    "detach x, or multiply the real and imaginary parts separately"
                )
            x = None if x is None else x.conj()
            weight = None if weight is None else weight.conj()
        if needs_dgrad and weight is None:
            weight = linear_operators.dequantize(ctx.quantized_weight, grad.dtype)
        if is_creating_graph():
            grad_x, grad_weight, grad_bias = _compute_differentiable_gradients(ctx, grad, x, weight)
        else:
            grad_x, grad_weight, grad_bias = _compute_gradients(ctx, grad, x, weight)
        return grad_x, grad_weight, grad_bias, None, None


def _sum_preactivation_gradients(
    grad: Tensor | None, grad_preactivation: Tensor | None, preactivation: Tensor, activation: str
) -> Tensor:
    """Return the pre-activation's total gradient, from the gradients of the two outputs of `_LinearFunction`.

    Only a second backward pass gives `grad_preactivation`.
    """
    if grad is None:
        return torch.zeros_like(preactivation) if grad_preactivation is None else grad_preactivation
    if is_creating_graph():
        output = activate_reference(preactivation, activation)
        (activation_grad,) = torch.autograd.grad(output, preactivation, grad, create_graph=True)
    else:
        activation_grad = compute_preactivation_grad(grad, preactivation, activation)
    return activation_grad if grad_preactivation is None else activation_grad + grad_preactivation


def _compute_gradients(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, the weight and the bias of `_LinearFunction`, without recording a graph."""
    mode, group, sizes, replicated_loss, _ = ctx.spec
    needs_dgrad, needs_wgrad, needs_bias_grad, *_ = ctx.needs_input_grad
    fp8_format = ctx.grad_fp8_format
    grad = grad.contiguous()
    if mode == ALL_REDUCE and not replicated_loss:
        grad = collective_operators.all_reduce_sum(grad, group)

    grad_bias = None
    if needs_bias_grad and mode == REDUCE_SCATTER:
        partial_grad_bias = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
        grad_bias = collective_operators.all_reduce_sum(partial_grad_bias, group)
    elif needs_bias_grad:
        grad_bias = grad.sum(0)

    # One fused operation overlaps both GEMMs with their collectives.
    if mode in BACKWARD_MODE and needs_dgrad and needs_wgrad and not fp8_format:
        return *linear_operators.parallel_linear_backward(grad, x, weight, mode, group, sizes), grad_bias

    grad_x = None
    if needs_dgrad:
        dgrad_spec = ParallelSpec(BACKWARD_MODE.get(mode, ParallelMode.LOCAL), group, sizes, fp8_format=fp8_format)
        grad_x = run_forward(grad, weight.mT, None, None, dgrad_spec, save_preactivation=False)[0]

    grad_weight = None
    if needs_wgrad:
        if mode == REDUCE_SCATTER:
            grad = collective_operators.all_gather(grad, group, sizes)
        elif mode == ALL_GATHER:  # saving the gathered x would cost the memory that sequence parallelism saves
            x = collective_operators.all_gather(x, group, sizes)
        wgrad_spec = ParallelSpec(ParallelMode.LOCAL, fp8_format=fp8_format)
        grad_weight = run_forward(grad.mT, x.mT, None, None, wgrad_spec, save_preactivation=False)[0]
    return grad_x, grad_weight, grad_bias


def _compute_differentiable_gradients(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
    """Return what `_compute_gradients` does, from operations that have gradients themselves."""
    mode, group, sizes, replicated_loss, _ = ctx.spec
    needs_dgrad, needs_wgrad, needs_bias_grad, *_ = ctx.needs_input_grad
    fp8_format = ctx.grad_fp8_format
    if mode == ALL_REDUCE and not replicated_loss:
        grad = reduce_from_parallel_region(grad, group)

    grad_bias = None
    if needs_bias_grad:
        grad_bias = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
        if mode == REDUCE_SCATTER:
            grad_bias = reduce_from_parallel_region(grad_bias, group)
    if mode == ALL_REDUCE:
        grad = copy_to_parallel_region(grad, group)

    grad_x = None
    if needs_dgrad:
        dgrad_mode = BACKWARD_MODE.get(mode, ParallelMode.LOCAL)
        dgrad_spec = ParallelSpec(dgrad_mode, group, sizes, replicated_loss=True, fp8_format=fp8_format)
        grad_x = _LinearFunction.apply(grad, weight.mT, None, None, dgrad_spec)

    grad_weight = None
    if needs_wgrad:
        if mode == REDUCE_SCATTER:
            grad = all_gather(grad, group, sizes=sizes)
        elif mode == ALL_GATHER:
            x = all_gather(x, group, sizes=sizes)
        elif mode == REPLICATED:
            x = copy_to_parallel_region(x, group)
        wgrad_spec = ParallelSpec(ParallelMode.LOCAL, fp8_format=fp8_format)
        grad_weight = _LinearFunction.apply(grad.mT, x.mT, None, None, wgrad_spec)
    return grad_x, grad_weight, grad_bias


def apply_autocast(x: Any) -> Any:
    """Cast a BF16, FP16 or FP32 tensor to the autocast dtype, if autocast is enabled. Other values pass through."""
    if isinstance(x, Tensor) and x.dtype in gemm.DTYPES and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a GEMM on x runs: that of x, or of autocast."""
    if is_any_autocast_enabled() and x.dtype in gemm.DTYPES and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def is_computed_in_fp16(x: Tensor) -> bool:
    """Return whether a GEMM on x runs in FP16. Its partial results then need FP32."""
    return get_compute_dtype(x) is torch.float16
