"""Time `dg.prepare` on a decoder layer's GEMMs and collectives, with a cold and with a warm kernel cache."""

import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from distgemm.bench.layers.base import DTYPES
from distgemm.bench.results import Results
from distgemm.bench.suite.cases import BenchmarkCase
from distgemm.bench.suite.measure import make_gap
from distgemm.bench.timing import get_run_environment
from distgemm.bench.workload import Workload
from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import DEFAULT_BYTES, SymmetricWorkspace, allocate_local_memory
from distgemm.hardware import get_link_gbs
from distgemm.nn import HeadParallelLinear, ParallelMLP, QKVParallelLinear
from distgemm.runtime.dry_run import enter_dry_run
from distgemm.runtime.precompile import prepare
from distgemm.spawn import serialization
from distgemm.spawn.green_contexts import get_sliced_topology
from distgemm.spawn.modes import RankConfig
from distgemm.spawn.outcome import unwrap_outcomes
from distgemm.spawn.pool import WorkerPool

TARGET_SECONDS = {"cold": 60, "warm": 5}
NUM_CHECKED_TOKEN_COUNTS = 100


def measure_startup(case: BenchmarkCase, timeout: float) -> Results:
    """Time a cold start and then a warm one. Each has a new process, so that no kernel is cached in memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        cold = _run_in_new_process(partial(_time_prepare, case, cache_directory, "cold"), timeout)
        warm = _run_in_new_process(partial(_time_prepare, case, cache_directory, "warm"), timeout)
    return Results(cold.setting, gaps=cold.gaps + warm.gaps)


def _run_in_new_process(function: Callable[[Group], Results], timeout: float) -> Results:
    pool = WorkerPool(RankConfig("gpus", 1, timeout=timeout))
    try:
        pool.start()
        outcomes = pool.run(serialization.dumps(function))
        return unwrap_outcomes(outcomes)[0]
    finally:
        pool.kill()


@torch.no_grad()
def _time_prepare(case: BenchmarkCase, cache_directory: str, cache_state: str, group: Group) -> Results:
    """Time `dg.prepare`. With a warm cache, also check that it compiles nothing and covers every token count."""
    os.environ["TRITON_CACHE_DIR"] = cache_directory
    tp_group = _create_group_without_peers(case.workload.ranks or 1, group.device)
    forward = make_decoder_forward(tp_group, case.workload)
    group.synchronize()
    start_time = time.perf_counter()
    num_compiled = prepare(forward, case.num_tokens)
    group.synchronize()
    time_us = (time.perf_counter() - start_time) * 1e6

    if cache_state == "warm":
        missing_kernels = set()
        with enter_dry_run(lambda kernel_name, *_: missing_kernels.add(kernel_name)):
            for _ in range(NUM_CHECKED_TOKEN_COUNTS):
                forward(round(case.num_tokens ** random.random()))  # log-uniform
        if num_compiled or missing_kernels:
            raise ValueError(
                f"prepare compiled {num_compiled} kernels with a warm cache, and random token counts needed "
                f"{len(missing_kernels)} more; expected 0 of each"
            )
    operation = f"prepare, {cache_state}"
    if num_compiled:
        operation += f", {num_compiled} kernels"
    gap = make_gap(case, operation, time_us, {"target": TARGET_SECONDS[cache_state] * 1e6})
    return Results(get_run_environment(group), gaps=[gap])


def _create_group_without_peers(world_size: int, device: torch.device) -> Group:
    """Return rank 0 of a group, on the entire GPU. `dg.prepare` sends nothing, so the peers need not exist."""
    memory = allocate_local_memory(DEFAULT_BYTES["cuda"], device)
    topology = get_sliced_topology()
    peer_bases = (memory.data_ptr(),) * world_size
    workspace = SymmetricWorkspace(memory, peer_bases, rank=0, link_gbs=get_link_gbs(topology, world_size))
    return Group.from_transport(PeerMemoryTransport(workspace, timeout=1), topology, "gpus")


def make_decoder_forward(group: Group, workload: Workload) -> Callable[[int], object]:
    """Return a function that runs the attention projections and the MLP, given the total token count of all ranks."""
    hidden_size = workload.hidden
    num_heads = workload.heads or 1
    head_dim = hidden_size // num_heads
    dtype = DTYPES[workload.dtype]
    layer_options: dict[str, Any] = {
        "bias": False,
        "group": group,
        "sequence_parallel": workload.sequence_parallel,
        "dtype": dtype,
    }
    qkv_projection = QKVParallelLinear(hidden_size, head_dim, num_heads, workload.kv_heads, **layer_options)
    output_projection = HeadParallelLinear(hidden_size, head_dim, num_heads, **layer_options)
    mlp = ParallelMLP(hidden_size, workload.intermediate, activation=workload.activation, **layer_options)

    max_tokens = max(workload.tokens)
    local_attention_size = qkv_projection.heads.num_query_heads * qkv_projection.head_dim
    x = torch.zeros(max_tokens, hidden_size, dtype=dtype, device=group.device)
    attention_output = torch.zeros(max_tokens, local_attention_size, dtype=dtype, device=group.device)

    def forward(num_tokens: int) -> None:
        split_sizes = chunk_sizes(num_tokens, group.size)
        num_input_tokens = split_sizes[group.rank] if workload.sequence_parallel else num_tokens
        qkv_projection(x[:num_input_tokens], split_sizes)
        projected = output_projection(attention_output[:num_tokens], split_sizes)
        mlp(projected, split_sizes)

    return forward
