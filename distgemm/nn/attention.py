"""This module holds the attention projections, sharded by head. The attention kernel itself is torch's."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.comm.transfer import Slice, chunk_sizes, sizes_to_slices
from distgemm.nn.linear import ParallelLinearBase
from distgemm.nn.parameters import Device
from distgemm.nn.shard_spec import ShardSpec


class HeadPartition(NamedTuple):
    """A partition lists the attention heads of one rank.

    Query heads are sharded as by `torch.chunk`, and the rank computes the KV heads that its query heads use.

    Attributes:
        num_query_heads: The number of local query heads.
        kv: The start and count of the KV heads that they use.
        kv_is_sharded: Whether no two ranks use the same KV head, so that each rank stores only its own.
        kv_head_map: The local KV head of each equally sized group of local query heads. Attention kernels need equal
            groups, so a KV head may appear several times.
    """

    num_query_heads: int
    kv_heads: Slice
    kv_is_sharded: bool
    kv_head_map: tuple[int, ...]

    @classmethod
    def create(cls, num_heads: int, num_kv_heads: int, rank: int, world_size: int) -> "HeadPartition":
        """Return the heads of `rank`. Raises ValueError unless `num_kv_heads` divides `num_heads`."""
        if not 0 < num_kv_heads <= num_heads or num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads={num_kv_heads} must be a positive divisor of num_heads={num_heads}")
        queries_per_kv_head = num_heads // num_kv_heads
        query_split_sizes = chunk_sizes(num_heads, world_size)
        first_query, query_count = sizes_to_slices(query_split_sizes)[rank]
        first_kv_head = first_query // queries_per_kv_head
        kv_head_by_query = [
            query // queries_per_kv_head - first_kv_head for query in range(first_query, first_query + query_count)
        ]
        query_counts_by_kv_head = Counter(kv_head_by_query).values()
        query_group_size = math.gcd(*query_counts_by_kv_head) or 1  # the gcd is 0 on a rank without heads
        kv_aligned_split_sizes = tuple(size * queries_per_kv_head for size in chunk_sizes(num_kv_heads, world_size))
        return cls(
            num_query_heads=query_count,
            kv_heads=Slice(first_kv_head, len(query_counts_by_kv_head)),
            kv_is_sharded=query_split_sizes == kv_aligned_split_sizes,
            kv_head_map=tuple(kv_head_by_query[::query_group_size]),
        )

    def select_kv_rows(self, replicated: Tensor, head_dim: int, dim: int = 0) -> Tensor:
        """Return the local KV heads of a replicated weight or bias, whose dimension `dim` has the rows of all."""
        return replicated.narrow(dim, self.kv_heads.start * head_dim, self.kv_heads.size * head_dim)

    def repeat_kv(self, kv: Tensor) -> Tensor:
        """Expand keys or values [..., kv.size * head_dim] to [..., len(kv_head_map) * head_dim]."""
        if len(self.kv_head_map) == self.kv_heads.size:
            return kv
        heads = kv.chunk(self.kv_heads.size, -1)
        return torch.cat([heads[index] for index in self.kv_head_map], -1)


class QKVParallelLinear(ParallelLinearBase):
    """This column-parallel layer computes the queries, keys and values of this rank's attention heads.

    `group.size` need not divide either head count. If ranks share a KV head, the KV parameters are replicated and their
    gradients are all-reduced. Creating the layer is a collective, except on the meta device.

    Args:
        hidden_size: The size of the input's last dimension.
        head_dim: The size of each head.
        num_heads: The query heads of all ranks together.
        num_kv_heads: The KV heads, for grouped-query attention. The default is `num_heads`.
        bias: Whether to add a bias.
        group: The tensor-parallel group.
        sequence_parallel: Whether x is sharded along `sequence_dim`, and must be all-gathered.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        q_weight: [num_heads, head_dim, hidden_size], sharded by head.
        kv_weight: [2, num_kv_heads, head_dim, hidden_size], keys first. It is sharded by head, or replicated.
        q_bias: [num_heads, head_dim], or None.
        kv_bias: [2, num_kv_heads, head_dim], or None.
        heads: This rank's `HeadPartition`.

    Raises:
        ValueError: A size is less than 1, or `num_kv_heads` does not divide `num_heads`.
    """

    def __init__(
        self,
        hidden_size: int,
        head_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        bias: bool = True,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if min(hidden_size, head_dim) < 1:
            raise ValueError(
                f"QKVParallelLinear: hidden_size and head_dim must be 1 or more, not {hidden_size} and {head_dim}"
            )
        if num_kv_heads is None:
            num_kv_heads = num_heads
        out_features = (num_heads + 2 * num_kv_heads) * head_dim
        super().__init__(
            (out_features, hidden_size),
            group,
            is_row_parallel=False,
            sequence_parallel=sequence_parallel,
            sequence_dim=sequence_dim,
        )
        self.heads = HeadPartition.create(num_heads, num_kv_heads, group.rank, group.size)
        self.head_dim = head_dim
        self.in_features = hidden_size
        self.out_features = out_features
        self._num_heads = num_heads
        self._num_kv_heads = num_kv_heads

        def create_specs(*input_dims: int) -> tuple[ShardSpec, ShardSpec]:
            q_spec = ShardSpec.create((num_heads, head_dim, *input_dims), {group: 0}).merge_dims(0, 1)
            kv_shape = (2, num_kv_heads, head_dim, *input_dims)
            if self.heads.kv_is_sharded:
                return q_spec, ShardSpec.create(kv_shape, {group: 1}).merge_dims(1, 2)
            return q_spec, ShardSpec.create(kv_shape, {group: None}).merge_dims(1, 2).add_grad_reduction(group)

        specs = (*create_specs(hidden_size), *(create_specs() if bias else (None, None)))
        names = ("q_weight", "kv_weight", "q_bias", "kv_bias")
        self.create_parameters(dict(zip(names, specs, strict=True)), device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def load_full(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Load this rank's shard of a full QKV projection.

        Args:
            weight: [(num_heads + 2 * num_kv_heads) * head_dim, hidden_size]: all query rows, then all key rows, then
                all value rows.
            bias: [weight.shape[0]] in the same order, or None if the layer has no bias.

        Raises:
            ValueError: The shapes do not match the layer.
        """
        self._check_full_shapes(weight, bias)
        q_row_count = self._num_heads * self.head_dim
        self.load_unsharded("q_weight", weight[:q_row_count])
        self.load_unsharded("kv_weight", weight[q_row_count:])
        if bias is not None:
            self.load_unsharded("q_bias", bias[:q_row_count])
            self.load_unsharded("kv_bias", bias[q_row_count:])

    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Project x to this rank's queries, keys and values.

        Args:
            x: [tokens, ..., hidden_size], in the parameters' dtype unless autocast is enabled. It is replicated, or
                under sequence parallelism this rank's shard of the tokens.
            sizes: Under sequence parallelism, each rank's `x.shape[sequence_dim]`, if they differ.

        Returns:
            [total_tokens, ..., (local query heads + 2 * local KV heads) * head_dim] in the dtype of x. Pass it to
            `split`.

        Raises:
            ValueError: x or `sizes` does not match the layer, or x is a DTensor.
            CommError: A peer failed, timed out or made a different call.
        """
        return torch.cat(self.project(x, self._get_token_sharding(sizes)), -1)

    def get_weight_and_bias(self) -> tuple[Any, Any]:
        weights = [self.get_local("q_weight"), self._get_local_kv("kv_weight")]
        biases = None if self.q_bias is None else [self.get_local("q_bias"), self._get_local_kv("kv_bias")]
        return weights, biases

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Split the layer's output into queries, keys and values.

        KV heads are repeated where needed, so that `scaled_dot_product_attention` with `enable_gqa=True` pairs each
        query head with its KV head.

        Args:
            qkv: The result of `forward`.

        Returns:
            q, k and v, each as [..., local heads, head_dim].
        """
        head_dim = self.head_dim
        q_features = self.heads.num_query_heads * head_dim
        kv_features = self.heads.kv_heads.size * head_dim
        q, k, v = qkv.split([q_features, kv_features, kv_features], -1)
        k = self.heads.repeat_kv(k)
        v = self.heads.repeat_kv(v)
        return tuple(tensor.unflatten(-1, (tensor.shape[-1] // head_dim, head_dim)) for tensor in (q, k, v))

    def _get_parameters(self) -> tuple[Any, Any]:
        return self.q_weight, self.q_bias

    def _get_local_kv(self, name: str) -> Tensor:
        """Return this rank's key rows and then its value rows, of the KV weight or bias."""
        kv = self.get_local(name)
        if not self.heads.kv_is_sharded:
            kv = self.heads.select_kv_rows(kv, self.head_dim, dim=1)
        return kv.flatten(0, 1)

    def extra_repr(self) -> str:
        q_shape = list(self.shard_specs["q_weight"].shape)
        return f"q_weight={q_shape}, kv_heads={self._num_kv_heads}, ranks={self.group.size}"


class HeadParallelLinear(ParallelLinearBase):
    """This is the output projection of attention: a row-parallel layer, sharded by head like `QKVParallelLinear`.

    Its gradients are those of `RowParallelLinear`. Creating it is a collective, except on the meta device.

    Args:
        hidden_size: The size of the output's last dimension.
        head_dim: The size of each head.
        num_heads: The query heads of all ranks together.
        bias: Whether to add a bias. It is added once, not once per rank.
        group: The tensor-parallel group.
        sequence_parallel: Whether to reduce-scatter the output along `sequence_dim`, instead of all-reducing it.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        weight: [hidden_size, num_heads, head_dim], sharded by head.
        bias: [hidden_size], replicated, or None.

    Raises:
        ValueError: A size is less than 1.
    """

    def __init__(
        self,
        hidden_size: int,
        head_dim: int,
        num_heads: int,
        bias: bool = True,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if min(hidden_size, head_dim, num_heads) < 1:
            raise ValueError(
                "HeadParallelLinear: hidden_size, head_dim and num_heads must be 1 or more, "
                f"not {hidden_size}, {head_dim} and {num_heads}"
            )
        in_features = num_heads * head_dim
        super().__init__(
            (hidden_size, in_features),
            group,
            is_row_parallel=True,
            sequence_parallel=sequence_parallel,
            sequence_dim=sequence_dim,
        )
        self.in_features = in_features
        self.out_features = hidden_size
        weight_spec = ShardSpec.create((hidden_size, num_heads, head_dim), {group: 1}).merge_dims(1, 2)
        bias_spec = ShardSpec.create((hidden_size,), {group: None}) if bias else None
        self.create_parameters({"weight": weight_spec, "bias": bias_spec}, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def load_full(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Load this rank's shard of the weight and bias of the equivalent `nn.Linear`.

        Args:
            weight: [hidden_size, num_heads * head_dim].
            bias: [hidden_size], or None if the layer has no bias.

        Raises:
            ValueError: The shapes do not match the layer.
        """
        self._check_full_shapes(weight, bias)
        self.load_unsharded("weight", weight)
        self.load_unsharded("bias", bias)

    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Project this rank's heads, and sum over the ranks.

        Args:
            x: [total_tokens, ..., local query heads * head_dim], in the parameters' dtype unless autocast is enabled.
            sizes: Under sequence parallelism, each rank's `output.shape[sequence_dim]`, if they differ.

        Returns:
            [tokens, ..., hidden_size] in the dtype of x. It is replicated, or under sequence parallelism this rank's
            shard of the tokens.

        Raises:
            ValueError: x or `sizes` does not match the layer, or x is a DTensor.
            CommError: A peer failed, timed out or made a different call.
        """
        return self.project(x, self._get_token_sharding(sizes))
