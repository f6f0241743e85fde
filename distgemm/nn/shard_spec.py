"""This module describes how one tensor is sharded. The layers of `dg.nn` and sharded models both use it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from distgemm.comm.group import Group
from distgemm.comm.transfer import Slice, chunk_sizes, sizes_to_slices
from distgemm.nn.parameters import Device, ShardDims, get_local_shard, make_dtensor, to_local
from distgemm.ops.collectives import copy_to_parallel_region

# An index selects a block of a tensor: () all of it, (expert,) one matrix, and (expert, 0 or 1) its gate or up rows.
BlockIndex = tuple[int, ...]


class DimPartition(NamedTuple):
    """A partition divides a matrix's rows or columns among the ranks of `group`, in units such as heads."""

    dim: int  # in the original shape
    num_units: int
    unit_size: int
    group: Group

    @property
    def split_sizes(self) -> tuple[int, ...]:
        """Return each rank's row or column count."""
        return tuple(unit_count * self.unit_size for unit_count in chunk_sizes(self.num_units, self.group.size))

    def select_local(self, tensor: Tensor, dim: int) -> Tensor:
        """Return this rank's units from each section of dimension `dim` of `tensor`. It is differentiable."""
        start, size = sizes_to_slices(self.split_sizes)[self.group.rank]
        sections = tensor.unflatten(dim, (-1, self.num_units * self.unit_size))
        return sections.narrow(dim + 1, start, size).flatten(dim, dim + 1)


@dataclass(frozen=True)
class ShardSpec:
    """A shard spec maps one unsharded tensor to a DTensor and to this rank's shard of it.

    A DTensor is sharded as `torch.chunk` splits, which may cut through a head. So a query weight with `original_shape`
    [heads * head_dim, hidden] keeps that `shape` if the ranks divide its heads evenly, and otherwise has the `shape`
    [heads, head_dim, hidden]. Either way its `local_shape` is [local heads * head_dim, hidden].

    Attributes:
        original_shape: the shape of the unsharded tensor.
        shape: the global shape of the DTensor.
        shard_dims: the dimension of `shape` that each group shards, or None where the group replicates the tensor.
        local_shape: the shape in which a module computes with the local shard. It has the rank of `original_shape`.
        grad_reduce_groups: the groups whose ranks use the tensor differently, and so all-reduce its gradient.
        partition: how the rows or columns are sharded. It is None if neither are.
        source_name: the tensor's key in transformers' state dict. It is empty in a layer of `dg.nn`.
    """

    original_shape: tuple[int, ...]
    shape: tuple[int, ...]
    shard_dims: ShardDims
    local_shape: tuple[int, ...]
    grad_reduce_groups: tuple[Group, ...] = ()
    partition: DimPartition | None = None
    source_name: str = ""

    @classmethod
    def create(cls, shape: tuple[int, ...], shard_dims: ShardDims, source_name: str = "") -> "ShardSpec":
        """Return the spec of a tensor that keeps its shape."""
        local_shape = tuple(get_local_shard(torch.empty(shape, device="meta"), shard_dims).shape)
        return cls(shape, shape, shard_dims, local_shape, source_name=source_name)

    def merge_dims(self, first_dim: int, last_dim: int) -> "ShardSpec":
        """Return a spec of the same DTensor, in whose original and local shapes these dimensions are one."""

        def merge(shape: tuple[int, ...]) -> tuple[int, ...]:
            return *shape[:first_dim], math.prod(shape[first_dim : last_dim + 1]), *shape[last_dim + 1 :]

        return replace(self, original_shape=merge(self.original_shape), local_shape=merge(self.local_shape))

    def shard_dim_in_units(self, dim: int, num_units: int, group: Group | None, num_sections: int = 1) -> "ShardSpec":
        """Return a spec in which `group`, if there is one, shards `dim` in `num_units` units such as heads.

        Sections are concatenated weights that are sharded alike, such as Q, K and V. Unless `torch.chunk` gives the
        same shards, `dim` is viewed as [num_sections, num_units, unit_size], without the sizes that are 1.
        """
        if group is None:
            return self
        unit_size = self.shape[dim] // num_sections // num_units
        partition = DimPartition(dim=dim, num_units=num_units, unit_size=unit_size, group=group)
        local_sizes = tuple(num_sections * size for size in partition.split_sizes)
        is_expert_dim = dim < len(self.original_shape) - 2
        spec = replace(
            self,
            shard_dims={**self.shard_dims, group: dim},
            local_shape=(*self.local_shape[:dim], local_sizes[group.rank], *self.local_shape[dim + 1 :]),
            partition=None if is_expert_dim else partition,
        )
        if group.size == 1 or (num_sections == 1 and local_sizes == chunk_sizes(self.shape[dim], group.size)):
            return spec
        section_dims = (num_sections,) if num_sections > 1 else ()
        unit_dims = (num_units, unit_size) if unit_size > 1 else (num_units,)
        return replace(
            spec,
            shape=(*self.shape[:dim], *section_dims, *unit_dims, *self.shape[dim + 1 :]),
            shard_dims={**self.shard_dims, group: dim + len(section_dims)},
        )

    def add_grad_reduction(self, group: Group | None) -> "ShardSpec":
        """Return a spec whose gradient is also all-reduced over `group`, if there is one."""
        if group is None:
            return self
        return replace(self, grad_reduce_groups=(*self.grad_reduce_groups, group))

    def get_local(self, parameter: Tensor) -> Tensor:
        """Return the local shard of `parameter` in `local_shape`, with its gradient reductions attached."""
        local_shard = to_local(parameter, None if len(self.shape) == len(self.local_shape) else self.local_shape)
        for group in self.grad_reduce_groups:
            local_shard = copy_to_parallel_region(local_shard, group)
        return local_shard

    def iter_rank_slices(self, block_index: BlockIndex = ()) -> Iterator[tuple[Group, int, tuple[Slice, ...]]]:
        """Yield each sharding group, its dimension, and every rank's slice of the block at `block_index`."""
        for group, dim in self.shard_dims.items():
            if dim is None:
                continue
            rank_slices = sizes_to_slices(chunk_sizes(self.shape[dim], group.size))
            if dim < len(block_index):
                # The block has size 1 in this dimension, so one rank holds it and the others hold nothing.
                holds_block = [start <= block_index[dim] < start + size for start, size in rank_slices]
                rank_slices = tuple(Slice(0, int(is_holder)) for is_holder in holds_block)
            yield group, dim, rank_slices

    def get_local_slice(self, dim: int) -> Slice:
        """Return this rank's slice of dimension `dim` of `shape`."""
        for group, sharded_dim, rank_slices in self.iter_rank_slices():
            if sharded_dim == dim:
                return rank_slices[group.rank]
        return Slice(0, self.shape[dim])

    def get_local_block(self, local_shard: Tensor, block_index: BlockIndex) -> Tensor:
        """Return the view of `local_shard` that belongs to the block at `block_index`. It may be empty."""
        if self._splits_rows(block_index):
            local_shard = local_shard.unflatten(1, (2, -1))
        slices = []
        for dim, global_index in enumerate(block_index):
            local_index = global_index - self.get_local_slice(dim).start
            slices.append(slice(max(local_index, 0), max(local_index + 1, 0)))
        return local_shard[tuple(slices)]

    def load_block(self, local_shard: Tensor, block_index: BlockIndex, full_block: Tensor) -> None:
        """Copy this rank's slice of `full_block` into `local_shard`. The rest of `full_block` is not read."""
        num_indexed_dims = len(block_index)
        block_shape = full_block.shape if self._splits_rows(block_index) else self.shape[num_indexed_dims:]
        block = full_block.reshape((1,) * num_indexed_dims + tuple(block_shape))
        for group, dim, rank_slices in self.iter_rank_slices(block_index):
            start, size = rank_slices[group.rank]
            block = block.narrow(dim, start, size)
        self.get_local_block(local_shard, block_index).copy_(block)

    def _splits_rows(self, block_index: BlockIndex) -> bool:
        """Return whether the block is an expert's gate or up matrix, and `shape` has no dimension for that choice."""
        return len(block_index) == 2 and self.shape == self.original_shape

    def allocate_local_shard(self, dtype: torch.dtype | None, device: Device) -> Tensor:
        """Return an uninitialized local shard, with as many dimensions as `shape`."""
        sizes = [self.get_local_slice(dim).size for dim in range(len(self.shape))]
        return torch.empty(sizes, dtype=dtype, device=device)

    def extract_local_shard(self, full: Tensor, device: Device = None) -> Tensor:
        """Return a copy of this rank's shard of the unsharded tensor `full`, by default on the same device."""
        local_shard = self.allocate_local_shard(full.dtype, device or full.device)
        self.load_block(local_shard, (), full)
        return local_shard

    def distribute_like(self, full: Tensor, parameter: Tensor) -> Tensor:
        """Return the unsharded tensor `full`, sharded like `parameter`. Nothing is communicated."""
        if not isinstance(parameter, DTensor):
            return self.extract_local_shard(full)
        # FSDP2 may have sharded the parameter further than this spec says.
        return distribute_tensor(
            full.reshape(self.shape), parameter.device_mesh, parameter.placements, src_data_rank=None
        )

    def wrap_parameter(self, local_shard: Tensor, requires_grad: bool = True) -> nn.Parameter:
        """Return the parameter that holds `local_shard`."""
        return nn.Parameter(make_dtensor(self.shape, local_shard, self.shard_dims), requires_grad)

    def allocate_parameter(self, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
        """Return an uninitialized parameter, by default on the first group's device or under `torch.device("meta")`."""
        if device is None and torch.get_default_device().type != "meta":
            device = next((group.device for group in self.shard_dims), None)
        return self.wrap_parameter(self.allocate_local_shard(dtype, device))

    def load_parameter(self, parameter: Tensor, full: Tensor) -> None:
        """Copy this rank's shard of the unsharded tensor `full` into `parameter`. Call it under `no_grad`."""
        self.load_block(to_local(parameter), (), full)


class ShardedModule(nn.Module):
    """This is the base of every module with sharded or replicated tensors: in `dg.nn`, and in a sharded model."""

    shard_specs: dict[str, ShardSpec]  # by the name of the parameter or buffer

    def get_local(self, name: str) -> Any:
        """Return the local shard of a parameter, the `QuantizedTensor` that replaced it, or None if it is absent."""
        parameter = self._parameters.get(name)
        if parameter is not None:
            return self.shard_specs[name].get_local(parameter)
        return getattr(self, name).tensor if name in self._modules else None

    def create_parameters(self, specs: dict[str, ShardSpec | None], device: Device, dtype: torch.dtype | None) -> None:
        """Allocate an uninitialized parameter for each spec. The spec None registers an absent parameter."""
        self.shard_specs = {name: spec for name, spec in specs.items() if spec is not None}
        for name, spec in specs.items():
            self.register_parameter(name, None if spec is None else spec.allocate_parameter(device, dtype))

    @torch.no_grad()
    def load_unsharded(self, name: str, full: Tensor | None) -> None:
        """Copy this rank's shard of `full` into the parameter `name`, unless `full` is None."""
        if full is not None:
            self.shard_specs[name].load_parameter(getattr(self, name), full)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also take unsharded tensors, such as those of the original model's state dict."""
        for name, spec in self.shard_specs.items():
            parameter = self._parameters.get(name)
            value = state_dict.get(prefix + name)
            if parameter is None or not isinstance(value, Tensor) or isinstance(value, DTensor):
                continue
            if value.shape in (spec.original_shape, spec.shape):
                state_dict[prefix + name] = spec.distribute_like(value.detach(), parameter)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def count_aligned_units(num_features: int, alignment: int) -> int:
    """Return how many units to divide `num_features` into, so that every shard is as aligned as the full tensor.

    A unit has at most `alignment` features.
    """
    return num_features // math.gcd(num_features, alignment)


def get_shard_specs(module: nn.Module) -> dict[str, ShardSpec]:
    """Return the specs of the module's own tensors that come from a transformers model. Other modules have none."""
    specs = module.shard_specs if isinstance(module, ShardedModule) else {}
    return {name: spec for name, spec in specs.items() if spec.source_name}


def iter_shard_specs(model: nn.Module) -> Iterator[tuple[Any, str, ShardSpec]]:
    """Yield the module, the name and the spec of each tensor. A tied parameter is yielded once for each module."""
    for module in model.modules():
        for name, spec in get_shard_specs(module).items():
            yield module, name, spec
