"""These tests cover reading, writing and applying the tuning table."""

import json

import pytest
import torch

from distgemm.gemm.builder import GemmBuilder, GemmOptions
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics import tuning_table
from distgemm.gemm.heuristics.select import select_config
from distgemm.runtime.target import Target

H100 = Target(90, 132)
PROBLEM = GemmProblem(1000, 4096, 4096, "16-bit", n_alignment=8)
VERSION_1_TABLE = """{"version": 1, "plans": {"sm_90, 132 SMs, 16-bit, 1024x4096x4096":
{"height": 64, "width": 64, "depth": 64, "specialized": true, "splits": 1, "used": 48}}}"""
TUNED_CONFIG = GemmConfig(64, 64, 64, warp_specialized=True, active_n=48)


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("DISTGEMM_TUNING", str(path))
    return path


def get_builder_config(m=1000, target=H100, **options):
    x = torch.empty(m, 4096, dtype=torch.bfloat16, device="meta")
    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    return GemmBuilder(target, x, weight, None, GemmOptions(**options)).config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_entry_applies_only_to_its_problem_and_gpu(table_path, encoding):
    table_path.write_bytes(VERSION_1_TABLE.replace("\n", "\r\n").encode(encoding))
    assert get_builder_config() == TUNED_CONFIG
    assert get_builder_config(m=1024) == TUNED_CONFIG
    assert get_builder_config(m=1025) != TUNED_CONFIG
    assert get_builder_config(target=Target(90, 114)) != TUNED_CONFIG
    assert get_builder_config(batch_invariant=True) != TUNED_CONFIG


def test_serialized_table_reads_back_equal(table_path):
    table = {"a": GemmConfig(128, 256, 64, warp_specialized=True, split_k=3), "b": GemmConfig(256, 128, 64, num_ctas=2)}
    table_path.write_text(tuning_table.serialize_table(table))
    assert tuning_table.read_table(table_path) == table


@pytest.mark.parametrize("changes", [{"height": 48}, {"splits": 10**9}, {"ctas": 2}])
def test_entry_that_is_not_a_candidate_is_ignored(table_path, changes):
    document = json.loads(VERSION_1_TABLE)
    (entry,) = document["plans"].values()
    entry.update(changes)
    table_path.write_text(json.dumps(document))
    assert get_builder_config() == select_config(PROBLEM, H100)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1_TABLE[:90], "Expecting|Unterminated"),
        ("[]", "list"),
        ('{"version": 1}', "'plans' is missing"),
        ('{"version": 2, "plans": {}}', "version 2"),
        (VERSION_1_TABLE.replace("height", "hight"), "hight"),
        (VERSION_1_TABLE.replace('"depth": 64', '"depth": 64.0'), "1024x4096x4096.*`int`, got `float`.*depth"),
        (VERSION_1_TABLE.replace('"depth": 64', '"depth": "64"'), "1024x4096x4096.*`int`, got `str`.*depth"),
    ],
    ids=["truncated", "not_an_object", "missing_key", "newer_version", "unknown_key", "float_value", "string_value"],
)
def test_invalid_table_is_rejected_with_its_cause(table_path, text, cause):
    table_path.write_text(text)
    with pytest.raises(ValueError, match=f"tuning.json is not a tuning table.*({cause})"):
        get_builder_config()
