"""A sharded model's random values are equal on replicated activations, and independent on sharded ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.compat.random_patches import patch_overridable_random_functions
from distgemm.models.randomness.mode import call_in_random_mode, get_random_mode
from distgemm.nn.parameters import to_local
from distgemm.spawn.cuda_graph import Graph

from ..marks import PROCESSES
from .families import assert_close, create_tiny_model, draw_input_ids

on_two_processes = pytest.mark.ranks(2, modes=PROCESSES)
GPT2_DROPOUT = {"attn_pdrop": 0.5, "resid_pdrop": 0.3, "embd_pdrop": 0.3}


def gather_values(tensor, group):
    return dg.all_gather(tensor.detach()[None], group)


def assert_replicated(tensor, group):
    assert gather_values(tensor, group).eq(tensor).all()


def assert_independent_masks(mask, group):
    first, second = gather_values(mask.float(), group)
    assert 0.4 < first.mean() < 0.6
    assert 0.4 < (first == second).float().mean() < 0.6


def create_model(family, group, **settings):
    return dg.parallelize(create_tiny_model(family, num_hidden_layers=1, use_cache=False, **settings), group).train()


def compile_function(function, group):
    return torch.compile(function, fullgraph=True, backend="inductor" if group.device.type == "cuda" else "aot_eager")


def compute_gradients(model, input_ids, seed):
    model.zero_grad()
    torch.manual_seed(seed)
    model(input_ids, labels=input_ids).loss.backward()
    return torch.cat([to_local(parameter.grad).flatten() for parameter in model.parameters()])


def extract_attention_mask(group, query):
    """With uniform attention weights and identity values, the output is the dropout mask."""
    value = torch.eye(32, device=group.device).expand_as(query)
    output = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    return output != 0


@on_two_processes
@pytest.mark.parametrize(("family", "rates"), [("llama", {"attention_dropout": 0.5}), ("gpt2", GPT2_DROPOUT)])
def test_heads_on_different_ranks_get_independent_masks_from_equal_seeds(group, family, rates):
    model = create_model(family, group, num_attention_heads=2, num_key_value_heads=2, **rates)
    model.set_attn_implementation("eager")
    torch.manual_seed(0)
    weights = model(draw_input_ids(group.device, length=32), output_attentions=True).attentions[0]
    assert_independent_masks(weights[..., torch.ones(32, 32, device=group.device).tril().bool()] == 0, group)
    assert_replicated(torch.rand(4, device=group.device), group)  # equal generators stay equal


@on_two_processes
@pytest.mark.parametrize("compiles", [False, True])
def test_every_kind_of_draw_is_independent_on_shards_and_equal_on_replicas(group, compiles):
    def draw_masks(x, is_sharded):
        get_random_mode().is_sharded = is_sharded
        noise = torch.empty_like(x).uniform_()
        return F.dropout(x + 1, 0.5) != 0, noise < 0.5, torch.randn_like(x) < 0, extract_attention_mask(group, x)

    def draw_both_kinds(x):
        return [
            call_in_random_mode(draw_masks, (x, is_sharded), {}, group, is_sharded_block=True)
            for is_sharded in (True, False)
        ]

    patch_overridable_random_functions()
    run = compile_function(draw_both_kinds, group) if compiles else draw_both_kinds
    for seed in (0, group.rank):
        torch.manual_seed(seed)
        sharded_masks, replicated_masks = run(torch.zeros(1, 2, 32, 32, device=group.device))
        for sharded_mask, replicated_mask in zip(sharded_masks, replicated_masks, strict=True):
            assert_independent_masks(sharded_mask, group)
            assert_replicated(replicated_mask, group)


@on_two_processes
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("starcoder2", {"attention_dropout": 0.5, "residual_dropout": 0.3, "embedding_dropout": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.5}),
    ],
)
def test_replicas_agree_with_different_seeds_and_uneven_heads(group, family, settings):
    model = create_model(family, group, num_attention_heads=3, num_key_value_heads=3, **settings)
    input_ids = draw_input_ids(group.device)
    torch.manual_seed(group.rank)
    output = model(input_ids, labels=input_ids)
    output.loss.backward()
    assert_replicated(model.model(input_ids).last_hidden_state, group)
    assert_replicated(to_local(model.model.layers[0].input_layernorm.weight.grad), group)
    assert not output.logits.equal(model(input_ids).logits)


@on_two_processes
def test_a_hook_that_adds_noise_keeps_replicas_equal(group):
    model = create_model("llama", group)
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: output + torch.rand_like(output))
    torch.manual_seed(group.rank)
    assert_replicated(model(draw_input_ids(group.device), output_hidden_states=True).hidden_states[-1], group)


@on_two_processes
def test_checkpointing_recomputes_the_same_masks(group):
    model = create_model("gpt2", group, **GPT2_DROPOUT)
    input_ids = draw_input_ids(group.device)
    expected = compute_gradients(model, input_ids, group.rank)
    for use_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert_close(compute_gradients(model, input_ids, group.rank), expected)
    assert not compute_gradients(model, input_ids, 7).allclose(expected)


@on_two_processes
def test_a_compiled_checkpointed_block_differentiates_the_masks_of_its_forward_pass(group):
    attention = create_model("gpt2", group, **GPT2_DROPOUT).transformer.h[0].attn
    x = random_normal(2, 7, 24, seed=0, dtype=torch.float32, device=group.device).requires_grad_()
    backend = "inductor" if group.device.type == "cuda" else "aot_eager_decomp_partition"

    @torch.compile(fullgraph=True, backend=backend)
    def compute_loss(x):
        return checkpoint(lambda x: attention(x)[0].square().sum(), x, use_reentrant=False)

    torch.manual_seed(group.rank)
    compute_loss(x).backward()
    assert_replicated(x.grad, group)
    losses = []
    for step in (0.01, -0.02):
        x.detach().add_(x.grad / x.grad.norm(), alpha=step)
        torch.manual_seed(group.rank)
        losses.append(compute_loss(x).item())
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(x.grad.norm().item(), rel=0.03)


@on_two_processes
def test_a_model_without_dropout_intercepts_nothing_until_a_rate_is_set(group):
    model = create_model("llama", group)
    modes = []
    attention = model.model.layers[0].self_attn
    attention.o_proj.register_forward_hook(lambda *_: modes.append(get_random_mode() is not None))
    initial_state = torch.get_rng_state()
    model(draw_input_ids(group.device))
    assert torch.get_rng_state().equal(initial_state)
    attention.attention_dropout = 0.5
    model(draw_input_ids(group.device))
    model.eval()(draw_input_ids(group.device))
    assert modes == [False, True, False]


@pytest.mark.ranks(2, modes=("gpus", "shared"))
@torch.no_grad()
def test_each_replay_of_a_cuda_graph_draws_new_masks(group):
    query = torch.zeros(1, 2, 32, 32, device=group.device)

    def draw_masks():
        replicated_mask = F.dropout(query + 1, 0.5) != 0
        get_random_mode().is_sharded = True
        return replicated_mask, extract_attention_mask(group, query)

    def run_block():
        return call_in_random_mode(draw_masks, (), {}, group, is_sharded_block=True)

    torch.manual_seed(0)
    run_block()
    graph = Graph(run_block, group)
    previous_masks = [mask.clone() for mask in graph.replay()]
    replicated_mask, sharded_mask = graph.replay()
    assert_replicated(replicated_mask, group)
    assert_independent_masks(sharded_mask, group)
    assert not replicated_mask.equal(previous_masks[0])
    assert not sharded_mask.equal(previous_masks[1])
