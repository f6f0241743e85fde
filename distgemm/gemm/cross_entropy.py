"""This module computes the steps of a cross-entropy loss on one chunk of logits [rows, classes], without autograd."""

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.gemm.linear import DTYPES
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.cross_entropy import cross_entropy_gradient_kernel, logsumexp_kernel
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

MAX_BLOCK_COLUMNS = 4096


def compute_logsumexp(logits: Tensor) -> Tensor:
    """Return the log-sum-exp of each row, in FP32 or wider. It is -inf if there are no columns."""
    if _has_kernel(logits):
        return run_builder(build_logsumexp, logits.device, logits)[0]
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(1)


def overwrite_with_gradient(logits: Tensor, logsumexp: Tensor, targets: Tensor, scales: Tensor) -> None:
    """Overwrite `logits` with `(exp(logits - logsumexp) - one_hot(targets)) * scales`.

    The other arguments are contiguous, with one value per row. A target outside the columns selects none.
    """
    if _has_kernel(logits):
        run_builder(build_cross_entropy_gradient, logits.device, logits, logsumexp, targets, scales)
        return
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    probabilities = (logits - logsumexp[:, None]).exp()
    logits.copy_((probabilities - is_target.to(probabilities.dtype)) * scales[:, None])


def build_logsumexp(target: Target, logits: Tensor) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Return the output and the launch of `compute_logsumexp`."""
    out = logits.new_empty(len(logits), dtype=torch.float32)
    view = make_pointer_view(logits, 1, _get_block_columns(logits))
    return [out], [KernelLaunch(kernel=logsumexp_kernel, grid=len(logits), args=(view, out))]


def build_cross_entropy_gradient(
    target: Target, logits: Tensor, logsumexp: Tensor, targets: Tensor, scales: Tensor
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Return the launch of `overwrite_with_gradient`, which has no outputs."""
    block_columns = _get_block_columns(logits)
    args = make_pointer_view(logits, 1, block_columns), logsumexp, targets, scales
    num_ctas = len(logits) * cdiv(logits.shape[1], block_columns)
    return [], [KernelLaunch(kernel=cross_entropy_gradient_kernel, grid=num_ctas, args=args)]


def _get_block_columns(logits: Tensor) -> int:
    return min(next_power_of_2(logits.shape[1]), MAX_BLOCK_COLUMNS)


def _has_kernel(logits: Tensor) -> bool:
    return logits.numel() > 0 and logits.dtype in DTYPES and supports_kernels(logits.device)
