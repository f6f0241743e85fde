"""A block whose results sharding or fusing would change stays replicated, on all ranks and with a warning."""

import copy
import re
from types import MethodType

import pytest
import torch
from torch import nn

import distgemm as dg
from distgemm.models.sharding_plan import ShardingPlan
from distgemm.models.verification import surrogates, trials

from ..marks import PROCESSES
from .families import assert_close, assert_logits_and_gradients_match, create_tiny_model, draw_input_ids

pytestmark = pytest.mark.ranks(2, modes=PROCESSES)


def build_gemma3n(device):
    """Layer 0 has a sparse MLP, and layer 2 reuses the keys and values of layer 1."""
    sizes = {"head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 53, "laurel_rank": 4}
    layers = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3}
    return create_tiny_model(
        "gemma3n_text", device, activation_sparsity_pattern=[0.95, 0.0, 0.0], **sizes, **layers
    ).eval()


def parallelize_copy(reference, group):
    """Return a sharded copy, which must have warned exactly once of its replicated blocks."""
    with pytest.warns(UserWarning, match="stay replicated") as caught:
        model = dg.parallelize(copy.deepcopy(reference), group)
    (warning,) = (record for record in caught if "stay replicated" in str(record.message))
    path, reason = next(iter(model.replicated_blocks.items()))
    assert re.search(rf"{path}.*: {re.escape(reason)}", str(warning.message))
    assert warning.filename == __file__
    return model


def is_sharded(linear):
    return linear.weight.placements[0].is_shard()


class CustomMLP(nn.Module):
    """This is Llama's MLP, with `variant` selecting an operation between the layers."""

    def __init__(self, mlp, variant, layer_idx):
        super().__init__()
        self.gate_proj = mlp.gate_proj
        self.up_proj = mlp.up_proj
        self.down_proj = mlp.down_proj
        self.variant = variant
        self.layer_idx = layer_idx

    def forward(self, x):
        features = self.gate_proj(x).tanh() * self.up_proj(x)
        if self.variant == "softmax in odd layers" and self.layer_idx % 2:
            features = features.softmax(-1)
        if self.variant == "mean in training" and self.training:
            features = features - features.mean(-1, keepdim=True)
        if self.variant == "mean in backward":
            mean = features.mean(-1, keepdim=True)
            features = features + (mean - mean.detach())
        if self.variant == "fixed width":
            features = features.view(*x.shape[:-1], 96)
        if self.variant == "input scale":
            features = features * x[..., :1]
        return self.down_proj(features)


def test_gemma3n_replicates_only_its_sparse_mlp(group, tmp_path):
    reference = build_gemma3n(group.device)
    ids = draw_input_ids(group.device)
    expected = reference(ids).logits
    if group.rank == 0:
        reference.save_pretrained(tmp_path)
    parallelized = parallelize_copy(reference, group)
    with pytest.warns(UserWarning, match=r"model\.layers\.0\.mlp \(Gemma3nTextMLP\).* changes its output"):
        loaded = dg.from_pretrained(tmp_path, group)
    for model in (parallelized, loaded):
        assert list(model.replicated_blocks) == ["model.layers.0.mlp"]
        assert [is_sharded(layer.mlp.down_proj) for layer in model.model.layers] == [False, True, True]
        assert all(is_sharded(layer.self_attn.o_proj) for layer in model.model.layers)
        assert_close(model(ids).logits, expected)


def test_blocks_that_share_keys_and_values_are_replicated_together(group):
    reference = build_gemma3n(group.device)
    reference.model.layers[2].self_attn.unused = nn.Linear(2, 2, device=group.device)
    model = parallelize_copy(reference, group)
    assert "unused.weight has no style" in model.replicated_blocks["model.layers.2.self_attn"]
    assert "shares state with model.layers.2.self_attn" in model.replicated_blocks["model.layers.1.self_attn"]
    assert_close(model(draw_input_ids(group.device)).logits, reference(draw_input_ids(group.device)).logits)


def test_per_head_norms_that_the_plan_omits_are_sharded(group):
    experts = {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
    reference = create_tiny_model("glm4_moe", group.device, use_qk_norm=True, head_dim=8, **experts)
    model = dg.parallelize(copy.deepcopy(reference), group)
    assert model.replicated_blocks == {}
    assert is_sharded(model.model.layers[0].self_attn.q_proj)
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


def test_custom_blocks_stay_replicated_only_where_they_differ(group):
    variants = ["softmax in odd layers"] * 2 + ["mean in training", "mean in backward", "fixed width", "input scale"]
    reference = create_tiny_model("llama", group.device, num_hidden_layers=len(variants))
    for index, layer in enumerate(reference.model.layers):
        layer.mlp = CustomMLP(layer.mlp, variants[index], index)
    model = parallelize_copy(reference, group)
    expected_reasons = {
        "model.layers.1.mlp": "changes its output$",
        "model.layers.2.mlp": "changes its output in training mode",
        "model.layers.3.mlp": "changes the gradient",
        "model.layers.4.mlp": "raised RuntimeError",
        "model.layers.5.mlp": "changes the gradient of its input",
    }
    assert model.replicated_blocks.keys() == expected_reasons.keys()
    for path, pattern in expected_reasons.items():
        assert re.search(pattern, model.replicated_blocks[path])
    assert is_sharded(model.model.layers[0].mlp.down_proj)
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


def test_fused_replacements_that_compute_something_else_are_not_used(group):
    from transformers.models.llama import modeling_llama

    class SiLU(nn.Module):
        def forward(self, x):
            return x.tanh()

    class OffsetNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return modeling_llama.LlamaRMSNorm.forward(self, x) + 1

        forward.__wrapped__ = modeling_llama.LlamaRMSNorm.forward  # as a decorator sets it

    reference = create_tiny_model("qwen3_moe", group.device)
    reference.model.layers[0].mlp.act_fn = SiLU()
    reference.model.layers[1].mlp.experts.act_fn = SiLU()
    reference.model.norm.__class__ = OffsetNorm
    model = parallelize_copy(reference, group)
    assert list(model.replicated_blocks) == ["model.layers.0.mlp", "model.layers.1.mlp.experts", "model.norm"]
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


def test_a_rotary_embedding_that_differs_only_at_the_models_head_size_is_not_replaced(group):
    from transformers.models.llama import modeling_llama

    def rotate_first_eight(q, k, cos, sin):
        rotated = modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)
        return [torch.cat([new[..., :8], old[..., 8:]], -1) for new, old in zip(rotated, (q, k), strict=True)]

    reference = create_tiny_model("mistral", group.device, num_hidden_layers=1, head_dim=12)
    attention = reference.model.layers[0].self_attn
    attention.__class__ = type("PartialAttention", (type(attention),), {})  # sharded classes are cached
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.models.mistral.modeling_mistral.apply_rotary_pos_emb", rotate_first_eight)
        model = parallelize_copy(reference, group)
        assert list(model.replicated_blocks) == ["model.layers.0.self_attn"]
        assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


def test_an_error_on_one_rank_replicates_the_block_on_all(group):
    def forward(self, x):
        if group.rank == 1 and x.dtype == torch.float64:
            raise KeyError("only on rank 1")
        return type(self).forward(self, x)

    reference = create_tiny_model("llama", group.device)
    mlp = reference.model.layers[1].mlp
    mlp.forward = MethodType(forward, mlp)
    model = parallelize_copy(reference, group)
    assert model.replicated_blocks == {"model.layers.1.mlp": "its verification raised KeyError: 'only on rank 1'"}
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


def test_attention_whose_arguments_cannot_be_recorded_stays_replicated(group):
    def forward(self, *args, **kwargs):
        raise TypeError("pass inputs_embeds")

    reference = create_tiny_model("llama", group.device, num_hidden_layers=1)
    reference.model.embed_tokens.forward = MethodType(forward, reference.model.embed_tokens)
    model = parallelize_copy(reference, group)
    assert list(model.replicated_blocks) == ["model.layers.0.self_attn"]
    assert "cannot be verified" in model.replicated_blocks["model.layers.0.self_attn"]
    embeddings = reference.model.embed_tokens.weight[None, :4]
    assert_close(model(inputs_embeds=embeddings).logits, reference(inputs_embeds=embeddings).logits)


def test_verification_leaves_generators_hooks_and_weights_unchanged(group):
    def get_generator_states():
        states = [torch.get_rng_state()]
        return [*states, torch.cuda.get_rng_state(group.device)] if group.device.type == "cuda" else states

    model = create_tiny_model("gpt2", group.device, attn_pdrop=0.5, resid_pdrop=0.5)
    hook_calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: hook_calls.append(module))
    expected_weights = copy.deepcopy(model.state_dict())
    expected_states = get_generator_states()
    with torch.inference_mode(), torch.autocast(group.device.type, torch.bfloat16):
        assert ShardingPlan(model, group, None).replicated_blocks == {}
    assert not hook_calls
    assert all(len(module._forward_pre_hooks) == 1 and module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(get_generator_states(), expected_states, rtol=0, atol=0)


# Llama has attention, an MLP and a norm. DeepSeek-V3 has attention, two MLP widths, experts and three norm widths.
@pytest.mark.parametrize(("family", "distinct_block_count"), [("llama", 3), ("deepseek_v3", 7)])
def test_full_size_layers_need_one_small_trial_for_each_distinct_block(group, family, distinct_block_count):
    from transformers import AutoConfig, AutoModelForCausalLM

    def build_surrogate(*args):
        surrogate = surrogates.build_surrogate(*args)
        surrogate_bytes.append(sum(parameter.nbytes for parameter in surrogate.parameters()))
        return surrogate

    surrogate_bytes = []
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "build_surrogate", build_surrogate)
        assert ShardingPlan(model, group, None).replicated_blocks == {}
    assert len(surrogate_bytes) == 2 * distinct_block_count
    assert max(surrogate_bytes) < 2**24
