"""This module runs an MoE block on this rank's tokens. transformers' forward method runs, on a proxy of the block."""

from functools import partial
from typing import Any

from torch import Tensor

from distgemm.compat.torch_modules import get_child_table, get_forward_hook_tables
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.models import mixins
from distgemm.models.decoder.token_partition import TokenPartition, TokenShardProxy
from distgemm.models.experts import run_experts
from distgemm.models.hf_compat.module_classes import get_original_forward
from distgemm.ops.collectives import all_gather, reduce_scatter
from distgemm.ops.parallel_linear import is_computed_in_fp16


def is_router(child: Any) -> bool:
    """Return whether a child of a supported MoE block is its router, and not its experts or its shared expert."""
    return not isinstance(child, mixins.ExpertsMixin | mixins.GatedMLPMixin)


def is_supported_moe_block(block: Any) -> bool:
    """Return whether `block` has sharded experts, a replicated router, and at most a sharded shared expert."""
    children = list(block.children())
    routers = [child for child in children if is_router(child)]
    if len(routers) != 1 or not any(isinstance(child, mixins.ExpertsMixin) for child in children):
        return False
    return isinstance(routers[0], mixins.LocalTensorMixin) and not isinstance(routers[0], mixins.LinearMixin)


def run_moe_block(block: Any, x: Tensor, partition: TokenPartition, records_router_logits: bool) -> Any:
    """Return what the block's forward method does for x [local_tokens, hidden_size], with a batch dimension of 1."""
    return get_original_forward(type(block))(_MoeBlockProxy(block, partition, records_router_logits), x[None])


class _MoeBlockProxy:
    """This is the `self` of an MoE block's forward method. Its children take and return this rank's tokens."""

    forward = None  # transformers' checkpointing wrapper reads `type(self).forward`.

    def __init__(self, block: Any, partition: TokenPartition, records_router_logits: bool) -> None:
        self._block = block
        self._partition = partition
        self._records_router_logits = records_router_logits

    def __getattr__(self, name: str) -> Any:
        child = get_child_table(self._block).get(name)
        if child is None:
            return getattr(self._block, name)
        if isinstance(child, mixins.ExpertsMixin):
            return partial(self._run_experts, child)
        if isinstance(child, mixins.GatedMLPMixin):
            return partial(self._run_shared_expert, child)
        return partial(self._run_router, child)

    def _run_router(self, router: Any, x: Tensor) -> Any:
        outputs = router.original_forward(TokenShardProxy(router, self._partition), x)
        if self._records_router_logits:  # The auxiliary loss needs all tokens' logits, which are the first output.
            logits = self._partition.gather_tokens(outputs[0])
            _, recording_hooks = get_forward_hook_tables(router)
            for hook in recording_hooks.values():
                hook(router, (x,), (logits, *outputs[1:]))
        return outputs

    def _run_shared_expert(self, mlp: mixins.GatedMLPMixin, x: Tensor) -> Tensor:
        sharding = self._partition.sharding
        intermediate = mlp.compute_intermediate(x.flatten(0, -2), sharding)
        return mlp.down_proj.project(intermediate, sharding).view(x.shape)

    def _run_experts(self, experts: Any, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        partition = self._partition
        group = partition.group
        local_experts = mixins.LocalTensorProxy(experts)

        # The ranks hold different experts, so each dispatches its own tokens.
        if experts.local_expert_slice is not None:
            max_tokens = max(partition.split_sizes[-1], LOW_LATENCY_MAX_TOKENS + 1)  # selects the overlapped mode
            options = {"group": group, "num_experts": experts.num_experts, "max_tokens": max_tokens}
            return run_experts(local_experts, x, expert_ids, routing_weights, experts.gate_spec, **options)

        # The ranks hold different features of the same experts, so each needs all tokens.
        inputs = (x, expert_ids, routing_weights)
        if is_computed_in_fp16(x):  # Only the experts' own all-reduce sums in FP32.
            return partition.scatter_tokens(experts(*map(partition.gather_tokens, inputs)))
        x, expert_ids, routing_weights = (all_gather(tensor, group, sizes=partition.split_sizes) for tensor in inputs)
        options = experts.get_dispatch_options()
        partial_output = run_experts(local_experts, x, expert_ids, routing_weights, experts.gate_spec, **options)
        return reduce_scatter(partial_output, group, sizes=partition.split_sizes)
