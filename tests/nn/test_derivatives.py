"""Second derivatives, complex gradients, tangents and torch.func transforms match torch, or are rejected."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.nn.parameters import get_local_shard, to_local

MODES = ("gpus", "shared", "cpu")
one_rank = pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret="both")
assert_close = partial(torch.testing.assert_close, rtol=2e-3, atol=2e-3)


def make_leaves(*shapes, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator, dtype=dtype) / 2).to(device).requires_grad_() for shape in shapes]


def compute_penalty_gradients(loss, inputs):
    """Differentiate the loss plus the squared norms of its gradients."""
    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
    penalty = sum(to_local(gradient).abs().square().sum() for gradient in gradients)
    return [*gradients, *torch.autograd.grad(loss + penalty, inputs)]


def apply_swiglu(values):
    gate, up = values.chunk(2, -1)
    return F.silu(gate) * up


def get_local_operations(device):
    """Return the distgemm function, its reference in torch and the input shapes, by operation name."""
    offsets = torch.tensor([1, 3], device=device)
    return {
        "linear": (dg.linear, F.linear, [(3, 8), (4, 8), (4,)]),
        "matmul": (dg.matmul, torch.matmul, [(2, 3, 8), (2, 8, 4)]),
        "swiglu": (
            partial(dg.linear, activation="swiglu"),
            lambda *inputs: apply_swiglu(F.linear(*inputs)),
            [(3, 8), (4, 8), (4,)],
        ),
        "grouped_linear": (
            lambda x, weights: dg.grouped_linear(x, weights, offsets),
            lambda x, weights: torch.cat([x[:1] @ weights[0].T, x[1:] @ weights[1].T]),
            [(3, 8), (2, 4, 8)],
        ),
        "route": (
            lambda x, weight, bias: dg.route(x, weight, 2, bias=bias).weights[:, 0],
            lambda *inputs: F.linear(*inputs).topk(2).values.softmax(-1)[:, 0],
            [(3, 8), (4, 8), (4,)],
        ),
    }


@one_rank
@pytest.mark.parametrize("name", get_local_operations("cpu"))
def test_a_gradient_penalty_matches_torch(group, name):
    function, reference, shapes = get_local_operations(group.device)[name]
    inputs = make_leaves(*shapes, device=group.device)
    for compute_loss in (torch.sum, lambda output: output.square().sum()):  # the first has a constant gradient
        actual = compute_penalty_gradients(compute_loss(function(*inputs)), inputs)
        expected = compute_penalty_gradients(compute_loss(reference(*inputs)), inputs)
        assert_close(actual, expected)


@one_rank
@pytest.mark.parametrize("name", ["linear", "matmul", "grouped_linear"])
def test_complex_gradients_match_torch(group, name):
    function, reference, shapes = get_local_operations(group.device)[name]
    inputs = make_leaves(*shapes, device=group.device, dtype=torch.complex64)

    def compute_loss(operation):
        return operation(inputs[0].conj(), *inputs[1:]).conj().sin().imag.mean()

    actual_loss = compute_loss(function)
    expected_loss = compute_loss(reference)
    actual_grads = torch.autograd.grad(actual_loss, inputs, retain_graph=True)
    expected_grads = torch.autograd.grad(expected_loss, inputs, retain_graph=True)
    assert_close(actual_grads, expected_grads)
    assert_close(compute_penalty_gradients(actual_loss, inputs), compute_penalty_gradients(expected_loss, inputs))


@pytest.mark.ranks(2, modes=MODES, interpret="both")
def test_complex_gradients_across_ranks_are_correct_or_rejected(group):
    x, weight = make_leaves((4, 8), (3, 8), device=group.device, dtype=torch.complex64)
    local_x = get_local_shard(x.detach(), {group: 0})
    actual_grad = torch.autograd.grad(dg.all_gather_linear(local_x, weight, group).imag.sum(), weight)
    expected_grad = torch.autograd.grad(F.linear(x, weight).imag.sum(), weight)
    assert_close(actual_grad, expected_grad)
    output = dg.all_gather_linear(local_x.requires_grad_(), weight, group)
    with pytest.raises(ValueError, match=r"cannot reduce torch\.complex64"):
        output.imag.sum().backward()
    for reducing_operation in (dg.linear_reduce_scatter, dg.linear_all_reduce):
        with pytest.raises(ValueError, match=r"cannot reduce torch\.complex64"):
            reducing_operation(x, weight, group)


@pytest.mark.ranks(2, modes=MODES)
def test_a_gradient_penalty_passes_through_collectives(group):
    x, weight, norm_weight = make_leaves((2, 4, 8), (2, 8, 8), (2, 8), device=group.device)
    inputs = [tensor.detach().requires_grad_() for tensor in (x / 2, weight / 2, norm_weight)]
    local_inputs = [tensor[group.rank].detach().requires_grad_() for tensor in inputs]
    x, weight, norm_weight = inputs
    local_x, local_weight, local_norm_weight = local_inputs
    rows = dg.all_to_all(local_x.sin(), group) + dg.broadcast(local_x, group, 1)
    rows = dg.all_gather(dg.reduce_scatter(rows, group).sin(), group)
    rows = dg.linear_all_reduce(rows, local_weight, group) * dg.all_reduce(local_x, group)
    loss = dg.all_reduce_rms_norm(rows, local_x, local_norm_weight, group)[0].sin().mean()

    rows = x.sin().unflatten(1, (2, 2)).transpose(0, 1).flatten(1, 2) + x[1]
    rows = (rows.sum(0).sin() @ weight.mT).sum(0) * x.sum(0)
    expected_loss = (F.rms_norm(2 * rows + x, (8,), eps=1e-6) * norm_weight[:, None]).sin().mean((1, 2)).sum()
    expected = [grad[group.rank] for grad in compute_penalty_gradients(expected_loss, inputs)]
    assert_close(compute_penalty_gradients(loss, local_inputs), expected)


@pytest.mark.ranks(2, modes=MODES, interpret="both")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_gradient_penalty_on_layers_matches_one_device(group, sequence_parallel):
    inputs = make_leaves((4, 8), (12, 8), (12,), (8, 6), (8,), (6, 8), device=group.device)
    x, gate_up, gate_up_bias, down, down_bias, head_weight = inputs
    target = torch.tensor([0, 5, 2, 3], device=group.device)
    intermediate = apply_swiglu(F.linear(F.rms_norm(x, (8,), eps=1e-6), gate_up, gate_up_bias))
    logits = F.linear(F.linear(intermediate, down, down_bias), head_weight)
    expected = compute_penalty_gradients(F.cross_entropy(logits, target), inputs)[len(inputs) :]

    options = {"group": group, "sequence_parallel": sequence_parallel}
    norm = dg.nn.RMSNorm(8, **options)
    mlp = dg.nn.ParallelMLP(8, 6, bias=True, **options)
    head = dg.nn.ParallelLMHead(8, 6, **options)
    mlp.up.load_full(gate_up, gate_up_bias)
    mlp.down.load_full(down, down_bias)
    head.load_full(head_weight)
    token_shards = {group: 0 if sequence_parallel else None}
    local_x = get_local_shard(x.detach(), token_shards).requires_grad_()
    loss = dg.nn.vocab_parallel_cross_entropy(head(mlp(norm(local_x))), target, group)
    actual = compute_penalty_gradients(loss, [local_x, *mlp.parameters(), head.weight])[len(inputs) :]
    assert_close(actual[0], get_local_shard(expected[0], token_shards))
    assert_close([grad.full_tensor().flatten() for grad in actual[1:]], [grad.flatten() for grad in expected[1:]])


@pytest.mark.ranks(1, modes=("gpus", "cpu"))
@pytest.mark.parametrize("format", ["int4", "fp8 training"])
def test_a_gradient_penalty_passes_through_quantized_formats(group, format):
    x, weight = make_leaves((4, 32), (16, 32), device=group.device)
    layer = dg.nn.ColumnParallelLinear(32, 16, bias=False, group=group)
    if format == "int4":
        quantized = dg.quantize(weight.detach(), format, group_size=32)
        layer.load_full(quantized)
        weight = quantized.dequantize()
    else:
        dg.nn.use_fp8(layer).load_full(weight)
    actual = compute_penalty_gradients(layer(x).square().sum(), [x])[1]
    expected = compute_penalty_gradients((x @ weight.T).square().sum(), [x])[1]
    tolerance = 1e-3 if format == "int4" else 0.15
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.ranks(2, modes=MODES, interpret="both")
def test_moe_rejects_a_second_derivative_and_its_group_stays_usable(group):
    layer = dg.nn.ParallelMoE(8, 8, 2, 1, group=group)
    (x,) = make_leaves((2, 8), device=group.device)
    with pytest.raises(RuntimeError, match="moe has no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert layer.load().sum() == 4


@one_rank
@pytest.mark.parametrize("name", ["linear", "swiglu", "matmul"])
def test_transforms_of_a_dense_local_gemm_match_torch(group, name):
    function, reference, shapes = get_local_operations(group.device)[name]
    inputs = tuple(leaf.detach() for leaf in make_leaves(*shapes, device=group.device))

    def apply_transforms(function):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(*[forward_ad.make_dual(x, x.sin()) for x in inputs])).tangent
        batched = torch.vmap(function)(*[torch.stack([x, x.sin()]) for x in inputs])
        return tangent, batched, torch.func.jacrev(function)(*inputs), torch.func.jvp(function, inputs, inputs)

    assert_close(apply_transforms(function), apply_transforms(reference))


def get_operations_without_transforms(group):
    """Return functions of an x [4, 32], for every operation that supports neither tangents nor transforms."""
    weight = random_normal(32, 32, seed=0, device=group.device)
    gate_up = random_normal(1, 64, 32, seed=0, device=group.device)
    quantized = dg.quantize(weight, "fp8")
    ids = torch.zeros(4, 1, dtype=torch.int64, device=group.device)
    return [
        lambda x: dg.linear(x, quantized),
        lambda x: dg.all_reduce(x, group, "max"),
        lambda x: dg.broadcast(x, group, 0),
        lambda x: dg.all_reduce_rms_norm(weight[:4], x, weight[0], group),
        lambda x: dg.route(x, weight, 2),
        lambda x: dg.grouped_linear(x, gate_up, ids[0] + 4),
        lambda x: dg.moe(x, gate_up, gate_up[:, :32], ids, weight[:4, :1], group),
        lambda x: dg.recv(x, group, 0) if group.rank else dg.send(x, group, 1),
        partial(dg.all_reduce, group=group),
        partial(dg.all_gather, group=group),
        partial(dg.reduce_scatter, group=group),
        partial(dg.all_to_all, group=group),
        partial(dg.all_gather_linear, weight=weight, group=group),
        partial(dg.linear_reduce_scatter, weight=weight, group=group),
        partial(dg.linear_all_reduce, weight=weight, group=group),
    ]


@pytest.mark.ranks(2, modes=MODES, interpret="both")
def test_other_operations_reject_tangents_and_transforms(group):
    x = torch.ones(4, 32, dtype=torch.bfloat16, device=group.device)
    for operation in get_operations_without_transforms(group):
        with forward_ad.dual_level(), pytest.raises(ValueError, match="has a tangent"):
            operation(forward_ad.make_dual(x, x))
        with pytest.raises(ValueError, match=r"does not support torch\.func"):
            torch.vmap(operation)(x[None])
    with forward_ad.dual_level():
        assert dg.all_reduce(x, group).eq(2).all()


@pytest.mark.ranks(2, modes=MODES)
def test_a_tangent_is_rejected_in_a_backward_pass_and_in_compiled_code(group):
    x, weight = make_leaves((4, 8), (8, 8), device=group.device)
    outputs = [dg.linear(x, weight), dg.all_reduce(x, group), dg.route(x, weight, 2).logits]
    compiled = torch.compile(lambda x: dg.all_reduce(x, group), backend="aot_eager", fullgraph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        for output in outputs:
            with pytest.raises(ValueError, match="backward pass .* has a tangent"):
                output.backward(dual)
        with pytest.raises(RuntimeError, match="forward-mode"):
            compiled(dual)
