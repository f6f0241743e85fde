"""This module runs a decoder layer of Llama's structure without calling its children:

    norm       | QKV GEMM     | attention | output GEMM
    add + norm | gate/up GEMM | down GEMM | add

With sequence parallelism, a rank holds the hidden states of its own tokens only, as [local_tokens, hidden_size], from
the first layer's input to the last layer's output. The first GEMM of each block then overlaps with an all-gather, and
the last with a reduce-scatter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distgemm.compat.torch_modules import get_child_table
from distgemm.models import mixins
from distgemm.models.decoder.experts import run_moe_block
from distgemm.models.decoder.token_partition import TokenPartition, TokenShardProxy
from distgemm.ops.collectives import copy_to_parallel_region
from distgemm.ops.norm import add_rms_norm
from distgemm.ops.norm_linear import try_norm_linear
from distgemm.ops.parallel_linear import get_compute_dtype, is_computed_in_fp16
from distgemm.ops.parallel_spec import LOCAL, REPLICATED, ParallelSpec


class CallPlan:
    """A plan holds the decisions for one call of the decoder.

    It is an argument of each layer, so activation checkpointing recomputes a layer with the same plan.

    Attributes:
        partition: how the tokens are sharded, or None if every rank holds all of them.
        first_layer: the layer that scatters its input.
        last_layer: the layer that gathers its output.
        records_router_logits: whether the caller asked for them.
    """

    def __init__(
        self,
        partition: TokenPartition | None = None,
        first_layer: nn.Module | None = None,
        last_layer: nn.Module | None = None,
        records_router_logits: bool = False,
    ) -> None:
        self.partition = partition
        self.first_layer = first_layer
        self.last_layer = last_layer
        self.records_router_logits = records_router_logits


class LayerPart(NamedTuple):
    """This record names a descendant that a layer had when it was sharded."""

    parent: nn.Module | None  # None for the layer itself, which must not be part of a reference cycle
    name: str
    module: nn.Module


class FusedDecoderLayer(nn.Module):
    """This mixin runs a decoder layer with fused operations if it is given a plan, and otherwise as it was written."""

    original_forward: Callable[..., Tensor]
    parts: tuple[LayerPart, ...]

    def forward(self, hidden_states: Tensor, *args: Any, call_plan: CallPlan | None = None, **kwargs: Any) -> Tensor:
        if call_plan is None:
            return self.original_forward(self, hidden_states, *args, **kwargs)
        partition = call_plan.partition
        if partition and self is call_plan.first_layer:
            hidden_states = partition.scatter_tokens(hidden_states.flatten(0, 1))

        children = get_child_table(self)
        attention_norm = _NormStep(children["input_layernorm"], hidden_states, None, partition)
        update, residual = _run_attention(children["self_attn"], attention_norm, kwargs)
        mlp_norm = _NormStep(children["post_attention_layernorm"], update, residual, partition)
        update, residual = _run_mlp(children["mlp"], mlp_norm, call_plan)
        hidden_states = residual + update

        if partition and self is call_plan.last_layer:
            hidden_states = partition.gather_tokens(hidden_states).unflatten(0, partition.batch_shape)
        return hidden_states


class _NormStep:
    """This is the residual add and the norm ahead of a block. Both methods also return the new residual."""

    def __init__(self, norm: Any, x: Tensor, residual: Tensor | None, partition: TokenPartition | None) -> None:
        self.norm = norm
        self.x = x
        self.residual = residual
        self.partition = partition

    def normalize(self) -> tuple[Tensor, Tensor]:
        """Return the block's input."""
        norm = self.norm
        partition = self.partition
        if not isinstance(norm, mixins.RMSNormMixin):
            residual = self.x if self.residual is None else self.residual + self.x
            normalized = (
                norm.original_forward(TokenShardProxy(norm, partition), residual) if partition else norm(residual)
            )
            return normalized, residual
        weight = norm.get_local("weight")
        weight = partition.share_parameter(weight) if partition else weight
        return add_rms_norm(self.x, self.residual, weight, norm.variance_epsilon, get_compute_dtype(self.x))

    def project(self, block: Any, activation: str | None, spec: ParallelSpec) -> tuple[Any, Tensor]:
        """Return the outputs of the block's packed layers, for all tokens."""
        norm = self.norm
        if not (self.partition or torch.is_grad_enabled()) and isinstance(norm, mixins.RMSNormMixin):
            norm_arguments = self.x, self.residual, norm.get_local("weight"), norm.variance_epsilon
            weights, biases = block.get_packed_operands()
            if results := try_norm_linear(*norm_arguments, weights, biases, activation):
                return results
        x, residual = self.normalize()
        if spec is LOCAL:
            x = copy_to_parallel_region(x, block.group)
        sharding = self.partition.sharding if self.partition else None
        return block.project_jointly(x, activation, spec, sharding), residual


def _run_attention(attention: Any, norm_step: _NormStep, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the attention block's output and the new residual. transformers' forward method runs, on a proxy."""
    partition = norm_step.partition
    proxy: Any = mixins.LocalTensorProxy(attention)
    if partition:
        output_layer = attention.o_proj
        proxy.o_proj = lambda x: output_layer.project(output_layer.adapt_input(x.flatten(0, 1)), partition.sharding)

    # Without a partition, the backward pass has the collectives of `AttentionMixin.forward`, which a rank with a hook
    # runs instead. In FP16 that has one for each projection.
    has_fp16_collectives = attention.group.size > 1 and torch.is_grad_enabled() and is_computed_in_fp16(norm_step.x)
    if not attention.packed_names or (has_fp16_collectives and not partition):
        x, residual = norm_step.normalize()
        if partition:
            x = partition.gather_tokens(x).unflatten(0, partition.batch_shape)
        x = attention.enter_parallel_region(x) if attention.group.size > 1 else x
        return attention.get_forward()(proxy, hidden_states=x, **kwargs)[0], residual

    spec = ParallelSpec(REPLICATED, attention.group) if partition else LOCAL
    outputs, residual = norm_step.project(attention, None, spec)
    if partition:
        outputs = [output.unflatten(0, partition.batch_shape) for output in outputs]
    layers = attention.list_packed_layers()
    query, key, value = (layer.adapt_output(output) for layer, output in zip(layers, outputs, strict=True))
    if value.requires_grad:  # Attention saves it, and a view would keep the queries and keys before RoPE alive.
        value = value.contiguous()
    proxy.q_proj = lambda _: query
    proxy.k_proj = lambda _: key
    proxy.v_proj = lambda _: value
    # With the projections done, attention reads only the leading dimensions of its input.
    return attention.get_forward()(proxy, hidden_states=query, **kwargs)[0], residual


def _run_mlp(mlp: Any, norm_step: _NormStep, call_plan: CallPlan) -> tuple[Tensor, Tensor]:
    """Return the output of the MLP or the MoE block, and the new residual."""
    partition = call_plan.partition
    if isinstance(mlp, mixins.GatedMLPMixin):
        if partition:
            x, residual = norm_step.normalize()
            intermediate = mlp.compute_intermediate(x, partition.sharding)
            return mlp.down_proj.project(intermediate, partition.sharding), residual
        intermediate, residual = norm_step.project(mlp, mlp.get_activation(), ParallelSpec(REPLICATED, mlp.group))
        return mlp.down_proj.project(intermediate), residual
    x, residual = norm_step.normalize()
    output = run_moe_block(mlp, x, partition, call_plan.records_router_logits) if partition else mlp(x)
    if isinstance(output, tuple):  # gpt-oss also returns the routing weights.
        output = output[0]
    return output.view(x.shape), residual
