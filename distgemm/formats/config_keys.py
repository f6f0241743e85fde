"""This module lists every key of a `quantization_config` that the checkpoint readers accept.

A key is accepted if a reader applies it, or if it cannot change the function that the stored tensors define: it
records how they were calibrated, selects another library's kernel, or repeats what their dtypes and shapes say.
"""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

Config = Mapping[str, Any]
# A check takes a key's path and value, and returns "path=value" for each unsupported entry.
Check = Callable[[str, Any], list[str]]

MAX_LISTED_NAMES = 5


def _report_unsupported(path: str, value: Any) -> list[str]:
    return [f"{path}={reprlib.repr(value)}"]


def _allow_any(path: str, value: Any) -> list[str]:
    return []


def _allow_empty(path: str, value: Any) -> list[str]:
    return _report_unsupported(path, value) if value else []


def _allow_values(*values: Any) -> Check:
    return lambda path, value: [] if value is None or value in values else _report_unsupported(path, value)


def _allow_keys(unchecked: str, **checks: Check) -> Check:
    """Return a check of a JSON object. `unchecked` lists, separated by whitespace, the keys that take any value."""
    checks = dict.fromkeys(unchecked.split(), _allow_any) | checks

    def check(path: str, value: Any) -> list[str]:
        if not isinstance(value, Mapping):
            return [] if value is None else _report_unsupported(path, value)
        unsupported = []
        for key, item in value.items():
            check_item = checks.get(key, _report_unsupported)
            unsupported += check_item(f"{path}.{key}", item)
        return unsupported

    return check


def _allow_items(check_item: Check) -> Check:
    """Return a check of every item of a JSON array, or of an object whose keys are arbitrary names."""

    def check(path: str, value: Any) -> list[str]:
        if not isinstance(value, Mapping | list):
            return [] if value is None else _report_unsupported(path, value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [problem for key, item in items for problem in check_item(f"{path}.{key}", item)]

    return check


# compressed-tensors, and ModelOpt's exports in the same schema.
_QUANTIZATION_ARGUMENTS = _allow_keys(
    "num_bits symmetric group_size block_structure dynamic actorder scale_dtype zp_dtype observer observer_kwargs",
    type=_allow_values("int", "float"),
    strategy=_allow_values("tensor", "channel", "group", "block", "token", "tensor_group"),
    sub_block_structure=_allow_empty,
)
_COMPRESSION_FORMAT = _allow_values(
    "dense",
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
)
_CONFIG_GROUPS = _allow_items(
    _allow_keys(
        "targets",
        weights=_QUANTIZATION_ARGUMENTS,
        input_activations=_QUANTIZATION_ARGUMENTS,
        output_activations=_allow_empty,
        format=_COMPRESSION_FORMAT,
    )
)
# A transform of a weight's own input or output is already folded into the stored weight. Others apply at run time.
_FOLDED_TRANSFORM = _allow_keys(
    "type randomize requires_grad head_dim block_size precision",
    apply=_allow_items(_allow_keys("targets ignore inverse", location=_allow_values("weight_input", "weight_output"))),
)

# An FP8 KV cache only quantizes keys and values, and no weight depends on it. The cache stays in the model's dtype.
_FP8_CACHE_NAME = _allow_values("FP8")
_FP8_CACHE_ARGUMENTS = _allow_keys(
    "strategy group_size block_structure dynamic actorder scale_dtype zp_dtype observer observer_kwargs",
    num_bits=_allow_values(8),
    type=_allow_values("float"),
    symmetric=_allow_values(True),
    sub_block_structure=_allow_empty,
)


def _check_kv_cache_scheme(path: str, value: Any) -> list[str]:
    check = _FP8_CACHE_NAME if isinstance(value, str) else _FP8_CACHE_ARGUMENTS
    return check(path, value)


_COMPRESSED_TENSORS = _allow_keys(
    "quant_method version ignore quantization_status global_compression_ratio run_compressed dequantize "
    "use_optimized_inference",
    config_groups=_CONFIG_GROUPS,
    format=_COMPRESSION_FORMAT,
    kv_cache_scheme=_check_kv_cache_scheme,
    sparsity_config=_allow_keys(  # "dense" stores the zeros too
        "targets ignore global_sparsity sparsity_structure registry_requires_subclass", format=_allow_values("dense")
    ),
    moe_sparsity_config=_allow_empty,
    transform_config=_allow_keys("", config_groups=_allow_items(_FOLDED_TRANSFORM)),
)

# The activation format of each of ModelOpt's algorithms.
MODELOPT_ACTIVATIONS = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": None,
    "W8A16": None,
    "MIXED_PRECISION": None,  # each layer has its own, in quantized_layers
}
_MODELOPT_ALGORITHM = _allow_values(*MODELOPT_ACTIVATIONS)
_MODELOPT = _allow_keys(
    "quant_method producer ignore exclude_modules group_size",
    quant_algo=_MODELOPT_ALGORITHM,
    quantized_layers=_allow_items(_allow_keys("group_size", quant_algo=_MODELOPT_ALGORITHM)),
    config_groups=_CONFIG_GROUPS,
    kv_cache_scheme=_check_kv_cache_scheme,
    kv_cache_quant_algo=_FP8_CACHE_NAME,
    has_zero_point=_allow_empty,
    pre_quant_scale=_allow_empty,
)

# A module whose own bits or group_size differ from the model's is rejected by the shapes of its tensors.
_MODULE_OVERRIDES = _allow_items(_allow_keys("bits group_size sym desc_act mse data_type"))
_GPTQ_OR_AWQ = _allow_keys(
    # The layout.
    "quant_method bits group_size desc_act sym zero_point format checkpoint_format version "
    # Which modules are quantized.
    "lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize to_quant_block_names "
    "module_name_preceding_first_block quant_block_list "
    # Calibration and provenance.
    "dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs damp_percent damp_auto_increment "
    "static_groups true_sequential act_group_aware hyb_act mse meta model_name_or_path model_file_base_name "
    # auto-round's calibration and provenance.
    "provider autoround_version amp iters lr minmax_lr nsamples seqlen train_bs gradient_accumulate_steps scale_dtype "
    "low_gpu_mem_usage enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning "
    # Other libraries' kernels.
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse",
    data_type=_allow_values("int"),
    pack_dtype=_allow_values("int32"),
    is_marlin_format=_allow_empty,
    dynamic=_MODULE_OVERRIDES,
    extra_config=_MODULE_OVERRIDES,
    adapter=_allow_empty,
    rotation=_allow_empty,
)

_METHODS = {
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT,
    "gptq": _GPTQ_OR_AWQ,
    "awq": _GPTQ_OR_AWQ,
    "fp8": _allow_keys(
        "quant_method weight_block_size modules_to_not_convert modules_to_convert ignored_layers dequantize",
        activation_scheme=_allow_values("dynamic", "static"),
        fmt=_allow_values("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"),
        scale_fmt=_allow_values("float", "ue8m0"),
        kv_cache_scheme=_allow_values("static"),  # AutoFP8's name for an FP8 cache
        expert_dtype=_allow_values("fp8"),
    ),
    # x is not quantized for these weights, so the upper bound on its scale has no effect.
    "fbgemm_fp8": _allow_keys("quant_method modules_to_not_convert activation_scale_ub"),
    "mxfp4": _allow_keys("quant_method modules_to_not_convert dequantize"),
}


def find_unsupported_keys(config: Config, path: str = "quantization_config") -> list[str]:
    """Return "path.key=value" for each key of a quantization config that is unknown or has an unsupported value."""
    if not isinstance(config, Mapping):
        return _report_unsupported(path, config)
    # ModelOpt's older exports name no method, and neither does a config that is built from one config group.
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else "compressed-tensors")
    if not isinstance(method, str) or method not in _METHODS:
        return _report_unsupported(f"{path}.quant_method", method)
    return _METHODS[method](path, config)


def reject_unsupported(names: list[str]) -> None:
    """Raise ValueError if `names` lists any config key or tensor."""
    if names:
        listed = ", ".join(names[:MAX_LISTED_NAMES])
        if len(names) > MAX_LISTED_NAMES:
            listed += f" and {len(names) - MAX_LISTED_NAMES} more"
        raise ValueError(
            f"distgemm does not apply {listed}, and ignoring any such key or tensor could change the result; "
            "export the model without it, or load it with the library that wrote it"
        )
