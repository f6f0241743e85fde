"""Tile schedulers map a work index to an output tile and a range of K tiles, and wait for the tile's inputs.

A tile row is all the tiles with the same `tile_m`. A raster group is `group_m` consecutive tile rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES, TILE_FLAG_OFFSET, DeviceComm, load_epoch, wait_chunks
from distgemm.kernels.struct import KernelStruct


class WorkTile(NamedTuple):
    """A work tile is one output tile, or one K split of it."""

    linear_index: tl.tensor  # The index of the output tile, in raster order.
    split: tl.tensor  # The split-K index.
    batch: tl.tensor
    tile_m: tl.tensor  # In tiles.
    tile_n: tl.tensor


@triton.jit
def divmod_u32(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the quotient and remainder by unsigned division, which takes fewer instructions. None divides by 1."""
    if divisor is None:
        return dividend, 0
    else:
        quotient = (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
        return quotient, dividend - quotient * divisor


@triton.jit
def _swizzle_tile(
    index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group_m: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return (tile_m, tile_n), column-major within each raster group, so that concurrent CTAs reuse loads in L2."""
    raster_group, index_in_group = divmod_u32(index, group_m * tiles_n)
    rows_in_group = tl.minimum(tiles_m - raster_group * group_m, group_m)
    tile_n, row_in_group = divmod_u32(index_in_group, rows_in_group)
    return raster_group * group_m + row_in_group, tile_n


@triton.jit
def _replace_tile_m(tile: WorkTile, tile_m: tl.tensor) -> WorkTile:
    return WorkTile(
        linear_index=tile.linear_index, split=tile.split, batch=tile.batch, tile_m=tile_m, tile_n=tile.tile_n
    )


class TileScheduler(KernelStruct):
    """This is the interface between a main loop and its tile scheduler. Subclasses define two more methods:

    - `get_tile(work_index)` returns a `WorkTile`.
    - `get_k_range(work_index)` returns (k_begin, k_end), in K tiles, with `k_end` exclusive.
    """

    count: int  # The number of work indices, or an upper bound if only the device knows it.

    @triton.jit
    def get_tile_count(self) -> tl.tensor:
        """Return the actual number of work indices."""
        return self.count

    @triton.jit
    def load_epoch(self) -> tl.tensor:
        """Load the flag value that `wait_for_inputs` waits for. A main loop calls this once."""
        return 0

    @triton.jit
    def wait_for_inputs(self, tile: WorkTile, epoch: tl.tensor) -> WorkTile:
        """Wait until the tile's inputs may be loaded. Loads must use the returned tile, which depends on the wait."""
        return tile


class SwizzledScheduler(TileScheduler):
    """This scheduler visits raster groups in order. It starts at tile row `first_tile_m`, and wraps around."""

    tiles_m: int
    tiles_n: int
    num_k_tiles: int
    group_m: int
    first_tile_m: int
    first_tile: int = 0  # Another launch computes the tiles before this linear index.
    split_k: int | None = None
    batch_tiles: int | None = None  # Tiles per batch, or None for one batch.

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        linear_index, split = divmod_u32(work_index, self.split_k)
        linear_index += self.first_tile
        if self.batch_tiles is None:
            batch = 0
            index_in_batch = linear_index
        else:
            batch, index_in_batch = divmod_u32(linear_index, self.batch_tiles)
        tile_m, tile_n = _swizzle_tile(index_in_batch, self.tiles_m, self.tiles_n, self.group_m)
        tile_m += self.first_tile_m
        tile_m = tl.where(tile_m < self.tiles_m, tile_m, tile_m - self.tiles_m)
        return WorkTile(linear_index=linear_index, split=split, batch=batch, tile_m=tile_m, tile_n=tile_n)

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        if self.split_k is None:
            return 0, self.num_k_tiles
        else:
            _, split = divmod_u32(work_index, self.split_k)
            k_begin, _ = divmod_u32(split * self.num_k_tiles, self.split_k)
            k_end, _ = divmod_u32((split + 1) * self.num_k_tiles, self.split_k)
            return k_begin, k_end

    @triton.jit
    def count_tiles_through(self, first_tile_m: tl.tensor, last_tile_m: tl.tensor) -> tl.tensor:
        """Return how many tiles, in raster order, complete the tile rows `first_tile_m` to `last_tile_m` inclusive."""
        first_position = (first_tile_m + self.tiles_m - self.first_tile_m) % self.tiles_m
        last_position = (last_tile_m + self.tiles_m - self.first_tile_m) % self.tiles_m
        # A range that wraps around includes the tile row that is computed last.
        wraps = last_position < first_position
        row_count = tl.where(wraps, self.tiles_m, (last_position // self.group_m + 1) * self.group_m)
        return tl.minimum(row_count, self.tiles_m) * self.tiles_n

    @triton.jit
    def get_raster_group_end(self, tile_m: tl.tensor) -> tl.tensor:
        """Return the tile row after the raster group that contains `tile_m`, without wrapping around."""
        return tile_m + self.group_m - (tile_m + self.tiles_m - self.first_tile_m) % self.tiles_m % self.group_m


class ClusterScheduler(TileScheduler):
    """This scheduler gives the CTAs of a cluster a block of 2**log2_cluster_m by 2**log2_cluster_n tiles."""

    # Schedules clusters. It is transposed if log2_cluster_m > 0, so that adjacent clusters reuse in L2 the operand
    # that a cluster does not multicast.
    inner: SwizzledScheduler
    log2_cluster_m: int
    log2_cluster_n: int

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        cluster = self.inner.get_tile(self.inner, work_index >> (self.log2_cluster_m + self.log2_cluster_n))
        first_m = tl.where(self.log2_cluster_m > 0, cluster.tile_n, cluster.tile_m) << self.log2_cluster_m
        first_n = tl.where(self.log2_cluster_m > 0, cluster.tile_m, cluster.tile_n) << self.log2_cluster_n
        # The low bits of the work index are the CTA's rank in its cluster, with N varying fastest.
        tile_m = first_m | ((work_index >> self.log2_cluster_n) & ((1 << self.log2_cluster_m) - 1))
        tile_n = first_n | (work_index & ((1 << self.log2_cluster_n) - 1))
        return WorkTile(
            linear_index=cluster.linear_index, split=cluster.split, batch=cluster.batch, tile_m=tile_m, tile_n=tile_n
        )

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        return self.inner.get_k_range(self.inner, work_index)


class SplitKReduceScheduler(TileScheduler):
    """This scheduler divides each tile of a split-K GEMM into slices of a few rows, for the reduction launch."""

    inner: SwizzledScheduler
    num_slices: tl.constexpr  # Row slices per subtile.
    subtiles_n: tl.constexpr  # Subtiles per tile, along N.
    num_k_tiles: int  # Iterations of `SplitKPartials.accumulate`.

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        subtile, slice_index = divmod_u32(work_index, self.num_slices)
        tile = self.inner.get_tile(self.inner, subtile // self.subtiles_n)
        tile_m = tile.tile_m * self.num_slices + slice_index
        tile_n = tile.tile_n * self.subtiles_n + subtile % self.subtiles_n
        return WorkTile(linear_index=work_index, split=0, batch=tile.batch, tile_m=tile_m, tile_n=tile_n)

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        return 0, self.num_k_tiles


class AllGatherScheduler(TileScheduler):
    """This scheduler makes each tile wait until the all-gather has written its rows of x to the receive buffer."""

    inner: SwizzledScheduler
    comm: DeviceComm
    rank_offsets: tuple[int, ...]  # The first byte of each rank's rows, and then the end of the last rank's.
    tile_bytes: int  # Bytes of x per tile row.
    first_local_flag: int  # The local rows are already in the buffer, and their flags are never set.
    num_local_flags: int

    @triton.jit
    def load_epoch(self) -> tl.tensor:
        return load_epoch(self.comm)

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        return self.inner.get_tile(self.inner, work_index)

    @triton.jit
    def wait_for_inputs(self, tile: WorkTile, epoch: tl.tensor) -> WorkTile:
        """Perform the all-gather's flag wait: acquire the flag of each remote chunk that overlaps the tile's rows."""
        begin_byte = tile.tile_m.to(tl.int64) * self.tile_bytes
        end_byte = tl.minimum(begin_byte + self.tile_bytes, self.rank_offsets[len(self.rank_offsets) - 1])
        first_flag = self.get_flag_index(self, begin_byte)
        last_flag = self.get_flag_index(self, end_byte - 1)
        flag_count = last_flag + 1 - first_flag
        flags = (first_flag, flag_count, 1, self.first_local_flag - first_flag, self.num_local_flags)
        # The wait and the fence return 0. Adding their results to tile_m keeps the tile's loads after both.
        tile_m = tile.tile_m + wait_chunks(self.comm, epoch, flags, (-1, 0))
        # TMA reads through the async proxy, which the acquire does not order.
        tile_m += ptx.fence_proxy_async()
        return _replace_tile_m(tile, tile_m)

    @triton.jit
    def get_flag_index(self, byte_offset: tl.tensor) -> tl.tensor:
        """Return the flag that covers a byte. Each rank boundary starts a new chunk, and so adds 1 to the index."""
        flag_index = (byte_offset // CHUNK_BYTES).to(tl.int32)
        for rank in tl.static_range(1, len(self.rank_offsets) - 1):
            flag_index += (self.rank_offsets[rank] <= byte_offset).to(tl.int32)
        return flag_index

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        return self.inner.get_k_range(self.inner, work_index)


class MGroupedScheduler(TileScheduler):
    """This scheduler serves a grouped GEMM whose rows are sorted by expert. A tile's batch is its expert.

    A row block is `row_alignment` rows, and each expert's rows start on a row block. With a `comm`, a tile waits for
    the flags that the MoE dispatch sets when the tile's row block has arrived.
    """

    tile_expert_ids: Tensor  # The expert of each row block.
    expert_offsets: Tensor  # The first row of each expert.
    tokens_per_expert: Tensor
    num_padded_rows: Tensor  # A scalar.
    row_alignment: tl.constexpr
    block_m: tl.constexpr
    tiles_n: int
    num_k_tiles: int
    group_m: int
    reversed_rows: bool  # Visit the tile rows from last to first.
    comm: DeviceComm | None = None
    flags_per_block: tl.constexpr = 1  # Per row block. More than 1 if its rows are copied together for TMA to load.

    @triton.jit
    def get_tile_count(self) -> tl.tensor:
        return tl.load(self.num_padded_rows) // self.block_m * self.tiles_n

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        tiles_m = tl.load(self.num_padded_rows) // self.block_m
        tile_m, tile_n = _swizzle_tile(work_index, tiles_m, self.tiles_n, self.group_m)
        if self.reversed_rows:
            tile_m = tiles_m - 1 - tile_m
        row_block = tile_m // (self.row_alignment // self.block_m)
        expert = tl.load(self.tile_expert_ids + row_block)
        return WorkTile(linear_index=work_index, split=0, batch=expert, tile_m=tile_m, tile_n=tile_n)

    @triton.jit
    def get_valid_rows(self, tile: WorkTile) -> tl.tensor:
        """Return the number of the expert's rows from the tile's first row on. Any later rows are padding."""
        expert_end = tl.load(self.expert_offsets + tile.batch) + tl.load(self.tokens_per_expert + tile.batch)
        return expert_end - tile.tile_m * self.block_m

    @triton.jit
    def load_epoch(self) -> tl.tensor:
        return load_epoch(self.comm) if is_present(self.comm) else 0

    @triton.jit
    def wait_for_inputs(self, tile: WorkTile, epoch: tl.tensor) -> WorkTile:
        tile_m = tile.tile_m
        if is_present(self.comm):
            flag_base = self.comm.local_base + TILE_FLAG_OFFSET
            row_block = tile_m // (self.row_alignment // self.block_m)
            address = flag_base + 8 * self.flags_per_block * row_block
            # The wait and the fence return 0. Adding their results to tile_m keeps the tile's loads after both.
            tile_m += ptx.wait_flags(
                (address, self.flags_per_block, 8, 0, 0), epoch, -1, self.comm.status, self.comm.signature, (-1, 0)
            )
            if self.flags_per_block > 1:
                # TMA reads the rows through the async proxy, which the acquire does not order.
                tile_m += ptx.fence_proxy_async()
        return _replace_tile_m(tile, tile_m)

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        return 0, self.num_k_tiles

    @triton.jit
    def count_tiles_through(self, first_tile_m: tl.tensor, last_tile_m: tl.tensor) -> tl.tensor:
        """Return how many tiles, in raster order, complete the tile rows `first_tile_m` to `last_tile_m` inclusive."""
        tiles_m = tl.load(self.num_padded_rows) // self.block_m
        last_position = tiles_m - 1 - first_tile_m if self.reversed_rows else last_tile_m
        return tl.minimum((last_position // self.group_m + 1) * self.group_m, tiles_m) * self.tiles_n


class KGroupedScheduler(TileScheduler):
    """This scheduler serves the experts' weight gradients: K is the sorted rows, and each batch sums one expert's."""

    inner: SwizzledScheduler
    expert_offsets: Tensor
    tokens_per_expert: Tensor
    block_k: tl.constexpr

    @triton.jit
    def get_tile(self, work_index: tl.tensor) -> WorkTile:
        return self.inner.get_tile(self.inner, work_index)

    @triton.jit
    def get_valid_rows(self, tile: WorkTile) -> tl.tensor:
        """Return a count larger than any tile, since the padding is along K."""
        return 2**30

    @triton.jit
    def get_k_range(self, work_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        expert, _ = divmod_u32(work_index, self.inner.tiles_m * self.inner.tiles_n)
        k_begin = tl.load(self.expert_offsets + expert) // self.block_k
        num_k_tiles = (tl.load(self.tokens_per_expert + expert) + self.block_k - 1) // self.block_k
        return k_begin, k_begin + num_k_tiles
