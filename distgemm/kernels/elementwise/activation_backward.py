"""This module holds the kernel for the backward pass of a GEMM's fused activation."""

import triton
import triton.language as tl

from distgemm.kernels.arch import ptx
from distgemm.kernels.elementwise.activations import activation_grad, apply_activation, transform_up
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView


class ActivationBackwardParams(KernelStruct):
    """These are the arguments of `activation_backward_kernel`. Every view is [rows, out_features].

    Attributes:
        grad: The gradient of the activation's output.
        preactivation: The pre-activation: one view, or the gate and up halves of a gated activation.
        grad_preactivation: The output, the pre-activation's gradient, with the same views.
        function: The name that `apply_activation` takes.
        gated: Whether the activation is gated.
    """

    grad: PointerView
    preactivation: tuple[PointerView, ...]
    grad_preactivation: tuple[PointerView, ...]
    function: str
    gated: bool


@triton.jit
def activation_backward_kernel(params: ActivationBackwardParams) -> None:
    """Compute one tile of the pre-activation's gradient per CTA, in FP32."""
    ptx.pdl_wait_then_trigger()
    tiles_n = tl.cdiv(params.grad.columns, params.grad.block_columns)
    tile_m = tl.program_id(0) // tiles_n
    tile_n = tl.program_id(0) % tiles_n

    # Load. An ungated activation is treated as a gate whose up value is 1.
    grad = params.grad.load(params.grad, 0, tile_m, tile_n).to(tl.float32)
    gate = params.preactivation[0].load(params.preactivation[0], 0, tile_m, tile_n).to(tl.float32)
    up = (
        params.preactivation[1].load(params.preactivation[1], 0, tile_m, tile_n).to(tl.float32) if params.gated else 1.0
    )

    # Apply the product rule to apply_activation(gate) * transform_up(up).
    gate_derivative, up_derivative = activation_grad(gate, up, params.function)
    grad_gate = grad * gate_derivative * transform_up(up, params.function)
    params.grad_preactivation[0].store(params.grad_preactivation[0], 0, tile_m, tile_n, grad_gate)
    if params.gated:
        grad_up = grad * apply_activation(gate, params.function) * up_derivative
        params.grad_preactivation[1].store(params.grad_preactivation[1], 0, tile_m, tile_n, grad_up)
