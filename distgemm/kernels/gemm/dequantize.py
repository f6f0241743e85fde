"""This module dequantizes a tile of a packed weight in registers, to the dtype of x.

A *packed word* is the 16 or 32 bits of a weight row that one thread loads. Its low half holds codes of even columns and
its high half codes of odd columns, so each instruction works on a *half2*: two 16-bit values in a 32-bit register.

No code is decoded as NaN. Where a weight has a NaN, its scale is NaN too.
"""

import triton
import triton.language as tl

from distgemm.compat.triton_api import arange, expand_to_layout
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct

SPLAT_HALVES = tl.constexpr(0x10001)  # Multiplying by it copies a 16-bit value to both halves of a word.
SPLAT_BYTES = tl.constexpr(0x1010101)  # Multiplying by it copies a byte to all four bytes of a word.
HALF2_SIGN_BITS = tl.constexpr(0x80008000)  # Also the half2 (-0, -0), the addend that makes an FMA a multiplication.
BYTE_SIGN_BITS = tl.constexpr(0x80808080)


class DequantParams(KernelStruct):
    """These compile-time constants describe a weight's codes and scales, and the result of dequantizing them."""

    bits: tl.constexpr  # Per code; None for 2:4 sparsity.
    exponent_bits: tl.constexpr  # Exponent bits per code; 0 for integers.
    mantissa_bits: tl.constexpr  # Mantissa bits per code.
    dtype: tl.constexpr  # Of the result.
    half_dtype: tl.constexpr  # The element type of a half2: FP16 or BF16.
    half_mantissa: tl.constexpr  # Its mantissa bits.
    half_bias: tl.constexpr  # Its exponent bias.
    scale_kind: str | None  # "e8m0" or "e4m3" if the scales are loaded as bytes.
    scales_fit: bool  # The result has 16 bits, and its dtype represents every scale exactly.
    # The scales are multiplied by 2 ** this, which saves the multiplication that corrects the codes' exponent bias.
    scale_exponent_offset: tl.constexpr
    output_scale: tl.constexpr  # The caller must multiply the result by it.


@triton.jit
def dequantize_tile(
    params: DequantParams, packed: tl.tensor, extra: tl.tensor, scales: tl.tensor, zeros: tl.tensor
) -> tl.tensor:
    """Return the weight's values [rows, columns] in `params.dtype`, rounded once, as the host's `dequantize` rounds.

    Args:
        params: The format.
        packed: [rows, words] packed words, or the nonzero values of a 2:4 sparse weight.
        extra: [rows, words] high bits of 6-bit codes or 2:4 metadata, or None.
        scales: [rows, groups], or None.
        zeros: [rows, groups] zero points, or None.
    """
    if params.bits is None:
        return _expand_sparse(packed, extra).to(params.dtype)
    elif params.dtype == tl.int8 or params.dtype == tl.float8e4nv:
        return _convert_int4_to_8bit(packed, zeros, params.dtype)
    else:
        half2 = (
            _decode_floats(params, packed, extra) if params.exponent_bits else _decode_integers(params, packed, zeros)
        )
        if scales is None:
            return _unpack_values(half2, params.half_dtype).to(params.dtype)
        elif params.scales_fit:
            return _unpack_values(_scale_half2(params, half2, scales), params.half_dtype)
        else:
            values = _unpack_values(half2, params.half_dtype).to(tl.float32)
            groups = _reshape_to_groups(values, scales)
            groups *= expand_to_layout(_convert_scales_to_fp32(params, scales), groups)
            return groups.reshape(values.shape).to(params.dtype)


@triton.jit
def _reshape_to_groups(values: tl.tensor, per_group: tl.tensor) -> tl.tensor:
    """Reshape `values` to [rows, groups, values per group], where `per_group` is [rows, groups]."""
    return values.reshape(values.shape[0], per_group.shape[1], values.shape[1] // per_group.shape[1])


@triton.jit
def _scale_half2(params: DequantParams, half2: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Multiply each half2 by its group's scale, in 16 bits."""
    if params.scale_kind is None:
        scale_half2 = scales.to(tl.uint16, bitcast=True).to(tl.uint32) * SPLAT_HALVES
    elif params.half_dtype == tl.float16:
        # E4M3 to FP16: align the mantissas (10 - 3 = 7 bits), and correct for E4M3's exponent bias, which is also 7.
        scale_half2 = _correct_exponent_bias(params, scales.to(tl.uint32) * (SPLAT_HALVES << 7), 7)
    elif params.scale_kind == "e4m3":
        # E4M3 to BF16, which is the high half of an FP32 value.
        fp32_scales = _convert_scales_to_fp32(params, scales) * 2.0**params.scale_exponent_offset
        scale_half2 = ptx.broadcast_high_half(fp32_scales.to(tl.uint32, bitcast=True))
    else:
        # E8M0 to BF16: the code is the exponent field. The clamp keeps the offset from carrying into the sign bit.
        exponents = ptx.min_u32(scales, 255 - params.scale_exponent_offset)
        scale_half2 = exponents * (SPLAT_HALVES << 7) + params.scale_exponent_offset * (SPLAT_HALVES << 7)
    groups = _reshape_to_groups(half2, scales)
    scaled = ptx.fma_half2(groups, expand_to_layout(scale_half2, groups), HALF2_SIGN_BITS, params.half_dtype)
    return scaled.reshape(half2.shape)


@triton.jit
def _spread_codes(packed: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Return 32-bit words with one or two `bits`-bit codes in the low bits of each half.

    A packed word with eight codes gives two such words, along a new last axis.
    """
    words = ptx.spread_bytes(packed) if packed.dtype == tl.uint16 else packed
    if packed.dtype.primitive_bitwidth == 8 * bits:
        words = tl.join(words, words >> 2 * bits)
    return words


@triton.jit
def _merge_in_column_order(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Merge the two registers that were extracted from each word into [rows, registers], in column order.

    The packed words of four threads cover a contiguous range of columns, and hold its registers round-robin.
    """
    row_count: tl.constexpr = first.shape[0]
    registers_per_word: tl.constexpr = 4 if len(first.shape) == 3 else 2
    registers = tl.join(first, second).reshape(row_count, first.shape[1] // 4, 4, registers_per_word)
    return registers.permute(0, 1, 3, 2).reshape(row_count, first.shape[1] * registers_per_word)


@triton.jit
def _unpack_values(half2: tl.tensor, half_dtype: tl.constexpr) -> tl.tensor:
    """Reinterpret [rows, n] half2 words as [rows, 2 * n] values."""
    low, high = ptx.unpack_half2(half2)
    return tl.join(low, high).reshape(half2.shape[0], 2 * half2.shape[1]).to(half_dtype, bitcast=True)


@triton.jit
def _decode_integers(params: DequantParams, packed: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Convert INT4 or INT8 codes to half2 with a magic number.

    A code is written into the mantissa of 2 ** half_mantissa, whose last bit has the value 1. One FMA then subtracts
    the magic number and the zero point.
    """
    magic: tl.constexpr = ((params.half_bias + params.half_mantissa) << params.half_mantissa) * SPLAT_HALVES
    negative_magic: tl.constexpr = magic | HALF2_SIGN_BITS
    one: tl.constexpr = (params.half_bias << params.half_mantissa) * SPLAT_HALVES
    words = _spread_codes(packed, params.bits)
    if params.bits == 8:
        # BF16 has only 7 mantissa bits, so the two's-complement sign bit goes into the addend.
        low_bits = ptx.lop3_and_or(words, 0x7F * SPLAT_HALVES, magic)
        addend = ptx.lop3_and_or(words, 0x80 * SPLAT_HALVES, negative_magic)
        return ptx.fma_half2(low_bits, one, addend, params.half_dtype)
    else:
        half2 = ptx.lop3_and_or(_merge_in_column_order(words, words >> 4), 0xF * SPLAT_HALVES, magic)
        if zeros is None:
            # The default zero point is 8.
            return ptx.fma_half2(half2, one, negative_magic + 8 * SPLAT_HALVES, params.half_dtype)
        else:
            groups = _reshape_to_groups(half2, zeros)
            addend = expand_to_layout(zeros.to(tl.uint32) * SPLAT_HALVES + negative_magic, groups)
            return ptx.fma_half2(groups, one, addend, params.half_dtype).reshape(half2.shape)


@triton.jit
def _decode_floats(params: DequantParams, packed: tl.tensor, extra: tl.tensor) -> tl.tensor:
    """Convert FP8, FP6 or FP4 codes to half2: move their bit fields, and then correct for the smaller exponent bias."""
    if params.bits == 8:
        half2 = _align_float_fields(params, _spread_codes(packed, 8), 0)
    elif params.bits == 6:
        low_words = _spread_codes(packed, 4)
        high_words = _spread_codes(extra, 2)
        high_bits = _merge_in_column_order(high_words << 4, high_words << 2) & (0x30 * SPLAT_HALVES)
        low_bits = _merge_in_column_order(low_words, low_words >> 4) & (0xF * SPLAT_HALVES)
        half2 = _align_float_fields(params, low_bits | high_bits, 0)
    else:
        words = _spread_codes(packed, 4)
        half2 = _merge_in_column_order(_align_float_fields(params, words, 0), _align_float_fields(params, words, 4))
    if params.scale_exponent_offset:
        # The scales and `output_scale` include the correction.
        return half2
    else:
        return _correct_exponent_bias(params, half2, 2 ** (params.exponent_bits - 1) - 1)


@triton.jit
def _correct_exponent_bias(params: DequantParams, half2: tl.tensor, source_bias: tl.constexpr) -> tl.tensor:
    """Multiply by 2 ** (half_bias - source_bias), for exponent fields that were copied from a narrower format."""
    multiplier: tl.constexpr = ((2 * params.half_bias - source_bias) << params.half_mantissa) * SPLAT_HALVES
    return ptx.fma_half2(half2, multiplier, HALF2_SIGN_BITS, params.half_dtype)


@triton.jit
def _align_float_fields(params: DequantParams, words: tl.tensor, bit_offset: tl.constexpr) -> tl.tensor:
    """Move the sign, exponent and mantissa of the code at `bit_offset` of each half to their 16-bit positions."""
    sign_shift: tl.constexpr = 16 - params.bits - bit_offset
    magnitude_position: tl.constexpr = params.half_mantissa - params.mantissa_bits
    magnitude_shift: tl.constexpr = magnitude_position - bit_offset
    magnitude_mask: tl.constexpr = ((2 ** (params.bits - 1) - 1) << magnitude_position) * SPLAT_HALVES
    if sign_shift - magnitude_shift >= params.bits:
        # The two shifted copies of the code do not overlap, so one integer multiplication produces both.
        codes = words & (((2**params.bits - 1) << bit_offset) * SPLAT_HALVES)
        return (codes * (2**sign_shift + 2**magnitude_shift)) & (HALF2_SIGN_BITS | magnitude_mask)
    else:
        return ptx.lop3_and_or(words << magnitude_shift, magnitude_mask, (words << sign_shift) & HALF2_SIGN_BITS)


@triton.jit
def _convert_scales_to_fp32(params: DequantParams, scales: tl.tensor) -> tl.tensor:
    if params.scale_kind is None:
        return scales.to(tl.float32)
    elif params.scale_kind == "e8m0":
        # Code 0 is 2**-127, which is the FP32 subnormal 1 << 22.
        return tl.maximum(scales.to(tl.uint32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        # E4M3: align the mantissas (23 - 3 = 20 bits), and correct the exponent bias (127 - 7 = 120).
        return (scales.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _convert_int4_to_8bit(packed: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return each INT4 code minus its zero point, as INT8 or E4M3, with four values per instruction.

    The lowest E4M3 codes are consecutive multiples of 2**-9, so that result is the difference in sign-magnitude form.
    `output_scale` restores the factor 2**9.
    """
    codes = _merge_in_column_order(packed, packed >> 4) & (0xF * SPLAT_BYTES)
    if zeros is None:
        zero_points = tl.cast(8 * SPLAT_BYTES, tl.uint32)
    else:
        codes = _reshape_to_groups(codes, zeros)
        zero_points = expand_to_layout(zeros.to(tl.uint32) * SPLAT_BYTES, codes)
    # Adding 128 prevents borrows between bytes. A byte keeps its top bit unless the difference is negative.
    biased_difference = codes + (BYTE_SIGN_BITS - zero_points)
    words = biased_difference ^ BYTE_SIGN_BITS
    if dtype != tl.int8:
        nonnegative_mask = ptx.replicate_sign_bits(biased_difference)
        negative_encoding = zero_points + BYTE_SIGN_BITS - codes
        # Select `words` where the mask is set, and `negative_encoding` elsewhere.
        words = negative_encoding ^ ((words ^ negative_encoding) & nonnegative_mask)
    halves = tl.join(words, words >> 16)
    values = tl.join(halves, halves >> 8).to(tl.uint8)
    return values.reshape(packed.shape[0], 8 * packed.shape[1]).to(dtype, bitcast=True)


@triton.jit
def _expand_sparse(nonzeros: tl.tensor, metadata: tl.tensor) -> tl.tensor:
    """Expand a 2:4 sparse tile to a dense one.

    Each 16-bit word of `metadata` has one nibble for each of four groups of four columns. The nibble's low two bits are
    the column of the group's first nonzero, and its high two bits are the column of the second.
    """
    row_count: tl.constexpr = nonzeros.shape[0]
    first, second = nonzeros.reshape(row_count, metadata.shape[1], 4, 2).split()
    nibbles = expand_to_layout(metadata.to(tl.int32), first) >> (4 * arange(4)[None, None, :])
    first_column = nibbles & 0b0011
    second_column_x4 = nibbles & 0b1100
    column_0 = tl.where(first_column == 0, first, 0)
    column_2 = tl.where(first_column == 2, first, tl.where(second_column_x4 == 2 * 4, second, 0))
    even_columns = tl.join(column_0, column_2)
    column_1 = tl.where(first_column == 1, first, tl.where(second_column_x4 == 1 * 4, second, 0))
    column_3 = tl.where(second_column_x4 == 3 * 4, second, 0)
    odd_columns = tl.join(column_1, column_3)
    return tl.join(even_columns, odd_columns).reshape(row_count, 2 * nonzeros.shape[1])
