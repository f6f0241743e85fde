"""All ranks of a tensor-parallel group generate the same tokens."""

import random

import pytest
import torch

import distgemm as dg

from ..marks import PROCESSES
from .families import create_tiny_model, draw_input_ids

on_two_processes = pytest.mark.ranks(2, modes=PROCESSES)


def create_models(group):
    settings = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    reference = create_tiny_model("llama", group.device, **settings).eval()
    model = dg.parallelize(create_tiny_model("llama", **settings), group).eval()
    return reference, model


def generate_tokens(model, **options):
    input_ids = draw_input_ids(model.device)
    mask = torch.ones_like(input_ids)
    return model.generate(input_ids, attention_mask=mask, max_new_tokens=6, min_new_tokens=6, **options)


def assert_replicated(tensor, group):
    assert dg.all_gather(tensor[None], group).eq(tensor).all()


@on_two_processes
def test_sharding_and_greedy_generation_leave_the_generator_unchanged(group):
    model = create_tiny_model("llama", num_hidden_layers=1).eval()
    initial_state = torch.manual_seed(group.rank).get_state()
    generate_tokens(dg.parallelize(model, group))
    assert torch.get_rng_state().equal(initial_state)


@on_two_processes
def test_all_ranks_sample_what_one_device_samples_from_the_first_seed(group):
    reference, model = create_models(group)
    torch.manual_seed(0)
    expected = [generate_tokens(reference, do_sample=True) for _ in range(2)]
    torch.manual_seed(group.rank)
    for expected_tokens in expected:
        assert generate_tokens(model, do_sample=True).equal(expected_tokens)
    assert torch.initial_seed() == group.rank


@on_two_processes
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_criterion_that_fires_on_one_rank_stops_all(group, num_beams):
    _, model = create_models(group)
    criteria = [lambda input_ids, scores: input_ids.new_full(input_ids.shape[:1], input_ids.shape[1]) >= 10]
    local_criteria = criteria if group.rank == 1 else []
    assert generate_tokens(model, num_beams=num_beams, stopping_criteria=local_criteria).shape == (2, 10)
    assert generate_tokens(model, num_beams=num_beams, max_time=1e-9 if group.rank else 1e9).shape == (2, 8)


@on_two_processes
def test_a_logits_processor_that_depends_on_the_rank_gives_the_first_ranks_tokens(group):
    def create_processors(seed):
        generator = random.Random(seed)
        return [lambda input_ids, scores: scores.roll(generator.randrange(53), -1)]

    reference, model = create_models(group)
    expected = generate_tokens(reference, logits_processor=create_processors(0))
    assert generate_tokens(model, logits_processor=create_processors(group.rank)).equal(expected)


@on_two_processes
def test_continuous_batching_samples_the_same_valid_tokens_on_all_ranks(group):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    reference, model = create_models(group)
    prompts = [[5, 6, 7], [9, 8]]
    sampling = GenerationConfig(max_new_tokens=8, do_sample=True, top_k=2, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, block_size=16)
    torch.manual_seed(group.rank)
    results = model.generate_batch(prompts, generation_config=sampling, continuous_batching_config=batching)
    for prompt, result in zip(prompts, results.values(), strict=True):
        sequence = torch.tensor(prompt + result.generated_tokens, device=group.device)
        assert len(sequence) == len(prompt) + 8
        assert_replicated(sequence, group)
        top_tokens = reference(sequence[None]).logits[0, len(prompt) - 1 : -1].topk(2).indices
        assert top_tokens.eq(sequence[len(prompt) :, None]).any(-1).all()
