"""The signal warp sets the flags of finished tiles, for a concurrent communication kernel.

A release store waits for earlier stores, so on a consumer it would stall the MMAs. The consumers therefore send each
finished work index through a channel to a dedicated warp, which calls the epilogue's `signal_tile`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from distgemm.kernels.arch import ptx
from distgemm.kernels.gemm.sm90.smem_channel import SmemChannel, channel_receive, channel_send
from distgemm.kernels.struct import KernelStruct

NO_TILE = gl.constexpr(-1)  # As a work index: no tile is pending. As a message: the queue is closed.

# A consumer enqueues a tile after this many K tiles of its next tile. By then the tile's TMA stores have completed, so
# the consumer does not stall on them.
SIGNAL_DELAY_K_TILES = gl.constexpr(3)


@gluon.jit
def enqueue_finished_tile(
    channel: SmemChannel, signals_tiles: gl.constexpr, work_index: gl.tensor, phase: gl.tensor
) -> None:
    """Send `work_index` to the signal warp, unless it is `NO_TILE`. Every consumer warpgroup must call this."""
    if signals_tiles:
        if work_index >= 0:
            # A thread can wait only for its own TMA stores, so the signal warp cannot do this for the consumers.
            ptx.wait_tma_stores()
            channel_send(channel, (work_index,), phase, num_warps=4)


@gluon.jit
def close_tile_queue(
    channel: SmemChannel, signals_tiles: gl.constexpr, last_work_index: gl.tensor, phase: gl.tensor
) -> None:
    """Enqueue the CTA's last tile, and then stop the signal warp. `phase` is that of the closing message."""
    enqueue_finished_tile(channel, signals_tiles, last_work_index, phase ^ 1)
    if signals_tiles:
        ptx.wait_tma_stores()
        channel_send(channel, (NO_TILE,), phase, num_warps=4)


@gluon.jit
def run_signal_warp(scheduler: KernelStruct, epilogue: KernelStruct, channel: SmemChannel) -> None:
    """Signal each tile once all consumer warpgroups have enqueued it, until the queue is closed."""
    # A previous kernel writes the epoch.
    ptx.griddep_wait()
    epoch = epilogue.load_epoch(epilogue)
    work_index = channel_receive(channel, 0, num_warps=1)[0]
    phase = 1
    while work_index >= 0:
        epilogue.signal_tile(epilogue, scheduler.get_tile(scheduler, work_index).linear_index, epoch)
        work_index = channel_receive(channel, phase, num_warps=1)[0]
        phase ^= 1
