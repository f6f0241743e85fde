"""This module holds the Hopper inline PTX for what Gluon cannot express.

That is raw shared-memory addresses, mbarriers at such addresses, clusters, TMA multicast and the sparse MMA. Only Gluon
kernels use it, and they are never interpreted, so there is no emulation. Shared-memory addresses are 32-bit integers.
"""

import triton
import triton.language as tl

# Registers per thread for 64 columns of a 2:4 sparse operand: one of metadata, and four of values for each of two MMAs.
SPARSE_CHUNK_REGISTERS = tl.constexpr(9)


@triton.jit
def _emit(code: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple) -> None:
    """Emit instructions with no result and a memory clobber. Operands start at $1. Each constraint ends in a comma."""
    tl.inline_asm_elementwise(
        code + " mov.u32 $0, 0;", "=r," + constraints + "~{memory}", operands, tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _emit_elected(code: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple) -> None:
    """Emit one instruction, which one elected thread of the warp executes."""
    _emit("{ .reg .pred p; elect.sync _|p, -1; @p " + code + " }", constraints, operands)


@triton.jit
def _to_i32(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.int32)


# Shared memory.


@triton.jit
def get_smem_base() -> tl.tensor:
    """Return the address of the CTA's dynamic shared memory."""
    return tl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], tl.int32, is_pure=True, pack=1)


@triton.jit
def get_smem_end() -> tl.tensor:
    """Return the end of the CTA's shared memory, including the launch's `extra_shared_bytes`, which Triton ignores."""
    base = get_smem_base()
    size = tl.inline_asm_elementwise("mov.u32 $0, %dynamic_smem_size;", "=r", [], tl.int32, is_pure=True, pack=1)
    return base + size


@triton.jit
def store_shared(addresses: tl.tensor, values: tl.tensor) -> None:
    _emit("st.shared.f32 [$1], $2;", "r,f,", (addresses, values))


@triton.jit
def load_shared(addresses: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "ld.shared.f32 $0, [$1];"
    return tl.inline_asm_elementwise(code, "=f,r,~{memory}", [addresses], tl.float32, is_pure=False, pack=1)


# Named barriers, cluster barriers and distributed shared memory.


@triton.jit
def named_barrier(operation: tl.constexpr, num_warpgroups: tl.constexpr) -> None:
    """Execute `bar.arrive` or `bar.sync` on barrier 15. Triton numbers its barriers from 0, one for each partition."""
    _emit("bar." + operation + " 15, $1;", "r,", (_to_i32(128 * num_warpgroups),))


@triton.jit
def cluster_arrive() -> None:
    """Arrive on the cluster barrier, which counts every warp of every CTA in the cluster."""
    _emit("barrier.cluster.arrive.relaxed;", "", ())


@triton.jit
def cluster_wait() -> None:
    _emit("barrier.cluster.wait;", "", ())


@triton.jit
def init_transaction_barrier(barrier: tl.tensor, expected_bytes: tl.tensor) -> None:
    """Initialize, from thread 0, a single-use mbarrier that completes when `expected_bytes` have been written."""
    _emit(
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [$1], 1;"
        " @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; fence.mbarrier_init.release.cluster; }",
        "r,r,",
        (barrier, expected_bytes),
    )


@triton.jit
def wait_transaction_barrier(barrier: tl.tensor) -> None:
    """Wait for a barrier from `init_transaction_barrier`, and acquire at cluster scope."""
    _emit(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [$1], 0; @!p bra again; }",
        "r,",
        (barrier,),
    )


@triton.jit
def store_to_leader_cta(addresses: tl.tensor, values: tl.tensor, barrier: tl.tensor) -> None:
    """Store FP32 values to the shared memory of the cluster's CTA 0, and count their bytes on that CTA's `barrier`."""
    _emit(
        "{ .reg .b32 at, counter; mapa.shared::cluster.u32 at, $1, 0; mapa.shared::cluster.u32 counter, $3, 0;"
        " st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [at], $2, [counter]; }",
        "r,f,r,",
        (addresses, values, barrier),
    )


# Pipeline mbarriers.


@triton.constexpr_function
def _generate_barrier_init_ptx(num_stages: int) -> str:
    """Return PTX in which thread 0 initializes all barriers under one branch.

    With one thread or one predicate per barrier, ptxas would fence each initialization, which takes a microsecond.
    """
    inits = " ".join(
        f"mbarrier.init.shared.b64 [$1 + {8 * index}], ${2 + index // num_stages};" for index in range(2 * num_stages)
    )
    return (
        f"{{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.ne.u32 p, t, 0; @p bra done; {inits}"
        " fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; done: }"
    )


@triton.jit
def init_pipeline_barriers(
    address: tl.tensor, num_stages: tl.constexpr, full_arrivals: tl.tensor, empty_arrivals: tl.tensor
) -> None:
    """Initialize `num_stages` full barriers at `address`, followed by `num_stages` empty barriers."""
    _emit(_generate_barrier_init_ptx(num_stages), "r,r,r,", (address, _to_i32(full_arrivals), _to_i32(empty_arrivals)))


@triton.jit
def mbarrier_wait(barrier: tl.tensor, phase: tl.tensor) -> None:
    """Wait until the barrier's phase with the parity `phase` has completed."""
    code: tl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; }"
    _emit(code, "r,r,", (barrier, _to_i32(phase)))


@triton.jit
def mbarrier_arrive_expect_tx(barrier: tl.tensor, expected_bytes: tl.tensor) -> None:
    """Arrive once for the warp, and add `expected_bytes` to the barrier's transaction count."""
    _emit_elected("mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;", "r,r,", (barrier, expected_bytes))


# TMA.


@triton.constexpr_function
def _generate_param_address_ptx(kernel_name: str, index: int) -> str:
    return f"mov.b64 $0, {kernel_name}_param_{index}; cvta.param.u64 $0, $0;"


@triton.jit
def get_param_address(kernel_name: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    """Return the address of the enclosing kernel's PTX parameter `index`. Gluon does not expose a tensor map's."""
    code: tl.constexpr = _generate_param_address_ptx(kernel_name, index)
    return tl.inline_asm_elementwise(code, "=l", [], tl.int64, is_pure=True, pack=1)


@triton.jit
def prefetch_tensormap(tensormap: tl.tensor) -> None:
    _emit("prefetch.tensormap [$1];", "l,", (tensormap,))


@triton.constexpr_function
def _generate_tma_load_ptx(rank: int, multicast: bool) -> str:
    """Return a TMA load. Operands: $1 tensor map, $2 destination, $3 barrier, `rank` coordinates, multicast mask."""
    instruction = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    coordinates = ", ".join(f"${4 + dim}" for dim in range(rank))
    operands = f"[$2], [$1, {{{coordinates}}}], [$3]"
    if multicast:
        return f"{instruction}.multicast::cluster {operands}, ${4 + rank};"
    return f"{instruction} {operands};"


@triton.jit
def tma_load_box(
    tensormap: tl.tensor, coordinates: tl.tuple, destination: tl.tensor, barrier: tl.tensor, multicast_mask: tl.tensor
) -> None:
    """Load one box into the CTAs in `multicast_mask`, or this CTA if it is None. Coordinates are innermost first."""
    rank: tl.constexpr = len(coordinates)
    constraints: tl.constexpr = "l," + "r," * (2 + rank)
    operands = (tensormap, destination, barrier)  # type: tl.tuple
    for dim in tl.static_range(rank):
        operands += (_to_i32(coordinates[dim]),)
    if multicast_mask is None:
        _emit_elected(_generate_tma_load_ptx(rank, multicast=False), constraints, operands)
    else:
        operands += (multicast_mask.to(tl.int16),)
        _emit_elected(_generate_tma_load_ptx(rank, multicast=True), constraints + "h,", operands)


# The 2:4 sparse MMA.


@triton.jit
def pack_half2(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Pack two 16-bit values into one 32-bit register."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.uint32, is_pure=True, pack=1)


@triton.constexpr_function
def _generate_sparse_mma_ptx(acc_count: int, chunk_count: int, half_dtype: tl.dtype) -> str:
    """Return two `wgmma.mma_async.sp` instructions per chunk, and a wait for all of them.

    Operands: `acc_count` accumulator outputs, the same registers as inputs, B's address, and each chunk's registers.
    """

    def format_registers(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"

    ptx_type = "bf16" if half_dtype == tl.bfloat16 else "f16"
    instruction = f"wgmma.mma_async.sp.sync.aligned.m64n{2 * acc_count}k32.f32.{ptx_type}.{ptx_type}"
    acc = format_registers(0, acc_count)
    b_operand = 2 * acc_count
    lines = ["wgmma.fence.sync.aligned;"]
    for chunk in range(chunk_count):
        metadata_operand = b_operand + 1 + chunk * SPARSE_CHUNK_REGISTERS.value
        for selector in range(2):
            # B has 128-byte swizzled rows, in groups of eight. Descriptor addresses are in units of 16 bytes.
            b_offset = chunk * acc_count * 16 + selector * 4
            a = format_registers(metadata_operand + 1 + selector * 4, 4)
            lines.append(f"add.u32 at, ${b_operand}, {b_offset}; mov.b64 b, {{at, 0x40000040}};")
            lines.append(f"{instruction} {acc}, {a}, b, ${metadata_operand}, {selector}, 1, 1, 1, 0;")
    lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
    return "{ .reg .b32 at; .reg .b64 b; " + " ".join(lines) + " }"


@triton.constexpr_function
def _generate_sparse_mma_constraints(acc_count: int, input_count: int) -> str:
    tied_inputs = [str(index) for index in range(acc_count)]
    return ",".join(["=f"] * acc_count + tied_inputs + ["r"] * input_count + ["~{memory}"])


@triton.constexpr_function
def _repeat_fp32_dtype(count: int) -> list[tl.dtype]:
    return [tl.float32] * count


@triton.jit
def sparse_mma(acc: tl.tuple, b_address: tl.tensor, a: tl.tuple, half_dtype: tl.constexpr) -> tl.tuple:
    """Return `acc + A @ B.T` for one warpgroup, synchronously. Each tensor in a tuple is one register per thread.

    Args:
        acc: The FP32 accumulator registers.
        b_address: The shared-memory address of the dense operand B.
        a: 64 rows of the 2:4 sparse operand A, as `SPARSE_CHUNK_REGISTERS` registers per chunk of 64 columns.
        half_dtype: The dtype of A and B: FP16 or BF16.
    """
    code: tl.constexpr = _generate_sparse_mma_ptx(len(acc), len(a) // SPARSE_CHUNK_REGISTERS, half_dtype)
    constraints: tl.constexpr = _generate_sparse_mma_constraints(len(acc), 1 + len(a))
    b_descriptor = (b_address >> 4) & 0x3FFF
    operands = acc + (b_descriptor,) + a
    return tl.inline_asm_elementwise(code, constraints, operands, _repeat_fp32_dtype(len(acc)), is_pure=False, pack=1)
