"""This module implements the activations and their derivatives as device functions, with a reference in torch.

A gated (GLU) activation splits each row into a gate half and an up half, and returns
`apply_activation(gate) * transform_up(up)`.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from distgemm.kernels.arch import ptx

# These are the constants of gpt-oss's clamped SwiGLU.
SWIGLU_LIMIT = tl.constexpr(7.0)
SWIGLU_ALPHA = tl.constexpr(1.702)

SQRT_HALF = tl.constexpr(0.7071067811865476)
INV_SQRT_2PI = tl.constexpr(0.3989422804014327)
# GELU's tanh approximation equals x * sigmoid(GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * x**3)).
GELU_TANH_SCALE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
GELU_TANH_CUBIC = tl.constexpr(0.044715)
GELU_TANH_CUBIC_DERIVATIVE = tl.constexpr(0.134145)  # 3 * GELU_TANH_CUBIC

PLAIN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
# This maps each gated activation to the `function` that the device code applies to its gate.
GLU_ACTIVATIONS = {
    "reglu": "relu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "swiglu": "silu",
    "clamped_swiglu": "clamped",
}


def check_activation(activation: str | None) -> None:
    """Raise ValueError unless `activation` is None or the name of a plain or gated activation."""
    if activation is not None and activation not in PLAIN_ACTIVATIONS and activation not in GLU_ACTIVATIONS:
        names = ", ".join([*PLAIN_ACTIVATIONS, *GLU_ACTIVATIONS])
        raise ValueError(f"unknown activation {activation!r}: use one of {names}")


def check_glu_activation(activation: str) -> None:
    """Raise ValueError unless `activation` is the name of a gated activation."""
    if activation not in GLU_ACTIVATIONS:
        names = ", ".join(GLU_ACTIVATIONS)
        raise ValueError(f"experts take a gated activation, not activation={activation!r}: use one of {names}")


def activate_reference(x: Tensor, activation: str | None) -> Tensor:
    """Apply `activation` with torch's operations. A gated activation halves the last dimension."""
    if not activation:
        return x
    if activation not in GLU_ACTIVATIONS:
        return PLAIN_ACTIVATIONS[activation](x)
    half_size = x.shape[-1] // 2
    gate, up = x.split([half_size, half_size], -1)
    return apply_gate_reference(gate, up, activation)


def apply_gate_reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Apply a gated activation to its two inputs with torch's operations."""
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=SWIGLU_LIMIT.value)
        activated_gate = gate * torch.sigmoid(SWIGLU_ALPHA.value * gate)
        return activated_gate * (up.clamp(-SWIGLU_LIMIT.value, SWIGLU_LIMIT.value) + 1)
    return PLAIN_ACTIVATIONS[GLU_ACTIVATIONS[activation]](gate) * up


@triton.jit
def apply_activation(x: tl.tensor, function: tl.constexpr) -> tl.tensor:
    """Apply a plain activation, or the gate function of a gated one, to FP32 values. None is the identity."""
    if function == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif function == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * SQRT_HALF))
    elif function == "gelu_tanh":
        x *= ptx.sigmoid((x + x * GELU_TANH_CUBIC * x * x) * GELU_TANH_SCALE)
    elif function == "silu":
        x *= ptx.sigmoid(x)
    elif function == "clamped":
        x = tl.where(x > SWIGLU_LIMIT, SWIGLU_LIMIT, x)
        x *= ptx.sigmoid(x * SWIGLU_ALPHA)
    return x


@triton.jit
def transform_up(up: tl.tensor, function: tl.constexpr) -> tl.tensor:
    """Return the factor that multiplies the activated gate: `up`, or `clamp(up) + 1` for the clamped SwiGLU."""
    if function == "clamped":
        up = tl.where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, tl.where(up < -SWIGLU_LIMIT, -SWIGLU_LIMIT, up)) + 1
    return up


@triton.jit
def activation_grad(x: tl.tensor, up: tl.tensor, function: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the derivative of `apply_activation` at x, and that of `transform_up` at `up`."""
    if function == "relu":
        return tl.where(x > 0, 1.0, 0.0), 1.0
    elif function == "gelu":
        normal_cdf = 0.5 * (1 + tl.erf(x * SQRT_HALF))
        return normal_cdf + x * INV_SQRT_2PI * tl.exp(-0.5 * x * x), 1.0
    elif function == "gelu_tanh":
        scaled_x = x * GELU_TANH_SCALE
        logit = scaled_x * (1 + x * GELU_TANH_CUBIC * x)
        x_times_logit_derivative = scaled_x * (1 + x * GELU_TANH_CUBIC_DERIVATIVE * x)
        return _differentiate_sigmoid_gate(logit, x_times_logit_derivative), 1.0
    elif function == "silu":
        return _differentiate_sigmoid_gate(x, x), 1.0
    else:  # "clamped"
        unclamped_derivative = _differentiate_sigmoid_gate(x * SWIGLU_ALPHA, x * SWIGLU_ALPHA)
        gate_derivative = tl.where(x > SWIGLU_LIMIT, 0.0, unclamped_derivative)
        up_derivative = tl.where(tl.abs(up) > SWIGLU_LIMIT, 0.0, 1.0)
        return gate_derivative, up_derivative


@triton.jit
def _differentiate_sigmoid_gate(logit: tl.tensor, x_times_logit_derivative: tl.tensor) -> tl.tensor:
    """Return the derivative of x * sigmoid(f(x)), given f(x) and x * f'(x)."""
    sigmoid = ptx.sigmoid(logit)
    return sigmoid * (1 + x_times_logit_derivative * (1 - sigmoid))
