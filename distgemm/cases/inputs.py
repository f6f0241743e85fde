"""These functions generate seeded random inputs.

Each uses a generator of its own, because ranks that are threads share torch's default generator. `random_*` draws on
the CPU, so a seed gives the same values on every device. `device_*` draws on the device, which is faster for large
tensors; a seed then gives the same values on every rank of a group.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from distgemm.comm.group import Group


def random_ternary(
    *shape: int, seed: int, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu"
) -> Tensor:
    """Return values of -1, 0 and 1. Sums of their products are exact in FP32, in any order of summation."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-1, 2, shape, generator=generator, device="cpu").to(device, dtype)


def random_normal(
    *shape: int, seed: int, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu"
) -> Tensor:
    """Return standard normal values, drawn in FP32 and rounded to `dtype`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)


def make_rank_inputs(
    group: Group,
    *shape: int,
    seed: int = 0,
    make_tensor: Callable[..., Tensor] = random_ternary,
    dtype: torch.dtype = torch.bfloat16,
) -> list[Tensor]:
    """Return every rank's input. All ranks get the same list, so each can compute the reference locally."""
    return [
        make_tensor(*shape, seed=1000 * seed + rank, dtype=dtype, device=group.device) for rank in range(group.size)
    ]


def device_normal(device: torch.device, *shape: int, seed: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return standard normal values, drawn on `device`."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device, dtype=dtype)


def device_ternary(device: torch.device, *shape: int, seed: int) -> Tensor:
    """Return BF16 values of -1, 0 and 1, drawn on `device`. Every activation format represents them exactly."""
    return device_normal(device, *shape, seed=seed).round_().clamp_(-1, 1)


def select_spaced_rows(row_count: int, max_count: int, device: torch.device) -> Tensor:
    """Return at most `max_count` evenly spaced row indices, for a check that cannot afford every row."""
    last_row = max(row_count - 1, 0)
    return torch.linspace(0, last_row, min(row_count, max_count), device=device).long()


def make_sparse_gradient(output: Tensor, row_indices: Tensor, seed: int) -> Tensor:
    """Return a gradient like `output` that is zero outside `row_indices`, so that a reference needs only those rows."""
    rows = device_normal(output.device, len(row_indices), output.shape[1], seed=seed, dtype=output.dtype)
    return torch.zeros_like(output).index_copy_(0, row_indices, rows)
