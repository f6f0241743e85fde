"""These are the MMA structs of `sm90_gemm_kernel` for dense operands.

An MMA struct implements a consumer warpgroup's K loop body. It has no fields, so its methods take the operands struct
(`dense`) instead of `self`:

1. `acc = init_accumulator(dense)`.
2. `acc = accumulate(dense, acc, smem, state, k_split)`, for each K tile, after the consumer has waited for the stage's
   full barrier. `k_split` is the warpgroup's index among those that split a K tile.
3. `finalize(dense, acc, smem, next_stage, num_k_tiles)`, which returns the FP32 accumulator.

Between them, steps 2 and 3 must arrive exactly once on the empty barrier of each consumed stage.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.gemm.sm90.pipeline import PipelineState, SharedStorage
from distgemm.kernels.struct import KernelStruct

WGMMA_M = gl.constexpr(64)  # The rows of operand A per warpgroup.
MAX_PRODUCT_N = gl.constexpr(128)  # The columns of a product that fit in registers next to an FP32 accumulator.


@gluon.jit
def make_wgmma_accumulator(
    n: gl.constexpr, dtype: gl.constexpr, max_mma_n: gl.constexpr, operand_bits: gl.constexpr
) -> gl.tensor:
    """Return zeros [WGMMA_M, n] in the accumulator layout of `wgmma`, for operands with `operand_bits` per element."""
    mma_n: gl.constexpr = max_mma_n if n > max_mma_n else n
    mma_k: gl.constexpr = 256 // operand_bits
    return gl.zeros((WGMMA_M, n), dtype, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, mma_n, mma_k]))


@gluon.jit
def _make_accumulator(dense: KernelStruct, n: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return make_wgmma_accumulator(n, dtype, dense.max_mma_n, dense.weight.descriptor.dtype.primitive_bitwidth)


@gluon.jit
def view_as_matrix(view: KernelStruct, buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Return a shared-memory buffer that holds a tile of `view` as [rows, block_k]."""
    if is_present(view.row_map):
        return buffer
    else:
        matrix = buffer.reshape([buffer.shape[0] * buffer.shape[1], buffer.shape[2]])
        return matrix.permute((1, 0)) if view.transposed else matrix


@gluon.jit
def acquire_x_tile(dense: KernelStruct, smem: SharedStorage, buffer_index: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a tile of x in a full stage as [rows, block_k], fenced so that `wgmma` may read it."""
    if is_present(dense.x.row_map):
        # Threads gathered these rows with cp.async, and `wgmma` reads them through the async proxy.
        hopper.fence_async_shared()
    return view_as_matrix(dense.x, smem.x.index(buffer_index))


@gluon.jit
def _get_mma_operands(dense: KernelStruct, smem: SharedStorage, state: PipelineState) -> gl.tuple:
    """Return the operands A and B of a stage, both as [rows, block_k]."""
    x = acquire_x_tile(dense, smem, state.buffer_index)
    weight = view_as_matrix(dense.weight, smem.weight.index(state.stage))
    return (weight, x) if dense.swap_ab else (x, weight)


@gluon.jit
def _colocate_gate_up(dense: KernelStruct, acc: gl.tensor) -> gl.tensor:
    """Convert the layout so that one thread holds a gate row and the matching up row, as the epilogue requires."""
    if dense.swap_ab and dense.weight.descriptor.block_shape[0] == 2:
        permuted = acc.reshape(4, 2, 8, dense.block_m).permute(1, 0, 2, 3).reshape(acc.shape)
        return gl.convert_layout(acc, permuted.type.layout)
    else:
        return acc


@gluon.jit
def _get_previous_empty_barrier(smem: SharedStorage, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return smem.empty_barriers.index(gl.where(stage == 0, smem.empty_barriers.shape[0], stage) - 1)


class DenseMma(KernelStruct):
    """This MMA accumulates in the Tensor Cores, and keeps the `wgmma` of one K tile in flight."""

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tensor:
        n: gl.constexpr = dense.block_m if dense.swap_ab else dense.block_n
        return hopper.warpgroup_mma_init(_make_accumulator(dense, n, dense.acc_dtype))

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tensor, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tensor:
        a, b = _get_mma_operands(dense, smem, state)
        acc = hopper.warpgroup_mma(a, b.permute((1, 0)), acc, is_async=True)
        # Wait for the previous K tile's MMA, and release its stage to the producer.
        hopper.warpgroup_mma_wait(1, (acc,))
        mbarrier.arrive(_get_previous_empty_barrier(smem, state.stage), pred=state.k_tile > 0)
        return acc

    @gluon.jit
    def finalize(
        dense: KernelStruct, acc: gl.tensor, smem: SharedStorage, next_stage: gl.tensor, num_k_tiles: gl.tensor
    ) -> gl.tensor:
        # Wait for the last MMA, and release its stage. An expert without rows has an empty K range.
        result = hopper.warpgroup_mma_wait(0, (acc,))
        mbarrier.arrive(_get_previous_empty_barrier(smem, next_stage), pred=num_k_tiles > 0)
        return _colocate_gate_up(dense, result.to(gl.float32))


class PromotedMma(KernelStruct):
    """This MMA promotes each K tile's product to an FP32 accumulator, and applies any blockwise scales.

    The accumulator is (left, right). A tile wider than `MAX_PRODUCT_N` is computed as these two halves, and any other
    tile uses only `right`.
    """

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tuple:
        tile_n: gl.constexpr = dense.block_m if dense.swap_ab else dense.block_n
        n: gl.constexpr = MAX_PRODUCT_N if dense.block_n > MAX_PRODUCT_N else tile_n
        return _make_accumulator(dense, n, gl.float32), _make_accumulator(dense, n, gl.float32)

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tuple:
        left, right = acc
        n: gl.constexpr = right.shape[1]
        acc_layout: gl.constexpr = right.type.layout
        a, b = _get_mma_operands(dense, smem, state)
        left_scales, right_scales = _load_blockwise_scales(dense, smem, state, acc_layout)
        product = _make_accumulator(dense, n, dense.acc_dtype)
        if dense.block_n > MAX_PRODUCT_N:
            product = hopper.warpgroup_mma(a, b.slice(0, n).permute((1, 0)), product, use_acc=False)
            left = ptx.fma_f32(product, left_scales, left)
            b = b.slice(n, n)
        product = hopper.warpgroup_mma(a, b.permute((1, 0)), product, use_acc=False)
        # The MMAs are synchronous, so the stage can be released before the last promotion.
        mbarrier.arrive(smem.empty_barriers.index(state.stage))
        return left, ptx.fma_f32(product, right_scales, right)

    @gluon.jit
    def finalize(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, next_stage: gl.tensor, num_k_tiles: gl.tensor
    ) -> gl.tensor:
        left, right = acc
        if dense.block_n > MAX_PRODUCT_N:
            result = gl.join(left, right).permute(0, 2, 1).reshape(WGMMA_M, dense.block_n)
            layout: gl.constexpr = _make_accumulator(dense, dense.block_n, gl.float32).type.layout
            result = gl.convert_layout(result, layout, assert_trivial=True)
        else:
            result = right
        return _colocate_gate_up(dense, result)


@gluon.jit
def _load_blockwise_scales(
    dense: KernelStruct, smem: SharedStorage, state: PipelineState, acc_layout: gl.constexpr
) -> gl.tuple:
    """Return x_scale * weight_scale for the left and the right accumulator of `PromotedMma`, or 1 without scales."""
    if dense.blockwise_scaled:
        n_axis: gl.constexpr = 0 if dense.swap_ab else 1
        m_axis: gl.constexpr = 1 - n_axis
        vector_layout: gl.constexpr = gl.SliceLayout(n_axis, acc_layout)
        x_scales = smem.x_scales.index(state.buffer_index).load(vector_layout)
        left = gl.expand_dims(x_scales * smem.weight_scales.index(2 * state.stage).load(vector_layout), n_axis)
        right = gl.expand_dims(x_scales * smem.weight_scales.index(2 * state.stage + 1).load(vector_layout), n_axis)
        if dense.block_n <= MAX_PRODUCT_N:
            # The right accumulator holds the full tile, so it needs the scales of both halves.
            columns = gl.arange(0, dense.block_n, gl.SliceLayout(m_axis, acc_layout))
            right = gl.where(gl.expand_dims(columns, m_axis) < dense.block_n // 2, left, right)
        return left, right
    else:
        return 1.0, 1.0
