"""These tests cover `dg.linear` and `dg.matmul` on one device."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.gemm.builder import GemmBuilder, GemmOptions
from distgemm.gemm.linear import build_linear
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, PLAIN_ACTIVATIONS
from distgemm.runtime.launch import run_builder
from distgemm.spawn.cuda_graph import Graph

from ..marks import on_device, on_gpu
from .exact_checks import apply_reglu, multiply_in_fp64

# Each function returns the same values in another memory layout. NaN padding exposes out-of-bounds reads.
LAYOUTS = {
    "contiguous": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "offset": lambda matrix: F.pad(matrix, (1, 0), value=torch.nan)[:, 1:],
    "padded": lambda matrix: F.pad(matrix, (0, 8 + -matrix.shape[1] % 8), value=torch.nan)[:, : matrix.shape[1]],
    "column_stride_2": lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2],
}
ACTIVATION_FUNCTIONS = {
    "relu": F.relu,
    "reglu": F.relu,
    "silu": F.silu,
    "swiglu": F.silu,
    "gelu": F.gelu,
    "geglu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "geglu_tanh": partial(F.gelu, approximate="tanh"),
}


@on_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(130, 264, 192), (5, 466, 511), (1, 1, 1), (0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_unaligned_and_empty_shapes_are_exact_on_integers(group, dtype, shape):
    m, n, k = shape
    x = random_ternary(m, k, seed=0, dtype=dtype, device=group.device)
    weight = random_ternary(n, k, seed=1, dtype=dtype, device=group.device)
    bias = random_ternary(n, seed=2, dtype=dtype, device=group.device)
    assert_equal(dg.linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))


@on_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_operands_are_exact(group, layout):
    x = random_ternary(136, 511, seed=0, device=group.device)
    weight = random_ternary(72, 511, seed=1, device=group.device)
    apply_layout = LAYOUTS[layout]
    assert_equal(dg.linear(apply_layout(x), apply_layout(weight)), multiply_in_fp64(x, weight))


@pytest.mark.ranks(1, modes=("cpu",), interpret=True)
def test_any_shape_and_layout_is_exact(group):
    sizes = st.integers(1, 200)
    layouts = st.sampled_from(list(LAYOUTS.values()))

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(sizes, sizes, sizes, layouts, layouts)
    def check_linear(m, n, k, apply_x_layout, apply_weight_layout):
        x = random_ternary(m, k, seed=m)
        weight = random_ternary(n, k, seed=n)
        assert_equal(dg.linear(apply_x_layout(x), apply_weight_layout(weight)), multiply_in_fp64(x, weight))

    check_linear()


@on_device
def test_nothing_is_written_outside_an_output_view(group):
    x = random_ternary(130, 64, seed=0, device=group.device)
    weight = random_ternary(466, 64, seed=1, device=group.device)
    expected = F.pad(multiply_in_fp64(x, weight), (0, 46, 0, 10), value=torch.nan)

    def build_into_output(target, x, weight, out):
        return [], GemmBuilder(target, x, weight, None, GemmOptions()).build_launches(out)

    def write_with_matmul(out):
        dg.matmul(x, weight.T, out=out)

    def write_with_builder(out):
        run_builder(build_into_output, group.device, x, weight, out)

    for write_output in (write_with_matmul, write_with_builder):
        buffer = torch.full((140, 512), torch.nan, dtype=x.dtype, device=group.device)
        write_output(buffer[:130, :466])
        assert_equal(buffer, expected)


@on_device
@pytest.mark.parametrize("stride_offset", [64, 63])
def test_offsets_above_32_bits_do_not_overflow(group, stride_offset):
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=group.device)
    x = storage.as_strided((3, 64), (2**30 + stride_offset, 1))
    x.copy_(random_ternary(3, 64, seed=0))
    weight = random_ternary(16, 64, seed=1, device=group.device)
    assert_equal(dg.linear(x, weight), x.double() @ weight.double().T)
    assert_equal(dg.linear(weight, x), weight.double() @ x.double().T)


@on_device
# The tests of the MoE layers cover clamped_swiglu.
@pytest.mark.parametrize("activation", sorted({*PLAIN_ACTIVATIONS, *GLU_ACTIVATIONS} - {"clamped_swiglu"}))
def test_activations_and_their_gradients_match_torch(group, activation):
    activate = ACTIVATION_FUNCTIONS[activation]

    def linear_reference(x, weight, bias):
        preactivation = F.linear(x, weight, bias)
        if "glu" not in activation:
            return activate(preactivation)
        gate, up = preactivation.chunk(2, dim=-1)
        return activate(gate) * up

    def run_forward_and_backward(function, dtype):
        shapes = [(2, 40, 96), (144, 96), (144,)]
        inputs = [random_normal(*shape, seed=len(shape)) / 4 for shape in shapes]
        inputs = [tensor.to(group.device, dtype).requires_grad_() for tensor in inputs]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, random_normal(*out.shape, seed=9).to(out))

    actual = run_forward_and_backward(partial(dg.linear, activation=activation), torch.bfloat16)
    reference = run_forward_and_backward(linear_reference, torch.bfloat16)
    exact = run_forward_and_backward(linear_reference, torch.float64)
    for tensors in zip(actual, reference, exact, strict=True):
        assert_error_within_reference(*tensors)


@on_device
def test_fp32_does_not_use_tf32_by_default(group):
    x = random_normal(96, 256, seed=0, dtype=torch.float32, device=group.device)
    weight = random_normal(96, 256, seed=1, dtype=torch.float32, device=group.device)
    assert_error_within_reference(dg.linear(x, weight), x @ weight.T, multiply_in_fp64(x, weight), factor=4)


@on_gpu
def test_fp32_uses_tf32_when_torch_allows_it(group):
    x = random_normal(96, 256, seed=0, dtype=torch.float32, device=group.device)
    weight = random_normal(96, 256, seed=1, dtype=torch.float32, device=group.device)
    torch.set_float32_matmul_precision("high")
    try:
        max_error = (dg.linear(x, weight) - multiply_in_fp64(x, weight)).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-3 < max_error < 0.2


@on_device
@pytest.mark.parametrize(
    "shapes",
    [
        [(24,), (24,)],
        [(24,), (24, 8)],
        [(5, 24), (24,)],
        [(24,), (3, 24, 8)],
        [(2, 5, 24), (24, 8)],
        [(70, 24), (3, 24, 8)],
        [(2, 1, 70, 24), (3, 24, 72)],
        [(0, 5, 24), (0, 24, 8)],
    ],
    ids=str,
)
def test_matmul_and_its_gradients_broadcast_like_torch(group, shapes):
    def run_forward_and_backward(function, dtype):
        inputs = [
            random_ternary(*shape, seed=seed, dtype=dtype, device=group.device).requires_grad_()
            for seed, shape in enumerate(shapes)
        ]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, random_ternary(*out.shape, seed=2).to(out))

    actual = run_forward_and_backward(dg.matmul, torch.float16)
    expected = run_forward_and_backward(torch.matmul, torch.float64)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_equal(actual_tensor, expected_tensor)


@on_device
@pytest.mark.parametrize("scaling", ["tensor", "row", "group", "block"])
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "int8"])
@pytest.mark.parametrize("row_count", [3, 140])
def test_8bit_gemm_matches_the_dequantized_reference(group, row_count, format, scaling):
    if group.device.type != "cuda":
        row_count = min(row_count, 35)  # the interpreter quantizes one row at a time
    x = random_normal(row_count, 328, seed=0, device=group.device)
    dense_weight = random_normal(400, 328, seed=1, device=group.device)
    row_magnitudes = torch.linspace(0.1, 1, 400).to(dense_weight)[:, None]
    weight = dg.quantize(dense_weight * row_magnitudes, format, scaling=scaling)
    quantized_x = dg.quantize(x, format, scaling="group" if weight.scheme.group else "row")
    preactivation = quantized_x.dequantize(torch.float32).double() @ weight.dequantize(torch.float32).double().T
    expected = apply_reglu(preactivation)
    out = dg.linear(x, weight, activation="reglu")
    assert_error_within_reference(out, expected.to(x.dtype), expected)
    assert_equal(dg.linear(quantized_x, weight, activation="reglu"), out)


@on_device
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2"])
def test_fp8_weights_are_dequantized_on_ampere(group, format):
    def build_for_ampere(target, *args):
        return build_linear(target._replace(arch=80), *args)

    x = random_normal(70, 72, seed=0, device=group.device)
    weight = dg.quantize(random_normal(40, 72, seed=1, device=group.device), format)
    out, _ = run_builder(build_for_ampere, group.device, x, weight, None, GemmOptions())
    expected = x.double() @ weight.dequantize(torch.float64).T
    assert_error_within_reference(out, expected.to(x.dtype), expected)


@on_gpu
@pytest.mark.parametrize("row_count", [16, 2048])
def test_fp8_accumulation_over_a_large_k_keeps_fp32_accuracy(group, row_count):
    def make_positive_fp8_matrix(rows):
        return dg.quantize(random_normal(rows, 16384, seed=rows, dtype=torch.float32, device=group.device).abs(), "fp8")

    x = make_positive_fp8_matrix(row_count)
    weight = make_positive_fp8_matrix(2304)
    expected = x.dequantize().double() @ weight.dequantize().double().T
    relative_errors = (dg.linear(x, weight) - expected) / expected
    assert relative_errors.abs().max() < 2**-10


@on_device
@pytest.mark.parametrize("format", [None, "fp8"])
def test_batch_invariant_row_does_not_depend_on_the_other_rows(group, format):
    m, k = (4096, 4096) if group.device.type == "cuda" else (140, 1024)
    x = random_normal(m, k, seed=0, device=group.device)
    weight = random_normal(256, k, seed=1, device=group.device)
    if format:
        weight = dg.quantize(weight, format)
    dg.set_batch_invariant(True)
    try:
        assert_equal(dg.linear(x[133:134], weight), dg.linear(x, weight)[133:134])
    finally:
        dg.set_batch_invariant(False)


@on_gpu
@pytest.mark.parametrize("format", [None, "int4", "int8"])
def test_first_call_can_be_captured_in_a_cuda_graph(group, format):
    x = random_ternary(7, 8200, seed=0, device=group.device)
    dense_weight = random_ternary(88, 8200, seed=1, device=group.device)
    weight = dg.quantize(dense_weight, format) if format else dense_weight
    graph = Graph(lambda: dg.linear(x, weight, activation="relu"), group)
    for seed in (2, 3):
        x.copy_(random_ternary(*x.shape, seed=seed))
        expected = dg.linear(x, weight, activation="relu") if format else multiply_in_fp64(x, weight).relu()
        assert_equal(graph.replay(), expected)


@on_device
def test_launch_plan_for_aliased_operands_also_serves_distinct_ones(group):
    a = random_ternary(64, 64, seed=0, device=group.device)
    b = random_ternary(64, 64, seed=1, device=group.device)
    assert_equal(dg.linear(a, a), multiply_in_fp64(a, a))
    assert_equal(dg.linear(a, b), multiply_in_fp64(a, b))


@on_device
def test_autocast_sets_the_output_dtype_and_keeps_the_gradient_dtype(group):
    x = random_ternary(8, 32, seed=0, dtype=torch.float32, device=group.device).requires_grad_()
    weight = random_ternary(8, 32, seed=1, dtype=torch.float32, device=group.device).requires_grad_()
    with torch.autocast(group.device.type, torch.bfloat16):
        out = dg.linear(x, weight)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert weight.grad.dtype == torch.float32
    assert_equal(weight.grad, x.sum(0).expand(8, -1))


@pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret="both")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dg.linear(x, x[:, :4]), r"x is \[3, 8\], so weight must be \[out, 8\], not \[3, 4\]"),
        (lambda x: dg.linear(x, x, x[0]), r"bias must be \[3\], not \[8\]"),
        (lambda x: dg.linear(x, x.half()), "x is torch.float32 but weight is torch.float16"),
        (lambda x: dg.linear(x, x, activation="swish"), "unknown activation 'swish'"),
        (lambda x: dg.linear(x, x, activation="swiglu"), "weight has 3 rows"),
        (lambda x: dg.linear(dg.quantize(x, "int8"), dg.quantize(x, "fp8")), "x must be a matrix in fp8 or fp8_e5m2"),
        (lambda x: dg.matmul(x, x), r"cannot multiply \[3, 8\] by \[3, 8\]"),
    ],
)
def test_invalid_arguments_are_rejected(group, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 8, device=group.device))
