"""The selection of `pytest --smoke` is checked as far as that is possible without a GPU."""

import importlib
import json

from .smoke import SELECTION_PATH, find_missing_kernels, get_defined_names


def test_every_selected_test_exists():
    test_ids = SELECTION_PATH.read_text("utf-8").splitlines()
    assert test_ids
    for test_id in test_ids:
        path, function_name = test_id.partition("[")[0].split("::")
        module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
        assert hasattr(module, function_name), test_id


def test_a_kernel_that_was_not_launched_is_reported(tmp_path):
    log_path = tmp_path / "kernels.jsonl"
    launched_names = get_defined_names() - {"SparseMma"}
    log_path.write_text(json.dumps({"test": "example", "names": sorted(launched_names)}))
    assert find_missing_kernels(log_path) == ["SparseMma"]
