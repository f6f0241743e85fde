"""This module gives a `Trainer` data parallelism between replicas of a tensor-parallel model.

DDP does not take DTensor parameters. Each rank instead communicates with those that hold the same shards.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from distgemm.nn.parameters import to_local


def get_replica_group(trainer: Any) -> dist.ProcessGroup | None:
    """Return the ranks that hold this rank's shards, or None if the model has no replicas."""
    config = trainer.accelerator.parallelism_config
    if config is None or config.dp_shard_size == 1:
        return None
    return trainer.accelerator.torch_device_mesh["dp_shard"].get_group()


@torch.no_grad()
def synchronize_sharded_parameters(trainer: Any, replica_group: dist.ProcessGroup) -> None:
    """Copy the first replica's shards, and average their gradients in the last backward pass of each step."""
    gradient_state = trainer.accelerator.gradient_state

    @torch.no_grad()
    def average_gradient(parameter: Any) -> None:
        if gradient_state.sync_gradients:
            dist.all_reduce(to_local(parameter.grad).div_(replica_group.size()), group=replica_group)

    for parameter in trainer.model.parameters():
        if isinstance(parameter, DTensor):
            dist.broadcast(to_local(parameter), group=replica_group, group_src=0)
            if parameter.requires_grad:
                trainer.replica_hooks.enter_context(parameter.register_post_accumulate_grad_hook(average_gradient))


def gather_examples(trainer: Any, values: Any) -> Any:
    """Concatenate the replicas' tensors in `values`, without the examples that pad the last batch.

    accelerate gathers from all ranks, which would repeat each example for each rank of `tp`.
    """
    from accelerate.utils import recursively_apply

    replica_group = get_replica_group(trainer)
    if replica_group is None:
        return values
    state = trainer.accelerator.gradient_state
    example_count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None

    def gather(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor).contiguous()
        parts = [torch.empty_like(tensor) for _ in range(replica_group.size())]
        dist.all_gather(parts, tensor, group=replica_group)
        return torch.cat(parts)[:example_count]

    return recursively_apply(gather, values)
