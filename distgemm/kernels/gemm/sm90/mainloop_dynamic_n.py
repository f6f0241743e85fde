"""This is Hopper's warp-specialized main loop for dense GEMMs, with a run-time tile N and TMA multicast, in Gluon.

It has the same partitions as `mainloop.py`, and takes the same tile schedulers and epilogues. Gluon's tiles have
compile-time, power-of-two sizes, so this loop lays out its pipeline itself, past the shared memory that Triton
allocates, and its consumers' K loop is generated PTX (`wgmma_codegen.py`):

    ... | stage 0 | stage 1 | ... | padding | MAX_STAGES full barriers | MAX_STAGES empty barriers | end

A stage is 1024-byte aligned, and holds one K tile of x followed by one K tile of the weight. The CTAs of a cluster that
need the same operand tile each load a slice of it, and multicast the slice to all of them. A full barrier therefore
counts the bytes of the entire stage, and an empty barrier counts the consumer warps of every CTA in the cluster.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.compat.triton_api import is_present, replace_field, specialize_warps
from distgemm.kernels.arch import ptx, sm90
from distgemm.kernels.gemm.operands import unwrap_scaled
from distgemm.kernels.gemm.sm90 import wgmma_codegen
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.kernels.gemm.sm90.pipeline import (
    CONSUMER_START_PHASE,
    PRODUCER_START_PHASE,
    advance_stage,
    advance_stage_by,
    allocate_epilogue_smem,
)
from distgemm.kernels.gemm.sm90.signal_warp import (
    NO_TILE,
    SIGNAL_DELAY_K_TILES,
    close_tile_queue,
    enqueue_finished_tile,
    run_signal_warp,
)
from distgemm.kernels.gemm.sm90.smem_channel import SmemChannel, make_channel
from distgemm.kernels.gemm.sm90.wgmma_codegen import FIRST_ORDER_BARRIER, MAX_STAGES, ROW_BYTES
from distgemm.kernels.gemm.tile_schedulers import WorkTile
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import EPILOGUE_SMEM_FIELD, GATE_UP_INTERLEAVE

# The bits of a multicast mode, which tells the operands that are multicast.
MULTICAST_X = gl.constexpr(1)
MULTICAST_WEIGHT = gl.constexpr(2)

BARRIER_BYTES = gl.constexpr(16 * MAX_STAGES.value)


class MulticastSlice(NamedTuple):
    """This is the slice of an operand's tile that one CTA loads. Without multicast, it is the entire tile."""

    tensormap: gl.tensor  # The address of the TMA descriptor.
    first_row: gl.tensor  # Of the slice's first box, in the matrix.
    smem_offset: gl.tensor  # Of that box, in bytes from the start of the tile.
    multicast_size: gl.tensor
    multicast_mask: gl.tensor  # The cluster ranks that receive the slice.
    tile_bytes: gl.tensor  # Of the entire tile.


class TmaLoader(KernelStruct):
    """This struct loads an operand whose tile is `num_boxes` TMA boxes, stacked along the rows.

    TMA is slow to zero-fill rows that are out of bounds, so the last tiles are shifted back to start at `last_row`.
    """

    descriptor: TensorDescriptor
    param_index: tl.constexpr  # The index of `descriptor` among the kernel's PTX parameters.
    # "rows" for row-major, "columns" for column-major, or "interleaved" for a gate/up stacked weight, whose tile
    # alternates GATE_UP_INTERLEAVE rows from each half.
    layout: str
    last_batch: int
    last_row: int  # The last row at which a tile may start.
    tile_stride: int  # Rows from one tile to the next.
    box_rows: int  # Per box.
    num_boxes: int  # Boxes per tile.
    multicast_size: int  # The number of CTAs that need the same tile, and load its boxes round-robin.
    multicast_shift: int  # The lowest bit in which the cluster ranks of those CTAs differ.
    multicast_mask: int  # The multicast mask of the CTAs that need the same tile as cluster rank 0.

    @gluon.jit
    def get_multicast_slice(self, tile_row: gl.tensor, cta_rank: gl.tensor) -> MulticastSlice:
        """Return the slice of tile `tile_row` that the CTA with the cluster rank `cta_rank` loads."""
        slice_index = (cta_rank >> self.multicast_shift) & (self.multicast_size - 1)
        row_offset = slice_index * self.box_rows
        multicast_mask = self.multicast_mask << (cta_rank - (slice_index << self.multicast_shift))
        first_row = gl.minimum(tile_row * self.tile_stride, self.last_row) + row_offset
        return MulticastSlice(
            tensormap=_get_tensormap(self),
            first_row=first_row,
            smem_offset=row_offset * ROW_BYTES,
            multicast_size=self.multicast_size,
            multicast_mask=multicast_mask,
            tile_bytes=self.num_boxes * self.box_rows * ROW_BYTES,
        )

    @gluon.jit
    def load(
        self,
        tile_slice: MulticastSlice,
        batch: gl.tensor,
        k_tile: gl.tensor,
        tile_address: gl.tensor,
        full_barrier: gl.tensor,
        multicast: gl.constexpr,
    ) -> None:
        """Start the TMA loads of one K tile of `tile_slice`, into the tile at `tile_address` in shared memory."""
        block_k: gl.constexpr = 8 * ROW_BYTES // self.descriptor.dtype.primitive_bitwidth
        batch = gl.minimum(batch, self.last_batch)
        column = k_tile * block_k
        mask = tile_slice.multicast_mask if multicast else None
        if self.layout == "columns":
            box_stride = tile_slice.multicast_size * self.box_rows * ROW_BYTES
            for offset in range(tile_slice.smem_offset, tile_slice.tile_bytes, box_stride):
                row = tile_slice.first_row + (offset - tile_slice.smem_offset) // ROW_BYTES
                sm90.tma_load_box(tile_slice.tensormap, (row, column, batch), tile_address + offset, full_barrier, mask)
        elif self.layout == "interleaved":
            segment = tile_slice.first_row // (2 * GATE_UP_INTERLEAVE)
            destination = tile_address + tile_slice.smem_offset
            sm90.tma_load_box(tile_slice.tensormap, (column, 0, 0, segment), destination, full_barrier, mask)
        else:
            coordinates = (column, tile_slice.first_row, batch)
            destination = tile_address + tile_slice.smem_offset
            sm90.tma_load_box(tile_slice.tensormap, coordinates, destination, full_barrier, mask)


class DynamicNConfig(KernelStruct):
    """These are the options of `dynamic_n_gemm_kernel`."""

    code: str  # The consumers' K loops, one for each supported tile N, from `WgmmaLoopBuilder.generate_ptx`.
    loop_index: int  # The index of the K loop to run.
    promotes: bool  # Each K tile's product is promoted to an FP32 accumulator.
    pingpong: bool  # The consumers issue their MMAs in round-robin order.
    num_full_tiles_m: int  # The tile rows that x fills. The next tile row uses the operands' `tail` loader.
    num_stages: int
    stage_bytes: int
    cluster_size: int | None  # None compiles the kernel without support for clusters.
    num_warpgroups: gl.constexpr  # Consumers.
    consumer_registers: gl.constexpr  # Per thread.
    producer_registers: gl.constexpr  # Per thread.
    epilogue_smem_dtype: gl.constexpr  # Of each consumer's staging buffer for TMA stores.
    epilogue_smem_shape: gl.constexpr
    signals_tiles: bool  # Run the signal warp.


@gluon.jit
def dynamic_n_gemm_kernel(
    operand: KernelStruct,
    scheduler: KernelStruct,
    epilogue: KernelStruct,
    prefetcher: KernelStruct,
    config: DynamicNConfig,
    overlap_previous: gl.constexpr,
) -> None:
    """Compute the scheduler's output tiles. The parameters other than `config` are those of `generic_gemm_kernel`."""
    # Prologue. It precedes the partitions' PDL waits, so it overlaps with the tail of the previous kernel.
    _prefetch_tensormaps(unwrap_scaled(operand))
    if is_present(prefetcher):
        prefetcher.prefetch(prefetcher, scheduler)
    barriers = _get_full_barrier(0)
    num_cluster_consumer_warps = 4 * config.num_warpgroups * _get_cluster_size(config)
    sm90.init_pipeline_barriers(barriers, MAX_STAGES, full_arrivals=1, empty_arrivals=num_cluster_consumer_warps)
    signal_channel = make_channel(
        num_words=1, num_senders=config.num_warpgroups, num_receivers=1, enabled=config.signals_tiles
    )

    # Run the consumers, the producer and the signal warp. Each consumer also receives its warpgroup index.
    # The cluster barrier counts the three idle warps of the producer's warpgroup too, so they arrive in two more
    # partitions, of one and two warps. A kernel that supports clusters has no signal warp.
    idle_warps: gl.constexpr = 1 if is_present(config.cluster_size) else 0
    specialize_warps(
        (_run_consumer, operand, scheduler, epilogue, signal_channel, config, overlap_previous),
        (
            (_run_producer, unwrap_scaled(operand), scheduler, config, overlap_previous),
            (run_signal_warp, scheduler, epilogue, signal_channel),
            (_arrive_on_cluster, config),
            (_arrive_on_cluster, config),
        ),
        (config.num_warpgroups, 1, config.signals_tiles, idle_warps, 2 * idle_warps),
        (config.consumer_registers, config.producer_registers),
    )

    # The next kernel waits only for this one, so this one must not complete before the previous one.
    if overlap_previous:
        ptx.griddep_wait()


_KERNEL_NAME = gl.constexpr(dynamic_n_gemm_kernel.__name__)


# Addresses and the cluster.


@gluon.jit
def _get_tensormap(loader: TmaLoader) -> gl.tensor:
    return sm90.get_param_address(_KERNEL_NAME, loader.param_index)


@gluon.jit
def _prefetch_tensormaps(dense: KernelStruct) -> None:
    sm90.prefetch_tensormap(_get_tensormap(dense.weight))
    sm90.prefetch_tensormap(_get_tensormap(dense.x))
    sm90.prefetch_tensormap(_get_tensormap(dense.tail))


@gluon.jit
def _get_full_barrier(stage: gl.tensor) -> gl.tensor:
    return sm90.get_smem_end() - BARRIER_BYTES + 8 * stage


@gluon.jit
def _get_empty_barrier(stage: gl.tensor) -> gl.tensor:
    return _get_full_barrier(stage + MAX_STAGES)


@gluon.jit
def _get_x_address(config: DynamicNConfig, stage: gl.tensor) -> gl.tensor:
    """Return the address of a stage's tile of x, which is the start of the stage."""
    first_stage = (_get_full_barrier(0) - config.num_stages * config.stage_bytes) & -1024
    return first_stage + stage * config.stage_bytes


@gluon.jit
def _get_weight_address(config: DynamicNConfig, stage: gl.tensor) -> gl.tensor:
    return _get_x_address(config, stage) + config.num_warpgroups * WGMMA_M * ROW_BYTES


@gluon.jit
def _get_cluster_size(config: DynamicNConfig) -> gl.tensor:
    return config.cluster_size if is_present(config.cluster_size) else gl.to_tensor(1)


@gluon.jit
def _arrive_on_cluster(config: DynamicNConfig) -> None:
    """Tell the cluster that this CTA's mbarriers are initialized. Every warp must call it, even an idle one."""
    if _get_cluster_size(config) > 1:
        sm90.cluster_arrive()


# The producer.


@gluon.jit
def _run_producer(
    dense: KernelStruct, scheduler: KernelStruct, config: DynamicNConfig, overlap_previous: gl.constexpr
) -> None:
    """Load this CTA's slices of every K tile of its work tiles."""
    num_multicast_modes: gl.constexpr = 4 if is_present(config.cluster_size) else 1

    # Prologue. A multicast updates other CTAs' full barriers, so wait until every CTA has initialized them.
    _arrive_on_cluster(config)
    if _get_cluster_size(config) > 1:
        sm90.cluster_wait()
    stage = 0
    phase = PRODUCER_START_PHASE
    epoch = scheduler.load_epoch(scheduler)

    for work_index in range(gl.program_id(0), scheduler.get_tile_count(scheduler), gl.num_programs(0)):
        # Tile setup: wait until the tile's inputs have arrived from other ranks, and select this CTA's slices.
        tile = scheduler.get_tile(scheduler, work_index)
        tile = scheduler.wait_for_inputs(scheduler, tile, epoch)
        k_begin, k_end = scheduler.get_k_range(scheduler, work_index)
        cta_rank = gl.program_id(0) & (_get_cluster_size(config) - 1)
        weight_slice = dense.weight.get_multicast_slice(dense.weight, tile.tile_n, cta_rank)
        x_slice = dense.x.get_multicast_slice(dense.x, tile.tile_m, cta_rank)
        if tile.tile_m >= config.num_full_tiles_m:
            x_slice = dense.tail.get_multicast_slice(dense.tail, tile.tile_m, cta_rank)
        # The PDL wait follows the setup, so that the first tile's setup overlaps with the previous kernel.
        ptx.pdl_prologue(overlap_previous)

        # K loop. There is one copy for each multicast mode, since branches inside the loop would slow it down.
        for mode in gl.static_range(num_multicast_modes):
            if _get_multicast_mode(x_slice, weight_slice) == mode:
                stage, phase = _load_k_tiles(
                    dense, x_slice, weight_slice, mode, tile.batch, k_begin, k_end, config, stage, phase
                )

    # Tail. Other CTAs' consumers arrive on this CTA's empty barriers, so it must not exit before they all have.
    for _ in range(gl.where(_get_cluster_size(config) > 1, config.num_stages, 0)):
        sm90.mbarrier_wait(_get_empty_barrier(stage), phase)
        stage, phase = advance_stage(stage, phase, config.num_stages)


@gluon.jit
def _get_multicast_mode(x_slice: MulticastSlice, weight_slice: MulticastSlice) -> gl.tensor:
    x_bit = MULTICAST_X * (x_slice.multicast_size > 1).to(gl.int32)
    weight_bit = MULTICAST_WEIGHT * (weight_slice.multicast_size > 1).to(gl.int32)
    return x_bit + weight_bit


@gluon.jit
def _load_k_tiles(
    dense: KernelStruct,
    x_slice: MulticastSlice,
    weight_slice: MulticastSlice,
    multicast_mode: gl.constexpr,
    batch: gl.tensor,
    k_begin: gl.tensor,
    k_end: gl.tensor,
    config: DynamicNConfig,
    stage: gl.tensor,
    phase: gl.tensor,
) -> gl.tuple:
    """Fill one stage for each K tile from `k_begin` to `k_end`, and return the next (stage, phase)."""
    multicasts_x: gl.constexpr = (multicast_mode & MULTICAST_X) != 0
    multicasts_weight: gl.constexpr = (multicast_mode & MULTICAST_WEIGHT) != 0
    for k_tile in range(k_begin, k_end):
        x_address = _get_x_address(config, stage)
        weight_address = _get_weight_address(config, stage)
        full_barrier = _get_full_barrier(stage)
        # Acquire the stage: wait until the consumers of every CTA in the cluster have released it.
        sm90.mbarrier_wait(_get_empty_barrier(stage), phase)
        # Arrive on the full barrier, which then waits for both entire tiles, including the other CTAs' slices.
        sm90.mbarrier_arrive_expect_tx(full_barrier, x_slice.tile_bytes + weight_slice.tile_bytes)
        # Issue a multicast load first, since other CTAs wait for it too.
        if multicasts_weight:
            dense.weight.load(dense.weight, weight_slice, batch, k_tile, weight_address, full_barrier, multicast=True)
        dense.x.load(dense.x, x_slice, batch, k_tile, x_address, full_barrier, multicast=multicasts_x)
        if not multicasts_weight:
            dense.weight.load(dense.weight, weight_slice, batch, k_tile, weight_address, full_barrier, multicast=False)
        stage, phase = advance_stage(stage, phase, config.num_stages)
    return stage, phase


# The consumers.


@gluon.jit
def _run_consumer(
    operand: KernelStruct,
    scheduler: KernelStruct,
    epilogue: KernelStruct,
    signal_channel: SmemChannel,
    config: DynamicNConfig,
    overlap_previous: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    """Run the MMAs and the epilogue of one warpgroup's 64 rows, for each of this CTA's work tiles."""
    # Prologue.
    epilogue_smem = allocate_epilogue_smem(config.epilogue_smem_dtype, config.epilogue_smem_shape)
    _arrive_on_cluster(config)
    if config.pingpong and warpgroup == config.num_warpgroups - 1:
        # Each warpgroup waits for its predecessor in the ping-pong order, so the last one lets warpgroup 0 start.
        wgmma_codegen.arrive_order_barrier(0)
    stage = 0
    phase = CONSUMER_START_PHASE
    unsignaled_index = NO_TILE  # The previous work index, until it is enqueued for the signal warp.
    channel_phase = 0  # Of the current tile.

    for work_index in range(gl.program_id(0), scheduler.get_tile_count(scheduler), gl.num_programs(0)):
        # Tile setup. All reads of global memory follow the PDL wait.
        k_tile, k_end = scheduler.get_k_range(scheduler, work_index)
        tile = scheduler.get_tile(scheduler, work_index)
        acc = _make_accumulator(unwrap_scaled(operand), config)
        subtile = WorkTile(
            linear_index=tile.linear_index * config.num_warpgroups + warpgroup,
            split=tile.split,
            batch=tile.batch,
            tile_m=tile.tile_m * config.num_warpgroups + warpgroup,
            tile_n=tile.tile_n,
        )
        if not overlap_previous:
            ptx.griddep_wait()
        prepared = epilogue.prepare(epilogue, subtile)
        if unwrap_scaled(operand).blockwise_scaled:
            # The K loop reads its first scales before its first wait, and they may arrive from another rank with x.
            # A full stage implies that the producer has waited for them.
            sm90.mbarrier_wait(_get_full_barrier(stage), phase)

        # K loop. The generated PTX waits for and releases each stage. It runs in two segments if the previous tile
        # is still to be signaled, and otherwise in one.
        while k_tile < k_end:
            must_signal = config.signals_tiles & (unsignaled_index >= 0)
            num_k_tiles = gl.where(must_signal, gl.minimum(k_end - k_tile, SIGNAL_DELAY_K_TILES), k_end - k_tile)
            loop_args = _make_loop_args(config, warpgroup, num_k_tiles, stage, phase)
            scale_args = _make_scale_args(operand, subtile, k_tile, acc)
            acc = wgmma_codegen.run_wgmma_loop(config.code, acc, loop_args, scale_args)
            enqueue_finished_tile(signal_channel, config.signals_tiles, unsignaled_index, channel_phase ^ 1)
            stage, phase = advance_stage_by(stage, phase, config.num_stages, num_k_tiles)
            k_tile += num_k_tiles
            unsignaled_index = NO_TILE

        # Epilogue.
        result = operand.finalize(operand, acc, subtile)
        epilogue.store(replace_field(epilogue, EPILOGUE_SMEM_FIELD, epilogue_smem), result, subtile, prepared)
        unsignaled_index = work_index
        channel_phase ^= 1

    # Tail. The staging buffer must stay allocated until the last TMA store has read it.
    close_tile_queue(signal_channel, config.signals_tiles, unsignaled_index, channel_phase)
    tma.store_wait(0)


@gluon.jit
def _make_accumulator(dense: KernelStruct, config: DynamicNConfig) -> gl.tensor:
    """Return zeros [64, block_n] in the accumulator layout of `wgmma`. `block_n` is the largest supported tile N."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, dense.block_n, 16])
    return gl.zeros((WGMMA_M, dense.block_n), gl.float32 if config.promotes else dense.acc_dtype, layout)


@gluon.jit
def _make_loop_args(
    config: DynamicNConfig, warpgroup: gl.constexpr, num_k_tiles: gl.tensor, stage: gl.tensor, phase: gl.tensor
) -> wgmma_codegen.WgmmaLoopArgs:
    """Return the arguments of a K loop that consumes `num_k_tiles` stages, starting at `stage`."""
    x_address = _get_x_address(config, 0) + warpgroup * WGMMA_M * ROW_BYTES
    weight_address = _get_weight_address(config, 0)
    return wgmma_codegen.WgmmaLoopArgs(
        loop_index=config.loop_index,
        num_k_tiles=num_k_tiles,
        stage=stage,
        phase=phase,
        num_stages=config.num_stages,
        stage_bytes=config.stage_bytes,
        x_address=x_address,
        weight_address=weight_address,
        full_barriers=_get_full_barrier(0),
        cluster_size=_get_cluster_size(config),
        order_barrier=gl.to_tensor(FIRST_ORDER_BARRIER + warpgroup),
        next_order_barrier=gl.to_tensor(FIRST_ORDER_BARRIER + (warpgroup + 1) % config.num_warpgroups),
    )


@gluon.jit
def _make_scale_args(operand: KernelStruct, subtile: WorkTile, k_tile: gl.tensor, acc: gl.tensor) -> gl.tuple:
    """Return the `scale_args` of `run_wgmma_loop` for a K loop that starts at `k_tile`."""
    if unwrap_scaled(operand).blockwise_scaled:
        rows = gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout)) + subtile.tile_m * WGMMA_M
        # The generated loads have no mask, so rows past the end of x read the last row's scale.
        rows = gl.minimum(rows, operand.x_scales.rows - 1)
        x_pointers = operand.x_scales.get_pointers(operand.x_scales, 0, 0, rows, k_tile)[0]
        # The right scale belongs to the up rows of a gate/up tile, or else to the second half of the tile's N.
        right_row: gl.constexpr = GATE_UP_INTERLEAVE if operand.weight_scales.gate_up_stacked else acc.shape[1] // 2
        left_pointer = _get_weight_scale_pointer(operand.weight_scales, subtile, 0, k_tile)
        right_pointer = _get_weight_scale_pointer(operand.weight_scales, subtile, right_row, k_tile)
        x_stride = 4 * operand.x_scales.k_tile_stride.to(gl.int64)
        weight_stride = 4 * operand.weight_scales.k_tile_stride.to(gl.int64)
        x_addresses = x_pointers.to(gl.int64)[:, None]
        return x_addresses, left_pointer.to(gl.int64), right_pointer.to(gl.int64), x_stride, weight_stride
    else:
        return ()


@gluon.jit
def _get_weight_scale_pointer(scales: KernelStruct, tile: WorkTile, row: gl.constexpr, k_tile: gl.tensor) -> gl.tensor:
    return scales.get_pointers(scales, tile.batch, tile.tile_n, gl.to_tensor(row), k_tile)[0]
