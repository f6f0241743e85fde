"""This module runs ranks as threads of one process, each in its own green context on one GPU (mode "sliced")."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from distgemm.comm.group import Group
from distgemm.comm.health.status_table import PeerFailure, RankStatusTable
from distgemm.comm.shared_file import SharedFile, create_shared_file
from distgemm.comm.signature import CommError
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import DEFAULT_BYTES, SymmetricWorkspace, allocate_local_memory
from distgemm.runtime import driver
from distgemm.spawn.green_contexts import create_slice_streams, get_sliced_topology


class ThreadBarrier:
    """Provides a host barrier for any subset of the ranks."""

    def __init__(self, world_size: int, timeout: float) -> None:
        self._condition = threading.Condition()
        self._timeout = timeout
        # [rank][peer] counts the barriers that `rank` has entered in which `peer` takes part.
        self._arrival_counts = [[0] * world_size for _ in range(world_size)]
        self._failures_by_rank: list[dict[int, PeerFailure]] = [{} for _ in range(world_size)]  # as each rank sees them

    def wait(self, rank: int, participants: Sequence[int]) -> None:
        """Wait until all `participants` have entered this barrier. Raises CommError if one fails or times out."""

        def get_missing_peers() -> list[int]:
            counts = self._arrival_counts
            return [peer for peer in participants if counts[peer][rank] < counts[rank][peer]]

        def get_failed_peers() -> list[int]:
            return [peer for peer in get_missing_peers() if peer in self._failures_by_rank[rank]]

        with self._condition:
            for peer in participants:
                self._arrival_counts[rank][peer] += 1
            if not get_missing_peers():
                self._condition.notify_all()
            self._condition.wait_for(lambda: not get_missing_peers() or get_failed_peers(), self._timeout)
            if failed_peers := get_failed_peers():
                peer = failed_peers[0]
                reason = self._failures_by_rank[rank][peer].reason
                raise CommError(f"rank {rank} aborted a host barrier because rank {peer} {reason}")
            if missing_peers := get_missing_peers():
                raise CommError(
                    f"rank {rank} timed out waiting for rank {missing_peers[0]} in a host barrier, "
                    f"after timeout={self._timeout:g} s"
                )

    def synchronize_pair(self, rank: int, pair: Sequence[int]) -> Iterator[None]:
        """Synchronize the two ranks of a send/recv before their launches, and again when the generator is resumed.

        The other ranks do not enter these barriers, so a lock keeps them from loading kernels in between.
        """
        self.wait(rank, pair)
        with driver.module_load_lock if rank == pair[0] else nullcontext():
            self.wait(rank, pair)
            yield
            self.wait(rank, pair)

    def update_peer_failures(self, rank: int, failures: dict[int, PeerFailure]) -> None:
        """End the waits of `rank` for the peers in `failures`."""
        with self._condition:
            self._failures_by_rank[rank] = failures
            if failures:
                self._condition.notify_all()


class ThreadTransport(PeerMemoryTransport):
    """Adds a host barrier before and after each eager launch.

    Loading a kernel or freeing memory waits for all the process's running kernels. Without the barriers, that could
    keep a peer from launching the kernel for which those are waiting.
    """

    def __init__(
        self, workspace: SymmetricWorkspace, timeout: float, barrier: ThreadBarrier, status_file: SharedFile
    ) -> None:
        self._barrier = barrier  # the base class's constructor calls `update_peer_failures`
        descriptor = os.open(status_file.path, os.O_RDWR)
        status_table = RankStatusTable(descriptor, workspace.rank, workspace.world_size, use_locks=False)
        super().__init__(workspace, timeout, status_table=status_table)

    def update_peer_failures(self, failures: dict[int, PeerFailure], is_interrupted: bool) -> None:
        super().update_peer_failures(failures, is_interrupted)
        self._barrier.update_peer_failures(self.rank, failures)

    def wait_for_ranks(self) -> None:
        """Enter a host barrier of all ranks."""
        self._barrier.wait(self.rank, range(len(self.workspace.peer_bases)))

    def get_launch_hook(self, participants: Sequence[int] | None) -> Callable[[], None] | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        if not participants:
            return self.wait_for_ranks
        return partial(next, self._barrier.synchronize_pair(self.rank, participants), None)


class GreenContextRanks:
    """Owns a thread, a stream and a group for each rank."""

    def __init__(self, world_size: int, timeout: float) -> None:
        self._streams = create_slice_streams(world_size)
        device = self._streams[0].device
        memories = [allocate_local_memory(DEFAULT_BYTES["cuda"], device) for _ in range(world_size)]
        torch.cuda.synchronize()
        peer_bases = tuple(memory.data_ptr() for memory in memories)
        barrier = ThreadBarrier(world_size, timeout)
        transports = []
        with create_shared_file() as status_file:
            for rank, memory in enumerate(memories):
                workspace = SymmetricWorkspace(memory=memory, peer_bases=peer_bases, rank=rank)
                transports.append(ThreadTransport(workspace, timeout, barrier, status_file))
        # The watchdog reads all rows of the status table, so the groups are created after all rows are written.
        self._groups = [Group.from_transport(transport, get_sliced_topology(), "sliced") for transport in transports]
        self._threads = [ThreadPoolExecutor(1, f"rank{rank}") for rank in range(world_size)]

    def run(self, fn: Callable[[Group], Any]) -> list[Future[Any]]:
        """Start `fn(group)` on every rank, and return each rank's future."""
        return [thread.submit(self._run_rank, fn, rank) for rank, thread in enumerate(self._threads)]

    def _run_rank(self, fn: Callable[[Group], Any], rank: int) -> Any:
        # Autograd has one thread for each GPU, which would run the ranks' backward passes sequentially.
        with torch.cuda.stream(self._streams[rank]), torch.autograd.set_multithreading_enabled(False):
            return fn(self._groups[rank])

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        for group in self._groups:
            group.close()
