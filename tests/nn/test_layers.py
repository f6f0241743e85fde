"""The tensor-parallel linear layers give the outputs, gradients and checkpoints of one device."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal
from distgemm.comm.transfer import chunk_sizes
from distgemm.nn.parameters import get_local_shard, to_local
from distgemm.testing import run_ranks

from ..marks import with_dtensors

all_backends = pytest.mark.ranks(2, 3, 4, interpret="both")


class MlpTensors(NamedTuple):
    """These are the parameters of a SwiGLU MLP, or their gradients, in the order of `ParallelMLP.parameters()`."""

    gate_up: torch.Tensor
    gate_up_bias: torch.Tensor
    down: torch.Tensor
    down_bias: torch.Tensor


def make_full_parameters(hidden_size, intermediate_size, dtype, device):
    def make_parameter(*shape, seed):
        return (random_normal(*shape, seed=seed) / 4).to(device, dtype).requires_grad_()

    return MlpTensors(
        gate_up=make_parameter(2 * intermediate_size, hidden_size, seed=0),
        gate_up_bias=make_parameter(2 * intermediate_size, seed=1),
        down=make_parameter(hidden_size, intermediate_size, seed=2),
        down_bias=make_parameter(hidden_size, seed=3),
    )


def mlp_reference(x, full):
    gate, up = F.linear(x, full.gate_up, full.gate_up_bias).chunk(2, -1)
    return F.linear(F.silu(gate) * up, full.down, full.down_bias)


def create_parallel_mlp(group, full, **options):
    hidden_size, intermediate_size = full.down.shape
    mlp = dg.nn.ParallelMLP(hidden_size, intermediate_size, group=group, bias=True, dtype=full.down.dtype, **options)
    mlp.up.load_full(full.gate_up, full.gate_up_bias)
    mlp.down.load_full(full.down, full.down_bias)
    return mlp


def get_local_shards(group, full):
    return MlpTensors(
        gate_up=get_local_shard(full.gate_up.unflatten(0, (2, -1)), {group: 1}),
        gate_up_bias=get_local_shard(full.gate_up_bias.unflatten(0, (2, -1)), {group: 1}),
        down=get_local_shard(full.down, {group: 1}),
        down_bias=full.down_bias,
    )


@all_backends
@pytest.mark.parametrize("path", ["bulk", "auto"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(("token_count", "intermediate_size"), [(24, 192), (2, 2)], ids=["full", "empty shards"])
def test_output_and_gradients_match_one_device(group, path, sequence_parallel, token_count, intermediate_size):
    sizes = chunk_sizes(token_count, group.size)
    x = random_normal(token_count, 3, 64, seed=8, device=group.device)
    grad = random_normal(token_count, 3, 64, seed=9, device=group.device)

    def get_local_tokens(tensor):
        return tensor.split(sizes)[group.rank] if sequence_parallel else tensor

    def run_reference(dtype):
        full_x = x.to(dtype, copy=True).requires_grad_()
        full = make_full_parameters(64, intermediate_size, dtype, group.device)
        output = mlp_reference(full_x, full)
        grad_x, *parameter_grads = torch.autograd.grad(output, (full_x, *full), grad.to(dtype))
        local_grads = get_local_shards(group, MlpTensors._make(parameter_grads))
        return get_local_tokens(output), get_local_tokens(grad_x), *local_grads

    full = make_full_parameters(64, intermediate_size, x.dtype, group.device)
    mlp = create_parallel_mlp(group, full, sequence_parallel=sequence_parallel)
    local_x = get_local_tokens(x).clone().requires_grad_()
    with group.using(path):
        output = mlp(local_x, sizes)
        output.backward(get_local_tokens(grad))
    results = [output, local_x.grad, *(to_local(parameter.grad) for parameter in mlp.parameters())]
    error_factor = 2 if intermediate_size > 2 else 6  # tiny tensors have too few values to average their errors
    for actual, reference, exact in zip(results, run_reference(x.dtype), run_reference(torch.float64), strict=True):
        assert_error_within_reference(actual, reference, exact, factor=error_factor)


@all_backends
def test_gather_output_and_an_unsharded_input_match_one_device(group):
    full = make_full_parameters(10, 7, torch.float32, group.device)
    x = random_normal(5, 7, seed=0, dtype=torch.float32, device=group.device).requires_grad_()
    expected = F.linear(x, full.down, full.down_bias)
    (expected_grad,) = torch.autograd.grad(expected.square().sum(), x)
    column_parallel = dg.nn.ColumnParallelLinear(7, 10, group=group, gather_output=True)
    row_parallel = dg.nn.RowParallelLinear(7, 10, group=group, input_is_parallel=False)
    for layer in (column_parallel, row_parallel):
        layer.load_full(full.down, full.down_bias)
        actual = layer(x)
        torch.testing.assert_close(actual, expected)
        (actual_grad,) = torch.autograd.grad(actual.square().sum(), x)
        torch.testing.assert_close(actual_grad, expected_grad)


@pytest.mark.ranks(2, interpret="both")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_row_parallel_bias_is_added_once_not_once_per_rank(group, sequence_parallel):
    layer = dg.nn.RowParallelLinear(8, 3, group=group, sequence_parallel=sequence_parallel)
    layer.load_full(torch.zeros(3, 8), torch.full((3,), 100.0))
    output = layer(torch.ones(4, 4, device=group.device))
    output.sum().backward()
    assert output.unique().tolist() == [100]
    assert to_local(layer.bias.grad).tolist() == [4, 4, 4]


@pytest.mark.ranks(1, 2, 3, modes=("gpus", "shared", "cpu"))
def test_a_seed_gives_the_weights_of_nn_linear_for_any_world_size(group):
    torch.manual_seed(0)
    mlp = dg.nn.ParallelMLP(6, 10, group=group, bias=True)
    torch.manual_seed(0)
    reference = torch.nn.Sequential(
        torch.nn.Linear(6, 20, device=group.device), torch.nn.Linear(10, 6, device=group.device)
    )
    for actual, expected in zip(mlp.parameters(), reference.parameters(), strict=True):
        assert isinstance(actual, DTensor)
        assert_equal(actual.full_tensor().reshape(expected.shape), expected)


@pytest.mark.ranks(2, 3, interpret=True)
def test_a_later_layer_does_not_overwrite_what_an_earlier_one_saved(group):
    """Both layers all-gather into the same workspace before either backward pass runs."""
    full = make_full_parameters(32, 48, torch.float32, group.device)
    x = random_normal(4 * group.size, 32, seed=7, dtype=torch.float32, device=group.device)
    first = create_parallel_mlp(group, full, sequence_parallel=True)
    second = create_parallel_mlp(group, full, sequence_parallel=True)
    with group.using("bulk"):
        second(first(x.chunk(group.size)[group.rank])).sum().backward()

    detached = MlpTensors._make(parameter.detach() for parameter in full)
    mlp_reference(mlp_reference(x, full), detached).sum().backward()
    expected_grads = get_local_shards(group, MlpTensors._make(parameter.grad for parameter in full))
    for parameter, expected_grad in zip(first.parameters(), expected_grads, strict=True):
        torch.testing.assert_close(to_local(parameter.grad), expected_grad, rtol=1e-4, atol=1e-3)


@pytest.mark.ranks(2, modes=("gpus", "sliced"))
def test_layers_share_the_workspace_and_keep_no_buffers(group):
    layers = [dg.nn.ParallelMLP(256, 512, group=group, sequence_parallel=True, dtype=torch.bfloat16) for _ in range(8)]
    x = random_normal(2048, 256, seed=0, device=group.device)
    allocated_bytes = []
    for layer in layers:
        with torch.no_grad():
            layer(x)
        dg.barrier(group)
        allocated_bytes.append(torch.cuda.memory_allocated())
        dg.barrier(group)
    assert max(allocated_bytes[1:]) - allocated_bytes[0] < 2**16
    assert group.peer_transport.workspace.memory.nbytes <= 512 * 2**20


@with_dtensors
def test_torch_gradient_clipping_and_adamw_match_one_device(group):
    full = make_full_parameters(8, 10, torch.float32, group.device)
    x = random_normal(6, 8, seed=7, dtype=torch.float32, device=group.device)
    mlp = create_parallel_mlp(group, full)

    def train_model(forward, parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.01, eps=0.1, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
            optimizer.step()

    train_model(mlp, list(mlp.parameters()))
    train_model(partial(mlp_reference, full=full), list(full))
    for actual, expected in zip(mlp.parameters(), get_local_shards(group, full), strict=True):
        torch.testing.assert_close(to_local(actual), expected)


def test_fused_weights_load_on_other_world_sizes_unless_a_file_is_missing(tmp_path):
    def create_state_dict(group, seed):
        torch.manual_seed(seed)
        options = {"group": group, "bias": True}
        mlp = dg.nn.ParallelMLP(8, 10, **options)
        projections = [dg.nn.QKVParallelLinear(8, 2, 6, num_kv_heads, **options) for num_kv_heads in (2, 3)]
        return torch.nn.Sequential(mlp, *projections).state_dict()

    def gather_state_dict(state_dict):
        return {name: tensor.full_tensor() for name, tensor in state_dict.items()}

    def save_checkpoint(group):
        state_dict = create_state_dict(group, seed=0)
        dcp.save(state_dict, checkpoint_id=tmp_path)
        return gather_state_dict(state_dict)

    def load_checkpoint(group):
        state_dict = create_state_dict(group, seed=1)
        dcp.load(state_dict, checkpoint_id=tmp_path)
        return gather_state_dict(state_dict)

    def assert_load_fails(group):
        with pytest.raises(dcp.CheckpointException, match="__1_0.distcp"):
            load_checkpoint(group)

    run_on_ranks = partial(run_ranks, mode="shared" if torch.cuda.is_available() else "cpu")
    saved = run_on_ranks(save_checkpoint, 2)[0]
    for world_size in (1, 3):
        torch.testing.assert_close(run_on_ranks(load_checkpoint, world_size)[0], saved, rtol=0, atol=0)
    (tmp_path / "__1_0.distcp").unlink()
    run_on_ranks(assert_load_fails, 3)
