"""The command `distgemm report`."""

import pytest
import typer
from typer.testing import CliRunner

from distgemm.bench.predict import predict_workload
from distgemm.bench.results import load_results, serialize_results
from distgemm.bench.workload import BUILTIN_WORKLOAD
from distgemm.cli.report import report
from distgemm.hardware import DeviceTopology


def run_report(*args):
    app = typer.Typer()
    app.command()(report)
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


@pytest.fixture
def results_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for gpu in ("a100", "b200"):
        results = predict_workload(BUILTIN_WORKLOAD, DeviceTopology.from_name(gpu), 4)
        (tmp_path / f"{gpu}.json").write_text(serialize_results(results))
    return tmp_path


def test_several_files_make_one_page(results_directory):
    assert run_report("a100.json", "b200.json") == "Wrote report.html\n"
    page = (results_directory / "report.html").read_text(encoding="utf-8")
    assert "4 × A100" in page
    assert "4 × B200" in page


def test_an_input_is_never_overwritten(results_directory):
    with pytest.raises(ValueError, match="would overwrite an input"):
        run_report("a100.json", "-o", str(results_directory / "a100.json"))
    assert load_results("a100.json")[0].setting.chip == "A100"


def test_an_invalid_input_writes_no_page(results_directory):
    (results_directory / "bad.json").write_text("[]")
    with pytest.raises(ValueError, match="bad.json: it holds a list"):
        run_report("a100.json", "bad.json")
    assert not (results_directory / "report.html").exists()
