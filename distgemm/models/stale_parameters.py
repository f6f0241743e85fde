"""This module makes any use of a parameter that sharding has replaced raise, since it no longer affects the model."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from distgemm.compat.torch_modules import has_gradient_hooks

_METADATA_FUNCTIONS = {
    Tensor.numel,
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


class StaleParameter(nn.Parameter):
    """A stale parameter is no longer part of its model. Reading its values or its gradient raises RuntimeError."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_FUNCTIONS:
            return super().__torch_function__(func, types, args, kwargs or {})
        raise RuntimeError(
            "this parameter was replaced by dg.parallelize and is no longer part of the model: create the optimizer, "
            "and any other reference to model.parameters(), after dg.parallelize. To keep a parameter's unsharded "
            "values, call .detach() on it before dg.parallelize"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StaleParameter(shape={list(self.shape)}), replaced by dg.parallelize"


@contextmanager
def invalidate_replaced_parameters(model: nn.Module) -> Iterator[None]:
    """Turn every parameter that leaves `model` within the context, and is still referenced, into a StaleParameter."""
    references = [weakref.ref(parameter) for parameter in model.parameters()]  # so that each is freed when replaced
    yield
    current_ids = {id(parameter) for parameter in model.parameters()}
    for reference in references:
        parameter = reference()
        if parameter is not None and id(parameter) not in current_ids:
            parameter.__class__ = StaleParameter


def check_no_gradient_hooks(model: nn.Module) -> None:
    """Raise ValueError if a parameter has a hook, such as an optimizer step in the backward pass. It would not run."""
    for name, parameter in model.named_parameters():
        if has_gradient_hooks(parameter):
            raise ValueError(
                f"parallelize replaces every parameter, so the gradient hook on {name} would never run: "
                "register it after dg.parallelize"
            )
