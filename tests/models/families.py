"""These helpers build tiny transformers models, and compare a sharded model with its unsharded reference."""

import torch

from distgemm.cases.inputs import random_normal
from distgemm.nn.parameters import to_local
from distgemm.nn.shard_spec import iter_shard_specs

BASE_CONFIG = {
    "hidden_size": 24,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 53,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE_CONFIG = {"num_experts_per_tok": 2, "head_dim": 8}
FAMILY_CONFIGS = {
    "llama": {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 8, "attention_bias": True},
    "gpt2": {"num_attention_heads": 2, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "n_positions": 32},
    "mixtral": MOE_CONFIG | {"num_local_experts": 6, "output_router_logits": True},
    "qwen3_moe": MOE_CONFIG | {"moe_intermediate_size": 48, "num_experts": 5, "mlp_only_layers": [0]},
    "gpt_oss": MOE_CONFIG | {"num_local_experts": 6, "num_attention_heads": 4, "sliding_window": 4},
    "glm4_moe": MOE_CONFIG | {"moe_intermediate_size": 48, "n_routed_experts": 8, "use_qk_norm": True},
    "deepseek_v3": {
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 8,
        "num_key_value_heads": 6,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}
MOE_FAMILIES = ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3")


def create_tiny_model(family, device="cpu", **overrides):
    """Return a tiny model that is the same on every rank, and has no weight left at 0 or 1."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **BASE_CONFIG | FAMILY_CONFIGS.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        mean = 1 if "norm" in name or "ln_" in name else 0
        tensor.copy_(random_normal(*tensor.shape, seed=seed, dtype=torch.float32) / 5 + mean)
    return model.to(device)


def create_ternary_model(family, device, **overrides):
    """Return a tiny model whose projections are frozen and exact in INT8, so a reference needs no rounding."""
    model = create_tiny_model(family, device, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            parameter.requires_grad_(False).copy_(parameter.mul(5).round().clamp(-1, 1) / 8)
    return model


def draw_input_ids(device, seed=0, length=7):
    """Return seeded input ids of shape [2, length]."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(BASE_CONFIG["vocab_size"], (2, length), generator=generator).to(device)


def list_ep_options(family, group):
    """Return the values of `ep` that a family supports when `group` is its `tp`."""
    return [None, group] if family in MOE_FAMILIES else [None]


def assert_close(actual, expected, tolerance=1e-4, name=""):
    assert actual.shape == expected.shape, name
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-6, name


def get_value(parameter):
    return parameter


def get_gradient(parameter):
    return parameter.grad


def iter_shard_pairs(model, reference, get_tensor):
    """Yield each parameter's name, its local `get_tensor`, and this rank's slice of the reference's."""
    reference_parameters = dict(reference.named_parameters(remove_duplicate=False))
    seen_names = set()
    for module, name, spec in iter_shard_specs(model):
        if spec.source_name not in reference_parameters:  # a buffer
            continue
        expected = get_tensor(reference_parameters[spec.source_name]).view(spec.shape)
        for group, dim, rank_slices in spec.iter_rank_slices():
            expected = expected.narrow(dim, *rank_slices[group.rank])
        yield spec.source_name, to_local(get_tensor(getattr(module, name))), expected
        seen_names.add(spec.source_name)
    assert seen_names == reference_parameters.keys()


def assert_shards_match(model, reference, get_tensor=get_value, tolerance=1e-4):
    for name, actual, expected in iter_shard_pairs(model, reference, get_tensor):
        assert_close(actual, expected, tolerance, name)


def assert_logits_and_gradients_match(model, reference, input_ids):
    actual = model(input_ids, labels=input_ids)
    expected = reference(input_ids, labels=input_ids)
    assert_close(actual.logits, expected.logits)
    actual.loss.backward()
    expected.loss.backward()
    assert_shards_match(model, reference, get_gradient)
