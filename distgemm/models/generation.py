"""This module makes the ranks of a tensor-parallel group take the same decisions in transformers' generation loops."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group


@dataclass(frozen=True)
class FirstRankScores:
    """This logits processor gives every rank the first rank's scores."""

    group: Group

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return collectives.broadcast(scores.to(self.group.device), self.group, 0).to(scores.device)


def is_true_on_any_rank(condition: bool, group: Group | None) -> bool:
    """Return whether `group` has several ranks and `condition` holds on any of them. It blocks the host."""
    if group is None or group.size == 1:
        return False
    return bool(_all_reduce_any(torch.tensor([condition], device=group.device), group))


def synchronize_stopping_criteria(criteria: list[Any], group: Group) -> Any:
    """Return a `StoppingCriteriaList` that ends a sequence on all ranks once `criteria` end it on any."""
    synchronized_criteria = _define_criteria_class()(criteria)
    synchronized_criteria.group = group
    return synchronized_criteria


def _all_reduce_any(flags: Tensor, group: Group) -> Tensor:
    """Return the logical or of boolean `flags` over the ranks."""
    return collectives.all_reduce(flags.to(group.device, torch.float32), group).to(flags.device, torch.bool)


@cache
def _define_criteria_class() -> Any:
    """Define the subclass of `StoppingCriteriaList` on first use, since importing transformers takes seconds."""
    from transformers import StoppingCriteriaList

    class SynchronizedStoppingCriteria(StoppingCriteriaList):
        group: Group

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return _all_reduce_any(super().__call__(*args, **kwargs), self.group)

    return SynchronizedStoppingCriteria
