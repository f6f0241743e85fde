"""This module checks and times a tensor-parallel MLP, for `distgemm run`."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.bench.layers.base import AccuracyResult, LayerBenchmark
from distgemm.bench.layers.baseline_collectives import BaselineCollectives
from distgemm.bench.layers.operation import BackwardSpec, TimedOperation
from distgemm.bench.timing import Call
from distgemm.bench.workload import Workload
from distgemm.cases.compare import Reference
from distgemm.cases.inputs import make_sparse_gradient, select_spaced_rows
from distgemm.cases.linear import LinearWeights, maybe_quantize, mlp_gradients_reference, mlp_reference
from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes
from distgemm.formats import TensorOrQuantized
from distgemm.gemm.linear import linear_reference
from distgemm.kernels.elementwise.activations import activate_reference
from distgemm.nn import ColumnParallelLinear, ParallelMLP, RowParallelLinear
from distgemm.nn.parameters import to_local
from distgemm.ops.linear import all_gather_linear, linear, linear_all_reduce, linear_reduce_scatter

# The rows of each rank that are compared with the reference.
CHECKED_ROWS = 1024
CHECKED_GRADIENT_ROWS = 128


class _Collective(Enum):
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_REDUCE = auto()


class _Input(NamedTuple):
    full: Tensor  # [tokens, hidden_size]
    local: Tensor  # this rank's rows with sequence parallelism, and otherwise `full` itself
    split_sizes: tuple[int, ...]


class _TimingContext(NamedTuple):
    """This record holds what the timed operations at one token count share."""

    x: _Input
    intermediate: Tensor  # [tokens, local intermediate features], the input of the down projection
    baseline: BaselineCollectives


class MlpBenchmark(LayerBenchmark):
    """This benchmark holds a `ParallelMLP` with random weights, and the full weights for its reference."""

    def __init__(self, group: Group, workload: Workload) -> None:
        super().__init__(group, workload)
        up_features = 2 * workload.intermediate if workload.gated else workload.intermediate
        self._full_up = self._draw_linear(up_features, workload.hidden, seed=0)
        self._full_down = self._draw_linear(workload.hidden, workload.intermediate, seed=2)
        self._mlp = ParallelMLP(
            workload.hidden,
            workload.intermediate,
            group=group,
            activation=workload.activation,
            bias=workload.bias,
            sequence_parallel=workload.sequence_parallel,
            dtype=self.dtype,
        )
        # The local shards: dense for cuBLAS, and in the workload's format for distgemm's functions.
        self._up = _load_and_get_shard(self._mlp.up, self._full_up)
        self._down = _load_and_get_shard(self._mlp.down, self._full_down)
        self._up_operand = maybe_quantize(self._up.weight, workload.format)
        self._down_operand = maybe_quantize(self._down.weight, workload.format)
        if workload.format:
            self._mlp.quantize(workload.format)

    def check_output(self, tokens: int) -> AccuracyResult:
        """Compare some rows of the MLP's output with the unsharded MLP on one device."""
        workload = self.workload
        x = self._make_input(tokens)
        row_indices = select_spaced_rows(len(x.local), CHECKED_ROWS, self.group.device)
        actual = self._mlp(x.local, x.split_sizes)[row_indices]

        up = self._full_up
        down = self._full_down
        if self.group.mode == "scale":  # each simulated peer returns this rank's partial output as its own
            up = self._up
            down_bias = None if self._down.bias is None else self._down.bias * self.group.size
            down = LinearWeights(weight=self._down.weight * self.group.size, bias=down_bias)
        rows = x.local[row_indices]
        intermediate = linear_reference(rows, maybe_quantize(up.weight, workload.format), up.bias, workload.activation)[
            0
        ]
        torch_result = linear_reference(intermediate, maybe_quantize(down.weight, workload.format), down.bias, None)[0]
        expected = mlp_reference(rows.to(self.reference_dtype), up, down, workload.activation)
        return self._measure_accuracy(tokens, actual, Reference(expected=expected, torch_result=torch_result))

    def check_gradients(self, tokens: int) -> list[AccuracyResult]:
        """Compare the gradients of the input and of both weights.

        For the reference, each rank differentiates its own shard in plain torch, and the ranks sum the input gradient.
        """
        group = self.group
        sequence_parallel = self.workload.sequence_parallel
        x = self._make_input(tokens)
        row_indices = select_spaced_rows(len(x.local), CHECKED_GRADIENT_ROWS, group.device)
        checked_sizes = [min(size, CHECKED_GRADIENT_ROWS) for size in x.split_sizes]
        seed = 6 + group.rank if sequence_parallel else 6
        grad_output = make_sparse_gradient(x.local, row_indices, seed)

        with torch.enable_grad():
            leaves = (x.local.requires_grad_(), self._mlp.up.weight, self._mlp.down.weight)
            grad_x, grad_up, grad_down = torch.autograd.grad(self._mlp(x.local, x.split_sizes), leaves, grad_output)
        actual = [grad_x[row_indices], to_local(grad_up).flatten(0, -2), to_local(grad_down).flatten(0, -2)]

        rows = x.local[row_indices]
        grad_rows = grad_output[row_indices]
        if sequence_parallel:
            rows = collectives.all_gather(rows, group, checked_sizes)
            grad_rows = collectives.all_gather(grad_rows, group, checked_sizes)

        def compute_reference(dtype: torch.dtype) -> list[Tensor]:
            partial_grad_x, *weight_gradients = mlp_gradients_reference(
                rows, self._up, self._down, self.workload.activation, grad_rows, dtype
            )
            if sequence_parallel:
                return [collectives.reduce_scatter(partial_grad_x, group, checked_sizes), *weight_gradients]
            return [collectives.all_reduce(partial_grad_x, group), *weight_gradients]

        torch_results = compute_reference(self.dtype)
        expected = compute_reference(self.reference_dtype)
        results = []
        for index, name in enumerate(("x", "up", "down")):
            reference = Reference(expected=expected[index], torch_result=torch_results[index])
            results.append(self._measure_accuracy(tokens, actual[index], reference, gradient_of=name))
        return results

    def build_operations(self, tokens: int) -> list[TimedOperation]:
        """Return the MLP's fused operations, followed by the whole MLP."""
        x = self._make_input(tokens)
        context = _TimingContext(
            x=x,
            intermediate=self._draw_normal(tokens, self._down.weight.shape[1], seed=5),
            baseline=BaselineCollectives(self.group, x.split_sizes, x.full),
        )
        if self.workload.sequence_parallel:
            return [
                self._build_all_gather_linear(context),
                self._build_linear_reduce_scatter(context),
                self._build_mlp(context),
            ]
        return [self._build_linear_all_reduce(context), self._build_mlp(context)]

    def _draw_linear(self, out_features: int, in_features: int, seed: int) -> LinearWeights:
        weight = self._draw_normal(out_features, in_features, seed=seed).div_(in_features**0.5)
        bias = self._draw_normal(out_features, seed=seed + 1) if self.workload.bias else None
        return LinearWeights(weight=weight, bias=bias)

    def _make_input(self, tokens: int) -> _Input:
        full = self._draw_normal(tokens, self.workload.hidden, seed=4)
        split_sizes = chunk_sizes(tokens, self.group.size)
        local = full
        if self.workload.sequence_parallel:
            local = full.split(list(split_sizes))[self.group.rank].clone()
        return _Input(full=full, local=local, split_sizes=split_sizes)

    def _build_all_gather_linear(self, context: _TimingContext) -> TimedOperation:
        group = self.group
        full_x, local_x, split_sizes = context.x
        baseline = context.baseline
        dense_weight = self._up.weight
        calls: dict[str, Call] = {
            "distgemm": lambda: all_gather_linear(local_x, self._up_operand, group, split_sizes),
            "baseline": lambda: F.linear(baseline.all_gather(local_x, full_x), dense_weight),
            "cublas": lambda: F.linear(full_x, dense_weight),
            "unfused": lambda: linear(full_x, self._up_operand),
        }
        copy_engine = baseline.copy_engine
        if copy_engine:
            calls["pipeline"] = lambda: copy_engine.run_gather_pipeline(
                lambda rows: F.linear(rows, dense_weight), local_x
            )
        return self._build_operation(
            context,
            "all_gather_linear",
            calls,
            weights=[self._up_operand],
            forward=[_Collective.ALL_GATHER],
            # The backward pass gathers x again for wgrad, as Megatron-LM's does.
            backward=[_Collective.REDUCE_SCATTER, _Collective.ALL_GATHER],
        )

    def _build_linear_reduce_scatter(self, context: _TimingContext) -> TimedOperation:
        group = self.group
        intermediate = context.intermediate
        split_sizes = context.x.split_sizes
        baseline = context.baseline
        dense_weight = self._down.weight
        calls: dict[str, Call] = {
            "distgemm": lambda: linear_reduce_scatter(intermediate, self._down_operand, group, split_sizes),
            "baseline": lambda: baseline.reduce_scatter(F.linear(intermediate, dense_weight)),
            "cublas": lambda: F.linear(intermediate, dense_weight),
            "unfused": lambda: linear(intermediate, self._down_operand),
        }
        copy_engine = baseline.copy_engine
        if copy_engine:
            calls["pipeline"] = lambda: copy_engine.run_scatter_pipeline(
                lambda rows: F.linear(rows, dense_weight), intermediate.chunk(group.size)
            )
        return self._build_operation(
            context,
            "linear_reduce_scatter",
            calls,
            weights=[self._down_operand],
            forward=[_Collective.REDUCE_SCATTER],
            backward=[_Collective.ALL_GATHER],
        )

    def _build_linear_all_reduce(self, context: _TimingContext) -> TimedOperation:
        group = self.group
        intermediate = context.intermediate
        baseline = context.baseline
        dense_weight = self._down.weight
        calls: dict[str, Call] = {
            "distgemm": lambda: linear_all_reduce(intermediate, self._down_operand, group),
            "apart": lambda: collectives.all_reduce(linear(intermediate, self._down_operand), group),
            "baseline": lambda: baseline.all_reduce(F.linear(intermediate, dense_weight)),
            "cublas": lambda: F.linear(intermediate, dense_weight),
            "unfused": lambda: linear(intermediate, self._down_operand),
        }
        return self._build_operation(
            context,
            "linear_all_reduce",
            calls,
            weights=[self._down_operand],
            forward=[_Collective.ALL_REDUCE],
            backward=[_Collective.ALL_REDUCE],
        )

    def _build_mlp(self, context: _TimingContext) -> TimedOperation:
        full_x, local_x, split_sizes = context.x
        baseline = context.baseline
        sequence_parallel = self.workload.sequence_parallel
        activation = self.workload.activation
        up = self._up
        down = self._down

        def run_cublas(rows: Tensor) -> Tensor:
            intermediate = activate_reference(F.linear(rows, up.weight, up.bias), activation)
            return F.linear(intermediate, down.weight, down.bias)

        def run_baseline() -> Tensor:
            if sequence_parallel:
                return baseline.reduce_scatter(run_cublas(baseline.all_gather(local_x, full_x)))
            return baseline.all_reduce(run_cublas(full_x))

        def run_unfused() -> Tensor:
            intermediate = linear(full_x, self._up_operand, up.bias, activation)
            return linear(intermediate, self._down_operand, down.bias)

        calls: dict[str, Call] = {
            "distgemm": lambda: self._mlp(local_x, split_sizes),
            "baseline": run_baseline,
            "cublas": lambda: run_cublas(full_x),
            "unfused": run_unfused,
        }
        if sequence_parallel:
            forward = [_Collective.ALL_GATHER, _Collective.REDUCE_SCATTER]
            backward = [_Collective.ALL_GATHER, _Collective.REDUCE_SCATTER, _Collective.ALL_GATHER]
        else:
            forward = [_Collective.ALL_REDUCE]
            backward = [_Collective.ALL_REDUCE]
        weights = [self._up_operand, self._down_operand]
        return self._build_operation(context, "mlp", calls, weights=weights, forward=forward, backward=backward)

    def _build_operation(
        self,
        context: _TimingContext,
        name: str,
        calls: dict[str, Call],
        *,
        weights: Sequence[TensorOrQuantized],
        forward: Sequence[_Collective],
        backward: Sequence[_Collective],
    ) -> TimedOperation:
        """Add the communication-only call and the costs to `calls`, given the collectives of each pass."""
        x = context.x
        inputs = [x.local, context.intermediate]
        inputs += [tensor for tensor in (*self._up, *self._down) if tensor is not None]
        inputs += self._mlp.parameters()
        if x.full is not x.local:
            inputs.append(x.full)

        flops = 2.0 * len(x.full) * sum(weight.numel() for weight in weights)
        backward_spec = BackwardSpec(
            inputs=inputs,
            run_transfers=_make_collectives_call(context, backward, transfer_only=True),
            run_collectives=_make_collectives_call(context, backward, transfer_only=False),
            flops=2 * flops,
            sent_bytes=self._count_sent_bytes(x, backward),
        )
        return TimedOperation(
            name=name,
            calls=calls | {"wire": _make_collectives_call(context, forward, transfer_only=True)},
            flops=flops,
            sent_bytes=self._count_sent_bytes(x, forward),
            weight_bytes=sum(weight.nbytes for weight in weights),
            backward_spec=backward_spec,
        )

    def _count_sent_bytes(self, x: _Input, sequence: Sequence[_Collective]) -> float:
        """Return the bytes that one rank sends. An all-reduce counts as a reduce-scatter and an all-gather."""
        bytes_per_phase = x.full.nbytes * (self.group.size - 1) / self.group.size
        phase_count = len(sequence) + sequence.count(_Collective.ALL_REDUCE)
        return bytes_per_phase * phase_count


def _load_and_get_shard(module: ColumnParallelLinear | RowParallelLinear, full: LinearWeights) -> LinearWeights:
    """Load the `full` weights into `module`, and return its local shard as plain tensors."""
    module.load_full(full.weight, full.bias)
    weight = to_local(module.weight).detach().flatten(0, -2)
    bias = None if module.bias is None else to_local(module.bias).detach().flatten()
    return LinearWeights(weight=weight, bias=bias)


def _make_collectives_call(context: _TimingContext, sequence: Sequence[_Collective], transfer_only: bool) -> Call:
    """Return a call that runs the baseline's collectives of `sequence`, on tensors of the activations' size."""
    x = context.x
    baseline = context.baseline
    calls_by_collective: dict[_Collective, Call] = {
        _Collective.ALL_GATHER: lambda: baseline.all_gather(x.local, x.full),
        _Collective.REDUCE_SCATTER: lambda: baseline.reduce_scatter(x.full, transfer_only),
        _Collective.ALL_REDUCE: lambda: baseline.all_reduce(x.full, in_place=False),
    }
    calls = [calls_by_collective[collective] for collective in sequence]
    return lambda: [call() for call in calls]
