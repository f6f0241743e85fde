"""This module times a problem's candidate configurations on this GPU, and saves the fastest one that is exact."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.bench.gemm import benchmark_cold_l2, make_random_operands, require_gpu_target
from distgemm.bench.shapes import WeightShape
from distgemm.cases.operands import fill_with_integers, make_l2_rotation, use_format_precision
from distgemm.comm.group import Group
from distgemm.file_io import expand_path, lock_directory, write_atomically
from distgemm.formats import TensorOrQuantized, to_dense
from distgemm.gemm.builder import get_current_options, make_problem
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics import tuning_table
from distgemm.gemm.heuristics.select import estimate_us
from distgemm.gemm.heuristics.tiles import get_candidates
from distgemm.gemm.linear import build_linear
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import Target

MAX_CANDIDATES = 12
MIN_SPEEDUP = 1.01  # over the heuristics' selection, so that timing noise does not replace it


class TuningResult(NamedTuple):
    """This is the outcome for one problem. The field names are the keys of `distgemm tune --json`."""

    key: str  # in the tuning table
    plan: GemmConfig
    time_us: float
    untuned_us: float


@torch.no_grad()
def tune_shapes(group: Group, shapes: Sequence[WeightShape], tokens: Sequence[int], format: str) -> list[TuningResult]:
    """Tune each weight shape for each token count, and update the tuning table.

    The table is saved after each problem, so an interrupted run keeps what it has measured.

    Raises:
        ValueError: the existing table is invalid, or the heuristics' own selection computes a wrong output.
    """
    table_path = tuning_table.get_table_path()
    tuning_table.read_table(table_path)  # an invalid table fails now, before anything is measured
    results = []
    for shape, m in product(shapes, tokens):
        print(f"{shape.name}: {m}x{shape.n}x{shape.k}", file=sys.stderr, flush=True)
        with use_format_precision(format):
            x, weight = make_random_operands(group, format, m, shape)
            result = _tune_problem(group, x, weight)
        results.append(result)
        with lock_directory(expand_path(table_path).parent):  # another process may be tuning other shapes
            table = tuning_table.read_table(table_path)
            table[result.key] = result.plan
            write_atomically(table_path, tuning_table.serialize_table(table))
    return results


def rank_candidates(problem: GemmProblem, target: Target) -> list[GemmConfig]:
    """Return the problem's candidates in ascending order of estimated time."""
    return sorted(get_candidates(problem, target), key=lambda config: estimate_us(config, problem, target))


def time_exact_configs(
    group: Group, x: TensorOrQuantized, weight: TensorOrQuantized, configs: Sequence[GemmConfig]
) -> dict[GemmConfig, float]:
    """Return the microseconds that x by `weight` takes with each of `configs` that is exact on small integers."""
    options = get_current_options(x.dtype)

    def run_gemm(config: GemmConfig, x: TensorOrQuantized, weight: TensorOrQuantized) -> Tensor:
        return run_builder(build_linear, group.device, x, weight, None, options._replace(config=config))[0]

    integer_x = fill_with_integers(x)
    integer_weight = fill_with_integers(weight)
    expected = (to_dense(integer_x) @ to_dense(integer_weight).T).to(x.dtype)
    exact_configs = [config for config in configs if run_gemm(config, integer_x, integer_weight).equal(expected)]
    if not exact_configs:
        return {}
    # Each value binds one copy of the weight, and returns the call to time.
    call_factories = {repr(config): partial(partial, run_gemm, config, x) for config in exact_configs}
    times_us = benchmark_cold_l2(group, call_factories, x, make_l2_rotation(weight))
    return {config: times_us[repr(config)] for config in exact_configs}


def _tune_problem(group: Group, x: TensorOrQuantized, weight: TensorOrQuantized) -> TuningResult:
    target = require_gpu_target(group)
    problem = make_problem(target, x, weight, get_current_options(x.dtype))
    candidates = rank_candidates(problem, target)[:MAX_CANDIDATES]
    default_config = candidates[0]
    times_us = time_exact_configs(group, x, weight, candidates)
    if default_config not in times_us:
        raise ValueError(
            f"tune: the default configuration ({default_config}) computes a wrong output for {problem}; "
            "please report this"
        )
    best_config = min(times_us, key=times_us.__getitem__)
    if times_us[best_config] * MIN_SPEEDUP >= times_us[default_config]:
        best_config = default_config
    return TuningResult(
        key=tuning_table.make_table_key(problem, target),
        plan=best_config,
        time_us=times_us[best_config],
        untuned_us=times_us[default_config],
    )
