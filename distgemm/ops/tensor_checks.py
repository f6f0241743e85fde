"""This module checks for tensor semantics that live in torch's dispatcher, which kernels and transports bypass.

A kernel reads a tensor's memory directly. It would drop a forward-mode tangent, and it cannot read a wrapper such as a
DTensor or a tensor under `torch.vmap`.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from distgemm.compat.torch_autograd import DUAL_LEVEL, FORWARD_AD_STATE, is_forward_mode_active, is_functorch_active
from distgemm.formats import QuantizedTensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, QuantizedTensor, NoneType})


def is_transform_active() -> bool:
    """Return whether the caller runs inside `forward_ad.dual_level` or a `torch.func` transform."""
    return is_forward_mode_active() or is_functorch_active()


def needs_check(first: Any, second: Any = None, third: Any = None) -> bool:
    """Return whether `check_tensors` could reject these arguments. Hot paths call this first, since it is cheaper."""
    if is_dynamo_compiling():
        return False
    if type(first) in PLAIN_TYPES and type(second) in PLAIN_TYPES and type(third) in PLAIN_TYPES:
        return FORWARD_AD_STATE[DUAL_LEVEL] >= 0 or is_functorch_active()  # `is_transform_active`, inlined
    return True


def check_tensors(operation: str, **tensors: Any) -> None:
    """Raise ValueError under a `torch.func` transform, or if a tensor is a wrapper subclass or has a tangent."""
    if is_dynamo_compiling():
        return
    if is_functorch_active():
        raise ValueError(
            f"{operation} does not support torch.func transforms such as vmap, grad and jvp: "
            "call it outside the transform, and differentiate it with torch.autograd"
        )
    check_subclasses(operation, **tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                f"{operation} does not support forward-mode differentiation, but {name} has a tangent: "
                "use reverse mode, or pass forward_ad.unpack_dual(tensor).primal"
            )


def check_subclasses(operation: str, **tensors: Any) -> None:
    """Raise ValueError if a tensor's class overrides `__torch_dispatch__`. Other subclasses have ordinary storage."""
    if is_dynamo_compiling():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(
                f"{operation} takes this rank's values as a plain tensor, but {name} is a {type(tensor).__name__} of "
                f"shape {list(tensor.shape)}: unwrap it first, for example with DTensor.to_local()"
            )


def is_creating_graph() -> bool:
    """Return whether the running backward pass has `create_graph=True`, and so must itself be differentiable."""
    return torch.is_grad_enabled() and not is_dynamo_compiling()
