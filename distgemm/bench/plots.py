"""The report's charts. They contain no text from a results file: legends and titles are in the surrounding HTML."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from distgemm.bench.results import CollectiveTime, GemmTime, RunEnvironment, format_binary_size
from distgemm.hardware import NVLINK_SPECS

TEXT_COLOR = "#1c2430"
MUTED_COLOR = "#667085"
GRID_COLOR = "#e8ebf0"
DASHED_LINE = (0, (4, 3))
RC_PARAMS = {
    "font.size": 9.5,
    "svg.hashsalt": "distgemm",  # makes the SVG's element IDs deterministic
    "text.usetex": False,
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "grid.color": GRID_COLOR,
    "text.color": TEXT_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
}


def plot_collective(setting: RunEnvironment, series: Sequence[tuple[str, list[CollectiveTime]]]) -> str:
    """Return an SVG of bus bandwidth and time against message size. A series is a color and rows sorted by size."""
    with matplotlib.rc_context(RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=(10.5, 3.5), layout="constrained")
        bandwidth_axes, time_axes = figure.subplots(1, 2, width_ratios=(3, 2))
        max_busbw_gbs = 0.0
        for color, rows in series:
            sizes = [row.bytes for row in rows]
            bandwidths = [row.busbw_gbs(setting.ranks) for row in rows]
            bandwidth_axes.plot(sizes, bandwidths, "o-", color=color, markersize=3)
            time_axes.plot(sizes, [row.time_us for row in rows], "o-", color=color, markersize=3)
            max_busbw_gbs = max(max_busbw_gbs, *bandwidths)
        _draw_peak_bandwidths(bandwidth_axes, setting, max_busbw_gbs)
        time_axes.set_yscale("log")
        _format_size_axes(bandwidth_axes, "Bus bandwidth (GB/s)", num_ticks=7)
        _format_size_axes(time_axes, "Time (µs)", num_ticks=5)
        return _render_svg(figure)


def plot_roofline(series: Sequence[tuple[str, list[GemmTime]]]) -> str:
    """Return an SVG of the roofline of one GPU and format. A series is a color and rows; the first is drawn on top."""
    with matplotlib.rc_context(RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=(10.5, 3.8), layout="constrained")
        axes = figure.subplots()
        for index, (color, rows) in reversed(list(enumerate(series))):
            intensities = [row.flops_per_byte for row in rows]
            throughputs = [row.tflops for row in rows]
            marker = "o" if index == 0 else "x"
            marker_size = 3.5 if index == 0 else 6
            axes.loglog(intensities, throughputs, marker, color=color, markersize=marker_size)
        _, first_rows = series[0]
        peak_tflops = first_rows[0].peak_tflops
        peak_gbs = first_rows[0].peak_gbs
        if peak_tflops and peak_gbs:
            x_min, x_max = axes.get_xlim()
            ridge_point = peak_tflops / peak_gbs * 1e3
            intensities = [min(x_min, ridge_point), ridge_point, max(x_max, ridge_point)]
            bounds = [min(intensity / ridge_point, 1) * peak_tflops for intensity in intensities]
            axes.loglog(intensities, bounds, color=TEXT_COLOR, linewidth=0.9)
        axes.set_title("TFLOP/s")
        axes.set_xlabel("arithmetic intensity (FLOP/byte)", color=MUTED_COLOR)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_format_tick))
            axis.set_minor_locator(NullLocator())
        return _render_svg(figure)


def _render_svg(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _format_tick(value: float, _position: int) -> str:
    return f"{value:,.10g}"


def _draw_peak_bandwidths(axes: Axes, setting: RunEnvironment, max_busbw_gbs: float) -> None:
    """Draw a line at the peak of each NVLink generation, solid for this node's, and scale the y axis to fit."""
    labels_by_peak = {NVLINK_SPECS[generation].peak_gbs: f"NVLink {generation}" for generation in (3, 4, 5)}
    if setting.peak_gbs:
        labels_by_peak.setdefault(setting.peak_gbs, "this node")
    for index, (peak_gbs, label) in enumerate(sorted(labels_by_peak.items(), reverse=True)):
        is_this_node = peak_gbs == setting.peak_gbs
        color = TEXT_COLOR if is_this_node else MUTED_COLOR
        axes.axhline(peak_gbs, color=color, linestyle="-" if is_this_node else DASHED_LINE, linewidth=0.9, zorder=1.8)
        axes.text(
            0.02 + 0.2 * index,  # staggered, because the lines are close together on a log scale
            peak_gbs,
            f"{label}: {peak_gbs:g}",
            transform=axes.get_yaxis_transform(),
            va="center",
            color=color,
            fontsize=8.5,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
        )
    highest_peak_gbs = max(labels_by_peak)
    if 0 < max_busbw_gbs < highest_peak_gbs / 10:
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.07 * max(max_busbw_gbs, highest_peak_gbs))


def _format_size_axes(axes: Axes, title: str, num_ticks: int) -> None:
    """Set the title and ticks of a chart whose x axis is the message size."""
    axes.set_title(title)
    axes.set_xlabel("message size", color=MUTED_COLOR)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=num_ticks))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_binary_size(size)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))
    y_min, y_max = axes.get_ylim()
    if axes.get_yscale() == "log" and y_max < 100 * y_min:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
