"""The HTML report shows every kind of result, and escapes all text from a results file."""

import base64
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgemm.bench.report import compute_time_breakdown, render_report
from distgemm.bench.results import (
    CollectiveTime,
    MoeTime,
    Results,
    RunEnvironment,
    WorkloadTime,
    load_results,
    serialize_results,
)

NVLINK_SETTING = RunEnvironment("H100", 4, 450.0, 8, "gpus", "measured on NVLink")
CPU_SETTING = RunEnvironment("CPU", None, None, 2, "cpu", "measured on CPUs")


class ParsedReport(HTMLParser):
    """The tags, links and text of the report on `results`."""

    def __init__(self, *results):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(render_report(results))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "\n"


def make_workload_time(time_us, gemm_us=100.0, wire_us=40.0, library="distgemm", name="layer"):
    return WorkloadTime(
        name=name,
        tokens=8,
        operation="mlp",
        library=library,
        time_us=time_us,
        gemm_us=gemm_us,
        wire_us=wire_us,
        flops=1e9,
        wire_bytes=1e6,
    )


def make_collective_times(*sizes, text="bf16", wrong=0):
    return [
        CollectiveTime(
            "all_reduce", library=text, dtype=text, bytes=size, time_us=5 + size / 2e5, wrong=wrong, path=text
        )
        for size in sizes
    ]


def test_moe_results_are_saved_and_reported(tmp_path):
    results = Results(
        NVLINK_SETTING, moes=[MoeTime("<b>", "bf16", 16, "even", "forward", "distgemm", 100.0, 2e9, 3 * 10**8)]
    )
    (tmp_path / "moe.json").write_text(serialize_results(results))
    page = ParsedReport(*load_results(tmp_path / "moe.json"))
    assert "b" not in page.tags
    assert "distgemm\n100\n20\n3,000" in page.text


def test_time_is_split_into_compute_hidden_and_exposed():
    assert compute_time_breakdown(make_workload_time(110.0)) == (70, 30, 10)
    assert compute_time_breakdown(make_workload_time(150.0)) == (100, 0, 50)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.floats(1e-3, 1e6), st.floats(0, 1e6), st.floats(0, 1e6))
def test_the_segments_sum_to_the_time_for_any_timings(time_us, gemm_us, wire_us):
    segments = compute_time_breakdown(make_workload_time(time_us, gemm_us, wire_us))
    assert min(segments) >= 0
    assert sum(segments) == pytest.approx(time_us)


def test_workloads_show_their_speedup_and_source():
    page = ParsedReport(
        Results(CPU_SETTING, workloads=[make_workload_time(112.0), make_workload_time(140.0, library="baseline")])
    )
    assert {"1.25×", "70%", "measured on CPUs", "no NVLink · cpu"} <= set(page.text.splitlines())


def test_the_embedded_chart_has_the_peak_of_every_nvlink_generation():
    [link] = ParsedReport(Results(NVLINK_SETTING, make_collective_times(2**10, 2**20, 2**30))).links
    svg = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")).decode()
    assert re.findall(r"NVLink \d: \d+", svg) == ["NVLink 5: 900", "NVLink 4: 450", "NVLink 3: 300"]


def test_text_from_a_results_file_is_escaped():
    text = r"<script>alert(1)</script> $\frac$ $body &amp; 模型"
    setting = RunEnvironment(chip=text, nvlink=4, peak_gbs=450.0, ranks=8, mode=text, source="predicted")
    page = ParsedReport(
        Results(
            setting, collectives=make_collective_times(8, text=text), workloads=[make_workload_time(1.0, name=text)]
        )
    )
    assert "script" not in page.tags
    assert f"{text}: mlp" in page.text
    assert f"all_reduce on 8 × {text}" in page.text


def test_wrong_elements_are_reported_even_without_a_chart():
    assert "3 elements were wrong" in ParsedReport(Results(CPU_SETTING, make_collective_times(0, wrong=3))).text


def test_results_without_timings_are_rejected():
    with pytest.raises(ValueError, match="no timings"):
        render_report([Results(NVLINK_SETTING)])
