"""This module reads a checkpoint's config files, and builds the model that they describe on the meta device."""

import math
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from distgemm.file_io import PARSE_ERRORS, parse_json_object, read_bytes, wrap_parse_errors
from distgemm.formats.config_keys import Config, find_unsupported_keys

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
MODELOPT_CONFIG_NAME = "hf_quant_config.json"

# transformers builds a list or a module for each of these counts, even on the meta device, so they are bounded.
MAX_COUNT_BY_KEY_PATTERN = {
    r"(n|num)_\w*(layers?|blocks)|\w*coder_layers|depth": 2**10,
    r"(n|num)_\w*(experts|heads?|groups?)": 2**14,
    r"num_labels": 2**17,
}


def parse_config(data: bytes) -> dict[str, Any]:
    """Parse a config file, or raise ValueError if it is malformed, or has a NaN or an excessive count at any depth."""
    config = parse_json_object(data)
    _check_config_value(config, key="")
    return config


def _check_config_value(value: Any, key: str) -> None:
    if isinstance(value, dict):
        for item_key, item in value.items():
            _check_config_value(item, item_key)
    elif isinstance(value, list):
        for item in value:
            _check_config_value(item, key)
    elif isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{key} is nan")
    elif isinstance(value, int):
        for key_pattern, max_count in MAX_COUNT_BY_KEY_PATTERN.items():
            if value > max_count and re.fullmatch(key_pattern, key):
                raise ValueError(f"{key} is {value}, and at most {max_count} are allowed")


def _wrap_config_errors(file: Path) -> AbstractContextManager[None]:
    """Return a context that turns whatever transformers raises for an invalid config into a ValueError about `file`."""
    from huggingface_hub.errors import StrictDataclassError

    return wrap_parse_errors(file, error_types=(*PARSE_ERRORS, StrictDataclassError, RuntimeError, AssertionError))


def read_config(directory: Path, settings: dict[str, Any]) -> Any:
    """Return transformers' config for the directory's config.json, with `settings` applied."""
    from transformers import CONFIG_MAPPING

    file = directory / CONFIG_NAME
    with _wrap_config_errors(file):
        document = parse_config(read_bytes(file))
        model_type = document.get("model_type")
        if model_type not in CONFIG_MAPPING:
            raise ValueError(f"its model_type is {model_type!r}, which transformers does not know")
        config, unused_settings = CONFIG_MAPPING[model_type].from_dict(document, return_unused_kwargs=True, **settings)
        if unused_settings:
            raise ValueError(f"{type(config).__name__} has no setting {min(unused_settings)!r}")
    return config


def read_quantization_config(directory: Path, config: Any) -> tuple[Config, list[str]]:
    """Return a checkpoint's quantization config, and the unsupported keys in all the files that describe it.

    config.json takes precedence over ModelOpt's hf_quant_config.json, which is all that older exports have.
    """
    candidates = [
        (key, getattr(owner, key, None))
        for owner in (config.get_text_config(), config)
        for key in ("quantization_config", "compression_config")  # The second is compressed-tensors' older name.
    ]
    unsupported_keys = []
    modelopt_file = directory / MODELOPT_CONFIG_NAME
    if modelopt_file.exists():
        with wrap_parse_errors(modelopt_file):
            document = parse_config(read_bytes(modelopt_file))
            modelopt_config = {"quant_method": "modelopt", **document["quantization"]}
        candidates.append((f"{MODELOPT_CONFIG_NAME}: quantization", modelopt_config))
        unknown_keys = sorted(document.keys() - {"producer", "quantization"})
        unsupported_keys += [f"{MODELOPT_CONFIG_NAME}: {key}" for key in unknown_keys]
    configs_by_path = {path: candidate for path, candidate in candidates if candidate}
    for path, candidate in configs_by_path.items():
        unsupported_keys += find_unsupported_keys(candidate, path)
    return next(iter(configs_by_path.values()), {}), unsupported_keys


def create_meta_model(directory: Path, config: Any, dtype: torch.dtype, attn_implementation: str | None) -> Any:
    """Build the model on the meta device, with the directory's generation config. No remote code is run."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    with _wrap_config_errors(directory / CONFIG_NAME), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attn_implementation, trust_remote_code=False
        )
    generation_file = directory / GENERATION_CONFIG_NAME
    if generation_file.exists():
        with _wrap_config_errors(generation_file):
            model.generation_config = GenerationConfig.from_dict(parse_config(read_bytes(generation_file)))
    return model
