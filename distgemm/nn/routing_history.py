"""This module stores the router output of a `ParallelMoE`'s last call, for its statistics and auxiliary losses."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.compat.torch_autograd import NO_GRAPH_TASK, get_graph_task_id
from distgemm.ops.moe import RouterOutput
from distgemm.runtime.dry_run import is_dry_run


class RoutingHistory:
    """The history separates the last call from the replays that activation checkpointing and `dg.prepare` make."""

    def __init__(self) -> None:
        self._last_routes: RouterOutput | None = None
        self._replayed_routes: RouterOutput | None = None
        self._had_grad_mode = True  # in the last call
        self._is_bias_changed = False  # since the last call

    def record_routes(self, routes: RouterOutput) -> None:
        """Store a forward pass's router output. Raises RuntimeError if it is recomputed with a changed bias."""
        if not _is_replaying():
            self._last_routes = routes
            self._replayed_routes = None
            self._had_grad_mode = torch.is_grad_enabled()
            self._is_bias_changed = False
            return
        if self._is_bias_changed and not is_dry_run():
            raise RuntimeError(
                "ParallelMoE.balance() changed selection_bias after a checkpointed forward pass, so its recomputation "
                "could choose other experts: call balance() after backward()"
            )
        self._replayed_routes = routes

    def record_bias_change(self) -> None:
        """Record that `selection_bias` is no longer the one that the last call used."""
        self._is_bias_changed = True

    def get_routes(self) -> RouterOutput:
        """Return the last call's router output or, during a replay, that of the replayed call."""
        if self._replayed_routes is not None and _is_replaying():
            return self._replayed_routes
        if self._last_routes is None:
            raise RuntimeError("ParallelMoE has routed no tokens yet: call the layer first")
        return self._last_routes

    def get_logits(self) -> Tensor:
        """Return the logits [..., num_experts]. If the call recorded no graph, differentiating them raises."""
        routes = self.get_routes()
        if self._had_grad_mode or routes is self._replayed_routes or not torch.is_grad_enabled():
            return routes.logits
        logits = routes.logits.clone().requires_grad_()
        logits.register_hook(_raise_missing_graph)
        return logits


def _is_replaying() -> bool:
    """Return whether this thread is in a backward pass, where checkpoints are recomputed, or in `dg.prepare`."""
    return not is_dynamo_compiling() and (get_graph_task_id() != NO_GRAPH_TASK or is_dry_run())


def _raise_missing_graph(grad: Tensor) -> None:
    raise RuntimeError(
        "ParallelMoE.aux_loss() and z_loss() have no gradient, since the layer's last call ran with gradients "
        "disabled, as under checkpoint(use_reentrant=True): pass use_reentrant=False, or compute the loss inside the "
        "checkpointed function and return it"
    )
