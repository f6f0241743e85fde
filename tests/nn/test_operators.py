"""The functions and layers compile without graph breaks, and their custom operators are well formed."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.comm import collectives
from distgemm.nn.input_checks import check_equal_inputs
from distgemm.nn.parameters import to_local

# `distgemm.models` defines these with `torch.library.custom_op`, and only a sharded model calls them.
MODEL_OPERATORS = {"distgemm::draw_shard_mask", "distgemm::shard_attention", "distgemm::shard_attention_backward"}


class OperatorRecorder(TorchDispatchMode):
    """This mode records the arguments of the first call to each operator in `torch.ops.distgemm`."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "distgemm":
            self.calls.setdefault(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args))
        return op(*args, **kwargs or {})

    def compile_graph(self, graph, example_inputs):
        """Act as a backend of `torch.compile` that runs the graph under this mode."""

        def run_graph(*args):
            with self:
                return graph(*args)

        return run_graph


def call_every_function(group, quantized_weight, x, weight, bias, gate_up, down, router):
    sizes = [4, 2]
    offsets = torch.tensor([1, 4], device=x.device)
    check_equal_inputs("call_every_function", {"offsets": offsets}, group)
    local_x = dg.reduce_scatter(dg.all_reduce(x, group) * dg.broadcast(x, group, 1), group, sizes=sizes)
    intermediate = dg.all_gather_linear(local_x, weight, group, sizes, bias=bias, activation="swiglu")
    y = dg.all_gather(dg.linear_reduce_scatter(intermediate, down[0], group, sizes), group, sizes=sizes)
    y = dg.all_to_all(y + dg.linear_all_reduce(dg.linear(x, weight, bias, "geglu"), down[1], group), group)
    y = dg.all_reduce_rms_norm(y, x, bias, group)[0]
    y = dg.linear(y, quantized_weight)
    expert_ids, expert_weights, _ = dg.route(y, router, 2)
    y = dg.moe(y, gate_up, down, expert_ids, expert_weights, group) + dg.grouped_linear(y, gate_up, offsets)
    if group.rank == 0:
        dg.send(x.detach(), group, 1)
    else:
        y = y + dg.recv(torch.empty_like(x), group, 0)
    return dg.matmul(y, gate_up)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_every_function_compiles_to_one_graph_and_its_operators_pass_opcheck(group):
    shapes = [(6, 16), (16, 16), (16,), (2, 16, 16), (2, 16, 8), (4, 16)]
    inputs = []
    for index, shape in enumerate(shapes):
        values = random_normal(*shape, seed=10 * index + group.rank, dtype=torch.float32, device=group.device)
        inputs.append(values.div(3).requires_grad_())
    quantized_weight = dg.quantize(inputs[1].detach(), "int4")
    expected = call_every_function(group, quantized_weight, *inputs)
    recorder = OperatorRecorder()
    compiled = torch.compile(call_every_function, fullgraph=True, backend=recorder.compile_graph)
    actual = compiled(group, quantized_weight, *inputs)
    with recorder:
        actual_grads = torch.autograd.grad(actual.square().sum(), inputs)
    expected_grads = torch.autograd.grad(expected.square().sum(), inputs)
    torch.testing.assert_close([actual, *actual_grads], [expected, *expected_grads], rtol=1e-4, atol=1e-4)

    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("distgemm::")}
    assert {op.name() for op in recorder.calls} == registered - MODEL_OPERATORS
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("activation", "is_batch_invariant", "uses_custom_op"),
    [(None, False, False), (None, True, True), ("swiglu", False, True)],
)
def test_a_compiled_gemm_with_nothing_to_fuse_runs_in_torch(activation, is_batch_invariant, uses_custom_op):
    x = random_normal(2, 3, 8, seed=0)
    weight = random_normal(4, 8, seed=1)
    recorder = OperatorRecorder()
    compiled = torch.compile(dg.linear, fullgraph=True, backend=recorder.compile_graph)
    compiled(x, weight)  # batch-invariant mode must not reuse this graph
    dg.set_batch_invariant(is_batch_invariant)
    try:
        assert compiled(x, weight, activation=activation).equal(dg.linear(x, weight, activation=activation))
    finally:
        dg.set_batch_invariant(False)
    assert bool(recorder.calls) == uses_custom_op


@pytest.mark.ranks(2, modes=("gpus", "shared"))
@pytest.mark.parametrize("token_count", [4, 2048])
@torch.no_grad()
def test_reduce_overhead_mode_replays_a_quantized_layer_from_a_cuda_graph(group, token_count):
    torch.manual_seed(0)
    mlp = dg.nn.ParallelMLP(512, 1024, group=group, sequence_parallel=True, dtype=torch.bfloat16).quantize("int4")
    compiled = torch.compile(mlp, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for step in range(5):
        x = random_normal(token_count, 512, seed=2 * step + group.rank, device=group.device)
        assert compiled(x).equal(mlp(x))
    with mock.patch.object(group.peer_transport, "run", side_effect=AssertionError("the graph was not replayed")):
        compiled(x)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_every_layer_compiles_to_one_graph_with_its_gradients(group):
    torch.manual_seed(0)
    options = {"group": group, "sequence_parallel": True}
    ids = torch.arange(6, device=group.device).view(2, 3)
    embedding = dg.nn.VocabParallelEmbedding(7, 16, **options)
    norm = dg.nn.LayerNorm(16, **options)
    qkv = dg.nn.QKVParallelLinear(16, 4, 3, 1, **options)
    projection = dg.nn.HeadParallelLinear(16, 4, 3, **options)
    mlp = dg.nn.use_fp8(dg.nn.ParallelMLP(16, 21, activation="relu", **options))
    moe = dg.nn.ParallelMoE(16, 8, 4, 2, group=group, shared_size=8, bias=True)
    head = dg.nn.ParallelLMHead(16, 7, **options)
    layers = (embedding, norm, qkv, projection, mlp, moe, head)
    parameters = [parameter for layer in layers for parameter in layer.parameters()]

    def compute_loss():
        q, k, v = qkv.split(qkv(norm(embedding(ids))))
        x = mlp(projection((q * k * v).flatten(2)))
        return dg.nn.vocab_parallel_cross_entropy(head(x + moe(x)), ids, group, label_smoothing=0.1)

    def compute_local_grads(loss):
        return [to_local(grad) for grad in torch.autograd.grad(loss, parameters)]

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    actual = compute_local_grads(compiled())
    expected = compute_local_grads(compute_loss())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_inductor_keeps_collectives_in_order(group):
    """To save memory, Inductor would run the small all-reduce first, and a rank with other shapes might not."""

    def run_two_all_reduces(large, small, weight):
        return dg.all_reduce(large, group), dg.linear(dg.all_reduce(small, group), weight)

    with mock.patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as all_reduce_spy:
        compiled = torch.compile(run_two_all_reduces, fullgraph=True, options={"fx_graph_cache": False})
        compiled(*(torch.ones(row_count, 4, device=group.device) for row_count in (1000, 2, 1)))
    assert [len(call.args[0]) for call in all_reduce_spy.call_args_list] == [1000, 2]
