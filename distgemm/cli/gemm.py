"""The commands `distgemm bench gemm` and `distgemm tune`, which time the same GEMMs on one GPU."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from distgemm.bench.gemm import time_gemms
from distgemm.bench.results import Results, serialize_results
from distgemm.bench.shapes import WeightShape, load_shard_shapes, parse_sizes, parse_tokens
from distgemm.bench.tune import tune_shapes
from distgemm.cases.operands import get_format_preset
from distgemm.cli.options import DEFAULT_TOKENS, Eager, FormatName, Json, Tokens
from distgemm.cli.ranks import run_on_ranks
from distgemm.cli.tables import print_setting, print_table
from distgemm.gemm.heuristics.tuning_table import get_table_path

DEFAULT_SHAPES = ("7168x8192", "8192x3584")
MIN_LARGE_M = 256  # the summary has one line for GEMMs below this M, and one for the rest
HEADINGS = ("weight", "shape", "config", "speedup", "time µs", "TFLOP/s", "GB/s", "roofline")

Result = TypeVar("Result")
Shapes = Annotated[
    list[str] | None, typer.Argument(help="Weight shapes, as NxK. Default: Llama-3.1-70B's MLP on 8 ranks.")
]
Models = Annotated[Path | None, typer.Option(help="A CSV file of models, whose weight shards are added to the shapes.")]
TpSize = Annotated[int, typer.Option("--tp", min=1, help="The tensor-parallel size for --models.")]


def gemm(
    shapes: Shapes = None,
    models: Models = None,
    tp_size: TpSize = 8,
    tokens: Tokens = DEFAULT_TOKENS,
    format: FormatName = "bf16",
    eager: Eager = False,
    as_json: Json = False,
) -> None:
    """Time dg.linear on one GPU against torch and the other installed baselines."""
    weight_shapes = _collect_shapes(shapes, models, tp_size)
    results = _run_on_one_gpu(partial(time_gemms, graphed=not eager), weight_shapes, tokens, format)
    if as_json:
        print(serialize_results(results))
    else:
        _print_results(results)


def tune(
    shapes: Shapes = None,
    models: Models = None,
    tp_size: TpSize = 8,
    tokens: Tokens = DEFAULT_TOKENS,
    format: FormatName = "bf16",
    as_json: Json = False,
) -> None:
    """Time the candidate GEMM configs on this GPU, and save the fastest for later processes."""
    weight_shapes = _collect_shapes(shapes, models, tp_size)
    results = _run_on_one_gpu(tune_shapes, weight_shapes, tokens, format)
    if as_json:
        entries = [result._asdict() | {"plan": str(result.plan)} for result in results]
        print(json.dumps(entries, indent=2))
        return
    rows = [(result.key, str(result.plan), f"{result.time_us:.1f}", f"{result.untuned_us:.1f}") for result in results]
    print_table(("problem", "config", "time µs", "untuned µs"), rows, num_label_columns=2)
    print(f"Measured on one GPU, and saved in {get_table_path()}.")


def _collect_shapes(shape_texts: list[str] | None, models_file: Path | None, tp_size: int) -> list[WeightShape]:
    if not shape_texts and not models_file:
        shape_texts = list(DEFAULT_SHAPES)
    shapes = []
    for text in shape_texts or ():
        n, k = parse_sizes(text, "NxK")
        shapes.append(WeightShape(name=text, n=n, k=k))
    if models_file:
        shapes += load_shard_shapes(models_file, tp_size)
    return shapes


def _run_on_one_gpu(benchmark: Callable[..., Result], shapes: list[WeightShape], tokens: str, format: str) -> Result:
    token_counts = parse_tokens(tokens)
    get_format_preset(format)  # rejects an unknown format before a rank starts
    return run_on_ranks(lambda group: benchmark(group, shapes, token_counts, format), 1, "gpus")


def _print_results(results: Results) -> None:
    """Print a row for each GEMM, and the geometric mean of the speedups over each baseline."""
    table_rows = []
    speedups: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for _, (row, *baseline_rows) in groupby(results.gemms, lambda row: (row.name, row.m, row.n, row.k)):
        speedup_texts = []
        for baseline in baseline_rows:
            speedup = baseline.time_us / row.time_us
            speedups[baseline.library, row.m >= MIN_LARGE_M].append(speedup)
            speedup_texts.append(f"{speedup:.2f}× {baseline.library}")
        cells = (
            row.name,
            f"{row.m}x{row.n}x{row.k}",
            row.plan,
            ", ".join(speedup_texts),
            f"{row.time_us:.1f}",
            f"{row.tflops:.3g}",
            f"{row.bytes / row.time_us / 1e3:.0f}",
            f"{row.roofline_fraction:.0%} of {row.bound}" if row.roofline_fraction else "-",
        )
        table_rows.append(cells)
    print_setting(results.setting)
    print_table(HEADINGS, table_rows, num_label_columns=4)
    for (library, is_large_m), values in sorted(speedups.items()):
        token_range = f"{MIN_LARGE_M} tokens and up" if is_large_m else f"under {MIN_LARGE_M} tokens"
        mean = statistics.geometric_mean(values)
        print(f"{token_range}: {mean:.2f}× {library} (geometric mean; worst {min(values):.2f}×)")
