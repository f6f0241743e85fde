"""This module describes, for the heuristics and the kernels, a weight that is stored in a different format from x."""

import torch
import triton.language as tl

from distgemm.formats import BLOCK, QuantizedTensor, TensorOrQuantized
from distgemm.formats.scale_range import DECODE_HEADROOM_BITS
from distgemm.formats.schemes import MX_FORMATS
from distgemm.gemm.config import WeightEncoding, WeightKind
from distgemm.kernels.gemm.dequantize import DequantParams
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.runtime.tensor_views import is_tma_compatible, make_group_descriptor

SCALE_KINDS = {torch.uint8: "e8m0", torch.float8_e4m3fn: "e4m3"}
# These exponent bits stay unused, so that a scale with the exponent offset added is still finite in BF16.
SCALE_HEADROOM_BITS = {"e8m0": DECODE_HEADROOM_BITS, "e4m3": 8}
BF16_EXPONENT_BIAS = 127
TRITON_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.int8: tl.int8,
    torch.float8_e4m3fn: tl.float8e4nv,
}


def get_weight_encoding(x: TensorOrQuantized, weight: TensorOrQuantized) -> WeightEncoding | None:
    """Return the weight's encoding, or None if an MMA without block scaling takes both operands as they are stored."""
    if not isinstance(weight, QuantizedTensor):
        return None
    x_format = x.format if isinstance(x, QuantizedTensor) else None
    if x_format and not weight.scheme.is_packed:
        return None
    element_type = weight.scheme.element_type
    if element_type is None:  # half of the values, and one bit of metadata for each value
        return WeightEncoding(kind=WeightKind.SPARSE, bits=weight.values.itemsize * 4 + 1, group_size=None)

    group_size = weight.scheme.group
    bits_per_group = 8 * sum(tensor.itemsize for tensor in (weight.scales, weight.zeros) if tensor is not None)
    bits = element_type.bits + bits_per_group / (group_size or BLOCK)
    kind = WeightKind.FLOATS if element_type.exponent_bits else WeightKind.INTEGERS
    if weight.format in MX_FORMATS:
        return WeightEncoding(kind=WeightKind.BLOCK_SCALED if x_format else kind, bits=bits, group_size=group_size)
    if x_format:
        # An FP8 x needs promotion even without groups, because Hopper's FP8 accumulation has too few bits.
        scales_accumulator = bool(group_size) or x_format != "int8"
    else:
        x_dtype_holds_scales = x.dtype in (torch.float32, weight.components["scales"].dtype)
        scales_accumulator = bool(group_size) and not x_dtype_holds_scales
    return WeightEncoding(kind=kind, bits=bits, group_size=group_size, scales_accumulator=scales_accumulator)


def has_tma_compatible_scales(weight: QuantizedTensor, gate_up_stacked: bool) -> bool:
    """Return whether the Gluon main loop can load the weight's group scales, zero points and extra bits.

    Its threads can copy FP32 values with `cp.async`. Everything else must be loaded by TMA.
    """
    group_scales = weight.scales if weight.scheme.group else None
    for values in (group_scales, weight.zeros):
        if values is None or values.itemsize == 4:
            continue
        if make_group_descriptor(values, WGMMA_M.value, 1, gate_up_stacked) is None:
            return False
    return weight.extra is None or is_tma_compatible(weight.extra, gate_up_stacked)


def make_dequant_params(dtype: torch.dtype, weight: QuantizedTensor) -> DequantParams:
    """Return the compile-time constants with which a kernel dequantizes `weight` to `dtype`."""
    element_type = weight.scheme.element_type
    scale_dtype = dtype if weight.scales is None else weight.scales.dtype
    scale_kind = SCALE_KINDS.get(scale_dtype)
    if scale_kind == "e4m3":
        dtype_holds_scales = True
    elif scale_kind == "e8m0":
        dtype_holds_scales = dtype == torch.bfloat16
    else:
        dtype_holds_scales = dtype == scale_dtype

    # The kernel leaves the codes' exponents biased. It corrects them through the scales, and the rest on the output.
    scale_exponent_offset = 0
    output_scale = 2.0**9 if dtype == torch.float8_e4m3fn else 1.0
    if element_type and scale_kind and dtype == torch.bfloat16:
        headroom_bits = SCALE_HEADROOM_BITS[scale_kind]
        scale_exponent_offset = BF16_EXPONENT_BIAS - element_type.bias - headroom_bits
        output_scale = 2.0**headroom_bits

    half_dtype = tl.float16 if dtype == torch.float16 else tl.bfloat16
    return DequantParams(
        bits=element_type.bits if element_type else None,
        exponent_bits=element_type.exponent_bits if element_type else None,
        mantissa_bits=element_type.mantissa_bits if element_type else None,
        dtype=TRITON_DTYPES[dtype],
        half_dtype=half_dtype,
        half_mantissa=half_dtype.fp_mantissa_width,
        half_bias=half_dtype.exponent_bias,
        scale_kind=scale_kind,
        scales_fit=dtype.itemsize == 2 and dtype_holds_scales,
        scale_exponent_offset=scale_exponent_offset,
        output_scale=output_scale,
    )
