"""Quantized weights that commit 01a19c6 wrote keep their values. write_files.py made the files."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.formats import from_state_dict

DATA_DIRECTORY = Path(__file__).parent / "data" / "quantized"
BYTE_FORMATS = ("fp8", "fp8_e5m2", "int8")
GROUP_SIZES = {"row": None, "tensor": None, "group": 128, "block": 128}
MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4")
# The group size and the activation format of each weight, whose name begins with its format and its scaling.
CASES = {
    **{f"{format}-{scaling}": (size, format) for format in BYTE_FORMATS for scaling, size in GROUP_SIZES.items()},
    **{f"{format}-group": (32, None) for format in MX_FORMATS},
    "int4-group": (128, None),
    "int4-row": (None, None),
    "int4-group-zeros": (32, None),
    "int4-row-zeros": (None, None),
    "int4-group-int8": (64, "int8"),
    "int4-group-permuted": (32, None),
    "nvfp4-group": (16, None),
    "nvfp4-group-experts": (16, "nvfp4"),
    "sparse24-none": (None, None),
}


@pytest.fixture(scope="module")
def expected():
    return load_file(DATA_DIRECTORY / "expected.safetensors")


@pytest.fixture(scope="module", params=["safetensors", "pickle"])
def weights(request):
    if request.param == "pickle":
        return torch.load(DATA_DIRECTORY / "weights.pt", weights_only=False)
    state = load_file(DATA_DIRECTORY / "weights.safetensors")
    return {name: from_state_dict(state, f"{name}.") for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_a_stored_weight_keeps_its_scheme_and_values(weights, expected, name):
    weight = weights[name]
    values = expected[f"{name}.dequantized"]
    assert weights.keys() == CASES.keys()
    assert isinstance(weight, dg.QuantizedTensor)
    format, scaling = name.split("-")[:2]
    group_size, activations = CASES[name]
    assert weight.scheme[:4] == (format, scaling, group_size, activations)
    expected_dtype = torch.bfloat16 if "permuted" in name else expected[f"{name}.source"].dtype
    assert weight.dtype == expected_dtype
    assert (weight.zeros is not None) == name.endswith(("zeros", "permuted"))
    assert (weight.permutation is not None) == name.endswith("permuted")
    assert_equal(weight.dequantize(torch.float32), values)
    if values.dim() == 2:
        identity = torch.eye(values.shape[1])
        assert_equal(dg.linear(identity, weight.with_activations(None)).T, values)


@pytest.mark.parametrize("name", [name for name in CASES if "permuted" not in name])
def test_quantize_gives_the_stored_values(expected, name):
    format, scaling = name.split("-")[:2]
    group_size, _ = CASES[name]
    options = {"scaling": scaling, "group_size": group_size, "zero_points": name.endswith("zeros")}
    weight = dg.quantize(expected[f"{name}.source"], format, **options)
    assert_equal(weight.dequantize(torch.float32), expected[f"{name}.dequantized"])
