"""This module names the formats that `bench gemm`, `tune` and `inspect` accept, and builds GEMM operands in each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm import formats
from distgemm.formats import QuantizedTensor, TensorOrQuantized, quantize
from distgemm.gemm.quantize_activations import convert_prequantized, get_quantizer

MAX_WEIGHT_COPIES = 48
L2_ROTATION_BYTES = 2**27  # more than any supported GPU's L2 cache
E8M0_BIAS = 127


class FormatPreset(NamedTuple):
    """A preset holds the dtype of the activations and the arguments of `quantize` for the weight."""

    dtype: torch.dtype
    weight_format: str | None = None  # the weight's quantized format, or None for a dense weight
    quantize_options: Mapping[str, Any] = {}


FORMAT_PRESETS = {
    "bf16": FormatPreset(torch.bfloat16),
    "fp16": FormatPreset(torch.float16),
    "fp32": FormatPreset(torch.float32),
    "tf32": FormatPreset(torch.float32),
    **{name: FormatPreset(torch.bfloat16, name) for name in formats.FORMATS},
    "fp8_tensor": FormatPreset(torch.bfloat16, "fp8", {"scaling": "tensor"}),
    "fp8_block": FormatPreset(torch.bfloat16, "fp8", {"scaling": "block"}),
    "int4_row": FormatPreset(torch.bfloat16, "int4", {"scaling": "row"}),
    "int4_zeros": FormatPreset(torch.bfloat16, "int4", {"zero_points": True}),
    "int4_g32": FormatPreset(torch.bfloat16, "int4", {"group_size": 32, "zero_points": True}),
}


def get_format_preset(name: str) -> FormatPreset:
    """Parse `name`, which is a key of FORMATS or a pair `weight_format:activation_format`.

    Raises:
        ValueError: The weight's format is unknown, or a dense format is paired with an activation format.
    """
    weight_format, _, activation_format = name.partition(":")
    preset = FORMAT_PRESETS.get(weight_format)
    if preset is None or (activation_format and not preset.weight_format):
        raise ValueError(f"unknown format {name!r}: use one of {', '.join(FORMAT_PRESETS)}, or a pair such as int4:fp8")
    if not activation_format:
        return preset
    if activation_format in ("bf16", "fp16"):
        dtype = FORMAT_PRESETS[activation_format].dtype
        return preset._replace(dtype=dtype, quantize_options={**preset.quantize_options, "activations": None})
    return preset._replace(quantize_options={**preset.quantize_options, "activations": activation_format})


@contextmanager
def use_format_precision(name: str) -> Iterator[None]:
    """Run FP32 GEMMs in TF32 if the format `name` is "tf32", and otherwise in IEEE arithmetic."""
    previous_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous_precision


def make_operands(name: str, x: Tensor, weight: Tensor, arch: int) -> tuple[TensorOrQuantized, TensorOrQuantized]:
    """Convert `x` and `weight` to the format `name`, as the GEMM kernel for `arch` reads them.

    Where that kernel takes quantized activations, `x` is quantized here, so that a timed GEMM does not include it.
    """
    preset = get_format_preset(name)
    x = x.to(preset.dtype)
    weight = weight.to(preset.dtype)
    if preset.weight_format is None:
        return x, weight
    quantized_weight = quantize(weight, preset.weight_format, **preset.quantize_options)
    quantizer = get_quantizer(x, quantized_weight, arch)
    if quantizer is None:
        return x, quantized_weight
    scaling = "tensor" if quantized_weight.scheme.scaling == "tensor" else quantizer.scaling
    quantized_x = quantize(x, quantizer.format, scaling=scaling)
    return convert_prequantized(quantized_x, quantized_weight, arch)


def fill_with_integers(operand: TensorOrQuantized) -> TensorOrQuantized:
    """Return an operand of the same layout with small integers and scales of 1 or 2, so that a GEMM of two is exact."""
    if isinstance(operand, Tensor):
        return _random_integers_like(operand, -1, 2)
    element_type = operand.scheme.element_type
    if element_type is None:
        return replace(operand, values=_random_integers_like(operand.values, -1, 2))

    components = {}
    for name in operand.components.keys() & {"scales", "row_scales"}:
        scales = _random_integers_like(operand.components[name], 1, 3)
        if scales.dtype == torch.uint8:  # biased exponents
            scales = scales + (E8M0_BIAS - 1)
        components[name] = scales
    if operand.zeros is not None:
        components["zeros"] = _random_integers_like(operand.zeros, 0, 16)

    max_value = 4 if operand.scheme.is_packed else 1
    values = torch.randint(-max_value, max_value + 1, operand.shape, device=operand.device, dtype=torch.float32)
    return QuantizedTensor.from_codes(element_type.encode(values), operand.scheme, operand.dtype, **components)


def make_l2_rotation(weight: TensorOrQuantized) -> list[TensorOrQuantized]:
    """Return `weight` and enough clones that, used in rotation, each is evicted from L2 before its next use."""
    clone_count = min(L2_ROTATION_BYTES // weight.nbytes, MAX_WEIGHT_COPIES - 1)
    clones = [weight.clone() for _ in range(max(clone_count, 1))]
    return [weight, *clones]


def _random_integers_like(template: Tensor, low: int, high: int) -> Tensor:
    return torch.randint(low, high, template.shape, device=template.device, dtype=torch.int8).to(template.dtype)
