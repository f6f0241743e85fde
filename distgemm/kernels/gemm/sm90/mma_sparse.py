"""This is the MMA struct of `sm90_gemm_kernel` for a 2:4 sparse weight. `mma_dense.py` describes the interface.

Triton has no sparse MMA, so `wgmma.mma_async.sp` is inline PTX. Each of its register operands is a separate tensor
here, with one element per thread. As in `mma_mixed_input.py`, the weight is operand A.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from distgemm.compat.triton_api import partition_barrier
from distgemm.kernels.arch import sm90
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M, acquire_x_tile
from distgemm.kernels.gemm.sm90.mma_mixed_input import from_mma_order, load_packed_chunk, to_mma_order
from distgemm.kernels.gemm.sm90.pipeline import EXTRA_INDEX, PipelineState, SharedStorage
from distgemm.kernels.struct import KernelStruct

# The layout of one register of a warpgroup: [4 warps, 8 quads, 4 threads].
REGISTER_LAYOUT = gl.constexpr(gl.BlockedLayout([1] * 3, [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _compute_log2(power_of_2: int) -> int:
    return power_of_2.bit_length() - 1


@gluon.jit
def _pack_register(halves: gl.tensor) -> gl.tensor:
    """Pack [4, 8, 4, 2] 16-bit values into one 32-bit register per thread."""
    low, high = halves.to(gl.uint16, bitcast=True).split()
    return gl.convert_layout(sm90.pack_half2(low, high), REGISTER_LAYOUT, assert_trivial=True)


@gluon.jit
def _load_metadata(dense: KernelStruct, smem: SharedStorage, buffer_index: gl.tensor, chunk: gl.constexpr) -> gl.tensor:
    """Return the register that holds the sparsity metadata of one chunk of 64 columns."""
    buffer = smem.components[EXTRA_INDEX].index(buffer_index)
    metadata = load_packed_chunk(dense.extra, buffer, chunk, dense.num_chunks, (1, 2), dense.interleaved)
    metadata = to_mma_order(metadata, dense.interleaved)
    # [warp, row, quad, thread] -> [warp, quad, thread, row]
    return _pack_register(metadata.reshape(4, 2, 8, 4).permute(0, 2, 3, 1))


@gluon.jit
def _load_a_fragment(
    dense: KernelStruct, smem: SharedStorage, buffer_index: gl.tensor, mma_index: gl.constexpr
) -> gl.tuple:
    """Return the four registers of operand A for one MMA, which covers half of a chunk."""
    buffer = smem.weight.index(buffer_index)
    nonzeros = load_packed_chunk(dense.weight, buffer, mma_index, 2 * dense.num_chunks, (2, 4), dense.interleaved)
    nonzeros = to_mma_order(nonzeros, dense.interleaved)
    # [warp, row, quad, K half, thread, element] -> [warp, quad, thread, element, K half, row]
    upper_row, lower_row = nonzeros.reshape(4, 2, 8, 2, 4, 2).permute(0, 2, 4, 5, 3, 1).split()
    a0, a2 = upper_row.split()
    a1, a3 = lower_row.split()
    return _pack_register(a0), _pack_register(a1), _pack_register(a2), _pack_register(a3)


class SparseMma(KernelStruct):
    """This MMA runs on the sparse Tensor Cores. Its accumulator is a tuple of `block_m // 2` registers."""

    @gluon.jit
    def find_smem_address(buffer: gl.shared_memory_descriptor) -> gl.tensor:
        """Return the address of a 1024-byte aligned buffer, which Gluon does not expose, by searching for a marker.

        This overwrites shared memory, so it must run before any buffer or mbarrier is in use.
        """
        # Clear the first word of every kilobyte.
        candidates = sm90.get_smem_base() + 1024 * gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0]))
        candidates = gl.where(candidates < sm90.get_smem_end(), candidates, sm90.get_smem_base())
        sm90.store_shared(candidates, gl.zeros_like(candidates).to(gl.float32))
        # Once all warps have cleared their words, fill the start of the buffer with ones.
        partition_barrier()
        marker = buffer.slice(0, 64, 1)
        marker.store(gl.full(marker.shape, 1, marker.dtype, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])))
        # Once all warps have written the marker, read the candidates back.
        partition_barrier()
        matches = gl.where(sm90.load_shared(candidates) != 0, candidates, 2**30)
        # The reduction writes shared memory too, so all warps must finish reading first.
        partition_barrier()
        return gl.min(matches, 0)

    @gluon.jit
    def init_accumulator(dense: KernelStruct) -> gl.tuple:
        acc = ()  # type: gl.tuple
        for _ in gl.static_range(dense.block_m // 2):
            acc += (gl.zeros((4, 8, 4), gl.float32, REGISTER_LAYOUT),)
        return acc

    @gluon.jit
    def accumulate(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, state: PipelineState, k_split: gl.constexpr
    ) -> gl.tuple:
        chunk_begin: gl.constexpr = k_split * dense.num_chunks // dense.warpgroups_k
        chunk_end: gl.constexpr = (k_split + 1) * dense.num_chunks // dense.warpgroups_k
        x = acquire_x_tile(dense, smem, state.stage)
        a = ()  # type: gl.tuple
        for chunk in gl.static_range(chunk_begin, chunk_end):
            a += (_load_metadata(dense, smem, state.buffer_index, chunk),)
            for mma_index in gl.static_range(2 * chunk, 2 * chunk + 2):
                a += _load_a_fragment(dense, smem, state.buffer_index, mma_index)
        x_bytes_per_split: gl.constexpr = 2 * x.numel // dense.warpgroups_k
        b_address = smem.x_address + (state.stage * dense.warpgroups_k + k_split) * x_bytes_per_split
        acc = sm90.sparse_mma(acc, b_address, a, dense.dequant_params.dtype)
        # The MMA is synchronous, so release the stage to the producer.
        mbarrier.arrive(smem.empty_barriers.index(state.stage))
        return acc

    @gluon.jit
    def finalize(
        dense: KernelStruct, acc: gl.tuple, smem: SharedStorage, next_stage: gl.tensor, num_k_tiles: gl.tensor
    ) -> gl.tensor:
        """Assemble the registers into a [64, block_m] tensor."""
        # Join the tuple's halves pairwise until one tensor [warp, quad, thread, register] remains.
        for _ in gl.static_range(_compute_log2(dense.block_m // 2)):
            joined = ()  # type: gl.tuple
            for index in gl.static_range(len(acc) // 2):
                pair = gl.join(acc[index], acc[index + len(acc) // 2])
                joined += (pair.reshape(4, 8, 4, pair.numel // 128),)
            acc = joined
        # Four registers hold two tokens of two rows, and the next four hold the tokens 8 further on.
        result = acc[0].reshape(4, 8, 4, dense.block_m // 8, 2, 2).permute(0, 4, 1, 3, 2, 5)
        return from_mma_order(result.reshape(WGMMA_M, dense.block_m), dense.interleaved)
