"""This module plans the sharding of one block: attention, an MLP or experts. It modifies no module."""

import re
from dataclasses import replace
from typing import Any, NoReturn

from torch import nn

from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes, sizes_to_slices
from distgemm.models import mixins
from distgemm.models.experts import GLU_ACTIVATIONS, get_gate_spec
from distgemm.models.hf_compat.module_classes import has_same_bytecode
from distgemm.models.module_plan import ModulePlan
from distgemm.models.tp_styles import (
    KV_PROJECTION_NAMES,
    Style,
    Styles,
    get_feature_count,
    get_feature_dim,
    is_attention,
    is_linear,
    is_transposed_linear,
)
from distgemm.nn.attention import HeadPartition
from distgemm.nn.shard_spec import ShardedModule, ShardSpec, count_aligned_units
from distgemm.ops.parallel_spec import ParallelMode, ParallelSpec, make_row_spec

STANDALONE_STYLES = (Style.COLUMN_GATHER_OUTPUT, Style.ROW_SPLIT_INPUT)  # The input and the output are unsharded.
MLP_STYLES = (Style.COLUMN, Style.ROW)
ATTENTION_STYLES = (*MLP_STYLES, Style.FUSED_QKV, Style.REPLICATED, Style.BY_HEAD, None)
LINEAR_STYLES = (*MLP_STYLES, Style.FUSED_QKV, *STANDALONE_STYLES)


class BlockPlanner:
    """A planner holds a plan for `root` and each submodule. All tensors start replicated, and `shard_*` shards some.

    Attributes:
        alignment: the feature count that each shard of an MLP is a multiple of, if the full size is.
        groups: the distinct groups, in the order of the DTensors' mesh dimensions.
        data_group: `ep` if its ranks pass different tokens, and otherwise None.
        paths: the name of each module in `root`.
        module_plans: the plan of each module.
    """

    def __init__(
        self, root: nn.Module, config: Any, tp: Group | None, ep: Group | None, alignment: int, lm_head: Any = None
    ) -> None:
        self.tp = tp
        self.ep = ep
        self.alignment = alignment
        self.config = config
        self.lm_head = lm_head
        self.groups = [group for group in dict.fromkeys((ep, tp)) if group]
        self.data_group = None if ep is tp else ep
        self.paths = {module: path for path, module in root.named_modules()}
        self._state_dict_keys = set(root.state_dict())
        self.module_plans = {module: self._plan_replicated(module) for module in self.paths}

    def shard_block(self, block: Any, styles: Styles, tp: Group) -> None:
        """Shard a block for which `get_unsupported_reason` returns None."""
        if Style.ROW in styles.values():
            if is_attention(block):
                self._shard_attention(block, styles, tp)
            else:
                self._shard_mlp(block, styles, tp)
        for name, style in styles.items():
            if style in STANDALONE_STYLES:
                self._shard_standalone_linear(getattr(block, name), tp, is_row=style == Style.ROW_SPLIT_INPUT)

    def shard_experts(self, experts: Any) -> None:
        """Shard stacked experts: `ep` shards the experts, and a distinct `tp` shards their intermediate features."""
        plan = self.module_plans[experts]
        gate_spec = get_gate_spec(experts)
        feature_group = None if self.ep is self.tp else self.tp
        gate_up_dim = 2 if experts.is_transposed else 1
        down_dim = 1 if experts.is_transposed else 2
        num_experts = len(experts.down_proj)
        intermediate_size = experts.down_proj.shape[down_dim]
        num_units = count_aligned_units(intermediate_size, self.alignment)
        if feature_group:
            description = f"{intermediate_size} intermediate features, in units of {intermediate_size // num_units},"
            self._check_no_empty_shard(experts, description, num_units, "tp", feature_group)
        local_experts = None
        if self.ep and self.ep is self.tp:
            self._check_no_empty_shard(experts, f"{num_experts} experts", num_experts, "ep", self.ep)
            local_experts = sizes_to_slices(chunk_sizes(num_experts, self.ep.size))[self.ep.rank]

        num_gate_up_sections = 1 if gate_spec.interleaved else 2
        for name, replicated_spec in plan.shard_specs.items():
            # An expert receives the tokens of all ranks of `ep`, so its gradient needs no reduction over them.
            spec = replace(replicated_spec, grad_reduce_groups=()).shard_dim_in_units(0, num_experts, self.ep)
            if name == "gate_up_proj":
                spec = spec.shard_dim_in_units(gate_up_dim, num_units, feature_group, num_gate_up_sections)
            elif name == "gate_up_proj_bias":
                spec = spec.shard_dim_in_units(1, num_units, feature_group, num_gate_up_sections)
            elif name == "down_proj":
                spec = spec.shard_dim_in_units(down_dim, num_units, feature_group)
            else:
                spec = spec.add_grad_reduction(feature_group)
            plan.shard_specs[name] = spec
        plan.set_mixin(
            mixins.ExpertsMixin,
            tp_group=self.tp,
            data_group=self.data_group,
            local_expert_slice=local_experts,
            gate_spec=gate_spec,
        )

    def _plan_replicated(self, module: nn.Module) -> ModulePlan:
        """Return the plan that replicates the module's own tensors on all ranks."""
        parameters = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False))
        specs = {}
        for name, tensor in (parameters | buffers).items():
            shape = tuple(tensor.shape)
            if tensor.dim() > 1 and tensor.numel() == 0:
                self._raise_cannot_shard(module, f"its {name} has shape {list(shape)}: the config gives it a size of 0")
            source_name = f"{self.paths[module]}.{name}".lstrip(".")
            if source_name in self._state_dict_keys:
                spec = ShardSpec.create(shape, dict.fromkeys(self.groups), source_name)
                specs[name] = spec.add_grad_reduction(self.data_group)

        plan = ModulePlan(shard_specs=specs)
        if not parameters:
            if specs:
                plan.set_mixin(ShardedModule)
        elif _is_plain_embedding(module):
            plan.set_mixin(mixins.EmbeddingMixin)
        elif is_linear(module):
            plan.set_mixin(mixins.LinearMixin, is_transposed=is_transposed_linear(module))
            if module is self.lm_head or self.paths[module].endswith((".gate", ".router")):
                plan.attributes["uses_fp8"] = None
        elif has_same_bytecode(module, "LlamaRMSNorm"):
            plan.set_mixin(mixins.RMSNormMixin)
        else:
            plan.set_mixin(mixins.LocalTensorMixin)
        return plan

    def _shard_linear(
        self, linear: Any, num_units: int, tp: Group | None, is_row: bool, num_sections: int = 1
    ) -> ModulePlan:
        """Shard the input features of a row-parallel layer, or the output features of a column-parallel one."""
        num_features = get_feature_count(linear, is_input=is_row)
        total_units = num_units * num_sections
        if num_features % total_units:
            self._raise_cannot_shard(linear, f"{num_features} features do not divide into {total_units} heads or units")
        plan = self.module_plans[linear]
        specs = plan.shard_specs
        feature_dim = get_feature_dim(linear, is_input=is_row)
        specs["weight"] = specs["weight"].shard_dim_in_units(feature_dim, num_units, tp, num_sections)
        if is_row:
            plan.attributes["parallel_spec"] = make_row_spec(tp)
        elif "bias" in specs:
            specs["bias"] = specs["bias"].shard_dim_in_units(0, num_units, tp, num_sections)
        return plan

    def _shard_standalone_linear(self, linear: Any, tp: Group, is_row: bool) -> None:
        """Shard a layer whose input and output stay unsharded."""
        num_features = get_feature_count(linear, is_input=is_row)
        plan = self._shard_linear(linear, num_features, tp, is_row)
        mixin = mixins.SplitInputLinear if is_row else mixins.GatherOutputLinear
        plan.set_mixin(mixin, split_sizes=chunk_sizes(num_features, tp.size))
        plan.attributes.setdefault("parallel_spec", ParallelSpec(ParallelMode.REPLICATED, tp))

    def _shard_mlp(self, block: Any, styles: Styles, tp: Group) -> None:
        """Shard the intermediate features, and fuse the gate and up layers if the block is Llama's MLP."""
        is_row_by_linear = {getattr(block, name): style == Style.ROW for name, style in styles.items()}
        intermediate_size = min(get_feature_count(linear, is_row) for linear, is_row in is_row_by_linear.items())
        num_units = count_aligned_units(intermediate_size, self.alignment)
        for linear, is_row in is_row_by_linear.items():
            plan = self._shard_linear(linear, num_units, tp, is_row)
            plan.attributes.setdefault("parallel_spec", ParallelSpec(ParallelMode.REPLICATED, tp))
        if has_same_bytecode(block, "LlamaMLP") and type(block.act_fn).__name__ in GLU_ACTIVATIONS:
            self.module_plans[block].set_mixin(mixins.GatedMLPMixin, group=tp)

    def _shard_attention(self, block: Any, styles: Styles, tp: Group) -> None:
        """Shard the query heads, and the KV heads too if no two ranks use the same one."""
        # transformers' attention classes have no common base, so any of these attributes may be absent.
        num_heads = getattr(block, "num_heads", None) or getattr(block, "config", self.config).num_attention_heads
        queries_per_kv_head = getattr(block, "num_key_value_groups", 1)
        if queries_per_kv_head < 1:
            self._raise_cannot_shard(
                block, f"the config gives it {num_heads} heads, which must be a multiple of its KV heads"
            )
        num_kv_heads = num_heads // queries_per_kv_head
        heads = HeadPartition.create(num_heads, num_kv_heads, tp.rank, tp.size)
        has_no_heads = heads.num_query_heads == 0
        plan = self.module_plans[block]
        plan.set_mixin(mixins.AttentionMixin, group=tp, has_no_heads=has_no_heads)
        plan.attributes |= _get_local_head_attributes(block, heads, num_heads)

        for name, style in styles.items():
            member = getattr(block, name)
            is_kv = name in KV_PROJECTION_NAMES
            if style == Style.BY_HEAD:
                plan.shard_specs[name] = plan.shard_specs[name].shard_dim_in_units(0, num_heads, tp)
            elif style in (Style.REPLICATED, None):
                # A member without a style is assumed to act on each head separately. Verification checks that.
                self._add_grad_reduction(block, name, tp)
            elif is_kv and not heads.kv_is_sharded:
                head_dim = get_feature_count(member, is_input=False) // num_kv_heads
                member_plan = self._shard_linear(member, num_kv_heads, tp=None, is_row=False)
                member_plan.set_mixin(mixins.ReplicatedKVLinear, heads=heads, head_dim=head_dim)
                self._add_grad_reduction(block, name, tp)
            else:
                num_units = num_kv_heads if is_kv else num_heads
                num_sections = 3 if style == Style.FUSED_QKV else 1
                member_plan = self._shard_linear(member, num_units, tp, style == Style.ROW, num_sections)
                if has_no_heads and style == Style.ROW:
                    member_plan.set_mixin(mixins.EmptyShardRowLinear)
                elif has_no_heads:
                    features_per_head = get_feature_count(member, is_input=False) // num_units
                    member_plan.set_mixin(mixins.EmptyShardColumnLinear, features_per_head=features_per_head)

    def _add_grad_reduction(self, block: nn.Module, member_name: str, tp: Group) -> None:
        """All-reduce over `tp` the gradients of a block's parameter, or of all the parameters of one child."""
        member = getattr(block, member_name)
        if isinstance(member, nn.Module):
            tensors = [(module, name) for module in member.modules() for name in self.module_plans[module].shard_specs]
        else:
            tensors = [(block, member_name)]
        for module, name in tensors:
            specs = self.module_plans[module].shard_specs
            specs[name] = specs[name].add_grad_reduction(tp)

    def _check_no_empty_shard(
        self, module: nn.Module, description: str, num_units: int, group_name: str, group: Group
    ) -> None:
        """Raise ValueError, listing the group sizes that work, if a rank of `group` would get none of the units."""
        split_sizes = list(chunk_sizes(num_units, group.size))
        if 0 not in split_sizes:
            return
        max_size = min(num_units, 2 * group.size)
        valid_sizes = [size for size in range(1, max_size + 1) if 0 not in chunk_sizes(num_units, size)]
        self._raise_cannot_shard(
            module,
            f"with {group_name}.size={group.size}, {description} are sharded as {split_sizes}, but no shard may be "
            f"empty; use {group_name}.size in {valid_sizes}",
        )

    def _raise_cannot_shard(self, module: nn.Module, reason: str) -> NoReturn:
        raise ValueError(f"cannot shard {self.paths[module]} ({type(module).__name__}): {reason}")


def get_unsupported_reason(block: Any, styles: Styles) -> str | None:
    """Return the reason why `BlockPlanner` cannot shard a block with these styles, or None if it can."""
    for name, style in styles.items():
        member = getattr(block, name)
        if style in LINEAR_STYLES and not is_linear(member):
            return f"{name} has the style {style}, but is a {type(member).__name__}, not an nn.Linear"
    if Style.COLUMN not in styles.values() and Style.ROW not in styles.values():
        return None
    supported_styles = ATTENTION_STYLES if is_attention(block) else MLP_STYLES
    for name, style in styles.items():
        if style not in supported_styles:
            return f"{name} has the style {style}, which is not supported in a block with colwise and rowwise layers"
    num_row_layers = list(styles.values()).count(Style.ROW)
    if num_row_layers != 1:
        return f"it has {num_row_layers} rowwise layers, and sharding needs exactly 1"
    if not is_attention(block):
        sizes = {name: get_feature_count(getattr(block, name), style == Style.ROW) for name, style in styles.items()}
        if len(set(sizes.values())) > 1:
            return f"its layers have unequal intermediate sizes: {sizes}"
    return None


def _is_plain_embedding(module: nn.Module) -> bool:
    """Return whether `module` is an embedding with none of the options that `EmbeddingMixin` lacks."""
    return isinstance(module, nn.Embedding) and not (module.max_norm or module.sparse or module.scale_grad_by_freq)


def _get_local_head_attributes(attention: nn.Module, heads: HeadPartition, num_heads: int) -> dict[str, int]:
    """Return this rank's value for each attribute with which an attention block reshapes its activations."""
    # A rank without heads computes one head of zeros.
    num_local_heads = max(heads.num_query_heads, 1)
    num_local_kv_heads = max(len(heads.kv_head_map), 1)
    attributes = {}
    for name, value in vars(attention).items():
        if re.fullmatch(r"(n|num)_\w*heads?", name):
            attributes[name] = num_local_kv_heads if re.search("kv|key_value", name) else num_local_heads
        elif name == "num_key_value_groups":
            attributes[name] = num_local_heads // num_local_kv_heads
        elif name == "split_size":
            attributes[name] = value // num_heads * num_local_heads
    return attributes
