"""This module fuses a vocabulary-parallel LM head with its cross-entropy loss, and never holds the whole logits.

The forward pass takes one chunk of tokens at a time: it computes the logits, overwrites them with their gradient, and
runs dgrad and wgrad. So the head takes three GEMMs, as it does unfused, and the backward pass only scales the results.
A call with only one chunk leaves those two GEMMs to the backward pass.
"""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.transfer import sizes_to_slices
from distgemm.gemm import linear as gemm
from distgemm.gemm.cross_entropy import compute_logsumexp, overwrite_with_gradient
from distgemm.gemm.partials import compute_partial, get_partial_dtype
from distgemm.int_math import cdiv
from distgemm.nn.vocabulary import get_local_ids, vocab_parallel_cross_entropy
from distgemm.ops.parallel_linear import parallel_linear
from distgemm.ops.parallel_spec import LOCAL, REPLICATED, ParallelSpec
from distgemm.ops.tensor_checks import is_creating_graph

MAX_CHUNK_ELEMENTS = 2**28  # of one rank's logits
MIN_CHUNK_TOKENS = 1024  # with fewer, accumulating the weight's gradient is bound by memory
# The loss scale is unknown in the forward pass, so FP16 gradients of the logits, which are at most 1, get this one.
FP16_GRADIENT_SCALE = 2.0**15


class LossSpec(NamedTuple):
    """A spec holds the arguments of `linear_cross_entropy` that have no gradient."""

    target: Tensor  # int64 [tokens]
    divisor: Tensor  # a scalar
    group: Group | None  # None for one rank
    vocab_sizes: tuple[int, ...]
    ignore_index: int


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    group: Group | None,
    vocab_sizes: tuple[int, ...],
    *,
    ignore_index: int = -100,
    divisor: Tensor | float | None = None,
) -> Tensor:
    """Compute the cross-entropy of `linear(x, weight, bias)`. All ranks get the same loss, which counts once.

    Args:
        x: [..., hidden_size], equal on all ranks.
        weight: this rank's [local vocabulary size, hidden_size], in the dtype of x. Autocast does not apply.
        bias: this rank's [local vocabulary size], or None.
        target: int64 with one global class index for each token, equal on all ranks.
        group: the ranks that shard the vocabulary, if any.
        vocab_sizes: each rank's class count.
        ignore_index: a target value that contributes no loss and no gradient.
        divisor: what the summed loss is divided by. The default is the count of the targets that are not ignored.

    Returns:
        A scalar, in FP32 or wider.
    """
    if target.numel() != x.shape[:-1].numel() or target.dtype != torch.int64:
        raise ValueError(
            f"the hidden states are {list(x.shape)}, so the labels must be torch.int64 {list(x.shape[:-1])}, "
            f"not {target.dtype} {list(target.shape)}"
        )
    target = target.flatten().to(x.device)
    if divisor is None:
        divisor = (target != ignore_index).sum()
    elif not isinstance(divisor, Tensor):
        divisor = target.new_full((), divisor, dtype=torch.float32)
    spec = LossSpec(
        target=target,
        divisor=divisor.to(x.device).reshape(()),
        group=group if group and group.size > 1 else None,
        vocab_sizes=vocab_sizes,
        ignore_index=ignore_index,
    )
    with torch.autocast(x.device.type, enabled=False):
        return _LinearCrossEntropyFunction.apply(gemm.flatten_rows(x), weight, bias, spec)


class _HeadGradients(NamedTuple):
    """These are the gradients of the head's inputs over some tokens. One that is not needed is None."""

    partial_grad_x: Tensor | None  # still to be summed over the ranks
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def _compute_head_gradients(
    ctx: Any, x: Tensor, weight: Tensor, grad_logits: Tensor, previous: _HeadGradients | None
) -> _HeadGradients:
    """Return the gradients of one chunk. Those of the parameters are added to `previous` in FP32, if it is given."""
    needs_dgrad, needs_wgrad, needs_bias_grad, _ = ctx.needs_input_grad
    sum_dtype = torch.promote_types(x.dtype, torch.float32)
    partial_grad_x = compute_partial(grad_logits, weight.mT) if needs_dgrad else None
    grad_weight = None
    if needs_wgrad and previous is None:
        grad_weight = gemm.linear(grad_logits.mT, x.mT)[0]
    elif needs_wgrad and previous is not None:
        grad_weight = _accumulate_product(previous.grad_weight, grad_logits.mT, x, sum_dtype)
    grad_bias = grad_logits.sum(0, dtype=sum_dtype) if needs_bias_grad else None
    if grad_bias is not None and previous is not None and previous.grad_bias is not None:
        grad_bias = previous.grad_bias + grad_bias
    return _HeadGradients(partial_grad_x, grad_weight, grad_bias)


def _accumulate_product(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `total + a @ b` in `dtype`, in place. This is cuBLAS, since our epilogues do not accumulate."""
    if a.is_cuda and a.dtype != dtype and a.numel():
        if total is None:
            return torch.mm(a, b, out_dtype=dtype)
        return torch.addmm(total, a, b, out_dtype=dtype, out=total)
    return a.to(dtype) @ b.to(dtype) if total is None else total.addmm_(a.to(dtype), b.to(dtype))


def _get_chunk_tokens(token_count: int, spec: LossSpec) -> int:
    """Return the tokens in a chunk. It is the same on all ranks, and balances the chunks."""
    max_tokens = max(MAX_CHUNK_ELEMENTS // max(spec.vocab_sizes), MIN_CHUNK_TOKENS)
    num_chunks = max(cdiv(token_count, max_tokens), 1)
    return max(cdiv(cdiv(token_count, num_chunks), 128) * 128, 128)


class _LinearCrossEntropyFunction(torch.autograd.Function):
    """This is the autograd function of `linear_cross_entropy`, for a matrix x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, spec: LossSpec) -> Tensor:
        group = spec.group
        vocab_start, local_vocab_size = sizes_to_slices(spec.vocab_sizes)[group.rank if group else 0]
        is_counted = spec.target != spec.ignore_index
        target = spec.target * is_counted
        local_target, is_remote = get_local_ids(target, vocab_start, local_vocab_size, sum(spec.vocab_sizes))

        # Each token's gradient includes the divisor, so that the backward pass usually multiplies by exactly 1.
        sum_dtype = torch.promote_types(x.dtype, torch.float32)
        inverse_divisor = torch.where(is_counted.any(), 1 / spec.divisor.to(sum_dtype), 0)
        is_fp16 = x.dtype == torch.float16
        token_scales = is_counted.to(sum_dtype) * (FP16_GRADIENT_SCALE if is_fp16 else inverse_divisor)
        ctx.backward_scale = inverse_divisor / FP16_GRADIENT_SCALE if is_fp16 else 1.0

        chunk_tokens = _get_chunk_tokens(len(x), spec)
        token_tensors = (x, local_target, is_remote, target - vocab_start, token_scales)
        losses = []
        grad_x_chunks = []
        gradients = _HeadGradients(None, None, None)
        for chunk in zip(*(tensor.split(chunk_tokens) for tensor in token_tensors), strict=True):
            x_chunk, target_index, is_remote_chunk, target_column, scales = chunk
            logits: Any = gemm.linear(x_chunk, weight, bias, allow_clusters=group is None)[0]
            logsumexp, target_logit = _reduce_over_vocabulary(logits, target_index, is_remote_chunk, group)
            losses.append(logsumexp - target_logit)
            overwrite_with_gradient(logits, logsumexp, target_column, scales)
            if len(x) > chunk_tokens:
                gradients = _compute_head_gradients(ctx, x_chunk, weight, logits, gradients)
                grad_x_chunks.append(gradients.partial_grad_x)
                logits = None  # freed before the next chunk's are allocated
        if gradients.partial_grad_x is not None:
            gradients = gradients._replace(partial_grad_x=torch.cat(cast(list[Tensor], grad_x_chunks)))

        ctx.spec = spec
        ctx.save_for_backward(x, weight, bias, logits, *gradients)
        return torch.cat(losses).masked_fill(~is_counted, 0).sum() / spec.divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, grad_logits, *saved_gradients = ctx.saved_tensors
        if is_creating_graph():
            return *_compute_differentiable_gradients(ctx, grad, (x, weight, bias)), None
        scale = (grad * ctx.backward_scale).reshape(1)  # a scalar would be rounded to the other factor's dtype

        def apply_scale(tensor: Tensor | None, dtype: torch.dtype) -> Any:
            return None if tensor is None else torch.mul(tensor, scale, out=tensor.new_empty(tensor.shape, dtype=dtype))

        if grad_logits is None:
            dtypes = get_partial_dtype(x.dtype), x.dtype, x.dtype
            grad_x, grad_weight, grad_bias = map(apply_scale, saved_gradients, dtypes)
        else:
            grad_logits = apply_scale(grad_logits, x.dtype)
            grad_x, grad_weight, grad_bias = _compute_head_gradients(ctx, x, weight, grad_logits, previous=None)
        if grad_x is not None and ctx.spec.group:
            grad_x = collectives.all_reduce(grad_x, ctx.spec.group)
        return grad_x, grad_weight, grad_bias, None


def _reduce_over_vocabulary(
    logits: Tensor, target_index: Tensor, is_remote: Tensor, group: Group | None
) -> tuple[Tensor, Tensor]:
    """Return each token's log-sum-exp over all ranks' classes, and the logit of its target."""
    logsumexp = compute_logsumexp(logits)
    if not logits.shape[1]:  # `gather` needs a dummy column in an empty shard
        logits = logits.new_zeros(len(logits), 1)
    target_logit = logits.gather(1, target_index[:, None])[:, 0].to(logsumexp.dtype)
    if group is None:
        return logsumexp, target_logit
    local_values = torch.stack([logsumexp, target_logit.masked_fill(is_remote, 0)])
    values = collectives.all_gather(local_values[None], group)
    return values[:, 0].logsumexp(0), values[:, 1].sum(0)


def _compute_differentiable_gradients(ctx: Any, grad: Tensor, inputs: tuple[Any, ...]) -> list[Tensor | None]:
    """Return the gradients of `inputs` from the unfused loss, which has second derivatives."""
    spec = ctx.spec
    x, weight, bias = inputs
    options: dict[str, Any] = {"ignore_index": spec.ignore_index, "reduction": "sum"}
    if spec.group:
        logits = parallel_linear(x, weight, bias, None, ParallelSpec(REPLICATED, spec.group))
        loss_sum = vocab_parallel_cross_entropy(logits, spec.target, spec.group, **options)
    else:
        logits = parallel_linear(x, weight, bias, None, LOCAL)
        loss_sum = F.cross_entropy(logits.to(grad.dtype), spec.target, **options)
    needs_grads = ctx.needs_input_grad[:3]
    leaves = [tensor for tensor, needs_grad in zip(inputs, needs_grads, strict=True) if needs_grad]
    gradients = iter(torch.autograd.grad(loss_sum / spec.divisor, leaves, grad, create_graph=True))
    return [next(gradients) if needs_grad else None for needs_grad in needs_grads]
