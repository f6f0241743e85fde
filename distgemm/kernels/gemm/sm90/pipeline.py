"""This module defines the shared-memory pipeline between the producer and the consumers.

The pipeline is a circular buffer of stages. A stage holds one K tile of each operand, and has two mbarriers:

- The *full* barrier completes when the producer's loads have arrived. Consumers wait on it before they read the stage.
- The *empty* barrier completes when every consumer has released the stage. The producer waits on it before it loads.

Each partition keeps its own stage index and phase, and flips the phase when the index wraps around. Consumers start at
phase 0. The producer starts at phase 1, so that its first wait on each empty barrier returns immediately.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from distgemm.kernels.gemm.sm90.smem_channel import SmemChannel
from distgemm.kernels.gemm.tile_schedulers import divmod_u32

PRODUCER_START_PHASE = gl.constexpr(1)
CONSUMER_START_PHASE = gl.constexpr(0)


@gluon.jit
def advance_stage(stage: gl.tensor, phase: gl.tensor, num_stages: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the next stage and its phase. `num_stages` is a compile-time or a run-time integer."""
    wraps = stage + 1 == num_stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def advance_stage_by(
    stage: gl.tensor, phase: gl.tensor, num_stages: gl.tensor, count: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Return the stage that is `count` stages later, and its phase."""
    wrap_count, next_stage = divmod_u32(stage + count, num_stages)
    return next_stage, phase ^ (wrap_count & 1)


class SharedStorage(NamedTuple):
    """This is the shared memory of `sm90_gemm_kernel`. The first axis of each buffer is stage-major."""

    x: gl.shared_memory_descriptor  # `warpgroups_m` subtiles per stage.
    weight: gl.shared_memory_descriptor  # `warpgroups_n` subtiles per stage.
    components: gl.tuple  # Of a mixed-input weight, indexed as `weight` is: (extra bits, scales, zero points).
    x_address: gl.tensor  # The raw address of `x`, for the sparse MMA.
    x_scales: gl.shared_memory_descriptor  # Blockwise scales: one vector per warpgroup and stage.
    weight_scales: gl.shared_memory_descriptor  # Blockwise scales: one for each half of the tile's N, per stage.
    full_barriers: gl.shared_memory_descriptor
    empty_barriers: gl.shared_memory_descriptor
    work_channel: SmemChannel  # Carries the next work tile from the producer to the consumers.
    signal_channel: SmemChannel  # Carries a finished work index from the consumers to the signal warp.


# Indices into `SharedStorage.components`.
EXTRA_INDEX = gl.constexpr(0)
SCALES_INDEX = gl.constexpr(1)
ZEROS_INDEX = gl.constexpr(2)


class PipelineState(NamedTuple):
    """This is a consumer warpgroup's position in the pipeline of `sm90_gemm_kernel`."""

    stage: gl.tensor
    buffer_index: gl.tensor  # Of this warpgroup's subtile, in the buffers that have several subtiles per stage.
    k_tile: gl.tensor  # Relative to the start of the work tile's K range.


@gluon.jit
def allocate_epilogue_smem(dtype: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate one consumer warpgroup's staging buffer for the epilogue's TMA stores."""
    return gl.allocate_shared_memory(dtype, shape, gl.NVMMASharedLayout.get_default_for(shape, dtype))
