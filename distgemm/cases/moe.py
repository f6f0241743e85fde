"""This module holds the inputs and references of the mixture-of-experts operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.cases.compare import Reference
from distgemm.cases.inputs import device_normal
from distgemm.cases.linear import linear_fp64_reference, maybe_quantize
from distgemm.cases.sampling import SAMPLE_DTYPE, SAMPLE_WIDTH, VARIANT_COUNT, CaseSampler, SampledCase
from distgemm.comm.group import Group
from distgemm.experts.local_forward import ExpertWeights, experts_reference
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.formats import TensorOrQuantized, to_dense
from distgemm.ops.moe import moe

TOP_K = 2
EXPERTS_PER_RANK = 4
SAMPLE_EXPERTS_PER_RANK = 2
SAMPLE_LOW_LATENCY_TOKENS = 16


class TopK(NamedTuple):
    """This record holds the routing of each token, as two tensors of [token_count, top_k]."""

    ids: Tensor
    weights: Tensor


class MoeProblem(NamedTuple):
    """This record holds one rank's tokens, routing and experts, and the reference for its output."""

    x: Tensor
    topk: TopK
    experts: ExpertWeights
    reference: Reference


class MoeBackwardProblem(NamedTuple):
    """This record holds one rank's arguments. The reference is the flattened gradient of `x`, then of `gate_up`."""

    x: Tensor
    topk: TopK
    gate_up: Tensor
    down: Tensor
    grad_output: Tensor
    reference: Reference


def get_dense_tensors(experts: ExpertWeights) -> list[Tensor]:
    """Return the weights and biases of `experts` that are present and not quantized."""
    candidates = (experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias)
    return [tensor for tensor in candidates if isinstance(tensor, Tensor)]


def map_experts(experts: ExpertWeights, transform: Callable[[Any], Any]) -> ExpertWeights:
    """Return `experts` with `transform` applied to each weight, and to each bias that is present."""
    return experts._replace(
        gate_up=transform(experts.gate_up),
        down=transform(experts.down),
        gate_up_bias=None if experts.gate_up_bias is None else transform(experts.gate_up_bias),
        down_bias=None if experts.down_bias is None else transform(experts.down_bias),
    )


# Layers of a given size.


def make_random_experts(
    expert_count: int,
    hidden_size: int,
    intermediate_size: int,
    *,
    activation: str,
    bias: bool,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> ExpertWeights:
    """Draw experts from torch's default generator, scaled so that each GEMM preserves the variance of its input."""

    def draw_parameter(*shape: int) -> Tensor:
        values = torch.randn((expert_count, *shape), dtype=dtype, device=device)
        return values.div_(shape[-1] ** 0.5).requires_grad_(requires_grad)

    return ExpertWeights(
        gate_up=draw_parameter(2 * intermediate_size, hidden_size),
        down=draw_parameter(hidden_size, intermediate_size),
        gate_up_bias=draw_parameter(2 * intermediate_size) if bias else None,
        down_bias=draw_parameter(hidden_size) if bias else None,
        activation=activation,
    )


def make_skewed_topk(x: Tensor, expert_count: int, top_k: int, skew: float) -> TopK:
    """Route the rows of `x` by Zipf's law: the n-th most popular expert has odds of `n ** -skew`."""
    odds = (1.0 + torch.randperm(expert_count, device=x.device)) ** -skew
    ids = torch.multinomial(odds.expand(len(x), -1), top_k)
    weights = torch.randn(ids.shape, device=x.device).softmax(1)
    return TopK(ids=ids, weights=weights.requires_grad_(x.requires_grad))


def make_moe_problem(
    group: Group, tokens_per_rank: int, hidden_size: int, intermediate_size: int, format: str | None
) -> MoeProblem:
    """Build an expert-parallel layer. Every rank draws all the experts, so that it can compute its reference."""
    expert_count = EXPERTS_PER_RANK * group.size
    gate_up = maybe_quantize(_make_seeded_weights(group, expert_count, 2 * intermediate_size, hidden_size), format)
    down = maybe_quantize(_make_seeded_weights(group, expert_count, hidden_size, intermediate_size), format)
    x = device_normal(group.device, tokens_per_rank, hidden_size, seed=group.rank)
    topk = _make_seeded_topk(group, tokens_per_rank, expert_count, seed=100 + group.rank)

    all_experts = ExpertWeights(gate_up=gate_up, down=down)
    reference = Reference(
        expected=experts_reference(x.float(), topk.ids, topk.weights, map_experts(all_experts, to_dense)),
        torch_result=experts_reference(x, topk.ids, topk.weights, all_experts),
    )
    first_expert = EXPERTS_PER_RANK * group.rank
    local_experts = _slice_experts(all_experts, first_expert, first_expert + EXPERTS_PER_RANK)
    return MoeProblem(x=x, topk=topk, experts=local_experts, reference=reference)


def make_moe_backward_problem(group: Group, tokens_per_rank: int, hidden_size: int) -> MoeBackwardProblem:
    """Build a backward pass with `intermediate_size = hidden_size`. The wgrad of `gate_up` dispatches `x` again."""
    expert_count = EXPERTS_PER_RANK * group.size
    token_count = group.size * tokens_per_rank
    gate_up = _make_seeded_weights(group, expert_count, 2 * hidden_size, hidden_size)
    down = _make_seeded_weights(group, expert_count, hidden_size, hidden_size)
    x, grad_output = device_normal(group.device, 2, token_count, hidden_size, seed=0)
    topk = _make_seeded_topk(group, token_count, expert_count, seed=1)

    def get_local_shard(tensor: Tensor) -> Tensor:
        return tensor.chunk(group.size)[group.rank]

    @torch.enable_grad()
    def compute_on_one_device(dtype: torch.dtype) -> Tensor:
        x_leaf = x.to(dtype).detach().requires_grad_()
        gate_up_leaf = gate_up.to(dtype).detach().requires_grad_()
        experts = ExpertWeights(gate_up=gate_up_leaf, down=down.to(dtype))
        output = experts_reference(x_leaf, topk.ids, topk.weights, experts)
        gradients = torch.autograd.grad(output, (x_leaf, gate_up_leaf), grad_output.to(dtype))
        return torch.cat([get_local_shard(gradient).flatten() for gradient in gradients])

    return MoeBackwardProblem(
        x=get_local_shard(x),
        topk=TopK(ids=get_local_shard(topk.ids), weights=get_local_shard(topk.weights)),
        gate_up=get_local_shard(gate_up),
        down=get_local_shard(down),
        grad_output=get_local_shard(grad_output),
        reference=Reference(expected=compute_on_one_device(torch.float32), torch_result=compute_on_one_device(x.dtype)),
    )


def sum_over_experts(
    reference: Callable[..., Tensor],
    x: Tensor,
    expert_ids: Tensor,
    token_arguments: Sequence[Tensor],
    experts: ExpertWeights,
    dtype: torch.dtype,
    accumulator_dtype: torch.dtype,
) -> Tensor:
    """Sum `reference(x, ids, *token_arguments, expert)` over `experts`, with `x` and dense weights in `dtype`.

    It converts one expert at a time, because ranks may share one GPU's memory. `expert_ids` outside `experts` add
    nothing.
    """

    def convert_dense(weight: TensorOrQuantized) -> TensorOrQuantized:
        return weight.to(dtype) if isinstance(weight, Tensor) else weight

    accumulator = torch.zeros_like(x, dtype=accumulator_dtype)
    if len(x) == 0:
        return accumulator
    for index in range(experts.num_local_experts):
        expert = map_experts(_slice_experts(experts, index, index + 1), convert_dense)
        ids = (expert_ids == index).int() - 1  # 0 selects the expert, and -1 is skipped
        accumulator += reference(x.to(dtype), ids, *token_arguments, expert)
    return accumulator


def _slice_experts(experts: ExpertWeights, start: int, stop: int) -> ExpertWeights:
    return map_experts(experts, lambda tensor: tensor[start:stop])


def _make_seeded_weights(group: Group, expert_count: int, out_features: int, in_features: int) -> Tensor:
    return device_normal(group.device, expert_count, out_features, in_features, seed=out_features) / in_features**0.5


def _make_seeded_topk(group: Group, token_count: int, expert_count: int, seed: int) -> TopK:
    scores = device_normal(group.device, token_count, expert_count, seed=seed).float().softmax(1)
    weights, ids = scores.topk(TOP_K)
    return TopK(ids=ids, weights=weights)


# A call of a random size, with an exact result.


def sample_moe(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw a layer with ReGLU and routing weights that are powers of two, which keep every step exact.

    `path` only selects `max_tokens`: "packets" gives the low-latency mode, in which tokens are sent together with their
    routing metadata; otherwise they follow it.
    """
    group = sampler.group
    split_sizes = sampler.draw_split_sizes(path)
    token_count = sum(split_sizes)
    expert_count = group.size * SAMPLE_EXPERTS_PER_RANK
    max_tokens = SAMPLE_LOW_LATENCY_TOKENS if path == "packets" else max(LOW_LATENCY_MAX_TOKENS + 1, sampler.max_rows)

    gate_up = sampler.draw_ternary(expert_count, SAMPLE_WIDTH, SAMPLE_WIDTH)
    down = sampler.draw_ternary(expert_count, SAMPLE_WIDTH, SAMPLE_WIDTH // 2)
    x = sampler.get_local_shard(sampler.draw_ternary(VARIANT_COUNT, token_count, SAMPLE_WIDTH), split_sizes)
    scores = sampler.draw_uniform(VARIANT_COUNT, token_count, expert_count)
    ids = sampler.get_local_shard(scores.topk(TOP_K).indices, split_sizes)
    exponents = sampler.draw_ternary(VARIANT_COUNT, token_count, TOP_K)
    weights = 2 ** sampler.get_local_shard(exponents, split_sizes).float()

    # The reference rounds where the kernels do: after each GEMM, and after each rank's sum over its experts.
    # These tensors are [expert_count, VARIANT_COUNT, local tokens, features].
    gate, up = linear_fp64_reference(x, gate_up[:, None]).chunk(2, -1)
    intermediate = (gate.relu() * up).to(SAMPLE_DTYPE)
    expert_outputs = linear_fp64_reference(intermediate, down[:, None]).to(SAMPLE_DTYPE)
    is_selected = ids == torch.arange(expert_count, device=x.device).view(-1, 1, 1, 1)
    weighted_outputs = expert_outputs.double() * (weights * is_selected).sum(-1, keepdim=True)
    rank_sums = weighted_outputs.unflatten(0, (group.size, -1)).sum(1).to(SAMPLE_DTYPE)

    local_gate_up = gate_up.chunk(group.size)[group.rank]
    local_down = down.chunk(group.size)[group.rank]

    def run_moe(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(x, local_gate_up, local_down, ids, weights, group, activation="reglu", max_tokens=max_tokens)

    return SampledCase(run=run_moe, inputs=[x, ids, weights], expected=rank_sums.double().sum(0))
