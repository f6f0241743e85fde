"""Read a workload from a TOML file or a Hugging Face config.json."""

import codecs
import difflib
import os
import reprlib
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from distgemm.bench.schema import convert_value, make_choice_constraint
from distgemm.bench.workload import Dimension, Workload
from distgemm.file_io import KIB, PathLike, check_size_limit, read_bytes, wrap_parse_errors
from distgemm.models.checkpoint.config import parse_config

MAX_TOML_BYTES = 16 * KIB  # tomllib's time and memory are quadratic in the length of a dotted key


class _ActivationNames(NamedTuple):
    plain: str
    glu: str


# The keys are the names that transformers uses.
_HF_ACTIVATIONS = {
    "relu": _ActivationNames(plain="relu", glu="reglu"),
    "gelu": _ActivationNames(plain="gelu", glu="geglu"),
    "gelu_new": _ActivationNames(plain="gelu_tanh", glu="geglu_tanh"),
    "gelu_fast": _ActivationNames(plain="gelu_tanh", glu="geglu_tanh"),
    "gelu_pytorch_tanh": _ActivationNames(plain="gelu_tanh", glu="geglu_tanh"),
    "silu": _ActivationNames(plain="silu", glu="swiglu"),
    "swish": _ActivationNames(plain="silu", glu="swiglu"),
}
_HF_DTYPES: dict[str, Any] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_HfActivation = Annotated[str, make_choice_constraint(_HF_ACTIVATIONS)]
_HfDtype = Annotated[str, make_choice_constraint(_HF_DTYPES)]


def load_workload(path: PathLike) -> Workload:
    """Read a TOML workload, a Hugging Face config.json, or a model directory that holds one.

    Raises:
        ValueError: the file is malformed or too large. The message names the file, and the key and value at fault.
        OSError: the file cannot be read.
    """
    workload, _ = load_workload_and_config(path)
    return workload


def load_workload_and_config(path: PathLike) -> tuple[Workload, dict[str, Any] | None]:
    """Return what `load_workload` returns, and the content of the config.json, or None for a TOML file."""
    file = Path(path)
    if file.is_dir():
        file /= "config.json"
    with wrap_parse_errors(file):
        data = read_bytes(file)
        starts_with_brace = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")  # a pipe has no suffix
        if file.suffix.lower() == ".json" or starts_with_brace:
            config = parse_config(data)
            return _convert_hf_config(config, _get_model_name(file)), config
        text = check_size_limit(MAX_TOML_BYTES, data).decode("utf-8-sig")
        return _convert_toml_table(tomllib.loads(text), default_name=file.stem), None


def _convert_toml_table(table: dict[str, Any], default_name: str) -> Workload:
    """Build a workload from TOML, with hints for unknown and missing keys. `Workload` validates the values."""
    known_keys = [field.name for field in fields(Workload)]
    for key in table:
        if key not in known_keys:
            matches = difflib.get_close_matches(key.lower(), known_keys, n=1)
            if matches:
                hint = f"did you mean {matches[0]!r}?"
            else:
                hint = f"the keys are {', '.join(known_keys)}, outside any [section]"
            raise ValueError(f"unknown key {reprlib.repr(key)}: {hint}")
    for key, example in (("hidden", 8192), ("intermediate", 28672)):
        if key not in table:
            raise ValueError(f"{key} is missing: add a line such as `{key} = {example}`")
    values = {"name": default_name, **table}
    if "tokens" in table:
        tokens = table["tokens"]
        values["tokens"] = tuple(tokens) if isinstance(tokens, list) else (tokens,)
    return Workload(**values)


def _convert_hf_config(full_config: dict[str, Any], name: str) -> Workload:
    """Build a workload from a config.json. Keys under `text_config` take precedence, and null counts as missing."""
    text_config = full_config.get("text_config")
    merged_config = full_config | text_config if isinstance(text_config, dict) else full_config
    config = {key: value for key, value in merged_config.items() if value is not None}

    num_experts = config.get("n_routed_experts") or config.get("num_local_experts") or config.get("num_experts")
    hidden_key = _find_key(config, "hidden_size", "n_embd")
    hidden_size = convert_value(hidden_key, config[hidden_key], Dimension)
    if hidden_key == "n_embd":
        config.setdefault("n_inner", 4 * hidden_size)
    intermediate_keys = ["intermediate_size", "n_inner", "ffn_dim"]
    if num_experts:
        intermediate_keys.insert(0, "moe_intermediate_size")
    intermediate_size = _read_value(config, Dimension, *intermediate_keys)

    hf_activation = _read_value(config, _HfActivation, "hidden_activation", "hidden_act", "activation_function")
    activation_names = _HF_ACTIVATIONS[hf_activation]
    model_type = str(config.get("model_type"))
    is_gpt_oss = model_type == "gpt_oss"
    # A config does not state whether its MLP is gated. Models with SiLU or experts are, and so is Gemma.
    is_gated = activation_names.plain == "silu" or bool(num_experts) or "gemma" in model_type
    if is_gpt_oss:
        activation = "clamped_swiglu"
    elif is_gated:
        activation = activation_names.glu
    else:
        activation = activation_names.plain

    moe_fields = _read_moe_fields(config, num_experts, intermediate_size) if num_experts else {}
    config.setdefault("torch_dtype", "bfloat16")
    hf_dtype = _read_value(config, _HfDtype, "dtype", "torch_dtype")
    quantization_config = config.get("quantization_config")
    is_fp8 = isinstance(quantization_config, dict) and quantization_config.get("quant_method") == "fp8"
    return Workload(
        name=name,
        hidden=hidden_size,
        intermediate=intermediate_size,
        activation=activation,
        dtype=_HF_DTYPES[hf_dtype],
        format="fp8" if is_fp8 else None,
        bias=config.get("mlp_bias", is_gpt_oss or not is_gated),
        **moe_fields,
    )


def _read_moe_fields(config: dict[str, Any], num_experts: Any, intermediate_size: int) -> dict[str, Any]:
    """Return the MoE fields of a workload, which `Workload` validates."""
    shared_size = config.get("n_shared_experts", 0)
    if isinstance(shared_size, int):
        shared_size *= intermediate_size
    top_k_key = _find_key(config, "num_experts_per_tok", "experts_per_token")
    return {
        "experts": num_experts,
        "top_k": config[top_k_key],
        "groups": config.get("n_group", 1),
        "top_groups": config.get("topk_group", 1),
        "shared": config.get("shared_expert_intermediate_size", shared_size),
    }


def _read_value(config: dict[str, Any], annotation: Any, *keys: str) -> Any:
    """Return the value of the first of `keys` that is present, validated against `annotation`."""
    key = _find_key(config, *keys)
    return convert_value(key, config[key], annotation)


def _find_key(config: dict[str, Any], *keys: str) -> str:
    for key in keys:
        if key in config:
            return key
    raise ValueError(f"{' or '.join(keys)} is missing: add it, or describe the layer in a TOML workload")


def _get_model_name(file: Path) -> str:
    """Name a config.json after its directory, which in the hub's cache is models--owner--name/snapshots/hash."""
    if file.name != "config.json":
        return file.stem
    directories = Path(os.path.abspath(file)).parent.parts
    for directory in directories:
        if directory.startswith("models--"):
            return directory.split("--")[-1]
    return directories[-1]
