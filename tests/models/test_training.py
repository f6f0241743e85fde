"""Sharded models work with autocast, gradient scalers, activation checkpointing, FSDP2 and CUDA graphs."""

import copy
from itertools import product

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distgemm as dg
from distgemm.cases.compare import assert_error_within_reference
from distgemm.nn.parameters import to_local
from distgemm.spawn.cuda_graph import Graph

from ..marks import PROCESSES
from .families import (
    assert_close,
    assert_shards_match,
    create_tiny_model,
    draw_input_ids,
    get_gradient,
    iter_shard_pairs,
)


def flatten_gradients(model, reference):
    """Return the local gradients of `model` as one vector, and this rank's slices of the reference's as another."""
    _, actual_shards, expected_shards = zip(*iter_shard_pairs(model, reference, get_gradient), strict=True)
    actual = torch.cat([shard.flatten() for shard in actual_shards])
    expected = torch.cat([shard.flatten() for shard in expected_shards])
    return actual, expected


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_autocast_over_fp32_weights_is_as_accurate_as_on_one_device(group, family):
    fp32_reference = create_tiny_model(family, group.device, num_hidden_layers=1, num_experts_per_tok=6)
    autocast_reference = copy.deepcopy(fp32_reference)
    model = dg.parallelize(copy.deepcopy(fp32_reference), group)
    input_ids = draw_input_ids(group.device)
    fp32_reference(input_ids, labels=input_ids).loss.backward()
    for autocast_model in (autocast_reference, model):
        with torch.autocast(group.device.type, torch.bfloat16):
            output = autocast_model(input_ids, labels=input_ids)
        output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    actual, autocast_gradients = flatten_gradients(model, autocast_reference)
    _, fp32_gradients = flatten_gradients(model, fp32_reference)
    assert_error_within_reference(actual, autocast_gradients, fp32_gradients, factor=3)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_an_overflow_on_one_rank_skips_the_step_on_all(group):
    model = dg.parallelize(create_tiny_model("llama", num_hidden_layers=1), group)
    input_ids = draw_input_ids(group.device)
    replicated_weight = model.model.norm.weight
    sharded_weight = model.lm_head.weight
    for fused, uses_torch_scaler in product((False, True), repeat=2):
        scaler = torch.amp.GradScaler(group.device.type, 8.0) if uses_torch_scaler else dg.GradScaler(init_scale=8.0)
        # torch looks only at how the first parameter is sharded.
        optimizer = torch.optim.AdamW([replicated_weight, sharded_weight], fused=fused)
        for overflows in (True, False):
            model.zero_grad()
            previous_values = to_local(replicated_weight).clone()
            with torch.autocast(group.device.type, torch.float16):
                loss = model(input_ids, labels=input_ids).loss
            scaler.scale(loss).backward()
            if overflows and group.rank == 1:
                to_local(sharded_weight.grad)[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            assert to_local(replicated_weight).equal(previous_values) == overflows
            assert scaler.get_scale() == 4.0


@pytest.mark.ranks(2, modes=PROCESSES)
def test_the_distgemm_scaler_also_skips_on_all_ranks_for_plain_tensors(group):
    weight = torch.ones(1, device=group.device, requires_grad=True)
    scaler = dg.GradScaler()
    scaler.scale(weight.sum() * (torch.inf if group.rank else 1)).backward()
    scaler.step(torch.optim.SGD([weight], 1.0))
    assert weight.item() == 1


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize(("family", "compiles"), [("gpt_oss", True), ("llama", False)])
def test_checkpointed_activations_give_the_same_gradients_compiled_or_not(group, family, compiles):
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}  # so that the ranks' graphs differ
    reference = create_tiny_model(family, group.device, num_hidden_layers=1, use_cache=False, **one_head)
    input_ids = draw_input_ids(group.device)
    model = dg.parallelize(copy.deepcopy(reference), group)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # This removes a hook that the compiler cannot trace.
    backend = "inductor" if group.device.type == "cuda" else "aot_eager"
    run_model = torch.compile(model, fullgraph=True, backend=backend) if compiles else model
    (run_model(input_ids, labels=input_ids).loss + reference(input_ids, labels=input_ids).loss).backward()
    assert_shards_match(model, reference, get_gradient)


def train_on_batches(model, batches):
    """Run two clipped AdamW steps on the mean loss of `batches`, and return the optimizer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        loss = sum(model(input_ids, labels=input_ids).loss for input_ids in batches) / len(batches)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return optimizer


@pytest.mark.ranks(4, modes=PROCESSES)
def test_fsdp2_on_a_2d_mesh_trains_saves_and_resumes(group, tmp_path):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    batches = [draw_input_ids(group.device, seed) for seed in range(2)]
    local_batch = batches[mesh["dp"].get_local_rank()]
    with dg.Group(mesh["tp"]) as tp:
        for family in ("llama", "gpt_oss"):
            reference = create_tiny_model(family, group.device, num_hidden_layers=1, intermediate_size=64)
            model = dg.parallelize(copy.deepcopy(reference), tp)
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh["dp"])
            train_on_batches(reference, batches)
            optimizer = train_on_batches(model, [local_batch])

            dg.save_pretrained(model, tmp_path / "weights")
            assert_shards_match(dg.from_pretrained(tmp_path / "weights", group), reference)
            dg.save_checkpoint(tmp_path / "state", model, optimizer)
            resumed = dg.parallelize(create_tiny_model(family, num_hidden_layers=1, intermediate_size=64), group)
            dg.load_checkpoint(tmp_path / "state", resumed, torch.optim.AdamW(resumed.parameters()))
            assert_shards_match(resumed, reference)

        model_with_empty_shard = fully_shard(
            dg.parallelize(create_tiny_model("gpt2", num_attention_heads=1), tp), mesh=mesh["dp"]
        )
        with pytest.raises(ValueError, match=r"c_attn.weight is sharded as \[1, 0\]"):
            model_with_empty_shard(batches[0])


@pytest.mark.ranks(2, modes=("gpus", "shared"))
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_cuda_graph_decodes_as_one_device_does(group, family):
    from transformers import StaticCache

    reference = create_tiny_model(family, group.device).eval()
    input_ids = draw_input_ids(group.device)
    model = dg.parallelize(copy.deepcopy(reference), group)
    cache = StaticCache(reference.config, max_cache_len=16)
    model(input_ids[:, :3], past_key_values=cache)
    token = input_ids[:, 3:4].clone()
    model(token, past_key_values=cache)
    graph = Graph(lambda: model(token, past_key_values=cache).logits, group)
    for position in range(4, 7):
        token.copy_(input_ids[:, position, None])
        assert_close(graph.replay()[:, 0], reference(input_ids).logits[:, position])
