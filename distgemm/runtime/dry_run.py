"""Find the kernels that some calls need, without launching any and without communicating."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distgemm.compat.torch_api import disable_torch_function
from distgemm.runtime.compiler import KernelCacheMiss
from distgemm.runtime.launch import KernelLaunch, LaunchBuilder, LaunchHook, LaunchPlan, plan_factory, to_meta
from distgemm.runtime.target import Target

# Takes a kernel's unique key, a launch of that kernel, and the architecture.
CacheMissCallback = Callable[[str, KernelLaunch, int], object]


@contextmanager
def enter_dry_run(on_cache_miss: CacheMissCallback) -> Iterator[None]:
    """Make this thread's operations return placeholders, and report each kernel that no cache holds."""
    original_make = plan_factory.make
    original_plans = {cache: dict(plans) for cache, plans in plan_factory.caches.items()}
    plan_factory.make = partial(_make_dry_run_plan, on_cache_miss)
    for plans in plan_factory.caches.values():
        plans.clear()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # backward passes stay on this thread
            yield
    finally:
        plan_factory.make = original_make
        for cache, plans in plan_factory.caches.items():
            plans.clear()
            plans.update(original_plans.get(cache, {}))


def is_dry_run() -> bool:
    """Return whether this thread is inside `enter_dry_run`."""
    return plan_factory.make is not LaunchPlan


def make_placeholder(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, inputs: Sequence[Tensor]
) -> Tensor:
    """Return an operation's result for a dry run: zeros, which are safe as indices.

    An exchange of int64 counts returns a copy of its input instead, as if every peer had sent the same counts.
    """
    for tensor in inputs:
        if tensor.dtype == dtype == torch.int64 and tensor.shape == tuple(shape):
            return tensor.clone()
    return torch.zeros(shape, dtype=dtype, device=device)


def _make_dry_run_plan(
    on_cache_miss: CacheMissCallback,
    builder: LaunchBuilder,
    target: Target,
    args: Sequence[Any],
    device: torch.device,
    stream: int,
) -> Callable[..., list[Tensor | None]]:
    with disable_torch_function():  # `preserve_state` would intercept every operation on the meta tensors
        outputs, launches = builder(target, *map(to_meta, args))
        for launch in filter(None, launches):
            try:
                launch.compile(target.arch, only_cached=True)
            except KernelCacheMiss as cache_miss:
                on_cache_miss(cache_miss.args[0], launch, target.arch)

    def make_outputs(inputs: Sequence[Tensor], launch_hook: LaunchHook | None) -> list[Tensor | None]:
        return [
            None if output is None else make_placeholder(output.shape, output.dtype, device, inputs)
            for output in outputs
        ]

    return make_outputs
