"""This module implements FP16 loss scaling in which an overflow on one rank skips the optimizer step on all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distgemm.compat.torch_autograd import ReducingGradScaler


class GradScaler(ReducingGradScaler):
    """This is a `torch.amp.GradScaler` that all-reduces its overflow flag over the default process group.

    All ranks therefore skip the same steps and keep the same scale. Unscaling, which `step` does unless `unscale_` was
    called, is a collective.

    Args:
        device: "cuda" or "cpu". The default is "cuda" if a GPU is available.
        *args: The other positional arguments of `torch.amp.GradScaler`.
        **options: Its keyword arguments.
    """

    def __init__(self, device: str | None = None, *args: Any, **options: Any) -> None:
        if not device:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        super().__init__(device, *args, **options)

    def reduce_found_inf(self, found_inf: Tensor) -> None:
        if dist.is_initialized():
            dist.all_reduce(found_inf, dist.ReduceOp.MAX)
