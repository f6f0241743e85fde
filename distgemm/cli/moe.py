"""The command `distgemm bench moe`."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from distgemm.bench.moe import BASELINE_NAMES, time_moes
from distgemm.bench.results import Results, serialize_results
from distgemm.bench.shapes import parse_tokens
from distgemm.bench.workload import Workload
from distgemm.bench.workload_files import load_workload
from distgemm.cli.options import DEFAULT_TOKENS, Eager, Json, Tokens, parse_choices
from distgemm.cli.ranks import run_on_ranks
from distgemm.cli.tables import print_setting, print_table

DEFAULT_WORKLOAD = Workload("qwen3-30b-a3b", hidden=2048, intermediate=768, experts=128, top_k=8)
HEADINGS = ("model", "format", "routing", "passes", "speedup", "tokens", "time µs", "TFLOP/s", "weights GB/s")


def moe(
    configs: Annotated[
        list[Path] | None, typer.Argument(help="TOML workloads or models' config.json. Default: Qwen3-30B-A3B.")
    ] = None,
    tokens: Tokens = DEFAULT_TOKENS,
    experts: Annotated[int | None, typer.Option(help="Override the expert count, to time one rank's experts.")] = None,
    format: Annotated[str | None, typer.Option(help="Override the weight format.")] = None,
    peers: Annotated[str, typer.Option(help=f"Comma-separated baselines, from {', '.join(BASELINE_NAMES)}.")] = "torch",
    backward: Annotated[bool, typer.Option("--backward", help="Time the backward pass too.")] = False,
    eager: Eager = False,
    as_json: Json = False,
) -> None:
    """Time dg.moe on one GPU against its baselines, with uniform and with skewed routing."""
    workloads = [load_workload(config) for config in configs] if configs else [DEFAULT_WORKLOAD]
    for workload in workloads:
        if not workload.experts:
            raise ValueError(f"{workload.name} has no experts: use `distgemm bench gemm`, or add experts and top_k")
    baselines = parse_choices("--peers", peers, BASELINE_NAMES) if peers else []
    token_counts = tuple(parse_tokens(tokens))
    workloads = [
        replace(
            workload,
            tokens=token_counts,
            experts=workload.experts if experts is None else experts,
            format=format or workload.format,
        )
        for workload in workloads
    ]
    graphed = not eager
    results = run_on_ranks(lambda group: time_moes(group, workloads, baselines, backward, graphed), 1, "gpus")
    if as_json:
        print(serialize_results(results))
    else:
        _print_results(results)


def _print_results(results: Results) -> None:
    table_rows = []
    for _, (row, *baseline_rows) in groupby(results.moes, lambda row: (row.name, row.format, row.tokens, row.routing)):
        speedups = [f"{baseline.time_us / row.time_us:.2f}× {baseline.library}" for baseline in baseline_rows]
        labels = (row.name, row.format, row.routing, row.passes, ", ".join(speedups))
        figures = (str(row.tokens), f"{row.time_us:.1f}", f"{row.tflops:.3g}", f"{row.weight_gbs:.0f}")
        table_rows.append(labels + figures)
    print_setting(results.setting)
    print_table(HEADINGS, table_rows, num_label_columns=5)
