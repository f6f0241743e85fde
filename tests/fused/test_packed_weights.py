"""Packed (mixed-input) weights in the fused operations."""

import pytest

import distgemm as dg
from distgemm.cases.compare import assert_error_within_reference
from distgemm.cases.inputs import make_rank_inputs, random_normal
from distgemm.formats import to_dense
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.dequantize_weight import maybe_dequantize_weight
from distgemm.gemm.quantize_activations import build_quantized_input
from distgemm.runtime.target import Target

from ..gemm.test_mixed_input import quantize_weight
from .meta_inputs import make_meta

# At this size, dequantizing the weight once is faster than a mixed-input GEMM.
LARGE_M = 16384
LARGE_K = 2056


def check_fused_operations(group, format_name, m, k):
    """Compare the three fused operations on two ranks with float64."""
    rank = group.rank
    split_sizes = [m - 2, 2]
    xs = make_rank_inputs(group, m, k, make_tensor=random_normal)
    dense_weights = make_rank_inputs(group, 256, k, seed=1, make_tensor=random_normal)
    weights = [quantize_weight(format_name, weight) for weight in dense_weights]
    operands = xs
    activation_format = weights[0].scheme.activations
    if activation_format:
        scaling = "row" if "int" in activation_format else None
        operands = [dg.quantize(x, activation_format, scaling=scaling) for x in xs]
    partials = [to_dense(x).double() @ to_dense(weight).double().T for x, weight in zip(operands, weights, strict=True)]

    gathered = dg.all_gather_linear(xs[0].split(split_sizes)[rank], weights[0], group, split_sizes)
    assert_error_within_reference(gathered, partials[0].bfloat16(), partials[0], factor=3)

    rounded = sum(partial.bfloat16() for partial in partials)
    exact = sum(partials)
    scattered = dg.linear_reduce_scatter(xs[rank], weights[rank], group, split_sizes)
    assert_error_within_reference(scattered, rounded.split(split_sizes)[rank], exact.split(split_sizes)[rank], factor=3)
    assert_error_within_reference(dg.linear_all_reduce(xs[rank], weights[rank], group), rounded, exact, factor=3)


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize("format_name", ["int4_zeros", "int4:int8", "nvfp4:mxfp8", "sparse24"])
def test_fused_operations_are_accurate_with_packed_weights(group, format_name):
    shapes = [(6, 4104), (600, 4104)] if group.device.type == "cuda" else [(6, 328)]
    for m, k in shapes:
        for path in ("auto", "bulk"):
            with group.using(path):
                check_fused_operations(group, format_name, m, k)


@pytest.mark.ranks(2, modes=("gpus", "sliced", "shared"))
@pytest.mark.parametrize("format_name", ["int4_zeros", "nvfp4:mxfp8", "mxfp6", "fp8:bf16"])
def test_fused_operations_are_accurate_with_a_dequantized_copy(group, format_name):
    check_fused_operations(group, format_name, LARGE_M, LARGE_K)


@pytest.mark.parametrize(
    ("format_name", "m", "options", "dequantizes"),
    [
        ("int4_zeros", LARGE_M, GemmOptions(), True),
        ("int4_zeros", 128, GemmOptions(), False),
        ("int4_zeros", LARGE_M, GemmOptions(batch_invariant=True), False),
        ("int4:int8", LARGE_M, GemmOptions(), False),
    ],
)
def test_weight_is_dequantized_only_for_many_16_bit_rows(format_name, m, options, dequantizes):
    target = Target(90, 64)
    weight = quantize_weight(format_name, make_meta(256, LARGE_K))
    operand, _ = build_quantized_input(target, make_meta(m, LARGE_K), weight)
    gemm_weight, launches = maybe_dequantize_weight(target, operand, weight, options)
    assert (gemm_weight is not weight) == bool(launches) == dequantizes
