"""This module runs a block's projections of one input, such as Q, K and V, or gate and up, as one GEMM.

They stay separate modules with separate parameters. Their local shards are *packed*: adjacent in one buffer, which the
GEMM reads in place. If something moves them apart, as FSDP2 does, the results are the same, but take a copy.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distgemm.comm.group import Group
from distgemm.compat.torch_api import get_local_tensor, remove_storage_offset
from distgemm.compat.torch_modules import get_child_table, get_parameter_table, is_managed_by_fsdp
from distgemm.gemm.adjacent_weights import are_adjacent, find_packed_weight, pack_quantized_rows
from distgemm.models.adapters.lora import LoraMixin, get_base_layer
from distgemm.nn.quantized_weight import QuantizedWeight
from distgemm.nn.shard_spec import ShardedModule
from distgemm.nn.sharded_linear import ShardedLinear, TokenSharding, run_projection
from distgemm.ops.fp8 import maybe_wrap_fp8
from distgemm.ops.parallel_spec import ParallelSpec


class PackedProjectionsMixin(ShardedModule):
    """This is the base of a block whose children `packed_names` are column-parallel layers with one input."""

    group: Group
    packed_names: tuple[str, ...] = ()

    def list_packed_layers(self) -> list[Any]:
        """Return the packed layers, without their adapters."""
        children = get_child_table(self)
        return [get_base_layer(children.get(name)) for name in self.packed_names]

    def has_adapters(self) -> bool:
        """Return whether any packed layer has LoRA adapters."""
        children = get_child_table(self)
        return any(isinstance(children.get(name), LoraMixin) for name in self.packed_names)

    def can_project_jointly(self) -> bool:
        """Return whether the packed layers can be one GEMM. Hooks are not considered."""
        layers = self.list_packed_layers()
        if not layers or not all(isinstance(layer, ShardedLinear) for layer in layers):
            return False
        dense_count = sum(get_parameter_table(layer).get("weight") is not None for layer in layers)
        if dense_count:
            return dense_count == len(layers) and all(layer.uses_fp8 == layers[0].uses_fp8 for layer in layers)
        return find_packed_weight([layer.get_local("weight") for layer in layers]) is not None

    def get_packed_operands(self) -> tuple[list[Any], list[Tensor | None]]:
        """Return the packed layers' weights and biases, as `run_projection` takes them."""
        layers = self.list_packed_layers()
        operands = [layer.get_weight_and_bias() for layer in layers]
        return maybe_wrap_fp8(layers[0], [weight for weight, _ in operands]), [bias for _, bias in operands]

    def project_jointly(
        self, x: Tensor, activation: str | None, spec: ParallelSpec, sharding: TokenSharding | None
    ) -> Any:
        """Run the packed layers as one GEMM, and add their adapters' updates. With adapters, `activation` is None."""
        outputs = run_projection(x, *self.get_packed_operands(), activation, spec, sharding)
        if not self.has_adapters():
            return outputs
        children = [get_child_table(self)[name] for name in self.packed_names]
        return tuple(
            child.add_updates(output, x, sharding) if isinstance(child, LoraMixin) else output
            for child, output in zip(children, outputs, strict=True)
        )

    def pack_weights(self) -> None:
        """Make the packed layers' weights adjacent in memory, and their biases too, unless they already are."""
        layers = self.list_packed_layers()
        if not layers or not all(isinstance(layer, ShardedLinear) for layer in layers):
            return
        for name in ("weight", "bias"):
            members = [getattr(layer, name) for layer in layers]
            if all(isinstance(member, QuantizedWeight) for member in members):
                _pack_quantized(members)
            elif all(_can_move(layer, name) for layer in layers):
                _pack_dense(members)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Pack the weights again after a move to another device or dtype."""
        super()._apply(fn, recurse)
        self.pack_weights()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pack the weights of a deep copy."""
        super().__setstate__(state)
        self.pack_weights()


def pack_projections(model: nn.Module) -> None:
    """Pack the weights of every block in `model`."""
    for module in model.modules():
        if isinstance(module, PackedProjectionsMixin):
            module.pack_weights()


def _can_move(layer: ShardedLinear, name: str) -> bool:
    """Return whether `name` is a parameter with values, whose memory FSDP2 does not manage."""
    parameter = get_parameter_table(layer).get(name)
    return parameter is not None and not parameter.is_meta and not is_managed_by_fsdp(layer)


@torch.no_grad()
def _pack_dense(parameters: list[Tensor]) -> None:
    shards = [get_local_tensor(parameter) if isinstance(parameter, DTensor) else parameter for parameter in parameters]
    if are_adjacent(shards) or len({(shard.dtype, shard.device, shard.shape[1:]) for shard in shards}) > 1:
        return
    views = torch.cat(shards).split([len(shard) for shard in shards])
    for shard, view in zip(shards, views, strict=True):
        shard.data = remove_storage_offset(view)  # the tensor object and its version counter remain


def _pack_quantized(weights: list[QuantizedWeight]) -> None:
    tensors = [weight.tensor for weight in weights]
    if find_packed_weight(tensors) is None and not tensors[0].values.is_meta:
        with suppress(ValueError):  # weights of different formats run separately
            for weight, view in zip(weights, pack_quantized_rows(tensors), strict=True):
                weight.tensor = view
