"""Malformed, truncated, mismatched and oversized checkpoints and configs are rejected, under a memory limit."""

import json
import os
import pickle
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file, save_file

import distgemm as dg
from distgemm.models.checkpoint import state_file
from distgemm.models.checkpoint.safetensors_io import INDEX_NAME, WEIGHTS_NAME
from distgemm.testing import run_ranks

from ..fuzzing import assert_read_or_rejected, limit_memory, make_huge, mutate_json_value
from ..marks import isolated_process
from .families import assert_shards_match, create_tiny_model
from .test_checkpoints import create_optimizer_and_scheduler, run_training_steps
from .test_quantized_models import write_quantized_checkpoint

NORM_KEY = "model.norm.weight"
FIRST_FILE = "model-00001-of-00002.safetensors"
SECOND_FILE = "model-00002-of-00002.safetensors"


def update_json(file_name, directory, **values):
    file = directory / file_name
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def overwrite_file(file_name, directory, data):
    (directory / file_name).write_bytes(data)


def update_tensors(file_name, directory, tensors):
    """Add or replace tensors in a file. The value None removes a tensor."""
    merged = load_file(directory / file_name) | tensors
    save_file({key: tensor.clone() for key, tensor in merged.items() if tensor is not None}, directory / file_name)


def add_tensor_to_both_files(directory):
    for file_name in (FIRST_FILE, SECOND_FILE):
        update_tensors(file_name, directory, {"extra": torch.ones(1)})


def encode_header(header):
    data = json.dumps(header).encode()
    return len(data).to_bytes(8, "little") + data


def write_model_in_two_files(directory):
    reference = create_tiny_model("qwen3", num_hidden_layers=1)
    reference.save_pretrained(directory, max_shard_size="30kB")
    assert NORM_KEY in load_file(directory / SECOND_FILE)
    return reference


update_config = partial(update_json, "config.json")
update_index = partial(update_json, INDEX_NAME)
HUGE_TENSOR_HEADER = encode_header({NORM_KEY: {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
# Each entry has a function that damages a model's directory, and the pattern of the expected error.
MODEL_CORRUPTIONS = {
    "huge config": (lambda directory: make_huge(directory / "config.json"), "config.json: larger than 16 MiB"),
    "layer count": (
        partial(update_config, num_hidden_layers=10**9, layer_types=None),
        "num_hidden_layers is 1000000000, and at most",
    ),
    "nested layer count": (partial(update_config, text_config={"n_layer": 10**9}), "n_layer is 1000000000"),
    "label count": (partial(update_config, num_labels=10**9), "num_labels is 1000000000"),
    "huge head_dim": (
        partial(update_config, head_dim=10**9),
        r"config.json describes [\d,]+ values, but the weights have",
    ),
    "zero intermediate_size": (
        partial(update_config, intermediate_size=0),
        r"gate_proj .* \[0, 24\]: the config gives it a size of 0",
    ),
    "KV heads": (partial(update_config, num_key_value_heads=7), "6 heads, which must be a multiple of its KV heads"),
    "NaN": (partial(update_config, rms_norm_eps=float("nan")), "config.json: rms_norm_eps is nan"),
    "string for a number": (partial(update_config, hidden_size="24"), "config.json: .*hidden_size"),
    "unknown model_type": (partial(update_config, model_type="unknown"), "model_type is 'unknown'"),
    "nested generation config": (
        partial(overwrite_file, "generation_config.json", data=b"[" * 10**6),
        "generation_config.json: nested too deeply",
    ),
    "huge index": (lambda directory: make_huge(directory / INDEX_NAME), "index.json: larger than 128 MiB"),
    "no weight_map": (partial(overwrite_file, INDEX_NAME, data=b"{}"), "index.json: .*missing .*`weight_map`"),
    "numbers in weight_map": (partial(update_index, weight_map={NORM_KEY: 1}), "Expected `str`, got `int`.*weight_map"),
    "weight_map leaves the directory": (
        partial(update_index, weight_map={NORM_KEY: f"../{WEIGHTS_NAME}"}),
        "it lists '../model.safetensors'",
    ),
    "missing file": (lambda directory: (directory / SECOND_FILE).unlink(), f"{SECOND_FILE} is missing"),
    "directory for a file": (
        lambda directory: (directory / WEIGHTS_NAME).mkdir(),
        f"{WEIGHTS_NAME} is missing, or is not a file",
    ),
    "pipe for a file": (
        lambda directory: os.mkfifo(directory / WEIGHTS_NAME),
        f"{WEIGHTS_NAME} is missing, or is not a file",
    ),
    "LFS pointer": (
        partial(overwrite_file, FIRST_FILE, data=b"version 1\noid sha256:0\nsize 9\n"),
        f"{FIRST_FILE} is damaged.*Git LFS",
    ),
    "empty file": (partial(overwrite_file, FIRST_FILE, data=b""), f"{FIRST_FILE} is damaged"),
    "huge tensor": (partial(overwrite_file, FIRST_FILE, data=HUGE_TENSOR_HEADER), f"{FIRST_FILE} is damaged"),
    "file of another save": (
        partial(update_tensors, SECOND_FILE, tensors={NORM_KEY: None}),
        f"maps {NORM_KEY} to .*{SECOND_FILE}, which lacks it",
    ),
    "unlisted duplicate": (add_tensor_to_both_files, "extra is in .* names neither"),
    "integer weight": (
        partial(update_tensors, SECOND_FILE, tensors={NORM_KEY: torch.ones(24).int()}),
        f"{NORM_KEY} in .* has I32 values",
    ),
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_model_in_two_files(directory)
    return directory


@isolated_process
@pytest.mark.parametrize("name", MODEL_CORRUPTIONS)
def test_a_damaged_model_is_rejected_with_its_cause(group, model_directory, tmp_path, name):
    corrupt, message = MODEL_CORRUPTIONS[name]
    directory = shutil.copytree(model_directory, tmp_path / "model")
    corrupt(directory)
    with limit_memory(), pytest.raises((ValueError, FileNotFoundError), match=message):
        dg.from_pretrained(directory, group)


@isolated_process
def test_the_index_selects_among_duplicates_and_a_save_replaces_a_damaged_index(group, tmp_path):
    reference = write_model_in_two_files(tmp_path)
    update_tensors(SECOND_FILE, tmp_path, {key: -tensor for key, tensor in load_file(tmp_path / FIRST_FILE).items()})
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    model = dg.from_pretrained(tmp_path, group)
    assert_shards_match(model, reference, tolerance=0)

    overwrite_file(INDEX_NAME, tmp_path, b'{"weight_map": {"mod')
    dg.save_pretrained(model, tmp_path)
    assert_shards_match(dg.from_pretrained(tmp_path, group), reference, tolerance=0)


@isolated_process
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_any_mutation_of_a_quantized_models_config_loads_or_is_rejected(group, tmp_path, family):
    write_quantized_checkpoint(family, tmp_path)
    config_file = tmp_path / "config.json"
    error_pattern = f"{tmp_path}|quantized|shard|heads|decoder|ties"

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(mutate_json_value(config_file.read_text()))
    def check_mutation(data):
        config_file.write_bytes(data)
        assert_read_or_rejected(lambda: dg.from_pretrained(tmp_path, group), error_pattern)

    check_mutation()


class UnpicklingMarker:
    """Unpickling this object creates the directory `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@isolated_process
def test_no_pickle_is_read_and_no_remote_code_is_run(group, tmp_path):
    reference = write_model_in_two_files(tmp_path)
    marker_path = tmp_path / "marker"
    pickle_data = pickle.dumps(UnpicklingMarker(marker_path))
    state_directory = tmp_path / "state"
    dg.save_checkpoint(state_directory, dg.from_pretrained(tmp_path, group))
    for directory in (tmp_path, *state_directory.glob("tensors-*")):
        for file_name in ("pytorch_model.bin", ".metadata", "__0_0.distcp"):
            overwrite_file(file_name, directory, pickle_data)
    (tmp_path / "custom.py").write_text(f"import os; os.mkdir({str(marker_path)!r})")
    update_config(tmp_path, auto_map={"AutoModelForCausalLM": "custom.Model"})

    model = dg.from_pretrained(tmp_path, group)
    dg.load_checkpoint(state_directory, model)
    assert_shards_match(model, reference, tolerance=0)
    with pytest.raises(FileNotFoundError, match="no state.json. Pickled ones are never read"):
        dg.load_checkpoint(tmp_path, model)

    def delete_safetensors_entry_files(directory):
        (directory / INDEX_NAME).unlink()
        (directory / WEIGHTS_NAME).unlink()

    def require_remote_code(directory):
        save_file({}, directory / WEIGHTS_NAME)  # The weights' headers are read before the model is built.
        update_config(directory, model_type="vit")  # transformers has no language model of this type.

    for corrupt, message in (
        (partial(update_index, weight_map={NORM_KEY: "pytorch_model.bin"}), "it lists 'pytorch_model.bin'"),
        (partial(overwrite_file, WEIGHTS_NAME, data=pickle_data), "is damaged"),
        (delete_safetensors_entry_files, "Pickled weights are never read"),
        (require_remote_code, "custom code"),
    ):
        corrupt(tmp_path)
        with mock.patch("builtins.input", return_value="y"), pytest.raises((ValueError, OSError), match=message):
            dg.from_pretrained(tmp_path, group)
    assert not marker_path.exists()
    pickle.loads(pickle_data)
    assert marker_path.exists()


def create_small_model():
    return create_tiny_model("llama", num_hidden_layers=1, vocab_size=54)


@pytest.fixture(scope="module")
def state_from_three_ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")

    def train_and_save(group):
        model = dg.parallelize(create_small_model(), group)
        optimizer, scheduler = create_optimizer_and_scheduler(model)
        run_training_steps(model, optimizer, scheduler, range(1))
        dg.save_checkpoint(directory, model, optimizer, seen=torch.ones(777))

    run_ranks(train_and_save, 3, mode="cpu")
    return directory


def replace_bytes(file, old, new):
    data = file.read_bytes()
    assert old in data
    file.write_bytes(data.replace(old, new))


def zero_last_block(file):
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))


def unlist_and_delete(json_file, shard_file):
    sizes = json.loads(json_file.read_text())["files"]
    del sizes[shard_file.name]
    update_json(json_file.name, json_file.parent, files=sizes)
    shard_file.unlink()


# Each entry has a function that damages state.json or rank 1's tensor file, and the pattern of the expected error.
STATE_CORRUPTIONS = {
    "huge state.json": (lambda state, _: make_huge(state), "state.json: larger than 128 MiB"),
    "truncated state.json": (lambda state, _: os.truncate(state, 999), "state.json: not valid JSON"),
    "huge tensor": (lambda state, _: replace_bytes(state, b"[777]", b"[777000000000]"), r"but \[777\] in the files"),
    "path leaves the directory": (
        lambda state, _: replace_bytes(state, b'"tensors-', b'"../tensors-'),
        "it lists '../tensors-",
    ),
    "truncated file": (lambda _, file: os.truncate(file, 9999), "shard-00002.* is damaged or incomplete"),
    "unlisted file": (lambda _, file: shutil.copy(file, file.with_stem("copy")), "copy.safetensors is not listed"),
    "gap": (unlist_and_delete, "hold only parts of model.embed_tokens"),
    "overlap": (lambda _, file: replace_bytes(file, b"[18, 0]", b"[17, 0]"), "hold only parts of model.embed_tokens"),
    "zeroed block": (lambda _, file: zero_last_block(file), "shard-00002.* is damaged: its CRC-32"),
    "changed number": (lambda state, _: replace_bytes(state, b"1e-05", b"1e-06"), "state.json: its CRC-32"),
    "changed version key": (lambda state, _: replace_bytes(state, b'"version"', b'"vession"'), "'version' is missing"),
    "later version": (
        lambda state, _: update_json(state.name, state.parent, version=3),
        "version 3, .* upgrade distgemm",
    ),
    "header": (lambda _, file: replace_bytes(file, b"saved_offsets", b"saved_offsetz"), "a header in .* is damaged"),
}


@isolated_process
def test_a_damaged_state_is_rejected_and_changes_nothing(group, state_from_three_ranks, tmp_path):
    """The cases share one model, since each asserts that it is unchanged."""
    reference = create_small_model()
    model = dg.parallelize(create_small_model(), group)
    optimizer, _ = create_optimizer_and_scheduler(model)
    for index, (corrupt, message) in enumerate(STATE_CORRUPTIONS.values()):
        directory = shutil.copytree(state_from_three_ranks, tmp_path / str(index))
        (shard_file,) = directory.glob("*/shard-00002*")
        corrupt(directory / "state.json", shard_file)
        with limit_memory(), pytest.raises(ValueError, match=message):
            dg.load_checkpoint(directory, model, optimizer)
        assert_shards_match(model, reference, tolerance=0)


@isolated_process
def test_any_mutation_of_a_state_file_loads_or_is_rejected(group, state_from_three_ranks, tmp_path):
    directory = shutil.copytree(state_from_three_ranks, tmp_path / "state")
    json_file = directory / "state.json"
    text = json_file.read_text()
    model = dg.parallelize(create_small_model(), group)

    def load_state():
        optimizer, _ = create_optimizer_and_scheduler(model)
        return dg.load_checkpoint(directory, model, optimizer)

    json_file.write_text(text, encoding="utf-8-sig")
    assert load_state()["seen"].sum() == 777

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(mutate_json_value(text))
    def check_mutation(data):
        json_file.write_bytes(data)
        assert_read_or_rejected(load_state, str(directory))

    check_mutation()


@isolated_process
def test_a_state_too_large_to_load_does_not_replace_the_previous_one(group, tmp_path):
    model = dg.parallelize(create_small_model(), group)
    dg.save_checkpoint(tmp_path, model, step=1)
    with (
        mock.patch.object(state_file, "MAX_MANIFEST_BYTES", 2**20),
        pytest.raises(ValueError, match="larger than 1 MiB"),
    ):
        dg.save_checkpoint(tmp_path, model, text="a" * 2**20)
    assert dg.load_checkpoint(tmp_path, model) == {"step": 1}
