"""Operations read negative views and plain subclasses correctly, and reject DTensors."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import distgemm as dg
from distgemm.cases.inputs import random_normal

MODES = ("gpus", "shared", "cpu")


def get_operations(group):
    """Return a function and its input shapes, by operation name."""
    ids = torch.tensor([[0], [1], [1], [0]], device=group.device)
    offsets = torch.tensor([1, 4], device=group.device)
    linear_shapes = [(4, 16), (16, 16), (16,)]
    return {
        "linear": (partial(dg.linear, activation="swiglu"), linear_shapes),
        "matmul": (dg.matmul, [(1, 4, 16), (1, 16, 16)]),
        "all_reduce": (partial(dg.all_reduce, group=group), [(4, 16)]),
        "all_gather_linear": (lambda x, w, bias: dg.all_gather_linear(x, w, group, bias=bias), linear_shapes),
        "linear_reduce_scatter": (lambda x, w, bias: dg.linear_reduce_scatter(x, w, group, bias=bias), linear_shapes),
        "linear_all_reduce": (lambda x, w, bias: dg.linear_all_reduce(x, w, group, bias=bias), linear_shapes),
        "all_reduce_rms_norm": (lambda *inputs: dg.all_reduce_rms_norm(*inputs, group)[0], [(4, 16), (4, 16), (16,)]),
        "route": (lambda x, weight, bias: dg.route(x, weight, 2, bias=bias).logits, linear_shapes),
        "grouped_linear": (lambda x, weights: dg.grouped_linear(x, weights, offsets), [(4, 16), (2, 16, 16)]),
        "moe": (
            lambda x, gate_up, down, weights: dg.moe(x, gate_up, down, ids, weights, group, max_tokens=4),
            [(4, 16), (1, 32, 16), (1, 16, 16), (4, 1)],
        ),
    }


def make_inputs(shapes, group):
    return [random_normal(*shape, seed=seed, device=group.device) for seed, shape in enumerate(shapes)]


@pytest.mark.ranks(2, modes=MODES, interpret=True)
@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "matmul",
        "all_reduce",
        "all_gather_linear",
        "linear_reduce_scatter",
        "linear_all_reduce",
        "all_reduce_rms_norm",
        "route",
        "grouped_linear",
        "moe",
    ],
)
def test_negative_views_give_the_same_results_as_negated_copies(group, name):
    function, shapes = get_operations(group)[name]

    def compute_results(convert):
        inputs = [convert(tensor).requires_grad_() for tensor in make_inputs(shapes, group)]
        if name == "all_reduce_rms_norm":  # its kernel runs only without gradients
            return function(*[tensor.detach() for tensor in inputs])
        output = function(*inputs)
        grad = random_normal(*output.shape, seed=9, dtype=output.dtype, device=group.device)
        return output, *torch.autograd.grad(output, inputs, convert(grad))

    expected = compute_results(torch.neg)
    torch.testing.assert_close(compute_results(torch._neg_view), expected, rtol=0, atol=0)


@pytest.mark.ranks(2, modes=MODES)
def test_dtensor_arguments_are_rejected_and_the_group_stays_usable(group):
    for name, (function, shapes) in get_operations(group).items():
        for index in range(len(shapes)):
            inputs = make_inputs(shapes, group)
            inputs[index] = DTensor.from_local(inputs[index], group.mesh, [Replicate()])
            with pytest.raises(ValueError, match=f"{name} takes .* is a DTensor"):
                function(*inputs)
    assert dg.all_reduce(torch.ones(1, device=group.device), group).item() == 2


@pytest.mark.ranks(2, modes=MODES)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_layers_reject_a_dtensor_and_accept_its_local_tensor(group, sequence_parallel):
    options = {"group": group, "sequence_parallel": sequence_parallel}
    x = DTensor.from_local(torch.ones(4, 8, device=group.device), group.mesh, [Shard(0)])
    for layer in (
        dg.nn.ParallelMLP(8, 8, **options),
        dg.nn.RowParallelLinear(8, 8, input_is_parallel=False, **options),
        dg.nn.QKVParallelLinear(8, 4, 2, 1, **options),
        dg.nn.HeadParallelLinear(8, 8, 2, **options),
        dg.nn.ParallelLMHead(8, 8, **options),
        dg.nn.ParallelMoE(8, 8, 2, 1, group=group),
    ):
        with pytest.raises(ValueError, match=r"x is a DTensor of shape \[8, 8\].*to_local"):
            layer(x)
        assert layer(x.to_local()).isfinite().all()


@pytest.mark.ranks(2, modes=MODES, interpret="both")
def test_a_subclass_with_ordinary_storage_is_accepted(group):
    class Tagged(torch.Tensor):
        pass

    x, weight = make_inputs([(2, 16), (16, 16)], group)
    expected = dg.all_gather_linear(x, weight, group)
    assert dg.all_gather_linear(x.as_subclass(Tagged), weight, group).equal(expected)
