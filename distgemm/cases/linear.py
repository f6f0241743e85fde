"""This module holds the inputs and references of `linear`, the fused GEMM-collective operations and the MLP."""

from collections.abc import Callable
from enum import Enum
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.cases.compare import Reference, compute_relative_error
from distgemm.cases.inputs import device_normal, device_ternary
from distgemm.cases.operands import fill_with_integers, make_operands, use_format_precision
from distgemm.cases.sampling import SAMPLE_DTYPE, SAMPLE_WIDTH, VARIANT_COUNT, CaseSampler, SampledCase
from distgemm.comm.group import Group
from distgemm.formats import TensorOrQuantized, quantize, to_dense
from distgemm.fused import column_parallel_backward, row_parallel_backward
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, activate_reference
from distgemm.ops import linear as ops
from distgemm.runtime.target import get_arch

GEMM_CHECKED_ROWS = 61
MLP_REFERENCE_BLOCK = 2048  # intermediate features per pass of `mlp_reference`


class FusedLinear(Enum):
    """Each member is a GEMM fused with a collective. Its value is the name of the public function."""

    ALL_GATHER = "all_gather_linear"
    REDUCE_SCATTER = "linear_reduce_scatter"
    ALL_REDUCE = "linear_all_reduce"


class LinearProblem(NamedTuple):
    """This record holds one rank's operands, and the reference for its output."""

    x: TensorOrQuantized
    weight: TensorOrQuantized
    reference: Reference


class LinearBackwardProblem(NamedTuple):
    """This record holds the arguments of `compute_linear_gradients`, and the reference for its result."""

    x: Tensor
    weight: Tensor
    grad_output: Tensor
    reference: Reference


class LinearWeights(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None  # [out_features]


def maybe_quantize(weight: Tensor, format: str | None) -> TensorOrQuantized:
    return quantize(weight, format) if format else weight


def linear_fp64_reference(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.mT` in FP64. Leading dimensions broadcast."""
    return x.double() @ weight.double().mT


# GEMMs of a given size.


def make_linear_problem(device: torch.device, token_count: int, hidden_size: int, format: str) -> LinearProblem:
    """Build an exact GEMM of [token_count, hidden_size] by [2 * hidden_size, hidden_size] in the preset `format`."""
    dense_x = device_normal(device, token_count, hidden_size, seed=0)
    dense_weight = device_normal(device, 2 * hidden_size, hidden_size, seed=0)
    x, weight = make_operands(format, dense_x, dense_weight, get_arch(device))
    x = fill_with_integers(x)
    weight = fill_with_integers(weight)
    return LinearProblem(x=x, weight=weight, reference=Reference(expected=to_dense(x) @ to_dense(weight).T))


def make_linear_backward_problem(device: torch.device, token_count: int, hidden_size: int) -> LinearBackwardProblem:
    """Build the backward pass of a square linear layer, whose gradients are exact."""
    x, grad_output = device_ternary(device, 2, token_count, hidden_size, seed=0)
    weight = device_ternary(device, hidden_size, hidden_size, seed=1)
    expected = compute_linear_gradients(F.linear, x, weight, grad_output.float())
    return LinearBackwardProblem(x=x, weight=weight, grad_output=grad_output, reference=Reference(expected=expected))


@torch.enable_grad()
def compute_linear_gradients(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, grad_output: Tensor) -> Tensor:
    """Differentiate `linear(x, weight)` in `grad_output.dtype`, and concatenate the rows of the two gradients."""
    leaves = [tensor.to(grad_output).detach().requires_grad_() for tensor in (x, weight)]
    # On autograd's own thread, cuBLAS would warn that there is no CUDA context.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.cat(torch.autograd.grad(linear(*leaves), leaves, grad_output))


def make_fused_linear_problem(
    group: Group, operation: FusedLinear, tokens_per_rank: int, hidden_size: int, format: str | None
) -> LinearProblem:
    """Build a fused operation with the same square weight on every rank, so that each can compute the reference."""
    is_gather = operation is FusedLinear.ALL_GATHER
    row_count = tokens_per_rank if is_gather else tokens_per_rank * group.size
    inputs = device_ternary(group.device, group.size, row_count, hidden_size, seed=0)
    weight = maybe_quantize(device_ternary(group.device, hidden_size, hidden_size, seed=1), format)

    contributing_rows = inputs  # [world_size, rows, hidden_size]: what each rank contributes to this rank's output
    if operation is FusedLinear.REDUCE_SCATTER:
        contributing_rows = inputs.unflatten(1, (group.size, -1))[:, group.rank]

    def compute_on_one_device(dtype: torch.dtype) -> Tensor:
        outputs = F.linear(contributing_rows.to(dtype), to_dense(weight, dtype))
        return outputs.flatten(0, 1) if is_gather else reduce(torch.add, outputs)

    reference = Reference(
        expected=compute_on_one_device(torch.float32), torch_result=compute_on_one_device(inputs.dtype)
    )
    return LinearProblem(x=inputs[group.rank], weight=weight, reference=reference)


def measure_linear_error(x: TensorOrQuantized, weight: TensorOrQuantized, format: str) -> float:
    """Return the relative error of `linear` against an FP32 GEMM, on evenly spaced rows so that it stays cheap."""
    rows = slice(None, None, max(x.shape[0] // GEMM_CHECKED_ROWS, 1))
    with use_format_precision(format):
        actual = ops.linear(x, weight)[rows]
    with use_format_precision("fp32"):
        expected = to_dense(x)[rows] @ to_dense(weight).T
    return compute_relative_error(actual, expected)


# The MLP.


def mlp_reference(x: Tensor, up: LinearWeights, down: LinearWeights, activation: str) -> Tensor:
    """Compute the MLP in `x.dtype`, one block of intermediate features at a time: ranks may share one GPU's memory."""
    projection_count = 2 if activation in GLU_ACTIVATIONS else 1  # gate and up are stacked

    def select_features(parameter: Tensor, features: slice) -> Tensor:
        return parameter.unflatten(0, (projection_count, -1))[:, features].flatten(0, 1).to(x)

    output = torch.zeros_like(x) if down.bias is None else down.bias.to(x).repeat(len(x), 1)
    for start in range(0, down.weight.shape[1], MLP_REFERENCE_BLOCK):
        features = slice(start, start + MLP_REFERENCE_BLOCK)
        weight = select_features(up.weight, features)
        bias = None if up.bias is None else select_features(up.bias, features)
        intermediate = activate_reference(F.linear(x, weight, bias), activation)
        output += F.linear(intermediate, down.weight[:, features].to(x))
    return output


@torch.enable_grad()
def mlp_gradients_reference(
    x: Tensor, up: LinearWeights, down: LinearWeights, activation: str, grad_output: Tensor, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """Return the gradients of `x`, `up.weight` and `down.weight`, computed by torch in `dtype`."""
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, up.weight, down.weight)]
    x, up_weight, down_weight = leaves
    up_bias = None if up.bias is None else up.bias.to(dtype)
    intermediate = activate_reference(F.linear(x, up_weight, up_bias), activation)
    output = F.linear(intermediate, down_weight)
    return torch.autograd.grad(output, leaves, grad_output.to(dtype))


# Calls of random sizes, with exact results.


def sample_all_gather_linear(sampler: CaseSampler, path: str) -> SampledCase:
    split_sizes = sampler.draw_split_sizes(path)
    weight = _draw_rank_weights(sampler)[sampler.group.rank]
    gathered_x = sampler.draw_ternary(VARIANT_COUNT, sum(split_sizes), SAMPLE_WIDTH)
    return SampledCase(
        run=partial(ops.all_gather_linear, weight=weight, group=sampler.group, sizes=split_sizes),
        inputs=[sampler.get_local_shard(gathered_x, split_sizes)],
        expected=linear_fp64_reference(gathered_x, weight),
    )


def sample_linear_reduce_scatter(sampler: CaseSampler, path: str) -> SampledCase:
    split_sizes = sampler.draw_split_sizes(path)
    x, weight, reduced = _draw_row_parallel_gemm(sampler, sum(split_sizes))
    return SampledCase(
        run=partial(ops.linear_reduce_scatter, weight=weight, group=sampler.group, sizes=split_sizes),
        inputs=[x],
        expected=sampler.get_local_shard(reduced, split_sizes),
    )


def sample_linear_all_reduce(sampler: CaseSampler, path: str) -> SampledCase:
    x, weight, reduced = _draw_row_parallel_gemm(sampler, sampler.draw_row_count(path))
    run = partial(ops.linear_all_reduce, weight=weight, group=sampler.group)
    return SampledCase(run=run, inputs=[x], expected=reduced)


def sample_column_parallel_backward(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw the backward pass of `all_gather_linear`. The result has the rows of dgrad, then those of wgrad."""
    split_sizes = sampler.draw_split_sizes(path)
    grad_output, transposed_weight, gathered_dgrad = _draw_row_parallel_gemm(sampler, sum(split_sizes))
    gathered_x = sampler.draw_ternary(VARIANT_COUNT, sum(split_sizes), SAMPLE_WIDTH)
    backward = partial(
        column_parallel_backward, weight=transposed_weight.T, group=sampler.group, split_sizes=tuple(split_sizes)
    )
    dgrad = sampler.get_local_shard(gathered_dgrad, split_sizes)
    wgrad = linear_fp64_reference(grad_output.mT, gathered_x.mT)
    return SampledCase(
        run=lambda grad, x: torch.cat(backward(grad, x)),
        inputs=[grad_output, sampler.get_local_shard(gathered_x, split_sizes)],
        expected=torch.cat([dgrad, wgrad], 1),
    )


def sample_row_parallel_backward(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw the backward pass of `linear_reduce_scatter`. The result has the rows of dgrad, then those of wgrad."""
    group = sampler.group
    split_sizes = sampler.draw_split_sizes(path)
    weight = _draw_rank_weights(sampler)[group.rank]
    gathered_grad = sampler.draw_ternary(VARIANT_COUNT, sum(split_sizes), SAMPLE_WIDTH)
    local_x = sampler.draw_rank_inputs(sum(split_sizes), SAMPLE_WIDTH)[group.rank]
    backward = partial(row_parallel_backward, weight=weight, group=group, split_sizes=tuple(split_sizes))
    dgrad = linear_fp64_reference(gathered_grad, weight.T)
    wgrad = linear_fp64_reference(gathered_grad.mT, local_x.mT)
    return SampledCase(
        run=lambda grad, x: torch.cat(backward(grad, x)),
        inputs=[sampler.get_local_shard(gathered_grad, split_sizes), local_x],
        expected=torch.cat([dgrad, wgrad], 1),
    )


def _draw_rank_weights(sampler: CaseSampler) -> Tensor:
    return sampler.draw_ternary(sampler.group.size, SAMPLE_WIDTH, SAMPLE_WIDTH)


def _draw_row_parallel_gemm(sampler: CaseSampler, row_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return this rank's input and weight, and the sum of all ranks' partial outputs, each rounded as it is sent."""
    rank = sampler.group.rank
    inputs = sampler.draw_rank_inputs(row_count, SAMPLE_WIDTH)
    weights = _draw_rank_weights(sampler)
    partial_outputs = linear_fp64_reference(inputs, weights[:, None]).to(SAMPLE_DTYPE)
    return inputs[rank], weights[rank], partial_outputs.double().sum(0)
