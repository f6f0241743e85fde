"""The order in which an overlapped GEMM computes its tiles."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgemm.comm.transfer import describe_reduce_scatter, sizes_to_slices
from distgemm.fused.all_gather_gemm import build_all_gather_gemm
from distgemm.fused.gemm_reduce_scatter import build_bulk_gemm_reduce_scatter
from distgemm.gemm.builder import GemmOptions
from distgemm.kernels.gemm.tile_schedulers import SwizzledScheduler
from distgemm.runtime.target import Target

from .meta_inputs import H100, NVLINK_GBS, make_meta, make_workspace

H100_SLICE = Target(90, 16)  # an eighth of the SMs


def get_all_gather_order(shard_rows, weight, workspace):
    """Return the GEMM's swizzled scheduler and its block_m."""
    x = make_meta(shard_rows, weight.shape[1])
    split_sizes = (shard_rows,) * len(workspace.peer_bases)
    _, launches = build_all_gather_gemm(H100, workspace, x, weight, None, split_sizes, GemmOptions())
    scheduler = launches[2].args[1]
    return scheduler.inner, scheduler.tile_bytes // x[0].nbytes


def get_reduce_scatter_order(target, shard_rows, weight, workspace):
    """Return the swizzled scheduler that the senders follow."""
    n, k = weight.shape
    world_size = len(workspace.peer_bases)
    desc = describe_reduce_scatter(0, sizes_to_slices([shard_rows] * world_size, n), 0, (shard_rows, n), "sum")
    x = make_meta(shard_rows * world_size, k)
    _, launches = build_bulk_gemm_reduce_scatter(target, workspace, x, weight, None, GemmOptions(), desc)
    sender = launches[-1].args[1]
    return sender.gemm_dependency.scheduler


@given(st.integers(64, 3000), st.integers(1, 6))
def test_first_all_gather_tile_needs_no_rows_that_arrive_last(shard_rows, rank):
    """Otherwise it would wait for the whole all-gather."""
    order, block_m = get_all_gather_order(shard_rows, make_meta(4096, 1024), make_workspace(rank, 8))
    assert 0 <= order.first_tile_m * block_m - rank * shard_rows < block_m


@pytest.mark.parametrize("shard_rows", [128, 512, 1024])
def test_all_gather_raster_group_covers_one_shard_or_one_wave(shard_rows):
    order, block_m = get_all_gather_order(shard_rows, make_meta(7168, 8192), make_workspace(0, 8, math.inf))
    assert order.group_m == max(shard_rows // block_m, H100.sms // order.tiles_n)


def test_first_reduce_scatter_raster_group_ends_with_the_first_wave():
    order = get_reduce_scatter_order(H100, 128, make_meta(8192, 3584), make_workspace(0, 8))
    assert H100.sms - order.tiles_n < order.group_m * order.tiles_n <= H100.sms


@pytest.mark.parametrize(
    ("shard_rows", "link_gbs", "shards_per_group"), [(128, NVLINK_GBS / 8, 1), (128, math.inf, 4), (512, math.inf, 1)]
)
def test_reduce_scatter_groups_short_shards_unless_the_link_would_idle(shard_rows, link_gbs, shards_per_group):
    order = get_reduce_scatter_order(H100_SLICE, shard_rows, make_meta(5120, 2240), make_workspace(0, 8, link_gbs))
    assert 8 * order.group_m == shards_per_group * order.tiles_m


def test_reduce_scatter_uses_smaller_tiles_only_if_the_link_waits_for_them():
    weight = make_meta(8192, 3584)
    slow_link_order = get_reduce_scatter_order(H100_SLICE, 64, weight, make_workspace(0, 8, NVLINK_GBS / 8))
    fast_link_order = get_reduce_scatter_order(H100_SLICE, 64, weight, make_workspace(0, 8, math.inf))
    assert slow_link_order.tiles_m == 8
    assert fast_link_order.tiles_m == 4


@given(st.integers(1, 40), st.integers(1, 16), st.data())
def test_sender_skips_its_wait_only_for_finished_tile_rows(tiles_m, group_m, data):
    first_tile_m = data.draw(st.integers(0, tiles_m - 1))
    tile_m = data.draw(st.integers(0, tiles_m - 1))
    row_order = [*range(first_tile_m, tiles_m), *range(first_tile_m)]
    finished = row_order[: (row_order.index(tile_m) // group_m + 1) * group_m]
    scheduler = SwizzledScheduler(tiles_m, tiles_m, 1, 1, group_m, first_tile_m)
    end = SwizzledScheduler.get_raster_group_end.fn(scheduler, tile_m)
    assert tile_m < end
    assert set(range(tile_m, min(end, tiles_m))) <= set(finished)
    assert end not in finished[finished.index(tile_m) :]
