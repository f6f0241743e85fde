"""Quantization rounds correctly, and slicing, concatenation and serialization keep every value."""

import copy
import json

import ml_dtypes
import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal
from distgemm.formats import FORMATS, cat, dtypes, from_state_dict, stack, take_rows, to_dense, to_state_dict
from distgemm.formats.quantized import broadcast_scales
from distgemm.formats.schemes import IDENTITY, INTERLEAVE_16, INTERLEAVE_32, INTERLEAVE_BYTE_MMA, MX_FORMATS
from distgemm.gemm.quantize_activations import ActivationQuantizer
from distgemm.runtime.launch import run_builder

REFERENCE_DTYPES = {
    dtypes.E4M3: ml_dtypes.float8_e4m3fn,
    dtypes.E5M2: ml_dtypes.float8_e5m2,
    dtypes.E2M3: ml_dtypes.float6_e2m3fn,
    dtypes.E3M2: ml_dtypes.float6_e3m2fn,
    dtypes.E2M1: ml_dtypes.float4_e2m1fn,
}
# Each case is a format and the options of `quantize`.
FORMAT_CASES = [(format, {"scaling": scaling}) for format, spec in FORMATS.items() for scaling in spec.scalings]
FORMAT_CASES += [("int4", {"group_size": size, "zero_points": True}) for size in (32, 64, 128)]
format_cases = st.sampled_from(FORMAT_CASES)
limit_examples = settings(max_examples=40)


def quantize_random(case, *shape, seed=0):
    format, options = case
    return dg.quantize(random_normal(*shape, seed=seed), format, **options)


@pytest.mark.parametrize("element_type", REFERENCE_DTYPES, ids=lambda element_type: element_type.name)
def test_every_code_and_tie_matches_ml_dtypes(element_type):
    reference_dtype = REFERENCE_DTYPES[element_type]
    codes = numpy.arange(2**element_type.bits, dtype=numpy.uint8)
    values = codes.view(reference_dtype).astype(numpy.float32)
    assert_equal(element_type.decode(torch.from_numpy(codes)), torch.from_numpy(values))

    values = numpy.sort(values[numpy.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    inputs = numpy.concatenate([values, ties, numpy.nextafter(ties, numpy.inf), numpy.nextafter(ties, -numpy.inf)])
    expected_codes = inputs.astype(reference_dtype).view("uint8")
    assert element_type.encode(torch.from_numpy(inputs)).tolist() == expected_codes.tolist()


def test_int4_matches_ml_dtypes_and_rounds_ties_to_even():
    codes = numpy.arange(16, dtype=numpy.uint8)
    assert dtypes.INT4.decode(torch.from_numpy(codes)).tolist() == (codes ^ 8).view(ml_dtypes.int4).tolist()
    assert dtypes.INT4.encode(torch.tensor([-2.5, -1.5, 0.5, 1.5])).tolist() == [6, 6, 8, 10]


def test_e8m0_matches_ml_dtypes_and_rounds_up():
    codes = numpy.arange(256, dtype=numpy.uint8)
    powers = torch.from_numpy(codes.view(ml_dtypes.float8_e8m0fnu).astype(numpy.float32))
    assert_equal(dtypes.decode_scales(torch.from_numpy(codes)), powers)
    assert dtypes.round_up_to_e8m0(powers)[1:].tolist() == codes[1:].tolist()
    assert dtypes.round_up_to_e8m0(powers * 1.001)[1:-1].tolist() == codes[2:].tolist()


@limit_examples
@given(st.integers(1, 300), st.integers(1, 300), format_cases.filter(lambda case: case[0] != "sparse24"))
def test_the_error_is_within_half_a_step(rows, columns, case):
    format, options = case
    weight = random_normal(rows, columns, seed=rows, dtype=torch.float32) * torch.logspace(-3, 3, rows)[:, None]
    quantized = dg.quantize(weight, format, **options)
    element_type = quantized.scheme.element_type
    scales = broadcast_scales(dtypes.decode_scales(quantized.scales), quantized.shape, quantized.scheme)
    if quantized.row_scales is not None:
        scales = scales * quantized.row_scales
    step = scales
    if element_type.exponent_bits:
        subnormal_step = scales * 2 ** (1 - element_type.bias - element_type.mantissa_bits)
        step = torch.maximum(weight.abs() / 2**element_type.mantissa_bits, subnormal_step)
    error = quantized.dequantize() - weight
    assert (error.abs() <= 0.501 * step).all()
    assert error.norm() < 0.35 * weight.norm()


def test_pruning_keeps_the_two_largest_of_four():
    weight = torch.tensor([[1.0, -4, 3, 2, 0, 0, 0, 5, 7, 8]])
    assert dg.quantize(weight, "sparse24").dequantize().tolist() == [[0, -4, 3, 0, 0, 0, 0, 5, 7, 8]]


@pytest.mark.parametrize(
    ("format", "bits_per_value"),
    [("int4", 4.125), ("mxfp8", 8.25), ("mxfp6", 6.25), ("mxfp4", 4.25), ("nvfp4", 4.5), ("sparse24", 9)],
)
def test_the_storage_size_matches_the_documented_bits_per_value(format, bits_per_value):
    quantized = dg.quantize(torch.empty(2880, 2880, dtype=torch.bfloat16, device="meta"), format)
    storage_bytes = sum(component.untyped_storage().nbytes() for component in quantized.components.values())
    expected_bytes = quantized.numel() * bits_per_value / 8
    assert 1 <= storage_bytes / expected_bytes <= 1.02


@pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret=True)
@pytest.mark.parametrize(
    ("format", "scaling", "interleave"),
    [
        *((format, scaling, IDENTITY) for format in ("fp8", "fp8_e5m2", "int8") for scaling in ("row", "group")),
        *((format, "row", INTERLEAVE_BYTE_MMA) for format in ("fp8", "int8", "int4")),
        *((format, "group", None) for format in MX_FORMATS),
        ("mxfp8", "group", INTERLEAVE_32),
        ("mxfp4", "group", IDENTITY),
        ("nvfp4", "group", INTERLEAVE_16),
    ],
    ids=str,
)
def test_the_kernel_matches_the_reference_on_zeros_outliers_and_nan(group, format, scaling, interleave):
    x = random_normal(6, 200, seed=0, device=group.device)
    x[0] = 0
    x[1, 3] = 1e6
    x[2, 5] = torch.nan
    x[3] *= 1e-38
    x[4, 199] = torch.inf
    quantizer = ActivationQuantizer(format, scaling, 200, x.dtype, interleave)
    expected = to_dense(quantizer.quantize_reference(x))
    packed = run_builder(quantizer.build_quantize, x.device, x)[0]
    actual = to_dense(quantizer.unpack(packed))
    finite_rows = [0, 1, 3, 5]
    assert_equal(actual[finite_rows], expected[finite_rows])
    for dequantized in (expected, actual):
        assert dequantized.isfinite().all(1).tolist() == [True, True, False, True, False, True]


@limit_examples
@given(format_cases, st.integers(0, 3), st.integers(0, 3), st.integers(0, 3), st.sampled_from([-3, -2, -1]))
def test_narrow_commutes_with_dequantize(case, num_experts, first_index, second_index, dim):
    quantized = quantize_random(case, num_experts, 300, 330)
    unit = quantized.scheme.unit
    column_step = unit if unit == 128 else 4 * unit
    step = {-3: 1, -2: 128, -1: column_step}[dim]
    start, end = sorted(min(index * step, quantized.shape[dim]) for index in (first_index, second_index))
    expected = quantized.dequantize().narrow(dim, start, end - start)
    assert_equal(quantized.narrow(dim, start, end - start).dequantize(), expected)


@limit_examples
@given(format_cases, st.sampled_from([5, 128]))
def test_concatenated_and_stacked_tensors_keep_their_scales(case, rows):
    parts = [quantize_random(case, rows, 200, seed=seed) for seed in (0, 1)]
    dense_parts = [part.dequantize() for part in parts]
    assert_equal(cat(parts).dequantize(), torch.cat(dense_parts))
    assert_equal(take_rows(stack(parts), slice(1, None, 2)).dequantize(), torch.stack(dense_parts)[:, 1::2])


@limit_examples
@given(format_cases)
def test_saving_copying_and_moving_keep_the_layout_and_values(case):
    quantized = quantize_random(case, 2, 9, 70)
    saved_bytes = safetensors.torch.save(to_state_dict(quantized, "w."))
    loaded = from_state_dict(safetensors.torch.load(saved_bytes), "w.")
    for duplicate in (loaded, copy.deepcopy(quantized)):
        assert duplicate.layout == quantized.layout
        assert_equal(duplicate.dequantize(), quantized.dequantize())
    assert quantized.to("meta").layout == quantized.layout.replace("cpu", "meta")


def test_the_stored_layout_matches_the_documentation():
    header = {
        "version": 1,
        "format": "mxfp4",
        "scaling": "group",
        "group_size": 32,
        "activations": None,
        "dtype": "float32",
        "shape": [1, 32],
        "planes": ["values", "scales"],
    }
    stored_bytes = {
        "header": list(json.dumps(header).encode()),
        "values": [[0x21, 0, 0x03, 0, 0x0F] + [0] * 11],
        "scales": [[128]],
    }
    loaded = from_state_dict({name: torch.tensor(content).byte() for name, content in stored_bytes.items()})
    row = loaded.dequantize()[0].tolist()
    assert {column: value for column, value in enumerate(row) if value} == {0: 1, 8: 2, 1: 3, 2: -12}


def truncate_rows(state):
    state.update({key: tensor[:2] for key, tensor in state.items() if tensor.dim() > 1})


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.pop("w.zeros"), "'w': 'w.zeros' is missing"),
        (lambda state: state.update({"w.values": state["w.values"][:, :-1]}), r"values .* \[4, 32\] on cpu, not .*31"),
        (truncate_rows, "it has 2 rows, but its header specifies 4"),
        (lambda state: state["w.header"].zero_(), "cannot load the quantized tensor 'w'"),
        (lambda state: state["w.header"].masked_fill_(state["w.header"] == ord("1"), ord("2")), "has version 2"),
    ],
)
def test_a_corrupt_state_dict_is_rejected(corrupt_state, message):
    state = to_state_dict(dg.quantize(torch.ones(4, 64), "int4", zero_points=True), "w.")
    corrupt_state(state)
    with pytest.raises(ValueError, match=message):
        from_state_dict(state, "w.")


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda weight: dg.quantize(weight, "fp9"), "unknown format 'fp9'"),
        (lambda weight: dg.quantize(weight, "fp8", scaling="column"), "scaling must be 'row' or .*, not 'column'"),
        (lambda weight: dg.quantize(weight, "sparse24", scaling="group"), "scaling must be 'none', not 'group'"),
        (lambda weight: dg.quantize(weight, "int4", group_size=48), "group_size must be 128 or 64 or 32, not 48"),
        (lambda weight: dg.quantize(weight, "mxfp4", activations="int8"), "activations must be None or 'mxfp8'"),
        (lambda weight: dg.quantize(weight, "int8", zero_points=True), "zero_points=True needs format='int4'"),
        (lambda weight: dg.quantize(weight[0], "fp8"), "floating-point matrix"),
        (lambda weight: dg.quantize(weight, "int4").narrow(1, 0, 4), "multiples of 128 .* start=0, length=4"),
        (lambda weight: cat([dg.quantize(weight, "int4"), dg.quantize(weight, "mxfp4")]), "formats or columns differ"),
    ],
)
def test_an_invalid_argument_is_rejected_by_name(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(torch.ones(4, 8))
