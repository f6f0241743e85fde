"""This module initializes a sharded model's parameters as one device would, for any world size and any seeds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.compat.torch_modules import get_parameter_table
from distgemm.models.hf_compat.private_api import (
    copy_initialized_flag,
    get_module_initializer,
    guard_init_functions,
    is_initialized,
)
from distgemm.nn.generators import use_first_rank_generators
from distgemm.nn.parameters import to_local
from distgemm.nn.shard_spec import ShardSpec, get_shard_specs


@torch.no_grad()
def initialize_model(model: Any) -> None:
    """Run transformers' `_init_weights` on the modules that it has not initialized yet. It is a collective.

    One decoder layer at a time is held in full on each rank.
    """
    with use_first_rank_generators(model.ep, model.tp), guard_init_functions():
        _initialize_module(model, model, set())


@torch.no_grad()
def reset_module(module: Any, reset_parameters: Any) -> None:
    """Run the original `reset_parameters` of one sharded module on unsharded parameters. It is a collective."""
    groups = dict.fromkeys(group for spec in module.shard_specs.values() for group in spec.shard_dims)
    with use_first_rank_generators(*groups), _use_full_parameters([module], set()):
        reset_parameters(module)


def _initialize_module(module: nn.Module, owner: Any, written_ids: set[int]) -> None:
    """Visit children first, each with the nearest enclosing transformers model as `owner`, as transformers does."""
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        owner = module
    if all(is_initialized(submodule) for submodule in module.modules()):
        return
    initialize = get_module_initializer(owner)
    if any(isinstance(submodule, nn.ModuleList | PreTrainedModel) for submodule in module.modules()):
        for child in module.children():
            _initialize_module(child, owner, written_ids)
        with _use_full_parameters([module], written_ids):
            initialize(module)
    else:  # A parent may initialize its children's weights again, as GPT-2's blocks do.
        with _use_full_parameters(module.modules(), written_ids):
            module.apply(initialize)


@contextmanager
def _use_full_parameters(modules: Iterable[Any], written_ids: set[int]) -> Iterator[None]:
    """Replace the modules' parameters by full tensors, and on exit keep the local shard of what was written.

    `written_ids` collects the parameters' ids. A tied parameter keeps the values of its first module, the embedding.
    """
    replaced = []
    try:
        for module in modules:
            parameters = get_parameter_table(module)
            for name, spec in get_shard_specs(module).items():
                parameter = parameters.get(name)
                if parameter is None:
                    continue
                parameters[name] = _create_full_parameter(parameter, spec)
                replaced.append((parameters, name, spec, parameter))
        yield
        for parameters, name, spec, parameter in replaced:
            if id(parameter) in written_ids:
                continue
            written_ids.add(id(parameter))
            new_values = to_local(spec.distribute_like(parameters[name].data, parameter))
            local_shard = to_local(parameter)
            new_values = new_values.to(local_shard.device)
            local_shard.copy_(torch.where(new_values.isnan(), local_shard, new_values))
    finally:
        for parameters, name, _, parameter in replaced:
            parameters[name] = parameter


def _create_full_parameter(parameter: Tensor, spec: ShardSpec) -> nn.Parameter:
    """Return an unsharded substitute for `parameter`, filled with NaN, which marks an element as not written."""
    full_parameter = nn.Parameter(to_local(parameter).new_full(spec.original_shape, torch.nan), requires_grad=False)
    copy_initialized_flag(parameter, full_parameter)
    return full_parameter
