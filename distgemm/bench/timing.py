"""Time several calls against each other, on every rank."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from distgemm.bench.results import SOURCE_CPU, SOURCE_NO_NVLINK, SOURCE_NVLINK, SOURCE_ONE_GPU, RunEnvironment
from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.hardware import detect_topology
from distgemm.kernels.comm import signal_pad
from distgemm.runtime.dry_run import is_dry_run
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, get_device_uuid
from distgemm.spawn.cuda_graph import Graph, meet_threads

Call = Callable[[], Any]
Timer = Callable[[], float]  # takes one sample, in microseconds
ENQUEUE_DELAY_CYCLES = 3_000_000  # the GPU cycles allowed for the host to enqueue one call

_get_side_stream = cache(torch.cuda.Stream)


def get_run_environment(group: Group) -> RunEnvironment:
    """Return the run environment that labels measurements on `group`."""
    topology = detect_topology(get_device_uuid(group.device))
    spans_gpus = group.mode == "gpus" and group.size > 1
    peak_gbs = group.topology.get_nvlink_gbs(group.size) if spans_gpus else None
    if group.device.type != "cuda":
        source = SOURCE_CPU
    elif not spans_gpus:
        source = SOURCE_ONE_GPU
    elif peak_gbs:
        source = SOURCE_NVLINK
    else:
        source = SOURCE_NO_NVLINK
    return RunEnvironment(
        chip=topology.name,
        nvlink=topology.nvlink if peak_gbs else None,
        peak_gbs=peak_gbs,
        ranks=group.size,
        mode=group.mode,
        source=source,
    )


def benchmark_interleaved(
    group: Group,
    calls: Mapping[str, Call],
    repeats: int = 1,
    rounds: int = 9,
    warmups: int = 1,
    graphed: bool = True,
    host_only: bool = False,
) -> dict[str, float]:
    """Time each call. Every round samples all the calls, so that drift of the GPU's clock affects them equally.

    Args:
        group: the ranks, all of which must call this function.
        calls: the functions to time, by name.
        repeats: the number of consecutive calls in one sample.
        rounds: the number of samples of each call.
        warmups: the number of untimed calls before the first round.
        graphed: exclude CPU launch overhead, by a CUDA graph where the rank mode allows one.
        host_only: measure only CPU launch overhead.

    Returns:
        The microseconds per call, by name: the median over rounds, on the slowest rank.
    """
    for _ in range(warmups):
        for call in calls.values():
            call()
    if is_dry_run():  # only collect the kernels that timing itself launches
        timer = _make_timer(group, lambda: None, repeats=1, graphed=False, host_only=host_only)
        timer()
        placeholder_times = dict.fromkeys(calls, 1.0)
        _reduce_max_over_ranks(group, placeholder_times)
        return placeholder_times

    timers = {name: _make_timer(group, call, repeats, graphed, host_only) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):  # the first round is discarded
        for name, timer in timers.items():
            samples[name].append(timer() / repeats)
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    return _reduce_max_over_ranks(group, medians)


def measure_peak_bytes(group: Group, call: Call) -> int | None:
    """Return the peak device memory that `call` allocates, or None on CPUs.

    Ranks in mode "sliced" share one allocator, so their result is the sum over ranks.
    """
    if group.device.type != "cuda":
        return None
    meet_threads(group)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    meet_threads(group)
    call()
    group.synchronize()
    meet_threads(group)
    return torch.cuda.max_memory_allocated() - initial_bytes


@contextmanager
def use_non_default_stream(group: Group) -> Iterator[None]:
    """Leave the default stream, which a CUDA graph cannot capture. A backward pass uses its forward pass's stream."""
    is_default = group.device.type == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream()
    with torch.cuda.stream(_get_side_stream(group.device)) if is_default else nullcontext():
        yield
        group.synchronize()


def _reduce_max_over_ranks(group: Group, times_us: dict[str, float]) -> dict[str, float]:
    if group.mode == "scale":  # its peers are simulated
        return times_us
    local_times = torch.tensor(list(times_us.values()), dtype=torch.float32, device=group.device)
    max_times = collectives.all_reduce(local_times, group, "max")
    return dict(zip(times_us, max_times.tolist(), strict=True))


def _make_timer(group: Group, call: Call, repeats: int, graphed: bool, host_only: bool) -> Timer:
    """Return a timer of `repeats` consecutive calls, which reads the host's clock or the GPU's."""

    def run_repeats() -> None:
        for _ in range(repeats):
            call()

    def time_on_host() -> float:
        collectives.barrier(group)
        start_time = time.perf_counter()
        run_repeats()
        return (time.perf_counter() - start_time) * 1e6

    if group.device.type == "cpu" or host_only:
        return time_on_host

    barrier_input = torch.zeros(1, device=group.device)
    timestamps_ns = torch.zeros(2, dtype=torch.int64, device=group.device)

    def enqueue_sample() -> None:
        if group.mode == "scale":  # it cannot be captured, so the work is enqueued behind a sleeping kernel
            delay_cycles = ENQUEUE_DELAY_CYCLES * (1 + repeats) if graphed else 0
            torch.cuda._sleep(delay_cycles)
        elif group.size > 1:
            collectives.all_reduce(barrier_input, group)  # synchronizes the ranks' start
        run_builder(_build_clock_read, group.device, timestamps_ns[:1])
        run_repeats()
        run_builder(_build_clock_read, group.device, timestamps_ns[1:])

    # Load the kernel for both addresses now: loading it later would wait for a peer's spinning kernel.
    for timestamp in timestamps_ns.split(1):
        run_builder(_build_clock_read, group.device, timestamp)
    uses_graph = graphed and group.mode in ("gpus", "sliced")
    launch_sample = Graph(enqueue_sample, group).replay if uses_graph else enqueue_sample

    def time_on_device() -> float:
        launch_sample()
        group.synchronize()
        start_ns, end_ns = timestamps_ns.tolist()
        return (end_ns - start_ns) / 1e3

    return time_on_device


def _build_clock_read(target: Target, out: torch.Tensor) -> tuple[list[torch.Tensor], list[KernelLaunch]]:
    """Store the GPU's clock in `out`. CUDA events in a graph would serialize the green contexts of one GPU."""
    return [], [KernelLaunch(signal_pad.read_clock_kernel, 1, (out,), num_warps=1)]
