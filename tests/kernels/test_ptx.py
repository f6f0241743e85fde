"""Check the compiled kernels of each architecture: their instructions, registers, shared memory and parameters."""

import re
import subprocess
from dataclasses import replace
from functools import cache

import pytest
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.linear import build_linear
from distgemm.kernels.gemm.epilogues import Epilogue
from distgemm.kernels.gemm.operands import RowwiseScaledOperands
from distgemm.kernels.gemm.sm90.mainloop import sm90_gemm_kernel
from distgemm.kernels.gemm.sm90.mainloop_dynamic_n import dynamic_n_gemm_kernel
from distgemm.kernels.struct import require_field
from distgemm.kernels.tensor_views import PointerView
from distgemm.runtime.driver import flatten_kernel_params
from distgemm.runtime.inspection import inspect_launch
from distgemm.runtime.target import Target

from .launches import ARCHITECTURES, SM_COUNT, build_launches, make_meta

MMA_INSTRUCTIONS = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
REGISTERS_PER_SM = 2**16
HOPPER_SMEM_BYTES = 228 * 1024
RESERVED_SMEM_BYTES_PER_CTA = 1024

for_all_architectures = pytest.mark.parametrize("arch", ARCHITECTURES)


@cache
def inspect_operation(operation, arch):
    return [inspect_launch(launch, arch) for launch in build_launches(operation, arch)]


def find_kernel(operation, arch, name_suffix, index=0):
    """Return the `KernelInfo` at `index` among those of the operation's kernels whose name ends with `name_suffix`."""
    return [kernel for kernel in inspect_operation(operation, arch) if kernel.name.endswith(name_suffix)][index]


@for_all_architectures
@pytest.mark.parametrize("operation", ["linear", "gather", "fp8 gather", "scatter"])
def test_gemm_uses_tensor_cores_and_asynchronous_loads(operation, arch):
    ptx = find_kernel(operation, arch, "gemm_kernel").ptx
    expected_load = "cp.async.cg.shared" if arch == 80 else "cp.async.bulk.tensor"
    assert MMA_INSTRUCTIONS[arch] in ptx
    assert expected_load in ptx


@for_all_architectures
@pytest.mark.parametrize(
    "operation", ["linear", "decode", "gather", "scatter", "ll scatter", "bulk", "ll gather", "norm", "moe"]
)
def test_kernels_fit_in_registers_and_shared_memory(operation, arch):
    is_triton_3_6 = triton.__version__.startswith("3.6.")
    for kernel in inspect_operation(operation, arch):
        # The MoE all-to-all has a register cap so that it fits on an SM with a GEMM, and Triton 3.9 needs slightly
        # more registers than 3.6.
        may_spill = operation == "moe" and kernel.name == "send_recv_kernel" and not is_triton_3_6
        max_spills = 2 if may_spill else 0
        assert kernel.spills <= max_spills, kernel.name
        assert kernel.shared_bytes <= Target(arch, SM_COUNT).shared_bytes, kernel.name


@pytest.mark.parametrize(
    ("operation", "gemm_index", "comm_index"),
    [
        ("gather", 0, 0),
        ("fp8 gather", 0, 0),
        ("scatter", 0, 0),
        ("transposed gather", 0, 0),
        ("moe", 0, 1),
        ("moe", 1, 2),
        ("gathered moe", 0, 1),
        ("moe backward", 0, 1),
        ("moe backward", 2, 2),
        ("moe backward", 3, 3),
    ],
)
def test_gemm_and_overlapped_communication_fit_on_one_sm(operation, gemm_index, comm_index):
    gemm = find_kernel(operation, 90, "gemm_kernel", gemm_index)
    comm = find_kernel(operation, 90, "send_recv_kernel", comm_index)
    gemm_threads = int(re.findall(r"\.reqntid (\d+)", gemm.ptx)[0])
    assert gemm_threads * gemm.registers + 128 * comm.registers <= REGISTERS_PER_SM
    assert gemm.shared_bytes + comm.shared_bytes + 2 * RESERVED_SMEM_BYTES_PER_CTA <= HOPPER_SMEM_BYTES


@pytest.mark.parametrize(("operation", "gemm_index"), [("gated decode", 0), ("moe", 0), ("moe", 1)])
def test_no_mbarrier_aliases_a_tile_in_shared_memory(operation, gemm_index):
    """Tiles occupy multiples of 1024 bytes, so every mbarrier must lie in the remainder that follows them."""
    gemm = find_kernel(operation, 90, "gemm_kernel", gemm_index)
    offsets = re.findall(r"add\.s32\s+%r\d+, %r\d+, (\d+);[^;]*mbarrier\.init", gemm.ptx)
    assert len(offsets) == gemm.ptx.count("mbarrier.init")
    assert min(map(int, offsets)) >= gemm.shared_bytes // 1024 * 1024


@pytest.mark.parametrize("operation", ["linear", "gather", "fp8 gather", "transposed gather", "scatter"])
def test_dynamic_n_loaders_have_the_parameter_index_of_their_descriptor(operation):
    launch = next(launch for launch in build_launches(operation, 90) if launch.kernel is dynamic_n_gemm_kernel)
    operand = launch.args[0]
    if isinstance(operand, RowwiseScaledOperands):
        operand = operand.dense
    params = list(flatten_kernel_params(launch.arguments))
    for loader in (operand.x, operand.weight, operand.tail):
        assert params[loader.param_index] is loader.descriptor


class MarkerEpilogue(Epilogue):
    """This epilogue emits one recognizable instruction in `prepare`, and one in `store` that reads its result."""

    @triton.jit
    def prepare(self, tile):
        code: tl.constexpr = "mad.lo.s32 $0, $1, 12345, 0;"
        return tl.inline_asm_elementwise(code, "=r,r", [tile.tile_m], tl.int32, is_pure=False, pack=1)

    @triton.jit
    def store(self, acc, tile, prepared):
        code: tl.constexpr = "mad.lo.s32 $0, $1, 54321, 0;"
        tl.inline_asm_elementwise(code, "=r,r", [prepared], tl.int32, is_pure=False, pack=1)


@pytest.mark.parametrize(
    ("operation", "expected_kernel"),
    [("linear", dynamic_n_gemm_kernel), ("gated decode", sm90_gemm_kernel), ("decode", sm90_gemm_kernel)],
    ids=["dynamic_n", "sm90", "sm90_split_k"],
)
def test_hopper_main_loop_passes_the_result_of_prepare_to_store(operation, expected_kernel):
    launch = build_launches(operation, 90)[0]
    assert launch.kernel is expected_kernel
    args = list(launch.args)
    args[launch.kernel.arg_names.index("epilogue")] = MarkerEpilogue()
    ptx = replace(launch, args=tuple(args)).compile(90).asm["ptx"]

    prepared_registers = re.findall(r"mad\.lo\.s32 (%r\d+), \S+, 12345, 0;", ptx)
    stored_registers = re.findall(r"mad\.lo\.s32 %r\d+, (\S+), 54321, 0;", ptx)
    assert prepared_registers
    assert set(stored_registers) == set(prepared_registers)


def test_require_field_rejects_an_unknown_field():
    assert require_field(PointerView, "base") == "base"
    with pytest.raises(AttributeError, match="PointerView has no field 'epilogue_smem'"):
        require_field(PointerView, "epilogue_smem")


@pytest.mark.parametrize("operation", ["linear", "gather", "fp8 gather", "scatter"])
def test_ptxas_does_not_serialize_wgmma(operation, tmp_path):
    """If ptxas cannot track the accumulator registers, it waits after every `wgmma`, and only logs that."""
    source = tmp_path / "gemm.ptx"
    source.write_text(find_kernel(operation, 90, "gemm_kernel").ptx)
    command = [get_ptxas(90).path, "-v", "-arch=sm_90a", source, "-o", tmp_path / "gemm.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "registers" in log
    assert "serialized" not in log


@pytest.mark.parametrize("operation", ["decode", "gated decode", "transposed gather"])
def test_no_wgmma_takes_operand_a_from_registers(operation):
    """Triton before 3.8 may overwrite those registers while the `wgmma` reads them."""
    ptx = find_kernel(operation, 90, "gemm_kernel").ptx
    # Operand A follows the accumulator. It starts with "{" if it is a register list.
    first_characters = re.findall(r"wgmma\.mma_async[^}]*}, *(.)", ptx)
    assert first_characters
    assert "{" not in first_characters


@for_all_architectures
@pytest.mark.parametrize("operation", ["linear", "decode", "fp8 gather", "scatter", "ll gather", "norm"])
def test_launcher_packs_the_parameters_that_the_kernel_declares(operation, arch):
    for launch, kernel in zip(build_launches(operation, arch), inspect_operation(operation, arch), strict=True):
        signature = kernel.ptx.split(".entry")[1].split("{")[0]
        declarations = re.findall(r"\.param (?:\.align \d+ )?\.(\w+)[^,)]*?_param_\d+(\[128\])?", signature)
        for (ptx_type, array_suffix), value in zip(declarations, flatten_kernel_params(launch.arguments), strict=True):
            is_tensormap = bool(array_suffix)
            assert is_tensormap == isinstance(value, TensorDescriptor)
            assert (ptx_type == "f32") == isinstance(value, float)
            assert is_tensormap or ptx_type.endswith("64") or abs(value) < 2**31


def test_new_token_count_reuses_the_compiled_kernels():
    def compile_kernels(token_count):
        x = make_meta(token_count, 3584)
        _, kernel_launches = build_linear(Target(90, SM_COUNT), x, make_meta(8192, 3584), None, GemmOptions())
        return {launch.compile(90) for launch in kernel_launches}

    assert compile_kernels(4224) == compile_kernels(4223) == compile_kernels(8448)
