"""A call of 1024 or more tokens shards them between the blocks, and still gives one device's results."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distgemm as dg
from distgemm import fused
from distgemm.cases.compare import assert_error_within_reference
from distgemm.models import experts
from distgemm.models.decoder import selection
from distgemm.testing import RankError, run_ranks

from ..marks import PROCESSES
from .families import (
    BASE_CONFIG,
    MOE_FAMILIES,
    assert_close,
    assert_logits_and_gradients_match,
    assert_shards_match,
    create_ternary_model,
    create_tiny_model,
    get_gradient,
)
from .test_training import flatten_gradients

BATCH_SHAPE = (25, 41)  # 1025 tokens, which 2, 3 and 4 ranks share unevenly
FUSED_CALLS = {"all_gather_linear": 4, "linear_reduce_scatter": 4}  # of a forward pass through two layers


def draw_batch(device, shape=BATCH_SHAPE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, BASE_CONFIG["vocab_size"], shape, generator=generator).to(device)


def create_pair(group, family="llama", ep=None, **overrides):
    """Return a sharded model and its unsharded reference."""
    reference = create_tiny_model(family, group.device, **overrides)
    return dg.parallelize(copy.deepcopy(reference), group, ep), reference


@contextmanager
def count_fused_calls():
    """Yield a counter that has the calls of the two fused operations once the block ends."""
    counts = Counter()
    with (
        mock.patch.object(fused, "all_gather_linear", wraps=fused.all_gather_linear) as gather_spy,
        mock.patch.object(fused, "linear_reduce_scatter", wraps=fused.linear_reduce_scatter) as scatter_spy,
    ):
        yield counts
    counts += {"all_gather_linear": gather_spy.call_count, "linear_reduce_scatter": scatter_spy.call_count}


def get_fused_calls(model, input_ids, **options):
    with torch.no_grad(), count_fused_calls() as counts:
        model(input_ids, **options)
    return counts


@pytest.mark.ranks(2, 3, 4, modes=PROCESSES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits_and_gradients_match_one_device(group, family):
    """The families cover biases, tied weights, replicated KV heads, and on 4 ranks a rank without heads."""
    model, reference = create_pair(group, family, mlp_bias=True, sliding_window=16)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model, input_ids) == FUSED_CALLS
    assert_logits_and_gradients_match(model, reference, input_ids)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["mistral", "smollm3"])
def test_other_dense_families_match_one_device(group, family):
    model, reference = create_pair(group, family, sliding_window=16)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model, input_ids) == FUSED_CALLS
    assert_logits_and_gradients_match(model, reference, input_ids)


@pytest.mark.ranks(3, modes=PROCESSES)
@pytest.mark.parametrize("shards_experts", [False, True])
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "glm4_moe"])
def test_moe_models_match_one_device(group, family, shards_experts):
    """Mixtral's loss includes the routers' auxiliary loss, which needs the router logits of all tokens."""
    model, reference = create_pair(group, family, ep=group if shards_experts else None)
    input_ids = draw_batch(group.device)
    with mock.patch.object(experts, "moe", wraps=experts.moe) as moe_spy:
        assert get_fused_calls(model, input_ids)["linear_reduce_scatter"] >= 2
    own_token_count = (input_ids.numel() + group.rank) // group.size
    assert len(moe_spy.call_args.args[0]) == (own_token_count if shards_experts else input_ids.numel())
    assert moe_spy.call_args.kwargs.get("group") is (group if shards_experts else None)
    assert_logits_and_gradients_match(model, reference, input_ids)


@pytest.mark.ranks(2, 3, 4, modes=PROCESSES)
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_quantized_models_match_their_dequantized_weights(group, family):
    """Norms and embeddings still train."""
    reference = create_ternary_model(family, group.device, num_local_experts=4 if group.size == 4 else 6)
    ep = group if family == "mixtral" else None
    model = dg.parallelize(copy.deepcopy(reference), group, ep).quantize("int8", activations=None)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model, input_ids)["all_gather_linear"] >= 2
    actual, expected = (each(input_ids, labels=input_ids) for each in (model, reference))
    assert_close(actual.logits, expected.logits)
    (actual.loss + expected.loss).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad.full_tensor().flatten(), reference.get_parameter(name).grad.flatten(), name=name)


@pytest.mark.ranks(2, 3, 4, modes=PROCESSES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_twenty_optimizer_steps_with_padding_and_packing_match_one_device(group, family):
    is_moe = family in MOE_FAMILIES
    model, reference = create_pair(
        group, family, ep=group if is_moe else None, num_experts=8, num_hidden_layers=1, mlp_only_layers=[]
    )
    assert hasattr(model.model.layers[0].mlp, "experts") == is_moe
    batch_size, length = shape = (5, 13)
    positions = torch.arange(length, device=group.device).expand(shape)
    padding_mask = positions < length - torch.arange(batch_size, device=group.device)[:, None]
    with mock.patch.object(selection, "MIN_TOKENS", 64), count_fused_calls() as counts:
        for trained in (model, reference):
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.05, momentum=0.9)
            for step in range(20):
                input_ids = draw_batch(group.device, shape, seed=step)
                inputs = {"attention_mask": padding_mask} if step % 2 else {"position_ids": positions % 5}
                trained(input_ids, labels=input_ids, use_cache=False, **inputs).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    assert counts["all_gather_linear"] >= 20
    assert_shards_match(model, reference)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_small_calls_and_the_option_keep_the_all_reduce(group):
    model, reference = create_pair(group)
    assert get_fused_calls(model, draw_batch(group.device, (32, 32))) == FUSED_CALLS
    assert get_fused_calls(model, draw_batch(group.device, (33, 31))) == {}
    dg.set_batch_invariant(True)
    try:
        assert get_fused_calls(model, draw_batch(group.device)) == {}
    finally:
        dg.set_batch_invariant(False)
    model = dg.parallelize(reference, group, sequence_parallel=False)
    assert get_fused_calls(model, draw_batch(group.device)) == {}


@pytest.mark.ranks(2, modes=PROCESSES)
def test_from_pretrained_has_the_same_option(group, tmp_path):
    create_pair(group)[0].save_pretrained(tmp_path)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(dg.from_pretrained(tmp_path, group), input_ids) == FUSED_CALLS
    assert get_fused_calls(dg.from_pretrained(tmp_path, group, sequence_parallel=False), input_ids) == {}


@pytest.mark.ranks(2, modes=PROCESSES)
@torch.no_grad()
def test_hidden_states_and_caches_are_whole(group):
    model, reference = create_pair(group)
    input_ids = draw_batch(group.device)
    actual, expected = (each(input_ids, output_hidden_states=True).hidden_states for each in (model, reference))
    assert_close(torch.stack(actual), torch.stack(expected))

    # The recording hooks remain, but no longer matter.
    embeddings = reference.get_input_embeddings()(input_ids)
    assert get_fused_calls(model, None, inputs_embeds=embeddings) == FUSED_CALLS
    assert_close(model.model(input_ids).last_hidden_state, reference.model(input_ids).last_hidden_state)
    options = {"attention_mask": torch.ones_like(input_ids), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.eval().generate(input_ids, **options), reference.eval().generate(input_ids, **options))


def scale_last_position(module, args, output):
    return torch.cat([output[:, :-1], 2 * output[:, -1:]], 1)


def wrap_mlp(layer):
    layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Softmax(1))


def replace_forward(layer):
    forward = layer.mlp.forward
    layer.mlp.forward = lambda x: forward(x).cumsum(1)


MODIFICATIONS = {
    "layer hook": lambda layer: layer.register_forward_hook(scale_last_position),
    "norm hook": lambda layer: layer.input_layernorm.register_forward_hook(scale_last_position),
    "projection hook": lambda layer: layer.self_attn.q_proj.register_forward_hook(scale_last_position),
    "backward hook": lambda layer: layer.mlp.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "wrapper": wrap_mlp,
    "forward": replace_forward,
}


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_a_modified_layer_sees_all_tokens(group, modification):
    model, reference = create_pair(group)
    input_ids = draw_batch(group.device)
    for each in (model, reference):
        MODIFICATIONS[modification](each.model.layers[1])
    actual, expected = (each(input_ids, labels=input_ids) for each in (model, reference))
    (actual.loss + expected.loss).backward()
    assert_close(actual.logits, expected.logits)
    assert_close(model.model.embed_tokens.weight.grad.full_tensor(), reference.model.embed_tokens.weight.grad)


def test_a_hook_on_one_rank_raises():
    def run_with_hook_on_rank_0(group):
        model, _ = create_pair(group)
        if group.rank == 0:
            model.model.layers[0].register_forward_hook(lambda *_: None)
        model(draw_batch(group.device))

    with pytest.raises(RankError, match="CommError"):
        run_ranks(run_with_hook_on_rank_0, 2, mode="cpu", timeout=60)


@pytest.mark.ranks(2, modes=PROCESSES, interpret=True)
def test_the_overlapped_kernels_run_in_both_passes_and_match_one_device(group):
    reference = create_tiny_model("qwen2", group.device, num_hidden_layers=1, head_dim=8)
    model = dg.parallelize(copy.deepcopy(reference).bfloat16(), group)
    input_ids = draw_batch(group.device, (2, 33))
    transport = group.peer_transport
    with (
        mock.patch.object(selection, "MIN_TOKENS", 64),  # The interpreter is slow.
        mock.patch.object(transport, "run", wraps=transport.run) as run_spy,
        group.using("bulk"),
    ):
        model(input_ids, labels=input_ids).loss.backward()
    builder_counts = Counter(call.args[0].__name__ for call in run_spy.call_args_list)
    assert builder_counts["build_all_gather_gemm"] == builder_counts["build_bulk_gemm_reduce_scatter"] == 2
    assert builder_counts["build_row_parallel_backward"] == 2
    assert builder_counts["build_overlapped_collective"] == 4
    reference(input_ids, labels=input_ids).loss.backward()
    assert_close(*(gradients.float() for gradients in flatten_gradients(model, reference)), tolerance=0.05)


@pytest.mark.ranks(2, modes=("gpus", "shared"))
@torch.no_grad()
def test_a_default_call_of_real_size_overlaps(group):
    sizes = {"hidden_size": 4096, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = create_pair(group, num_hidden_layers=1, head_dim=64, **sizes)[0].bfloat16()
    transport = group.peer_transport
    with mock.patch.object(transport, "run", wraps=transport.run) as run_spy:
        model.model(draw_batch(group.device))
    builder_counts = Counter(call.args[0].__name__ for call in run_spy.call_args_list)
    assert builder_counts["build_all_gather_gemm"] == builder_counts["build_bulk_gemm_reduce_scatter"] == 2


@pytest.mark.ranks(2, modes=PROCESSES)
def test_dropout_keeps_the_all_reduce(group):
    model, _ = create_pair(group, attention_dropout=0.5)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model.train(), input_ids) == {}
    assert get_fused_calls(model.eval(), input_ids) == FUSED_CALLS


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize(("family", "use_reentrant"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_checkpointed_layers_are_recomputed_with_their_own_partition(group, family, use_reentrant):
    model, reference = create_pair(group, family, ep=group if family in MOE_FAMILIES else None)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    batches = [draw_batch(group.device, shape) for shape in (BATCH_SHAPE, (2, 7), (64, 20))]
    for each in (model.train(), reference):
        sum(each(input_ids, labels=input_ids).loss for input_ids in batches).backward()
    assert_shards_match(model, reference, get_gradient)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_accurate_as_on_one_device(group, dtype):
    model, fp32_reference = create_pair(group)
    autocast_reference = copy.deepcopy(fp32_reference)
    input_ids = draw_batch(group.device)
    fp32_reference(input_ids, labels=input_ids).loss.backward()
    for each in (autocast_reference, model):
        with torch.autocast(group.device.type, dtype):
            loss = each(input_ids, labels=input_ids).loss
        loss.backward()
    actual, autocast_gradients = flatten_gradients(model, autocast_reference)
    _, fp32_gradients = flatten_gradients(model, fp32_reference)
    assert_error_within_reference(actual, autocast_gradients, fp32_gradients, factor=3)


@pytest.mark.ranks(4, modes=PROCESSES)
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_fsdp2_trains_as_one_device_does(group, family):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    input_ids = draw_batch(group.device)
    with dg.Group(mesh["tp"]) as tp:
        model, reference = create_pair(tp, family, ep=tp if family in MOE_FAMILIES else None)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
        outputs = [each(input_ids, labels=input_ids) for each in (model, reference)]
        for each, output in zip((model, reference), outputs, strict=True):
            output.loss.backward()
            torch.optim.SGD(each.parameters(), lr=1).step()
        assert_close(outputs[0].logits, outputs[1].logits)
        assert get_fused_calls(model, input_ids)["all_gather_linear"] >= 2
        assert_close(model(input_ids).logits, reference(input_ids).logits)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_a_compiled_model_matches_one_device(group, family, checkpointing):
    torch.compiler.reset()
    model, reference = create_pair(group, family, ep=group if family in MOE_FAMILIES else None, num_hidden_layers=1)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager")
    input_ids = draw_batch(group.device)
    model(input_ids[:1])  # transformers cannot install the hooks that record router logits while it is compiled
    with count_fused_calls() as counts:
        loss = compiled(input_ids, labels=input_ids, use_cache=False).loss
    assert counts["all_gather_linear"] == counts["linear_reduce_scatter"] >= 1
    (loss + reference(input_ids, labels=input_ids).loss).backward()
    assert_shards_match(model, reference, get_gradient)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_layers_that_are_compiled_on_their_own_shard_their_tokens(group):
    torch.compiler.reset()
    model, reference = create_pair(group)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    input_ids = draw_batch(group.device)
    with torch.no_grad(), count_fused_calls() as counts:
        assert_close(model(input_ids, use_cache=False).logits, reference(input_ids).logits)
    assert counts == FUSED_CALLS


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("format", [None, "fp8"])
@torch.no_grad()
def test_one_dynamic_graph_serves_all_large_calls(group, format):
    torch.compiler.reset()
    model, _ = create_pair(group, num_hidden_layers=1)
    if format:
        model.quantize(format)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    input_ids = draw_batch(group.device)
    torch._dynamo.maybe_mark_dynamic(input_ids, 1)
    assert get_fused_calls(compiled, input_ids, use_cache=False)["all_gather_linear"] == 2
    input_ids = draw_batch(group.device, (25, 50))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(input_ids, use_cache=False).logits, model(input_ids).logits)


def measure_saved_bytes(model, input_ids):
    """Return the bytes, other than parameters, that the decoder saves for the backward pass."""
    bytes_by_address = {}

    def record_storage(tensor):
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        output = model.model(input_ids, use_cache=False)
    for parameter in model.parameters():
        bytes_by_address.pop(parameter.to_local().untyped_storage().data_ptr(), None)
    assert output.last_hidden_state.requires_grad
    return sum(bytes_by_address.values())


@pytest.mark.ranks(4, modes=PROCESSES)
def test_a_rank_of_four_saves_at_most_30_percent_of_the_activations(group):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    reference = create_tiny_model("llama", group.device, num_hidden_layers=8, **sizes)
    input_ids = draw_batch(group.device)
    mesh = init_device_mesh(group.device.type, (group.size, 1), mesh_dim_names=("dp", "tp"))
    with dg.Group(mesh["tp"]) as single_rank:
        one_rank_bytes = measure_saved_bytes(dg.parallelize(copy.deepcopy(reference), single_rank), input_ids)
    assert measure_saved_bytes(dg.parallelize(reference, group), input_ids) <= 0.3 * one_rank_bytes
