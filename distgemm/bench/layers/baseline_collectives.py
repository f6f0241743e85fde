"""This module holds the unfused collectives that the MLP benchmark's baselines use."""

import torch
import torch.distributed as dist
from torch import Tensor

from distgemm.bench.copy_baseline import CopyEngineBaseline
from distgemm.comm import collectives
from distgemm.comm.group import Group


class BaselineCollectives:
    """These collectives use NCCL or gloo; distgemm's own on thread ranks; and the copy engines in the mode `scale`.

    Args:
        group: The ranks.
        split_sizes: Each rank's row count.
        full_x: A tensor with the shape and dtype of the unsharded activations.
    """

    def __init__(self, group: Group, split_sizes: tuple[int, ...], full_x: Tensor) -> None:
        self._group = group
        self._split_sizes = split_sizes
        shard = full_x[: split_sizes[0]]  # the mode `scale` has equal shards
        self.copy_engine = CopyEngineBaseline(shard, group.size - 1) if group.mode == "scale" else None
        # torch's tensor collectives take only equal shards.
        self._even_process_group = group.process_group if len(set(split_sizes)) == 1 else None

    def all_gather(self, local_x: Tensor, full_x: Tensor) -> Tensor:
        """Gather `local_x`. The copy engines move no real data, so they return `full_x`, the expected result."""
        if self.copy_engine:
            self.copy_engine.exchange_all()
            return full_x
        if self._even_process_group:
            output = torch.empty_like(full_x)
            dist.all_gather_into_tensor(output, local_x, self._even_process_group)
            return output
        with self._group.using("nccl"):
            return collectives.all_gather(local_x, self._group, self._split_sizes)

    def reduce_scatter(self, partial_output: Tensor, transfer_only: bool = False) -> Tensor:
        """Reduce and scatter `partial_output`. With `transfer_only`, the copy engines omit their separate reduction."""
        if self.copy_engine:
            self.copy_engine.exchange_all()
            if transfer_only:
                return partial_output
            return self.copy_engine.reduce_received(partial_output[: self._split_sizes[0]])
        if self._even_process_group:
            output = partial_output.new_empty(self._split_sizes[0], partial_output.shape[1])
            dist.reduce_scatter_tensor(output, partial_output, group=self._even_process_group)
            return output
        with self._group.using("nccl"):
            return collectives.reduce_scatter(partial_output, self._group, self._split_sizes)

    def all_reduce(self, partial_output: Tensor, in_place: bool = True) -> Tensor:
        """Sum `partial_output` over the ranks. With `in_place`, the result may overwrite it."""
        if self.copy_engine:
            return self.all_gather(self.reduce_scatter(partial_output), partial_output)
        if self._group.process_group and in_place:
            dist.all_reduce(partial_output, group=self._group.process_group)
            return partial_output
        with self._group.using("nccl"):
            return collectives.all_reduce(partial_output, self._group)
