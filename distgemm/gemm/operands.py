"""This module builds the operand struct of a GEMM kernel for the formats of x and the weight."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from distgemm.formats import BLOCK, QuantizedTensor, TensorOrQuantized, get_values
from distgemm.formats.schemes import INTERLEAVE_32
from distgemm.gemm.backends.base import GemmBackend
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.sm90_dense import needs_split_offsets
from distgemm.gemm.weight_encoding import make_dequant_params
from distgemm.kernels.gemm.operands import (
    BlockwiseScaledOperands,
    DenseOperands,
    DynamicNOperands,
    GemmOperands,
    MixedInputOperands,
    MxOperands,
    RowwiseScaledOperands,
)
from distgemm.kernels.tensor_views import GroupScaleView, MatrixView, RowIndexMap, RowVectorView
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import (
    TMA_ALIGNMENT_BYTES,
    get_half_count,
    make_group_descriptor,
    make_group_scale_view,
    make_load_view,
    make_pointer_view,
    make_row_vector_view,
    shrink_tma_box,
    with_l2_promotion,
)

MEMORY_BOUND_MAX_M = 128
# Up to this block_m, scaling a group's partial accumulator takes fewer instructions than scaling its weights.
SCALED_ACCUMULATOR_MAX_BLOCK_M = 64


class OperandBuilder(NamedTuple):
    """This record builds views that read x in tiles of [block_m, block_k] and the weight in [block_n, block_k].

    Attributes:
        block_m: the rows of the backend's warpgroup tile, which can be fewer than `config.block_m`.
        block_n: the columns of that tile.
        gate_up_stacked: whether the weight is a gate half followed by an up half.
        interleaved: whether the weight's gate and up rows alternate.
        x_row_map: the indices through which the rows of x are gathered, if any.
    """

    target: Target
    backend: GemmBackend
    config: GemmConfig
    problem: GemmProblem
    block_m: int
    block_n: int
    gate_up_stacked: bool = False
    interleaved: bool = False
    x_row_map: RowIndexMap | None = None

    @property
    def active_weight_rows(self) -> int | None:
        """The weight rows from one dynamic-N tile to the next, within each half. It is None without dynamic N."""
        if not self.config.active_n:
            return None
        return self.config.active_n // get_half_count(self.gate_up_stacked)

    def make_operands(self, x: TensorOrQuantized, weight: TensorOrQuantized) -> GemmOperands:
        """Return the struct that loads and multiplies x and the weight, and applies their scales."""
        if not isinstance(weight, QuantizedTensor):
            return self._make_unencoded_operands(get_values(x), weight)
        if not self.problem.weight_encoding:
            assert isinstance(x, QuantizedTensor)
            return self._make_8bit_operands(x, weight)
        inner_operands: DenseOperands
        if self.problem.dequantizes:
            inner_operands = self._make_mixed_input_operands(get_values(x), weight)
        else:
            assert isinstance(x, QuantizedTensor)
            inner_operands = self._make_mx_operands(x, weight)
        x_scales = _get_row_scales(x)
        weight_scales = _get_row_scales(weight)
        return RowwiseScaledOperands(
            dense=inner_operands,
            x_scales=None if x_scales is None else self._make_x_scale_view(x_scales),
            weight_scales=None if weight_scales is None else self.make_channel_view(weight_scales),
        )

    def make_channel_view(self, values: Tensor, rows_per_value: int = 1) -> RowVectorView:
        """Return a view of a bias or of scales, with one value for every `rows_per_value` output channels."""
        view = make_row_vector_view(values, self.problem.n, self.block_n, self.gate_up_stacked, rows_per_value)
        splits_offsets = needs_split_offsets(self.config, self.problem)
        return replace(view, active_rows=self.active_weight_rows, splits_offsets=splits_offsets)

    def _make_unencoded_operands(self, x: Tensor, weight: Tensor) -> DenseOperands | DynamicNOperands:
        """Return the operands for values that the MMA takes as they are stored."""
        block_k = self.config.block_k
        operands = self._make_dense_operands(self._make_x_view(x, block_k), self._make_weight_view(weight, block_k))
        return self.backend.convert_dense_operands(self.config, operands)

    def _make_8bit_operands(self, x: QuantizedTensor, weight: QuantizedTensor) -> RowwiseScaledOperands:
        """Return the operands of an FP8 or INT8 GEMM."""
        operand_type = BlockwiseScaledOperands if self.problem.blockwise_scaled else RowwiseScaledOperands
        rows_per_scale = BLOCK if weight.scheme.scaling == "block" else 1
        return operand_type(
            dense=self._make_unencoded_operands(x.values, weight.values),
            x_scales=self._make_x_scale_view(x.components["scales"]),
            weight_scales=self.make_channel_view(weight.components["scales"], rows_per_scale),
        )

    def _make_mixed_input_operands(self, x: Tensor, weight: QuantizedTensor) -> MixedInputOperands:
        """Return the operands for a weight that the main loop dequantizes."""
        element_type = weight.scheme.element_type  # None for 2:4 sparsity
        group_size = weight.scheme.group
        block_k = self.config.block_k

        # Codes are loaded as packed words. `extra` holds the further bits of 6-bit codes, or the sparsity metadata.
        if element_type is None:
            weight_view = self._make_weight_view(weight.values, block_k // 2)
            columns_per_extra_word = 16
        else:
            word_dtype = torch.uint32 if weight.scheme.order == INTERLEAVE_32 else torch.uint16
            codes_per_byte = 1 if element_type.bits == 8 else 2
            words_per_k_tile = block_k // codes_per_byte // word_dtype.itemsize
            weight_view = self._make_weight_view(weight.values.view(word_dtype), words_per_k_tile)
            columns_per_extra_word = 8
        extra_view = None
        if weight.extra is not None:
            extra_view = self._make_weight_view(weight.extra.view(torch.uint16), block_k // columns_per_extra_word)

        prefers_scaled_accumulator = (
            self.backend.uses_gluon
            and self.block_m <= SCALED_ACCUMULATOR_MAX_BLOCK_M
            and weight.format == "int4"
            and group_size == BLOCK
        )
        scales_accumulator = self.problem.needs_promotion(self.target) or prefers_scaled_accumulator

        # A K iteration is dequantized in chunks: one quantization group, or as many columns as the registers hold.
        if scales_accumulator:
            chunk_columns = group_size or BLOCK
        elif element_type is not None and (self.block_m <= 32 or x.itemsize == 1):
            chunk_columns = 128
        else:
            chunk_columns = 64

        return MixedInputOperands(
            **vars(self._make_dense_operands(self._make_x_view(x, block_k), weight_view)),
            dequant_params=make_dequant_params(x.dtype, weight),
            extra=extra_view,
            scales=self._make_group_view(weight, weight.scales if group_size else None),
            zeros=self._make_group_view(weight, weight.zeros),
            groups_per_k_tile=max(block_k // (group_size or block_k), 1),
            scales_accumulator=scales_accumulator,
            num_chunks=max(block_k // chunk_columns, 1),
            warpgroups_k=self.config.warpgroups_k,
            interleaved=self.interleaved,
        )

    def _make_mx_operands(self, x: QuantizedTensor, weight: QuantizedTensor) -> MxOperands:
        """Return the operands of a block-scaled MMA."""
        x_type = x.scheme.element_type
        weight_type = weight.scheme.element_type
        assert x_type is not None
        assert weight_type is not None
        block_k = self.config.block_k
        x_view = self._make_x_view(x.values, block_k * x_type.bits // 8)
        weight_view = self._make_weight_view(weight.values, block_k * weight_type.bits // 8)
        x_scales = x.components["scales"]
        x_scale_view = make_group_scale_view(x_scales, x.shape[0], self.block_m, block_k, x.scheme.group)
        weight_scale_view = make_group_scale_view(
            weight.components["scales"],
            rows=self.problem.n,
            block_rows=self.block_n,
            block_k=block_k,
            group_size=weight.scheme.group,
            gate_up_stacked=self.gate_up_stacked,
        )
        return MxOperands(
            **vars(self._make_dense_operands(x_view, weight_view)),
            x_format=x_type.name,
            weight_format=weight_type.name,
            x_scales=replace(x_scale_view, table=self._make_x_scale_view(x_scales)),
            scales=weight_scale_view,
        )

    def _make_dense_operands(self, x: MatrixView, weight: MatrixView) -> DenseOperands:
        problem = self.problem
        is_int8 = problem.mma_kind == "int8"
        has_scales_along_k = problem.blockwise_scaled or problem.weight_encoding is not None
        promotes_without_scales = problem.needs_promotion(self.target) and not has_scales_along_k
        dequantizes_in_registers = self.backend.uses_gluon and problem.weight_encoding is not None
        return DenseOperands(
            x=x,
            weight=weight,
            block_m=self.block_m,
            block_n=self.block_n,
            swap_ab=self.config.swap_ab or dequantizes_in_registers,
            acc_dtype=tl.int32 if is_int8 else tl.float32,
            precision="ieee" if problem.mma_kind == "fp32" else "tf32",
            promote_every=min(BLOCK, self.config.block_k) if promotes_without_scales else None,
            # Triton has no wider integer MMA, and an overlapped kernel starts with too few registers for a wider one.
            max_mma_n=128 if is_int8 or problem.overlaps_comm else 256,
            blockwise_scaled=problem.blockwise_scaled,
        )

    def _make_x_view(self, x: Tensor, block_columns: int) -> MatrixView:
        if self.x_row_map is not None:
            return make_pointer_view(x, self.block_m, block_columns, row_map=self.x_row_map)
        view = make_load_view(x, self.block_m, block_columns, self.target)
        if not self.backend.uses_gluon or self.config.active_n:  # the dynamic-N main loop sizes its own boxes
            return view
        box_row_choices = (1, 4, 8) if self.problem.weight_encoding and self.block_m <= 16 else (16,)
        return shrink_tma_box(view, box_row_choices)

    def _make_weight_view(self, weight: Tensor, block_columns: int) -> MatrixView:
        # A stacked TMA tile would reach the MMA's A operand through registers, which has a race before Triton 3.8.
        has_register_race = self.gate_up_stacked and self.config.swap_ab and not self.backend.uses_gluon
        if has_register_race or block_columns * weight.itemsize < TMA_ALIGNMENT_BYTES:
            return make_pointer_view(weight, self.block_n, block_columns, self.gate_up_stacked)
        view = make_load_view(weight, self.block_n, block_columns, self.target, self.gate_up_stacked)
        streams_weight = self.problem.weight_encoding is not None or self.problem.m <= MEMORY_BOUND_MAX_M
        return with_l2_promotion(view) if self.backend.uses_gluon and streams_weight else view

    def _make_x_scale_view(self, scales: Tensor) -> RowVectorView:
        rows = max(len(scales), self.problem.m)  # one scale may be broadcast to all rows
        view = make_row_vector_view(scales, rows, self.block_m, is_weight=False)
        return replace(view, row_map=self.x_row_map)

    def _make_group_view(self, weight: QuantizedTensor, values: Tensor | None) -> GroupScaleView | None:
        """Return a view of `values`, which are the weight's group scales or zero points."""
        if values is None:
            return None
        if values.itemsize == 1:
            values = values.view(torch.uint8)  # Triton rejects E4M3 on Ampere
        view = make_group_scale_view(
            values,
            rows=self.problem.n,
            block_rows=self.block_n,
            block_k=self.config.block_k,
            group_size=weight.scheme.group,
            gate_up_stacked=self.gate_up_stacked,
            rows_per_value=BLOCK if weight.scheme.scaling == "block" else 1,
        )
        if not self.backend.uses_gluon or values.itemsize == 4:  # threads load these themselves
            return view
        descriptor = make_group_descriptor(values, self.block_n, view.groups_per_k_tile, self.gate_up_stacked)
        return replace(view, table=None, descriptor=descriptor)


def _get_row_scales(operand: TensorOrQuantized) -> Tensor | None:
    """Return the scales that are constant along K, and so are applied after the main loop."""
    if not isinstance(operand, QuantizedTensor):
        return None
    return operand.row_scales if operand.scheme.group else operand.scales
