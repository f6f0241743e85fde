"""This module intercepts torch's random functions, to make replicas agree and shards differ.

No state is kept besides torch's default generators, so `torch.manual_seed`, activation checkpointing and CUDA graphs
work as on one device. Every rank draws. For a replicated activation, the first rank's result is then broadcast. For
a sharded one, each rank draws from its own substream.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from distgemm.comm.group import Group
from distgemm.compat.random_patches import (
    allow_modes_in_compiled_checkpoint,
    get_current_function_mode,
    pop_function_mode,
    push_function_mode,
)
from distgemm.models.randomness.compiled_ops import compute_shard_attention, draw_shard_mask
from distgemm.models.randomness.sources import IN_PLACE_FUNCTIONS, RANDOM_FUNCTIONS
from distgemm.nn.generators import has_generator_per_rank, reserve_substream, use_substream
from distgemm.ops import collective_operators
from distgemm.ops.collectives import apply_with_backward

Function = Callable[..., Any]


class RandomMode(TorchFunctionMode):
    """This mode intercepts random functions. `is_sharded` is true between a block's column and row layers."""

    def __init__(self, group: Group, is_sharded: bool) -> None:
        super().__init__()
        self.group = group
        self.is_sharded = is_sharded

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in RANDOM_FUNCTIONS:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention and not _get_attention_dropout(*args, **kwargs):
            return func(*args, **kwargs)
        # An eager block already runs in this rank's substream, and threads draw in turn from one generator.
        if self.is_sharded and not (is_dynamo_compiling() and has_generator_per_rank(self.group)):
            return func(*args, **kwargs)
        if func is F.dropout:
            return self._apply_dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and self.is_sharded:
            return compute_shard_attention(self.group, *args, **kwargs)
        draw = _draw_sharded if self.is_sharded else _draw_replicated
        if args and (func.__name__ in IN_PLACE_FUNCTIONS or kwargs.get("inplace")):

            def draw_out_of_place(x: Tensor, *other_args: Any, **options: Any) -> Tensor:
                return func(x.clone(), *other_args, **options)

            return args[0].copy_(draw(draw_out_of_place, args, kwargs, self.group))
        return draw(func, args, kwargs, self.group)

    def _apply_dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Apply dropout. It communicates at most a boolean mask, and nothing in the backward pass."""
        if not training or not 0 < p < 1:
            return F.dropout(input, p, training, inplace)
        if self.is_sharded:
            keep_mask = draw_shard_mask(input.detach(), p, self.group.handle)
        else:
            local_mask = torch.rand(input.shape, dtype=torch.float32, device=input.device) >= p
            keep_mask = _broadcast_from_first_rank(local_mask, self.group)
        output = input * keep_mask / (1 - p)
        return input.copy_(output) if inplace else output


def get_random_mode() -> RandomMode | None:
    """Return the innermost torch function mode, if it is a `RandomMode`."""
    mode = get_current_function_mode()
    return mode if isinstance(mode, RandomMode) else None


def set_activations_sharded(is_sharded: bool) -> None:
    """Tell the active `RandomMode`, if any, whether the following draws apply to sharded activations."""
    if (mode := get_random_mode()) is not None:
        mode.is_sharded = is_sharded


def call_in_random_mode(function: Function, args: Any, kwargs: Any, group: Group, is_sharded_block: bool) -> Any:
    """Call `function` in a new `RandomMode`, which replaces the active one so that each draw is handled once.

    A compiled checkpoint may not modify an object from outside it, so the active mode cannot be reused.
    """
    if is_dynamo_compiling():
        allow_modes_in_compiled_checkpoint()
    outer_mode = get_random_mode()
    if outer_mode is not None:
        pop_function_mode()
    try:
        mode = RandomMode(group, outer_mode is not None and outer_mode.is_sharded)
        if is_sharded_block and not is_dynamo_compiling() and has_generator_per_rank(group):
            # The substream also covers attention kernels from other packages, which the mode does not intercept.
            with use_substream(group.device, *reserve_substream(group)), mode:
                return function(*args, **kwargs)
        with mode:
            return function(*args, **kwargs)
    finally:
        if outer_mode is not None:
            push_function_mode(outer_mode)


def _get_attention_dropout(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *_: Any, **options: Any
) -> float:
    """Return `dropout_p` from the arguments of `scaled_dot_product_attention`."""
    return dropout_p


def _draw_sharded(function: Function, args: Any, kwargs: Any, group: Group) -> Tensor:
    """Draw once for each rank and keep this rank's result, which differs from the others' even with equal seeds."""
    return torch.stack([function(*args, **kwargs) for _ in range(group.size)])[group.rank]


def _draw_replicated(function: Function, args: Any, kwargs: Any, group: Group) -> Tensor:
    """Give all ranks the first rank's result and, in the backward pass, its gradients."""

    def broadcast_gradient(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.requires_grad:
            return value
        return apply_with_backward(
            value, lambda x: x.view_as(x), lambda gradient: _broadcast_from_first_rank(gradient, group)
        )

    args = [broadcast_gradient(value) for value in args]
    kwargs = {name: broadcast_gradient(value) for name, value in kwargs.items()}
    return apply_with_backward(
        function(*args, **kwargs), lambda x: _broadcast_from_first_rank(x, group), lambda gradient: gradient
    )


def _broadcast_from_first_rank(x: Tensor, group: Group) -> Tensor:
    if x.device == group.device:
        return collective_operators.broadcast(x, group, 0)
    # A value drawn on the host, as for LayerDrop, is a constant of a CUDA graph and cannot pass through the GPU there.
    if not is_dynamo_compiling() and torch.cuda.is_current_stream_capturing():
        return x
    return collective_operators.broadcast(x.to(group.device), group, 0).to(x.device)
