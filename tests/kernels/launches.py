"""Build the kernel launches of each operation on meta tensors, at a real model's sizes, as rank 1 of 8."""

from functools import cache

import torch

import distgemm as dg
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import describe_all_gather, describe_reduce_scatter, sizes_to_slices
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.experts import peer_backward, peer_forward
from distgemm.experts.local_forward import ExpertWeights
from distgemm.experts.peer_dispatcher import DispatchConfig
from distgemm.fused import all_gather_gemm, bulk_overlap, gemm_reduce_scatter
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.linear import build_linear
from distgemm.gemm.rms_norm import build_add_rms_norm
from distgemm.runtime.target import Target

ARCHITECTURES = [80, 90, 100, 120]
WORLD_SIZE = 8
RANK = 1
SM_COUNT = 132
WORKSPACE_BYTES = 2**29
SIGNATURE = encode_signature("all_gather", torch.bfloat16, 1)

HIDDEN_SIZE = 8192
MOE_HIDDEN_SIZE = 7168
NUM_EXPERTS = 256
TOP_K = 8


def make_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _make_workspace():
    memory = make_meta(WORKSPACE_BYTES, dtype=torch.uint8)
    peer_bases = tuple(2**40 + rank * WORKSPACE_BYTES for rank in range(WORLD_SIZE))
    return SymmetricWorkspace(memory, peer_bases, rank=RANK, multicast_base=2**41)


def _describe_gather(rows_per_rank):
    slices = sizes_to_slices([rows_per_rank] * WORLD_SIZE, HIDDEN_SIZE)
    return describe_all_gather(SIGNATURE, slices, RANK, (rows_per_rank * WORLD_SIZE, HIDDEN_SIZE))


def _describe_scatter(rows_per_rank):
    slices = sizes_to_slices([rows_per_rank] * WORLD_SIZE, HIDDEN_SIZE)
    return describe_reduce_scatter(SIGNATURE, slices, RANK, (rows_per_rank, HIDDEN_SIZE), "sum")


def _make_moe_inputs(token_count):
    """Return x, the top-k ids and weights, the dispatch config, and this rank's expert weights."""
    x = make_meta(token_count, MOE_HIDDEN_SIZE)
    topk_ids = make_meta(token_count, TOP_K, dtype=torch.int32)
    topk_weights = make_meta(token_count, TOP_K, dtype=torch.float32)
    config = DispatchConfig(num_experts=NUM_EXPERTS, tokens_per_round=token_count, max_tokens=token_count)
    gate_up = make_meta(NUM_EXPERTS // WORLD_SIZE, 4096, MOE_HIDDEN_SIZE)
    down = make_meta(NUM_EXPERTS // WORLD_SIZE, MOE_HIDDEN_SIZE, 2048)
    return x, topk_ids, topk_weights, config, ExpertWeights(gate_up, down)


def _build_moe(target, workspace, token_count):
    x, topk_ids, topk_weights, config, experts = _make_moe_inputs(token_count)
    options = GemmOptions(activation="swiglu")
    return peer_forward.build_peer_moe(target, workspace, x, topk_ids, topk_weights, config, None, options, *experts)


def _build_moe_backward(target, workspace, token_count):
    x, topk_ids, topk_weights, config, experts = _make_moe_inputs(token_count)
    grad_output = x
    sort_metadata = make_meta(2**20, dtype=torch.int32)
    preactivation = make_meta(2**16, 4096)
    max_local_entries = TOP_K * token_count
    options = GemmOptions(activation="swiglu", save_preactivation=True)
    needs_down_grad = True
    return peer_backward.build_peer_moe_backward(
        target,
        workspace,
        grad_output,
        x,
        topk_ids,
        topk_weights,
        sort_metadata,
        preactivation,
        None,
        config,
        max_local_entries,
        options,
        needs_down_grad,
        *experts,
    )


@cache
def build_launches(operation, arch):
    """Return the launches of `operation`, which is a key of `builders` below, for the architecture `arch`."""
    target = Target(arch, SM_COUNT)
    workspace = _make_workspace()
    x = make_meta(8192, 3584)
    row_parallel_weight = make_meta(HIDDEN_SIZE, 3584)
    column_parallel_weight = make_meta(7168, HIDDEN_SIZE)
    x_shard = make_meta(1024, HIDDEN_SIZE)
    split_sizes = (1024,) * WORLD_SIZE
    no_activation = GemmOptions()
    swiglu = GemmOptions(activation="swiglu")

    builders = {
        # One GPU.
        "linear": lambda: build_linear(target, x, row_parallel_weight, None, no_activation),
        "decode": lambda: build_linear(
            target, make_meta(16, 8192), make_meta(1280, 8192), make_meta(1280), GemmOptions(activation="gelu")
        ),
        "gated decode": lambda: build_linear(target, make_meta(16, 2048), make_meta(8192, 2048), None, swiglu),
        "norm": lambda: build_add_rms_norm(
            target, make_meta(4, 8192), make_meta(4, 8192), make_meta(8192), 1e-6, torch.bfloat16
        ),
        # Collectives.
        "peer probe": lambda: peer_launches.build_peer_probe(target, workspace),
        "bulk": lambda: peer_launches.build_bulk_collective(target, workspace, x_shard, _describe_gather(1024)),
        "ll gather": lambda: peer_launches.build_ll_collective(
            target, workspace, make_meta(2, HIDDEN_SIZE), _describe_gather(2), 2 * HIDDEN_SIZE
        ),
        "nvls all-reduce": lambda: peer_launches.build_nvls_all_reduce(target, workspace, x, SIGNATURE),
        # GEMMs that overlap with a collective.
        "gather": lambda: all_gather_gemm.build_all_gather_gemm(
            target, workspace, x_shard, column_parallel_weight, None, split_sizes, swiglu
        ),
        "fp8 gather": lambda: all_gather_gemm.build_all_gather_gemm(
            target, workspace, x_shard, dg.quantize(column_parallel_weight, "fp8"), None, split_sizes, swiglu
        ),
        "transposed gather": lambda: all_gather_gemm.build_row_parallel_backward(
            target, workspace, x_shard, x, row_parallel_weight, split_sizes, no_activation
        ),
        "scatter": lambda: gemm_reduce_scatter.build_bulk_gemm_reduce_scatter(
            target, workspace, x, row_parallel_weight, None, no_activation, _describe_scatter(1024)
        ),
        "ll scatter": lambda: gemm_reduce_scatter.build_ll_gemm_reduce(
            target, workspace, x[:16], row_parallel_weight, None, no_activation, _describe_scatter(2)
        ),
        "bulk overlap": lambda: bulk_overlap.build_overlapped_collective(
            target, workspace, x, row_parallel_weight, x_shard, no_activation, _describe_gather(1024)
        ),
        # Expert parallelism. The token count selects how the first GEMM reads its rows.
        "moe": lambda: _build_moe(target, workspace, token_count=4096),
        "gathered moe": lambda: _build_moe(target, workspace, token_count=1024),
        "low-latency moe": lambda: _build_moe(target, workspace, token_count=16),
        "moe backward": lambda: _build_moe_backward(target, workspace, token_count=4096),
    }
    _, kernel_launches = builders[operation]()
    return kernel_launches
