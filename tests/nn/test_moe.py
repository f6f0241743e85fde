"""`ParallelMoE` gives the outputs, gradients and losses of transformers' MoE blocks."""

import copy
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.nn.parameters import get_local_shard, to_local

HIDDEN_SIZE = 64
INTERMEDIATE_SIZE = 32
NUM_EXPERTS = 8
NUM_TOKENS = 14
# Each rank's token count, by world size. The counts are uneven, and some ranks have no tokens.
TOKEN_SPLITS = {1: [14], 2: [9, 5], 3: [6, 0, 8], 4: [0, 9, 0, 5], 8: [3, 0, 1, 4, 2, 0, 1, 3]}
OPTIONS_BY_FAMILY = {
    "mixtral": {"top_k": 2},
    "qwen3_moe": {"top_k": 3},
    "gpt_oss": {"top_k": 4, "activation": "clamped_swiglu", "bias": True},
    "deepseek_v3": {
        "top_k": dg.Routing(3, "sigmoid", scale=2.5, groups=4, top_groups=2),
        "shared_size": INTERMEDIATE_SIZE,
    },
}
# These are the names of transformers that do not follow the pattern `experts.<name>_proj`.
PARAMETER_NAMES = {
    "gate.weight": "router",
    "router.weight": "router",
    "router.bias": "router_bias",
    "gate.e_score_correction_bias": "selection_bias",
    "shared_experts.down_proj.weight": "shared_down",
}
# A wrong expert or routing weight would give a relative error of about a hundred times these rounding errors.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class MoeReference(NamedTuple):
    """This is one forward and backward pass of a transformers block, in the layout of `ParallelMoE.load_full`."""

    options: dict[str, Any]
    weights: dict[str, torch.Tensor]
    weight_grads: dict[str, torch.Tensor]
    x: torch.Tensor
    output: torch.Tensor
    grad_output: torch.Tensor
    grad_x: torch.Tensor


class LossReference(NamedTuple):
    """This holds Mixtral's expert load, and the value and router gradient of its auxiliary loss and its z-loss."""

    moe: MoeReference
    load: torch.Tensor
    losses_and_grads: list[tuple[torch.Tensor, torch.Tensor]]


def create_transformers_block(family):
    from transformers import AutoConfig, AutoModel

    routing = OPTIONS_BY_FAMILY[family]["top_k"]
    config = AutoConfig.for_model(family, hidden_size=HIDDEN_SIZE, num_hidden_layers=1, vocab_size=8, pad_token_id=0)
    config.update(
        {
            "intermediate_size": INTERMEDIATE_SIZE,
            "moe_intermediate_size": INTERMEDIATE_SIZE,
            "num_local_experts": NUM_EXPERTS,
            "num_experts_per_tok": routing if isinstance(routing, int) else routing.top_k,
            "norm_topk_prob": True,
            "n_group": 4,
            "topk_group": 2,
            "first_k_dense_replace": 0,
        }
    )
    with torch.device("meta"):
        block = AutoModel.from_config(config, experts_implementation="eager", dtype=torch.float32).layers[0].mlp
    for seed, tensor in enumerate(block.to_empty(device="cpu").state_dict().values()):
        divisor = 2 if family == "gpt_oss" and tensor.dim() == 3 else 8  # larger weights reach gpt-oss's clamp
        tensor.copy_(random_normal(*tensor.shape, seed=seed) / divisor)
    return block


def convert_from_transformers(tensors):
    """Convert a block's weights or gradients, by name, to the layout of `ParallelMoE.load_full`."""
    converted = {}
    for name, tensor in tensors.items():
        default_name = name.removeprefix("experts.").replace("_proj", "")
        converted[PARAMETER_NAMES.get(name, default_name)] = tensor
    if "shared_down" in converted:
        shared_gate = converted.pop("shared_experts.gate.weight")
        shared_up = converted.pop("shared_experts.up.weight")
        converted["shared_gate_up"] = torch.cat([shared_gate, shared_up])
    if "down_bias" in converted:  # gpt-oss transposes its weights, and interleaves gate and up
        for name in ("gate_up", "down"):
            converted[name] = converted[name].mT
        for name in ("gate_up", "gate_up_bias"):
            converted[name] = torch.cat([converted[name][:, ::2], converted[name][:, 1::2]], 1)
    return converted


@cache
def compute_reference(family):
    block = create_transformers_block(family)
    x = random_normal(1, NUM_TOKENS, HIDDEN_SIZE, seed=20).float().requires_grad_()
    grad_output = random_normal(1, NUM_TOKENS, HIDDEN_SIZE, seed=21).float()
    output = block(x)
    if isinstance(output, tuple):
        output = output[0]
    output.backward(grad_output)
    return MoeReference(
        options=OPTIONS_BY_FAMILY[family],
        weights=convert_from_transformers(block.state_dict()),
        weight_grads=convert_from_transformers({name: parameter.grad for name, parameter in block.named_parameters()}),
        x=x[0].detach(),
        output=output[0].detach(),
        grad_output=grad_output[0],
        grad_x=x.grad[0],
    )


@pytest.fixture(params=OPTIONS_BY_FAMILY)
def reference(request):
    return compute_reference(request.param)


@pytest.fixture
def deepseek():
    return compute_reference("deepseek_v3")


@pytest.fixture
def loss_reference():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    mixtral = compute_reference("mixtral")
    router = mixtral.weights["router"].clone().requires_grad_()
    logits = mixtral.x @ router.T
    aux_loss = load_balancing_loss_func((logits,), NUM_EXPERTS, 2)
    z_loss = logits.logsumexp(1).square().mean()
    return LossReference(
        moe=mixtral,
        load=logits.topk(2).indices.flatten().bincount(minlength=NUM_EXPERTS),
        losses_and_grads=[
            (loss.detach(), torch.autograd.grad(loss, router, retain_graph=True)[0]) for loss in (aux_loss, z_loss)
        ],
    )


def create_layer(reference, group, dtype=torch.float32, **options):
    layer = dg.nn.ParallelMoE(
        HIDDEN_SIZE, INTERMEDIATE_SIZE, NUM_EXPERTS, group=group, dtype=dtype, **reference.options, **options
    )
    layer.load_full(reference.weights)
    return layer


def get_local_tokens(tensor, group, dtype=torch.float32):
    return tensor.split(TOKEN_SPLITS[group.size])[group.rank].to(group.device, dtype, copy=True)


def assert_close(actual, expected, name=""):
    assert actual.shape == expected.shape, name
    assert (actual.cpu().float() - expected.cpu()).norm() <= TOLERANCES[actual.dtype] * expected.norm(), name


def run_training_step(layer, reference, group):
    """Return the output, the gradient of x and the local gradient of every parameter, by name."""
    layer.zero_grad()
    x = get_local_tokens(reference.x, group, layer.router.dtype).requires_grad_()
    output = layer(x)
    output.backward(get_local_tokens(reference.grad_output, group, x.dtype))
    weight_grads = {name: to_local(parameter.grad) for name, parameter in layer.named_parameters()}
    return {"output": output.detach(), "grad_x": x.grad, **weight_grads}


def assert_results_match(results, layer, reference, group):
    assert results.keys() == {"output", "grad_x", *reference.weight_grads}
    assert_close(results["output"], get_local_tokens(reference.output, group), "output")
    assert_close(results["grad_x"], get_local_tokens(reference.grad_x, group), "grad_x")
    for name, full_grad in reference.weight_grads.items():
        spec = layer.shard_specs[name]
        assert_close(results[name], get_local_shard(full_grad.reshape(spec.shape), spec.shard_dims), name)


def check_training_and_inference(group, reference, dtype):
    layer = create_layer(reference, group, dtype, max_tokens=NUM_TOKENS)
    results = run_training_step(layer, reference, group)
    assert_results_match(results, layer, reference, group)
    with torch.no_grad():
        assert_close(layer(get_local_tokens(reference.x, group, dtype)), get_local_tokens(reference.output, group))
    return layer, results


@pytest.mark.ranks(1, 2, 3, 4, modes=("cpu",))
def test_output_and_gradients_match_transformers_without_kernels(group, reference):
    """A rank without tokens still takes part, and no gradient is scaled by the world size."""
    check_training_and_inference(group, reference, torch.float32)


@pytest.mark.ranks(3, modes=("cpu",), interpret=True)
def test_output_and_gradients_match_transformers_in_the_interpreter(group, reference):
    check_training_and_inference(group, reference, torch.float32)


@pytest.mark.ranks(1, 8, modes=("gpus", "sliced"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_output_and_gradients_match_transformers_and_are_deterministic_on_gpus(group, reference, dtype):
    layer, first_results = check_training_and_inference(group, reference, dtype)
    for _ in range(3):
        results = run_training_step(layer, reference, group)
        assert all(first_results[name].equal(tensor) for name, tensor in results.items())


@pytest.mark.ranks(2, interpret=True)
def test_nan_in_uninitialized_buffers_does_not_reach_the_results(group, deepseek):
    layer = create_layer(deepseek, group, torch.bfloat16)
    for _ in range(2):
        group.peer_transport.workspace.recv_buffer.fill_(0xFF)
        # Once freed, these blocks are what the allocator returns next.
        poisoned = [torch.full((2**power,), torch.nan, device=group.device) for power in range(6, 18) for _ in range(8)]
        del poisoned
        dg.barrier(group)
        assert_results_match(run_training_step(layer, deepseek, group), layer, deepseek, group)


@pytest.mark.ranks(2, interpret="both")
def test_no_tokens_on_any_rank_give_zero_gradients(group, deepseek):
    layer = create_layer(deepseek, group)
    x = torch.zeros(0, 3, HIDDEN_SIZE, device=group.device, requires_grad=True)
    (layer(x).sum() + layer.aux_loss() + layer.z_loss()).backward()
    assert x.grad.shape == x.shape
    assert not any(to_local(parameter.grad).any() for parameter in layer.parameters())


@pytest.mark.ranks(4, modes=("gpus", "shared", "cpu"))
def test_expert_and_tensor_parallelism_together_match_transformers(group, reference):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("ep", "tp"))
    with dg.Group(mesh["ep"]) as ep_group, dg.Group(mesh["tp"]) as tp_group:
        layer = create_layer(reference, ep_group, tp_group=tp_group)
        assert_results_match(run_training_step(layer, reference, ep_group), layer, reference, ep_group)
        expected_norm = torch.cat([grad.flatten() for grad in reference.weight_grads.values()]).norm()
        assert_close(torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0).full_tensor(), expected_norm)


@pytest.mark.ranks(1, 2, interpret="both")
def test_losses_load_and_balance_cover_the_tokens_of_all_ranks(group, loss_reference):
    layer = create_layer(loss_reference.moe, group)
    cases = zip((layer.aux_loss, layer.z_loss), loss_reference.losses_and_grads, strict=True)
    for compute_loss, (expected_loss, expected_grad) in cases:
        layer.zero_grad()
        layer(get_local_tokens(loss_reference.moe.x, group))
        loss = compute_loss()
        loss.backward()
        assert_close(loss, expected_loss)
        assert_close(to_local(layer.router.grad), expected_grad)
    expected_load = loss_reference.load
    assert layer.load().tolist() == expected_load.tolist()
    layer.balance(0.5)
    expected_bias = 0.5 * (expected_load.float().mean() - expected_load).sign()
    assert copy.deepcopy(layer).selection_bias.tolist() == expected_bias.tolist()


@pytest.mark.ranks(2, 3, modes=("gpus", "shared", "cpu"))
def test_a_seed_and_an_sgd_step_give_the_weights_of_one_device(group):
    def train_layer(ep_group, tokens):
        torch.manual_seed(0)
        layer = dg.nn.ParallelMoE(
            HIDDEN_SIZE, INTERMEDIATE_SIZE, 4, 2, group=ep_group, shared_size=8, bias=True, device=group.device
        )
        (layer(tokens).square().sum() + layer.aux_loss()).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
        return {
            name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            for name, tensor in layer.state_dict().items()
        }

    x = random_normal(NUM_TOKENS, HIDDEN_SIZE, seed=0, dtype=torch.float32, device=group.device)
    expected = train_layer(None, x)
    actual = train_layer(group, get_local_tokens(x, group))
    torch.testing.assert_close(actual, expected)


@pytest.mark.ranks(2, interpret=True)
def test_quantized_experts_ignore_a_dtype_cast_and_propagate_gradients(group, deepseek):
    layer = create_layer(deepseek, group, torch.bfloat16, max_tokens=NUM_TOKENS).quantize("fp8").bfloat16()
    assert layer.state_dict()["down.values"].dtype == torch.float8_e4m3fn
    assert layer.down.tensor.scales.dtype == torch.float32
    x = get_local_tokens(deepseek.x, group, torch.bfloat16).requires_grad_()
    output = layer(x)
    output.backward(get_local_tokens(deepseek.grad_output, group, x.dtype))
    for actual, full_expected in ((output, deepseek.output), (x.grad, deepseek.grad_x)):
        expected = get_local_tokens(full_expected, group)
        assert (actual - expected).norm() < 0.1 * expected.norm()
    with torch.no_grad():
        assert layer(x).equal(output)


def test_invalid_arguments_are_rejected(deepseek):
    weights_without_router = {name: tensor for name, tensor in deepseek.weights.items() if name != "router"}
    with pytest.raises(ValueError, match=r"takes \[8, 64\] for 'router', and got nothing"):
        create_layer(deepseek._replace(weights=weights_without_router), None)
    with pytest.raises(ValueError, match="1 or more features"):
        dg.nn.ParallelMoE(8, 0, 2, 1)
    with pytest.raises(RuntimeError, match="call the layer first"):
        dg.nn.ParallelMoE(8, 8, 2, 1).aux_loss()


@pytest.mark.ranks(2, interpret=True)
def test_autocast_with_activation_checkpointing_matches_transformers(group, deepseek):
    layer = create_layer(deepseek, group)
    x = get_local_tokens(deepseek.x, group).requires_grad_()
    with torch.autocast(group.device.type, torch.bfloat16):
        output = checkpoint(layer, x, use_reentrant=False)
    output.backward(get_local_tokens(deepseek.grad_output, group, torch.bfloat16))
    weight_grads = {name: to_local(parameter.grad).bfloat16() for name, parameter in layer.named_parameters()}
    assert_results_match({"output": output, "grad_x": x.grad.bfloat16(), **weight_grads}, layer, deepseek, group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_losses_have_their_gradient_or_raise(group, loss_reference, use_reentrant):
    layer = create_layer(loss_reference.moe, group)
    x = get_local_tokens(loss_reference.moe.x, group).requires_grad_()
    cases = zip((layer.aux_loss, layer.z_loss), loss_reference.losses_and_grads, strict=True)
    for compute_loss, (expected_loss, expected_grad) in cases:
        # The loss is computed inside the checkpointed function.
        layer.zero_grad()
        checkpoint(lambda x, loss=compute_loss: 0 * layer(x).sum() + loss(), x, use_reentrant=use_reentrant).backward()
        assert_close(to_local(layer.router.grad), expected_grad)

        # The loss is computed outside it.
        layer.zero_grad()
        loss = 0 * checkpoint(layer, x, use_reentrant=use_reentrant).sum() + compute_loss()
        assert_close(compute_loss(), expected_loss)
        if use_reentrant:
            with pytest.raises(RuntimeError, match="pass use_reentrant=False"):
                loss.backward()
        else:
            loss.backward()
            assert_close(to_local(layer.router.grad), expected_grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_keeps_the_last_load_and_rejects_a_changed_bias(group, loss_reference, use_reentrant):
    layer = create_layer(loss_reference.moe, group)
    x = get_local_tokens(loss_reference.moe.x, group).requires_grad_()
    sum(checkpoint(layer, batch, use_reentrant=use_reentrant).sum() for batch in (x[:1], x)).backward()
    assert layer.load().tolist() == loss_reference.load.tolist()

    layer.balance()
    checkpoint(layer, x, use_reentrant=use_reentrant).sum().backward()
    loss = checkpoint(layer, x, use_reentrant=use_reentrant).sum()
    layer.balance()
    with pytest.raises(RuntimeError, match=r"call balance\(\) after backward"):
        loss.backward()
