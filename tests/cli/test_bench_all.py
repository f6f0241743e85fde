"""The command `distgemm bench all`."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from distgemm.bench.results import Results, RunEnvironment, SuiteResult
from distgemm.bench.suite import runner
from distgemm.bench.suite.cases import (
    DEFAULT_TOKEN_COUNTS,
    DEFAULT_WORLD_SIZES,
    FEATURES,
    STYLES,
    UNTUNED_WORKLOADS,
    CaseFilter,
    list_cases,
    make_model_spec,
)
from distgemm.bench.suite.tables import make_result_tables
from distgemm.cli import app
from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.testing import Outcome, RankError

pytestmark = pytest.mark.skipif(is_launched(), reason="starts jobs of its own")
GAP = SuiteResult(
    feature="fused",
    model="m",
    format="bf16",
    operation="mlp",
    interface="layer",
    style="graphed",
    passes="forward",
    tokens=64,
    time_us=120.0,
    peer="baseline",
    peer_us=180.0,
)
SETTING = RunEnvironment(chip="H100", nvlink=None, peak_gbs=None, ranks=8, mode="scale", source="measured on one GPU")


def run_bench_all(options, *paths):
    return CliRunner().invoke(app, ["bench", "all", *map(str, paths), *options.split()], catch_exceptions=False)


def list_cases_for_gpus(gpu_count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    return list_cases(CaseFilter([make_model_spec(workload) for workload in UNTUNED_WORKLOADS]))


def test_a_small_suite_on_cpus_is_rendered_in_a_report(tmp_path):
    (tmp_path / "mlp.toml").write_text("hidden = 64\nintermediate = 128\ndtype = 'fp32'")
    (tmp_path / "moe.toml").write_text("hidden = 32\nintermediate = 32\nexperts = 4\ntop_k = 2\ndtype = 'fp32'")
    options = "--mode cpu --ranks 2 --tokens 66 --styles eager,growth --passes backward --budget 600 --json"
    result = run_bench_all(options, *tmp_path.glob("*.toml"))
    assert result.exit_code == 0, result.stderr
    (results,) = json.loads(result.stdout)["results"]
    assert results["setting"]["source"] == "measured on CPUs"
    names = "all_gather_linear", "linear_reduce_scatter", "mlp", "moe", "moe_layer"
    actual = {(gap["operation"], gap["tokens"], gap["peer"], bool(gap["time_growth"])) for gap in results["gaps"]}
    assert actual == {(name, *rest) for name in names for rest in ((66, "baseline", False), (660, "", True))}
    (tmp_path / "all.json").write_text(result.stdout)
    CliRunner().invoke(app, ["report", str(tmp_path / "all.json"), "-o", str(tmp_path / "all.html")])
    assert (tmp_path / "all.html").read_text().count("<td>moe_layer</td>") == 2


def test_every_feature_comes_first_and_every_axis_is_covered(monkeypatch):
    cases = list_cases_for_gpus(1, monkeypatch)
    assert [case.feature for case in cases[: len(FEATURES)]] == list(FEATURES)
    assert {case.style for case in cases} == set(STYLES)
    assert {case.num_tokens for case in cases} == set(DEFAULT_TOKEN_COUNTS)
    assert {case.world_size for case in cases} == set(DEFAULT_WORLD_SIZES)
    early_cases = {(case.feature, case.mode, case.passes) for case in cases[:40] if case.style == "graphed"}
    overlapped = [(name, mode) for name in ("fused", "experts") for mode in ("scale", "sliced")]
    assert early_cases >= {
        (feature, mode, passes) for feature, mode in overlapped for passes in ("forward", "backward")
    }


def test_real_gpus_are_used_where_there_are_enough(monkeypatch):
    modes = {(case.world_size, case.mode) for case in list_cases_for_gpus(4, monkeypatch)}
    assert modes == {(1, "gpus"), (2, "gpus"), (4, "gpus"), (8, "scale"), (8, "sliced"), (8, "shared")}


def test_a_failing_case_is_reported_and_no_case_starts_after_the_budget(monkeypatch):
    now = [0.0]

    def fake_run_on_ranks(self, function, case):
        now[0] += 4
        if case.feature == "dense":
            raise RankError([Outcome(0, "died", error="killed by SIGKILL")])
        return [Results(SETTING, gaps=[replace(GAP, feature=case.feature)])]

    monkeypatch.setattr(runner.BenchmarkSuite, "_run_on_ranks", fake_run_on_ranks)
    monkeypatch.setattr(runner, "monotonic", lambda: now[0])
    result = run_bench_all("--mode cpu --budget 10 --json")
    assert result.exit_code == 1
    assert [gap["feature"] for gap in json.loads(result.stdout)["results"][0]["gaps"]] == ["fp8", "int8"]
    assert "FAILED: dense" in result.stderr
    assert "cases of packed" in result.stderr.splitlines()[-1]


def test_the_worst_result_comes_first():
    slow = replace(GAP, time_us=200.0, floor_us=50.0, gemm_us=60.0, wire_us=160.0, baseline_us=250.0)
    fast = replace(GAP, floor_us=60.0, gemm_us=100.0, wire_us=80.0)
    speedup_table, roofline_table, overlap_table = make_result_tables([Results(SETTING, gaps=[fast, slow])])
    assert [row[-2:] for row in speedup_table.rows] == [("0.90", "25%"), ("1.50", "50%")]
    assert [row[-1] for row in roofline_table.rows] == ["25%", "50%"]
    assert [row[-3:] for row in overlap_table.rows] == [("33%", "1.25", "0.80"), ("75%", "-", "-")]
    assert "8 ranks, link simulation" in speedup_table.rows[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--features dense,fast", "'fast': use one or more of dense"),
        ("--ranks 0", "1 to 128"),
        ("--mode nvlink", "use one of gpus"),
        ("--mode cpu --features fused --ranks 1", "no case matches"),
    ],
)
def test_invalid_filters_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        run_bench_all(options)
