"""This module makes the modules and hooks that can draw random values run in a `RandomMode`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from distgemm.comm.group import Group
from distgemm.compat.torch_modules import get_forward_hook_tables
from distgemm.models import mixins
from distgemm.models.adapters.lora import LoraMixin, get_base_layer
from distgemm.models.hf_compat.module_classes import derive_class, swap_class
from distgemm.models.randomness.mode import call_in_random_mode, get_random_mode
from distgemm.models.randomness.sources import RandomSources, find_random_sources, is_random_hook


@dataclass(frozen=True)
class RandomScope:
    """A scope says with which group a module agrees on random values, and when it draws any."""

    group: Group
    sources: RandomSources
    is_sharded_block: bool


@dataclass(frozen=True)
class RandomHook:
    """This wrapper runs a user's forward hook or pre-hook, which draws random values, in a `RandomMode`."""

    hook: Callable[..., Any]
    group: Group

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        return call_in_random_mode(self.hook, (module, *args), {}, self.group, is_sharded_block=False)


@dataclass(eq=False)
class NewHookScan:
    """This forward pre-hook looks for random hooks again whenever any hook has been registered in the process."""

    next_hook_id: int = -1

    def __call__(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_dynamo_compiling() and model.training and self.next_hook_id != RemovableHandle.next_id:
            self.next_hook_id = RemovableHandle.next_id
            register_random_sources(model)


def register_random_sources(model: Any) -> None:
    """Run the modules and hooks that can draw random values in a `RandomMode`. It can be called again."""
    if model.tp is None or model.tp.size == 1:
        return
    if model.scanned_structure_hash == _hash_structure(model):  # Trainers call `train` in every step.
        return
    sources = {}
    for module in model.modules():
        _wrap_random_hooks(module, model.tp)
        sources[module] = find_random_sources(module)
    for module in sources:
        if isinstance(module, LoraMixin):  # It runs its own dropout in a `RandomMode`.
            sources.update(dict.fromkeys([module, *module.lora_dropout.modules()], RandomSources()))
    for module, forward_sources in sources.items():
        is_sharded_block = not isinstance(module, LoraMixin) and any(map(_is_row_layer, _list_layers(module)))
        module_sources = _merge_block_sources(module, sources) if is_sharded_block else forward_sources
        if module_sources == RandomSources():
            continue
        if not hasattr(module, "random_scope"):
            module_class: type = type(module)
            swap_class(module, _make_random_scope_class(module_class))
        module.random_scope = RandomScope(group=model.tp, sources=module_sources, is_sharded_block=is_sharded_block)
        if is_sharded_block:
            _mark_sharded_region(module, model.tp)
    model.scanned_structure_hash = _hash_structure(model)


def _hash_structure(model: nn.Module) -> int:
    """Return a value that changes when a module or a forward hook is added, replaced or removed."""
    structure = []
    for module in model.modules():
        pre_hooks, hooks = get_forward_hook_tables(module)
        structure.append((id(module), type(module), *pre_hooks, *hooks))
    return hash(tuple(structure))


def _wrap_random_hooks(module: nn.Module, group: Group) -> None:
    for hooks in get_forward_hook_tables(module):
        for key, hook in list(hooks.items()):
            if not isinstance(hook, RandomHook) and is_random_hook(hook):
                hooks[key] = RandomHook(hook=hook, group=group)


def _list_layers(block: nn.Module) -> list[nn.Module]:
    """Return the block's children, without their adapters."""
    return [get_base_layer(child) for child in block.children()]


def _is_row_layer(module: nn.Module) -> bool:
    """Return whether the module ends a region of sharded activations."""
    is_standalone = isinstance(module, mixins.SplitInputLinear)
    return isinstance(module, mixins.LinearMixin) and module.parallel_spec.replicated_loss and not is_standalone


def _merge_block_sources(block: nn.Module, sources: dict[nn.Module, RandomSources]) -> RandomSources:
    """Return when a sharded block, a descendant or a descendant's hook draws. The block must then track its region."""
    is_unconditional = False
    rate_paths = []
    for name, module in block.named_modules():
        prefix = tuple(name.split(".")) if name else ()
        rate_paths += [(*prefix, *path) for path in sources[module].rate_paths]
        hooks = [hook for table in get_forward_hook_tables(module) for hook in table.values()]
        has_random_hook = module is not block and any(isinstance(hook, RandomHook) for hook in hooks)
        is_unconditional |= sources[module].is_unconditional or has_random_hook
    return RandomSources(is_unconditional=is_unconditional, rate_paths=tuple(rate_paths))


def _mark_sharded_region(block: nn.Module, group: Group) -> None:
    """Make the block's column-parallel layers begin a region of sharded activations, and its row layer end it."""
    for child in _list_layers(block):
        is_standalone = isinstance(child, mixins.GatherOutputLinear | mixins.SplitInputLinear)
        if is_standalone or not isinstance(child, mixins.LinearMixin):
            continue
        is_weight_sharded = child.shard_specs["weight"].shard_dims.get(group) is not None
        if is_weight_sharded or isinstance(child, mixins.ReplicatedKVLinear):
            child.is_output_sharded = not _is_row_layer(child)


@cache
def _make_random_scope_class(base: Any) -> type:
    """Return a subclass of the same name. It wraps `forward`, because checkpointing recomputes that without hooks."""
    base_forward = base.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        scope = self.random_scope
        if self.training and (scope.sources.is_active(self) or get_random_mode() is not None):
            return call_in_random_mode(base_forward, (self, *args), kwargs, scope.group, scope.is_sharded_block)
        return base_forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile limits the graph count of each code object.
    return derive_class(base, (base,), {"forward": wraps(base_forward)(forward)})
