"""These tests cover the option `--strict-skips` of conftest.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SKIPPED_TESTS_SOURCE = """
import pytest
@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu_skip(): ...
@pytest.mark.skipif(True, reason="needs a program")
def test_marker_skip(): ...
def test_runtime_skip(): pytest.importorskip("not_installed")
"""


def test_strict_skips_fails_every_skip_whose_reason_is_not_allowed(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_functions.py").write_text(SKIPPED_TESTS_SOURCE)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('not_installed')")
    command = [sys.executable, "-m", "pytest", "--strict-skips", "--continue-on-collection-errors", "-rfE"]
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name.startswith("PYTHON")}
    env["PYTHONPATH"] = str(Path(__file__).parents[1])  # for the plugins that conftest.py loads

    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)

    failed_ids = re.findall(r"^(?:FAILED|ERROR) (\S+)", result.stdout, re.MULTILINE)
    assert sorted(failed_ids) == [
        "test_functions.py::test_marker_skip",
        "test_functions.py::test_runtime_skip",
        "test_module.py",
    ]
    assert result.returncode == 1
    assert "1 skipped" in result.stdout
