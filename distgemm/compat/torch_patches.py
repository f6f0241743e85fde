"""Patches of torch's compiler, gradient scaler and CUDA graphs."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch._library.effects import EffectType
from torch.distributed.tensor import DTensor

from distgemm.compat.versions import define_patch, has_version

GraphHook = Callable[[torch.cuda.CUDAGraph], None]

_ordered_operators: set[Any] = set()


def register_ordered_effect(library: torch.library.Library, operator: Any) -> None:
    """Stop torch.compile from dropping the calls of a custom operator, or reordering them among such operators."""
    library._register_effectful_op(operator.name(), EffectType.ORDERED)
    _ordered_operators.add(operator)
    _patch_inductor_effect_order()


@define_patch(torch, "<2.15")
def _patch_inductor_effect_order() -> None:
    """Inductor stores the order of effects by buffer name, and its scheduler looks it up by operation name."""

    def wrap_scheduler(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "Scheduler.compute_dependencies", _chain_ordered_calls)

    wrapt.register_post_import_hook(wrap_scheduler, "torch._inductor.scheduler")


def _chain_ordered_calls(compute_dependencies: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    """Make each call of an ordered operator depend on the previous one, then run the scheduler's own analysis."""
    from torch._inductor.virtualized import V

    graph: Any = V.graph
    calls = [call for call in graph.operations if getattr(call, "op_overload", None) in _ordered_operators]
    if calls and not hasattr(graph, "additional_star_deps"):
        raise RuntimeError(
            f"torch.compile: Inductor in torch {torch.__version__} has no GraphLowering.additional_star_deps, so it "
            "could reorder distgemm's collectives; install a released torch, or compile with backend='aot_eager'"
        )
    for previous, following in pairwise(calls):
        graph.additional_star_deps[following.get_operation_name()].add(previous.get_name())
    return compute_dependencies(*args, **kwargs)


@define_patch(torch, ">=2.11")
def patch_grad_scaler() -> None:
    """Make torch's GradScaler share an overflow over the whole mesh of its DTensor gradients.

    It reduces `found_inf` only along the mesh dimensions that shard the first gradient.
    """
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    original_handler = handlers[unscale]

    def unscale_and_share(operator: Any, args: Any, kwargs: Any) -> None:
        original_handler(operator, args, kwargs)
        gradients, found_inf = args[:2]
        mesh = gradients[0].device_mesh
        for mesh_dim, placement in enumerate(gradients[0].placements):
            if placement.is_replicate():
                dist.all_reduce(found_inf, dist.ReduceOp.MAX, mesh.get_group(mesh_dim))

    handlers[unscale] = unscale_and_share


def register_graph_hooks(capture_start: GraphHook, capture_end: GraphHook, replay_start: GraphHook) -> None:
    """Call each hook with every CUDA graph: once its capture has begun, when that ends, and before each replay."""
    if has_version(torch, ">=2.14"):
        graphs: Any = torch.cuda.graphs
        graphs.register_graph_capture_start_hook(capture_start)
        graphs.register_graph_capture_end_hook(capture_end)
        graphs.register_graph_replay_start_hook(replay_start)
        return

    # Earlier versions have no hooks, so the graph's methods are wrapped.
    def begin_capture(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        capture_start(graph)

    def end_capture(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
        capture_end(graph)
        original(*args, **kwargs)

    def replay_graph(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
        replay_start(graph)
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_begin", begin_capture)
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_end", end_capture)
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "replay", replay_graph)
