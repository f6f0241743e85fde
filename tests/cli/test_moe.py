"""`distgemm bench moe` validates its arguments, and times both passes against torch."""

import json

import pytest
import torch
from typer.testing import CliRunner

from distgemm.cli import app
from distgemm.comm.bootstrap.process_group import is_launched

EXPERT_KEYS = "experts = 4\ntop_k = 2"


def run_benchmark(directory, workload_keys, *arguments):
    workload_path = directory / "small.toml"
    workload_path.write_text(f"hidden = 256\nintermediate = 128\n{workload_keys}")
    return CliRunner().invoke(app, ["bench", "moe", str(workload_path), *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("workload_keys", "arguments", "message"),
    [
        ("", [], "small has no experts"),
        (EXPERT_KEYS, ["--peers", "torch,vllm"], "--peers has 'vllm'"),
        (EXPERT_KEYS, ["--experts", "1"], "top_k must be from 1 to 1"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, workload_keys, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_benchmark(tmp_path, workload_keys, *arguments)


@pytest.mark.skipif(is_launched() or not torch.cuda.is_available(), reason="needs a GPU of its own")
def test_both_passes_are_timed_against_torch_for_each_routing(tmp_path):
    output = run_benchmark(tmp_path, EXPERT_KEYS, "--tokens", "300", "--backward", "--json")
    rows = json.loads(output.stdout)["results"][0]["moes"]
    assert [(row["routing"], row["library"]) for row in rows] == [
        (routing, library) for routing in ("even", "skewed") for library in ("distgemm", "torch")
    ]
