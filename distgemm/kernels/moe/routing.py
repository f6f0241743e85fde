"""The top-k router kernel, which selects each token's experts from its logits."""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.signal_pad import next_power_of_2
from distgemm.kernels.struct import KernelStruct

MASKED_KEY = tl.constexpr(-(2**31))  # a sort key below that of every float


class TopKParams(KernelStruct):
    """The operands of `topk_routing_kernel`. `Routing` documents the settings."""

    logits: Tensor  # [num_tokens, num_groups * experts_per_group]
    selection_bias: Tensor | None  # affects the selection, but not the weights
    topk_ids: Tensor  # out: [num_tokens, top_k]
    topk_weights: Tensor  # out: [num_tokens, top_k]
    num_tokens: int
    block_m: tl.constexpr  # tokens per CTA
    num_groups: tl.constexpr
    experts_per_group: tl.constexpr
    top_groups: tl.constexpr
    top_k: tl.constexpr
    scoring: str
    normalize: bool
    scale: float


@triton.jit
def _to_sort_key(x: tl.tensor) -> tl.tensor:
    """Map floats to integers of the same order. NaN is the largest, so that it is selected and shows in the output."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x != x, 2**31 - 1, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


@triton.jit
def _argmax(keys: tl.tensor, axis: tl.constexpr, indices: tl.tensor) -> tl.tensor:
    """Return the lowest of `indices` at which `keys` has its maximum along `axis`."""
    is_max = keys == tl.max(keys, axis, keep_dims=True)
    return tl.min(tl.where(is_max, indices, 2**30), axis, keep_dims=True)


@triton.jit
def _keep_top_groups(params: TopKParams, selection_scores: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Mask the keys of all experts outside the `top_groups` groups whose two best scores have the highest sum."""
    shape: tl.constexpr = (
        params.block_m,
        next_power_of_2(params.num_groups),
        next_power_of_2(params.experts_per_group),
    )
    selection_scores = selection_scores.reshape(shape)
    keys = keys.reshape(shape)
    group_ids = tl.arange(0, shape[1])[None, :, None]
    member_ids = tl.arange(0, shape[2])[None, None, :]
    is_first = member_ids == _argmax(keys, 2, member_ids)
    is_second = member_ids == _argmax(tl.where(is_first, MASKED_KEY, keys), 2, member_ids)
    group_keys = _to_sort_key(tl.sum(tl.where(is_first | is_second, selection_scores, 0.0), 2, keep_dims=True))
    group_keys = tl.where(group_ids < params.num_groups, group_keys, MASKED_KEY)

    # Masking a group's key marks it as selected.
    for _ in tl.static_range(params.top_groups):
        group_keys = tl.where(group_ids == _argmax(group_keys, 1, group_ids), MASKED_KEY, group_keys)
    return tl.where(group_keys == MASKED_KEY, keys, MASKED_KEY).reshape(shape[0], shape[1] * shape[2])


@triton.jit
def topk_routing_kernel(params: TopKParams) -> None:
    """Select the top-k experts of `block_m` tokens. `experts.routing.select_topk_reference` is the reference."""
    ptx.pdl_trigger_then_wait()
    padded_group_size: tl.constexpr = next_power_of_2(params.experts_per_group)
    padded_top_k: tl.constexpr = next_power_of_2(params.top_k)

    # Load the logits, with each group padded to a power of two.
    token_ids = tl.program_id(0).to(tl.int64) * params.block_m + tl.arange(0, params.block_m)[:, None]
    columns = tl.arange(0, next_power_of_2(params.num_groups) * padded_group_size)[None, :]
    group_ids = columns // padded_group_size
    member_ids = columns % padded_group_size
    expert_ids = group_ids * params.experts_per_group + member_ids
    expert_mask = (group_ids < params.num_groups) & (member_ids < params.experts_per_group)
    logit_ptrs = params.logits + token_ids * params.num_groups * params.experts_per_group + expert_ids
    logits = tl.load(logit_ptrs, (token_ids < params.num_tokens) & expert_mask, other=0.0).to(tl.float32)

    # Compute the scores and the sort keys.
    if params.scoring == "softmax":
        scores = tl.where(expert_mask, logits, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = 1 / (1 + tl.exp(-logits))
    if is_present(params.selection_bias):
        selection_scores = scores + tl.load(params.selection_bias + expert_ids, expert_mask, other=0.0).to(tl.float32)
    else:
        selection_scores = scores if params.num_groups > 1 else logits
    keys = tl.where(expert_mask, _to_sort_key(selection_scores), MASKED_KEY)
    if params.num_groups > 1:
        keys = _keep_top_groups(params, selection_scores, keys)

    # Select the best remaining column, top_k times.
    k_offsets = tl.arange(0, padded_top_k)[None, :]
    selected = tl.zeros((params.block_m, padded_top_k), tl.int32)
    for k in tl.static_range(params.top_k):
        best_column = _argmax(keys, 1, columns)
        selected = tl.where(k_offsets == k, best_column, selected)
        keys = tl.where(columns == best_column, MASKED_KEY, keys)

    # Store the weights, and the expert ids without the groups' padding.
    weights = tl.where(k_offsets < params.top_k, tl.gather(scores, selected, 1), 0.0)
    if params.normalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    out_offsets = token_ids * params.top_k + k_offsets
    out_mask = (token_ids < params.num_tokens) & (k_offsets < params.top_k)
    id_ptrs = params.topk_ids + out_offsets
    selected_ids = selected // padded_group_size * params.experts_per_group + selected % padded_group_size
    tl.store(id_ptrs, selected_ids, out_mask)
    tl.store(params.topk_weights + out_offsets, weights * params.scale, out_mask)
