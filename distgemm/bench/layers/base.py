"""This module holds the memory check and the accuracy check that the layer benchmarks share."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.bench.workload import Workload
from distgemm.cases.compare import Reference, get_reference_dtype
from distgemm.cases.inputs import device_normal
from distgemm.cases.tolerances import LAYER_ERROR_MARGIN, MAX_ERROR_RATIO
from distgemm.comm import collectives
from distgemm.comm.group import Group

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class AccuracyResult(NamedTuple):
    """This record holds distgemm's and torch's relative 2-norm errors, against one device in higher precision."""

    token_count: int
    error: float
    torch_error: float
    gradient_of: str | None = None  # None for the layer's output

    @property
    def passed(self) -> bool:
        return self.error <= MAX_ERROR_RATIO * self.torch_error + LAYER_ERROR_MARGIN

    def __str__(self) -> str:
        subject = f"{self.token_count} tokens"
        if self.gradient_of:
            subject += f", the gradient of {self.gradient_of}"
        verdict = "matches" if self.passed else "DIFFERS FROM"
        return f"{subject}: {verdict} one device (error {self.error:.2g}; torch's own is {self.torch_error:.2g})"


def check_memory(group: Group, name: str, required_bytes: float) -> None:
    """Raise ValueError if `required_bytes` exceeds the total memory of the group's device.

    On CPUs the allocation itself would succeed, and the OS would later kill some process.
    """
    if group.device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(group.device).total_memory
    else:
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > total_bytes:
        raise ValueError(
            f"{name} needs at least {required_bytes / 2**30:,.0f} GiB on a rank, and {group.device} has "
            f"{total_bytes / 2**30:,.0f} GiB: use smaller sizes, or `distgemm predict`"
        )


def estimate_min_bytes(workload: Workload, world_size: int) -> float:
    """Return a lower bound on one rank's weights and activations. Each rank also holds a full MLP for the reference."""
    matrix_count = 3 if workload.gated else 2
    mlps_per_rank = max((workload.experts or 0) / world_size, 1)
    weight_elements = matrix_count * workload.hidden * workload.intermediate * mlps_per_rank
    shared_expert_elements = 3 * workload.hidden * workload.shared
    row_count = max(workload.tokens) / world_size * (workload.top_k or 1)
    activation_elements = row_count * (workload.hidden + workload.intermediate)
    return (weight_elements + shared_expert_elements + activation_elements) * DTYPES[workload.dtype].itemsize


class LayerBenchmark:
    """This base class holds one rank's group, workload and dtypes. Raises ValueError if the layer cannot fit."""

    supports_graphs = True  # a CUDA graph can capture all of the timed calls

    def __init__(self, group: Group, workload: Workload) -> None:
        check_memory(group, workload.name, estimate_min_bytes(workload, group.size))
        self.group = group
        self.workload = workload
        self.dtype = DTYPES[workload.dtype]
        self.reference_dtype = get_reference_dtype(self.dtype)

    def _draw_normal(self, *shape: int, seed: int) -> Tensor:
        return device_normal(self.group.device, *shape, seed=seed, dtype=self.dtype)

    def _measure_accuracy(
        self, token_count: int, actual: Tensor, reference: Reference, gradient_of: str | None = None
    ) -> AccuracyResult:
        """Return the errors of `actual` and of torch's result, over the values of all ranks."""
        assert reference.torch_result is not None
        expected = reference.expected
        tensors = (actual - expected, reference.torch_result - expected, expected)
        squared_norms = torch.stack([tensor.square().sum() for tensor in tensors]).float()
        if self.group.mode != "scale":
            squared_norms = collectives.all_reduce(squared_norms, self.group)
        error, torch_error = (squared_norms[:2] / squared_norms[2]).sqrt().tolist()
        return AccuracyResult(token_count=token_count, error=error, torch_error=torch_error, gradient_of=gradient_of)
