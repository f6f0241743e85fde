"""This module calls a function in a forked child, where it may crash, hang or initialize CUDA.

The parent must not have initialized CUDA.
"""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")

_FORK_CONTEXT = multiprocessing.get_context("fork")


class IsolatedCallError(RuntimeError):
    """The child raised an exception, died or timed out."""

    def __init__(self, summary: str, traceback_text: str = "") -> None:
        super().__init__(summary, traceback_text)  # unpickling passes these to the constructor again
        self.summary = summary
        self.traceback_text = traceback_text


class IsolatedCall(Generic[T]):
    """Constructing this object starts `function` in a child process, which has `timeout` seconds to return."""

    def __init__(self, function: Callable[[], T], timeout: float) -> None:
        self._timeout = timeout
        self._deadline = monotonic() + timeout
        self._receiver, sender = _FORK_CONTEXT.Pipe(duplex=False)
        with sender:  # the parent closes its copy, so that the child's death reads as EOF
            self._process = _FORK_CONTEXT.Process(target=_run_child, args=(function, sender, timeout), daemon=True)
            self._process.start()

    def wait_for_result(self) -> T:
        """Return the function's result, or raise IsolatedCallError. The child is killed in either case."""
        try:
            remaining_seconds = max(self._deadline - monotonic(), 0)
            if not self._receiver.poll(remaining_seconds):
                raise IsolatedCallError(f"still running after {self._timeout:g} s")
            result = self._receiver.recv()
        except EOFError:
            self._process.join(1)
            raise IsolatedCallError(f"its process died with exit code {self._process.exitcode}") from None
        finally:
            self._process.kill()
            self._process.join(5)  # until it has released its GPU, unless the driver has hung
            self._receiver.close()
        if isinstance(result, IsolatedCallError):
            raise result
        return result


def _run_child(function: Callable[[], object], sender: Connection, timeout: float) -> None:
    for signal_number in (signal.SIGINT, signal.SIGALRM):
        signal.signal(signal_number, signal.SIG_DFL)
    signal.alarm(int(timeout) + 10)  # ends the child if the parent is killed
    try:
        sender.send(function())
    except Exception as error:
        sender.send(IsolatedCallError(f"{type(error).__name__}: {error}", traceback.format_exc()))
