"""Pretrained models from the hub give transformers' results, and load and save within the documented memory."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import distgemm as dg
from distgemm.models.checkpoint.safetensors_io import resolve_model_directory
from distgemm.nn.parameters import to_local

INPUT_IDS = torch.tensor([[504, 3575, 282, 4649, 314, 260]])


class Reference(NamedTuple):
    """This record has a downloaded model's directory, and the results of transformers for `INPUT_IDS`."""

    directory: Path
    logits: torch.Tensor
    generated_ids: torch.Tensor


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def reference(request):
    from transformers import AutoModelForCausalLM

    directory = resolve_model_directory(request.param)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        return Reference(directory=directory, logits=model(INPUT_IDS).logits, generated_ids=generate_greedily(model))


def generate_greedily(model):
    input_ids = INPUT_IDS.to(model.device)
    return model.generate(input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=4, do_sample=False).cpu()


@pytest.mark.downloads
@pytest.mark.ranks(2, 3, 4, modes=("gpus", "shared", "cpu"))
def test_logits_and_greedy_tokens_match_transformers(group, reference):
    model = dg.from_pretrained(reference.directory, tp=group, dtype=torch.float32)
    assert model.replicated_blocks == {}
    with torch.no_grad():
        logits = model(INPUT_IDS.to(group.device)).logits.cpu()
    torch.testing.assert_close(logits, reference.logits, rtol=0, atol=2e-5 * reference.logits.abs().max().item())
    assert generate_greedily(model).equal(reference.generated_ids)


def measure_peak_memory(action):
    """Return the result of `action`, and the peak bytes that it added to the resident set, mapped files included."""

    def read_status_bytes(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    initial_bytes = read_status_bytes("VmRSS")
    result = action()
    return result, read_status_bytes("VmHWM") - initial_bytes


@pytest.mark.downloads
@pytest.mark.ranks(3, modes=("cpu",))
def test_a_rank_needs_at_most_its_shard_and_twice_the_largest_tensor(group, reference, tmp_path):
    model, load_bytes = measure_peak_memory(
        lambda: dg.from_pretrained(reference.directory, tp=group, dtype=torch.float32)
    )
    shard_bytes = sum(to_local(parameter).nbytes for parameter in model.parameters())
    largest_tensor_bytes = model.lm_head.weight.numel() * 4
    assert load_bytes <= shard_bytes + largest_tensor_bytes
    _, save_bytes = measure_peak_memory(lambda: dg.save_pretrained(model, tmp_path))
    assert save_bytes <= 2 * largest_tensor_bytes
