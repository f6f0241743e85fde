"""This module holds one rank's transports together, so that they fail and shut down as one."""

import torch

from distgemm.comm.health.status_table import PeerFailure, RankStatusTable
from distgemm.comm.health.watchdog import get_watchdog
from distgemm.comm.signature import CommError, summarize_error
from distgemm.comm.transports.base import Transport
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.process_group import ProcessGroupTransport


class TransportSet:
    """Holds one rank's transports, and reports their state to the peers. It implements `WatchedGroup`.

    `Group` extends it. Before a group exists, its setup uses a plain one to have its own waits watched.
    """

    peer_transport: PeerMemoryTransport | None = None  # a finalizer may read it although `__init__` has not run

    def __init__(
        self,
        *,
        device: torch.device,
        peer_transport: PeerMemoryTransport | None = None,
        process_group_transport: ProcessGroupTransport | None = None,
        status_table: RankStatusTable | None = None,
    ) -> None:
        self.device = device
        self.peer_transport = peer_transport
        self.process_group_transport = process_group_transport
        self.status_table = status_table

    @property
    def transports(self) -> list[Transport]:
        return [transport for transport in (self.peer_transport, self.process_group_transport) if transport]

    def get_error(self) -> CommError | None:
        """Return the communication error that a transport has recorded, if any."""
        if self.peer_transport and (error := self.peer_transport.get_error()):
            return error
        return self.process_group_transport.get_error() if self.process_group_transport else None

    def abandon(self, error: BaseException) -> None:
        """Tell the peers that this rank has failed with `error`, so that they stop waiting for it."""
        with get_watchdog().lock:
            if self.status_table:
                cause = self.get_error() or error
                self.status_table.mark_exited(PeerFailure(reason=f"failed: it raised {summarize_error(cause)}"))

    def drain(self, reason: str) -> None:
        """Wait for this rank's operations, and tell the peers that no more follow. `reason` is as in `PeerFailure`.

        Raises:
            CommError: an operation failed, and no earlier call has raised its error.
        """
        has_used_nccl = self.process_group_transport and self.process_group_transport.last_nccl_call
        try:
            if self.device.type == "cuda" and (self.peer_transport or has_used_nccl):
                torch.cuda.synchronize(self.device)
        except RuntimeError:
            if not self.get_error():  # otherwise torch has reported that error's trap
                raise
        if self.process_group_transport:
            self.process_group_transport.compare_last_calls()
        if error := self.get_error():
            self.abandon(error)
            was_raised = error.__traceback__ is not None
            if not was_raised:
                raise error
        with get_watchdog().lock:
            if self.status_table:
                self.status_table.mark_exited(self._make_failure(reason))

    def _make_failure(self, reason: str) -> PeerFailure:
        """Return the status of a rank that makes no further calls, but completes the NCCL calls that it has made."""
        nccl_call_count = self.process_group_transport.nccl_call_count if self.process_group_transport else 0
        return PeerFailure(reason=reason, nccl_call_count=nccl_call_count)
