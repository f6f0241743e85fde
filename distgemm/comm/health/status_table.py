"""The ranks of one node publish their status in shared memory, so that no rank waits out its timeout for a failed peer.

Each rank writes its own row of a shared file. It also holds a lock on one byte of the file, which the operating system
releases when the process dies.

A call whose arguments a rank rejects is harmless only if its peers reject it too, so each pair counts its rejected
calls. The rank with the higher count starts no operation until the other's count matches, and until then the other
treats it as failed.
"""

import fcntl
import os
import struct
import time
import weakref
from collections.abc import Container
from enum import IntEnum
from typing import NamedTuple

from distgemm.comm.signature import CommError

UNKNOWN_CALL_COUNT = -1
_REASON_BYTES = 400
_POLL_INTERVAL_S = 0.002


class PeerFailure(NamedTuple):
    """Describes why a rank will not take part in further operations."""

    reason: str  # completes a sentence that begins with the rank, as in "rank 1 closed the group"
    nccl_call_count: int = UNKNOWN_CALL_COUNT  # of the NCCL calls that it will complete


class _State(IntEnum):
    ALIVE = 0
    EXITED = 1
    DETACHED = 2  # it has released its lock, but has not failed


class _RankStatus(NamedTuple):
    """Holds one row of the table."""

    state: int  # a `_State`
    nccl_call_count: int
    reason: str  # of its exit, or of its latest rejected call
    rejection_counts: tuple[int, ...]  # by peer

    @property
    def failure(self) -> PeerFailure:
        return PeerFailure(reason=self.reason, nccl_call_count=self.nccl_call_count)


class RankStatusTable:
    """Writes one rank's status and reads its peers'.

    It owns `descriptor`, which must be the process's only one for the file, since closing any of them releases the
    lock. Ranks that are threads of one process cannot see each other's locks, and pass `use_locks=False`.
    """

    def __init__(self, descriptor: int, rank: int, world_size: int, use_locks: bool = True) -> None:
        self._descriptor = descriptor
        self._rank = rank
        self._world_size = world_size
        self._use_locks = use_locks
        self._row_format = struct.Struct(f"qq{_REASON_BYTES}s{world_size}q")  # the fields of `_RankStatus`
        self.has_unmatched_rejection = False  # true until this rank has seen its peers' counts match its own
        self._write_status(
            _RankStatus(state=_State.ALIVE, nccl_call_count=0, reason="", rejection_counts=(0,) * world_size)
        )
        finalizer = weakref.finalize(self, _detach, descriptor, rank * self._row_format.size, os.getpid())
        finalizer.atexit = False
        if use_locks:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def mark_exited(self, failure: PeerFailure) -> None:
        """Publish that this rank makes no further calls. Only the first reason is kept."""
        if self._local_status.state == _State.ALIVE:
            self._write_status(
                self._local_status._replace(
                    state=_State.EXITED, nccl_call_count=failure.nccl_call_count, reason=failure.reason
                )
            )

    def record_rejected_call(self, failure: PeerFailure, peers: Container[int]) -> None:
        """Publish that this rank has rejected the arguments of a call that it shares with `peers`."""
        if self._local_status.state != _State.ALIVE:
            return
        rejection_counts = tuple(
            count + 1 if peer in peers else count for peer, count in enumerate(self._local_status.rejection_counts)
        )
        status = _RankStatus(
            state=_State.ALIVE,
            nccl_call_count=failure.nccl_call_count,
            reason=failure.reason,
            rejection_counts=rejection_counts,
        )
        self._write_status(status)
        self.has_unmatched_rejection = True

    def exchange_nccl_counts(self, nccl_call_count: int) -> dict[int, int]:
        """Publish how many NCCL calls this rank has made, and return the counts of the peers that are alive."""
        if self._local_status.state == _State.ALIVE and self._local_status.nccl_call_count != nccl_call_count:
            self._write_status(self._local_status._replace(nccl_call_count=nccl_call_count))
        statuses = self._read_peer_statuses()
        return {peer: status.nccl_call_count for peer, status in statuses.items() if status.state == _State.ALIVE}

    def get_failed_peers(self) -> dict[int, PeerFailure]:
        """Return the peers that have died, have exited, or have rejected a call that this rank has not."""
        failures = {}
        for peer, status in self._read_peer_statuses().items():
            if status.state == _State.ALIVE and self._has_released_lock(peer):
                status = self._read_peer_statuses()[peer]  # it may have exited or detached since the first read
                if status.state == _State.ALIVE:
                    failures[peer] = PeerFailure(reason="failed: its process died")
                    continue
            has_rejected_more = status.rejection_counts[self._rank] > self._local_status.rejection_counts[peer]
            if status.state == _State.EXITED or has_rejected_more:
                failures[peer] = status.failure
        return failures

    def wait_for_rejections(self, timeout: float) -> None:
        """Wait until the peers have rejected all the calls that this rank has.

        Raises:
            CommError: a peer has not, and has failed or `timeout` seconds have passed.
        """
        deadline = time.monotonic() + timeout
        while True:
            failures = self.get_failed_peers()
            unmatched_peers = [
                peer
                for peer, status in self._read_peer_statuses().items()
                if status.rejection_counts[self._rank] < self._local_status.rejection_counts[peer]
            ]
            if not unmatched_peers:
                self.has_unmatched_rejection = False
                return
            failed_peers = [peer for peer in unmatched_peers if peer in failures]
            if failed_peers or time.monotonic() > deadline:
                peer = (failed_peers or unmatched_peers)[0]
                raise CommError(
                    f"rank {self._rank} has a collective sequence mismatch with rank {peer}, "
                    f"which continued after rank {self._rank} {self._local_status.reason}"
                )
            time.sleep(_POLL_INTERVAL_S)

    def _has_released_lock(self, peer: int) -> bool:
        if not self._use_locks:
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _write_status(self, status: _RankStatus) -> None:
        self._local_status = status
        reason = status.reason.encode(errors="replace")
        row = self._row_format.pack(status.state, status.nccl_call_count, reason, *status.rejection_counts)
        os.pwrite(self._descriptor, row, self._rank * self._row_format.size)

    def _read_peer_statuses(self) -> dict[int, _RankStatus]:
        table = os.pread(self._descriptor, self._world_size * self._row_format.size, 0)
        statuses = {}
        for peer, (state, nccl_call_count, reason, *rejection_counts) in enumerate(self._row_format.iter_unpack(table)):
            if peer != self._rank:
                statuses[peer] = _RankStatus(
                    state=state,
                    nccl_call_count=nccl_call_count,
                    reason=reason.rstrip(b"\0").decode(errors="ignore"),
                    rejection_counts=tuple(rejection_counts),
                )
        return statuses


def _detach(descriptor: int, row_offset: int, owner_pid: int) -> None:
    """Close a table's descriptor without appearing dead: a group that is dropped may still have kernels to run."""
    is_owner = os.getpid() == owner_pid  # and not a forked child
    if is_owner and os.pread(descriptor, 1, row_offset)[0] == _State.ALIVE:
        os.pwrite(descriptor, bytes([_State.DETACHED]), row_offset)
    os.close(descriptor)
