"""This module holds the public mixture-of-experts functions and their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.comm.collectives import check_device
from distgemm.comm.group import Group
from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.transfer import chunk_sizes
from distgemm.compat.torch_api import is_any_autocast_enabled
from distgemm.experts import host_counted
from distgemm.experts.local_forward import ExpertWeights
from distgemm.experts.routing import MAX_TOP_K, Routing, compute_routing_weights
from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.gemm.grouped import check_expert_weights, get_row_expert_ids
from distgemm.gemm.linear import flatten_rows
from distgemm.gemm.permute import MAX_ENTRIES
from distgemm.ops import linear_operators, moe_operators
from distgemm.ops.collectives import copy_to_parallel_region
from distgemm.ops.linear import linear
from distgemm.ops.parallel_linear import apply_autocast
from distgemm.ops.tensor_checks import check_tensors, is_creating_graph, needs_check

INDEX_DTYPES = (torch.int32, torch.int64)
MAX_TOKENS = 2**24  # the upper limit of the `max_tokens` argument

# The two autograd functions of `moe` take the arguments of `moe_operators.moe`, without `max_tokens`: x, the routing
# weights, four expert parameters (`gate_up`, `down`, `gate_up_bias`, `down_bias`), and six that have no gradient.
_PARAMETER_ARGUMENTS = slice(2, 6)
_NON_DIFFERENTIABLE_GRADS = (None,) * 6


class RouterOutput(NamedTuple):
    """This is the result of `route`.

    Attributes:
        ids: int64 [..., top_k], each token's experts, in order of descending score.
        weights: FP32 [..., top_k], their routing weights.
        logits: FP32 [..., num_experts].
    """

    ids: Tensor
    weights: Tensor
    logits: Tensor


def route(
    x: Tensor,
    weight: Tensor,
    routing: Routing | int,
    *,
    bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
) -> RouterOutput:
    """Select each token's top-k experts and their routing weights.

    The router computes in FP32, or in FP64 for FP64 inputs. The lowest expert id wins a tie. x, `weight` and `bias`
    have first and second derivatives through the returned weights and logits. `selection_bias` has no gradient.

    Args:
        x: [..., hidden_size], in a floating-point dtype.
        weight: [num_experts, hidden_size], the router's weight.
        routing: A `Routing`, or an integer that stands for `Routing(top_k)`.
        bias: [num_experts], added to the logits.
        selection_bias: [num_experts], added to the scores for selecting experts, but not for weighting them.

    Returns:
        A named tuple of `ids` (int64 [..., top_k], best first), `weights` (FP32 [..., top_k]) and `logits`
        (FP32 [..., num_experts]).

    Raises:
        ValueError: The shapes do not match, `routing` is invalid for `num_experts`, or an argument is a DTensor or has
            a tangent.
    """
    if needs_check(x, weight, bias) or needs_check(selection_bias):
        check_tensors("route", x=x, weight=weight, bias=bias, selection_bias=selection_bias)
    if isinstance(routing, int):
        routing = Routing(top_k=routing)
    if weight.dim() != 2 or not x.dim() or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"route: x must be [..., hidden_size] and weight [num_experts, hidden_size], "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    routing.check(weight.shape[0])
    for name, vector in (("bias", bias), ("selection_bias", selection_bias)):
        if vector is not None and vector.shape != weight.shape[:1]:
            raise ValueError(f"route: {name} must be [{weight.shape[0]}], one per expert, not {list(vector.shape)}")

    tokens = flatten_rows(x)
    needs_grad = _needs_gradient(x, weight, bias)
    if needs_grad:
        logits = _RouterLogitsFunction.apply(tokens, weight, bias)
    else:
        logits = moe_operators.router_logits(tokens, weight, bias)
    with torch.no_grad():
        expert_ids, routing_weights = moe_operators.topk_routing(logits, selection_bias, routing)
    if needs_grad:  # the top-k kernel has no gradient, so torch computes the weights again
        routing_weights = compute_routing_weights(logits, expert_ids, routing)
    if x.dim() != 2:
        token_shape = x.shape[:-1]
        expert_ids = expert_ids.view(*token_shape, expert_ids.shape[1])
        routing_weights = routing_weights.view(*token_shape, routing_weights.shape[1])
        logits = logits.view(*token_shape, logits.shape[1])
    return RouterOutput(ids=expert_ids, weights=routing_weights, logits=logits)


def grouped_linear(x: Tensor, weights: TensorOrQuantized, offsets: Tensor) -> Tensor:
    """Run a grouped GEMM: multiply each contiguous segment of the rows of x by its expert's transposed weight.

    x and dense `weights` have first and second derivatives. Autocast applies.

    Args:
        x: [num_rows, in_features], sorted by expert.
        weights: [num_experts, out_features, in_features], in the dtype of x or quantized.
        offsets: int32 or int64 [num_experts] on the device of x, the end row of each segment. It may also be
            [num_experts + 1], with a leading 0.

    Returns:
        [num_rows, out_features], in the dtype of x.

    Raises:
        ValueError: The shapes, dtypes or devices do not match, or an argument is a DTensor or has a tangent. An eager
            call on a CPU also raises it if `offsets` decreases or exceeds `num_rows`.
    """
    if needs_check(x, weights, offsets):
        check_tensors("grouped_linear", x=x, weights=weights, offsets=offsets)
    if is_any_autocast_enabled():
        x = apply_autocast(x)
        weights = apply_autocast(weights)
    if x.dim() != 2 or len(x) > MAX_ENTRIES:
        raise ValueError(
            f"grouped_linear: x must be [num_rows, in_features], with at most {MAX_ENTRIES} rows, not {list(x.shape)}"
        )
    check_expert_weights("weights", x, weights)
    num_experts = weights.shape[0]
    _check_offsets(offsets, x, num_experts)
    leading_offset_count = len(offsets) - num_experts
    row_expert_ids = get_row_expert_ids(len(x), offsets.contiguous()) - leading_offset_count
    if _needs_gradient(x, weights):
        return _GroupedLinearFunction.apply(x, weights, row_expert_ids)
    return moe_operators.grouped_linear(x, weights, row_expert_ids)


@report_validation_errors
def moe(
    x: Tensor,
    gate_up: TensorOrQuantized,
    down: TensorOrQuantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: Group | None = None,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    interleaved: bool = False,
    num_experts: int | None = None,
    max_tokens: int | None = None,
    tp_group: Group | None = None,
) -> Tensor:
    """Dispatch each token to its experts, run their gated MLPs, and combine the outputs by their routing weights.

    x, `expert_weights`, the biases and dense expert weights get the gradients of the sum of the losses of the ranks of
    `group`. There is no second derivative. Autocast applies.

    Args:
        x: [..., hidden_size], this rank's tokens, in a floating-point dtype.
        gate_up: [num_local_experts, 2 * intermediate_size, hidden_size], in the dtype of x or quantized.
        down: [num_local_experts, hidden_size, intermediate_size], in the dtype of x or quantized.
        expert_ids: int32 or int64 [..., top_k], global ids over all ranks' experts. A negative id is skipped.
        expert_weights: [..., top_k], the routing weights, in a floating-point dtype.
        group: The expert-parallel group. With None, all experts are local.
        gate_up_bias: [num_local_experts, 2 * intermediate_size].
        down_bias: [num_local_experts, hidden_size].
        activation: A gated activation, as in `linear`.
        interleaved: Whether the gate and up rows of `gate_up` alternate. By default the gate's rows come first.
        num_experts: The global expert count, if `group.size` does not divide it. Experts are sharded as by
            `torch.chunk`.
        max_tokens: An upper bound on every rank's token count in this call.
        tp_group: The tensor-parallel group. Its ranks pass the same tokens, ids and routing weights, and compute the
            same loss. Their outputs are summed.

    Returns:
        A tensor with the shape and dtype of x.

    Raises:
        ValueError: The shapes, dtypes or devices do not match, `activation` is not gated, this rank's expert count
            does not match `num_experts`, `max_tokens` or `top_k` is out of range, or an argument is a DTensor or has a
            tangent.
        RuntimeError: The backward pass runs with `create_graph=True`.
        CommError: A peer failed, timed out or made a different call.
    """
    if needs_check(x, expert_ids, expert_weights):
        check_tensors("moe", x=x, expert_ids=expert_ids, expert_weights=expert_weights)
    if needs_check(gate_up, gate_up_bias) or needs_check(down, down_bias):
        check_tensors("moe", gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias)
    tokens = x
    if is_any_autocast_enabled():
        tokens = apply_autocast(x)
        gate_up = apply_autocast(gate_up)
        down = apply_autocast(down)
        gate_up_bias = apply_autocast(gate_up_bias)
        down_bias = apply_autocast(down_bias)

    experts = ExpertWeights(gate_up, down, gate_up_bias, down_bias, activation, interleaved)
    if len(gate_up.shape) != 3 or len(down.shape) != 3:
        experts.validate(x)  # raises; the operator checks everything else about the experts
    if max_tokens is not None and not 0 < max_tokens <= MAX_TOKENS:
        raise ValueError(f"moe: max_tokens must be from 1 to {MAX_TOKENS}, not {max_tokens}")
    if group:
        check_device(x, group)
    num_experts = _get_global_expert_count(experts.num_local_experts, group, num_experts)
    _check_routing_inputs(x, expert_ids, expert_weights)

    tokens = flatten_rows(tokens).contiguous()
    expert_ids = flatten_rows(expert_ids).contiguous()
    routing_weights = flatten_rows(expert_weights).contiguous()
    if group and group.size == 1:
        group = None
    if tp_group and tp_group.size == 1:
        tp_group = None
    parameters = (gate_up, down, gate_up_bias, down_bias)
    non_differentiable_args = (expert_ids, activation, interleaved, group, num_experts, tp_group)
    if _needs_gradient(tokens, routing_weights, *parameters):
        routing_weights = routing_weights.to(torch.promote_types(tokens.dtype, torch.float32))
        routing_weights = copy_to_parallel_region(routing_weights, tp_group)
        function = _RecomputedMoeFunction if is_dynamo_compiling() else _MoeFunction
        output = function.apply(tokens, routing_weights, *parameters, *non_differentiable_args)
    else:
        output = moe_operators.moe(tokens, routing_weights, *parameters, *non_differentiable_args, max_tokens)
    return output if x.dim() == 2 else output.view(x.shape)


def _check_offsets(offsets: Tensor, x: Tensor, num_experts: int) -> None:
    """Validate the `offsets` of `grouped_linear`."""
    valid_shapes = ((num_experts,), (num_experts + 1,))
    if offsets.dtype not in INDEX_DTYPES or offsets.shape not in valid_shapes or offsets.device != x.device:
        raise ValueError(
            f"grouped_linear: offsets must be {num_experts} or {num_experts + 1} int32 or int64 values on {x.device}, "
            f"not {offsets.dtype} {list(offsets.shape)} on {offsets.device}"
        )
    if x.is_cuda or is_dynamo_compiling() or not len(offsets):  # reading the values would synchronize the host
        return
    segment_lengths = offsets.diff(prepend=offsets.new_zeros(1))
    if segment_lengths.min() < 0 or offsets[-1] > len(x):
        raise ValueError(
            f"grouped_linear: offsets must rise from 0 to at most {len(x)}, the row count of x, "
            f"but are {offsets.tolist()}; pass the cumulative sum of each expert's row count"
        )


def _check_routing_inputs(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    """Validate the shapes and dtypes of the `expert_ids` and `expert_weights` of `moe`."""
    shape = expert_ids.shape
    if (
        not x.dim()
        or not shape
        or shape[:-1] != x.shape[:-1]
        or expert_weights.shape != shape
        or not 0 < shape[-1] <= MAX_TOP_K
    ):
        raise ValueError(
            f"moe: x is {list(x.shape)}, so expert_ids and expert_weights must both be {[*x.shape[:-1], 'top_k']}, "
            f"with top_k from 1 to {MAX_TOP_K}, not {list(shape)} and {list(expert_weights.shape)}"
        )
    if expert_ids.dtype not in INDEX_DTYPES or not expert_weights.is_floating_point():
        raise ValueError(
            "moe: expert_ids must be int32 or int64 and expert_weights floating-point, "
            f"not {expert_ids.dtype} and {expert_weights.dtype}"
        )
    if expert_ids.numel() > MAX_ENTRIES:
        raise ValueError(f"moe: expert_ids must have at most {MAX_ENTRIES} elements, not {expert_ids.numel()}")


def _get_global_expert_count(num_local_experts: int, group: Group | None, num_experts: int | None) -> int:
    """Return the expert count of all ranks, after checking that this rank holds its shard of them."""
    rank = group.rank if group else 0
    world_size = group.size if group else 1
    if num_experts is None:
        num_experts = num_local_experts * world_size
    if num_experts < 1:
        raise ValueError(
            f"moe: num_experts must be 1 or more, not {num_experts}; if only this rank has no experts, pass num_experts"
        )
    split_sizes = chunk_sizes(num_experts, world_size)
    if split_sizes[rank] != num_local_experts:
        raise ValueError(
            f"moe: num_experts={num_experts} is sharded as {list(split_sizes)}, "
            f"but rank {rank} has {num_local_experts} experts in gate_up"
        )
    return num_experts


def _needs_gradient(*tensors: TensorOrQuantized | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _save_values(ctx: Any, *values: Any) -> None:
    """Save values of any type for `_get_saved_values`.

    Tensors and the components of quantized tensors go through `save_for_backward`, so that autograd detects in-place
    changes to them.
    """
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    for value in values:
        if isinstance(value, QuantizedTensor):
            tensors.extend(value.components.values())
    ctx.save_for_backward(*tensors)
    ctx.non_tensor_values = [None if isinstance(value, Tensor) else value for value in values]


def _get_saved_values(ctx: Any) -> list[Any]:
    """Return the values that `_save_values` saved, in order."""
    tensors = ctx.saved_tensors[: len(ctx.non_tensor_values)]
    return [value if tensor is None else tensor for tensor, value in zip(tensors, ctx.non_tensor_values, strict=True)]


class _MoeFunction(torch.autograd.Function):
    """This is the eager autograd function of `moe`. It saves the intermediate activations."""

    @staticmethod
    def forward(
        ctx: Any,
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
    ) -> Tensor:
        experts = ExpertWeights(gate_up, down, gate_up_bias, down_bias, activation, interleaved)
        saves_x = ctx.needs_input_grad[2]  # only the gradient of `gate_up` reads x
        output, state = host_counted.moe_forward(
            x, expert_ids, routing_weights, experts, group, num_experts, saves_x, tp_group
        )
        _save_values(ctx, *state)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if is_creating_graph():  # `once_differentiable` is silent unless `grad` requires a gradient
            raise RuntimeError("moe has no second derivative: run its backward pass with create_graph=False")
        if needs_check(grad):
            check_tensors("the backward pass of moe", grad=grad)
        grads = host_counted.moe_backward(grad, _get_saved_values(ctx), ctx.needs_input_grad[_PARAMETER_ARGUMENTS])
        return *grads, *_NON_DIFFERENTIABLE_GRADS


class _RecomputedMoeFunction(torch.autograd.Function):
    """This is the autograd function of `moe` under `torch.compile`.

    A graph cannot save tensors whose sizes depend on the routing, so the backward pass recomputes the forward pass.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        _save_values(ctx, *args)
        return moe_operators.moe(*args, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_parameter_grads = ctx.needs_input_grad[_PARAMETER_ARGUMENTS]
        grad_x, grad_routing_weights, *computed_grads = moe_operators.moe_backward(
            grad, *_get_saved_values(ctx), needs_parameter_grads
        )
        remaining_grads = iter(computed_grads)
        parameter_grads = [next(remaining_grads) if needs_grad else None for needs_grad in needs_parameter_grads]
        return grad_x, grad_routing_weights, *parameter_grads, *_NON_DIFFERENTIABLE_GRADS


class _GroupedLinearFunction(torch.autograd.Function):
    """This is the autograd function of `grouped_linear`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: TensorOrQuantized, row_expert_ids: Tensor) -> Tensor:
        needs_wgrad = ctx.needs_input_grad[1]
        _save_values(ctx, x if needs_wgrad else None, weights, row_expert_ids)
        return moe_operators.grouped_linear(x, weights, row_expert_ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_check(grad):
            check_tensors("the backward pass of grouped_linear", grad=grad)
        x, weights, row_expert_ids = _get_saved_values(ctx)
        needs_dgrad, needs_wgrad, _ = ctx.needs_input_grad
        grad = grad.contiguous()  # once for both GEMMs
        if needs_dgrad and not isinstance(weights, Tensor):
            weights = linear_operators.dequantize(weights, grad.dtype)
        compute_dgrad = _GroupedLinearFunction.apply if is_creating_graph() else moe_operators.grouped_linear
        compute_wgrad = _GroupedWgradFunction.apply if is_creating_graph() else moe_operators.grouped_linear_wgrad
        grad_x = compute_dgrad(grad, weights.mH, row_expert_ids) if needs_dgrad else None
        grad_weights = compute_wgrad(grad, x.conj(), row_expert_ids, len(weights)) if needs_wgrad else None
        return grad_x, grad_weights, None


class _GroupedWgradFunction(torch.autograd.Function):
    """This function computes `left[rows].T @ right[rows]` for each expert's rows: a differentiable grouped wgrad."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, row_expert_ids: Tensor, num_experts: int) -> Tensor:
        ctx.save_for_backward(left, right, row_expert_ids)
        return moe_operators.grouped_linear_wgrad(left, right, row_expert_ids, num_experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_tensors("the backward pass of grouped_linear", grad=grad)
        left, right, row_expert_ids = ctx.saved_tensors
        needs_grad_left, needs_grad_right, *_ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_left = _GroupedLinearFunction.apply(right.conj(), grad, row_expert_ids) if needs_grad_left else None
        grad_right = _GroupedLinearFunction.apply(left.conj(), grad.mT, row_expert_ids) if needs_grad_right else None
        return grad_left, grad_right, None, None


class _RouterLogitsFunction(torch.autograd.Function):
    """This function computes FP32 router logits. Its backward GEMMs run in the dtype of the inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return moe_operators.router_logits(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_check(grad):
            check_tensors("the backward pass of route", grad=grad)
        x, weight = ctx.saved_tensors
        needs_dgrad, needs_wgrad, needs_bias_grad = ctx.needs_input_grad
        dtype = torch.promote_types(x.dtype, weight.dtype)
        cast_grad = grad.to(dtype)
        grad_x = _run_backward_gemm(cast_grad, weight.to(dtype).mT) if needs_dgrad else None
        grad_weight = _run_backward_gemm(cast_grad.mT, x.to(dtype).mT) if needs_wgrad else None
        grad_bias = grad.sum(0) if needs_bias_grad else None
        return grad_x, grad_weight, grad_bias


def _run_backward_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T`, with a graph if the backward pass creates one."""
    if is_creating_graph():
        return linear(x, weight)
    return linear_operators.linear(x, weight, None, None, None)
