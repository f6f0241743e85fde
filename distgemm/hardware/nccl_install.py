"""Detect conflicting NCCL wheels, of which there is one for each CUDA version.

This module does not import torch, because the wrong wheel can break that import.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

_NCCL_WHEEL_NAME = re.compile(r"nvidia[-_]nccl[-_]cu\d+")


def list_nccl_wheels() -> list[str]:
    """Return the installed NCCL wheels as requirements, such as "nvidia-nccl-cu13==2.28.9"."""
    wheels = [wheel for wheel in metadata.distributions() if _NCCL_WHEEL_NAME.fullmatch(wheel.name or "")]
    return sorted({f"{wheel.name.replace('_', '-')}=={wheel.version}" for wheel in wheels})


def find_nccl_conflict() -> tuple[str, str] | None:
    """Return the problem and its fix if several NCCL wheels are installed, and otherwise None."""
    wheels = list_nccl_wheels()
    if len(wheels) < 2:
        return None
    wheel_names = [wheel.partition("==")[0] for wheel in wheels]
    command = f"pip uninstall {' '.join(wheel_names)}"
    for requirement in metadata.requires("torch") or ():
        if _NCCL_WHEEL_NAME.match(requirement):
            without_marker = requirement.partition(";")[0].strip()
            command += f" && pip install '{without_marker}'"
            break
    problem = f"{' and '.join(wheels)} are both installed, and one has overwritten the other's libnccl.so.2"
    return problem, f"Keep only the NCCL that torch requires: {command}"


@contextmanager
def annotate_nccl_conflict() -> Iterator[None]:
    """Add a note about conflicting NCCL wheels to an ImportError.

    With an older NCCL than it was built for, `import torch` fails on a missing symbol, so `distgemm doctor` cannot run.
    """
    try:
        yield
    except ImportError as error:
        conflict = find_nccl_conflict()
        if conflict:
            error.add_note("distgemm: " + ". ".join(conflict))
        raise
