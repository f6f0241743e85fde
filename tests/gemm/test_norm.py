"""These tests check the fused residual add and RMS norm, and the quantization that is fused with or follows it."""

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal
from distgemm.gemm.adjacent_weights import pack_quantized_rows
from distgemm.gemm.quantize_activations import ActivationQuantizer
from distgemm.ops.norm import add_rms_norm, add_rms_norm_reference
from distgemm.ops.norm_linear import try_norm_linear
from distgemm.runtime.launch import run_builder

from ..marks import on_device

BF16 = torch.bfloat16


@on_device
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("has_residual", "stream_dtype"), [(False, BF16), (True, BF16), (True, torch.float32)])
def test_both_passes_are_as_accurate_as_torch(group, has_residual, stream_dtype, create_graph):
    """An FP32 residual stream with BF16 blocks is what autocast gives."""
    shape = (3, 400, 2000) if group.device.type == "cuda" else (3, 7, 200)

    def draw(seed, dtype, shape=shape):
        return random_normal(*shape, seed=seed, dtype=dtype, device=group.device)

    inputs = [draw(0, BF16), draw(1, stream_dtype, shape[-1:]), draw(2, stream_dtype)][: 2 + has_residual]

    def compute_results(run, widen):
        x, weight, *residual = leaves = [(each.double() if widen else each).clone().requires_grad_() for each in inputs]
        outputs = run(x, residual[0] if residual else None, weight, 1e-5, x.dtype)
        grads = [draw(3 + index, BF16).to(output.dtype) for index, output in enumerate(outputs)]
        return [outputs[0], *torch.autograd.grad(outputs, leaves, grads, create_graph=create_graph)]

    actual = compute_results(add_rms_norm, widen=False)
    torch_results = compute_results(add_rms_norm_reference, widen=False)
    for results in zip(actual, torch_results, compute_results(add_rms_norm_reference, widen=True), strict=True):
        assert_error_within_reference(*(result.detach() for result in results), factor=4)


@on_device
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize("activation", [None, "swiglu"])
@torch.no_grad()
def test_a_norm_with_its_gemm_gives_the_bits_of_separate_calls(group, format, activation):
    x, residual = (random_normal(1, 5, 256, seed=seed, dtype=BF16, device=group.device) for seed in (0, 1))
    residual = residual if activation else None
    norm_weight = random_normal(256, seed=2, dtype=BF16, device=group.device)
    weights = random_normal(128, 256, seed=3, dtype=BF16, device=group.device).split(64)
    if format:
        weights = pack_quantized_rows([dg.quantize(weight, format) for weight in weights])
    actual, actual_sum = try_norm_linear(x, residual, norm_weight, 1e-5, weights, [None, None], activation)
    normalized, expected_sum = add_rms_norm(x, residual, norm_weight, 1e-5, BF16)
    assert_equal(actual_sum, expected_sum)
    expected = dg.linear(normalized, weights, activation=activation)
    assert_equal(torch.cat(list(actual)), torch.cat(list(expected)))


@on_device
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "int8"])
def test_a_column_major_matrix_is_quantized_to_the_same_bits(group, format):
    rows, columns = (1000, 3000) if group.device.type == "cuda" else (70, 150)
    x = random_normal(columns, rows, seed=0, dtype=BF16, device=group.device).mT
    x[3] = 0
    quantizer = ActivationQuantizer(format, "row", columns, BF16)
    actual, expected = (
        quantizer.unpack(run_builder(quantizer.build_quantize, x.device, each)[0]) for each in (x, x.contiguous())
    )
    assert_equal(actual.scales, expected.scales)
    assert_equal(actual.dequantize(torch.float32), expected.dequantize(torch.float32))
