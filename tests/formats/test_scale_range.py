"""A weight of extreme magnitude gives the correct GEMM output, or is rejected when it is created."""

from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal
from distgemm.formats import FORMATS, from_state_dict, read_quantized, to_state_dict
from distgemm.formats.schemes import make_scheme

from ..marks import on_device, on_gpu

MAX_EXPONENTS = {"mxfp8": 55, "mxfp8_e5m2": 63, "mxfp6": 49, "mxfp6_e3m2": 51, "mxfp4": 49}
MIN_EXPONENT = -69


def build_state(format, exponents, codes):
    """Return the state dict of a weight with a row of 64 codes and one scale exponent for each row."""
    scales = (torch.tensor(exponents) + 127).byte()[:, None].expand(-1, 2)
    scheme = make_scheme(format, activations=None)
    return to_state_dict(dg.QuantizedTensor.from_codes(codes.byte(), scheme, torch.bfloat16, scales=scales))


def multiply_by_identity(weight, device):
    identity = torch.eye(weight.shape[1], dtype=torch.bfloat16, device=device)
    return dg.linear(identity, weight.to(device)).T.cpu()


@on_device
@pytest.mark.parametrize("format", [format for format in FORMATS if format not in MAX_EXPONENTS])
def test_formats_with_floating_point_scales_support_extreme_magnitudes(group, format):
    source = random_normal(16, 64, seed=0) * torch.tensor([2.0**-100, 2.0**60]).repeat(8)[:, None].bfloat16()
    weight = dg.quantize(source, format, activations=None)
    assert weight.dequantize().ne(0).any(1).all()
    torch.testing.assert_close(multiply_by_identity(weight, group.device), weight.dequantize(), rtol=2**-7, atol=0)


@on_device
@pytest.mark.parametrize("format", MAX_EXPONENTS)
def test_every_code_is_exact_at_both_limits_and_zero_blocks_take_any_scale(group, format):
    element_type = FORMATS[format].element_type
    codes = (torch.arange(256) % 2**element_type.bits).byte().view(4, 64)
    codes[~element_type.decode(codes).isfinite()] = 0
    zero_codes = torch.tensor([0, 2 ** (element_type.bits - 1)]).repeat(8, 32)  # +0 and -0
    exponents = [MIN_EXPONENT] * 4 + [MAX_EXPONENTS[format]] * 4 + [-127, 127] * 4
    all_codes = torch.cat([codes, codes, zero_codes]).byte()
    weight = from_state_dict(build_state(format, exponents, all_codes))
    expected = element_type.decode(all_codes) * 2.0 ** torch.tensor(exponents)[:, None]
    assert multiply_by_identity(weight, group.device).equal(expected.bfloat16())


@pytest.mark.parametrize("format", MAX_EXPONENTS)
def test_a_stored_scale_just_outside_the_limits_is_rejected(format):
    top_magnitude_bit = 2 ** (FORMATS[format].element_type.bits - 2)
    codes = torch.tensor([[top_magnitude_bit], [0]]).expand(-1, 64)
    for exponent in (MIN_EXPONENT - 1, MAX_EXPONENTS[format] + 1):
        with pytest.raises(ValueError, match=rf"largest scale .* is 2\*\*{exponent}, but"):
            from_state_dict(build_state(format, [exponent, 0], codes))


@pytest.mark.parametrize("format", MAX_EXPONENTS)
@pytest.mark.parametrize("magnitude", [2.0**-100, 2.0**90])
def test_quantize_rejects_an_mx_weight_outside_the_limits(format, magnitude):
    source = torch.full((2, 64), magnitude)
    source[0, 0] = torch.nan  # whose scale must not hide the others
    with pytest.raises(ValueError, match=rf"largest scale of QuantizedTensor\({format} "):
        dg.quantize(source, format)


@pytest.mark.parametrize("exponent", [-100, 60])
def test_read_quantized_rejects_a_weight_outside_the_limits(exponent):
    tensors = {"m_blocks": torch.ones(1, 2, 1, 16).byte(), "m_scales": torch.full((1, 2, 1), 127 + exponent).byte()}
    with pytest.raises(ValueError, match=rf"weight of m: the largest scale .* is 2\*\*{exponent}"):
        read_quantized(tensors, "m", {"quant_method": "mxfp4"})


def test_zero_weights_and_negligible_rows_are_accepted():
    source = torch.tensor([[0.0], [2.0**-100], [1.0]]).expand(-1, 64)
    assert_equal(dg.quantize(source, "mxfp4").dequantize(), source)
    assert not dg.quantize(source[:1], "mxfp4").dequantize().any()


def test_a_traced_quantize_asserts_on_the_device():
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        assert dg.quantize(torch.full((1, 32), 6.0), "mxfp4").scales.tolist() == [[127]]
        with pytest.raises(RuntimeError, match="outside the kernels' range"):
            dg.quantize(torch.full((1, 32), 2.0**60), "mxfp4")


@on_gpu
def test_quantize_can_be_captured_in_a_cuda_graph(group):
    source = random_normal(8, 64, seed=0, device=group.device)
    expected = dg.quantize(source, "mxfp4")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured = dg.quantize(source, "mxfp4")
    graph.replay()
    assert_equal(captured.dequantize(), expected.dequantize())
