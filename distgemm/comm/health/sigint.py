"""This module detects a pending Ctrl-C, which Python handles only once its main thread returns from a wait in torch."""

import os
import signal
import socket
import threading
from contextlib import suppress
from types import FrameType

_READ_BYTES = 4096
_NO_WAKEUP_FD = -1


class SigintMonitor:
    """Tells any thread whether a SIGINT has arrived that the main thread has not handled yet.

    Through `signal.set_wakeup_fd`, each signal writes a byte to a socket immediately, and the Python handler removes
    it. Nothing is installed if the program has its own SIGINT handler or its own wakeup descriptor.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        previous_descriptor = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if previous_descriptor != _NO_WAKEUP_FD:
            signal.set_wakeup_fd(previous_descriptor)
            return
        signal.signal(signal.SIGINT, self._handle_sigint)
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def is_pending(self) -> bool:
        """Return whether a SIGINT is waiting for the main thread. The bytes of other signals are discarded."""
        with suppress(BlockingIOError):
            signal_numbers = self._reader.recv(_READ_BYTES, socket.MSG_PEEK)
            if signal.SIGINT in signal_numbers and signal.getsignal(signal.SIGINT) == self._handle_sigint:
                return True
            self._reader.recv(len(signal_numbers))
        return False

    def _handle_sigint(self, signal_number: int, frame: FrameType | None) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(_READ_BYTES)
        signal.default_int_handler(signal_number, frame)

    def _reset_after_fork(self) -> None:
        """Uninstall the monitor in a child process, whose signals would otherwise reach the parent's socket."""
        descriptor = signal.set_wakeup_fd(_NO_WAKEUP_FD)
        if descriptor != self._writer.fileno():
            signal.set_wakeup_fd(descriptor)
        if signal.getsignal(signal.SIGINT) == self._handle_sigint:
            signal.signal(signal.SIGINT, signal.default_int_handler)
