"""Compile ahead of time the kernels that a layer or a model will need."""

from collections.abc import Callable, Iterable

import torch

from distgemm.runtime.compile_pool import CompilePool, serialize_compile_job
from distgemm.runtime.dry_run import enter_dry_run
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.state_snapshot import preserve_state
from distgemm.runtime.target import supports_kernels

TOKEN_COUNT_STEP = 1 / 32  # relative


def prepare(call: Callable[[int], object], tokens: int | Iterable[int]) -> int:
    """Compile, on all cores, the kernels that `call(count)` needs.

    Within `call`, distgemm's operations launch nothing, send nothing and return zeros. Torch's run as usual.
    Gradients, module buffers and torch's random generators are restored afterward. Without a GPU this does nothing.

    Args:
        call: runs the layer or model on `count` tokens.
        tokens: the counts to try, or the largest count. That stands for every count up to 64, then steps of 3%.

    Returns:
        The number of kernels that were not in Triton's cache.

    Raises:
        ValueError: `tokens` is empty, or has a count under 1.
    """
    counts = sorted(set(sample_token_counts(tokens) if isinstance(tokens, int) else tokens))
    if not counts or counts[0] < 1:
        raise ValueError(f"prepare: tokens must be a count of 1 or more, or several such counts, not {tokens!r:.60}")
    if not can_run_kernels():
        return 0
    missing_kernels: dict[str, tuple[KernelLaunch, int]] = {}
    with CompilePool() as pool:

        def submit_kernel(key: str, launch: KernelLaunch, arch: int) -> None:
            if key not in missing_kernels:
                missing_kernels[key] = launch, arch
                pool.submit(key, serialize_compile_job(launch, arch))

        with enter_dry_run(submit_kernel), preserve_state():
            for count in reversed(counts):  # so that each call fits in the memory that the previous one freed
                call(count)
        pool.wait()
    for launch, arch in missing_kernels.values():
        launch.compile(arch)  # loads it from the cache, or raises the error that the pool dropped
    return len(missing_kernels)


def sample_token_counts(max_tokens: int) -> list[int]:
    """Return every small count, then steps of a few percent. Each kernel serves a range of counts, usually wide."""
    counts = [1]
    while counts[-1] < max_tokens:
        counts.append(counts[-1] + max(int(counts[-1] * TOKEN_COUNT_STEP), 1))
    return [*counts[:-1], max_tokens]


def can_run_kernels() -> bool:
    """Return whether the current device is a GPU on which distgemm's kernels run."""
    return torch.cuda.is_available() and supports_kernels(torch.device("cuda", torch.cuda.current_device()))
