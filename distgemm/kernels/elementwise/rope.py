"""This module holds the kernel that applies rotary position embeddings (RoPE) to queries and keys."""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView


class RopeHalves(KernelStruct):
    """This struct views the first and the second half of every head, each as [tokens, heads, head_dim / 2]."""

    first_half: PointerView
    second_half: PointerView

    @triton.jit
    def load(self, token: tl.tensor, head_tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Return both halves of one tile of a token's heads, in FP32."""
        first_half = self.first_half.load(self.first_half, token, head_tile, 0)
        second_half = self.second_half.load(self.second_half, token, head_tile, 0)
        return first_half.to(tl.float32), second_half.to(tl.float32)


class RopeParams(KernelStruct):
    """This struct holds the input and the output of one rotation: the queries' or the keys'."""

    x: RopeHalves
    out: RopeHalves

    @triton.jit
    def rotate_heads(self, token: tl.tensor, cos: tl.tuple, sin: tl.tuple) -> None:
        """Compute `out = x * cos + rotate_half(x) * sin` for all heads of one token."""
        for head_tile in range(tl.cdiv(self.x.first_half.rows, self.x.first_half.block_rows)):
            first_half, second_half = self.x.load(self.x, token, head_tile)
            self.out.first_half.store(
                self.out.first_half, token, head_tile, 0, first_half * cos[0] - second_half * sin[0]
            )
            self.out.second_half.store(
                self.out.second_half, token, head_tile, 0, second_half * cos[1] + first_half * sin[1]
            )


@triton.jit
def rope_kernel(
    queries: RopeParams,
    keys: RopeParams,
    cos: RopeHalves,
    sin: RopeHalves,
    num_positions: int,
    conjugate: tl.constexpr,
) -> None:
    """Rotate the queries and keys of one token per CTA.

    `cos` and `sin` have `num_positions` rows, which are broadcast over the batch. With `conjugate` the kernel applies
    the transposed rotation, which is the backward pass.
    """
    ptx.pdl_wait_then_trigger()
    token = tl.program_id(0)
    cosines = cos.load(cos, token % num_positions, 0)
    sines = sin.load(sin, token % num_positions, 0)
    if conjugate:
        sines = (-sines[1], -sines[0])
    queries.rotate_heads(queries, token, cosines, sines)
    keys.rotate_heads(keys, token, cosines, sines)
