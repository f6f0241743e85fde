"""This module registers the router and the experts as custom operators. `moe.py` adds their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.compat.torch_api import enable_autograd_dispatch
from distgemm.experts import host_counted
from distgemm.experts.local_forward import ExpertWeights, run_local_experts
from distgemm.experts.peer_forward import can_use_peer_dispatch, run_peer_moe
from distgemm.experts.routing import Routing, compute_logits, select_topk
from distgemm.formats import TensorOrQuantized
from distgemm.gemm.grouped import grouped_gemm, grouped_wgrad
from distgemm.ops.registry import register_custom_op


def _allocate_router_output(x: Tensor, column_count: int) -> Tensor:
    """Return an empty [len(x), column_count] in FP32, or in FP64 for an FP64 x."""
    return x.new_empty((x.shape[0], column_count), dtype=torch.promote_types(x.dtype, torch.float32))


@register_custom_op(lambda x, weight, bias: _allocate_router_output(x, weight.shape[0]))
def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return compute_logits(x, weight, bias)


def _fake_topk_routing(logits: Tensor, selection_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    expert_ids = logits.new_empty((logits.shape[0], routing.top_k), dtype=torch.int64)
    return expert_ids, _allocate_router_output(logits, routing.top_k)


@register_custom_op(_fake_topk_routing)
def topk_routing(logits: Tensor, selection_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the expert ids and the routing weights, both [num_tokens, top_k]."""
    return select_topk(logits, selection_bias, routing)


@register_custom_op(lambda x, weights, row_expert_ids: x.new_empty((x.shape[0], weights.shape[1])))
def grouped_linear(x: Tensor, weights: TensorOrQuantized, row_expert_ids: Tensor) -> Tensor:
    return grouped_gemm(x, weights, row_expert_ids)


@register_custom_op(lambda grad, x, row_expert_ids, num_experts: x.new_empty((num_experts, grad.shape[1], x.shape[1])))
def grouped_linear_wgrad(grad: Tensor, x: Tensor, row_expert_ids: Tensor, num_experts: int) -> Tensor:
    return grouped_wgrad(grad, x, row_expert_ids, num_experts)


@register_custom_op(lambda x, *_: x.new_empty(x.shape))
def moe(
    x: Tensor,
    routing_weights: Tensor,
    gate_up: TensorOrQuantized,
    down: TensorOrQuantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
    group: Group | None,
    num_experts: int,
    tp_group: Group | None,
    max_tokens: int | None,
) -> Tensor:
    """Run the experts on x [num_tokens, hidden_size], and save nothing for a backward pass."""
    experts = ExpertWeights(gate_up, down, gate_up_bias, down_bias, activation, interleaved)
    fp32_partials = host_counted.select_fp32_partials(x.dtype, group, tp_group)
    if group is None:
        outputs = run_local_experts(x, expert_ids, routing_weights, experts, expert_ids.numel(), False, fp32_partials)
        return host_counted.reduce_and_cast(outputs[0], x.dtype, tp_group)
    if can_use_peer_dispatch(x, group):
        partial = run_peer_moe(x, expert_ids, routing_weights, experts, group, num_experts, max_tokens, fp32_partials)
        return host_counted.reduce_and_cast(partial, x.dtype, tp_group)
    routing_weights = routing_weights.to(torch.promote_types(x.dtype, torch.float32))
    return host_counted.moe_forward(x, expert_ids, routing_weights, experts, group, num_experts, None, tp_group)[0]


def _fake_moe_backward(grad: Tensor, x: Tensor, routing_weights: Tensor, *args: Any) -> list[Tensor]:
    parameters = args[:4]
    needs_parameter_grads = args[-1]
    grads = [x.new_empty(x.shape), routing_weights.new_empty(routing_weights.shape)]
    for parameter, needs_grad in zip(parameters, needs_parameter_grads, strict=True):
        if needs_grad:
            grads.append(parameter.new_empty(parameter.shape))
    return grads


@register_custom_op(_fake_moe_backward)
def moe_backward(
    grad: Tensor,
    x: Tensor,
    routing_weights: Tensor,
    gate_up: TensorOrQuantized,
    down: TensorOrQuantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
    group: Group | None,
    num_experts: int,
    tp_group: Group | None,
    needs_parameter_grads: Sequence[bool],
) -> list[Tensor]:
    """Recompute the forward pass of `moe`, and run its backward pass.

    Returns:
        The gradients of x and `routing_weights`, followed by those of `gate_up`, `down`, `gate_up_bias` and `down_bias`
        for which `needs_parameter_grads` is true.
    """
    experts = ExpertWeights(gate_up, down, gate_up_bias, down_bias, activation, interleaved)
    saves_x = needs_parameter_grads[0]  # only the gradient of `gate_up` reads x
    _, state = host_counted.moe_forward(x, expert_ids, routing_weights, experts, group, num_experts, saves_x, tp_group)
    with enable_autograd_dispatch():
        grads = host_counted.moe_backward(grad, state, needs_parameter_grads)
    return [input_grad for input_grad in grads if input_grad is not None]
