"""Operands structs load, multiply and scale the K tiles of one output tile.

The generic main loop calls:

1. `acc = init_accumulator()`.
2. `acc = accumulate(acc, tile, k_tile)`, for each K tile.
3. `finalize(acc, tile)`, which returns the FP32 tile [block_m, block_n].

The Hopper main loops implement steps 1 and 2 themselves, from the struct's fields, and call only `finalize`.
"""

from typing import Any

import triton
import triton.language as tl

from distgemm.compat.triton_api import is_present
from distgemm.compat.triton_structs import compile_time_function, get_member_names
from distgemm.kernels.arch import ptx
from distgemm.kernels.gemm.dequantize import DequantParams, dequantize_tile
from distgemm.kernels.gemm.tile_schedulers import WorkTile
from distgemm.kernels.struct import KernelStruct, get_field_names
from distgemm.kernels.tensor_views import GroupScaleView, MatrixView, PointerView, RowVectorView


class DenseOperands(KernelStruct):
    """These operands are x [M, K] and a weight [N, K] that the MMA takes as they are stored."""

    x: MatrixView
    weight: MatrixView
    block_m: tl.constexpr
    block_n: tl.constexpr
    swap_ab: bool  # The weight is operand A, since a few tokens would not fill the MMA's M dimension.
    acc_dtype: tl.constexpr
    precision: str  # The `input_precision` of `tl.dot`, for FP32 inputs.
    promote_every: tl.constexpr  # K elements per promotion to FP32. Hopper accumulates FP8 products in fewer bits.
    max_mma_n: tl.constexpr  # The maximum N of one `wgmma`, in the sm_90 main loop.
    blockwise_scaled: bool  # Each K tile has its own scales.

    @triton.jit
    def init_accumulator(self) -> tl.tensor:
        if self.swap_ab:
            return tl.zeros((self.block_n, self.block_m), self.acc_dtype)
        else:
            return tl.zeros((self.block_m, self.block_n), self.acc_dtype)

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        x = self.x.load(self.x, tile.batch, tile.tile_m, k_tile)
        weight = self.weight.load(self.weight, tile.batch, tile.tile_n, k_tile)
        return self.run_mma(self, acc, x, weight)

    @triton.jit
    def run_mma(self, acc: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
        """Return `acc + x @ weight.T`, or `acc + weight @ x.T` with `swap_ab`."""
        a = weight if self.swap_ab else x
        b = x.T if self.swap_ab else weight.T
        return tl.dot(a, b, acc, self.precision, max_num_imprecise_acc=self.promote_every, out_dtype=self.acc_dtype)

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        if self.swap_ab:
            acc = acc.T
        return acc.to(tl.float32)


class DynamicNOperands(KernelStruct):
    """These are dense operands for `sm90/mainloop_dynamic_n.py`. `x`, `weight` and `tail` are `TmaLoader` structs."""

    x: KernelStruct
    weight: KernelStruct
    tail: KernelStruct  # Loads the last rows of x, if they do not fill a tile.
    block_m: tl.constexpr
    block_n: tl.constexpr
    acc_dtype: tl.constexpr
    blockwise_scaled: bool

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        return acc.to(tl.float32)


class MixedInputOperands(DenseOperands):
    """These operands dequantize each K tile of the weight to the dtype of x. `weight` holds the packed words."""

    dequant_params: DequantParams
    extra: MatrixView | None  # The two high bits of 6-bit codes, or the metadata of a 2:4 sparse weight.
    scales: GroupScaleView | None
    zeros: GroupScaleView | None
    groups_per_k_tile: tl.constexpr
    scales_accumulator: bool  # Apply the scales to each group's product, instead of to the weight's values.
    num_chunks: tl.constexpr  # The sm_90 main loop dequantizes a K tile in this many chunks.
    warpgroups_k: tl.constexpr  # The number of warpgroups that the chunks are divided among.
    interleaved: bool  # Gate and up rows alternate.

    @triton.jit
    def init_accumulator(self) -> tl.tensor:
        acc = DenseOperands.init_accumulator(self)
        return acc.to(tl.float32) if self.scales_accumulator else acc

    @triton.jit
    def load_dequantized(self, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        """Return the weight's tile [block_n, block_k]. It is not scaled yet if `scales_accumulator` is set."""
        packed = self.weight.load(self.weight, tile.batch, tile.tile_n, k_tile)
        extra = None
        scales = None
        zeros = None
        if is_present(self.extra):
            extra = self.extra.load(self.extra, tile.batch, tile.tile_n, k_tile)
        if is_present(self.scales) and not self.scales_accumulator:
            scales = self.scales.load(self.scales, tile.batch, tile.tile_n, k_tile)
        if is_present(self.zeros):
            zeros = self.zeros.load(self.zeros, tile.batch, tile.tile_n, k_tile)
        return dequantize_tile(self.dequant_params, packed, extra, scales, zeros)

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        x = self.x.load(self.x, tile.batch, tile.tile_m, k_tile)
        weight = self.load_dequantized(self, tile, k_tile)
        if self.scales_accumulator:
            product = self.run_mma(self, DenseOperands.init_accumulator(self), x, weight).to(tl.float32)
            if is_present(self.scales):
                scales = self.scales.load(self.scales, tile.batch, tile.tile_n, k_tile).to(tl.float32)
                product *= scales if self.swap_ab else scales.T
            return acc + product
        else:
            return self.run_mma(self, acc, x, weight)

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        return DenseOperands.finalize(self, acc, tile) * self.dequant_params.output_scale


class MxOperands(DenseOperands):
    """These operands are MXFP8, MXFP4 or NVFP4, whose scales Blackwell's block-scaled MMA applies."""

    x_format: str
    weight_format: str
    x_scales: GroupScaleView
    scales: GroupScaleView  # The weight's.

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        x = self.x.load(self.x, tile.batch, tile.tile_m, k_tile)
        weight = self.weight.load(self.weight, tile.batch, tile.tile_n, k_tile)
        x_scales = self.x_scales.load(self.x_scales, 0, tile.tile_m, k_tile)
        weight_scales = self.scales.load(self.scales, tile.batch, tile.tile_n, k_tile)
        if self.swap_ab:
            return ptx.scaled_mma((weight, weight_scales, self.weight_format), (x, x_scales, self.x_format), acc)
        else:
            return ptx.scaled_mma((x, x_scales, self.x_format), (weight, weight_scales, self.weight_format), acc)


class RowwiseScaledOperands(KernelStruct):
    """These operands wrap quantized operands, and apply one scale per row of x and of the weight after the K loop."""

    dense: DenseOperands | DynamicNOperands
    x_scales: RowVectorView | None
    weight_scales: RowVectorView | None

    @triton.jit
    def init_accumulator(self) -> tl.tensor:
        return self.dense.init_accumulator(self.dense)

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        return self.dense.accumulate(self.dense, acc, tile, k_tile)

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        acc = self.dense.finalize(self.dense, acc, tile)
        if is_present(self.x_scales):
            acc *= self.x_scales.load(self.x_scales, 0, tile.tile_m, 0)[:, None]
        if is_present(self.weight_scales):
            acc *= self.weight_scales.load(self.weight_scales, tile.batch, tile.tile_n, 0)[None, :]
        return acc


class BlockwiseScaledOperands(RowwiseScaledOperands):
    """These operands scale the product of each K tile, and accumulate the scaled products in FP32."""

    weight_scales: RowVectorView

    @triton.jit
    def init_accumulator(self) -> tl.tensor:
        return self.dense.init_accumulator(self.dense).to(tl.float32)

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        product = self.dense.init_accumulator(self.dense)
        product = self.dense.accumulate(self.dense, product, tile, k_tile).to(tl.float32)
        m_axis: tl.constexpr = 1 if self.dense.swap_ab else 0
        n_axis: tl.constexpr = 1 - m_axis
        if is_present(self.x_scales):
            x_scales = self.x_scales.load(self.x_scales, 0, tile.tile_m, k_tile)
            product *= tl.expand_dims(x_scales, n_axis)
        weight_scales = self.weight_scales.load(self.weight_scales, tile.batch, tile.tile_n, k_tile)
        return acc + product * tl.expand_dims(weight_scales, m_axis)

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        return self.dense.finalize(self.dense, acc, tile)


GemmOperands = DenseOperands | DynamicNOperands | RowwiseScaledOperands


@compile_time_function
def unwrap_scaled(operand: Any, _semantic: Any = None) -> Any:
    """Return, in a kernel, the operands that a rowwise- or blockwise-scaled struct wraps, or else `operand` itself."""
    is_scaled = set(get_field_names(RowwiseScaledOperands)) <= set(get_member_names(operand))
    return operand.dense if is_scaled else operand


class SplitKPartials(KernelStruct):
    """These operands make the generic main loop a split-K reduction: each "K tile" is `unroll` partial accumulators.

    The partials are summed in a fixed order, so the result is deterministic.
    """

    partials: PointerView  # As `SplitKPartialEpilogue` stored them.
    num_splits: int  # The number of splits.
    unroll: tl.constexpr = 8

    @triton.jit
    def init_accumulator(self) -> tl.tensor:
        return tl.zeros((self.partials.block_rows, self.partials.block_columns), tl.float32)

    @triton.jit
    def accumulate(self, acc: tl.tensor, tile: WorkTile, k_tile: tl.tensor) -> tl.tensor:
        for offset in tl.static_range(self.unroll):
            split = k_tile * self.unroll + offset
            pointers, mask = self.partials.get_pointers(self.partials, split, tile.linear_index, 0)
            acc += tl.load(pointers, mask & (split < self.num_splits), other=0.0)
        return acc

    @triton.jit
    def finalize(self, acc: tl.tensor, tile: WorkTile) -> tl.tensor:
        return acc


@triton.jit
def dequantize_kernel(operand: RowwiseScaledOperands, out: PointerView, tiles_n: int, num_k_tiles: int) -> None:
    """Dequantize a weight to global memory, one [block_n, block_k] tile per CTA.

    Args:
        operand: A wrapper of `MixedInputOperands`. Its x is not read.
        out: [batches, N, K].
        tiles_n: The number of tiles along N.
        num_k_tiles: The number of tiles along K.
    """
    ptx.pdl_wait_then_trigger()
    index = tl.program_id(0)
    batch = index // num_k_tiles // tiles_n
    tile_n = index // num_k_tiles % tiles_n
    k_tile = index % num_k_tiles
    tile = WorkTile(linear_index=index, split=0, batch=batch, tile_m=0, tile_n=tile_n)
    values = operand.dense.load_dequantized(operand.dense, tile, k_tile).to(tl.float32)
    values *= operand.dense.dequant_params.output_scale
    if is_present(operand.weight_scales):
        values *= operand.weight_scales.load(operand.weight_scales, batch, tile_n, 0)[:, None]
    out.store(out, batch, tile_n, k_tile, values)
