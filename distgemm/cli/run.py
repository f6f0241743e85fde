"""The command `distgemm run`."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from distgemm.bench.layers.base import AccuracyResult
from distgemm.bench.layers.decoder import PASSES, DecoderConfig, DecoderTime, compute_learning_curves, make_model_config
from distgemm.bench.results import Results, WorkloadTime, serialize_results
from distgemm.bench.run import DecoderResults, run_decoder, run_workload
from distgemm.bench.shapes import parse_tokens
from distgemm.bench.workload import BUILTIN_WORKLOAD
from distgemm.bench.workload_files import load_workload_and_config
from distgemm.cli.options import Json, Mode, Ranks, parse_choices
from distgemm.cli.ranks import is_rank_zero, run_on_ranks
from distgemm.cli.tables import print_setting, print_table

HEADINGS = (
    "operation",
    "library",
    "tokens",
    "time µs",
    "TFLOP/s",
    "MB sent",
    "busbw GB/s",
    "gemm µs",
    "comm µs",
    "exposed µs",
    "hidden",
)
MAX_SIMULATED_RANKS = 8
BASELINES_BY_MODE = {
    "cpu": "torch with gloo",
    "sliced": "cuBLAS with distgemm's unfused collectives",
    "scale": "cuBLAS with copy-engine transfers; pipeline: the same, shard by shard",
}


def run(
    config: Annotated[Path | None, typer.Argument(help="A TOML workload, or a Hugging Face config.json.")] = None,
    ranks: Ranks = None,
    mode: Mode = None,
    as_json: Json = False,
    tokens: Annotated[str | None, typer.Option(help="Override the token counts (comma-separated).")] = None,
    format: Annotated[str | None, typer.Option(help="Override the weight format.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Check and time the backward pass too.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="Time this many decoder layers instead.")] = None,
    passes: Annotated[str, typer.Option(help="With --layers: the passes to time.")] = ",".join(PASSES),
    whole: Annotated[bool, typer.Option("--whole", help="With --layers: add the embedding, head and loss.")] = False,
    compiled: Annotated[bool, typer.Option("--compile", help="With --layers: compile both models.")] = False,
    peers: Annotated[
        bool, typer.Option("--peers", help="With --layers: time compiled transformers and Liger too.")
    ] = False,
    learn: Annotated[
        int | None, typer.Option(min=10, help="With --layers: train this many steps, also in FP8.")
    ] = None,
) -> None:
    """Check an MLP, an MoE layer or decoder layers against one device, and time them against torch."""
    workload = BUILTIN_WORKLOAD
    model_config = None
    if config:
        workload, model_config = load_workload_and_config(config)
    token_counts = tuple(parse_tokens(tokens)) if tokens else workload.tokens
    workload = replace(workload, tokens=token_counts, format=format or workload.format)
    pass_names = tuple(parse_choices("--passes", passes, PASSES))
    if backward and (layers or workload.format):
        raise ValueError("--backward needs an unquantized MLP or MoE layer. With --layers, use --passes train")

    if not layers:
        if whole or compiled or peers or learn or pass_names != PASSES:
            raise ValueError("--passes, --whole, --compile, --peers and --learn need --layers")
        results, checks = run_on_ranks(
            lambda group: run_workload(group, workload, backward), ranks, mode, workload.ranks
        )
        if is_rank_zero():
            _print_workload_results(results, as_json)
        _report_checks(checks, as_json)
        return

    decoder = DecoderConfig(model_config or make_model_config(workload), layers, pass_names, whole, compiled, peers)
    default_ranks = max(torch.cuda.device_count(), 1)
    if mode in ("sliced", "scale"):
        default_ranks = workload.ranks or MAX_SIMULATED_RANKS
    if learn:
        losses = run_on_ranks(
            lambda group: compute_learning_curves(group, workload, decoder, learn), ranks, mode, default_ranks
        )
        if is_rank_zero():
            _print_losses(losses, as_json)
        return
    decoder_results = run_on_ranks(lambda group: run_decoder(group, workload, decoder), ranks, mode, default_ranks)
    if is_rank_zero():
        _print_decoder_results(decoder_results, as_json)
    _report_checks(decoder_results.checks, as_json)


def _report_checks(checks: list[AccuracyResult], as_json: bool) -> None:
    """Print the checks on rank 0. If one failed, every rank exits with status 1."""
    if is_rank_zero():
        for check in checks:
            print(check, file=sys.stderr if as_json else sys.stdout)
    if not all(check.passed for check in checks):
        raise typer.Exit(1)


def _print_workload_results(results: Results, as_json: bool) -> None:
    if as_json:
        print(serialize_results(results))
        return
    print_setting(results.setting)
    print_table(HEADINGS, [_format_row(row) for row in results.workloads], num_label_columns=2)
    print(f"Figures are per rank. baseline: {BASELINES_BY_MODE.get(results.setting.mode, 'cuBLAS with NCCL')}.")
    if any(row.library == "apart" for row in results.workloads):
        print("apart: unfused dg.linear and dg.all_reduce.")
    if results.setting.mode == "cpu":
        print("On CPUs distgemm also computes with torch and gloo, and overlaps nothing.")


def _format_row(row: WorkloadTime) -> tuple[str, ...]:
    return (
        row.operation,
        row.library,
        str(row.tokens),
        f"{row.time_us:.1f}",
        f"{row.tflops:.3g}",
        f"{row.wire_bytes / 1e6:.3g}",
        f"{row.busbw_gbs:.3g}",
        f"{row.gemm_us:.1f}",
        f"{row.wire_us:.1f}",
        f"{row.exposed_us:.1f}",
        f"{row.hidden:.0%}",
    )


def _print_decoder_results(results: DecoderResults, as_json: bool) -> None:
    if as_json:
        document = {
            "setting": asdict(results.setting),
            "decoder": [row._asdict() for row in results.times],
            "layer": [asdict(row) for row in results.layer_times],
        }
        print(json.dumps(document))
        return
    print_setting(results.setting)
    if results.times:
        table_rows = [
            (row.operation, str(row.tokens), f"{row.time_us:.0f}", *_format_peer(row.transformers_us, row.time_us))
            for row in results.times
        ]
        print_table(("pass", "tokens", "time µs", "transformers µs", "speedup"), table_rows, num_label_columns=1)
        print("transformers runs unsharded and unquantized on one device. On GPUs, decode is a CUDA graph.")
    if peer_rows := [table_row for row in results.times for table_row in _format_peer_rows(row)]:
        print_table(("pass", "library", "tokens", "time µs", "our speedup", "peak GB"), peer_rows, num_label_columns=2)
    if results.layer_times:
        print_table(HEADINGS, [_format_row(row) for row in results.layer_times], num_label_columns=2)
        print("Figures are per layer and rank. baseline: the same shards with torch's GEMMs and serial all-reduces.")


def _format_peer(peer_us: float, time_us: float) -> tuple[str, str]:
    return f"{peer_us:.0f}", f"{peer_us / time_us:.2f}×"


def _format_peer_rows(row: DecoderTime) -> list[tuple[str, ...]]:
    """Return a row for each library of `--peers`."""
    times_us = {"distgemm": row.time_us, "transformers": row.transformers_us, **row.peers_us}
    return [
        (
            row.operation,
            library,
            str(row.tokens),
            *_format_peer(times_us[library], row.time_us),
            "" if peak_bytes is None else f"{peak_bytes / 1e9:.2f}",
        )
        for library, peak_bytes in row.peak_bytes.items()
    ]


def _print_losses(losses_by_precision: dict[str, list[float]], as_json: bool) -> None:
    """Print each precision's loss, and its difference from that of the first precision."""
    if as_json:
        print(json.dumps({"losses": losses_by_precision}))
        return
    final_losses = {name: fmean(losses[-len(losses) // 10 :]) for name, losses in losses_by_precision.items()}
    reference_loss = next(iter(final_losses.values()))
    rows = [
        (name, f"{losses_by_precision[name][0]:.4f}", f"{final_loss:.4f}", f"{final_loss / reference_loss - 1:+.2%}")
        for name, final_loss in final_losses.items()
    ]
    print_table(("precision", "first loss", "mean of the last tenth", "difference"), rows, num_label_columns=1)
