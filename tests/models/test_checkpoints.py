"""Sharded models load and save Hugging Face checkpoints, and resume training on another world size."""

import copy
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import distgemm as dg
from distgemm.models.checkpoint import safetensors_io, training_state
from distgemm.testing import run_ranks

from ..marks import PROCESSES
from .families import (
    FAMILY_CONFIGS,
    assert_close,
    assert_shards_match,
    create_tiny_model,
    draw_input_ids,
    list_ep_options,
)


def load_all_tensors(directory):
    return {key: tensor for file in directory.glob("*.safetensors") for key, tensor in load_file(file).items()}


def run_on_first_rank(group, action):
    dg.barrier(group)
    if group.rank == 0:
        action()
    dg.barrier(group)


@pytest.mark.ranks(3, modes=PROCESSES)
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_loading_and_saving_reproduce_the_tensors_of_transformers(group, family, tmp_path):
    reference = create_tiny_model(family, group.device).eval()
    input_ids = draw_input_ids(group.device)
    input_directory = tmp_path / "input"
    output_directory = tmp_path / "output"
    run_on_first_rank(group, lambda: reference.save_pretrained(input_directory, max_shard_size="40kB"))
    expected_logits = reference(input_ids).logits
    expected_tensors = load_all_tensors(input_directory)
    for ep in list_ep_options(family, group):
        model = dg.from_pretrained(input_directory, tp=group, ep=ep)
        assert_shards_match(model, reference, tolerance=0)
        assert_close(model(input_ids).logits, expected_logits)
        dg.save_pretrained(model, output_directory)
        torch.testing.assert_close(load_all_tensors(output_directory), expected_tensors, rtol=0, atol=0)
    reloaded = type(reference).from_pretrained(output_directory)
    torch.testing.assert_close(reloaded.state_dict(), reference.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_an_edited_directory_loads_or_raises_an_error_that_names_the_cause(group, tmp_path):
    reference = create_tiny_model("llama", group.device)
    config_file = tmp_path / "config.json"
    weights_file = tmp_path / "model.safetensors"
    run_on_first_rank(group, lambda: reference.save_pretrained(tmp_path))
    tensors = {key: tensor.clone() for key, tensor in load_all_tensors(tmp_path).items()}
    config_text = config_file.read_text()

    run_on_first_rank(group, lambda: config_file.write_text(config_text, encoding="utf-8-sig", newline="\r\n"))
    assert dg.from_pretrained(tmp_path, group, dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="does not use 9 of the checkpoint's tensors"):
        dg.from_pretrained(tmp_path, group, num_hidden_layers=1)
    for settings, message in (
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"vocab_size": 54}, r"embed_tokens.weight has shape \[53, 36\] in .* but the config gives it \[54, 36\]"),
        ({"layers": 1}, "no setting 'layers'"),
    ):
        with pytest.raises(ValueError, match=message):
            dg.from_pretrained(tmp_path, group, **settings)

    untied_tensors = tensors | {"lm_head.weight": torch.ones(53, 36)}
    for corrupt, error_type, message in (
        (lambda: save_file(untied_tensors, weights_file), ValueError, "but they differ"),
        (lambda: weights_file.write_bytes(weights_file.read_bytes()[:-9]), ValueError, "model.safetensors is damaged"),
        (
            lambda: weights_file.rename(tmp_path / "pytorch_model.bin"),
            FileNotFoundError,
            "Pickled weights are never read",
        ),
        (lambda: config_file.write_text(config_text[:-9]), ValueError, "config.json: not valid JSON"),
    ):
        run_on_first_rank(group, corrupt)
        with pytest.raises(error_type, match=message):
            dg.from_pretrained(tmp_path, group)


def create_optimizer_and_scheduler(model):
    norm_parameters = [parameter for name, parameter in model.named_parameters() if "norm" in name]
    decayed_parameters = [parameter for name, parameter in model.named_parameters() if "norm" not in name]
    parameter_groups = [{"params": norm_parameters, "weight_decay": 0}, {"params": decayed_parameters}]
    optimizer = torch.optim.AdamW(parameter_groups, lr=3e-3, eps=1e-5)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def run_training_steps(model, optimizer, scheduler, steps):
    for step in steps:
        input_ids = draw_input_ids(model.device, step)
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        scheduler.step()


def test_training_resumes_on_another_world_size_and_weights_stay_tied(tmp_path):
    families = ("llama", "gpt2", "gpt_oss")  # On 3 ranks, the last two have empty shards.

    def start_training(group):
        for family in families:
            model = dg.parallelize(create_tiny_model(family), group)
            optimizer, scheduler = create_optimizer_and_scheduler(model)
            run_training_steps(model, optimizer, scheduler, range(2))
            dg.save_checkpoint(tmp_path / family, model, optimizer, step=2, scheduler=scheduler.state_dict())

    def resume_training(group):
        for family in families:
            model = dg.parallelize(create_tiny_model(family), group)
            optimizer, scheduler = create_optimizer_and_scheduler(model)
            extra = dg.load_checkpoint(tmp_path / family, model, optimizer)
            scheduler.load_state_dict(extra["scheduler"])
            run_training_steps(model, optimizer, scheduler, range(extra["step"], 4))

            reference = create_tiny_model(family, group.device)
            run_training_steps(reference, *create_optimizer_and_scheduler(reference), range(4))
            assert_shards_match(model, reference)

            model.save_pretrained(tmp_path / "final")
            reloaded = dg.from_pretrained(tmp_path / "final", group)
            assert_shards_match(reloaded, reference)
            is_tied = reloaded.lm_head.weight is reloaded.get_input_embeddings().weight
            assert is_tied == (family != "gpt_oss")

    mode = "shared" if torch.cuda.is_available() else "cpu"
    run_ranks(start_training, 3, mode=mode)
    run_ranks(resume_training, 2, mode=mode)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_an_interrupted_save_keeps_the_previous_one_and_a_missing_file_is_an_error(group, tmp_path):
    reference = create_tiny_model("llama", group.device)
    weights_directory = tmp_path / "weights"
    state_directory = tmp_path / "state"
    run_on_first_rank(group, lambda: reference.save_pretrained(weights_directory))
    model = dg.parallelize(copy.deepcopy(reference), group)
    optimizer, scheduler = create_optimizer_and_scheduler(model)
    dg.save_checkpoint(state_directory, model, optimizer, step=0)
    run_training_steps(model, optimizer, scheduler, range(1))

    # A failed save leaves the previous checkpoint.
    disk_full = OSError("No space left on device")
    with (
        mock.patch.object(safetensors_io, "fsync_path", side_effect=[None, None, disk_full]),
        pytest.raises(OSError, match="No space"),
    ):
        dg.save_pretrained(model, weights_directory, overwrite=True)
    with (
        mock.patch.object(training_state, "fsync_path", side_effect=disk_full),
        pytest.raises(OSError, match="No space"),
    ):
        dg.save_checkpoint(state_directory, model, optimizer, step=1)
    assert_shards_match(dg.from_pretrained(weights_directory, group), reference, tolerance=0)
    assert dg.load_checkpoint(state_directory, model, optimizer) == {"step": 0}
    assert_shards_match(model, reference, tolerance=0)

    # A successful one leaves only its own files.
    dg.save_pretrained(model, weights_directory, overwrite=True)
    dg.save_checkpoint(state_directory, model, optimizer)
    index = json.loads((weights_directory / "model.safetensors.index.json").read_text())
    assert {file.name for file in weights_directory.glob("*.safetensors")} == set(index["weight_map"].values())
    assert sorted(path.suffix for path in state_directory.rglob("*")) == ["", ".json", ".safetensors", ".safetensors"]

    # A checkpoint must match the optimizer and the model, and be complete.
    with pytest.raises(ValueError, match="same parameters in the same groups"):
        dg.load_checkpoint(state_directory, model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match=r"embed_tokens.weight is \[53, 36\] in the checkpoint, but \[54, 36\]"):
        dg.load_checkpoint(state_directory, dg.parallelize(create_tiny_model("llama", vocab_size=54), group))

    def delete_first_files():
        for directory in (weights_directory, state_directory):
            min(directory.rglob("*.safetensors")).unlink()

    run_on_first_rank(group, delete_first_files)
    with pytest.raises(FileNotFoundError, match="model-00001"):
        dg.from_pretrained(weights_directory, group)
    with pytest.raises(FileNotFoundError, match="shard-00001.* is missing"):
        dg.load_checkpoint(state_directory, model)
