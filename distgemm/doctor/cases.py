"""This module pairs each problem of `distgemm.cases` with the call under test and the baseline to time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import distgemm as dg
from distgemm.bench.baselines import (
    get_gemm_baselines,
    grouped_mm_moe,
    grouped_mm_supports_graphs,
    make_torch_collective,
)
from distgemm.bench.timing import Call
from distgemm.cases import collectives, linear, moe
from distgemm.cases.compare import Reference
from distgemm.cases.linear import FusedLinear
from distgemm.comm.group import Group
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.formats import QuantizedTensor, to_dense
from distgemm.spawn.cuda_graph import meet_threads

_COLLECTIVE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "all_reduce": dg.all_reduce,
    "all_gather": dg.all_gather,
    "reduce_scatter": dg.reduce_scatter,
    "all_to_all": dg.all_to_all,
    "broadcast": partial(dg.broadcast, src=collectives.BROADCAST_SOURCE),
}
_FUSED_FUNCTIONS: dict[FusedLinear, Callable[..., Tensor]] = {
    FusedLinear.ALL_GATHER: dg.all_gather_linear,
    FusedLinear.REDUCE_SCATTER: dg.linear_reduce_scatter,
    FusedLinear.ALL_REDUCE: dg.linear_all_reduce,
}


class NamedBaseline(NamedTuple):
    name: str
    run: Call


class OpCase(NamedTuple):
    """A case is one rank's call of an operation, with its reference and its baseline."""

    x: Any
    run: Callable[[Any], Tensor]  # takes `x`, or zeros of the same layout
    reference: Reference
    baseline: NamedBaseline | None = None
    supports_graphs: bool = True  # both `run` and the baseline can be captured in a CUDA graph


class CaseSizes(NamedTuple):
    collective_bytes: int  # of the full (unsharded) array
    hidden_size: int
    tokens_per_rank: int


def get_case_sizes(group: Group, is_large: bool) -> CaseSizes:
    """Return bandwidth-bound sizes if `is_large`, and otherwise latency-bound ones. Both are tiny on CPUs."""
    if group.device.type == "cpu":
        if is_large:
            return CaseSizes(collective_bytes=2**16, hidden_size=128, tokens_per_rank=24)
        return CaseSizes(collective_bytes=2**10, hidden_size=128, tokens_per_rank=2)
    if is_large:
        tokens_per_rank = max(4096 // group.size, 2 * LOW_LATENCY_MAX_TOKENS)
        return CaseSizes(collective_bytes=2**24, hidden_size=2048, tokens_per_rank=tokens_per_rank)
    return CaseSizes(collective_bytes=2**14, hidden_size=2048, tokens_per_rank=max(16 // group.size, 1))


def get_comm_backend_name(group: Group) -> str:
    """Return what moves a baseline's data. Thread ranks have no NCCL, so they use distgemm's unfused collectives."""
    if not group.process_group_transport:
        return "distgemm"
    return "NCCL" if group.device.type == "cuda" else "gloo"


def get_gemm_backend_name(group: Group) -> str:
    return "cuBLAS" if group.device.type == "cuda" else "torch"


def build_linear(group: Group, sizes: CaseSizes, format: str) -> OpCase:
    """Build `linear`. A quantized weight's baseline runs in BF16, unless torch has a GEMM for the format."""
    problem = linear.make_linear_problem(group.device, sizes.tokens_per_rank, sizes.hidden_size, format)
    weight = problem.weight
    name = get_gemm_backend_name(group)
    if isinstance(weight, QuantizedTensor):
        name += " bf16"
    baseline = NamedBaseline(name, partial(F.linear, to_dense(problem.x, weight.dtype), to_dense(weight, weight.dtype)))
    if group.device.type == "cuda" and isinstance(problem.x, QuantizedTensor) and format.startswith(("fp8", "int8")):
        quantized_baselines = get_gemm_baselines(problem.x, weight)
        if quantized_baselines:
            name, make_call = next(iter(quantized_baselines.items()))
            baseline = NamedBaseline(name, make_call(weight))
    return OpCase(x=problem.x, run=lambda x: dg.linear(x, weight), reference=problem.reference, baseline=baseline)


def build_linear_backward(group: Group, sizes: CaseSizes) -> OpCase:
    problem = linear.make_linear_backward_problem(group.device, sizes.tokens_per_rank, sizes.hidden_size)
    run_torch = partial(linear.compute_linear_gradients, F.linear, problem.x, problem.weight, problem.grad_output)
    return OpCase(
        x=problem.grad_output,
        run=partial(linear.compute_linear_gradients, dg.linear, problem.x, problem.weight),
        reference=problem.reference,
        baseline=NamedBaseline(get_gemm_backend_name(group), run_torch),
    )


def build_collective(group: Group, sizes: CaseSizes, name: str) -> OpCase:
    """Build the collective `name` in BF16, with shards that are multiples of 16 bytes."""
    element_count = sizes.collective_bytes // (16 * group.size) * (8 * group.size)
    x = collectives.make_collective_input(group, name, element_count, group.rank).bfloat16()
    baseline = None
    if group.process_group_transport:
        baseline = NamedBaseline(get_comm_backend_name(group), make_torch_collective(group, name, x))
    return OpCase(
        x=x,
        run=partial(_COLLECTIVE_FUNCTIONS[name], group=group),
        reference=collectives.make_collective_reference(group, name, element_count),
        baseline=baseline,
    )


def build_send(group: Group, sizes: CaseSizes) -> OpCase:
    """Build a transfer from each even rank to the next rank."""
    x, reference = collectives.make_send_problem(group, sizes.collective_bytes // torch.bfloat16.itemsize)
    is_receiver = group.rank % 2 == 1

    def run_send_recv(x: Tensor) -> Tensor:
        output = torch.empty_like(x) if is_receiver else x
        meet_threads(group)
        if is_receiver:
            dg.recv(output, group, group.rank - 1)
        elif group.rank + 1 < group.size:
            dg.send(x, group, group.rank + 1)
        meet_threads(group)
        return output

    baseline = None
    if group.process_group_transport:
        baseline = NamedBaseline(get_comm_backend_name(group), _force_nccl(group, partial(run_send_recv, x)))
    return OpCase(x=x, run=run_send_recv, reference=reference, baseline=baseline)


def build_all_reduce_rms_norm(group: Group, sizes: CaseSizes) -> OpCase:
    problem = collectives.make_rms_norm_problem(group, sizes.tokens_per_rank * group.size, sizes.hidden_size)

    def run_unfused() -> Tensor:
        return collectives.rms_norm_reference(dg.all_reduce(problem.x, group) + problem.residual, problem.weight)

    return OpCase(
        x=problem.x,
        run=lambda x: dg.all_reduce_rms_norm(x, problem.residual, problem.weight, group)[0],
        reference=problem.reference,
        baseline=NamedBaseline(f"{get_comm_backend_name(group)} + torch", _force_nccl(group, run_unfused)),
    )


def build_fused_linear(group: Group, sizes: CaseSizes, operation: FusedLinear, format: str | None = None) -> OpCase:
    """Build a fused operation. Its baseline runs a BF16 GEMM and the collective sequentially."""
    problem = linear.make_fused_linear_problem(group, operation, sizes.tokens_per_rank, sizes.hidden_size, format)
    x = to_dense(problem.x, problem.x.dtype)
    dense_weight = to_dense(problem.weight, x.dtype)

    def run_unfused() -> Tensor:
        if operation is FusedLinear.ALL_GATHER:
            return F.linear(dg.all_gather(x, group), dense_weight)
        if operation is FusedLinear.REDUCE_SCATTER:
            return dg.reduce_scatter(F.linear(x, dense_weight), group)
        return dg.all_reduce(F.linear(x, dense_weight), group)

    baseline_name = f"{get_gemm_backend_name(group)} + {get_comm_backend_name(group)}"
    return OpCase(
        x=x,
        run=partial(_FUSED_FUNCTIONS[operation], weight=problem.weight, group=group),
        reference=problem.reference,
        baseline=NamedBaseline(baseline_name, _force_nccl(group, run_unfused)),
    )


def build_moe(group: Group, sizes: CaseSizes, format: str | None = None) -> OpCase:
    """Build `moe`. Its baseline sends and multiplies as many rows, but routes them all to the local experts."""
    hidden_size = sizes.hidden_size // 2
    problem = moe.make_moe_problem(group, sizes.tokens_per_rank, hidden_size, sizes.hidden_size // 4, format)
    x = problem.x
    run = partial(
        dg.moe,
        gate_up=problem.experts.gate_up,
        down=problem.experts.down,
        expert_ids=problem.topk.ids,
        expert_weights=problem.topk.weights,
        group=group,
        max_tokens=len(x),
    )

    dense_experts = moe.map_experts(problem.experts, lambda weight: to_dense(weight, x.dtype))
    local_ids = problem.topk.ids % moe.EXPERTS_PER_RANK
    send_buffer = x.new_zeros(group.size, moe.TOP_K * max(len(x) // group.size, 1), hidden_size)

    def exchange_tokens() -> None:
        if group.size > 1:
            dg.all_to_all(send_buffer, group)

    def run_unfused() -> None:
        exchange_tokens()  # dispatch
        grouped_mm_moe(x, local_ids, problem.topk.weights, dense_experts)
        exchange_tokens()  # combine

    baseline_name = "torch" if group.size == 1 else f"torch + {get_comm_backend_name(group)}"
    avoids_host_sync = group.size == 1 or (group.peer_transport is not None and group.path != "nccl")
    return OpCase(
        x=x,
        run=run,
        reference=problem.reference,
        baseline=NamedBaseline(baseline_name, _force_nccl(group, run_unfused)),
        supports_graphs=avoids_host_sync and grouped_mm_supports_graphs(x.dtype, x.device),
    )


def build_moe_backward(group: Group, sizes: CaseSizes) -> OpCase:
    """Build the gradients of `moe` for this rank's tokens and `gate_up`. The baseline is the same call over NCCL."""
    problem = moe.make_moe_backward_problem(group, sizes.tokens_per_rank, sizes.hidden_size // 4)

    @torch.enable_grad()
    def compute_gradients(grad_output: Tensor) -> Tensor:
        x = problem.x.detach().requires_grad_()
        gate_up = problem.gate_up.detach().requires_grad_()
        output = dg.moe(x, gate_up, problem.down, problem.topk.ids, problem.topk.weights, group)
        gradients = torch.autograd.grad(output, (x, gate_up), grad_output)
        return torch.cat([gradient.flatten() for gradient in gradients])

    baseline = None
    if group.process_group_transport:
        run_over_nccl = _force_nccl(group, partial(compute_gradients, problem.grad_output))
        baseline = NamedBaseline(f"distgemm + {get_comm_backend_name(group)}", run_over_nccl)
    return OpCase(
        x=problem.grad_output,
        run=compute_gradients,
        reference=problem.reference,
        baseline=baseline,
        supports_graphs=False,
    )


def _force_nccl(group: Group, call: Call) -> Call:
    """Wrap `call` so that its collectives use the process-group backend."""

    def call_over_nccl() -> Any:
        with group.using("nccl"):
            return call()

    return call_over_nccl
