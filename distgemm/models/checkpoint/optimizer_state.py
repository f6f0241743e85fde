"""This module converts an optimizer's state dict between its sharded form and that of an unsharded model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distgemm.nn.shard_spec import ShardSpec, iter_shard_specs

StateDict = dict[str, Any]


def gather_optimizer_state(model: nn.Module, optimizer: Optimizer, *, keeps_result: bool) -> StateDict:
    """Return the state dict with whole tensors on the CPU. All ranks must call it.

    A rank that passes `keeps_result=False` gets None in place of those tensors.
    """

    def gather(value: Any, spec: ShardSpec, parameter: Tensor) -> Any:
        if not isinstance(value, DTensor):
            return value
        full = value.full_tensor()
        if not keeps_result:
            return None
        return (full.reshape(spec.original_shape) if full.shape == spec.shape else full).cpu()

    return _map_state(model, optimizer, optimizer.state_dict(), gather)


def shard_optimizer_state(model: nn.Module, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    """Return the state dict in which each tensor of a parameter's shape is sharded like that parameter."""

    def shard(value: Any, spec: ShardSpec, parameter: Tensor) -> Any:
        if not isinstance(value, Tensor) or value.shape != spec.original_shape:
            return value
        return spec.distribute_like(value.to(parameter.device, copy=True), parameter)

    return _map_state(model, optimizer, state_dict, shard)


def _map_state(
    model: nn.Module, optimizer: Optimizer, state_dict: StateDict, convert: Callable[[Any, ShardSpec, Tensor], Any]
) -> StateDict:
    """Apply `convert` to each state value of each sharded parameter. A state dict numbers the parameters in order."""
    specs = {getattr(module, name): spec for module, name, spec in iter_shard_specs(model)}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = dict(state_dict["state"])
    for index, parameter in enumerate(parameters):
        if index in states and parameter in specs:
            states[index] = {key: convert(value, specs[parameter], parameter) for key, value in states[index].items()}
    return state_dict | {"state": states}
