"""This module times `linear` on one GPU against other libraries' GEMMs."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle

import torch

from distgemm.bench.baselines import GemmBaseline, get_gemm_baselines
from distgemm.bench.results import GemmTime, Results
from distgemm.bench.shapes import WeightShape
from distgemm.bench.timing import Call, benchmark_interleaved, get_run_environment
from distgemm.cases.linear import measure_linear_error
from distgemm.cases.operands import get_format_preset, make_l2_rotation, make_operands, use_format_precision
from distgemm.cases.tolerances import FP32_GEMM_RTOL, LOW_PRECISION_GEMM_RTOL
from distgemm.comm.group import Group
from distgemm.formats import QuantizedTensor, TensorOrQuantized, to_dense
from distgemm.gemm.builder import GemmBuilder, get_current_options
from distgemm.gemm.linear import uses_kernel
from distgemm.hardware import GpuSpec, find_gpu_spec
from distgemm.ops.linear import linear
from distgemm.runtime.dry_run import is_dry_run
from distgemm.runtime.target import Target, get_target, supports_kernels

TIMING_ROUNDS = 7
MAX_MULTIPLY_ADDS_PER_ROUND = 1e12  # a long GEMM needs few copies of its weight


def require_gpu_target(group: Group) -> Target:
    """Return the compilation target of the group's GPU. Raises ValueError if the device cannot run the kernels."""
    if group.device.type != "cuda" or not supports_kernels(group.device):
        raise ValueError(
            f"this command needs an Ampere or later GPU: on device={group.device} distgemm falls back to torch"
        )
    return get_target(group.device.index)


def make_random_operands(
    group: Group, format: str, m: int, shape: WeightShape
) -> tuple[TensorOrQuantized, TensorOrQuantized]:
    """Return random operands `x` [m, k] and `weight` [n, k] in the preset `format`."""
    x = torch.randn(m, shape.k, device=group.device)
    weight = torch.randn(shape.n, shape.k, device=group.device)
    return make_operands(format, x, weight, require_gpu_target(group).arch)


def benchmark_cold_l2(
    group: Group,
    implementations: Mapping[str, GemmBaseline],
    x: TensorOrQuantized,
    weights: Sequence[TensorOrQuantized],
    graphed: bool = True,
) -> dict[str, float]:
    """Return each implementation's time in microseconds. Calls rotate over the copies in `weights`, to miss in L2."""
    multiply_adds = x.shape[0] * weights[0].numel()
    copy_count = max(int(MAX_MULTIPLY_ADDS_PER_ROUND / multiply_adds), 2)
    weights = weights[:copy_count]
    calls: dict[str, Call] = {}
    for name, prepare_call in implementations.items():
        prepared_calls = [prepare_call(weight) for weight in weights]
        calls[name] = partial(_call_next, cycle(prepared_calls))
    return benchmark_interleaved(group, calls, repeats=len(weights), rounds=TIMING_ROUNDS, graphed=graphed)


@torch.no_grad()
def time_gemms(
    group: Group, shapes: Sequence[WeightShape], tokens: Sequence[int], format: str, graphed: bool
) -> Results:
    """Check and time each of `shapes` at each M in `tokens`. Raises ValueError if a result is wrong."""
    setting = get_run_environment(group)
    gpu_spec = find_gpu_spec(setting.chip)
    rows = []
    for shape in shapes:
        _, weight = make_random_operands(group, format, 1, shape)
        weights = make_l2_rotation(_restore_activation_format(weight, format))
        for m in tokens:
            print(f"{shape.name}: {m}x{shape.n}x{shape.k}", file=sys.stderr, flush=True)
            x, _ = make_random_operands(group, format, m, shape._replace(n=1))
            rows += _time_gemm(group, gpu_spec, shape, format, x, weights, graphed)
    return Results(setting, gemms=rows)


def _call_next(calls: Iterator[Call]) -> object:
    return next(calls)()


def _time_gemm(
    group: Group,
    gpu_spec: GpuSpec | None,
    shape: WeightShape,
    format: str,
    x: TensorOrQuantized,
    weights: list[TensorOrQuantized],
    graphed: bool,
) -> list[GemmTime]:
    """Return a row for distgemm, followed by one for each baseline."""
    weight = weights[0]
    _check_accuracy(x, weight, format)
    with use_format_precision(format):
        builder = GemmBuilder(require_gpu_target(group), x, weight, None, get_current_options(x.dtype))
        config_text = str(builder.config) if uses_kernel(x, weight) else "torch's kernel"
        problem = builder.problem
        if problem.weight_encoding:
            # Mixed-input baselines take 16-bit activations, so distgemm's time must include quantizing them.
            x = to_dense(x, x.dtype)
        implementations: dict[str, GemmBaseline] = {"distgemm": lambda weight_copy: partial(linear, x, weight_copy)}
        implementations |= get_gemm_baselines(x, weight)
        times_us = benchmark_cold_l2(group, implementations, x, weights, graphed)

    operand_bytes = int((problem.m * problem.itemsize + problem.n * problem.weight_itemsize) * problem.k)
    output_bytes = problem.m * problem.n * x.dtype.itemsize
    return [
        GemmTime(
            name=shape.name,
            format=format,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            library=library,
            time_us=time_us,
            bytes=operand_bytes + output_bytes,
            peak_tflops=gpu_spec.get_peak_tflops(problem.mma_kind) if gpu_spec else None,
            peak_gbs=gpu_spec.memory_gbs if gpu_spec else None,
            plan=config_text if library == "distgemm" else "",
        )
        for library, time_us in times_us.items()
    ]


def _restore_activation_format(weight: TensorOrQuantized, format: str) -> TensorOrQuantized:
    """Give `weight` its preset's activation format again, which `make_operands` may clear when it quantizes `x`."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    return weight.with_activations(get_format_preset(format).quantize_options.get("activations", "auto"))


def _check_accuracy(x: TensorOrQuantized, weight: TensorOrQuantized, format: str) -> None:
    error = measure_linear_error(x, weight, format)
    tolerance = FP32_GEMM_RTOL if format == "fp32" else LOW_PRECISION_GEMM_RTOL
    if not (error < tolerance or is_dry_run()):
        raise ValueError(
            f"linear: x.shape={list(x.shape)}, weight.shape={list(weight.shape)}, format={format} has a relative "
            f"error of {error:.2g}; expected less than {tolerance:g}"
        )
