"""The attention projections, norms, embedding, LM head and loss give the results of one device."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.comm.transfer import chunk_sizes
from distgemm.nn.attention import HeadPartition
from distgemm.nn.parameters import get_local_shard, to_local

from ..marks import with_dtensors


def make_random(group, *shape, seed=0):
    return random_normal(*shape, seed=seed, dtype=torch.float32, device=group.device)


def assert_close(actual, expected):
    torch.testing.assert_close(to_local(actual), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def gather_flat_grad(*parameters):
    return torch.cat([parameter.grad.full_tensor().flatten() for parameter in parameters])


def apply_attention(q, k, v):
    """Apply grouped-query attention to tensors of [tokens, heads, head_dim]. A rank may have no heads."""
    if not q.shape[1]:
        return q
    output = F.scaled_dot_product_attention(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), enable_gqa=True)
    return output.transpose(0, 1)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 20))
def test_every_query_head_is_on_one_rank_with_its_kv_head(num_kv_heads, queries_per_kv_head, world_size):
    num_heads = num_kv_heads * queries_per_kv_head
    kv_head_by_query = []
    for rank in range(world_size):
        heads = HeadPartition.create(num_heads, num_kv_heads, rank, world_size)
        for local_kv_head in heads.kv_head_map:
            query_group_size = heads.num_query_heads // len(heads.kv_head_map)
            kv_head_by_query += [heads.kv_heads.start + local_kv_head] * query_group_size
        assert heads.kv_is_sharded or num_kv_heads % world_size
    assert kv_head_by_query == [query // queries_per_kv_head for query in range(num_heads)]


@with_dtensors
def test_attention_with_a_per_head_norm_has_the_gradients_of_one_device(group):
    """Heads may not divide by the world size, and the gradients of replicated parameters accumulate over two steps."""
    sizes = chunk_sizes(5, group.size)
    x = make_random(group, 5, 12)
    grad = make_random(group, 5, 12, seed=1)
    for (num_heads, num_kv_heads), sequence_parallel in itertools.product([(9, 3), (6, 1), (6, 6)], (False, True)):
        options = {"group": group, "sequence_parallel": sequence_parallel}
        token_shards = {group: 0 if sequence_parallel else None}
        torch.manual_seed(0)
        qkv = dg.nn.QKVParallelLinear(12, 4, num_heads, num_kv_heads, **options)
        projection = dg.nn.HeadParallelLinear(12, 4, num_heads, **options)
        input_norm = dg.nn.LayerNorm(12, **options)
        q_norm = dg.nn.RMSNorm(4, group=group, sequence_parallel=True)
        torch.manual_seed(0)
        full_qkv = nn.Linear(12, 4 * (num_heads + 2 * num_kv_heads), device=group.device)
        full_projection = nn.Linear(4 * num_heads, 12, device=group.device)
        full_input_norm = nn.LayerNorm(12, device=group.device)
        full_q_norm = nn.RMSNorm(4, 1e-6, device=group.device)

        for _ in range(2):
            q, k, v = qkv.split(qkv(input_norm(get_local_shard(x, token_shards)), sizes))
            actual = projection(apply_attention(q_norm(q), k, v).flatten(1), sizes)
            actual.backward(get_local_shard(grad, token_shards))
            q, k, v = full_qkv(full_input_norm(x)).view(5, -1, 4).split([num_heads, num_kv_heads, num_kv_heads], 1)
            expected = full_projection(apply_attention(full_q_norm(q), k, v).flatten(1))
            expected.backward(grad)

        assert_close(actual, get_local_shard(expected, token_shards))
        assert_close(gather_flat_grad(qkv.q_weight, qkv.kv_weight), full_qkv.weight.grad.flatten())
        assert_close(gather_flat_grad(qkv.q_bias, qkv.kv_bias), full_qkv.bias.grad)
        assert_close(gather_flat_grad(projection.weight), full_projection.weight.grad.flatten())
        assert_close(gather_flat_grad(projection.bias), full_projection.bias.grad)
        assert_close(input_norm.weight.grad, full_input_norm.weight.grad)
        assert_close(input_norm.bias.grad, full_input_norm.bias.grad)
        assert_close(q_norm.weight.grad, full_q_norm.weight.grad)


@with_dtensors
def test_a_tied_embedding_and_lm_head_match_one_device(group):
    """The vocabulary may be smaller than the world size, or not divide by it."""
    sizes = chunk_sizes(5, group.size)
    for vocab_size, sequence_parallel in itertools.product((2, 50257), (False, True)):
        ids = torch.tensor([0, 1, vocab_size - 1, 1, 0], device=group.device)
        options = {"group": group, "sequence_parallel": sequence_parallel}
        torch.manual_seed(0)
        embedding = dg.nn.VocabParallelEmbedding(vocab_size, 4, padding_idx=-1, **options)
        head = dg.nn.ParallelLMHead(4, vocab_size, **options)
        head.weight = embedding.weight
        torch.manual_seed(0)
        full_embedding = nn.Embedding(vocab_size, 4, padding_idx=-1, device=group.device)
        actual = dg.nn.vocab_parallel_cross_entropy(head(embedding(ids, sizes), sizes), ids.roll(1), group)
        expected = F.cross_entropy(F.linear(full_embedding(ids), full_embedding.weight), ids.roll(1))
        (actual + expected).backward()
        assert_close(actual, expected)
        assert_close(embedding.weight.grad, get_local_shard(full_embedding.weight.grad, {group: 0}))
    if group.device.type == "cpu":  # a GPU would hit a device-side assertion, as for nn.Embedding
        for invalid_id in (-1, vocab_size):
            with pytest.raises(IndexError):
                embedding(ids.fill_(invalid_id), sizes)


@pytest.mark.ranks(2, 3)
def test_vocab_parallel_cross_entropy_matches_torch_for_every_option(group):
    def check_loss_and_gradient(logits, target, **options):
        local_logits = get_local_shard(logits, {group: -1}).clone().requires_grad_()
        full_logits = logits.clone().requires_grad_()
        target = target.to(group.device)
        actual = dg.nn.vocab_parallel_cross_entropy(local_logits, target, group, **options)
        expected = F.cross_entropy(full_logits.movedim(-1, 1), target, **options)
        (actual.sum() + expected.sum()).backward()
        assert_close(actual, expected)
        assert_close(local_logits.grad, get_local_shard(full_logits.grad, {group: -1}))
        return actual

    logits = torch.tensor([[1.0, 2, 3, 4]], device=group.device)
    smoothed_loss = check_loss_and_gradient(logits, torch.tensor([3]), label_smoothing=0.1)
    assert smoothed_loss.item() == pytest.approx(0.5902, abs=1e-4)  # Megatron-LM's smoothing gives another value
    check_loss_and_gradient(logits.where(logits > 2, -torch.inf) + 1e3, torch.tensor([2]))
    check_loss_and_gradient(logits, torch.tensor([-100]))

    logits = make_random(group, 2, 3, 7)
    target = torch.tensor([[0, 6, 2], [2, 3, 5]])
    class_weights = (None, make_random(group, 7).abs())
    for reduction, label_smoothing, weight in itertools.product(("mean", "sum", "none"), (0, 0.3), class_weights):
        check_loss_and_gradient(
            logits, target, reduction=reduction, label_smoothing=label_smoothing, weight=weight, ignore_index=2
        )
    with pytest.raises(ValueError, match=r"target must be torch.int64 \[2, 3\]"):
        dg.nn.vocab_parallel_cross_entropy(logits, target[0], group)
