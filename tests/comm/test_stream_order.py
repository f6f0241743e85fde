"""A group's operations never overlap one another, whichever streams launch or replay them."""

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs
from distgemm.spawn.cuda_graph import Graph

DELAY_CYCLES = 40_000_000

on_gpu_processes = pytest.mark.ranks(2, modes=("gpus", "shared"))


def delay_rank_0(group):
    torch.cuda._sleep(DELAY_CYCLES if group.rank == 0 else 0)


@on_gpu_processes
@pytest.mark.parametrize("second_is_graph", [True, False])
@pytest.mark.parametrize("first_is_graph", [True, False])
def test_an_operation_waits_for_the_previous_one_on_another_stream(group, first_is_graph, second_is_graph):
    inputs = make_rank_inputs(group, 4096)
    x = inputs[group.rank]
    doubled = 2 * x

    def prepare_all_reduce(tensor, is_graph):
        def all_reduce():
            return dg.all_reduce(tensor, group)

        all_reduce()
        return Graph(all_reduce, group).replay if is_graph else all_reduce

    run_first = prepare_all_reduce(x, first_is_graph)
    run_second = prepare_all_reduce(doubled, second_is_graph)
    first_stream = torch.cuda.Stream()
    second_stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(first_stream):
        # Were the streams unordered, rank 0's second all-reduce would pair with rank 1's first.
        delay_rank_0(group)
        first = run_first()
    with torch.cuda.stream(second_stream):
        second = run_second()
    torch.cuda.synchronize()
    assert_equal(first, sum(inputs))
    assert_equal(second, 2 * sum(inputs))


@on_gpu_processes
def test_parallel_branches_of_one_graph_are_ordered(group):
    inputs = make_rank_inputs(group, 4096)
    x = inputs[group.rank]
    side_stream = torch.cuda.Stream()

    def run_branches():
        side_stream.wait_stream(torch.cuda.current_stream())
        delay_rank_0(group)
        first = dg.all_reduce(x, group)
        with torch.cuda.stream(side_stream):
            second = dg.all_reduce(2 * x, group)
        torch.cuda.current_stream().wait_stream(side_stream)
        return first, second

    first, second = Graph(run_branches, group).replay()
    assert_equal(first, sum(inputs))
    assert_equal(second, 2 * sum(inputs))
