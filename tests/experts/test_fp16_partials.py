"""FP16 experts give one device's result, although each rank's partial sum exceeds FP16's range."""

import pytest
import torch

import distgemm as dg
from distgemm.comm.transfer import chunk_sizes
from distgemm.experts.local_forward import ExpertWeights
from distgemm.experts.peer_dispatcher import DispatchConfig
from distgemm.experts.peer_forward import build_peer_moe
from distgemm.gemm.builder import GemmOptions
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.runtime.inspection import inspect_launch

from ..fused.meta_inputs import H100, make_meta, make_workspace
from ..fused.test_fp16_partials import FP16, assert_same_fp16

NUM_EXPERTS = 4


def test_fp32_combine_kernel_fits_on_an_sm_with_the_gemm():
    experts = ExpertWeights(make_meta(32, 4096, 7168, dtype=FP16), make_meta(32, 7168, 2048, dtype=FP16))
    x = make_meta(2048, 7168, dtype=FP16)
    topk_ids = make_meta(2048, 8, dtype=torch.int32)
    topk_weights = make_meta(2048, 8, dtype=torch.float32)
    config = DispatchConfig(num_experts=256, tokens_per_round=2048, max_tokens=2048)
    options = GemmOptions("swiglu")
    _, launches = build_peer_moe(
        H100, make_workspace(1, 8), x, topk_ids, topk_weights, config, None, options, *experts.to_builder_args()
    )
    kernel_info = inspect_launch(launches[-1], 90)
    assert kernel_info.spills == 0
    assert kernel_info.shared_bytes <= 512


def make_local_inputs(group, num_tokens, hidden_size):
    """Return x, this rank's gate_up and down, and the ids and weights that send every token to all 4 experts.

    Each expert has one active feature, whose gate and up are 1. Experts 0 and 1 each give 40000 for a token, and
    experts 2 and 3 give -40000 and -39968. So do their gradients.
    """
    x = torch.zeros(num_tokens, hidden_size, dtype=FP16, device=group.device)
    x[:, 0] = 1
    gate_up = x.new_zeros(NUM_EXPERTS, 2, 32, hidden_size)
    gate_up[:, :, 0, 0] = 1
    down = x.new_zeros(NUM_EXPERTS, hidden_size, 32)
    down[:, :, 0] = x.new_tensor([40000, 40000, -40000, -39968])[:, None]
    topk_ids = torch.arange(NUM_EXPERTS, device=group.device).repeat(num_tokens, 1)
    topk_weights = torch.ones(num_tokens, NUM_EXPERTS, device=group.device)
    split_sizes = chunk_sizes(NUM_EXPERTS, group.size)
    local_gate_up = gate_up.flatten(1, 2).split(split_sizes)[group.rank]
    local_down = down.split(split_sizes)[group.rank]
    return x, local_gate_up, local_down, topk_ids, topk_weights


@pytest.mark.ranks(2, interpret="both")
@pytest.mark.parametrize("path", ["peer", "nccl"])
def test_combine_sums_in_fp32(group, path):
    shapes = [(3, 64), (300, 512), (300, 68)] if group.device.type == "cuda" else [(3, 64)]
    for num_tokens, hidden_size in shapes:
        x, gate_up, down, topk_ids, topk_weights = make_local_inputs(group, num_tokens, hidden_size)
        options = {"activation": "reglu", "num_experts": NUM_EXPERTS, "max_tokens": num_tokens}
        expected = torch.full(x.shape, 32.0)
        with group.using(path):
            assert_same_fp16(dg.moe(x, gate_up, down, topk_ids, topk_weights, group, **options), expected)
            for trains_gate_up in (False, True):
                gate_up = gate_up.detach().requires_grad_(trains_gate_up)
                output = dg.moe(x.requires_grad_(), gate_up, down, topk_ids, topk_weights, group, **options)
                (grad_x,) = torch.autograd.grad(output, x, x.detach() / 2)
                assert_same_fp16(output, expected)
                assert_same_fp16(grad_x, 32 * x)


@pytest.mark.ranks(2, interpret=True)
def test_gradient_of_down_bias_is_summed_in_fp32(group):
    x, gate_up, down, topk_ids, topk_weights = make_local_inputs(group, 2, 64)
    bias = x.new_zeros(len(down), 64).requires_grad_()
    output = dg.moe(x, 0 * gate_up, 0 * down, topk_ids, topk_weights, group, down_bias=bias, num_experts=NUM_EXPERTS)
    output.backward(torch.full_like(x, {0: 40000, 1: -39968}.get(group.rank, 0)))
    assert_same_fp16(bias.grad, torch.full(bias.shape, 64.0))


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"), interpret=True)  # thread ranks cannot create groups
def test_round_size_accounts_for_fp32_sums(group):
    """16 KiB per rank hold 7 tokens in FP16, but only 3 sums in FP32."""
    inputs = make_local_inputs(group, 5, 1024)
    arena_bytes = get_recv_offset(group.size) + group.size * 2**14
    with dg.Group(group.process_group, arena_bytes=arena_bytes) as small_group:
        output = dg.moe(*inputs, small_group, activation="reglu", num_experts=NUM_EXPERTS, max_tokens=5)
        assert_same_fp16(output, torch.full((5, 1024), 32.0))
