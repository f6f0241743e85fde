"""This module decides which models, and which of their calls, use fused decoder layers and sequence parallelism.

Nothing here communicates. So whether a call shards its tokens must depend only on what is equal on all ranks.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from distgemm.comm.group import Group
from distgemm.compat.torch_modules import get_child_table, has_global_hooks
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.models import mixins
from distgemm.models.adapters.lora import get_base_layer
from distgemm.models.decoder.experts import is_supported_moe_block
from distgemm.models.decoder.layer import CallPlan, FusedDecoderLayer, LayerPart
from distgemm.models.decoder.token_partition import TokenPartition
from distgemm.models.hooks import RECORDING_HOOK_MODULE, is_unmodified
from distgemm.models.packed_projections import PackedProjectionsMixin

MIN_TOKENS = 1024  # Smaller calls are bound by latency, where one all-reduce beats two collectives.

# These families have Llama's decoder layer, and nothing in them mixes tokens but attention itself.
DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
MOE_FAMILIES = ("mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss")
SUPPORTED_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in DENSE_FAMILIES + MOE_FAMILIES}
QKV_NAMES = ("q_proj", "k_proj", "v_proj")
FSDP_HOOK_MODULE = "torch.distributed.fsdp"


def fuse_decoder_layers(model: Any, *, sequence_parallel: bool) -> None:
    """Make a sharded model's calls use `FusedDecoderLayer`, if its architecture is supported."""
    decoder = model.base_model
    if model.tp is None or not _is_supported_forward(type(decoder).forward):
        return
    if not all(_is_supported_layer(layer) for layer in decoder.layers):
        return
    for layer in decoder.layers:
        mixins.add_mixin(layer, FusedDecoderLayer)
        layer.parts = tuple(
            LayerPart(None if parent is layer else parent, name, child)
            for parent in layer.modules()
            for name, child in parent.named_children()
        )
        if all(hasattr(layer.self_attn, name) for name in QKV_NAMES):  # Latent attention has other projections.
            layer.self_attn.packed_names = QKV_NAMES
    sequence_group = model.tp if sequence_parallel and model.tp.size > 1 else None
    decoder.register_forward_pre_hook(CallPlanHook(sequence_group), with_kwargs=True)


@dataclass(frozen=True)
class CallPlanHook:
    """This forward pre-hook of a decoder adds the argument `call_plan`, which the decoder gives to its layers."""

    sequence_group: Group | None  # the ranks that share a large call's tokens

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def is_requested(option: str) -> bool:
            value = kwargs.get(option)
            return bool(getattr(decoder.config, option, False) if value is None else value)

        batch_shape = self._get_batch_shape_to_shard(args, kwargs)
        if batch_shape is None and torch.compiler.is_compiling():  # The compiler fuses transformers' own layer.
            return None
        layers = list(decoder.layers)[: decoder.config.num_hidden_layers]
        is_large = batch_shape is not None
        shards_tokens = is_large and not is_requested("output_hidden_states") and _can_exchange_shards(layers)
        if is_requested("output_attentions") or has_global_hooks():
            return None
        if not all(_can_bypass_children(layer, allows_adapters=shards_tokens) for layer in layers):
            return None
        plan = CallPlan()
        if batch_shape and shards_tokens:
            assert self.sequence_group is not None
            plan = CallPlan(
                partition=TokenPartition(self.sequence_group, batch_shape),
                first_layer=layers[0],
                last_layer=layers[-1],
                records_router_logits=is_requested("output_router_logits"),
            )
        return args, {**kwargs, "call_plan": plan}

    def _get_batch_shape_to_shard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int] | None:
        """Return the call's batch size and sequence length, if it is large enough for sequence parallelism."""
        # Batch invariance rules out a path that depends on the token count.
        if self.sequence_group is None or is_batch_invariant():
            return None
        inputs = args[0] if args else kwargs.get("input_ids")
        if inputs is None:
            inputs = kwargs.get("inputs_embeds")
        if inputs is None or inputs.dim() < 2 or inputs.shape[0] * inputs.shape[1] < MIN_TOKENS:
            return None
        return inputs.shape[0], inputs.shape[1]


def _is_supported_forward(forward: Any) -> bool:
    return inspect.unwrap(forward).__module__ in SUPPORTED_MODULES


def _is_supported_layer(layer: Any) -> bool:
    """Return whether the layer is transformers' own, and verification has left none of its blocks replicated."""
    if not (_is_supported_forward(type(layer).forward) and isinstance(layer.self_attn, mixins.AttentionMixin)):
        return False
    norms = layer.input_layernorm, layer.post_attention_layernorm
    if not all(isinstance(norm, mixins.LocalTensorMixin) for norm in norms):
        return False
    if not all(_is_supported_forward(module.original_forward) for module in (layer.self_attn, *norms)):
        return False
    mlp = layer.mlp
    is_moe = _is_supported_forward(type(mlp).forward) and is_supported_moe_block(mlp)
    return is_moe or isinstance(mlp, mixins.GatedMLPMixin)


def _can_bypass_children(layer: Any, *, allows_adapters: bool) -> bool:
    """Return whether the layer still has the parts that were sharded, unmodified. Users change models at any time."""
    if not isinstance(layer, FusedDecoderLayer):
        return False
    for parent, name, module in layer.parts:
        child: Any = get_child_table(layer if parent is None else parent).get(name)
        if child is not module and not (allows_adapters and get_base_layer(child) is module and is_unmodified(child)):
            return False
        if not is_unmodified(module, (RECORDING_HOOK_MODULE,)):
            return False
        if isinstance(module, PackedProjectionsMixin) and module.packed_names and not module.can_project_jointly():
            return False
    return True


def _can_exchange_shards(layers: list[Any]) -> bool:
    """Return whether nothing but the next layer reads a layer's output. FSDP2's hooks do not read its values."""
    if not layers or len({id(layer) for layer in layers}) < len(layers):
        return False
    return all(is_unmodified(layer, (RECORDING_HOOK_MODULE, FSDP_HOOK_MODULE)) for layer in layers)
