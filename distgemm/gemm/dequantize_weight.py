"""This module dequantizes a weight in one pass, for input gradients and for fused GEMMs with a large M."""

import logging

import torch
from torch import Tensor

from distgemm.formats import QuantizedTensor, TensorOrQuantized, to_dense
from distgemm.gemm.backends.registry import GENERIC_BACKEND, get_problem_backend
from distgemm.gemm.builder import GemmOptions, make_problem
from distgemm.gemm.config import GemmConfig, GemmProblem, WeightEncoding, WeightKind
from distgemm.gemm.heuristics.select import estimate_us, select_config
from distgemm.gemm.linear import DTYPES
from distgemm.gemm.operands import OperandBuilder
from distgemm.int_math import cdiv
from distgemm.kernels.gemm.operands import dequantize_kernel
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

logger = logging.getLogger(__name__)

DEQUANTIZE_CONFIG = GemmConfig(block_m=16, block_n=32, block_k=256)
SM_BYTES_PER_NS = 21  # read and written by one SM of an H100; scaled by the target's relative bandwidth


def dequantize_weight(weight: TensorOrQuantized, dtype: torch.dtype) -> Tensor:
    """Return `weight` [..., N, K] as a dense tensor of `dtype`, with its columns in their original order."""
    if isinstance(weight, Tensor) or not (weight.numel() and dtype in DTYPES and supports_kernels(weight.device)):
        return to_dense(weight, dtype)
    (out,) = run_builder(build_dequantize, weight.device, weight, dtype)
    if weight.permutation is None:
        return out
    return torch.empty_like(out).index_copy_(1, weight.permutation.long(), out)


def maybe_dequantize_weight(
    target: Target, x: TensorOrQuantized, weight: TensorOrQuantized, options: GemmOptions
) -> tuple[TensorOrQuantized, list[KernelLaunch]]:
    """Return the weight for a GEMM that overlaps communication, and the launches that dequantize it if that is faster.

    An overlapped mixed-input GEMM has registers only for small tiles, so it dequantizes the weight again for every few
    rows of x. Call this within a launch builder.
    """
    if isinstance(weight, Tensor) or not isinstance(x, Tensor) or options.batch_invariant or options.config:
        return weight, []
    if x.dtype != weight.dtype:
        return weight, []
    mixed_input_problem = make_problem(target, x, weight, options)._replace(overlaps_comm=True)
    if not get_problem_backend(mixed_input_problem, target).uses_gluon:
        return weight, []

    (dense_weight,), launches = build_dequantize(target, weight, x.dtype)
    dense_problem = make_problem(target, x, dense_weight, options)._replace(overlaps_comm=True)
    bytes_per_us = 1e3 * SM_BYTES_PER_NS * target.sms * target.relative_memory_bandwidth
    dequantize_us = (dense_weight.nbytes + weight.nbytes) / bytes_per_us
    dense_us = _estimate_selected_us(dense_problem, target) + dequantize_us
    mixed_input_us = _estimate_selected_us(mixed_input_problem, target)
    logger.debug(
        "GEMM %s: estimated %.1f us if the weight is dequantized first, and %.1f us if not; using the faster",
        mixed_input_problem,
        dense_us,
        mixed_input_us,
    )
    return (dense_weight, launches) if dense_us < mixed_input_us else (weight, [])


def _estimate_selected_us(problem: GemmProblem, target: Target) -> float:
    return estimate_us(select_config(problem, target), problem, target)


def build_dequantize(
    target: Target, weight: QuantizedTensor, dtype: torch.dtype
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Return the dense weight, in the stored column order, and the launch that writes it."""
    out = weight.values.new_empty(weight.shape, dtype=dtype)
    rows, columns = weight.shape[-2:]
    config = DEQUANTIZE_CONFIG

    # The kernel reuses the generic main loop's mixed-input operands. It never reads their x, for which `out` is passed.
    encoding = WeightEncoding(kind=WeightKind.FLOATS, bits=16, group_size=None)
    operand_builder = OperandBuilder(
        target=target.without_tma(),
        backend=GENERIC_BACKEND,
        config=config,
        problem=GemmProblem(m=1, n=rows, k=columns, mma_kind="16-bit", weight_encoding=encoding),
        block_m=config.block_m,
        block_n=config.block_n,
    )
    operands = operand_builder.make_operands(out, weight)
    out_view = make_pointer_view(out, config.block_n, config.block_k)
    num_batches = weight.shape[0] if len(weight.shape) > 2 else 1
    tiles_n = cdiv(rows, config.block_n)
    tiles_k = cdiv(columns, config.block_k)
    launch = KernelLaunch(
        kernel=dequantize_kernel, grid=num_batches * tiles_n * tiles_k, args=(operands, out_view, tiles_n, tiles_k)
    )
    return [out], [launch]
