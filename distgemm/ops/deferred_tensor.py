"""This module defines a tensor whose values are computed when an operation first reads them."""

from typing import Any, Protocol

import torch
from torch import Tensor

from distgemm.compat.torch_api import make_wrapper_subclass, map_arguments_of_type


class DeferredSource(Protocol):
    """A source computes the values of a `DeferredTensor`."""

    def get_values(self) -> Tensor:
        """Return the values as a plain tensor without a gradient. Every call returns the same tensor."""


class DeferredTensor(Tensor):
    """This tensor has a shape, a dtype and a gradient function, but no memory. Operations on it give plain tensors."""

    source: DeferredSource
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def create(
        source: DeferredSource, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "DeferredTensor":
        """Return a contiguous tensor whose values come from `source`."""
        tensor = make_wrapper_subclass(DeferredTensor, shape, dtype=dtype, device=device)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_arguments_of_type(cls, lambda tensor: tensor.source.get_values(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def float(self) -> Tensor:
        """Return the tensor in FP32, still deferred. accelerate calls this on every output under mixed precision."""
        return self if self.dtype == torch.float32 else _DeferredFloatFunction.apply(self)

    # These read the memory without an operation.

    def tolist(self) -> Any:
        return self.source.get_values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


class _FloatSource:
    """This source casts the values of another to FP32."""

    def __init__(self, source: DeferredSource) -> None:
        self._source = source
        self._values: Tensor | None = None

    def get_values(self) -> Tensor:
        if self._values is None:
            self._values = self._source.get_values().float()
        return self._values


class _DeferredFloatFunction(torch.autograd.Function):
    """This function casts a `DeferredTensor` to FP32 without reading it. Autograd casts the gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: DeferredTensor) -> Tensor:
        return DeferredTensor.create(_FloatSource(tensor.source), tuple(tensor.shape), torch.float32, tensor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def resolve_deferred(tensor: Tensor) -> Tensor:
    """Return a differentiable plain view of a `DeferredTensor`, for code that reads memory. Others pass through."""
    return tensor.view(tensor.shape) if isinstance(tensor, DeferredTensor) else tensor
