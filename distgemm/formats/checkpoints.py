"""This module reads the quantized weights that other libraries write. Codes and scales are repacked, not changed."""

import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from distgemm.file_io import wrap_parse_errors
from distgemm.formats.checkpoint_layouts import read_weight
from distgemm.formats.config_keys import Config, find_unsupported_keys, reject_unsupported
from distgemm.formats.module_reader import ModuleReader, Window
from distgemm.formats.quantized import QuantizedTensor
from distgemm.formats.scale_range import enforce_scale_range

logger = logging.getLogger(__name__)

# A suffix is the part of a tensor's key after the module's name. Some layout reads each of these.
WEIGHT_SUFFIXES = (
    *("_blocks", "_scales"),
    *(".qweight", ".qzeros", ".scales", ".g_idx"),
    *(".weight_packed", ".weight_shape", ".weight_g_idx", ".weight_global_scale", ".weight_zero_point"),
    *(".weight", ".weight_scale", ".weight_scale_inv", ".weight_scale_2"),
)
# Each is a scalar with which the checkpoint's library quantizes x or an FP8 KV cache. It is divided out again, so it
# affects only the rounding error. distgemm computes scales from x instead, and does not quantize the cache.
ACTIVATION_SUFFIXES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
BIAS_SUFFIXES = (".bias", "_bias")  # the caller applies these


def read_quantized(
    tensors: Mapping[str, Tensor],
    name: str,
    config: Config,
    dtype: torch.dtype = torch.bfloat16,
    window: Window | None = None,
) -> QuantizedTensor | None:
    """Read one module's weight from another library's checkpoint, without requantizing.

    The layouts are block FP8, compressed-tensors, 4-bit GPTQ and AWQ, gpt-oss and ModelOpt. The bias is not read.

    Args:
        tensors: The stored tensors by key. They may include those of other modules.
        name: The module's name, such as "model.layers.0.mlp.down_proj".
        config: The model's `quantization_config`, as parsed from JSON.
        dtype: The dtype of the values that the result represents.
        window: The shard to read, and its device. The default is the full weight, on the stored tensors' device.

    Returns:
        A matrix [out_features, in_features], or for gpt-oss a stack [experts, out_features, in_features]. None if the
        module is not quantized.

    Raises:
        ValueError: A tensor is missing or malformed, a tensor of the module or a key of `config` would not be applied,
            `window` splits a quantization group, or the largest MX scale is outside the kernels' range. The message
            names the cause.
    """
    key_prefixes = (f"{name}.", f"{name}_") if f"{name}_blocks" in tensors else (f"{name}.",)
    module_keys = [key for key in tensors if key.startswith(key_prefixes)]
    with wrap_parse_errors(f"cannot read the quantized weight of {name}"):
        unsupported_keys = find_unsupported_keys(config)
        if unsupported_keys:
            unknown_tensors = find_unknown_tensors(name, module_keys)
            reject_unsupported([*unknown_tensors[:1], *unsupported_keys])
        weight = read_module(tensors, name, module_keys, config, dtype, window or Window())
        if weight is None:
            return None
        logger.debug("read %s as %s, as its tensors %s imply", name, weight, module_keys)
        return enforce_scale_range(weight)


def find_unknown_tensors(name: str, module_keys: Iterable[str]) -> list[str]:
    """Return the keys of the module's tensors that no layout accepts."""
    known_suffixes = (*WEIGHT_SUFFIXES, *ACTIVATION_SUFFIXES, *BIAS_SUFFIXES)
    return sorted(key for key in module_keys if key.removeprefix(name) not in known_suffixes)


def read_module(
    tensors: Mapping[str, Tensor],
    name: str,
    module_keys: Iterable[str],
    config: Config,
    dtype: torch.dtype,
    window: Window,
) -> QuantizedTensor | None:
    """Read as `read_quantized` does, for a caller that reads many windows and checks the config and scale range once.

    Args:
        module_keys: The keys of `tensors` that belong to the module.
    """
    reader = ModuleReader(tensors, name, config, dtype, window)
    weight = read_weight(reader)
    if weight is not None:
        reject_unsupported(sorted(key for key in module_keys if not _is_accounted_for(reader, key.removeprefix(name))))
    return weight


def _is_accounted_for(reader: ModuleReader, suffix: str) -> bool:
    """Return whether `read_weight` has applied a tensor, or the tensor can be ignored safely."""
    if suffix in reader.applied_suffixes or suffix in BIAS_SUFFIXES:
        return True
    tensor = reader.peek_tensor(suffix)
    if suffix == ".weight_zero_point":
        return not tensor.float().any()
    if suffix == ".weight_shape":
        return tensor.tolist() == [reader.num_rows, reader.num_columns]
    return suffix in ACTIVATION_SUFFIXES and tensor.numel() == 1
