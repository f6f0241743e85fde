"""Ranks of a tensor-parallel group that pass different batches get an error."""

import pytest
import torch

import distgemm as dg
from distgemm.nn.input_checks import check_equal_inputs
from distgemm.testing import RankError, run_ranks

from .families import create_tiny_model, draw_input_ids

on_two_cpu_ranks = pytest.mark.ranks(2, modes=("cpu",))  # on a GPU, the error ends the CUDA context


@on_two_cpu_ranks
@pytest.mark.parametrize("name", ["input_ids", "inputs_embeds", "labels", "attention_mask", "position_ids"])
def test_a_model_rejects_an_input_that_differs_in_one_element(group, name):
    model = dg.parallelize(create_tiny_model("llama", num_hidden_layers=1), group)
    input_ids = draw_input_ids("cpu")
    inputs = {"inputs_embeds": torch.ones(2, 7, 36)} if name == "inputs_embeds" else {"input_ids": input_ids}
    inputs |= {"labels": input_ids, "attention_mask": torch.ones_like(input_ids), "position_ids": torch.arange(7)[None]}
    different = inputs[name].clone()
    different.view(-1)[1] -= group.rank
    with pytest.raises(ValueError, match=rf"ranks \[1\] passed different {name} than rank 0"):
        model(**inputs | {name: different})
    assert model(**inputs).loss.isfinite()


@on_two_cpu_ranks
def test_vocabulary_layers_reject_different_ids_compiled_or_not(group):
    embedding = dg.nn.VocabParallelEmbedding(6, 4, group=group)
    ids = torch.tensor([1, group.rank])
    for run in (embedding, torch.compile(embedding, fullgraph=True, backend="aot_eager")):
        with pytest.raises(ValueError, match=r"VocabParallelEmbedding: .* different ids"):
            run(ids)
    with pytest.raises(ValueError, match=r"vocab_parallel_cross_entropy: .* different target"):
        dg.nn.vocab_parallel_cross_entropy(torch.zeros(2, 3), ids, group)


@on_two_cpu_ranks
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.bool])
def test_the_checksum_of_a_large_tensor_depends_on_order_but_not_on_strides(group, dtype):
    batch = torch.randint(2, (3, 1001), generator=torch.Generator().manual_seed(0)).to(dtype)
    check_equal_inputs("test", {"batch": batch.T.contiguous().T if group.rank else batch}, group)
    with pytest.raises(ValueError, match="different batch"):
        check_equal_inputs("test", {"batch": batch.roll(group.rank, 0)}, group)


@pytest.mark.ranks(2)
def test_equal_tensors_pass_with_nan_and_with_no_elements(group):
    inputs = {"small": torch.full((3,), torch.nan), "large": torch.full((4099,), torch.nan), "empty": torch.ones(0, 2)}
    check_equal_inputs("test", {name: tensor.to(group.device) for name, tensor in inputs.items()}, group)
    assert dg.all_reduce(torch.ones(1, device=group.device), group).item() == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_different_ids_on_a_gpu_end_in_a_device_side_assertion():
    def embed_local_rank(group):
        embedding = dg.nn.VocabParallelEmbedding(6, 4, group=group)
        return embedding(torch.tensor([group.rank], device=group.device)).sum().item()

    with pytest.raises(RankError) as caught:
        run_ranks(embed_local_rank, 2, mode="shared")
    assert all(outcome.state != "returned" for outcome in caught.value.outcomes)
    assert any("assert" in str(outcome.error) for outcome in caught.value.outcomes)
