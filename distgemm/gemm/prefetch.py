"""This module decides what a small-M GEMM prefetches into L2 while the previous kernel ends."""

from distgemm.formats import QuantizedTensor, TensorOrQuantized, get_values
from distgemm.formats.schemes import PACK_COLUMNS
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.int_math import cdiv
from distgemm.kernels.gemm.l2_prefetch import ScalePrefetcher, WeightPrefetcher
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import get_half_count

PREFETCH_BYTES_PER_ROW = 1024
MAX_PREFETCH_M = 128
SMALL_WEIGHT_BYTES = 2**23  # on an H100; scaled by the target's relative L2 size


def make_prefetcher(
    weight: TensorOrQuantized, config: GemmConfig, problem: GemmProblem, target: Target, gate_up_stacked: bool
) -> WeightPrefetcher | None:
    """Return a prefetcher for the start of each weight row, or None if prefetching does not apply.

    It pays only for CTAs that run briefly. During a long kernel, the lines are evicted before they are used.
    """
    values = get_values(weight)
    row_bytes = values.shape[-1] * values.itemsize
    has_supported_layout = problem.tma_compatible and values.dim() == 2 and values.stride(-1) == 1
    if problem.grouped or problem.m > MAX_PREFETCH_M or not has_supported_layout or row_bytes % 16:
        return None
    splits_k = config.split_k > 1 or config.cluster_k > 1
    is_small_weight = values.nbytes <= SMALL_WEIGHT_BYTES * target.relative_l2_size
    if not (problem.weight_encoding or splits_k or is_small_weight):
        return None

    stored_columns = problem.k
    scale_prefetcher = None
    if isinstance(weight, QuantizedTensor):
        stored_columns = cdiv(problem.k, PACK_COLUMNS) * PACK_COLUMNS
        prefetched_columns = PREFETCH_BYTES_PER_ROW * stored_columns // row_bytes
        scale_prefetcher = _make_scale_prefetcher(weight, config, problem, prefetched_columns)
    num_halves = get_half_count(gate_up_stacked)
    return WeightPrefetcher(
        weight=values,
        rows=len(values) // num_halves,
        row_stride=values.stride(0) * values.itemsize,
        row_bytes=row_bytes,
        k_tile_bytes=config.block_k * row_bytes // stored_columns,
        max_bytes_per_row=PREFETCH_BYTES_PER_ROW,
        block_n=config.effective_n // num_halves,
        num_halves=num_halves,
        scales=scale_prefetcher,
    )


def _make_scale_prefetcher(
    weight: QuantizedTensor, config: GemmConfig, problem: GemmProblem, prefetched_columns: int
) -> ScalePrefetcher | None:
    """Return a prefetcher for the group scales, if a tile's scales are whole 16-byte segments."""
    scales = weight.scales
    group_size = weight.scheme.group
    if not group_size or scales is None or scales.itemsize >= 4:
        return None
    if not (problem.dequantizes and config.warp_specialized):
        return None
    return ScalePrefetcher(
        scales=scales,
        num_groups=scales.shape[1],
        row_stride=scales.stride(1) * scales.itemsize,
        itemsize=scales.itemsize,
        block_k=config.block_k,
        group_size=group_size,
        max_groups=prefetched_columns // group_size,
    )
