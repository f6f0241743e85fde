"""This module runs peft's LoRA layer around a sharded linear layer.

The matrices A [r, in_features] and B [out_features, r] stay plain, whole and equal on all ranks, so peft saves and
loads them as on one device. A rank computes with its own slice of them, and their gradients are all-reduced.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.models.randomness.mode import call_in_random_mode, set_activations_sharded
from distgemm.nn.quantized_weight import QuantizedWeight
from distgemm.nn.sharded_linear import TokenSharding
from distgemm.ops.collectives import all_gather, copy_to_parallel_region, reduce_from_parallel_region, reduce_scatter
from distgemm.ops.parallel_spec import ALL_REDUCE, REPLICATED

# peft's other initializations read the whole base weight.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")


class LoraMixin(nn.Module):
    """This mixin overrides `peft.tuners.lora.Linear`, whose `base_layer` is a `LinearMixin`."""

    base_layer: Any
    lora_A: Any
    lora_B: Any
    lora_dropout: Any
    scaling: dict[str, float]
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool
    resolve_lora_variant: Any

    def _get_in_out_features(self, module: Any) -> tuple[int, int]:
        rows, columns = module.shard_specs["weight"].original_shape
        return (rows, columns) if module.is_transposed else (columns, rows)

    def update_layer(self, adapter_name: str, *args: Any, config: Any, **kwargs: Any) -> None:
        """Add an adapter with the first rank's initial values."""
        check_lora_config(self, config)
        super().update_layer(adapter_name, *args, config=config, **kwargs)  # type: ignore[misc]
        self.broadcast_adapter(adapter_name)

    @torch.no_grad()
    def broadcast_adapter(self, adapter_name: str) -> None:
        """Give all ranks the first rank's A and B."""
        for matrix in (self.lora_A[adapter_name].weight, self.lora_B[adapter_name].weight):
            for group in self.base_layer.shard_specs["weight"].shard_dims:
                if group.size > 1 and not matrix.is_meta:
                    matrix.copy_(collectives.broadcast(matrix.detach(), group, 0))

    def get_delta_weight(self, adapter: str) -> Tensor:
        """Return B @ A, scaled, and sharded like the base weight."""
        layer = self.base_layer
        spec = layer.shard_specs["weight"]
        if isinstance(layer.weight, QuantizedWeight):
            raise ValueError(f"cannot merge LoRA into the quantized {spec.source_name}; merge first, then quantize")
        delta_weight = super().get_delta_weight(adapter)  # type: ignore[misc]
        return spec.distribute_like(delta_weight.detach(), layer.weight)

    def forward(self, x: Tensor, adapter_names: Any = None) -> Tensor:
        if adapter_names is not None:
            raise ValueError("a sharded model takes no adapter_names; call set_adapter, and pass each batch separately")
        return self.base_layer(x, adapter=self)

    # A fused decoder layer calls these three as it does on the base layer.

    def adapt_input(self, x: Tensor) -> Tensor:
        return self.base_layer.adapt_input(x)

    def adapt_output(self, output: Tensor) -> Tensor:
        return self.base_layer.adapt_output(output)

    def project(self, x: Tensor, sharding: TokenSharding | None = None) -> Tensor:
        return self.add_updates(self.base_layer.project(x, sharding), x, sharding)

    def add_updates(self, output: Tensor, x: Tensor, sharding: TokenSharding | None = None) -> Tensor:
        """Return the base layer's `output` for x, plus the update of each active adapter."""
        if self.disable_adapters and self.merged:
            raise ValueError("cannot disable merged adapters of a sharded model; call unmerge_adapter first")
        if self.disable_adapters or self.merged:
            return output
        output_dtype = output.dtype
        for name in self.active_adapters:
            if name in self.lora_A:
                output = torch.add(output, self._compute_update(name, x, sharding), alpha=self.scaling[name])
        return output.to(output_dtype)

    def _compute_update(self, name: str, x: Tensor, sharding: TokenSharding | None) -> Tensor:
        """Return dropout(x) @ A.T @ B.T. Under sequence parallelism, ranks exchange only r features of each token."""
        layer = self.base_layer
        spec = layer.parallel_spec
        is_row_layer = spec.mode == ALL_REDUCE
        # Without `sharding`, all ranks apply a row layer's B to the same values, so its gradient is whole.
        a = self._share_matrix(self.lora_A[name].weight, is_gradient_partial=True)
        b = self._share_matrix(self.lora_B[name].weight, is_gradient_partial=bool(sharding) or not is_row_layer)
        x = x.to(a.dtype)
        if spec.mode == REPLICATED and not sharding:
            x = copy_to_parallel_region(x, spec.group)
        x = self._apply_dropout(self.lora_dropout[name], x)

        if is_row_layer:
            partial = F.linear(x, layer.select_local_features(a, dim=1))
            if sharding:
                return F.linear(reduce_scatter(partial, spec.group, sizes=sharding.sizes), b)
            return F.linear(reduce_from_parallel_region(partial, spec.group), b)
        low_rank = F.linear(x, a)
        if sharding:
            low_rank = all_gather(low_rank, layer.tp_group, sizes=sharding.sizes)
        return F.linear(low_rank, layer.select_local_features(b, dim=0))

    def _iter_gradient_groups(self, is_gradient_partial: bool) -> Iterator[Group]:
        spec = self.base_layer.shard_specs["weight"]
        yield from spec.grad_reduce_groups
        if spec.partition and is_gradient_partial:
            yield spec.partition.group

    def _share_matrix(self, matrix: Tensor, *, is_gradient_partial: bool) -> Tensor:
        """Return `matrix`, with an all-reduce in its backward pass for each group whose ranks use it differently."""
        for group in self._iter_gradient_groups(is_gradient_partial):
            matrix = copy_to_parallel_region(matrix, group)
        return matrix

    def _apply_dropout(self, dropout: nn.Module, x: Tensor) -> Tensor:
        """Apply one mask on all ranks of `tp` if they compute the same update, and otherwise one for each rank."""
        group = self.base_layer.tp_group
        if not dropout.training or isinstance(dropout, nn.Identity) or group is None or group.size == 1:
            return dropout(x)
        is_sharded = group in self._iter_gradient_groups(is_gradient_partial=True)

        def draw() -> Tensor:
            set_activations_sharded(is_sharded)
            return dropout(x)

        return call_in_random_mode(draw, (), {}, group, is_sharded_block=is_sharded)


def get_base_layer(module: Any) -> Any:
    """Return the layer that `module` adapts, or `module` itself if it is not a LoRA layer."""
    return module.base_layer if isinstance(module, LoraMixin) else module


def check_lora_config(layer: Any, config: Any) -> None:
    """Raise ValueError unless the `LoraConfig` describes plain LoRA."""
    if variant := layer.resolve_lora_variant(config=config):
        raise ValueError(f"a sharded model supports plain LoRA, but the config selects {type(variant).__name__}")
    if config.lora_bias:
        raise ValueError("a sharded model does not support lora_bias=True")
    if config.init_lora_weights not in SUPPORTED_INITIALIZATIONS:
        raise ValueError(
            f"a sharded model does not support init_lora_weights={config.init_lora_weights!r}; "
            f"use one of {SUPPORTED_INITIALIZATIONS}"
        )
