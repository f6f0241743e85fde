"""The soak is a long run of mixed operations under adverse timing, with every result checked exactly on the device.

Calls run back to back in batches, so that the checks do not serialize them. Each run of a batch takes the next set of
data, and overwrites its buffers with NaN afterwards: a read that comes too early or too late cannot find the expected
value.
"""

import ctypes
import gc
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.cases import collectives, linear, moe
from distgemm.cases.sampling import SAMPLE_DTYPE, VARIANT_COUNT, CaseSampler, SampledCase
from distgemm.comm.group import Group
from distgemm.comm.transfer import as_bytes
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.kernels.comm import signal_pad
from distgemm.runtime.precompile import prepare
from distgemm.spawn.cuda_graph import Graph, meet_threads

NAN_BYTE = 0xFF  # NaN in every floating-point dtype, and -1 as an expert id
POISONED_BYTES = 2**18  # per rank
BATCHES_PER_GRAPH = (1, 2, 4, 16, 64, 256)
EAGER_FRACTION = 0.3  # of the steps
STEPS_PER_CHECK = 8
DELAYS = (1, 2, 4, 8, 16, 32, 128)  # about microseconds on a GPU, and milliseconds on a CPU
CYCLES_PER_MICROSECOND = 1500
MAX_HOST_GROWTH_BYTES = 16 * 2**20  # the host's allocators may keep this much


class SoakOperation(NamedTuple):
    """This record names an operation, its sampling function, and the algorithms that the soak forces it to use."""

    name: str
    sample: Callable[[CaseSampler, str], SampledCase]
    paths: tuple[str, ...] = ("packets", "bulk")


# The order determines which sizes and data a seed gives.
OPERATIONS = (
    SoakOperation("all_reduce", collectives.sample_all_reduce),
    SoakOperation("all_gather", collectives.sample_all_gather),
    SoakOperation("reduce_scatter", collectives.sample_reduce_scatter),
    SoakOperation("all_to_all", collectives.sample_all_to_all),
    SoakOperation("broadcast", collectives.sample_broadcast),
    SoakOperation("all_gather_linear", linear.sample_all_gather_linear),
    SoakOperation("linear_reduce_scatter", linear.sample_linear_reduce_scatter),
    SoakOperation("moe", moe.sample_moe),
    SoakOperation("linear_all_reduce", linear.sample_linear_all_reduce, paths=("packets", "two_shot")),
    SoakOperation("all_reduce", collectives.sample_all_reduce, paths=("two_shot",)),
    SoakOperation("all_reduce_rms_norm", collectives.sample_all_reduce_rms_norm, paths=("packets",)),
    SoakOperation("send_recv", collectives.sample_send_recv, paths=("bulk",)),
    SoakOperation("column_parallel_backward", linear.sample_column_parallel_backward, paths=("bulk",)),
    SoakOperation("row_parallel_backward", linear.sample_row_parallel_backward, paths=("bulk",)),
)


class SoakError(AssertionError):
    """A result was wrong, or memory use grew."""


@dataclass(frozen=True)
class SoakReport:
    """This record summarizes one rank's run."""

    call_counts: dict[str, int]  # by operation
    graph_call_count: int  # calls that were replayed in CUDA graphs
    max_calls_per_graph: int
    setup_seconds: float  # to generate the data, compile and capture
    run_seconds: float
    device_growth_bytes: int  # since the end of the setup
    host_growth_bytes: int


class SoakCall(NamedTuple):
    name: str
    path: str
    case: SampledCase


class _MemoryUsage(NamedTuple):
    device_bytes: int
    host_bytes: int


class CallBatch:
    """A batch runs its calls back to back and compares their results on the device, so a CUDA graph can capture it."""

    def __init__(self, group: Group, calls: Sequence[SoakCall]) -> None:
        self._group = group
        self._calls = calls
        self.call_counts = Counter(call.name for call in calls)

        # Each row of `_input_variants` packs one variant of all inputs. The calls read views of `_input_buffer`.
        packed_inputs = [_pack_variants(variants) for call in calls for variants in call.case.inputs]
        self._input_variants = torch.cat(packed_inputs, 1)
        self._input_buffer = torch.empty_like(self._input_variants[:1])
        segments = iter(self._input_buffer[0].split([packed.shape[1] for packed in packed_inputs]))
        self._arguments = []
        for call in calls:
            self._arguments.append([_view_like(next(segments), variants[0]) for variants in call.case.inputs])

        self._expected = torch.cat([call.case.expected.flatten(1).to(SAMPLE_DTYPE) for call in calls], 1)
        # The variant index is on the device, so that each replay of a graph advances it.
        self._variant = torch.zeros(1, dtype=torch.int64, device=group.device)
        self._next_variant = torch.arange(VARIANT_COUNT, device=group.device).roll(1)
        self.mismatch_mask = torch.zeros_like(self._expected[0], dtype=torch.bool)  # accumulated over all runs

    def run(self, jitter: Random) -> None:
        """Run the calls on the next variant. `jitter` differs on each rank, and places the delays and the poisoning."""
        group = self._group
        variant = self._next_variant[self._variant]
        self._variant.copy_(variant)
        torch.index_select(self._input_variants, 0, variant, out=self._input_buffer)

        results = []
        for call, arguments in zip(self._calls, self._arguments, strict=True):
            if jitter.random() < 0.2 / group.size:
                _delay_rank(group.device, jitter.choice(DELAYS))
            if group.peer_transport and jitter.random() < 0.5 / group.size:
                _poison_recv_buffer(group.peer_transport.workspace)
            with group.using(call.path):
                results.append(call.case.run(*arguments).flatten())
            if jitter.random() < 0.1:
                arguments[0].fill_(torch.nan)

        self._input_buffer.fill_(NAN_BYTE)
        self.mismatch_mask |= torch.cat(results) != self._expected.index_select(0, variant)[0]
        torch._foreach_add_(results, torch.nan)  # the caching allocator reuses these buffers for later results

    def run_unchecked(self) -> None:
        """Make each call once on copies of its inputs, for the dry run that precompiles the kernels."""
        for call in self._calls:
            with self._group.using(call.path):
                call.case.run(*(variants[0].clone() for variants in call.case.inputs))

    def describe_mismatches(self) -> list[str]:
        """Describe each call that has returned a wrong value."""
        masks = self.mismatch_mask.cpu().split([call.case.expected[0].numel() for call in self._calls])
        descriptions = []
        for call, mask in zip(self._calls, masks, strict=True):
            if mask.any():
                shape = list(call.case.inputs[0].shape[1:])
                descriptions.append(f"{call.name} by {call.path} of {shape} ({int(mask.sum())} of {len(mask)} values)")
        return descriptions


def run_soak(group: Group, calls: int, seed: int = 0, progress: Callable[[int], None] | None = None) -> SoakReport:
    """Run the soak on this rank. All ranks of `group` must call it with the same `calls` and `seed`.

    Args:
        group: A group of 2 or more ranks.
        calls: The minimum number of calls. Every operation runs at least once by each of its paths.
        seed: Determines the sizes, the data and the order of the calls.
        progress: Called periodically with the number of calls verified so far.

    Raises:
        SoakError: A result on this rank was wrong, or its memory use grew.
        ValueError: The group has one rank.
    """
    if group.size < 2:
        raise ValueError(f"soak: the group has {group.size} rank; use 2 or more ranks")
    start_time = time.monotonic()
    schedule = Random(seed)  # the same on every rank
    jitter = Random(f"{seed} {group.rank}")

    # Setup: draw the calls, compile and load their kernels, and capture the graphs.
    batches = _draw_batches(group, seed, schedule)
    if group.rank == 0:
        prepare(lambda number: batches[number - 1].run_unchecked(), range(1, len(batches) + 1))
    if group.peer_transport:
        _advance_counters_to_wrap(group.peer_transport.workspace, seed, max_distance=max(calls // 100, 2))
    _run_batches(batches, jitter)
    call_counts = _count_calls(batches)
    graphs = []
    if group.device.type == "cuda" and group.peer_transport:
        for batch_count in BATCHES_PER_GRAPH:
            captured = schedule.choices(batches, k=batch_count)
            graphs.append((Graph(partial(_run_batches, captured, jitter), group), _count_calls(captured)))
    _check_results(group, batches, call_counts.total())
    setup_end_time = time.monotonic()
    initial_memory = _measure_memory(group)

    # Each step replays a graph or runs one batch eagerly.
    step_count = 0
    graph_call_count = 0
    while call_counts.total() < calls:
        if graphs and schedule.random() > EAGER_FRACTION:
            graph, step_counts = schedule.choice(graphs)
            graph.replay()
            graph_call_count += step_counts.total()
        else:
            batch = schedule.choice(batches)
            batch.run(jitter)
            step_counts = batch.call_counts
        call_counts += step_counts
        step_count += 1
        if step_count % STEPS_PER_CHECK == 0:
            _check_results(group, batches, call_counts.total())
            if progress:
                progress(call_counts.total())
    _check_results(group, batches, call_counts.total())

    final_memory = _measure_memory(group)
    device_growth = final_memory.device_bytes - initial_memory.device_bytes
    host_growth = final_memory.host_bytes - initial_memory.host_bytes
    if device_growth > 0 or host_growth > MAX_HOST_GROWTH_BYTES:
        raise SoakError(
            f"the memory use of rank {group.rank} grew by {device_growth} bytes on the device "
            f"and {host_growth} bytes on the host"
        )
    return SoakReport(
        call_counts=dict(call_counts),
        graph_call_count=graph_call_count,
        max_calls_per_graph=max((counts.total() for _, counts in graphs), default=0),
        setup_seconds=setup_end_time - start_time,
        run_seconds=time.monotonic() - setup_end_time,
        device_growth_bytes=device_growth,
        host_growth_bytes=host_growth,
    )


def _draw_batches(group: Group, seed: int, schedule: Random) -> list[CallBatch]:
    """Draw the calls, shuffle them, and divide them into batches of up to 16."""
    on_gpu = group.device.type == "cuda"  # the interpreter only has time for one small call of each kind
    max_rows = 192 if on_gpu else 4
    sizes_per_path = 4 if on_gpu else 1
    uses_per_call = 3 if on_gpu else 1

    sampler = CaseSampler(group, seed, max_rows)
    distinct_calls = [
        SoakCall(name=operation.name, path=path, case=operation.sample(sampler, path))
        for operation in OPERATIONS * sizes_per_path
        for path in operation.paths
    ]
    calls = distinct_calls * uses_per_call
    schedule.shuffle(calls)
    batches = []
    while calls:
        batch_size = schedule.randint(2, 16)
        batches.append(CallBatch(group, calls[:batch_size]))
        calls = calls[batch_size:]
    return batches


def _run_batches(batches: Sequence[CallBatch], jitter: Random) -> None:
    for batch in batches:
        batch.run(jitter)


def _count_calls(batches: Sequence[CallBatch]) -> Counter[str]:
    return sum((batch.call_counts for batch in batches), Counter())


def _check_results(group: Group, batches: Sequence[CallBatch], call_count: int) -> None:
    """Wait for the device, and raise SoakError if any call so far has returned a wrong value."""
    group.synchronize()
    if torch.cat([batch.mismatch_mask for batch in batches]).any():
        descriptions = [description for batch in batches for description in batch.describe_mismatches()]
        summary = "; ".join(dict.fromkeys(descriptions))
        raise SoakError(f"rank {group.rank} got wrong results within {call_count} calls: {summary}")


def _advance_counters_to_wrap(workspace: SymmetricWorkspace, seed: int, max_distance: int) -> None:
    """Advance the sequence numbers and LL flags to just below their wraparound, and the epochs to just below 2**32.

    The low bits, which select a buffer, stay as they are. No counter moves backwards, so no stale flag can match.
    """
    memory = workspace.memory
    epochs = memory[signal_pad.EPOCH_OFFSET.value : signal_pad.SEQUENCE_OFFSET.value].view(torch.int64)
    epochs.clamp_(min=2**32 - max_distance)

    sequences = memory[signal_pad.SEQUENCE_OFFSET.value : signal_pad.HANDSHAKE_OFFSET.value].view(torch.int64)
    sequences.copy_(sequences.maximum(sequences % 256 + (2**63 - 256)))

    ll_flags = memory[signal_pad.LL_FLAG_OFFSET.value : signal_pad.TILE_FLAG_OFFSET.value].view(torch.int32)
    generator = torch.Generator().manual_seed(seed)
    half_distances = torch.randint(1, max_distance // 2 + 1, ll_flags.shape, generator=generator, device="cpu")
    distances = 2 * half_distances.to(ll_flags)
    ll_flags.copy_(torch.where(ll_flags < 0, ll_flags, ll_flags % 2 - distances - 2))


def _poison_recv_buffer(workspace: SymmetricWorkspace) -> None:
    """Fill parts of the receive buffer with NaN. No peer may write to it between this rank's operations."""
    world_size = len(workspace.peer_bases)
    recv_buffer = workspace.recv_buffer
    # The start of each sender's slot.
    slots = recv_buffer[: world_size * workspace.slot_bytes].view(world_size, -1)
    slots[:, :POISONED_BYTES].view(torch.int64).fill_(-1)
    # The start of the buffer, for operations that use it contiguously.
    recv_buffer[: world_size * POISONED_BYTES].fill_(NAN_BYTE)


def _delay_rank(device: torch.device, duration: int) -> None:
    """Stall this rank for about `duration` microseconds on a GPU, or milliseconds on a CPU."""
    if device.type == "cuda":
        torch.cuda._sleep(CYCLES_PER_MICROSECOND * duration)
    else:
        time.sleep(duration / 1000)


def _pack_variants(variants: Tensor) -> Tensor:
    """Return the bytes of each variant as one row, padded to a multiple of 16 so that views stay aligned."""
    variant_bytes = variants[0].nbytes
    rows = as_bytes(variants.contiguous()).view(VARIANT_COUNT, variant_bytes)
    return F.pad(rows, (0, -variant_bytes % 16))


def _view_like(buffer: Tensor, template: Tensor) -> Tensor:
    return buffer[: template.nbytes].view(template.dtype).view(template.shape)


def _measure_memory(group: Group) -> _MemoryUsage:
    """Return the process's memory use, measured while all of its ranks are idle."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # otherwise growth could hide in pages that were freed earlier
    meet_threads(group)
    _, resident_pages, file_backed_pages, *_ = map(int, Path("/proc/self/statm").read_text().split())
    device_bytes = torch.cuda.memory_allocated(group.device) if group.device.type == "cuda" else 0
    meet_threads(group)
    anonymous_pages = resident_pages - file_backed_pages  # the OS reclaims file-backed pages at any time
    return _MemoryUsage(device_bytes=device_bytes, host_bytes=anonymous_pages * resource.getpagesize())
