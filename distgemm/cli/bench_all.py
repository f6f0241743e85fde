"""The command `distgemm bench all`."""

import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from distgemm.bench.results import serialize_results
from distgemm.bench.shapes import parse_tokens
from distgemm.bench.suite.cases import (
    CPU_WORKLOADS,
    DEFAULT_TOKEN_COUNTS,
    DEFAULT_WORLD_SIZES,
    FEATURES,
    INTERFACES,
    PASSES,
    STYLES,
    UNTUNED_WORKLOADS,
    CaseFilter,
    ModelSpec,
    list_cases,
    make_model_spec,
)
from distgemm.bench.suite.runner import BenchmarkSuite
from distgemm.bench.suite.tables import LABEL_HEADINGS, make_result_tables
from distgemm.bench.workload_files import load_workload_and_config
from distgemm.cli.options import Json, Mode, parse_choices
from distgemm.cli.tables import print_setting, print_table
from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.kernels.comm.signal_pad import MAX_RANKS
from distgemm.spawn.modes import MODES, get_unsupported_reason

CPU_TOKEN_COUNTS = (16,)
CPU_WORLD_SIZES = (1, 2)


def bench_all(
    configs: Annotated[
        list[Path] | None, typer.Argument(help="TOML workloads or models' config.json. Default: four untuned models.")
    ] = None,
    budget: Annotated[float, typer.Option(min=1, help="Seconds after which no case starts.")] = 100,
    features: Annotated[str | None, typer.Option(help=f"One or more of {', '.join(FEATURES)}.")] = None,
    interfaces: Annotated[str | None, typer.Option(help=f"One or more of {', '.join(INTERFACES)}.")] = None,
    styles: Annotated[str | None, typer.Option(help=f"One or more of {', '.join(STYLES)}.")] = None,
    passes: Annotated[str | None, typer.Option(help=f"One or more of {', '.join(PASSES)}.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Comma-separated token counts.")] = None,
    ranks: Annotated[str | None, typer.Option(help="Comma-separated world sizes.")] = None,
    mode: Mode = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the cases in order, and run none.")] = False,
    as_json: Json = False,
) -> None:
    """Time every feature through every interface, and compare it with the best baseline and the roofline."""
    if is_launched():
        raise ValueError("bench all starts its own ranks: run it without a launcher")
    if mode is not None:
        _check_mode(mode)
    on_cpus = mode == "cpu" or not torch.cuda.device_count()
    case_filter = CaseFilter(
        models=_load_models(configs, on_cpus),
        features=parse_choices("--features", features, FEATURES),
        interfaces=parse_choices("--interfaces", interfaces, INTERFACES),
        styles=parse_choices("--styles", styles, STYLES),
        passes=parse_choices("--passes", passes, PASSES),
        token_counts=_parse_token_counts(tokens, on_cpus),
        world_sizes=_parse_world_sizes(ranks, on_cpus),
        mode=mode,
    )
    cases = list_cases(case_filter)
    if not cases:
        raise ValueError("no case matches these filters on this machine: relax one, and check with --list")
    if list_only:
        print(*cases, sep="\n")
        return

    suite = BenchmarkSuite(cases, budget)
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C still prints the results so far
        suite.run()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        _print_suite(suite)
    if as_json:
        print(serialize_results(*suite.results))
    if suite.failures:
        raise typer.Exit(1)


def _check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"--mode is {mode!r}: use one of {', '.join(MODES)}")
    unsupported_reason = get_unsupported_reason(mode, 1)
    if unsupported_reason:
        raise ValueError(f"--mode is {mode!r}: {unsupported_reason}")


def _load_models(paths: list[Path] | None, on_cpus: bool) -> list[ModelSpec]:
    if paths:
        return [make_model_spec(*load_workload_and_config(path)) for path in paths]
    default_workloads = CPU_WORKLOADS if on_cpus else UNTUNED_WORKLOADS
    return [make_model_spec(workload) for workload in default_workloads]


def _parse_token_counts(text: str | None, on_cpus: bool) -> Sequence[int]:
    if text is None:
        return CPU_TOKEN_COUNTS if on_cpus else DEFAULT_TOKEN_COUNTS
    return sorted(set(parse_tokens(text)))


def _parse_world_sizes(text: str | None, on_cpus: bool) -> Sequence[int]:
    if text is None:
        return CPU_WORLD_SIZES if on_cpus else DEFAULT_WORLD_SIZES
    choices = [str(world_size) for world_size in range(1, MAX_RANKS + 1)]
    return [int(choice) for choice in parse_choices("--ranks", text, choices)]


def _print_suite(suite: BenchmarkSuite) -> None:
    """Print the tables, the run environments, and the cases that failed or did not run."""
    for table in make_result_tables(suite.results):
        print(table.title)
        print_table(table.headings, table.rows, num_label_columns=len(LABEL_HEADINGS))
    for results in suite.results:
        print_setting(results.setting)
        if results.setting.mode == "shared":
            print("That mode times only CPU launch overhead. NCCL uses sockets there, which may cost more than NVLink.")
    for case, error in suite.failures:
        print(f"FAILED: {case}: {error}")
    pending_counts = Counter(case.feature for case in suite.pending)
    if pending_counts:
        summary = ", ".join(f"{count} cases of {feature}" for feature, count in pending_counts.items())
        print(f"Not run: {summary}. Raise --budget.")
