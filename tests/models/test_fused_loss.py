"""With labels, the LM head and the loss run fused and in chunks, and the logits are computed only if they are read."""

import copy
import io
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_error_within_reference
from distgemm.cases.inputs import random_normal
from distgemm.gemm import linear as gemm
from distgemm.nn import fused_loss

from ..marks import PROCESSES, on_device, with_dtensors
from .families import BASE_CONFIG, assert_close, assert_shards_match, create_tiny_model, draw_input_ids, get_gradient

two_ranks = pytest.mark.ranks(2, modes=PROCESSES)


def create_pair(group, family="qwen2", **options):
    reference = create_tiny_model(family, group.device, num_hidden_layers=1)
    return dg.parallelize(copy.deepcopy(reference), group, **options), reference


@contextmanager
def use_chunks_of_128_tokens():
    with mock.patch.multiple(fused_loss, MAX_CHUNK_ELEMENTS=1, MIN_CHUNK_TOKENS=128):
        yield


@with_dtensors
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 77}])
def test_a_training_step_computes_only_chunks_of_the_logits(group, options):
    model, reference = create_pair(group, "llama")
    input_ids = draw_input_ids(group.device, length=150)
    labels = input_ids.masked_fill(input_ids % 3 == 0, -100)
    with use_chunks_of_128_tokens(), mock.patch.object(gemm, "linear", wraps=gemm.linear) as gemm_spy:
        output = model(input_ids, labels=labels, **options)
    head_address = model.lm_head.weight.to_local().data_ptr()
    head_calls = [call for call in gemm_spy.call_args_list if call.args[1].data_ptr() == head_address]
    assert [len(call.args[0]) for call in head_calls] == [128, 128, 44]
    assert output.logits.source.values is None

    expected_loss = reference(input_ids, labels=labels, **options).loss
    assert_close(output.loss, expected_loss)
    ((output.loss + expected_loss) / 3).backward()
    assert_shards_match(model, reference, get_gradient)


@on_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("token_count", [9, 140])
def test_the_kernels_are_as_accurate_as_torch(group, dtype, token_count):
    """A loss scale keeps FP16 gradients from underflowing, although the forward pass does not know it."""
    vocab_size = 4096 + 24 if token_count < 128 or group.device.type == "cuda" else 40
    shapes = ((token_count, 32), (vocab_size, 32), (vocab_size,))
    inputs = [random_normal(*shape, seed=1, dtype=dtype, device=group.device) / 2 for shape in shapes]
    target = torch.arange(token_count, device=group.device) * 515 % vocab_size
    target[1] = -100

    def run_torch(x, weight, bias):
        logits = torch.nn.functional.linear(x, weight, bias)
        return torch.nn.functional.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target)

    def run_fused(x, weight, bias):
        with use_chunks_of_128_tokens():
            return fused_loss.linear_cross_entropy(x, weight, bias, target, None, (vocab_size,))

    def compute_results(run, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        loss = run(*leaves)
        return [loss, *torch.autograd.grad(loss * 1000, leaves)]

    (loss, *gradients), (_, *torch_gradients), (expected_loss, *expected_gradients) = (
        compute_results(run_fused, dtype),
        compute_results(run_torch, dtype),
        compute_results(run_torch, torch.float64),
    )
    assert_close(loss.double(), expected_loss, 3e-3)
    for results in zip(gradients, torch_gradients, expected_gradients, strict=True):
        assert_error_within_reference(*results)


@two_ranks
@pytest.mark.parametrize("gather_logits", [False, True])
def test_logits_that_are_read_after_the_update_are_those_of_the_call(group, gather_logits):
    model, reference = create_pair(group, gather_logits=gather_logits)
    input_ids = draw_input_ids(group.device)
    expected = reference(input_ids).logits
    output = model(input_ids, labels=input_ids)
    output.loss.backward()
    model.lm_head.weight.data.zero_()  # autograd does not see this
    assert_close(output.logits, expected if gather_logits else expected.chunk(2, -1)[group.rank])


@two_ranks
def test_reading_logits_after_an_earlier_modification_raises(group):
    model, _ = create_pair(group)
    input_ids = draw_input_ids(group.device)
    output = model(input_ids, labels=input_ids)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="modified in place.*fused_loss=False"):
        output.logits.sum()


@two_ranks
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])  # Gemma 2 caps its logits, and so reads them itself
def test_deferred_logits_act_as_a_tensor(group, family):
    model, reference = create_pair(group, family)
    input_ids = draw_input_ids(group.device)
    actual, expected = (each(input_ids, labels=input_ids) for each in (model, reference))
    assert actual.logits.shape == (*input_ids.shape, BASE_CONFIG["vocab_size"])
    assert_close(torch.tensor(actual.logits.tolist()), expected.logits.cpu())
    assert_close(dg.all_reduce(actual.logits, group), 2 * expected.logits)
    file = io.BytesIO()
    torch.save(actual.logits, file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), expected.logits)
    sum(output.loss + output.logits.logsumexp(-1).square().mean() for output in (actual, expected)).backward()
    assert_shards_match(model, reference, get_gradient)


@two_ranks
def test_a_cast_to_fp32_stays_deferred_and_differentiable(group):
    model, _ = create_pair(group)
    input_ids = draw_input_ids(group.device)
    with torch.autocast(group.device.type, torch.bfloat16):
        logits = model(input_ids, labels=input_ids).logits
    cast = logits.float()
    assert logits.source.values is None
    expected = logits.to(torch.float32)
    torch.testing.assert_close(cast.clone(), expected, rtol=0, atol=0)
    weight = model.model.norm.weight
    gradients = [torch.autograd.grad(value.square().sum(), weight, retain_graph=True)[0] for value in (cast, expected)]
    assert torch.equal(*(gradient.to_local() for gradient in gradients))


@two_ranks
def test_second_derivatives_match_one_device(group):
    model, reference = create_pair(group)
    input_ids = draw_input_ids(group.device)
    for each in (model, reference):
        each.set_attn_implementation("eager")
        embeddings = each.get_input_embeddings()(input_ids)
        loss = each(inputs_embeds=embeddings, labels=input_ids).loss
        torch.autograd.grad(loss, embeddings, create_graph=True)[0].square().sum().backward()
    assert_shards_match(model, reference, get_gradient)


@two_ranks
def test_logits_are_plain_without_labels_or_gradients_or_the_option(group):
    model, _ = create_pair(group)
    input_ids = draw_input_ids(group.device)
    outputs = [model(input_ids), create_pair(group, fused_loss=False)[0](input_ids, labels=input_ids)]
    with torch.no_grad():
        outputs.append(model(input_ids, labels=input_ids))
    assert all(type(output.logits) is torch.Tensor for output in outputs)


@pytest.mark.ranks(2, modes=("cpu",))
def test_a_label_outside_the_vocabulary_raises(group):
    model, _ = create_pair(group)
    input_ids = draw_input_ids(group.device)
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(input_ids, labels=torch.full_like(input_ids, BASE_CONFIG["vocab_size"]))
