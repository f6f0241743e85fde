"""FP16 results are those of one device, although each rank's partial result exceeds FP16's range."""

from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs, random_normal, random_ternary
from distgemm.comm.collectives import all_reduce_partial
from distgemm.comm.transfer import chunk_sizes
from distgemm.comm.transports import peer_launches
from distgemm.fused import column_parallel_backward
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.partials import build_partial_launches, compute_partial, compute_partial_reference
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.runtime.inspection import inspect_launch

from .meta_inputs import H100, make_meta

FP16 = torch.float16
LARGE = 400  # its square, 160000, overflows FP16


def make_operands(group, row_count, column_count, k=64):
    """Return every rank's x and weight. The first rank's outputs are near 160000, the last rank's near -160000."""
    xs = make_rank_inputs(group, row_count, k, dtype=FP16)
    weights = make_rank_inputs(group, column_count, k, seed=1, dtype=FP16)
    for rank, sign in ((0, 1), (-1, -1)):
        xs[rank][:, 0] = LARGE
        weights[rank][:, 0] = sign * LARGE
    return xs, weights


def compute_expected(xs, weights):
    return torch.cat(xs, 1).double() @ torch.cat(weights, 1).double().T


def assert_same_fp16(actual, expected):
    assert actual.dtype is FP16
    assert expected.half().isfinite().all()
    assert_equal(actual, expected)


def check_row_parallel(group, xs, weights, expected):
    x = xs[group.rank]
    weight = weights[group.rank]
    split_sizes = chunk_sizes(len(x), group.size)
    bias = random_ternary(weight.shape[0], seed=2, dtype=FP16, device=group.device)
    scattered = dg.linear_reduce_scatter(x, weight, group, split_sizes, bias=bias)
    assert_same_fp16(scattered, (expected + bias).split(split_sizes)[group.rank])
    assert_same_fp16(dg.linear_all_reduce(x, weight, group, bias=bias), expected + bias)


def check_column_parallel_backward(group, row_count, column_count):
    grads, transposed = make_operands(group, row_count, column_count)
    grad = grads[group.rank]
    weight = transposed[group.rank].T.contiguous()
    x = random_ternary(row_count, column_count, seed=2, dtype=FP16, device=group.device)
    x[64:] = 0  # keeps the weight's gradient within FP16's range
    expected = compute_expected(grads, transposed)
    split_sizes = chunk_sizes(row_count, group.size)
    for shard_sizes in (split_sizes, ()):
        rows = slice(sum(split_sizes[: group.rank]), sum(split_sizes[: group.rank + 1])) if shard_sizes else slice(None)
        grad_x, grad_weight = column_parallel_backward(grad, x[rows], weight, group, shard_sizes)
        assert_same_fp16(grad_x, expected[rows])
        assert_same_fp16(grad_weight, grad.double().T @ x.double())


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
@pytest.mark.parametrize("dtype", [FP16, torch.float32], ids=["fp16", "autocast"])
def test_row_parallel_layer_matches_one_device(group, dtype):
    x = torch.full((1, 4), 200.0, dtype=dtype, device=group.device)
    layer = dg.nn.RowParallelLinear(4, 1, False, input_is_parallel=False, group=group, dtype=dtype)
    layer.load_full(torch.tensor([[200, 200, -200, -199]], dtype=dtype, device=group.device))
    with torch.autocast(group.device.type, FP16, enabled=dtype is not FP16):
        assert_same_fp16(layer(x), torch.tensor([[200.0]]))


@pytest.mark.ranks(3, interpret="both")
@pytest.mark.parametrize("path", ["packets", "bulk", "two_shot", "nccl"])
def test_row_parallel_sums_are_exact_on_each_path(group, path):
    for shape in ((12, 64), (1, 37)):
        xs, weights = make_operands(group, *shape)
        with group.using(path):
            check_row_parallel(group, xs, weights, compute_expected(xs, weights))


@pytest.mark.ranks(2, modes=("cpu",), interpret=True)
def test_nvls_sums_fp32_partials(group):
    """The interpreter emulates NVLS at the first rank's address."""
    xs, weights = make_operands(group, 1, 64)
    workspace = group.peer_transport.workspace
    with (
        mock.patch.object(group, "supports_nvls", True),
        mock.patch.object(workspace, "multicast_base", workspace.peer_bases[0]),
        group.using("switch"),
        mock.patch.object(
            peer_launches, "build_nvls_all_reduce", wraps=peer_launches.build_nvls_all_reduce
        ) as build_nvls,
    ):
        actual = all_reduce_partial(compute_partial(xs[group.rank], weights[group.rank]), group, FP16, "all_reduce")
    build_nvls.assert_called_once()
    assert_same_fp16(actual, compute_expected(xs, weights))


@pytest.mark.ranks(3, interpret=True)
@pytest.mark.parametrize("path", ["bulk", "nccl"])
def test_rank_with_an_empty_shard_sends_fp32_too(group, path):
    xs, weights = make_operands(group, 12, 64)
    xs[1] = xs[1][:, :0]
    weights[1] = weights[1][:, :0]
    with group.using(path):
        check_row_parallel(group, xs, weights, compute_expected(xs, weights))


@pytest.mark.ranks(2, interpret="both")
@pytest.mark.parametrize("path", ["packets", "bulk", "nccl"])
def test_input_gradient_of_a_column_parallel_layer_is_exact(group, path):
    with group.using(path):
        check_column_parallel_backward(group, 12, 64)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_autograd_and_compiled_graphs_use_fp32_partials(group, is_compiled):
    xs, weights = make_operands(group, 4 * group.size, 64)
    expected = compute_expected(xs, weights)

    def run_layers(x, shard, weight):
        return dg.linear_all_reduce(x, weight, group), dg.all_gather_linear(shard, weight.T, group)

    step = torch.compile(run_layers, fullgraph=True, backend="aot_eager") if is_compiled else run_layers
    shard = xs[0].new_zeros(4, 64).requires_grad_()
    reduced, gathered = step(xs[group.rank], shard, weights[group.rank])
    gathered.backward(xs[group.rank])
    assert_same_fp16(reduced, expected)
    assert_same_fp16(shard.grad, expected.chunk(group.size)[group.rank])


@pytest.mark.ranks(2, interpret="both")
@pytest.mark.parametrize(("format", "options"), [("int4", {}), ("fp8", {}), ("int8", {"activations": None})], ids=str)
def test_quantized_weights_give_fp32_partials(group, format, options):
    """The last rank's x is the first rank's negated, so their partial sums cancel exactly."""
    for row_count in (6, 1024) if group.device.type == "cuda" else (6,):
        x = LARGE * random_ternary(row_count, 256, seed=0, dtype=FP16, device=group.device).abs()
        dense_weight = LARGE * random_normal(128, 256, seed=1, dtype=FP16, device=group.device).abs()
        weight = dg.quantize(dense_weight, format, **options)
        assert dg.linear(x, weight).isinf().all()
        xs = [x, *[0 * x] * (group.size - 2), -x]
        bias = x.new_full((128,), 1024)
        for path in ("packets", "bulk"):
            with group.using(path):
                actual = dg.linear_all_reduce(xs[group.rank], weight, group, bias=bias)
            torch.testing.assert_close(
                actual, bias.expand_as(actual), rtol=0, atol=16
            )  # FP32 rounds bias + partial sum


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"), interpret=True)  # thread ranks cannot create groups
def test_rounds_count_fp32_bytes(group):
    """A rank's shard fits a slot of 16 KiB in FP16, but needs two rounds in FP32."""
    xs, weights = make_operands(group, 48 * group.size, 128)
    arena_bytes = get_recv_offset(group.size) + group.size * 2**14
    with dg.Group(group.process_group, path="bulk", arena_bytes=arena_bytes) as small_group:
        check_row_parallel(small_group, xs, weights, compute_expected(xs, weights))
        check_column_parallel_backward(small_group, 48 * group.size, 128)


@pytest.mark.ranks(2, modes=("gpus", "sliced", "shared"))
def test_large_fused_kernels_are_exact(group):
    xs, weights = make_operands(group, 2048 + 72, 2048, k=1024)
    with group.using("bulk"):
        check_row_parallel(group, xs, weights, compute_expected(xs, weights))
        check_column_parallel_backward(group, 2048 + 72, 2048)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_torch_fallback_returns_fp32(group):
    x = torch.full((8, 16), LARGE, dtype=FP16, device=group.device)
    weight = torch.full((24, 16), LARGE, dtype=FP16, device=group.device)
    with torch.autocast(group.device.type, FP16):
        partial = compute_partial_reference(x, weight, x.new_ones(24))
    assert partial.dtype is torch.float32
    assert partial.eq(16 * LARGE**2 + 1).all()


def test_packed_weight_avoids_the_tile_that_spills_with_fp32_stores():
    weight = dg.quantize(make_meta(8192, 3584, dtype=FP16), "int4")
    x = make_meta(4096, 3584, dtype=FP16)
    _, launches = build_partial_launches(H100, x, weight, None, GemmOptions(allow_clusters=False))
    assert inspect_launch(launches[0], 90).spills == 0
