"""These classes implement the forward pass of transformers' modules once they are sharded.

Each is mixed into a module's original class. None has an `__init__`: the module's `ModulePlan` sets the annotated
attributes.
"""

from collections.abc import Callable
from functools import cache, partial, partialmethod
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgemm.comm.group import Group
from distgemm.comm.transfer import Slice
from distgemm.compat.torch_modules import has_global_hooks
from distgemm.formats import QuantizedTensor
from distgemm.models.adapters.lora import LoraMixin
from distgemm.models.deferred_logits import defer_logits
from distgemm.models.experts import GLU_ACTIVATIONS, GateSpec, run_experts, to_linear_layout
from distgemm.models.hf_compat.module_classes import derive_class, get_original_forward, swap_class
from distgemm.models.hf_compat.rope_patch import patch_rope
from distgemm.models.hooks import is_unmodified
from distgemm.models.initialization import reset_module
from distgemm.models.packed_projections import PackedProjectionsMixin
from distgemm.models.randomness.mode import set_activations_sharded
from distgemm.nn.attention import HeadPartition
from distgemm.nn.input_checks import check_equal_inputs
from distgemm.nn.quantized_weight import QuantizedWeight, replace_with_quantized, shard_rows
from distgemm.nn.shard_spec import ShardedModule
from distgemm.nn.sharded_linear import ShardedLinear, TokenSharding, run_projection
from distgemm.nn.vocabulary import lookup_local_embeddings
from distgemm.ops.collectives import (
    copy_to_parallel_region,
    gather_from_parallel_region,
    reduce_from_parallel_region,
    scatter_to_parallel_region,
)
from distgemm.ops.fp8 import maybe_wrap_fp8
from distgemm.ops.parallel_linear import is_computed_in_fp16
from distgemm.ops.parallel_spec import REPLICATED, ParallelSpec


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Make `module` an instance of `mixin` as well as of its current class."""
    original_class: type = type(module)
    swap_class(module, _make_mixin_class(mixin, original_class))


@cache
def _make_mixin_class(mixin: type, original_class: Any) -> type:
    forward = get_original_forward(original_class)
    members: dict[str, Any] = {"original_forward": staticmethod(forward)}
    if mixin is AttentionMixin:
        members["fused_rope_forward"] = staticmethod(patch_rope(forward))
    if issubclass(mixin, LocalTensorMixin) and hasattr(original_class, "reset_parameters"):
        members["reset_parameters"] = partialmethod(reset_module, original_class.reset_parameters)
    if mixin is EmbeddingMixin and original_class is not nn.Embedding:
        # A subclass of nn.Embedding scales what its base looks up, so the mixin replaces only that base.
        return derive_class(original_class, (original_class, mixin), members)
    return derive_class(original_class, (mixin, original_class), members)


class LocalTensorMixin(ShardedModule):
    """This mixin runs the module's original forward method on the local shards of its parameters."""

    original_forward: Callable[..., Any]

    def set_quantized_weight(self, name: str, weight: QuantizedTensor) -> None:
        """Replace the parameter `name` with `weight`, its local shard as [..., out_features, in_features]."""
        first_group = next(iter(self.shard_specs[name].shard_dims))
        replace_with_quantized(self, name, QuantizedWeight(weight, first_group))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.original_forward(LocalTensorProxy(self), *args, **kwargs)


class LocalTensorProxy:
    """This is the `self` of an original forward method, on which parameters read as local tensors.

    The module itself keeps its DTensors, since FSDP2 and optimizers need them.
    """

    forward = None  # transformers' checkpointing wrapper reads `type(self).forward`.

    def __init__(self, module: LocalTensorMixin) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        module = self._module
        # A quantized weight is a child module that has a shard spec.
        if name in module._parameters or (name in module._modules and name in module.shard_specs):
            return module.get_local(name)
        method = getattr(type(module), name, None)
        if isinstance(method, FunctionType) and name[0] == "_":
            return partial(method, self)  # The private helpers of a forward method need local tensors too.
        return getattr(module, name)


class AttentionMixin(LocalTensorMixin, PackedProjectionsMixin):
    """This mixin computes attention for the local heads.

    A rank without heads computes one head of zeros, since attention kernels and KV caches need at least one.
    """

    has_no_heads: bool
    fused_rope_forward: Callable[..., Any]

    def get_local(self, name: str) -> Any:
        local_shard = super().get_local(name)
        return F.pad(local_shard, (0, 1)) if self.has_no_heads else local_shard

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.group.size > 1 and torch.is_grad_enabled():
            # The Q, K and V projections share one all-reduce of the input's gradient.
            args = tuple(self.enter_parallel_region(value) for value in args)
            kwargs = {name: self.enter_parallel_region(value) for name, value in kwargs.items()}
        return self.get_forward()(LocalTensorProxy(self) if self.shard_specs else self, *args, **kwargs)

    def get_forward(self) -> Callable[..., Any]:
        """Return transformers' forward method. torch.compile fuses its rotary embedding, and needs no patch for it."""
        return self.original_forward if torch.compiler.is_dynamo_compiling() else self.fused_rope_forward

    def enter_parallel_region(self, value: Any) -> Any:
        """Return `value`, with an all-reduce in its backward pass if it is a tensor that needs a gradient."""
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        parallel_input: Any = copy_to_parallel_region(value, self.group)
        if is_computed_in_fp16(value):
            # Projections then take `value` instead, and all-reduce their partial gradients in FP32.
            parallel_input.replicated_source = (value, self.group)
        return parallel_input


class LinearMixin(LocalTensorMixin, ShardedLinear):
    """This mixin runs an `nn.Linear` or a `Conv1D` as a replicated, column-parallel or row-parallel GEMM."""

    is_transposed = False  # whether the weight is [in_features, out_features]
    is_output_sharded: bool | None = None  # set only in a block that can draw random values
    defers_output = False  # set on the LM head during a training call with labels
    tp_group: Group | None = None  # the model's `tp`, even if this layer is replicated

    def get_weight_and_bias(self) -> tuple[Any, Tensor | None]:
        return to_linear_layout(self.get_local("weight"), self.is_transposed), self.get_local("bias")

    def select_local_features(self, matrix: Tensor, dim: int) -> Tensor:
        """Return this rank's part of `matrix`, whose dimension `dim` has all the features that the layer shards."""
        partition = self.shard_specs["weight"].partition
        return matrix if partition is None else partition.select_local(matrix, dim)

    def adapt_input(self, x: Tensor) -> Tensor:
        """Return the GEMM's input, given the layer's."""
        return x

    def adapt_output(self, output: Tensor) -> Tensor:
        """Return the layer's output, given the GEMM's."""
        return output

    def forward(self, x: Tensor, adapter: LoraMixin | None = None) -> Tensor:
        if self.defers_output:
            return defer_logits(self, x)
        if self.training and self.is_output_sharded is not None:
            set_activations_sharded(self.is_output_sharded)
        x = self.adapt_input(x)
        # Only an FP16 input from `AttentionMixin.enter_parallel_region` has this attribute.
        replicated_source = getattr(x, "replicated_source", None)
        if replicated_source is None:
            output = self.project(x)
        else:
            source, group = replicated_source
            weight, bias = self.get_weight_and_bias()
            spec = ParallelSpec(REPLICATED, group)
            output = run_projection(source, maybe_wrap_fp8(self, weight), bias, None, spec, None)
        return self.adapt_output(output if adapter is None else adapter.add_updates(output, x))


class EmptyShardColumnLinear(LinearMixin):
    """This Q, K or V projection, on a rank without heads, returns one head of zeros."""

    features_per_head: int

    def adapt_output(self, output: Tensor) -> Tensor:
        return F.pad(output, (0, self.features_per_head))


class EmptyShardRowLinear(LinearMixin):
    """This output projection, on a rank without heads, drops the head of zeros and joins the all-reduce."""

    def adapt_input(self, x: Tensor) -> Tensor:
        return x[..., :0]


class ReplicatedKVLinear(LinearMixin):
    """This K or V projection is stored on every rank, and computes only the heads that the local queries use."""

    heads: HeadPartition
    head_dim: int

    def get_weight_and_bias(self) -> tuple[Any, Tensor | None]:
        weight, bias = super().get_weight_and_bias()
        if isinstance(weight, Tensor):  # A quantized weight holds only the local rows.
            weight = self.heads.select_kv_rows(weight, self.head_dim)
        if bias is not None:
            bias = self.heads.select_kv_rows(bias, self.head_dim)
        return weight, bias

    def select_local_features(self, matrix: Tensor, dim: int) -> Tensor:
        return self.heads.select_kv_rows(matrix, self.head_dim)

    def set_quantized_weight(self, name: str, weight: QuantizedTensor) -> None:
        first_head, num_heads = self.heads.kv_heads
        rows_before = first_head * self.head_dim
        num_local_rows = num_heads * self.head_dim
        rows_after = weight.shape[0] - rows_before - num_local_rows
        super().set_quantized_weight(name, shard_rows(weight, (rows_before, num_local_rows, rows_after), 1))

    def adapt_output(self, output: Tensor) -> Tensor:
        return self.heads.repeat_kv(output) if self.heads.num_query_heads else F.pad(output, (0, self.head_dim))


class GatherOutputLinear(LinearMixin):
    """This column-parallel layer all-gathers its output."""

    split_sizes: tuple[int, ...]  # each rank's output features
    gathers_in_training = True  # False for an LM head with gather_logits=False

    def forward(self, x: Tensor, adapter: LoraMixin | None = None) -> Tensor:
        if self.defers_output:
            return defer_logits(self, x, self.split_sizes, self.gathers_in_training)
        output = super().forward(x, adapter)
        group = self.parallel_spec.group
        if group.size > 1 and (self.gathers_in_training or not torch.is_grad_enabled()):
            return gather_from_parallel_region(output, group, self.split_sizes)
        return output


class SplitInputLinear(LinearMixin):
    """This row-parallel layer takes an unsharded input."""

    split_sizes: tuple[int, ...]  # each rank's input features

    def forward(self, x: Tensor, adapter: LoraMixin | None = None) -> Tensor:
        return super().forward(scatter_to_parallel_region(x, self.parallel_spec.group, self.split_sizes), adapter)


class GatedMLPMixin(PackedProjectionsMixin):
    """This mixin runs the gate and up projections as one GEMM, with the activation as its epilogue.

    If either, or the activation, has a hook or has been replaced, the original forward method calls them instead.
    """

    packed_names = ("gate_proj", "up_proj")
    original_forward: Callable[..., Any]
    gate_proj: Any
    down_proj: Any
    act_fn: Any

    def get_activation(self) -> str | None:
        """Return the GEMM epilogue that computes `act_fn(gate) * up`, if there is one."""
        return GLU_ACTIVATIONS.get(type(self._modules["act_fn"]).__name__)

    def forward(self, x: Tensor) -> Tensor:
        activation = self.get_activation()
        can_fuse = activation is not None and self.can_project_jointly() and not has_global_hooks()
        children = (*self.list_packed_layers(), self.act_fn)
        if not can_fuse or self.has_adapters() or not all(map(is_unmodified, children)):
            return self.original_forward(self, x)
        if self.training and self.gate_proj.is_output_sharded:
            set_activations_sharded(True)
        return self.down_proj(self.compute_intermediate(x))

    def compute_intermediate(self, x: Tensor, sharding: TokenSharding | None = None) -> Tensor:
        """Return `act_fn(gate_proj(x)) * up_proj(x)` for all tokens."""
        spec = ParallelSpec(REPLICATED, self.group)
        if self.has_adapters():  # Their updates are added before the activation.
            gate, up = self.project_jointly(x, None, spec, sharding)
            return self.act_fn(gate) * up
        return self.project_jointly(x, self.get_activation(), spec, sharding)


class RMSNormMixin(LocalTensorMixin):
    """This mixin runs Llama's RMS norm as one kernel, where transformers launches eight."""

    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        weight = self.get_local("weight")
        if weight.dtype != x.dtype:
            return super().forward(x)
        return F.rms_norm(x, weight.shape, weight, self.variance_epsilon)


class EmbeddingMixin(LocalTensorMixin, nn.Embedding):
    """This mixin looks up a replicated embedding, or a vocabulary-parallel one if it has a `group`."""

    group: Group | None = None

    def forward(self, ids: Tensor) -> Tensor:
        if self.group is None:
            return F.embedding(ids, self.get_local("weight"), self.padding_idx)
        check_equal_inputs("Embedding", {"input_ids": ids}, self.group)
        weight = self.get_local("weight")
        partial_output = lookup_local_embeddings(ids, weight, self.num_embeddings, self.padding_idx, self.group)
        return reduce_from_parallel_region(partial_output, self.group)


class ExpertsMixin(LocalTensorMixin):
    """This mixin runs stacked experts with `dg.moe`."""

    tp_group: Group | None  # Its ranks pass the same tokens.
    data_group: Group | None  # Its ranks pass different tokens, and dispatch them to each other's experts.
    local_expert_slice: Slice | None  # set if `tp_group` shards the experts, and not their features
    gate_spec: GateSpec

    def get_local(self, name: str) -> Any:
        local_shard = super().get_local(name)
        if name == "down_proj_bias" and self.tp_group and self.local_expert_slice is None:
            # The all-reduce must count the bias once. The other ranks still take part in reducing its gradient.
            bias_scale = 1 if self.tp_group.rank == 0 else 0
            return local_shard * bias_scale
        return local_shard

    def get_dispatch_options(self) -> dict[str, Any]:
        """Return the arguments with which `moe` dispatches tokens among the ranks of `data_group`."""
        return {"group": self.data_group, "num_experts": self.num_experts} if self.data_group else {}

    def get_local_expert_ids(self, expert_ids: Tensor) -> Tensor:
        """Return indices into the local experts. Other ranks' experts get negative ones, which `moe` skips."""
        if self.local_expert_slice is None:
            return expert_ids
        first_expert, num_local_experts = self.local_expert_slice
        return (expert_ids - first_expert).masked_fill(expert_ids >= first_expert + num_local_experts, -1)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        expert_ids = self.get_local_expert_ids(top_k_index)
        ep_options = self.get_dispatch_options()
        experts = LocalTensorProxy(self)
        if self.tp_group and is_computed_in_fp16(hidden_states):
            # With `tp_group`, `moe` all-reduces FP32 partial sums in both passes.
            return run_experts(
                experts, hidden_states, expert_ids, top_k_weights, self.gate_spec, tp_group=self.tp_group, **ep_options
            )
        x = copy_to_parallel_region(hidden_states, self.tp_group)
        routing_weights = copy_to_parallel_region(top_k_weights, self.tp_group)
        partial_output = run_experts(experts, x, expert_ids, routing_weights, self.gate_spec, **ep_options)
        return reduce_from_parallel_region(partial_output, self.tp_group)
