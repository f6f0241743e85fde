"""Start a fresh Python interpreter, and send kernels to it."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from triton.runtime import KernelInterface


def start_interpreter(
    main: Callable[..., object], *args: object, env: Mapping[str, str], stdout: int | None = None
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Run `main(connection, *args)` in a new interpreter, with this one's `sys.path`.

    multiprocessing cannot do this: a fork would inherit CUDA and the locks of other threads, and its other start
    methods run the caller's main script again. The child gets a session of its own, so Ctrl-C reaches only the caller.

    Args:
        main: a function at the top level of a module.
        args: Python literals.

    Returns:
        The process, and the other end of its `connection`.
    """
    parent_connection, child_connection = Pipe()
    with child_connection:
        descriptor = child_connection.fileno()
        statements = [
            f"import sys; sys.path[:] = {list(map(str, sys.path))}",
            "from multiprocessing.connection import Connection",
            f"from {main.__module__} import {main.__name__} as main",
            f"main(Connection({descriptor}), *{args!r})",
        ]
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", "; ".join(statements)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    return process, parent_connection


def reduce_kernel(kernel: KernelInterface) -> tuple[Any, ...]:
    """Pickle a Triton kernel by name. The receiver's own import decides whether it is compiled or interpreted.

    Raises:
        TypeError: another process cannot import the kernel.
    """
    function = kernel.fn
    while isinstance(function, KernelInterface):
        function = function.fn
    name = f"{function.__module__}:{function.__qualname__}"
    if function.__module__ == "__main__" or "<locals>" in name or resolve_name(name) is not kernel:
        raise TypeError(
            f"kernel {function.__name__} cannot be sent to the ranks: define it at the top of an importable module, "
            "or inside the function that the ranks run"
        )
    return resolve_name, (name,)
