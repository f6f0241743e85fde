"""This is the split-K reduction within one launch: first across a CTA's warpgroups, then across a cluster's CTAs.

The leader, which is warpgroup 0 of CTA 0, adds the partial accumulators in a fixed order. They pass through buffers at
the end of shared memory, past what Triton allocates:

    ... | CTA 2 | CTA 1 | warpgroup 2 | warpgroup 1 | mbarrier | end of shared memory

Each CTA computes one tile, so no buffer is used twice.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from distgemm.compat.triton_api import arange, is_present
from distgemm.kernels.arch import sm90
from distgemm.kernels.gemm.sm90.mma_dense import WGMMA_M
from distgemm.kernels.struct import KernelStruct

BARRIER_BYTES = gl.constexpr(16)


class SplitKReducer(KernelStruct):
    """This struct sums the partial accumulators of one tile through shared and distributed shared memory."""

    num_warpgroups: gl.constexpr  # The K splits within a CTA.
    num_ctas: int | None  # The K splits across the cluster, or None without a cluster.
    partial_bytes: gl.constexpr  # The size of one FP32 partial accumulator.

    @gluon.jit
    def init_barrier(self) -> None:
        """Initialize the mbarrier that counts the bytes from the other CTAs. Call it before the warps specialize."""
        if is_present(self.num_ctas):
            barrier = sm90.get_smem_end() - BARRIER_BYTES
            sm90.init_transaction_barrier(barrier, (self.num_ctas - 1) * self.partial_bytes)

    @gluon.jit
    def arrive_on_cluster(self) -> None:
        """Tell the cluster that this CTA's mbarrier is initialized. Every warp must call it."""
        if is_present(self.num_ctas):
            sm90.cluster_arrive()

    @gluon.jit
    def reduce(self, acc: gl.tensor, warpgroup: gl.constexpr, cta_rank: gl.tensor) -> gl.tensor:
        """Return the sum of all partial accumulators [64 weight rows, tokens]. Only the leader's result is complete."""
        # This layout gives the threads of a warp consecutive words of a buffer, which avoids bank conflicts.
        rows = arange(WGMMA_M)[:, None]
        tokens = arange(acc.shape[1])[None, :]
        word_offsets = (tokens // 8 * 2 + tokens % 2) * 4 * WGMMA_M + rows * 4 + tokens % 8 // 2
        barrier = sm90.get_smem_end() - BARRIER_BYTES
        # Buffer i, counted from 1, is at `addresses - i * partial_bytes`.
        addresses = barrier + 4 * gl.broadcast(word_offsets, acc)[0]

        # Phase 1: reduce across the CTA's warpgroups.
        if warpgroup > 0:
            sm90.store_shared(addresses - warpgroup * self.partial_bytes, acc)
            # Publish the partial to warpgroup 0, without waiting.
            sm90.named_barrier("arrive", self.num_warpgroups)
        else:
            if self.num_warpgroups > 1:
                # Wait until the other warpgroups have stored their partials.
                sm90.named_barrier("sync", self.num_warpgroups)
            for source_warpgroup in gl.static_range(1, self.num_warpgroups):
                acc += sm90.load_shared(addresses - source_warpgroup * self.partial_bytes)

            # Phase 2: reduce across the cluster's CTAs.
            if is_present(self.num_ctas):
                addresses -= (self.num_warpgroups - 1) * self.partial_bytes
                if cta_rank > 0:
                    # Wait until all of the cluster's warps have started: CTA 0 has then initialized its mbarrier.
                    sm90.cluster_wait()
                    sm90.store_to_leader_cta(addresses - cta_rank * self.partial_bytes, acc, barrier)
                else:
                    # Wait until the partials of all other CTAs have arrived.
                    sm90.wait_transaction_barrier(barrier)
                    for source_cta in range(1, self.num_ctas):
                        acc += sm90.load_shared(addresses - source_cta * self.partial_bytes)
        return acc
