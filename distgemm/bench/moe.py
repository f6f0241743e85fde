"""This module times `moe` on one GPU against other libraries' MoE layers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module, util
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from distgemm.bench.baselines import grouped_mm_moe, grouped_mm_supports_graphs
from distgemm.bench.gemm import require_gpu_target
from distgemm.bench.layers.base import DTYPES, check_memory, estimate_min_bytes
from distgemm.bench.results import MoeTime, Results
from distgemm.bench.timing import Call, benchmark_interleaved, get_run_environment
from distgemm.bench.workload import Workload
from distgemm.cases.compare import compute_relative_error
from distgemm.cases.linear import maybe_quantize
from distgemm.cases.moe import TopK, get_dense_tensors, make_random_experts, make_skewed_topk
from distgemm.cases.tolerances import MOE_RTOL, QUANTIZED_ACTIVATION_MOE_RTOL
from distgemm.comm.group import Group
from distgemm.experts.local_forward import ExpertWeights
from distgemm.formats import QuantizedTensor
from distgemm.gemm.dequantize_weight import dequantize_weight
from distgemm.ops.moe import moe

ROUTING_SKEWS = {"even": 0.0, "skewed": 1.0}  # Zipf exponents of the experts' popularity
BASELINE_NAMES = ("torch", "compiled", "liger")  # the baselines that `--peers` accepts
TIMING_ROUNDS = 7
# Up to this many tokens, calls rotate over several routings. Otherwise the few active experts would stay in L2.
MAX_ROTATED_TOKENS = 256
ROTATED_ROUTING_COUNT = 8

# It takes the tokens, the top-k ids, the top-k weights and the experts.
MoeFunction = Callable[[Tensor, Tensor, Tensor, ExpertWeights], Tensor]


def run_distgemm_moe(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, experts: ExpertWeights, **options: Any
) -> Tensor:
    """Call `moe` with the signature of a MoeFunction. `options` are its further keyword arguments."""
    return moe(
        x,
        experts.gate_up,
        experts.down,
        expert_ids,
        expert_weights,
        gate_up_bias=experts.gate_up_bias,
        down_bias=experts.down_bias,
        activation=experts.activation,
        **options,
    )


def time_moes(
    group: Group, workloads: Sequence[Workload], baseline_names: Sequence[str], backward: bool, graphed: bool
) -> Results:
    """Check and time each workload at each of its token counts, with even and with skewed routing.

    Args:
        group: A group of one rank, on a GPU.
        workloads: Layers with experts.
        baseline_names: The baselines to time, from PEERS.
        backward: Time the forward and backward passes together.
        graphed: Capture the calls in CUDA graphs, where all baselines allow it.

    Raises:
        ValueError: The device is unsupported, a layer does not fit, a baseline is not installed, or a result is wrong.
    """
    require_gpu_target(group)
    rows: list[MoeTime] = []
    for workload in workloads:
        rows += _time_workload(group, workload, baseline_names, backward, graphed)
    return Results(get_run_environment(group), moes=rows)


def _time_workload(
    group: Group, workload: Workload, baseline_names: Sequence[str], backward: bool, graphed: bool
) -> Iterator[MoeTime]:
    check_memory(group, workload.name, estimate_min_bytes(workload, world_size=1))
    dtype = DTYPES[workload.dtype]
    expert_count = workload.experts or 0
    dense_experts = make_random_experts(
        expert_count,
        workload.hidden,
        workload.intermediate,
        activation=workload.activation,
        bias=workload.bias,
        dtype=dtype,
        device=group.device,
        requires_grad=backward,
    )
    experts = _quantize_experts(dense_experts, workload.format)
    elements_per_expert = (experts.gate_up.numel() + experts.down.numel()) // expert_count
    bytes_per_expert = (experts.gate_up.nbytes + experts.down.nbytes) // expert_count
    flops_per_element = 6.0 if backward else 2.0  # dgrad and wgrad each cost as much as the forward GEMM
    passes = "forward and backward" if backward else "forward"

    for token_count, (routing_name, skew) in product(workload.tokens, ROUTING_SKEWS.items()):
        print(f"{workload.name}: {token_count} tokens, {routing_name}", file=sys.stderr, flush=True)
        x = torch.randn(token_count, workload.hidden, dtype=dtype, device=group.device, requires_grad=backward)
        routing_count = ROTATED_ROUTING_COUNT if token_count <= MAX_ROTATED_TOKENS else 1
        routings = [make_skewed_topk(x, expert_count, workload.top_k or 0, skew) for _ in range(routing_count)]
        _check_accuracy(x, routings[0], experts)

        calls: dict[str, Call] = {"distgemm": partial(_run_step, run_distgemm_moe, x, cycle(routings), experts)}
        for name, baseline in _get_baselines(workload, baseline_names).items():
            calls[name] = partial(_run_step, baseline, x, cycle(routings), dense_experts)
        use_graphs = graphed and "liger" not in calls and grouped_mm_supports_graphs(x.dtype, x.device)
        repeats = max(routing_count, 3)
        times_us = benchmark_interleaved(group, calls, repeats=repeats, rounds=TIMING_ROUNDS, graphed=use_graphs)

        mean_active_experts = sum(len(topk.ids.unique()) for topk in routings) / routing_count
        style = "graphed" if use_graphs else "eager"
        for library, time_us in times_us.items():
            yield MoeTime(
                name=workload.name,
                format=workload.format or workload.dtype,
                tokens=token_count,
                routing=routing_name,
                passes=f"{passes}, {style}",
                library=library,
                time_us=time_us,
                flops=flops_per_element * routings[0].ids.numel() * elements_per_expert,
                weight_bytes=int(mean_active_experts * bytes_per_expert),
            )


def _run_step(function: MoeFunction, x: Tensor, routings: Iterator[TopK], experts: ExpertWeights) -> None:
    """Run the forward pass with the next routing, and the backward pass if `x` requires a gradient."""
    topk = next(routings)
    output = function(x, topk.ids, topk.weights, experts)
    if x.requires_grad:
        torch.autograd.grad(output, [x, topk.weights, *get_dense_tensors(experts)], x.detach())


def _quantize_experts(dense_experts: Any, format: str | None) -> ExpertWeights:
    return dense_experts._replace(
        gate_up=maybe_quantize(dense_experts.gate_up, format), down=maybe_quantize(dense_experts.down, format)
    )


@torch.no_grad()
def _check_accuracy(x: Tensor, topk: TopK, experts: ExpertWeights) -> None:
    """Raise ValueError unless `moe` agrees with torch's grouped GEMM on the dequantized weights."""
    dequantized_experts = experts._replace(
        gate_up=dequantize_weight(experts.gate_up, x.dtype), down=dequantize_weight(experts.down, x.dtype)
    )
    actual = run_distgemm_moe(x, topk.ids, topk.weights, experts).float()
    expected = grouped_mm_moe(x, topk.ids, topk.weights, dequantized_experts).float()
    error = compute_relative_error(actual, expected)
    quantizes_activations = isinstance(experts.down, QuantizedTensor) and experts.down.scheme.activations
    tolerance = QUANTIZED_ACTIVATION_MOE_RTOL if quantizes_activations else MOE_RTOL
    if not error < tolerance:
        raise ValueError(
            f"moe: tokens={len(x)} has a relative error of {error:.2g} against torch; expected less than {tolerance:g}"
        )


def _get_baselines(workload: Workload, names: Sequence[str]) -> dict[str, MoeFunction]:
    """Return the baselines of `names` that support `workload`. Liger supports only SwiGLU without biases."""
    baselines: dict[str, MoeFunction] = {}
    if "torch" in names:
        baselines["torch"] = grouped_mm_moe
    if "compiled" in names:
        torch.compiler.reset()
        baselines["compiled"] = torch.compile(grouped_mm_moe, dynamic=False)
    if "liger" in names and workload.activation == "swiglu" and not workload.bias:
        if not util.find_spec("liger_kernel"):
            raise ValueError("--peers has 'liger', but Liger is not installed: pip install liger-kernel")
        liger_moe = import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction.apply

        def run_liger(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, experts: ExpertWeights) -> Tensor:
            return liger_moe(x, experts.gate_up, experts.down, expert_ids.int(), expert_weights)

        baselines["liger"] = run_liger
    return baselines
