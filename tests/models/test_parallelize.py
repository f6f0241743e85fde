"""A model from `dg.parallelize` gives the logits, gradients and optimizer steps of one device."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import distgemm as dg
from distgemm.nn.parameters import to_local

from ..marks import PROCESSES
from .families import (
    FAMILY_CONFIGS,
    assert_close,
    assert_logits_and_gradients_match,
    assert_shards_match,
    create_tiny_model,
    draw_input_ids,
    get_gradient,
    list_ep_options,
)


@pytest.mark.ranks(2, 3, modes=PROCESSES)
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_logits_accumulated_gradients_and_greedy_tokens_match_one_device(group, family):
    reference = create_tiny_model(family, group.device)
    for ep in list_ep_options(family, group):
        reference.zero_grad()
        model = dg.parallelize(copy.deepcopy(reference), tp=group, ep=ep)
        assert model.replicated_blocks == {}
        local_element_count = sum(to_local(parameter).numel() for parameter in model.parameters())
        assert local_element_count < 0.7 * sum(parameter.numel() for parameter in reference.parameters())
        for seed in range(2):
            assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device, seed))

    model.config.output_router_logits = False
    reference.config.output_router_logits = False
    input_ids = draw_input_ids(group.device)
    options = {"max_new_tokens": 3, "attention_mask": torch.ones_like(input_ids)}
    assert model.generate(input_ids, **options).equal(reference.generate(input_ids, **options))


def train_with_clipping(model, device):
    """Run 20 AdamW steps, and return each step's gradient norm before clipping."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-5, foreach=True)
    norms = []
    for step in range(20):
        input_ids = draw_input_ids(device, step % 3)
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True))
        optimizer.step()
    return norms


@pytest.mark.ranks(3, modes=PROCESSES)
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_twenty_steps_with_torch_clipping_and_adamw_match_one_device(group, family):
    num_layers = 2 if family == "deepseek_v3" else 1  # Its first layer has no experts.
    reference = create_tiny_model(family, group.device, num_hidden_layers=num_layers, mlp_only_layers=[])
    model = dg.parallelize(copy.deepcopy(reference), tp=group)
    actual_norms = [float(norm.full_tensor()) for norm in train_with_clipping(model, group.device)]
    expected_norms = [float(norm) for norm in train_with_clipping(reference, group.device)]
    assert min(actual_norms + expected_norms) > 0.5  # Every step was clipped.
    assert actual_norms == pytest.approx(expected_norms, rel=1e-3)
    assert_shards_match(model, reference, tolerance=1e-3)


@pytest.mark.ranks(4, modes=PROCESSES)
def test_expert_and_tensor_parallelism_on_one_mesh_match_one_device(group):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("ep", "tp"))
    with dg.Group(mesh["ep"]) as mesh_ep, dg.Group(mesh["tp"]) as mesh_tp:
        cases = (("gpt_oss", mesh_tp, mesh_ep), ("deepseek_v3", mesh_tp, mesh_ep), ("qwen3_moe", None, group))
        for family, tp, ep in cases:
            reference = create_tiny_model(family, group.device)
            model = dg.parallelize(copy.deepcopy(reference), tp=tp, ep=ep)
            assert model.replicated_blocks == {}
            batches = [draw_input_ids(group.device, seed=rank, length=5 + rank) for rank in range(ep.size)]
            expected_outputs = [reference(input_ids, labels=input_ids) for input_ids in batches]
            actual = model(batches[ep.rank], labels=batches[ep.rank])
            assert_close(actual.logits, expected_outputs[ep.rank].logits)
            actual.loss.backward()
            sum(output.loss for output in expected_outputs).backward()
            assert_shards_match(model, reference, get_gradient)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["phi3", "gemma3_text", "gpt_neox"])
def test_other_architectures_are_sharded_as_their_tp_plan_says(group, family):
    reference = create_tiny_model(family, group.device, num_hidden_layers=1, head_dim=4)
    model = dg.parallelize(copy.deepcopy(reference), tp=group)
    assert model.replicated_blocks == {}
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


@pytest.mark.ranks(3, modes=PROCESSES)
def test_without_gather_logits_the_logits_are_sharded_only_in_training(group):
    reference = create_tiny_model("llama", group.device)
    model = dg.parallelize(copy.deepcopy(reference), tp=group, gather_logits=False)
    input_ids = draw_input_ids(group.device)
    labels = input_ids.where(input_ids > 9, -100)

    actual = model(input_ids, labels=labels, num_items_in_batch=5)
    expected = reference(input_ids, labels=labels, num_items_in_batch=5)
    assert_close(actual.logits, expected.logits.chunk(group.size, -1)[group.rank])
    (actual.loss + expected.loss).backward()
    assert_shards_match(model, reference, get_gradient)

    with torch.no_grad():
        actual = model(input_ids, labels=labels)
        expected = reference(input_ids, labels=labels)
    assert_close(actual.logits, expected.logits)
    assert_close(actual.loss, expected.loss)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_ranks_with_different_seeds_agree_on_weights_dropout_and_samples(group):
    from transformers import AutoModelForCausalLM

    def assert_replicated(tensor):
        assert dg.all_gather(tensor.detach()[None], group).eq(tensor).all()

    config = create_tiny_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, num_attention_heads=3).config
    input_ids = draw_input_ids(group.device)
    torch.manual_seed(group.rank)
    model = dg.parallelize(AutoModelForCausalLM.from_config(config), tp=group)
    assert_replicated(to_local(model.transformer.wpe.weight))

    torch.manual_seed(group.rank)
    training_output = model(input_ids, labels=input_ids)
    training_output.loss.backward()
    assert_replicated(to_local(model.transformer.wpe.weight.grad))
    assert not training_output.logits.equal(model.eval()(input_ids).logits)

    attention_mask = torch.ones_like(input_ids)
    assert_replicated(model.generate(input_ids, attention_mask=attention_mask, do_sample=True, max_new_tokens=6))


@pytest.mark.ranks(2, modes=PROCESSES)
def test_unsupported_models_and_groups_are_rejected_before_any_change(group):
    llama = create_tiny_model("llama")
    tied_model = create_tiny_model("llama")
    tied_attention = tied_model.model.layers[1].self_attn
    tied_attention.q_proj.weight = tied_attention.o_proj.weight
    for model, groups, message in (
        (create_tiny_model("bloom"), {"tp": group}, "nothing in BloomForCausalLM would be sharded"),
        (tied_model, {"tp": group}, r"model.layers.1.self_attn.o_proj \(Linear\): its weight is tied to"),
        (
            create_tiny_model("mixtral", intermediate_size=16),
            {"tp": group},
            r"0.mlp.experts .* 16 intermediate features.* \[1, 0\].* use tp.size in \[1\]",
        ),
        (llama, {"tp": group, "ep": group}, "LlamaForCausalLM has no experts"),
        (llama, {}, "must be a dg.Group"),
        (torch.nn.Linear(2, 2), {"tp": group}, "not a decoder"),
    ):
        with pytest.raises(ValueError, match=message):
            dg.parallelize(model, **groups)
        assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
    dg.parallelize(llama, group)
    with pytest.raises(ValueError, match="sharded already"):
        dg.parallelize(llama, group)
