"""This module holds the kernels that fuse a residual add with RMSNorm, in the forward and the backward pass."""

import triton
import triton.language as tl

from distgemm.compat.triton_api import is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import PointerView


class ResidualAdd(KernelStruct):
    """This struct computes one tile of `x + residual`, in two steps so that the residual can be loaded early."""

    x: PointerView
    residual: PointerView | None

    @triton.jit
    def load_residual(self, row: tl.tensor, tile_n: tl.tensor) -> tl.tensor:
        return self.residual.load(self.residual, 0, row, tile_n) if is_present(self.residual) else 0.0

    @triton.jit
    def add_input(self, residual: tl.tensor, row: tl.tensor, tile_n: tl.tensor) -> tl.tensor:
        """Return `x + residual` in FP32, after rounding it to the dtype of the residual."""
        values = self.x.load(self.x, 0, row, tile_n).to(tl.float32)
        if is_present(self.residual):
            values = (values + residual.to(tl.float32)).to(residual.dtype).to(tl.float32)
        return values


@triton.jit
def _compute_inverse_rms(row_values: tl.tensor, row_length: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(row_values * row_values) * (1 / row_length) + eps)


@triton.jit
def add_rms_norm_kernel(
    row_add: ResidualAdd,
    tile_add: ResidualAdd,
    weight: PointerView,
    output: PointerView,
    new_residual: PointerView | None,
    quantizer: KernelStruct | None,
    eps: float,
) -> None:
    """Compute `new_residual = x + residual` and `output = rms_norm(new_residual) * weight`.

    Several CTAs may share a row. Each sums the squares of the full row through `row_add`, and writes only its own tile
    through `tile_add`. If there is a residual, the previous kernel may write only x of this kernel's inputs.

    A `quantizer` reads `output` and quantizes it for the next GEMM. It needs one CTA per row.
    """
    tiles_per_row: tl.constexpr = row_add.x.block_columns // tile_add.x.block_columns
    row = tl.program_id(0) // tiles_per_row
    tile_n = tl.program_id(0) % tiles_per_row

    # With a residual, load everything but x while the previous kernel is still running.
    if not is_present(new_residual):
        ptx.pdl_trigger_then_wait()
    row_residual = row_add.load_residual(row_add, row, 0)
    tile_residual = tile_add.load_residual(tile_add, row, tile_n)
    tile_weight = weight.load(weight, 0, 0, tile_n).to(tl.float32)
    if is_present(new_residual):
        ptx.pdl_trigger_then_wait()

    # Add.
    row_values = row_add.add_input(row_add, row_residual, row, 0)
    tile_values = tile_add.add_input(tile_add, tile_residual, row, tile_n) if tiles_per_row > 1 else row_values
    if is_present(new_residual):
        new_residual.store(new_residual, 0, row, tile_n, tile_values)

    # Normalize.
    inverse_rms = _compute_inverse_rms(row_values, row_add.x.columns, eps)
    output.store(output, 0, row, tile_n, tile_values * inverse_rms * tile_weight)

    # Quantize. The barrier makes the row visible to all threads of the CTA, which read it from the cache.
    if is_present(quantizer):
        tl.debug_barrier()
        quantizer.quantize(quantizer, row)


class NormBackwardParams(KernelStruct):
    """These are the arguments of `rms_norm_backward_kernel`. Every tile is one full row.

    Attributes:
        x: The norm's input, after any residual add.
        weight: [1, hidden_size].
        grad_output: The gradient of the norm's output.
        grad_residual: The gradient that reaches x through the residual connection, if any.
        grad_x: The output, which is the total gradient of x.
        partial_grad_weight: FP32 [CTAs, hidden_size], the weight's gradient over each CTA's rows. None if it is frozen.
    """

    x: PointerView
    weight: PointerView
    grad_output: PointerView
    grad_residual: PointerView | None
    grad_x: PointerView
    partial_grad_weight: PointerView | None
    eps: float

    @triton.jit
    def differentiate_rows(self) -> None:
        """Process this CTA's rows, with a grid stride."""
        weight = self.weight.load(self.weight, 0, 0, 0).to(tl.float32)
        grad_weight = tl.zeros_like(weight)
        for row in range(tl.program_id(0), self.x.rows, tl.num_programs(0)):
            # All loads precede the reductions, so that they are in flight together.
            x = self.x.load(self.x, 0, row, 0).to(tl.float32)
            grad_output = self.grad_output.load(self.grad_output, 0, row, 0).to(tl.float32)
            if is_present(self.grad_residual):
                grad_residual = self.grad_residual.load(self.grad_residual, 0, row, 0)

            # With y = x * inverse_rms, grad_x = (grad_y - y * mean(grad_y * y)) * inverse_rms.
            inverse_rms = _compute_inverse_rms(x, self.x.columns, self.eps)
            normalized = x * inverse_rms
            grad_normalized = grad_output * weight
            projection = tl.sum(grad_normalized * normalized) / self.x.columns
            grad_x = (grad_normalized - normalized * projection) * inverse_rms
            if is_present(self.grad_residual):
                grad_x += grad_residual.to(tl.float32)
            self.grad_x.store(self.grad_x, 0, row, 0, grad_x)
            grad_weight += grad_output * normalized

        if is_present(self.partial_grad_weight):
            self.partial_grad_weight.store(self.partial_grad_weight, 0, tl.program_id(0), 0, grad_weight)


@triton.jit
def rms_norm_backward_kernel(params: NormBackwardParams) -> None:
    """Compute the gradients of RMSNorm, and add that of the residual connection."""
    ptx.pdl_wait_then_trigger()
    params.differentiate_rows(params)
