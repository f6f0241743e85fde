"""The results of the fused operations and of their backward passes."""

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import make_rank_inputs, random_normal, random_ternary
from distgemm.fused import column_parallel_backward, row_parallel_backward
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.spawn.cuda_graph import Graph, meet_threads

on_two_ranks = pytest.mark.ranks(2, interpret=True)
on_peer_paths = pytest.mark.parametrize("path", ["packets", "bulk"])
SPLIT_SIZES = {
    "even": [72] * 8,
    "uneven": [13, 150, 0, 3, 0, 129, 1, 0],
    "one": [0, 1, 0, 0, 0, 0, 0, 0],
    "none": [0] * 8,
}


def linear_fp64(x, weight):
    return x.double() @ weight.double().T


def sum_rounded_partials(xs, weights, bias=0):
    """Sum the ranks' GEMM outputs, each rounded to the dtype in which it is sent. Rank 0 adds the bias."""
    total = 0
    for rank, (x, weight) in enumerate(zip(xs, weights, strict=True)):
        partial = linear_fp64(x, weight) + (bias if rank == 0 else 0)
        total = total + partial.to(x.dtype).double()
    return total


@pytest.mark.ranks(2, 3, interpret="both")
@pytest.mark.parametrize("path", ["packets", "bulk", "nccl"])
@pytest.mark.parametrize("split", SPLIT_SIZES)
def test_all_gather_and_reduce_scatter_are_exact_for_any_split_sizes(group, path, split):
    rank = group.rank
    split_sizes = SPLIT_SIZES[split][: group.size]
    xs = make_rank_inputs(group, sum(split_sizes), 128)
    weights = make_rank_inputs(group, 272, 128, seed=1)
    bias = random_ternary(272, seed=2, device=group.device)
    shard = xs[0].split(split_sizes)[rank]
    with group.using(path):
        gathered = dg.all_gather_linear(shard, weights[rank], group, split_sizes, bias=bias, activation="reglu")
        scattered = dg.linear_reduce_scatter(xs[rank], weights[rank], group, split_sizes, bias=bias)
    gate, up = (linear_fp64(xs[0], weights[rank]) + bias).split(136, 1)
    assert_equal(gathered, gate.relu() * up)
    assert_equal(scattered, sum_rounded_partials(xs, weights, bias).split(split_sizes)[rank])


@pytest.mark.ranks(2, 3, 4, interpret="both")
@pytest.mark.parametrize("path", ["packets", "bulk", "two_shot", "nccl"])
@pytest.mark.parametrize(("m", "n"), [(1, 256), (12, 128), (5, 37), (0, 8)])
def test_linear_all_reduce_is_exact(group, path, m, n):
    xs = make_rank_inputs(group, m, 1024)
    weights = make_rank_inputs(group, n, 1024, seed=1)
    bias = random_ternary(n, seed=2, device=group.device)
    with group.using(path):
        actual = dg.linear_all_reduce(xs[group.rank], weights[group.rank], group, bias=bias)
    assert_equal(actual, sum_rounded_partials(xs, weights, bias))


@pytest.mark.ranks(2, 3, interpret=True)
@on_peer_paths
def test_odd_sizes_unaligned_strides_and_empty_shards_are_exact(group, path):
    rank = group.rank
    world_size = group.size
    x = random_ternary(2 * world_size, 3, 511, seed=0, device=group.device)
    weights = [random_ternary(37 * peer, 511, seed=peer, device=group.device) for peer in range(world_size)]
    unaligned_shard = F.pad(x.chunk(world_size)[rank], (rank, 0))[..., rank:]
    xs = [random_ternary(2 * world_size, 3, 37 * peer, seed=peer, device=group.device) for peer in range(world_size)]
    with group.using(path):
        assert_equal(dg.all_gather_linear(unaligned_shard, weights[rank], group), linear_fp64(x, weights[rank]))
        scattered = dg.linear_reduce_scatter(xs[rank], weights[rank].T, group)
    expected = sum_rounded_partials(xs, [weight.T for weight in weights])
    assert_equal(scattered, expected.chunk(world_size)[rank])


@pytest.mark.ranks(2, 8, modes=("gpus", "sliced", "shared"))
@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("num_rounds", [1, 2])
def test_column_parallel_backward_is_exact_with_overlapped_collectives(group, num_rounds, sequence_parallel):
    k = 2048
    rank = group.rank
    extra_rows = (num_rounds - 1) * group.peer_transport.workspace.slot_bytes // (2 * k)
    split_sizes = (520 + extra_rows, *[136] * (group.size - 1))
    grads = make_rank_inputs(group, sum(split_sizes), 64)
    weights = make_rank_inputs(group, 64, k, seed=1)
    x = random_ternary(sum(split_sizes), k, seed=2, device=group.device)

    def get_local_rows(tensor):
        return tensor.split(split_sizes)[rank] if sequence_parallel else tensor

    with group.using("bulk"):
        grad_x, grad_weight = column_parallel_backward(
            grads[rank], get_local_rows(x), weights[rank], group, split_sizes if sequence_parallel else ()
        )
    local_grads = [get_local_rows(grad) for grad in grads]
    assert_equal(grad_x, sum_rounded_partials(local_grads, [weight.T for weight in weights]))
    assert_equal(grad_weight, linear_fp64(grads[rank].T, x.T))


@pytest.mark.ranks(3, modes=("gpus", "shared", "cpu"), interpret=True)  # thread ranks cannot create groups
@pytest.mark.parametrize("first_rank_rows", [30, 150], ids=["one round", "three rounds"])
def test_row_parallel_backward_is_exact(group, first_rank_rows):
    split_sizes = (first_rank_rows, 0, *[7] * (group.size - 2))
    m = sum(split_sizes)
    k = 0 if group.rank == 2 else 64
    grad = random_ternary(m, 128, seed=0, device=group.device)
    x = random_ternary(m, k, seed=m + group.rank, device=group.device)
    weight = random_ternary(128, k, seed=128 + group.rank, device=group.device)
    grad_shard = grad.split(split_sizes)[group.rank]
    arena_bytes = get_recv_offset(group.size) + group.size * 2**14
    with dg.Group(group.process_group, arena_bytes=arena_bytes) as small_group, small_group.using("bulk"):
        grad_x, grad_weight = row_parallel_backward(grad_shard, x, weight, small_group, split_sizes)
    assert_equal(grad_x, linear_fp64(grad, weight.T))
    assert_equal(grad_weight, linear_fp64(grad.T, x.T))


def run_all_operations(group, x, weight):
    """Yield this rank's half of `x @ weight.T` from each operation, on two ranks that hold the same x and weight."""
    shard = x.chunk(2)[group.rank]
    yield dg.all_gather_linear(shard, weight, group).chunk(2)[group.rank]
    yield dg.linear_reduce_scatter(x, weight, group) / 2
    yield dg.linear_all_reduce(x, weight, group).chunk(2)[group.rank] / 2


@on_two_ranks
@on_peer_paths
def test_offsets_beyond_32_bits_are_exact(group, path):
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=group.device)
    x = storage.as_strided((6, 64), (2**31 // 5 + 7, 1))
    x.copy_(random_ternary(6, 64, seed=0))
    weight = random_ternary(16, 64, seed=1, device=group.device)
    expected = linear_fp64(x, weight)
    with group.using(path):
        for actual in run_all_operations(group, x, weight):
            assert_equal(actual, expected.chunk(2)[group.rank])
        assert_equal(dg.all_gather_linear(x, weight, group), expected.repeat(2, 1))


@on_two_ranks
@on_peer_paths
def test_fp32_inputs_are_not_rounded_to_tf32(group, path):
    x = random_normal(32, 256, seed=0, dtype=torch.float32, device=group.device)
    weight = random_normal(32, 256, seed=1, dtype=torch.float32, device=group.device)
    reference = (x @ weight.T).chunk(2)[group.rank]
    exact = linear_fp64(x, weight).chunk(2)[group.rank]
    with group.using(path):
        for actual in run_all_operations(group, x, weight):
            assert_error_within_reference(actual, reference, exact, factor=4)


@pytest.mark.ranks(2, modes=("gpus", "sliced", "shared"))
@pytest.mark.parametrize("m", [16, 512])
def test_long_fp8_sums_keep_fp32_accuracy(group, m):
    x = random_normal(m, 16384, seed=m, dtype=torch.float32, device=group.device).abs()
    dense_weight = random_normal(768, 16384, seed=768, dtype=torch.float32, device=group.device).abs()
    weight = dg.quantize(dense_weight, "fp8")
    exact = linear_fp64(dg.quantize(x, "fp8").dequantize(), weight.dequantize()).chunk(2)[group.rank]
    for actual in run_all_operations(group, x, weight):
        assert ((actual - exact) / exact).abs().max() < 2**-10


@pytest.mark.ranks(3, interpret=True)
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_batch_invariant_row_does_not_depend_on_the_other_rows(group, format):
    m, k = (4096, 2048) if group.device.type == "cuda" else (20, 256)
    x = random_normal(m, k, seed=m + group.rank, device=group.device)
    weight = random_normal(128, k, seed=128 + group.rank, device=group.device)
    if format:
        weight = dg.quantize(weight, format)

    def compute_last_rows(x):
        split_sizes = [0, 0, len(x)]
        gathered = dg.all_gather_linear(x.split(split_sizes)[group.rank], weight, group, split_sizes)
        scattered = dg.linear_reduce_scatter(x, weight, group, split_sizes)
        reduced = dg.linear_all_reduce(x, weight, group)
        return torch.cat([out[-1:] for out in (gathered, scattered, reduced)])

    dg.set_batch_invariant(True)
    try:
        from_one_row = compute_last_rows(x[-1:])
        from_all_rows = compute_last_rows(x)
        meet_threads(group)  # thread ranks share the setting
    finally:
        dg.set_batch_invariant(False)
    assert_equal(from_one_row, from_all_rows)


@pytest.mark.ranks(3, interpret=True)
@pytest.mark.parametrize(
    ("path", "scaling"), [("packets", "row"), ("bulk", "row"), ("bulk", "block"), ("nccl", "block")]
)
def test_fp8_operations_match_their_dequantized_operands(group, path, scaling):
    rank = group.rank
    split_sizes = SPLIT_SIZES["uneven"][: group.size]
    xs = make_rank_inputs(group, sum(split_sizes), 256, make_tensor=random_normal)
    dense_weights = make_rank_inputs(group, 136, 256, seed=1, make_tensor=random_normal)
    weights = [dg.quantize(weight, "fp8", scaling=scaling) for weight in dense_weights]
    x_scaling = "row" if scaling == "row" else "group"
    rounded_xs = [dg.quantize(x, "fp8", scaling=x_scaling).dequantize(torch.float32) for x in xs]
    rounded_weights = [weight.dequantize(torch.float32) for weight in weights]
    with group.using(path):
        gathered = dg.all_gather_linear(xs[0].split(split_sizes)[rank], weights[rank], group, split_sizes)
        scattered = dg.linear_reduce_scatter(xs[rank], weights[rank], group, split_sizes)
    exact = linear_fp64(rounded_xs[0], rounded_weights[rank])
    assert_error_within_reference(gathered, exact.bfloat16(), exact)
    partials = [
        linear_fp64(x, weight).split(split_sizes)[rank] for x, weight in zip(rounded_xs, rounded_weights, strict=True)
    ]
    assert_error_within_reference(scattered, sum(partial.bfloat16() for partial in partials), sum(partials))


@pytest.mark.ranks(2, 4, modes=("gpus", "sliced", "shared"))
@pytest.mark.parametrize("split_sizes", [[1024] * 8, [700, 1300, 0, 555, 2048, 1, 900, 128]], ids=["even", "uneven"])
def test_graph_replays_of_large_tiles_are_exact_with_delayed_ranks(group, split_sizes):
    """The input is overwritten right after the all-gather, and a different rank is delayed before each operation."""
    rank = group.rank
    split_sizes = split_sizes[: group.size]
    x = torch.zeros(split_sizes[rank], 1024, dtype=torch.bfloat16, device=group.device)
    up_weights = make_rank_inputs(group, 2048, 1024)
    down_weights = make_rank_inputs(group, 1024, 2048, seed=1)
    torch.cuda._sleep(1)  # loads the kernel before the capture

    def run_step():
        x_copy = x.clone()
        torch.cuda._sleep(400_000 if rank == 1 else 0)
        hidden = dg.all_gather_linear(x_copy, up_weights[rank], group, split_sizes)
        x_copy.fill_(torch.nan)
        torch.cuda._sleep(400_000 if rank == 0 else 0)
        return hidden, dg.linear_reduce_scatter(hidden.sign(), down_weights[rank], group, split_sizes)

    graph = Graph(run_step, group)
    for replay in range(5):
        full_x = random_ternary(sum(split_sizes), 1024, seed=replay, device=group.device)
        shard = full_x.split(split_sizes)[rank]
        x.copy_(shard)
        hidden, out = graph.replay()
        assert_equal(hidden, linear_fp64(full_x, up_weights[rank]))
        signs = [linear_fp64(shard, up_weight).sign().bfloat16() for up_weight in up_weights]
        assert_equal(out, sum_rounded_partials(signs, down_weights))


@pytest.mark.ranks(8, modes=("scale",))
def test_simulated_peers_return_what_they_are_sent(group):
    x = random_ternary(1024, 512, seed=0, device=group.device)
    weight = random_ternary(768, 512, seed=1, device=group.device)
    assert_equal(dg.all_gather_linear(x[:128], weight, group), linear_fp64(x[:128], weight).repeat(8, 1))
    assert_equal(dg.linear_reduce_scatter(x, weight, group), linear_fp64(x, weight).view(8, 128, -1).sum(0))
    assert_equal(dg.all_gather(x, group), x.repeat(8, 1))
