"""This module converts a quantized tensor to and from plain tensors, in a versioned layout for all GPUs."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from distgemm.file_io import parse_json_object, wrap_parse_errors
from distgemm.formats.quantized import COMPONENTS, QuantizedTensor
from distgemm.formats.scale_range import enforce_scale_range
from distgemm.formats.schemes import make_scheme

VERSION = 1
HEADER_BYTES = 256
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}


def to_state_dict(tensor: QuantizedTensor, prefix: str = "") -> dict[str, Tensor]:
    """Convert a quantized tensor to contiguous plain tensors, which safetensors can save.

    Args:
        tensor: A quantized matrix or stack.
        prefix: The start of every key, such as "weight.".

    Returns:
        The components by name, which may share memory with `tensor`, and "header": 256 bytes of JSON, as uint8 on the
        CPU. `docs/formats.md` gives the layout.
    """
    header = {
        "format": tensor.scheme.format,
        "scaling": tensor.scheme.scaling,
        "group_size": tensor.scheme.group,
        "activations": tensor.scheme.activations,
        "version": VERSION,
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": tensor.shape[-2:],
        "planes": list(tensor.components),
    }
    header_bytes = bytearray(json.dumps(header).encode().ljust(HEADER_BYTES))
    tensors = {"header": torch.frombuffer(header_bytes, dtype=torch.uint8), **tensor.components}
    return {prefix + name: stored.contiguous() for name, stored in tensors.items()}


def from_state_dict(tensors: Mapping[str, Tensor], prefix: str = "") -> QuantizedTensor:
    """Rebuild a quantized tensor from a result of `to_state_dict`.

    Args:
        tensors: The stored tensors by key. Other keys are ignored.
        prefix: The prefix that was passed to `to_state_dict`.

    Returns:
        A copy, on the device of the stored components.

    Raises:
        ValueError: A tensor is missing or malformed, the header has another version, or the largest MX scale is
            outside the kernels' range.
    """
    with wrap_parse_errors(f"cannot load the quantized tensor {prefix.rstrip('.')!r}"):
        header_bytes = bytes(tensors[prefix + "header"][:HEADER_BYTES].tolist())
        header = parse_json_object(header_bytes)
        if header["version"] != VERSION:
            raise ValueError(f"it has version {header['version']!r}, and this distgemm reads version {VERSION}")
        scheme = make_scheme(header["format"], header["scaling"], header["group_size"], header["activations"])
        components = {name: tensors[prefix + name] for name in COMPONENTS if name in header["planes"]}
        rows, columns = header["shape"]
        tensor = QuantizedTensor(scheme, DTYPES[header["dtype"]], columns, **components)
        if tensor.shape[-2] != rows:
            raise ValueError(f"it has {tensor.shape[-2]} rows, but its header specifies {rows}")
        if tensor.permutation is not None and tensor.permutation.sort().values.tolist() != list(range(columns)):
            raise ValueError(f"its permutation must contain each index from 0 to {columns - 1} once")
        return enforce_scale_range(tensor.clone())
