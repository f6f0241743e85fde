"""Check and time one case of `bench all` on its ranks, using the benchmarks of the other commands."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch

from distgemm.bench.collectives import TimingOptions, time_collectives
from distgemm.bench.gemm import time_gemms
from distgemm.bench.layers.base import DTYPES, AccuracyResult
from distgemm.bench.layers.decoder import DecoderBenchmark, DecoderConfig, check_layer
from distgemm.bench.layers.operation import TimedOperation
from distgemm.bench.results import LAYER_OPERATIONS, Results, SuiteResult
from distgemm.bench.run import MAX_SHORT_CALL_TOKENS, create_layer_benchmark, get_effective_token_count
from distgemm.bench.shapes import WeightShape
from distgemm.bench.suite.cases import GEMM_FEATURES, BenchmarkCase
from distgemm.bench.suite.fused_gemm_only import generate_fused_gemms
from distgemm.bench.timing import benchmark_interleaved, get_run_environment, measure_peak_bytes, use_non_default_stream
from distgemm.bench.workload import Workload
from distgemm.cases.collectives import COLLECTIVES
from distgemm.cases.operands import use_format_precision
from distgemm.comm.group import Group
from distgemm.formats import BLOCK
from distgemm.gemm.linear import has_kernel
from distgemm.hardware import MAX_LL_BYTES, find_gpu_spec, get_bus_factor
from distgemm.int_math import cdiv
from distgemm.runtime.dry_run import is_dry_run
from distgemm.runtime.target import get_target

LINEAR_TP_SIZE = 4  # `dg.linear` is timed on the weight shards of this tensor-parallel size
FUSED_GEMM_TP_SIZE = 8  # the same for the GEMM of a fused operation
GROWTH_FACTOR = 10
NUM_ROUNDS = 5
NUM_DECODER_LAYERS = 2
TORCH_FALLBACK_SUFFIX = ", by torch"
# On one rank, a fused operation is a plain GEMM.
SINGLE_RANK_NAMES = {
    "all_gather_linear": "linear, up",
    "linear_reduce_scatter": "linear, down",
    "linear_all_reduce": "linear, down",
}


@torch.no_grad()
def measure_case(group: Group, case: BenchmarkCase) -> Results:
    """Check and time `case`. Every rank of `group` must call this.

    Raises:
        ValueError: a result is incorrect.
    """
    is_plain_function = case.interfaces == ("function",) and not case.is_backward and case.style != "compiled"
    if case.feature in GEMM_FEATURES and is_plain_function and case.mode != "cpu":
        measure = _measure_gemms
    elif case.feature == "collectives":
        measure = _measure_collectives
    elif case.feature == "models":
        measure = _measure_decoder
    elif case.feature == "arrived":
        measure = _measure_fused_gemms
    else:
        measure = _measure_layer_operations
    with use_non_default_stream(group):
        return Results(get_run_environment(group), gaps=list(measure(group, case)))


def make_gap(
    case: BenchmarkCase, operation: str, time_us: float, baselines_us: dict[str, float], floor_us: float | None = None
) -> SuiteResult:
    """Return the result record of one operation of `case`, with the fastest of `baselines_us` as its peer."""
    fastest_baseline = min(baselines_us, key=baselines_us.__getitem__, default="")
    return SuiteResult(
        feature=case.feature,
        model=case.workload.name,
        format=case.workload.weight_format,
        operation=operation,
        interface="layer" if operation in LAYER_OPERATIONS else case.interfaces[0],
        style=case.style,
        passes=case.passes,
        tokens=case.num_tokens,
        time_us=time_us,
        peer=fastest_baseline,
        peer_us=baselines_us.get(fastest_baseline),
        floor_us=floor_us,
    )


def _get_mlp_shard_shapes(workload: Workload, tp_size: int) -> list[WeightShape]:
    """Return the shapes of one rank's up and down weights, padded to entire quantization blocks."""
    shard_size = cdiv(workload.intermediate, tp_size * BLOCK) * BLOCK
    return [
        WeightShape("up", n=workload.get_fc1_out_features(shard_size), k=workload.hidden),
        WeightShape("down", n=workload.hidden, k=shard_size),
    ]


def _measure_gemms(group: Group, case: BenchmarkCase) -> Iterator[SuiteResult]:
    """Time `dg.linear` as `bench gemm` does."""
    workload = case.workload
    shapes = _get_mlp_shard_shapes(workload, LINEAR_TP_SIZE)
    with contextlib.redirect_stderr(io.StringIO()):  # discards the progress lines
        results = time_gemms(group, shapes, [case.num_tokens], workload.weight_format, case.style == "graphed")
    with use_format_precision(workload.weight_format):
        falls_back_to_torch = not has_kernel(DTYPES[workload.dtype], workload.format is not None)
    suffix = TORCH_FALLBACK_SUFFIX if falls_back_to_torch else ""
    for _, (row, *baseline_rows) in groupby(results.gemms, lambda row: row.name):
        baselines_us = {baseline.library: baseline.time_us for baseline in baseline_rows}
        floor_us = row.roofline_fraction * row.time_us if row.roofline_fraction else None
        yield make_gap(case, f"linear {row.n}x{row.k}{suffix}", row.time_us, baselines_us, floor_us)


def _measure_fused_gemms(group: Group, case: BenchmarkCase) -> Iterator[SuiteResult]:
    """Time the GEMM of each fused operation without its communication."""
    dtype = DTYPES[case.workload.dtype]
    x = torch.randn(case.num_tokens, case.workload.hidden, dtype=dtype, device=group.device)
    shapes = _get_mlp_shard_shapes(case.workload, FUSED_GEMM_TP_SIZE)
    up_weight, down_weight = (torch.randn(shape.n, shape.k, dtype=dtype, device=group.device) for shape in shapes)
    for gemm in generate_fused_gemms(x, up_weight, down_weight, FUSED_GEMM_TP_SIZE):
        times_us = benchmark_interleaved(group, gemm.calls, repeats=3, rounds=2 * NUM_ROUNDS)
        flops = 2 * case.num_tokens * gemm.weight.numel()
        floor_us = _compute_roofline_us(group, case, flops=flops, memory_bytes=gemm.weight.nbytes)
        baselines_us = {"cuBLAS": times_us["cublas"]}
        yield make_gap(case, f"GEMM of {gemm.operation}", times_us["distgemm"], baselines_us, floor_us)


def _measure_collectives(group: Group, case: BenchmarkCase) -> Iterator[SuiteResult]:
    """Time every collective on the workload's activations, as `bench collectives` does."""
    dtype = DTYPES[case.workload.dtype]
    nbytes = get_effective_token_count(group, case.num_tokens) * case.workload.hidden * dtype.itemsize
    is_short = case.num_tokens <= MAX_SHORT_CALL_TOKENS
    options = TimingOptions(
        dtype=str(dtype).removeprefix("torch."),
        iterations=20 if is_short else 1,
        warmups=1,
        check=True,
        graph_launches=NUM_ROUNDS if case.style == "graphed" else 0,
        with_rms_norm=is_short,
    )
    forces_two_shot = group.mode == "scale" and nbytes > MAX_LL_BYTES * group.size
    with group.using("two_shot" if forces_two_shot else group.path):
        results = time_collectives(group, COLLECTIVES, [nbytes], options)
    for collective, row_group in groupby(results.collectives, lambda row: row.collective):
        rows = list(row_group)
        wrong_count = max(row.wrong or 0 for row in rows)
        if wrong_count and not is_dry_run():
            raise ValueError(f"{collective} of {nbytes} bytes returned {wrong_count} wrong elements")
        baselines_us = {row.library: row.time_us for row in rows}
        time_us = baselines_us.pop("distgemm")
        with_norm_us = baselines_us.pop("distgemm + rms_norm", None)
        floor_us = _compute_roofline_us(
            group,
            case,
            flops=0,
            memory_bytes=nbytes,
            sent_bytes=nbytes * get_bus_factor(collective, group.size),
            measured_link_us=baselines_us.get("copy"),
        )
        yield make_gap(case, collective, time_us, baselines_us, floor_us)
        if with_norm_us:
            yield make_gap(case, "all_reduce_rms_norm", with_norm_us, {}, floor_us)


def _measure_decoder(group: Group, case: BenchmarkCase) -> Iterator[SuiteResult]:
    """Time one pass of full decoder layers, as `run --layers` does."""
    assert case.model.config
    workload = case.workload
    if case.is_backward:
        pass_name = "train"
    elif case.style == "graphed":
        pass_name = "decode"
    else:
        pass_name = "prefill"
    decoder = DecoderConfig(case.model.config, NUM_DECODER_LAYERS, (pass_name,), compiled=case.style == "compiled")
    _require_passed([check_layer(group, workload, decoder)])
    benchmark = DecoderBenchmark(group, workload, decoder)
    (row,) = benchmark.time_passes()

    floor_us = None
    if not workload.experts and not workload.format:
        num_local_params = sum(parameter.numel() for parameter in benchmark.original_model.parameters()) / group.size
        flops_per_param = 6 if case.is_backward else 2
        flops = flops_per_param * num_local_params * case.num_tokens
        weight_bytes = num_local_params * benchmark.dtype.itemsize
        floor_us = _compute_roofline_us(group, case, flops=flops, memory_bytes=weight_bytes)
    baseline = "transformers on one device" if group.size > 1 else "transformers"
    operation = f"{pass_name}, {NUM_DECODER_LAYERS} layers"
    yield make_gap(case, operation, row.time_us, {baseline: row.transformers_us}, floor_us)


def _measure_layer_operations(group: Group, case: BenchmarkCase) -> Iterator[SuiteResult]:
    """Time an MLP or an MoE layer and its fused operations, as `run` does."""
    benchmark = create_layer_benchmark(group, case.workload)
    num_tokens = get_effective_token_count(group, case.num_tokens)
    is_growth = case.style == "growth"
    max_tokens = GROWTH_FACTOR * num_tokens if is_growth else num_tokens
    if case.is_backward:
        _require_passed(benchmark.check_gradients(max_tokens))
    else:
        _require_passed([benchmark.check_output(max_tokens)])
    graphed = case.style in ("graphed", "growth") and benchmark.supports_graphs
    if case.style == "graphed" and not graphed and group.mode != "scale":
        case = case._replace(style="eager")

    operations = benchmark.build_operations(num_tokens)
    scaled_operations = benchmark.build_operations(max_tokens) if is_growth else operations
    for operation, scaled_operation in zip(operations, scaled_operations, strict=True):
        interface = "layer" if operation.name in LAYER_OPERATIONS else "function"
        if interface not in case.interfaces:
            continue
        if is_growth:
            yield _measure_scaling(group, case, graphed, operation, scaled_operation)
        else:
            yield _measure_speed(group, case, graphed, operation)


def _adapt_to_case(case: BenchmarkCase, operation: TimedOperation) -> TimedOperation:
    """Compile the operation and switch to its backward pass, where the case asks for that."""
    if case.style == "compiled":
        operation = operation.compile_calls()
    if case.is_backward:
        operation = operation.build_backward()
    return operation


def _measure_speed(group: Group, case: BenchmarkCase, graphed: bool, forward: TimedOperation) -> SuiteResult:
    """Time an operation against its baselines."""
    workload = case.workload
    is_distributed = group.size > 1
    # GEMM and communication are timed separately only if there is communication and the call is not CPU-bound.
    measures_overlap = is_distributed and case.style == "graphed"
    if measures_overlap:
        operation = _adapt_to_case(case, forward)
    else:
        call_names = ("distgemm", "cublas", "baseline") if is_distributed else ("distgemm", "cublas")
        operation = _adapt_to_case(case, forward.select_calls(call_names))
    repeats = 10 if case.num_tokens <= MAX_SHORT_CALL_TOKENS and group.mode != "scale" else 1
    host_only = case.style == "host"
    times_us = benchmark_interleaved(group, operation.calls, repeats, NUM_ROUNDS, graphed=graphed, host_only=host_only)

    name = forward.name
    baselines_us: dict[str, float]
    if is_distributed:
        baselines_us = {baseline: times_us[baseline] for baseline in ("baseline", "pipeline") if baseline in times_us}
    else:
        torch_label = f"torch {workload.dtype}" if workload.format else "torch"
        baselines_us = {torch_label: times_us["cublas"]}
        if name in SINGLE_RANK_NAMES:
            falls_back_to_torch = case.style == "compiled" and not workload.format
            name = SINGLE_RANK_NAMES[name] + (TORCH_FALLBACK_SUFFIX if falls_back_to_torch else "")

    floor_us = None
    if not host_only:
        floor_us = _compute_roofline_us(
            group,
            case,
            flops=operation.flops,
            memory_bytes=operation.weight_bytes,
            sent_bytes=operation.sent_bytes,
            measured_link_us=times_us.get("wire") if group.mode == "scale" else None,
        )
    gap = make_gap(case, name, times_us["distgemm"], baselines_us, floor_us)
    gap = replace(gap, baseline_us=times_us.get("baseline"))
    if measures_overlap:
        gap = replace(gap, gemm_us=min(times_us["cublas"], times_us["unfused"]), wire_us=times_us["wire"])
    return gap


def _measure_scaling(
    group: Group, case: BenchmarkCase, graphed: bool, base: TimedOperation, scaled: TimedOperation
) -> SuiteResult:
    """Compare the time and peak memory of `base` and `scaled`, which has `GROWTH_FACTOR` times the tokens."""
    calls = {
        name: _adapt_to_case(case, operation.select_calls(("distgemm",))).calls["distgemm"]
        for name, operation in (("base", base), ("scaled", scaled))
    }
    times_us = benchmark_interleaved(group, calls, rounds=3, graphed=graphed)
    base_bytes = measure_peak_bytes(group, calls["base"])
    scaled_bytes = measure_peak_bytes(group, calls["scaled"])
    return replace(
        make_gap(case, base.name, times_us["scaled"], baselines_us={}),
        tokens=GROWTH_FACTOR * case.num_tokens,
        time_growth=times_us["scaled"] / times_us["base"],
        memory_growth=scaled_bytes / base_bytes if scaled_bytes and base_bytes else None,
    )


def _compute_roofline_us(
    group: Group,
    case: BenchmarkCase,
    flops: float,
    memory_bytes: float,
    sent_bytes: float = 0,
    measured_link_us: float | None = None,
) -> float | None:
    """Return the longest of the compute, memory and link times, or None on a CPU or an unknown GPU.

    The rates are the data sheet's, scaled to this rank's fraction of the GPU. `measured_link_us` replaces the link's.
    """
    setting = get_run_environment(group)
    spec = find_gpu_spec(setting.chip)
    if group.device.type != "cuda" or spec is None:
        return None
    workload = case.workload
    sm_fraction = get_target(group.device.index, torch.cuda.current_stream().cuda_stream).sms / spec.sms
    mma_dtype = workload.weight_format if workload.format in ("fp8", "int8") else workload.dtype
    compute_us = flops / (sm_fraction * spec.get_peak_tflops(mma_dtype)) / 1e6
    memory_gbs = spec.memory_gbs / group.size if group.mode == "sliced" else spec.memory_gbs
    memory_us = memory_bytes / memory_gbs / 1e3
    peak_link_us = sent_bytes / setting.peak_gbs / 1e3 if setting.peak_gbs else 0
    return max(compute_us, memory_us, measured_link_us or peak_link_us)


def _require_passed(checks: list[AccuracyResult]) -> None:
    """Raise ValueError for a failed check, except in a dry run, whose outputs are placeholders."""
    for check in checks:
        if not check.passed and not is_dry_run():
            raise ValueError(str(check))
