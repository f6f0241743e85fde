"""The commands that need ranks, started directly and under launchers."""

import json
import sys

import pytest
from typer.testing import CliRunner

from distgemm.cli import app

from ..jobs import REPO_ROOT, run_job, skip_under_launcher

pytestmark = skip_under_launcher


def run_on_cpus(*args):
    output = CliRunner().invoke(app, [*args, "--mode", "cpu", "--json"], catch_exceptions=False)
    assert output.exit_code == 0
    return json.loads(output.stdout)["results"][0]


@pytest.mark.parametrize("script", ["torchrun.sh", "mpirun.sh"])
def test_run_prints_once_under_a_launcher(script):
    command = REPO_ROOT / "launch" / script, "2", "-m", "distgemm", "run"
    process = run_job(*command)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("NVLink: none   ranks: 2   mode: cpu") == 1
    assert "matches one device" in process.stdout


def test_an_invalid_config_names_its_key_without_a_traceback(tmp_path):
    (tmp_path / "bad.toml").write_text("hidden = 64\nintermediate = -1\n")
    process = run_job(sys.executable, "-m", "distgemm", "run", tmp_path / "bad.toml")
    assert process.returncode == 1
    assert "intermediate" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("toml_keys", "operations"),
    [
        ('format = "fp8"', {"all_gather_linear", "linear_reduce_scatter", "mlp"}),
        ('sequence_parallel = false\nbias = true\nactivation = "gelu"', {"linear_all_reduce", "mlp"}),
        ('experts = 5\ntop_k = 2\nshared = 8\nbias = true\nformat = "fp8"', {"moe", "moe_layer"}),
    ],
)
def test_run_accepts_a_workload_with_uneven_shards(tmp_path, toml_keys, operations):
    (tmp_path / "small.toml").write_text(f"hidden = 64\nintermediate = 101\ntokens = [7]\nranks = 2\n{toml_keys}")
    rows = run_on_cpus("run", str(tmp_path / "small.toml"))["workloads"]
    assert {row["operation"] for row in rows} == operations


@pytest.mark.parametrize(
    "toml_keys", ["bias = true", "sequence_parallel = false", "experts = 3\ntop_k = 2\nshared = 8"]
)
def test_a_backward_pass_is_checked_and_timed(tmp_path, toml_keys):
    (tmp_path / "small.toml").write_text(f"hidden = 64\nintermediate = 101\ntokens = [7]\nranks = 2\n{toml_keys}")
    rows = run_on_cpus("run", str(tmp_path / "small.toml"), "--backward")["workloads"]
    flops = {row["operation"]: row["flops"] for row in rows}
    forward = {name: count for name, count in flops.items() if "backward" not in name}
    assert len(flops) == 2 * len(forward)
    assert all(count < flops[f"{name}_backward"] <= 2 * count for name, count in forward.items())


def test_bench_collectives_checks_distgemm_and_torch():
    rows = run_on_cpus("bench", "collectives", "-b", "1K", "-e", "4K", "-n", "2", "--norm", "--ranks", "2")[
        "collectives"
    ]
    assert len(rows) == 2 * (5 * 2 + 1)
    assert {row["wrong"] for row in rows if row["library"] in ("distgemm", "gloo")} == {0}


def test_doctor_writes_its_report_under_a_launcher(tmp_path):
    command = REPO_ROOT / "launch/mpirun.sh", "2", "-m", "distgemm", "doctor", "--only", "gather by", "--json", "-o"
    process = run_job(*command, tmp_path / "report")
    assert process.returncode == 0, process.stderr
    assert process.stdout == (tmp_path / "report").read_text()
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    assert "mpi4py loads MPICH" in checks["MPI"]["detail"]
    assert (checks["all_gather by nccl, large"]["section"], checks["start-up"]["status"]) == ("2 ranks, launched", "ok")
