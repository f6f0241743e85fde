"""This module computes partial results: the terms of a contraction that ranks compute separately and then sum.

One device accumulates the whole contraction in FP32. A partial result can exceed FP16's largest value, 65504, although
the sum does not, so FP16 operations keep theirs in FP32. BF16 has the exponent range of FP32 and needs no wider dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_current_options
from distgemm.gemm.heuristics.select import select_fastest
from distgemm.gemm.heuristics.tiles import get_candidates
from distgemm.gemm.linear import check_linear, linear, linear_reference, uses_kernel
from distgemm.gemm.quantize_activations import build_quantized_input, permute_columns
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target

MAX_FP32_OUTPUT_BLOCK_M = 192  # the mixed-input tile of 256 rows spills registers when it stores FP32


def get_partial_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which an operation on `dtype` sends its partial results."""
    return torch.float32 if dtype is torch.float16 else dtype


def get_partial_options(options: GemmOptions, dtype: torch.dtype) -> GemmOptions:
    """Return `options` for a GEMM on `dtype` whose output is a partial result."""
    return options if get_partial_dtype(dtype) is dtype else options._replace(fp32_output=True)


def compute_partial(x: Tensor, weight: TensorOrQuantized, bias: Tensor | None = None) -> Tensor:
    """Multiply x [M, K] by weight [N, K] and add bias [N]. The result is [M, N] in `get_partial_dtype(x.dtype)`.

    The kernel uses no clusters, because peers wait for it.
    """
    if x.dtype is not torch.float16:
        return linear(x, weight, bias, allow_clusters=False)[0]
    if uses_kernel(x, weight):
        options = get_current_options(x.dtype, allow_clusters=False)
        return run_builder(build_partial_launches, x.device, permute_columns(x, weight), weight, bias, options)[0]
    check_linear(x, weight, bias, None)
    return compute_partial_reference(x, weight, bias)


def build_partial_launches(
    target: Target, x: Tensor, weight: TensorOrQuantized, bias: Tensor | None, options: GemmOptions
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Return the FP32 output of an FP16 GEMM and its launches. This is the launch builder of `compute_partial`."""
    check_linear(x, weight, bias, None)
    options = get_partial_options(options, x.dtype)
    x_operand, quantize_launches = build_quantized_input(target, x, weight)
    builder = GemmBuilder(target, x_operand, weight, bias, options)
    if builder.config.block_m > MAX_FP32_OUTPUT_BLOCK_M:
        candidates = get_candidates(builder.problem, target)
        candidates = [config for config in candidates if config.block_m <= MAX_FP32_OUTPUT_BLOCK_M]
        config = select_fastest(candidates, builder.problem, target)
        builder = GemmBuilder(target, x_operand, weight, bias, options._replace(config=config))
    partial, _ = builder.allocate_outputs()
    return [partial], quantize_launches + builder.build_launches(partial)


def compute_partial_reference(x: Tensor, weight: TensorOrQuantized, bias: Tensor | None) -> Tensor:
    """Compute the FP32 output of an FP16 x [M, K] by weight [N, K] with torch's kernels."""
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(weight, QuantizedTensor):
            return linear_reference(x, weight, bias, None, torch.float32)[0]
        if x.is_cuda and x.numel() and weight.numel():
            # FP32 operands would not use the Tensor Cores of Volta and Turing.
            out = torch.mm(x, weight.mT, out_dtype=torch.float32)
        else:
            out = F.linear(x.float(), weight.float())
        return out if bias is None else out + bias
