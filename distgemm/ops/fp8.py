"""This module implements FP8 training: E4M3 for activations and weights, and E5M2 for gradients.

Each of a layer's three GEMMs (forward, dgrad and wgrad) scales every row of its operands by the row's current amax. So
there is no scaling state to warm up, checkpoint or synchronize across ranks.
"""

from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from distgemm.formats import QuantizedTensor, TensorOrQuantized, quantize
from distgemm.gemm.linear import DTYPES
from distgemm.gemm.quantize_activations import ActivationQuantizer
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import supports_fp8, supports_kernels

FORWARD_FORMAT = "fp8"  # E4M3
GRADIENT_FORMAT = "fp8_e5m2"
Module = TypeVar("Module", bound=nn.Module)


@runtime_checkable
class Fp8Layer(Protocol):
    """This is the interface of the layers that `use_fp8` switches.

    A layer can only run in FP8 through `maybe_wrap_fp8`, which reads the same attribute. So a layer that `use_fp8`
    would miss fails type checking, and raises `AttributeError` in its first forward pass.

    Attributes:
        uses_fp8: Whether the layer's GEMMs run in FP8. None marks a layer that must stay in high precision.
    """

    uses_fp8: bool | None


class Fp8TrainingWeight(NamedTuple):
    """This wrapper marks a master weight that trains in its own dtype and is cast to FP8 for each GEMM."""

    master: Tensor

    @property
    def device(self) -> torch.device:
        return self.master.device


def use_fp8(module: Module, enabled: bool = True) -> Module:
    """Run the forward and backward GEMMs of all parallel linear layers in `module` in FP8.

    Activations and weights are cast to E4M3 and output gradients to E5M2, with one dynamic scale per row. Parameters,
    outputs and gradients keep their dtypes. LM heads, routers, experts and quantized weights are not affected.

    Args:
        module: A layer of `dg.nn`, a model from `dg.parallelize`, or a module that contains either.
        enabled: False switches FP8 off again.

    Returns:
        `module`, which is modified in place.

    Raises:
        ValueError: `module` has no parallel linear layer that supports FP8.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, Fp8Layer) and layer.uses_fp8 is not None]
    if not layers:
        raise ValueError(f"use_fp8: {type(module).__name__} has no parallel linear layer; call dg.parallelize first")
    for layer in layers:
        layer.uses_fp8 = enabled
    return module


def maybe_wrap_fp8(layer: Fp8Layer, weight: Any) -> Any:
    """Return the weight, or the list of weights, that `layer` passes to the linear functions, which unwrap it."""
    if not layer.uses_fp8:
        return weight
    if type(weight) is list:
        return [maybe_wrap_fp8(layer, part) for part in weight]
    return Fp8TrainingWeight(weight) if isinstance(weight, Tensor) else weight


def cast_to_fp8(weight: TensorOrQuantized, activation_format: str | None) -> TensorOrQuantized:
    """Quantize a dense weight to E4M3 by rows, for a GEMM whose x is quantized to `activation_format`.

    The weight is returned unchanged if it is already quantized, or if `activation_format` is None.
    """
    if activation_format is None or not isinstance(weight, Tensor):
        return weight
    has_kernel = weight.numel() and weight.dtype in DTYPES and supports_kernels(weight.device)
    if not (has_kernel and supports_fp8(weight.device)):  # Triton has no E4M3 type on Ampere.
        return quantize(weight, FORWARD_FORMAT, activations=activation_format)
    quantizer = ActivationQuantizer(FORWARD_FORMAT, "row", weight.shape[1], weight.dtype)
    packed_rows = run_builder(quantizer.build_quantize, weight.device, weight)[0]
    quantized = quantizer.unpack(packed_rows)
    assert isinstance(quantized, QuantizedTensor)
    return quantized.with_activations(activation_format)
