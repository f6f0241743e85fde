"""This module holds the residual add and RMS norm that precede a block, with their gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.gemm.rms_norm import build_add_rms_norm, build_rms_norm_backward, has_norm_kernel
from distgemm.ops.tensor_checks import is_creating_graph, needs_check
from distgemm.runtime.launch import run_builder


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + residual) * weight` in `dtype`, and `x + residual`. Each pass is one kernel.

    Without a residual the second result is x. Use it as the next residual, so that its gradient is added in the norm's
    backward kernel. Under `torch.compile` torch computes both results, and the compiler fuses them.

    Args:
        x: [..., hidden_size].
        residual: contiguous, in the shape of x, and in its dtype or a wider one. If it is given, x must be contiguous,
            and must be the only argument that the previous kernel may have written.
        weight: [hidden_size].
        eps: the constant that is added to the mean square.
        dtype: that of the first result.
    """
    if is_dynamo_compiling() or needs_check(x, residual, weight):
        return add_rms_norm_reference(x, residual, weight, eps, dtype)
    has_leaf = x.requires_grad or weight.requires_grad or (residual is not None and residual.requires_grad)
    needs_grad = has_leaf and torch.is_grad_enabled()
    if not has_norm_kernel(x, needs_grad):
        return add_rms_norm_reference(x, residual, weight, eps, dtype)
    run = _AddRmsNormFunction.apply if needs_grad else _launch_add_rms_norm
    return run(x.contiguous(), residual, weight, float(eps), dtype)


def add_rms_norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Compute `add_rms_norm` with torch's operations."""
    residual_sum = x if residual is None else x + residual
    if weight.dtype == residual_sum.dtype:
        return F.rms_norm(residual_sum, weight.shape, weight, eps).to(dtype), residual_sum
    compute_dtype = torch.promote_types(residual_sum.dtype, torch.float32)
    normalized = F.rms_norm(residual_sum.to(compute_dtype), weight.shape, weight.to(compute_dtype), eps)
    return normalized.to(dtype), residual_sum


def _launch_add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    normalized, residual_sum = run_builder(build_add_rms_norm, x.device, x, residual, weight, eps, dtype)
    return normalized, x if residual is None else residual_sum


class _AddRmsNormFunction(torch.autograd.Function):
    """This is the autograd function of `add_rms_norm`. It saves only the sum, and computes the RMS again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        normalized, residual_sum = _launch_add_rms_norm(x, residual, weight, eps, dtype)
        ctx.save_for_backward(residual_sum, weight)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        return normalized, residual_sum

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        residual_sum, weight = ctx.saved_tensors
        _, needs_residual_grad, needs_weight_grad, *_ = ctx.needs_input_grad
        grad_weight = None
        if grad is None:
            grad_sum = grad_residual
        elif is_creating_graph() or needs_check(grad, grad_residual):
            grad_sum, grad_weight = _compute_differentiable_gradients(residual_sum, weight, grad, ctx.eps)
            grad_sum = grad_sum if grad_residual is None else grad_sum + grad_residual
        else:
            grad_residual = None if grad_residual is None else grad_residual.contiguous()
            arguments = residual_sum, weight, grad.contiguous(), grad_residual, ctx.eps, needs_weight_grad
            grad_sum, partials = run_builder(build_rms_norm_backward, grad.device, *arguments)
            grad_weight = partials.sum(0) if needs_weight_grad else None
        return grad_sum, grad_sum if needs_residual_grad else None, grad_weight, None, None


def _compute_differentiable_gradients(x: Tensor, weight: Tensor, grad: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of the norm's input and weight in FP32, as `rms_norm_backward_kernel` computes them."""
    x = x.float()
    inverse_rms = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    normalized = x * inverse_rms
    grad_normalized = grad.float() * weight
    projection = (grad_normalized * normalized).mean(-1, keepdim=True)
    grad_x = (grad_normalized - normalized * projection) * inverse_rms
    return grad_x, (grad * normalized).reshape(-1, len(weight)).sum(0)
