"""This module describes the GPU that kernels are configured and compiled for."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from distgemm.compat.triton_api import INTERPRETED
from distgemm.compat.versions import has_version
from distgemm.hardware.gpu_specs import find_gpu_spec

# The bytes of shared memory that one CTA may use, by architecture.
SHARED_BYTES_BY_ARCH = {
    80: 166912,
    86: 101376,
    87: 166912,
    89: 101376,
    90: 232448,
    100: 232448,
    103: 232448,
    120: 101376,
}

# The GEMM heuristics were fitted on an H100 SXM, and scale other GPUs' memory systems relative to these figures.
H100_MEMORY_GBS = 3350.0
H100_L2_BYTES = 50 * 2**20

# The SM count of each stream that is limited to part of its GPU (a green context), by stream handle.
stream_sms: dict[int, int] = {}


class Target(NamedTuple):
    """A target holds the properties of a GPU that configuration and compilation depend on.

    Code that depends on the architecture tests one of the `has_*` capabilities, and does not compare `arch`.

    Attributes:
        arch: the compute capability, as 90 for sm_90.
        sms: the number of SMs that a kernel may use, which can be fewer than the GPU has.
        memory_gbs: the peak memory bandwidth of the whole GPU, in GB/s.
        l2_bytes: the L2 capacity of the whole GPU.
    """

    arch: int
    sms: int
    memory_gbs: float = H100_MEMORY_GBS
    l2_bytes: int = H100_L2_BYTES

    @property
    def has_fp8(self) -> bool:
        """Whether the Tensor Cores take FP8 operands."""
        return self.arch >= 89

    @property
    def has_tma(self) -> bool:
        """Whether the GPU has the Tensor Memory Accelerator."""
        return self.arch >= 90

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
        return self.arch >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether the GPU has Hopper's warpgroup MMA."""
        return self.arch == 90

    @property
    def has_tmem(self) -> bool:
        """Whether the GPU has tensor memory and the `tcgen05` MMA."""
        return self.arch in (100, 103)

    @property
    def has_block_scaled_mma(self) -> bool:
        """Whether the MMA instruction applies microscaling (MX) scales."""
        return self.arch >= 100

    @property
    def has_mixed_block_scaled_mma(self) -> bool:
        """Whether Triton emits a block-scaled MMA for operands in two different MX formats."""
        return 100 <= self.arch < 120

    @property
    def has_nvfp4_mma(self) -> bool:
        """Whether Triton compiles the NVFP4 MMA. For sm_121 that needs Triton 3.8."""
        return self.has_block_scaled_mma and (self.arch != 121 or has_version(triton, ">=3.8"))

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one CTA may use. An unknown architecture gets the smallest known capacity."""
        return SHARED_BYTES_BY_ARCH.get(self.arch, min(SHARED_BYTES_BY_ARCH.values()))

    @property
    def relative_memory_bandwidth(self) -> float:
        """The memory bandwidth as a multiple of an H100's."""
        return self.memory_gbs / H100_MEMORY_GBS

    @property
    def relative_l2_size(self) -> float:
        """The L2 capacity as a multiple of an H100's."""
        return self.l2_bytes / H100_L2_BYTES

    def without_tma(self) -> "Target":
        """Return a target for which tensor views use pointers in place of TMA descriptors."""
        return self._replace(arch=80)


INTERPRETER = Target(arch=90, sms=4)


@cache
def get_target(device: int, stream: int = 0, reserved_sms: int = 0) -> Target:
    """Return the target of a CUDA device.

    Nothing is measured, so ranks with equal GPUs get equal targets. A stream that is limited to some SMs still shares
    the whole GPU's memory and L2, so only its `sms` differs.

    Args:
        device: the CUDA device index.
        stream: the handle of the stream that kernels are launched on.
        reserved_sms: the number of SMs to leave to other kernels.
    """
    properties = torch.cuda.get_device_properties(device)
    stream_sm_count = stream_sms.get(stream, properties.multi_processor_count)
    return Target(
        arch=properties.major * 10 + properties.minor,
        sms=max(stream_sm_count - reserved_sms, 1),
        memory_gbs=_get_memory_gbs(properties),
        l2_bytes=properties.L2_cache_size or H100_L2_BYTES,
    )


def _get_memory_gbs(properties: Any) -> float:
    """Return the data sheet's memory bandwidth. For an unlisted GPU, derive it from the peak clock and bus width."""
    spec = find_gpu_spec(properties.name)
    if spec is not None:
        return float(spec.memory_gbs)
    transfers_per_ns = 2 * properties.memory_clock_rate / 1e6  # double data rate; the clock is in kHz
    bytes_per_transfer = properties.memory_bus_width / 8
    return transfers_per_ns * bytes_per_transfer or H100_MEMORY_GBS  # a driver may report 0


def get_device_uuid(device: torch.device) -> str | None:
    """Return the UUID of a CUDA device, or None for any other device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def get_arch(device: torch.device) -> int:
    """Return the architecture of a CUDA device, or the one that the interpreter emulates for any other device."""
    return get_target(device.index).arch if device.type == "cuda" else INTERPRETER.arch


def can_compile_for(arch: int) -> bool:
    """Return whether the installed Triton compiles distgemm's kernels for `arch`.

    Triton emits no Tensor Core instructions for Volta and Turing, and the assembler of 3.6 does not know sm_110.
    """
    return arch >= 80 and (arch != 110 or has_version(triton, ">=3.7"))


@cache
def supports_kernels(device: torch.device) -> bool:
    """Return whether distgemm's kernels run on `device`. Otherwise operations fall back to torch."""
    if device.type == "cuda":
        return not INTERPRETED and can_compile_for(get_target(device.index).arch)
    return INTERPRETED and device.type == "cpu"


@cache
def supports_fp8(device: torch.device) -> bool:
    """Return whether the Tensor Cores of `device` take FP8 operands."""
    target = get_target(device.index) if device.type == "cuda" else INTERPRETER
    return target.has_fp8
