"""This module runs a step of a save or a load so that an error on one rank is raised on all launched ranks."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def run_on_all_ranks(action: Callable[[], T]) -> T:
    """Call `action` on every launched rank and return this rank's result. If it fails on any rank, all raise."""
    try:
        result = action()
    except Exception as error:
        all_gather_objects(_make_picklable(error))
        raise
    for rank, peer_error in enumerate(all_gather_objects(None)):
        if peer_error is not None:
            peer_error.add_note(f"This error occurred on rank {rank}.")
            raise peer_error
    return result


def run_on_rank_zero(action: Callable[[], T]) -> T:
    """Call `action` on rank 0. Every launched rank returns its result, or raises its error."""
    result: Any = None
    error = None
    if dist.get_rank() == 0:
        try:
            result = action()
        except Exception as caught:
            error = caught
    picklable_error = None if error is None else _make_picklable(error)
    outcome = [result, picklable_error]
    dist.broadcast_object_list(outcome)
    result, broadcast_error = outcome
    if broadcast_error is not None:
        raise error or broadcast_error  # Only rank 0's own object has the traceback.
    return result


def _make_picklable(error: Exception) -> Exception:
    """Return `error` or a substitute. A rank that failed to send its error would leave the others waiting."""
    try:
        pickle.dumps(error)
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def all_gather_objects(value: Any) -> list[Any]:
    """Return every launched rank's `value`, in rank order. A process without a process group is the only rank."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
