"""Tensor-parallel GEMMs that overlap with their collectives.

These functions take 2-D tensors and record no autograd graph. docs/overlap.md has a timeline of each.
"""

from distgemm.fused.all_gather_gemm import all_gather_linear, row_parallel_backward
from distgemm.fused.bulk_overlap import column_parallel_backward
from distgemm.fused.gemm_reduce_scatter import linear_all_reduce, linear_reduce_scatter

__all__ = [
    "all_gather_linear",
    "column_parallel_backward",
    "linear_all_reduce",
    "linear_reduce_scatter",
    "row_parallel_backward",
]
