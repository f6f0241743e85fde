"""This module converts between FP32 and element types of 4 to 8 bits. A code is an element's bit pattern, in a byte."""

from typing import NamedTuple

import torch
from torch import Tensor

FP32_MANTISSA_BITS = 23
FP32_EXPONENT_BIAS = 127
FP32_INFINITY_BITS = 0x7F800000
INT4_ZERO = 8  # the default zero point of INT4, whose codes are unsigned


class ElementType(NamedTuple):
    """An element type is a signed floating-point type, or an integer type if it has no exponent bits."""

    name: str
    bits: int
    exponent_bits: int  # the number of exponent bits
    max_value: float
    dtype: torch.dtype = torch.uint8  # torch's equivalent, if torch can compute with one

    @property
    def mantissa_bits(self) -> int:
        """Return the number of mantissa bits."""
        return self.bits - 1 - self.exponent_bits

    @property
    def bias(self) -> int:
        """Return the exponent bias."""
        return 2**self.exponent_bits // 2 - 1

    @property
    def quant_max(self) -> float:
        """Return the value that the largest magnitude is scaled to.

        INT4 has so few codes that extending its range by half a step lowers the error.
        """
        return self.max_value + 0.5 if self is INT4 else self.max_value

    def encode(self, values: Tensor) -> Tensor:
        """Return the uint8 code of each FP32 value, rounded to nearest even. Values out of range saturate."""
        values = values.clamp(-self.max_value, self.max_value)
        if self.bits == 8:
            if not self.exponent_bits:
                values = values.round()
            return values.to(self.dtype).view(torch.uint8)
        values = values.nan_to_num(0)
        if not self.exponent_bits:
            return (values.round() + INT4_ZERO).to(torch.uint8)
        # Subnormal values have the same step size as those with the minimum normal exponent.
        min_fp32_exponent = FP32_EXPONENT_BIAS + 1 - self.bias
        fp32_exponents = ((values.view(torch.int32) >> FP32_MANTISSA_BITS) & 0xFF).clamp(min=min_fp32_exponent)
        significands = (values.abs() / _make_power_of_two(fp32_exponents - self.mantissa_bits)).round().int()
        # A significand includes the implicit bit, which the addition carries into the exponent field.
        codes = ((fp32_exponents - min_fp32_exponent) << self.mantissa_bits) + significands
        return codes.byte() | (values.signbit().byte() << (self.bits - 1))

    def decode(self, codes: Tensor) -> Tensor:
        """Return the FP32 value of each uint8 code."""
        if self.bits == 8:
            return codes.view(self.dtype).float()
        if not self.exponent_bits:
            return codes.float() - INT4_ZERO
        positive_codes = torch.arange(2 ** (self.bits - 1), device=codes.device)
        exponents = positive_codes >> self.mantissa_bits
        fractions = positive_codes % 2**self.mantissa_bits / 2**self.mantissa_bits
        significands = (exponents > 0) + fractions
        magnitudes = significands * (1 << exponents.clamp(min=1)) / 2**self.bias
        lookup_table = torch.cat([magnitudes, -magnitudes]).float()
        return lookup_table[codes.int()]


INT4 = ElementType("int4", bits=4, exponent_bits=0, max_value=7.0)
INT8 = ElementType("int8", bits=8, exponent_bits=0, max_value=127.0, dtype=torch.int8)
E2M1 = ElementType("e2m1", bits=4, exponent_bits=2, max_value=6.0)
E2M3 = ElementType("e2m3", bits=6, exponent_bits=2, max_value=7.5)
E3M2 = ElementType("e3m2", bits=6, exponent_bits=3, max_value=28.0)
E4M3 = ElementType("e4m3", bits=8, exponent_bits=4, max_value=448.0, dtype=torch.float8_e4m3fn)
E5M2 = ElementType("e5m2", bits=8, exponent_bits=5, max_value=57344.0, dtype=torch.float8_e5m2)


def _make_power_of_two(biased_exponents: Tensor) -> Tensor:
    """Return the FP32 values that have these int32 exponent fields and a zero mantissa."""
    return (biased_exponents << FP32_MANTISSA_BITS).view(torch.float32)


def round_up_to_e8m0(values: Tensor) -> Tensor:
    """Round each FP32 magnitude up to a power of two, and return its E8M0 code. A non-finite value gives NaN's code."""
    magnitude_bits = (values.view(torch.int32) & 0x7FFFFFFF).clamp(1, FP32_INFINITY_BITS)
    mantissa_mask = 2**FP32_MANTISSA_BITS - 1
    return ((magnitude_bits + mantissa_mask) >> FP32_MANTISSA_BITS).to(torch.uint8)


def decode_scales(scales: Tensor) -> Tensor:
    """Convert scales to FP32. uint8 scales are E8M0 codes."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.float()
