"""Layers and sharded models get one device's initial weights, whatever the ranks' seeds."""

import copy

import pytest
import torch
from torch import nn

import distgemm as dg

from ..marks import PROCESSES
from .families import BASE_CONFIG, FAMILY_CONFIGS, assert_shards_match, create_tiny_model

on_two_processes = pytest.mark.ranks(2, modes=PROCESSES)
LAYERS = {
    "moe": lambda **options: dg.nn.ParallelMoE(8, 8, 4, 2, **options),
    "column": lambda **options: dg.nn.ColumnParallelLinear(8, 6, **options),
    "row": lambda **options: dg.nn.RowParallelLinear(8, 6, **options),
    "qkv": lambda **options: dg.nn.QKVParallelLinear(8, 4, 2, 1, **options),
    "head": lambda **options: dg.nn.HeadParallelLinear(8, 4, 3, **options),
    "embedding": lambda **options: dg.nn.VocabParallelEmbedding(7, 4, **options),
}


@on_two_processes
@pytest.mark.parametrize("name", LAYERS)
def test_layers_draw_from_the_first_ranks_generator(group, name):
    torch.manual_seed(0)
    reference = LAYERS[name](group=group)
    torch.manual_seed(group.rank)
    constructed = LAYERS[name](group=group)
    assert torch.initial_seed() == group.rank
    materialized = LAYERS[name](group=group, device="meta").to_empty(device=group.device)
    torch.manual_seed(group.rank)
    materialized.reset_parameters()
    for layer in (constructed, materialized):
        for actual, expected in zip(layer.parameters(), reference.parameters(), strict=True):
            assert actual.to_local().equal(expected.to_local())


@on_two_processes
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_init_weights_after_to_empty_gives_the_weights_of_one_device(group, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **BASE_CONFIG | FAMILY_CONFIGS[family])
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(config)
    model = dg.parallelize(copy.deepcopy(reference), group)
    for target_model, seed in ((reference, 0), (model, group.rank)):
        target_model.to_empty(device=group.device)
        for tensor in (*target_model.parameters(), *target_model.buffers()):
            tensor.detach().fill_(torch.nan)
        torch.manual_seed(seed)
        target_model.init_weights()
    assert_shards_match(model, reference)
    for actual, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert actual.equal(expected)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == config.tie_word_embeddings


@on_two_processes
def test_init_weights_keeps_initialized_weights_and_reset_parameters_uses_the_full_shape(group):
    reference = create_tiny_model("llama", group.device, num_hidden_layers=1)
    model = dg.parallelize(copy.deepcopy(reference), group)
    model.init_weights()
    assert_shards_match(model, reference)
    for target_model, seed in ((reference, 0), (model, group.rank)):
        torch.manual_seed(seed)
        for module in target_model.model.layers[0].self_attn.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
    assert_shards_match(model, reference)
