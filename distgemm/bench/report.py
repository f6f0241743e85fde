"""Render saved results as one self-contained HTML page. All text from a results file passes through `escape`."""

import base64
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from html import escape
from importlib import resources
from string import Template
from typing import Any, NamedTuple, TypeVar

from distgemm.bench.results import (
    OPERATIONS,
    SOURCE_ONE_GPU,
    SOURCE_PREDICTED,
    CollectiveTime,
    GemmTime,
    MoeTime,
    Results,
    RunEnvironment,
    WorkloadTime,
    format_binary_size,
)
from distgemm.bench.suite.tables import make_result_tables

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

DISTGEMM_COLOR = "#1f8f73"
BASELINE_COLORS = ("#3b5b92", "#e8763b", "#9356b5", "#b59a1f", "#c2415d", "#667085")
# The color and label of each field of `TimeBreakdown`.
BREAKDOWN_LEGEND = (
    ("var(--compute)", "compute only"),
    ("var(--hidden)", "compute overlapped with communication"),
    ("var(--exposed)", "exposed communication"),
)
WORKLOADS_INTRO = """<h2>Workloads</h2>
<p>A bar is one operation's time. Bars of the same hardware have the same scale. The baseline runs the collective and
the GEMM sequentially. The hidden fraction is (GEMM + communication &minus; time) / min(GEMM, communication).</p>"""
COLLECTIVES_INTRO = """<h2>Collectives</h2>
<p>Bus bandwidth is defined as in nccl-tests. The horizontal lines are the peaks of the NVLink generations; a solid line
is this node's. In-switch reduction (NVLS) can exceed it.</p>"""
GEMMS_INTRO = """<h2>GEMMs</h2>
<p>The line is the roofline from the GPU's data sheet. Shapes under its slope are memory-bound, and shapes under its
horizontal part are compute-bound.</p>"""
MOE_INTRO = "<h2>MoE on one GPU</h2>"


class TimeBreakdown(NamedTuple):
    """The segments of a workload's bar, which sum to its time."""

    compute_only_us: float
    overlapped_us: float
    exposed_us: float


class _WorkloadEntry(NamedTuple):
    setting: RunEnvironment
    row: WorkloadTime


def render_report(results: Sequence[Results]) -> str:
    """Return the HTML page.

    Raises:
        ValueError: `results` holds no timings.
    """
    chapters = (
        (WORKLOADS_INTRO, _render_workload_sections(results)),
        (COLLECTIVES_INTRO, _render_collective_sections(results)),
        (GEMMS_INTRO, _render_gemm_sections(results)),
        (MOE_INTRO, _render_moe_sections(results)),
    )
    body = []
    for intro, sections in chapters:
        if sections:
            body += [intro, *sections]
    for table in make_result_tables(results):
        rows = [_render_cells(*row) for row in table.rows]
        body.append(f"<h2>{escape(table.title)}</h2><section>{_render_table(table.headings, [rows])}</section>")
    if not body:
        raise ValueError("the results hold no timings, so there is nothing to report")
    template = resources.files("distgemm.bench").joinpath("report_template.html").read_text(encoding="utf-8")
    return Template(template).substitute(body="\n".join(body))


def compute_time_breakdown(row: WorkloadTime) -> TimeBreakdown:
    """Split a workload's time. No segment is negative, even if the measurements are noisy."""
    compute_us = row.time_us - row.exposed_us
    hidden_comm_us = max(row.wire_us - row.exposed_us, 0.0)
    overlapped_us = min(hidden_comm_us, compute_us)
    return TimeBreakdown(
        compute_only_us=compute_us - overlapped_us, overlapped_us=overlapped_us, exposed_us=row.exposed_us
    )


def _render_workload_sections(results: Sequence[Results]) -> list[str]:
    """Return a section for each workload, token count and source. A section compares hardware."""
    entries = [_WorkloadEntry(result.setting, row) for result in results for row in result.workloads]
    groups = _group_by(entries, lambda entry: (entry.row.name, entry.row.tokens, entry.setting.source))
    sections = []
    for (name, num_tokens, source), group in groups.items():
        by_operation = _group_by(group, lambda entry: entry.row.operation)
        main_operation, *other_operations = sorted(by_operation, key=OPERATIONS.index)
        content = _render_legend(BREAKDOWN_LEGEND) + _render_workload_table(by_operation[main_operation])
        for operation in other_operations:
            content += _render_details(f"{operation} only", _render_workload_table(by_operation[operation]))
        sections.append(_render_section(f"{name}: {main_operation}, {num_tokens:,} tokens", source, content))
    return sections


def _render_workload_table(entries: list[_WorkloadEntry]) -> str:
    row_groups = []
    for setting, group in _group_by(entries, lambda entry: entry.setting).items():
        rows = [entry.row for entry in group]
        max_time_us = max(row.time_us for row in rows)
        baseline_us = next((row.time_us for row in rows if row.library == "baseline"), None)
        lines = [_render_workload_cells(row, max_time_us, baseline_us) for row in rows]
        hardware = f"{escape(_describe_hardware(setting))}<small>{escape(_describe_links(setting))}</small>"
        lines[0] = f'<th class="text" rowspan="{len(lines)}">{hardware}</th>{lines[0]}'
        row_groups.append(lines)
    return _render_table(("", "", "", "time (µs)", "exposed (µs)", "hidden", "TFLOP/s", "speedup"), row_groups)


def _render_workload_cells(row: WorkloadTime, max_time_us: float, baseline_us: float | None) -> str:
    bar = ""
    for (color, label), segment_us in zip(BREAKDOWN_LEGEND, compute_time_breakdown(row), strict=True):
        style = f"width:{segment_us / max_time_us:.2%};background:{color}"
        bar += f'<span style="{style}" title="{label}: {_format_number(segment_us)} µs"></span>'
    figures = _render_cells(
        _format_number(row.time_us),
        _format_number(row.exposed_us),
        f"{round(100 * row.hidden)}%" if row.wire_us else "-",
        _format_number(row.tflops),
        f"{baseline_us / row.time_us:.2f}×" if baseline_us else "-",
    )
    return f'<td class="text">{escape(row.library)}</td><td class="track"><div class="bar">{bar}</div></td>{figures}'


def _render_collective_sections(results: Sequence[Results]) -> list[str]:
    groups = _group_rows(results, lambda result: result.collectives, key=lambda row: row.collective)
    return [_render_collective_section(setting, rows) for setting, rows in groups]


def _render_collective_section(setting: RunEnvironment, rows: list[CollectiveTime]) -> str:
    rows = sorted(rows, key=lambda row: row.bytes)
    content = f"<p>{escape(_describe_links(setting))}</p>"
    wrong_count = sum(row.wrong or 0 for row in rows)
    if wrong_count:
        content += f'<p class="warning">{wrong_count:,} elements were wrong: do not trust these times.</p>'
    nonempty_rows = [row for row in rows if row.bytes]  # the size axis is logarithmic
    if nonempty_rows:
        from distgemm.bench.plots import plot_collective  # matplotlib takes a second to import

        series = _group_by(nonempty_rows, lambda row: f"{row.library}, {row.dtype}")
        description = "Bus bandwidth and time against message size"
        content += _render_chart(series, partial(plot_collective, setting), description)
    row_groups = []
    for group in _group_by(rows, lambda row: row.bytes).values():
        row_groups.append([_render_collective_cells(setting, row) for row in group])
    headings = ("size", "library", "dtype", "path", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "of peak", "wrong")
    content += _render_details("data", _render_table(headings, row_groups))
    return _render_section(f"{rows[0].collective} on {_describe_hardware(setting)}", setting.source, content)


def _render_collective_cells(setting: RunEnvironment, row: CollectiveTime) -> str:
    busbw_gbs = row.busbw_gbs(setting.ranks)
    return _render_cells(
        format_binary_size(row.bytes),
        row.library,
        row.dtype,
        row.path,
        _format_number(row.time_us),
        _format_number(row.algbw_gbs),
        _format_number(busbw_gbs),
        f"{busbw_gbs / setting.peak_gbs:.0%}" if setting.peak_gbs else "-",
        "unchecked" if row.wrong is None else str(row.wrong),
    )


def _render_gemm_sections(results: Sequence[Results]) -> list[str]:
    groups = _group_rows(results, lambda result: result.gemms, key=lambda row: row.format)
    return [_render_gemm_section(setting, rows) for setting, rows in groups]


def _render_gemm_section(setting: RunEnvironment, rows: list[GemmTime]) -> str:
    from distgemm.bench.plots import plot_roofline  # matplotlib takes a second to import

    series = _group_by(rows, lambda row: row.library)
    content = _render_chart(series, plot_roofline, "Each shape under the roofline")
    row_groups = []
    for group in _group_by(rows, lambda row: (row.name, row.m, row.n, row.k)).values():
        row_groups.append([_render_gemm_cells(row) for row in group])
    headings = ("weight", "shape", "library", "time (µs)", "TFLOP/s", "roofline")
    content += _render_details("data", _render_table(headings, row_groups))
    return _render_section(f"{rows[0].format} on {setting.chip}", setting.source, content)


def _render_gemm_cells(row: GemmTime) -> str:
    return _render_cells(
        row.name,
        f"{row.m}×{row.n}×{row.k}",
        row.library,
        _format_number(row.time_us),
        _format_number(row.tflops),
        f"{row.roofline_fraction:.0%} of {row.bound}" if row.roofline_fraction else "-",
    )


def _render_moe_sections(results: Sequence[Results]) -> list[str]:
    headings = ("format", "tokens", "routing", "passes", "library", "time (µs)", "TFLOP/s", "weights (GB/s)")
    sections = []
    for setting, rows in _group_rows(results, lambda result: result.moes, key=lambda row: row.name):
        cases = _group_by(rows, lambda row: (row.format, row.tokens, row.routing, row.passes))
        row_groups = [[_render_moe_cells(row) for row in group] for group in cases.values()]
        table = _render_table(headings, row_groups)
        sections.append(_render_section(f"{rows[0].name} on {setting.chip}", setting.source, table))
    return sections


def _render_moe_cells(row: MoeTime) -> str:
    return _render_cells(
        row.format,
        str(row.tokens),
        row.routing,
        row.passes,
        row.library,
        _format_number(row.time_us),
        _format_number(row.tflops),
        _format_number(row.weight_gbs),
    )


def _render_chart(series: dict[str, list[Any]], plot: Callable[[list[Any]], str], description: str) -> str:
    """Assign a color to each series, and return the legend and the embedded SVG that `plot` draws."""
    distgemm_label = next((label for label, rows in series.items() if rows[0].library == "distgemm"), None)
    baseline_colors = itertools.cycle(BASELINE_COLORS)
    colors = [DISTGEMM_COLOR if label == distgemm_label else next(baseline_colors) for label in series]
    svg = plot(list(zip(colors, series.values(), strict=True)))
    encoded_svg = base64.b64encode(svg.encode()).decode()
    image = f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded_svg}">'
    return _render_legend(zip(colors, series, strict=True)) + f'<div class="scroll">{image}</div>'


def _describe_hardware(setting: RunEnvironment) -> str:
    if setting.source == SOURCE_ONE_GPU:
        return f"{setting.ranks} ranks of one {setting.chip}"
    return f"{setting.ranks} × {setting.chip}"


def _describe_links(setting: RunEnvironment) -> str:
    links = f"NVLink {setting.nvlink}" if setting.nvlink else "no NVLink"
    peak = f", {setting.peak_gbs:g} GB/s" if setting.peak_gbs else ""
    return f"{links}{peak} · {setting.mode}"


def _render_section(title: str, source: str, content: str) -> str:
    css_class = "source predicted" if source == SOURCE_PREDICTED else "source"
    badge = f'<span class="{css_class}">{escape(source)}</span>'
    return f"<section><header><h3>{escape(title)}</h3>{badge}</header>\n{content}</section>"


def _render_table(headings: Sequence[str], row_groups: list[list[str]]) -> str:
    """Return a table with one <tbody> for each group. A row is the HTML of its cells."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    bodies = ["".join(f"<tr>{row}</tr>" for row in rows) for rows in row_groups]
    body = "\n".join(f"<tbody>{rows}</tbody>" for rows in bodies)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def _render_cells(*texts: str) -> str:
    return "".join(f"<td>{escape(text)}</td>" for text in texts)


def _render_legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = "".join(f'<span><i style="background:{color}"></i>{escape(label)}</span>' for color, label in entries)
    return f'<div class="legend">{keys}</div>'


def _render_details(title: str, content: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{content}</details>"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _group_rows(
    results: Sequence[Results], get_rows: Callable[[Results], list[Item]], key: Callable[[Item], Hashable]
) -> list[tuple[RunEnvironment, list[Item]]]:
    """Group one kind of record from all `results` by run environment and `key`."""
    groups: dict[tuple[RunEnvironment, Hashable], list[Item]] = {}
    for result in results:
        for row in get_rows(result):
            groups.setdefault((result.setting, key(row)), []).append(row)
    return [(setting, rows) for (setting, _), rows in groups.items()]
