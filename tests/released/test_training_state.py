"""Checkpoints that commit 01a19c6 wrote on 2 ranks still load. write_training_state.py says how they were made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import distgemm as dg

from ..marks import PROCESSES
from ..models.families import assert_shards_match

DATA_DIRECTORY = Path(__file__).parent / "data" / "training_state"


def create_model(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(1)
    return LlamaForCausalLM(LlamaConfig.from_pretrained(DATA_DIRECTORY / "pretrained")).to(device)


def load_expected(kind, device):
    """Return an unsharded model whose parameters hold the expected weights, or one of AdamW's moments."""
    tensors = load_file(DATA_DIRECTORY / "expected.safetensors")
    model = create_model(device)
    model.load_state_dict({name: tensors[f"{kind}/{name}"] for name in model.state_dict()})
    return model


@pytest.fixture
def copied_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY, tmp_path / "copy")


@pytest.mark.ranks(1, 2, 3, modes=PROCESSES)
def test_a_released_training_state_loads_on_any_world_size(group):
    """It has `gate_up_proj`, and dimensions for heads and units, which the model has only for uneven shards."""
    model = dg.parallelize(create_model(group.device), tp=group)
    optimizer = torch.optim.AdamW(model.parameters())
    extra = dg.load_checkpoint(DATA_DIRECTORY / "state", model, optimizer)

    assert extra.pop("counts").equal(torch.arange(6).view(2, 3))
    assert extra == {"step": 2, "schedule": {"milestones": {3: 1}, "range": (0.5, None), "name": "cosine"}}
    assert_shards_match(model, load_expected("weight", group.device))
    for moment in ("exp_avg", "exp_avg_sq"):
        moments = {parameter: optimizer.state[parameter][moment] for parameter in model.parameters()}
        assert_shards_match(
            model, load_expected(moment, group.device), lambda key, moments=moments: moments.get(key, key)
        )
    assert all(optimizer.state[parameter]["step"] == 2 for parameter in model.parameters())
    (settings,) = optimizer.param_groups
    assert (settings["lr"], settings["betas"], settings["eps"]) == (1e-2, (0.8, 0.9), 1e-3)


@pytest.mark.ranks(3, modes=PROCESSES)
def test_a_released_pretrained_directory_loads_on_another_world_size(group):
    model = dg.from_pretrained(DATA_DIRECTORY / "pretrained", tp=group)
    assert_shards_match(model, load_expected("weight", group.device))


@pytest.mark.ranks(3, modes=PROCESSES)
def test_saving_over_released_checkpoints_deletes_their_files(group, copied_directory):
    state_directory = copied_directory / "state"
    pretrained_directory = copied_directory / "pretrained"
    expected = create_model(group.device)
    model = dg.parallelize(create_model(group.device), tp=group)
    dg.save_checkpoint(state_directory, model, step=3)
    dg.save_pretrained(model, pretrained_directory)

    assert dg.load_checkpoint(state_directory, model) == {"step": 3}
    assert_shards_match(dg.from_pretrained(pretrained_directory, tp=group), expected, tolerance=0)
    assert len(list(state_directory.glob("tensors-*"))) == 1
    index = json.loads((pretrained_directory / "model.safetensors.index.json").read_text())
    assert {file.name for file in pretrained_directory.glob("*.safetensors")} == set(index["weight_map"].values())
    for file in DATA_DIRECTORY.glob("*/**/*.safetensors"):
        assert not (copied_directory / file.relative_to(DATA_DIRECTORY)).exists()
