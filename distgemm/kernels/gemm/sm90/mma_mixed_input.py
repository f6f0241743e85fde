"""These are the MMA structs of `sm90_gemm_kernel` for a quantized weight. `mma_dense.py` describes the interface.

Only operand A of `wgmma` can come from registers, so the dequantized weight is A (swap_ab). A warpgroup takes 64 rows
of the weight and all rows of x, and processes a K tile in chunks.

Each thread holds two weight rows: a gate row and the matching up row. They are 32 rows apart, or adjacent if the weight
is `interleaved`. The MMA expects them 8 apart, so `to_mma_order` and `from_mma_order` renumber the rows, which moves no
data between threads.
"""

import math
from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.gemm.dequantize import dequantize_tile
from distgemm.kernels.gemm.sm90.mma_dense import (
    MAX_PRODUCT_N,
    WGMMA_M,
    acquire_x_tile,
    make_wgmma_accumulator,
    view_as_matrix,
)
from distgemm.kernels.gemm.sm90.pipeline import EXTRA_INDEX, SCALES_INDEX, ZEROS_INDEX, PipelineState, SharedStorage
from distgemm.kernels.struct import KernelStruct

SmemBuffer: TypeAlias = gl.shared_memory_descriptor


@gluon.constexpr_function
def _make_register_layout(
    shape: list[int], row_stride: int, column_stride: int, quad_columns: tuple[int, int], interleaved: bool
) -> gl.DistributedLinearLayout:
    """Return the layout in which a warpgroup loads a buffer that holds 64 weight rows.

    Args:
        shape: The shape of the buffer.
        row_stride: The distance between weight rows in the flattened buffer, in elements.
        column_stride: The distance between columns in the flattened buffer, in elements.
        quad_columns: The column offsets for the two low bits of the lane index, which select a thread of a quad.
            (1, 2) gives the four threads consecutive columns, (2, 4) consecutive pairs, and (0, 0) the same columns.
        interleaved: Whether a thread's two rows are adjacent, instead of 32 apart.
    """
    sizes = [int(size) for size in shape]
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    column_count = math.prod(sizes) // WGMMA_M.value

    def to_bases(flat_offsets: list[int]) -> list[list[int]]:
        dims = list(zip(strides, sizes, strict=True))
        return [[offset // stride % size for stride, size in dims] for offset in flat_offsets]

    # Of the six bits of the row index, one selects a register, three select a quad, and two select a warp.
    row_offsets = [row_stride << bit for bit in range(6)]
    second_row_offset = row_offsets.pop(0 if interleaved else 5)
    column_bits = range(column_count.bit_length() - 1)
    register_offsets = [column_stride << bit for bit in column_bits if 1 << bit not in quad_columns]
    lane_offsets = [column_stride * column for column in quad_columns] + row_offsets[:3]
    register_bases = to_bases([*register_offsets, second_row_offset])
    return gl.DistributedLinearLayout(register_bases, to_bases(lane_offsets), to_bases(row_offsets[3:]), [], sizes)


@gluon.jit
def _slice_buffer(buffer: SmemBuffer, dim: gl.constexpr, index: gl.constexpr, count: gl.constexpr) -> SmemBuffer:
    """Return slice `index` of `count` equal slices along `dim`. If `dim` is shorter than `count`, slices repeat."""
    size: gl.constexpr = buffer.shape[dim] // count if buffer.shape[dim] > count else 1
    return buffer if buffer.shape[dim] == size else buffer.slice(index * buffer.shape[dim] // count, size, dim)


@gluon.jit
def load_packed_chunk(
    view: KernelStruct,
    buffer: SmemBuffer,
    chunk: gl.constexpr,
    num_chunks: gl.constexpr,
    quad_columns: gl.constexpr,
    interleaved: gl.constexpr,
) -> gl.tensor:
    """Load one chunk of a tile of `view` from shared memory, as [64, words]. See `_make_register_layout`."""
    chunk_buffer = _slice_buffer(view_as_matrix(view, buffer), 1, chunk, num_chunks)
    layout: gl.constexpr = _make_register_layout(
        chunk_buffer.shape, chunk_buffer.shape[1], 1, quad_columns, interleaved
    )
    return chunk_buffer.load(layout)


@gluon.jit
def _load_group_values(dense: KernelStruct, buffer: SmemBuffer, chunk: gl.constexpr) -> gl.tensor:
    """Load the scales or zero points of one chunk from shared memory, as [64, groups]."""
    # A TMA box has at least 128 bytes, so the buffer may hold more groups than the K tile has.
    k_tile_buffer = _slice_buffer(buffer, 1, 0, buffer.shape[1] // dense.groups_per_k_tile)
    chunk_buffer = _slice_buffer(k_tile_buffer, 1, chunk, dense.num_chunks)
    values = chunk_buffer.load(_make_register_layout(chunk_buffer.shape, 1, WGMMA_M, (0, 0), dense.interleaved))
    return values.reshape(chunk_buffer.shape[1], WGMMA_M).permute(1, 0)


@gluon.jit
def to_mma_order(values: gl.tensor, interleaved: gl.constexpr) -> gl.tensor:
    """Permute 64 weight rows so that each thread's two rows are 8 apart, as in the MMA's fragments."""
    if interleaved:
        return values.reshape(4, 8, 2, values.shape[1]).permute(0, 2, 1, 3).reshape(values.shape)
    else:
        return values.reshape(2, 4, 8, values.shape[1]).permute(1, 0, 2, 3).reshape(values.shape)


@gluon.jit
def from_mma_order(values: gl.tensor, interleaved: gl.constexpr) -> gl.tensor:
    """Invert `to_mma_order`."""
    rows = values.reshape(4, 2, 8, values.shape[1])
    if interleaved:
        return rows.permute(0, 2, 1, 3).reshape(values.shape)
    else:
        return rows.permute(1, 0, 2, 3).reshape(values.shape)


@gluon.jit
def _make_accumulator(dense: KernelStruct, n: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return make_wgmma_accumulator(n, dtype, dense.max_mma_n, dense.dequant_params.dtype.primitive_bitwidth)


@gluon.jit
def _dequantize_chunk(
    dense: KernelStruct, smem: SharedStorage, buffer_index: gl.tensor, chunk: gl.constexpr, acc_layout: gl.constexpr
) -> gl.tensor:
    """Load and dequantize one chunk of the weight, as operand A of an MMA whose accumulator has `acc_layout`."""
    sparse: gl.constexpr = dense.dequant_params.bits is None
    weight_buffer = smem.weight.index(buffer_index)
    packed = load_packed_chunk(
        dense.weight, weight_buffer, chunk, dense.num_chunks, (2, 4) if sparse else (1, 2), dense.interleaved
    )
    extra = None
    scales = None
    zeros = None
    if is_present(dense.extra):
        extra_buffer = smem.components[EXTRA_INDEX].index(buffer_index)
        extra = load_packed_chunk(
            dense.extra, extra_buffer, chunk, dense.num_chunks, (0, 0) if sparse else (1, 2), dense.interleaved
        )
    if is_present(dense.scales) and not dense.scales_accumulator:
        scales = _load_group_values(dense, smem.components[SCALES_INDEX].index(buffer_index), chunk)
    if is_present(dense.zeros):
        zeros = _load_group_values(dense, smem.components[ZEROS_INDEX].index(buffer_index), chunk)
    values = dequantize_tile(dense.dequant_params, packed, extra, scales, zeros)
    values = to_mma_order(values, dense.interleaved)
    layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 32 // values.dtype.primitive_bitwidth)
    return gl.convert_layout(values, layout, assert_trivial=not sparse)


@gluon.jit
def _load_product_scales(
    dense: KernelStruct, smem: SharedStorage, buffer_index: gl.tensor, chunk: gl.constexpr, acc_layout: gl.constexpr
) -> gl.tensor:
    """Return the FP32 scales [64, 1] of the product of one chunk, or 1 if the weight has no group scales."""
    if is_present(dense.scales):
        scales = _load_group_values(dense, smem.components[SCALES_INDEX].index(buffer_index), chunk)
        scales = to_mma_order(scales, dense.interleaved)
        return gl.convert_layout(scales.to(gl.float32), acc_layout, assert_trivial=True)
    else:
        return 1.0


class MixedInputMma(KernelStruct):
    """This MMA dequantizes each chunk while the Tensor Cores multiply the previous chunk."""

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tensor:
        return _make_accumulator(dense, dense.block_m, dense.acc_dtype)

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tensor, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tensor:
        chunk_begin: gl.constexpr = k_split * (dense.num_chunks // dense.warpgroups_k)
        chunk_end: gl.constexpr = chunk_begin + dense.num_chunks // dense.warpgroups_k
        acc_layout: gl.constexpr = acc.type.layout
        x = acquire_x_tile(dense, smem, state.stage)
        for chunk in gl.static_range(chunk_begin, chunk_end):
            a = _dequantize_chunk(dense, smem, state.buffer_index, chunk, acc_layout)
            b = _slice_buffer(x, 1, chunk, dense.num_chunks).permute((1, 0))
            acc = hopper.warpgroup_mma(a, b, acc, is_async=True)
            if chunk > chunk_begin and chunk + 1 < chunk_end:
                # Wait for the previous chunk's MMA, which frees the registers of its operand A.
                hopper.warpgroup_mma_wait(1, (acc,))
        # Wait for all MMAs, and release the stage to the producer.
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        mbarrier.arrive(smem.empty_barriers.index(state.stage))
        return acc

    @gluon.jit
    def finalize(
        dense: KernelStruct, acc: gl.tensor, smem: SharedStorage, next_stage: gl.tensor, num_k_tiles: gl.tensor
    ) -> gl.tensor:
        return from_mma_order(acc.to(gl.float32), dense.interleaved)


class GroupScaledMma(KernelStruct):
    """This MMA scales the product of each chunk, which lies within one quantization group, and accumulates in FP32.

    The accumulator is a tuple of one or two subtiles, each with at most `MAX_PRODUCT_N` tokens.
    """

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tuple:
        n: gl.constexpr = MAX_PRODUCT_N if dense.block_m > MAX_PRODUCT_N else dense.block_m
        subtile = _make_accumulator(dense, n, gl.float32)
        return (subtile, subtile) if dense.block_m > MAX_PRODUCT_N else (subtile,)

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tuple:
        chunk_begin: gl.constexpr = k_split * (dense.num_chunks // dense.warpgroups_k)
        chunk_end: gl.constexpr = chunk_begin + dense.num_chunks // dense.warpgroups_k
        num_subtiles: gl.constexpr = len(acc)
        acc_layout: gl.constexpr = acc[0].type.layout
        x = acquire_x_tile(dense, smem, state.stage)
        product = _make_accumulator(dense, acc[0].shape[1], dense.acc_dtype)
        a = _dequantize_chunk(dense, smem, state.buffer_index, chunk_begin, acc_layout)
        for chunk in gl.static_range(chunk_begin, chunk_end):
            scales = _load_product_scales(dense, smem, state.buffer_index, chunk, acc_layout)
            updated_acc = ()  # type: gl.tuple
            for subtile in gl.static_range(num_subtiles):
                x_chunk = _slice_buffer(x, 1, chunk, dense.num_chunks)
                b = _slice_buffer(x_chunk, 0, subtile, num_subtiles).permute((1, 0))
                pending = hopper.warpgroup_mma(a, b, product, use_acc=False, is_async=True)
                if subtile + 1 == num_subtiles and chunk + 1 < chunk_end:
                    # Dequantize the next chunk while this chunk's last MMA runs.
                    a = _dequantize_chunk(dense, smem, state.buffer_index, chunk + 1, acc_layout)
                product = hopper.warpgroup_mma_wait(0, (pending,))
                if subtile + 1 == num_subtiles and chunk + 1 == chunk_end:
                    # The K tile's last MMA has completed, so release the stage to the producer.
                    mbarrier.arrive(smem.empty_barriers.index(state.stage))
                updated_acc += (ptx.fma_f32(product, scales, acc[subtile]),)
            acc = updated_acc
        return acc

    @gluon.jit
    def finalize(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, next_stage: gl.tensor, num_k_tiles: gl.tensor
    ) -> gl.tensor:
        result = acc[0]
        if len(acc) > 1:
            result = gl.join(result, acc[1]).permute(0, 2, 1).reshape(WGMMA_M, dense.block_m)
        return from_mma_order(result, dense.interleaved)


class MmaSyncMixedInput(MixedInputMma):
    """This MMA uses `mma.sync`, for a few tokens: `wgmma` would stall dequantization far longer than its math takes."""

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tensor:
        return gl.zeros((WGMMA_M, dense.block_m), gl.float32, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tensor, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tensor:
        chunk_begin: gl.constexpr = k_split * (dense.num_chunks // dense.warpgroups_k)
        chunk_end: gl.constexpr = chunk_begin + dense.num_chunks // dense.warpgroups_k
        acc_layout: gl.constexpr = acc.type.layout
        # Threads load x into registers, so there is no proxy fence.
        x = view_as_matrix(dense.x, smem.x.index(state.stage))
        for chunk in gl.static_range(chunk_begin, chunk_end):
            a = _dequantize_chunk(dense, smem, state.buffer_index, chunk, acc_layout)
            b = _slice_buffer(x, 1, chunk, dense.num_chunks).permute((1, 0)).load(gl.DotOperandLayout(1, acc_layout, 2))
            product = hopper.mma_v2(a, b, gl.zeros_like(acc))
            if dense.scales_accumulator:
                product *= _load_product_scales(dense, smem, state.buffer_index, chunk, acc_layout)
            acc += product
        # All reads of the stage are done, so release it to the producer.
        mbarrier.arrive(smem.empty_barriers.index(state.stage))
        return acc
