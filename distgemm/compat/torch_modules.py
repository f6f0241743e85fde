"""This module wraps the private state of `nn.Module` and of parameters, which sharding a model reads and replaces."""

from typing import Any

from torch import Tensor, nn

# The attributes that every module has, as opposed to those that its class adds.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
# `nn.Module.compile` stores a callable here that is bound to the module, so a copy must not inherit it.
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's mutable table of parameters. Unlike `named_parameters`, it has tied and None entries."""
    return module._parameters


def get_buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's mutable table of buffers, which includes None entries."""
    return module._buffers


def get_child_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's mutable table of children, which includes repeated and None entries."""
    return module._modules


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Return the mutable set of the module's buffers that `state_dict` omits."""
    return module._non_persistent_buffers_set


def get_forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the module's mutable tables of forward pre-hooks and of forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Return whether `register_hook` or `register_post_accumulate_grad_hook` has a live hook on `parameter`."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `list_hooks` is not empty."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def list_hooks(module: nn.Module) -> list[Any]:
    """Return the module's hooks and pre-hooks of both passes."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables if table for hook in table.values()]


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules, as `register_module_forward_hook` does."""
    return bool(nn.modules.module._has_any_global_hook())


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Return whether FSDP2 has sharded the module's parameters, through a call on it or on an ancestor."""
    return getattr(module, "_is_fsdp_managed_module", False)
