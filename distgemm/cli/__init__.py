"""The `distgemm` command line. Each command's function has the command's name, and its docstring is the summary."""

import sys

from distgemm.cli.bench_all import bench_all
from distgemm.cli.collectives import collectives
from distgemm.cli.doctor import doctor
from distgemm.cli.gemm import gemm, tune
from distgemm.cli.inspection import inspect
from distgemm.cli.moe import moe
from distgemm.cli.predict import predict
from distgemm.cli.report import report
from distgemm.cli.run import run
from distgemm.cli.soak import soak
from distgemm.cli.topology import topology
from distgemm.testing import RankError
from distgemm_cli import create_apps

app, bench_app = create_apps()
for command in (run, doctor, soak, topology, predict, report, inspect, tune):
    app.command()(command)
for benchmark in (collectives, gemm, moe):
    bench_app.command()(benchmark)
bench_app.command("all")(bench_all)


def main() -> None:
    """Run the command line. Invalid input and failed ranks exit with a message instead of a traceback."""
    try:
        app(prog_name="distgemm")
    except (ValueError, OSError, RankError) as error:
        sys.exit(f"distgemm: {error}")
