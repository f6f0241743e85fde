"""Results files: derived figures, round trips and schema errors."""

import json
from dataclasses import replace

import pytest

from distgemm.bench.results import (
    CollectiveTime,
    Results,
    RunEnvironment,
    WorkloadTime,
    load_results,
    serialize_results,
)
from distgemm.file_io import write_atomically

COLLECTIVE = CollectiveTime("all_reduce", "nccl", "bf16", 8_000_000, 40.0, None, "nccl")
LAYER = WorkloadTime(
    "é", 8, "mlp", "distgemm", time_us=110.0, gemm_us=100.0, wire_us=40.0, flops=5.5e10, wire_bytes=22e6
)
RESULTS = Results(RunEnvironment("H100", 4, 450.0, 8, "gpus", "measured on NVLink"), [COLLECTIVE], [LAYER])


def test_derived_figures_follow_the_documented_formulas():
    assert (COLLECTIVE.algbw_gbs, COLLECTIVE.busbw_gbs(8)) == (200, 350)
    assert (LAYER.hidden, LAYER.exposed_us, LAYER.tflops, LAYER.busbw_gbs) == (0.75, 10, 500, 200)
    assert replace(LAYER, wire_us=200.0, time_us=250.0).hidden == 0.5
    assert replace(LAYER, wire_us=0.0).hidden == 0


def test_results_round_trip_through_a_file(tmp_path):
    cpu_results = Results(RunEnvironment("CPU", None, None, 2, "cpu", "measured on CPUs"))
    write_atomically(tmp_path / "new" / "out.json", serialize_results(RESULTS, cpu_results))
    assert load_results(tmp_path / "new" / "out.json") == [RESULTS, cpu_results]


def test_utf16_output_from_powershell_is_read(tmp_path):
    (tmp_path / "out.json").write_text(serialize_results(RESULTS), encoding="utf-16")
    assert load_results(tmp_path / "out.json") == [RESULTS]


def test_a_failed_write_names_the_path_and_leaves_no_temporary_file(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(OSError, match="cannot write .*directory"):
        write_atomically(tmp_path / "directory", serialize_results(RESULTS))
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ('"results"', '"gpus"', "holds no distgemm results"),
        ("]\n}", "", "not valid JSON"),
        ('"time_us": 40.0', '"time_us": NaN', r"results\[0\].collectives\[0\].time_us is nan"),
        ('"time_us": 40.0', '"time_us": 0', "time_us is 0"),
        ('"ranks": 8', '"ranks": "8"', "setting.ranks is '8': expected an integer"),
        ('"ranks": 8', '"ranks": true', "setting.ranks is True"),
        ('"H100"', r'"\ud800"', "chip is .*: expected a string"),
        ('"tokens": 8,', "", r"workloads\[0\].tokens is missing"),
        ('"wrong": null', '"wrong": -1', "wrong is -1: expected an integer of at least 0"),
        ('"wrong": null', f'"wrong": {2 * 10**30}', "wrong is 2.*: expected a magnitude"),
        ("measured on NVLink", "guessed", "source is 'guessed'"),
        ('"setting"', '"other"', "setting is None"),
        ('"workloads": [', '"workloads": [3, ', "expected a list of objects"),
    ],
)
def test_a_schema_error_names_the_file_the_key_and_the_value(tmp_path, old, new, message):
    (tmp_path / "out.json").write_text(serialize_results(RESULTS).replace(old, new))
    with pytest.raises(ValueError, match=f"out.json.*{message}"):
        load_results(tmp_path / "out.json")


def test_unknown_keys_are_ignored(tmp_path):
    document = json.loads(serialize_results(RESULTS))
    document["results"][0]["setting"]["driver"] = "580"
    (tmp_path / "out.json").write_text(json.dumps(document))
    assert load_results(tmp_path / "out.json") == [RESULTS]
