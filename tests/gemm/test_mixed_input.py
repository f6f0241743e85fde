"""These tests cover weights that the main loop dequantizes, and weights whose scales a block-scaled MMA applies."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.cases.operands import fill_with_integers, get_format_preset, make_operands
from distgemm.formats import FORMATS, to_dense
from distgemm.formats.schemes import make_scheme
from distgemm.gemm.builder import GemmOptions, make_problem
from distgemm.gemm.dequantize_weight import dequantize_weight
from distgemm.gemm.heuristics.select import select_config
from distgemm.gemm.heuristics.tiles import get_tile_configs
from distgemm.runtime.target import Target

from ..marks import on_device, on_gpu
from .exact_checks import apply_reglu, multiply_in_fp64, run_linear_for_target, skip_unless_hopper

# A preset is the weight's format and, after a colon, the format of x.
WEIGHT_ONLY_PRESETS = [
    "int4",
    "int4_row",
    "int4_g32",
    "mxfp8",
    "mxfp6",
    "mxfp4",
    "nvfp4",
    "sparse24",
    "int8:bf16",
    "fp8_block:bf16",
]
W4A8_PRESETS = ["int4:int8", "int4_zeros:fp8", "int4_g32:int8", "int4_row:int4"]
BLOCK_SCALED_MMA_PRESETS = ["mxfp4:mxfp8", "mxfp8:mxfp4", "mxfp4:mxfp4", "nvfp4:nvfp4"]
MX_PRESETS = [*BLOCK_SCALED_MMA_PRESETS, "mxfp6:mxfp6_e3m2", "nvfp4:mxfp8_e5m2"]


def quantize_weight(preset_name, weight):
    preset = get_format_preset(preset_name)
    return dg.quantize(weight, preset.weight_format, **preset.quantize_options)


def make_integer_operands(preset_name, m, n, k, device, arch=90):
    """Return operands with small integer values. They start from random data, so sparsity patterns are random."""
    x = random_normal(m, k, seed=0, device=device)
    weight = random_normal(n, k, seed=1, device=device)
    x, weight = make_operands(preset_name, x, weight, arch)
    return fill_with_integers(x), fill_with_integers(weight)


@cache
def make_meta_operands(preset_name):
    matrix = torch.empty(256, 256, device="meta")
    return make_operands(preset_name, matrix, matrix, 90)


@on_device
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "sparse24"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_code_is_dequantized_exactly_in_every_column(group, format, dtype):
    element_type = FORMATS[format].element_type
    codes = ((torch.arange(256)[:, None] + torch.arange(64)) % 2**element_type.bits).byte()
    codes[~element_type.decode(codes).isfinite()] = 0
    scale_source = dg.quantize(random_normal(256, 64, seed=0, dtype=dtype) / 2**12, format)
    scheme = make_scheme(format, activations=None)
    weight = dg.QuantizedTensor.from_codes(
        codes, scheme, dtype, scales=scale_source.scales, row_scales=scale_source.row_scales
    ).to(group.device)
    identity = torch.eye(64, dtype=dtype, device=group.device)
    assert_equal(dg.linear(identity, weight).T, weight.dequantize())
    assert_equal(dequantize_weight(weight, dtype), weight.dequantize())


@on_device
@pytest.mark.parametrize("preset_name", WEIGHT_ONLY_PRESETS + W4A8_PRESETS)
@pytest.mark.parametrize("arch", [80, 90])
def test_every_tile_is_exact(group, preset_name, arch):
    is_gpu = group.device.type == "cuda"
    if is_gpu and arch == 90:
        skip_unless_hopper(group.device)
    n, k = (800, 1192) if is_gpu else (96, 328)
    small_target = Target(arch, 3)  # with 3 SMs, each CTA computes several tiles
    x, weight = make_integer_operands(preset_name, 16, n, k, group.device, arch)
    configs = get_tile_configs(make_problem(small_target, x, weight, GemmOptions("reglu")), small_target)
    if not is_gpu:
        configs = configs[:1]  # the interpreter has only the generic main loop, whose tiles differ little
    elif arch != 90:
        configs = configs[1:2]  # Ampere's small-M tile could race when it is compiled for Hopper
    bias = random_ternary(n, seed=0, device=group.device)
    full_tiles_m = 2 if is_gpu else 1

    for index, config in enumerate(configs):
        x, weight = make_integer_operands(preset_name, full_tiles_m * config.block_m + 3, n, k, group.device, arch)
        # The four combinations rotate, so that each tile meets all of them across the presets.
        is_gated, splits_k = divmod((index + len(preset_name) + arch // 10) % 4, 2)
        target = small_target
        if splits_k:
            target = Target(arch, 1000)
            supports_cluster_k = config.warp_specialized and config.block_n == 64 and config.block_m <= 64
            uses_cluster_k = supports_cluster_k and (config.warpgroups_k > 1 or len(preset_name) % 2)
            config = replace(config, cluster_k=3) if uses_cluster_k else replace(config, split_k=2)
        options = GemmOptions("reglu" if is_gated else None, config=config)
        out, _ = run_linear_for_target(target, x, weight, bias, options)
        preactivation = multiply_in_fp64(x, weight) + bias
        assert_equal(out, apply_reglu(preactivation).float() if is_gated else preactivation)


@on_device
@pytest.mark.parametrize("preset_name", ["int4", "sparse24", *W4A8_PRESETS, *MX_PRESETS])
def test_output_and_input_gradient_match_the_dequantized_reference(group, preset_name):
    x = random_normal(7, 200, seed=0, device=group.device)
    dense_weight = random_normal(74, 200, seed=1, device=group.device)
    row_magnitudes = torch.linspace(0.1, 1, 74).to(dense_weight)[:, None]
    weight = quantize_weight(preset_name, dense_weight * row_magnitudes)
    x_operand = x
    if weight.scheme.activations:
        x_operand = dg.quantize(x, weight.scheme.activations, scaling="row" if weight.format == "int4" else None)

    out = dg.linear(x.requires_grad_(), weight)
    reference = F.linear(to_dense(x_operand, x.dtype), weight.dequantize())
    assert_error_within_reference(out, reference, multiply_in_fp64(x_operand, weight))
    assert_equal(dg.linear(x_operand, weight), out)

    grad = random_normal(7, 74, seed=2, device=group.device)
    out.backward(grad)
    assert_error_within_reference(x.grad, grad @ weight.dequantize(), grad.double() @ to_dense(weight).double())


@on_device
@pytest.mark.parametrize(
    "preset_name", ["int4_zeros", "mxfp4", "nvfp4", "mxfp8", "sparse24", "int4:fp8", "nvfp4:nvfp4"]
)
def test_zeros_and_outliers_stay_finite_and_nan_propagates(group, preset_name):
    x = random_normal(4, 128, seed=0, device=group.device)
    x[0] = 0
    x[1, 7] = 1e6
    x[2, 9] = torch.nan
    weight = random_normal(16, 128, seed=1, device=group.device)
    weight[0] = 0
    weight[1, 3] = 1e6
    weight[2, 5] = torch.nan
    is_finite = dg.linear(x, quantize_weight(preset_name, weight)).isfinite()
    has_finite_weights = torch.arange(16, device=group.device) != 2
    assert is_finite[[0, 1, 3]].eq(has_finite_weights).all()
    assert not is_finite[2, 1:].all()


@on_device
@pytest.mark.parametrize("preset_name", BLOCK_SCALED_MMA_PRESETS)
def test_blackwell_block_scaled_configs_match_the_reference(group, preset_name):
    """Other GPUs compute the same `tl.dot_scaled` through BF16, and the interpreter computes it in torch."""
    if group.device.type == "cuda" and preset_name.startswith("nvfp4") and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("Triton 3.6 compiles NVFP4's MMA only for Blackwell")
    x = random_normal(5, 328, seed=0, device=group.device)
    weight = quantize_weight(preset_name, random_normal(136, 328, seed=1, device=group.device))
    out, _ = run_linear_for_target(Target(100, 4), x, weight, None, GemmOptions())
    expected = multiply_in_fp64(dg.quantize(x, weight.scheme.activations), weight)
    assert_error_within_reference(out, expected.to(x.dtype), expected)


@on_device
@pytest.mark.parametrize("preset_name", ["int4", "int4:int8"])
def test_batch_invariant_row_does_not_depend_on_the_other_rows(group, preset_name):
    m, k = (4096, 4096) if group.device.type == "cuda" else (6, 512)
    x = random_normal(m, k, seed=0, device=group.device)
    weight = quantize_weight(preset_name, random_normal(64, k, seed=1, device=group.device))
    dg.set_batch_invariant(True)
    try:
        assert_equal(dg.linear(x[3:4], weight), dg.linear(x, weight)[3:4])
    finally:
        dg.set_batch_invariant(False)


@on_gpu
@pytest.mark.parametrize("preset_name", ["int4", "mxfp4", "nvfp4", "sparse24", "int4:int8", "int4_zeros:fp8"])
@pytest.mark.parametrize(("m", "n"), [(9, 1280), (60, 5120), (2000, 4096)])
def test_a_thousand_runs_are_all_exact(group, preset_name, m, n):
    x, weight = make_integer_operands(preset_name, m, n, 4096, group.device)
    expected = multiply_in_fp64(x, weight).to(x.dtype)
    mismatch_count = sum((dg.linear(x, weight) != expected).sum() for _ in range(1000))
    assert mismatch_count == 0


@given(
    m=st.integers(1, 2**15),
    n=st.integers(1, 2**17),
    k=st.integers(1, 2**15),
    preset_name=st.sampled_from(WEIGHT_ONLY_PRESETS + W4A8_PRESETS),
    sms=st.sampled_from([1, 16, 132]),
    overlaps_comm=st.booleans(),
    grouped=st.booleans(),
)
def test_any_mixed_input_problem_gets_a_valid_gluon_config(m, n, k, preset_name, sms, overlaps_comm, grouped):
    target = Target(90, sms)
    x, weight = make_meta_operands(preset_name)
    problem = make_problem(target, x, weight, GemmOptions())
    problem = problem._replace(m=m, n=n, k=k, overlaps_comm=overlaps_comm, grouped=grouped)
    config = select_config(problem, target)
    assert config.warp_specialized
    assert config.split_k * config.cluster_k <= max(k // config.block_k, 1)
    assert problem.is_standalone_dense or config.warpgroups_k == config.cluster_k == 1


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_k_that_could_overflow_int32_is_rejected_wherever_x_is_quantized(format):
    ones = torch.ones(1, 2**17)
    weight = dg.quantize(ones, format, scaling="row", activations=None)
    with pytest.raises(ValueError, match="could overflow"):
        dg.linear(dg.quantize(ones, "int8"), weight)
    with pytest.raises(ValueError, match="could overflow"):
        dg.linear(ones, weight.with_activations("int8"))
