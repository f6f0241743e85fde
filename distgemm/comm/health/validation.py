"""This module tells the peers when a public operation rejects its arguments, since they may be waiting for it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from distgemm.comm.group import Group
from distgemm.runtime.dry_run import is_dry_run

P = ParamSpec("P")
T = TypeVar("T")

VALIDATION_ERRORS = (ValueError, TypeError, IndexError, AttributeError, torch.OutOfMemoryError)
_PEER_PARAMETERS = {"send": "dst", "recv": "src"}  # the point-to-point operations, which concern only one peer


def report_validation_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public operation so that its peers learn when it raises one of VALIDATION_ERRORS.

    Args:
        function: a function with a `group` parameter, or a method of a layer with a `group` attribute. `send` must
            also have a `dst` parameter, and `recv` a `src` parameter.

    Raises:
        TypeError: `function` lacks one of those parameters.
    """
    parameter_names = list(inspect.signature(function).parameters)
    _check_parameters(function.__name__, parameter_names)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except VALIDATION_ERRORS as error:
            if not is_dynamo_compiling() and not is_dry_run():
                _report_error(error, function.__name__, dict(zip(parameter_names, args, strict=False)) | kwargs)
            raise

    # torch.compile caches graphs by code object, so each operation needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)


def _check_parameters(operation: str, parameter_names: list[str]) -> None:
    """Raise TypeError if `_report_error` would not find an argument that it looks up by name."""
    is_method = parameter_names[:1] == ["self"]
    required_names = [] if is_method else ["group"]
    if operation in _PEER_PARAMETERS:
        required_names.append(_PEER_PARAMETERS[operation])
    for name in required_names:
        if name not in parameter_names:
            raise TypeError(
                f"report_validation_errors: {operation} needs a parameter named {name!r}, but has {parameter_names}"
            )


def _report_error(error: Exception, operation: str, arguments: dict[str, Any]) -> None:
    """Tell the peers of the call about `error`. The arguments may be of any type or missing: that may be the error."""
    group = arguments.get("group")
    if "group" not in arguments and "self" in arguments:
        group = arguments["self"].group
    if not isinstance(group, Group):
        return
    if vars(error).get("is_reported_to_peers"):  # by an operation that this one called
        return
    vars(error)["is_reported_to_peers"] = True

    peers = [peer for peer in range(group.size) if peer != group.rank]
    if operation in _PEER_PARAMETERS:
        peer = arguments.get(_PEER_PARAMETERS[operation])
        if isinstance(peer, int) and peer in peers:
            peers = [peer]
    group.reject_call(error, peers)
