"""FP16 attention projections and tensor-parallel experts give one device's result when partials exceed FP16's range."""

import pytest
import torch

import distgemm as dg
from distgemm.nn.parameters import to_local

from ..fused.test_fp16_partials import FP16, assert_same_fp16
from ..marks import PROCESSES
from ..models.families import assert_close, create_tiny_model, draw_input_ids

two_processes = pytest.mark.ranks(2, modes=PROCESSES)


@two_processes
def test_qkv_input_gradient_is_summed_in_fp32(group):
    layer = dg.nn.QKVParallelLinear(8, 1, 2, bias=False, group=group, dtype=FP16)
    weight = torch.tensor([200, -200, 200, -200, 200, -199], dtype=FP16, device=group.device)
    layer.load_full(weight[:, None].expand(6, 8))
    x = weight.new_zeros(3, 8).requires_grad_()
    output = layer(x)
    output.backward(torch.full_like(output, 200))
    assert_same_fp16(x.grad, torch.full(x.shape, 200.0))


def create_expert_weights(expert_count, hidden_size, intermediate_size, device):
    """Return gate_up and down. For x = (1, 0, ...), the first feature gives 80000 and the last gives -79936."""
    gate_up = torch.zeros(expert_count, 2, intermediate_size, hidden_size, dtype=FP16, device=device)
    gate_up[:, 0, :, 0] = 2
    gate_up[:, 1, :, 0] = 1
    down = gate_up.new_zeros(expert_count, hidden_size, intermediate_size)
    down[..., 0] = 40000
    down[..., -1] = -39968
    return gate_up.flatten(1, 2), down


def check_output_and_gradient(layer, token_count, hidden_size, device, expected):
    x = torch.zeros(token_count, hidden_size, dtype=FP16, device=device)
    x[:, 0] = 1
    with torch.no_grad():
        assert_same_fp16(layer(x), torch.full(x.shape, expected))
    output = layer(x.requires_grad_())
    output.backward(x.detach() / 2)
    assert_same_fp16(output, torch.full(x.shape, expected))
    assert_same_fp16(x.grad, expected * x)


@pytest.mark.ranks(2, modes=PROCESSES, interpret="both")
def test_tensor_parallel_moe_sums_fp32_partials(group):
    layer = dg.nn.ParallelMoE(64, 64, 1, 1, tp_group=group, activation="reglu", shared_size=64, dtype=FP16)
    gate_up, down = create_expert_weights(1, 64, 64, group.device)
    shared = {"shared_gate_up": gate_up[0], "shared_down": down[0]}
    layer.load_full({"router": down.new_zeros(1, 64), "gate_up": gate_up, "down": down, **shared})
    token_count = 300 if group.device.type == "cuda" else 3
    check_output_and_gradient(layer, token_count, 64, group.device, 128.0)


@pytest.mark.ranks(2, modes=PROCESSES, interpret=True)
@pytest.mark.parametrize("path", ["peer", "nccl"])
def test_moe_sums_fp32_partials_over_both_groups(group, path):
    """One group is both `group` and `tp_group`. Rank r holds expert r, and a different shard of the features."""
    is_cuda = group.device.type == "cuda"
    token_count = 300 if is_cuda else 3
    hidden_size = 512 if is_cuda else 64
    gate_up, down = create_expert_weights(1, hidden_size, 32, group.device)
    ids = torch.full((token_count, 1), group.rank, device=group.device)
    down[..., -1 if group.rank == 0 else 0] = 0
    if group.rank >= 2:
        down.zero_()

    def run_experts(x):
        options = {"activation": "reglu", "max_tokens": token_count, "tp_group": group}
        return dg.moe(x, gate_up, down, ids, ids.new_ones(ids.shape, dtype=FP16), group, **options)

    with group.using(path):
        check_output_and_gradient(run_experts, token_count, hidden_size, group.device, 64.0)


@two_processes
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_sharded_attention_sums_input_gradients_in_fp32(group, is_compiled):
    """Each of the 4 value features gives a gradient of 80000 in the first head, and of -79936 in the second."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = dg.parallelize(create_tiny_model("llama", **sizes).half(), tp=group)
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        for parameter in attention.parameters():
            to_local(parameter).zero_()
        to_local(attention.v_proj.weight).fill_(40000 if group.rank == 0 else -39968)
        to_local(attention.o_proj.weight)[0] = 2
    x = torch.zeros(1, 1, 8, dtype=FP16, device=group.device, requires_grad=True)
    position_embeddings = model.model.rotary_emb(x, torch.zeros(1, 1, dtype=torch.long, device=group.device))
    forward = torch.compile(attention, fullgraph=True, backend="aot_eager") if is_compiled else attention
    forward(x, position_embeddings=position_embeddings, attention_mask=None)[0].sum().backward()
    assert_same_fp16(x.grad, torch.full(x.shape, 256.0))


@two_processes
def test_fp16_model_with_experts_has_the_gradients_of_one_device(group):
    ids = draw_input_ids(group.device)
    reference = create_tiny_model("mixtral", group.device, num_hidden_layers=1, num_experts_per_tok=6)
    model = dg.parallelize(create_tiny_model("mixtral", num_hidden_layers=1, num_experts_per_tok=6).half(), tp=group)

    def compute_input_gradient(module):
        embeddings = reference.get_input_embeddings()(ids).detach().to(module.dtype).requires_grad_()
        (64 * module(inputs_embeds=embeddings, labels=ids).loss).backward()
        return embeddings.grad.float()

    assert_close(compute_input_gradient(model), compute_input_gradient(reference), tolerance=0.02)
