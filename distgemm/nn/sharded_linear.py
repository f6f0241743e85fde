"""This module holds the forward pass of every tensor-parallel linear layer: in `dg.nn`, and in a sharded model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distgemm.nn.shard_spec import ShardedModule
from distgemm.ops.fp8 import maybe_wrap_fp8
from distgemm.ops.linear import all_gather_linear, linear_reduce_scatter
from distgemm.ops.parallel_linear import parallel_linear
from distgemm.ops.parallel_spec import ALL_REDUCE, LOCAL, ParallelSpec
from distgemm.ops.weight_lists import parallel_linear_list


class TokenSharding(NamedTuple):
    """This record says how sequence parallelism shards the activations outside a layer.

    Attributes:
        sizes: Each rank's size in dimension `dim`, or None if they are equal.
        dim: The dimension of the tokens.
    """

    sizes: Sequence[int] | None
    dim: int = 0


class ShardedLinear(ShardedModule):
    """This is a replicated, column-parallel or row-parallel linear layer.

    Attributes:
        parallel_spec: The layer's collective without sequence parallelism, which says which of the three it is.
        activation: The activation in the GEMM's epilogue.
        uses_fp8: See `Fp8Layer`.
    """

    parallel_spec: ParallelSpec = LOCAL
    activation: str | None = None
    uses_fp8: bool | None = False

    def get_weight_and_bias(self) -> tuple[Any, Any]:
        """Return the local weight [out_features, in_features] and bias. Several projections give a list of each."""
        return self.get_local("weight"), self.get_local("bias")

    def project(self, x: Tensor, sharding: TokenSharding | None = None) -> Any:
        """Multiply x by the layer's weight, with its collective. `sharding` enables sequence parallelism."""
        weight, bias = self.get_weight_and_bias()
        return run_projection(x, maybe_wrap_fp8(self, weight), bias, self.activation, self.parallel_spec, sharding)


def run_projection(
    x: Tensor, weight: Any, bias: Any, activation: str | None, spec: ParallelSpec, sharding: TokenSharding | None
) -> Any:
    """Run a linear layer whose collective is that of `spec`, or with `sharding` its sequence-parallel form.

    In that form a column-parallel layer all-gathers x, and a row-parallel layer reduce-scatters its output. `weight`
    and `bias` may be lists in a column-parallel layer, which then returns what `dg.linear` does for lists.
    """
    if sharding is None:
        multiply: Any = parallel_linear_list if type(weight) is list else parallel_linear
        return multiply(x, weight, bias, activation, spec)
    sizes, dim = sharding
    if dim != 0:
        check_sequence_dim(dim, x.shape)
        output = run_projection(x.movedim(dim, 0), weight, bias, activation, spec, TokenSharding(sizes))
        return tuple(part.movedim(0, dim) for part in output) if type(output) is tuple else output.movedim(0, dim)
    if spec.mode == ALL_REDUCE:
        return linear_reduce_scatter(x, weight, spec.group, sizes, bias=bias)
    return all_gather_linear(x, weight, spec.group, sizes, bias=bias, activation=activation)


def check_sequence_dim(dim: int, shape: Sequence[int]) -> None:
    """Raise ValueError unless `dim` is a dimension of activations of this shape, other than their features."""
    if not -len(shape) <= dim < len(shape) - 1 or dim == -1:
        raise ValueError(f"sequence_dim={dim} must be a dimension of {list(shape)} other than the last")
