"""`from_pretrained` applies everything that a checkpoint holds or rejects it by name, with linear work."""

import json
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import distgemm as dg
from distgemm.models.checkpoint import safetensors_io
from distgemm.nn.quantized_weight import QuantizedWeight

from ..marks import PROCESSES, isolated_process
from .families import assert_close, assert_shards_match, create_tiny_model
from .test_quantized_models import write_quantized_checkpoint

CHECKPOINT_DIRECTORY = Path(__file__).resolve().parents[2].parent / "shared" / "data" / "checkpoints"
# NVFP4 rounds x to 4 bits, and dynamic scales round it differently from the tool's static ones.
TOLERANCES = {"autoround_awq": 0.01, "llmcompressor_moe_w4a16": 0.03, "llmcompressor_nvfp4": 0.3}
SOURCE_TOLERANCES = {"source_llama": 0.02, "modelopt_nvfp4": 0.4}  # for these, the tool recorded no logits
EXPECTED_ERRORS = {
    "autoround_default": "quant_method='auto-round'",
    "autoround_gptq_8bit": "8-bit gptq",
    "llmcompressor_quip_w4a16": "quantization_config.transform_config",
    "modelopt_fp8_block": "quant_algo='FP8_PB_WO'",
    "modelopt_int4_awq": "pre_quant_scale, quantization_config.quant_algo='W4A16_AWQ'",
    "modelopt_int8_smoothquant": "pre_quant_scale, quantization_config.quant_algo='W8A8_SQ_PER_CHANNEL'",
}


def update_tensors(directory, tensors):
    stored = {name: tensor.clone() for name, tensor in load_file(directory / safetensors_io.WEIGHTS_NAME).items()}
    (directory / safetensors_io.WEIGHTS_NAME).unlink()
    save_file(stored | tensors, directory / safetensors_io.WEIGHTS_NAME)


def update_config(directory, **keys):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@isolated_process
@pytest.mark.skipif(not CHECKPOINT_DIRECTORY.is_dir(), reason=f"the shared test data is not at {CHECKPOINT_DIRECTORY}")
def test_each_real_export_gives_its_tools_logits_or_is_rejected_by_name(group):
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(CHECKPOINT_DIRECTORY / "source_llama")
    for directory in sorted(CHECKPOINT_DIRECTORY.iterdir()):
        if directory.name in EXPECTED_ERRORS:
            with pytest.raises(ValueError, match=re.escape(EXPECTED_ERRORS[directory.name])):
                dg.from_pretrained(directory, group)
            continue
        if directory.name in SOURCE_TOLERANCES:
            input_ids = torch.arange(3, 27).view(2, 12)
            expected = source(input_ids).logits
        else:
            recorded = load_file(directory / "reference.logits")
            input_ids = recorded["input_ids"]
            expected = recorded["in_memory"]
        with torch.no_grad():
            actual = dg.from_pretrained(directory, group)(input_ids).logits
        assert_close(actual.float(), expected.float(), (TOLERANCES | SOURCE_TOLERANCES)[directory.name], directory.name)


@isolated_process
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.down_proj.pre_quant_scale",
        "model.layers.0.mlp.down_proj.bias",
        "model.layers.0.mlp.down_proj.lora_A.weight",
        "model.layers.0.self_attn.sinks",
        "model.layers.1.input_layernorm.weight",
        "score.weight",
    ],
)
def test_an_unused_tensor_is_rejected_by_name(group, tmp_path, name):
    create_tiny_model("qwen3", num_hidden_layers=1).save_pretrained(tmp_path)
    update_tensors(tmp_path, {name: torch.ones(24)})
    with pytest.raises(ValueError, match=f"does not apply {name},"):
        dg.from_pretrained(tmp_path, group)


@isolated_process
def test_tensors_that_no_logit_depends_on_are_skipped(group, tmp_path):
    reference = create_tiny_model("qwen3", num_hidden_layers=1, num_nextn_predict_layers=1)
    reference.save_pretrained(tmp_path)
    ignored_keys = [f"model.layers.0.self_attn.{name}" for name in ("rotary_emb.inv_freq", "k_scale", "masked_bias")]
    tensors = {name: torch.ones(1) for name in (*ignored_keys, "declared.weight")}
    update_tensors(tmp_path, tensors | {"model.layers.0.mlp.down_proj.bias": torch.zeros(24)})
    with mock.patch.object(type(reference), "_keys_to_ignore_on_load_unexpected", ["^declared"]):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the model does not use")
            assert_shards_match(dg.from_pretrained(tmp_path, group), reference, tolerance=0)
        update_tensors(tmp_path, {name: torch.ones(1) for name in ("model.layers.1.enorm.weight", "v_head.weight")})
        with pytest.warns(UserWarning, match="does not use 2 of the checkpoint's tensors"):
            assert_shards_match(dg.from_pretrained(tmp_path, group), reference, tolerance=0)


@pytest.mark.ranks(2, modes=PROCESSES)
@pytest.mark.parametrize("suffix", ["pre_quant_scale", "input_scale", "weight_global_scale"])
def test_a_tensor_of_one_ranks_expert_is_rejected_on_every_rank(group, tmp_path, suffix):
    directory = tmp_path / str(group.rank)
    write_quantized_checkpoint("qwen3_moe", directory)
    name = f"model.layers.1.mlp.experts.4.down_proj.{suffix}"
    update_tensors(directory, {name: torch.ones(128)})
    with pytest.raises(ValueError, match=f"does not apply {name},"):
        dg.from_pretrained(directory, group, group)


@isolated_process
def test_mx_scales_are_range_checked_for_the_whole_stack_of_experts(group, tmp_path):
    write_quantized_checkpoint("gpt_oss", tmp_path)
    name = "model.layers.0.mlp.experts.down_proj_scales"
    scales = load_file(tmp_path / safetensors_io.WEIGHTS_NAME)[name].clone()
    scales[0] = 27
    update_tensors(tmp_path, {name: scales})
    assert dg.from_pretrained(tmp_path, group).model.layers[0].mlp.experts.down_proj.tensor.scales.equal(scales)
    update_tensors(tmp_path, {name: scales.fill_(27)})
    with pytest.raises(ValueError, match=r"down_proj: the largest scale .* is 2\*\*-100"):
        dg.from_pretrained(tmp_path, group)


@isolated_process
def test_hf_quant_config_is_applied_and_checked(group, tmp_path):
    write_quantized_checkpoint("qwen3_moe", tmp_path)
    file = tmp_path / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "pre_quant_scale": True}}))
    with pytest.raises(ValueError, match=r"hf_quant_config.json: quantization.pre_quant_scale=True"):
        dg.from_pretrained(tmp_path, group)
    update_config(tmp_path, quantization_config=None)
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}))
    modules = dg.from_pretrained(tmp_path, group).modules()
    assert {module.tensor.scheme.activations for module in modules if isinstance(module, QuantizedWeight)} == {"nvfp4"}


@isolated_process
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_without_a_dtype_in_the_config_the_stored_weights_decide(group, tmp_path, dtype):
    write_quantized_checkpoint("gpt_oss", tmp_path)
    stored = load_file(tmp_path / safetensors_io.WEIGHTS_NAME)
    converted = {name: tensor.to(dtype) for name, tensor in stored.items() if tensor.is_floating_point()}
    update_tensors(tmp_path, converted | {"model.norm.weight": stored["model.norm.weight"].clone()})
    update_config(tmp_path, dtype=None)
    model = dg.from_pretrained(tmp_path, group)
    assert model.dtype == model.model.layers[0].mlp.experts.down_proj.tensor.dtype == dtype
    assert dg.from_pretrained(tmp_path, group, dtype=torch.float32).dtype == torch.float32


def count_calls(function):
    """Return how many Python and C functions `function` calls."""
    count = 0

    def record_event(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(record_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@isolated_process
def test_the_work_is_linear_in_the_tensor_count(group, tmp_path):
    counts = []
    for layer_count in (2, 2, 4, 8):  # the first load also fills caches
        create_tiny_model("mixtral", num_hidden_layers=layer_count).save_pretrained(tmp_path)
        with mock.patch.object(safetensors_io, "safe_open", wraps=safetensors_io.safe_open) as safe_open:
            counts.append(count_calls(lambda: dg.from_pretrained(tmp_path, group)))
        assert safe_open.call_count == 1  # it parses the whole header, in native code
    assert counts[3] - counts[2] <= 2.05 * (counts[2] - counts[1])


def test_unaligned_and_empty_tensors_are_read_and_a_replaced_file_is_rejected(tmp_path):
    header = {
        "flag": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
        "values": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
        "empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [9, 9]},
    }
    data = b"\x07" + torch.tensor([1.5, -2.0]).numpy().tobytes()
    (tmp_path / safetensors_io.WEIGHTS_NAME).write_bytes(
        (256).to_bytes(8, "little") + json.dumps(header).encode().ljust(256) + data
    )
    checkpoint = safetensors_io.SafetensorsCheckpoint(tmp_path)
    assert [checkpoint[name].tolist() for name in header] == [7, [1.5, -2.0], []]
    save_file({"values": torch.zeros(100)}, tmp_path / safetensors_io.WEIGHTS_NAME)
    with pytest.raises(ValueError, match="changed while it was being loaded"):
        checkpoint["values"]
