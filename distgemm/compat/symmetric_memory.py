"""This module wraps torch's private symmetric-memory API. It is imported on first use, which only CUDA groups make."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def allocate_symmetric_memory(nbytes: int, device: torch.device) -> Tensor:
    """Allocate an uninitialized uint8 tensor that the GPUs of other processes can map."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device)


def rendezvous(memory: Tensor, process_group: dist.ProcessGroup) -> Any:
    """Map every rank's `memory`, and return torch's handle, which has `buffer_ptrs` and `multicast_ptr`."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.rendezvous(memory, process_group)
