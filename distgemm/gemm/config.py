"""This module defines `GemmProblem`, which says what a GEMM computes, and `GemmConfig`, which says how it is tiled."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from distgemm.int_math import cdiv
from distgemm.runtime.target import Target

SPLIT_K_CHOICES = (2, 3, 4, 5, 6, 8, 12)
CLUSTER_K_CHOICES = (2, 3, 4, 6)
# A cluster must fit within one GPC, so clusters can fill only a fraction of a wave.
CLUSTER_K_WAVE_FRACTION = 0.82
CLUSTER_OF_4_WAVE_FRACTION = 0.91  # for multicast clusters of four CTAs, each of which fills its SM
MMA_ITEMSIZES = {"16-bit": 2, "tf32": 4, "fp32": 4, "fp8": 1, "int8": 1}


class WeightKind(StrEnum):
    """This says how the main loop consumes an encoded weight. The values are part of the tuning table's keys."""

    INTEGERS = "integers"  # dequantized in the main loop
    FLOATS = "floats"  # dequantized in the main loop
    SPARSE = "sparse"  # 2:4 sparse
    BLOCK_SCALED = "block-scaled"  # passed with its scales to a block-scaled MMA


class WeightEncoding(NamedTuple):
    """This describes a weight that is stored in a different format from x.

    Attributes:
        kind: how the main loop consumes the weight.
        bits: the storage of one value, including its fraction of the scales and zero points.
        group_size: the number of columns that share a scale, or None for a whole row.
        scales_accumulator: whether the scales are applied to each group's partial accumulator, because the dtype of x
            cannot hold them.
    """

    kind: WeightKind
    bits: float
    group_size: int | None
    scales_accumulator: bool = False


class GemmProblem(NamedTuple):
    """A problem is `batches` GEMMs of x [m, k] by a weight [n, k], with the constraints on their kernel.

    Attributes:
        mma_kind: the operand type of the MMA: "16-bit", "tf32", "fp32", "fp8" or "int8".
        blockwise_scaled: whether the scales change along K.
        aligned: whether both operands can be loaded as 16-byte vectors.
        tma_compatible: whether TMA can read the operands in their present layout, and each half tile has one scale.
        overlaps_comm: whether the kernel shares its SMs with communication CTAs.
        ll_epilogue: whether the epilogue sends the output with the LL protocol, which needs a small-M tile.
        grouped: whether each batch is an expert. Then `m` is only an estimate of an expert's row count.
        weight_encoding: the weight's encoding, or None if the MMA takes the weight as it is stored.
        allow_clusters: whether clusters may be used. A cluster cannot start while another kernel occupies part of
            every GPC.
        n_alignment: if not 0, a tile may compute any multiple of this many columns (dynamic N).
    """

    m: int
    n: int
    k: int
    mma_kind: str
    blockwise_scaled: bool = False
    batches: int = 1
    aligned: bool = True
    tma_compatible: bool = True
    overlaps_comm: bool = False
    ll_epilogue: bool = False
    grouped: bool = False
    weight_encoding: WeightEncoding | None = None
    allow_clusters: bool = True
    n_alignment: int = 0

    @property
    def itemsize(self) -> int:
        """The bytes in one element of x."""
        return MMA_ITEMSIZES[self.mma_kind]

    @property
    def weight_itemsize(self) -> float:
        """The bytes in one element of the weight, including its fraction of the scales."""
        return self.weight_encoding.bits / 8 if self.weight_encoding else self.itemsize

    @property
    def memory_traffic_bytes(self) -> float:
        """The bytes moved if each operand is read once and a 16-bit output is written."""
        operand_bytes = (self.m * self.itemsize + self.n * self.weight_itemsize) * self.k
        return self.batches * (operand_bytes + 2 * self.m * self.n)

    @property
    def dequantizes(self) -> bool:
        """Whether the main loop dequantizes the weight (a mixed-input GEMM)."""
        return self.weight_encoding is not None and self.weight_encoding.kind != WeightKind.BLOCK_SCALED

    @property
    def is_sparse(self) -> bool:
        return self.weight_encoding is not None and self.weight_encoding.kind == WeightKind.SPARSE

    @property
    def is_standalone(self) -> bool:
        """Whether the GEMM is not fused with communication."""
        return not (self.overlaps_comm or self.ll_epilogue)

    @property
    def is_standalone_dense(self) -> bool:
        """Whether the kernel can be launched with one CTA for each tile, and no other kernel waits for its tiles."""
        return self.is_standalone and not self.grouped

    def needs_promotion(self, target: Target) -> bool:
        """Return whether each K iteration has a partial accumulator, which is then added to the FP32 accumulator.

        Scales that change along K need this. So does FP8 with `wgmma`, whose own accumulation has too few bits.
        """
        if self.weight_encoding:
            return self.weight_encoding.scales_accumulator
        return self.blockwise_scaled or (self.mma_kind == "fp8" and target.has_wgmma)


@dataclass(frozen=True)
class GemmConfig:
    """A configuration is the tile shape and the work decomposition of a GEMM kernel.

    Attributes:
        block_m: the rows of x in a tile.
        block_n: the rows of the weight in a tile.
        block_k: the columns in one K iteration.
        warp_specialized: whether warps are divided into producers and consumers: by the Gluon main loops on Hopper,
            and by the compiler on Blackwell.
        split_k: the split-K factor for the tiles of a partly filled last wave. A second kernel reduces the partials.
        num_ctas: the tuning table's key `ctas`. Every candidate has 1, so an entry with another value is not used.
        ctas_per_sm: the resident CTAs on an SM, in the Gluon main loop.
        warpgroups_k: the number of warpgroups that split each K iteration.
        cluster_k: the number of CTAs in a cluster that split each tile's K.
        active_n: the columns that a tile computes in the dynamic-N main loop, or 0 in the other main loops. Most
            values run the same kernel.
        cluster_m: the CTAs along M in a cluster of the dynamic-N main loop. They multicast the weight.
        cluster_n: the CTAs along N in such a cluster. They multicast x.
    """

    block_m: int
    block_n: int
    block_k: int
    warp_specialized: bool = False
    split_k: int = 1
    num_ctas: int = 1
    ctas_per_sm: int = 1
    warpgroups_k: int = 1
    cluster_k: int = 1
    active_n: int = 0
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def swap_ab(self) -> bool:
        """Whether the weight is the MMA's A operand, because the tile has fewer rows than a warpgroup MMA."""
        return self.block_m < 64

    @property
    def is_persistent(self) -> bool:
        """Whether each SM runs one CTA over many tiles, which stores one tile while it loads the next."""
        return not self.swap_ab and self.split_k == self.ctas_per_sm == self.warpgroups_k == self.cluster_k == 1

    @property
    def split_k_smem_bytes(self) -> int:
        """The shared memory for the FP32 partial accumulators of a tile's other warpgroups and CTAs."""
        num_partials = (self.warpgroups_k - 1) + (self.cluster_k - 1)
        return num_partials * 4 * self.block_m * self.block_n

    @property
    def effective_n(self) -> int:
        """The columns that a tile computes."""
        return self.active_n or self.block_n

    @property
    def multicast_size(self) -> int:
        """The number of CTAs in a multicast cluster."""
        return self.cluster_m * self.cluster_n

    def get_tile_count(self, problem: GemmProblem) -> int:
        """Return the number of tiles in all batches, rounded up to whole clusters."""
        tiles_m, tiles_n = self.get_tile_grid(problem)
        return problem.batches * tiles_m * tiles_n * self.multicast_size

    def get_tile_grid(self, problem: GemmProblem) -> tuple[int, int]:
        """Return the number of tiles, or of multicast clusters, along M and along N."""
        tiles_m = cdiv(problem.m, self.block_m * self.cluster_m)
        tiles_n = cdiv(problem.n, self.effective_n * self.cluster_n)
        return tiles_m, tiles_n

    def get_stage_bytes(self, problem: GemmProblem) -> int:
        """Return the bytes that one CTA loads in one K iteration."""
        return int((self.block_m * problem.itemsize + self.block_n * problem.weight_itemsize) * self.block_k)

    def get_wave_size(self, target: Target) -> int:
        """Return the number of CTAs that run concurrently."""
        if self.multicast_size > 1:
            usable_fraction = 1 if self.multicast_size == 2 else CLUSTER_OF_4_WAVE_FRACTION
            num_clusters = max(int(target.sms * usable_fraction) // self.multicast_size, 1)
            return num_clusters * self.multicast_size
        if self.swap_ab and not self.warp_specialized:
            return 2 * target.sms
        return self.ctas_per_sm * target.sms

    def get_split_tile_count(self, problem: GemmProblem, target: Target) -> int:
        """Return the number of tiles that `split_k` applies to: those of a partly filled last wave."""
        if self.split_k == 1:
            return 0
        return self.get_tile_count(problem) % self.get_wave_size(target)

    def get_split_k_variants(self, problem: GemmProblem, target: Target) -> list["GemmConfig"]:
        """Return this configuration with each `split_k` for which the last wave's CTAs still fit in one wave."""
        wave_size = self.get_wave_size(target)
        num_full_waves, last_wave_tiles = divmod(self.get_tile_count(problem), wave_size)
        if not last_wave_tiles:
            return []
        if num_full_waves and not problem.is_standalone:
            return []  # an overlapped communication kernel needs all tiles in one launch
        max_split_k = min(wave_size // last_wave_tiles, self._get_max_k_partitions(problem))
        return [replace(self, split_k=split_k) for split_k in SPLIT_K_CHOICES if split_k <= max_split_k]

    def get_cluster_k_variants(self, problem: GemmProblem, target: Target) -> list["GemmConfig"]:
        """Return this configuration with each `cluster_k` that fits in one wave.

        If clusters are not allowed, return the `split_k` variants, which reduce in a second launch.
        """
        if not problem.is_standalone_dense:
            return []
        num_tiles = self.get_tile_count(problem)
        if not problem.allow_clusters:
            can_split = self.warpgroups_k == 1 and num_tiles < target.sms
            return self.get_split_k_variants(problem, target) if can_split else []
        max_ctas = int(CLUSTER_K_WAVE_FRACTION * self.get_wave_size(target))
        max_cluster_k = min(max_ctas // max(num_tiles, 1), self._get_max_k_partitions(problem))
        return [replace(self, cluster_k=cluster_k) for cluster_k in CLUSTER_K_CHOICES if cluster_k <= max_cluster_k]

    def _get_max_k_partitions(self, problem: GemmProblem) -> int:
        """Return how many partitions of K have at least two iterations each."""
        return problem.k // self.block_k // 2

    def __str__(self) -> str:
        terms = [f"{self.block_m}x{self.effective_n}x{self.block_k}"]
        if self.warp_specialized:
            terms.append("warp_specialized")
        if self.split_k > 1:
            terms.append(f"split_k={self.split_k}")
        if self.warpgroups_k > 1:
            terms.append(f"warpgroups_k={self.warpgroups_k}")
        if self.cluster_k > 1:
            terms.append(f"cluster_k={self.cluster_k}")
        if self.multicast_size > 1:
            terms.append(f"cluster={self.cluster_m}x{self.cluster_n}")
        return ", ".join(terms)
