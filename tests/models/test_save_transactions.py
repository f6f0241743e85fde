"""A save leaves the old checkpoint or the new one whatever interrupts it, and deletes only what a save wrote."""

import errno
import json
import os
import resource
import shutil
import threading
from contextlib import ExitStack, chdir, contextmanager
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm import file_io
from distgemm.models.checkpoint import safetensors_io, save_pretrained, tensor_files
from distgemm.models.checkpoint.safetensors_io import INDEX_NAME

from ..marks import PROCESSES, isolated_process
from .families import assert_shards_match, create_tiny_model

on_two_ranks = pytest.mark.ranks(2, modes=PROCESSES)
for_both_kinds = pytest.mark.parametrize("kind", ["pretrained", "checkpoint"])


def create_reference_model(version, device="cpu"):
    """Return a model whose weights, config and generation config all depend on `version`."""
    model = create_tiny_model(
        "llama", device, num_hidden_layers=1, intermediate_size=32, max_position_embeddings=100 + version
    )
    model.generation_config.max_new_tokens = 100 + version
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += version
    return model


def save_version(kind, group, directory, version, **options):
    model = dg.parallelize(create_reference_model(version, group.device), group)
    if kind == "pretrained":
        model.save_pretrained(directory, **options)
    else:
        dg.save_checkpoint(directory, model, version=version)


def load_version(kind, group, directory):
    """Return the version in `directory`, having checked that all of its parts are of that version."""
    if kind == "pretrained":
        model = dg.from_pretrained(directory, group)
        version = model.config.max_position_embeddings - 100
        assert model.generation_config.max_new_tokens == 100 + version
    else:
        model = dg.parallelize(create_reference_model(9, group.device), group)
        version = dg.load_checkpoint(directory, model)["version"]
    assert_shards_match(model, create_reference_model(version, group.device), tolerance=0)
    return version


def assert_transformers_loads(directory, version):
    expected = create_reference_model(version)
    model = type(expected).from_pretrained(directory)
    assert model.config.max_position_embeddings == model.generation_config.max_new_tokens == 100 + version
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def list_paths(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*")}


def assert_holds_only_checkpoint(kind, directory, other_paths=()):
    if kind == "pretrained":
        weight_files = json.loads((directory / INDEX_NAME).read_text())["weight_map"].values()
        expected = {"config.json", "generation_config.json", INDEX_NAME, *weight_files}
    else:
        state = json.loads((directory / "state.json").read_text())
        expected = {"state.json", state["folder"], *(f"{state['folder']}/{name}" for name in state["files"])}
    assert list_paths(directory) == {*expected, *other_paths}
    assert not any(path.is_symlink() for path in directory.iterdir())


@contextmanager
def record_snapshots(directory, output_directory):
    """Copy `directory` after each rename or deletion: a copy is what a process that is killed there leaves."""
    snapshots = []

    def wrap_operation(operation):
        def run_and_copy(*args, **kwargs):
            operation(*args, **kwargs)
            snapshots.append(shutil.copytree(directory, output_directory / str(len(snapshots)), symlinks=True))

        return run_and_copy

    with ExitStack() as stack:
        for name in ("replace", "rename", "unlink"):
            stack.enter_context(mock.patch.object(os, name, wrap_operation(getattr(os, name))))
        yield snapshots


def select_distinct(snapshots):
    """Return one snapshot of each run that differ only in the number of data files, or in staged files."""
    distinct = {}
    for snapshot in snapshots:
        paths = sorted([*snapshot.glob("*.json"), *snapshot.glob(".*.journal"), *snapshot.glob("model.safetensors")])
        contents = [(path.name, path.is_symlink(), path.exists() and path.read_bytes()) for path in paths]
        distinct.setdefault((*contents, len(list(snapshot.glob(".distgemm-*/")))), snapshot)
    return list(distinct.values())


@isolated_process
@pytest.mark.parametrize(
    ("kind", "is_foreign"), [("pretrained", False), ("pretrained", True), ("checkpoint", False)], ids=str
)
def test_a_save_killed_at_any_step_leaves_the_old_or_the_new_model(group, tmp_path, kind, is_foreign):
    directory = tmp_path / "output"
    if is_foreign:
        create_reference_model(0).save_pretrained(directory)
    else:
        save_version(kind, group, directory, 0)
    with record_snapshots(directory, tmp_path / "snapshots") as snapshots:
        save_version(kind, group, directory, 1, overwrite=is_foreign)

    versions = []
    for snapshot in select_distinct(snapshots):
        versions.append(load_version(kind, group, snapshot))
        if kind == "pretrained":
            assert_transformers_loads(snapshot, versions[-1])
        save_version(kind, group, snapshot, 2, overwrite=is_foreign)
        assert_holds_only_checkpoint(kind, snapshot)
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}


@isolated_process
def test_without_symbolic_links_a_killed_save_leaves_no_mixture(group, tmp_path):
    directory = tmp_path / "output"
    save_version("pretrained", group, directory, 0)
    unsupported = mock.patch.object(os, "symlink", side_effect=OSError(errno.EOPNOTSUPP, "Operation not supported"))
    with unsupported, record_snapshots(directory, tmp_path / "snapshots") as snapshots:
        save_version("pretrained", group, directory, 1)
    loadable = [snapshot for snapshot in select_distinct(snapshots) if (snapshot / INDEX_NAME).exists()]
    assert {load_version("pretrained", group, snapshot) for snapshot in loadable} == {0, 1}
    assert_holds_only_checkpoint("pretrained", directory)


@isolated_process
@for_both_kinds
def test_files_that_only_look_like_a_saves_are_kept(group, tmp_path, kind):
    names = [
        "tensors-20260101/data.bin",
        "model-best-20260101.safetensors",
        "model-00001-of-00001-0123abcd.safetensors",
    ]
    (tmp_path / "tensors-20260101").mkdir()
    for name in names:
        (tmp_path / name).write_text("user data")
    for version in range(2):
        save_version(kind, group, tmp_path, version)
    assert load_version(kind, group, tmp_path) == 1
    assert_holds_only_checkpoint(kind, tmp_path, ["tensors-20260101", *names])


@isolated_process
def test_a_users_file_among_the_previous_tensors_is_kept(group, tmp_path):
    save_version("checkpoint", group, tmp_path, 0)
    (old_directory,) = tmp_path.glob("tensors-*")
    (old_directory / "notes.txt").write_text("user data")
    save_version("checkpoint", group, tmp_path, 1)
    assert list_paths(old_directory) == {"notes.txt"}


@isolated_process
@pytest.mark.parametrize("text", ['{"epoch": 3}', '{"version": 3, "folder": "a", "files": {}, "state": {}}'])
def test_a_state_file_of_another_program_or_a_later_version_is_not_replaced(group, tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(FileExistsError, match="another program or a later distgemm"):
        save_version("checkpoint", group, tmp_path, 0)
    assert list_paths(tmp_path) == {"state.json"}
    assert (tmp_path / "state.json").read_text() == text


@isolated_process
@pytest.mark.parametrize("layout", ["single", "sharded", "named in the config"])
def test_weights_of_another_writer_are_replaced_only_on_request(group, tmp_path, layout):
    create_reference_model(0).save_pretrained(tmp_path, max_shard_size="20kB" if layout == "sharded" else "1GB")
    if layout == "named in the config":
        (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "best.safetensors"}))
    original = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model = dg.from_pretrained(tmp_path, group, dtype=torch.bfloat16)
    with pytest.raises(FileExistsError, match="safetensors, which distgemm did not write.*overwrite=True"):
        dg.save_pretrained(model, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == original

    save_version("pretrained", group, tmp_path, 1, overwrite=True)
    assert_transformers_loads(tmp_path, 1)
    assert_holds_only_checkpoint("pretrained", tmp_path)


@isolated_process
def test_pickled_weights_do_not_lose_their_config_unless_requested(group, tmp_path):
    (tmp_path / "pytorch_model.bin").write_text("weights")
    with pytest.raises(FileExistsError, match="holds pytorch_model.bin"):
        save_version("pretrained", group, tmp_path, 0)


@isolated_process
@for_both_kinds
def test_a_save_holds_the_lock_until_it_ends_and_waits_for_another(group, tmp_path, kind):
    def write_after_second_save(*args):
        with (
            mock.patch.object(file_io, "LOCK_TIMEOUT_SECONDS", 0),
            pytest.raises(TimeoutError, match="own directory"),
        ):
            save_version(kind, group, tmp_path, 1)
        safetensors_io.write_safetensors(*args)

    with mock.patch.object(
        save_pretrained if kind == "pretrained" else tensor_files, "write_safetensors", write_after_second_save
    ):
        save_version(kind, group, tmp_path, 0)
    assert load_version(kind, group, tmp_path) == 0

    other_job = ExitStack()
    other_job.enter_context(file_io.lock_directory(tmp_path))
    threading.Timer(0.3, other_job.close).start()
    save_version(kind, group, tmp_path, 2)
    assert load_version(kind, group, tmp_path) == 2
    assert_holds_only_checkpoint(kind, tmp_path)


@on_two_ranks
def test_ranks_with_different_directories_get_an_error_and_keep_the_checkpoint(group, tmp_path):
    for rank in range(2):
        save_version("checkpoint", group, tmp_path / f"node{rank}" / "state", rank)
    with chdir(tmp_path / f"node{group.rank}"):
        with pytest.raises(ValueError, match="on rank 1 is not the directory that rank 0 saves to"):
            save_version("checkpoint", group, "state", 2)
        with pytest.raises(ValueError, match="holds different checkpoints on different ranks"):
            load_version("checkpoint", group, "state")
        save_version("pretrained", group, "weights", 3)  # Only rank 0 needs this directory.
    for rank in range(2):
        assert load_version("checkpoint", group, tmp_path / f"node{rank}" / "state") == rank
        assert_holds_only_checkpoint("checkpoint", tmp_path / f"node{rank}" / "state")
    assert load_version("pretrained", group, tmp_path / "node0" / "weights") == 3


@contextmanager
def limit_file_size(max_bytes):
    """Make a write fail as on a full disk, but with EFBIG."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(2, modes=("cpu",))
@pytest.mark.parametrize(("kind", "failing_rank"), [("pretrained", 0), ("checkpoint", 1)])
def test_a_failed_write_on_one_rank_is_an_os_error_on_all(group, tmp_path, kind, failing_rank):
    save_version(kind, group, tmp_path, 0)
    with ExitStack() as stack:
        if group.rank == failing_rank:
            stack.enter_context(limit_file_size(4096))
        with pytest.raises(OSError, match="cannot write .*safetensors: File too large") as caught:
            save_version(kind, group, tmp_path, 1)
    assert caught.value.errno == errno.EFBIG
    assert load_version(kind, group, tmp_path) == 0
    dg.barrier(group)
    assert_holds_only_checkpoint(kind, tmp_path)


@isolated_process
@for_both_kinds
def test_incomplete_files_are_not_committed(group, tmp_path, kind):
    def write_truncated(file, *args):
        safetensors_io.write_safetensors(file, *args)
        os.truncate(file, file.stat().st_size - 4)

    save_version(kind, group, tmp_path, 0)
    truncating = mock.patch.object(
        save_pretrained if kind == "pretrained" else tensor_files, "write_safetensors", write_truncated
    )
    with truncating, pytest.raises(ValueError, match="damaged or incomplete"):
        save_version(kind, group, tmp_path, 1)
    assert load_version(kind, group, tmp_path) == 0
    assert_holds_only_checkpoint(kind, tmp_path)


@isolated_process
@for_both_kinds
def test_a_leading_tilde_is_the_home_directory(group, tmp_path, kind):
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "home")), chdir(tmp_path):
        save_version(kind, group, "~/output", 0)
        assert load_version(kind, group, "~/output" if kind == "checkpoint" else tmp_path / "home" / "output") == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
