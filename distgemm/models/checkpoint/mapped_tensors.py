"""This module maps one tensor of a safetensors file, at a cost that does not depend on the file's tensor count.

A handle from `safe_open` cannot do that. Opening one parses the whole header, and keeping one holds every page
that has been read in the process's memory.
"""

import json
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOAT_DTYPES | {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
LENGTH_BYTES = 8  # of the little-endian integer that gives the header's length


class StoredTensor(NamedTuple):
    """This record locates a tensor in a safetensors file."""

    file: Path
    file_version: tuple[int, int]  # from `_get_version`, when the header was read
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Return the location of each tensor in a file that `safe_open` has validated."""
    with open(file, "rb") as stream:
        version = _get_version(stream.fileno())
        header_bytes = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            file=file,
            file_version=version,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            offset=LENGTH_BYTES + header_bytes + start,
            nbytes=end - start,
        )
    return tensors


def map_tensor(name: str, stored: StoredTensor) -> Tensor:
    """Return a copy-on-write view of the file. Pages are read on first use, and unmapped with the tensor."""
    if stored.dtype not in DTYPES:
        raise ValueError(f"{name} in {stored.file} has {stored.dtype} values, which distgemm cannot read")
    dtype = DTYPES[stored.dtype]
    if not stored.nbytes:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    padding = stored.offset % mmap.ALLOCATIONGRANULARITY
    with open(stored.file, "rb", buffering=0) as stream:
        if _get_version(stream.fileno()) != stored.file_version:
            raise ValueError(f"{stored.file} changed while it was being loaded; load it again")
        pages = mmap.mmap(
            stream.fileno(), padding + stored.nbytes, offset=stored.offset - padding, access=mmap.ACCESS_COPY
        )
    if stored.offset % dtype.itemsize:  # Early versions of safetensors did not align tensors.
        return torch.frombuffer(pages, dtype=torch.uint8, offset=padding).clone().view(dtype).view(stored.shape)
    return torch.frombuffer(pages, dtype=dtype, offset=padding).view(stored.shape)


def _get_version(descriptor: int) -> tuple[int, int]:
    """Return the size and the modification time of an open file."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
