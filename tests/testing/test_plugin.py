"""These tests run sample_suite.py with the pytest plugin, with and without a launcher."""

import re
import sys
from pathlib import Path

import pytest
import torch

from ..jobs import REPO_ROOT, run_job, skip_under_launcher

pytestmark = skip_under_launcher

LAUNCH_DIRECTORY = REPO_ROOT / "launch"
SUITE_SOURCE = Path(__file__).with_name("sample_suite.py").read_text()
OPTIONS = ["-p", "distgemm.testing.plugin", "-p", "no:cacheprovider", "--import-mode=importlib", "suite/test_user.py"]

# Each process of a launch writes its own log and exit code.
PYTEST_SCRIPT = """
import os, sys, pytest
name = os.environ.get("RANK") or os.environ.get("PMI_RANK", "0")
sys.stdout = open(f"{name}.log", "w")
code = pytest.main(sys.argv[1:])
print(f"exit code {int(code)}", flush=True)
sys.exit(code)
"""

EXPECTED_OUTCOMES = {
    "test_unmarked": "PASSED",
    "test_unmarked_on_too_many_gpus": "SKIPPED",
    "test_unmarked_failure_in_one_process": "PASSED",
    "test_sum[cpu2-1]": "PASSED",
    "test_sum[cpu2-5]": "PASSED",
    "test_assertion[cpu2]": "FAILED",
    "TestInAClass::test_shared_directory[cpu2]": "PASSED",
    "test_missing_exception[cpu2]": "FAILED",
    "test_skip[cpu2]": "SKIPPED",
    "test_xfail[cpu2]": "XFAIL",
    "test_hang[cpu2]": "FAILED",
}


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """Create a project that holds the sample suite, and make it the working directory."""
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/test_user.py").write_text(SUITE_SOURCE)
    (tmp_path / "run_pytest.py").write_text(PYTEST_SCRIPT)
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return tmp_path


def run_pytest(launcher, *options):
    """Return the launcher's exit code and the log of each process."""
    exit_code = run_job(*launcher, "run_pytest.py", *OPTIONS, "-v", *options).returncode
    return exit_code, [log.read_text() for log in sorted(Path().glob("*.log"))]


def parse_outcomes(log):
    return dict(re.findall(r"^suite/test_user.py::(\S+) ([A-Z]+)", log, re.MULTILINE))


def test_outcomes_and_tracebacks_are_reported_in_process_reuse_order(project_directory):
    exit_code, [log] = run_pytest([sys.executable], "--rank-timeout=4")
    tests_after_hang = [
        "test_after_the_hang[cpu2]",
        "test_both_interpret_values[cpu2]",
        "test_both_interpret_values[cpu2-interpreted]",
        "test_sum[cpu3-1]",
        "test_sum[cpu3-5]",
    ]
    expected = EXPECTED_OUTCOMES | dict.fromkeys(tests_after_hang, "PASSED")
    assert list(parse_outcomes(log).items()) == list(expected.items())
    assert exit_code == 1
    assert "1 deselected" in log
    assert "rank 1 raised: AssertionError: assert 2 == 0" in log
    assert "where 2 = double_value(1)" in log
    assert re.search(r'rank 1 unfinished: still running after \d+ s\s+.*\s+File ".*", line \d+ in test_hang', log)


def test_under_torchrun_every_process_reports_the_same_outcomes_and_a_hang_ends_the_run(project_directory):
    exit_code, logs = run_pytest([LAUNCH_DIRECTORY / "torchrun.sh", "2", "--monitor-interval=2"], "--rank-timeout=4")
    assert exit_code != 0
    assert [parse_outcomes(log) for log in logs] == [EXPECTED_OUTCOMES] * 2
    assert all("where 2 = double_value(1)" in log and "a launched rank has hung" in log for log in logs)


def test_under_mpirun_a_passing_run_exits_with_0(project_directory):
    exit_code, logs = run_pytest([LAUNCH_DIRECTORY / "mpirun.sh", "3"], "-k", "sum")
    assert exit_code == 0
    assert [parse_outcomes(log) for log in logs] == [{"test_sum[cpu3-1]": "PASSED", "test_sum[cpu3-5]": "PASSED"}] * 3


def test_under_mpirun_a_failure_in_one_process_fails_all(project_directory):
    _, logs = run_pytest(["mpirun", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2", "python"], "-k", "one_process")
    assert [list(parse_outcomes(log).values()) for log in logs] == [["PASSED"], ["FAILED"]]
    assert all(log.endswith("exit code 1\n") for log in logs)


@pytest.fixture
def collect_tests(project_directory, monkeypatch, capsys):
    """Return a function that collects the suite in this process, on a mocked machine with `gpu_count` GPUs."""

    def run_collection(gpu_count, *options):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        exit_code = pytest.main([*OPTIONS, "--collect-only", "-q", *options])
        return exit_code, "".join(capsys.readouterr())

    yield run_collection
    for name in ("suite", "suite.test_user"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("gpu_count", "options", "expected_ids"),
    [
        (2, ["-k", "sum and 5"], "sum[gpus2-5] sum[sliced3-5]"),
        (2, ["-k", "gpu_only or both"], "both_interpret_values[gpus2] gpu_only[sliced2]"),
        (1, ["-k", "gpu_only", "--rank-mode=cpu,shared", "--rank-mode=sliced"], "gpu_only[shared2] gpu_only[sliced2]"),
        (1, ["-k", "skip and shared", "--rank-mode=cpu,shared"], "skip[shared2]"),
        (0, ["-k", "sum and 5 or skip", "--ranks=4,8"], "skip[cpu2] sum[cpu4-5] sum[cpu8-5]"),
    ],
)
def test_options_select_the_rank_configurations(collect_tests, gpu_count, options, expected_ids):
    _, output = collect_tests(gpu_count, *options)
    assert re.findall(r"::test_(\S+)", output) == expected_ids.split()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--rank-mode=tpu", "choose from gpus"),
        ("--rank-mode=sliced", "needs a GPU"),
        ("--ranks=0", "positive integers"),
    ],
)
def test_invalid_options_are_rejected(collect_tests, option, message):
    exit_code, output = collect_tests(0, option)
    assert exit_code == pytest.ExitCode.USAGE_ERROR
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "needs a rank count"), ("2, modes='cpu'", "modes must be a tuple"), ("2, mode='cpu'", "argument 'mode'")],
)
def test_invalid_markers_are_rejected(collect_tests, project_directory, arguments, message):
    (project_directory / "suite/test_user.py").write_text(
        f"import pytest\n@pytest.mark.ranks({arguments})\ndef test(group): ..."
    )
    exit_code, output = collect_tests(0)
    assert exit_code == pytest.ExitCode.INTERRUPTED
    assert message in output
