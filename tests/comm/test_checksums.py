"""Ranks on different nodes compare their NCCL calls through the store. Here NCCL is a mock that returns at once."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distgemm as dg
from distgemm.comm.health.checksums import HISTORY_LENGTH, CallChecksums
from distgemm.comm.signature import encode_signature

from ..marks import PROCESSES


def create_pair(store=None):
    store = store or dist.HashStore()
    return CallChecksums(store, 0), CallChecksums(store, 1)


def record_calls(checksums, peer, element_counts, size_check=0):
    for element_count in element_counts:
        signature = encode_signature("all_reduce", torch.float32, element_count)
        checksums.queue.append((signature, {peer: size_check}))


@pytest.mark.parametrize("lead", [0, 3, 100, HISTORY_LENGTH + 5])
def test_equal_calls_pass_however_far_one_rank_is_ahead(lead):
    first, second = create_pair()
    element_counts = [index % 7 for index in range(lead + 2)]
    record_calls(first, 1, element_counts)
    for batch in (element_counts[:2], element_counts[2:]):
        record_calls(second, 0, batch)
        assert [first.compare(), second.compare(), first.compare()] == [None] * 3


def test_both_ranks_learn_the_calls_that_differed():
    first, second = create_pair()
    record_calls(first, 1, [1, 8, 2])
    record_calls(second, 0, [1, 4, 2])
    assert first.compare() is None
    expected = "rank 1 called all_reduce of 4 float32 values, but rank 0 called all_reduce of 8 float32 values"
    assert [str(second.compare()), str(first.compare())] == [expected] * 2


def test_mismatch_is_found_after_many_equal_calls():
    first, second = create_pair()
    record_calls(first, 1, [8, *[1] * 2 * HISTORY_LENGTH])
    record_calls(second, 0, [4, *[1] * (2 * HISTORY_LENGTH - 100)])
    assert second.compare() is None
    assert "in at least one of their calls 1 to" in str(first.compare())


def test_sizes_that_only_a_pair_knows_are_compared():
    first, second = create_pair()
    record_calls(first, 1, [8], size_check=1)
    record_calls(second, 0, [8], size_check=2)
    first.compare()
    assert "different shapes, sizes or options" in str(second.finish(timeout=0))


def test_groups_that_share_a_store_are_compared_separately():
    store = dist.HashStore()
    for element_count in (4, 8):
        first, second = create_pair(store)
        record_calls(first, 1, [element_count])
        record_calls(second, 0, [element_count])
        assert [first.compare(), second.compare(), first.finish(timeout=10)] == [None] * 3


def create_group_across_nodes(group):
    with mock.patch.dict(os.environ, DISTGEMM_NODE=f"node{group.rank}"):
        return dg.Group(group.process_group)


def call_mock_nccl(group, element_count):
    x = torch.ones(element_count, device=group.device)
    signature = encode_signature("all_reduce", x.dtype, element_count)
    with mock.patch("torch.distributed.all_reduce"):
        group.process_group_transport.run_nccl_collective("all_reduce", signature, x, x.shape)


@pytest.mark.ranks(3, modes=PROCESSES)
def test_mismatch_across_nodes_raises_on_every_rank(group):
    spanning_group = create_group_across_nodes(group)
    call_mock_nccl(spanning_group, 4 if group.rank % 2 else 8)
    deadline = time.monotonic() + 60
    while not spanning_group.get_error() and time.monotonic() < deadline:
        time.sleep(0.02)
    with pytest.raises(dg.CommError, match="called all_reduce of 4 float32 values"):
        dg.all_reduce(torch.ones(8, device=group.device), spanning_group)
    dg.barrier(group)
    spanning_group.close()


@pytest.mark.ranks(2, modes=PROCESSES)
def test_mismatch_in_the_last_call_raises_on_close(group):
    spanning_group = create_group_across_nodes(group)
    call_mock_nccl(spanning_group, 4 if group.rank % 2 else 8)
    dg.barrier(group)
    with pytest.raises(dg.CommError, match="called all_reduce of 4 float32 values"):
        spanning_group.close()
    spanning_group.close()
