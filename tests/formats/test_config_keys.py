"""A quantization config is accepted only if each of its keys is known."""

import json
import re
from pathlib import Path

import pytest
import torch

from distgemm.formats import read_quantized
from distgemm.formats.config_keys import find_unsupported_keys

CONFIG_DIRECTORY = Path(__file__).resolve().parents[2].parent / "shared" / "data" / "configs"
TENSORS = {"m.weight": torch.full((2, 4), 3.0).to(torch.float8_e4m3fn), "m.weight_scale": torch.tensor(0.5)}
FP8 = {"num_bits": 8, "type": "float"}


def build_config(group_overrides=(), **keys):
    config_group = {"targets": ["Linear"], "weights": FP8, "input_activations": FP8, **dict(group_overrides)}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": config_group}, **keys}


def build_transform(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (build_config(new_key=None), "quantization_config.new_key=None"),
        (build_config({"new_key": 1}), "config_groups.all.new_key=1"),
        (build_config({"weights": FP8 | {"new_key": 1}}), "weights.new_key=1"),
        (build_config({"output_activations": FP8}), "output_activations="),
        (build_config({"input_activations": {"num_bits": 6, "type": "int"}}), "input_activations="),
        (build_config(format="marlin-24"), "format='marlin-24'"),
        (build_config(transform_config=build_transform("input")), "transform_config.config_groups.R.apply.0.location"),
        (build_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (build_config(moe_sparsity_config={"method": "novice"}), "moe_sparsity_config"),
        (build_config(kv_cache_scheme={"num_bits": 4, "type": "float"}), "kv_cache_scheme.num_bits=4"),
        (build_config(kv_cache_scheme=FP8 | {"symmetric": False}), "kv_cache_scheme.symmetric=False"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter="),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
    ],
)
def test_a_key_that_is_not_applied_is_rejected_by_name(config, key):
    with pytest.raises(ValueError, match=f"does not apply .*{re.escape(key)}"):
        read_quantized(TENSORS, "m", config)


@pytest.mark.parametrize(
    "config",
    [
        build_config(transform_config=build_transform("weight_input")),
        build_config(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}),
        build_config(kv_cache_scheme=FP8, transform_config={}, sparsity_config={}, moe_sparsity_config=None),
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": {"quant_algo": "FP8"}}},
    ],
)
def test_keys_that_leave_the_function_unchanged_are_accepted(config):
    weight = read_quantized(TENSORS, "m", config)
    assert weight.dequantize().eq(1.5).all()
    assert weight.scheme.activations == "fp8"


def test_the_keys_that_transformers_writes_are_known():
    import transformers

    for name, arguments in (("GPTQ", [4]), ("Awq", []), ("FineGrainedFP8", []), ("FbgemmFp8", []), ("Mxfp4", [])):
        config_class = getattr(transformers, f"{name}Config")
        config = json.loads(config_class(*arguments).to_json_string(use_diff=False))
        assert find_unsupported_keys(config) == []


@pytest.mark.skipif(not CONFIG_DIRECTORY.is_dir(), reason=f"the shared test data is not at {CONFIG_DIRECTORY}")
def test_the_keys_of_published_models_are_known():
    rejected = set()
    for file in CONFIG_DIRECTORY.glob("*.json"):
        document = json.loads(file.read_text())
        configs = [section.get("quantization_config") for section in (document, document.get("text_config", {}))]
        if any(find_unsupported_keys(config) for config in (*configs, document.get("quantization")) if config):
            rejected.add(file.name)
    # These two declare block FP8, and also hold NVFP4 experts.
    assert rejected == {f"nvidia--DeepSeek-V4-{size}-NVFP4_config.json" for size in ("Flash", "Pro")}
