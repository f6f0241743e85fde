"""This module checks and times one decoder layer on several ranks, against the same shards without overlap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distgemm.bench.layers.base import AccuracyResult, LayerBenchmark
from distgemm.bench.layers.baseline_collectives import BaselineCollectives
from distgemm.bench.layers.decoder import BYTE_VOCABULARY_SIZE, META, DecoderConfig, build_model
from distgemm.bench.layers.moe import scale_down_experts
from distgemm.bench.layers.operation import TimedOperation
from distgemm.bench.layers.serial_layer import BlockBoundary, Linear, SerialLayer, run_torch_linear
from distgemm.bench.results import DECODER_OPERATIONS
from distgemm.bench.timing import Call
from distgemm.bench.workload import Workload
from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes, sizes_to_slices
from distgemm.models import parallelize
from distgemm.models.decoder.layer import CallPlan, FusedDecoderLayer
from distgemm.models.decoder.selection import MIN_TOKENS
from distgemm.models.decoder.token_partition import TokenPartition
from distgemm.nn.shard_spec import iter_shard_specs
from distgemm.ops.collectives import apply_with_backward
from distgemm.ops.linear import linear
from distgemm.spawn.simulated_peers import SCALE

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
TRANSFERS_PER_PASS = 4  # two all-reduces, each as a reduce-scatter and an all-gather


class ParallelDecoderBenchmark(LayerBenchmark):
    """This benchmark holds a sharded decoder layer with random weights, which runs as one in the middle of a model.

    An MoE layer has `ep` on the ranks of `tp`, if that gives each of them an expert.

    Attributes:
        unsupported_reason: why the layer cannot be timed, or None.
    """

    def __init__(self, group: Group, workload: Workload, decoder: DecoderConfig) -> None:
        super().__init__(group, workload)
        config = decoder.config | {"first_k_dense_replace": 0, "mlp_only_layers": []}  # so that the layer has experts
        if workload.experts and group.mode == "scale":
            self.workload = scale_down_experts(workload, group.size)
            config |= {key: self.workload.experts for key in EXPERT_COUNT_KEYS if key in config}
        shards_experts = 0 not in chunk_sizes(self.workload.experts or 0, group.size)
        model = build_model(DecoderConfig(config, layer_count=1), self.dtype, BYTE_VOCABULARY_SIZE, META)
        model = parallelize(model, tp=group, ep=group if shards_experts else None)

        layers: list[Any] = [module for module in model.modules() if isinstance(module, FusedDecoderLayer)]
        self.unsupported_reason = None
        if workload.format:
            self.unsupported_reason = f"format={workload.format!r} has no baseline without overlap"
        elif not layers or not layers[0].self_attn.packed_names:
            self.unsupported_reason = f"{type(model).__name__} does not have Llama's layer with Q, K and V projections"
        else:
            self._layer = layers[0]
            self._initialize_weights()
            self._rotary_embedding = type(model.base_model.rotary_emb)(model.config).to(group.device)
            self._serial_layer = SerialLayer(self._layer, self.dtype)

    @torch.no_grad()
    def check_output(self, tokens: int) -> AccuracyResult:
        """Compare the layer with the serial one in higher precision.

        The error is that of the median token, because rounding may route a few tokens to other experts.
        """
        group = self.group
        full_x, local_x, plan = self._make_inputs(tokens)
        actual = self._layer(local_x, call_plan=plan, **self._make_arguments(tokens, self.dtype)).flatten(0, -2)
        is_simulated = group.mode == "scale"
        if is_simulated:  # each peer has this rank's tokens and weights
            x = local_x
            boundary = BlockBoundary(
                enter=lambda rows: rows.repeat(group.size, 1),
                leave=lambda partial: partial.unflatten(0, (group.size, -1)).sum(0),
            )
        else:
            x = full_x
            boundary = BlockBoundary(lambda rows: rows, lambda partial: collectives.all_reduce(partial, group))

        def run_serial(layer: SerialLayer, dtype: torch.dtype) -> Tensor:
            arguments = self._make_arguments(tokens, dtype)
            output = layer.run(x.to(dtype), arguments, boundary, run_torch_linear, mirrors_experts=is_simulated)
            return plan.partition.scatter_tokens(output) if plan.partition and not is_simulated else output

        expected = run_serial(SerialLayer(self._layer, self.reference_dtype), self.reference_dtype)

        def compute_median_error(output: Tensor) -> float:
            return ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()

        torch_error = compute_median_error(run_serial(self._serial_layer, self.dtype))
        return AccuracyResult(token_count=tokens, error=compute_median_error(actual), torch_error=torch_error)

    def build_operation(self, pass_name: str, tokens: int) -> TimedOperation:
        """Return the calls of "prefill", or of "train", which is a forward and a backward pass."""
        group = self.group
        is_training = pass_name == "train"
        full_x, local_x, plan = self._make_inputs(tokens)
        arguments = self._make_arguments(tokens, self.dtype)
        split_sizes = TokenPartition(group, (1, tokens)).split_sizes
        baseline = BaselineCollectives(group, split_sizes, full_x)
        first_row, row_count = sizes_to_slices(split_sizes)[group.rank]

        def select_rows(rows: Tensor) -> Tensor:
            return rows[first_row : first_row + row_count]

        def get_all_rows(_: Tensor) -> Tensor:
            return full_x.detach()

        serial = BlockBoundary(
            enter=lambda rows: apply_with_backward(rows, torch.Tensor.detach, baseline.all_reduce),
            leave=lambda partial: apply_with_backward(partial, baseline.all_reduce, torch.Tensor.detach),
        )
        # This has the computation of sequence parallelism, and none of its communication.
        isolated = BlockBoundary(
            enter=lambda rows: apply_with_backward(rows, get_all_rows, select_rows),
            leave=lambda partial: apply_with_backward(partial, select_rows, get_all_rows),
        )

        def make_serial_call(x: Tensor, boundary: BlockBoundary, run_linear: Linear) -> Call:
            layer = self._serial_layer
            return _make_call(lambda x: layer.run(x, arguments, boundary, run_linear), x, layer.parameters, is_training)

        def run_transfers() -> None:
            for _ in range(transfer_count // 2):
                baseline.reduce_scatter(full_x, transfer_only=True)
                baseline.all_gather(select_rows(full_x), full_x)

        transfer_count = TRANSFERS_PER_PASS * (2 if is_training else 1)
        parameters = list(self._layer.parameters())
        calls = {
            "distgemm": _make_call(
                lambda x: self._layer(x, call_plan=plan, **arguments), local_x, parameters, is_training
            ),
            "baseline": make_serial_call(full_x, serial, run_torch_linear),
            "cublas": make_serial_call(select_rows(full_x), isolated, run_torch_linear),
            "unfused": make_serial_call(select_rows(full_x), isolated, linear),
            "wire": run_transfers,
        }
        return TimedOperation(
            name=DECODER_OPERATIONS[pass_name],
            calls=calls,
            flops=self._count_forward_flops(tokens) * (3 if is_training else 1),
            sent_bytes=transfer_count * full_x.nbytes * (group.size - 1) / group.size,
            weight_bytes=sum(parameter.nbytes for parameter in self._serial_layer.parameters),
        )

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Give the layer, which is on the meta device, values that keep the activations' magnitude."""
        self._layer.to_empty(device=self.group.device)
        for seed, (module, name, spec) in enumerate(iter_shard_specs(self._layer)):
            values = self._draw_normal(*spec.original_shape, seed=seed)
            is_vector = len(spec.original_shape) == 1
            values = values.div_(8).add_(int("norm" in spec.source_name)) if is_vector else values
            spec.load_parameter(getattr(module, name), values if is_vector else values.div_(self.workload.hidden**0.5))

    def _make_inputs(self, tokens: int) -> tuple[Tensor, Tensor, CallPlan]:
        """Return all tokens' hidden states, the layer's input, and the plan that the decoder would make."""
        full_x = self._draw_normal(tokens, self.workload.hidden, seed=0)
        represented_tokens = tokens * SCALE if self.group.mode == "scale" else tokens
        if represented_tokens < MIN_TOKENS:
            return full_x, full_x[None], CallPlan()
        partition = TokenPartition(self.group, (1, tokens))
        return full_x, partition.scatter_tokens(full_x), CallPlan(partition)

    def _make_arguments(self, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
        """Return the layer's keyword arguments for one causal sequence."""
        positions = torch.arange(tokens, device=self.group.device)[None]
        position_embeddings = self._rotary_embedding(positions.to(dtype), positions)
        return {"position_embeddings": position_embeddings, "attention_mask": None}

    def _count_forward_flops(self, tokens: int) -> float:
        """Return this rank's FLOPs in the GEMMs and in causal attention."""
        active_fraction = (self.workload.top_k or 1) / (self.workload.experts or 1)
        active_weights = sum(
            weight.numel() * (active_fraction if weight.dim() == 3 else 1)
            for weight in self._serial_layer.parameters
            if weight.dim() > 1
        )
        query_features = len(self._layer.self_attn.get_packed_operands()[0][0])
        return 2.0 * tokens * (active_weights + tokens * query_features)


def _make_call(forward: Callable[[Tensor], Tensor], x: Tensor, parameters: Sequence[Tensor], is_training: bool) -> Call:
    """Return a call of `forward` on x, which in training also computes all gradients."""
    x = x.detach().requires_grad_(is_training)
    grad_output = torch.randn_like(x)

    def run_passes() -> Any:
        with torch.set_grad_enabled(is_training):
            output = forward(x)
            return torch.autograd.grad(output, [x, *parameters], grad_output) if is_training else output

    return run_passes
