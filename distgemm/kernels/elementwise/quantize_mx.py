"""This module quantizes rows of activations to an MX format or to NVFP4, for `quantize_rows_kernel`."""

import triton
import triton.language as tl

from distgemm.compat.triton_api import is_present
from distgemm.kernels.elementwise.quantize import (
    compute_group_amax,
    compute_row_amax,
    div_rn,
    get_magnitude_bits,
    interleave_codes,
    replace_zero_scale,
)
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView

NVFP4_GROUP_SIZE = tl.constexpr(16)  # MX formats have groups of 32

# NVFP4's group scales are E4M3.
E4M3_MAX = tl.constexpr(448.0)
E4M3_MIN_SUBNORMAL = tl.constexpr(2.0**-9)
E4M3_MANTISSA_BITS = tl.constexpr(3)
E4M3_EXPONENT_BIAS = tl.constexpr(7)

# The group scales of MX formats are E8M0, which is the exponent field of an FP32 value.
E8M0_NAN = tl.constexpr(255)
FP32_MANTISSA_BITS = tl.constexpr(23)
FP32_MANTISSA_MASK = tl.constexpr(0x7FFFFF)
FP32_INFINITY_BITS = tl.constexpr(0x7F800000)


class MxQuantizeParams(KernelStruct):
    """This struct quantizes to a block-scaled format. It matches `formats.quantize` bit for bit.

    Attributes:
        x: The input [rows, columns], in tiles of one row.
        out: The output codes. Without `scales`, it gets the dequantized values instead (fake quantization).
        scales: The output group scales [rows, groups per row], or None.
        row_scales: NVFP4's second-level FP32 scales [rows, 1], or None.
        group_size: The number of values per scale.
        max_value: The largest value of the element type.
        mantissa_bits: Its number of mantissa bits.
        exponent_bias: Its exponent bias.
        interleave: The interleave of the codes; see `interleave_codes`.
    """

    x: PointerView
    out: PointerView
    scales: PointerView | None
    row_scales: PointerView | None
    group_size: tl.constexpr
    max_value: tl.constexpr
    mantissa_bits: tl.constexpr
    exponent_bias: tl.constexpr
    interleave: tuple[tl.constexpr, ...]

    @triton.jit
    def quantize(self, row: tl.tensor) -> None:
        # NVFP4's row scale needs a first pass over the row.
        if self.group_size == NVFP4_GROUP_SIZE:
            row_amax = compute_row_amax(self.x, row)
            row_scale = replace_zero_scale(div_rn(row_amax, self.max_value * E4M3_MAX))
        else:
            row_scale = 1.0
        if is_present(self.row_scales):
            self.row_scales.store(self.row_scales, 0, row, 0, row_scale)

        groups_per_tile: tl.constexpr = self.x.block_columns // self.group_size
        for tile_n in range(tl.cdiv(self.x.columns, self.x.block_columns)):
            x = self.x.load(self.x, 0, row, tile_n).to(tl.float32).reshape(groups_per_tile, self.group_size)

            # Round each group's scale: to the nearest E4M3 value for NVFP4, and up to a power of two for MX.
            exact_scales = div_rn(compute_group_amax(x), self.max_value)
            if self.group_size == NVFP4_GROUP_SIZE:
                relative_scales = tl.maximum(div_rn(exact_scales, row_scale), E4M3_MIN_SUBNORMAL)
                scales = _round_to_nearest(relative_scales, E4M3_MAX, E4M3_MANTISSA_BITS, E4M3_EXPONENT_BIAS)
                scale_codes = scales
            else:
                scale_bits = tl.minimum(tl.maximum(get_magnitude_bits(exact_scales), 1), FP32_INFINITY_BITS)
                scale_codes = (scale_bits + FP32_MANTISSA_MASK) >> FP32_MANTISSA_BITS
                exponent_bits = scale_codes << FP32_MANTISSA_BITS
                nan_bit = (scale_codes == E8M0_NAN).to(tl.int32)  # a mantissa bit turns infinity into NaN
                scales = (exponent_bits | nan_bit).to(tl.float32, bitcast=True)

            # Round the values to the element type.
            inverse_scales = div_rn(1.0, replace_zero_scale(scales * row_scale))
            values = _round_to_nearest(x * inverse_scales, self.max_value, self.mantissa_bits, self.exponent_bias)

            # Store.
            if is_present(self.scales):
                self.scales.store(self.scales, 0, row, tile_n, scale_codes.reshape(1, groups_per_tile))
                values = interleave_codes(values.reshape(1, self.x.block_columns), self.interleave)
                codes = _pack_e2m1(values) if self.mantissa_bits == 1 else values
                self.out.store(self.out, 0, row, tile_n, codes)
            else:
                dequantized = (values * scales * row_scale).reshape(1, self.x.block_columns)
                self.out.store(self.out, 0, row, tile_n, dequantized)


@triton.jit
def _round_to_nearest(
    x: tl.tensor, max_value: tl.constexpr, mantissa_bits: tl.constexpr, exponent_bias: tl.constexpr
) -> tl.tensor:
    """Round FP32 values to the nearest value of a smaller floating-point type, with saturation.

    It adds and subtracts a magic number whose last mantissa bit is worth one ulp of the smaller type.
    """
    x = tl.clamp(x, -max_value, max_value)
    # The lower bound is the FP32 exponent field of the type's smallest normal value. Subnormals have the same ulp.
    exponent = tl.maximum(get_magnitude_bits(x) >> FP32_MANTISSA_BITS, 128 - exponent_bias)
    magic_exponent = exponent + (FP32_MANTISSA_BITS - mantissa_bits)
    magic = ((magic_exponent << FP32_MANTISSA_BITS) | (1 << 22)).to(tl.float32, bitcast=True)  # the mantissa is 1.5
    return x + magic - magic


@triton.jit
def _pack_e2m1(values: tl.tensor) -> tl.tensor:
    """Encode a tile [1, columns] of E2M1 values as [1, columns / 2] bytes, with the first code in the low nibble."""
    magnitudes = tl.abs(values)
    magnitude_codes = tl.where(magnitudes < 2, 2 * magnitudes, tl.minimum(magnitudes + 2, 7)).to(tl.int32)
    sign_bits = (values < 0).to(tl.int32) << 3
    codes = magnitude_codes | sign_bits
    low_nibbles, high_nibbles = codes.reshape(1, values.shape[1] // 2, 2).split()
    return low_nibbles | (high_nibbles << 4)
