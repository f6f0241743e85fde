"""This module inspects the bytecode of transformers' module classes, and derives the classes that replace them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def has_same_bytecode(module: nn.Module, llama_class_name: str) -> bool:
    """Return whether the module's forward method has the bytecode of the Llama class named `llama_class_name`.

    transformers copies Llama's classes into each model that is built alike, so `isinstance` does not find them.
    """
    from transformers.models.llama import modeling_llama

    actual = inspect.unwrap(type(module).forward).__code__
    expected = inspect.unwrap(getattr(modeling_llama, llama_class_name).forward).__code__
    return (
        actual.co_code == expected.co_code
        and actual.co_names == expected.co_names
        and actual.co_consts == expected.co_consts
    )


def forward_calls_super(module: nn.Module) -> bool:
    """Return whether the module's forward method uses `super()`, for which Python gives it a `__class__` cell."""
    return "__class__" in type(module).forward.__code__.co_freevars


def get_original_forward(module_class: Any) -> Callable[..., Any]:
    """Return the forward method of `module_class`, without the wrapper of the `kernels` package.

    That wrapper routes calls to the hub's kernels, in a way that breaks torch.compile.
    """
    forward = module_class.forward
    if hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith("kernels."):
        return forward.__wrapped__
    return forward


def derive_class(original_class: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """Return a new class with the name and the module of `original_class`.

    transformers uses those to find a model's layers and to write its config.
    """
    return type(original_class.__name__, bases, {"__module__": original_class.__module__, **members})


def swap_class(module: nn.Module, new_class: type) -> None:
    """Change the class of `module` in place, so that its hooks and all references to it stay valid."""
    module.__class__ = new_class
