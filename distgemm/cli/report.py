"""The command `distgemm report`."""

from pathlib import Path
from typing import Annotated

import typer

from distgemm.bench.report import render_report
from distgemm.bench.results import load_results
from distgemm.file_io import expand_path, write_atomically


def report(
    files: Annotated[list[Path], typer.Argument(help="The saved --json output of run, bench or predict.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Render saved results as one self-contained HTML page."""
    files = [expand_path(file) for file in files]
    output = expand_path(output)
    results = [entry for file in files for entry in load_results(file)]
    if output.exists() and any(output.samefile(file) for file in files):
        raise ValueError(f"--output {output} would overwrite an input: name another file, such as report.html")
    write_atomically(output, render_report(results))
    print(f"Wrote {output}")
