"""`distgemm doctor` detects injected faults, and continues after them."""

import json
import os
import signal
import time
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch.nn.functional as F
from typer.testing import CliRunner

import distgemm as dg
from distgemm.cases.linear import FusedLinear
from distgemm.cli import app
from distgemm.comm.bootstrap.reasons import NoPeerMemory
from distgemm.doctor import cases, catalogue, operations, runner
from distgemm.doctor.catalogue import OperationCheck
from distgemm.doctor.report import CheckResult
from distgemm.testing import Outcome, RankError

from ..jobs import skip_under_launcher

build_all_reduce = partial(cases.build_collective, name="all_reduce")
PASSING_CHECK = OperationCheck("passing", build_all_reduce, has_gemm=False)
CORRUPTED_CALL = 6  # the second call on the real input; two calls on zeros precede each


@pytest.fixture
def run_doctor(monkeypatch, tmp_path):
    """Return a function that runs the command with other checks. It returns the output and the report's checks."""

    def run_command(*options, machine=(), single_device=(), multi_rank=()):
        monkeypatch.setattr(runner, "MACHINE_CHECKS", dict(machine))
        monkeypatch.setattr(catalogue, "list_single_device_checks", lambda: list(single_device))
        monkeypatch.setattr(catalogue, "list_path_checks", lambda: list(multi_rank))
        monkeypatch.setattr(catalogue, "list_multi_rank_format_checks", list)
        report_path = tmp_path / "report.json"
        command = ["doctor", "--mode", "cpu", "-o", str(report_path), *options]
        output = CliRunner().invoke(app, command, catch_exceptions=False)
        report = json.loads(report_path.read_text())
        assert (output.exit_code == 0) == report["passed"]
        assert all(check["advice"] for check in report["checks"] if check["status"] == "failed")
        return output, {check["name"]: check for check in report["checks"]}

    return run_command


def make_faulty_check(name, corrupt, build=build_all_reduce):
    """Return a check whose call on the last rank returns `corrupt(all results so far)`."""

    def build_faulty_case(group, sizes):
        case = build(group, sizes)
        results = []

        def run_with_fault(x):
            results.append(case.run(x))
            return corrupt(results) if group.rank == group.size - 1 else results[-1]

        return case._replace(run=run_with_fault)

    return OperationCheck(name, build_faulty_case)


def corrupt_one_element(results, error):
    if len(results) == CORRUPTED_CALL:
        results[-1].view(-1)[-1] += error
    return results[-1]


def return_stale_result(results):
    """Return the result of two calls earlier, as a double buffer that is read too early would."""
    return results[max(len(results) - 3, 0)]


def mock_rank_calls(monkeypatch, error):
    """Make the start-up check pass, and every other call to the ranks raise `error`."""

    def call_on_ranks(self, suite, function):
        if function is not operations.check_startup:
            raise error
        return [CheckResult("ok")]

    monkeypatch.setattr(runner.DoctorRunner, "_call_on_ranks", call_on_ranks)


@skip_under_launcher
def test_injected_wrong_results_fail_and_other_checks_pass(run_doctor):
    build_fused = partial(cases.build_fused_linear, operation=FusedLinear.REDUCE_SCATTER, format="int4")
    faulty_checks = [
        make_faulty_check("one element, once", partial(corrupt_one_element, error=1)),
        make_faulty_check("a stale buffer", return_stale_result),
        make_faulty_check("fused", partial(corrupt_one_element, error=1), build_fused),
        make_faulty_check("experts", partial(corrupt_one_element, error=0.25), cases.build_moe),
    ]
    output, checks = run_doctor(multi_rank=[*faulty_checks, PASSING_CHECK])
    for check in faulty_checks:
        assert checks[check.name]["status"] == "failed"
        assert "wrong result on rank 1" in checks[check.name]["detail"]
        assert "timing" not in checks[check.name]
        assert f"FAILED {check.name}" in output.stdout
    assert checks["passing"]["status"] == "ok"
    assert checks["passing"]["timing"]["source"] == "measured on CPUs"
    assert output.exit_code == 1


@skip_under_launcher
def test_a_crash_or_a_hang_fails_only_its_own_check(run_doctor, monkeypatch):
    def kill_process(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang_process(*_):
        time.sleep(600)

    def raise_with_secret(*_):
        raise OSError(f"cannot use {os.environ['SOME_TOKEN']}")

    monkeypatch.setenv("SOME_TOKEN", "hunter2-hunter2")
    machine = {
        "dies": kill_process,
        "sleeps": hang_process,
        "raises": raise_with_secret,
        "passes": lambda: CheckResult("ok"),
    }
    single_device = [
        OperationCheck("crash", kill_process),
        OperationCheck("hang", hang_process),
        OperationCheck("passing", cases.build_linear_backward),
    ]
    output, checks = run_doctor("--timeout", "5", "--json", machine=machine, single_device=single_device)
    assert "exit code -9" in checks["dies"]["detail"]
    assert "still running" in checks["sleeps"]["detail"]
    assert checks["raises"]["detail"] == "OSError: cannot use <private>"
    assert "SIGKILL" in checks["crash"]["detail"]
    assert "in hang_process" in checks["hang"]["traceback"]
    assert checks["passes"]["status"] == checks["passing"]["status"] == "ok"
    assert list(json.loads(output.stdout)["checks"][-1]) == list(checks["passing"])
    assert "hunter2" not in output.stdout


@skip_under_launcher
def test_the_third_hang_aborts_a_suite(run_doctor, monkeypatch):
    mock_rank_calls(monkeypatch, RankError([Outcome(0, "raised", error="CommError: timed out waiting for rank 1")]))
    monkeypatch.setattr(runner, "monotonic", count(0, 120).__next__)
    _, checks = run_doctor(multi_rank=[PASSING_CHECK._replace(name=name) for name in "abcd"])
    assert [checks[name]["status"] for name in "abcd"] == ["failed", "failed", "failed", "not run"]


@skip_under_launcher
def test_a_failing_baseline_disables_timing_but_not_verification(run_doctor):
    def build_with_failing_baseline(group, sizes):
        baseline = cases.NamedBaseline("NCCL", lambda: 1 / 0)
        return cases.build_linear_backward(group, sizes)._replace(baseline=baseline)

    single_device = [OperationCheck(name, build_with_failing_baseline) for name in ("first", "second")]
    _, checks = run_doctor(single_device=single_device)
    assert "result was correct" in checks["first"]["advice"]
    assert checks["second"]["status"] == "ok"
    assert "timing" not in checks["second"]


@skip_under_launcher
def test_an_interrupted_run_leaves_a_report_that_names_its_check(run_doctor, monkeypatch):
    mock_rank_calls(monkeypatch, KeyboardInterrupt())
    _, checks = run_doctor(multi_rank=[PASSING_CHECK, PASSING_CHECK._replace(name="later")])
    assert [check["status"] for check in checks.values()] == ["ok", "failed", "not run"]


@skip_under_launcher
def test_unavailable_ranks_do_not_discard_other_results(run_doctor):
    machine = {"passes": lambda: CheckResult("ok")}
    _, checks = run_doctor("--mode", "gpus", "--ranks", "128", machine=machine, multi_rank=[PASSING_CHECK])
    assert [check["status"] for check in checks.values()] == ["ok", "failed", "not run"]
    assert "needs 128 GPU" in checks["start-up"]["detail"]
    with pytest.raises(ValueError, match="no check has 'passing'"):
        run_doctor("--only", "passing", "--ranks", "1", multi_rank=[PASSING_CHECK])


@pytest.mark.ranks(2, modes=("shared", "cpu"), interpret=True)
def test_a_fallback_is_not_reported_as_a_distgemm_kernel(group):
    def build_with_torch_gemm(group, sizes):
        def run_with_torch_gemm(x):
            F.linear(x, x)
            return dg.all_reduce(x, group)

        return build_all_reduce(group, sizes)._replace(run=run_with_torch_gemm)

    on_gpu = group.device.type == "cuda"
    gemm_backend = "cuBLAS" if on_gpu else "torch"
    comm_backend = "NCCL" if on_gpu else "gloo"
    torch_gemm_check = OperationCheck("torch GEMM", build_with_torch_gemm, path="packets")
    assert operations.verify_operation(group, PASSING_CHECK._replace(path="nccl")).ran_on == comm_backend
    assert operations.verify_operation(group, torch_gemm_check).ran_on == f"{gemm_backend} + distgemm"
    assert operations.verify_operation(group, PASSING_CHECK._replace(path="switch")).status == "skipped"


@pytest.mark.ranks(2, modes=("cpu",))
def test_peer_memory_that_failed_its_check_is_a_failure(group):
    assert operations.check_startup(group).status == "ok"
    with mock.patch.object(group, "no_peers_code", NoPeerMemory.FAILED_CHECK):
        assert operations.check_startup(group).status == "failed"
