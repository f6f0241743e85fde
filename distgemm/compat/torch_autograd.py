"""This module wraps torch's private interfaces to autograd state, device-side assertions and loss scaling.

Hot paths read these names, so they are aliases, not wrapper functions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# `FORWARD_AD_STATE[DUAL_LEVEL] >= 0` is `is_forward_mode_active()` without the function call. torch rebinds the
# variable, so it must be read through the module's namespace each time.
FORWARD_AD_STATE: dict[str, Any] = vars(forward_ad)
DUAL_LEVEL = "_current_level"

# Returns whether the caller runs inside a `torch.func` transform.
is_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active

# Returns the id of the backward pass that this thread is running, or NO_GRAPH_TASK.
get_graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
NO_GRAPH_TASK = -1

# Takes a boolean scalar and a message. It asserts on the device, without synchronizing the host.
assert_async: Callable[[Tensor, str], None] = torch._assert_async


def is_forward_mode_active() -> bool:
    """Return whether the caller runs inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


class ReducingGradScaler(torch.amp.GradScaler):
    """This is torch's `GradScaler`, with a hook that reduces the overflow flag before the optimizer step reads it."""

    def reduce_found_inf(self, found_inf: Tensor) -> None:
        """Reduce the FP32 scalar `found_inf` in place. It is nonzero if a gradient of this process is not finite."""
        raise NotImplementedError

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        found_inf_by_device = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        for device_found_inf in found_inf_by_device.values():
            found_inf = found_inf.maximum(device_found_inf.to(found_inf.device))
        self.reduce_found_inf(found_inf)
        return {found_inf.device: found_inf}


def get_version(tensor: Tensor) -> int:
    """Return the count of in-place changes that autograd has seen to `tensor` and its views."""
    return tensor._version


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
