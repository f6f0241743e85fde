"""MoE with token counts that the host reads: for training, and for groups without peer memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.comm.collectives import all_reduce_partial
from distgemm.comm.group import Group
from distgemm.experts.all_to_all_dispatcher import AllToAllTokenDispatcher, DispatchCounts
from distgemm.experts.local_backward import BackwardInputs, NeedsGrad, local_experts_backward
from distgemm.experts.local_forward import ExpertWeights, Fp32Partials, SavedForBackward, run_local_experts
from distgemm.experts.peer_backward import DispatchHandle, peer_moe_backward
from distgemm.experts.peer_dispatcher import ROUTING_SLOTS_PER_FLAG, DispatchConfig, get_token_capacity
from distgemm.experts.peer_forward import build_peer_moe, can_use_peer_dispatch
from distgemm.int_math import cdiv


class MoeState(NamedTuple):
    """What `moe_forward` passes to `moe_backward`."""

    dispatcher: DispatchHandle | AllToAllTokenDispatcher | None  # None without expert parallelism
    tp_group: Group | None
    inputs: BackwardInputs

    def flatten(self) -> list[Any]:
        """Return a list with every tensor at its top level, where autograd can save it."""
        x, topk_ids, topk_weights, experts, saved, partials = self.inputs
        return [self.dispatcher, self.tp_group, partials, x, topk_ids, topk_weights, *saved, *experts]

    @classmethod
    def unflatten(cls, values: Sequence[Any]) -> "MoeState":
        """Rebuild the record from the result of `flatten`."""
        dispatcher, tp_group, partials, x, topk_ids, topk_weights, *record_fields = values
        num_saved_fields = len(SavedForBackward._fields)
        inputs = BackwardInputs(
            x=x,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            experts=ExpertWeights._make(record_fields[num_saved_fields:]),
            saved=SavedForBackward._make(record_fields[:num_saved_fields]),
            partials=partials,
        )
        return cls(dispatcher=dispatcher, tp_group=tp_group, inputs=inputs)


def moe_forward(
    x: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: ExpertWeights,
    group: Group | None,
    num_experts: int,
    saves_x: bool | None,
    tp_group: Group | None = None,
) -> tuple[Tensor, list[Any]]:
    """Dispatch the tokens, run the experts, and combine.

    Args:
        x: This rank's tokens, [num_tokens, H].
        topk_ids: Global expert ids, [num_tokens, top_k].
        topk_weights: [num_tokens, top_k].
        experts: This rank's experts.
        group: The expert-parallel group, if any.
        num_experts: The number of experts of all ranks.
        saves_x: Whether the gradient of gate_up will be needed. None if no backward pass follows.
        tp_group: Ranks that hold the same tokens. The output and the gradient of x are summed over them.

    Returns:
        The output [num_tokens, H] in the dtype of `x`, and a flattened `MoeState` for `moe_backward`.
    """
    experts.validate(x)
    dtype = x.dtype
    partials = select_fp32_partials(dtype, group, tp_group)
    dispatcher: DispatchHandle | AllToAllTokenDispatcher | None = None
    num_local_entries = topk_ids.numel()
    if group:
        counts = DispatchCounts(x, topk_ids, experts.gate_up, group, num_experts, bool(saves_x))
        num_local_entries = counts.num_local_entries
        dispatcher = _plan_peer_dispatch(x, topk_ids.shape[1], group, num_experts, counts)
        if dispatcher is None:
            dispatcher = AllToAllTokenDispatcher(counts, topk_ids, topk_weights)

    if isinstance(dispatcher, DispatchHandle):
        out, saved = _run_peer_forward(x, topk_ids, topk_weights, experts, dispatcher, partials)
        keeps_x = counts.any_rank_saves_x  # the backward pass dispatches all ranks' tokens again
    else:
        if dispatcher:
            x = dispatcher.dispatch_quantized(x)
            topk_ids = dispatcher.recv_ids
            topk_weights = dispatcher.recv_weights
        out, saved = run_local_experts(
            x, topk_ids, topk_weights, experts, num_local_entries, saves_x is not None, partials
        )
        if dispatcher:
            out = dispatcher.combine(out)
        keeps_x = bool(saves_x) or saved.layout is None  # the reference implementation recomputes the forward pass

    inputs = BackwardInputs(
        x=x if keeps_x else None,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        experts=experts,
        saved=saved,
        partials=partials,
    )
    state = MoeState(dispatcher=dispatcher, tp_group=tp_group, inputs=inputs)
    return reduce_and_cast(out, dtype, tp_group), state.flatten()


def _plan_peer_dispatch(
    x: Tensor, top_k: int, group: Group, num_experts: int, counts: DispatchCounts
) -> DispatchHandle | None:
    """Return a dispatch over peer memory, or None if that is unavailable or cannot hold the tokens in one round."""
    if not (group.peer_transport and can_use_peer_dispatch(x, group)):
        return None
    capacity = max(cdiv(counts.max_tokens, ROUTING_SLOTS_PER_FLAG), 1) * ROUTING_SLOTS_PER_FLAG
    if capacity > get_token_capacity(group.peer_transport.workspace, x, top_k):
        return None
    config = DispatchConfig(num_experts=num_experts, tokens_per_round=capacity, max_tokens=capacity, training="forward")
    return DispatchHandle(group=group, config=config, num_local_entries=counts.num_local_entries)


def _run_peer_forward(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: ExpertWeights,
    handle: DispatchHandle,
    partials: Fp32Partials,
) -> tuple[Tensor, SavedForBackward]:
    transport = handle.group.peer_transport
    assert transport
    options = partials.apply_to(experts.make_gemm_options(x.dtype, save_preactivation=True))
    expert_args = experts.make_contiguous().to_builder_args()
    out, sort_buffer, preactivation = transport.run(
        build_peer_moe, x, topk_ids, topk_weights, handle.config, handle.num_local_entries, options, *expert_args
    )
    return out, SavedForBackward(sort_buffer=sort_buffer, preactivation=preactivation)


def moe_backward(grad_output: Tensor, flat_state: list[Any], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    """Return the gradients of x, topk_weights, gate_up, down, gate_up_bias and down_bias.

    `flat_state` comes from `moe_forward`. `needs_grad` covers the last four, and each is None where it is False.
    """
    state = MoeState.unflatten(flat_state)
    dispatcher = state.dispatcher
    needs_grad = NeedsGrad._make(needs_grad)
    if isinstance(dispatcher, DispatchHandle):
        grads = peer_moe_backward(grad_output.contiguous(), state.inputs, needs_grad, dispatcher)
    elif dispatcher:
        grads = local_experts_backward(dispatcher.dispatch(grad_output), state.inputs, needs_grad)
        # Combine both even if this rank needs neither, because a peer may.
        grads = grads._replace(x=dispatcher.combine(grads.x), topk_weights=dispatcher.combine(grads.topk_weights))
    else:
        grads = local_experts_backward(grad_output.contiguous(), state.inputs, needs_grad)
    return [
        reduce_and_cast(grads.x, grad_output.dtype, state.tp_group),
        grads.topk_weights,
        grads.gate_up if needs_grad.gate_up else None,
        grads.down if needs_grad.down else None,
        grads.gate_up_bias if needs_grad.gate_up_bias else None,
        grads.down_bias if needs_grad.down_bias else None,
    ]


def select_fp32_partials(dtype: torch.dtype, group: Group | None, tp_group: Group | None) -> Fp32Partials:
    """Return which values must stay in FP32, for experts in `dtype` that are sharded over these groups."""
    if dtype is not torch.float16 or not (group or tp_group):
        return Fp32Partials.NONE
    return Fp32Partials.ROWS if tp_group else Fp32Partials.SUMS


def reduce_and_cast(partial: Tensor, dtype: torch.dtype, tp_group: Group | None) -> Tensor:
    """Sum `partial` [num_tokens, H] over `tp_group` if there is one, and cast it to `dtype`."""
    if tp_group:
        return all_reduce_partial(partial.contiguous(), tp_group, dtype, "moe")
    return partial if partial.dtype is dtype else partial.to(dtype)
