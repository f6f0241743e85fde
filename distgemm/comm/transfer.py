"""This module describes collectives independently of their transport, and divides rows among ranks.

Every collective sends each peer one slice of a flattened input, and receives one slice of the output from each.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.comm.signature import compute_digest
from distgemm.int_math import cdiv


class Slice(NamedTuple):
    """Describes a contiguous range of elements."""

    start: int
    size: int


EMPTY_SLICE = Slice(start=0, size=0)


class CollectiveDesc(NamedTuple):
    """Describes one rank's side of a collective. A rank whose two slices are None does not take part."""

    signature: int
    sends: tuple[Slice | None, ...]  # of the input, by destination rank
    receives: tuple[Slice | None, ...]  # of the output, by source rank
    shape: tuple[int, ...]  # of the output
    op: str | None = None  # "sum" or "max" to reduce the received slices, or None to copy them

    def compute_size_check(self, rank: int, peer: int) -> int:
        """Return a digest that is the same on `rank` and `peer` if they agree on the size in each direction."""
        send_size = (self.sends[peer] or EMPTY_SLICE).size
        recv_size = (self.receives[peer] or EMPTY_SLICE).size
        return compute_digest([send_size, recv_size] if rank < peer else [recv_size, send_size])

    @property
    def peers(self) -> list[int]:
        """The ranks that take part."""
        return [peer for peer, send_slice in enumerate(self.sends) if send_slice is not None]


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def sizes_to_slices(sizes: Sequence[int], unit: int = 1) -> tuple[Slice, ...]:
    """Return consecutive slices from 0, of `size * unit` elements for each size."""
    starts = accumulate(sizes, initial=0)
    return tuple(Slice(start * unit, size * unit) for start, size in zip(starts, sizes, strict=False))


def describe_all_gather(signature: int, shards: Sequence[Slice], rank: int, shape: Sequence[int]) -> CollectiveDesc:
    """Describe an all-gather into an output of `shape`, in which rank r's input becomes `shards[r]`."""
    local_input = Slice(start=0, size=shards[rank].size)
    return CollectiveDesc(
        signature=signature, sends=(local_input,) * len(shards), receives=tuple(shards), shape=tuple(shape)
    )


def describe_reduce_scatter(
    signature: int, shards: Sequence[Slice], rank: int, shape: Sequence[int], op: str
) -> CollectiveDesc:
    """Describe a reduce-scatter into an output of `shape`, in which rank r reduces `shards[r]` of every input."""
    local_output = Slice(start=0, size=shards[rank].size)
    return CollectiveDesc(
        signature=signature, sends=tuple(shards), receives=(local_output,) * len(shards), shape=tuple(shape), op=op
    )


def chunk_sizes(total: int, world_size: int, multiple: int = 1) -> tuple[int, ...]:
    """Split `total` as `torch.chunk` does, at multiples of `multiple`. The last ranks get less, or nothing."""
    shard_size = cdiv(total, world_size * multiple) * multiple
    return tuple(max(0, min(shard_size, total - rank * shard_size)) for rank in range(world_size))


def check_sizes(name: str, sizes: Sequence[int], world_size: int) -> tuple[int, ...]:
    """Return the argument called `name` as a tuple. Raises ValueError unless it has one size >= 0 for each rank."""
    # Under torch.compile a symbolic size is an instance of int, and converting it would make it a constant.
    sizes = tuple([size if isinstance(size, int) else int(size) for size in sizes])
    if len(sizes) != world_size or any(size < 0 for size in sizes):
        raise ValueError(f"{name}={list(sizes)} must have one non-negative size for each of {world_size} ranks")
    return sizes


def get_gather_sizes(num_rows: int, sizes: Sequence[int] | None, rank: int, world_size: int) -> tuple[int, ...]:
    """Return every rank's row count in an all-gather to which this rank contributes `num_rows`."""
    if sizes is None:
        return (num_rows,) * world_size
    sizes = check_sizes("sizes", sizes, world_size)
    if sizes[rank] != num_rows:
        raise ValueError(f"sizes={list(sizes)} gives rank {rank} a shard of {sizes[rank]}, but its x has {num_rows}")
    return sizes


def get_scatter_sizes(
    num_rows: int, sizes: Sequence[int] | None, world_size: int, name: str = "sizes"
) -> tuple[int, ...]:
    """Return every rank's row count when `num_rows` are scattered. Errors call the `sizes` argument `name`."""
    if sizes is None:
        if num_rows % world_size:
            suggestion = list(chunk_sizes(num_rows, world_size))
            raise ValueError(
                f"a dimension of size {num_rows} is not divisible by world_size={world_size}: "
                f"pass {name}, such as {suggestion}"
            )
        return (num_rows // world_size,) * world_size
    sizes = check_sizes(name, sizes, world_size)
    if sum(sizes) != num_rows:
        raise ValueError(f"{name}={list(sizes)} sums to {sum(sizes)}, but x has {num_rows}")
    return sizes
