"""These operators draw random values that differ between ranks, inside a compiled graph.

The compiler reorders random operations and derives their seeds at the start of the graph, so a generator's state
cannot be switched around them. Each operator switches it internally.
"""

from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.compat.torch_api import enable_autograd_dispatch
from distgemm.compat.torch_patches import register_ordered_effect
from distgemm.nn.generators import reserve_substream, use_substream
from distgemm.ops.registry import LIBRARY

# The generator's offset is read on the host, so the compiler's own CUDA graphs must not replay attention's forward
# and backward operators separately.
SEEDED = torch.Tag.nondeterministic_seeded
CUDAGRAPH_UNSAFE = torch.Tag.cudagraph_unsafe


@torch.library.custom_op("distgemm::draw_shard_mask", mutates_args=(), tags=(SEEDED,))
def draw_shard_mask(x: Tensor, p: float, group_handle: int) -> Tensor:
    """Return a boolean mask of x's shape that is false with probability `p`, independently on each rank."""
    with use_substream(x.device, *reserve_substream(Group.by_handle[group_handle])):
        return torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - p)


@draw_shard_mask.register_fake
def _make_fake_mask(x: Tensor, p: float, group_handle: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


def compute_shard_attention(
    group: Group,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Run `scaled_dot_product_attention` with independent dropout on each rank. The backward pass recomputes it."""
    tensors = [query, key, value, attn_mask]
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        tensors = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in tensors]
    needs_gradient = [tensor is not None and tensor.requires_grad for tensor in tensors]
    return _attention_forward(*tensors, needs_gradient, dropout_p, is_causal, scale, enable_gqa, group.handle)[0]


def _run_attention(
    tensors: list[Any], substream: Tensor, needs_gradient: list[bool], **options: Any
) -> tuple[Tensor, list[Tensor]]:
    """Return the output and the inputs that need gradients. Both passes call it, so that torch picks one kernel."""
    inputs: list[Any] = [
        None if tensor is None else tensor.detach().requires_grad_(needed)
        for tensor, needed in zip(tensors, needs_gradient, strict=True)
    ]
    device = inputs[0].device
    with use_substream(device, *substream.tolist()), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        output = F.scaled_dot_product_attention(*inputs, **options)
    return output, list(compress(inputs, needs_gradient))


@torch.library.custom_op("distgemm::shard_attention", mutates_args=(), tags=(SEEDED, CUDAGRAPH_UNSAFE))
def _attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    needs_gradient: list[bool],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    group_handle: int,
) -> tuple[Tensor, Tensor]:
    substream = torch.tensor(reserve_substream(Group.by_handle[group_handle]), device="cpu")
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    with enable_autograd_dispatch():
        output, _ = _run_attention([query, key, value, attn_mask], substream, needs_gradient, **options)
    return output.detach().contiguous(), substream


@torch.library.custom_op("distgemm::shard_attention_backward", mutates_args=(), tags=(CUDAGRAPH_UNSAFE,))
def _attention_backward(
    output_gradient: Tensor,
    substream: Tensor,
    tensors: list[Tensor | None],
    needs_gradient: list[bool],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> list[Tensor]:
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    with enable_autograd_dispatch():
        output, inputs = _run_attention(tensors, substream, needs_gradient, **options)
        return [gradient.contiguous() for gradient in torch.autograd.grad(output, inputs, output_gradient)]


@_attention_forward.register_fake
def _make_fake_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty((*query.shape[:-1], value.shape[-1])), torch.empty(2, dtype=torch.int64, device="cpu")


@_attention_backward.register_fake
def _make_fake_gradients(
    output_gradient: Tensor, substream: Tensor, tensors: list[Tensor], needs_gradient: list[bool], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in compress(tensors, needs_gradient)]


def _save_attention_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, attn_mask, ctx.needs_gradient, *ctx.options, _group_handle = inputs
    ctx.save_for_backward(output[1], query, key, value, attn_mask)


def _compute_attention_gradients(ctx: Any, output_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    substream, *tensors = ctx.saved_tensors
    gradients = iter(_attention_backward(output_gradient, substream, tensors, ctx.needs_gradient, *ctx.options))
    tensor_gradients = [next(gradients) if needed else None for needed in ctx.needs_gradient]
    num_other_inputs = len(ctx.options) + 2  # with `needs_gradient` and `group_handle`
    return *tensor_gradients, *[None] * num_other_inputs


_attention_forward.register_autograd(_compute_attention_gradients, setup_context=_save_attention_inputs)

# A compiled checkpoint then saves their results, so that the backward pass never draws again.
register_ordered_effect(LIBRARY, torch.ops.distgemm.draw_shard_mask.default)
register_ordered_effect(LIBRARY, torch.ops.distgemm.shard_attention.default)
