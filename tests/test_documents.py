"""The readers and writers of small files. A test with a memory limit runs on a rank, which is a separate process."""

import errno
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgemm import file_io
from distgemm.bench.layers.decoder import DecoderConfig, make_model_config
from distgemm.bench.report import render_report
from distgemm.bench.results import (
    GemmTime,
    MoeTime,
    Results,
    RunEnvironment,
    WorkloadTime,
    load_results,
    serialize_results,
)
from distgemm.bench.run import run_decoder, run_workload
from distgemm.bench.shapes import load_shard_shapes
from distgemm.bench.workload import BUILTIN_WORKLOAD
from distgemm.bench.workload_files import load_workload, load_workload_and_config
from distgemm.file_io import lock_directory, write_atomically
from distgemm.gemm.config import GemmConfig
from distgemm.gemm.heuristics.tuning_table import read_table, serialize_table

from .fuzzing import assert_read_or_rejected, limit_memory, make_huge, mutate_bytes, mutate_json_value
from .marks import isolated_process

CONFIG = {"hidden_size": 64, "intermediate_size": 256, "hidden_act": "silu", "dtype": "float16", "n_group": 2}
CONFIG |= {"num_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "quantization_config": {"bits": 4}}
RESULTS = Results(
    RunEnvironment("H100", 4, 450.0, 8, "gpus", "measured on NVLink"),
    workloads=[WorkloadTime("a", 8, "mlp", "distgemm", 110.0, 100.0, 40.0, 5.5e10, 22e6)],
    moes=[MoeTime("a", "bf16", 8, "even", "forward", "distgemm", 9.0, 1e9, 4096)],
)
# By file name: the reader, and valid content.
READERS = {
    "layer.toml": (load_workload, "hidden = 64\nintermediate = 256\ntokens = [1, 8]\nexperts = 4\ntop_k = 2\n"),
    "config.json": (load_workload, json.dumps(CONFIG, indent=1)),
    "tuning.json": (read_table, serialize_table({"a": GemmConfig(128, 256, 64)})),
    "results.json": (lambda file: render_report(load_results(file)), serialize_results(RESULTS)),
    "models.csv": (lambda file: load_shard_shapes(file, 2), "model,hidden,heads,kv_heads,head_dim\na,64,4,2,16\n"),
}
all_readers = pytest.mark.parametrize("name", READERS)


@all_readers
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, name):
    read, text = READERS[name]
    file = tmp_path / name
    file.write_text(text)
    expected = read(file)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read(file) == expected


@isolated_process
@all_readers
def test_huge_infinite_nested_or_binary_files_are_rejected_under_a_memory_limit(group, tmp_path, name):
    read, _ = READERS[name]
    file = tmp_path / name
    text, cause = {
        ".toml": ("a = " + "[" * 9999, "nested too deeply"),
        ".json": ("[" * 10**6, "nested too deeply"),
        ".csv": ('"' + "a" * 10**6, "field larger than"),
    }[file.suffix]
    for corrupt, message in (
        (make_huge, "larger than"),
        (lambda file: file.symlink_to("/dev/zero"), "larger than"),
        (lambda file: file.write_text(text), cause),
        (lambda file: file.write_bytes(b"\x80\x04K\x01."), "not UTF-8"),  # a pickle
    ):
        corrupt(file)
        with limit_memory(), pytest.raises(ValueError, match=f"{name}.*: {message}"):
            read(file)
        file.unlink()
    file.mkdir()
    with pytest.raises(OSError, match=name):
        read(file)


@isolated_process
def test_worst_case_files_within_the_size_limits_stay_under_the_memory_limit(group, tmp_path):
    for name, text, message in (
        ("layer.toml", "a." * 8000 + "a = 1", "unknown key 'a'"),
        ("layer.toml", "a." * 500_000 + "a = 1", "larger than 16 KiB"),
        ("results.json", "[" + "{}," * (2**24 // 3 - 2) + "{}]", "holds a list"),
        ("config.json", '{"hidden_size": ' + "9" * 10**6 + "}", "1000000 digits"),
    ):
        (tmp_path / name).write_text(text)
        with limit_memory(), pytest.raises(ValueError, match=message):
            READERS[name][0](tmp_path / name)


@isolated_process
@all_readers
def test_a_mutated_file_is_read_or_rejected_by_name(group, tmp_path, name):
    read, text = READERS[name]
    file = tmp_path / name
    if name == "results.json":
        read = load_results  # valid results may have nothing to render

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(mutate_bytes(text) | (mutate_json_value(text) if file.suffix == ".json" else st.nothing()))
    def check_mutation(data):
        file.write_bytes(data)
        assert_read_or_rejected(lambda: read(file), name)

    check_mutation()


def test_the_most_extreme_accepted_values_can_be_rendered(tmp_path):
    gemm = GemmTime("a", "bf16", 10**29, 10**29, 10**29, "distgemm", 2e-30, 1, 2e-30, 9e29, "")
    layer = replace(RESULTS.workloads[0], time_us=9e29, gemm_us=2e-30, wire_us=2e-30)
    file = tmp_path / "out.json"
    file.write_text(serialize_results(replace(RESULTS, workloads=[layer], gemms=[gemm])))
    assert "under the roofline" in render_report(load_results(file))
    file.write_text(file.read_text().replace("2e-30", "1e-320"))
    with pytest.raises(ValueError, match="gemm_us is 1e-320"):
        load_results(file)


def test_a_config_may_come_through_a_pipe_and_list_many_modules(tmp_path):
    config = CONFIG | {"quantization_config": {"ignore": [f"model.layers.{index}.mlp.gate" for index in range(10**5)]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with subprocess.Popen(["cat", tmp_path / "config.json"], stdout=subprocess.PIPE) as cat:
        workload, loaded_config = load_workload_and_config(f"/dev/fd/{cat.stdout.fileno()}")
    assert (workload.experts, loaded_config) == (8, config)


@isolated_process
def test_a_workload_that_exceeds_memory_is_rejected_before_allocation(group):
    oversized = replace(BUILTIN_WORKLOAD, hidden=2**20, intermediate=2**20)
    for run_benchmark in (
        lambda: run_workload(group, oversized),
        lambda: run_workload(group, replace(BUILTIN_WORKLOAD, hidden=2**20, intermediate=1, tokens=(1, 2**24))),
        lambda: run_workload(group, replace(BUILTIN_WORKLOAD, hidden=2**16, intermediate=2**16, experts=4096, top_k=1)),
        lambda: run_decoder(group, oversized, DecoderConfig(make_model_config(oversized), 1)),
    ):
        with limit_memory(), pytest.raises(ValueError, match=r"needs at least [\d,]+ GiB on a rank, and cpu has"):
            run_benchmark()


def test_a_leading_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_atomically(Path("~/results.json"), serialize_results(RESULTS))
    assert load_results("~/results.json") == [RESULTS]
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "home", tmp_path / "home" / "results.json"]


def test_a_rewritten_file_keeps_its_permissions_and_its_symbolic_link(tmp_path):
    file = tmp_path / "tuning.json"
    file.write_text("old")
    file.chmod(0o600)
    link = tmp_path / "link.json"
    link.symlink_to(file)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert file.read_text() == "new"
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe, "report")
        assert reader.read() == "report"
    assert pipe.is_fifo()


def test_the_directory_lock_loses_no_concurrent_update(tmp_path, monkeypatch):
    monkeypatch.setattr(file_io, "LOCK_POLL_SECONDS", 0.001)
    file = tmp_path / "count"
    file.write_text("0")

    def increment_count(_):
        with lock_directory(tmp_path):
            write_atomically(file, str(int(file.read_text()) + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_count, range(40)))
    assert file.read_text() == "40"
    assert list(tmp_path.iterdir()) == [file]


def test_a_file_system_without_locks_is_written_with_a_warning(tmp_path):
    unsupported = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with unsupported, pytest.warns(UserWarning, match="supports no file locks"), lock_directory(tmp_path):
        write_atomically(tmp_path / "file", "text")
    assert (tmp_path / "file").read_text() == "text"
