"""This module holds normalization layers whose parameters are replicated over a tensor-parallel group."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.nn.parameters import Device, to_local
from distgemm.nn.shard_spec import ShardedModule, ShardSpec
from distgemm.ops.collectives import copy_to_parallel_region
from distgemm.ops.tensor_checks import check_subclasses, needs_check


class _Norm(ShardedModule):
    """This base class holds the replicated weight and bias of a norm over the last dimension."""

    weight: Any
    bias: Any

    def __init__(
        self,
        size: int,
        eps: float,
        *,
        bias: bool,
        group: Group,
        sequence_parallel: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.size = size
        self.eps = eps
        self.group = group
        self.sequence_parallel = sequence_parallel
        spec = ShardSpec.create((size,), {group: None})
        self.create_parameters({"weight": spec, "bias": spec if bias else None}, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        to_local(self.weight).fill_(1)
        if self.bias is not None:
            to_local(self.bias).zero_()

    def _get_local_parameter(self, parameter: Tensor) -> Tensor:
        """Return `parameter` as a plain tensor, whose gradient is all-reduced under sequence parallelism."""
        return copy_to_parallel_region(to_local(parameter), self.group if self.sequence_parallel else None)

    def extra_repr(self) -> str:
        return f"{self.size}, eps={self.eps}, sequence_parallel={self.sequence_parallel}"


class RMSNorm(_Norm):
    """This is `nn.RMSNorm` over the last dimension, with a replicated weight.

    Args:
        size: The size of the last dimension.
        eps: The value that is added to the mean square.
        group: The tensor-parallel group.
        sequence_parallel: Whether ranks normalize different rows, such as their own tokens or their own heads. The
            weight's gradient is then all-reduced.
        device: The device of the weight. The default is `group.device`.
        dtype: The dtype of the weight.

    Attributes:
        weight: [size], replicated.
    """

    def __init__(
        self,
        size: int,
        eps: float = 1e-6,
        *,
        group: Group,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            size, eps, bias=False, group=group, sequence_parallel=sequence_parallel, device=device, dtype=dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """Normalize x.

        Args:
            x: [..., size], in a dtype that `F.rms_norm` accepts with the weight.

        Returns:
            The result of `F.rms_norm`, with the shape of x.

        Raises:
            ValueError: x is a DTensor.
        """
        if needs_check(x):
            check_subclasses("RMSNorm", x=x)
        return F.rms_norm(x, (self.size,), self._get_local_parameter(self.weight), self.eps)


class LayerNorm(_Norm):
    """This is `nn.LayerNorm` over the last dimension, with replicated parameters.

    Args:
        size: The size of the last dimension.
        eps: The value that is added to the variance.
        bias: Whether to add a bias.
        group: The tensor-parallel group.
        sequence_parallel: Whether ranks normalize different rows, such as their own tokens or their own heads. The
            parameters' gradients are then all-reduced.
        device: The device of the parameters. The default is `group.device`.
        dtype: The dtype of the parameters.

    Attributes:
        weight: [size], replicated.
        bias: [size], replicated, or None.
    """

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        bias: bool = True,
        *,
        group: Group,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            size, eps, bias=bias, group=group, sequence_parallel=sequence_parallel, device=device, dtype=dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """Normalize x.

        Args:
            x: [..., size], in a dtype that `F.layer_norm` accepts with the parameters.

        Returns:
            The result of `F.layer_norm`, with the shape of x.

        Raises:
            ValueError: x is a DTensor.
        """
        if needs_check(x):
            check_subclasses("LayerNorm", x=x)
        bias = None if self.bias is None else self._get_local_parameter(self.bias)
        return F.layer_norm(x, (self.size,), self._get_local_parameter(self.weight), bias, self.eps)
