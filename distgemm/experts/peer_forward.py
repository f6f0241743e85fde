"""The forward pass of expert-parallel experts over peer memory.

In low-latency mode, the tokens travel with their routing metadata, and one wait serves both. With a larger capacity,
the metadata goes first; the dispatch then overlaps with fc1, and the combine with fc2.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.comm.algorithm import cache_by_shape
from distgemm.comm.group import Group
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.experts.local_forward import ExpertForwardBuilder, ExpertWeights, Fp32Partials
from distgemm.experts.peer_dispatcher import (
    LOW_LATENCY_MAX_TOKENS,
    ROUTING_SLOTS_PER_FLAG,
    DispatchConfig,
    PeerTokenDispatcher,
    get_slot_bytes,
    get_token_capacity,
    previous_power_of_2,
)
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.linear import DTYPES
from distgemm.int_math import cdiv
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES, get_recv_offset
from distgemm.runtime.target import Target, supports_kernels


def can_use_peer_dispatch(x: Tensor, group: Group) -> bool:
    """Return whether the peer-memory kernels dispatch `x` on this group."""
    return bool(group.peer_transport) and group.path != "nccl" and x.dtype in DTYPES and supports_kernels(x.device)


def run_peer_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: ExpertWeights,
    group: Group,
    num_experts: int,
    max_tokens: int | None,
    partials: Fp32Partials = Fp32Partials.NONE,
) -> Tensor:
    """Dispatch, run the experts and combine, for inference: the host reads no token counts.

    Args:
        x: This rank's tokens, [num_tokens, H].
        topk_ids: Global expert ids, [num_tokens, top_k].
        topk_weights: [num_tokens, top_k].
        experts: This rank's experts.
        group: The expert-parallel group, for which `can_use_peer_dispatch` holds.
        num_experts: The number of experts of all ranks.
        max_tokens: The token capacity of each rank, the same on all. None selects a default.
        partials: Which values stay in FP32.

    Returns:
        [num_tokens, H], in FP32 for `Fp32Partials.ROWS` and otherwise in the dtype of `x`.

    Raises:
        ValueError: The workspace cannot hold one token from each rank.
    """
    transport = group.peer_transport
    assert transport
    options = partials.apply_to(experts.make_gemm_options(x.dtype))
    expert_args = experts.make_contiguous().to_builder_args()
    config = _make_dispatch_config(group, x, topk_ids.shape[1], experts.down.shape[-1], num_experts, max_tokens)
    if config.tokens_per_round >= config.max_tokens:
        return transport.run(build_peer_moe, x, topk_ids, topk_weights, config, None, options, *expert_args)[0]

    # Every rank runs every round, even if it has no tokens left.
    outputs = []
    for start in range(0, config.max_tokens, config.tokens_per_round):
        tokens = slice(start, start + config.tokens_per_round)
        results = transport.run(
            build_peer_moe, x[tokens], topk_ids[tokens], topk_weights[tokens], config, None, options, *expert_args
        )
        outputs.append(results[0])
    return torch.cat(outputs)


@cache_by_shape
def _make_dispatch_config(
    group: Group, x: Tensor, top_k: int, intermediate_size: int, num_experts: int, max_tokens: int | None
) -> DispatchConfig:
    """Choose each rank's token capacity, and divide it into equal rounds that fit the workspace."""
    assert group.peer_transport
    workspace = group.peer_transport.workspace
    arena_bytes = workspace.memory.numel()
    hidden_size = x.shape[1]
    if max_tokens is None:
        # By default, the sorted rows of the worst routing take at most 4 * arena_bytes.
        entry_bytes = (hidden_size + intermediate_size) * x.itemsize
        token_limit = min(4 * arena_bytes // (group.size * top_k * entry_bytes), arena_bytes // 2**16)
        max_tokens = max(previous_power_of_2(token_limit), next_power_of_2(len(x)))
    max_tokens = max(max_tokens, len(x))

    capacity = get_token_capacity(workspace, x, top_k)
    if not capacity:
        bytes_per_rank = cdiv(get_slot_bytes(x, top_k), CHUNK_BYTES.value) * CHUNK_BYTES.value
        required_bytes = get_recv_offset(group.size) + group.size * bytes_per_rank
        raise ValueError(
            f"moe: arena_bytes={arena_bytes} cannot hold one token per rank for hidden_size={hidden_size}, "
            f"dtype={x.dtype}, top_k={top_k}, world_size={group.size}; "
            f"create the group with arena_bytes >= {required_bytes}"
        )

    # Outside low-latency mode, a round holds whole batches of routing metadata.
    if capacity > LOW_LATENCY_MAX_TOKENS:
        capacity -= capacity % ROUTING_SLOTS_PER_FLAG
    num_rounds = cdiv(max_tokens, capacity)
    tokens_per_round = cdiv(max_tokens, num_rounds)
    if tokens_per_round > LOW_LATENCY_MAX_TOKENS:
        tokens_per_round = cdiv(tokens_per_round, ROUTING_SLOTS_PER_FLAG) * ROUTING_SLOTS_PER_FLAG
    return DispatchConfig(num_experts=num_experts, tokens_per_round=tokens_per_round, max_tokens=max_tokens)


def build_peer_moe(
    target: Target,
    workspace: SymmetricWorkspace,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    config: DispatchConfig,
    num_local_entries: int | None,
    options: GemmOptions,
    *expert_args: Any,
) -> BuildResult:
    """Return `[out, sort_buffer, preactivation]` and the launches. The last two are None unless they are saved."""
    experts = ExpertWeights.from_builder_args(expert_args)
    experts.validate(x)
    dispatcher = PeerTokenDispatcher(target, workspace, x, topk_ids, experts, config, num_local_entries)
    out = x.new_empty(x.shape, dtype=torch.float32 if options.fp32_output else x.dtype)

    # Exchange the routing metadata, and sort the received entries by expert.
    launches = dispatcher.build_routing_exchange(topk_weights)
    if not experts.num_local_experts:
        launches += dispatcher.build_dispatch_without_experts()
        launches += dispatcher.build_combine_without_experts(out)
        return [out, None, None], launches
    layout, rows_per_expert = dispatcher.make_sort_layout(options)
    sort_buffer, sort_launches = layout.build_sort(dispatcher.recv_ids, x)
    launches += sort_launches
    forward = ExpertForwardBuilder(target, experts, options, layout, sort_buffer, rows_per_expert)

    # Dispatch and fc1, which reads the receive buffer in place unless the receivers permute the tokens.
    sorted_rows = forward.allocate_rows(x.shape[1], x.dtype)  # fc1's input if permuted, and then fc2's output
    received = dispatcher.get_received_tokens()
    permutes = forward.should_permute(received) and dispatcher.can_permute_on_arrival(layout)
    fc1_input = sorted_rows if permutes else received
    fc1_outputs = forward.allocate_fc1_outputs(fc1_input.dtype)
    dependency = dispatcher.make_dispatch_dependency(layout, permutes)
    build_fc1 = partial(forward.build_fc1, fc1_input, fc1_outputs, is_sorted=permutes, dependency=dependency)
    launches += dispatcher.build_dispatch(forward, build_fc1, permuted=sorted_rows if permutes else None)

    # fc2 and combine.
    fc2, quantize_launches = forward.make_fc2(fc1_outputs.intermediate, overlaps_comm=dispatcher.should_overlap(layout))
    launches += quantize_launches
    launches += dispatcher.build_combine(forward, fc2, forward.get_output_rows(sorted_rows), out, apply_weights=True)
    return [out, sort_buffer if options.save_preactivation else None, fc1_outputs.preactivation], launches
