"""Workloads from TOML files and Hugging Face configs, and their validation errors."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgemm.bench.workload import Workload
from distgemm.bench.workload_files import load_workload

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
REQUIRED_KEYS = "hidden = 64\nintermediate = 256\n"
LLAMA_CONFIG = {"hidden_size": 64, "intermediate_size": 256, "hidden_act": "silu", "torch_dtype": "float16"}


def write_and_load(directory, content, name="layer.toml"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_workload(directory / name)


def test_the_shipped_configs_load():
    loaded = {path.stem: load_workload(path) for path in CONFIG_DIRECTORY.glob("*.toml")}
    assert loaded["llama-3.1-70b"] == Workload(
        "llama-3.1-70b",
        hidden=8192,
        intermediate=28672,
        activation="swiglu",
        tokens=(8192,),
        ranks=8,
        heads=64,
        kv_heads=8,
        vocabulary=128256,
        dtype="bf16",
        format=None,
        bias=False,
    )
    assert loaded["llama-3.1-70b-fp8"].format == "fp8"


def test_every_key_is_read_from_a_file_saved_on_windows(tmp_path):
    text = REQUIRED_KEYS + 'name = "é"\nactivation = "gelu"\ntokens = 5\nranks = 3\ndtype = "fp16"\nformat = "fp8"\n'
    text += "bias = true\nsequence_parallel = false\n"
    loaded = write_and_load(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert loaded == Workload(
        "é",
        hidden=64,
        intermediate=256,
        activation="gelu",
        tokens=(5,),
        ranks=3,
        dtype="fp16",
        format="fp8",
        bias=True,
        sequence_parallel=False,
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA_CONFIG, {"dtype": "fp16"}),
        ({"n_embd": 64, "n_inner": None, "activation_function": "gelu_new"}, {"activation": "gelu_tanh", "bias": True}),
        ({**LLAMA_CONFIG, "dtype": "bfloat16", "mlp_bias": True}, {"bias": True}),
        ({**LLAMA_CONFIG, "quantization_config": {"quant_method": "fp8"}}, {"dtype": "fp16", "format": "fp8"}),
        (
            {**LLAMA_CONFIG, "intermediate_size": 9, "moe_intermediate_size": 256, "n_shared_experts": 2}
            | {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
            {"dtype": "fp16", "experts": 16, "top_k": 3, "groups": 4, "top_groups": 2, "shared": 512},
        ),
        (
            {**LLAMA_CONFIG, "model_type": "gpt_oss", "num_local_experts": 32, "num_experts_per_tok": 4},
            {"dtype": "fp16", "experts": 32, "top_k": 4, "activation": "clamped_swiglu", "bias": True},
        ),
        (
            {
                "hidden_size": 7,
                "text_config": {**LLAMA_CONFIG, "model_type": "gemma3_text", "hidden_activation": "gelu_pytorch_tanh"},
            },
            {"activation": "geglu_tanh", "dtype": "fp16"},
        ),
    ],
    ids=["llama", "gpt2", "new dtype key", "fp8", "deepseek", "gpt-oss", "nested"],
)
def test_a_model_directory_is_read_as_a_workload(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_workload(tmp_path) == Workload(tmp_path.name, hidden=64, intermediate=256, tokens=(8192,), **expected)


def test_a_model_in_the_hub_cache_is_named_after_its_repository(tmp_path):
    snapshot = tmp_path / "models--Qwen--Qwen3-8B" / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    assert write_and_load(snapshot, json.dumps(LLAMA_CONFIG), "config.json").name == "Qwen3-8B"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REQUIRED_KEYS + "token = 5", "unknown key 'token': did you mean 'tokens'"),
        ("[model]\n" + REQUIRED_KEYS, "unknown key 'model': the keys are name, hidden"),
        ("", "hidden is missing"),
        ('hidden = "64"\nintermediate = 1', "hidden is '64': expected an integer"),
        ("hidden = true\nintermediate = 1", "hidden is True"),
        ("hidden = 1\nintermediate = 9999999999", "intermediate is 9999999999: expected an integer from 1 to"),
        (REQUIRED_KEYS + "tokens = [8, 0]", "tokens is 0"),
        (REQUIRED_KEYS + "tokens = []", "tokens is"),
        (REQUIRED_KEYS + "ranks = -2", "ranks is -2"),
        (REQUIRED_KEYS + 'dtype = "bfloat16"', "dtype is 'bfloat16': expected one of bf16"),
        (REQUIRED_KEYS + 'format = "int3"', "format is 'int3'"),
        (REQUIRED_KEYS + 'bias = "no"', "bias is 'no': expected true or false"),
        (REQUIRED_KEYS + "activation = swiglu", "not valid TOML.*line 3"),
        (b"\xff\xfe\x00", "not UTF-8"),
        ('{"hidden_size": 64,', "not valid JSON"),
        ('{"hidden_size": 64}', "intermediate_size or n_inner or ffn_dim is missing"),
        (json.dumps({**LLAMA_CONFIG, "hidden_act": "relu2"}), "hidden_act is 'relu2'"),
        (json.dumps({**LLAMA_CONFIG, "num_experts": 128}), "num_experts_per_tok or experts_per_token is missing"),
        (json.dumps({**LLAMA_CONFIG, "num_hidden_layers": 10**9}), "num_hidden_layers is 1000000000, and at most 1024"),
        (REQUIRED_KEYS + "name = 7", "name is 7: expected one line of text"),
        (REQUIRED_KEYS + 'name = "a\\nb"', "name is 'a.nb': expected one line of text"),
        (REQUIRED_KEYS + "heads = 3", "heads is 3: expected a multiple of kv_heads"),
        (REQUIRED_KEYS + 'experts = 8\ntop_k = 2\nactivation = "relu"', "activation is 'relu': expected one of reglu"),
        (REQUIRED_KEYS + "top_k = 2", "experts is missing"),
        (REQUIRED_KEYS + "experts = 8", "top_k is None"),
        (REQUIRED_KEYS + "experts = 8\ntop_k = 9", "top_k must be from 1 to 8"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_value(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"layer.toml: .*{message}"):
        write_and_load(tmp_path, content)


def test_a_directory_without_a_config_raises_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="config.json"):
        load_workload(tmp_path)


@given(
    st.sampled_from(list(LLAMA_CONFIG)),
    st.recursive(
        st.floats() | st.integers(max_value=0),
        lambda children: st.lists(children) | st.dictionaries(st.text(), children),
        max_leaves=3,
    ),
)
def test_a_value_of_the_wrong_type_is_rejected_by_key(tmp_path_factory, key, value):
    with pytest.raises(ValueError, match=f"{key} is"):
        write_and_load(tmp_path_factory.getbasetemp(), json.dumps({**LLAMA_CONFIG, key: value}), "config.json")
