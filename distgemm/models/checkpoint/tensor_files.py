"""This module stores a training state's tensors as each rank's chunks, in files that load on any world size.

The files have the layout of torch's `HuggingFaceStorageWriter`: a header gives the offsets of each chunk in its tensor.
torch's own writer and reader are not used, since they hold a rank's whole state in memory and ignore missing chunks.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from distgemm.comm.transfer import sizes_to_slices
from distgemm.file_io import MIB, wrap_parse_errors
from distgemm.models.checkpoint.rank_coordination import run_on_all_ranks, run_on_rank_zero
from distgemm.models.checkpoint.regions import Region, iter_regions
from distgemm.models.checkpoint.safetensors_io import open_safetensors, split_into_batches, write_safetensors

SHARDING_KEY = "DCP_SHARDING_INFO"
MIN_BATCH_BYTES = 16 * MIB  # so that small tensors share a file


class Chunk(NamedTuple):
    """A chunk is a rectangular region of the tensor named `key`."""

    key: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorAlias(NamedTuple):
    """An alias presents a stored tensor, or one of the equal sections of its rows, under another key and shape."""

    stored_key: str
    stored_shape: tuple[int, ...]
    merged_shape: tuple[int, ...]  # of a section; see `regions.py`
    section: int = 0
    num_sections: int = 1


class ChunkMetadata(msgspec.Struct):
    """This is the schema of a chunk's entry under `SHARDING_KEY`, in the metadata of a safetensors header."""

    saved_offsets: tuple[int, ...]


class FileRecord(NamedTuple):
    """This record holds what state.json says about a file."""

    size: int
    checksum: int


def copy_to_host(tensor: Tensor) -> Tensor:
    """Return a contiguous CPU copy, which shares no memory and has no pending conjugation or negation."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def compute_file_checksum(file: Path) -> int:
    """Return the CRC-32 of `file`."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(MIB):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_tensors(directory: Path, tensors: dict[str, Tensor]) -> dict[str, FileRecord]:
    """Write each distinct chunk once, from one of the ranks that hold it. Every launched rank must call it.

    Returns:
        The files that this rank wrote, by name.
    """
    local_chunks = run_on_all_ranks(partial(_get_local_chunks, tensors))
    chunks_by_rank: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(list(local_chunks), chunks_by_rank, dst=0)
    writer_ranks = run_on_rank_zero(partial(_assign_writers, chunks_by_rank))
    assigned = {chunk: values for chunk, values in local_chunks.items() if writer_ranks[chunk] == dist.get_rank()}
    return run_on_all_ranks(partial(_write_chunks, directory, assigned))


def _get_local_chunks(tensors: dict[str, Tensor]) -> dict[Chunk, Tensor]:
    """Return the chunk that this rank holds of each tensor, with its values. Empty shards are left out."""
    chunks = {}
    for key, tensor in tensors.items():
        values = tensor.detach()
        offsets = (0,) * tensor.dim()
        if tensor.numel() == 0:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        elif isinstance(values, DTensor):
            if values.device_mesh.get_coordinate() is None or values.to_local().numel() == 0:
                continue
            (metadata,) = values.__create_chunk_list__()
            offsets = tuple(metadata.offsets)
            values = values.to_local()
        chunk = Chunk(key=key, offsets=offsets, shape=tuple(values.shape), dtype=values.dtype)
        chunks[chunk] = values
    return chunks


def _assign_writers(chunks_by_rank: list[list[Chunk]]) -> dict[Chunk, int]:
    """Give each chunk to the holder that has the fewest bytes to write, so that replicas share the work."""
    holders = defaultdict(list)
    for rank, chunks in enumerate(chunks_by_rank):
        for chunk in chunks:
            holders[chunk].append(rank)
    assigned_bytes = [0] * len(chunks_by_rank)
    writer_ranks = {}
    for chunk, ranks in holders.items():
        writer_rank = min(ranks, key=assigned_bytes.__getitem__)
        writer_ranks[chunk] = writer_rank
        assigned_bytes[writer_rank] += chunk.nbytes
    return writer_ranks


def _write_chunks(directory: Path, chunks: dict[Chunk, Tensor]) -> dict[str, FileRecord]:
    """Write the chunks, one batch to a file, so that only one batch at a time is copied to the host."""
    batches = split_into_batches(list(chunks), lambda chunk: chunk.nbytes, MIN_BATCH_BYTES)
    records = {}
    for number, batch in enumerate(batches, 1):
        file = directory / f"shard-{dist.get_rank() + 1:05}-model-{number:05}-of-{len(batches):05}.safetensors"
        sharding = {chunk.key: {"saved_offsets": chunk.offsets} for chunk in batch}
        host_tensors = {chunk.key: copy_to_host(chunks[chunk]) for chunk in batch}
        write_safetensors(file, host_tensors, {SHARDING_KEY: json.dumps(sharding)})
        host_tensors.clear()
        records[file.name] = FileRecord(size=file.stat().st_size, checksum=compute_file_checksum(file))
    return records


class ChunkReader:
    """A reader indexes the chunks in a directory's files. Creating it checks the files' sizes and headers."""

    def __init__(self, directory: Path, sizes: dict[Path, int]) -> None:
        self._files: defaultdict[str, dict[Chunk, Path]] = defaultdict(dict)  # of each tensor's chunks
        self.aliases: dict[str, TensorAlias] = {}  # they take precedence over stored keys
        dtypes: dict[str, torch.dtype] = {}
        for file, size in sizes.items():
            with open_safetensors(file) as tensors:
                if file.stat().st_size != size:
                    raise ValueError(f"it has {file.stat().st_size} bytes, but was saved with {size!r}")
                with wrap_parse_errors(f"a header in {directory} is damaged"):
                    for chunk in _parse_chunks(tensors, dtypes):
                        self._files[chunk.key][chunk] = file
        if unlisted_files := set(directory.glob("*.safetensors")) - sizes.keys():
            raise ValueError(f"{min(unlisted_files)} is not listed as a part of this checkpoint")

    def check_tensor(self, key: str, shape: list[int]) -> torch.dtype:
        """Return the dtype of tensor `key`, or raise ValueError unless its chunks tile `shape`."""
        if alias := self.aliases.get(key):
            key = alias.stored_key
            shape = list(alias.stored_shape)
        chunks = self._files[key]
        if not chunks:
            raise ValueError(f"the files do not hold {key}")
        ends = [[offset + size for offset, size in zip(chunk.offsets, chunk.shape, strict=True)] for chunk in chunks]
        stored_shape = [max(dim_ends) for dim_ends in zip(*ends, strict=True)]
        if stored_shape != shape and (all(shape) or any(chunk.nbytes for chunk in chunks)):
            raise ValueError(f"{key} has shape {shape}, but {stored_shape} in the files")
        # The distinct chunks tile the tensor if they lie on a grid without gaps, and have all its elements.
        blocks = {tuple(zip(chunk.offsets, chunk.shape, strict=True)) for chunk in chunks if chunk.nbytes}
        ranges_by_dim = [tuple(sorted(set(ranges))) for ranges in zip(*blocks, strict=True)]
        is_grid = all(ranges == sizes_to_slices([size for _, size in ranges]) for ranges in ranges_by_dim)
        element_count = sum(math.prod(size for _, size in block) for block in blocks)
        if not is_grid or element_count != math.prod(shape):
            file_names = ", ".join(sorted(file.name for file in chunks.values()))
            raise ValueError(f"the files hold only parts of {key}: {file_names}")
        return next(iter(chunks)).dtype

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        """Overwrite the local shard of each tensor. Only the pages that hold that shard are read."""
        copies_by_file = defaultdict(list)
        for local_chunk, values in _get_local_chunks(tensors).items():
            shape = tuple(tensors[local_chunk.key].shape)
            alias = self.aliases.get(local_chunk.key, TensorAlias(local_chunk.key, shape, shape))
            for stored_chunk, file in self._files[alias.stored_key].items():
                for local, stored in _iter_region_pairs(local_chunk, shape, stored_chunk, alias):
                    destination = values[local.slices].view(local.shape)[_compute_overlap(local, stored)]
                    if destination.numel():
                        copies_by_file[file].append((stored_chunk, stored, local, destination))
        for file, copies in copies_by_file.items():
            # Mapped pages stay resident until the file is closed, so a large file is opened once for each batch.
            for batch in split_into_batches(copies, lambda copy: copy[0].nbytes, MIN_BATCH_BYTES):
                with open_safetensors(file) as stored_tensors:
                    for stored_chunk, stored, local, destination in batch:
                        source = stored_tensors.get_tensor(stored_chunk.key)[stored.slices].view(stored.shape)
                        destination.copy_(source[_compute_overlap(stored, local)])


def _iter_region_pairs(
    local_chunk: Chunk, shape: tuple[int, ...], stored_chunk: Chunk, alias: TensorAlias
) -> Iterator[tuple[Region, Region]]:
    """Yield each region of a local chunk with each region of a stored one, both in `alias.merged_shape`."""
    if not (local_chunk.nbytes and stored_chunk.nbytes):
        return
    stored_merged_shape = alias.merged_shape
    if alias.num_sections > 1:
        stored_merged_shape = (alias.num_sections * alias.merged_shape[0], *alias.merged_shape[1:])
    for stored in iter_regions(stored_chunk.offsets, stored_chunk.shape, alias.stored_shape, stored_merged_shape):
        if alias.section:
            first_row = stored.offsets[0] - alias.section * alias.merged_shape[0]
            stored = stored._replace(offsets=(first_row, *stored.offsets[1:]))
        for local in iter_regions(local_chunk.offsets, local_chunk.shape, shape, alias.merged_shape):
            yield local, stored


def verify_checksums(checksums: dict[Path, int]) -> None:
    """Raise ValueError if one of the files assigned to this rank has changed. The ranks read each file once."""
    files = sorted(checksums)
    if dist.is_initialized():
        files = files[dist.get_rank() :: dist.get_world_size()]
    for file in files:
        checksum = compute_file_checksum(file)
        if checksum != checksums[file]:
            raise ValueError(f"{file} is damaged: its CRC-32 is {checksum}, but it was saved with {checksums[file]}")


def _parse_chunks(tensors: Any, dtypes: dict[str, torch.dtype]) -> Iterable[Chunk]:
    """Yield the chunks in an open safetensors file. `dtypes` caches the torch dtype of each safetensors dtype."""
    sharding = msgspec.json.decode(tensors.metadata()[SHARDING_KEY], type=dict[str, ChunkMetadata])
    for key in tensors.offset_keys():
        header = tensors.get_slice(key)
        if header.get_dtype() not in dtypes:
            dtypes[header.get_dtype()] = tensors.get_tensor(key).dtype  # This reads the tensor's first pages.
        shape = tuple(header.get_shape())
        offsets = sharding[key].saved_offsets
        if len(offsets) != len(shape):
            raise ValueError(f"{key} has saved_offsets={list(offsets)}, expected {len(shape)} integers")
        yield Chunk(key=key, offsets=offsets, shape=shape, dtype=dtypes[header.get_dtype()])


def _compute_overlap(region: Region, other: Region) -> tuple[slice, ...]:
    """Return the slices of `region` that `other` also covers."""
    slices = []
    for offset, other_offset, other_size in zip(region.offsets, other.offsets, other.shape, strict=True):
        start = other_offset - offset
        slices.append(slice(max(start, 0), max(start + other_size, 0)))
    return tuple(slices)
