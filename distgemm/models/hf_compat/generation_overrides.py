"""This module connects `models.generation` to the private hooks of transformers' generation loops."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from distgemm.models.generation import FirstRankScores, is_true_on_any_rank, synchronize_stopping_criteria


class GenerationOverrides(nn.Module):
    """This base of a sharded model's class overrides the private methods that `generate` calls."""

    tp: Any

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        """Broadcast the scores of a user's processor, which may depend on the rank, the time or another generator."""
        processors = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        has_user_processor = bool(kwargs.get("logits_processor") or kwargs.get("prefix_allowed_tokens_fn"))
        if is_true_on_any_rank(has_user_processor, self.tp):
            processors.append(FirstRankScores(self.tp))
        return processors

    def _get_stopping_criteria(self, generation_config: Any, stopping_criteria: Any, *args: Any, **kwargs: Any) -> Any:
        """Synchronize `max_time` and a user's criteria, which may fire at different steps on different ranks."""
        get_criteria = super()._get_stopping_criteria  # type: ignore[misc]
        criteria = get_criteria(generation_config, stopping_criteria, *args, **kwargs)
        may_differ = bool(stopping_criteria) or generation_config.max_time is not None
        if is_true_on_any_rank(may_differ, self.tp):
            return synchronize_stopping_criteria(criteria, self.tp)
        return criteria

    def _get_static_cache_init_shape(self) -> None:
        """Return no shape, so that a static cache takes its head count from this rank's first keys."""


def create_batching_manager(model: Any, create_manager: Callable[[], Any]) -> Any:
    """Create a continuous batching manager in which the first rank of `model.tp` schedules and seeds all ranks."""
    previous_mesh = getattr(model, "_device_mesh", None)
    # transformers takes a mesh without dimension names as tensor parallel. Its other readers expect its own sharding.
    model._device_mesh = DeviceMesh.from_group(model.tp.process_group, model.tp.device.type)
    try:
        manager = create_manager()
    finally:
        model._device_mesh = previous_mesh
    # transformers adds dp_rank to the seed, and derives it as if the ranks of each group were consecutive.
    manager.distributed_helper.dp_rank = manager.distributed_helper.tp_root_global_rank
    return manager
