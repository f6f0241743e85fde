"""This module selects a collective's algorithm, as a pure function of values that are the same on all ranks."""

import logging
import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from distgemm.formats import QuantizedTensor
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.hardware import ALGORITHMS, DeviceTopology, predict_collective_us

logger = logging.getLogger(__name__)

PATHS = ("auto", "peer", *ALGORITHMS)
MAX_CACHED_RESULTS = 4096
Result = TypeVar("Result")


class AlgorithmChoice(NamedTuple):
    """Describes the algorithm that a collective uses.

    Attributes:
        method: "packets" (the LL protocol), "bulk", "two_shot", "switch" (NVLS) or "nccl" (gloo on CPUs).
        reason: why it was selected, as text for users.
        predicted_us: its time according to the cost model, in microseconds.
    """

    method: str
    reason: str
    predicted_us: float


class SelectionContext(NamedTuple):
    """Holds the properties of a group on which the selection depends."""

    topology: DeviceTopology
    world_size: int
    path: str
    no_peers: str | None  # why the group has no peer memory
    has_process_group: bool
    supports_nvls: bool
    batch_invariant: bool


@lru_cache(maxsize=4096)
def select_algorithm(
    context: SelectionContext, collective: str, nbytes: int, unsupported: tuple[str, ...] = ()
) -> AlgorithmChoice:
    """Select the algorithm for a message of `nbytes`, and log it. The cache makes that happen once for each size.

    `unsupported` names the algorithms that the message's dtype or sizes rule out.
    """
    choice = _compare_algorithms(context, collective, nbytes, unsupported)
    logger.debug(
        "%s of %d bytes with world_size=%d uses %s: %s",
        collective,
        nbytes,
        context.world_size,
        choice.method,
        choice.reason,
    )
    return choice


def _compare_algorithms(
    context: SelectionContext, collective: str, nbytes: int, unsupported: tuple[str, ...]
) -> AlgorithmChoice:
    times_us = {
        algorithm: predict_collective_us(collective, nbytes, context.world_size, context.topology, algorithm)
        for algorithm in ALGORITHMS
    }
    if context.no_peers:
        return AlgorithmChoice(method="nccl", reason=context.no_peers, predicted_us=times_us["nccl"])

    # The order in which NVLS and NCCL sum is not batch-invariant.
    excluded = set(unsupported)
    if not context.supports_nvls or context.batch_invariant:
        excluded.add("switch")
    allows_nccl = context.path == "nccl" or (context.path == "auto" and not context.batch_invariant)
    if not (context.has_process_group and allows_nccl):
        excluded.add("nccl")
    candidates = {name: time_us for name, time_us in times_us.items() if name not in excluded and time_us < math.inf}

    if context.path in candidates:
        reason = f"the group's path is {context.path!r}"
        return AlgorithmChoice(method=context.path, reason=reason, predicted_us=candidates[context.path])
    fastest = min(candidates, key=candidates.__getitem__)
    predictions = ", ".join(f"{name} {time_us:.1f} µs" for name, time_us in candidates.items())
    reason = f"predicted to be fastest: {predictions}"
    return AlgorithmChoice(method=fastest, reason=reason, predicted_us=candidates[fastest])


def cache_by_shape(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache `function(group, *args)` by the group's settings, the tensors' metadata and the other (hashable) values.

    The function may read only its tensors' shapes, dtypes and devices. Its result must reference neither the tensors
    nor the group, which the cache would keep alive.
    """
    cache: dict[Any, tuple[DeviceTopology, Result]] = {}

    @wraps(function)
    def call_cached(group: Any, *args: Any) -> Result:
        key_items = [
            group.handle,
            group.path,
            group.no_peers,
            group.supports_nvls,
            not group.peer_transport,
            not group.process_group_transport,
            is_batch_invariant(),
        ]
        for arg in args:
            if isinstance(arg, Tensor):
                key_items.append((arg.shape, arg.dtype, arg.device))
            else:
                key_items.append(arg.layout if type(arg) is QuantizedTensor else arg)
        key = tuple(key_items)
        entry = cache.get(key)
        # The topology is slow to hash, so it is stored with the result and compared by identity.
        if entry is None or entry[0] is not group.topology:
            if len(cache) >= MAX_CACHED_RESULTS:
                cache.clear()
            entry = (group.topology, function(group, *args))
            cache[key] = entry
        return entry[1]

    return call_cached
