"""The fast paths for DTensor parameters give the same results as torch's own DTensor dispatch."""

import copy

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.nn.parameters import get_local_shard, make_dtensor, to_local

from ..marks import PROCESSES

two_ranks = pytest.mark.ranks(2, modes=PROCESSES)


def make_full_and_dtensor(group, shard_dim, seed, row_count=5):
    """Return a random [row_count, 3] tensor, and a DTensor of the same values."""
    full = random_normal(row_count, 3, seed=seed, dtype=torch.float32, device=group.device)
    shard_dims = {group: shard_dim}
    return full, make_dtensor(full.shape, get_local_shard(full, shard_dims).clone(), shard_dims)


@two_ranks
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"fused": True, "amsgrad": True}])
def test_optimizer_steps_match_one_device(group, options):
    layouts = [(0, 5), (1, 5), (None, 5), (0, 1)]  # the sharded dimension and the row count
    pairs = [make_full_and_dtensor(group, shard_dim, 0, row_count) for shard_dim, row_count in layouts]
    full_tensors, dtensors = zip(*pairs, strict=True)
    optimizers = [torch.optim.AdamW(parameters, 0.1, **options) for parameters in (full_tensors, dtensors)]
    for step in (1, 2):
        for (full, dtensor), (shard_dim, row_count) in zip(pairs, layouts, strict=True):
            full.grad, dtensor.grad = make_full_and_dtensor(group, shard_dim, step, row_count)
        for optimizer in optimizers:
            optimizer.step()
    for (full, dtensor), (shard_dim, _) in zip(pairs, layouts, strict=True):
        torch.testing.assert_close(to_local(dtensor), get_local_shard(full, {group: shard_dim}))


@two_ranks
def test_an_update_from_tensors_with_other_placements_falls_back_to_torch(group):
    full, sharded = make_full_and_dtensor(group, shard_dim=0, seed=0, row_count=4)
    addend, replicated = make_full_and_dtensor(group, shard_dim=None, seed=1, row_count=4)
    torch._foreach_add_([sharded], [replicated])
    assert to_local(sharded).equal(get_local_shard(full + addend, {group: 0}))
    partial = DTensor.from_local(addend.clone(), group.mesh, [Partial()])
    torch._foreach_add_([replicated], [partial])
    torch.testing.assert_close(to_local(replicated), 3 * addend)
    with pytest.raises(RuntimeError, match="mixed torch.Tensor and DTensor"):
        torch._foreach_add_([sharded], [to_local(sharded)])


@two_ranks
def test_a_compiled_graph_sees_a_parameter_update_and_returns_dtensors_of_any_length(group):
    layer = dg.nn.ColumnParallelLinear(3, 5, bias=False, group=group)

    @torch.no_grad()
    def double_weight_and_input(x):
        layer.weight.mul_(2)
        return layer(to_local(x)), x * 2

    compiled = torch.compile(double_weight_and_input, fullgraph=True, backend="aot_eager")
    for row_count in (4, 6, 7):  # the second call makes the length dynamic
        full, x = make_full_and_dtensor(group, shard_dim=None, seed=0, row_count=row_count)
        output_before = layer(full)
        output_after, doubled_x = compiled(x)
        torch.testing.assert_close(output_after, 2 * output_before)
        torch.testing.assert_close(to_local(doubled_x), 2 * full)
        assert doubled_x.shape == x.shape
        assert doubled_x.placements == x.placements


@two_ranks
def test_a_compiled_graph_sees_a_parameter_replaced_cast_or_resharded(group):
    layer = dg.nn.ColumnParallelLinear(3, 4, bias=False, group=group)
    compiled = torch.compile(
        lambda: (layer.weight * 2, to_local(layer.weight) * 2), fullgraph=True, backend="aot_eager"
    )

    def check_compiled_graph():
        doubled_dtensor, doubled_shard = compiled()
        assert doubled_dtensor.placements == layer.weight.placements
        assert doubled_dtensor.shape == layer.weight.shape
        expected = 2 * to_local(layer.weight)
        torch.testing.assert_close(to_local(doubled_dtensor), expected, rtol=0, atol=0)
        torch.testing.assert_close(doubled_shard, expected, rtol=0, atol=0)

    check_compiled_graph()

    # The local tensor stays the same, and only the placement changes.
    layer.weight = torch.nn.Parameter(DTensor.from_local(to_local(layer.weight).detach(), group.mesh, [Replicate()]))
    check_compiled_graph()

    _, new_weight = make_full_and_dtensor(group, shard_dim=0, seed=1, row_count=2)
    layer.load_state_dict({"weight": new_weight}, assign=True)
    check_compiled_graph()

    layer.double()
    check_compiled_graph()


@two_ranks
def test_a_parameter_is_copied_and_saved_like_any_dtensor(group, tmp_path):
    weight = dg.nn.ColumnParallelLinear(3, 5, group=group).weight
    path = tmp_path / f"{group.rank}.pt"
    torch.save(weight, path)
    assert b"distgemm" not in path.read_bytes()
    for weight_copy in (copy.deepcopy(weight), torch.load(path)):
        assert weight_copy.device_mesh == weight.device_mesh
        assert weight_copy.placements == weight.placements
        assert weight_copy.shape == weight.shape
        assert to_local(weight_copy).equal(to_local(weight))
        assert to_local(weight_copy).data_ptr() != to_local(weight).data_ptr()
