"""The backward pass of the experts' gated activation (GLU)."""

import triton
import triton.language as tl
from torch import Tensor

from distgemm.kernels.arch import ptx
from distgemm.kernels.elementwise.activations import activation_grad, apply_activation, transform_up
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView


class GluBackwardParams(KernelStruct):
    """The operands of `glu_backward_kernel`. The views hold sorted rows, and each pair is (gate, up)."""

    preactivation: tuple[PointerView, PointerView]
    grad_preactivation: tuple[PointerView, PointerView]
    # In: the gradient of the GLU's output, without routing weights. Out: the GLU's output times its routing weight.
    intermediate: PointerView
    sorted_to_expanded: Tensor
    num_padded_rows: Tensor
    topk_weights: Tensor
    grad_topk_weights: Tensor
    activation: str


@triton.jit
def glu_backward_kernel(params: GluBackwardParams) -> None:
    """Compute the gradients of the pre-activation and of the routing weights, and recompute fc2's weighted input.

    Padding rows get zeros, so that they add nothing to the wgrad GEMMs.
    """
    ptx.pdl_trigger_then_wait()
    pid_m = tl.program_id(0)
    block_m: tl.constexpr = params.intermediate.block_rows
    block_n: tl.constexpr = params.intermediate.block_columns
    if pid_m * block_m < tl.load(params.num_padded_rows):
        entries = tl.load(params.sorted_to_expanded + pid_m * block_m + tl.arange(0, block_m))
        weights = tl.load(params.topk_weights + entries, entries >= 0, other=0.0)[:, None]
        row_mask = (entries >= 0)[:, None]
        grad_weights = tl.zeros((block_m, block_n), tl.float32)
        for pid_n in range(tl.cdiv(params.intermediate.columns, block_n)):
            # Recompute the GLU and its derivatives.
            gate = params.preactivation[0].load(params.preactivation[0], 0, pid_m, pid_n).to(tl.float32)
            up = params.preactivation[1].load(params.preactivation[1], 0, pid_m, pid_n).to(tl.float32)
            grad = params.intermediate.load(params.intermediate, 0, pid_m, pid_n).to(tl.float32)
            gate_activation = apply_activation(gate, params.activation)
            up_value = transform_up(up, params.activation)
            gate_derivative, up_derivative = activation_grad(gate, up, params.activation)

            # A routing weight's gradient is the dot product of the GLU's output and its unweighted gradient.
            grad_weights += grad * gate_activation * up_value
            grad *= weights

            grad_gate = tl.where(row_mask, grad * gate_derivative * up_value, 0.0)
            params.grad_preactivation[0].store(params.grad_preactivation[0], 0, pid_m, pid_n, grad_gate)
            grad_up = tl.where(row_mask, grad * gate_activation * up_derivative, 0.0)
            params.grad_preactivation[1].store(params.grad_preactivation[1], 0, pid_m, pid_n, grad_up)
            weighted_output = tl.where(row_mask, weights * gate_activation * up_value, 0.0)
            params.intermediate.store(params.intermediate, 0, pid_m, pid_n, weighted_output)
        tl.store(params.grad_topk_weights + entries, tl.sum(grad_weights, 1), entries >= 0)
