"""The fused rotary embedding has the values and derivatives of transformers', and replaces only Llama's formula."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.models import rope
from distgemm.models.hf_compat.rope_patch import patch_rope

from ..marks import on_device
from .families import create_tiny_model, draw_input_ids


@on_device
@pytest.mark.parametrize(("num_heads", "head_dim", "cos_batch_size"), [(40, 24, 1), (3, 128, 2)])
def test_the_kernel_and_its_gradient_match_transformers(group, num_heads, head_dim, cos_batch_size):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def compute_outputs_and_gradients(rope_function):
        q = random_ternary(2, 3, num_heads, head_dim, seed=num_heads, device=group.device).requires_grad_()
        k = random_ternary(2, 3, 2, head_dim, seed=2, device=group.device).requires_grad_()
        cos = random_ternary(cos_batch_size, 3, head_dim, seed=0, device=group.device)
        sin = random_ternary(cos_batch_size, 3, head_dim, seed=1, device=group.device)
        outputs = rope_function(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        output_gradients = [random_ternary(*output.shape, seed=5).to(output) for output in outputs]
        return *outputs, *torch.autograd.grad(outputs, (q, k), output_gradients)

    actual_results = compute_outputs_and_gradients(rope._RopeFunction.apply)
    expected_results = compute_outputs_and_gradients(apply_rotary_pos_emb)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_equal(actual, expected)


def rotate_reference(q, k, cos, sin):
    return tuple(x * cos[:, None] + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin[:, None] for x in (q, k))


@on_device
def test_a_gradient_penalty_and_a_tangent_match_torch(group):
    options = {"dtype": torch.float32, "device": group.device}
    q, k = (random_normal(1, 2, 3, 8, seed=seed, **options) for seed in (0, 1))
    cos, sin = (random_normal(1, 3, 8, seed=seed, **options) for seed in (2, 3))

    def compute_derivatives(rotate):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(rotate(forward_ad.make_dual(q, k), k, cos, sin)[0]).tangent
        leaves = (q.clone().requires_grad_(), k.clone().requires_grad_())
        loss = torch.mul(*rotate(*leaves, cos, sin)).sum()
        penalty = torch.mul(*torch.autograd.grad(loss, leaves, create_graph=True)).sum()
        return tangent, torch.autograd.grad(loss + penalty, leaves)

    actual = compute_derivatives(partial(rope.apply_rope, rotate_reference))
    torch.testing.assert_close(actual, compute_derivatives(rotate_reference), rtol=1e-4, atol=1e-4)


@on_device
@pytest.mark.parametrize(("family", "expected_launch_count"), [("llama", 1), ("gpt_oss", 0)])
@torch.no_grad()
def test_only_models_with_llamas_formula_launch_the_kernel(group, family, expected_launch_count):
    reference = create_tiny_model(family, group.device, num_hidden_layers=1).eval()
    input_ids = draw_input_ids(group.device)[:1, :3]
    with mock.patch.object(rope, "run_builder", wraps=rope.run_builder) as run_builder:
        model = dg.parallelize(copy.deepcopy(reference), group)
        logits = model(input_ids).logits
    assert model.replicated_blocks == {}
    assert run_builder.call_count == expected_launch_count
    torch.testing.assert_close(logits, reference(input_ids).logits, rtol=1e-4, atol=1e-4)


def test_an_embedding_that_pairs_other_features_is_not_patched():
    from transformers.models.cohere.modeling_cohere import CohereAttention

    assert patch_rope(CohereAttention.forward) is CohereAttention.forward
