"""FP8 training casts the operands of the forward, dgrad and wgrad GEMMs by rows."""

from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.nn.parameters import get_local_shard, to_local
from distgemm.ops import fp8
from distgemm.ops.fp8 import maybe_wrap_fp8

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2


def fake_quantize_rows(x, dtype):
    scales = x.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    return (x / scales).to(dtype).float() * scales


def fp8_gemm_reference(a, b, a_dtype):
    """Compute `a @ b.T` in torch, with `a` cast to `a_dtype` and `b` to E4M3."""
    return fake_quantize_rows(a, a_dtype) @ fake_quantize_rows(b, E4M3).T


def sum_partial_gemms(a, b, a_dtype):
    """Compute `a @ b.T` as two ranks do that each hold half of K, and scale their halves separately."""
    shards = zip(a.chunk(2, 1), b.chunk(2, 1), strict=True)
    return sum(fp8_gemm_reference(a_shard, b_shard, a_dtype) for a_shard, b_shard in shards)


def assert_close(actual, expected):
    """Use a tolerance far below the quantization error of FP8, which is 3% or more."""
    assert (actual - expected).norm() <= 5e-3 * expected.norm()


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_each_gemm_casts_operands_to_e4m3_and_gradients_to_e5m2(group, sequence_parallel):
    x, weight, grad = (random_normal(64, 64, seed=seed, dtype=torch.float32, device=group.device) for seed in range(3))
    grad = grad * 1e-7
    token_shards = {group: 0 if sequence_parallel else None}
    row_shards = {group: 0}
    column_shards = {group: 1}
    expected_grad_weight = fp8_gemm_reference(grad.T, x.T, E5M2)

    def run_layer(layer_class, local_x, local_grad):
        layer = dg.nn.use_fp8(layer_class(64, 64, False, group=group, sequence_parallel=sequence_parallel))
        layer.load_full(weight)
        local_x = local_x.clone().requires_grad_()
        output = layer(local_x)
        output.backward(local_grad)
        return output, local_x.grad, to_local(layer.weight.grad)

    output, grad_x, grad_weight = run_layer(
        dg.nn.ColumnParallelLinear, get_local_shard(x, token_shards), get_local_shard(grad, column_shards)
    )
    assert_close(output, get_local_shard(fp8_gemm_reference(x, weight, E4M3), column_shards))
    assert_close(grad_x, get_local_shard(sum_partial_gemms(grad, weight.T, E5M2), token_shards))
    assert_close(grad_weight, get_local_shard(expected_grad_weight, row_shards))

    output, grad_x, grad_weight = run_layer(
        dg.nn.RowParallelLinear, get_local_shard(x, column_shards), get_local_shard(grad, token_shards)
    )
    assert_close(output, get_local_shard(sum_partial_gemms(x, weight, E4M3), token_shards))
    assert_close(grad_x, get_local_shard(fp8_gemm_reference(grad, weight.T, E5M2), column_shards))
    assert_close(grad_weight, get_local_shard(expected_grad_weight, column_shards))


@pytest.mark.ranks(2, interpret=True)
def test_a_rank_with_an_empty_weight_shard_also_sends_fp8_rows(group):
    layer = dg.nn.use_fp8(dg.nn.ColumnParallelLinear(32, 1, False, group=group, sequence_parallel=True))
    layer.load_full(torch.ones(1, 32))
    output = layer(torch.ones(2, 32, device=group.device))
    assert_close(output.cpu(), torch.full((4, 1 - group.rank), 32.0))


@pytest.mark.ranks(1, modes=("cpu",))
def test_use_fp8_switches_every_parallel_linear_layer_except_the_lm_head(group):
    mlp = dg.nn.ParallelMLP(4, 4, group=group)
    qkv = dg.nn.QKVParallelLinear(4, 2, 2, group=group)
    projection = dg.nn.HeadParallelLinear(4, 2, 2, group=group)
    head = dg.nn.ParallelLMHead(4, 4, group=group)
    model = torch.nn.ModuleList([mlp, qkv, projection, head])
    for enabled in (True, False):
        dg.nn.use_fp8(model, enabled)
        assert all(layer.uses_fp8 is enabled for layer in (mlp.up, mlp.down, qkv, projection))
        assert head.uses_fp8 is None


def test_a_layer_that_use_fp8_would_miss_cannot_run():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(AttributeError, match="uses_fp8"):
        maybe_wrap_fp8(layer, layer.weight)


def test_a_module_without_parallel_layers_is_rejected():
    with pytest.raises(ValueError, match="Linear has no parallel linear layer"):
        dg.nn.use_fp8(torch.nn.Linear(2, 2))


@pytest.mark.ranks(1, interpret=True)
def test_a_gpu_without_fp8_casts_the_weight_with_torch(group):
    """Triton cannot compile the quantization kernel for Ampere."""
    weight = random_normal(64, 64, seed=0, dtype=torch.float32, device=group.device)
    with mock.patch.object(fp8, "supports_fp8", return_value=False), mock.patch.object(fp8, "run_builder") as launch:
        quantized = fp8.cast_to_fp8(weight, "fp8")
    launch.assert_not_called()
    assert_close(quantized.dequantize(), fake_quantize_rows(weight, E4M3))
