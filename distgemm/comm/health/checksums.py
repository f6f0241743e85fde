"""Ranks that share no memory compare their NCCL calls through the process group's store.

NCCL does not compare the ranks' calls: if they differ, it hangs or corrupts their data. A call only appends its
signature to a queue. A background thread folds the queue into a running checksum for each peer, writes the latest
entries to the store, and compares the peer's with its own at the same indices. A mismatch is reported after the call.
"""

import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import torch.distributed as dist

from distgemm.comm.signature import CommError, make_mismatch_error

HISTORY_LENGTH = 2**14  # calls with each peer: more than a host can make between two comparisons
PUBLISHED_LENGTH = 8  # the latest of them, which let an error name the call that differed
_MODULUS = 2**61 - 1
_MULTIPLIER = 0x9E37_79B9_7F4A_7C15
_ERROR_KEY = "error"


class HistoryEntry(NamedTuple):
    """Describes one call of a pair of ranks."""

    call_index: int  # among the pair's calls
    signature: int
    checksum: int  # of this call and all earlier ones


class CallHistory:
    """Holds the latest calls that this rank made with one peer, in a ring buffer."""

    def __init__(self) -> None:
        self.call_count = 0
        self.published_count = 0
        self.verified_count = 0  # calls that the peer is known to have made too
        self._checksum = 0
        self._signatures = array("q", bytes(8 * HISTORY_LENGTH))
        self._checksums = array("q", bytes(8 * HISTORY_LENGTH))

    def append(self, signature: int, size_check: int) -> None:
        self._checksum = ((self._checksum * _MULTIPLIER + signature) * _MULTIPLIER + size_check) % _MODULUS
        index = self.call_count % HISTORY_LENGTH
        self._signatures[index] = signature
        self._checksums[index] = self._checksum
        self.call_count += 1

    def get_entry(self, call_index: int) -> HistoryEntry | None:
        """Return None for a call that has not been made, or that has left the history."""
        oldest_index = max(self.call_count - HISTORY_LENGTH, 0)
        if not oldest_index <= call_index < self.call_count:
            return None
        index = call_index % HISTORY_LENGTH
        return HistoryEntry(call_index=call_index, signature=self._signatures[index], checksum=self._checksums[index])

    def get_latest_entries(self) -> list[HistoryEntry]:
        entries = map(self.get_entry, range(self.call_count - PUBLISHED_LENGTH, self.call_count))
        return [entry for entry in entries if entry]


class CallChecksums:
    """Runs one rank's side of the comparison. All ranks of a process group create theirs in the same order."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        group_index = store.add(f"distgemm/group_count/{rank}", 1)  # several groups may wrap one process group
        self._store = dist.PrefixStore(f"distgemm/checksums/{group_index}", store)
        self._rank = rank
        self._histories: defaultdict[int, CallHistory] = defaultdict(CallHistory)
        self._lock = threading.Lock()
        self._is_stopped = False
        # Each item is a call's signature, and its size check for each peer.
        self.queue: deque[tuple[int, Mapping[int, int]]] = deque()

    def compare(self) -> CommError | None:
        """Exchange checksums without waiting for any peer. Return the mismatch, if a rank has found one."""
        with self._lock:
            if self._is_stopped:
                return None
            for _ in range(len(self.queue)):
                signature, size_checks = self.queue.popleft()
                for peer, size_check in size_checks.items():
                    self._histories[peer].append(signature, size_check)
            try:
                return self._exchange_checksums()
            except dist.DistError:  # the rank that serves the store has exited
                self._discard_further_calls()
                return None

    def finish(self, timeout: float) -> CommError | None:
        """Compare the last calls, waiting up to `timeout` seconds for the peers' checksums, and then stop."""
        deadline = time.monotonic() + timeout
        while True:
            error = self.compare()
            with self._lock:
                is_complete = self._is_stopped or not self._get_unverified_peers()
                if error or is_complete or time.monotonic() >= deadline:
                    self._discard_further_calls()
                    return error
            time.sleep(0.02)

    def _discard_further_calls(self) -> None:
        self._is_stopped = True
        self.queue = deque(maxlen=0)

    def _get_unverified_peers(self) -> list[int]:
        return [peer for peer, history in self._histories.items() if history.verified_count < history.call_count]

    def _exchange_checksums(self) -> CommError | None:
        """Write before reading, so that the later of two ranks sees both ranks' last calls."""
        peers = self._get_unverified_peers()
        for peer in peers:
            history = self._histories[peer]
            if history.published_count < history.call_count:
                self._store.set(f"{self._rank}/{peer}", msgspec.json.encode(history.get_latest_entries()).decode())
                history.published_count = history.call_count
        if peers and (message := self._read_value(_ERROR_KEY)):
            return CommError(message)
        for peer in peers:
            value = self._read_value(f"{peer}/{self._rank}")
            peer_entries = msgspec.json.decode(value, type=list[HistoryEntry]) if value else []
            if error := self._find_mismatch(peer, peer_entries):
                self._store.set(_ERROR_KEY, str(error))
                return error
        return None

    def _read_value(self, key: str) -> str | None:
        """Return a key's value or None. `Store.get` alone would wait for a missing key."""
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _find_mismatch(self, peer: int, peer_entries: list[HistoryEntry]) -> CommError | None:
        """Compare the peer's entries with this rank's, and advance `verified_count` past those that match."""
        history = self._histories[peer]
        for peer_entry in peer_entries:
            entry = history.get_entry(peer_entry.call_index)
            if entry is None:
                continue
            if entry == peer_entry:
                history.verified_count = max(history.verified_count, entry.call_index + 1)
            elif entry.call_index == history.verified_count:  # all earlier calls matched, so this one differed
                return make_mismatch_error(self._rank, entry.signature, peer, peer_entry.signature)
            else:
                return CommError(
                    f"ranks {self._rank} and {peer} differed in operation, size or dtype in at least one of their "
                    f"calls {history.verified_count + 1} to {entry.call_index + 1}: discard the results of those calls"
                )
        return None
