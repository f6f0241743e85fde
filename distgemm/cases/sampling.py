"""This module draws the random sizes and data from which the `sample_*` functions build calls with exact results."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.comm.group import Group

VARIANT_COUNT = 3  # sets of data for each call
SAMPLE_DTYPE = torch.bfloat16
SAMPLE_WIDTH = 128  # features of each GEMM and norm
MAX_LOW_LATENCY_ROWS = 8


class SampledCase(NamedTuple):
    """A sampled case is this rank's side of one call. Dimension 0 of each tensor indexes VARIANT_COUNT data sets."""

    run: Callable[..., Tensor]  # takes one variant of each of `inputs`
    inputs: list[Tensor]
    expected: Tensor


class CaseSampler:
    """A sampler draws sizes of fewer than `max_rows` rows per rank, and data of -1, 0 and 1.

    All ranks use the same seed and make the same draws in the same order, so each knows the data of all the others.
    The argument `path` is the algorithm that the call will be forced to use.
    """

    def __init__(self, group: Group, seed: int, max_rows: int) -> None:
        self.group = group
        self.max_rows = max_rows
        self.random = Random(seed)
        self._generator = torch.Generator(group.device).manual_seed(seed)

    def draw_ternary(self, *shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, generator=self._generator, device=self.group.device, dtype=SAMPLE_DTYPE)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.group.device, dtype=torch.float32)

    def draw_rank_inputs(self, *shape: int) -> Tensor:
        """Return every rank's input, as [world_size, VARIANT_COUNT, *shape]."""
        return self.draw_ternary(self.group.size, VARIANT_COUNT, *shape)

    def draw_row_count(self, path: str) -> int:
        """Return an odd count, because each further power of two in a size would compile another kernel."""
        limit = min(MAX_LOW_LATENCY_ROWS, self.max_rows) if path == "packets" else self.max_rows
        return self.random.randrange(1, limit, 2)

    def draw_column_count(self) -> int:
        """Return a row length that is a multiple of 16 bytes or, for a quarter of the calls, odd."""
        column_count = 8 * self.random.randint(1, 24)
        if self.random.random() < 0.25:
            column_count += 1
        return column_count

    def draw_split_sizes(self, path: str) -> list[int]:
        """Return each rank's row count. Half of the calls have equal shards; the rest uneven ones, some empty."""
        if self.random.random() < 0.5:
            return [self.draw_row_count(path)] * self.group.size
        split_sizes = []
        for _ in range(self.group.size):
            row_count = self.draw_row_count(path)
            is_empty = self.random.random() >= 0.8
            split_sizes.append(0 if is_empty else row_count)
        return split_sizes

    def get_local_shard(self, variants: Tensor, split_sizes: list[int]) -> Tensor:
        """Return this rank's rows of `variants`, which is [VARIANT_COUNT, sum(split_sizes), ...]."""
        return variants.split(split_sizes, 1)[self.group.rank]
