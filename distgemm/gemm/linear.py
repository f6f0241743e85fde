"""This module runs linear layers and batched GEMMs on one device, without autograd."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.compat.triton_api import INTERPRETED
from distgemm.formats import FORMATS, QuantizedTensor, TensorOrQuantized, to_dense
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_current_options
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.gemm.quantize_activations import (
    build_quantized_input,
    convert_prequantized,
    get_quantizer,
    permute_columns,
)
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, activate_reference, check_activation
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import INTERPRETER, Target, get_arch, supports_fp8, supports_kernels

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_DIMENSION_SIZE = 2**31 - 2**16
INT8_OVERFLOW_K = 2**31 // 128**2  # from this K on, an INT32 accumulator could overflow


def check_linear(x: TensorOrQuantized, weight: TensorOrQuantized, bias: Tensor | None, activation: str | None) -> None:
    """Check the arguments of a linear layer.

    Raises:
        ValueError: the activation is unknown, or the shapes, dtypes, devices or formats are incompatible.
    """
    check_activation(activation)
    if len(weight.shape) != 2 or not x.shape or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x is {list(x.shape)}, so weight must be [out, {x.shape[-1:].numel()}], not {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"weight is {list(weight.shape)}, so bias must be [{weight.shape[0]}], not {list(bias.shape)}")
    if activation in GLU_ACTIVATIONS and weight.shape[0] % 2:
        raise ValueError(
            f"activation={activation!r} needs an even row count, half gate and half up, "
            f"but weight has {weight.shape[0]} rows"
        )
    if max(*x.shape, *weight.shape) > MAX_DIMENSION_SIZE:
        raise ValueError(
            f"x is {list(x.shape)} and weight is {list(weight.shape)}, but no dimension may exceed {MAX_DIMENSION_SIZE}"
        )
    for name, argument in (("weight", weight), ("bias", bias)):
        if argument is not None and argument.device != x.device:
            raise ValueError(f"x is on {x.device} but {name} is on {argument.device}: move them to one device")
        if isinstance(argument, Tensor) and argument.dtype != x.dtype:
            raise ValueError(f"x is {x.dtype} but {name} is {argument.dtype}: convert one of them")
    if isinstance(weight, QuantizedTensor):
        _check_quantized_weight(x, weight)
    elif isinstance(x, QuantizedTensor):
        raise ValueError(f"x is quantized to {x.format}, but weight is {weight.dtype}: quantize weight too")


def _check_quantized_weight(x: TensorOrQuantized, weight: QuantizedTensor) -> None:
    if x.dtype not in DTYPES:
        raise ValueError(f"a quantized weight takes x in bfloat16, float16 or float32, not {x.dtype}")
    x_format = x.format if isinstance(x, QuantizedTensor) else weight.scheme.activations
    if x_format in ("int8", "int4") and not weight.scheme.group and weight.shape[1] >= INT8_OVERFLOW_K:
        raise ValueError(
            f"in_features={weight.shape[1]} could overflow the INT32 accumulator of {x_format} activations: "
            f"use fewer than {INT8_OVERFLOW_K}, or quantize weight with scaling='group'"
        )
    if isinstance(x, QuantizedTensor):
        _check_prequantized_input(x, weight)


def _check_prequantized_input(x: QuantizedTensor, weight: QuantizedTensor) -> None:
    formats = [format for format in FORMATS[weight.format].activations if format]
    if not formats or weight.permutation is not None:
        raise ValueError(f"for {weight}, x must be an unquantized tensor, not {x}")
    scalings = ("group",) if weight.scheme.group and weight.format != "int4" else ("row", "tensor")
    is_plain_matrix = x.zeros is None and x.permutation is None and len(x.shape) == 2
    if x.format not in formats or x.scheme.scaling not in scalings or not is_plain_matrix:
        raise ValueError(
            f"for {weight}, x must be a matrix in {' or '.join(formats)} with {' or '.join(scalings)} scaling "
            f"and no zero points, not {x}"
        )


def has_kernel(dtype: torch.dtype, quantized: bool = False) -> bool:
    """Return whether distgemm's kernels compute GEMMs on x of `dtype`, by a weight that may be `quantized`.

    Without Tensor Cores cuBLAS is faster, so plain FP32 falls back to torch except in batch-invariant mode.
    """
    if dtype is torch.float32:
        return quantized or INTERPRETED or is_batch_invariant() or get_current_options(dtype).tf32
    return dtype is torch.bfloat16 or dtype is torch.float16


def uses_kernel(x: TensorOrQuantized, weight: TensorOrQuantized) -> bool:
    """Return whether distgemm's kernels compute this GEMM. Empty operands, CPUs and GPUs before Ampere use torch."""
    is_empty = not x.numel() or not weight.numel()
    return has_kernel(x.dtype, isinstance(weight, QuantizedTensor)) and not is_empty and supports_kernels(x.device)


def linear(
    x: TensorOrQuantized,
    weight: TensorOrQuantized,
    bias: Tensor | None = None,
    activation: str | None = None,
    save_preactivation: bool = False,
    allow_clusters: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Compute `activation(x @ weight.T + bias)`.

    Args:
        x: [..., K]. It may be quantized if it is a matrix and the weight is quantized.
        weight: [N, K], in the dtype of x or quantized.
        bias: [N] in the dtype of x, or None.
        activation: the name of an activation function, or None.
        save_preactivation: whether the values before the activation are needed.
        allow_clusters: whether the kernel may use clusters. Pass False if peers wait for the output.

    Returns:
        The output [..., N], or [..., N / 2] for a GLU, in the dtype of x; and the pre-activation [..., N], which may be
        None unless `save_preactivation` is set.

    Raises:
        ValueError: the activation is unknown, or the shapes, dtypes, devices or formats are incompatible.
    """
    is_matrix = len(x.shape) == 2
    if uses_kernel(x, weight):
        has_kernel_layout = isinstance(weight, Tensor) or (isinstance(x, Tensor) and weight.permutation is None)
        if is_matrix and not has_kernel_layout:
            x, weight = _convert_to_kernel_layout(x, weight, bias, activation)
        # A launch builder may only take views, so it can flatten x only if x is contiguous.
        if is_matrix or (has_kernel_layout and isinstance(x, Tensor) and x.is_contiguous()):
            options = get_current_options(x.dtype, activation, save_preactivation, allow_clusters)
            return run_builder(build_linear, x.device, x, weight, bias, options)
    check_linear(x, weight, bias, activation)
    if is_matrix:
        return linear_reference(x, weight, bias, activation)
    out, preactivation = linear(flatten_rows(x), weight, bias, activation, save_preactivation, allow_clusters)
    return _unflatten_rows(x, out, preactivation)


def flatten_rows(x: Any) -> Any:
    """Return x [..., K] as a matrix [rows, K]."""
    return x if len(x.shape) == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _unflatten_rows(x: TensorOrQuantized, out: Tensor, preactivation: Tensor | None) -> Any:
    """Return a list of `out` and `preactivation`, viewed with the leading dimensions of x."""
    leading_shape = x.shape[:-1]
    if len(leading_shape) != 1:
        out = out.view(*leading_shape, out.shape[1])
        if preactivation is not None:
            preactivation = preactivation.view(*leading_shape, preactivation.shape[1])
    return [out, preactivation]


def _convert_to_kernel_layout(
    x: TensorOrQuantized, weight: Any, bias: Tensor | None, activation: str | None
) -> tuple[TensorOrQuantized, TensorOrQuantized]:
    """Return x and a quantized weight, after permuting the columns of x or converting its codes if necessary."""
    if isinstance(x, QuantizedTensor) and not weight.scheme.is_packed and supports_fp8(x.device):
        return x, weight
    check_linear(x, weight, bias, activation)
    if isinstance(x, Tensor):
        return permute_columns(x, weight), weight
    return convert_prequantized(x, weight, get_arch(x.device))


def build_linear(
    target: Target, x: TensorOrQuantized, weight: TensorOrQuantized, bias: Tensor | None, options: GemmOptions
) -> tuple[list[Tensor | None], list[KernelLaunch]]:
    """Return the output and pre-activation of `linear`, and the launches that quantize x and multiply."""
    check_linear(x, weight, bias, options.activation)
    x_operand, quantize_launches = build_quantized_input(target, flatten_rows(x), weight)
    builder = GemmBuilder(target, x_operand, weight, bias, options)
    out, preactivation = builder.allocate_outputs()
    return _unflatten_rows(x, out, preactivation), quantize_launches + builder.build_launches(out, preactivation)


def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply a [B, M, K] by b [B, K, N], and return [B, M, N]."""
    if not uses_kernel(a, b):
        return torch.bmm(a, b)
    return run_builder(_build_batched_matmul, a.device, a, b, get_current_options(a.dtype))[0]


def _build_batched_matmul(
    target: Target, a: Tensor, b: Tensor, options: GemmOptions
) -> tuple[list[Tensor], list[KernelLaunch]]:
    check_linear(a, b[0].mT, None, None)
    builder = GemmBuilder(target, a, b.mT, None, options)
    out, _ = builder.allocate_outputs()
    return [out], builder.build_launches(out)


def linear_reference(
    x: TensorOrQuantized,
    weight: TensorOrQuantized,
    bias: Tensor | None,
    activation: str | None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and pre-activation of `linear`, computed by torch. `output_dtype` defaults to that of x."""
    output_dtype = output_dtype or x.dtype
    if isinstance(weight, QuantizedTensor):
        if isinstance(x, Tensor):
            quantizer = get_quantizer(x, weight, INTERPRETER.arch)
            if quantizer is not None:
                x = quantizer.quantize_reference(x)
        weight = weight.dequantize(torch.float32)
        bias = None if bias is None else bias.float()
    preactivation = F.linear(to_dense(x, weight.dtype), weight, bias)
    out = activate_reference(preactivation, activation)
    return out.to(output_dtype), preactivation.to(output_dtype)
