"""This module controls whether torch's symmetric memory creates the multicast object that NVLS reduction needs.

torch reads `TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES` anew in each rendezvous (`CUDASymmetricMemory.cu`). Without it,
torch rejects ranks whose device indices are equal. With it, torch creates no multicast object, for any library.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

OVERLAP_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
DISABLE_VARIABLE = "TORCH_SYMM_MEM_DISABLE_MULTICAST"


class NoMulticast(Enum):
    """Tells why a group has no NVLS (in-switch) reduction, although its switch supports it."""

    SHARED_GPU = "some ranks share a GPU"
    EQUAL_INDICES = "some ranks see different GPUs under one device index, for which torch creates no multicast object"
    OVERLAP_ALLOWED = f"{OVERLAP_VARIABLE}=1 is set, so torch creates no multicast object"
    DISABLED = f"{DISABLE_VARIABLE}=1 is set"
    UNAVAILABLE = "torch got no multicast object from the driver"
    FAILED_CHECK = "in-switch reduction failed its check"


def is_enabled(variable: str) -> bool:
    """Return whether torch reads the environment variable as true."""
    return os.environ.get(variable) == "1"


@contextmanager
def allow_overlapping_devices() -> Iterator[None]:
    """Let a rendezvous accept equal device indices, and then restore the environment."""
    previous_value = os.environ.get(OVERLAP_VARIABLE)
    os.environ[OVERLAP_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[OVERLAP_VARIABLE]
        else:
            os.environ[OVERLAP_VARIABLE] = previous_value
