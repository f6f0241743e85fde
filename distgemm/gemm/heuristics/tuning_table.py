"""This module reads and serializes the table of configurations that `distgemm tune` measured on this machine."""

import json
import logging
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from distgemm.file_io import parse_json_object, read_bytes, wrap_parse_errors
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.tiles import get_candidates
from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

logger = logging.getLogger(__name__)

VERSION = 1
TuningTable = dict[str, GemmConfig]


class _StoredConfig(msgspec.Struct, forbid_unknown_fields=True):
    """This is the schema of an entry. It maps each field of `GemmConfig` to its key in the file."""

    block_m: int = msgspec.field(name="height")
    block_n: int = msgspec.field(name="width")
    block_k: int = msgspec.field(name="depth")
    warp_specialized: bool = msgspec.field(name="specialized", default=False)
    split_k: int = msgspec.field(name="splits", default=1)
    num_ctas: int = msgspec.field(name="ctas", default=1)
    ctas_per_sm: int = msgspec.field(name="resident", default=1)
    warpgroups_k: int = msgspec.field(name="deep", default=1)
    cluster_k: int = msgspec.field(name="joined", default=1)
    active_n: int = msgspec.field(name="used", default=0)
    cluster_m: int = msgspec.field(name="below", default=1)
    cluster_n: int = msgspec.field(name="beside", default=1)


def get_table_path() -> Path:
    """Return `$DISTGEMM_TUNING`, or the default path."""
    return Path(os.environ.get("DISTGEMM_TUNING") or "~/.cache/distgemm/tuning.json").expanduser()


def make_table_key(problem: GemmProblem, target: Target) -> str:
    """Return the key of a problem's entry. Values of M with the same tile counts share an entry."""
    m_granularity = 16 if problem.m <= 32 else 64
    rounded_m = cdiv(problem.m, m_granularity) * m_granularity
    operand_types = problem.mma_kind
    if problem.blockwise_scaled:
        operand_types += " in blocks"
    if problem.weight_encoding:
        operand_types += f" by {problem.weight_encoding.bits:g}-bit {problem.weight_encoding.kind}"
    return f"sm_{target.arch}, {target.sms} SMs, {operand_types}, {rounded_m}x{problem.n}x{problem.k}"


def find_tuned_config(problem: GemmProblem, target: Target) -> GemmConfig | None:
    """Return the table's configuration for a standalone GEMM with one batch, or None.

    An entry is used only if it is one of the problem's candidates, so no table can select an invalid kernel.
    """
    key = make_table_key(problem, target)
    config = _read_cached_table(get_table_path()).get(key)
    if config is None or not problem.is_standalone or problem.batches != 1:
        return None
    if config not in get_candidates(problem, target):
        logger.debug("ignoring the tuning table's entry %r: %r is not a candidate", key, config)
        return None
    return config


def read_table(path: Path) -> TuningTable:
    """Return the table in the file at `path`, or an empty table if there is no such file.

    Raises:
        ValueError: the file is not a valid tuning table.
    """
    if not path.exists():
        return {}
    with wrap_parse_errors(f"{path} is not a tuning table", "Delete it, and run `distgemm tune` again"):
        document = parse_json_object(read_bytes(path))
        if document["version"] != VERSION:
            raise ValueError(f"it has version {document['version']!r:.20}, and this distgemm reads version {VERSION}")
        return {key: _parse_entry(key, entry) for key, entry in document["plans"].items()}


_read_cached_table = cache(read_table)


def _parse_entry(key: str, entry: Any) -> GemmConfig:
    try:
        stored_config = msgspec.convert(entry, _StoredConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"the entry {key!r} is invalid: {error}") from error
    return GemmConfig(**msgspec.structs.asdict(stored_config))


def serialize_table(table: TuningTable) -> str:
    """Return `table` as JSON, sorted by key."""
    entries = {key: msgspec.to_builtins(_StoredConfig(**asdict(table[key]))) for key in sorted(table)}
    return json.dumps({"version": VERSION, "plans": entries}, indent=1)
