"""This module holds the inline PTX that kernels share, in Triton and in Gluon, on every architecture.

Triton's interpreter cannot run inline PTX, so each intrinsic that an interpreted kernel uses names its replacement in
`emulation.py`. Triton requires inline assembly to have a result: an instruction that has none is followed by
`mov.u32 $0, 0`.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from distgemm.compat.triton_api import INTERPRETED, get_compile_arch, is_gluon_kernel
from distgemm.kernels.arch import emulation


def _emulated_by(replacement: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that substitutes `replacement` for an intrinsic under Triton's interpreter."""
    return lambda intrinsic: replacement if INTERPRETED else intrinsic


@triton.jit
def _to_i32(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.int32)


@triton.jit
def _to_i64(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.int64)


@triton.jit
def _to_u32(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.uint32)


@triton.jit
def _emit(code: tl.constexpr) -> tl.tensor:
    """Emit instructions that have no operands, with a memory clobber. Returns 0."""
    return tl.inline_asm_elementwise(code + " mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


# Flags: waits with acquire semantics, and stores with release semantics.


def _generate_wait_ptx(thread_index: str, thread_count: str, barrier: str) -> str:
    """Return a loop in which `thread_count` threads poll a strided array of flags, and then execute `barrier`.

    It is one block of assembly, because Triton stops pipelining a loop that contains another loop or a barrier.

    Operands: $1 address, $2 count, $3 stride, $4 skip_start, $5 skip_count, $6 expected, $7 mask, $8 status,
    $9 signature, $10 first_rank, $11 rank_stride.
    """
    lines = [
        "{ .reg .pred p; .reg .b32 i, t, spins; .reg .b64 at, word, began, waited, limit;",
        f"mov.u32 i, {thread_index}; mov.u32 spins, 0; mov.u64 began, 0;",
        # Compute the address of flag i, unless it is past the end or in the skipped range.
        "next:",
        "setp.ge.s32 p, i, $2; @p bra done;",
        "sub.s32 t, i, $4; setp.lt.u32 p, t, $5; @p bra step;",
        "mad.wide.s32 at, i, $3, $1;",
        # Poll it, with a sleep between polls after the first 32.
        "poll:",
        "ld.acquire.sys.global.b64 word, [at];",
        "xor.b64 word, word, $6; and.b64 word, word, $7; setp.eq.b64 p, word, 0; @p bra step;",
        "add.u32 spins, spins, 1; setp.gt.u32 p, spins, 32; @p nanosleep.u32 100;",
        # Every 4096 polls, compare the elapsed time with the timeout of the source rank, t.
        "and.b32 t, spins, 4095; setp.ne.u32 p, t, 0; @p bra poll;",
        "mov.u64 waited, %globaltimer; setp.eq.u64 p, began, 0; @p mov.u64 began, waited;",
        "sub.u64 waited, waited, began;",
        "mad.lo.s32 t, i, $11, $10; mad.wide.s32 limit, t, 16, $8; ld.relaxed.sys.global.b64 limit, [limit + 16];",
        "setp.lt.u64 p, waited, limit; @p bra poll;",
        # Timeout: write (rank + 2) << 56 | signature to the error word, make it visible to the host, and trap.
        "add.s32 t, t, 2; cvt.u64.u32 word, t; shl.b64 word, word, 56; or.b64 word, word, $9;",
        "st.relaxed.sys.global.b64 [$8 + 8], word; fence.acq_rel.sys; trap;",
        # Advance to this thread's next flag.
        "step:",
        f"mov.u32 t, {thread_count}; add.s32 i, i, t; bra next;",
        # The barrier extends each thread's acquire to the other threads.
        "done:",
        f"{barrier} mov.u32 $0, 0; }}",
    ]
    return "\n".join(lines)


_CTA_WAIT_PTX = tl.constexpr(_generate_wait_ptx("%tid.x", "%ntid.x", "bar.warp.sync 0xffffffff; bar.sync 0;"))
_WARP_WAIT_PTX = tl.constexpr(_generate_wait_ptx("%laneid", "32", "bar.warp.sync 0xffffffff;"))
_THREAD_WAIT_PTX = tl.constexpr(_generate_wait_ptx("0", "1", ""))


@triton.jit
def _emit_wait(
    code: tl.constexpr,
    flags: tl.tuple,
    expected: tl.tensor,
    mask: tl.tensor,
    status: tl.tensor,
    signature: tl.tensor,
    source_ranks: tl.tuple,
) -> tl.tensor:
    """Emit a loop from `_generate_wait_ptx`. The other parameters are those of `wait_flags`."""
    operands = (
        _to_i64(flags[0]),
        _to_i32(flags[1]),
        _to_i32(flags[2]),
        _to_i32(flags[3]),
        _to_i32(flags[4]),
        _to_i64(expected),
        _to_i64(mask),
        _to_i64(status),
        _to_i64(signature),
        _to_i32(source_ranks[0]),
        _to_i32(source_ranks[1]),
    )
    constraints: tl.constexpr = "=r,l,r,r,r,r,l,l,l,l,r,r,~{memory}"
    return tl.inline_asm_elementwise(code, constraints, operands, tl.int32, is_pure=False, pack=1)


@_emulated_by(emulation.wait_flags)
@triton.jit
def wait_flags(
    flags: tl.tuple,
    expected: tl.tensor,
    mask: tl.tensor,
    status: tl.tensor,
    signature: tl.tensor,
    source_ranks: tl.tuple,
) -> tl.tensor:
    """Block the CTA until every 64-bit flag equals `expected` in the bits of `mask`, and acquire at system scope.

    In a Gluon kernel it blocks only the calling warps, which are the producer's.

    Args:
        flags: (address, count, stride in bytes, index of the first flag to skip, number of flags to skip).
        expected: The value to wait for.
        mask: The bits to compare, or -1 for all.
        status: The address of the status words, which hold each rank's timeout. When a timeout expires, the wait
            writes the source rank and `signature` there, and traps.
        signature: The signature of the current collective.
        source_ranks: (first_rank, rank_stride). Rank `first_rank + i * rank_stride` sets flag i; -1 means unknown.

    Returns:
        0. Adding it to a load's coordinates keeps the compiler from hoisting the load above the wait.
    """
    code: tl.constexpr = _WARP_WAIT_PTX if is_gluon_kernel() else _CTA_WAIT_PTX
    return _emit_wait(code, flags, expected, mask, status, signature, source_ranks)


@_emulated_by(emulation.wait_flags_per_thread)
@triton.jit
def wait_flags_per_thread(
    addresses: tl.tensor,
    mask: tl.tensor,
    expected: tl.tensor,
    status: tl.tensor,
    signature: tl.tensor,
    source_ranks: tl.tensor,
) -> None:
    """Wait as `wait_flags` does, for the flags at `addresses` where `mask` is true, each with its own source rank."""
    # Each element is an array of `mask` flags: one or none.
    _emit_wait(_THREAD_WAIT_PTX, (addresses, mask, 0, 0, 0), expected, -1, status, signature, (source_ranks, 0))
    tl.debug_barrier()


@_emulated_by(emulation.store_flag_release)
@triton.jit
def store_flag_release(flag: tl.tensor, value: tl.tensor, scope: tl.constexpr) -> None:
    """Release all of the CTA's earlier stores at `scope` ("gpu" or "sys"), and set the 64-bit flag at `flag`.

    In a Gluon kernel there is no CTA barrier: one warp calls this after it has synchronized with the warps that stored.
    """
    select_thread: tl.constexpr = "and.b32 t, t, 31;" if is_gluon_kernel() else "bar.sync 0;"
    code: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; "
        + select_thread
        + " setp.eq.u32 p, t, 0; @p st.release."
        + scope
        + ".global.b64 [$1], $2; mov.u32 $0, 0; }"
    )
    operands = [_to_i64(flag), _to_i64(value)]
    tl.inline_asm_elementwise(code, "=r,l,l,~{memory}", operands, tl.int32, is_pure=False, pack=1)


@_emulated_by(emulation.store_words)
@triton.jit
def store_words(addresses: tl.tensor, words: tl.tensor, mask: tl.tensor, order: tl.constexpr) -> None:
    """Store 64-bit words that another GPU polls. Each store is atomic. `order` is "relaxed" or "release"."""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st." + order + ".sys.global.b64 [$1], $2; mov.u32 $0, 0; }"
    )
    operands = [_to_i64(addresses), words, _to_i32(mask)]
    tl.inline_asm_elementwise(code, "=r,l,l,r,~{memory}", operands, tl.int32, is_pure=False, pack=1)


@_emulated_by(emulation.trap)
@triton.jit
def trap() -> None:
    """Abort every kernel of this process, after a fence that makes the status words visible to the host."""
    _emit("bar.sync 0; fence.acq_rel.sys; trap;")


# Proxy fences, TMA completion and L2 prefetch.


@_emulated_by(emulation.no_op)
@triton.jit
def fence_proxy_async() -> tl.tensor:
    """Order later TMA loads, which use the async proxy, after an acquire. Returns 0, as `wait_flags` does."""
    if get_compile_arch() >= 90:
        return _emit("fence.proxy.async.global;")
    else:
        return 0


@_emulated_by(emulation.no_op)
@triton.jit
def fence_proxy_alias() -> None:
    """Order accesses to the same memory through its multicast address and its unicast address."""
    _emit("fence.proxy.alias;")


@_emulated_by(emulation.no_op)
@triton.jit
def wait_tma_stores() -> None:
    """Wait until earlier TMA stores have written global memory. Triton waits only until they have read their source."""
    if get_compile_arch() >= 90:
        _emit("cp.async.bulk.wait_group 0; fence.proxy.async.global;")


@_emulated_by(emulation.no_op)
@triton.jit
def prefetch_l2(address: tl.tensor, row_stride: tl.tensor, row_count: tl.tensor, row_bytes: tl.tensor) -> None:
    """Prefetch `row_bytes` of each of `row_count` rows into L2, one row per thread. `row_stride` is in bytes."""
    code: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; .reg .b64 at; mov.u32 t, %tid.x; setp.lt.s32 p, t, $3; cvt.u64.u32 at, t;"
        " mad.lo.u64 at, at, $2, $1; @p cp.async.bulk.prefetch.L2.global [at], $4; mov.u32 $0, 0; }"
    )
    operands = [address, _to_i64(row_stride), _to_i32(row_count), _to_i32(row_bytes)]
    tl.inline_asm_elementwise(code, "=r,l,l,r,r", operands, tl.int32, is_pure=False, pack=1)


# Programmatic dependent launch (PDL).


@_emulated_by(emulation.no_op)
@triton.jit
def griddep_wait() -> None:
    """Wait until the previous kernel in the stream has completed. Before sm_90, stream order guarantees that."""
    if get_compile_arch() >= 90:
        _emit("griddepcontrol.wait;")


@_emulated_by(emulation.no_op)
@triton.jit
def griddep_launch_dependents() -> None:
    """Allow the next kernel in the stream to start, once every CTA of this kernel has called this."""
    if get_compile_arch() >= 90:
        _emit("griddepcontrol.launch_dependents;")


@triton.jit
def pdl_wait_then_trigger() -> None:
    """Wait for the previous kernel, and then allow the next kernel to start."""
    griddep_wait()
    griddep_launch_dependents()


@triton.jit
def pdl_trigger_then_wait() -> None:
    """Allow the next kernel to start, and then wait for the previous kernel.

    This suits a kernel that takes less time than a launch. The next kernel must itself wait for this one.
    """
    griddep_launch_dependents()
    griddep_wait()


@triton.jit
def pdl_prologue(overlap_previous: tl.constexpr) -> None:
    """Wait for the previous kernel unless this kernel overlaps with it, and then allow the next kernel to start."""
    if not overlap_previous:
        griddep_wait()
    griddep_launch_dependents()


# Timers.


@_emulated_by(emulation.read_globaltimer)
@triton.jit
def read_globaltimer() -> tl.tensor:
    """Return the GPU's global timer, in nanoseconds."""
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)


@_emulated_by(emulation.no_op)
@triton.jit
def sleep_until(deadline_ns: tl.tensor) -> None:
    """Sleep until the global timer reaches `deadline_ns`.

    `nanosleep` may take twice the requested time, so each iteration requests half of the remaining time.
    """
    code: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 nap; .reg .b64 left; again: mov.u64 left, %globaltimer; sub.s64 left, $1, left;"
        " setp.gt.s64 p, left, 0; cvt.u32.u64 nap, left; shr.u32 nap, nap, 1; max.u32 nap, nap, 64;"
        " @p nanosleep.u32 nap; @p bra again; mov.u32 $0, 0; }"
    )
    tl.inline_asm_elementwise(code, "=r,l,~{memory}", [deadline_ns], tl.int32, is_pure=False, pack=1)


# NVLS (multimem) reduction.


@triton.constexpr_function
def _generate_multimem_ptx(dtype_name: str) -> str:
    """Return a masked 16-byte `multimem.ld_reduce` that accumulates in FP32, and the store of its result."""
    qualifiers = {"fp32": "v4.f32", "bf16": "acc::f32.v4.bf16x2", "fp16": "acc::f32.v4.f16x2"}[dtype_name]
    return (
        "{ .reg .pred p; .reg .b32 a, b, c, d; setp.ne.u32 p, $2, 0;"
        f" @p multimem.ld_reduce.relaxed.sys.global.add.{qualifiers} {{a, b, c, d}}, [$1];"
        " @p multimem.st.relaxed.sys.global.v4.f32 [$1], {a, b, c, d}; mov.u32 $0, 0; }"
    )


@_emulated_by(emulation.multimem_all_reduce)
@triton.jit
def multimem_all_reduce(addresses: tl.tensor, mask: tl.tensor, peer_bases: tl.tuple, dtype_name: tl.constexpr) -> None:
    """Replace the 16 bytes at each multicast address, on every rank, with their sum over the ranks.

    `dtype_name` is "fp32", "bf16" or "fp16". Only the emulation reads `peer_bases`.
    """
    code: tl.constexpr = _generate_multimem_ptx(dtype_name)
    tl.inline_asm_elementwise(code, "=r,l,r,~{memory}", [addresses, _to_i32(mask)], tl.int32, is_pure=False, pack=1)


# Arithmetic and bit manipulation. A half2 is a 32-bit word that holds two FP16 or BF16 values.


@triton.jit
def fma_f32(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return `a * b + c` in FP32, in program order. The compiler would sink a plain FMA past the next MMA, and spill.

    Only Gluon kernels use it, and they are never interpreted.
    """
    operands = [a.to(tl.float32), tl.cast(b, tl.float32), c]
    code: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=f,f,f,f", operands, tl.float32, is_pure=False, pack=1)


@_emulated_by(emulation.sigmoid)
@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid, with results below 2**-126 flushed to 0. `tl.sigmoid` takes three times the instructions."""
    code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    exponent = x * -1.4426950408889634  # -log2(e)
    return tl.inline_asm_elementwise(code, "=f,f", [exponent], tl.float32, is_pure=True, pack=1)


@_emulated_by(emulation.fma_half2)
@triton.jit
def fma_half2(a: tl.tensor, b: tl.tensor, c: tl.tensor, half_dtype: tl.constexpr) -> tl.tensor:
    """Return `a * b + c` for half2 words whose elements have the type `half_dtype`."""
    ptx_type: tl.constexpr = "bf16x2" if half_dtype == tl.bfloat16 else "f16x2"
    code: tl.constexpr = "fma.rn." + ptx_type + " $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, _to_u32(b), _to_u32(c)], tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.lop3_and_or)
@triton.jit
def lop3_and_or(words: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Return `words & mask | bits` in one instruction. With two constant operands, the compiler would emit two."""
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xea;"
    operands = [words, _to_u32(mask), _to_u32(bits)]
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.min_u32)
@triton.jit
def min_u32(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the minimum in 32 bits. For byte inputs, the compiler would pack the bytes and then unpack them again."""
    operands = [_to_u32(values), _to_u32(limit)]
    return tl.inline_asm_elementwise("min.u32 $0, $1, $2;", "=r,r,r", operands, tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.spread_bytes)
@triton.jit
def spread_bytes(byte_pairs: tl.tensor) -> tl.tensor:
    """Zero-extend each byte of a 16-bit value to 16 bits: 0xAABB becomes 0x00AA00BB."""
    code: tl.constexpr = "prmt.b32 $0, $1, 0, 0x4140;"
    return tl.inline_asm_elementwise(code, "=r,r", [_to_u32(byte_pairs)], tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.replicate_sign_bits)
@triton.jit
def replicate_sign_bits(words: tl.tensor) -> tl.tensor:
    """Fill each byte of a word with that byte's most significant bit."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0xba98;", "=r,r", [words], tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.unpack_half2)
@triton.jit
def unpack_half2(words: tl.tensor) -> tl.tuple:
    """Return the low and the high 16 bits of each word. ptxas removes the move if they are packed again."""
    code: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    return tl.inline_asm_elementwise(code, "=h,=h,r", [words], (tl.uint16, tl.uint16), is_pure=True, pack=1)


@_emulated_by(emulation.broadcast_high_half)
@triton.jit
def broadcast_high_half(words: tl.tensor) -> tl.tensor:
    """Copy the high 16 bits of each word to both halves. A half2 instruction applies this swizzle at no cost."""
    code: tl.constexpr = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, {high, high}; }"
    return tl.inline_asm_elementwise(code, "=r,r", [words], tl.uint32, is_pure=True, pack=1)


@_emulated_by(emulation.scaled_mma)
@triton.jit
def scaled_mma(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """Return `acc + a @ b.T` by a block-scaled MMA. Each operand is (codes, scales, format name), with K innermost.

    It has no inline PTX, and is in this module because the interpreter needs an emulation of it.
    """
    return tl.dot_scaled(a[0], a[1], a[2], b[0].T, b[1], b[2], acc)
