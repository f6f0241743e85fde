"""Quantized checkpoints are written here from each format's definition, and compared with their dequantized values."""

import json
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

import distgemm as dg
from distgemm.nn.quantized_weight import QuantizedWeight

from ..marks import PROCESSES
from .families import assert_close, create_tiny_model, draw_input_ids, list_ep_options

MODEL_SIZES = {"hidden_size": 64, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR_KEY_PATTERN = r"(_proj|mqa|\.w\d)\.weight"
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def draw_fp8_weight(key, shape):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand([math.ceil(size / 128) for size in shape]) / 8
    expanded_scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    return {key: codes, f"{key}_scale_inv": scales}, codes.float() * expanded_scales


def pack_int4_into_int32(codes):
    return (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)


def pack_fp4_into_bytes(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def draw_gptq_weight(key, shape):
    codes = torch.randint(16, shape)
    zeros = torch.randint(6, 10, (shape[0], shape[1] // 32))
    scales = (torch.rand(zeros.shape) / 30).half()
    prefix = key.removesuffix(".weight")
    components = {
        f"{prefix}.qweight": pack_int4_into_int32(codes).T.contiguous(),
        f"{prefix}.qzeros": pack_int4_into_int32(zeros.T - 1).contiguous(),
        f"{prefix}.scales": scales.T.contiguous(),
    }
    return components, (codes - zeros.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1)


def draw_mxfp4_weight(key, shape):
    codes = torch.randint(16, (shape[0], shape[2], shape[1] // 32, 32))
    scales = torch.randint(121, 124, codes.shape[:3])
    components = {f"{key}_blocks": pack_fp4_into_bytes(codes), f"{key}_scales": scales.byte()}
    return components, (E2M1_VALUES[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT.contiguous()


def draw_nvfp4_weight(key, shape):
    codes = torch.randint(16, shape)
    # Gate and up get different global scales, which merging them must preserve.
    global_scale = torch.tensor(2.0 if "up_proj" in key else 1.0)
    scales = 2.0 ** torch.randint(-6, -3, (shape[0], shape[1] // 16))
    components = {
        key: pack_fp4_into_bytes(codes),
        f"{key}_scale": scales.to(torch.float8_e4m3fn),
        f"{key}_scale_2": global_scale,
    }
    return components, E2M1_VALUES[codes] * scales.repeat_interleave(16, 1) * global_scale


class QuantizedCase(NamedTuple):
    """A case says how one family's checkpoint is quantized."""

    draw_weight: Callable  # It returns a random weight's component tensors by key, and its dequantized values.
    key_pattern: str  # of the weights that are quantized
    quantization_config: dict
    overrides: dict


CASES = {
    "llama": QuantizedCase(
        draw_weight=draw_gptq_weight,
        key_pattern=LINEAR_KEY_PATTERN,
        quantization_config=GPTQ_CONFIG,
        overrides={"head_dim": 32, "num_key_value_heads": 1, "attention_bias": True},
    ),
    "mixtral": QuantizedCase(
        draw_weight=draw_gptq_weight,
        key_pattern=LINEAR_KEY_PATTERN,
        quantization_config=GPTQ_CONFIG,
        overrides={"head_dim": 32},
    ),
    "gpt_oss": QuantizedCase(
        draw_weight=draw_mxfp4_weight,
        key_pattern=r"experts\.\w+_proj$",
        quantization_config={"quant_method": "mxfp4"},
        overrides={},
    ),
    "qwen3_moe": QuantizedCase(
        draw_weight=draw_nvfp4_weight,
        key_pattern=LINEAR_KEY_PATTERN,
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"},
        overrides={"head_dim": 32, "moe_intermediate_size": 128, "num_hidden_layers": 2},
    ),
    "deepseek_v3": QuantizedCase(
        draw_weight=draw_fp8_weight,
        key_pattern=LINEAR_KEY_PATTERN,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
        overrides={"num_key_value_heads": 4, "v_head_dim": 64, "moe_intermediate_size": 256, "num_hidden_layers": 2},
    ),
}


def write_quantized_checkpoint(family, directory, **overrides):
    """Write a quantized checkpoint to `directory`, and return an unsharded model with its dequantized values."""
    from transformers.core_model_loading import revert_weight_conversion

    case = CASES[family]
    model = create_tiny_model(family, **MODEL_SIZES | case.overrides | overrides)
    model.config.save_pretrained(directory)
    quantized_tensors = {}
    dequantized_tensors = {}
    torch.manual_seed(0)
    for key, tensor in sorted(revert_weight_conversion(model, model.state_dict()).items()):
        if re.search(case.key_pattern, key):
            components, dequantized_tensors[key] = case.draw_weight(key, tensor.shape)
            quantized_tensors |= components
        else:
            quantized_tensors[key] = tensor.clone()
            dequantized_tensors[key] = quantized_tensors[key]

    weights_file = directory / "model.safetensors"
    save_file(dequantized_tensors, weights_file)
    reference = type(model).from_pretrained(directory)
    weights_file.unlink()  # The reference may still map it.
    save_file(quantized_tensors, weights_file)
    config = reference.config.to_dict() | {"quantization_config": case.quantization_config}
    (directory / "config.json").write_text(json.dumps(config))
    return reference


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", CASES)
@pytest.mark.filterwarnings("error:the model does not use")
def test_a_quantized_checkpoint_gives_the_logits_of_its_dequantized_values(group, family, tmp_path):
    directory = tmp_path / str(group.rank)
    reference = write_quantized_checkpoint(family, directory).to(group.device)
    input_ids = draw_input_ids(group.device)
    expected_logits = reference(input_ids).logits
    tolerance = 1e-4 if group.device.type == "cpu" else 5e-3
    for ep in list_ep_options(family, group):
        model = dg.from_pretrained(directory, group, ep)
        weights = [module for module in model.modules() if isinstance(module, QuantizedWeight)]
        assert sum(weight.tensor.numel() for weight in weights) > 0.35 * reference.num_parameters()
        for weight in weights:  # FP8 would quantize the activations too.
            weight.tensor = weight.tensor.with_activations(None)
        assert_close(model(input_ids).logits, expected_logits, tolerance)
    with pytest.raises(ValueError, match="is quantized, and cannot be saved"):
        dg.save_pretrained(model, tmp_path)


@pytest.mark.ranks(2, modes=PROCESSES)
def test_a_shard_boundary_inside_a_quantization_group_is_rejected(group, tmp_path):
    directory = tmp_path / str(group.rank)
    write_quantized_checkpoint("llama", directory, head_dim=8)
    message = r"o_proj.weight with tp.size=2: .* sharded as \[16, 16\], .* groups of 32; use tp.size in \[1\]"
    with pytest.raises(ValueError, match=message):
        dg.from_pretrained(directory, group)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_a_model_quantized_in_place_stays_accurate_and_compiles(group, family):
    overrides = {"num_hidden_layers": 1, "num_experts_per_tok": 6}
    reference = create_tiny_model(family, group.device, **overrides).eval()
    model = dg.parallelize(create_tiny_model(family, **overrides), group).quantize("int8", activations=None).eval()
    input_ids = draw_input_ids(group.device)
    with torch.no_grad():
        actual = model(input_ids).logits
        expected = reference(input_ids).logits
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 3e-2
        compiled_model = torch.compile(model, fullgraph=True, backend="eager")
        assert_close(compiled_model(input_ids, use_cache=False).logits, actual)
