"""The entry point of the `distgemm` script.

Importing anything from the `distgemm` package imports torch, which takes seconds. This module is outside the package,
so that it can list the commands and print the version without that import.
"""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

# The docstrings of the functions in `distgemm.cli`. A test keeps the two equal.
COMMAND_SUMMARIES = {
    "run": "Check an MLP, an MoE layer or decoder layers against one device, and time them against torch.",
    "doctor": "Check this machine, run every algorithm and format on it, and write a file for a bug report.",
    "soak": "Run mixed operations under adverse timing, and check every result exactly.",
    "topology": "List this machine's GPUs with their NVLink generation, active links and peak bandwidth.",
    "predict": "Predict the time of a workload, or of one collective, on each NVLink generation. Needs no GPU.",
    "report": "Render saved results as one self-contained HTML page.",
    "inspect": "Show a GEMM's config and the instructions that it compiles to. Needs no GPU.",
    "tune": "Time the candidate GEMM configs on this GPU, and save the fastest for later processes.",
}
BENCHMARK_SUMMARIES = {
    "collectives": "Time collectives against NCCL, with the flags and formulas of nccl-tests.",
    "gemm": "Time dg.linear on one GPU against torch and the other installed baselines.",
    "moe": "Time dg.moe on one GPU against its baselines, with uniform and with skewed routing.",
    "all": "Time every feature through every interface, and compare it with the best baseline and the roofline.",
}


def create_apps() -> tuple[typer.Typer, typer.Typer]:
    """Return the `distgemm` application and its `bench` group, both without commands."""
    app = typer.Typer(
        help="Multi-GPU GEMMs and collectives.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_declare_global_options)
    bench = typer.Typer(help="Time operations against their baselines.", no_args_is_help=True)
    app.add_typer(bench, name="bench")
    return app, bench


def main() -> None:
    """Run the command line, and import the package only if it names a command."""
    positional_arguments = [argument for argument in sys.argv[1:] if not argument.startswith("-")]
    if positional_arguments in ([], ["bench"]):
        _create_help_app()(prog_name="distgemm")
    else:
        from distgemm import cli

        cli.main()


def _create_help_app() -> typer.Typer:
    """Return an application whose commands have only a name and a summary."""
    app, bench = create_apps()
    for group, summaries in ((app, COMMAND_SUMMARIES), (bench, BENCHMARK_SUMMARIES)):
        for name, summary in summaries.items():
            group.command(name, help=summary)(lambda: None)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        version_file = Path(__file__).parent / "distgemm" / "version.py"
        print("distgemm", runpy.run_path(str(version_file))["__version__"])
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Typer reads the options that precede a command from this signature."""
