"""This module holds Megatron-style tensor-parallel linear layers.

They take full (unsharded) sizes, and their outputs and gradients are those of one device. With `sequence_parallel`,
the activations outside a layer are sharded along `sequence_dim`. Without it they are replicated, and every rank
computes the same loss.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from distgemm.comm.group import Group
from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.transfer import Slice, chunk_sizes
from distgemm.formats import QuantizedTensor, TensorOrQuantized, quantize
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, check_activation
from distgemm.nn.generators import synchronize_initialization
from distgemm.nn.parameters import Device, to_local
from distgemm.nn.quantized_weight import QuantizedSharding, QuantizedWeight, replace_with_quantized
from distgemm.nn.shard_spec import ShardSpec
from distgemm.nn.sharded_linear import ShardedLinear, TokenSharding
from distgemm.ops.collectives import gather_from_parallel_region, scatter_to_parallel_region
from distgemm.ops.parallel_spec import REPLICATED, ParallelSpec, make_row_spec


class ParallelLinearBase(ShardedLinear):
    """This is the base class of every layer that shards one `nn.Linear` over a tensor-parallel group.

    A subclass creates its parameters, implements `load_full` and calls `reset_parameters`.

    Args:
        full_shape: The shape [out_features, in_features] of the equivalent `nn.Linear`'s weight.
        group: The tensor-parallel group.
        is_row_parallel: Whether the input features are sharded, and not the output features.
        sequence_parallel: Whether the activations outside the layer are sharded along `sequence_dim`.
        sequence_dim: The dimension that `sequence_parallel` shards.
    """

    weight: Any
    bias: Any

    def __init__(
        self,
        full_shape: tuple[int, int],
        group: Group,
        *,
        is_row_parallel: bool,
        sequence_parallel: bool,
        sequence_dim: int,
    ) -> None:
        super().__init__()
        self._full_shape = full_shape
        self.group = group
        self.parallel_spec = make_row_spec(group) if is_row_parallel else ParallelSpec(REPLICATED, group)
        self.sequence_parallel = sequence_parallel
        self.sequence_dim = sequence_dim

    def reset_parameters(self) -> None:
        """Initialize the layer as `nn.Linear` does, from the first rank's generator, for any world size.

        It is a collective, except on the meta device.
        """
        weight, bias = self._get_parameters()
        out_features, in_features = self._full_shape
        with synchronize_initialization(self, self.group):
            full = nn.Linear(in_features, out_features, bias is not None, to_local(weight).device, weight.dtype)
            self.load_full(full.weight, full.bias)

    def load_full(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Load this rank's shard of the weight and bias of the equivalent `nn.Linear`."""
        raise NotImplementedError

    def _get_parameters(self) -> tuple[Any, Any]:
        """Return the weight and the bias, which is None if there is none. Of several, return the first."""
        return self.weight, self.bias

    def _check_full_shapes(self, weight: TensorOrQuantized, bias: Tensor | None) -> None:
        """Check that the arguments of `load_full` have the shapes of the equivalent `nn.Linear`."""
        _, layer_bias = self._get_parameters()
        expected_weight_shape = list(self._full_shape)
        expected_bias_shape = None if layer_bias is None else expected_weight_shape[:1]
        bias_shape = None if bias is None else list(bias.shape)
        if list(weight.shape) != expected_weight_shape or bias_shape != expected_bias_shape:
            raise ValueError(
                f"{type(self).__name__}.load_full: weight and bias must have the shapes {expected_weight_shape} and "
                f"{expected_bias_shape}, not {list(weight.shape)} and {bias_shape}"
            )

    def _get_token_sharding(self, sizes: Sequence[int] | None) -> TokenSharding | None:
        return TokenSharding(sizes, self.sequence_dim) if self.sequence_parallel else None


class _QuantizableLinear(ParallelLinearBase):
    """This layer has one weight, sharded along `shard_dim`, which may be replaced by a quantized one.

    The last dimension of `weight_shape` is the input features. If it is the sharded one, the bias is replicated.
    Otherwise the bias is sharded like the weight.
    """

    _local_bias_slice: Slice | None = None  # set once a quantized weight has made a sharded bias replicated

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        shard_dim: int,
        bias: bool,
        group: Group,
        sequence_parallel: bool,
        sequence_dim: int,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        bias_shape = weight_shape[:-1]
        self._shards_outputs = shard_dim < len(weight_shape) - 1
        super().__init__(
            (math.prod(bias_shape), weight_shape[-1]),
            group,
            is_row_parallel=not self._shards_outputs,
            sequence_parallel=sequence_parallel,
            sequence_dim=sequence_dim,
        )
        if min(weight_shape) < 1:
            raise ValueError(
                f"{type(self).__name__}: in_features and out_features must be 1 or more, "
                f"not {weight_shape[-1]} and {weight_shape[-2]}"
            )
        bias_shard_dim = shard_dim if self._shards_outputs else None
        last_output_dim = len(bias_shape) - 1
        weight_spec = ShardSpec.create(weight_shape, {group: shard_dim}).merge_dims(0, last_output_dim)
        bias_spec = ShardSpec.create(bias_shape, {group: bias_shard_dim}).merge_dims(0, last_output_dim)
        self.shares = chunk_sizes(weight_shape[shard_dim], group.size)
        self.create_parameters({"weight": weight_spec, "bias": bias_spec if bias else None}, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def load_full(self, weight: TensorOrQuantized, bias: Tensor | None = None, unit: int | None = None) -> None:
        """Load this rank's shard of the weight and bias of the equivalent `nn.Linear`.

        A quantized weight replaces the parameter, and does not train. It is resharded at multiples of `unit`, which
        updates `shares`. A column-parallel layer's bias is then replicated, and no longer trains either.

        Args:
            weight: [out_features, in_features], dense or quantized. For a gated activation it is
                [2 * out_features, in_features], with the gate's rows first.
            bias: [weight.shape[0]], or None if the layer has no bias.
            unit: The granularity of a quantized weight's shards. The default is `weight.scheme.unit`, the smallest
                that keeps quantization groups intact.

        Raises:
            ValueError: The shapes do not match the layer, or the layer is quantized and `weight` is not.
        """
        self._check_full_shapes(weight, bias)
        if isinstance(weight, QuantizedTensor):
            self._reshard_quantized(weight, unit or weight.scheme.unit)
        elif isinstance(self.weight, QuantizedWeight):
            raise ValueError(
                f"{type(self).__name__}.load_full: the layer is quantized, so weight must be a QuantizedTensor, "
                f"not a {weight.dtype} tensor"
            )
        else:
            self.load_unsharded("weight", weight)
        self.load_unsharded("bias", bias)

    def _reshard_quantized(self, weight: QuantizedTensor, unit: int) -> None:
        """Replace the weight with this rank's shard of the full, quantized `weight`."""
        device = self.get_local("weight").device
        if device.type == "meta":
            device = self.group.device
        sharding = QuantizedSharding(sum(self.shares), self.group, unit)
        shard = sharding.shard_rows(weight) if self._shards_outputs else sharding.shard_columns(weight)
        replace_with_quantized(self, "weight", QuantizedWeight(shard.to(device), self.group))
        self.shares = sharding.split_sizes
        if self.bias is not None and self._shards_outputs:
            sharding.replicate_bias(self, "bias", device)
            self._local_bias_slice = sharding.local_slice

    @torch.no_grad()
    def quantize(self, format: str, **options: Any) -> Self:
        """Quantize this rank's shard of the weight in place. The weight no longer trains.

        Args:
            format: A format name of `dg.quantize`, such as "fp8" or "int4".
            **options: The keyword arguments of `dg.quantize`.

        Returns:
            The layer.

        Raises:
            ValueError: The layer is already quantized, or `dg.quantize` rejects the arguments.
        """
        if isinstance(self.weight, QuantizedWeight):
            raise ValueError(f"{type(self).__name__}.quantize: the layer is already quantized")
        shard = quantize(self.get_local("weight"), format, **options)
        replace_with_quantized(self, "weight", QuantizedWeight(shard, self.group))
        return self

    def get_weight_and_bias(self) -> tuple[Any, Any]:
        weight, bias = super().get_weight_and_bias()
        if self._local_bias_slice:
            bias = bias.narrow(-1, self._local_bias_slice.start, self._local_bias_slice.size).flatten()
        return weight, bias

    def extra_repr(self) -> str:
        weight_shape = list(self.shard_specs["weight"].shape)
        return f"weight={weight_shape}, bias={self.bias is not None}, ranks={self.group.size}"


class ColumnParallelLinear(_QuantizableLinear):
    """This linear layer shards its output features over a tensor-parallel group.

    The backward pass all-reduces the gradient of x, or reduce-scatters it under sequence parallelism. Creating the
    layer is a collective, except on the meta device.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The output features of all ranks together. `group.size` need not divide it.
        bias: Whether to add a bias.
        group: The tensor-parallel group.
        activation: An activation to fuse into the GEMM, as in `dg.linear`.
        gather_output: Whether to all-gather the output features, so that every rank returns all of them.
        sequence_parallel: Whether x is sharded along `sequence_dim`, and must be all-gathered.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        weight: [out_features, in_features], sharded along the output features. With a gated activation it is
            [2, out_features, in_features], gate first.
        bias: [out_features] or [2, out_features], sharded like the weight, or None.
        shares: Each rank's number of output features.

    Raises:
        ValueError: `in_features` or `out_features` is less than 1, or `activation` is unknown.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group,
        activation: str | None = None,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activation(activation)
        weight_shape = (2, out_features, in_features) if activation in GLU_ACTIVATIONS else (out_features, in_features)
        shard_dim = len(weight_shape) - 2
        super().__init__(weight_shape, shard_dim, bias, group, sequence_parallel, sequence_dim, device, dtype)
        self.in_features = in_features
        self.out_features = out_features
        self.activation = activation
        self.gather_output = gather_output

    @report_validation_errors
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Compute this rank's output features for all tokens.

        Args:
            x: [tokens, ..., in_features], in the parameters' dtype unless autocast is enabled. It is replicated, or
                under sequence parallelism this rank's shard of the tokens.
            sizes: Under sequence parallelism, each rank's `x.shape[sequence_dim]`, if they differ.

        Returns:
            [total_tokens, ..., shares[group.rank]] in the dtype of x, or all `out_features` with `gather_output`.

        Raises:
            ValueError: x or `sizes` does not match the layer, or x is a DTensor.
            CommError: A peer failed, timed out or made a different call.
        """
        output = self.project(x, self._get_token_sharding(sizes))
        if self.gather_output:
            return gather_from_parallel_region(output, self.group, self.shares)
        return output


class RowParallelLinear(_QuantizableLinear):
    """This linear layer shards its input features over a tensor-parallel group, and sums the ranks' partial outputs.

    The backward pass all-gathers the output's gradient under sequence parallelism. Otherwise all ranks must compute
    the same loss, which counts once. Creating the layer is a collective, except on the meta device.

    Args:
        in_features: The input features of all ranks together. `group.size` need not divide it.
        out_features: The size of the output's last dimension.
        bias: Whether to add a bias. It is added once, not once per rank.
        group: The tensor-parallel group.
        input_is_parallel: Whether x holds only this rank's features, as a `ColumnParallelLinear` returns them.
        sequence_parallel: Whether to reduce-scatter the output along `sequence_dim`, instead of all-reducing it.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        weight: [out_features, in_features], sharded along the input features.
        bias: [out_features], replicated, or None.
        shares: Each rank's number of input features.

    Raises:
        ValueError: `in_features` or `out_features` is less than 1.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group,
        input_is_parallel: bool = True,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            weight_shape=(out_features, in_features),
            shard_dim=1,
            bias=bias,
            group=group,
            sequence_parallel=sequence_parallel,
            sequence_dim=sequence_dim,
            device=device,
            dtype=dtype,
        )
        self.in_features = in_features
        self.out_features = out_features
        self.input_is_parallel = input_is_parallel

    @report_validation_errors
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Multiply this rank's input features by its shard of the weight, and sum over the ranks.

        Args:
            x: [total_tokens, ..., shares[group.rank]], or all `in_features` without `input_is_parallel`. It has the
                parameters' dtype unless autocast is enabled.
            sizes: Under sequence parallelism, each rank's `output.shape[sequence_dim]`, if they differ.

        Returns:
            [tokens, ..., out_features] in the dtype of x. It is replicated, or under sequence parallelism this rank's
            shard of the tokens.

        Raises:
            ValueError: x or `sizes` does not match the layer, or x is a DTensor.
            CommError: A peer failed, timed out or made a different call.
        """
        if not self.input_is_parallel:
            x = scatter_to_parallel_region(x, self.group, self.shares)
        return self.project(x, self._get_token_sharding(sizes))


class ParallelMLP(nn.Module):
    """This layer computes `down(activation(up(x)))`, with the intermediate features sharded over the group.

    Its output and gradients are those of one device. Creating it is a collective, except on the meta device.

    Args:
        hidden_size: The size of the last dimension of the input and the output.
        intermediate_size: The input features of `down`, on all ranks together.
        group: The tensor-parallel group.
        activation: An activation name, as in `dg.linear`. With a gated one, `up` also holds the gate projection.
        bias: Whether both projections have a bias.
        sequence_parallel: Whether the input and the output are sharded along `sequence_dim`.
        sequence_dim: The dimension of the tokens. The shapes below show the default.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        up: A `ColumnParallelLinear` with the activation fused (Megatron's `linear_fc1`).
        down: A `RowParallelLinear` (Megatron's `linear_fc2`).

    Raises:
        ValueError: A size is less than 1, or `activation` is unknown.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        group: Group,
        activation: str = "swiglu",
        bias: bool = False,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {
            "group": group,
            "sequence_parallel": sequence_parallel,
            "sequence_dim": sequence_dim,
            "device": device,
            "dtype": dtype,
        }
        self.up = ColumnParallelLinear(hidden_size, intermediate_size, bias, activation=activation, **options)
        self.down = RowParallelLinear(intermediate_size, hidden_size, bias, **options)

    def quantize(self, format: str, **options: Any) -> Self:
        """Quantize both weights in place, as `ColumnParallelLinear.quantize` does, and return the layer."""
        self.up.quantize(format, **options)
        self.down.quantize(format, **options)
        return self

    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Apply the MLP.

        Args:
            x: [tokens, ..., hidden_size], in the parameters' dtype unless autocast is enabled. It is replicated, or
                under sequence parallelism this rank's shard of the tokens.
            sizes: Under sequence parallelism, each rank's `x.shape[sequence_dim]`, if they differ.

        Returns:
            A tensor with the shape and dtype of x.

        Raises:
            ValueError: x or `sizes` does not match the layer, or x is a DTensor.
            CommError: A peer failed, timed out or made a different call.
        """
        return self.down(self.up(x, sizes), sizes)
