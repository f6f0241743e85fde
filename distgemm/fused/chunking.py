"""Split rows that do not fit the receive buffer into rounds.

Each round takes some rows from every rank's shard, so that all links stay busy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from distgemm.comm.transfer import chunk_sizes
from distgemm.int_math import cdiv


def plan_rounds(split_sizes: Sequence[int], max_rows_per_rank: int) -> list[tuple[int, ...]]:
    """Return the split sizes of each round: `result[round][rank]` rows, at most `max_rows_per_rank`."""
    num_rounds = cdiv(max(split_sizes), max_rows_per_rank)
    sizes_by_rank = [chunk_sizes(shard_rows, num_rounds) for shard_rows in split_sizes]
    return list(zip(*sizes_by_rank, strict=True))


def split_rounds(x: Tensor, rounds: Sequence[Sequence[int]]) -> list[Tensor]:
    """Split `x`, which holds all ranks' rows in rank order, into one tensor per round."""
    sizes_by_rank = zip(*rounds, strict=True)
    segments = x.split([size for rank_sizes in sizes_by_rank for size in rank_sizes])
    return [torch.cat(segments[index :: len(rounds)]) for index in range(len(rounds))]


def merge_rounds(results: Sequence[Tensor], rounds: Sequence[Sequence[int]]) -> Tensor:
    """Concatenate the rounds' results in rank order. This is the inverse of `split_rounds`."""
    segments_by_round = [result.split(list(sizes)) for result, sizes in zip(results, rounds, strict=True)]
    segments_by_rank = zip(*segments_by_round, strict=True)
    return torch.cat([segment for rank_segments in segments_by_rank for segment in rank_segments])
