"""This module checks, when a weight is created, that its MX scales are in the range that the kernels support.

With BF16 x, the kernels dequantize a weight to 2**-48 times its values, in BF16. So a large scale overflows, and values
are rounded to multiples of 2**-85. The other formats' scales are applied within their own type's range.
"""

from dataclasses import replace

import torch
from torch import Tensor

from distgemm.compat.torch_autograd import assert_async
from distgemm.formats.dtypes import ElementType
from distgemm.formats.quantized import QuantizedTensor

E8M0_BIAS = 127
E8M0_NAN = 255
DECODE_HEADROOM_BITS = 48
# From this scale up, every code of every MX format is exact: E5M2's smallest step is 2**-16. Only the largest
# scale must reach it. Blocks far below the largest occur in trained weights, and each value's error is at most 2**-86.
MIN_LARGEST_EXPONENT = -69
MAGNITUDE_MASKS = {4: 0x77, 6: 0xFF, 8: 0x7F}  # of a byte of `values`, by the bits in a code
EXTRA_MAGNITUDE_MASK = 0x55  # of a byte of `extra`, whose other bits are the signs of 6-bit codes


def enforce_scale_range(weight: QuantizedTensor) -> QuantizedTensor:
    """Return `weight` with the same values, and with scales that the kernels multiply correctly.

    An all-zero block may have any scale. One that would overflow, and so turn 0 into NaN, is replaced.
    This synchronizes with the device, for MX formats only.

    Raises:
        ValueError: the largest scale of a nonzero block is outside the kernels' range.
    """
    if not _has_mx_scales(weight):
        return weight
    _check_largest_scale(weight)
    scales = weight.components["scales"]
    max_code = _get_code_range(weight)[1]
    overflows = (scales > max_code) & (scales != E8M0_NAN)
    if not overflows.any():
        return weight
    return replace(weight, scales=scales.masked_fill(overflows, max_code)).clone()


def check_quantized_scales(weight: QuantizedTensor) -> None:
    """Check a result of `quantize`, in which all-zero blocks have the smallest scales.

    Where the host cannot read values, as under torch.compile or CUDA-graph capture, the device asserts instead.
    """
    if not _has_mx_scales(weight) or weight.dtype == torch.float16:  # all of FP16's range is within the kernels'
        return
    scales = weight.components["scales"]
    min_code, max_code = _get_code_range(weight)
    is_traced = torch.compiler.is_compiling() or type(scales) is not Tensor
    if is_traced or (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        code = _find_largest_code(weight)
        is_valid = (code < 0) | ((code >= min_code) & (code <= max_code))
        assert_async(is_valid, "quantize: the largest MX scale is outside the kernels' range")
    elif not min_code <= int(scales.max()) <= max_code:
        _check_largest_scale(weight)


def _has_mx_scales(weight: QuantizedTensor) -> bool:
    scales = weight.scales
    return scales is not None and scales.dtype == torch.uint8 and not scales.is_meta and scales.numel() > 0


def _get_element_type(weight: QuantizedTensor) -> ElementType:
    assert weight.scheme.element_type
    return weight.scheme.element_type


def _get_code_range(weight: QuantizedTensor) -> tuple[int, int]:
    """Return the minimum and the maximum E8M0 code that the largest scale may have."""
    return E8M0_BIAS + MIN_LARGEST_EXPONENT, E8M0_BIAS + DECODE_HEADROOM_BITS + _get_element_type(weight).bias


def _find_largest_code(weight: QuantizedTensor) -> Tensor:
    """Return the E8M0 code of the largest finite scale of a nonzero block, or -1 if there is none."""
    scales = weight.components["scales"]
    block_shape = (scales.shape[-1], -1)
    magnitudes = weight.values.view(torch.uint8) & MAGNITUDE_MASKS[_get_element_type(weight).bits]
    is_nonzero = magnitudes.unflatten(-1, block_shape).amax(-1) > 0
    if weight.extra is not None:
        is_nonzero |= (weight.extra & EXTRA_MAGNITUDE_MASK).unflatten(-1, block_shape).amax(-1) > 0
    return torch.where(is_nonzero & (scales != E8M0_NAN), scales.short(), -1).max()


def _check_largest_scale(weight: QuantizedTensor) -> None:
    """Raise ValueError if the largest scale of a nonzero block is out of range. This synchronizes the host."""
    min_code, max_code = _get_code_range(weight)
    code = int(_find_largest_code(weight))
    if code >= 0 and not min_code <= code <= max_code:
        raise ValueError(
            f"the largest scale of {weight} is 2**{code - E8M0_BIAS}, but the kernels need one from "
            f"2**{min_code - E8M0_BIAS} to 2**{max_code - E8M0_BIAS}; rescale the weight, or use a format with "
            "floating-point scales, such as nvfp4 or fp8"
        )
