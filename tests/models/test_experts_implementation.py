"""`experts_implementation="distgemm"` runs the experts of an unsharded transformers model."""

import pytest
import torch

from distgemm.cases.inputs import random_normal

BASE_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 32,
    "pad_token_id": 0,
}
FAMILY_CONFIGS = {
    "mixtral": {},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "deepseek_v3": {"moe_intermediate_size": 32, "n_routed_experts": 16, "first_k_dense_replace": 0},
}


def create_model(family, implementation, device, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **BASE_CONFIG, **FAMILY_CONFIGS[family], **overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for seed, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(random_normal(*tensor.shape, seed=seed) / 2)
    return model.to(device)


def compute_logits_and_gradients(family, implementation, device):
    model = create_model(family, implementation, device)
    input_ids = torch.arange(1, 13, device=device).view(2, 6)
    output = model(input_ids, labels=input_ids)
    return [output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))]


@pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret=True)
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_logits_and_gradients_match_the_eager_experts(group, family):
    actual_results = compute_logits_and_gradients(family, "distgemm", group.device)
    expected_results = compute_logits_and_gradients(family, "eager", group.device)
    assert not actual_results[0].equal(expected_results[0])  # Different rounding shows that the kernels ran.
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_an_activation_without_a_kernel_is_rejected():
    model = create_model("mixtral", "distgemm", "cpu", hidden_act="mish")
    with pytest.raises(ValueError, match="activation of MixtralExperts"):
        model(torch.ones(1, 2, dtype=torch.int64))
