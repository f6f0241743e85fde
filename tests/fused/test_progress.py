"""Overlapped operations finish while another kernel occupies all SMs but one."""

import pytest
import torch
import triton
import triton.language as tl

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs, random_normal, random_ternary
from distgemm.runtime.driver import LaunchDims, PackedLaunch
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import get_target
from distgemm.spawn.cuda_graph import Graph


@triton.jit
def occupy_sm_kernel(stop_flag):
    """Spin until `stop_flag` is set, or for 5 seconds."""
    start_ns = tl.extra.cuda.globaltimer()
    while (tl.load(stop_flag, volatile=True) == 0) & (tl.extra.cuda.globaltimer() - start_ns < 5_000_000_000):
        tl.inline_asm_elementwise("nanosleep.u32 1000000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


def make_prefill_step(group):
    xs = make_rank_inputs(group, 2048, 512)
    weights = make_rank_inputs(group, 512, 512, seed=1)

    def run_step():
        hidden = dg.all_gather_linear(xs[group.rank], weights[0], group)
        return dg.linear_reduce_scatter(hidden.sign(), weights[group.rank], group)

    return run_step


def make_decode_step(group):
    """A standalone Hopper GEMM would split so long a K over a cluster, whose CTAs must all be resident at once."""
    x = random_ternary(4, 8192, seed=group.rank, device=group.device)
    weight = random_normal(512, 8192, seed=1, device=group.device)
    int4_weight = dg.quantize(weight, "int4")
    return lambda: dg.linear_all_reduce(x, int4_weight, group) + dg.all_gather_linear(x, weight, group)[:4]


def make_moe_step(group):
    x = random_ternary(600, 256, seed=0, device=group.device)
    gate_up = random_ternary(2, 256, 256, seed=0, device=group.device)
    down = random_ternary(2, 256, 128, seed=0, device=group.device)
    logits = random_normal(600, 2 * group.size, seed=group.rank, dtype=torch.float32, device=group.device)
    topk_weights, topk_ids = logits.topk(2)
    return lambda: dg.moe(x, gate_up, down, topk_ids, topk_weights, group, max_tokens=600)


@pytest.mark.ranks(2, modes=("gpus", "shared"), env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
@pytest.mark.parametrize("uses_graph", [False, True])
@pytest.mark.parametrize("make_step", [make_prefill_step, make_moe_step, make_decode_step])
def test_operations_finish_with_one_free_sm_and_one_connection(group, make_step, uses_graph):
    step = make_step(group)
    with group.using("peer"):
        expected = step()
        run = Graph(step, group).replay if uses_graph else step
        stop_flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        side_stream = torch.cuda.Stream()
        done_event = torch.cuda.Event()
        target = get_target(group.device.index)
        compiled = KernelLaunch(occupy_sm_kernel, 1, (stop_flag,), launch_pdl=False).compile(target.arch)
        dims = LaunchDims(target.sms - 1, 1, target.shared_bytes)  # each CTA takes all of an SM's shared memory
        dg.barrier(group)
        PackedLaunch(compiled, group.device.index, dims, side_stream.cuda_stream, [stop_flag.data_ptr()])()
        actual = run()
    done_event.record()
    done_event.synchronize()
    sms_stayed_occupied = not side_stream.query()
    stop_flag.fill_(1)
    side_stream.synchronize()
    assert sms_stayed_occupied
    assert_equal(actual, expected)
