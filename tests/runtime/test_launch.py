"""Launch plans pass the right parameters to the CUDA driver, which is mocked."""

import ctypes
import re
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu

from distgemm.compat.triton_api import INTERPRETED
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.linear import build_linear
from distgemm.runtime import driver, launch
from distgemm.runtime.target import Target

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter calls no driver")


@pytest.fixture
def launched_params(mock_gpu_group, monkeypatch):
    """Return a list that receives the address of each launch's parameter array."""
    success = cu.CUresult.CUDA_SUCCESS
    param_arrays = []

    def encode_tensor_map(dtype, rank, address, *_):
        tensor_map = (ctypes.c_uint64 * 16)(address)
        return success, SimpleNamespace(getPtr=lambda: ctypes.addressof(tensor_map))

    def replace_address(tensor_map, address):
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return (success,)

    def launch_kernel(config, function, param_array, extra):
        param_arrays.append(param_array)
        return (success,)

    for name in ("cuCtxGetCurrent", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"):
        monkeypatch.setattr(cu, name, lambda *_: (success, 1))
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (success, 13000))
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", encode_tensor_map)
    monkeypatch.setattr(cu, "cuTensorMapReplaceAddress", replace_address)
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch_kernel)
    monkeypatch.setattr(launch, "empty_strided_cuda", lambda shape, strides, dtype: torch.empty(shape, dtype=dtype))
    yield param_arrays
    driver._load_kernel.cache_clear()


def test_each_call_passes_the_addresses_of_its_own_tensors(launched_params):
    run_builder = launch.LaunchPlanCache().run
    calls = [[torch.empty(shape, dtype=torch.bfloat16) for shape in ((64, 64), (128, 64), (128,))] for _ in range(2)]
    _, (gemm,) = build_linear(Target(90, 132), *map(launch.to_meta, calls[0]), GemmOptions())
    param_count = len(re.findall(r"^\s*\.param ", gemm.compile(90).asm["ptx"], re.MULTILINE))
    assert param_count == len(list(driver.flatten_kernel_params(gemm.arguments)))

    previous_addresses = set()
    for inputs in calls:
        output, _ = run_builder(build_linear, torch.device("cpu"), *inputs, GemmOptions())
        slots = (ctypes.c_uint64 * param_count).from_address(launched_params[-1])
        first_words = {ctypes.c_uint64.from_address(slot).value for slot in slots}
        assert {tensor.data_ptr() for tensor in (*inputs, output)} <= first_words
        assert not previous_addresses & first_words
        previous_addresses = {tensor.data_ptr() for tensor in inputs}
    assert len(launched_params) == 2


def test_a_negative_view_is_resolved_even_after_its_shape_is_cached(mock_gpu_group, monkeypatch):
    monkeypatch.setattr(launch.plan_factory, "make", lambda *_: lambda tensors, _: tensors)
    run_builder = launch.LaunchPlanCache().run
    x = torch.ones(2)
    for argument in (x, torch._neg_view(x), torch._neg_view(x)):
        (launched,) = run_builder(None, x.device, argument)
        assert not launched.is_neg()
        assert launched.equal(argument)
