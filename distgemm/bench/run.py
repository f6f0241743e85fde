"""Check a workload's layer against one device, and time it against cuBLAS with unfused collectives."""

import sys
from typing import NamedTuple

import torch

from distgemm.bench.layers.base import AccuracyResult
from distgemm.bench.layers.decoder import DecoderBenchmark, DecoderConfig, DecoderTime, check_layer
from distgemm.bench.layers.mlp import MlpBenchmark
from distgemm.bench.layers.moe import MoeBenchmark
from distgemm.bench.layers.operation import TimedOperation
from distgemm.bench.layers.parallel_decoder import ParallelDecoderBenchmark
from distgemm.bench.results import DECODER_OPERATIONS, LIBRARIES, Results, RunEnvironment, WorkloadTime
from distgemm.bench.timing import benchmark_interleaved, get_run_environment, use_non_default_stream
from distgemm.bench.workload import Workload
from distgemm.comm.group import Group
from distgemm.int_math import cdiv
from distgemm.spawn.simulated_peers import SCALE

MAX_SHORT_CALL_TOKENS = 256  # up to this token count a call is short, so a sample repeats it more often


class DecoderResults(NamedTuple):
    """The outcome of `run_decoder`."""

    setting: RunEnvironment
    times: list[DecoderTime]  # against transformers on one device
    layer_times: list[WorkloadTime]  # of one layer on several ranks
    checks: list[AccuracyResult]


def create_layer_benchmark(group: Group, workload: Workload) -> MlpBenchmark | MoeBenchmark:
    """Build the workload's layer on `group`."""
    if workload.experts:
        return MoeBenchmark(group, workload)
    return MlpBenchmark(group, workload)


def get_effective_token_count(group: Group, num_tokens: int) -> int:
    """Return the token count to run. Mode "scale" runs an eighth, rounded up to equal shards."""
    if group.mode == "scale":
        return cdiv(num_tokens, SCALE * group.size) * group.size
    return num_tokens


@torch.no_grad()
def run_workload(group: Group, workload: Workload, backward: bool = False) -> tuple[Results, list[AccuracyResult]]:
    """Check and time every operation of the layer at each token count, and with `backward` its backward pass too."""

    def print_progress(message: str) -> None:
        if group.rank == 0:
            print(f"{workload.name}: {message}", file=sys.stderr, flush=True)

    print_progress(f"building the layer on {group.size} ranks")
    times = []
    checks = []
    with use_non_default_stream(group):
        benchmark = create_layer_benchmark(group, workload)
        for requested_tokens in workload.tokens:
            num_tokens = get_effective_token_count(group, requested_tokens)
            print_progress(f"checking {num_tokens} tokens")
            checks.append(benchmark.check_output(num_tokens))
            if backward:
                checks += benchmark.check_gradients(num_tokens)
            for forward in benchmark.build_operations(num_tokens):
                operations = [forward, forward.build_backward()] if backward else [forward]
                for operation in operations:
                    print_progress(f"timing {operation.name} at {num_tokens} tokens")
                    times += _time_operation(group, workload, operation, num_tokens, benchmark.supports_graphs)
    return Results(get_run_environment(group), workloads=times), checks


def _time_operation(
    group: Group, workload: Workload, operation: TimedOperation, num_tokens: int, graphed: bool
) -> list[WorkloadTime]:
    """Return one record for each library that implements `operation`."""
    if group.mode not in ("gpus", "sliced"):
        repeats = 1
    elif num_tokens <= MAX_SHORT_CALL_TOKENS:
        repeats = 10
    else:
        repeats = 2
    rounds = 15 if group.device.type == "cuda" else 3
    times_us = benchmark_interleaved(group, operation.calls, repeats=repeats, rounds=rounds, graphed=graphed)
    return [
        WorkloadTime(
            name=workload.name,
            tokens=num_tokens,
            operation=operation.name,
            library=library,
            time_us=times_us[library],
            gemm_us=min(times_us["cublas"], times_us["unfused"]),
            wire_us=times_us["wire"],
            flops=operation.flops,
            wire_bytes=operation.sent_bytes,
        )
        for library in LIBRARIES
        if library in times_us
    ]


def run_decoder(group: Group, workload: Workload, decoder: DecoderConfig) -> DecoderResults:
    """Check and time decoder layers: against transformers, and on several ranks against serial all-reduces."""
    results = DecoderResults(setting=get_run_environment(group), times=[], layer_times=[], checks=[])
    has_processes = group.mode not in ("sliced", "scale")  # the ranks of those modes have no memory for a model each
    if has_processes:
        results.checks.append(check_layer(group, workload, decoder))
        results.times.extend(DecoderBenchmark(group, workload, decoder).time_passes())
    pass_names = [name for name in decoder.passes if name in DECODER_OPERATIONS]
    if has_processes and (group.size == 1 or not pass_names):
        return results

    with use_non_default_stream(group):
        benchmark = ParallelDecoderBenchmark(group, workload, decoder)
        if benchmark.unsupported_reason:
            if has_processes:
                return results
            raise ValueError(f"mode={group.mode!r} cannot time this decoder layer: {benchmark.unsupported_reason}")
        for requested_tokens in workload.tokens:
            num_tokens = get_effective_token_count(group, requested_tokens)
            results.checks.append(benchmark.check_output(num_tokens))
            for pass_name in pass_names:
                operation = benchmark.build_operation(pass_name, num_tokens)
                # In the mode "scale", this enqueues each sample behind a delay, and captures nothing.
                results.layer_times.extend(
                    _time_operation(group, workload, operation, num_tokens, graphed=group.mode == "scale")
                )
    return results
