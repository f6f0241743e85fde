"""These tests cover the host barriers of ranks that are threads (mode "sliced"). They need no GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from distgemm import CommError
from distgemm.runtime import driver
from distgemm.runtime.dry_run import enter_dry_run
from distgemm.spawn.cuda_graph import meet_threads
from distgemm.spawn.thread_ranks import ThreadBarrier, ThreadTransport


def test_module_load_lock_is_held_while_a_pair_launches():
    barrier = ThreadBarrier(4, timeout=10)

    def sample_lock_states(rank):
        pair = (rank | 1, rank & 2)  # (1, 0) or (3, 2)
        lock_states = []
        for _ in range(50):
            for _ in barrier.synchronize_pair(rank, pair):  # yields once, where the pair would launch
                lock_states.append(driver.module_load_lock.locked())
        return lock_states

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(sample_lock_states, range(4))) == [[True] * 50] * 4
    assert not driver.module_load_lock.locked()


def test_pair_timeout_releases_the_module_load_lock():
    barrier = ThreadBarrier(2, timeout=0.5)
    generators = [barrier.synchronize_pair(rank, (0, 1)) for rank in range(2)]
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(next, generators))
    with pytest.raises(CommError, match="timed out waiting for rank 1"):
        next(generators[0])  # rank 1 never enters the barrier after the launch
    assert not driver.module_load_lock.locked()


def test_dry_run_skips_the_host_barrier(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    transport = Mock(ThreadTransport)
    group = SimpleNamespace(peer_transport=transport)
    with enter_dry_run(print):
        meet_threads(group)
    transport.wait_for_ranks.assert_not_called()
    meet_threads(group)
    transport.wait_for_ranks.assert_called_once()
