"""This is the generic GEMM main loop. Triton pipelines its loads and selects each architecture's MMA instruction."""

import triton
import triton.language as tl

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct


class MainloopConfig(KernelStruct):
    """These are the compile-time options of `generic_gemm_kernel`."""

    persistent: bool  # Flatten the tile and K loops, so that a CTA loads its next tile during the epilogue.
    warp_specialized: bool  # Let the compiler assign loads, MMAs and stores to different warps.
    trigger_dependents_early: bool = False  # For a short kernel; see `ptx.pdl_trigger_then_wait`.


@triton.jit
def generic_gemm_kernel(
    operand: KernelStruct,
    scheduler: KernelStruct,
    epilogue: KernelStruct,
    prefetcher: KernelStruct,
    mainloop_config: MainloopConfig,
    overlap_previous: tl.constexpr,
) -> None:
    """Compute the scheduler's output tiles. Each CTA takes every `num_programs`-th work index.

    Args:
        operand: An operands struct from `operands.py`.
        scheduler: A `TileScheduler`.
        epilogue: An `Epilogue`.
        prefetcher: A `WeightPrefetcher`, or None.
        mainloop_config: The compile-time options.
        overlap_previous: Whether to run concurrently with the previous kernel, and wait for it only before exiting.
    """
    # Prologue. The L2 prefetch precedes the PDL wait, so that it overlaps with the tail of the previous kernel.
    if is_present(prefetcher):
        prefetcher.prefetch(prefetcher, scheduler)
    if mainloop_config.trigger_dependents_early:
        ptx.pdl_trigger_then_wait()
    else:
        ptx.pdl_prologue(overlap_previous)
    input_epoch = scheduler.load_epoch(scheduler)

    for work_index in tl.range(
        tl.program_id(0),
        scheduler.get_tile_count(scheduler),
        tl.num_programs(0),
        flatten=mainloop_config.persistent,
        warp_specialize=mainloop_config.warp_specialized,
    ):
        # Tile setup. The epilogue's loads are issued here, so that the K loop hides their latency.
        tile = scheduler.get_tile(scheduler, work_index)
        tile = scheduler.wait_for_inputs(scheduler, tile, input_epoch)
        k_begin, k_end = scheduler.get_k_range(scheduler, work_index)
        prepared = epilogue.prepare(epilogue, tile)
        output_epoch = epilogue.load_epoch(epilogue)

        # K loop.
        acc = operand.init_accumulator(operand)
        for k_tile in range(k_begin, k_end):
            acc = operand.accumulate(operand, acc, tile, k_tile)

        # Epilogue.
        result = operand.finalize(operand, acc, tile)
        epilogue.store(epilogue, result, tile, prepared)
        epilogue.signal_tile(epilogue, tile.linear_index, output_epoch)

    # The next kernel waits only for this one, so this one must not complete before the previous one.
    if overlap_previous:
        ptx.griddep_wait()
