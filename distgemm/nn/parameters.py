"""This module creates and reads sharded parameters.

With a process group they are DTensors, so torch's gradient clipping and distributed checkpoints see the full weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Replicate, Shard

from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes
from distgemm.compat.torch_api import concatenate_meshes, get_local_tensor, make_dtensor_like, remove_storage_offset
from distgemm.compat.version_counters import share_version_counter

Device = torch.device | str | None
ShardDims = Mapping[Group, int | None]  # the dimension that each group shards; None replicates over that group


def get_local_shard(full: Tensor, shard_dims: ShardDims) -> Tensor:
    """Return a view of this rank's shard of `full`. Shard sizes are those of `torch.chunk`, and may be 0."""
    shard = full
    for group, dim in shard_dims.items():
        if dim is not None:
            split_sizes = chunk_sizes(shard.shape[dim], group.size)
            shard = shard.split(list(split_sizes), dim)[group.rank]
    return shard


def make_dtensor(shape: Sequence[int], local_shard: Tensor, shard_dims: ShardDims) -> Tensor:
    """Wrap `local_shard` as a DTensor of the full `shape`. If no group has a device mesh, return it unchanged."""
    meshes = [group.mesh for group in shard_dims if group.mesh is not None]
    if not meshes:
        return local_shard
    full = torch.empty(shape, device="meta")
    placements = [Replicate() if dim is None else Shard(dim) for dim in shard_dims.values()]
    mesh = concatenate_meshes(meshes)
    return DTensor.from_local(local_shard, mesh, placements, shape=full.shape, stride=full.stride())


def to_local(parameter: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor itself, viewed as `shape`. It is differentiable."""
    if isinstance(parameter, DTensor):
        if torch.is_grad_enabled():
            share_version_counter(parameter)
            if parameter.requires_grad:
                return _ToLocalFunction.apply(parameter, shape)
        parameter = get_local_tensor(parameter)
    return parameter if shape is None else parameter.view(*shape)


class _ToLocalFunction(torch.autograd.Function):
    """This function replaces `DTensor.to_local`, whose backward pass fails to keep uneven shards sharded.

    `DTensor.to_local` infers the gradient's strides as if all shards were equal. If they are not, the gradient ends up
    replicated.
    """

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, shape: tuple[int, ...] | None) -> Tensor:
        local_shard = get_local_tensor(parameter).detach()
        ctx.parameter = parameter
        ctx.local_shape = local_shard.shape
        # A result that autograd tracks as a view would make an in-place update raise a misleading error.
        return local_shard if shape is None else local_shard.view(*shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[DTensor, None]:
        parameter = ctx.parameter
        local_grad = grad.contiguous().view(ctx.local_shape)
        if not (is_dynamo_compiling() or torch.is_grad_enabled()):
            return make_dtensor_like(parameter, remove_storage_offset(local_grad)), None
        # `from_local` is slower, but it is traceable and differentiable.
        dtensor_grad = DTensor.from_local(
            local_grad, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
        )
        return dtensor_grad, None
