"""This module implements `distgemm doctor`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from distgemm.cli.options import Ranks
from distgemm.cli.tables import print_table
from distgemm.comm.bootstrap.launchers import LaunchEnv, read_launch_env
from distgemm.doctor.report import CheckResult, DoctorReport
from distgemm.doctor.runner import MACHINE_SECTION, STARTUP_CHECK, DoctorOptions, DoctorRunner
from distgemm.spawn.modes import REAL_MODES

MODE_NAMES = ", ".join(REAL_MODES)
TEXT_COLUMNS = ("check", "result", "ran on", "baseline")
NUMERIC_COLUMNS = ("time µs", "baseline µs", "speedup")


def doctor(
    ranks: Ranks = None,
    mode: Annotated[str | None, typer.Option(help=f"One of {MODE_NAMES}. The default depends on the GPUs.")] = None,
    only: Annotated[str, typer.Option(help="Run only the operation checks whose name contains this text.")] = "",
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds for each check.")] = 120,
    output: Annotated[Path, typer.Option("-o", "--output", help="The report's path.")] = Path("distgemm-doctor.json"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the report's JSON.")] = False,
) -> None:
    """Check this machine, run every algorithm and format on it, and write a file for a bug report."""
    if mode not in (None, *REAL_MODES):
        raise ValueError(f"--mode is {mode!r}: use one of {MODE_NAMES}")
    try:
        launch_env = read_launch_env()
    except RuntimeError:  # the launcher check reports it
        launch_env = LaunchEnv()
    options = DoctorOptions(ranks=ranks, mode=mode, only=only, timeout=timeout)
    if launch_env.rank != 0:
        # This process must exit with 0, or the launcher would kill rank 0 before it has printed the results.
        DoctorRunner(launch_env, options, DoctorReport(None), show_progress=lambda _: None).run()
        return

    report = DoctorReport(output)
    DoctorRunner(launch_env, options, report, show_progress=_show_progress).run()
    _show_progress("")
    if as_json:
        print(report.to_json())
    else:
        _print_report(report)
    if not report.passed:
        raise typer.Exit(1)


def _show_progress(message: str) -> None:
    """Write `message` to stderr. On a terminal it replaces the previous message."""
    if sys.stderr.isatty():
        print(f"\r\033[K{message}", end="", file=sys.stderr, flush=True)
    elif message:
        print(message, file=sys.stderr, flush=True)


def _print_report(report: DoctorReport) -> None:
    """Print each section, then the advice for each failure and warning, then the totals."""
    for section, results in report.sections.items():
        print(section.capitalize())
        operation_results = {}
        for name, result in results.items():
            if section == MACHINE_SECTION or name == STARTUP_CHECK:
                print(f"  {result.status:8}{name}: {result.detail}")
            else:
                operation_results[name] = result
        _print_operation_results(operation_results)

    for section, results in report.sections.items():
        for name, result in results.items():
            if result.advice:
                print(f"{result.status.upper()} {name} ({section}): {result.detail}\n  {result.advice}")

    verdict = "Passed" if report.passed else "FAILED"
    totals = ", ".join(f"{count} {status}" for status, count in report.status_counts.items())
    print(f"{verdict}: {totals}. For a bug report, attach {report.path}.")


def _print_operation_results(results: dict[str, CheckResult]) -> None:
    """Print a table of the checks that ran, after one line for each reason that others did not."""
    omitted_counts: Counter[tuple[str, str]] = Counter()
    rows = []
    for name, result in results.items():
        if result.status in ("skipped", "not run"):
            omitted_counts[result.status, result.detail] += 1
        else:
            rows.append(_format_row(name, result))
    for (status, reason), count in omitted_counts.items():
        print(f"  {status:8}{count} of the checks: {reason}")
    for source in {result.timing.source for result in results.values() if result.timing}:
        print(f"  Times were {source}.")
    if rows:
        print_table(TEXT_COLUMNS + NUMERIC_COLUMNS, rows, len(TEXT_COLUMNS))
    else:
        print()


def _format_row(name: str, result: CheckResult) -> list[str]:
    row = [name, result.status, result.ran_on]
    timing = result.timing
    if timing is None:
        return row
    if timing.baseline is None or timing.baseline_us is None:
        return [*row, "", f"{timing.time_us:.1f}"]
    speedup = timing.baseline_us / timing.time_us
    return [*row, timing.baseline, f"{timing.time_us:.1f}", f"{timing.baseline_us:.1f}", f"{speedup:.2f}×"]
