"""The ranks of one node compare their NCCL calls. Here NCCL is a mock that, like the real one, returns at once."""

import os
import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgemm as dg
from distgemm.comm.health.signature_log import LOG_CAPACITY, SignatureLog
from distgemm.comm.shared_file import create_shared_file
from distgemm.comm.signature import encode_signature

from ..marks import PROCESSES


def encode_all_reduce(element_count):
    return encode_signature("all_reduce", torch.float32, element_count)


def create_log_pair():
    with create_shared_file() as file:
        return [SignatureLog(os.open(file.path, os.O_RDWR), rank, 2) for rank in range(2)]


@given(st.permutations([0, 1] * 6), st.integers(0, 6), st.booleans())
def test_only_the_later_rank_reports_a_mismatch_in_any_interleaving(rank_order, mismatch_index, differs_in_signature):
    """Each rank makes 6 calls, so with a `mismatch_index` of 6 no call differs."""
    logs = create_log_pair()
    call_counts = [0, 0]
    for rank in rank_order:
        peer = 1 - rank
        call_index = call_counts[rank]
        element_count = 2 * call_index
        size_check = 0
        if rank == 1 and call_index == mismatch_index:
            if differs_in_signature:
                element_count += 1
            else:
                size_check = 1
        error = logs[rank].record_and_check(encode_all_reduce(element_count), {peer: size_check})
        is_later_rank = call_index < call_counts[peer]
        assert bool(error) == (call_index == mismatch_index and is_later_rank)
        call_counts[rank] += 1


@pytest.mark.parametrize("lead", [1, LOG_CAPACITY, LOG_CAPACITY + 1])
def test_entries_with_other_sequence_numbers_are_ignored(lead):
    first, second = create_log_pair()
    for start in range(0, 2 * LOG_CAPACITY, lead):
        for log, peer in ((first, 1), (second, 0)):
            for call_index in range(start, start + lead):
                assert not log.record_and_check(encode_all_reduce(call_index), {peer: 0})
    assert not first.record_and_check(encode_all_reduce(1), {1: 0})
    assert second.record_and_check(encode_all_reduce(2), {0: 0})


@pytest.mark.ranks(3, modes=PROCESSES)
def test_a_mismatched_rank_launches_nothing_and_all_ranks_learn_both_calls(group):
    nccl_group = dg.Group(group.process_group, path="nccl")
    transport = nccl_group.process_group_transport
    x = torch.ones(8, device=group.device)
    mismatch = "rank 2 called all_reduce of 4 float32 values, but rank 1 called all_reduce of 8 float32 values"
    if group.rank < 2:
        with mock.patch("torch.distributed.all_reduce") as nccl_all_reduce:
            transport.run_nccl_collective("all_reduce", encode_all_reduce(8), x, x.shape)
    dg.barrier(group)
    if group.rank == 2:
        with mock.patch("torch.distributed.all_reduce") as nccl_all_reduce, pytest.raises(dg.CommError, match=mismatch):
            transport.run_nccl_collective("all_reduce", encode_all_reduce(4), x[:4], (4,))
        nccl_all_reduce.assert_not_called()
    else:
        while not transport.pending_error:
            time.sleep(0.02)
        message = str(transport.pending_error)
        assert message.startswith(f"rank {group.rank} aborted all_reduce of 8 float32 values because rank 2 failed")
        assert message.endswith(mismatch)
        nccl_all_reduce.assert_called_once()
    dg.barrier(group)
    nccl_group.close()
