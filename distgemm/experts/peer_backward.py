"""The backward pass of expert-parallel experts over peer memory. It reuses the forward pass's routing.

Each of its three transfers overlaps with a GEMM:

1. The dispatch of the output's gradient, with fc2's dgrad.
2. A second dispatch of the tokens, which the experts' ranks did not save, with fc1's dgrad.
3. The combine of the tokens' gradient, with fc1's wgrad.

If `gate_up` is frozen, there is no second dispatch, and the combine overlaps with fc1's dgrad.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import CollectiveDesc, chunk_sizes, sizes_to_slices
from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.experts.local_backward import (
    ONES_COLUMNS,
    BackwardInputs,
    ExpertBackwardBuilder,
    MoeGradients,
    NeedsGrad,
    compute_down_bias_grad,
    dequantize_experts,
)
from distgemm.experts.local_forward import ExpertForwardBuilder, ExpertWeights
from distgemm.experts.peer_dispatcher import DispatchConfig, PeerTokenDispatcher
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.permute import build_permute, build_zero_padding, unpermute_tokens
from distgemm.runtime.target import Target


class DispatchHandle(NamedTuple):
    """The settings and counts of a forward dispatch, which its backward pass reuses."""

    group: Group
    config: DispatchConfig
    num_local_entries: int  # an upper bound


def peer_moe_backward(
    grad_output: Tensor, inputs: BackwardInputs, needs_grad: NeedsGrad, handle: DispatchHandle
) -> MoeGradients:
    """Compute the gradients of `build_peer_moe`. If any rank needs the gradient of gate_up, all must pass x."""
    group = handle.group
    assert group.peer_transport
    dtype = grad_output.dtype
    saved = inputs.saved
    experts = dequantize_experts(inputs.experts, dtype)
    options = inputs.partials.apply_to(experts.make_gemm_options(dtype, save_preactivation=True))
    ones = None
    if needs_grad.gate_up_bias and saved.preactivation is not None:
        ones = grad_output.new_ones((len(saved.preactivation), ONES_COLUMNS))
    grad_x, grad_recv_weights, entry_map, grad_gate_up, grad_down, grad_gate_up_bias = group.peer_transport.run(
        build_peer_moe_backward,
        grad_output,
        inputs.x,
        inputs.topk_ids,
        inputs.topk_weights,
        saved.sort_buffer,
        saved.preactivation,
        ones,
        handle.config._replace(training="backward"),
        handle.num_local_entries,
        options,
        needs_grad.down,
        *experts.to_builder_args(),
    )
    returned_grads = _return_to_source_ranks(grad_recv_weights, group)
    grad_topk_weights = unpermute_tokens(returned_grads, entry_map).view_as(inputs.topk_weights)

    if not experts.num_local_experts:  # the gradients are empty tensors
        grad_gate_up = grad_output.new_zeros(experts.gate_up.shape)
        grad_down = grad_output.new_zeros(experts.down.shape)
        if experts.gate_up_bias is not None:
            grad_gate_up_bias = grad_output.new_zeros(experts.gate_up_bias.shape)
    elif ones is not None:
        grad_gate_up_bias = grad_gate_up_bias[..., 0]

    # The gradient of down_bias is computed on the tokens' ranks, for all experts, and then reduced to their ranks.
    grad_down_bias = None
    if experts.down_bias is not None:
        split_sizes = chunk_sizes(handle.config.num_experts, group.size)
        full_bias = collectives.all_gather(experts.down_bias, group, split_sizes, "moe")
        partial_grad = compute_down_bias_grad(
            grad_output, inputs, full_bias, grad_topk_weights, is_partial=dtype is torch.float16
        )
        grad_down_bias = collectives.reduce_scatter(partial_grad, group, split_sizes, "moe").to(dtype)
    return MoeGradients(
        x=grad_x,
        topk_weights=grad_topk_weights,
        gate_up=grad_gate_up,
        down=grad_down,
        gate_up_bias=grad_gate_up_bias,
        down_bias=grad_down_bias,
    )


def _return_to_source_ranks(slot_values: Tensor, group: Group) -> Tensor:
    """Send each slot's values to its token's source rank. Return those received as one column, in rank order."""
    recv_slices = sizes_to_slices([slot_values.numel() // group.size] * group.size)
    send_slices = tuple(recv_slices[(group.rank - peer) % group.size] for peer in range(group.size))
    signature = encode_signature("moe", slot_values.dtype, 0, slot_values.shape)
    desc = CollectiveDesc(signature, send_slices, recv_slices, (slot_values.numel(), 1))
    return collectives.make_collective_fn(group, desc, "bulk")(slot_values, group)


def build_peer_moe_backward(
    target: Target,
    workspace: SymmetricWorkspace,
    grad_output: Tensor,
    x: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    sort_buffer: Tensor,
    preactivation: Tensor,
    ones: Tensor | None,
    config: DispatchConfig,
    num_local_entries: int,
    options: GemmOptions,
    needs_down_grad: bool,
    *expert_args: Any,
) -> BuildResult:
    """Return `[grad_x, grad_recv_weights, entry_map, grad_gate_up, grad_down, grad_gate_up_bias]` and the launches.

    `grad_recv_weights` is the gradient of the routing weights that this rank received. Once all ranks have returned
    theirs, `entry_map` gives each local entry's index among them. A gradient that is not computed is None.
    """
    experts = ExpertWeights.from_builder_args(expert_args)
    dispatcher = PeerTokenDispatcher(target, workspace, grad_output, topk_ids, experts, config, num_local_entries)
    grad_dtype = torch.float32 if options.fp32_output else grad_output.dtype
    grad_x = grad_output.new_empty(grad_output.shape, dtype=grad_dtype)
    grad_recv_weights = topk_weights.new_empty(dispatcher.recv_weights.shape)
    entry_map = topk_ids.new_empty((topk_ids.numel(), 1), dtype=torch.int32)
    launches = dispatcher.build_routing_exchange(topk_weights, entry_map)

    if not experts.num_local_experts:
        launches += dispatcher.build_dispatch_without_experts()
        if x is not None:
            launches.append(dispatcher.barrier)
            launches += dispatcher.build_dispatch_without_experts(x)
        launches += dispatcher.build_combine_without_experts(grad_x)
        return [grad_x, grad_recv_weights, entry_map, None, None, None], launches

    layout, rows_per_expert = dispatcher.make_sort_layout(options)
    forward = ExpertForwardBuilder(target, experts, options, layout, sort_buffer, rows_per_expert)
    backward = ExpertBackwardBuilder(forward, preactivation, dispatcher.recv_weights, grad_recv_weights)
    sorted_rows = backward.sorted_rows
    if needs_down_grad or x is not None:
        launches.append(build_zero_padding(sorted_rows, forward.metadata.sorted_to_expanded))

    # 1. Dispatch the output's gradient during fc2's dgrad. Then run the GLU's backward pass and fc2's wgrad.
    dependency = dispatcher.make_dispatch_dependency(layout)
    launches += dispatcher.build_dispatch(forward, partial(backward.build_fc2_dgrad, dispatcher.recv_rows, dependency))
    launches.append(backward.build_glu_backward())
    if needs_down_grad:
        launches.append(build_permute(dispatcher.recv_rows, forward.metadata, sorted_rows))
    grad_down, grad_gate_up_bias, wgrad_launches = backward.build_fc2_wgrad_and_bias_grad(needs_down_grad, ones)
    launches += wgrad_launches

    fc1_dgrad = backward.make_fc1_dgrad(overlaps_comm=dispatcher.should_overlap(layout))
    if x is None:
        sorted_grad_x = forward.get_output_rows(sorted_rows)
        launches += dispatcher.build_combine(forward, fc1_dgrad, sorted_grad_x, grad_x, apply_weights=False)
        return [grad_x, grad_recv_weights, entry_map, None, grad_down, grad_gate_up_bias], launches

    # 2. Dispatch the tokens during fc1's dgrad. The barrier keeps them from overwriting gradient rows still in use.
    sorted_grad_x = forward.allocate_rows(grad_output.shape[1], grad_dtype)
    build_fc1_dgrad = partial(
        fc1_dgrad.build_with, fc1_dgrad.make_grouped_scheduler(), fc1_dgrad.make_epilogue(sorted_grad_x)
    )
    launches.append(dispatcher.barrier)
    launches += dispatcher.build_dispatch(forward, build_fc1_dgrad, rows=x)
    launches.append(build_permute(dispatcher.recv_rows, forward.metadata, sorted_rows))

    # 3. Combine the tokens' gradient during fc1's wgrad.
    grad_gate_up = backward.allocate_fc1_wgrad()
    build_fc1_wgrad = partial(backward.build_fc1_wgrad, grad_gate_up)
    launches += dispatcher.build_combine_with_independent_gemm(forward, build_fc1_wgrad, sorted_grad_x, grad_x)
    return [grad_x, grad_recv_weights, entry_map, grad_gate_up, grad_down, grad_gate_up_bias], launches
