"""The results and gradients of `dg.moe`, on one device and with expert parallelism."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.comm.transfer import chunk_sizes
from distgemm.experts import local_forward
from distgemm.experts.local_forward import ExpertWeights, build_experts_forward, experts_reference
from distgemm.experts.peer_dispatcher import LOW_LATENCY_MAX_TOKENS
from distgemm.gemm.builder import GemmOptions, make_problem
from distgemm.gemm.heuristics.tiles import get_tile_configs
from distgemm.gemm.permute import SortLayout
from distgemm.int_math import cdiv
from distgemm.kernels.comm.signal_pad import get_recv_offset
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import get_target
from distgemm.spawn.cuda_graph import Graph
from distgemm.testing import RankError, run_ranks

from ..marks import on_device, on_gpu

OVERLAPPED_MAX_TOKENS = LOW_LATENCY_MAX_TOKENS + 1  # the smallest capacity outside low-latency mode

# The names of the inputs that require a gradient.
ALL_TRAINED = ("x", "gate_up", "down", "topk_weights")
FROZEN_EXPERTS = ("x", "topk_weights")
EXPERT_PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")  # sharded by expert; all other inputs by token


class MoeCase(NamedTuple):
    """The inputs of `dg.moe`. With small integers, each rounding step has exactly one correct result."""

    x: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    def get_tensors(self):
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def clone(self):
        return MoeCase(**{name: tensor.clone() for name, tensor in self.get_tensors().items()})

    def get_shard(self, group, token_counts):
        """Return this rank's tokens and experts."""
        tensors = self.get_tensors()
        return MoeCase(**{name: get_local_shard(group, name, tensor, token_counts) for name, tensor in tensors.items()})

    def get_first_tokens(self, count):
        return self._replace(x=self.x[:count], topk_ids=self.topk_ids[:count], topk_weights=self.topk_weights[:count])

    def compute_expected(self, world_size, round_operand=lambda rows: rows.double()):
        """Compute ReGLU experts without biases in FP64, rounding wherever the kernels store a value."""
        dtype = self.x.dtype
        experts_per_rank = cdiv(len(self.down), world_size)
        rank_sums = self.x.new_zeros(world_size, *self.x.shape, dtype=torch.float64)
        for expert_id, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            token_ids, k_indices = torch.where(self.topk_ids == expert_id)
            gate, up = (round_operand(self.x[token_ids]) @ gate_up.double().T).chunk(2, 1)
            intermediate = (gate.relu() * up).to(dtype)
            rows = (round_operand(intermediate) @ down.double().T).to(dtype)
            weighted_rows = rows.double() * self.topk_weights[token_ids, k_indices, None]
            rank_sums[expert_id // experts_per_rank].index_add_(0, token_ids, weighted_rows)
        return rank_sums.to(dtype).double().sum(0)


def make_case(
    group,
    num_tokens,
    num_experts,
    top_k,
    hidden_size=64,
    intermediate_size=32,
    seed=0,
    make_tensor=random_ternary,
    dtype=torch.bfloat16,
):
    """Return all ranks' tokens and experts. `seed` changes the tokens and their routing, but not the experts."""
    device = group.device
    logits = random_normal(num_tokens, num_experts, seed=seed, dtype=torch.float32, device=device)
    return MoeCase(
        x=make_tensor(num_tokens, hidden_size, seed=seed, dtype=dtype, device=device),
        gate_up=make_tensor(num_experts, 2 * intermediate_size, hidden_size, seed=1, dtype=dtype, device=device),
        down=make_tensor(num_experts, hidden_size, intermediate_size, seed=2, dtype=dtype, device=device),
        topk_ids=logits.topk(top_k).indices,
        topk_weights=2.0 ** random_ternary(num_tokens, top_k, seed=seed, dtype=torch.float32, device=device),
    )


def get_local_shard(group, name, tensor, token_counts):
    split_sizes = chunk_sizes(len(tensor), group.size) if name in EXPERT_PARAMETERS else token_counts
    return tensor.split(list(split_sizes))[group.rank]


def run_moe(case, group=None, activation="reglu", **options):
    return dg.moe(
        case.x,
        case.gate_up,
        case.down,
        case.topk_ids,
        case.topk_weights,
        group,
        gate_up_bias=case.gate_up_bias,
        down_bias=case.down_bias,
        activation=activation,
        **options,
    )


def require_gradients(case, names):
    """Mark the named tensors of `case` in place, and return them."""
    tensors = case.get_tensors()
    return [tensors[name].requires_grad_() for name in names]


def assert_output_is_exact(group, case, token_counts, **options):
    actual = run_moe(case.get_shard(group, token_counts), group, num_experts=len(case.down), **options)
    assert_equal(actual, case.compute_expected(group.size).split(list(token_counts))[group.rank])


def assert_gradients_match_one_device(group, case, token_counts, trained=ALL_TRAINED, has_biases=False):
    """Compare the output and gradients. FP32 holds these sums exactly; in BF16, each rank rounds its partial sum."""
    tensor_options = {"dtype": case.x.dtype, "device": group.device}
    if has_biases:
        case = case._replace(
            gate_up_bias=random_ternary(*case.gate_up.shape[:2], seed=7, **tensor_options),
            down_bias=random_ternary(*case.down.shape[:2], seed=7, **tensor_options),
        )
        trained = (*trained, "gate_up_bias", "down_bias")
    grad_output = random_ternary(*case.x.shape, seed=8, **tensor_options)

    def compute_results(case, grad_output, **options):
        case = case.clone()
        inputs = require_gradients(case, trained)
        out = run_moe(case, **options)
        return [out, *torch.autograd.grad(out, inputs, grad_output)]

    local_case = case.get_shard(group, token_counts)
    local_grad_output = get_local_shard(group, "grad_output", grad_output, token_counts)
    local_results = compute_results(local_case, local_grad_output, group=group, num_experts=len(case.down))
    full_results = compute_results(case, grad_output)
    tolerance = 0.01 if case.x.itemsize == 2 else 0
    for name, actual, full_result in zip(("output", *trained), local_results, full_results, strict=True):
        expected = get_local_shard(group, name, full_result, token_counts).float()
        assert (actual - expected).norm() <= tolerance * expected.norm(), name


@on_device
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 8, 2), torch.bfloat16),
        ((150, 3, 2, 136, 72), torch.float16),
        ((40, 12, 10, 37, 5), torch.bfloat16),
        ((20, 4, 3), torch.float32),
        ((0, 4, 2), torch.bfloat16),
    ],
)
def test_one_device_is_exact(group, shape, dtype):
    assert_output_is_exact(group, make_case(group, *shape, dtype=dtype), shape[:1])


@pytest.mark.ranks(2, 4, interpret="both")
@pytest.mark.parametrize("path", ["peer", "nccl"])
@pytest.mark.parametrize("token_counts", [(0, 5, 0, 3), (0, 0, 0, 0)], ids=["some", "none"])
def test_ranks_may_have_uneven_or_no_tokens_and_experts(group, path, token_counts):
    token_counts = (token_counts * group.size)[: group.size]
    with group.using(path):  # on 4 ranks the last has no expert
        assert_output_is_exact(group, make_case(group, sum(token_counts), 5, 3), token_counts, max_tokens=6)


@pytest.mark.ranks(4, interpret="both")
@pytest.mark.parametrize("path", ["peer", "nccl"])
@pytest.mark.parametrize("token_counts", [(0, 5, 0, 3), (0, 0, 0, 0)], ids=["some", "none"])
def test_gradients_are_exact_with_uneven_or_no_tokens_and_experts(group, path, token_counts):
    token_counts = (token_counts * group.size)[: group.size]
    case = make_case(group, sum(token_counts), 5, 3, dtype=torch.float32)
    case.topk_ids[::3, 1] = -1
    with group.using(path):
        assert_gradients_match_one_device(group, case, token_counts, has_biases=True)


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize(
    "trained", [FROZEN_EXPERTS, ("gate_up",), ("down",)], ids=["frozen experts", "gate_up", "down"]
)
def test_a_subset_of_the_gradients_matches_one_device(group, trained):
    token_counts = [70, *[3] * (group.size - 1)]
    assert_gradients_match_one_device(group, make_case(group, sum(token_counts), 4, 2), token_counts, trained)


@pytest.mark.ranks(2, 8, modes=("gpus", "sliced"))
@pytest.mark.parametrize("trained", [ALL_TRAINED, FROZEN_EXPERTS], ids=["all", "frozen experts"])
@pytest.mark.parametrize("shape", [(14, 4, 512, 256), (8, 4, 256, 2048)], ids=["gathered", "permuted"])
def test_gradients_over_many_tiles_match_one_device(group, shape, trained):
    token_counts = [900, 450, 900, 0, 900, 1, 900, 900][: group.size]
    case = make_case(group, sum(token_counts), *shape)
    assert_output_is_exact(group, case, token_counts, max_tokens=900)
    assert_gradients_match_one_device(group, case, token_counts, trained)


@pytest.mark.ranks(2, modes=("cpu",), interpret=True)
def test_dispatch_that_permutes_on_arrival_is_exact(group):
    token_counts = [90, *[41] * (group.size - 1)]
    case = make_case(group, sum(token_counts), 4, 2)
    with mock.patch.multiple(local_forward, PERMUTE_MIN_FC1_COLUMNS=0, PERMUTE_MIN_ROWS_PER_EXPERT=0):
        assert_output_is_exact(group, case, token_counts, max_tokens=OVERLAPPED_MAX_TOKENS)


@pytest.mark.ranks(3, interpret=True)
@pytest.mark.parametrize(("token_counts", "path"), [((90, 0, 41), "peer"), ((2, 1, 0), "peer"), ((90, 0, 41), "nccl")])
def test_large_capacity_is_exact_for_many_or_few_tokens(group, token_counts, path):
    case = make_case(group, sum(token_counts), 4, 2)
    with group.using(path):
        assert_output_is_exact(group, case, token_counts, max_tokens=OVERLAPPED_MAX_TOKENS)


@pytest.mark.ranks(1, 2, interpret="both")
def test_negative_ids_are_skipped_and_out_of_range_ids_give_nan(group):
    """All tokens select expert 0 twice, so it is also the only expert with a gradient."""
    token_counts = [9] * group.size
    case = make_case(group, sum(token_counts), max(2 * group.size, 4), 3)
    case.topk_ids[:] = torch.tensor([0, -1, 0])
    case.topk_ids[::3] = -1
    assert_output_is_exact(group, case, token_counts, max_tokens=9)

    # Tokens 1 and 2 get an id beyond the last expert, but that of token 1 has weight 0.
    shard = case.get_shard(group, token_counts)
    shard.topk_ids[1:3, 1] = len(case.down)
    shard.topk_weights[1, 1] = 0
    for is_training in (False, True):
        out = run_moe(shard._replace(down=shard.down.detach().requires_grad_(is_training)), group, max_tokens=9)
        assert out.isnan().all(1).tolist() == [token == 2 for token in range(9)]

    shard.topk_ids[2, 1] = -1
    shard = shard._replace(gate_up=shard.gate_up.detach(), down=shard.down.detach())
    parameters = require_gradients(shard, ("gate_up", "down"))
    for grad in torch.autograd.grad(run_moe(shard, group).sum(), parameters):
        assert grad.flatten(1).any(1).tolist() == [group.rank == 0] + [False] * (len(grad) - 1)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"), interpret=True)  # thread ranks cannot create groups
def test_more_tokens_than_the_workspace_holds_go_in_rounds(group):
    case = make_case(group, 14, 2, 1, hidden_size=1024)
    with dg.Group(group.process_group, arena_bytes=get_recv_offset(2) + 2**15) as small_group:
        assert_output_is_exact(small_group, case, (13, 1), max_tokens=13)
        assert_gradients_match_one_device(small_group, case, (13, 1))


@pytest.mark.ranks(2, interpret="both")
def test_exceeding_max_tokens_is_exact_if_the_host_reads_counts(group):
    with group.using("nccl"):
        assert_output_is_exact(group, make_case(group, 7, 2, 1), (5, 2), max_tokens=4)


@pytest.mark.parametrize("mode", ["cpu", "shared"])
def test_exceeding_max_tokens_raises_on_every_rank(mode):
    def exceed_max_tokens(group):
        shard = make_case(group, 7, 2, 1).get_shard(group, (5, 2))
        # Compile first: a rank that is still compiling when the other fails is killed before it reports its error.
        for max_tokens in (4, 5):
            run_moe(shard.get_first_tokens(2), group, max_tokens=max_tokens)
        try:
            run_moe(shard, group, max_tokens=4)
            group.synchronize()
        finally:
            torch.distributed.all_reduce(torch.zeros(1))  # otherwise the first rank to fail would end the other

    with pytest.raises(RankError) as raised:
        run_ranks(exceed_max_tokens, 2, mode=mode, interpret=mode == "cpu")
    assert str(raised.value).count("pass all ranks the same max_tokens") >= 2
    assert "moe(max_tokens=5)" in str(raised.value)


@pytest.mark.ranks(1, 2, interpret=True)
@pytest.mark.parametrize(
    ("scaling", "path", "max_tokens"),
    [("row", "peer", 40), ("block", "peer", OVERLAPPED_MAX_TOKENS), ("row", "nccl", 40)],
)
def test_fp8_experts_match_their_dequantized_operands(group, scaling, path, max_tokens):
    token_counts = [40] + [0] * (group.size - 1)
    case = make_case(group, sum(token_counts), max(group.size, 2), 2, 256, 128, make_tensor=random_normal)
    gate_up = dg.quantize(case.gate_up / 16, "fp8", scaling=scaling)
    down = dg.quantize(case.down / 16, "fp8", scaling=scaling)
    local_experts = slice(group.rank, group.rank + len(case.down) // group.size)
    shard = case.get_shard(group, token_counts)._replace(gate_up=gate_up[local_experts], down=down[local_experts])
    with group.using(path):
        actual = run_moe(shard, group, max_tokens=max_tokens)

    def round_to_fp8(rows):
        return dg.quantize(rows, "fp8", scaling="row" if scaling == "row" else "group").dequantize(torch.float64)

    dequantized = case._replace(gate_up=gate_up.dequantize(torch.float64), down=down.dequantize(torch.float64))
    expected = dequantized.compute_expected(group.size, round_to_fp8).split(token_counts)[group.rank]
    assert (actual - expected).norm() <= 0.01 * expected.norm()  # quantizing the rows costs five times as much


@on_device
@pytest.mark.parametrize("activation", ["reglu", "geglu", "geglu_tanh"])
@pytest.mark.parametrize("trained", [ALL_TRAINED, FROZEN_EXPERTS], ids=["all", "frozen experts"])
def test_gradients_are_as_accurate_as_the_reference(group, activation, trained):
    case = make_case(group, 24, 3, 2, make_tensor=lambda *shape, **options: random_normal(*shape, **options) / 4)

    def run_reference(case):
        experts = ExpertWeights(case.gate_up, case.down, activation=activation)
        return experts_reference(case.x, case.topk_ids, case.topk_weights, experts)

    def compute_results(run, device, dtype):
        tensors = {
            name: tensor.to(device, dtype if tensor.dtype == case.x.dtype else None, copy=True)
            for name, tensor in case.get_tensors().items()
        }
        converted = MoeCase(**tensors)
        inputs = require_gradients(converted, trained)
        out = run(converted)
        return out, *torch.autograd.grad(out, inputs, random_normal(*out.shape, seed=9).to(out))

    actual_results = compute_results(lambda case: run_moe(case, activation=activation), group.device, torch.bfloat16)
    reference_results = compute_results(run_reference, "cpu", torch.bfloat16)
    exact_results = compute_results(run_reference, "cpu", torch.float64)
    for actual, reference, exact in zip(actual_results, reference_results, exact_results, strict=True):
        assert_error_within_reference(actual, reference, exact)


@pytest.mark.ranks(1, 2, interpret=True)
def test_saved_activations_scale_with_the_received_rows(group):
    def count_saved_bytes(case):
        byte_counts = []

        def record_size(tensor):
            if tensor.dim() < 3:  # not an expert weight
                byte_counts.append(tensor.nbytes)

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda packed: packed):
            run_moe(case._replace(gate_up=case.gate_up.detach().requires_grad_()), group)
        return sum(byte_counts)

    case = make_case(group, 128 * group.size, 3 * group.size, 3, hidden_size=256).get_shard(group, [128] * group.size)
    eager_torch_bytes = case.topk_ids.numel() * (2 * 256 + 4 * 32) * 2
    assert 0 < count_saved_bytes(case) <= eager_torch_bytes / 2
    if group.size > 1:  # if all tokens go to rank 0, the other ranks save little but their local tokens
        saved_bytes = count_saved_bytes(case._replace(topk_ids=case.topk_ids % 3))
        assert (saved_bytes < 1.5 * case.x.nbytes) == (group.rank > 0)


@on_gpu
@pytest.mark.parametrize("shape", [(3300, 4, 2, 128, 2048), (2000, 24, 4, 256, 128)], ids=["permuted", "tile counter"])
def test_both_passes_match_the_reference_over_many_tiles(group, shape):
    case = make_case(group, *shape)
    assert_output_is_exact(group, case, shape[:1])
    inputs = require_gradients(case, ALL_TRAINED)
    grad_output = random_normal(*case.x.shape, seed=9).to(case.x)
    fp32_experts = ExpertWeights(case.gate_up.float(), case.down.float(), activation="reglu")
    reference_out = experts_reference(case.x.float(), case.topk_ids, case.topk_weights, fp32_experts)
    expected_grads = torch.autograd.grad(reference_out, inputs, grad_output.float())
    actual_grads = torch.autograd.grad(run_moe(case), inputs, grad_output)
    for actual, expected in zip(actual_grads, expected_grads, strict=True):
        assert (actual.float() - expected).norm() < 0.01 * expected.float().norm()


@on_gpu
@pytest.mark.parametrize("block_m", [16, 32, 64, 128])
def test_every_tile_configuration_is_exact(group, block_m):
    case = make_case(group, 700, 5, 2, 320, 192)
    target = get_target(group.device.index)
    layout = SortLayout(num_tokens=700, top_k=2, num_experts=5, row_alignment=block_m, max_local_entries=1400)
    options = GemmOptions("reglu")
    problem = make_problem(target, case.x, case.gate_up, options, True)
    configs = [config for config in get_tile_configs(problem, target) if config.block_m == block_m]
    assert configs
    for config in configs:
        actual, _, _ = run_builder(
            build_experts_forward,
            group.device,
            case.x,
            case.topk_ids,
            case.topk_weights,
            layout,
            options._replace(config=config),
            case.x.dtype,
            *ExpertWeights(case.gate_up, case.down).to_builder_args(),
        )
        assert_equal(actual, case.compute_expected(1))


@on_gpu
def test_batch_invariant_token_does_not_depend_on_the_other_tokens(group):
    case = make_case(group, 300, 8, 2, 512, 256, make_tensor=random_normal)
    dg.set_batch_invariant(True)
    try:
        assert run_moe(case)[:3].equal(run_moe(case.get_first_tokens(3)))
    finally:
        dg.set_batch_invariant(False)


@on_gpu
def test_first_call_can_run_under_graph_capture(group):
    case = make_case(group, 23, 7, 3, 192, 64)
    assert_equal(Graph(lambda: run_moe(case), group).replay(), case.compute_expected(1))


@pytest.mark.ranks(1, 2, 8, modes=("gpus", "sliced"))
@pytest.mark.parametrize("max_tokens", [1, 40, 700])
def test_graph_replays_are_exact_with_delayed_ranks_and_new_routing(group, max_tokens):
    token_counts = [max_tokens, max_tokens // 2, max_tokens, 0, max_tokens, 1, max_tokens, max_tokens][: group.size]
    cases = [make_case(group, sum(token_counts), 14, 4, 512, 256, seed=seed) for seed in range(3, 7)]
    cases[1].topk_ids.clamp_(max=2)
    static_inputs = cases[0].get_shard(group, token_counts).clone()
    torch.cuda._sleep(1)  # loads the kernel before the capture

    def run_step():
        torch.cuda._sleep(300_000 * (group.rank % 3))
        return [run_moe(static_inputs, group, num_experts=14, max_tokens=max_tokens) for _ in range(2)]

    run_step()
    graph = Graph(run_step, group)
    for case in cases:
        new_inputs = case.get_shard(group, token_counts).get_tensors()
        for name, static_input in static_inputs.get_tensors().items():
            static_input.copy_(new_inputs[name])
        for actual in graph.replay():
            assert_equal(actual, case.compute_expected(group.size).split(token_counts)[group.rank])


@pytest.mark.ranks(8, modes=("scale",))
def test_simulated_peers_act_as_ranks_with_the_same_experts(group):
    case = make_case(group, 300, 16, 4, 512, 256)
    case = case._replace(gate_up=case.gate_up[:2].repeat(8, 1, 1), down=case.down[:2].repeat(8, 1, 1))
    for _ in range(2):
        assert_output_is_exact(group, case, [300] + [0] * 7, max_tokens=300)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"down": torch.ones(2, 4, 8)}, r"down must be \[2, 8, 4\]"),
        ({"gate_up": torch.ones(8, 8)}, r"gate_up must be \[experts, out, 8\]"),
        ({"gate_up": torch.ones(2, 8, 8).double()}, "convert one of them"),
        ({"expert_ids": torch.zeros(3, 1)}, "must be int32 or int64"),
        ({"expert_weights": torch.ones(3, 2)}, "must both be"),
        ({"activation": "relu"}, "a gated activation"),
        ({"num_experts": 3}, "rank 0 has 2"),
        ({"down_bias": torch.ones(8)}, r"bias of down must be \[2, 8\]"),
        ({"max_tokens": 0}, "max_tokens must be"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    valid_arguments = {
        "gate_up": torch.ones(2, 8, 8),
        "down": torch.ones(2, 8, 4),
        "expert_ids": torch.zeros(3, 1).long(),
        "expert_weights": torch.ones(3, 1),
    }
    with pytest.raises(ValueError, match=message):
        dg.moe(torch.ones(3, 8), **(valid_arguments | overrides))
