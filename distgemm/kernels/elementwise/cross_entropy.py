"""This module holds the two passes of a cross-entropy loss over a chunk of logits."""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.tensor_views import PointerView

FP32_LOWEST = tl.constexpr(-3.4e38)  # finite, so that subtracting it from -inf gives no NaN


@triton.jit
def logsumexp_kernel(logits: PointerView, out: tl.tensor) -> None:
    """Store the FP32 log-sum-exp of each row of `logits`, with an online maximum and one CTA per row."""
    ptx.pdl_wait_then_trigger()
    row = tl.program_id(0)
    row_max = tl.full((), FP32_LOWEST, tl.float32)
    exponential_sums = tl.zeros((1, logits.block_columns), tl.float32)
    for tile_n in range(tl.cdiv(logits.columns, logits.block_columns)):
        pointers, mask = logits.get_pointers(logits, 0, row, tile_n)
        values = tl.load(pointers, mask, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values))
        exponential_sums = exponential_sums * tl.exp(row_max - new_max) + tl.exp(values - new_max)
        row_max = new_max
    tl.store(out + row, row_max + tl.log(tl.sum(exponential_sums)))


@triton.jit
def cross_entropy_gradient_kernel(
    logits: PointerView, logsumexp: tl.tensor, targets: tl.tensor, scales: tl.tensor
) -> None:
    """Overwrite `logits` with `(softmax(logits) - one_hot(targets)) * scales`, one tile per CTA.

    `logsumexp`, `targets` and `scales` have one value per row. A target outside the columns selects none.
    """
    ptx.pdl_wait_then_trigger()
    tiles_n = tl.cdiv(logits.columns, logits.block_columns)
    row = tl.program_id(0) // tiles_n
    tile_n = tl.program_id(0) % tiles_n
    values = logits.load(logits, 0, row, tile_n).to(tl.float32)
    probabilities = tl.exp(values - tl.load(logsumexp + row))
    target_offset = (tl.load(targets + row) - tile_n * logits.block_columns).to(tl.int32)
    is_target = tl.arange(0, logits.block_columns)[None, :] == target_offset
    gradient = tl.where(is_target, probabilities - 1, probabilities) * tl.load(scales + row)
    logits.store(logits, 0, row, tile_n, gradient)
