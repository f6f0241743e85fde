"""This is Hopper's warp-specialized main loop for mixed-input, sparse, grouped and small-M GEMMs, in Gluon.

It takes the same operands, tile schedulers and epilogues as `generic/mainloop.py`, and has three kinds of partition:

- The *producer* fills the stages of the pipeline (`pipeline.py`). It is one warp, or four if it gathers rows.
- Each *consumer* warpgroup computes a subtile: 64 rows of x, or 64 rows of the weight with swap_ab. The consumers do
  not synchronize with each other, so one's promotion or epilogue overlaps with the others' MMAs. The host builds the
  operands and the epilogue for one subtile.
- The *signal warp* (`signal_warp.py`) exists if a concurrent kernel waits for the output tiles.

Tile scheduling is static, with a stride of the grid size, unless there is a `tile_counter`. The producer then claims
each tile with an atomic increment, and sends it to the consumers through `SharedStorage.work_channel`.
"""

from typing import NamedTuple, TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from distgemm.compat.triton_api import copy_to_shared, is_present, replace_field, specialize_warps, tma_load
from distgemm.kernels.arch import ptx
from distgemm.kernels.gemm.operands import unwrap_scaled
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M, view_as_matrix
from distgemm.kernels.gemm.sm90.pipeline import (
    CONSUMER_START_PHASE,
    EXTRA_INDEX,
    PRODUCER_START_PHASE,
    SCALES_INDEX,
    ZEROS_INDEX,
    PipelineState,
    SharedStorage,
    advance_stage,
    allocate_epilogue_smem,
)
from distgemm.kernels.gemm.sm90.signal_warp import (
    NO_TILE,
    SIGNAL_DELAY_K_TILES,
    close_tile_queue,
    enqueue_finished_tile,
    run_signal_warp,
)
from distgemm.kernels.gemm.sm90.smem_channel import channel_receive, channel_send, make_channel
from distgemm.kernels.gemm.sm90.split_k import SplitKReducer
from distgemm.kernels.gemm.tile_schedulers import WorkTile
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import EPILOGUE_SMEM_FIELD

SmemBuffer: TypeAlias = gl.shared_memory_descriptor


class Sm90Config(KernelStruct):
    """These are the options of `sm90_gemm_kernel`."""

    mma: KernelStruct  # An MMA struct; see `mma_dense.py`.
    num_warpgroups: gl.constexpr  # Consumers: warpgroups_m * warpgroups_n * the warpgroups that split K.
    warpgroups_m: gl.constexpr  # Subtiles along the rows of x.
    warpgroups_n: gl.constexpr  # Subtiles along the rows of a mixed-input weight.
    mixed_input: bool
    sparse: bool
    num_stages: gl.constexpr
    consumer_registers: gl.constexpr  # Per thread.
    num_producer_warps: gl.constexpr
    producer_registers: gl.constexpr  # Per thread.
    num_cp_async_threads: gl.constexpr  # The threads whose cp.async copies a full barrier waits for.
    tma_bytes_per_stage: gl.constexpr
    epilogue_smem_dtype: gl.constexpr  # Of each consumer's staging buffer for TMA stores.
    epilogue_smem_shape: gl.constexpr
    split_k_reducer: SplitKReducer | None
    signals_tiles: bool  # Run the signal warp.
    tile_counter: Tensor | None  # For dynamic scheduling, which balances uneven tiles. It is 0 before and after.


class ConsumerWork(NamedTuple):
    """This is a consumer's work item. With dynamic scheduling, it is the message that the producer sends.

    The last four fields save the consumers the latency of the scheduler's loads. They are 0 with static scheduling.
    """

    work_index: gl.tensor
    num_k_tiles: gl.tensor
    valid_rows: gl.tensor
    batch: gl.tensor
    tile_m: gl.tensor
    tile_n: gl.tensor


_WORK_MESSAGE_WORDS = gl.constexpr(len(ConsumerWork._fields))


@gluon.jit
def sm90_gemm_kernel(
    operand: KernelStruct,
    scheduler: KernelStruct,
    epilogue: KernelStruct,
    prefetcher: KernelStruct,
    config: Sm90Config,
    overlap_previous: gl.constexpr,
) -> None:
    """Compute the scheduler's output tiles. The parameters other than `config` are those of `generic_gemm_kernel`."""
    # Prologue. It precedes the partitions' PDL waits, so it overlaps with the tail of the previous kernel.
    if is_present(prefetcher):
        prefetcher.prefetch(prefetcher, scheduler)
    smem = _make_shared_storage(unwrap_scaled(operand), config)
    if is_present(config.split_k_reducer):
        config.split_k_reducer.init_barrier(config.split_k_reducer)

    # Run the consumers, the producer and the signal warp. Each consumer also receives its warpgroup index.
    specialize_warps(
        (_run_consumer, operand, scheduler, epilogue, smem, config, overlap_previous),
        (
            (_run_producer, operand, scheduler, smem, config, overlap_previous),
            (run_signal_warp, scheduler, epilogue, smem.signal_channel),
        ),
        (config.num_warpgroups, config.num_producer_warps, config.signals_tiles),
        (config.consumer_registers, config.producer_registers),
    )

    # The next kernel waits only for this one, so this one must not complete before the previous one.
    if overlap_previous:
        ptx.griddep_wait()


# The producer.


@gluon.jit
def _run_producer(
    operand: KernelStruct,
    scheduler: KernelStruct,
    smem: SharedStorage,
    config: Sm90Config,
    overlap_previous: gl.constexpr,
) -> None:
    """Load every K tile of this CTA's work tiles: gathered rows and FP32 scales by cp.async, and the rest by TMA."""
    # Prologue.
    if is_present(config.split_k_reducer):
        config.split_k_reducer.arrive_on_cluster(config.split_k_reducer)
    ptx.pdl_prologue(overlap_previous)
    epoch = scheduler.load_epoch(scheduler)
    stage = 0
    phase = PRODUCER_START_PHASE
    work_index = gl.program_id(0)
    tile_count = scheduler.get_tile_count(scheduler)
    channel_phase = 0

    while work_index < tile_count:
        # Tile setup: send a claimed tile to the consumers, and wait until its inputs have arrived from other ranks.
        tile = scheduler.get_tile(scheduler, work_index)
        k_begin, k_end = scheduler.get_k_range(scheduler, work_index)
        if is_present(config.tile_counter):
            work = ConsumerWork(
                work_index=work_index,
                num_k_tiles=k_end - k_begin,
                valid_rows=scheduler.get_valid_rows(scheduler, tile),
                batch=tile.batch,
                tile_m=tile.tile_m,
                tile_n=tile.tile_n,
            )
            channel_send(smem.work_channel, work, channel_phase, config.num_producer_warps)
        tile = scheduler.wait_for_inputs(scheduler, tile, epoch)
        x_rows = ()  # type: gl.tuple
        for subtile in gl.static_range(config.warpgroups_m):
            x_rows += (_locate_x_rows(unwrap_scaled(operand).x, tile.tile_m * config.warpgroups_m + subtile),)

        # K loop.
        for k_tile in range(k_begin, k_end):
            full_barrier = smem.full_barriers.index(stage)
            # Acquire the stage: wait until every consumer has released its previous contents.
            mbarrier.wait(smem.empty_barriers.index(stage), phase)
            # Arrive on the full barrier, which then also waits for the bytes of the stage's TMA loads.
            mbarrier.expect(full_barrier, config.tma_bytes_per_stage)
            _load_weight(unwrap_scaled(operand), tile, k_tile, smem, stage, full_barrier, config)
            for subtile in gl.static_range(config.warpgroups_m):
                x_buffer = smem.x.index(stage * config.warpgroups_m + subtile)
                _load_x(unwrap_scaled(operand).x, tile.batch, x_rows[subtile], k_tile, full_barrier, x_buffer)
            if unwrap_scaled(operand).blockwise_scaled:
                _load_blockwise_scales(operand.x_scales, operand.weight_scales, tile, k_tile, smem, stage, config)
            if config.num_cp_async_threads > 0:
                # Each thread arrives on the full barrier when its cp.async copies have completed.
                async_copy.mbarrier_arrive(full_barrier, increment_count=False)
            stage, phase = advance_stage(stage, phase, config.num_stages)

        work_index = _claim_next_work_index(config, work_index, tile_count)
        channel_phase ^= 1

    # Tail: an out-of-range work index stops the consumers.
    if is_present(config.tile_counter):
        channel_send(smem.work_channel, (work_index,), channel_phase, config.num_producer_warps)


@gluon.jit
def _claim_next_work_index(config: Sm90Config, work_index: gl.tensor, tile_count: gl.tensor) -> gl.tensor:
    """Return this CTA's next work index, which is at least `tile_count` if no work remains."""
    if is_present(config.tile_counter):
        claim = gl.atomic_add(config.tile_counter, 1, sem="relaxed")
        # Exactly one claim follows each tile, so the CTA that makes the last claim can reset the counter.
        gl.store(config.tile_counter, 0, claim == tile_count - 1)
        # Each CTA's first work index is its program id, which it does not claim.
        return claim + gl.num_programs(0)
    else:
        return work_index + gl.num_programs(0)


@gluon.constexpr_function
def _make_gather_layout(dtype: gl.dtype) -> gl.BlockedLayout:
    """Return a layout in which each thread copies 16 bytes, and eight threads copy 128 bytes of one row."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _locate_x_rows(x: KernelStruct, subtile_m: gl.tensor) -> gl.tuple | gl.tensor:
    """Return the `rows` of `_load_x` for one subtile: (pointers, mask) if it is gathered, or else its tile row."""
    if is_present(x.row_map):
        layout: gl.constexpr = gl.SliceLayout(1, _make_gather_layout(x.base.dtype.element_ty))
        return x.get_row_pointers(x, 0, subtile_m, gl.arange(0, x.block_rows, layout))
    else:
        # A subtile past the end of x reloads the last rows, which is faster than TMA's zero fill.
        row_dim: gl.constexpr = 2 if x.transposed else 1
        last_subtile_m = (x.descriptor.shape[row_dim] - 1) // x.descriptor.block_shape[row_dim]
        return gl.minimum(subtile_m, last_subtile_m)


@gluon.jit
def _load_x(
    x: KernelStruct, batch: gl.tensor, rows: gl.tuple, k_tile: gl.tensor, full_barrier: SmemBuffer, buffer: SmemBuffer
) -> None:
    """Start the load of one subtile of x: by cp.async if its rows are gathered, or else by TMA."""
    if is_present(x.row_map):
        layout: gl.constexpr = gl.SliceLayout(0, _make_gather_layout(x.base.dtype.element_ty))
        pointers, mask = x.offset_columns(x, rows, k_tile, gl.arange(0, x.block_columns, layout))
        copy_to_shared(buffer, pointers, mask, cache_modifier=".cg")
    else:
        tma_load(x.descriptor, x.get_coordinates(x, batch, rows, k_tile), full_barrier, buffer)


@gluon.jit
def _load_weight(
    dense: KernelStruct,
    tile: WorkTile,
    k_tile: gl.tensor,
    smem: SharedStorage,
    stage: gl.tensor,
    full_barrier: SmemBuffer,
    config: Sm90Config,
) -> None:
    """Start the loads of each subtile of the weight, with the component tensors of a mixed-input weight."""
    for subtile in gl.static_range(config.warpgroups_n):
        subtile_n = tile.tile_n * config.warpgroups_n + subtile
        buffer_index = stage * config.warpgroups_n + subtile
        coordinates = dense.weight.get_coordinates(dense.weight, tile.batch, subtile_n, k_tile)
        tma_load(dense.weight.descriptor, coordinates, full_barrier, smem.weight.index(buffer_index))
        if config.mixed_input:
            if is_present(dense.extra):
                coordinates = dense.extra.get_coordinates(dense.extra, tile.batch, subtile_n, k_tile)
                extra_buffer = smem.components[EXTRA_INDEX].index(buffer_index)
                tma_load(dense.extra.descriptor, coordinates, full_barrier, extra_buffer)
            scales_buffer = smem.components[SCALES_INDEX].index(buffer_index)
            _load_group_values(dense.scales, tile.batch, subtile_n, k_tile, full_barrier, scales_buffer, config)
            zeros_buffer = smem.components[ZEROS_INDEX].index(buffer_index)
            _load_group_values(dense.zeros, tile.batch, subtile_n, k_tile, full_barrier, zeros_buffer, config)


@gluon.jit
def _load_group_values(
    view: KernelStruct,
    batch: gl.tensor,
    subtile_n: gl.tensor,
    k_tile: gl.tensor,
    full_barrier: SmemBuffer,
    buffer: SmemBuffer,
    config: Sm90Config,
) -> None:
    """Start the load of a subtile's group scales or zero points, if `view` is not None."""
    if is_present(view):
        if is_present(view.descriptor):
            first_group = view.get_first_group(view, k_tile)
            tma_load(view.descriptor, (batch, first_group, 0, subtile_n * buffer.shape[3]), full_barrier, buffer)
        else:
            layout: gl.constexpr = gl.BlockedLayout([1], [32], [config.num_producer_warps], [0])
            offsets = gl.arange(0, buffer.shape[1] * WGMMA_M, layout)
            pointers, mask = view.get_pointers(view, batch, subtile_n, k_tile, offsets % WGMMA_M, offsets // WGMMA_M)
            copy_to_shared(buffer, pointers.reshape(buffer.shape), mask.reshape(buffer.shape))


@gluon.jit
def _load_blockwise_scales(
    x_scales: KernelStruct,
    weight_scales: KernelStruct,
    tile: WorkTile,
    k_tile: gl.tensor,
    smem: SharedStorage,
    stage: gl.tensor,
    config: Sm90Config,
) -> None:
    """Start the copies of a K tile's scales: one per row of x, and one per half of the weight's tile."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [config.num_producer_warps], [0])
    for warpgroup in gl.static_range(config.num_warpgroups):
        subtile_m = tile.tile_m * config.num_warpgroups + warpgroup
        offsets = gl.arange(0, x_scales.block_rows, layout)
        pointers, mask = x_scales.get_pointers(x_scales, 0, subtile_m, offsets, k_tile)
        copy_to_shared(smem.x_scales.index(stage * config.num_warpgroups + warpgroup), pointers, mask)
    for half in gl.static_range(2):
        offsets = gl.full([1], half * weight_scales.block_rows // 2, gl.int32, layout)
        pointers, mask = weight_scales.get_pointers(weight_scales, tile.batch, tile.tile_n, offsets, k_tile)
        copy_to_shared(smem.weight_scales.index(2 * stage + half), pointers, mask)


# The consumers.


@gluon.jit
def _run_consumer(
    operand: KernelStruct,
    scheduler: KernelStruct,
    epilogue: KernelStruct,
    smem: SharedStorage,
    config: Sm90Config,
    overlap_previous: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    """Run the MMAs and the epilogue of one warpgroup's subtile, for each of this CTA's work tiles."""
    num_subtiles: gl.constexpr = config.warpgroups_m * config.warpgroups_n
    subtile_index: gl.constexpr = warpgroup % num_subtiles
    k_split: gl.constexpr = warpgroup // num_subtiles
    # In a grouped GEMM, a subtile other than the first along M may hold only padding rows.
    may_be_padding: gl.constexpr = is_present(config.tile_counter) and warpgroup % config.warpgroups_m > 0

    # Prologue.
    epilogue_smem = allocate_epilogue_smem(config.epilogue_smem_dtype, config.epilogue_smem_shape)
    if is_present(config.split_k_reducer):
        config.split_k_reducer.arrive_on_cluster(config.split_k_reducer)
    if not overlap_previous:
        ptx.griddep_wait()
    stage = 0
    phase = CONSUMER_START_PHASE
    unsignaled_index = NO_TILE  # The previous work index, until it is enqueued for the signal warp.
    tile_count = scheduler.get_tile_count(scheduler)
    channel_phase = 0  # Of the current tile, in both channels.
    work = _fetch_work(scheduler, smem, config, gl.program_id(0), channel_phase)

    while work.work_index < tile_count:
        if not may_be_padding or work.valid_rows > warpgroup * WGMMA_M:
            # Tile setup. The compiler removes this `_get_subtile` unless `prepare` reads it.
            prepared = epilogue.prepare(epilogue, _get_subtile(scheduler, config, work, warpgroup))
            acc = config.mma.init_accumulator(unwrap_scaled(operand))

            # K loop.
            for k_tile in range(work.num_k_tiles):
                # Wait until the producer's loads have filled the stage. The MMA struct releases it.
                mbarrier.wait(smem.full_barriers.index(stage), phase)
                state = PipelineState(stage=stage, buffer_index=stage * num_subtiles + subtile_index, k_tile=k_tile)
                acc = config.mma.accumulate(unwrap_scaled(operand), acc, smem, state, k_split)
                if k_tile == gl.minimum(work.num_k_tiles - 1, SIGNAL_DELAY_K_TILES - 1):
                    enqueue_finished_tile(
                        smem.signal_channel, config.signals_tiles, unsignaled_index, channel_phase ^ 1
                    )
                stage, phase = advance_stage(stage, phase, config.num_stages)
            result = config.mma.finalize(unwrap_scaled(operand), acc, smem, stage, work.num_k_tiles)

            # Epilogue. The subtile is computed here so that it occupies no registers during the K loop.
            subtile = _get_subtile(scheduler, config, work, warpgroup)
            if is_present(config.split_k_reducer):
                result = config.split_k_reducer.reduce(config.split_k_reducer, result, warpgroup, subtile.split)
                # Only the leader has the complete sum.
                if warpgroup == 0 and (not is_present(config.split_k_reducer.num_ctas) or subtile.split == 0):
                    epilogue.store(epilogue, operand.finalize(operand, result, subtile), subtile, prepared)
            else:
                result = operand.finalize(operand, result, subtile)
                epilogue.store(replace_field(epilogue, EPILOGUE_SMEM_FIELD, epilogue_smem), result, subtile, prepared)
        else:
            # The subtile is all padding. Skip its MMAs, which leaves the Tensor Cores to the other warpgroups.
            enqueue_finished_tile(smem.signal_channel, config.signals_tiles, unsignaled_index, channel_phase ^ 1)
            for _ in range(work.num_k_tiles):
                # The empty barrier counts every consumer, so wait for each stage and release it unread.
                mbarrier.wait(smem.full_barriers.index(stage), phase)
                mbarrier.arrive(smem.empty_barriers.index(stage))
                stage, phase = advance_stage(stage, phase, config.num_stages)

        unsignaled_index = work.work_index
        channel_phase ^= 1
        work = _fetch_work(scheduler, smem, config, work.work_index + gl.num_programs(0), channel_phase)

    # Tail. The staging buffer must stay allocated until the last TMA store has read it.
    close_tile_queue(smem.signal_channel, config.signals_tiles, unsignaled_index, channel_phase)
    tma.store_wait(0)


@gluon.jit
def _fetch_work(
    scheduler: KernelStruct, smem: SharedStorage, config: Sm90Config, static_index: gl.tensor, channel_phase: gl.tensor
) -> ConsumerWork:
    """Return the producer's next message with dynamic scheduling, or else the work item at `static_index`."""
    if is_present(config.tile_counter):
        work_index, num_k_tiles, valid_rows, batch, tile_m, tile_n = channel_receive(
            smem.work_channel, channel_phase, num_warps=4
        )
        return ConsumerWork(
            work_index=work_index,
            num_k_tiles=num_k_tiles,
            valid_rows=valid_rows,
            batch=batch,
            tile_m=tile_m,
            tile_n=tile_n,
        )
    else:
        k_begin, k_end = scheduler.get_k_range(scheduler, static_index)
        return ConsumerWork(
            work_index=static_index, num_k_tiles=k_end - k_begin, valid_rows=0, batch=0, tile_m=0, tile_n=0
        )


@gluon.jit
def _get_subtile(scheduler: KernelStruct, config: Sm90Config, work: ConsumerWork, warpgroup: gl.constexpr) -> WorkTile:
    """Return the warpgroup's subtile of a work tile, with all coordinates in units of subtiles."""
    num_subtiles: gl.constexpr = config.warpgroups_m * config.warpgroups_n
    if is_present(config.tile_counter):
        tile = WorkTile(linear_index=work.work_index, split=0, batch=work.batch, tile_m=work.tile_m, tile_n=work.tile_n)
    else:
        tile = scheduler.get_tile(scheduler, work.work_index)
    subtile_m = tile.tile_m * config.warpgroups_m + warpgroup % config.warpgroups_m
    subtile_n = tile.tile_n * config.warpgroups_n + warpgroup % config.warpgroups_n
    linear_index = tile.linear_index * num_subtiles + warpgroup % num_subtiles
    return WorkTile(linear_index=linear_index, split=tile.split, batch=tile.batch, tile_m=subtile_m, tile_n=subtile_n)


# Shared memory.


@gluon.jit
def _allocate_tma_buffers(descriptor: tma.tensor_descriptor, count: gl.constexpr) -> SmemBuffer:
    return gl.allocate_shared_memory(descriptor.dtype, [count] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def _allocate_operand_buffers(view: KernelStruct, count: gl.constexpr) -> SmemBuffer:
    """Allocate `count` subtiles of x or of the weight."""
    if is_present(view.row_map):
        dtype: gl.constexpr = view.base.dtype.element_ty
        layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([view.block_rows, view.block_columns], dtype)
        return gl.allocate_shared_memory(dtype, [count, view.block_rows, view.block_columns], layout)
    else:
        return _allocate_tma_buffers(view.descriptor, count)


@gluon.jit
def _allocate_component_buffers(view: KernelStruct, count: gl.constexpr) -> SmemBuffer:
    """Allocate `count` subtiles of a weight's extra bits, scales or zero points, or a placeholder if `view` is None."""
    if not is_present(view):
        return gl.allocate_shared_memory(gl.int8, [count, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    elif is_present(view.descriptor):
        return _allocate_tma_buffers(view.descriptor, count)
    else:
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0])
        return gl.allocate_shared_memory(gl.float32, [count, 1, view.groups_per_k_tile, 1, WGMMA_M], layout)


@gluon.jit
def _make_shared_storage(dense: KernelStruct, config: Sm90Config) -> SharedStorage:
    """Allocate the pipeline and the channels, and initialize their mbarriers."""
    num_stages: gl.constexpr = config.num_stages
    num_weight_buffers: gl.constexpr = num_stages * config.warpgroups_n
    num_x_scale_buffers: gl.constexpr = num_stages * config.num_warpgroups if dense.blockwise_scaled else 1
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    components = ()  # type: gl.tuple
    if config.mixed_input:
        components = (
            _allocate_component_buffers(dense.extra, num_weight_buffers),
            _allocate_component_buffers(dense.scales, num_weight_buffers),
            _allocate_component_buffers(dense.zeros, num_weight_buffers),
        )
    x = _allocate_operand_buffers(dense.x, num_stages * config.warpgroups_m)
    weight = _allocate_operand_buffers(dense.weight, num_weight_buffers)
    # The search overwrites shared memory, so it precedes the initialization of any mbarrier.
    x_address = config.mma.find_smem_address(view_as_matrix(dense.x, x.index(0))) if config.sparse else 0
    smem = SharedStorage(
        x=x,
        weight=weight,
        components=components,
        x_address=x_address,
        x_scales=gl.allocate_shared_memory(gl.float32, [num_x_scale_buffers, dense.block_m], unswizzled),
        weight_scales=gl.allocate_shared_memory(gl.float32, [num_stages * 2, 1], unswizzled),
        full_barriers=gl.allocate_shared_memory(gl.int64, [num_stages, 1], mbarrier.MBarrierLayout()),
        empty_barriers=gl.allocate_shared_memory(gl.int64, [num_stages, 1], mbarrier.MBarrierLayout()),
        work_channel=make_channel(
            num_words=_WORK_MESSAGE_WORDS,
            num_senders=1,
            num_receivers=config.num_warpgroups,
            enabled=is_present(config.tile_counter),
        ),
        signal_channel=make_channel(
            num_words=1, num_senders=config.num_warpgroups, num_receivers=1, enabled=config.signals_tiles
        ),
    )
    for stage in gl.static_range(num_stages):
        # A full barrier counts the producer's `expect` and each cp.async thread. An empty one counts each consumer.
        mbarrier.init(smem.full_barriers.index(stage), count=1 + config.num_cp_async_threads)
        mbarrier.init(smem.empty_barriers.index(stage), count=config.num_warpgroups)
    # Make the initialized barriers visible to the async proxy, through which TMA updates them.
    hopper.fence_async_shared()
    return smem
