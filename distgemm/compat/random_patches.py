"""This module has the private torch names and the torch.compile patches needed to intercept random functions."""

from typing import Any

import torch
import wrapt
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from distgemm.compat.versions import define_patch

# These are aliases and not wrappers, so that torch.compile recognizes them as it does torch's own.
get_current_function_mode = _get_current_function_mode
pop_function_mode = _pop_mode
push_function_mode = _push_mode


@define_patch(torch, ">=2.11")
def patch_overridable_random_functions() -> None:
    """Make torch.compile pass the random factory functions to a torch function mode, as eager mode does."""
    from torch._dynamo.variables.torch import get_overridable_functions

    names = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal")
    get_overridable_functions().update(getattr(torch, name) for name in names)


@define_patch(torch, "<2.16")
def patch_checkpointed_effects() -> None:
    """Make a compiled checkpoint save the result of a collective, as torch 2.16 does. Recomputing one fails."""

    def clear_recompute_tags(force_save_effectful_ops: Any, _: Any, args: Any, kwargs: Any) -> Any:
        for node in args[0].graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
            node.meta.pop("recompute", None)
        return force_save_effectful_ops(*args, **kwargs)

    wrapt.wrap_function_wrapper("torch._functorch.partitioners", "force_save_effectful_ops", clear_recompute_tags)


def allow_modes_in_compiled_checkpoint() -> None:
    """Allow a traced activation checkpoint to push a torch function mode. Call it while tracing.

    The compiler rejects a graph's first use of the mode stack if that is inside a checkpoint.
    """
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_use_mode_stack)


def _use_mode_stack() -> None:
    with BaseTorchFunctionMode():
        pass
