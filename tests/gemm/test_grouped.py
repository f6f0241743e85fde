"""These tests cover `dg.grouped_linear`, and the sort by expert that it uses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.gemm import grouped
from distgemm.gemm.builder import GemmOptions
from distgemm.gemm.permute import SortLayout
from distgemm.kernels.gemm.operands import MxOperands
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import Target

from ..kernels.comm_kernel_registry import iter_structs
from ..marks import on_device_and_in_torch


def grouped_linear_reference(x, weights, group_sizes):
    """Multiply each group of rows by its weight. The rows after the last group give zeros."""
    row_groups = x.split([*group_sizes, len(x) - sum(group_sizes)])
    group_weights = [*weights, 0 * weights[0]]
    return torch.cat([rows @ weight.T for rows, weight in zip(row_groups, group_weights, strict=True)])


@on_device_and_in_torch
@pytest.mark.parametrize(
    ("group_sizes", "n", "k", "dtype", "offset_prefix"),
    [
        ([0, 200, 1, 130], 136, 192, torch.bfloat16, []),
        ([3, 0, 0, 9, 0], 37, 51, torch.float16, [0]),
        ([70, 2], 24, 40, torch.float32, []),
        ([0, 0], 16, 16, torch.bfloat16, [0]),
    ],
)
def test_output_and_gradients_are_exact(group, group_sizes, n, k, dtype, offset_prefix):
    m = sum(group_sizes) + 5
    x = random_ternary(m, k, seed=0, dtype=dtype, device=group.device)
    weights = random_ternary(len(group_sizes), n, k, seed=1, dtype=dtype, device=group.device)
    grad = random_ternary(m, n, seed=2, dtype=dtype, device=group.device)
    offsets = torch.tensor(offset_prefix + group_sizes, device=group.device).cumsum(0)

    def run_forward_and_backward(function, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weights)]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

    actual = run_forward_and_backward(lambda *inputs: dg.grouped_linear(*inputs, offsets), dtype)
    expected = run_forward_and_backward(lambda *inputs: grouped_linear_reference(*inputs, group_sizes), torch.float64)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_equal(actual_tensor, expected_tensor)


@on_device_and_in_torch
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_fp8_weights_match_the_dequantized_reference(group, scaling):
    group_sizes = [150, 0, 7]
    x = random_normal(157, 256, seed=0, device=group.device)
    weights = dg.quantize(random_normal(3, 256, 256, seed=1, device=group.device), "fp8", scaling=scaling)
    quantized_x = dg.quantize(x, "fp8", scaling="row" if scaling == "row" else "group")
    expected = grouped_linear_reference(
        quantized_x.dequantize(torch.float64), weights.dequantize(torch.float64), group_sizes
    )
    offsets = torch.tensor(group_sizes, device=group.device).cumsum(0).int()
    assert_error_within_reference(dg.grouped_linear(x, weights, offsets), expected.bfloat16(), expected)


@on_device_and_in_torch
def test_transposed_operands_give_exact_output(group):
    x = random_ternary(72, 140, seed=0, device=group.device).T
    weights = random_ternary(2, 72, 40, seed=1, device=group.device).mT
    out = dg.grouped_linear(x, weights, torch.tensor([130, 140], device=group.device))
    assert_equal(out, grouped_linear_reference(x.double(), weights.double(), [130, 10]))


@pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret=True)
def test_any_expert_ids_are_sorted_stably(group):
    def build_sort(target, expert_ids, layout):
        workspace, launches = layout.build_sort(expert_ids, expert_ids)
        return [workspace], launches

    max_row_count = 40_000 if group.device.type == "cuda" else 400

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, max_row_count), st.sampled_from([1, 5, 32, 40]), st.sampled_from([1, 16]))
    def check_sort(row_count, num_experts, row_alignment):
        generator = torch.Generator().manual_seed(row_count)
        expert_ids = torch.randint(-1, num_experts + 1, (row_count,), generator=generator)
        layout = SortLayout(row_count, 1, num_experts, row_alignment, row_count)
        workspace = run_builder(build_sort, group.device, expert_ids.to(group.device), layout)[0]
        metadata = layout.view_metadata(workspace.cpu())

        sorted_indices = []
        for expert in range(num_experts):
            indices = torch.where(expert_ids == expert)[0].tolist()
            sorted_indices += indices + [-1] * (-len(indices) % row_alignment)
        assert metadata.sorted_to_expanded[: metadata.num_padded_rows].tolist() == sorted_indices

        tile_expert_ids = expert_ids[sorted_indices[::row_alignment]].tolist()
        assert metadata.tile_expert_ids[: len(sorted_indices) // row_alignment].tolist() == tile_expert_ids

        # A negative id maps to -1, and an id past the last expert to -2.
        sorted_rows = {index: row for row, index in enumerate(sorted_indices)}
        expected_rows = [sorted_rows.get(index, -1 if expert_ids[index] < 0 else -2) for index in range(row_count)]
        assert metadata.expanded_to_sorted.tolist() == expected_rows

    check_sort()


@pytest.mark.parametrize(
    ("weights_shape", "offsets", "message"),
    [
        ((4, 8), [2, 4], r"must be \[experts, out, 8\]"),
        ((2, 4, 8), [4], "must be 2 or 3 int32 or int64 values"),
        ((2, 4, 8), [2.0, 4.0], "not torch.float32"),
        ((2, 4, 8), [3, 1], "cumulative sum"),
        ((2, 4, 8), [3, 5], "at most 4"),
    ],
)
def test_invalid_arguments_are_rejected(weights_shape, offsets, message):
    with pytest.raises(ValueError, match=message):
        dg.grouped_linear(torch.ones(4, 8), torch.ones(weights_shape), torch.tensor(offsets))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_few_rows_per_expert_get_a_block_scaled_tile_on_blackwell(format):
    x = torch.empty(8, 256, dtype=torch.bfloat16, device="meta")
    weights = dg.quantize(x.new_empty(4, 128, 256), format, activations=format)
    expert_ids = x.new_empty(8, dtype=torch.int32)
    _, launches = grouped._build_grouped_gemm(Target(100, 148), x, weights, expert_ids, GemmOptions())
    assert any(isinstance(struct, MxOperands) for struct in iter_structs(launches[-1].args))
