"""This module describes how sequence parallelism shards the tokens of one call. Batch and sequence are flattened."""

from typing import Any

from torch import Tensor

from distgemm.comm.group import Group
from distgemm.models.mixins import LocalTensorProxy
from distgemm.nn.sharded_linear import TokenSharding
from distgemm.ops import collective_operators
from distgemm.ops.collectives import apply_with_backward, copy_to_parallel_region


class TokenPartition:
    """A partition gives each rank of `group` a contiguous range of the tokens.

    Attributes:
        batch_shape: (batch_size, sequence_length).
        split_sizes: each rank's token count. They differ by at most 1, and the last is the largest.
        sharding: the same, for linear layers.
    """

    def __init__(self, group: Group, batch_shape: tuple[int, int]) -> None:
        self.group = group
        self.batch_shape = batch_shape
        num_tokens = batch_shape[0] * batch_shape[1]
        self.split_sizes = tuple((num_tokens + rank) // group.size for rank in range(group.size))
        self.sharding = TokenSharding(self.split_sizes)

    def scatter_tokens(self, replicated: Tensor) -> Tensor:
        """Return this rank's rows of a replicated [tokens, features]. The backward pass all-gathers."""
        return apply_with_backward(replicated, self._select_rows, self._gather_rows)

    def gather_tokens(self, local: Tensor) -> Tensor:
        """Return the replicated [tokens, features], given this rank's rows. The backward pass selects those."""
        return apply_with_backward(local, self._gather_rows, self._select_rows)

    def share_parameter(self, local_tensor: Tensor) -> Tensor:
        """Return a replicated parameter for use on this rank's tokens. Its gradient is all-reduced."""
        return copy_to_parallel_region(local_tensor, self.group)

    def _select_rows(self, x: Tensor) -> Tensor:
        rank = self.group.rank
        return x.narrow(0, sum(self.split_sizes[:rank]), self.split_sizes[rank]).clone()  # a view would keep all rows

    def _gather_rows(self, x: Tensor) -> Tensor:
        return collective_operators.all_gather(x, self.group, self.split_sizes)


class TokenShardProxy(LocalTensorProxy):
    """This is the `self` of a replicated module, such as a router, whose forward method gets this rank's tokens."""

    def __init__(self, module: Any, partition: TokenPartition) -> None:
        super().__init__(module)
        self._partition = partition

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if value is not None and name in self._module._parameters:
            return self._partition.share_parameter(value)
        return value
