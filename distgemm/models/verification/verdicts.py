"""This module finds the blocks whose results a plan would change, with the same verdict on all ranks.

A trial needs no peer, so a rank on which one raises still reaches the only collective, which merges the verdicts.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.compat.torch_modules import MODULE_INTERNALS
from distgemm.models import mixins
from distgemm.models.block_planner import BlockPlanner
from distgemm.models.tp_styles import Style, Styles, is_experts
from distgemm.models.verification.block_inputs import BATCH_SHAPE, BlockCall, map_call, record_calls
from distgemm.models.verification.surrogates import MAX_EXPERT_DIMENSION, TensorFactory, get_linear_shape
from distgemm.models.verification.trials import BlockVerifier

Reasons = dict[nn.Module, str]  # why each of these blocks stays replicated

MAX_INPUT_SCALE = 8.0  # large enough to reach the clamps of activation functions
MAX_COMPARED_BUFFER_SIZE = 64  # elements; the values of larger buffers do not make blocks distinct


def find_failures(model: Any, plan: BlockPlanner, blocks: dict[nn.Module, Styles], unsupported: Reasons) -> Reasons:
    """Return the reason for each block that must stay replicated. All ranks of the plan's groups must call it.

    Args:
        plan: its experts and fused norms are verified too.
        blocks: the attention and MLP blocks that the plan shards.
        unsupported: the blocks that the planner cannot shard. They are part of the result.
    """
    candidates = dict(blocks)
    for module, module_plan in plan.module_plans.items():
        if module_plan.mixin in (mixins.RMSNormMixin, mixins.ExpertsMixin):
            candidates[module] = {}
    with _isolate_torch_state(plan.groups[0].device):
        reasons = _verify_on_this_rank(model, plan, candidates, unsupported)
    reasons_by_path = {plan.paths[block]: reason for block, reason in reasons.items()}
    for group in plan.groups:
        reasons_by_path = _merge_across_ranks(reasons_by_path, group)
    return {model.get_submodule(path): reason for path, reason in reasons_by_path.items()}


@contextmanager
def _isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Restore the random generators on exit, and override the caller's gradient mode and autocast."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _verify_on_this_rank(
    model: Any, plan: BlockPlanner, candidates: dict[nn.Module, Styles], unsupported: Reasons
) -> Reasons:
    """Run one trial for each distinct candidate, and return the blocks that this rank would replicate."""
    device = plan.groups[0].device
    calls: dict[nn.Module, BlockCall] = {}
    unreached_reason = "a forward pass on input_ids does not call it"
    if recorded_blocks := {block for block, styles in candidates.items() if styles}:
        try:
            record_calls(model, recorded_blocks | unsupported.keys(), device, calls)
        except Exception as error:
            unreached_reason = f"a forward pass on input_ids raised {_describe_error(error)}"

    verifier = BlockVerifier(plan)
    verdicts: dict[Hashable, str | None] = {}
    reasons = dict(unsupported)
    for block in dict.fromkeys([*calls, *candidates]):  # those that were called come first, in execution order
        if block in unsupported:
            continue
        styles = candidates[block]
        signature: Hashable = block
        try:
            signature = _get_signature(block, styles, calls.get(block))
            if signature not in verdicts:
                call = calls.get(block) or _create_call(block, styles, device)
                verdicts[signature] = verifier.find_mismatch(block, styles, call)
        except Exception as error:
            verdicts[signature] = f"its verification raised {_describe_error(error)}"
            if styles and block not in calls:
                verdicts[signature] = f"it cannot be verified, since {unreached_reason}"
        if reason := verdicts[signature]:
            reasons[block] = reason
    return _find_coupled_blocks(calls, reasons, plan) | reasons


def _describe_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _get_signature(block: nn.Module, styles: Styles, call: BlockCall | None) -> Hashable:
    """Return a key that is equal for blocks that one trial covers.

    Every layer has its own `layer_idx`, so that is left out. The recorded operations show any branch on it.
    """
    signature: list[Any] = [tuple(styles.items())]
    for name, module in block.named_modules():
        signature += [name, type(module)]
        for key, value in vars(module).items():
            if key not in MODULE_INTERNALS and key != "layer_idx":
                signature += [key, _describe_attribute(value)]
        for key, parameter in module.named_parameters(recurse=False):
            signature += [key, parameter.shape, parameter.requires_grad]
        for key, buffer in module.named_buffers(recurse=False):
            signature += [key, _describe_attribute(buffer)]
    if call:
        shapes = map_call(call, lambda tensor: (tensor.shape, tensor.requires_grad), id)
        signature += [call.operations, _describe_attribute(shapes.args), _describe_attribute(shapes.kwargs)]
    return tuple(signature)


def _describe_attribute(value: Any) -> Hashable:
    """Return a hashable description of a value. An object of any other type is described by its identity."""
    if isinstance(value, Tensor):
        has_values = not value.is_meta and value.numel() <= MAX_COMPARED_BUFFER_SIZE
        return value.shape, tuple(value.flatten().tolist()) if has_values else None
    if isinstance(value, dict):
        return tuple((key, _describe_attribute(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_describe_attribute, value))
    if isinstance(value, nn.Module):  # the `kernels` package gives each layer its own wrapper of a shared function
        return id(type(value))
    return value if isinstance(value, bool | int | float | str | None) else id(value)


def _create_call(block: Any, styles: Styles, device: torch.device) -> BlockCall:
    """Return random arguments for experts, a norm, or a block that takes only hidden states."""
    factory = TensorFactory(device, seed=2)
    token_count = BATCH_SHAPE[0] * BATCH_SHAPE[1]
    if is_experts(block):
        expert_count, *sizes = (min(size, MAX_EXPERT_DIMENSION) for size in block.down_proj.shape)
        scales = torch.linspace(1, MAX_INPUT_SCALE, token_count, device=device)[:, None]
        hidden_size = sizes[1] if block.is_transposed else sizes[0]
        hidden_states = factory.draw_normal(token_count, hidden_size) * scales
        expert_ids = torch.arange(2 * token_count, device=device).view(token_count, 2) % min(expert_count, 3)
        routing_weights = factory.draw_normal(token_count, 2).abs()
        return BlockCall(args=(hidden_states.requires_grad_(), expert_ids, routing_weights.requires_grad_()), kwargs={})
    if styles:
        row_layer = next(getattr(block, name) for name, style in styles.items() if style == Style.ROW)
        feature_shape = get_linear_shape(row_layer)[:1]
    else:
        feature_shape = block.weight.shape
    hidden_states = factory.draw_normal(*BATCH_SHAPE, *feature_shape)
    return BlockCall(args=(hidden_states.requires_grad_(),), kwargs={})


def _find_coupled_blocks(calls: dict[nn.Module, BlockCall], reasons: Reasons, plan: BlockPlanner) -> Reasons:
    """Return the blocks that exchange tensors with a replicated one. They need all of its heads, or it needs theirs."""
    blocks_by_mapping = defaultdict(list)
    for block, call in calls.items():
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, MutableMapping) and value:
                blocks_by_mapping[id(value)].append(block)
    coupled: Reasons = {}
    for blocks in blocks_by_mapping.values():
        if replicated := [block for block in blocks if block in reasons]:
            coupled |= dict.fromkeys(blocks, f"it shares state with {plan.paths[replicated[0]]}, which is replicated")
    return coupled


def _merge_across_ranks(reasons: dict[str, str], group: Group) -> dict[str, str]:
    """Return the union of the ranks' reasons. For a block that several ranks report, the lowest rank's is kept."""
    if group.size == 1 or group.mode == "scale":  # In that mode the peers are simulated.
        return reasons
    encoded = (json.dumps(reasons) + "\n").encode() if reasons else b""
    encoded += b" " * (-len(encoded) % 16)
    local_size = torch.tensor([len(encoded)], dtype=torch.int32, device=group.device)
    sizes = collectives.all_gather(local_size, group).tolist()
    if not any(sizes):
        return {}
    local_bytes = torch.tensor(list(encoded), dtype=torch.uint8, device=group.device)
    gathered = bytes(collectives.all_gather(local_bytes, group, sizes).tolist())
    merged: dict[str, str] = {}
    for line in gathered.strip().splitlines():
        merged = json.loads(line) | merged
    return merged
