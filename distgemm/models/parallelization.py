"""This module shards a Hugging Face model in place."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.compat.torch_patches import patch_grad_scaler
from distgemm.models import mixins
from distgemm.models.adapters.peft_layers import detach_adapters, register_peft_hook, unwrap_peft_model
from distgemm.models.decoder.selection import fuse_decoder_layers
from distgemm.models.hf_compat.trainer import patch_trainer
from distgemm.models.loss import install_loss_function
from distgemm.models.model_mixin import ParallelModelMixin
from distgemm.models.module_plan import ShardLoader, apply_module_plans
from distgemm.models.packed_projections import pack_projections
from distgemm.models.replicas import synchronize_replicas
from distgemm.models.sharding_plan import ShardingPlan
from distgemm.models.stale_parameters import check_no_gradient_hooks, invalidate_replaced_parameters
from distgemm.nn.parameters import make_dtensor
from distgemm.nn.shard_spec import ShardSpec, iter_shard_specs


class ModelOptions(NamedTuple):
    """These are the options that `parallelize` and `from_pretrained` share."""

    gather_logits: bool
    sequence_parallel: bool
    fused_loss: bool


def parallelize(
    model: Any,
    tp: Group | None = None,
    ep: Group | None = None,
    *,
    gather_logits: bool = True,
    sequence_parallel: bool = True,
    fused_loss: bool = True,
) -> Any:
    """Shard a transformers model in place, and move it to the groups' device.

    All ranks of `tp` and `ep` must call it, and the first rank's weights are used. Each distinct block first runs
    sharded and unsharded on a few tokens. One whose results differ stays replicated, with a warning and an entry in
    `model.replicated_blocks`.

    Every parameter is replaced by a DTensor, and any later use of an old parameter raises RuntimeError. So create the
    optimizer afterwards.

    Args:
        model: a decoder-only `PreTrainedModel`, on any device. One on the meta device stays there. It may have LoRA
            adapters, or be a `PeftModel` around such a model.
        tp: the tensor-parallel group. Its ranks pass the same inputs, and each holds a shard of every layer.
        ep: the expert-parallel group. Each of its ranks holds a subset of the experts. Unless it is `tp` itself, each
            rank passes different inputs.
        gather_logits: if False, a call with gradients enabled returns only this rank's shard of the logits,
            [batch_size, num_tokens, local vocabulary size], and computes the loss from the shards.
        sequence_parallel: whether a call of 1024 or more tokens shards them over `tp` between the blocks of a
            supported model. Its outputs and caches are whole either way.
        fused_loss: whether a call with labels and gradients fuses the LM head with the loss. Its logits are then
            computed only when they are first read, which all ranks of `tp` must do alike.

    Returns:
        `model`, which now also has the methods of `ParallelModelMixin`.

    Raises:
        ValueError: in any of these cases, and before the model is modified:

            - `model` is not a decoder-only transformers model, is sharded already, or was quantized by transformers;
            - neither `tp` nor `ep` is a `Group`, or they are not two dimensions of one device mesh;
            - no block would be sharded, or the model has recurrent layers;
            - tied weights would be sharded differently, or a parameter has a gradient hook;
            - `ep` is given for a model without experts, the experts' activation has no kernel, or a rank's shard of
              the experts would be empty.
    """
    base_model = unwrap_peft_model(model)
    check_model_and_groups(base_model, tp, ep)
    if getattr(base_model, "is_quantized", False):  # transformers sets it only when it quantizes.
        raise ValueError(
            f"parallelize: transformers has quantized this {type(base_model).__name__}; "
            "load its checkpoint with dg.from_pretrained instead"
        )
    check_no_gradient_hooks(base_model)
    options = ModelOptions(gather_logits=gather_logits, sequence_parallel=sequence_parallel, fused_loss=fused_loss)
    with detach_adapters(model):
        plan = ShardingPlan(base_model, tp, ep)
        apply_plan(plan, base_model, partial(_broadcast_shard, plan.groups), options)
    return model


def _broadcast_shard(groups: Sequence[Group], spec: ShardSpec, original: Tensor) -> Tensor:
    """Return this rank's shard of the first rank's `original`."""
    if original.is_meta:
        return spec.allocate_local_shard(original.dtype, original.device)
    full_tensor = original.detach().to(groups[0].device)
    for group in groups:
        if group.size > 1:
            full_tensor = collectives.broadcast(full_tensor, group, 0)
    return spec.extract_local_shard(full_tensor)


def check_model_and_groups(model: Any, tp: Group | None, ep: Group | None) -> None:
    """Raise ValueError unless `model` is an unsharded decoder, and the groups are dimensions of one mesh."""
    from transformers import PreTrainedModel

    model_name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        raise ValueError(
            f"cannot shard {model_name}: it is not a decoder-only transformers model; "
            "build other models from the layers in dg.nn"
        )
    if isinstance(model, ParallelModelMixin):
        raise ValueError(f"cannot shard {model_name}: it is sharded already")
    groups = [group for group in (ep, tp) if group is not None]
    if not groups or not all(isinstance(group, Group) for group in groups):
        raise ValueError(
            f"cannot shard {model_name} with tp={tp!r} and ep={ep!r}: "
            "tp, ep or both must be a dg.Group, such as dg.Group(mesh['tp'])"
        )
    make_dtensor((), torch.empty((), device="meta"), dict.fromkeys(groups))  # It raises unless they share a mesh.


@torch.no_grad()
def apply_plan(plan: ShardingPlan, model: Any, load_shard: ShardLoader, options: ModelOptions) -> Any:
    """Shard `model` in place as `plan` says, with the values that `load_shard` gives, and return it."""
    _warn_of_replicated_blocks(plan, model)
    with invalidate_replaced_parameters(model):
        apply_module_plans(plan.module_plans, load_shard, plan.groups[0].device)
    mixins.add_mixin(model, ParallelModelMixin)
    model.tp = plan.tp
    model.ep = plan.ep
    for module in model.modules():
        if isinstance(module, mixins.LinearMixin):
            module.tp_group = plan.tp
    model.replicated_blocks = plan.replicated_blocks
    install_loss_function(model, gather_logits=options.gather_logits, fused_loss=options.fused_loss)
    fuse_decoder_layers(model, sequence_parallel=options.sequence_parallel)
    pack_projections(model)
    _register_fsdp_check(model)
    synchronize_replicas(model)
    patch_grad_scaler()
    register_peft_hook()
    patch_trainer()
    return model


def _warn_of_replicated_blocks(plan: ShardingPlan, model: Any) -> None:
    """Issue one warning for the model, with a line for each distinct block class and reason."""
    paths_by_reason = defaultdict(list)
    for path, reason in plan.replicated_blocks.items():
        class_name = type(model.get_submodule(path)).__name__
        paths_by_reason[class_name, reason].append(path)
    lines = []
    for (class_name, reason), paths in paths_by_reason.items():
        subject = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        lines.append(f"{subject} ({class_name}): {reason}")
    if lines:
        summary = f"these blocks of {type(model).__name__} stay replicated on every rank (see model.replicated_blocks):"
        warnings.warn("\n  ".join([summary, *lines]), stacklevel=5)  # the caller of parallelize or from_pretrained


def _register_fsdp_check(model: nn.Module) -> None:
    """Make a forward pass raise ValueError if FSDP2 wraps a model in which some rank has an empty shard.

    FSDP2 would fail in the backward pass on those ranks, and leave the others waiting.
    """
    empty_shard = _describe_first_empty_shard(model)
    if empty_shard is None:
        return

    def check_not_fully_sharded(root: nn.Module, _: Any) -> None:
        if any(hasattr(module, "unshard") for module in root.modules()):  # a method of FSDPModule
            raise ValueError(
                f"FSDP2 needs a non-empty shard of every weight on every rank, but {empty_shard}; use fewer ranks in tp"
            )

    model.register_forward_pre_hook(check_not_fully_sharded)


def _describe_first_empty_shard(model: nn.Module) -> str | None:
    for _, _, spec in iter_shard_specs(model):
        for _, _, rank_slices in spec.iter_rank_slices():
            split_sizes = [rank_slice.size for rank_slice in rank_slices]
            if 0 in split_sizes:
                return f"{spec.source_name} is sharded as {split_sizes}"
    return None
