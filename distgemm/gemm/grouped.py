"""This module runs grouped GEMMs, in which each row uses its expert's weight, on one device and without autograd."""

import torch
from torch import Tensor

from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.gemm.builder import GemmOptions, get_current_options
from distgemm.gemm.grouped_builder import GroupedGemmBuilder, GroupedWgradBuilder, get_row_alignment
from distgemm.gemm.linear import DTYPES, check_linear, linear_reference
from distgemm.gemm.permute import MAX_EXPERTS, SortLayout, build_permute, build_zero_padding
from distgemm.gemm.quantize_activations import build_quantized_input, uses_block_scaled_mma
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, supports_kernels


def check_expert_weights(
    name: str,
    x: TensorOrQuantized,
    weights: TensorOrQuantized,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """Check weights [experts, N, K] and bias [experts, N] against x [..., K]. Errors call the weights `name`.

    Raises:
        ValueError: there are too many experts, or the shapes, dtypes, devices or formats are incompatible.
    """
    if len(weights.shape) != 3 or weights.shape[0] > MAX_EXPERTS or weights.shape[2] != x.shape[-1]:
        raise ValueError(
            f"{name} must be [experts, out, {x.shape[-1]}], for up to {MAX_EXPERTS} experts, not {list(weights.shape)}"
        )
    if bias is not None and bias.shape != weights.shape[:2]:
        raise ValueError(f"the bias of {name} must be {list(weights.shape[:2])}, not {list(bias.shape)}")
    if weights.shape[0]:
        check_linear(x, weights[0], None if bias is None else bias[0], activation)


def uses_grouped_kernels(x: TensorOrQuantized, *weights: TensorOrQuantized) -> bool:
    """Return whether distgemm's kernels compute these GEMMs. FP32 uses them too: torch needs the counts on the host."""
    return x.dtype in DTYPES and supports_kernels(x.device) and all(operand.numel() for operand in (x, *weights))


def has_small_m_tiles(arch: int, dtype: torch.dtype, *weights: TensorOrQuantized) -> bool:
    """Return whether the GEMMs have tiles of 16 rows. Those in FP32, or with scales along K in the MMA, do not."""
    is_blockwise_scaled = any(
        isinstance(weight, QuantizedTensor) and weight.scheme.group and not weight.scheme.is_packed
        for weight in weights
    )
    has_mx_mma = any(uses_block_scaled_mma(weight, arch) for weight in weights)
    return not (is_blockwise_scaled or has_mx_mma) and dtype != torch.float32


def get_row_expert_ids(row_count: int, expert_ends: Tensor) -> Tensor:
    """Return each row's expert as int32 [row_count]. Rows after the last expert's end get `len(expert_ends)`."""
    row_indices = torch.arange(row_count, dtype=expert_ends.dtype, device=expert_ends.device)
    return torch.searchsorted(expert_ends, row_indices, right=True, out_int32=True)


def grouped_gemm(x: Tensor, weights: TensorOrQuantized, expert_ids: Tensor) -> Tensor:
    """Multiply each row of x [M, K] by its expert's weight, from weights [experts, N, K], and return [M, N].

    `expert_ids` is [M]. A row whose id is out of range gives zeros.
    """
    if uses_grouped_kernels(x, weights):
        options = get_current_options(x.dtype)
        return run_builder(_build_grouped_gemm, x.device, x.contiguous(), weights, expert_ids, options)[0]
    out = x.new_zeros(len(x), weights.shape[1])
    for expert in range(weights.shape[0]):
        row_mask = expert_ids == expert
        out[row_mask] = linear_reference(x[row_mask], weights[expert], None, None)[0]
    return out


def grouped_wgrad(grad: Tensor, x: Tensor, expert_ids: Tensor, num_experts: int) -> Tensor:
    """Return the weight gradient [num_experts, N, K] of `grouped_gemm`, from grad [M, N] and x [M, K]."""
    if num_experts and uses_grouped_kernels(x, grad):
        options = get_current_options(x.dtype, save_preactivation=True)
        args = grad.contiguous(), x.contiguous(), expert_ids, num_experts, options
        return run_builder(_build_grouped_wgrad, x.device, *args)[0]
    grad_weights = x.new_empty(num_experts, grad.shape[1], x.shape[1])
    for expert in range(num_experts):
        row_mask = expert_ids == expert
        grad_weights[expert] = grad[row_mask].T @ x[row_mask]
    return grad_weights


def _make_sort_layout(row_count: int, num_experts: int, row_alignment: int) -> SortLayout:
    """Return the layout for sorting rows that have one expert each, all of them local."""
    top_k = 1
    return SortLayout(row_count, top_k, num_experts, row_alignment, row_count)


def _build_grouped_gemm(
    target: Target, x: Tensor, weights: TensorOrQuantized, expert_ids: Tensor, options: GemmOptions
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Sort the row indices by expert, and run a GEMM that gathers its input rows and scatters its output rows."""
    num_experts = weights.shape[0]
    rows_per_expert = len(x) / num_experts
    row_alignment = get_row_alignment(rows_per_expert, options, has_small_m_tiles(target.arch, x.dtype, weights))
    layout = _make_sort_layout(len(x), num_experts, row_alignment)
    sort_workspace, sort_launches = layout.build_sort(expert_ids, x)
    metadata = layout.view_metadata(sort_workspace)
    x_operand, quantize_launches = build_quantized_input(target, x, weights)
    out = x.new_empty((len(x), weights.shape[1]))
    zero_launch = build_zero_padding(out, metadata.expanded_to_sorted)
    builder = GroupedGemmBuilder(
        target, x_operand, weights, None, options, metadata, rows_per_expert, gather_top_k=1, scatter_top_k=1
    )
    return [out], [*sort_launches, *quantize_launches, zero_launch, *builder.build_launches(out)]


def _build_grouped_wgrad(
    target: Target, grad: Tensor, x: Tensor, expert_ids: Tensor, num_experts: int, options: GemmOptions
) -> tuple[list[Tensor], list[KernelLaunch]]:
    """Copy the rows of `grad` and x into zero-padded expert order, and run a GEMM that is grouped along K."""
    layout = _make_sort_layout(len(x), num_experts, get_row_alignment(0, options, has_small_m_tiles=False))
    sort_workspace, launches = layout.build_sort(expert_ids, x)
    metadata = layout.view_metadata(sort_workspace)
    grad_weights = x.new_empty((num_experts, grad.shape[1], x.shape[1]))
    sorted_grad = grad.new_empty((layout.max_padded_rows, grad.shape[1]))
    sorted_x = x.new_empty((layout.max_padded_rows, x.shape[1]))
    for source, destination in ((grad, sorted_grad), (x, sorted_x)):
        launches.append(build_zero_padding(destination, metadata.sorted_to_expanded))
        launches.append(build_permute(source, metadata, destination))
    builder = GroupedWgradBuilder(target, sorted_grad, sorted_x, options, metadata)
    return [grad_weights], launches + builder.build_launches(grad_weights)
