"""This module defines small calls of the real operations. Each operation is a function of a group."""

import torch

from distgemm.comm import collectives
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import describe_reduce_scatter, sizes_to_slices
from distgemm.experts import peer_backward, peer_forward
from distgemm.experts.local_forward import ExpertWeights
from distgemm.experts.peer_dispatcher import DispatchConfig
from distgemm.fused import all_gather_gemm, bulk_overlap, gemm_reduce_scatter
from distgemm.gemm.builder import GemmOptions

from .tracing import SLOT_BYTES


def make_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def force_path(path, function):
    """Return an operation that runs `function(group)` on the communication path `path`."""

    def operation(group):
        with group.using(path):
            function(group)

    return operation


def override_on_rank(rank, override, default):
    """Return an operation that runs `override` on `rank`, and `default` on the other ranks."""

    def operation(group):
        if group.rank == rank:
            override(group)
        else:
            default(group)

    return operation


def make_all_reduce(path, element_count=64):
    return force_path(path, lambda group: collectives.all_reduce(make_meta(element_count), group))


def make_linear_all_reduce(path):
    def operation(group):
        gemm_reduce_scatter.linear_all_reduce(make_meta(1, 64), make_meta(64, 64), group)

    return force_path(path, operation)


def run_multi_round_reduce_scatter(group):
    """Run a reduce-scatter in which only the pairs that include the last rank need a second round."""
    split_sizes = [1] * (group.size - 1) + [SLOT_BYTES]
    collectives.reduce_scatter(make_meta(sum(split_sizes)), group, split_sizes)


def run_multi_round_nvls(group):
    """Run an NVLS all-reduce in whose first round the ranks' shards lie in different chunks."""
    make_all_reduce("switch", element_count=group.size * SLOT_BYTES // 2 + 96)(group)


def make_all_to_all(extra_rows=0):
    """Return an all-to-all in which rank 0 sends rank 1 `extra_rows` more rows than rank 1 expects."""

    def operation(group):
        send_sizes = [1] * group.size
        if group.rank == 0:
            send_sizes[1] += extra_rows
        collectives.all_to_all(make_meta(sum(send_sizes)), group, send_sizes, [1] * group.size)

    return force_path("bulk", operation)


def make_send_recv(src, dst):
    def operation(group):
        if group.rank in (src, dst):
            collectives.send_recv(make_meta(64), group, src, dst)

    return force_path("bulk", operation)


def run_all_gather_gemm(group):
    """Run the row-parallel backward pass: an all-gather GEMM, then a GEMM that reads the receive buffer again."""
    split_sizes = (16,) * group.size
    grad_output = make_meta(16, 64)
    x = make_meta(sum(split_sizes), 64)
    weight = make_meta(64, 64)
    builder = all_gather_gemm.build_row_parallel_backward
    group.peer_transport.run(builder, grad_output, x, weight, split_sizes, GemmOptions())


def _describe_row_scatter(operation_name, group):
    """Describe a reduce-scatter that leaves each rank one row of 64 values."""
    signature = encode_signature(operation_name, torch.bfloat16, 64 * group.size)
    return describe_reduce_scatter(signature, sizes_to_slices([64] * group.size), group.rank, (1, 64), "sum")


def make_gemm_reduce_scatter(builder, k=64):
    def operation(group):
        collective = _describe_row_scatter("linear_reduce_scatter", group)
        group.peer_transport.run(builder, make_meta(group.size, k), make_meta(64, k), None, GemmOptions(), collective)

    return operation


def run_bulk_overlap(group):
    """Run a reduce-scatter that overlaps an independent GEMM."""
    group.peer_transport.run(
        bulk_overlap.build_overlapped_collective,
        make_meta(16, 64),
        make_meta(64, 64),
        make_meta(group.size, 64),
        GemmOptions(),
        _describe_row_scatter("reduce_scatter", group),
    )


def _make_expert_weights(group, max_experts, intermediate_size):
    """Return the weights of one expert on the first `max_experts` ranks, and of none on the others."""
    local_expert_count = 1 if group.rank < max_experts else 0
    return ExpertWeights(
        gate_up=make_meta(local_expert_count, 2 * intermediate_size, 64),
        down=make_meta(local_expert_count, 64, intermediate_size),
    )


def make_moe(max_tokens, max_experts=3, intermediate_size=64):
    """Return an MoE forward pass in which each of the first `max_experts` ranks has one expert."""

    def operation(group):
        peer_forward.run_peer_moe(
            x=make_meta(max_tokens, 64),
            topk_ids=make_meta(max_tokens, 1, dtype=torch.int32),
            topk_weights=make_meta(max_tokens, 1),
            experts=_make_expert_weights(group, max_experts, intermediate_size),
            group=group,
            num_experts=min(max_experts, group.size),
            max_tokens=max_tokens,
        )

    return operation


def make_moe_backward(max_experts=3, trains_gate_up=True):
    """Return an MoE backward pass. With `trains_gate_up`, it dispatches the tokens again after the gradient."""

    def operation(group):
        num_experts = min(max_experts, group.size)
        config = DispatchConfig(num_experts=num_experts, tokens_per_round=64, max_tokens=64, training="backward")
        group.peer_transport.run(
            peer_backward.build_peer_moe_backward,
            make_meta(64, 64),  # grad_output
            make_meta(64, 64) if trains_gate_up else None,  # x
            make_meta(64, 1, dtype=torch.int32),  # topk_ids
            make_meta(64, 1),  # topk_weights
            make_meta(2**12, dtype=torch.int32),  # sort_buffer
            make_meta(256, 128),  # preactivation
            None,  # ones
            config,
            128,  # num_local_entries
            GemmOptions(activation="swiglu", save_preactivation=True),
            True,  # needs_down_grad
            *_make_expert_weights(group, max_experts, intermediate_size=64),
        )

    return operation


OPERATIONS = {
    "ll": make_all_reduce("packets"),
    "ll_two_lines": make_all_reduce("packets", element_count=128),
    "two_shot": make_all_reduce("two_shot"),
    "nvls": make_all_reduce("switch"),
    "nvls_multi_round": run_multi_round_nvls,
    "bulk": make_all_reduce("bulk"),
    "bulk_multi_round": force_path("bulk", run_multi_round_reduce_scatter),
    "broadcast": force_path("bulk", lambda group: collectives.broadcast(make_meta(64), group, 0)),
    "all_to_all": make_all_to_all(),
    "send_recv": make_send_recv(0, 1),
    "all_gather_gemm": run_all_gather_gemm,
    "gemm_reduce_scatter": make_gemm_reduce_scatter(gemm_reduce_scatter.build_bulk_gemm_reduce_scatter),
    "ll_gemm": make_gemm_reduce_scatter(gemm_reduce_scatter.build_ll_gemm_reduce),
    "ll_gemm_split_k": make_gemm_reduce_scatter(gemm_reduce_scatter.build_ll_gemm_reduce, k=8192),
    "bulk_overlap": run_bulk_overlap,
    "low_latency_moe": make_moe(max_tokens=8),
    "moe": make_moe(max_tokens=320),
}
# One operation for each way to use the workspace.
REPRESENTATIVE_NAMES = [
    "ll",
    "ll_gemm",
    "bulk",
    "send_recv",
    "all_gather_gemm",
    "gemm_reduce_scatter",
    "nvls",
    "low_latency_moe",
    "moe",
]


def get_operations(*names):
    return tuple(OPERATIONS[name] for name in names)
