"""A channel passes a few integers at a time between warp-specialized partitions, through shared memory.

It is a pipeline with one stage. Senders and receivers pass `phase` 0 for the first message, and then alternate it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from distgemm.compat.triton_api import partition_barrier

_FULL = gl.constexpr(0)  # The barrier that completes when all senders have written the message.
_EMPTY = gl.constexpr(1)  # The barrier that completes when all receivers have read it.


class SmemChannel(NamedTuple):
    """A channel is a buffer of int32 words, with a full and an empty mbarrier."""

    words: gl.shared_memory_descriptor
    barriers: gl.shared_memory_descriptor


@gluon.jit
def make_channel(
    num_words: gl.constexpr, num_senders: gl.constexpr, num_receivers: gl.constexpr, enabled: gl.constexpr
) -> SmemChannel:
    """Allocate a channel between `num_senders` and `num_receivers` partitions.

    `enabled` must be false if the kernel never uses the channel. Triton then reuses its memory for a tile, and an
    initialized mbarrier there would overwrite the tile when the GPU is preempted.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    if enabled:
        mbarrier.init(barriers.index(_FULL), count=num_senders)
        mbarrier.init(barriers.index(_EMPTY), count=num_receivers)
    words = gl.allocate_shared_memory(gl.int32, [num_words, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return SmemChannel(words=words, barriers=barriers)


@gluon.jit
def channel_send(channel: SmemChannel, values: gl.tuple, phase: gl.tensor, num_warps: gl.constexpr) -> None:
    """Send `values` from a partition of `num_warps` warps. Every sender must send the same values."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [num_warps], [0])
    # Wait until the receivers have read the previous message.
    mbarrier.wait(channel.barriers.index(_EMPTY), phase ^ 1)
    for index in gl.static_range(len(values)):
        channel.words.index(index).store(gl.full([1], values[index], gl.int32, layout))
    # One thread arrives for the partition, so all of its warps must get here first.
    partition_barrier()
    mbarrier.arrive(channel.barriers.index(_FULL))


@gluon.jit
def channel_receive(channel: SmemChannel, phase: gl.tensor, num_warps: gl.constexpr) -> gl.tuple:
    """Return all words of the next message as scalars, in a partition of `num_warps` warps."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [num_warps], [0])
    num_words: gl.constexpr = channel.words.shape[0]
    # Wait until the senders have written the message.
    mbarrier.wait(channel.barriers.index(_FULL), phase)
    values = ()  # type: gl.tuple
    for index in gl.static_range(num_words):
        # The reduction converts a one-element tensor to a scalar.
        values += (gl.max(channel.words.index(index).load(layout), 0),)
    # One thread releases the buffer for the partition, so all of its warps must have read it first.
    partition_barrier()
    mbarrier.arrive(channel.barriers.index(_EMPTY))
    return values
