"""Top-k routing: from a token's logits to its experts and their weights, in FP32 and without an autograd graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.gemm.builder import get_current_options
from distgemm.gemm.linear import DTYPES, build_linear, linear, uses_kernel
from distgemm.gemm.permute import MAX_EXPERTS
from distgemm.int_math import cdiv
from distgemm.kernels.moe.routing import TopKParams, topk_routing_kernel
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels

MAX_TOP_K = 64


class Routing(NamedTuple):
    """The settings of a top-k router. The defaults are those of Mixtral, Qwen3 and gpt-oss.

    Attributes:
        top_k: The number of experts per token, from 1 to 64.
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        normalize: Whether to divide a token's weights by their sum.
        scale: The factor that multiplies the weights, after normalization.
        groups: The number of equal, consecutive groups of experts, for group-limited routing.
        top_groups: A token selects from this many groups: those whose two best scores have the highest sum.
    """

    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def check(self, num_experts: int) -> None:
        """Raise ValueError unless these settings are valid for a router with `num_experts` experts."""
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"unknown scoring {self.scoring!r} for the router: use 'softmax' or 'sigmoid'")
        if not 1 <= num_experts <= MAX_EXPERTS:
            raise ValueError(f"a router takes 1 to {MAX_EXPERTS} experts, not num_experts={num_experts}")
        if not 1 <= self.top_groups <= self.groups or num_experts % self.groups:
            raise ValueError(
                f"groups must divide the {num_experts} experts, and top_groups must be from 1 to groups, "
                f"but the router has groups={self.groups} and top_groups={self.top_groups}"
            )
        max_top_k = min(num_experts // self.groups * self.top_groups, MAX_TOP_K)
        if not 1 <= self.top_k <= max_top_k:
            raise ValueError(
                f"top_k must be from 1 to {max_top_k} for a router with num_experts={num_experts}, "
                f"groups={self.groups} and top_groups={self.top_groups}, not {self.top_k}"
            )


def compute_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` [num_tokens, num_experts] in FP32, or in FP64 for FP64 inputs."""
    if (
        x.itemsize == 2
        and uses_kernel(x, weight)
        and x.dtype == weight.dtype
        and (bias is None or bias.dtype == x.dtype)
    ):
        # Products of 16-bit values are exact in FP32, so the Tensor Cores give what FP32 arithmetic would.
        options = get_current_options(x.dtype)._replace(fp32_output=True)
        return run_builder(build_linear, x.device, x, weight, bias, options)[0]
    acc_dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return linear(x.to(acc_dtype), weight.to(acc_dtype), None if bias is None else bias.to(acc_dtype))[0]


def select_topk(logits: Tensor, selection_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return each token's expert ids (int64) and weights, both [num_tokens, top_k], best first.

    `selection_bias` [num_experts] is added to the scores for the selection only. The lowest id wins a tie.
    """
    if supports_kernels(logits.device) and logits.dtype in DTYPES and len(logits):
        selection_bias = None if selection_bias is None else selection_bias.contiguous()
        return run_builder(_build_topk_routing, logits.device, logits.contiguous(), selection_bias, routing)
    topk_ids = select_topk_reference(logits, selection_bias, routing)
    return topk_ids, compute_routing_weights(logits, topk_ids, routing)


def _build_topk_routing(
    target: Target, logits: Tensor, selection_bias: Tensor | None, routing: Routing
) -> tuple[list[Tensor], list[KernelLaunch]]:
    num_tokens, num_experts = logits.shape
    topk_ids = logits.new_empty((num_tokens, routing.top_k), dtype=torch.int64)
    topk_weights = logits.new_empty((num_tokens, routing.top_k), dtype=torch.float32)
    block_m = min(max(256 // next_power_of_2(num_experts), 1), 16)
    params = TopKParams(
        logits=logits,
        selection_bias=selection_bias,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        num_tokens=num_tokens,
        block_m=block_m,
        num_groups=routing.groups,
        experts_per_group=num_experts // routing.groups,
        top_groups=routing.top_groups,
        top_k=routing.top_k,
        scoring=routing.scoring,
        normalize=bool(routing.normalize),
        scale=float(routing.scale),
    )
    num_warps = 1 if num_experts <= 1024 else 4
    launch = KernelLaunch(topk_routing_kernel, cdiv(num_tokens, block_m), (params,), num_warps=num_warps)
    return [topk_ids, topk_weights], [launch]


def compute_scores(logits: Tensor, routing: Routing) -> Tensor:
    """Return the softmax or sigmoid of `logits`, in at least FP32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()


def select_topk_reference(logits: Tensor, selection_bias: Tensor | None, routing: Routing) -> Tensor:
    """Return the expert ids of `select_topk`, computed in plain torch."""
    needs_scores = selection_bias is not None or routing.groups != 1  # otherwise the logits have the same order
    selection_scores = compute_scores(logits, routing) if needs_scores else logits
    if selection_bias is not None:
        selection_scores = selection_scores + selection_bias
    if routing.groups == 1:
        return _find_top_indices(selection_scores, routing.top_k)

    experts_per_group = logits.shape[1] // routing.groups
    scores_by_group = selection_scores.unflatten(1, (-1, experts_per_group))
    group_scores = scores_by_group.topk(min(experts_per_group, 2)).values.sum(-1)
    first_ids = _find_top_indices(group_scores, routing.top_groups).sort().values * experts_per_group
    candidate_ids = (first_ids[..., None] + torch.arange(experts_per_group, device=logits.device)).flatten(1)
    candidate_scores = selection_scores.gather(1, candidate_ids)
    return candidate_ids.gather(1, _find_top_indices(candidate_scores, routing.top_k))


def _find_top_indices(values: Tensor, count: int) -> Tensor:
    """Return the indices of each row's `count` largest values. Unlike in `torch.topk`, the lowest index wins a tie."""
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def compute_routing_weights(logits: Tensor, topk_ids: Tensor, routing: Routing) -> Tensor:
    """Return the weights of the selected experts, [num_tokens, top_k]. They are differentiable in `logits`."""
    weights = compute_scores(logits, routing).gather(1, topk_ids)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return routing.scale * weights
