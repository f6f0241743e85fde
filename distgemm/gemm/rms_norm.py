"""This module builds the launches that fuse a residual add and an RMS norm, alone or ahead of a GEMM."""

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.formats import TensorOrQuantized
from distgemm.gemm.builder import GemmBuilder, GemmOptions
from distgemm.gemm.linear import DTYPES, check_linear
from distgemm.gemm.quantize_activations import get_quantizer
from distgemm.kernels.elementwise.rms_norm import (
    NormBackwardParams,
    ResidualAdd,
    add_rms_norm_kernel,
    rms_norm_backward_kernel,
)
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

# A row is held in registers.
MAX_HIDDEN_SIZE = 2**15
MAX_BACKWARD_HIDDEN_SIZE = 2**13
BACKWARD_WARPS_PER_SM = 32

BuildResult = tuple[list[Tensor | None], list[KernelLaunch]]


def check_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    """Check the arguments of `all_reduce_rms_norm`.

    Raises:
        ValueError: the shapes, dtypes or devices are incompatible.
    """
    if residual.shape != x.shape or weight.shape != x.shape[-1:] or not x.shape:
        raise ValueError(
            f"x is {list(x.shape)}, so residual must be the same and weight {list(x.shape[-1:])}, "
            f"not {list(residual.shape)} and {list(weight.shape)}"
        )
    if residual.dtype != x.dtype or not x.device == residual.device == weight.device:
        raise ValueError(
            f"x is {x.dtype} on {x.device}, but residual is {residual.dtype} on {residual.device} "
            f"and weight is on {weight.device}: use one device, and the dtype of x for residual"
        )


def has_norm_kernel(x: Tensor, needs_grad: bool) -> bool:
    """Return whether a kernel normalizes x [..., hidden_size], and with `needs_grad` also differentiates that."""
    max_hidden_size = MAX_BACKWARD_HIDDEN_SIZE if needs_grad else MAX_HIDDEN_SIZE
    return x.dtype in DTYPES and x.numel() > 0 and x.shape[-1] <= max_hidden_size and supports_kernels(x.device)


def build_add_rms_norm(
    target: Target, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> BuildResult:
    """Return `[rms_norm(x + residual) * weight, x + residual]`, and the launch. x and `residual` are contiguous.

    The first output has `dtype`. The second has the dtype of `residual`, and is None if that is.
    """
    normalized = x.new_empty(x.shape, dtype=dtype)
    residual_sum = None if residual is None else residual.new_empty(x.shape)
    launch = _make_norm_launch(target, x, residual, weight, eps, normalized, residual_sum, quantizer=None)
    return [normalized, residual_sum], [launch]


def build_norm_linear(
    target: Target,
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    options: GemmOptions,
) -> BuildResult:
    """Return `[linear(rms_norm(x + residual)), x + residual]` and the launches.

    If `weight` takes quantized activations, the norm's kernel quantizes them.
    """
    check_linear(x, weight, bias, options.activation)
    normalized = x.new_empty((x.shape[:-1].numel(), x.shape[-1]))
    residual_sum = None if residual is None else residual.new_empty(x.shape)
    operand: TensorOrQuantized = normalized
    quantizer_params = None
    if quantizer := get_quantizer(normalized, weight, target.arch):
        operand = quantizer.unpack(x.new_empty((len(normalized), quantizer.row_bytes), dtype=torch.uint8))
        quantizer_params = quantizer.make_kernel_params(normalized, operand)
    norm_launch = _make_norm_launch(target, x, residual, norm_weight, eps, normalized, residual_sum, quantizer_params)
    gemm = GemmBuilder(target, operand, weight, bias, options)
    output, _ = gemm.allocate_outputs()
    return [output.view(*x.shape[:-1], -1), residual_sum], [norm_launch, *gemm.build_launches(output)]


def _make_norm_launch(
    target: Target,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    normalized: Tensor,
    residual_sum: Tensor | None,
    quantizer: KernelStruct | None,
) -> KernelLaunch:
    padded_size = next_power_of_2(len(weight))
    row_count = x.numel() // len(weight)
    num_warps = min(max(padded_size // 1024, 1), 32)

    # With few rows, several CTAs each store a slice of a row, with one 16-byte vector for each thread. No bit changes,
    # because every CTA reduces the whole row in the same order.
    slice_size = padded_size
    if 4 * row_count <= target.sms and quantizer is None:
        slice_size = min(num_warps * 32 * 16 // x.itemsize, padded_size)

    def make_residual_add(block_columns: int) -> ResidualAdd:
        residual_view = None if residual is None else _make_row_view(residual, block_columns)
        return ResidualAdd(x=_make_row_view(x, block_columns), residual=residual_view)

    args = (
        make_residual_add(padded_size),
        make_residual_add(slice_size),
        _make_row_view(weight, slice_size),
        _make_row_view(normalized, slice_size),
        None if residual_sum is None else _make_row_view(residual_sum, slice_size),
        quantizer,
        eps,
    )
    num_ctas = row_count * padded_size // slice_size
    return KernelLaunch(kernel=add_rms_norm_kernel, grid=num_ctas, args=args, num_warps=num_warps)


def build_rms_norm_backward(
    target: Target,
    x: Tensor,
    weight: Tensor,
    grad_output: Tensor,
    grad_residual: Tensor | None,
    eps: float,
    needs_weight_grad: bool,
) -> BuildResult:
    """Return the gradients of the norm's input x and of its weight, and the launch. All tensors are contiguous.

    The first includes `grad_residual`. The second is FP32 [CTAs, hidden_size], and is still to be summed.
    """
    padded_size = next_power_of_2(len(weight))
    num_warps = min(max(padded_size // 256, 1), 16)
    num_ctas = min(x.numel() // len(weight), target.sms * BACKWARD_WARPS_PER_SM // num_warps)
    grad_x = x.new_empty(x.shape)
    partials = x.new_empty((num_ctas, len(weight)), dtype=torch.float32) if needs_weight_grad else None
    params = NormBackwardParams(
        x=_make_row_view(x, padded_size),
        weight=_make_row_view(weight, padded_size),
        grad_output=_make_row_view(grad_output, padded_size),
        grad_residual=None if grad_residual is None else _make_row_view(grad_residual, padded_size),
        grad_x=_make_row_view(grad_x, padded_size),
        partial_grad_weight=None if partials is None else _make_row_view(partials, padded_size),
        eps=eps,
    )
    launch = KernelLaunch(kernel=rms_norm_backward_kernel, grid=num_ctas, args=(params,), num_warps=num_warps)
    return [grad_x, partials], [launch]


def _make_row_view(tensor: Tensor, block_columns: int) -> PointerView:
    return make_pointer_view(tensor.view(-1, tensor.shape[-1]), 1, block_columns)
