"""The `distgemm` script lists its commands and prints its version without importing torch."""

import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

import distgemm as dg
import distgemm_cli
from distgemm.cli import app

from ..jobs import REPO_ROOT

PROJECT = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())
SCRIPT = """
import contextlib, pkgutil, sys
main = pkgutil.resolve_name(sys.argv[1])
for sys.argv[1:] in ([], ["--help"], ["bench", "--help"], ["--version"]):
    with contextlib.suppress(SystemExit):
        main()
print(sorted({"distgemm", "numpy", "torch", "triton"} & set(sys.modules)))
"""


def test_help_and_version_import_neither_the_package_nor_torch():
    command = [sys.executable, "-c", SCRIPT, PROJECT["project"]["scripts"]["distgemm"]]
    output = subprocess.check_output(command, cwd=REPO_ROOT, text=True)
    assert "topology" in output
    assert "nccl-tests" in output
    assert output.splitlines()[-2:] == [f"distgemm {dg.__version__}", "[]"]


@pytest.mark.parametrize("arguments", [["--help"], ["bench", "--help"], ["--version"], ["topology", "--json"]])
def test_the_script_prints_what_the_full_application_prints(arguments, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "argv", ["distgemm", *arguments])
    with pytest.raises(SystemExit, match="^0$"):
        distgemm_cli.main()
    output = capsys.readouterr().out
    assert output.split() == CliRunner().invoke(app, arguments, prog_name="distgemm").stdout.split()


def test_the_package_metadata_reads_the_same_version():
    assert "version" in PROJECT["project"]["dynamic"]
    version_file = REPO_ROOT / PROJECT["tool"]["hatch"]["version"]["path"]
    assert f'__version__ = "{dg.__version__}"' in version_file.read_text()
