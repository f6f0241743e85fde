"""Kernels that permute tokens into rows sorted by expert, and unpermute them again."""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.moe.sort import INVALID
from distgemm.kernels.struct import KernelStruct, Pointer
from distgemm.kernels.tensor_views import PointerView


class UnpermuteParams(KernelStruct):
    """MoE unpermute: out[t] = sum of weights[t, k] * rows[row_map[t, k]], in the order of k and in FP32."""

    rows: Pointer
    num_columns: int
    row_stride: int
    row_map: Tensor  # [num_tokens, top_k]. A negative entry adds nothing, but INVALID with a nonzero weight gives NaN
    weights: Tensor | None  # [num_tokens, top_k]; None means 1
    top_k: tl.constexpr
    block_n: tl.constexpr
    unroll: tl.constexpr  # of the loop over k
    matches_fp32_stores: bool = False  # whether to load 16-bit rows in the layout of an FP32 output

    @triton.jit
    def store_sums(
        self,
        token_ids: tl.tensor,
        token_mask: tl.tensor,
        out_ptrs: tl.tensor,
        block_range: tl.tuple,
        num_terms: tl.tensor,
    ) -> None:
        """Sum each token's first `num_terms` rows, and store the sum in the row at its entry of `out_ptrs`.

        `block_range` is the half-open range of column blocks to process.
        """
        first_entries = token_ids.to(tl.int64) * self.top_k
        for pid_n in range(block_range[0], block_range[1]):
            columns = pid_n * self.block_n + tl.arange(0, self.block_n)[None, :]
            if self.matches_fp32_stores:
                # Load 4 values per thread, as many as one FP32 store takes. Otherwise the layouts differ, and
                # converting them needs more shared memory than a GEMM on the same SM leaves.
                columns = tl.max_contiguous(columns, [1, 4])
            acc = tl.zeros((token_ids.shape[0], self.block_n), tl.float32)
            for k_start in range(0, num_terms, self.unroll):
                for k_offset in tl.static_range(self.unroll):
                    # Look up the row and its weight.
                    entries = first_entries + k_start + k_offset
                    entry_mask = token_mask & (k_start + k_offset < self.top_k)
                    src_rows = tl.load(self.row_map + entries, entry_mask, other=-1)
                    weight = tl.full(src_rows.shape, 1.0, tl.float32)
                    if is_present(self.weights):
                        weight = tl.load(self.weights + entries, entry_mask, other=0.0).to(tl.float32)
                    has_invalid_expert = (src_rows == INVALID) & (weight != 0)
                    weight = tl.where(src_rows >= 0, weight, tl.where(has_invalid_expert, float("nan"), 0.0))[:, None]

                    # Accumulate it.
                    src_rows = src_rows[:, None]
                    ptrs = self.rows + src_rows.to(tl.int64) * self.row_stride + columns
                    values = tl.load(ptrs, (src_rows >= 0) & (columns < self.num_columns), 0.0, cache_modifier=".cg")
                    acc = tl.fma(values.to(tl.float32), weight, acc)
            tl.store(
                out_ptrs[:, None] + columns,
                acc.to(out_ptrs.dtype.element_ty),
                token_mask[:, None] & (columns < self.num_columns),
            )


@triton.jit
def unpermute_tokens_kernel(
    params: UnpermuteParams, out: tl.tensor, num_tokens: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Sum each token's rows into `out` [num_tokens, num_columns]. Each CTA computes one tile."""
    ptx.pdl_trigger_then_wait()
    num_column_blocks = tl.cdiv(params.num_columns, params.block_n)
    token_ids = tl.program_id(0) // num_column_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    pid_n = tl.program_id(0) % num_column_blocks
    token_mask = token_ids < num_tokens
    out_ptrs = out + token_ids.to(tl.int64) * params.num_columns
    params.store_sums(params, token_ids, token_mask, out_ptrs, (pid_n, pid_n + 1), params.top_k)


@triton.jit
def permute_tokens_kernel(tokens: PointerView, permuted: PointerView, row_map: tl.tensor, TOP_K: tl.constexpr) -> None:
    """MoE permute: permuted[row_map[t, k]] = tokens[t], for each k < TOP_K.

    Each CTA loads one tile of `tokens` once and stores it TOP_K times, which halves the traffic of a gather.

    Args:
        tokens: [num_tokens, hidden_size].
        permuted: [num_padded_rows, hidden_size], sorted by expert. Padding rows are not written.
        row_map: int32 [num_tokens, TOP_K]. A negative entry is skipped.
    """
    ptx.pdl_trigger_then_wait()
    num_column_blocks = tl.cdiv(tokens.columns, tokens.block_columns)
    pid_m = tl.program_id(0) // num_column_blocks
    pid_n = tl.program_id(0) % num_column_blocks
    values = tokens.load(tokens, 0, pid_m, pid_n)
    token_ids = pid_m * tokens.block_rows + tl.arange(0, tokens.block_rows)
    for k in tl.static_range(TOP_K):
        dst_rows = tl.load(row_map + token_ids * TOP_K + k, token_ids < tokens.rows, other=-1)
        row_ptrs = permuted.base + dst_rows.to(tl.int64) * permuted.row_stride
        row_mask = dst_rows >= 0
        ptrs, mask = permuted.offset_columns(permuted, (row_ptrs, row_mask), pid_n, tl.arange(0, tokens.block_columns))
        tl.store(ptrs, values, mask)


@triton.jit
def zero_padding_kernel(out: PointerView, row_map: tl.tensor) -> None:
    """Zero each row of `out` whose entry of `row_map` is negative."""
    ptx.pdl_trigger_then_wait()
    rows = tl.program_id(0) * out.block_rows + tl.arange(0, out.block_rows)
    is_padding = tl.load(row_map + rows, rows < out.rows, other=0) < 0
    has_padding = tl.max(is_padding.to(tl.int32))  # if 0, the loop does not run
    for pid_n in range(has_padding * tl.cdiv(out.columns, out.block_columns)):
        ptrs, mask = out.get_pointers(out, 0, tl.program_id(0), pid_n)
        tl.store(ptrs, 0.0, mask & is_padding[:, None])
