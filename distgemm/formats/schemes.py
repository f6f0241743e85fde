"""This module lists the quantization formats and their options. A `Scheme` is a format with its options chosen."""

from typing import Any, NamedTuple

import torch

from distgemm.formats.dtypes import E2M1, E2M3, E3M2, E4M3, E5M2, INT4, INT8, ElementType
from distgemm.int_math import cdiv

BLOCK = 128  # rows and columns per scale, with block scaling
PACK_COLUMNS = 32  # columns whose codes are interleaved and packed together

# An interleave permutes PACK_COLUMNS codes, by permuting the five bits of their column index (0 is the highest bit).
# In an MMA operand, bits 2 and 3 select the thread, which holds the columns that differ in the other bits. Moving
# those two bits to the front makes each thread's codes contiguous.
Interleave = tuple[int, ...]
IDENTITY: Interleave = (0, 1, 2, 3, 4)
INTERLEAVE_32: Interleave = (2, 3, 4, 0, 1)
INTERLEAVE_16: Interleave = (0, 2, 3, 4, 1)  # keeps each group of 16 columns contiguous
# This order of 8-bit activations matches the even nibbles of an INTERLEAVE_32 weight, and then the odd nibbles.
INTERLEAVE_BYTE_MMA: Interleave = (1, 2, 3, 4, 0)

FP8 = ("fp8", "fp8_e5m2")
MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FormatSpec(NamedTuple):
    """A format spec lists the valid values of each option of a format. The first value is the default."""

    element_type: ElementType | None  # None keeps the values in the weight's dtype
    scalings: tuple[str, ...]
    group_sizes: tuple[int, ...]
    scale_dtypes: tuple[torch.dtype, ...]  # with group or block scaling
    activations: tuple[str | None, ...]
    order: Interleave = IDENTITY


def _make_8bit_spec(element_type: ElementType, activations: tuple[str | None, ...]) -> FormatSpec:
    return FormatSpec(
        element_type=element_type,
        scalings=("row", "tensor", "group", "block"),
        group_sizes=(BLOCK,),
        scale_dtypes=(torch.float32,),
        activations=activations,
    )


def _make_mx_spec(
    element_type: ElementType, order: Interleave, group_size: int = 32, scale_dtype: torch.dtype = torch.uint8
) -> FormatSpec:
    return FormatSpec(
        element_type=element_type,
        scalings=("group",),
        group_sizes=(group_size,),
        scale_dtypes=(scale_dtype,),
        activations=(None, *MX_FORMATS),
        order=order,
    )


FORMATS = {
    "fp8": _make_8bit_spec(E4M3, activations=("fp8", "fp8_e5m2", None)),
    "fp8_e5m2": _make_8bit_spec(E5M2, activations=("fp8_e5m2", "fp8", None)),
    "int8": _make_8bit_spec(INT8, activations=("int8", None)),
    "int4": FormatSpec(
        element_type=INT4,
        scalings=("group", "row"),
        group_sizes=(128, 64, 32),
        scale_dtypes=FLOAT_DTYPES,
        activations=(None, "int8", "fp8", "int4"),
        order=INTERLEAVE_32,
    ),
    "mxfp8": _make_mx_spec(E4M3, IDENTITY),
    "mxfp8_e5m2": _make_mx_spec(E5M2, IDENTITY),
    "mxfp6": _make_mx_spec(E2M3, INTERLEAVE_32),
    "mxfp6_e3m2": _make_mx_spec(E3M2, INTERLEAVE_32),
    "mxfp4": _make_mx_spec(E2M1, INTERLEAVE_32),
    "nvfp4": _make_mx_spec(E2M1, INTERLEAVE_16, group_size=16, scale_dtype=torch.float8_e4m3fn),
    "sparse24": FormatSpec(element_type=None, scalings=("none",), group_sizes=(), scale_dtypes=(), activations=(None,)),
}


# Pickled weights store this class's import path and the order of its fields, so neither may change.
class Scheme(NamedTuple):
    """A scheme describes how a tensor is quantized.

    Attributes:
        format: A key of `FORMATS`.
        scaling: "tensor", "row", "group" or "block", or "none" for a sparse weight.
        group: The number of columns per scale, or None if a scale covers all columns.
        activations: The format that a GEMM quantizes x to, or None if x stays unquantized.
        order: The interleave of the stored codes.
    """

    format: str
    scaling: str
    group: int | None
    activations: str | None
    order: Interleave

    @property
    def element_type(self) -> ElementType | None:
        """Return the element type of the codes, or None for a sparse weight."""
        return FORMATS[self.format].element_type

    @property
    def is_packed(self) -> bool:
        """Return whether the format is other than plain FP8 or INT8, which Tensor Cores read directly."""
        return self.format not in (*FP8, "int8")

    @property
    def unit(self) -> int:
        """Return the sharding granularity: a matrix can be split at any multiple of this many rows or columns."""
        return max(self.group or 0, PACK_COLUMNS)

    def get_scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the shape of the scales of a matrix [rows, columns]."""
        scale_columns = cdiv(columns, self.group) if self.group else 1
        if self.scaling == "tensor":
            return 1, scale_columns
        if self.scaling == "block":
            return cdiv(rows, BLOCK), scale_columns
        return rows, scale_columns


def make_scheme(
    format: str, scaling: str | None = None, group_size: int | None = None, activations: str | None = "auto"
) -> Scheme:
    """Apply the format's defaults to the options of `quantize`, and raise ValueError if an option is invalid."""
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}: use one of {', '.join(FORMATS)}")
    spec = FORMATS[format]
    if not scaling:
        scaling = "group" if group_size and "group" in spec.scalings else spec.scalings[0]
    _check_option(format, "scaling", scaling, spec.scalings)
    valid_group_sizes = spec.group_sizes if scaling in ("group", "block") else (None,)
    if group_size is None:
        group_size = valid_group_sizes[0]
    if activations == "auto":
        activations = spec.activations[0]
    _check_option(format, f"with {scaling} scaling, group_size", group_size, valid_group_sizes)
    _check_option(format, "activations", activations, spec.activations)
    return Scheme(format=format, scaling=scaling, group=group_size, activations=activations, order=spec.order)


def _check_option(format: str, name: str, value: Any, valid_values: tuple[Any, ...]) -> None:
    if value not in valid_values:
        raise ValueError(f"for {format}, {name} must be {' or '.join(map(repr, valid_values))}, not {value!r}")
