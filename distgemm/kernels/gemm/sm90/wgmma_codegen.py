"""This module generates the consumer's K loop of `mainloop_dynamic_n.py` as inline PTX.

Triton's MMAs have a compile-time N that is a power of two. The generated PTX instead has one K loop for each supported
N, and branches to one of them at run time. A K tile is four `wgmma` K slices. The Tensor Cores queue very few
instructions, so a loop tests the next stage's full barrier, and releases the previous stage, between those slices.

Besides those in `_ARGUMENT_REGISTERS`, the PTX uses these registers:

| register | contents |
| --- | --- |
| `x`, `w`; `next_x`, `next_w` | the operands' addresses in the current and the next stage, in units of 16 bytes |
| `a`, `b`; `at` | the matrix descriptors of one `wgmma`; a temporary |
| `full`, `ready` | the full barrier of stage `slot`, and whether it had completed when it was tested |
| `far` | the offset from a local full barrier to the same stage's empty barrier in the CTA that this lane signals |
| `empty`, `at_last` | the empty barrier to release next, and the one after it |
| `free`, `frees` | whether this lane signals a CTA, and whether it also has a stage to release |
| `never` | a predicate that is always false, which ptxas cannot prove |
| `p0`, `p1`, ...; `wide` | the product of one K tile, before promotion; one element of it in FP32 |
| `from0`-`from3`, `t0`-`t3` | the addresses and the values of two x scales and two weight scales |
| `s0`-`s3` | the four products of an x scale and a weight scale |
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

ROW_BYTES = tl.constexpr(128)  # Of either operand, per K tile.
MAX_STAGES = tl.constexpr(16)  # Shared memory has this many full barriers, followed by this many empty barriers.
FIRST_ORDER_BARRIER = tl.constexpr(12)  # The named barrier of warpgroup 0, for ping-pong. Triton's start from 0.
TRANSPOSED_ROWS = 64  # Per TMA box of a column-major operand.

_NUM_K_SLICES = 4
_PTX_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "s8",
}


class WgmmaLoopArgs(NamedTuple):
    """These are the 32-bit run-time arguments of the generated PTX."""

    loop_index: tl.tensor  # The index of the tile N in `supported_n`.
    num_k_tiles: tl.tensor  # At least 1.
    stage: tl.tensor  # Of the first K tile.
    phase: tl.tensor
    num_stages: tl.tensor
    stage_bytes: tl.tensor
    x_address: tl.tensor  # Of this warpgroup's rows, in stage 0.
    weight_address: tl.tensor  # In stage 0.
    full_barriers: tl.tensor  # The address of stage 0's full barrier.
    cluster_size: tl.tensor
    order_barrier: tl.tensor  # The named barrier on which this warpgroup waits before its MMAs, with ping-pong.
    next_order_barrier: tl.tensor  # That of the next warpgroup.


# The PTX register that holds each argument.
_ARGUMENT_REGISTERS = WgmmaLoopArgs(
    loop_index="choice",
    num_k_tiles="count",
    stage="slot",
    phase="phase",
    num_stages="slots",
    stage_bytes="pitch",
    x_address="x_start",
    weight_address="w_start",
    full_barriers="barriers",
    cluster_size="blocks",
    order_barrier="own_turn",
    next_order_barrier="next_turn",
)

_COMPUTE_STAGE_ADDRESSES = (
    "mad.lo.u32 full, slot, 8, barriers;"
    " mad.lo.u32 next_x, slot, pitch, x_start; mad.lo.u32 next_w, slot, pitch, w_start;"
)
_PROLOGUE = (
    ".reg .pred p, ready, never, free, frees; .reg .b64 a, b;"
    " .reg .b32 at, at_last, x, w, next_x, next_w, full, empty, far;"
    # Lane i of each warp releases a stage in CTA i of the cluster.
    " mov.u32 at, %laneid; setp.lt.u32 free, at, blocks; selp.u32 at, at, 0, free; setp.lt.s32 never, count, 0;"
    " mapa.shared::cluster.u32 far, barriers, at; sub.u32 far, far, barriers;"
    f" add.u32 far, far, {8 * MAX_STAGES.value};"
    # A matrix descriptor has a 14-bit address, in units of 16 bytes.
    " bfe.u32 x_start, x_start, 4, 14; bfe.u32 w_start, w_start, 4, 14; shr.u32 pitch, pitch, 4;"
    # There is no stage to release yet.
    f" mov.b32 empty, 0; mov.pred frees, never; {_COMPUTE_STAGE_ADDRESSES}"
)
_WAIT_FULL = "{ again: mbarrier.try_wait.parity.shared.b64 p, [full], phase; @!p bra.uni again; }"
_ADVANCE_AND_TEST_FULL = (
    "add.u32 slot, slot, 1; setp.eq.u32 p, slot, slots; selp.u32 slot, 0, slot, p; @p xor.b32 phase, phase, 1;"
    f" {_COMPUTE_STAGE_ADDRESSES} mbarrier.test_wait.parity.shared.b64 ready, [full], phase;"
)
_RELEASE_STAGE = "@frees mbarrier.arrive.shared::cluster.b64 _, [empty];"
_WGMMA_FENCE = "wgmma.fence.sync.aligned;"
_WGMMA_COMMIT = "wgmma.commit_group.sync.aligned;"
_WGMMA_WAIT_ALL = "wgmma.wait_group.sync.aligned 0;"
_WGMMA_WAIT_PREVIOUS = "wgmma.wait_group.sync.aligned 1;"
_DESCRIPTOR_HIGH_WORD = "0x40000040"  # 128-byte swizzle, and 1024 bytes between groups of eight rows.


class WgmmaOperand(NamedTuple):
    """This describes how an operand's tile is stored in shared memory."""

    dtype: torch.dtype
    transposed: bool  # Column-major, in boxes of TRANSPOSED_ROWS rows.

    def get_descriptor_offset(self, row: int, k_slice: int) -> int:
        """Return what to add to the tile's address to get the low word of the descriptor of a K slice from `row` on."""
        row_offset = row * ROW_BYTES.value // 16
        if not self.transposed:
            return row_offset + 2 * k_slice
        # The descriptor's second field, at bit 16, is the stride between boxes.
        box_stride = TRANSPOSED_ROWS * ROW_BYTES.value // 16
        return row_offset + 128 * k_slice + (box_stride << 16)


class WgmmaLoopBuilder(NamedTuple):
    """This builder generates K loops that multiply 64 rows of x by the first `active_n` rows of the weight's tile.

    A thread holds one accumulator register for every two columns.
    """

    x: WgmmaOperand
    weight: WgmmaOperand
    block_n: int  # The columns of the accumulator: block_n.
    max_mma_n: int  # The maximum N of one `wgmma`.
    promotes: bool  # Add each K tile's product to an FP32 accumulator.
    pingpong: bool  # Order the warpgroups' MMAs. Otherwise they would all multiply at once, and then all promote.
    scale_interleave: int = 0  # With blockwise scales, the weight's left and right scale alternate at this interval.

    def generate_ptx(self, supported_n: Sequence[int]) -> str:
        """Return the `code` of `run_wgmma_loop`, with one K loop for each tile N in `supported_n`."""
        labels = [f"use{active_n}" for active_n in supported_n]
        lines = ["{"]
        for index, register in enumerate(_ARGUMENT_REGISTERS):
            lines.append(f".reg .b32 {register}; mov.b32 {register}, {self._format_argument(index)};")
        lines.append(_PROLOGUE)
        if self.scale_interleave:
            lines += self._generate_first_scale_loads()
        lines.append(f"all: .branchtargets {', '.join(labels)}; brx.idx.uni choice, all;")

        for label, active_n in zip(labels, supported_n, strict=True):
            lines.append(f"{label}: {{ waits: {_WAIT_FULL} step: mov.b32 x, next_x; mov.b32 w, next_w;")
            if self.promotes:
                lines += self._generate_promoting_body(active_n)
            else:
                lines += self._generate_accumulating_body(active_n)
            lines.append("sub.s32 count, count, 1; setp.eq.s32 p, count, 0;")
            # The blocking wait is skipped if the next stage was already full when the body tested it.
            lines.append("@p bra.uni done; @ready bra.uni step; bra.uni waits; }")

        lines.append("done:")
        if not self.promotes:
            # Wait for the last K tile's MMAs, and release its stage.
            lines += [_WGMMA_WAIT_ALL, _RELEASE_STAGE]
        lines.append("}")
        return " ".join(lines)

    def _format_argument(self, index: int, element: int = 0) -> str:
        """Return the asm operand of argument `index`.

        The accumulator's outputs and inputs come first. Triton passes every argument once per accumulator register,
        and `element` selects one of these.
        """
        acc_count = self.block_n // 2
        return f"${acc_count * (2 + index) + element}"

    def _generate_accumulating_body(self, active_n: int) -> Iterator[str]:
        """Yield one K tile that accumulates in the Tensor Cores. Its stage is released during the next K tile."""
        yield _WGMMA_FENCE
        yield from self._generate_k_slice(active_n, 0)
        # Save the address of this stage's empty barrier, before `full` moves to the next stage.
        yield "add.u32 at_last, full, far;"
        yield from self._generate_k_slice(active_n, 1)
        yield _ADVANCE_AND_TEST_FULL
        yield from self._generate_k_slice(active_n, 2)
        # Wait for the previous K tile's MMAs and release its stage. The current stage is the next to release.
        yield from (_WGMMA_COMMIT, _WGMMA_WAIT_PREVIOUS, _RELEASE_STAGE)
        yield "mov.b32 empty, at_last; mov.pred frees, free;"
        yield from self._generate_k_slice(active_n, 3)
        yield _WGMMA_COMMIT

    def _generate_k_slice(self, active_n: int, k_slice: int) -> Iterator[str]:
        """Yield the MMAs that add one K slice to the accumulator, with at most `max_mma_n` columns each."""
        for first_column in range(0, active_n, self.max_mma_n):
            end_column = min(first_column + self.max_mma_n, active_n)
            registers = [f"${index}" for index in range(first_column // 2, end_column // 2)]
            yield self._format_wgmma(registers, first_column, k_slice, scale_d="1")

    def _generate_promoting_body(self, active_n: int) -> Iterator[str]:
        """Yield one K tile whose product is scaled and promoted to FP32, in two halves if it exceeds `max_mma_n`."""
        acc_count = active_n // 2
        product_count = acc_count if active_n <= self.max_mma_n else acc_count // 2
        product = [f"p{index}" for index in range(product_count)]
        convert = "cvt.rn.f32.s32" if self._mma_acc_type == "s32" else "mov.f32"
        yield f".reg .{self._mma_acc_type} p<{product_count}>; .reg .f32 wide;"
        yield "add.u32 empty, full, far; mov.pred frees, free;"
        for first_register in range(0, acc_count, product_count):
            is_first_half = first_register == 0
            is_last_half = first_register + product_count == acc_count

            # Issue the MMAs. The first K slice overwrites the product. In the second half it uses the predicate
            # `never` instead of 0 for that: ptxas would otherwise give this half other registers, and spill.
            if self.pingpong:
                # Wait until the previous warpgroup has issued its MMAs.
                yield "bar.sync own_turn, 256;"
            yield _WGMMA_FENCE
            overwrite = "0" if is_first_half else "never"
            for k_slice in range(_NUM_K_SLICES):
                if self.pingpong and k_slice == _NUM_K_SLICES - 1:
                    # Let the next warpgroup issue its MMAs.
                    yield "bar.arrive next_turn, 256;"
                scale_d = overwrite if k_slice == 0 else "1"
                yield self._format_wgmma(product, 2 * first_register, k_slice, scale_d)
            yield _WGMMA_COMMIT

            # While they run, prepare the scales and test the next stage. Then release this stage after its last MMA.
            if is_first_half and self.scale_interleave:
                yield from self._generate_scale_update()
            if is_last_half:
                yield _ADVANCE_AND_TEST_FULL
            yield _WGMMA_WAIT_ALL
            if is_last_half:
                yield _RELEASE_STAGE

            # Promote.
            for index, register in enumerate(product, first_register):
                yield f"{convert} wide, {register}; fma.rn.f32 ${index}, wide, {self._format_scale(index)}, ${index};"

    def _format_scale(self, acc_index: int) -> str:
        """Return the scale of accumulator register `acc_index`. Four registers cover eight columns of two rows."""
        if not self.scale_interleave:
            return "1.0"
        x_index = acc_index // 2 % 2
        first_column = acc_index // 4 * 8
        weight_index = first_column // self.scale_interleave % 2
        return f"s{2 * x_index + weight_index}"

    def _generate_first_scale_loads(self) -> Iterator[str]:
        """Yield the loads of the first K tile's scales: a thread's two rows of x, and the weight's left and right."""
        first_scale_argument = len(_ARGUMENT_REGISTERS)
        addresses = [
            self._format_argument(first_scale_argument, element=0),
            self._format_argument(first_scale_argument, element=2),
            self._format_argument(first_scale_argument + 1),
            self._format_argument(first_scale_argument + 2),
        ]
        for index, address in enumerate(addresses):
            yield f".reg .f32 s{index}, t{index}; .reg .b64 from{index}; mov.b64 from{index}, {address};"
            yield f"ld.global.f32 t{index}, [from{index}];"

    def _generate_scale_update(self) -> Iterator[str]:
        """Yield the products of this K tile's scales, and the loads of the next K tile's scales if there is one."""
        first_stride_argument = len(_ARGUMENT_REGISTERS) + 3
        for index in range(4):
            yield f"mul.f32 s{index}, t{index // 2}, t{2 + index % 2};"
        for index in range(4):
            stride = self._format_argument(first_stride_argument + index // 2)
            yield f"add.s64 from{index}, from{index}, {stride};"
            yield f"setp.gt.s32 p, count, 1; @p ld.global.f32 t{index}, [from{index}];"

    @property
    def _mma_acc_type(self) -> str:
        return "s32" if self.x.dtype == torch.int8 else "f32"

    def _format_wgmma(self, registers: list[str], first_column: int, k_slice: int, scale_d: str) -> str:
        """Return one `wgmma` into `registers`. It adds to them if `scale_d` is true, and otherwise overwrites them."""
        shape = f"m64n{2 * len(registers)}k{32 // self.x.dtype.itemsize}"
        types = f"{self._mma_acc_type}.{_PTX_TYPES[self.x.dtype]}.{_PTX_TYPES[self.weight.dtype]}"
        operands = ["{" + ",".join(registers) + "}", "a", "b", scale_d]
        if self._mma_acc_type == "f32":
            operands += ["1", "1"]  # Negate neither A nor B.
        if self.x.dtype.itemsize == 2:
            operands += [f"{self.x.transposed:d}", f"{self.weight.transposed:d}"]
        x_offset = self.x.get_descriptor_offset(0, k_slice)
        weight_offset = self.weight.get_descriptor_offset(first_column, k_slice)
        return (
            f"add.u32 at, x, {x_offset}; mov.b64 a, {{at, {_DESCRIPTOR_HIGH_WORD}}};"
            f" add.u32 at, w, {weight_offset}; mov.b64 b, {{at, {_DESCRIPTOR_HIGH_WORD}}};"
            f" wgmma.mma_async.sync.aligned.{shape}.{types} {', '.join(operands)};"
        )


@triton.constexpr_function
def _generate_constraints(acc_count: int, acc_dtype: tl.dtype, loop_arg_count: int, scale_arg_count: int) -> str:
    outputs = ["=f" if acc_dtype == tl.float32 else "=r"] * acc_count
    tied_inputs = [str(index) for index in range(acc_count)]
    loop_args = ["r"] * (acc_count * loop_arg_count)
    scale_args = ["l"] * (acc_count * scale_arg_count)
    return ",".join([*outputs, *tied_inputs, *loop_args, *scale_args, "~{memory}"])


@triton.jit
def arrive_order_barrier(warpgroup: tl.constexpr) -> None:
    """Let `warpgroup` issue its MMAs. The barrier counts 256 threads: one waiting and one arriving warpgroup."""
    barrier = tl.cast(FIRST_ORDER_BARRIER + warpgroup, tl.int32)
    tl.inline_asm_elementwise("bar.arrive $1, 256; mov.u32 $0, 0;", "=r,r", [barrier], tl.int32, is_pure=False, pack=1)


@triton.jit
def run_wgmma_loop(code: tl.constexpr, acc: tl.tensor, loop_args: WgmmaLoopArgs, scale_args: tl.tuple) -> tl.tensor:
    """Add one or more K tiles to the accumulator, and release their stages.

    Args:
        code: The result of `WgmmaLoopBuilder.generate_ptx`.
        acc: [64, block_n]. The columns past the selected tile N are returned unchanged.
        loop_args: The position in the pipeline, and its layout.
        scale_args: Empty, or with blockwise scales five 64-bit values: the addresses of the x scales [64, 1], of the
            weight's left scale and of its right scale, and the bytes per K tile of the x and the weight scales.
    """
    acc_count: tl.constexpr = acc.shape[1] // 2
    constraints: tl.constexpr = _generate_constraints(acc_count, acc.dtype, len(loop_args), len(scale_args))
    operands = (acc,) + loop_args + scale_args
    return tl.inline_asm_elementwise(code, constraints, operands, acc.dtype, is_pure=False, pack=acc_count)
