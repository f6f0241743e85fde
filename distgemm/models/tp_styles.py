"""This module finds the tensor-parallel style of each layer, from the model's `tp_plan` or from a known structure."""

import re
from enum import StrEnum
from typing import Any

from torch import nn


class Style(StrEnum):
    """A style says how one member of a block is sharded. Where `tp_plan` has the style, the value is its name there."""

    COLUMN = "colwise"  # shards the output features
    ROW = "rowwise"  # shards the input features, and all-reduces the output
    COLUMN_GATHER_OUTPUT = "colwise_gather_output"
    ROW_SPLIT_INPUT = "rowwise_split_input"
    REPLICATED = "replicated_with_grad_allreduce"
    FUSED_QKV = "qkv"  # column-parallel, with Q, K and V concatenated
    BY_HEAD = "by_head"  # a parameter with one value for each head


# The style of each child or parameter of a block. `tp_plan` may have names that `Style` lacks, or none for a member.
Styles = dict[str, str | None]

STYLE_ALIASES = {
    "colwise_rep": Style.COLUMN_GATHER_OUTPUT,
    "rowwise_rep": Style.ROW_SPLIT_INPUT,
    "mla_kv_a_proj": Style.REPLICATED,
}
KV_PROJECTION_NAMES = ("k_proj", "v_proj")

# A block that `tp_plan` omits is sharded if one of these structures names all its members.
KNOWN_STRUCTURES = (
    # The attention of Llama and gpt-oss.
    {
        "q_proj": Style.COLUMN,
        "k_proj": Style.COLUMN,
        "v_proj": Style.COLUMN,
        "o_proj": Style.ROW,
        "sinks": Style.BY_HEAD,
    },
    # The multi-head latent attention of DeepSeek-V3.
    {
        "q_proj": Style.COLUMN,
        "q_a_proj": Style.REPLICATED,
        "q_a_layernorm": Style.REPLICATED,
        "q_b_proj": Style.COLUMN,
        "kv_a_proj_with_mqa": Style.REPLICATED,
        "kv_a_layernorm": Style.REPLICATED,
        "kv_b_proj": Style.COLUMN,
        "o_proj": Style.ROW,
    },
    # The attention and the MLP of GPT-2.
    {"c_attn": Style.FUSED_QKV, "c_proj": Style.ROW},
    {"c_fc": Style.COLUMN, "c_proj": Style.ROW},
    # The MLP of Llama.
    {"gate_proj": Style.COLUMN, "up_proj": Style.COLUMN, "down_proj": Style.ROW},
)


def find_block_styles(path: str, block: nn.Module, tp_plan: dict[str, str]) -> Styles:
    """Return the style of each of the block's parameters, and of each child that has parameters.

    The result is empty if neither `tp_plan` nor a known structure covers the block.
    """
    member_names = [name for name, _ in block.named_parameters(recurse=False)]
    member_names += [name for name, child in block.named_children() if next(child.parameters(), None) is not None]
    path_pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)  # `tp_plan` has * for each layer index
    planned_styles: Styles = {}
    for name in member_names:
        if style := tp_plan.get(f"{path_pattern}.{name}"):
            planned_styles[name] = STYLE_ALIASES.get(style, style)

    if not planned_styles or Style.ROW in planned_styles.values():
        structure_styles = _match_known_structure(block, member_names)
        if structure_styles:
            return structure_styles
    if not planned_styles:
        return {}
    return {name: planned_styles.get(name) for name in member_names}


def _match_known_structure(block: nn.Module, member_names: list[str]) -> Styles:
    """Return the styles of the first known structure that names all the members, or none."""
    if len(member_names) < 2:
        return {}
    for structure in KNOWN_STRUCTURES:
        styles: Styles = {name: structure.get(name) for name in member_names}
        if None in styles.values() or Style.ROW not in styles.values():
            continue
        # GPT-2's Conv1D concatenates Q, K and V. Models whose `c_attn` is an nn.Linear interleave them by head.
        if Style.FUSED_QKV not in styles.values() or is_transposed_linear(block.c_attn):
            return styles
    return {}


def is_linear(module: Any) -> bool:
    """Return whether `module` is exactly an `nn.Linear` or a `Conv1D`. A subclass may compute something else."""
    return type(module) is nn.Linear or is_transposed_linear(module)


def is_transposed_linear(module: Any) -> bool:
    """Return whether `module` is transformers' `Conv1D`, a linear layer whose weight is [in_features, out_features]."""
    from transformers.pytorch_utils import Conv1D

    return type(module) is Conv1D


def get_feature_dim(linear: Any, is_input: bool) -> int:
    """Return the dimension of a linear layer's weight that has its input features, or else its output features."""
    return int(is_input != is_transposed_linear(linear))


def get_feature_count(linear: Any, is_input: bool) -> int:
    """Return a linear layer's number of input features, or else of output features."""
    return linear.weight.shape[get_feature_dim(linear, is_input)]


def is_attention(module: nn.Module) -> bool:
    """Return whether a block is sharded by heads."""
    return "Attention" in type(module).__name__


def is_experts(module: nn.Module) -> bool:
    """Return whether `module` implements transformers' interface for stacked experts."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))
