"""This module quantizes activations to the format that a quantized weight asks for.

Each row is packed together with its scales, so that a collective can send both as one row of bytes.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from distgemm.formats import BLOCK, FORMATS, QuantizedTensor, TensorOrQuantized
from distgemm.formats.dtypes import INT4_ZERO
from distgemm.formats.quantization import round_to_scheme
from distgemm.formats.schemes import FP8, IDENTITY, INTERLEAVE_BYTE_MMA, MX_FORMATS, Interleave, Scheme, make_scheme
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.quantize import QuantizeParams, quantize_rows_kernel
from distgemm.kernels.elementwise.quantize_mx import MxQuantizeParams
from distgemm.kernels.elementwise.quantize_transposed import partial_amax_kernel, quantize_transposed_kernel
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import make_pointer_view

MAX_PERSISTENT_CTAS = 2048
MAX_BLOCK_COLUMNS = 4096
# For a column-major input. Tiles are rows and columns.
AMAX_TILE = (64, 32)
TRANSPOSE_TILE = (64, 128)
AMAX_CTAS_PER_SM = 8
MAX_AMAX_SPLITS = 16
# These are the formats for which Triton emits Blackwell's block-scaled MMA, if x and the weight have the same one.
BLOCK_SCALED_MMA_FORMATS = ({"mxfp8"}, {"mxfp8_e5m2"}, {"mxfp4"}, {"nvfp4"})
MIXED_BLOCK_SCALED_FORMATS = {"mxfp8", "mxfp8_e5m2", "mxfp4"}  # if they have different ones


class ActivationQuantizer(NamedTuple):
    """This record says how rows of activations are quantized and packed.

    Attributes:
        format: the format that the values are rounded to.
        scaling: "row" or "group".
        columns: the number of values in a row.
        dtype: the dtype of the unquantized rows.
        interleave: the order of the codes in a row. It is None if the GPU has no MMA for `format`: then the values are
            rounded, but stored in `dtype` (fake quantization).
    """

    format: str
    scaling: str
    columns: int
    dtype: torch.dtype
    interleave: Interleave | None = IDENTITY

    @property
    def _scheme(self) -> Scheme:
        return _get_storage_scheme(self.format, self.scaling, self.interleave)

    @property
    def _row_layout(self) -> dict[str, tuple[slice, torch.dtype]]:
        return _get_row_layout(self._scheme, self.columns)

    @property
    def row_bytes(self) -> int:
        """The size of a packed row."""
        if self.interleave is None:
            used_bytes = self.columns * self.dtype.itemsize
        else:
            used_bytes = max(byte_range.stop for byte_range, _ in self._row_layout.values())
        return cdiv(used_bytes, 128) * 128  # TMA is fastest on whole 128-byte lines

    def unpack(self, packed: Tensor) -> TensorOrQuantized:
        """Return a view of `packed`, which is uint8 [rows, row_bytes], as a GEMM operand [rows, columns]."""
        if self.interleave is None:
            return packed.view(self.dtype)[:, : self.columns]
        components = {name: packed[:, byte_range].view(dtype) for name, (byte_range, dtype) in self._row_layout.items()}
        return QuantizedTensor(self._scheme, self.dtype, self.columns, **components)

    def quantize_reference(self, x: Tensor) -> TensorOrQuantized:
        """Quantize x [rows, columns] with torch."""
        return self.convert_prequantized(round_to_scheme(x, make_scheme(self.format, self.scaling)))

    def convert_prequantized(self, x: QuantizedTensor) -> TensorOrQuantized:
        """Return x, which is already quantized to `format`, in the layout that the GEMM takes."""
        if self.interleave is None:
            return x.dequantize()
        if x.scheme.order == self.interleave:
            return x
        codes = x.get_codes()
        if x.format == "int4":
            codes = codes.view(torch.int8) - INT4_ZERO
        scheme = self._scheme._replace(scaling=x.scheme.scaling)
        return QuantizedTensor.from_codes(codes, scheme, x.dtype, scales=x.scales, row_scales=x.row_scales)

    def make_launch(self, x: Tensor, packed: Tensor, num_valid_rows: Tensor | None = None) -> KernelLaunch:
        """Return the launch that quantizes x [rows, columns] into `packed` [rows, row_bytes].

        `num_valid_rows` holds the number of rows to quantize, if only the device knows it.
        """
        params = self.make_kernel_params(x, self.unpack(packed))
        num_ctas = len(x) if num_valid_rows is None else min(len(x), MAX_PERSISTENT_CTAS)
        return KernelLaunch(kernel=quantize_rows_kernel, grid=num_ctas, args=(params, num_valid_rows))

    def make_kernel_params(self, x: Tensor, out: TensorOrQuantized) -> QuantizeParams | MxQuantizeParams:
        """Return the struct that quantizes one row of x at a time into `out`, which is a result of `unpack`."""
        element_type = FORMATS[self.format].element_type
        assert element_type is not None
        block_columns = min(max(next_power_of_2(self.columns), BLOCK), MAX_BLOCK_COLUMNS)
        group_size = self._scheme.group
        x_view = make_pointer_view(x, 1, block_columns)
        interleave = tuple(map(tl.constexpr, self._scheme.order))

        scale_view = None
        row_scale_view = None
        if isinstance(out, Tensor):  # fake quantization, which the MX kernel does for FP8 too
            out_view = make_pointer_view(out, 1, block_columns)
        else:
            scales_per_block = block_columns // group_size if group_size else 1
            scale_view = make_pointer_view(out.components["scales"], 1, scales_per_block)
            if self.format not in MX_FORMATS:
                return QuantizeParams(
                    x=x_view,
                    codes=make_pointer_view(out.values, 1, block_columns),
                    scales=scale_view,
                    max_value=element_type.max_value,
                    quant_max=element_type.quant_max,
                    group_size=group_size,
                    interleave=interleave,
                )
            out_view = make_pointer_view(out.values, 1, block_columns * element_type.bits // 8)
            if out.row_scales is not None:
                row_scale_view = make_pointer_view(out.row_scales, 1, 1)
        return MxQuantizeParams(
            x=x_view,
            out=out_view,
            scales=scale_view,
            row_scales=row_scale_view,
            group_size=group_size,
            max_value=element_type.max_value,
            mantissa_bits=element_type.mantissa_bits,
            exponent_bias=element_type.bias,
            interleave=interleave,
        )

    def build_quantize(
        self, target: Target, x: Tensor, num_valid_rows: Tensor | None = None
    ) -> tuple[list[Tensor], list[KernelLaunch]]:
        """Return the packed rows of x, as uint8 [rows, row_bytes], and the launches that write them."""
        packed = x.new_empty((len(x), self.row_bytes), dtype=torch.uint8)
        is_column_major = x.stride(0) == 1 and x.stride(1) != 1
        if is_column_major and self.scaling == "row" and self.interleave == IDENTITY and num_valid_rows is None:
            params = self.make_kernel_params(x, self.unpack(packed))
            assert isinstance(params, QuantizeParams)
            return [packed], _make_transposing_launches(target, x, params)
        return [packed], [self.make_launch(x, packed, num_valid_rows)]


def _make_transposing_launches(target: Target, x: Tensor, row_params: QuantizeParams) -> list[KernelLaunch]:
    """Return the launches that do for a column-major x what `row_params` does, with coalesced loads and stores."""
    rows, columns = x.shape
    amax_tiles_m = cdiv(rows, AMAX_TILE[0])
    num_splits = min(cdiv(AMAX_CTAS_PER_SM * target.sms, amax_tiles_m), cdiv(columns, AMAX_TILE[1]), MAX_AMAX_SPLITS)
    # Each split's rows are padded, so that the kernels' specialization does not depend on the row count.
    partial_amax = x.new_empty((num_splits, cdiv(rows, 16) * 16), dtype=torch.int32).mT[:rows]
    amax_args = make_pointer_view(x, *AMAX_TILE), make_pointer_view(partial_amax, AMAX_TILE[0], 1)

    block_rows, block_columns = TRANSPOSE_TILE
    params = replace(
        row_params,
        x=make_pointer_view(x, block_rows, block_columns),
        codes=replace(row_params.codes, block_rows=block_rows, block_columns=block_columns),
        scales=replace(row_params.scales, block_rows=block_rows),
    )
    quantize_args = params, make_pointer_view(partial_amax, block_rows, MAX_AMAX_SPLITS)
    num_tiles = cdiv(rows, block_rows) * cdiv(columns, block_columns)
    return [
        KernelLaunch(kernel=partial_amax_kernel, grid=amax_tiles_m * num_splits, args=amax_args),
        KernelLaunch(kernel=quantize_transposed_kernel, grid=num_tiles, args=quantize_args),
    ]


@cache
def _get_storage_scheme(format: str, scaling: str, interleave: Interleave | None) -> Scheme:
    """Return the scheme in which activations of `format` are stored. INT4 activations are stored as INT8."""
    storage_format = "int8" if format == "int4" else format
    return make_scheme(storage_format, scaling)._replace(order=interleave or IDENTITY)


@cache
def _get_row_layout(scheme: Scheme, columns: int) -> dict[str, tuple[slice, torch.dtype]]:
    """Return the byte range and dtype of each component in a packed row. Each starts at a multiple of 16 bytes."""
    specs = QuantizedTensor.get_component_specs(scheme, (1, columns))
    names = ("values", "scales", "row_scales") if scheme.format == "nvfp4" else ("values", "scales")
    layout = {}
    offset = 0
    for name in names:
        shape, dtypes = specs[name]
        dtype = dtypes[0]
        nbytes = shape[1] * dtype.itemsize
        layout[name] = slice(offset, offset + nbytes), dtype
        offset += cdiv(nbytes, 16) * 16
    return layout


def get_quantizer(x: TensorOrQuantized, weight: TensorOrQuantized, arch: int) -> ActivationQuantizer | None:
    """Return the quantizer for multiplying x by `weight` on `arch`, or None if x is multiplied as it is."""
    if not isinstance(weight, QuantizedTensor):
        return None
    format = x.format if isinstance(x, QuantizedTensor) else weight.scheme.activations
    if format is None:
        return None
    scaling, interleave = _select_scaling_and_interleave(format, weight.scheme, arch)
    if interleave is None and format in FP8 and isinstance(x, Tensor):
        return None  # without FP8 Tensor Cores, the GEMM dequantizes the weight instead
    return ActivationQuantizer(format, scaling, x.shape[-1], x.dtype, interleave)


@cache
def _select_scaling_and_interleave(x_format: str, weight_scheme: Scheme, arch: int) -> tuple[str, Interleave | None]:
    """Return those two fields of the `ActivationQuantizer`."""
    target = Target(arch, sms=1)
    if x_format in MX_FORMATS:
        has_mma = _has_block_scaled_mma(x_format, weight_scheme.format, target)
        return "group", weight_scheme.order if has_mma else None
    scaling = "group" if weight_scheme.group and not weight_scheme.is_packed else "row"
    if x_format in FP8 and not target.has_fp8:
        return scaling, None
    return scaling, INTERLEAVE_BYTE_MMA if weight_scheme.is_packed else IDENTITY


def uses_block_scaled_mma(weight: TensorOrQuantized, arch: int) -> bool:
    """Return whether a GEMM by `weight` on `arch` quantizes x to an MX format, and leaves all scales to the MMA."""
    if not isinstance(weight, QuantizedTensor):
        return False
    x_format = weight.scheme.activations or ""
    return x_format in MX_FORMATS and _has_block_scaled_mma(x_format, weight.format, Target(arch, sms=1))


def _has_block_scaled_mma(x_format: str, weight_format: str, target: Target) -> bool:
    """Return whether Triton compiles a block-scaled MMA for this pair of formats."""
    if x_format != weight_format:
        return target.has_mixed_block_scaled_mma and {x_format, weight_format} <= MIXED_BLOCK_SCALED_FORMATS
    if x_format == "nvfp4":
        return target.has_nvfp4_mma
    return target.has_block_scaled_mma and {x_format} in BLOCK_SCALED_MMA_FORMATS


def get_transfer_quantizer(x: Tensor, weight: TensorOrQuantized, arch: int) -> ActivationQuantizer | None:
    """Return the quantizer to apply before rows are sent to peers, or None if quantizing does not make them smaller."""
    quantizer = get_quantizer(x, weight, arch)
    return quantizer if quantizer and quantizer.interleave else None


def build_quantized_input(
    target: Target, x: TensorOrQuantized, weight: TensorOrQuantized, num_valid_rows: Tensor | None = None
) -> tuple[TensorOrQuantized, list[KernelLaunch]]:
    """Return x as the GEMM takes it, and the launches that quantize it. Call this within a launch builder."""
    if not isinstance(x, Tensor):
        return x, []
    quantizer = get_quantizer(x, weight, target.arch)
    if quantizer is None:
        return x, []
    (packed,), launches = quantizer.build_quantize(target, x, num_valid_rows)
    return quantizer.unpack(packed), launches


def convert_prequantized(
    x: QuantizedTensor, weight: QuantizedTensor, arch: int
) -> tuple[TensorOrQuantized, TensorOrQuantized]:
    """Return x and the weight as the GEMM takes them on `arch`, when the caller has already quantized x."""
    quantizer = get_quantizer(x, weight, arch)
    assert quantizer is not None
    if quantizer.interleave is None:  # x becomes a dense tensor, which must not be quantized again
        weight = weight.with_activations(None)
    return quantizer.convert_prequantized(x), weight


def permute_columns(x: Tensor, weight: TensorOrQuantized) -> Tensor:
    """Return x with its columns in the order in which the weight's columns are stored."""
    permutation = weight.permutation if isinstance(weight, QuantizedTensor) else None
    return x if permutation is None else x.index_select(-1, permutation)
