"""Layers shard, save and load quantized weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal
from distgemm.compat.triton_api import INTERPRETED

OPTIONS_BY_FORMAT = {
    "fp8": {"scaling": "block", "activations": None},
    "int4": {"zero_points": True},
    "mxfp6": {},
    "nvfp4": {},
    "sparse24": {},
}


def make_random(*shape, seed, device="cpu"):
    return random_normal(*shape, seed=seed, dtype=torch.float32, device=device) / 4


@pytest.mark.ranks(2, interpret="both")
@pytest.mark.parametrize("format", OPTIONS_BY_FORMAT)
def test_shards_of_any_size_match_the_dequantized_gemm(group, format):
    """An even split of most of these sizes would divide a quantization group between two ranks."""
    shard_sizes = (64,) if INTERPRETED else (64, 192, 320, 576, 7392, 10944)
    options = OPTIONS_BY_FORMAT[format]
    for intermediate_size in (384, *(group.size * shard_size for shard_size in shard_sizes)):
        gate_up = dg.quantize(make_random(2 * intermediate_size, 32, seed=0), format, **options)
        down = dg.quantize(make_random(32, intermediate_size, seed=0), format, **options)
        gate_up_bias = make_random(2 * intermediate_size, seed=1)
        down_bias = make_random(32, seed=2)
        x = make_random(3, 32, seed=3).requires_grad_()

        mlp = dg.nn.ParallelMLP(32, intermediate_size, group=group, bias=True)
        mlp.up.load_full(gate_up, gate_up_bias)
        mlp.down.load_full(down, down_bias)
        actual = mlp(x.to(group.device)).cpu()
        (actual_grad,) = torch.autograd.grad(actual.sum(), x)

        gate, up = F.linear(x, gate_up.dequantize(), gate_up_bias).chunk(2, 1)
        expected = F.linear(F.silu(gate) * up, down.dequantize(), down_bias)
        (expected_grad,) = torch.autograd.grad(expected.sum(), x)
        torch.testing.assert_close((actual, actual_grad), (expected, expected_grad), rtol=1e-3, atol=1e-3)


@pytest.mark.ranks(2)
def test_experts_are_sharded_at_quantization_group_boundaries(group):
    shapes = {"router": (3, 64), "router_bias": (3,), "gate_up_bias": (3, 768), "down_bias": (3, 64)}
    dense_tensors = {name: make_random(*shape, seed=len(name)) for name, shape in shapes.items()}
    quantized_weights = {
        "gate_up": dg.quantize(make_random(3, 768, 64, seed=0), "int4"),
        "down": dg.quantize(make_random(3, 64, 384, seed=1), "int4"),
    }
    layer = dg.nn.ParallelMoE(64, 384, 3, 2, tp_group=group, bias=True)
    reference = dg.nn.ParallelMoE(64, 384, 3, 2, bias=True, device=group.device)
    layer.load_full(dense_tensors | quantized_weights)
    reference.load_full(dense_tensors | {name: weight.dequantize() for name, weight in quantized_weights.items()})
    x = make_random(5, 64, seed=2, device=group.device)
    assert layer.down.tensor.shape[2] == (256, 128)[group.rank]
    torch.testing.assert_close(layer(x), reference(x), rtol=1e-4, atol=1e-4)


@pytest.mark.ranks(2, modes=("gpus", "cpu"))
def test_a_distributed_checkpoint_restores_the_shard_of_every_rank(group, tmp_path):
    def create_model(seed):
        torch.manual_seed(seed)
        mlp = dg.nn.ParallelMLP(64, 96, group=group)
        moe = dg.nn.ParallelMoE(64, 32, 3, 2, group=group)
        return torch.nn.Sequential(mlp.quantize("int4", group_size=32, zero_points=True), moe.quantize("nvfp4")).half()

    saved = create_model(0)
    loaded = create_model(1)
    x = make_random(4, 64, seed=0, device=group.device).half()
    assert not loaded(x).equal(saved(x))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    state_dict = loaded.state_dict()
    dcp.load(state_dict, checkpoint_id=tmp_path)
    loaded.load_state_dict(state_dict)
    assert_equal(loaded(x), saved(x))
    with pytest.raises(RuntimeError, match=f"Missing key.*up.weight.rank{group.rank}of2"):
        loaded.load_state_dict({key.replace("of2", "of3"): tensor for key, tensor in state_dict.items()})


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_loading_quantized_weights_between_the_passes_raises_the_in_place_error(group):
    x = make_random(2, 32, seed=0, device=group.device).requires_grad_()
    linear = dg.nn.ColumnParallelLinear(32, 32, bias=False, group=group).quantize("fp8")
    moe = dg.nn.ParallelMoE(32, 32, 2, 1, group=group).quantize("fp8")
    for layer, quantized_weight in ((linear, linear.weight), (moe, moe.down)):
        loss = layer(x).sum()
        quantized_weight.load_state_dict(quantized_weight.state_dict())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
