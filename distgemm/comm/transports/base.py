"""This module defines what the two transports have in common: timeouts, and how they learn that a peer has failed."""

from abc import ABC, abstractmethod

from distgemm.comm.health.status_table import PeerFailure, RankStatusTable
from distgemm.comm.signature import CommError, make_interrupt_error, make_peer_failure_error, make_timeout_error


class Transport(ABC):
    """Moves data between one rank and its peers. Ranks that share no host memory have no `status_table`."""

    def __init__(self, rank: int, timeout: float, status_table: RankStatusTable | None) -> None:
        self.rank = rank
        self.timeout = timeout
        self.status_table = status_table
        self._is_interrupted = False

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout

    @abstractmethod
    def get_error(self) -> CommError | None:
        """Return the transport's first error, which is the same object in every call."""

    @abstractmethod
    def update_peer_failures(self, failures: dict[int, PeerFailure], is_interrupted: bool) -> None:
        """End the waits that cannot succeed. The watchdog's thread calls this periodically.

        Args:
            failures: the peers that will not take part in further operations, by rank.
            is_interrupted: whether a Ctrl-C is pending, or the program has raised an uncaught exception.
        """

    def _begin_operation(self) -> None:
        """Raise any earlier error, and wait until the peers have rejected the calls that this rank has."""
        if error := self.get_error():
            raise error
        if self.status_table and self.status_table.has_unmatched_rejection:
            self.status_table.wait_for_rejections(self.timeout)

    def _make_wait_error(self, signature: int, peer: int) -> CommError:
        """Return the error for a wait for `peer` that has ended without its data."""
        if self._is_interrupted:
            return make_interrupt_error(self.rank, signature, peer)
        failures = self.status_table.get_failed_peers() if self.status_table else {}
        if peer in failures:
            return make_peer_failure_error(self.rank, signature, peer, failures[peer].reason)
        return make_timeout_error(self.rank, signature, peer, self.timeout)
