"""Run only the GEMM of a fused operation, on one GPU, as if all its data had already arrived."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.bench.timing import Call
from distgemm.comm.transfer import chunk_sizes, describe_reduce_scatter, sizes_to_slices
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace, allocate_local_memory
from distgemm.fused import all_gather_gemm, gemm_reduce_scatter
from distgemm.gemm.builder import get_current_options
from distgemm.kernels.comm import bulk
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.runtime.dry_run import is_dry_run
from distgemm.runtime.launch import LaunchBuilder, LaunchPlanCache

MAX_RELATIVE_ERROR = 0.01


class FusedGemm(NamedTuple):
    """The GEMM of one fused operation, and the same GEMM in cuBLAS."""

    operation: str
    weight: Tensor
    calls: dict[str, Call]  # "distgemm" and "cublas"


def generate_fused_gemms(x: Tensor, up_weight: Tensor, down_weight: Tensor, world_size: int) -> Iterator[FusedGemm]:
    """Yield the GEMMs of `all_gather_linear` and `linear_reduce_scatter`, as rank 0 of `world_size` runs them.

    In a new workspace the epoch and all flags are 0, so every flag wait returns immediately.

    Args:
        x: the gathered input, [num_tokens, hidden_size].
        up_weight: the all-gather GEMM's weight, [out_features, hidden_size].
        down_weight: the reduce-scatter GEMM's weight, [hidden_size, intermediate_size].
        world_size: the number of ranks, all of which alias one workspace.

    Raises:
        ValueError: the all-gather GEMM's result differs from that of cuBLAS.
    """
    num_tokens, hidden_size = x.shape
    memory = allocate_local_memory(get_recv_offset(world_size) + x.nbytes + 2**20 * world_size, x.device)
    workspace = SymmetricWorkspace(memory, (memory.data_ptr(),) * world_size, rank=0)
    workspace.recv_buffer[: x.nbytes].view(x.dtype).view_as(x).copy_(x)
    split_sizes = chunk_sizes(num_tokens, world_size)
    plan_cache = LaunchPlanCache()
    options = get_current_options(x.dtype)

    build_gather = partial(_build_without_comm_kernels, all_gather_gemm.build_all_gather_gemm)
    local_x = x[: split_sizes[0]]
    run_gather = partial(
        plan_cache.run, build_gather, x.device, workspace, local_x, up_weight, None, split_sizes, options
    )
    actual = run_gather()[0]
    expected = F.linear(x, up_weight)
    is_accurate = (actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm()
    if not is_accurate and not is_dry_run():
        raise ValueError(
            f"the GEMM of all_gather_linear differs from cuBLAS for x={list(x.shape)}, weight={list(up_weight.shape)}"
        )
    del actual, expected  # the generator would keep them allocated during the timing
    yield FusedGemm("all_gather_linear", up_weight, {"distgemm": run_gather, "cublas": lambda: F.linear(x, up_weight)})

    build_scatter = partial(_build_without_comm_kernels, gemm_reduce_scatter.build_bulk_gemm_reduce_scatter)
    activations = torch.randn_like(F.linear(x, down_weight.mT))
    slices = sizes_to_slices(split_sizes, hidden_size)
    collective = describe_reduce_scatter(0, slices, 0, (split_sizes[0], hidden_size), "sum")
    run_scatter = partial(
        plan_cache.run, build_scatter, x.device, workspace, activations, down_weight, None, options, collective
    )
    calls: dict[str, Call] = {"distgemm": run_scatter, "cublas": lambda: F.linear(activations, down_weight)}
    yield FusedGemm("linear_reduce_scatter", down_weight, calls)


def _build_without_comm_kernels(build: LaunchBuilder, *args: Any) -> BuildResult:
    """Drop the communication kernels from a fused operation's launches. The first launch left has no PDL primary."""
    outputs, launches = build(*args)
    comm_kernels = (bulk.handshake_kernel, bulk.send_recv_kernel)
    first_launch, *other_launches = [launch for launch in launches if launch.kernel not in comm_kernels]
    return outputs, [replace(first_launch, launch_pdl=False), *other_launches]
