"""The command `distgemm predict`."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from distgemm.bench.layers.decoder import make_model_config
from distgemm.bench.predict import (
    DEFAULT_GPUS,
    DEFAULT_WORLD_SIZES,
    MAX_CALIBRATED_WORLD_SIZE,
    DecoderShape,
    make_predicted_setting,
    predict_collective,
    predict_workload,
)
from distgemm.bench.results import LAYER_OPERATIONS, CollectiveTime, Results, serialize_results
from distgemm.bench.workload import MAX_RANKS, Workload
from distgemm.bench.workload_files import load_workload_and_config
from distgemm.cli.options import SIZE_MULTIPLIERS, Json
from distgemm.hardware import COLLECTIVES, DeviceTopology

DEFAULT_WORKLOAD = Workload("llama-3.1-70b", hidden=8192, intermediate=28672, heads=64, kv_heads=8)
EXTRAPOLATION_NOTE = f"Extrapolated beyond {MAX_CALIBRATED_WORLD_SIZE} ranks, as if all GPUs shared one NVLink domain."
CELL_LEGEND = "GEMM (us)\ncomm (us)\nbound by\noverlapped (us)\noverlap speedup"


def predict(
    config: Annotated[
        Path | None, typer.Argument(help="A TOML workload or a model's config.json. Default: Llama-3.1-70B's MLP.")
    ] = None,
    collective: Annotated[str | None, typer.Option(help=f"Predict one of {', '.join(COLLECTIVES)} instead.")] = None,
    size: Annotated[str | None, typer.Option("--bytes", help="The collective's full array: 8388608, or 8M.")] = None,
    library: Annotated[str | None, typer.Option(help="The collective's library: nccl (default) or distgemm.")] = None,
    gpu: Annotated[str | None, typer.Option(help=f"Default: {', '.join(DEFAULT_GPUS)}; H100 for a collective.")] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=MAX_RANKS, help="Default: 2 to 72; 8 for a collective.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(help="Override the workload's token counts.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Predict this many decoder layers instead.")] = None,
    as_json: Json = False,
) -> None:
    """Predict the time of a workload, or of one collective, on each NVLink generation. Needs no GPU."""
    if collective is not None:
        if config is not None or tokens is not None or layers is not None:
            raise ValueError("give either a workload (CONFIG, --tokens, --layers) or --collective, not both")
        if size is None:
            raise ValueError("--collective needs the size of the full array, such as --bytes 8M")
        topology = DeviceTopology.from_name(gpu or "H100")
        world_size = ranks or MAX_CALIBRATED_WORLD_SIZE
        row = predict_collective(collective, _parse_bytes(size), topology, world_size, library or "nccl")
        if as_json:
            _print_collective_json(row, topology, world_size)
        else:
            _print_collective(row, topology, world_size)
        return

    if size is not None or library is not None:
        raise ValueError("--bytes and --library describe a collective: add one, such as --collective all_reduce")
    workload, model_config = (DEFAULT_WORKLOAD, None) if config is None else load_workload_and_config(config)
    decoder = None
    if layers:
        decoder = DecoderShape.from_config(model_config or make_model_config(workload), workload.hidden, layers)
    if tokens is not None:
        workload = replace(workload, tokens=(tokens,))
    gpu_names = [gpu] if gpu else DEFAULT_GPUS
    topologies = [DeviceTopology.from_name(name) for name in gpu_names]
    world_sizes = [ranks] if ranks else sorted({*DEFAULT_WORLD_SIZES, workload.ranks or MAX_CALIBRATED_WORLD_SIZE})
    predictions = {
        (topology, world_size): predict_workload(workload, topology, world_size, decoder)
        for topology in topologies
        for world_size in world_sizes
    }
    if as_json:
        print(serialize_results(*predictions.values()))
    else:
        layer_name = "MoE" if workload.experts else "MLP"
        if layers:
            layer_name = "1 decoder layer" if layers == 1 else f"{layers} decoder layers"
        _print_workload(workload, layer_name, topologies, world_sizes, predictions)


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})\s*(?:([KMG])(?:iB)?)?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"--bytes is {text!r}: use an integer, with K, M or G for powers of 1024, such as 8M")
    digits, suffix = match.groups(default="")
    return int(digits) * SIZE_MULTIPLIERS[suffix.upper()]


def _print_collective_json(row: CollectiveTime, topology: DeviceTopology, world_size: int) -> None:
    document = {
        "collective": row.collective,
        "bytes": row.bytes,
        "library": row.library,
        "path": row.path,
        **asdict(make_predicted_setting(topology, world_size)),
        "time_us": row.time_us,
        "algbw_gbs": row.algbw_gbs,
        "busbw_gbs": row.busbw_gbs(world_size),
    }
    print(json.dumps(document, indent=2))


def _print_collective(row: CollectiveTime, topology: DeviceTopology, world_size: int) -> None:
    busbw_gbs = row.busbw_gbs(world_size)
    peak_gbs = topology.get_nvlink_gbs(world_size)
    if peak_gbs:
        utilization = f"{busbw_gbs / peak_gbs:.0%} of {peak_gbs:g} GB/s on NVLink {topology.nvlink}"
    else:
        utilization = "over PCIe"
    library = row.library if row.library == "nccl" else f"{row.library} ({row.path} path)"
    print(f"Predicted: {row.collective} of {row.bytes:,} bytes on {world_size} x {topology.name} with {library}")
    print(f"  time   {row.time_us:,.1f} us")
    print(f"  algbw  {row.algbw_gbs:.1f} GB/s")
    print(f"  busbw  {busbw_gbs:.1f} GB/s, {utilization}")
    if world_size > MAX_CALIBRATED_WORLD_SIZE:
        print(EXTRAPOLATION_NOTE)


def _print_workload(
    workload: Workload,
    layer_name: str,
    topologies: list[DeviceTopology],
    world_sizes: list[int],
    predictions: dict[tuple[DeviceTopology, int], Results],
) -> None:
    """Print a table for each token count, with a row for each world size and a column for each GPU."""
    console = Console(markup=False, emoji=False)
    for num_tokens in workload.tokens:
        print(f"Predicted: {workload.name}, {layer_name} forward, {num_tokens} tokens, {workload.weight_format}")
        gpu_columns = [Column(_format_heading(topology), justify="right") for topology in topologies]
        table = Table("ranks", "", *gpu_columns, box=box.HORIZONTALS)
        for world_size in world_sizes:
            label = f"{world_size} *" if world_size > MAX_CALIBRATED_WORLD_SIZE else str(world_size)
            cells = [_format_cell(predictions[topology, world_size], num_tokens) for topology in topologies]
            table.add_row(label, CELL_LEGEND, *cells, end_section=True)
        console.print(table)
    if max(world_sizes) > MAX_CALIBRATED_WORLD_SIZE:
        print(f"* {EXTRAPOLATION_NOTE}")


def _format_heading(topology: DeviceTopology) -> str:
    interconnect = f"NVLink {topology.nvlink}" if topology.nvlink else "PCIe"
    return f"{topology.name}\n{interconnect}"


def _format_cell(results: Results, num_tokens: int) -> str:
    """Return one line for each line of `CELL_LEGEND`."""
    layer_rows = [row for row in results.workloads if row.tokens == num_tokens and row.operation in LAYER_OPERATIONS]
    rows_by_library = {row.library: row for row in layer_rows}
    row = rows_by_library["distgemm"]
    bound = "GEMM" if row.gemm_us >= row.wire_us else "comm"
    speedup = rows_by_library["baseline"].time_us / row.time_us
    return f"{row.gemm_us:,.0f}\n{row.wire_us:,.0f}\n{bound}\n{row.time_us:,.0f}\n{speedup:.2f}x"
