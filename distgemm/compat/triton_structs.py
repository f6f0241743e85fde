"""This module inspects kernel structs at compile time, through Triton's private tuple type."""

from typing import Any, TypeVar

Function = TypeVar("Function")


def compile_time_function(function: Function) -> Function:
    """Let kernels call a Python function while they are compiled. Unlike a JIT function, it may return a struct."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


def get_member_names(struct: Any) -> list[str]:
    """Return the names of the fields and methods of a kernel struct, as the compiler sees it."""
    return list(struct.type.fields)
