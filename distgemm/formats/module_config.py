"""This module finds the settings of one module in a model's `quantization_config`."""

import re
from typing import Any

from distgemm.formats.config_keys import MODELOPT_ACTIVATIONS, Config, reject_unsupported
from distgemm.formats.schemes import FORMATS, FP8

ACTIVATION_FORMATS = {  # by the type, num_bits and group_size of compressed-tensors' `input_activations`
    ("int", 8, None): "int8",
    ("int", 4, None): "int4",
    ("float", 8, None): "fp8",
    ("float", 8, 32): "mxfp8",
    ("float", 4, 32): "mxfp4",
    ("float", 4, 16): "nvfp4",
}


def find_config_group(name: str, config: Config) -> Config:
    """Return the compressed-tensors config group that targets the module by name, or else by class, or else {}."""
    config_groups = config.get("config_groups", {}).values()
    groups_by_target = [(target, group) for group in config_groups for target in group["targets"]]
    named_group = next((group for target, group in groups_by_target if _matches_target(name, target)), None)
    return named_group or next((group for target, group in groups_by_target if target == "Linear"), {})


def _matches_target(name: str, target: str) -> bool:
    if target == name:
        return True
    return target.startswith("re:") and re.match(target.removeprefix("re:"), name) is not None


def find_activation_format(name: str, config_group: Config, config: Config, weight_format: str) -> str | None:
    """Return the format that the checkpoint quantizes x to. distgemm's scales for x are always dynamic and symmetric.

    Raises:
        ValueError: `weight_format` does not support that format.
    """
    activations: str | None
    if config_group:
        inputs = config_group.get("input_activations")
        if not inputs:
            return None
        # With a plain 8-bit weight, the weight's scaling determines that of x.
        group_size = None if weight_format in (*FP8, "int8") else inputs.get("group_size")
        activations = ACTIVATION_FORMATS.get((inputs.get("type"), inputs.get("num_bits"), group_size), "unknown")
        setting = f"input_activations={inputs}"
    elif config.get("quant_method") == "fp8":
        return weight_format
    else:
        algorithm = _find_modelopt_algorithm(name, config)
        activations = MODELOPT_ACTIVATIONS.get(algorithm)
        setting = f"quant_algo={algorithm!r}"
    if activations not in FORMATS[weight_format].activations:
        reject_unsupported([f"{setting} to {weight_format} weights"])
    return activations


def _find_modelopt_algorithm(name: str, config: Config) -> Any:
    """Return the algorithm of the innermost entry of `quantized_layers` that holds the module, or else the model's."""
    layers = config.get("quantized_layers") or {}
    while name and name not in layers:
        name = name.rpartition(".")[0]
    return layers.get(name, config).get("quant_algo")
