"""This module checks and times an expert-parallel MoE layer, for `distgemm run`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.bench.baselines import grouped_mm_moe, grouped_mm_supports_graphs
from distgemm.bench.copy_baseline import CopyEngineBaseline
from distgemm.bench.layers.base import AccuracyResult, LayerBenchmark
from distgemm.bench.layers.operation import BackwardSpec, TimedOperation
from distgemm.bench.moe import MoeFunction, run_distgemm_moe
from distgemm.bench.timing import Call
from distgemm.bench.workload import Workload
from distgemm.cases.compare import Reference
from distgemm.cases.inputs import make_sparse_gradient, select_spaced_rows
from distgemm.cases.moe import get_dense_tensors, map_experts, sum_over_experts
from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes
from distgemm.experts.local_forward import ExpertWeights, experts_reference
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.experts.routing import compute_routing_weights, select_topk_reference
from distgemm.formats import FORMATS
from distgemm.int_math import cdiv
from distgemm.kernels.elementwise.activations import activate_reference
from distgemm.nn import ParallelMoE
from distgemm.nn.parameters import to_local
from distgemm.ops.linear import linear
from distgemm.ops.moe import route
from distgemm.spawn.simulated_peers import SCALE

CHECKED_TOKENS = 32  # of each rank


class MoeBenchmark(LayerBenchmark):
    """This benchmark holds a `ParallelMoE` with random weights, whose experts are sharded over the group."""

    def __init__(self, group: Group, workload: Workload) -> None:
        if group.mode == "scale":
            workload = scale_down_experts(workload, group.size)
        super().__init__(group, workload)
        self._expert_count = workload.experts or 0
        self._experts_per_rank = cdiv(self._expert_count, group.size)
        avoids_host_sync = group.peer_transport is not None or group.size == 1
        self.supports_graphs = grouped_mm_supports_graphs(self.dtype, group.device) and avoids_host_sync

        self._layer = ParallelMoE(
            workload.hidden,
            workload.intermediate,
            self._expert_count,
            workload.routing,
            group=group,
            activation=workload.activation,
            bias=workload.bias,
            shared_size=workload.shared,
            dtype=self.dtype,
        )
        self._initialize_parameters()
        # The local experts: dense for the baselines and the reference, and in the workload's format for distgemm.
        self._dense_experts = map_experts(self._layer.get_local_experts(), Tensor.detach)
        self._experts = self._dense_experts
        if workload.format:
            self._experts = self._layer.quantize(workload.format).get_local_experts()

    def check_output(self, tokens: int) -> AccuracyResult:
        """Compare some rows of the layer's output with a reference that runs one expert at a time."""
        x = self._make_input(tokens)
        row_indices = select_spaced_rows(len(x), CHECKED_TOKENS, self.group.device)
        ids, weights = self._route_tokens(x)
        rows = x[row_indices]
        torch_result, expected = self._compute_references(
            tokens, experts_reference, rows, ids[row_indices], [weights[row_indices]]
        )
        reference = Reference(
            torch_result=self._add_shared_experts(torch_result, rows),
            expected=self._add_shared_experts(expected, rows.to(self.reference_dtype)),
        )
        actual = self._layer(x, self._get_max_tokens(tokens))[row_indices]
        return self._measure_accuracy(tokens, actual, reference)

    def check_gradients(self, tokens: int) -> list[AccuracyResult]:
        """Compare some rows of the gradient of the tokens through the routed experts."""
        x = self._make_input(tokens)
        row_indices = select_spaced_rows(len(x), CHECKED_TOKENS, self.group.device)
        ids, weights = self._route_tokens(x)
        grad_output = make_sparse_gradient(x, row_indices, seed=2000 + self.group.rank)

        run_moe = partial(run_distgemm_moe, group=self.group, num_experts=self._expert_count)
        grad_x = _compute_token_gradient(run_moe, x, ids, weights, grad_output, self._experts)
        torch_result, expected = self._compute_references(
            tokens,
            partial(_compute_token_gradient, experts_reference),
            x[row_indices],
            ids[row_indices],
            [weights[row_indices], grad_output[row_indices]],
        )
        reference = Reference(expected=expected, torch_result=torch_result)
        return [self._measure_accuracy(tokens, grad_x[row_indices], reference, gradient_of="x")]

    def build_operations(self, tokens: int) -> list[TimedOperation]:
        """Return `moe`, and the whole layer with its router and shared experts.

        The GEMM-only calls route all of this rank's (token, expert) pairs to its local experts. The communication-only
        call sends each peer the mean number of rows.
        """
        group = self.group
        workload = self.workload
        x = self._make_input(tokens)
        max_tokens = self._get_max_tokens(tokens)
        ids, weights = self._route_tokens(x)
        local_expert_count = self._experts.num_local_experts
        local_ids = ids % max(local_expert_count, 1)

        elements_per_peer = self._count_rows_per_peer(ids) * workload.hidden
        quantizes_activations = workload.format and FORMATS[workload.format].activations[0]
        dispatch_bytes = elements_per_peer * (1 if quantizes_activations else x.itemsize)
        combine_bytes = elements_per_peer * x.itemsize
        dispatch = self._make_all_to_all(dispatch_bytes)
        combine = self._make_all_to_all(combine_bytes)

        def run_transfers() -> object:
            return dispatch(), combine()

        def run_moe() -> Tensor:
            return run_distgemm_moe(
                x, ids, weights, self._experts, group=group, num_experts=self._expert_count, max_tokens=max_tokens
            )

        def run_torch_experts() -> Tensor:
            return grouped_mm_moe(x, local_ids, weights, self._dense_experts) if local_expert_count else x

        def run_local_experts() -> Tensor:
            return run_distgemm_moe(x, local_ids, weights, self._experts) if local_expert_count else x

        def run_torch_layer() -> tuple[Tensor, Tensor]:
            return self._compute_routing_weights_in_torch(x), self._add_shared_experts(run_torch_experts(), x)

        def run_local_layer() -> tuple[Tensor, Tensor]:
            _, routing_weights = self._route_tokens(x)
            return routing_weights, self._add_shared_experts(run_local_experts(), x, use_cublas=False)

        moe_calls: dict[str, Call] = {
            "distgemm": run_moe,
            "cublas": run_torch_experts,
            "unfused": run_local_experts,
            "wire": run_transfers,
            "baseline": lambda: (dispatch(), run_torch_experts(), combine()),
        }
        layer_calls: dict[str, Call] = {
            "distgemm": lambda: self._layer(x, max_tokens),
            "cublas": run_torch_layer,
            "unfused": run_local_layer,
            "wire": run_transfers,
            "baseline": lambda: (dispatch(), run_torch_layer(), combine()),
        }

        expert_flops = 6.0 * workload.hidden * workload.intermediate * ids.numel()
        sent_bytes = (dispatch_bytes + combine_bytes) * (group.size - 1)
        local_weight_bytes = self._experts.gate_up.nbytes + self._experts.down.nbytes
        active_weight_bytes = len(local_ids.unique()) * local_weight_bytes / max(local_expert_count, 1)
        inputs = [x, weights, *get_dense_tensors(self._dense_experts)]
        inputs += [parameter for parameter in self._layer.parameters() if parameter.requires_grad]

        def build_operation(name: str, calls: dict[str, Call], shared_weight_elements: int) -> TimedOperation:
            shared_flops = 2.0 * len(x) * shared_weight_elements
            backward_spec = BackwardSpec(
                inputs=inputs,
                run_transfers=run_transfers,
                run_collectives=run_transfers,
                flops=2 * expert_flops + shared_flops,  # the shared experts are frozen, so they have no wgrad
                sent_bytes=sent_bytes,
            )
            return TimedOperation(
                name=name,
                calls=calls,
                flops=expert_flops + shared_flops,
                sent_bytes=sent_bytes,
                weight_bytes=active_weight_bytes + shared_weight_elements * x.itemsize,
                backward_spec=backward_spec,
            )

        return [
            build_operation("moe", moe_calls, shared_weight_elements=0),
            build_operation("moe_layer", layer_calls, shared_weight_elements=3 * workload.hidden * workload.shared),
        ]

    def _initialize_parameters(self) -> None:
        """Draw different experts on each rank, and the same router and shared experts on all."""
        for seed, (name, parameter) in enumerate(self._layer.named_parameters(), 5):
            is_sharded = name.startswith(("gate_up", "down"))
            rank_offset = 100 * self.group.rank if is_sharded else 0
            local = to_local(parameter)
            local.copy_(self._draw_normal(*local.shape, seed=seed + rank_offset).div_(local.shape[-1] ** 0.5))
            # Reducing the gradients of replicated parameters belongs to data parallelism, and is not timed.
            parameter.requires_grad_(is_sharded)

    def _make_input(self, tokens: int) -> Tensor:
        """Return this rank's shard of `tokens` tokens."""
        local_count = chunk_sizes(tokens, self.group.size)[self.group.rank]
        return self._draw_normal(local_count, self.workload.hidden, seed=1000 + self.group.rank)

    def _get_max_tokens(self, tokens: int) -> int:
        """Return the largest shard's size. In the mode `scale` it is raised to avoid the low-latency mode."""
        largest_shard = chunk_sizes(tokens, self.group.size)[0]
        return max(largest_shard, LOW_LATENCY_MAX_TOKENS + 1) if self.group.mode == "scale" else largest_shard

    def _route_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top-k ids and weights, from distgemm's router."""
        layer = self._layer
        bias = None if layer.router_bias is None else to_local(layer.router_bias)
        return route(x, to_local(layer.router), layer.routing, bias=bias, selection_bias=layer.selection_bias)[:2]

    def _compute_routing_weights_in_torch(self, x: Tensor) -> Tensor:
        logits = F.linear(x.float(), to_local(self._layer.router).float())
        ids = select_topk_reference(logits, None, self._layer.routing)
        return compute_routing_weights(logits, ids, self._layer.routing)

    def _add_shared_experts(self, output: Tensor, x: Tensor, use_cublas: bool = True) -> Tensor:
        """Return `output` plus the shared experts' output for `x`, computed in `x.dtype`."""
        if not self.workload.shared:
            return output
        gate_up = to_local(self._layer.shared_gate_up).flatten(0, 1).to(x)
        down = to_local(self._layer.shared_down).to(x)
        if use_cublas:
            return output + F.linear(activate_reference(F.linear(x, gate_up), self.workload.activation), down)
        return output + linear(linear(x, gate_up, activation=self.workload.activation), down)

    def _compute_references(
        self, tokens: int, reference: Callable[..., Tensor], rows: Tensor, ids: Tensor, row_arguments: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Sum `reference(rows, ids, *row_arguments, expert)` over the experts of all ranks.

        Every rank applies its local experts to the checked rows of all ranks, and a reduce-scatter sums the results.

        Returns:
            The sum in the workload's dtype and format, and the sum in `reference_dtype` with unquantized weights.
        """
        group = self.group
        split_sizes = [min(size, CHECKED_TOKENS) for size in chunk_sizes(tokens, group.size)]
        has_simulated_peers = group.mode == "scale"  # they behave as if they held this rank's experts
        if has_simulated_peers:
            local_ids = ids % self._experts_per_rank
        else:
            rows = collectives.all_gather(rows, group, split_sizes)
            local_ids = collectives.all_gather(ids, group, split_sizes) - group.rank * self._experts_per_rank
            row_arguments = [collectives.all_gather(argument, group, split_sizes) for argument in row_arguments]

        def compute_sum(experts: ExpertWeights, dtype: torch.dtype) -> Tensor:
            result = sum_over_experts(reference, rows, local_ids, row_arguments, experts, dtype, self.reference_dtype)
            if not has_simulated_peers:
                result = collectives.reduce_scatter(result, group, split_sizes)
            return result.to(dtype)

        return compute_sum(self._experts, self.dtype), compute_sum(self._dense_experts, self.reference_dtype)

    def _count_rows_per_peer(self, ids: Tensor) -> int:
        """Return the mean number of tokens that one rank sends to another. A token is sent to each rank only once."""
        group = self.group
        expert_ranks = ids[:, :, None] // self._experts_per_rank
        token_to_rank = (expert_ranks == torch.arange(group.size, device=ids.device)).any(1)  # [tokens, world_size]
        sent_rows = token_to_rank.sum() - token_to_rank[:, group.rank].sum()
        is_simulated = group.mode == "scale"
        total_rows = sent_rows * group.size if is_simulated else collectives.all_reduce(sent_rows[None], group)
        pair_count = max(group.size * (group.size - 1), 1)
        return cdiv(int(total_rows), pair_count)

    def _make_all_to_all(self, bytes_per_peer: int) -> Call:
        """Return an all-to-all by NCCL or gloo; by distgemm on thread ranks; by copy engines in the mode `scale`."""
        group = self.group
        send_buffer = torch.zeros(group.size, bytes_per_peer, dtype=torch.uint8, device=group.device)
        if group.mode == "scale":
            return CopyEngineBaseline(send_buffer[0], group.size - 1).exchange_all

        def run_all_to_all() -> None:
            with group.using("nccl"):
                collectives.all_to_all(send_buffer, group)

        return run_all_to_all


@torch.enable_grad()
def _compute_token_gradient(
    function: MoeFunction, x: Tensor, ids: Tensor, weights: Tensor, grad_output: Tensor, experts: ExpertWeights
) -> Tensor:
    x = x.detach().requires_grad_()
    output = function(x, ids, weights, experts)
    return torch.autograd.grad(output, x, grad_output.to(output))[0]


def scale_down_experts(workload: Workload, world_size: int) -> Workload:
    """Return `workload` with 1 / SCALE of its experts, and at least one for each rank, for the mode `scale`."""
    experts_per_rank = max((workload.experts or 0) // (SCALE * world_size), 1)
    expert_count = experts_per_rank * world_size
    selectable_count = expert_count // workload.groups * workload.top_groups
    if expert_count % workload.groups or selectable_count < (workload.top_k or 0):
        raise ValueError(
            f"{workload.name}: mode='scale' keeps {expert_count} experts on {world_size} ranks, which does not suit "
            f"top_k={workload.top_k}, groups={workload.groups}, top_groups={workload.top_groups}; use another mode"
        )
    return replace(workload, experts=expert_count)
