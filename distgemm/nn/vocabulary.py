"""This module holds the vocabulary-parallel embedding, LM head and loss. Shard sizes are those of `torch.chunk`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes, sizes_to_slices
from distgemm.nn.generators import synchronize_initialization
from distgemm.nn.input_checks import check_equal_inputs
from distgemm.nn.linear import ColumnParallelLinear
from distgemm.nn.parameters import Device, to_local
from distgemm.nn.shard_spec import ShardedModule, ShardSpec
from distgemm.nn.sharded_linear import check_sequence_dim
from distgemm.ops.collectives import all_gather, all_reduce, reduce_from_parallel_region, reduce_scatter
from distgemm.ops.deferred_tensor import resolve_deferred
from distgemm.ops.tensor_checks import check_subclasses, check_tensors, needs_check


class VocabParallelEmbedding(ShardedModule):
    """This is `nn.Embedding`, with the vocabulary sharded over a tensor-parallel group.

    The weight's gradient is that of one device. Creating the layer is a collective, except on the meta device.

    Args:
        num_embeddings: The full vocabulary size. `group.size` need not divide it.
        embedding_dim: The size of each embedding.
        padding_idx: An id whose embedding starts as zeros and gets no gradient. It may be negative.
        group: The tensor-parallel group.
        sequence_parallel: Whether to reduce-scatter the output along `sequence_dim`, instead of all-reducing it.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the weight. The default is `group.device`.
        dtype: The dtype of the weight.

    Attributes:
        weight: [num_embeddings, embedding_dim], sharded along the vocabulary.

    Raises:
        ValueError: A size is less than 1, or `padding_idx` is outside the vocabulary.
    """

    weight: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(num_embeddings, embedding_dim) < 1:
            raise ValueError(
                "VocabParallelEmbedding: num_embeddings and embedding_dim must be 1 or more, "
                f"not {num_embeddings} and {embedding_dim}"
            )
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"VocabParallelEmbedding: padding_idx must be from {-num_embeddings} to {num_embeddings - 1}, "
                f"not {padding_idx}"
            )
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.group = group
        self.sequence_parallel = sequence_parallel
        self.sequence_dim = sequence_dim
        self.create_parameters({"weight": ShardSpec.create((num_embeddings, embedding_dim), {group: 0})}, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the layer as `nn.Embedding` does, from the first rank's generator, for any world size.

        It is a collective, except on the meta device.
        """
        local_weight = to_local(self.weight)
        with synchronize_initialization(self, self.group):
            full = nn.Embedding(
                self.num_embeddings,
                self.embedding_dim,
                self.padding_idx,
                device=local_weight.device,
                dtype=local_weight.dtype,
            )
            self.load_full(full.weight)

    @torch.no_grad()
    def load_full(self, weight: Tensor) -> None:
        """Load this rank's rows of the weight of the equivalent `nn.Embedding`.

        Args:
            weight: [num_embeddings, embedding_dim].

        Raises:
            ValueError: The shape does not match the layer.
        """
        if weight.shape != (self.num_embeddings, self.embedding_dim):
            raise ValueError(
                f"VocabParallelEmbedding.load_full: weight must be {[self.num_embeddings, self.embedding_dim]}, "
                f"not {list(weight.shape)}"
            )
        self.load_unsharded("weight", weight)

    def forward(self, ids: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Look up the embeddings of `ids`.

        Args:
            ids: int32 or int64 [tokens, ...]. Every rank passes all ids, and they are checked to be equal.
            sizes: Under sequence parallelism, each rank's `output.shape[sequence_dim]`, if they differ.

        Returns:
            [tokens, ..., embedding_dim] in the weight's dtype. It is replicated, or under sequence parallelism this
            rank's shard of the tokens.

        Raises:
            ValueError: `ids` is a DTensor or differs between ranks. On a GPU the latter is a device-side assertion.
            IndexError: An id is outside the vocabulary. On a GPU it is a device-side assertion.
            CommError: A peer failed, timed out or made a different call.
        """
        if needs_check(ids):
            check_subclasses("VocabParallelEmbedding", ids=ids)
        check_equal_inputs("VocabParallelEmbedding", {"ids": ids}, self.group)
        partial = lookup_local_embeddings(ids, to_local(self.weight), self.num_embeddings, self.padding_idx, self.group)
        if self.sequence_parallel:
            check_sequence_dim(self.sequence_dim, partial.shape)
            return reduce_scatter(partial, self.group, dim=self.sequence_dim, sizes=sizes)
        return reduce_from_parallel_region(partial, self.group)

    def extra_repr(self) -> str:
        return f"weight={[self.num_embeddings, self.embedding_dim]}, ranks={self.group.size}"


class ParallelLMHead(ColumnParallelLinear):
    """This `ColumnParallelLinear` computes the logits of this rank's shard of the vocabulary.

    It is sharded like `VocabParallelEmbedding`, so `head.weight = embedding.weight` ties the two. `use_fp8` does not
    affect it. Its `forward` returns [total_tokens, ..., local vocabulary size], which `vocab_parallel_cross_entropy`
    takes.

    Args:
        hidden_size: The size of the input's last dimension.
        vocab_size: The full vocabulary size. `group.size` need not divide it.
        bias: Whether to add a bias.
        group: The tensor-parallel group.
        gather_output: Whether every rank returns the logits of the full vocabulary.
        sequence_parallel: Whether x is sharded along `sequence_dim`, and must be all-gathered.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: A size is less than 1.
    """

    uses_fp8 = None

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        bias: bool = False,
        *,
        group: Group,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features=hidden_size,
            out_features=vocab_size,
            bias=bias,
            group=group,
            gather_output=gather_output,
            sequence_parallel=sequence_parallel,
            sequence_dim=sequence_dim,
            device=device,
            dtype=dtype,
        )


def lookup_local_embeddings(
    ids: Tensor, weight: Tensor, vocab_size: int, padding_idx: int | None, group: Group
) -> Tensor:
    """Return the embeddings of the ids in this rank's shard `weight`, and zeros for the other ranks' ids."""
    if group.size == 1:
        return F.embedding(ids, weight, padding_idx)
    vocab_start, local_vocab_size = sizes_to_slices(chunk_sizes(vocab_size, group.size))[group.rank]
    local_ids, is_remote = get_local_ids(ids, vocab_start, local_vocab_size, vocab_size)
    local_padding_idx = None
    if padding_idx is not None and 0 <= padding_idx - vocab_start < local_vocab_size:
        local_padding_idx = padding_idx - vocab_start
    if not local_vocab_size:  # remote ids read row 0, so an empty shard needs a dummy row
        weight = F.pad(weight, (0, 0, 0, 1))
    embeddings = F.embedding(local_ids, weight, local_padding_idx)
    return embeddings.masked_fill(is_remote[..., None], 0)


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    group: Group,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `F.cross_entropy` over a sharded vocabulary, without gathering the logits.

    Every rank gets the same loss, which counts once: `logits` gets its shard of one device's gradient.

    Args:
        logits: [..., local_vocab_size], in a floating-point dtype. The ranks' shards are concatenated in rank order,
            and may differ in size.
        target: int64 [...], global class indices. It must be equal on all ranks, which is checked.
        group: The tensor-parallel group.
        weight: [vocab_size], the weight of every class. It must be equal on all ranks, which is checked.
        ignore_index: A target value that contributes no loss and no gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: From 0 to 1, with torch's definition. Megatron-LM's differs.

    Returns:
        A scalar, or [...] with `reduction="none"`, in FP32 or wider.

    Raises:
        ValueError: `target` has the wrong shape or dtype, an option is out of range, or an argument is a DTensor or has
            a tangent. It is also raised if `target` or `weight` differs between ranks, which on a GPU is a device-side
            assertion.
        CommError: A peer failed, timed out or made a different call.
    """
    if needs_check(logits, target, weight):
        logits = resolve_deferred(logits)
        check_tensors("vocab_parallel_cross_entropy", logits=logits, target=target, weight=weight)
    if not logits.dim() or target.shape != logits.shape[:-1] or target.dtype != torch.int64:
        raise ValueError(
            f"vocab_parallel_cross_entropy: logits is {list(logits.shape)}, so target must be torch.int64 "
            f"{list(logits.shape[:-1])}, not {target.dtype} {list(target.shape)}"
        )
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ValueError(
            "vocab_parallel_cross_entropy: reduction must be 'mean', 'sum' or 'none' and label_smoothing from 0 to 1, "
            f"not {reduction!r} and {label_smoothing}"
        )
    check_equal_inputs("vocab_parallel_cross_entropy", {"target": target, "weight": weight}, group)

    # Locate this rank's shard of the vocabulary. The offsets stay on the device, so the host never synchronizes.
    local_vocab_size = logits.shape[-1]
    is_counted = target != ignore_index
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    target = target * is_counted
    split_sizes = all_gather(target.new_full((1,), local_vocab_size), group)
    vocab_start = split_sizes[: group.rank].sum()
    vocab_size = split_sizes.sum()
    local_target, is_remote = get_local_ids(target, vocab_start, local_vocab_size, vocab_size)

    # Subtract the global maximum. `amax` and `gather` need a dummy column in an empty shard.
    padded_logits = logits if local_vocab_size else F.pad(logits, (0, 1), value=-torch.inf)
    max_logit = all_reduce(padded_logits.detach().amax(-1), group, "max")
    shifted_logits = logits - max_logit[..., None]

    # One all-reduce sums the exponentials, the target's logit and, for label smoothing, all weighted logits.
    target_logit = padded_logits.gather(-1, local_target[..., None])[..., 0] - max_logit
    partial_sums = [target_logit.masked_fill(is_remote, 0)]
    if label_smoothing:
        weighted_logits = shifted_logits
        if weight is not None:
            local_classes = vocab_start + torch.arange(local_vocab_size, device=weight.device)
            weighted_logits = shifted_logits * weight[local_classes]
        partial_sums.append(weighted_logits.sum(-1))
    partial_sum_exp = shifted_logits.exp().sum(-1)
    sums = reduce_from_parallel_region(torch.stack([partial_sum_exp, *partial_sums]), group)
    sum_exp, target_logit, *smoothing_sums = sums

    token_weights = is_counted.to(logits.dtype) if weight is None else weight[target] * is_counted
    losses = (sum_exp.log() - target_logit) * token_weights
    if label_smoothing:
        class_weight_sum = vocab_size if weight is None else weight.sum()
        uniform_losses = (sum_exp.log() * class_weight_sum - smoothing_sums[0]) / vocab_size
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_losses
    losses = losses.masked_fill(~is_counted, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / token_weights.sum()


def get_local_ids(
    ids: Tensor, vocab_start: Tensor | int, local_vocab_size: int, vocab_size: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Return indices into this rank's shard, and a mask of the ids that belong to other ranks.

    A remote id maps to index 0. An id outside the vocabulary stays out of range, so that indexing with it fails.
    """
    local_ids = ids - vocab_start
    is_outside_shard = (local_ids < 0) | (local_ids >= local_vocab_size)
    is_remote = is_outside_shard & (ids >= 0) & (ids < vocab_size)
    local_ids = local_ids.masked_fill(ids >= vocab_size, -1)
    return local_ids.masked_fill(is_remote, 0), is_remote
