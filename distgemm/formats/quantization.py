"""This module computes scales and quantizes a matrix, by rounding to nearest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.formats import packing
from distgemm.formats.dtypes import E4M3, ElementType, decode_scales, round_up_to_e8m0
from distgemm.formats.quantized import QuantizedTensor, broadcast_scales
from distgemm.formats.scale_range import check_quantized_scales
from distgemm.formats.schemes import BLOCK, FLOAT_DTYPES, MX_FORMATS, Scheme, make_scheme
from distgemm.formats.tiling import Tile, assemble_tiles, choose_tile_elements, list_tiles

MIN_E4M3_SUBNORMAL = 2.0**-9
MAX_INT4_CODE = 15

# The FP32 divisor of each group's values, and the components that store it.
Scaling = tuple[Tensor, dict[str, Tensor]]


def quantize(
    weight: Tensor,
    format: str,
    *,
    scaling: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    activations: str | None = "auto",
) -> QuantizedTensor:
    """Quantize a matrix, or each matrix of a stack, by rounding to nearest without calibration.

    A NaN or an infinity makes every value that shares its scale non-finite. `docs/formats.md` lists the valid options
    and the defaults of each format.

    Args:
        weight: [out_features, in_features] or [experts, out_features, in_features], in BF16, FP16, FP32 or FP64.
        format: "fp8", "fp8_e5m2", "int8", "int4", "mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4" or
            "sparse24".
        scaling: The extent of one scale: "tensor", "row", "group" (of columns) or "block" (128×128). None selects
            "group" if `group_size` is given, and otherwise the format's default.
        group_size: The number of columns per scale. Only "int4" has a choice: 128 (the default), 64 or 32.
        zero_points: For "int4", whether to quantize asymmetrically, from each group's minimum to its maximum.
        activations: The format that a GEMM with this weight quantizes x to. None leaves x unquantized, and "auto"
            selects the format's default.

    Returns:
        A tensor with the shape, dtype and device of `weight`. No gradient flows back to `weight`.

    Raises:
        ValueError: `weight` has another dtype or number of dimensions, `format` is unknown or does not support an
            option, or the largest MX scale is outside the kernels' range.
    """
    scheme = make_scheme(format, scaling, group_size, activations)
    if weight.dim() not in (2, 3) or weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise ValueError(
            "quantize: weight must be a floating-point matrix or a stack of matrices, "
            f"not {weight.dtype} {list(weight.shape)}"
        )
    if zero_points and format != "int4":
        raise ValueError(f"quantize: zero_points=True needs format='int4', not {format!r}")
    quantized = round_to_scheme(weight, scheme, zero_points)
    check_quantized_scales(quantized)
    return quantized


@torch.no_grad()
def round_to_scheme(weight: Tensor, scheme: Scheme, zero_points: bool = False) -> QuantizedTensor:
    """Quantize as `quantize` does, with no check of the scales' range and so no host synchronization."""
    tile_elements = choose_tile_elements(weight)
    if weight.numel() <= tile_elements:
        return _quantize_tile(weight, scheme, zero_points)
    tiles = list_tiles(weight.shape, scheme, tile_elements)
    last_tile_columns = tiles[-1][-1]
    has_row_scales = scheme.scaling == "row" or scheme.format == "nvfp4"
    scales_span_tiles = scheme.scaling == "tensor" or (has_row_scales and last_tile_columns.start > 0)
    extremes = _compute_extremes(weight, scheme) if scales_span_tiles else None

    def quantize_tile(tile: Tile) -> QuantizedTensor:
        tile_extremes = None if extremes is None else extremes[tile[:-1]]
        return _quantize_tile(weight[tile], scheme, zero_points, tile_extremes)

    return assemble_tiles(weight.shape, tiles, quantize_tile)


def _compute_extremes(weight: Tensor, scheme: Scheme) -> Tensor:
    """Return [..., rows, 2] in FP32: the minimum and maximum of each row, or of its matrix with tensor scaling."""
    dims = (-2, -1) if scheme.scaling == "tensor" else (-1,)
    extremes = torch.cat([weight.amin(dims, keepdim=True), weight.amax(dims, keepdim=True)], -1)
    return extremes.float().expand(*weight.shape[:-1], 2)


def _quantize_tile(
    weight: Tensor, scheme: Scheme, zero_points: bool, extremes: Tensor | None = None
) -> QuantizedTensor:
    """Quantize a tile or a full weight. `extremes` determines the scales that a tile shares with other tiles."""
    element_type = scheme.element_type
    storage_dtype = weight.dtype if weight.dtype in FLOAT_DTYPES else torch.float32
    if element_type is None:
        kept_values, indices = packing.compress_2_4(weight.to(storage_dtype))
        return QuantizedTensor(scheme, weight.dtype, weight.shape[-1], values=kept_values, extra=indices).clone()

    values = weight.float()
    if scheme.format in MX_FORMATS:
        divisors, components = _compute_mx_scales(values, scheme, element_type, extremes)
    else:
        bounds = values if extremes is None else extremes
        if zero_points:
            divisors, components = _compute_asymmetric_scales(bounds, scheme, storage_dtype)
        else:
            divisors, components = _compute_symmetric_scales(bounds, scheme, element_type, storage_dtype)

    scaled = values * broadcast_scales(divisors.reciprocal(), values.shape, scheme)
    if zero_points:
        zeros = broadcast_scales(components["zeros"], values.shape, scheme)
        codes = (scaled.nan_to_num(0).round() + zeros).clamp(0, MAX_INT4_CODE).byte()
    else:
        codes = element_type.encode(scaled)
    return QuantizedTensor.from_codes(codes, scheme, weight.dtype, **components)


def _compute_symmetric_scales(
    values: Tensor, scheme: Scheme, element_type: ElementType, storage_dtype: torch.dtype
) -> Scaling:
    """Compute the scales that map each group's largest magnitude to the element type's `quant_max`."""
    amax = _compute_group_max(values.abs(), scheme)
    scales = _to_stored_scales(_divide(amax, element_type.quant_max), scheme, storage_dtype)
    return scales.float(), {"scales": scales}


def _compute_asymmetric_scales(values: Tensor, scheme: Scheme, storage_dtype: torch.dtype) -> Scaling:
    """Compute the INT4 scales and zero points that map each group's range, extended to include 0, to all codes."""
    negative_range = _compute_group_max(-values, scheme).clamp(min=0)
    positive_step = _divide(_compute_group_max(values, scheme), MAX_INT4_CODE).clamp(min=0)
    scales = _to_stored_scales(positive_step + _divide(negative_range, MAX_INT4_CODE), scheme, storage_dtype)
    divisors = scales.float()
    zeros = (negative_range / divisors).nan_to_num(0).round().clamp(0, MAX_INT4_CODE).byte()
    return divisors, {"scales": scales, "zeros": zeros}


def _to_stored_scales(scales: Tensor, scheme: Scheme, storage_dtype: torch.dtype) -> Tensor:
    """Make FP32 scales nonzero. INT4's group scales are cast to `storage_dtype`, in which the kernels apply them."""
    scales = _replace_zero_scales(scales)
    if scheme.format == "int4" and scheme.group:
        dtype_info = torch.finfo(storage_dtype)
        min_subnormal = dtype_info.tiny * dtype_info.eps
        scales = scales.clamp(min=min_subnormal).to(storage_dtype)
    return scales


def _compute_mx_scales(values: Tensor, scheme: Scheme, element_type: ElementType, extremes: Tensor | None) -> Scaling:
    """Compute an MX format's E8M0 scales, or NVFP4's E4M3 scales and FP32 row scales."""
    amax = _compute_group_max(values.abs(), scheme)
    exact_scales = _divide(amax, element_type.max_value)
    if scheme.format != "nvfp4":
        scales = round_up_to_e8m0(exact_scales)
        return decode_scales(scales), {"scales": scales}
    # The padding gives a row without columns a maximum.
    row_magnitudes = F.pad(amax, (0, 1)) if extremes is None else extremes.abs()
    row_amax = row_magnitudes.amax(-1, keepdim=True)
    row_scales = _replace_zero_scales(_divide(row_amax, element_type.max_value * E4M3.max_value))
    scales = E4M3.encode((exact_scales / row_scales).clamp(min=MIN_E4M3_SUBNORMAL)).view(E4M3.dtype)
    return _replace_zero_scales(scales.float() * row_scales), {"scales": scales, "row_scales": row_scales}


def _compute_group_max(values: Tensor, scheme: Scheme) -> Tensor:
    """Return the maximum of the values that share each scale. A partial group or block is padded with zeros."""
    *expert_dims, rows, columns = values.shape
    scale_rows, scale_columns = scheme.get_scale_shape(rows, columns)
    rows_per_scale = 1
    if scheme.scaling == "tensor":
        rows_per_scale = max(rows, 1)
    elif scheme.scaling == "block":
        rows_per_scale = BLOCK
    columns_per_scale = scheme.group or max(columns, 1)
    padded = F.pad(values, (0, scale_columns * columns_per_scale - columns, 0, scale_rows * rows_per_scale - rows))
    return padded.reshape(*expert_dims, scale_rows, rows_per_scale, scale_columns, columns_per_scale).amax((-3, -1))


def _divide(values: Tensor, divisor: float) -> Tensor:
    """Divide identically on all devices. Given a Python number, torch multiplies by its reciprocal on GPUs only."""
    return values / values.new_full((), divisor)


def _replace_zero_scales(scales: Tensor) -> Tensor:
    """Replace zero and subnormal scales, whose reciprocals may overflow, by 1."""
    return torch.where(scales < torch.finfo(torch.float32).tiny, 1.0, scales)
