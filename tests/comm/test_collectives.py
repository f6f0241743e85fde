"""The collectives give exact results with every algorithm, dtype and memory layout, and reject invalid arguments."""

import time
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs, random_normal, random_ternary
from distgemm.comm.transports.process_group import reduce_in_order
from distgemm.spawn.cuda_graph import Graph

from ..marks import PROCESSES

all_backends = pytest.mark.ranks(2, 3, 4, interpret="both")
kernel_backend = pytest.mark.ranks(2, 3, interpret=True)
on_gpus = pytest.mark.ranks(2, 4, modes=("gpus", "sliced", "shared"))
all_paths = pytest.mark.parametrize("path", ["packets", "bulk", "two_shot", "nccl"])


def check_all_collectives(group, inputs):
    """Check five collectives. `inputs` holds every rank's tensor, whose row count is a multiple of the world size."""
    x = inputs[group.rank]

    def get_local_shard(tensor):
        return tensor.tensor_split(group.size)[group.rank]

    expected_sum = reduce_in_order(inputs, "sum")
    assert_equal(dg.all_reduce(x, group), expected_sum)
    assert_equal(dg.all_gather(x, group), torch.cat(inputs))
    assert_equal(dg.reduce_scatter(x, group), get_local_shard(expected_sum))
    assert_equal(dg.all_to_all(x, group), torch.cat([get_local_shard(tensor) for tensor in inputs]))
    assert_equal(dg.broadcast(x, group, group.size - 1), inputs[-1])


@pytest.mark.ranks(2, 3, interpret="both")
@all_paths
def test_results_are_exact_for_large_small_and_empty_messages(group, path):
    max_column_count = 9000 if group.device.type == "cuda" else 18000 // group.size
    with group.using(path):
        for column_count in (max_column_count, 3, 130, 0):
            check_all_collectives(group, make_rank_inputs(group, group.size, column_count, seed=column_count))


@all_backends
@pytest.mark.parametrize("path", ["packets", "bulk", "two_shot"])
def test_sums_accumulate_in_fp32_in_rank_order(group, path):
    inputs = make_rank_inputs(group, 1000, make_tensor=random_normal)
    expected = inputs[0].float()
    for x in inputs[1:]:
        expected = expected + x
    with group.using(path):
        assert_equal(dg.all_reduce(inputs[group.rank], group), expected)


@pytest.mark.ranks(3, modes=PROCESSES)
@pytest.mark.parametrize("column_count", [7, 2**17])
def test_intermediate_fp16_sums_do_not_overflow_in_nccl(group, column_count):
    """Each column has the terms in another order. On CPUs, gloo's own collectives replace NCCL's."""
    terms = torch.zeros(group.size, dtype=torch.float16, device=group.device)
    terms[:3] = torch.tensor([60000, 60000, -60000])
    indices = torch.arange(column_count, device=group.device) + group.rank
    x = terms[indices % group.size].repeat(group.size, 1)
    with group.using("nccl"), mock.patch("distgemm.comm.collectives._supports_nccl_collective", return_value=True):
        results = [dg.all_reduce(x, group), dg.reduce_scatter(x, group)]
    for result in results:
        assert result.dtype is torch.float16
        assert result.eq(60000).all()


@kernel_backend
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.float64, torch.int8, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("path", ["packets", "bulk"])
def test_sum_and_max_are_exact_in_each_dtype(group, path, dtype):
    inputs = make_rank_inputs(group, 2 * group.size, 24, dtype=dtype)
    with group.using(path):
        assert_equal(dg.all_reduce(inputs[group.rank], group), torch.stack(inputs).sum(0))
        assert_equal(dg.all_reduce(inputs[group.rank], group, "max"), torch.stack(inputs).amax(0))


@all_backends
@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex64], ids=str)
def test_other_dtypes_can_be_gathered_but_not_reduced(group, dtype):
    inputs = make_rank_inputs(group, 5, dtype=dtype)
    assert_equal(dg.all_gather(inputs[group.rank], group).view(torch.uint8), torch.cat(inputs).view(torch.uint8))
    with pytest.raises(ValueError, match="cannot reduce"):
        dg.all_reduce(inputs[group.rank], group)


@all_backends
@all_paths
def test_shards_may_be_uneven_or_empty(group, path):
    rank = group.rank
    sizes = [13, 0, 3, 0, 1, 0, 0, 2][: group.size]
    inputs = make_rank_inputs(group, sum(sizes), 700)
    # Both are indexed [src][dst].
    row_counts = [[(3 * src + 5 * dst) % 4 for dst in range(group.size)] for src in range(group.size)]
    messages = [
        random_ternary(sum(send_sizes), 700, seed=src, device=group.device).split(send_sizes)
        for src, send_sizes in enumerate(row_counts)
    ]
    recv_sizes = [send_sizes[rank] for send_sizes in row_counts]
    with group.using(path):
        assert_equal(dg.all_gather(inputs[0].split(sizes)[rank], group, sizes=sizes), inputs[0])
        assert_equal(dg.reduce_scatter(inputs[rank], group, sizes=sizes), sum(inputs).split(sizes)[rank])
        received = dg.all_to_all(torch.cat(messages[rank]), group, row_counts[rank], recv_sizes)
    assert_equal(received, torch.cat([messages[src][rank] for src in range(group.size)]))


@all_backends
@pytest.mark.parametrize("path", ["packets", "bulk"])
def test_inputs_may_be_strided_misaligned_or_split_along_another_dimension(group, path):
    inputs = make_rank_inputs(group, 2 * group.size, 4 * group.size)
    contiguous = inputs[group.rank]
    column_major = contiguous.T.contiguous().T
    misaligned = torch.cat([contiguous.new_zeros(1), contiguous.flatten()])[1:].view(contiguous.shape)
    strided = contiguous.repeat_interleave(2, 1)[:, ::2]
    x = [column_major, misaligned, strided][group.rank % 3]
    inputs[group.rank] = x
    with group.using(path):
        check_all_collectives(group, inputs)
        assert_equal(dg.all_gather(x, group, dim=-1), torch.cat(inputs, 1))
        assert_equal(dg.reduce_scatter(x, group, dim=1), sum(inputs).chunk(group.size, 1)[group.rank])


@all_backends
@all_paths
def test_reductions_preserve_signed_zeros_infinities_and_nans(group, path):
    nan_on_peers = torch.nan if group.rank else 1
    alternating_inf = torch.inf * (-1) ** group.rank
    x = torch.tensor([0.0, -0.0, torch.inf, nan_on_peers, alternating_inf, 0]).to(group.device, torch.bfloat16)
    with group.using(path):
        actual_sum = dg.all_reduce(x, group)
        actual_max = dg.all_reduce(x, group, "max")
    assert_equal(actual_sum, torch.tensor([0, 0, torch.inf, torch.nan, torch.nan, 0]))
    assert actual_sum[:2].signbit().tolist() == [False, True]
    assert_equal(actual_max, torch.tensor([0, 0, torch.inf, torch.nan, torch.inf, 0]))


@all_backends
def test_recv_fills_a_strided_output_with_what_send_sends(group):
    x = random_ternary(3, 5001, seed=0, device=group.device)
    out = torch.zeros(5001, 3, dtype=x.dtype, device=group.device).T
    for src in range(group.size):
        dst = (src + 1) % group.size
        if group.rank == src:
            dg.send(x, group, dst)
        elif group.rank == dst:
            assert dg.recv(out, group, src) is out
        dg.barrier(group)
    assert_equal(out, x)


@pytest.mark.ranks(2, 3, interpret="both")
def test_no_rank_overwrites_the_buffers_of_a_delayed_rank(group):
    """Each input is also overwritten as soon as its call returns."""
    call_count = 50 if group.device.type == "cuda" else 12
    results = []
    for call_index in range(call_count):
        element_count = (1, 128, 3)[call_index % 3]
        inputs = make_rank_inputs(group, element_count, seed=call_index)
        x = inputs[group.rank].clone()
        if call_index == 8 and group.rank == 1:
            time.sleep(0.3)
        results.append((sum(inputs), dg.all_reduce(x, group)))
        x.fill_(torch.nan)
    for expected, actual in results:
        assert_equal(actual, expected)


@on_gpus
@pytest.mark.parametrize("path", ["packets", "bulk"])
def test_graph_replays_are_exact_when_ranks_are_delayed(group, path):
    """The graph has an odd number of calls, so consecutive replays start in different halves of the double buffers."""
    static_input = torch.zeros(group.size, 512, dtype=torch.bfloat16, device=group.device)
    collectives = [dg.all_reduce, dg.all_gather, dg.reduce_scatter, dg.all_to_all, dg.all_reduce]
    torch.cuda._sleep(1)  # loads its kernel before any rank waits for a peer

    def run_collectives():
        results = []
        for call_index, collective in enumerate(collectives):
            x = static_input + call_index
            if call_index % group.size == group.rank:
                torch.cuda._sleep(200_000)
            results.append(collective(x, group))
            x.fill_(torch.nan)
        return results

    with group.using(path):
        graph = Graph(run_collectives, group)
    for replay_index in range(5):
        inputs = make_rank_inputs(group, *static_input.shape, seed=replay_index)
        static_input.copy_(inputs[group.rank])
        input_sum = sum(inputs)
        expected_results = [
            input_sum,
            torch.cat(inputs) + 1,
            input_sum[group.rank, None] + 2 * group.size,
            torch.stack([x[group.rank] for x in inputs]) + 3,
            input_sum + 4 * group.size,
        ]
        for actual, expected in zip(graph.replay(), expected_results, strict=True):
            assert_equal(actual, expected)


@on_gpus
def test_one_group_can_be_used_on_two_streams(group):
    inputs = make_rank_inputs(group, 4096)
    x = inputs[group.rank]
    doubled = x * 2
    side_stream = torch.cuda.Stream()
    group.synchronize()
    torch.cuda._sleep(20_000_000 if group.rank == 0 else 0)
    first = dg.all_reduce(x, group)
    with torch.cuda.stream(side_stream):
        second = dg.all_reduce(doubled, group)
    side_stream.synchronize()
    assert_equal(first, sum(inputs))
    assert_equal(second, 2 * sum(inputs))


@pytest.mark.ranks(2, modes=("gpus", "sliced", "shared"))
def test_a_message_may_exceed_2_gib(group):
    x = torch.arange(2**29 + 1001, dtype=torch.int32, device=group.device)
    assert dg.all_reduce(x + group.rank, group).sub_(1).sub_(x).equal(x)


@kernel_backend
@pytest.mark.parametrize("hidden_size", [64, 1000])
def test_all_reduce_rms_norm_matches_the_reference(group, hidden_size):
    inputs = make_rank_inputs(group, 2, 3, hidden_size)
    weight = random_normal(hidden_size, seed=7, device=group.device)
    normed, residual = dg.all_reduce_rms_norm(inputs[group.rank], inputs[0], weight, group, 1e-5)
    assert_equal(residual, sum(inputs) + inputs[0])
    expected = torch.nn.functional.rms_norm(residual.double(), [hidden_size], weight.double(), 1e-5)
    torch.testing.assert_close(normed.double(), expected, rtol=2**-8, atol=0)


@all_backends
def test_gradients_are_those_of_the_sum_of_all_ranks_losses(group):
    world_size = group.size
    references = {
        dg.all_reduce: lambda inputs, rank: sum(inputs),
        dg.all_gather: lambda inputs, rank: torch.cat(inputs),
        dg.reduce_scatter: lambda inputs, rank: sum(inputs).chunk(world_size)[rank],
        dg.all_to_all: lambda inputs, rank: torch.cat([x.chunk(world_size)[rank] for x in inputs]),
        lambda x, group: dg.broadcast(x, group, 1): lambda inputs, rank: inputs[1] + 0 * sum(inputs),
    }
    for collective, reference in references.items():
        inputs = [x.requires_grad_() for x in make_rank_inputs(group, world_size, 4, dtype=torch.float32)]
        x = inputs[group.rank]
        out = collective(x, group)
        weights = make_rank_inputs(group, *out.shape, seed=1, dtype=torch.float32)
        local_loss = (out * weights[group.rank]).sum()
        total_loss = sum((reference(inputs, rank) * weights[rank]).sum() for rank in range(world_size))
        (actual,) = torch.autograd.grad(local_loss, x)
        (expected,) = torch.autograd.grad(total_loss, x)
        assert_equal(actual, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, group: dg.reduce_scatter(x, group),
            r"size 3 is not divisible by world_size=2: pass sizes, such as \[2, 1\]",
        ),
        (lambda x, group: dg.reduce_scatter(x, group, sizes=[1, 1]), "sums to 2, but x has 3"),
        (lambda x, group: dg.all_gather(x, group, sizes=[2, 2]), "a shard of 2, but its x has 3"),
        (lambda x, group: dg.all_gather(x, group, sizes=[3]), "for each of 2 ranks"),
        (lambda x, group: dg.all_gather(x[0], group), "no dimension"),
        (lambda x, group: dg.all_to_all(x, group, [1, 2]), "both send_sizes and recv_sizes"),
        (lambda x, group: dg.all_reduce(x, group, "mean"), "unknown op 'mean'"),
        (lambda x, group: dg.all_reduce(x.to("meta"), group), "x is on meta"),
        (lambda x, group: dg.all_reduce(x.requires_grad_(), group, "max"), "has no gradient"),
        (lambda x, group: dg.broadcast(x, group, 2), "src=2 must be a rank of the group, from 0 to 1"),
        (lambda x, group: dg.send(x, group, group.rank), "cannot send to itself"),
    ],
)
def test_invalid_arguments_raise_and_leave_the_group_usable(group, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, device=group.device), group)
    assert dg.all_reduce(torch.ones((), device=group.device), group) == 2
