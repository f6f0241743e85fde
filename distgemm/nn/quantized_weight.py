"""This module shards quantized weights, and stores a rank's shard inside a layer."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.comm.group import Group
from distgemm.comm.transfer import chunk_sizes, sizes_to_slices
from distgemm.formats import QuantizedTensor, cat, from_state_dict, slice_rows, to_state_dict
from distgemm.nn.parameters import ShardDims, make_dtensor, to_local
from distgemm.nn.shard_spec import ShardedModule, ShardSpec

logger = logging.getLogger(__name__)

EXPERT_COMPONENT_DIMS = 3  # a component with a leading expert dimension is [num_experts, rows, columns]


class QuantizedWeight(nn.Module):
    """This module holds a rank's shard of a frozen, quantized weight, in place of a parameter.

    In a state dict, the expert dimension is a DTensor shard, which loads on any world size. Shards of rows or columns
    do not have the sizes of `torch.chunk`. So their keys have the prefix `rank{r}of{n}.`, and load on the same rank.

    Args:
        tensor: The local shard.
        tp_group: The group that shards its rows or columns, if any.
        expert_sharding: The global expert count and the sharding of the expert dimension, if it is sharded.
    """

    def __init__(
        self, tensor: QuantizedTensor, tp_group: Group | None, expert_sharding: tuple[int, ShardDims] | None = None
    ) -> None:
        super().__init__()
        self.tensor = tensor
        self._expert_sharding = expert_sharding
        self._shard_prefix = ""
        if tp_group and tp_group.size > 1:
            self._shard_prefix = f"rank{tp_group.rank}of{tp_group.size}."

    @property
    def device(self) -> torch.device:
        """Return the shard's device. Libraries such as peft read it, and `dtype`, from a layer's `weight`."""
        return self.tensor.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the represented values."""
        return self.tensor.dtype

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, component in to_state_dict(self.tensor, prefix + self._shard_prefix).items():
            if self._expert_sharding and component.dim() == EXPERT_COMPONENT_DIMS:
                num_experts, shard_dims = self._expert_sharding
                component = make_dtensor((num_experts, *component.shape[1:]), component, shard_dims)
            destination[key] = component

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        prefix += self._shard_prefix
        local_state = {key: to_local(tensor) for key, tensor in state_dict.items() if key.startswith(prefix)}
        if not local_state:
            missing_keys.append(prefix + "values")
            return
        loaded = from_state_dict(local_state, prefix)
        if loaded.shape != self.tensor.shape:
            error_msgs.append(f"{prefix}values holds {loaded}, but the layer has {self.tensor}")
            return
        self._assign_tensor(loaded)

    def _assign_tensor(self, loaded: QuantizedTensor) -> None:
        """Store `loaded`, in place if its format allows, since a CUDA graph may have captured the addresses."""
        if self.tensor.values.is_meta:
            self.tensor = loaded
        elif loaded.scheme != self.tensor.scheme or _get_component_dtypes(loaded) != _get_component_dtypes(self.tensor):
            self.tensor = loaded.to(self.tensor.device)
        else:
            for name, component in self.tensor.components.items():
                component.copy_(loaded.components[name])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Follow a move to another device, but ignore a dtype cast."""
        device = fn(self.tensor.values.new_empty(0)).device
        if self.tensor.values.is_meta:
            allocated = self.tensor.map(lambda component: component.new_empty(component.shape, device=device))
            self.tensor = allocated.clone()
        self.tensor = self.tensor.to(device)
        return self

    def extra_repr(self) -> str:
        return repr(self.tensor)


def _get_component_dtypes(tensor: QuantizedTensor) -> dict[str, torch.dtype]:
    return {name: component.dtype for name, component in tensor.components.items()}


class QuantizedSharding:
    """This class shards the features of a quantized weight at multiples of `unit`, to keep quantization groups intact.

    The shard sizes then differ from those of `torch.chunk`, which a DTensor cannot represent. So a bias along the same
    features is replicated and frozen, and each rank reads its `local_slice` of it.

    Args:
        feature_count: The size of the sharded dimension.
        group: The tensor-parallel group. With None, this rank holds all features.
        unit: The granularity of the shard sizes.

    Attributes:
        split_sizes: Each rank's feature count.
        local_slice: The start and size of this rank's features.
    """

    def __init__(self, feature_count: int, group: Group | None, unit: int) -> None:
        self._group = group
        self._rank = group.rank if group else 0
        self.split_sizes = chunk_sizes(feature_count, group.size if group else 1, unit)
        self.local_slice = sizes_to_slices(self.split_sizes)[self._rank]
        logger.debug("sharding %d quantized features as %s, in multiples of %d", feature_count, self.split_sizes, unit)

    def shard_rows(self, full: QuantizedTensor) -> QuantizedTensor:
        """Return a copy of this rank's rows of `full`, for a column-parallel GEMM."""
        if self._group is None:
            return full.clone()
        return shard_rows(full, self.split_sizes, self._rank)

    def shard_columns(self, full: QuantizedTensor) -> QuantizedTensor:
        """Return this rank's columns of `full`, for a row-parallel GEMM."""
        return full.narrow(-1, self.local_slice.start, self.local_slice.size)

    def replicate_bias(self, layer: ShardedModule, name: str, device: torch.device) -> None:
        """Replace the parameter `name` with an uninitialized, frozen one that is replicated over the group."""
        assert self._group is not None
        spec = layer.shard_specs[name]
        spec = ShardSpec.create(spec.shape, {**spec.shard_dims, self._group: None})
        layer.shard_specs[name] = spec
        setattr(layer, name, spec.allocate_parameter(device, getattr(layer, name).dtype).requires_grad_(False))


def replace_with_quantized(layer: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Replace the parameter `name` of `layer` with `weight`. torch does not allow assigning a module to a parameter."""
    delattr(layer, name)
    setattr(layer, name, weight)


def shard_rows(full: QuantizedTensor, split_sizes: Sequence[int], rank: int) -> QuantizedTensor:
    """Concatenate the shard of `rank` from each segment of `sum(split_sizes)` rows, such as the gate and up rows."""
    start, size = sizes_to_slices(split_sizes)[rank]
    segment_starts = range(0, full.shape[-2], sum(split_sizes))
    return cat([slice_rows(full, segment_start + start, size) for segment_start in segment_starts], -2)
