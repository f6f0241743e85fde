"""The top-k router. The tests of `ParallelMoE` compare it with the routers of transformers."""

import pytest
import torch

import distgemm as dg
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.experts.routing import compute_routing_weights, select_topk_reference

from ..marks import on_device_and_in_torch

GROUPED = dg.Routing(2, "sigmoid", groups=4, top_groups=2)


def route_logits(logits, routing, selection_bias=None):
    """Route with an identity weight, so that the input is the logits."""
    return dg.route(logits, torch.eye(logits.shape[1]).to(logits), routing, selection_bias=selection_bias)


@pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret=True)
@pytest.mark.parametrize(
    ("num_experts", "routing"),
    [
        (1, dg.Routing(1)),
        (60, dg.Routing(6, normalize=False)),
        (36, dg.Routing(5, "sigmoid", scale=2.5, groups=3, top_groups=2)),
    ],
)
def test_kernel_selects_the_same_experts_as_the_reference_despite_ties(group, num_experts, routing):
    x = random_ternary(19, 64, seed=0, device=group.device)
    weight = random_ternary(num_experts, 64, seed=1, device=group.device)
    ids, weights, logits = dg.route(x, weight.relu() / 4, routing)
    assert logits.equal(x.float() @ weight.relu().float().T / 4)
    assert ids.equal(select_topk_reference(logits, None, routing))
    torch.testing.assert_close(weights, compute_routing_weights(logits, ids, routing))


@on_device_and_in_torch
def test_experts_of_masked_groups_lose_even_to_negative_scores(group):
    logits = torch.tensor([[3.0, 2, -9, -9, 1, 1, 4, -9]], device=group.device)
    assert route_logits(logits, GROUPED, torch.full_like(logits[0], -2)).ids.tolist() == [[0, 1]]


@on_device_and_in_torch
def test_close_selection_biases_do_not_tie_in_a_bf16_layer(group):
    layer = dg.nn.ParallelMoE(16, 16, 2, dg.Routing(1, "sigmoid"), device=group.device)
    layer.selection_bias.copy_(torch.tensor([8.01, 8.02]))
    with torch.no_grad():
        layer.bfloat16()(torch.zeros(3, 16, dtype=torch.bfloat16, device=group.device))
    assert layer.load().tolist() == [0, 3]


@on_device_and_in_torch
def test_nan_logit_affects_only_its_token(group):
    logits = random_normal(3, 8, seed=0, dtype=torch.float32, device=group.device)
    logits[1, 5] = torch.nan
    for routing in (dg.Routing(2), GROUPED):
        ids, weights, _ = route_logits(logits, routing)
        assert weights.isnan().all(1).tolist() == [False, True, False]
        assert 0 <= ids.min() <= ids.max() < 8


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (dg.Routing(9), "top_k must be from 1 to 8"),
        (dg.Routing(3, groups=4), "top_k must be from 1 to 2"),
        (dg.Routing(2, groups=3), "groups must divide the 8 experts"),
        (dg.Routing(2, "tanh"), "unknown scoring"),
    ],
)
def test_invalid_routing_is_rejected(routing, message):
    with pytest.raises(ValueError, match=message):
        route_logits(torch.ones(1, 8), routing)
