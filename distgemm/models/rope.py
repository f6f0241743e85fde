"""This module runs Llama's rotary embedding as one kernel, where transformers launches ten."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from distgemm.gemm.linear import DTYPES
from distgemm.kernels.elementwise.rope import RopeHalves, RopeParams, rope_kernel
from distgemm.ops.tensor_checks import check_tensors, needs_check
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels
from distgemm.runtime.tensor_views import make_pointer_view

MAX_BLOCK_HEADS = 32  # per tile
MAX_HEAD_DIM = 512


def apply_rope(original_rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Replace `apply_rotary_pos_emb(q, k, cos, sin)`. Arguments that the kernel cannot take go to `original_rope`."""
    if kwargs or len(args) != 4 or not _has_supported_layout(*args):
        return original_rope(*args, **kwargs)
    q, k, cos, sin = args
    if q.dtype not in DTYPES or not supports_kernels(q.device):
        # This is the kernel's formula and not the model's, so that verification in FP64 compares the two.
        return rope_reference(q, k, cos, sin)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        return _RopeFunction.apply(q, k, cos, sin)
    return launch_rope(q, k, cos, sin, conjugate=False)


def rope_reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Compute Llama's rotary embedding with torch's operations."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    return apply_rotary_pos_emb(q, k, cos, sin)


def _has_supported_layout(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether the tensors have the shapes that `launch_rope` documents, and `cos` and `sin` are constants."""
    if needs_check(q, k) or needs_check(cos, sin):  # Only torch's operations handle tangents and subclasses.
        return False
    if q.dim() != 4 or not q.dtype == k.dtype == cos.dtype == sin.dtype or cos.requires_grad or sin.requires_grad:
        return False
    batch_size, _, num_tokens, head_dim = q.shape
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        return False
    if cos.shape != sin.shape or cos.shape not in ((1, num_tokens, head_dim), (batch_size, num_tokens, head_dim)):
        return False
    return (len(k), *k.shape[2:]) == (batch_size, num_tokens, head_dim) and q.numel() > 0 and k.numel() > 0


def launch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, conjugate: bool) -> tuple[Tensor, Tensor]:
    """Launch the kernel, and return the rotated `q` and `k`.

    Args:
        q: [batch_size, num_heads, num_tokens, head_dim]. It is usually token-major in memory, and then is not copied.
        k: the same, with its own head count.
        cos: [1 or batch_size, num_tokens, head_dim].
        sin: the same.
        conjugate: apply the transposed rotation, which gives the gradients.
    """
    q_rows = q.transpose(1, 2).flatten(0, 1)
    k_rows = k.transpose(1, 2).flatten(0, 1)
    q_out, k_out = run_builder(build_rope, q.device, q_rows, k_rows, cos.contiguous(), sin.contiguous(), conjugate)
    token_shape = q.shape[0], q.shape[2]
    return q_out.unflatten(0, token_shape).transpose(1, 2), k_out.unflatten(0, token_shape).transpose(1, 2)


def build_rope(
    target: Target, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, conjugate: bool
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Build the launch, with one CTA per token. `q` and `k` are [tokens, num_heads, head_dim], with any strides."""
    q_out = q.new_empty(q.shape)
    k_out = k.new_empty(k.shape)
    q_params = RopeParams(_make_half_views(q), _make_half_views(q_out))
    k_params = RopeParams(_make_half_views(k), _make_half_views(k_out))
    cos_views = _make_half_views(cos.flatten(0, 1)[:, None])
    sin_views = _make_half_views(sin.flatten(0, 1)[:, None])
    num_positions = cos.shape[:2].numel()
    args = (q_params, k_params, cos_views, sin_views, num_positions, conjugate)
    return [q_out, k_out], [KernelLaunch(rope_kernel, len(q), args)]


def _make_half_views(x: Tensor) -> RopeHalves:
    """Return views of the first and the second half of each head of x [tokens, num_heads, head_dim]."""
    block_heads = min(next_power_of_2(x.shape[1]), MAX_BLOCK_HEADS)
    block_features = next_power_of_2(x.shape[2] // 2)
    first_half, second_half = x.chunk(2, 2)
    return RopeHalves(
        make_pointer_view(first_half, block_heads, block_features),
        make_pointer_view(second_half, block_heads, block_features),
    )


class _RopeFunction(torch.autograd.Function):
    """The rotation is linear, so each derivative is the same kernel with `conjugate` toggled."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, conjugate: bool = False
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.conjugate = conjugate
        return launch_rope(q, k, cos, sin, conjugate)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        if needs_check(grad_q, grad_k):
            check_tensors("the backward pass of the rotary embedding", grad_q=grad_q, grad_k=grad_k)
        cos, sin = ctx.saved_tensors
        rotate = _RopeFunction.apply if torch.is_grad_enabled() else launch_rope
        grad_q, grad_k = rotate(grad_q, grad_k, cos, sin, not ctx.conjugate)
        return grad_q, grad_k, None, None, None
