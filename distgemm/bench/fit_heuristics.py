"""This command fits the constants of the GEMM cost models to times measured on a GPU.

    python -m distgemm.bench.fit_heuristics measure samples.jsonl    # needs a GPU
    python -m distgemm.bench.fit_heuristics fit samples.jsonl

`measure` times candidate configurations, appends the samples to the file, and then fits. `fit` prints each cost model's
record of constants, to paste into `distgemm/gemm/heuristics/`, with its errors before and after the fit.
"""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch
import typer

from distgemm.bench.gemm import make_random_operands, require_gpu_target
from distgemm.bench.shapes import WeightShape, parse_sizes, parse_tokens
from distgemm.bench.tune import rank_candidates, time_exact_configs
from distgemm.cases.operands import get_format_preset, use_format_precision
from distgemm.comm.group import Group
from distgemm.file_io import expand_path, read_bytes, wrap_parse_errors
from distgemm.gemm.backends.registry import get_problem_backend
from distgemm.gemm.builder import get_current_options, make_problem
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.runtime.target import Target
from distgemm.spawn.run import run_ranks

DEFAULT_SHAPES = "7168x8192,8192x3584,1280x8192,576x7168"
DEFAULT_TOKENS = "1,16,32,64,200,512,2048,8192"
# On Hopper, tf32 samples the generic cost model, int4 and mxfp4 the mixed-input one, and the others the dense one.
DEFAULT_FORMATS = "bf16,fp8,fp8_block,tf32,int4,mxfp4"
MEASURE_TIMEOUT_S = 4 * 3600.0

HOLDOUT_INTERVAL = 4  # every fourth problem is left out of the fit, to evaluate it
NOISE_SCALE = 0.05  # a relative error above this has a linear cost, so outliers have little influence
PRIOR_WEIGHT = 0.01  # keeps a constant that the samples barely determine near its shipped value
DIFFERENCE_STEP = 1e-2  # for the Jacobian, in the logarithm of a constant
MAX_LOG_STEP = 0.5


@dataclass(frozen=True)
class TimingSample:
    """A sample is the measured time of one configuration on one problem. It is one line of the samples file."""

    target: Target
    problem: GemmProblem
    config: GemmConfig
    time_us: Annotated[float, msgspec.Meta(gt=0)]


class ModelErrors(NamedTuple):
    """These are the errors of a cost model on a set of samples, as fractions."""

    median_error: float  # of the estimated times
    mean_regret: float  # the time that each problem loses by using the configuration with the shortest estimate

    def __str__(self) -> str:
        return f"median error {self.median_error:.1%}, mean regret {self.mean_regret:.1%}"


@torch.no_grad()
def measure_samples(
    group: Group,
    path: Path,
    shapes: Sequence[WeightShape],
    tokens: Sequence[int],
    formats: Sequence[str],
    max_configs: int,
) -> None:
    """Time up to `max_configs` candidates of every problem, and append the samples to `path` after each problem."""
    target = require_gpu_target(group)
    for format, shape, m in product(formats, shapes, tokens):
        print(f"{format}: {m}x{shape.n}x{shape.k}", file=sys.stderr, flush=True)
        with use_format_precision(format):
            x, weight = make_random_operands(group, format, m, shape)
            problem = make_problem(target, x, weight, get_current_options(x.dtype))
            configs = subsample_candidates(rank_candidates(problem, target), max_configs)
            times_us = time_exact_configs(group, x, weight, configs)
        for config in configs:
            if config not in times_us:
                print(f"  skipped {config}: its output is wrong", file=sys.stderr, flush=True)
        samples = [
            TimingSample(target=target, problem=problem, config=config, time_us=time_us)
            for config, time_us in times_us.items()
        ]
        append_samples(path, samples)


def subsample_candidates(ranked_configs: list[GemmConfig], max_configs: int) -> list[GemmConfig]:
    """Return the best-ranked configurations, which decide the selection, and as many spread evenly over the rest."""
    num_best = max_configs // 2
    remaining = ranked_configs[num_best:]
    stride = max(math.ceil(len(remaining) / (max_configs - num_best)), 1)
    return ranked_configs[:num_best] + remaining[::stride]


def append_samples(path: Path, samples: Sequence[TimingSample]) -> None:
    """Append `samples` to the file at `path`, as JSON lines."""
    with path.open("ab") as stream:
        stream.write(msgspec.json.Encoder().encode_lines(samples))


def read_samples(path: Path) -> list[TimingSample]:
    """Return the samples in the file at `path`.

    Raises:
        ValueError: the file is not a samples file.
    """
    with wrap_parse_errors(f"{path} is not a samples file", "Create it with the `measure` command"):
        try:
            return msgspec.json.Decoder(TimingSample).decode_lines(read_bytes(path))
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from error


def group_by_cost_model(samples: Iterable[TimingSample]) -> dict[CostModel, list[TimingSample]]:
    """Return the samples that each shipped cost model estimates."""
    groups = defaultdict(list)
    for sample in samples:
        backend = get_problem_backend(sample.problem, sample.target)
        groups[backend.get_cost_model(sample.config, sample.problem, sample.target)].append(sample)
    return groups


def _group_by_problem(samples: Iterable[TimingSample]) -> list[list[TimingSample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.target, sample.problem].append(sample)
    return list(groups.values())


def _estimate_us(model: CostModel, sample: TimingSample) -> float:
    return model.formula(sample.config, sample.problem, sample.target, model.params)


def compute_errors(model: CostModel, samples: Sequence[TimingSample]) -> ModelErrors:
    """Return the errors of `model` on `samples`, which must not be empty."""
    relative_errors = [abs(_estimate_us(model, sample) / sample.time_us - 1) for sample in samples]
    regrets = []
    for problem_samples in _group_by_problem(samples):
        selected = min(problem_samples, key=partial(_estimate_us, model))
        best_us = min(sample.time_us for sample in problem_samples)
        regrets.append(selected.time_us / best_us - 1)
    return ModelErrors(median_error=statistics.median(relative_errors), mean_regret=statistics.mean(regrets))


def _flatten_params(params: Any) -> list[float]:
    """Return the constants of a nested named tuple, in field order."""
    if not isinstance(params, tuple):
        return [params]
    return [constant for field in params for constant in _flatten_params(field)]


def _unflatten_params(template: Any, constants: Iterator[float]) -> Any:
    """Return a nested named tuple with the structure of `template` and the next values of `constants`."""
    if not isinstance(template, tuple):
        return next(constants)
    return type(template)(*[_unflatten_params(field, constants) for field in template])


def fit_cost_model(model: CostModel, samples: Sequence[TimingSample], max_iterations: int = 30) -> CostModel:
    """Return `model` with constants that are fitted to `samples`, rounded to four significant digits.

    The method is Levenberg-Marquardt on the logarithms of the constants and of the times, with a pseudo-Huber loss. It
    starts from the model's constants. One that is 0, or that no sample depends on, does not change.
    """
    initial_constants = np.array(_flatten_params(model.params), dtype=float)
    identity = np.eye(len(initial_constants))

    def replace_constants(constants: Iterable[float]) -> CostModel:
        return model._replace(params=_unflatten_params(model.params, iter(constants)))

    def compute_residuals(log_factors: np.ndarray) -> np.ndarray:
        trial_model = replace_constants((initial_constants * np.exp(log_factors)).tolist())
        try:
            return np.array([math.log(_estimate_us(trial_model, sample) / sample.time_us) for sample in samples])
        except (ArithmeticError, TypeError, ValueError):  # a time overflowed, or became negative or complex
            return np.full(len(samples), np.inf)

    def compute_loss(log_factors: np.ndarray, residuals: np.ndarray) -> float:
        data_loss = NOISE_SCALE**2 * (np.hypot(1, residuals / NOISE_SCALE) - 1).sum()
        return float(data_loss + PRIOR_WEIGHT / 2 * log_factors @ log_factors)

    log_factors = np.zeros(len(initial_constants))
    residuals = compute_residuals(log_factors)
    damping = 0.1
    for _ in range(max_iterations):
        differences = np.array([compute_residuals(log_factors + DIFFERENCE_STEP * axis) for axis in identity])
        jacobian = np.nan_to_num((differences - residuals) / DIFFERENCE_STEP, posinf=0)  # [constants, samples]
        weighted_jacobian = jacobian / np.hypot(1, residuals / NOISE_SCALE)
        hessian = weighted_jacobian @ jacobian.T + (PRIOR_WEIGHT + damping) * identity
        gradient = weighted_jacobian @ residuals + PRIOR_WEIGHT * log_factors
        step = np.clip(np.linalg.solve(hessian, gradient), -MAX_LOG_STEP, MAX_LOG_STEP)
        trial_factors = log_factors - step
        trial_residuals = compute_residuals(trial_factors)
        if compute_loss(trial_factors, trial_residuals) < compute_loss(log_factors, residuals):
            log_factors = trial_factors
            residuals = trial_residuals
            damping /= 3
        else:
            damping *= 10
    return replace_constants(float(f"{constant:.4g}") for constant in initial_constants * np.exp(log_factors))


def print_fit(samples: Sequence[TimingSample], max_iterations: int = 30) -> None:
    """Fit every cost model that has samples, and print its constants and its errors before and after."""
    for model, model_samples in group_by_cost_model(samples).items():
        training_samples: list[TimingSample] = []
        held_out_samples: list[TimingSample] = []
        for number, problem_samples in enumerate(_group_by_problem(model_samples), start=1):
            is_held_out = number % HOLDOUT_INTERVAL == 0
            (held_out_samples if is_held_out else training_samples).extend(problem_samples)
        fitted_model = fit_cost_model(model, training_samples, max_iterations)
        architectures = sorted({f"sm_{sample.target.arch}" for sample in model_samples})
        print(f"# {model.formula.__module__}, on {', '.join(architectures)}")
        for title, subset in (("fitted", training_samples), ("held-out", held_out_samples)):
            if subset:
                print(f"# {len(subset)} {title} samples, before: {compute_errors(model, subset)}")
                print(f"# {len(subset)} {title} samples, after: {compute_errors(fitted_model, subset)}")
        print(f"{fitted_model.params!r}\n")


app = typer.Typer(help="Fit the constants of the GEMM cost models.", add_completion=False)
SamplesPath = Annotated[Path, typer.Argument(help="The file of timing samples, as JSON lines.")]


@app.command("measure")
def run_measure_command(
    path: SamplesPath,
    shapes: Annotated[str, typer.Option(help="Weight shapes as NxK, separated by commas.")] = DEFAULT_SHAPES,
    tokens: Annotated[str, typer.Option(help="Values of M, separated by commas.")] = DEFAULT_TOKENS,
    formats: Annotated[str, typer.Option(help="Formats, separated by commas.")] = DEFAULT_FORMATS,
    max_configs: Annotated[int, typer.Option(min=2, help="The most candidates to time for one problem.")] = 16,
) -> None:
    """Time candidate configurations on one GPU, append the samples to PATH, and fit."""
    path = expand_path(path).absolute()
    weight_shapes = [WeightShape(text, *parse_sizes(text, "NxK")) for text in shapes.split(",")]
    format_names = formats.split(",")
    for name in format_names:
        get_format_preset(name)  # an unknown format fails now, before anything is measured
    measure = partial(
        measure_samples,
        path=path,
        shapes=weight_shapes,
        tokens=parse_tokens(tokens),
        formats=format_names,
        max_configs=max_configs,
    )
    run_ranks(measure, 1, mode="gpus", timeout=MEASURE_TIMEOUT_S)
    run_fit_command(path)


@app.command("fit")
def run_fit_command(path: SamplesPath) -> None:
    """Fit the cost models to the samples in PATH. This needs no GPU."""
    samples = read_samples(path)
    if not samples:
        raise ValueError(f"{path} has no samples: create it with the `measure` command")
    print_fit(samples)


if __name__ == "__main__":
    # Use the importable module, so that the rank's process can unpickle its functions by name.

    app()
