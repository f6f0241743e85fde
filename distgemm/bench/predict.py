"""Predict the time of a collective or a workload with the cost model. The hardware need not be present."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from distgemm.bench.results import SOURCE_PREDICTED, CollectiveTime, Results, RunEnvironment, WorkloadTime
from distgemm.bench.schema import convert_value
from distgemm.bench.workload import Dimension, Workload
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.hardware import ALGORITHMS, DeviceTopology, get_bus_factor, predict_collective_us, predict_gemm_us
from distgemm.hardware.cost import ELEMENT_BYTES
from distgemm.int_math import cdiv
from distgemm.models.decoder.selection import MIN_TOKENS

DEFAULT_GPUS = ("A100", "H100", "H200", "B200")
DEFAULT_WORLD_SIZES = (2, 4, 8, 16, 32, 72)
MAX_CALIBRATED_WORLD_SIZE = 8  # the largest group in the published times
BLOCK_M = 128
# The fractions of communication that the fused operations hide in the link simulation; see docs/figures.md.
ALL_GATHER_HIDDEN_FRACTION = 0.92
REDUCE_SCATTER_HIDDEN_FRACTION = 0.87
MOE_HIDDEN_FRACTION = 0.67


@dataclass(frozen=True)
class _PredictedCost:
    """The cost of an operation on one rank."""

    gemm_us: float = 0
    comm_us: float = 0
    hidden_us: float = 0  # the time that overlap saves
    flops: float = 0
    sent_bytes: float = 0

    def __add__(self, other: "_PredictedCost") -> "_PredictedCost":
        return _PredictedCost(
            gemm_us=self.gemm_us + other.gemm_us,
            comm_us=self.comm_us + other.comm_us,
            hidden_us=self.hidden_us + other.hidden_us,
            flops=self.flops + other.flops,
            sent_bytes=self.sent_bytes + other.sent_bytes,
        )


def make_predicted_setting(topology: DeviceTopology, world_size: int) -> RunEnvironment:
    """Return the run environment that labels a prediction."""
    return RunEnvironment(
        chip=topology.name,
        nvlink=topology.nvlink,
        peak_gbs=topology.peak_gbs,
        ranks=world_size,
        mode="extrapolated" if world_size > MAX_CALIBRATED_WORLD_SIZE else "model",
        source=SOURCE_PREDICTED,
    )


def predict_collective(
    collective: str, nbytes: int, topology: DeviceTopology, world_size: int, library: str
) -> CollectiveTime:
    """Predict a collective's time with `library`: "nccl", or "distgemm", whose fastest algorithm may be NCCL."""
    algorithms_by_library = {"nccl": ("nccl",), "distgemm": ALGORITHMS}
    if library not in algorithms_by_library:
        raise ValueError(f"unknown library {library!r}: use {' or '.join(algorithms_by_library)}")
    time_us, fastest_algorithm = min(
        (predict_collective_us(collective, nbytes, world_size, topology, algorithm), algorithm)
        for algorithm in algorithms_by_library[library]
    )
    return CollectiveTime(
        collective=collective,
        library=library,
        dtype="any",
        bytes=nbytes,
        time_us=time_us,
        wrong=None,
        path=fastest_algorithm,
    )


class DecoderShape(NamedTuple):
    """This record holds what a prediction of decoder layers needs in addition to the workload's MLP or experts."""

    layer_count: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @classmethod
    def from_config(cls, config: dict[str, Any], hidden_size: int, layer_count: int) -> "DecoderShape":
        """Read the keys of a config.json. Raises ValueError for attention other than Llama's."""
        config = config | (config.get("text_config") or {})
        if "num_attention_heads" not in config or config.get("kv_lora_rank"):
            raise ValueError("predict --layers needs num_attention_heads, and has no cost model for latent attention")
        num_heads = convert_value("num_attention_heads", config["num_attention_heads"], Dimension)
        num_kv_heads = convert_value("num_key_value_heads", config.get("num_key_value_heads") or num_heads, Dimension)
        head_dim = convert_value("head_dim", config.get("head_dim") or hidden_size // num_heads, Dimension)
        return cls(layer_count=layer_count, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)


def predict_workload(
    workload: Workload, topology: DeviceTopology, world_size: int, decoder: DecoderShape | None = None
) -> Results:
    """Predict the forward pass with and without overlap, from the same GEMM and communication times.

    With `decoder`, the prediction is of that many whole decoder layers.
    """
    if workload.format not in (None, "fp8"):
        raise ValueError(
            f"predict: format={workload.format!r} has no cost model; use unquantized or FP8 weights, or `distgemm run`"
        )
    predict_costs: Callable[..., dict[str, _PredictedCost]] = (
        _predict_moe_costs if workload.experts else _predict_mlp_costs
    )
    if decoder is not None:
        predict_costs = partial(_predict_decoder_costs, decoder)
    rows = []
    for num_tokens in workload.tokens:
        for operation, cost in predict_costs(workload, num_tokens, topology, world_size).items():
            sequential_us = cost.gemm_us + cost.comm_us
            for library, time_us in (("distgemm", sequential_us - cost.hidden_us), ("baseline", sequential_us)):
                row = WorkloadTime(
                    name=workload.name,
                    tokens=num_tokens,
                    operation=operation,
                    library=library,
                    time_us=time_us,
                    gemm_us=cost.gemm_us,
                    wire_us=cost.comm_us,
                    flops=cost.flops,
                    wire_bytes=cost.sent_bytes,
                )
                rows.append(row)
    return Results(make_predicted_setting(topology, world_size), workloads=rows)


def _supports_overlap(topology: DeviceTopology) -> bool:
    """Before Hopper, distgemm runs the GEMM and the collective sequentially."""
    return topology.gpu_spec is not None and topology.gpu_spec.arch >= 90


def _predict_parallel_linears(
    workload: Workload, num_tokens: int, topology: DeviceTopology, world_size: int, column_n: int, row_k: int
) -> tuple[_PredictedCost, _PredictedCost]:
    """Return the costs of a column-parallel GEMM with N=`column_n`, and of a row-parallel one with K=`row_k`."""
    activation_bytes = num_tokens * workload.hidden * ELEMENT_BYTES[workload.dtype]
    # The first or the last row of tiles has nothing to overlap with.
    overlappable_fraction = 1 - 1 / cdiv(num_tokens, BLOCK_M) if _supports_overlap(topology) else 0

    def predict_linear(n: int, k: int, collective: str | None = None, hidden_fraction: float = 0) -> _PredictedCost:
        gemm_us = predict_gemm_us(num_tokens, n, k, workload.weight_format, topology)
        flops = 2 * num_tokens * n * k
        if collective is None or world_size == 1:
            return _PredictedCost(gemm_us=gemm_us, flops=flops)
        comm_us = predict_collective_us(collective, activation_bytes, world_size, topology, "nccl")
        return _PredictedCost(
            gemm_us=gemm_us,
            comm_us=comm_us,
            hidden_us=hidden_fraction * overlappable_fraction * min(gemm_us, comm_us),
            flops=flops,
            sent_bytes=activation_bytes * get_bus_factor(collective, world_size),
        )

    if workload.sequence_parallel:
        column = predict_linear(column_n, workload.hidden, "all_gather", ALL_GATHER_HIDDEN_FRACTION)
        return column, predict_linear(workload.hidden, row_k, "reduce_scatter", REDUCE_SCATTER_HIDDEN_FRACTION)
    # Only the reduce-scatter half of an all-reduce can overlap with the GEMM that produces its input.
    row = predict_linear(workload.hidden, row_k, "all_reduce", REDUCE_SCATTER_HIDDEN_FRACTION / 2)
    return predict_linear(column_n, workload.hidden), row


def _predict_mlp_costs(
    workload: Workload, num_tokens: int, topology: DeviceTopology, world_size: int
) -> dict[str, _PredictedCost]:
    """Return the cost of a tensor-parallel MLP and of its fused operations."""
    shard_size = cdiv(workload.intermediate, world_size)
    fc1_out_features = workload.get_fc1_out_features(shard_size)
    fc1, fc2 = _predict_parallel_linears(workload, num_tokens, topology, world_size, fc1_out_features, shard_size)
    if not workload.sequence_parallel:
        return {"mlp": fc1 + fc2}
    return {"mlp": fc1 + fc2, "all_gather_linear": fc1, "linear_reduce_scatter": fc2}


def _predict_decoder_costs(
    decoder: DecoderShape, workload: Workload, num_tokens: int, topology: DeviceTopology, world_size: int
) -> dict[str, _PredictedCost]:
    """Return the cost of decoder layers on one causal sequence, on the rank with the most heads. Norms are left out."""
    if workload.experts:
        mlp = _predict_moe_costs(workload, num_tokens, topology, world_size)["moe_layer"]
    else:
        workload = replace(workload, sequence_parallel=workload.sequence_parallel and num_tokens >= MIN_TOKENS)
        mlp = _predict_mlp_costs(workload, num_tokens, topology, world_size)["mlp"]
    query_features = cdiv(decoder.num_heads, world_size) * decoder.head_dim
    qkv_features = query_features + 2 * cdiv(decoder.num_kv_heads, world_size) * decoder.head_dim
    qkv, output = _predict_parallel_linears(workload, num_tokens, topology, world_size, qkv_features, query_features)
    # The two products of causal attention have the FLOPs of this one GEMM.
    attention = _PredictedCost(
        gemm_us=predict_gemm_us(num_tokens, query_features, num_tokens, workload.dtype, topology),
        flops=2 * num_tokens**2 * query_features,
    )
    layer = qkv + attention + output + mlp
    return {"decoder_layer": _PredictedCost(*(decoder.layer_count * value for value in astuple(layer)))}


def _predict_moe_costs(
    workload: Workload, num_tokens: int, topology: DeviceTopology, world_size: int
) -> dict[str, _PredictedCost]:
    """Return the cost of an MoE layer with uniform routing, on a rank with the largest number of local experts."""
    num_experts = workload.experts or 1
    routing = workload.routing
    hidden_size = workload.hidden
    num_local_experts = cdiv(num_experts, world_size)
    num_local_tokens = num_tokens / world_size

    def predict_expert_gemms(m: float, expert_count: float, intermediate_size: int, format: str) -> _PredictedCost:
        shapes = ((2 * intermediate_size, hidden_size), (hidden_size, intermediate_size))
        gemm_us = sum(
            predict_gemm_us(math.ceil(m), math.ceil(expert_count * n), k, format, topology) for n, k in shapes
        )
        return _PredictedCost(gemm_us=gemm_us, flops=6 * m * expert_count * intermediate_size * hidden_size)

    # The routed experts. Counts are expected values.
    num_rows = num_tokens * routing.top_k * num_local_experts / num_experts
    num_active_experts = num_local_experts * (1 - (1 - routing.top_k / num_experts) ** num_tokens)
    rows_per_expert = num_rows / num_active_experts
    cost = predict_expert_gemms(rows_per_expert, num_active_experts, workload.intermediate, workload.weight_format)

    # Dispatch and combine. A token is sent once to each rank that has any of its experts.
    if world_size > 1:
        num_expert_ranks = cdiv(num_experts, num_local_experts)
        num_candidate_ranks = max(
            num_expert_ranks * routing.top_groups / routing.groups, min(num_expert_ranks, routing.top_groups)
        )
        num_sent_tokens = num_local_tokens * num_candidate_ranks * (1 - (1 - 1 / num_candidate_ranks) ** routing.top_k)
        dispatch_bytes = num_sent_tokens * hidden_size * ELEMENT_BYTES[workload.weight_format]
        combine_bytes = num_sent_tokens * hidden_size * ELEMENT_BYTES[workload.dtype]
        comm_us = sum(
            predict_collective_us("all_to_all", nbytes, world_size, topology, "nccl")
            for nbytes in (dispatch_bytes, combine_bytes)
        )
        overlaps = num_local_tokens > LOW_LATENCY_MAX_TOKENS and _supports_overlap(topology)
        cost += _PredictedCost(
            comm_us=comm_us,
            hidden_us=MOE_HIDDEN_FRACTION * min(cost.gemm_us, comm_us) if overlaps else 0,
            sent_bytes=(dispatch_bytes + combine_bytes) * get_bus_factor("all_to_all", world_size),
        )

    layer_cost = cost
    if workload.shared:
        layer_cost = cost + predict_expert_gemms(num_local_tokens, 1, workload.shared, workload.dtype)
    return {"moe_layer": layer_cost, "moe": cost}
