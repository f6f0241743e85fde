"""These helpers check GEMMs on small integers, for which exactly one output is correct."""

import pytest
import torch

from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_ternary
from distgemm.cases.operands import fill_with_integers, make_operands
from distgemm.formats import to_dense
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.linear import build_linear
from distgemm.runtime.launch import run_builder


def make_integer_operands(format, m, n, k, device, arch=90):
    """Return x [m, k] and a weight [n, k] in `format`, filled with small integers."""
    x, weight = make_operands(format, torch.ones(m, k, device=device), torch.ones(n, k, device=device), arch)
    return fill_with_integers(x), fill_with_integers(weight)


def multiply_in_fp64(x, weight):
    return to_dense(x).double() @ to_dense(weight).double().T


def apply_reglu(preactivation):
    gate, up = preactivation.chunk(2, dim=1)
    return gate.relu() * up


def run_linear_for_target(target, x, weight, bias, options):
    """Return the output and pre-activation of a GEMM that is built for `target`, and run on the device of x."""

    def build_for_target(_, *args):
        return build_linear(target, *args)

    return run_builder(build_for_target, x.device, x, weight, bias, options)


def check_config(group, x, weight, config, target, activation="reglu"):
    """Assert that `config` gives the exact output with a bias. `activation` is "reglu" or None."""
    bias = random_ternary(weight.shape[0], seed=0, dtype=x.dtype, device=group.device)
    options = GemmOptions(activation, save_preactivation=activation is not None, config=config)
    out, preactivation = run_linear_for_target(target, x, weight, bias, options)
    expected = multiply_in_fp64(x, weight) + bias
    if activation:
        assert_equal(preactivation, expected)
        expected = apply_reglu(expected).float()
    assert_equal(out, expected)


def is_hopper(device):
    return device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def skip_unless_hopper(device):
    if not is_hopper(device):
        pytest.skip("these configurations run only on Hopper")
