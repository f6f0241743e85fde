"""Each process has one watchdog, which ends the waits that cannot succeed and tells the peers when this rank fails."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from queue import SimpleQueue
from types import TracebackType
from typing import NoReturn, Protocol
from weakref import WeakKeyDictionary

import torch

from distgemm.comm.health.sigint import SigintMonitor
from distgemm.comm.health.status_table import RankStatusTable
from distgemm.comm.signature import CommError
from distgemm.comm.transports.base import Transport
from distgemm.comm.transports.process_group import ProcessGroupTransport

POLL_INTERVAL_S = 0.25
COMPARISON_INTERVAL_S = 0.5  # between exchanges of checksums through the store
GRACE_PERIOD_S = 0.5  # for the data that a peer sent before it exited
# For a device that should have no work left to become idle, and then again for the program to report the error.
DEVICE_IDLE_TIMEOUT_S = 2.0


class WatchedGroup(Protocol):
    """Lists what the watchdog needs of a group. `TransportSet` implements and documents it."""

    device: torch.device
    status_table: RankStatusTable | None
    process_group_transport: ProcessGroupTransport | None

    @property
    def transports(self) -> Sequence[Transport]: ...

    def get_error(self) -> CommError | None: ...

    def abandon(self, error: BaseException) -> None: ...

    def drain(self, reason: str) -> None: ...


@dataclass
class _GroupState:
    failed_since: dict[int, float] = field(default_factory=dict)  # when each peer was first seen to have failed
    # The error's arguments and the NCCL call count when the device was last found idle despite an error.
    last_idle_state: object = None


class Watchdog:
    """Watches all the groups of a process from background threads. It holds only weak references to them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while a group is polled, or its status is written
        self._groups: WeakKeyDictionary[WatchedGroup, _GroupState] = WeakKeyDictionary()
        self._sigint_monitor = SigintMonitor()
        self._is_interrupted = False
        self._has_crashed = False
        self._unreported_error: RuntimeError | None = None
        self._idle_requests: SimpleQueue[tuple[torch.device, threading.Event]] = SimpleQueue()
        self._comparison_lock = threading.Lock()  # held while the background thread uses a store
        self._previous_excepthook = sys.excepthook
        sys.excepthook = self._handle_uncaught_exception
        # All threads start now, since Python cannot start one while it exits.
        for target in (self._watch_groups, self._probe_devices, self._watch_checksums):
            threading.Thread(target=target, name="distgemm watchdog", daemon=True).start()
        atexit.register(self._finalize_at_exit)
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def add(self, group: WatchedGroup) -> None:
        with self.lock:
            self._groups[group] = _GroupState()

    def remove(self, group: WatchedGroup) -> None:
        with self.lock:
            self._groups.pop(group, None)

    @contextmanager
    def watch(self, group: WatchedGroup) -> Iterator[None]:
        """Watch a group for the duration of a `with` block."""
        self.add(group)
        try:
            yield
        finally:
            self.remove(group)

    def finalize_group(self, group: WatchedGroup, reason: str) -> None:
        """Drain a group that the program has not closed. An error in its last operations sets the exit code."""
        self.add(group)  # the garbage collector may already have cleared the weak reference
        try:
            group.drain(reason)
        except RuntimeError as error:
            self._unreported_error = self._unreported_error or error.with_traceback(None)
        self.remove(group)

    def poll_group(self, group: WatchedGroup) -> None:
        """Publish the group's error, if any, and pass the peers' failures on to its transports."""
        with self.lock:
            state = self._groups.get(group)
            if state is None:
                return
            if error := group.get_error():
                group.abandon(error)
            failures = group.status_table.get_failed_peers() if group.status_table else {}
            now = time.monotonic()
            state.failed_since = {peer: state.failed_since.get(peer, now) for peer in failures}
            confirmed_failures = {
                peer: failure for peer, failure in failures.items() if now - state.failed_since[peer] >= GRACE_PERIOD_S
            }
            for transport in group.transports:
                transport.update_peer_failures(confirmed_failures, self._is_interrupted)

    def _list_groups(self) -> list[tuple[WatchedGroup, _GroupState]]:
        with self.lock:
            return list(self._groups.items())

    # The threads' loops bind no group to a local variable, which would keep it alive while they sleep.

    def _watch_groups(self) -> None:
        was_sigint_pending = False
        while True:
            time.sleep(POLL_INTERVAL_S)
            is_sigint_pending = self._sigint_monitor.is_pending()
            # A SIGINT that is pending in two polls shows that the main thread is blocked.
            self._is_interrupted = self._has_crashed or (was_sigint_pending and is_sigint_pending)
            was_sigint_pending = is_sigint_pending
            self._poll_all_groups()

    def _watch_checksums(self) -> None:
        """Compare the NCCL calls. This has its own thread, because a store blocks while another thread waits on it."""
        while True:
            time.sleep(COMPARISON_INTERVAL_S)
            with self._comparison_lock:
                self._compare_all_calls()

    def _probe_devices(self) -> None:
        """Synchronize devices on request. This has its own thread, because a synchronization may never return."""
        while True:
            device, idle_event = self._idle_requests.get()
            with suppress(RuntimeError):
                torch.cuda.synchronize(device)
            idle_event.set()

    def _compare_all_calls(self) -> None:
        transports = [group.process_group_transport for group, _ in self._list_groups()]
        for transport in transports:
            if transport:
                transport.compare_calls()

    def _poll_all_groups(self) -> None:
        for group, _ in self._list_groups():
            self.poll_group(group)
        for group, state in self._list_groups():
            if group.device.type == "cuda":
                self._abort_if_hung(group, state)

    def _abort_if_hung(self, group: WatchedGroup, state: _GroupState) -> None:
        """End the process if the group has an error and its device stays busy.

        Nothing can wake a thread that waits for NCCL's kernels, or for a trap that the driver has not reported.
        """
        transport = group.process_group_transport
        error = group.get_error()
        if transport and not error:
            error = transport.pending_error
        if not error:
            return
        current_state = (error.args, transport.nccl_call_count if transport else None)
        if current_state == state.last_idle_state:
            return
        if self._wait_until_idle(group):
            state.last_idle_state = current_state
            return
        group.abandon(transport.record_error(error) if transport else error)
        if not self._wait_until_idle(group):  # meanwhile, `Group.synchronize` can raise the error
            _abort_process(error, "The GPU is still blocked, so this process must exit.")

    def _wait_until_idle(self, group: WatchedGroup) -> bool:
        """Return whether the host returns from NCCL and the device becomes idle, each within the timeout."""
        deadline = time.monotonic() + DEVICE_IDLE_TIMEOUT_S
        transport = group.process_group_transport
        while transport and transport.is_in_nccl:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        idle_event = threading.Event()
        self._idle_requests.put((group.device, idle_event))
        return idle_event.wait(DEVICE_IDLE_TIMEOUT_S)

    def _handle_uncaught_exception(
        self, exception_type: type[BaseException], exception: BaseException, traceback: TracebackType | None
    ) -> None:
        """Tell the peers, and add a note with the cause of a trap, which torch reports as a bare CUDA error."""
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        self._has_crashed = not is_interactive  # at a prompt, the program continues
        for group, _ in self._list_groups():
            error = group.get_error()
            if error and not isinstance(exception, CommError | KeyboardInterrupt):
                exception.add_note(f"distgemm: {error}")
            if self._has_crashed:
                group.abandon(exception)
        self._previous_excepthook(exception_type, exception, traceback)

    def _finalize_at_exit(self) -> None:
        self._has_crashed |= hasattr(sys, "last_value")  # in case another hook has replaced this one
        for group, _ in self._list_groups():
            self.finalize_group(group, "exited")
        # Never released: a daemon thread that returns from torch's C++ code during finalization aborts the process.
        self._comparison_lock.acquire(timeout=DEVICE_IDLE_TIMEOUT_S)
        if self._unreported_error and not self._has_crashed:
            _abort_process(self._unreported_error, "The error occurred after the program's last call.")

    def _reset_after_fork(self) -> None:
        self.lock = threading.RLock()
        self._comparison_lock = threading.Lock()
        self._groups = WeakKeyDictionary()
        self._unreported_error = None
        get_watchdog.cache_clear()


@cache
def get_watchdog() -> Watchdog:
    """Return this process's watchdog, which the first call starts."""
    return Watchdog()


def _abort_process(error: BaseException, explanation: str) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.write(f"distgemm.{type(error).__name__}: {error}\n{explanation}\n")  # one write: ranks share stderr
        sys.stderr.flush()
    os._exit(1)
