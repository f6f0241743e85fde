"""This module computes the backward pass of a GEMM's activation function."""

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.gemm.linear import DTYPES
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.activation_backward import ActivationBackwardParams, activation_backward_kernel
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, activate_reference
from distgemm.kernels.tensor_views import PointerView
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

BLOCK_SIZE = 2048  # the elements of the output gradient that one CTA reads


def compute_preactivation_grad(grad: Tensor, preactivation: Tensor, activation: str) -> Tensor:
    """Return the gradient of `preactivation` [M, N], from the output's `grad` [M, N], or [M, N / 2] for a GLU."""
    if grad.numel() and grad.dtype in DTYPES and supports_kernels(grad.device):
        return run_builder(build_activation_backward, grad.device, grad, preactivation, activation)[0]
    with torch.enable_grad():
        preactivation = preactivation.detach().requires_grad_()
        out = activate_reference(preactivation, activation)
        return torch.autograd.grad(out, preactivation, grad)[0]


def build_activation_backward(
    target: Target, grad: Tensor, preactivation: Tensor, activation: str
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Return the output and the launch of `compute_preactivation_grad`."""
    grad_preactivation = preactivation.new_empty(preactivation.shape)
    rows, columns = grad.shape
    block_columns = min(next_power_of_2(columns), BLOCK_SIZE)
    block_rows = BLOCK_SIZE // block_columns
    is_gated = activation in GLU_ACTIVATIONS

    def make_half_views(tensor: Tensor) -> tuple[PointerView, ...]:
        halves = tensor.chunk(2 if is_gated else 1, dim=1)
        return tuple(make_pointer_view(half, block_rows, block_columns) for half in halves)

    params = ActivationBackwardParams(
        grad=make_pointer_view(grad, block_rows, block_columns),
        preactivation=make_half_views(preactivation),
        grad_preactivation=make_half_views(grad_preactivation),
        function=GLU_ACTIVATIONS.get(activation, activation),
        gated=is_gated,
    )
    num_ctas = cdiv(rows, block_rows) * cdiv(columns, block_columns)
    return [grad_preactivation], [KernelLaunch(kernel=activation_backward_kernel, grid=num_ctas, args=(params,))]
