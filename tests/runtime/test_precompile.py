"""Dry runs and compiling ahead of time. CPU tensors replace an H100's, since nothing is launched."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from distgemm.compat.triton_api import INTERPRETED
from distgemm.kernels.comm import bulk, low_latency
from distgemm.runtime import compiler, launch, precompile
from distgemm.runtime.dry_run import enter_dry_run, is_dry_run

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")


def find_missing_kernels(call, counts):
    missing = {}
    with enter_dry_run(lambda name, launch, _: missing.update({name: launch.kernel})):
        for count in counts:
            call(count)
    return missing


def test_other_processes_compile_and_a_second_call_hits_the_cache(mock_gpu_group, monkeypatch):
    x = torch.ones(4, 64).bfloat16()
    weight = torch.ones(64, 64).bfloat16()
    locked_keys = []
    lock_compilation = compiler._lock_compilation
    monkeypatch.setattr(compiler, "_lock_compilation", lambda name: locked_keys.append(name) or lock_compilation(name))
    monkeypatch.setattr(compiler.ASTSource, "make_ir", lambda *_: pytest.fail("compiled in this process"))

    def call(count):
        assert not dg.all_gather(dg.linear(x[:count], weight), mock_gpu_group).any()

    assert dg.prepare(call, 4) == len(locked_keys) == 2
    compiler._compiled.clear()
    assert dg.prepare(call, [3]) == 0
    assert not is_dry_run()


def test_the_sampled_token_counts_cover_the_kernels_of_all_other_counts(mock_gpu_group):
    x, weight = torch.zeros(400, 2048).bfloat16(), torch.zeros(1280, 2048).bfloat16()

    def call(count):
        dg.linear(x[:count], weight)

    assert (
        find_missing_kernels(call, precompile.sample_token_counts(400)).keys()
        >= find_missing_kernels(call, range(66, 401, 3)).keys()
    )


def test_a_dry_run_covers_the_backward_pass_without_peers(mock_gpu_group):
    layer = dg.nn.ParallelMoE(64, 64, 8, 2, group=mock_gpu_group, dtype=torch.bfloat16)
    missing = find_missing_kernels(lambda count: layer(torch.ones(count, 64).bfloat16()).sum().backward(), [40])
    assert {bulk.send_recv_kernel, low_latency.ll_collective_kernel} <= set(missing.values())
    assert not layer.down.grad.any()


def test_a_dry_run_neither_runs_nor_caches_launch_plans(mock_gpu_group, monkeypatch):
    plan_calls = []
    x = torch.ones(2, 64).bfloat16()
    monkeypatch.setattr(launch.plan_factory, "make", lambda *_: lambda *_: plan_calls.append(1) or [x])
    dg.all_reduce(x, mock_gpu_group)
    with pytest.raises(ZeroDivisionError):
        find_missing_kernels(lambda count: [dg.all_reduce(x[:count], mock_gpu_group), 1 / (count - 1)], [2, 1])
    assert len(plan_calls) == 1
    assert [dg.all_reduce(x[:count], mock_gpu_group) is x for count in (2, 1)] == [True, True]


@pytest.mark.parametrize("tokens", [0, [], [4, -1]])
def test_counts_must_be_positive(tokens):
    with pytest.raises(ValueError, match="1 or more"):
        dg.prepare(print, tokens)


@pytest.fixture
def no_compilation(mock_gpu_group, monkeypatch):
    monkeypatch.setattr(launch.KernelLaunch, "compile", lambda *_, **__: None)


@pytest.mark.usefixtures("no_compilation")
@pytest.mark.parametrize("raises", [False, True])
def test_prepare_restores_gradients_buffers_and_generators(raises):
    norm = torch.nn.BatchNorm1d(64)
    weight, scale, table = (torch.ones(shape, requires_grad=True) for shape in ((64, 64), (64,), (4, 64)))
    x = table.bfloat16()  # a part of the graph that is built before the call
    generator = torch.Generator().manual_seed(0)
    gradients = {leaf: torch.full_like(leaf, 3) for leaf in (weight, table, norm.weight)}
    for leaf, gradient in gradients.items():
        leaf.grad = gradient
    expected_states = torch.get_rng_state(), generator.get_state()

    def call(count):
        norm.zero_grad(set_to_none=False)
        hidden = x[:count] + torch.rand(count, 64) + torch.rand(count, 64, generator=generator)
        hidden = checkpoint(lambda hidden: norm(hidden * scale), hidden, use_reentrant=True)
        (dg.linear(hidden.bfloat16(), weight.bfloat16()) + hidden.exp()).sum().backward()
        if raises:
            raise KeyError(count)

    with pytest.raises(KeyError) if raises else nullcontext():
        dg.prepare(call, [2, 4])
    assert all(leaf.grad is gradient and gradient.eq(3).all() for leaf, gradient in gradients.items())
    assert (scale.grad, norm.bias.grad) == (None, None)
    assert (norm.num_batches_tracked.item(), norm.running_mean.any().item()) == (0, False)
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), expected_states)


@pytest.mark.usefixtures("no_compilation")
def test_prepare_keeps_the_statistics_of_a_moe_layer():
    layer = dg.nn.ParallelMoE(64, 64, 8, 2, dtype=torch.float64)  # torch computes FP64, so it also runs for real
    layer(torch.randn(5, 64, dtype=torch.float64))
    expected = layer.load(), layer.aux_loss(), layer.selection_bias.clone()

    def call(count):
        (layer(torch.ones(count, 64, dtype=torch.float64)).sum() + layer.aux_loss()).backward()
        assert layer.load().sum() == 2 * count
        layer.balance()

    dg.prepare(call, 2)
    torch.testing.assert_close((layer.load(), layer.aux_loss(), layer.selection_bias), expected)
    assert all(parameter.grad is None for parameter in layer.parameters())
