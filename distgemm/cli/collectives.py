"""The command `distgemm bench collectives`."""

import re
from typing import Annotated

import typer

from distgemm.bench.collectives import TimingOptions, time_collectives
from distgemm.bench.results import CollectiveTime, Results, RunEnvironment, serialize_results
from distgemm.cases.collectives import COLLECTIVES
from distgemm.cli.options import SIZE_MULTIPLIERS, Json, Mode, Ranks
from distgemm.cli.ranks import is_rank_zero, run_on_ranks
from distgemm.cli.tables import print_setting, print_table
from distgemm.comm.bootstrap.launchers import read_launch_env
from distgemm.comm.group import Group
from distgemm.kernels.comm.signal_pad import MAX_RANKS

MAX_BYTES = 2**36
# nccl-tests' names for a dtype, and torch's.
DTYPES = {"half": "float16", "float": "float32", "double": "float64"} | {
    name: name for name in ("bfloat16", "float16", "float32", "float64", "int8", "uint8", "int32", "int64")
}
HEADINGS = (
    "collective",
    "library",
    "path",
    "type",
    "size B",
    "time µs",
    "algbw GB/s",
    "busbw GB/s",
    "of peak",
    "#wrong",
)


def collectives(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(COLLECTIVES)}. The default is all.")
    ] = None,
    minbytes: Annotated[str, typer.Option("-b", "--minbytes", help="The smallest size, such as 16K.")] = "1K",
    maxbytes: Annotated[str, typer.Option("-e", "--maxbytes", help="The largest size.")] = "16M",
    step_factor: Annotated[int, typer.Option("-f", "--stepfactor", min=2, help="The ratio between sizes.")] = 4,
    iterations: Annotated[int, typer.Option("-n", "--iters", min=1, help="Calls per sample.")] = 20,
    warmups: Annotated[int, typer.Option("-w", "--warmup_iters", min=0, help="Untimed warm-up calls.")] = 1,
    gpus_per_process: Annotated[
        int | None, typer.Option("-g", "--ngpus", min=1, max=MAX_RANKS, help="Ranks to start; 1 under a launcher.")
    ] = None,
    datatype: Annotated[str, typer.Option("-d", "--datatype", help="The element type.")] = "bfloat16",
    check: Annotated[int, typer.Option("-c", "--check", min=0, help="0 skips the check of the results.")] = 1,
    graph_launches: Annotated[
        int, typer.Option("-G", "--cudagraph", min=0, help="Replays of a CUDA graph; 0 is eager.")
    ] = 0,
    path: Annotated[str | None, typer.Option(help="Force an algorithm: one of the group's paths.")] = None,
    norm: Annotated[bool, typer.Option("--norm", help="Also time all_reduce_rms_norm.")] = False,
    ranks: Ranks = None,
    mode: Mode = None,
    as_json: Json = False,
) -> None:
    """Time collectives against NCCL, with the flags and formulas of nccl-tests."""
    for name in names or ():
        if name not in COLLECTIVES:
            raise ValueError(f"unknown collective {name!r}: use any of {', '.join(COLLECTIVES)}")
    if datatype not in DTYPES:
        raise ValueError(f"unknown datatype {datatype!r}: use one of {', '.join(DTYPES)}")
    sizes = _list_message_sizes(minbytes, maxbytes, step_factor)
    if gpus_per_process is not None:
        ranks = _get_rank_count(ranks, gpus_per_process)
    options = TimingOptions(
        dtype=DTYPES[datatype],
        iterations=iterations,
        warmups=warmups,
        check=check > 0,
        graph_launches=graph_launches,
        with_rms_norm=norm,
    )

    def time_on_rank(group: Group) -> Results:
        with group.using(path or group.path):
            return time_collectives(group, names or COLLECTIVES, sizes, options)

    results = run_on_ranks(time_on_rank, ranks, mode)
    if is_rank_zero():
        _print_results(results, as_json)
    if any(row.wrong for row in results.collectives):
        raise typer.Exit(1)


def _get_rank_count(ranks: int | None, gpus_per_process: int) -> int | None:
    """Return the rank count for nccl-tests' `-g`, or None for the launcher's. Each distgemm process drives one GPU."""
    launch_env = read_launch_env()
    if launch_env.launcher:
        if gpus_per_process > 1:
            raise ValueError(
                f"-g is {gpus_per_process}, but each process that {launch_env.launcher} starts drives one GPU: "
                f"start {launch_env.size * gpus_per_process} processes with -g 1"
            )
        return ranks
    if ranks is not None and gpus_per_process not in (1, ranks):
        raise ValueError(f"-g is {gpus_per_process} and --ranks is {ranks}, but both set the rank count: give only one")
    return ranks or gpus_per_process


def _list_message_sizes(min_text: str, max_text: str, step_factor: int) -> list[int]:
    """Return the geometric sequence of sizes that nccl-tests' `-b`, `-e` and `-f` describe."""
    min_bytes = _parse_bytes("-b", min_text)
    max_bytes = _parse_bytes("-e", max_text)
    if min_bytes > max_bytes:
        raise ValueError(f"-b {min_text} is more than -e {max_text}")
    sizes = [min_bytes]
    while sizes[-1] * step_factor <= max_bytes:
        sizes.append(sizes[-1] * step_factor)
    return sizes


def _parse_bytes(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*([KMG]?)(?:I?B)?", text.strip().upper())
    nbytes = int(match[1]) * SIZE_MULTIPLIERS[match[2]] if match else 0
    if not 0 < nbytes <= MAX_BYTES:
        raise ValueError(f"{flag} is {text!r}: expected a size from 1 to 64G, such as 8, 16K or 64M")
    return nbytes


def _print_results(results: Results, as_json: bool) -> None:
    if as_json:
        print(serialize_results(results))
        return
    print_setting(results.setting)
    print_table(HEADINGS, [_format_row(results.setting, row) for row in results.collectives], num_label_columns=4)


def _format_row(setting: RunEnvironment, row: CollectiveTime) -> tuple[str, ...]:
    busbw_gbs = row.busbw_gbs(setting.ranks)
    return (
        row.collective,
        row.library,
        row.path,
        row.dtype,
        str(row.bytes),
        f"{row.time_us:.2f}",
        f"{row.algbw_gbs:.2f}",
        f"{busbw_gbs:.2f}",
        f"{busbw_gbs / setting.peak_gbs:.0%}" if setting.peak_gbs else "-",
        "N/A" if row.wrong is None else str(row.wrong),
    )
