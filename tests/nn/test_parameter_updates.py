"""Autograd detects a DTensor parameter that changes between the forward and the backward pass."""

import copy

import pytest
import torch

import distgemm as dg

two_ranks = pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
IN_PLACE_ERROR = "modified by an inplace operation"


@torch.no_grad()
def scale_parameters(layer):
    for parameter in layer.parameters():
        parameter.mul_(2)


UPDATES = {
    "mul_": scale_parameters,
    "load_state_dict": lambda layer: layer.load_state_dict(layer.state_dict()),
    "reset_parameters": lambda layer: layer.reset_parameters(),
    "plain": lambda layer: torch.optim.AdamW(layer.parameters(), foreach=False).step(),
    "foreach": lambda layer: torch.optim.AdamW(layer.parameters(), foreach=True).step(),
    "fused": lambda layer: torch.optim.AdamW(layer.parameters(), fused=True).step(),
}


@two_ranks
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_between_the_passes_raises_the_in_place_error(group, update):
    x = torch.ones(2, 8, device=group.device, requires_grad=True)
    for layer in (
        dg.nn.ColumnParallelLinear(8, 8, group=group, activation="swiglu"),
        dg.nn.use_fp8(dg.nn.RowParallelLinear(16, 8, group=group)),
        dg.nn.RMSNorm(8, group=group),
        dg.nn.ParallelMoE(8, 8, 2, 1, group=group),
    ):
        layer(x).sum().backward()
        loss = layer(x).sum()
        UPDATES[update](layer)
        with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
            loss.backward()


@two_ranks
def test_a_change_to_a_frozen_copied_or_converted_weight_is_detected(group):
    x = torch.ones(2, 8, device=group.device, requires_grad=True)
    layer = dg.nn.ColumnParallelLinear(8, 8, group=group)
    layer(x)
    for convert in (copy.deepcopy, lambda layer: layer.double().float(), lambda layer: layer.requires_grad_(False)):
        converted = convert(layer)
        loss = converted(x).sum()
        scale_parameters(converted)
        with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
            loss.backward()


@two_ranks
def test_a_change_to_parameters_that_no_gradient_needs_is_allowed(group):
    layer = dg.nn.ColumnParallelLinear(8, 8, group=group)
    loss = layer(torch.ones(2, 8, device=group.device)).sum()
    scale_parameters(layer)
    loss.backward()
    assert layer.weight.grad.to_local().eq(2).all()
