"""`linear` and `all_gather_linear` take a list of weights, and layers take a `sequence_dim`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_ternary
from distgemm.gemm import linear as gemm

from ..marks import PROCESSES, on_device

ROW_COUNTS = (32, 16, 16)


def make_weights(device, is_adjacent, row_counts=ROW_COUNTS):
    packed = random_ternary(sum(row_counts), 32, seed=1, dtype=torch.bfloat16, device=device)
    return [(part if is_adjacent else part.clone()).detach().requires_grad_() for part in packed.split(row_counts)]


def make_input(device, *shape):
    return random_ternary(*shape, 32, seed=0, dtype=torch.bfloat16, device=device).requires_grad_()


def assert_same_results(actual, expected, leaves):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert_equal(actual_output, expected_output)
    gradients = [torch.autograd.grad(sum(output.sum() for output in outputs), leaves) for outputs in (actual, expected)]
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_equal(actual_gradient, expected_gradient)


@on_device
@pytest.mark.parametrize("is_adjacent", [False, True])
def test_outputs_and_gradients_are_exact(group, is_adjacent):
    x = make_input(group.device, 2, 3)
    weights = make_weights(group.device, is_adjacent)
    biases = [None, weights[1][:, 0].detach().requires_grad_(), None]
    expected = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    with torch.no_grad():
        assert_equal(torch.cat(dg.linear(x, weights, biases), -1), torch.cat(expected, -1))
    assert_same_results(dg.linear(x, weights, biases), expected, [x, *weights, biases[1]])

    gate, up = weights[1:]
    expected = F.linear(x, gate).relu() * F.linear(x, up)
    with torch.no_grad():
        assert_equal(dg.linear(x, [gate, up], activation="reglu"), expected)
    assert_same_results([dg.linear(x, [gate, up], activation="reglu")], [expected], [gate, up])


def test_adjacent_weights_are_one_gemm_without_a_copy():
    weights = make_weights("cpu", is_adjacent=True)
    with mock.patch.object(gemm, "linear", wraps=gemm.linear) as gemm_spy:
        dg.linear(make_input("cpu", 3), weights)
    (call,) = gemm_spy.call_args_list
    assert (call.args[1].data_ptr(), len(call.args[1])) == (weights[0].data_ptr(), sum(ROW_COUNTS))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_modifying_any_weight_before_the_backward_pass_raises(is_frozen):
    weights = [weight.data.requires_grad_(not is_frozen) for weight in make_weights("cpu", is_adjacent=True)]
    output = dg.linear(make_input("cpu", 3), weights)[0]
    with torch.no_grad():
        weights[2].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "list of 0"),
        (([torch.ones(4, 32)], torch.ones(4)), "bias must be None or a list"),
        (([torch.ones(4, 32), torch.ones(2, 32)], None, "swiglu"), r"\[gate, up\] with equal shapes"),
        (([torch.ones(4, 32), torch.ones(4, 16)],), r"weight must be \[out, 32\], not \[4, 16\]"),
        (([torch.ones(4, 32), dg.quantize(torch.ones(4, 32), "fp8")],), "dense and quantized"),
    ],
)
def test_invalid_lists_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        dg.linear(torch.ones(3, 32, requires_grad=True), *arguments)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_adjacent", [False, True])
def test_a_list_shares_one_all_gather(group, is_adjacent):
    x = make_input(group.device, 5, 2)
    weights = make_weights(group.device, is_adjacent)
    local_x = x.split([2, 3])[group.rank]
    actual = dg.all_gather_linear(local_x, weights, group, [2, 3])
    assert_same_results(actual, [F.linear(x, weight) for weight in weights], weights)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("sequence_dim", [1, -2])
def test_layers_shard_any_sequence_dim(group, sequence_dim):
    def run_layers(ids, sizes, **options):
        torch.manual_seed(0)
        options["group"] = group
        embedding = dg.nn.VocabParallelEmbedding(11, 8, **options)
        qkv = dg.nn.QKVParallelLinear(8, 2, 4, **options)
        output = dg.nn.HeadParallelLinear(8, 2, 4, **options)
        mlp = dg.nn.ParallelMLP(8, 16, **options)
        head = dg.nn.ParallelLMHead(8, 11, gather_output=True, **options)
        query = qkv.split(qkv(embedding(ids, sizes), sizes))[0].cumsum(1)
        logits = head(mlp(output(query.flatten(-2), sizes), sizes), sizes)
        return logits, torch.autograd.grad(logits.square().sum(), embedding.weight)[0].to_local()

    ids = torch.arange(10, device=group.device).view(2, 5)
    actual = run_layers(ids, [2, 3], sequence_parallel=True, sequence_dim=sequence_dim)
    torch.testing.assert_close(actual, run_layers(ids, None))
    with pytest.raises(ValueError, match="sequence_dim=2 must be a dimension"):
        run_layers(ids, None, sequence_parallel=True, sequence_dim=2)
