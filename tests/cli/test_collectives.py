"""`distgemm bench collectives` accepts nccl-tests' flags, and checks large results in little memory."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from distgemm.cases import collectives
from distgemm.cli import app

from ..jobs import skip_under_launcher


def run_benchmark(arguments):
    command = ["bench", "collectives", "all_reduce", "--mode", "cpu", "--json", *arguments.split()]
    output = CliRunner().invoke(app, command, catch_exceptions=False)
    assert output.exit_code == 0, output.output
    return json.loads(output.stdout)["results"][0]


@skip_under_launcher
@pytest.mark.parametrize(("flags", "rank_count"), [("-g 1", 1), ("-g 2", 2), ("-g 1 --ranks 2", 2)])
def test_nccl_tests_flags_set_the_rank_count_and_allow_no_warmup(flags, rank_count):
    results = run_benchmark(f"-b 8 -e 16 -f 2 -w 0 -n 1 {flags}")
    assert results["setting"]["ranks"] == rank_count
    assert {(row["bytes"], row["wrong"]) for row in results["collectives"]} == {(8, 0), (16, 0)}


def test_several_gpus_for_each_launched_process_are_rejected(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "10", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="start 40 processes with -g 1"):
        run_benchmark("-g 4")


@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_the_chunked_check_counts_exactly_the_wrong_elements(monkeypatch, name):
    monkeypatch.setattr(collectives, "CHUNK_ELEMENTS", 64)
    group = SimpleNamespace(rank=1, size=3, device=torch.device("cpu"))
    inputs = torch.stack(
        [collectives.make_collective_input(group, name, 900, rank, torch.float32) for rank in range(3)]
    )
    assert 0.4 < inputs.mean() < 0.6
    assert 0.4 < (inputs[0] != inputs[1]).float().mean() < 0.6
    result = {
        "all_reduce": inputs.sum(0),
        "all_gather": inputs.flatten(),
        "reduce_scatter": inputs.sum(0)[300:600],
        "all_to_all": inputs[:, 300:600].flatten(),
        "broadcast": inputs[0],
    }[name]
    assert collectives.count_wrong_elements(group, name, 900, result) == 0
    result[[0, 64, -1]] += 1
    assert collectives.count_wrong_elements(group, name, 900, result) == 3


class AllocationRecorder(TorchDispatchMode):
    """This mode records the size of each tensor that an operator returns and that is not a view."""

    def __init__(self):
        super().__init__()
        self.element_counts = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.element_counts.append(result.numel())
        return result


@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_only_the_input_is_larger_than_a_chunk(monkeypatch, name):
    monkeypatch.setattr(collectives, "CHUNK_ELEMENTS", 64)
    group = SimpleNamespace(rank=1, size=8, device=torch.device("cpu"))
    result = torch.zeros(1024, dtype=torch.bfloat16)
    with AllocationRecorder() as recorder:
        x = collectives.make_collective_input(group, name, 1024, group.rank, torch.bfloat16)
        collectives.count_wrong_elements(group, name, 1024, result)
    assert [count for count in recorder.element_counts if count > 64] == [len(x)]
