"""These kernels quantize the rows of a column-major matrix, such as the operands of dgrad and wgrad in FP8 training.

The first kernel finds each row's amax, with the columns split among several CTAs. The second scales and transposes one
tile per CTA. Together they give the bits of `quantize_rows_kernel`.
"""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.elementwise.quantize import (
    QuantizeParams,
    div_rn,
    get_magnitude_bits,
    replace_zero_scale,
    round_to_codes,
)
from distgemm.kernels.tensor_views import PointerView


@triton.jit
def partial_amax_kernel(x: PointerView, partial_amax: PointerView) -> None:
    """Store the amax of each row of x over each split of its columns, as int32 bits [rows, splits]."""
    ptx.pdl_wait_then_trigger()
    num_splits = partial_amax.columns
    tiles_m = tl.cdiv(x.rows, x.block_rows)
    tile_m = tl.program_id(0) % tiles_m
    split = tl.program_id(0) // tiles_m
    amax_bits = tl.zeros((x.block_rows, x.block_columns), tl.int32)
    for tile_n in tl.range(split, tl.cdiv(x.columns, x.block_columns), num_splits, loop_unroll_factor=4):
        values = x.load(x, 0, tile_m, tile_n).to(tl.float32)
        amax_bits = tl.maximum(amax_bits, get_magnitude_bits(values))
    partial_amax.store(partial_amax, 0, tile_m, split, tl.max(amax_bits, 1, keep_dims=True))


@triton.jit
def quantize_transposed_kernel(params: QuantizeParams, partial_amax: PointerView) -> None:
    """Quantize one tile of `params.x`, with one scale per row. One tile of `partial_amax` covers all splits."""
    ptx.pdl_wait_then_trigger()
    tiles_m = tl.cdiv(params.x.rows, params.x.block_rows)
    tile_m = tl.program_id(0) % tiles_m
    # The last columns come first, since the previous kernel has left them in L2.
    tile_n = (tl.num_programs(0) - 1 - tl.program_id(0)) // tiles_m
    x = params.x.load(params.x, 0, tile_m, tile_n)

    amax_bits = tl.max(partial_amax.load(partial_amax, 0, tile_m, 0), 1, keep_dims=True)
    row_scales = replace_zero_scale(div_rn(amax_bits.to(tl.float32, bitcast=True), params.quant_max))
    if tile_n == 0:
        params.scales.store(params.scales, 0, tile_m, 0, row_scales)

    scaled = x.to(tl.float32) * div_rn(1.0, row_scales)
    codes = round_to_codes(scaled, params.max_value, params.codes.base.dtype.element_ty)
    params.codes.store(params.codes, 0, tile_m, tile_n, codes)
