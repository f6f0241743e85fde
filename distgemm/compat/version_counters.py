"""Let autograd detect that a DTensor parameter changed between the forward and the backward pass.

Layers save a parameter's local tensor for the backward pass, and autograd checks that tensor's version counter. In
torch, an in-place operation on a DTensor increments only the wrapper's counter, and a foreach operation increments
neither.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

# Keyed by the id of the DTensor. An attribute on the tensor would be copied and pickled with it.
_linked_tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def share_version_counter(parameter: DTensor) -> None:
    """Replace the local tensor with an alias that has the DTensor's version counter. Later calls do nothing."""
    if is_dynamo_compiling():
        return
    local_tensor = parameter._local_tensor
    if _linked_tensors.get(id(parameter)) is local_tensor:
        return
    if type(local_tensor) is not Tensor or local_tensor.is_inference() or parameter.is_inference():
        return
    with torch._C._DisableTorchDispatch():
        alias = parameter.detach()  # a plain tensor with the wrapper's counter and no memory
    alias.data = local_tensor  # assigning `data` keeps the alias's counter
    parameter._local_tensor = alias
    _linked_tensors[id(parameter)] = alias


def _increment_versions(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark the local tensors of the DTensor parameters that an optimizer step has updated."""
    if is_dynamo_compiling():
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    updated_tensors = [
        parameter._local_tensor
        for parameter in parameters
        if isinstance(parameter, DTensor) and parameter.grad is not None
    ]
    torch.autograd.graph.increment_version(updated_tensors)


register_optimizer_step_post_hook(_increment_versions)
