"""This is a user's test suite, in which some tests fail on purpose. test_plugin.py runs it and checks the outcomes."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from distgemm.testing import run_ranks


def double_value(x):
    return 2 * x


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("scale", [1, 5])
def test_sum(group, scale):
    x = torch.tensor(scale)
    dist.all_reduce(x, group=group.process_group)
    assert x == scale * group.size


@pytest.mark.ranks(2)
def test_assertion(group):
    assert double_value(group.rank) == 0


@pytest.mark.ranks(2)
class TestInAClass:
    def test_shared_directory(self, group, tmp_path):
        (tmp_path / str(group.rank)).touch()
        dist.barrier()
        assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.ranks(2)
def test_missing_exception(group):
    with pytest.raises(ZeroDivisionError):
        _ = 1 / group.rank


@pytest.mark.ranks(2)
def test_skip(group):
    pytest.skip("skipped on purpose")


@pytest.mark.ranks(2)
def test_xfail(group):
    pytest.xfail("known failure")


@pytest.mark.ranks(2, modes=("sliced", "shared"))
def test_gpu_only(group):
    assert group.device.type == "cuda"


@pytest.mark.ranks(2, interpret="both", env={"SAMPLE_VARIABLE": "set"})
def test_both_interpret_values(group):
    assert os.environ["SAMPLE_VARIABLE"] == "set"


def test_unmarked():
    assert run_ranks(lambda group: double_value(group.rank), 2) == [0, 2]


def test_unmarked_on_too_many_gpus():
    run_ranks(print, 999, mode="gpus")


def test_unmarked_failure_in_one_process():
    assert os.environ.get("PMI_RANK") != "1"


@pytest.mark.ranks(2)
def test_hang(group):
    time.sleep(600 * group.rank)


@pytest.mark.ranks(2)
def test_after_the_hang(group):
    dist.barrier()
