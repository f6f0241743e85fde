"""These tests check the timers of the benchmarks."""

import torch

from distgemm.bench.timing import _make_timer

from ..marks import on_gpu


@on_gpu
def test_timer_makes_each_call_between_two_clock_reads(group):
    call_count = torch.zeros((), device=group.device)
    timer = _make_timer(group, lambda: call_count.add_(1), repeats=3, graphed=False, host_only=False)
    assert timer() > 0
    assert call_count.item() == 3
