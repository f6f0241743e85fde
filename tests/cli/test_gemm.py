"""The commands `distgemm inspect`, `distgemm tune` and `distgemm bench gemm`."""

import json
import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from distgemm.bench.report import render_report
from distgemm.bench.results import GemmTime, Results, RunEnvironment, load_results, serialize_results
from distgemm.cli import app
from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.gemm.heuristics.tuning_table import read_table
from distgemm.testing import close_pools

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available() or is_launched(), reason="needs a GPU of its own")
GEMM_PAGE = (Path(__file__).parents[2] / "docs/gemm.md").read_text(encoding="utf-8")
# The table of instructions by architecture: a heading line, a separator, and rows that start with "sm_".
HEADING_LINE, ROW_LINES = re.search(r"^(\|.*)\n\|[-| ]+\n((?:\| sm_\d+ .*\n)+)", GEMM_PAGE, re.M).groups()
SUPPORT_HEADINGS = HEADING_LINE.strip("| ").split(" | ")
SUPPORT_ROWS = [line.strip("| ").split(" | ") for line in ROW_LINES.splitlines()]


def run_command(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


def inspect_formats(arch, format):
    return json.loads(run_command("inspect", "--arch", arch, "--format", format, "--json"))["formats"]


@pytest.mark.parametrize(("arch", "mma"), [("sm_100", "tcgen05"), ("sm_120", "mma.sync")])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_blackwell_has_block_scaled_mmas(arch, mma, format):
    (instruction,) = inspect_formats(arch, format)[f"{format}:{format}"]["kernels"][0]["mma"]
    assert re.match(f"{mma}.*block_scale", instruction)


@pytest.mark.parametrize("row", SUPPORT_ROWS, ids=lambda row: row[0].split()[0])
def test_the_support_table_matches_the_compiled_instructions(row):
    cells = dict(zip(SUPPORT_HEADINGS, row, strict=True))
    arch = row[0].split()[0]
    for format in ("bf16", "tf32", "fp8", "int8"):
        kernel = inspect_formats(arch, format)[format]["kernels"][0]
        documented_prefixes = tuple(re.findall("`(.*?)`", cells[f"`{format}`"]))
        assert any(instruction.startswith(documented_prefixes) for instruction in kernel["mma"])
        uses_tma = any("bulk.tensor" in instruction for instruction in kernel["copies"])
        assert uses_tma == (cells["loads"] == "TMA")


def test_inspect_shows_the_config_and_each_kernel():
    text = run_command("inspect", "--arch", "SM90a", "--shape", "64x768x8192")
    assert re.search(
        r"config: 64x64x64, warp_specialized, split_k=\d+\nkernel 1\n  mma: wgmma.*spills: 0.*kernel 2", text, re.S
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "--arch", "sm_75"], "Earlier GPUs fall back to torch"),
        (["inspect", "--format", "fp7"], "unknown format 'fp7'"),
        (["bench", "gemm", "8x8x8"], "not of the form NxK"),
        (["tune", "--tokens", "many"], "a token count is 'many'"),
    ],
)
def test_invalid_arguments_are_rejected(args, message):
    with pytest.raises(ValueError, match=message):
        run_command(*args)


def test_gemms_are_saved_and_placed_on_the_roofline(tmp_path):
    rows = [GemmTime("<b>", "bf16", m, 1000, 1000, "distgemm", 4.0, 2 * 10**6, 1000, 1000, "") for m in (1, 1000)]
    assert [(row.bound, row.roofline_fraction) for row in rows] == [("memory", 0.5), ("compute", 0.5)]
    results = Results(RunEnvironment("H100", None, None, 1, "gpus", "measured on one GPU"), gemms=rows)
    (tmp_path / "gemm.json").write_text(serialize_results(results))
    assert load_results(tmp_path / "gemm.json") == [results]
    page = render_report([results])
    assert "Each shape under the roofline" in page
    assert "<b>" not in page


@needs_gpu
def test_bench_gemm_uses_the_config_that_tune_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGEMM_TUNING", str(tmp_path / "tuning.json"))
    close_pools()
    (tuned,) = json.loads(run_command("tune", "512x1024", "--tokens", "16", "--json"))
    assert str(read_table(tmp_path / "tuning.json")[tuned["key"]]) == tuned["plan"]
    close_pools()
    distgemm_row, baseline_row = json.loads(run_command("bench", "gemm", "512x1024", "--tokens", "16", "--json"))[
        "results"
    ][0]["gemms"]
    assert (distgemm_row["plan"], baseline_row["library"]) == (tuned["plan"], "cublas")
    close_pools()
