"""The JSON files that commit 01a19c6 wrote keep their meaning. write_files.py made the files."""

import json
from dataclasses import astuple
from pathlib import Path

import pytest
import torch

from distgemm.bench.results import load_results
from distgemm.doctor.report import CheckResult, CheckTiming, DoctorReport
from distgemm.gemm.builder import GemmBuilder, GemmOptions
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.tuning_table import make_table_key, read_table
from distgemm.runtime.target import Target

DATA_DIRECTORY = Path(__file__).parent / "data" / "documents"
HOPPER = Target(90, 132)


def test_a_tuning_table_keeps_every_field():
    table = read_table(DATA_DIRECTORY / "tuning.json")
    key = make_table_key(GemmProblem(16, 512, 256, "fp8", blockwise_scaled=True), HOPPER)
    tile = {"block_m": 128, "block_n": 256, "block_k": 64, "warp_specialized": True}
    assert table[key] == GemmConfig(
        **tile, split_k=2, num_ctas=3, ctas_per_sm=4, warpgroups_k=5, cluster_k=6, active_n=7, cluster_m=8, cluster_n=9
    )


def test_a_tuning_table_still_selects_the_config(monkeypatch):
    monkeypatch.setenv("DISTGEMM_TUNING", str(DATA_DIRECTORY / "tuning.json"))
    x = torch.empty(1000, 4096, dtype=torch.bfloat16, device="meta")
    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    builder = GemmBuilder(HOPPER, x, weight, None, GemmOptions())
    assert builder.config == GemmConfig(block_m=64, block_n=64, block_k=64, warp_specialized=True, active_n=48)


def test_results_keep_every_kind_of_record():
    measured, predicted = load_results(DATA_DIRECTORY / "results.json")
    assert astuple(predicted) == (("A100", None, None, 2, "gpus", "predicted"), [], [], [], [], [])
    assert astuple(measured) == (
        ("H100", 4, 450.0, 8, "gpus", "measured on NVLink"),
        [("all_reduce", "distgemm", "bfloat16", 2**20, 16.0, 0, "peer memory")],
        [("llama", 4096, "all_gather_linear", "distgemm", 110.0, 100.0, 40.0, 2.2e10, 5.5e6)],
        [("down", "fp8", 100, 200, 500, "distgemm", 4.0, 250000, 1979.0, 3350.0, "128x256x64")],
        [("mixtral", "int4", 64, "uniform", "forward", "distgemm", 50.0, 3e9, 7000000)],
        [("fused", "llama", "bf16", "mlp", "layer", "eager", "forward", 512, 20.0, "torch", 30.0, *range(10, 16))],
    )
    assert measured.collectives[0].busbw_gbs(8) == pytest.approx(114.688)
    assert measured.workloads[0].hidden == 0.75
    assert measured.gemms[0].tflops == 5
    assert measured.moes[0].weight_gbs == 140
    assert measured.gaps[0].speed == 1.5


def test_a_doctor_report_is_still_written_with_the_stored_keys():
    """distgemm has no reader for a report. Users' scripts read it, so keys may be added but not changed."""
    stored = json.loads((DATA_DIRECTORY / "doctor.json").read_text())
    report = DoctorReport(None)
    report.add_section("machine", ["versions", "links", "launcher"])
    report.add_section("2 ranks", ["all_reduce", "linear", "moe"])
    timing = CheckTiming(source="measured on NVLink", time_us=12.5, baseline="NCCL", baseline_us=25.0)
    report.record("machine", "versions", CheckResult("ok", detail="torch 2.11"))
    report.record("machine", "links", CheckResult("warning", detail="a link is down", advice="Check the bridge."))
    report.record("machine", "launcher", CheckResult("skipped", detail="no launcher"))
    report.record("2 ranks", "all_reduce", CheckResult("ok", ran_on="peer memory", timing=timing))
    report.record("2 ranks", "linear", CheckResult("failed", "wrong values", "Report it.", traceback="AssertionError"))
    current = json.loads(report.to_json())
    assert stored.keys() <= current.keys()
    assert (current["version"], current["passed"]) == (stored["version"], stored["passed"]) == (1, False)
    assert type(current["settings"]) is type(stored["settings"])
    for current_check, stored_check in zip(current["checks"], stored["checks"], strict=True):
        assert {key: current_check[key] for key in stored_check} == stored_check
