"""Format the results of `bench all` as tables, worst row first, for the terminal and the HTML report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from distgemm.bench.results import Results, RunEnvironment, SuiteResult
from distgemm.hardware import find_gpu_spec

LABEL_HEADINGS = ("feature", "model", "format", "operation", "interface", "style", "pass", "measured on")
MAX_ROOFLINE_ROWS = 15
ONE_GPU_MODE_LABELS = {
    "sliced": "slices of one GPU",
    "shared": "processes on one GPU",
    "scale": "ranks, link simulation",
}

Columns = dict[str, Callable[[SuiteResult], str]]  # each heading, and the function that formats its cell
SPEEDUP_COLUMNS: Columns = {
    "best baseline": lambda gap: gap.peer,
    "speedup": lambda gap: _format_optional(gap.speed, ".2f"),
}
ROOFLINE_COLUMNS: Columns = {"of roofline": lambda gap: _format_optional(gap.roofline_fraction, ".0%")}
OVERLAP_COLUMNS: Columns = {
    "gemm µs": lambda gap: _format_optional(gap.gemm_us, ",.1f"),
    "comm µs": lambda gap: _format_optional(gap.wire_us, ",.1f"),
    "hidden": lambda gap: _format_optional(gap.hidden, ".0%"),
    "× comm": lambda gap: _format_optional(gap.time_over_comm, ".2f"),
    "× baseline": lambda gap: _format_optional(gap.time_over_baseline, ".2f"),
}
GROWTH_COLUMNS: Columns = {
    "× time": lambda gap: _format_optional(gap.time_growth, ".2f"),
    "× peak memory": lambda gap: _format_optional(gap.memory_growth, ".2f"),
}


class ResultTable(NamedTuple):
    """A table of formatted cells."""

    title: str
    headings: tuple[str, ...]  # LABEL_HEADINGS, then the numeric columns
    rows: list[tuple[str, ...]]


def make_result_tables(results: Sequence[Results]) -> list[ResultTable]:
    """Return the tables that have at least one row."""
    sliced_results = [result for result in results if result.setting.mode == "sliced"]
    linked_results = [result for result in results if result.setting.mode != "sliced"]
    tables = [
        _make_table("Against the best baseline", results, lambda gap: gap.speed, SPEEDUP_COLUMNS | ROOFLINE_COLUMNS),
        _make_table(
            "Farthest from the roofline",
            results,
            lambda gap: gap.roofline_fraction if gap.peer_us else None,
            ROOFLINE_COLUMNS,
            max_rows=MAX_ROOFLINE_ROWS,
        ),
        _make_table(
            "Without a baseline", results, lambda gap: None if gap.peer_us else gap.roofline_fraction, ROOFLINE_COLUMNS
        ),
        _make_table("Overlap across a link", linked_results, lambda gap: gap.hidden, OVERLAP_COLUMNS),
        _make_table("Overlap on slices, which have no link", sliced_results, lambda gap: gap.hidden, OVERLAP_COLUMNS),
        _make_table("At ten times the tokens", results, _get_growth_score, GROWTH_COLUMNS),
    ]
    return [table for table in tables if table.rows]


def format_summary(gap: SuiteResult) -> str:
    """Return a progress line with the figures that were measured."""
    parts = [f"{gap.operation}: {gap.time_us:,.1f} µs"]
    if gap.speed:
        parts.append(f"{gap.speed:.2f}× speedup over {gap.peer}")
    if gap.hidden:
        parts.append(f"{gap.hidden:.0%} hidden")
    if gap.time_over_comm:
        parts.append(f"{gap.time_over_comm:.2f}× the communication time")
    if gap.time_growth:
        parts.append(f"{gap.time_growth:.1f}× the time")
    if gap.memory_growth:
        parts.append(f"{gap.memory_growth:.1f}× the memory")
    return ", ".join(parts)


def _make_table(
    title: str,
    results: Sequence[Results],
    get_score: Callable[[SuiteResult], float | None],
    columns: Columns,
    max_rows: int | None = None,
) -> ResultTable:
    """Return a table of the records whose score is not None, lowest score first."""
    scored_rows = []
    for result in results:
        for gap in result.gaps:
            score = get_score(gap)
            if score is not None:
                scored_rows.append((score, _format_row(result.setting, gap, columns)))
    scored_rows.sort(key=lambda scored_row: scored_row[0])
    rows = [row for _, row in scored_rows[:max_rows]]
    return ResultTable(title=title, headings=(*LABEL_HEADINGS, "tokens", "time µs", *columns), rows=rows)


def _get_growth_score(gap: SuiteResult) -> float | None:
    """Score the largest growth in time or memory lowest."""
    if gap.time_growth is None:
        return None
    return -max(gap.time_growth, gap.memory_growth or 0)


def _format_row(setting: RunEnvironment, gap: SuiteResult, columns: Columns) -> tuple[str, ...]:
    labels = (gap.feature, gap.model, gap.format, gap.operation, gap.interface, gap.style, gap.passes)
    figures = [format_cell(gap) for format_cell in columns.values()]
    return (*labels, _describe_hardware(setting), str(gap.tokens), f"{gap.time_us:,.1f}", *figures)


def _describe_hardware(setting: RunEnvironment) -> str:
    if setting.mode in ONE_GPU_MODE_LABELS:
        return f"{setting.ranks} {ONE_GPU_MODE_LABELS[setting.mode]}"
    spec = find_gpu_spec(setting.chip)
    gpu_name = spec.name if spec else setting.chip
    link_suffix = ", NVLink" if setting.nvlink else ""
    return f"{setting.ranks} × {gpu_name}{link_suffix}"


def _format_optional(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
