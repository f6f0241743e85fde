"""This module holds the kernel that quantizes activations by rows, and its parameters for FP8 and integer formats."""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView

FP32_MIN_NORMAL = tl.constexpr(1.1754944e-38)
FP32_MAGNITUDE_MASK = tl.constexpr(0x7FFFFFFF)
# Adding 1.5 * 2**23 to a small FP32 value rounds it to the nearest even integer, which lands in the low mantissa bits.
ROUNDING_MAGIC = tl.constexpr(12582912.0)
ROUNDING_MAGIC_BITS = tl.constexpr(0x4B400000)


@triton.jit
def quantize_rows_kernel(params: KernelStruct, row_count_ptr: tl.tensor) -> None:
    """Quantize each row with `params`, a `QuantizeParams` or an `MxQuantizeParams`.

    If `row_count_ptr` is None, each CTA quantizes one row. Otherwise only the device knows the row count, and the CTAs
    loop over the rows with a grid stride.
    """
    ptx.pdl_trigger_then_wait()
    if row_count_ptr is None:
        params.quantize(params, tl.program_id(0))
    else:
        for row in range(tl.program_id(0), tl.load(row_count_ptr), tl.num_programs(0)):
            params.quantize(params, row)


class QuantizeParams(KernelStruct):
    """This struct quantizes to one byte per value, with FP32 scales. It matches `formats.quantize` bit for bit.

    Attributes:
        x: The input [rows, columns], in tiles of one row.
        codes: The output values [rows, columns], FP8 or INT8.
        scales: The output scales [rows, groups per row].
        max_value: The largest value of the element type.
        quant_max: The value that a group's amax is scaled to.
        group_size: The number of values per scale, or None for one scale per row.
        interleave: The interleave of the codes; see `interleave_codes`.
    """

    x: PointerView
    codes: PointerView
    scales: PointerView
    max_value: tl.constexpr
    quant_max: tl.constexpr
    group_size: tl.constexpr
    interleave: tuple[tl.constexpr, ...]

    @triton.jit
    def quantize(self, row: tl.tensor) -> None:
        # A row-wise scale needs a first pass over the row.
        if self.group_size is None:
            row_amax = compute_row_amax(self.x, row)
            row_scale = replace_zero_scale(div_rn(row_amax, self.quant_max))
            self.scales.store(self.scales, 0, row, 0, row_scale)

        for tile_n in range(tl.cdiv(self.x.columns, self.x.block_columns)):
            # Scale.
            x = self.x.load(self.x, 0, row, tile_n).to(tl.float32)
            if self.group_size is None:
                x *= div_rn(1.0, row_scale)
            else:
                x = x.reshape(self.x.block_columns // self.group_size, self.group_size)
                group_scales = replace_zero_scale(div_rn(compute_group_amax(x), self.quant_max))
                scale_tile = group_scales.reshape(1, self.x.block_columns // self.group_size)
                self.scales.store(self.scales, 0, row, tile_n, scale_tile)
                x = (x * div_rn(1.0, group_scales)).reshape(1, self.x.block_columns)

            # Round and store.
            codes = round_to_codes(x, self.max_value, self.codes.base.dtype.element_ty)
            codes = interleave_codes(codes, self.interleave)
            self.codes.store(self.codes, 0, row, tile_n, codes)


@triton.jit
def round_to_codes(x: tl.tensor, max_value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Clamp scaled FP32 values, and round them to the nearest FP8 or INT8 value."""
    x = tl.clamp(x, -max_value, max_value)
    if dtype == tl.int8:
        x = (x + ROUNDING_MAGIC).to(tl.int32, bitcast=True) - ROUNDING_MAGIC_BITS
    return x.to(dtype)


@triton.jit
def div_rn(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divide in FP32 with IEEE rounding, as torch does. Triton's `/` is approximate."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b)


@triton.jit
def replace_zero_scale(scales: tl.tensor) -> tl.tensor:
    """Replace zero and subnormal scales, whose reciprocals could overflow, with 1."""
    return tl.where(scales < FP32_MIN_NORMAL, 1.0, scales)


@triton.jit
def get_magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of abs(x) as int32. They order like the floats with NaN largest, so a NaN reaches the scale."""
    return x.to(tl.int32, bitcast=True) & FP32_MAGNITUDE_MASK


@triton.jit
def compute_group_amax(x: tl.tensor) -> tl.tensor:
    """Return the amax [groups, 1] of an FP32 tile [groups, group_size]."""
    return tl.max(get_magnitude_bits(x), 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def compute_row_amax(x: PointerView, row: tl.tensor) -> tl.tensor:
    """Return the amax of one row of x, as FP32 [1, 1]."""
    amax_bits = tl.zeros((1, x.block_columns), tl.int32)
    for tile_n in range(tl.cdiv(x.columns, x.block_columns)):
        values = x.load(x, 0, row, tile_n).to(tl.float32)
        amax_bits = tl.maximum(amax_bits, get_magnitude_bits(values))
    return tl.max(amax_bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def interleave_codes(codes: tl.tensor, order: tl.tuple) -> tl.tensor:
    """Reorder each 32 codes of a tile [1, columns], as `formats.packing.interleave_codes` does.

    `order` is a permutation of the 5 bits of a code's index within its 32.
    """
    segments = codes.reshape(codes.shape[1] // 32, 2, 2, 2, 2, 2)
    permuted = segments.permute(0, order[0] + 1, order[1] + 1, order[2] + 1, order[3] + 1, order[4] + 1)
    return permuted.reshape(codes.shape)
