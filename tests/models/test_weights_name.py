"""`transformers_weights` in config.json names the weights file or the index."""

import json
from unittest import mock

import pytest
from safetensors.torch import save_file

import distgemm as dg
from distgemm.models.checkpoint.safetensors_io import INDEX_NAME, WEIGHTS_NAME, resolve_model_directory

from ..marks import isolated_process
from .families import assert_shards_match, create_tiny_model


def write_model(directory, weights_name):
    """Write the model under `weights_name`, and negated weights under the default name."""
    reference = create_tiny_model("qwen3", num_hidden_layers=1)
    tensors = reference.state_dict()
    (directory / "nested").mkdir(parents=True)
    save_file({name: -tensor for name, tensor in tensors.items()}, directory / WEIGHTS_NAME)
    for file in ("chosen.safetensors", "nested/chosen.safetensors"):
        save_file(tensors, directory / file)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "chosen.safetensors")}
    (directory / "chosen.safetensors.index.json").write_text(json.dumps(index))
    (directory / "config.json").write_text(
        json.dumps(reference.config.to_dict() | {"transformers_weights": weights_name})
    )
    return reference


@isolated_process
@pytest.mark.parametrize("name", ["chosen.safetensors", "nested/chosen.safetensors", "chosen.safetensors.index.json"])
def test_the_named_weights_take_precedence_as_in_transformers(group, tmp_path, name):
    reference = write_model(tmp_path, name)
    model = dg.from_pretrained(tmp_path, group)
    assert_shards_match(model, reference, tolerance=0)
    assert_shards_match(model, type(reference).from_pretrained(tmp_path), tolerance=0)
    assert "transformers_weights" not in model.config.to_dict()


@isolated_process
@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "pytorch_model.bin", 1, INDEX_NAME])
def test_an_invalid_weights_name_is_rejected(group, tmp_path, name):
    write_model(tmp_path, name)
    with pytest.raises((ValueError, FileNotFoundError), match="transformers_weights"):
        dg.from_pretrained(tmp_path, group)


def test_a_download_fetches_the_shards_of_the_named_index(tmp_path):
    write_model(tmp_path, "chosen.safetensors.index.json")
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as download:
        assert resolve_model_directory("owner/model") == tmp_path
    assert "chosen.safetensors" in download.call_args.kwargs["allow_patterns"]
    assert WEIGHTS_NAME not in download.call_args.kwargs["allow_patterns"]
