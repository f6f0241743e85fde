"""Each patch of Triton takes effect."""

import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from distgemm.compat import triton_api
from distgemm.compat.triton_api import tma_load
from distgemm.kernels.comm import signal_pad

interpreted = pytest.mark.ranks(1, modes=("cpu",), interpret=True)


@interpreted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_interpreter_rounds_as_torch_does(group, dtype):
    @triton.jit
    def cast_kernel(source, output):
        offsets = tl.arange(0, 1024)
        tl.store(output + offsets, tl.load(source + offsets).to(output.dtype.element_ty))

    source = torch.linspace(-4, 4, 1024)
    output = torch.empty(1024, dtype=dtype)
    cast_kernel[(1,)](source, output)
    assert output.float().equal(source.to(dtype).float())


@interpreted
def test_the_interpreter_multiplies_bfloat16(group):
    @triton.jit
    def square_kernel(source, output):
        offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        matrix = tl.load(source + offsets)
        tl.store(output + offsets, tl.dot(matrix, matrix))

    source = (torch.arange(256).view(16, 16) % 5 - 2).bfloat16()
    output = torch.empty(16, 16)
    square_kernel[(1,)](source, output)
    assert output.equal(source.float() @ source.float())


@interpreted
def test_an_interpreted_comparison_gives_int1(group):
    import numpy as np
    from triton.runtime import interpreter

    values = interpreter.TensorHandle(np.arange(4, dtype=np.int32), tl.int32)
    assert interpreter.interpreter_builder.binary_op(values, values, np.less).dtype == tl.int1


@interpreted
def test_the_interpreter_prepares_a_device_function_once(group):
    from triton.runtime import interpreter

    @triton.jit
    def get_one():
        return 1

    with mock.patch.object(interpreter, "_patch_lang") as patch_language:
        assert [get_one(), get_one()] == [1, 1]
    assert patch_language.call_count == 1


@interpreted
def test_the_interpreter_adds_integers_once(group):
    from triton.runtime import interpreter

    @triton.jit
    def add_kernel(values):
        tl.store(values, tl.load(values) + tl.load(values))

    builder = interpreter.interpreter_builder
    with mock.patch.object(builder, "create_add", wraps=builder.create_add) as create_add:
        add_kernel[(1,)](torch.ones(1, dtype=torch.int32))
    assert create_add.call_count == 1


@interpreted
def test_the_interpreter_builds_each_type_once(group):
    assert tl.block_type(tl.int32, [8, 2]).name is tl.block_type(tl.int32, [8, 2]).name


def test_a_program_exits_without_a_leak_report():
    process = subprocess.run([sys.executable, "-c", "import distgemm"], capture_output=True, text=True, check=True)
    assert "leaked" not in process.stderr


def test_the_package_imports_without_the_names_that_gluon_has_replaced(monkeypatch):
    replacements = [
        (tma, "async_copy_global_to_shared", "async_load"),
        (tma, "async_copy_shared_to_global", "async_store"),
        (async_copy, "async_copy_global_to_shared", "async_load"),
    ]
    for module, old_name, new_name in replacements:
        if hasattr(module, new_name):
            monkeypatch.delattr(module, old_name, raising=False)
    assert runpy.run_path(triton_api.__file__)["tma_load"] is tma_load


@pytest.mark.skipif(triton_api.INTERPRETED, reason="the interpreter hashes nothing")
def test_a_kernels_hash_does_not_depend_on_what_was_hashed_before():
    def compute_last_hash(*functions):
        for function in (signal_pad.send_handshake, signal_pad.get_handshake_address):
            function.hash, function.used_global_vals = None, {}
        return [function.cache_key for function in functions][-1]

    expected = compute_last_hash(signal_pad.send_handshake)
    assert expected == compute_last_hash(signal_pad.get_handshake_address, signal_pad.send_handshake)
