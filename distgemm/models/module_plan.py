"""This module defines what a sharding plan does to one module, and applies that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.models.mixins import add_mixin
from distgemm.nn.shard_spec import ShardedModule, ShardSpec

# It returns this rank's shard, given the spec and the unsharded module's tensor.
ShardLoader = Callable[[ShardSpec, Tensor], Tensor]


@dataclass
class ModulePlan:
    """A module plan records the changes to one module.

    Attributes:
        shard_specs: the spec of each parameter and persistent buffer.
        mixin: the class that is mixed into the module's own. It is None only if `shard_specs` is empty.
        attributes: the attributes to set on the module.
    """

    shard_specs: dict[str, ShardSpec]
    mixin: type[ShardedModule] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)

    def set_mixin(self, mixin: type[ShardedModule], **attributes: Any) -> None:
        """Replace the mixin, and add the attributes that it reads."""
        self.mixin = mixin
        self.attributes |= attributes


@torch.no_grad()
def apply_module_plans(plans: dict[nn.Module, ModulePlan], load_shard: ShardLoader, device: torch.device) -> None:
    """Replace each module's tensors with this rank's shards, and give the module its mixin and attributes."""
    # Ties are recorded first, and by id so that each original tensor is freed as soon as it is replaced.
    original_ids = {
        (module, name): id(getattr(module, name)) for module, plan in plans.items() for name in plan.shard_specs
    }
    replacements: dict[int, Tensor] = {}
    for module, plan in plans.items():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in plan.shard_specs and not buffer.is_meta:
                setattr(module, name, buffer.to(device))
        for name, spec in plan.shard_specs.items():
            original_id = original_ids[module, name]
            if original_id not in replacements:
                replacements[original_id] = _create_replacement(getattr(module, name), spec, load_shard)
            setattr(module, name, replacements[original_id])

        if plan.mixin is not None:
            add_mixin(module, plan.mixin)
        if isinstance(module, ShardedModule):
            module.shard_specs = plan.shard_specs
        for name, value in plan.attributes.items():
            setattr(module, name, value)


def _create_replacement(original: Tensor, spec: ShardSpec, load_shard: ShardLoader) -> Tensor:
    """Return a DTensor parameter in place of a parameter, or a plain tensor in place of a buffer."""
    local_shard = load_shard(spec, original)
    if not isinstance(original, nn.Parameter):
        return local_shard
    return spec.wrap_parameter(local_shard, original.requires_grad)
