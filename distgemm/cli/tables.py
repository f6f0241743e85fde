"""Print tables of results, and the environment that produced them."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from distgemm.bench.results import RunEnvironment


def print_setting(setting: RunEnvironment) -> None:
    """Print one line with the hardware, the rank mode and the source of the figures."""
    links = f"NVLink: {setting.nvlink or 'none'}"
    print(f"device: {setting.chip}   {links}   ranks: {setting.ranks}   mode: {setting.mode}   {setting.source}")
    if setting.mode == "shared":
        print("The ranks are time-sliced on one GPU, so these times do not measure performance.")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], num_label_columns: int) -> None:
    """Print a table. Its first `num_label_columns` columns are left-aligned text, the others right-aligned numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < num_label_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=200).print(table)
