"""This module times distgemm's collectives against torch.distributed's, by the method of nccl-tests."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.bench.baselines import make_torch_collective
from distgemm.bench.copy_baseline import CopyEngineBaseline
from distgemm.bench.results import CollectiveTime, Results
from distgemm.bench.timing import Call, benchmark_interleaved, get_run_environment
from distgemm.cases.collectives import (
    BROADCAST_SOURCE,
    COLLECTIVES,
    UNSHARDED_COLLECTIVES,
    count_wrong_elements,
    make_collective_input,
)
from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.hardware import get_bus_factor
from distgemm.ops.collectives import all_reduce_rms_norm

__all__ = ["COLLECTIVES", "TimingOptions", "time_collectives"]

NORM_HIDDEN_SIZE = 8192
EAGER_ROUNDS = 5
NORM_LIBRARY = "distgemm + rms_norm"

_COLLECTIVE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "all_reduce": collectives.all_reduce,
    "all_gather": collectives.all_gather,
    "reduce_scatter": collectives.reduce_scatter,
    "all_to_all": collectives.all_to_all,
    "broadcast": partial(collectives.broadcast, src=BROADCAST_SOURCE),
}


class TimingOptions(NamedTuple):
    """These options control how a collective is checked and timed. All but the last come from nccl-tests."""

    dtype: str  # the name of a torch dtype, such as "bfloat16"
    iterations: int
    warmups: int
    check: bool
    graph_launches: int  # 0 for eager calls
    with_rms_norm: bool = False  # also time all_reduce_rms_norm


def time_collectives(group: Group, names: Sequence[str], sizes: Sequence[int], options: TimingOptions) -> Results:
    """Time each collective of `names` at each of `sizes`, which are the bytes of the full (unsharded) array."""
    rows = []
    for name in names:
        for nbytes in sizes:
            rows += _time_collective(group, name, nbytes, options)
    return Results(get_run_environment(group), collectives=rows)


def _time_collective(group: Group, name: str, requested_bytes: int, options: TimingOptions) -> list[CollectiveTime]:
    """Return a row for each library, or no rows if `requested_bytes` is less than one element per shard."""
    dtype = getattr(torch, options.dtype)
    shard_count = 1 if name in UNSHARDED_COLLECTIVES else group.size
    element_count = requested_bytes // dtype.itemsize // shard_count * shard_count
    if element_count == 0:
        return []
    nbytes = element_count * dtype.itemsize
    x = make_collective_input(group, name, element_count, group.rank, dtype)

    calls: dict[str, Call] = {"distgemm": partial(_COLLECTIVE_FUNCTIONS[name], x, group)}
    if group.process_group:
        calls["nccl" if x.is_cuda else "gloo"] = make_torch_collective(group, name, x)
    if group.mode == "scale":
        calls["copy"] = _make_copy_baseline(group, name, x, nbytes)

    wrong_counts: dict[str, int] = {}
    if options.check and group.mode != "scale":  # simulated peers do not send real values
        for library, call in calls.items():
            local_count = count_wrong_elements(group, name, element_count, call())
            wrong_counts[library] = int(collectives.all_reduce(local_count, group))
    if options.with_rms_norm and name == "all_reduce":
        rows = x.view(-1, math.gcd(element_count, NORM_HIDDEN_SIZE))
        calls[NORM_LIBRARY] = lambda: all_reduce_rms_norm(rows, rows, rows[0], group)

    graphed = options.graph_launches > 0 or group.mode == "scale"
    warmups = max(options.warmups, 1) if graphed else options.warmups  # a capture cannot load kernels or connect NCCL
    rounds = options.graph_launches or EAGER_ROUNDS
    times_us = benchmark_interleaved(
        group, calls, repeats=options.iterations, rounds=rounds, warmups=warmups, graphed=graphed
    )
    algorithm = group.explain(name, nbytes).method
    return [
        CollectiveTime(
            collective=name,
            library=library,
            dtype=options.dtype,
            bytes=nbytes,
            time_us=times_us[library],
            wrong=wrong_counts.get(library),
            path=algorithm if library in ("distgemm", NORM_LIBRARY) else library,
        )
        for library in calls
    ]


def _make_copy_baseline(group: Group, name: str, x: Tensor, nbytes: int) -> Call:
    """Return a call that moves as many bytes over the simulated link as a rank sends; a broadcast's root only sends."""
    is_broadcast = name == "broadcast"
    traffic_factor = group.size - 1 if is_broadcast else get_bus_factor(name, group.size)
    sent_elements = int(nbytes * traffic_factor) // x.itemsize
    baseline = CopyEngineBaseline(x.new_empty(sent_elements), peer_count=1)
    return baseline.send_all if is_broadcast else baseline.exchange_all
