"""This module reads and writes state.json, which lists a training state's files and holds all but its tensors.

Version 1 has the keys `folder`, `files` (their sizes) and `state`. Version 2 adds `version`, `checksums` (the CRC-32 of
each file) and `checksum` (the CRC-32 of the rest of state.json).
"""

import json
import reprlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distgemm.file_io import check_size_limit, parse_json_object, read_bytes, wrap_parse_errors
from distgemm.models.checkpoint.safetensors_io import MAX_MANIFEST_BYTES, resolve_in_directory
from distgemm.models.checkpoint.tensor_files import FileRecord

STATE_NAME = "state.json"
VERSION = 2
VERSION_1_KEYS = {"folder", "files", "state"}


class EncodedDict(msgspec.Struct):
    """This is the schema of a dict with string keys, as `encode_value` writes it."""

    pairs: list[tuple[str, Any]] = msgspec.field(name="dict")


class StateDocumentV1(msgspec.Struct):
    """This is the schema of a state.json of version 1."""

    directory_name: str = msgspec.field(name="folder")
    file_sizes: dict[str, int] = msgspec.field(name="files")
    state: EncodedDict


class StateDocumentV2(StateDocumentV1):
    """This is the schema of a state.json that has a `version` key."""

    checksums: dict[str, int]
    checksum: int


@dataclass(frozen=True)
class StateFile:
    """This record is a parsed state.json."""

    tensor_directory: Path
    sizes: dict[Path, int]
    checksums: dict[Path, int]  # empty in version 1
    tree: dict[str, Any]  # each value as `encode_value` gives it
    checksum: int  # of the content that was read
    saved_checksum: int | None  # None in version 1


def serialize_state_file(tensor_directory_name: str, records: dict[str, FileRecord], tree: Any) -> str:
    """Return the text of state.json, or raise ValueError if it would be too large to read."""
    document = {
        "version": VERSION,
        "folder": tensor_directory_name,
        "files": {name: record.size for name, record in records.items()},
        "checksums": {name: record.checksum for name, record in records.items()},
        "state": tree,
    }
    text = json.dumps({**document, "checksum": _compute_checksum(document)})
    with wrap_parse_errors(f"cannot save {STATE_NAME}", "Give long lists as tensors"):
        check_size_limit(MAX_MANIFEST_BYTES, text.encode())
    return text


def read_state_file(file: Path) -> StateFile:
    """Parse `file`, or raise ValueError if it is malformed or of a later version."""
    with wrap_parse_errors(file):
        document = parse_json_object(read_bytes(file, MAX_MANIFEST_BYTES))
        version = 1 if document.keys() <= VERSION_1_KEYS else document["version"]
        if version not in (1, VERSION):
            raise ValueError(
                f"it has version {reprlib.repr(version)}, and this distgemm reads versions 1 to {VERSION}; "
                "upgrade distgemm to load it"
            )
        parsed = msgspec.convert(document, StateDocumentV2 if "version" in document else StateDocumentV1)
        directory = resolve_in_directory(file.parent, parsed.directory_name)
        sizes = {resolve_in_directory(directory, name): size for name, size in parsed.file_sizes.items()}
        checksums = {}
        saved_checksum = None
        if isinstance(parsed, StateDocumentV2):
            checksums = {path: parsed.checksums[path.name] for path in sizes}
            saved_checksum = parsed.checksum
            del document["checksum"]  # It covers the rest of the document.
        return StateFile(
            tensor_directory=directory,
            sizes=sizes,
            checksums=checksums,
            tree=dict(parsed.state.pairs),
            checksum=_compute_checksum(document),
            saved_checksum=saved_checksum,
        )


def _compute_checksum(document: dict[str, Any]) -> int:
    """Return a CRC-32 that does not depend on the file's whitespace or encoding."""
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def encode_value(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON that keeps tuples and integer keys. Its tensors are added to `tensors`."""
    if isinstance(value, Tensor):
        if value.is_meta or value.layout != torch.strided or not _is_storable(value.dtype):
            raise ValueError(
                f"cannot save {key}, a tensor with device={value.device}, layout={value.layout} and "
                f"dtype={value.dtype}: give a dense tensor that has values, in a dtype that safetensors stores"
            )
        tensors[key] = value
        dtype_name = str(value.dtype).removeprefix("torch.")
        return {"tensor": [key, list(value.shape), dtype_name, isinstance(value, DTensor)]}
    if isinstance(value, dict):
        pairs = [
            [encode_value(name, key, tensors), encode_value(item, f"{key}/{name!r}", tensors)]
            for name, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [encode_value(item, f"{key}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if not isinstance(value, str | int | float | None):
        raise ValueError(
            f"cannot save {key}, a {type(value).__name__}: give tensors, numbers, strings, dicts, lists or tuples"
        )
    return value


def decode_value(value: Any, create_tensor: Callable[[str, list[int], bool], Any]) -> Any:
    """Invert `encode_value`. Each tensor becomes the result of `create_tensor(key, shape, is_sharded)`."""
    match value:
        case {"tensor": [key, shape, _, is_sharded]}:
            return create_tensor(key, shape, is_sharded)
        case {"dict": pairs}:
            return dict(decode_value(pairs, create_tensor))
        case {"tuple": items}:
            return tuple(decode_value(items, create_tensor))
        case list():
            return [decode_value(item, create_tensor) for item in value]
        case dict():
            raise ValueError(f"it has a malformed object with the keys {list(value)}")
    return value


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    """Return whether the installed safetensors can write `dtype`."""
    try:
        safetensors.torch.save({"probe": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, safetensors.SafetensorError):
        return False
    return True
