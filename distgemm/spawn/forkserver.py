"""A process that imports torch once and forks workers from itself.

multiprocessing's own server is unsuitable: there is one per program, while Triton fixes at import whether kernels are
interpreted; it runs the caller's main script again; and its children outlive a parent that is killed.
"""

import contextlib
import importlib
import os
import signal
import subprocess
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn

from distgemm.runtime.process import start_interpreter


class ForkServer:
    """The client of a fork server. When it closes or dies, the server kills every child and exits."""

    def __init__(self, env: Mapping[str, str], preload: Sequence[str]) -> None:
        # Asking the driver whether there is a GPU would make CUDA unusable in the children; asking NVML does not.
        server_env = {**env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self._process, self._connection = start_interpreter(serve_forks, list(preload), env=server_env)

    @property
    def is_alive(self) -> bool:
        """Whether the server process is running."""
        return self._process.poll() is None

    def fork(self, main: Callable[[Connection], None]) -> tuple[int, Connection]:
        """Start a child that runs `main`. Returns its process id and the other end of its connection."""
        parent_connection, child_connection = Pipe()
        with child_connection:
            return self._send_request(main, child_connection), parent_connection

    def kill(self, pid: int) -> int | None:
        """Kill a child and whatever it started. Returns its exit code, unless the server is gone."""
        return self._send_request(pid) if self.is_alive else None

    def close(self) -> None:
        """End the server and its children."""
        self._connection.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send_request(self, request: Any, connection: Connection | None = None) -> int:
        try:
            self._connection.send(request)
            if connection:
                send_handle(self._connection, connection.fileno(), self._process.pid)
            return self._connection.recv()
        except BaseException as error:
            self.close()  # a late reply would be mistaken for the next request's
            if isinstance(error, EOFError | ConnectionError):
                raise RuntimeError("the process that starts the ranks has exited; its error is on stderr") from None
            raise


def serve_forks(parent: Connection, preload: Sequence[str]) -> NoReturn:
    """Run the server. A request is a function to run in a new child, or the id of a child to kill."""
    for module in preload:
        importlib.import_module(module)
    children: set[int] = set()
    try:
        while True:
            request = parent.recv()
            if isinstance(request, int):
                children.remove(request)
                parent.send(_kill_child(request))
                continue
            with Connection(recv_handle(parent)) as connection:
                if (pid := os.fork()) == 0:
                    parent.close()
                    _run_child(request, connection)
            os.setpgid(pid, pid)
            children.add(pid)
            parent.send(pid)
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in children:
            _kill_child(pid)
    os._exit(0)  # unloading torch takes most of a second


def _run_child(main: Callable[[Connection], None], connection: Connection) -> NoReturn:
    try:
        os.set_inheritable(connection.fileno(), False)
        main(connection)
        os._exit(0)
    except (EOFError, ConnectionError):
        pass  # the parent has exited
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill_child(pid: int) -> int:
    """Kill a child's process group, and return its exit code. Only this reaps children, so `pid` was not reused."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
