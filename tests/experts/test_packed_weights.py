"""Packed (mixed-input) weights in the experts and in `grouped_linear`."""

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.cases.operands import fill_with_integers
from distgemm.experts.local_forward import ExpertWeights, experts_reference
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.formats import to_dense

from ..gemm.test_mixed_input import quantize_weight
from ..marks import on_device

NUM_EXPERTS = 4
HIDDEN_SIZE = 160
INTERMEDIATE_SIZE = 96


def make_inputs(group, format_name, num_tokens):
    """Return x, quantized gate_up and down, and the top-2 ids and weights."""
    device = group.device
    x = random_normal(num_tokens, HIDDEN_SIZE, seed=0, device=device) / 4
    gate_up = random_normal(NUM_EXPERTS, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE, seed=1, device=device) / 4
    down = random_normal(NUM_EXPERTS, HIDDEN_SIZE, INTERMEDIATE_SIZE, seed=2, device=device) / 4
    topk_weights, topk_ids = random_normal(num_tokens, NUM_EXPERTS, seed=3, dtype=torch.float32, device=device).topk(2)
    return x, quantize_weight(format_name, gate_up), quantize_weight(format_name, down), topk_ids, topk_weights


def check_output_and_input_gradient(group, format_name, interleaved, num_tokens):
    x, gate_up, down, topk_ids, topk_weights = make_inputs(group, format_name, num_tokens)
    gate_up_bias = random_normal(NUM_EXPERTS, 2 * INTERMEDIATE_SIZE, seed=4).to(x)
    down_bias = random_normal(NUM_EXPERTS, HIDDEN_SIZE, seed=5).to(x)
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    options = {"activation": "clamped_swiglu", "interleaved": interleaved}

    training_out = dg.moe(x.requires_grad_(), gate_up, down, topk_ids, topk_weights, **biases, **options)
    with torch.no_grad():
        cpu_experts = ExpertWeights(gate_up.to("cpu"), down.to("cpu"), gate_up_bias.cpu(), down_bias.cpu(), **options)
        expected = experts_reference(x.cpu(), topk_ids.cpu(), topk_weights.cpu(), cpu_experts)
        inference_out = dg.moe(x, gate_up, down, topk_ids, topk_weights, **biases, **options)
    tolerance = 0.06 if gate_up.scheme.activations else 0.01  # one ulp can move an activation to the next code
    for actual in (training_out, inference_out):
        assert (actual.cpu() - expected).norm() < tolerance * expected.norm()

    dense_experts = ExpertWeights(gate_up.dequantize(), down.dequantize(), **biases, **options)
    dense_out = experts_reference(x, topk_ids, topk_weights, dense_experts)
    (actual_grad,) = torch.autograd.grad(training_out, x, x.detach())
    (expected_grad,) = torch.autograd.grad(dense_out, x, x.detach())
    assert (actual_grad - expected_grad).norm() < 3 * tolerance * expected_grad.norm()


@on_device
@pytest.mark.parametrize(
    ("format_name", "interleaved"),
    [("mxfp4", True), ("int4_zeros", False), ("int4:fp8", True), ("nvfp4:nvfp4", False), ("sparse24", False)],
)
def test_output_and_input_gradient_match_the_reference(group, format_name, interleaved):
    token_counts = [5, 36, 70, 700] if group.device.type == "cuda" else [5]
    for num_tokens in token_counts:
        check_output_and_input_gradient(group, format_name, interleaved, num_tokens)


@on_device
@pytest.mark.parametrize("format_name", ["int4_g32", "mxfp6", "fp8_block:bf16"])
def test_grouped_linear_is_exact(group, format_name):
    rows_per_expert = [50, 0, 7]
    x = random_ternary(57, 200, seed=0, device=group.device)
    weights = fill_with_integers(quantize_weight(format_name, random_normal(3, 136, 200, seed=1, device=group.device)))
    actual = dg.grouped_linear(x, weights, torch.tensor(rows_per_expert, device=group.device).cumsum(0))
    expected = [
        rows.double() @ to_dense(weights[expert_id]).double().T
        for expert_id, rows in enumerate(x.split(rows_per_expert))
    ]
    assert_equal(actual, torch.cat(expected))


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize(("format_name", "max_tokens"), [("mxfp4", 8), ("int4:int8", LOW_LATENCY_MAX_TOKENS + 1)])
def test_two_ranks_match_one_device(group, format_name, max_tokens):
    num_tokens = max_tokens if group.device.type == "cuda" else 4
    x, gate_up, down, topk_ids, topk_weights = make_inputs(group, format_name, 2 * num_tokens)
    experts = slice(2 * group.rank, 2 * group.rank + 2)
    tokens = slice(num_tokens * group.rank, num_tokens * (group.rank + 1))
    routing = topk_ids[tokens], topk_weights[tokens]
    actual = dg.moe(x[tokens], gate_up[experts], down[experts], *routing, group, max_tokens=max_tokens)
    expected = dg.moe(x[tokens], gate_up, down, *routing)
    assert (actual - expected).norm() < 0.01 * expected.norm()
