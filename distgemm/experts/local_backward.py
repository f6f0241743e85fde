"""The backward pass of one rank's experts.

It needs only the tokens, the sort's tables and fc1's pre-activation. A routing weight's gradient is computed from the
GLU's output [rows, I] rather than from fc2's output [rows, H], which is much wider.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.experts.local_forward import (
    ExpertForwardBuilder,
    ExpertWeights,
    Fp32Partials,
    SavedForBackward,
    experts_reference,
)
from distgemm.experts.routing import compute_logits
from distgemm.formats import get_values, to_dense
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.dequantize_weight import dequantize_weight
from distgemm.gemm.grouped_builder import DispatchDependency, GroupedGemmBuilder, GroupedWgradBuilder
from distgemm.gemm.linear import linear
from distgemm.gemm.partials import compute_partial
from distgemm.gemm.permute import SortLayout, build_permute, build_unpermute, build_zero_padding
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS
from distgemm.kernels.moe.glu_backward import GluBackwardParams, glu_backward_kernel
from distgemm.kernels.tensor_views import PointerView
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target
from distgemm.runtime.tensor_views import make_pointer_view

# The gradient of fc1's bias is a wgrad GEMM against a matrix of ones with this many columns: 16 bytes of 16-bit values.
ONES_COLUMNS = 8


class NeedsGrad(NamedTuple):
    """Which of the experts' parameters need a gradient. The tokens and the routing weights always get one."""

    gate_up: bool
    down: bool
    gate_up_bias: bool
    down_bias: bool


class MoeGradients(NamedTuple):
    """The gradient of each input of the experts. That of a parameter may be None if it is not needed."""

    x: Tensor
    topk_weights: Tensor
    gate_up: Tensor | None
    down: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class BackwardInputs(NamedTuple):
    """What the backward pass takes from the forward pass."""

    x: Any  # dense or quantized; None if neither gate_up's gradient nor the reference implementation needs it
    topk_ids: Tensor
    topk_weights: Tensor
    experts: ExpertWeights
    saved: SavedForBackward
    partials: Fp32Partials


def local_experts_backward(grad_output: Tensor, inputs: BackwardInputs, needs_grad: NeedsGrad) -> MoeGradients:
    """Compute the gradients of `run_local_experts` from `grad_output` [num_tokens, H]."""
    dtype = grad_output.dtype
    experts = dequantize_experts(inputs.experts, dtype)
    sum_dtype = inputs.partials.get_sum_dtype(dtype)
    saved = inputs.saved
    if saved.layout is None:
        dense_inputs = inputs._replace(x=to_dense(inputs.x, dtype).to(sum_dtype), experts=experts)
        return _experts_backward_reference(grad_output.to(sum_dtype), dense_inputs, needs_grad)

    grad_topk_weights = torch.zeros_like(inputs.topk_weights)
    ones = grad_output.new_ones((saved.layout.max_padded_rows, ONES_COLUMNS)) if needs_grad.gate_up_bias else None
    options = inputs.partials.apply_to(experts.make_gemm_options(dtype, save_preactivation=True))
    grad_x, grad_gate_up, grad_down, grad_gate_up_bias = run_builder(
        build_experts_backward,
        grad_output.device,
        grad_output,
        inputs.x if needs_grad.gate_up else None,
        inputs.topk_weights,
        grad_topk_weights,
        saved.sort_buffer,
        saved.preactivation,
        saved.layout,
        ones,
        options,
        sum_dtype,
        needs_grad.down,
        *experts.to_builder_args(),
    )
    grad_down_bias = None
    if experts.down_bias is not None:
        grad_down_bias = compute_down_bias_grad(grad_output, inputs, experts.down_bias, grad_topk_weights)
    return MoeGradients(
        x=grad_x,
        topk_weights=grad_topk_weights,
        gate_up=grad_gate_up,
        down=grad_down,
        gate_up_bias=None if grad_gate_up_bias is None else grad_gate_up_bias[..., 0],
        down_bias=grad_down_bias,
    )


def dequantize_experts(experts: ExpertWeights, dtype: torch.dtype) -> ExpertWeights:
    """Return `experts` with dense weights of `dtype`."""
    gate_up = dequantize_weight(experts.gate_up, dtype)
    down = dequantize_weight(experts.down, dtype)
    return experts._replace(gate_up=gate_up, down=down)


def compute_down_bias_grad(
    grad_output: Tensor, inputs: BackwardInputs, down_bias: Tensor, grad_topk_weights: Tensor, is_partial: bool = False
) -> Tensor:
    """Return the gradient of `down_bias` [num_experts, H], and add the bias's term to `grad_topk_weights` in place.

    `is_partial` says that the ranks will sum the result.
    """
    topk_ids = inputs.topk_ids
    num_experts = len(down_bias)
    is_valid = (topk_ids >= 0) & (topk_ids < num_experts)
    clamped_ids = topk_ids.long().clamp(0, num_experts - 1)
    bias_dot_products = compute_logits(grad_output, down_bias, None)
    grad_topk_weights += torch.where(is_valid, bias_dot_products.gather(1, clamped_ids), 0)

    dense_weights = inputs.topk_weights.new_zeros((len(topk_ids), num_experts))
    dense_weights.scatter_add_(1, clamped_ids, inputs.topk_weights * is_valid)
    weights_by_expert = dense_weights.to(grad_output.dtype).T
    if is_partial:
        return compute_partial(weights_by_expert, grad_output.T)
    return linear(weights_by_expert, grad_output.T)[0]


class ExpertBackwardBuilder:
    """Builds the dgrad and wgrad GEMMs of fc2 and fc1. Use it inside a launch builder.

    The caller fills `sorted_rows` [sorted rows, H], with zeros in the padding rows: first with the output's gradient
    for fc2's wgrad, and then with the tokens for fc1's wgrad.
    """

    def __init__(
        self, forward: ExpertForwardBuilder, preactivation: Tensor, topk_weights: Tensor, grad_topk_weights: Tensor
    ) -> None:
        self._forward = forward
        self._preactivation = preactivation
        self._topk_weights = topk_weights
        self._grad_topk_weights = grad_topk_weights
        _, hidden_size, intermediate_size = forward.experts.down.shape
        self.sorted_rows = forward.allocate_rows(hidden_size, preactivation.dtype)
        self._intermediate = forward.allocate_rows(intermediate_size, preactivation.dtype)
        self._grad_preactivation = forward.allocate_rows(2 * intermediate_size, preactivation.dtype)

    def build_fc2_dgrad(
        self, grad_output: Tensor, dependency: DispatchDependency | None = None, overlap_previous: bool = False
    ) -> list[KernelLaunch]:
        """Return the launches of fc2's dgrad. `grad_output` is `self.sorted_rows`, or else in token order."""
        forward = self._forward
        gemm = forward.make_grouped_gemm(
            grad_output,
            get_values(forward.experts.down).mT,
            None,
            forward.plain_options,
            is_sorted=grad_output is self.sorted_rows,
            overlaps_comm=overlap_previous,
        )
        epilogue = gemm.make_epilogue(self._intermediate)
        return gemm.build_with(gemm.make_grouped_scheduler(dependency), epilogue, overlap_previous=overlap_previous)

    def build_glu_backward(self) -> KernelLaunch:
        """Return the launch that follows fc2's dgrad and precedes all other GEMMs."""
        experts = self._forward.experts
        metadata = self._forward.metadata
        block_m = 8
        block_n = min(next_power_of_2(self._intermediate.shape[1]), 256)

        def make_view(tensor: Tensor) -> PointerView:
            return make_pointer_view(tensor, block_m, block_n)

        # The saved pre-activation always has the gate first, but its gradient must match the rows of gate_up.
        gate, up = self._preactivation.chunk(2, 1)
        if experts.interleaved:
            grad_gate = self._grad_preactivation[:, ::2]
            grad_up = self._grad_preactivation[:, 1::2]
        else:
            grad_gate, grad_up = self._grad_preactivation.chunk(2, 1)
        params = GluBackwardParams(
            preactivation=(make_view(gate), make_view(up)),
            grad_preactivation=(make_view(grad_gate), make_view(grad_up)),
            intermediate=make_view(self._intermediate),
            sorted_to_expanded=metadata.sorted_to_expanded,
            num_padded_rows=metadata.num_padded_rows,
            topk_weights=self._topk_weights,
            grad_topk_weights=self._grad_topk_weights,
            activation=GLU_ACTIVATIONS[experts.activation],
        )
        return KernelLaunch(glu_backward_kernel, cdiv(len(self._intermediate), block_m), (params,))

    def build_fc2_wgrad_and_bias_grad(
        self, needs_down_grad: bool, ones: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, list[KernelLaunch]]:
        """Return the gradients of `down` and of `gate_up_bias`, and their launches.

        The bias's gradient is computed only with `ones`, and is repeated for each of their columns.
        """
        grad_down = None
        grad_gate_up_bias = None
        launches = []
        if needs_down_grad:
            grad_down = self._allocate_wgrad(self.sorted_rows, self._intermediate)
            launches += self._build_wgrad(self.sorted_rows, self._intermediate, grad_down)
        if ones is not None:
            grad_gate_up_bias = self._allocate_wgrad(self._grad_preactivation, ones)
            launches += self._build_wgrad(self._grad_preactivation, ones, grad_gate_up_bias)
        return grad_down, grad_gate_up_bias, launches

    def make_fc1_dgrad(self, overlaps_comm: bool = False) -> GroupedGemmBuilder:
        """Return the GEMM that gives the tokens' gradient in sorted rows."""
        forward = self._forward
        weight = get_values(forward.experts.gate_up).mT
        return forward.make_grouped_gemm(
            self._grad_preactivation, weight, None, forward.plain_options, overlaps_comm=overlaps_comm
        )

    def allocate_fc1_wgrad(self) -> Tensor:
        return self._allocate_wgrad(self._grad_preactivation, self.sorted_rows)

    def build_fc1_wgrad(self, grad_gate_up: Tensor, overlap_previous: bool = False) -> list[KernelLaunch]:
        return self._build_wgrad(self._grad_preactivation, self.sorted_rows, grad_gate_up, overlap_previous)

    def _allocate_wgrad(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad.new_empty((self._forward.layout.num_experts, grad.shape[1], x.shape[1]))

    def _build_wgrad(self, grad: Tensor, x: Tensor, out: Tensor, overlap_previous: bool = False) -> list[KernelLaunch]:
        forward = self._forward
        gemm = GroupedWgradBuilder(forward.target, grad, x, forward.plain_options, forward.metadata, overlap_previous)
        return gemm.build_launches(out)


def build_experts_backward(
    target: Target,
    grad_output: Tensor,
    x: Tensor | None,
    topk_weights: Tensor,
    grad_topk_weights: Tensor,
    sort_buffer: Tensor,
    preactivation: Tensor,
    layout: SortLayout,
    ones: Tensor | None,
    options: GemmOptions,
    sum_dtype: torch.dtype,
    needs_down_grad: bool,
    *expert_args: Any,
) -> BuildResult:
    """Return `[grad_x, grad_gate_up, grad_down, grad_gate_up_bias]` and the launches, which fill `grad_topk_weights`.

    `grad_gate_up` is None without `x`, and `grad_gate_up_bias` is None without `ones`.
    """
    experts = ExpertWeights.from_builder_args(expert_args)
    forward = ExpertForwardBuilder(
        target, experts, options, layout, sort_buffer, layout.max_local_entries / layout.num_experts
    )
    backward = ExpertBackwardBuilder(forward, preactivation, topk_weights, grad_topk_weights)
    metadata = forward.metadata
    sorted_rows = backward.sorted_rows
    launches = []
    if needs_down_grad or x is not None:
        launches.append(build_zero_padding(sorted_rows, metadata.sorted_to_expanded))

    # fc2: dgrad, the GLU's backward pass, and wgrad. Only wgrad needs the gradient permuted.
    if needs_down_grad:
        launches.append(build_permute(grad_output, metadata, sorted_rows))
    launches += backward.build_fc2_dgrad(sorted_rows if needs_down_grad else grad_output)
    launches.append(backward.build_glu_backward())
    grad_down, grad_gate_up_bias, wgrad_launches = backward.build_fc2_wgrad_and_bias_grad(needs_down_grad, ones)
    launches += wgrad_launches

    # fc1: wgrad first, because dgrad overwrites `sorted_rows`.
    grad_gate_up = None
    if x is not None:
        grad_gate_up = backward.allocate_fc1_wgrad()
        launches.append(build_permute(x, metadata, sorted_rows))
        launches += backward.build_fc1_wgrad(grad_gate_up)
    sorted_grad_x = forward.get_output_rows(sorted_rows)
    launches += backward.make_fc1_dgrad().build_launches(sorted_grad_x)

    grad_x = grad_output.new_empty(grad_output.shape, dtype=sum_dtype)
    launches.append(build_unpermute(sorted_grad_x, metadata.expanded_to_sorted, None, grad_x))
    return [grad_x, grad_gate_up, grad_down, grad_gate_up_bias], launches


def _experts_backward_reference(grad_output: Tensor, inputs: BackwardInputs, needs_grad: NeedsGrad) -> MoeGradients:
    """Recompute `experts_reference`, and differentiate it with autograd."""
    x = _make_leaf(inputs.x, True)
    topk_weights = _make_leaf(inputs.topk_weights, True)
    experts = inputs.experts._replace(
        gate_up=_make_leaf(inputs.experts.gate_up, needs_grad.gate_up),
        down=_make_leaf(inputs.experts.down, needs_grad.down),
        gate_up_bias=_make_leaf(inputs.experts.gate_up_bias, needs_grad.gate_up_bias),
        down_bias=_make_leaf(inputs.experts.down_bias, needs_grad.down_bias),
    )
    with torch.enable_grad():
        out = experts_reference(x, inputs.topk_ids, topk_weights, experts, inputs.partials)
    if out.requires_grad:
        out.backward(grad_output)
    return MoeGradients(
        x=_get_leaf_grad(x),
        topk_weights=_get_leaf_grad(topk_weights),
        gate_up=_get_leaf_grad(experts.gate_up),
        down=_get_leaf_grad(experts.down),
        gate_up_bias=_get_leaf_grad(experts.gate_up_bias),
        down_bias=_get_leaf_grad(experts.down_bias),
    )


def _make_leaf(tensor: Any, requires_grad: bool) -> Any:
    return None if tensor is None else tensor.detach().requires_grad_(requires_grad)


def _get_leaf_grad(leaf: Any) -> Any:
    """Return the leaf's gradient: None if it needs none, and zeros if the output does not depend on it."""
    if leaf is None or not leaf.requires_grad:
        return None
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
