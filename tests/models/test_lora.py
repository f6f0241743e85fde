"""peft's LoRA on a sharded model gives one device's results, and its adapters are in peft's format."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distgemm as dg
from distgemm.cases.inputs import random_normal
from distgemm.ops.deferred_tensor import DeferredTensor

from ..marks import PROCESSES
from .families import assert_close, assert_shards_match, create_ternary_model, create_tiny_model, draw_input_ids
from .test_sequence_parallel import FUSED_CALLS, draw_batch, get_fused_calls

TARGET_MODULES = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "mixtral": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"],
}


def add_lora(model, **options):
    import peft

    target_modules = TARGET_MODULES.get(model.config.model_type, "all-linear")
    defaults = {"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", "target_modules": target_modules}
    defaults["fan_in_fan_out"] = model.config.model_type == "gpt2"
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


def get_adapters(model):
    return {name: parameter for name, parameter in model.named_parameters() if "lora_" in name}


def flatten_adapter_gradients(model):
    return torch.cat([matrix.grad.flatten() for matrix in get_adapters(model).values()])


@torch.no_grad()
def fill_adapters(model):
    """Give A and B nonzero values that are equal on all ranks."""
    for seed, parameter in enumerate(get_adapters(model).values()):
        parameter.copy_(random_normal(*parameter.shape, seed=seed, dtype=torch.float32) / 5)
    return model


def create_lora_pair(group, family="llama", ep=None, **options):
    """Return a sharded model with adapters, and its unsharded reference."""
    base = create_tiny_model(family, group.device)
    sharded = dg.parallelize(copy.deepcopy(base), group, ep)
    return fill_adapters(add_lora(sharded, **options)), fill_adapters(add_lora(base, **options))


def assert_training_step_matches(model, reference, input_ids):
    model.zero_grad()
    reference.zero_grad()
    actual = model(input_ids, labels=input_ids)
    expected = reference(input_ids, labels=input_ids)
    assert_close(actual.logits, expected.logits)
    actual.loss.backward()
    expected.loss.backward()
    adapters = get_adapters(model)
    assert adapters.keys() == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, expected_matrix in get_adapters(reference).items():
        assert_close(adapters[name].grad, expected_matrix.grad, name=name)


def assert_equal_on_all_ranks(tensors, group):
    values = torch.cat([tensor.detach().flatten() for tensor in tensors])
    assert torch.equal(values, dg.broadcast(values, group, 0))


@pytest.mark.ranks(1, 2, 4, modes=PROCESSES)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "phi3"])
def test_logits_and_adapter_gradients_match_one_device(group, family):
    """The families cover replicated KV heads, ranks without heads, transposed weights and gathered outputs."""
    assert_training_step_matches(*create_lora_pair(group, family), draw_input_ids(group.device))


@pytest.mark.ranks(2, 4, modes=PROCESSES)
@pytest.mark.parametrize("options", [{}, {"target_modules": ["v_proj", "up_proj"]}], ids=["all", "some"])
def test_large_calls_keep_their_fused_gemms_and_loss(group, options):
    model, reference = create_lora_pair(group, **options)
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model, input_ids) == FUSED_CALLS
    assert isinstance(model(input_ids, labels=input_ids).logits, DeferredTensor)
    assert_training_step_matches(model, reference, input_ids)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_attention_adapters_of_moe_models_match_one_device(group, family):
    model, reference = create_lora_pair(group, family, ep=group)
    for input_ids in (draw_input_ids(group.device), draw_batch(group.device)):
        assert_training_step_matches(model, reference, input_ids)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_adapter_gradients_are_summed_over_ranks_with_different_inputs(group):
    base = create_tiny_model("mixtral", group.device, output_router_logits=False)
    model = fill_adapters(add_lora(dg.parallelize(copy.deepcopy(base), ep=group)))
    reference = fill_adapters(add_lora(base))
    batches = [draw_input_ids(group.device, seed=rank) for rank in range(group.size)]
    model(batches[group.rank], labels=batches[group.rank]).loss.backward()
    sum(reference(batch, labels=batch).loss for batch in batches).backward()
    assert_close(flatten_adapter_gradients(model), flatten_adapter_gradients(reference))


@pytest.mark.ranks(2, modes=PROCESSES)
def test_adapters_added_before_sharding_match_one_device(group):
    reference = fill_adapters(add_lora(create_tiny_model("llama", group.device)))
    model = copy.deepcopy(reference)
    with torch.no_grad():
        for matrix in get_adapters(model).values():
            matrix += group.rank  # The first rank's values count.
    assert dg.parallelize(model, group) is model
    input_ids = draw_batch(group.device)
    assert get_fused_calls(model, input_ids) == FUSED_CALLS
    assert_training_step_matches(model, reference, input_ids)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_adapters_on_quantized_weights_match_the_dequantized_weights(group):
    base = create_ternary_model("qwen3", group.device)
    model = fill_adapters(add_lora(dg.parallelize(copy.deepcopy(base), group).quantize("int8", activations=None)))
    reference = fill_adapters(add_lora(base))
    for input_ids in (draw_input_ids(group.device), draw_batch(group.device)):
        assert_training_step_matches(model, reference, input_ids)
    with pytest.raises(ValueError, match="merge first, then quantize"):
        model.merge_adapter()


@pytest.mark.ranks(4, modes=PROCESSES)
def test_fsdp2_averages_adapter_gradients_over_its_ranks(group):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model, reference = create_lora_pair(dg.Group(mesh["tp"]), "qwen3")
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    batches = [draw_batch(group.device, seed=seed) for seed in range(2)]
    batch = batches[mesh["dp"].get_local_rank()]
    model(batch, labels=batch).loss.backward()
    (sum(reference(batch, labels=batch).loss for batch in batches) / 2).backward()
    actual = torch.cat([matrix.grad.full_tensor().flatten() for matrix in get_adapters(model).values()])
    assert_close(actual, flatten_adapter_gradients(reference))


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("attention_dropout", [0.0, 0.2])
def test_replicas_stay_equal_with_dropout_and_unequal_seeds(group, attention_dropout):
    torch.manual_seed(group.rank)
    sharded = dg.parallelize(create_tiny_model("llama", group.device, attention_dropout=attention_dropout), group)
    model = add_lora(sharded, lora_dropout=0.3, init_lora_weights=False).train()
    adapters = get_adapters(model).values()
    assert_equal_on_all_ranks(adapters, group)
    assert get_fused_calls(model, draw_batch(group.device)) == ({} if attention_dropout else FUSED_CALLS)

    for input_ids in (draw_input_ids(group.device), draw_batch(group.device)):
        loss = model(input_ids, labels=input_ids).loss
        loss.backward()
        assert_equal_on_all_ranks([loss, *(matrix.grad for matrix in adapters)], group)
        assert loss != model(input_ids, labels=input_ids).loss


@pytest.mark.ranks(2, modes=PROCESSES)
def test_activation_checkpointing_recomputes_the_same_dropout_masks(group):
    model, _ = create_lora_pair(group, lora_dropout=0.3)
    input_ids = draw_batch(group.device)

    def compute_gradients():
        torch.manual_seed(0)
        model.train().zero_grad()
        model(input_ids, labels=input_ids, use_cache=False).loss.backward()
        return flatten_adapter_gradients(model)

    expected = compute_gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(compute_gradients(), expected)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_saved_adapters_load_on_one_device_and_on_a_sharded_model(group, tmp_path):
    from peft import PeftModel

    model, reference = create_lora_pair(group)
    model.save_pretrained(tmp_path, is_main_process=group.rank == 0)
    torch.distributed.barrier()
    input_ids = draw_input_ids(group.device)
    base = create_tiny_model("llama", group.device)
    for target in (dg.parallelize(copy.deepcopy(base), group), base):
        assert_close(PeftModel.from_pretrained(target, tmp_path)(input_ids).logits, reference(input_ids).logits)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_training_state_restores_adapters_and_their_optimizer(group, tmp_path):
    input_ids = draw_input_ids(group.device)

    def run_step(model, optimizer):
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    models = [create_lora_pair(group)[0] for _ in range(2)]
    saved, restored = [(model, torch.optim.AdamW(get_adapters(model).values(), lr=0.01)) for model in models]
    run_step(*saved)
    dg.save_checkpoint(tmp_path / "state", *saved)
    dg.load_checkpoint(tmp_path / "state", *restored)
    run_step(*saved)
    run_step(*restored)
    torch.testing.assert_close(get_adapters(restored[0]), get_adapters(saved[0]))


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_disabling_and_merging_match_one_device(group, family, tmp_path):
    from transformers import AutoModelForCausalLM

    model, reference = create_lora_pair(group, family)
    input_ids = draw_input_ids(group.device)
    with model.disable_adapter(), reference.disable_adapter():
        assert_close(model(input_ids).logits, reference(input_ids).logits)
    options = {"input_ids": input_ids, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**options), reference.generate(**options))

    merged, expected = model.merge_and_unload(), reference.merge_and_unload()
    assert_shards_match(merged, expected)
    merged.save_pretrained(tmp_path / "merged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(group.device)
    assert_close(loaded(input_ids).logits, expected(input_ids).logits)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "DoraLinearVariant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "lora.layer.Embedding on Embedding"),
    ],
)
def test_unsupported_adapters_are_refused_in_either_order(group, options, message):
    with pytest.raises(ValueError, match=message):
        add_lora(dg.parallelize(create_tiny_model("qwen3", group.device), group), **options)
    with pytest.raises(ValueError, match=message):
        dg.parallelize(add_lora(create_tiny_model("qwen3", group.device), **options), group)
