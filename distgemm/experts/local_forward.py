"""The forward pass of one rank's experts: sort the entries, run fc1 on the gathered rows, run fc2, and unpermute."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.comm.transports.peer_launches import BuildResult
from distgemm.formats import QuantizedTensor, TensorOrQuantized, get_values, to_dense
from distgemm.gemm.builder import GemmOptions, get_current_options
from distgemm.gemm.grouped import check_expert_weights, has_small_m_tiles, uses_grouped_kernels
from distgemm.gemm.grouped_builder import DispatchDependency, GroupedGemmBuilder, get_row_alignment
from distgemm.gemm.linear import linear_reference
from distgemm.gemm.permute import SortLayout, build_permute, build_unpermute
from distgemm.gemm.quantize_activations import build_quantized_input
from distgemm.kernels.elementwise.activations import activate_reference, check_glu_activation
from distgemm.kernels.moe.sort import SortMetadata
from distgemm.runtime.launch import KernelLaunch, run_builder
from distgemm.runtime.target import Target, get_arch

# Gathering rows in its loads slows fc1 a little. From these sizes on, permuting the rows first costs less.
PERMUTE_MIN_FC1_COLUMNS = 4096
PERMUTE_MIN_ROWS_PER_EXPERT = 512


class Fp32Partials(Enum):
    """Which values of FP16 experts stay in FP32, because other ranks add to them. It applies to both passes."""

    NONE = auto()
    SUMS = auto()  # each token's sum over this rank's experts: other ranks hold other experts
    ROWS = auto()  # also each expert's output: other ranks hold other intermediate features

    def get_sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self is Fp32Partials.NONE else torch.float32

    def apply_to(self, options: GemmOptions) -> GemmOptions:
        return options._replace(fp32_output=True) if self is Fp32Partials.ROWS else options


class ExpertWeights(NamedTuple):
    """The parameters of one rank's experts."""

    gate_up: TensorOrQuantized  # [E, 2I, H]
    down: TensorOrQuantized  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    activation: str = "swiglu"
    interleaved: bool = False  # gate and up rows alternate; otherwise the gate's come first

    @property
    def num_local_experts(self) -> int:
        """The number of local experts."""
        return self.gate_up.shape[0]

    def to_builder_args(self) -> tuple[Any, ...]:
        """Return the fields as the last arguments of a launch builder, which calls `from_builder_args` on them.

        The launch cache keys and binds only tensors that are direct arguments, so the record cannot be passed whole.
        """
        return self

    @classmethod
    def from_builder_args(cls, args: Sequence[Any]) -> "ExpertWeights":
        """Rebuild the record from the result of `to_builder_args`."""
        return cls(*args)

    def validate(self, x: TensorOrQuantized) -> None:
        """Raise ValueError unless the activation is gated, and the weights and biases match each other and `x`."""
        check_glu_activation(self.activation)
        check_expert_weights("gate_up", x, self.gate_up, self.gate_up_bias, self.activation)
        num_experts, fc1_columns, hidden_size = self.gate_up.shape
        intermediate_size = fc1_columns // 2
        expected_shape = num_experts, hidden_size, intermediate_size
        if self.down.shape != expected_shape:
            raise ValueError(
                f"moe: gate_up has shape {list(self.gate_up.shape)}, so down must be {list(expected_shape)}, "
                f"not {list(self.down.shape)}"
            )
        if fc1_columns == 0 or hidden_size == 0:
            raise ValueError(
                f"moe: gate_up has shape {list(self.gate_up.shape)}, which gives hidden_size={hidden_size} and "
                f"intermediate_size={intermediate_size}; both must be at least 1"
            )
        fc2_input = get_values(x).new_empty((0, intermediate_size), dtype=x.dtype)
        check_expert_weights("down", fc2_input, self.down, self.down_bias)

    def make_contiguous(self) -> "ExpertWeights":
        """Return these weights, with `gate_up` copied if the kernels cannot view it as [2E, I, H]."""
        if isinstance(self.gate_up, QuantizedTensor) or self.interleaved or self.gate_up.dim() != 3:
            return self
        is_viewable = self.gate_up.stride(0) == self.gate_up.shape[1] * self.gate_up.stride(1)
        return self if is_viewable else self._replace(gate_up=self.gate_up.contiguous())

    def make_gemm_options(self, dtype: torch.dtype, save_preactivation: bool = False) -> GemmOptions:
        """Return the options of fc1."""
        options = get_current_options(dtype, self.activation, save_preactivation)
        return options._replace(interleaved=True) if self.interleaved else options

    def make_sort_layout(
        self,
        topk_ids: Tensor,
        max_local_entries: int,
        rows_per_expert: float,
        dtype: torch.dtype,
        arch: int,
        options: GemmOptions,
    ) -> SortLayout:
        """Return the layout of the sorted rows, padded to a tile that suits an estimated `rows_per_expert`."""
        allows_small_m = has_small_m_tiles(arch, dtype, self.gate_up, self.down)
        row_alignment = get_row_alignment(rows_per_expert, options, allows_small_m)
        return SortLayout(
            num_tokens=len(topk_ids),
            top_k=topk_ids.shape[1],
            num_experts=self.num_local_experts,
            row_alignment=row_alignment,
            max_local_entries=max_local_entries,
        )


class SavedForBackward(NamedTuple):
    """What the kernels save for the backward pass. All fields are None after the reference implementation."""

    sort_buffer: Tensor | None = None  # see `SortLayout.view_metadata`
    preactivation: Tensor | None = None  # [sorted rows, 2I]
    layout: SortLayout | None = None  # None after a peer-memory dispatch, whose backward pass recomputes it


class Fc1Outputs(NamedTuple):
    """The buffers that fc1 writes, in sorted rows."""

    intermediate: Tensor  # [sorted rows, I]
    preactivation: Tensor | None  # [sorted rows, 2I], if it is saved for the backward pass


class ExpertForwardBuilder:
    """Builds the two grouped GEMMs over sorted rows. Use it inside a launch builder.

    `rows_per_expert` is an estimate that affects only speed.
    """

    def __init__(
        self,
        target: Target,
        experts: ExpertWeights,
        options: GemmOptions,
        layout: SortLayout,
        sort_buffer: Tensor,
        rows_per_expert: float,
    ) -> None:
        self.target = target
        self.experts = experts
        self.options = options
        self.plain_options = options._replace(activation=None, save_preactivation=False, interleaved=False)
        self.layout = layout
        self.metadata: SortMetadata = layout.view_metadata(sort_buffer)
        self.rows_per_expert = rows_per_expert

    def allocate_rows(self, num_columns: int, dtype: torch.dtype) -> Tensor:
        """Return an uninitialized buffer of sorted rows."""
        return self.metadata.sorted_to_expanded.new_empty((self.layout.max_padded_rows, num_columns), dtype=dtype)

    def allocate_fc1_outputs(self, dtype: torch.dtype) -> Fc1Outputs:
        intermediate = self.allocate_rows(self.experts.down.shape[2], dtype)
        preactivation = None
        if self.options.save_preactivation:
            preactivation = self.allocate_rows(self.experts.gate_up.shape[1], dtype)
        return Fc1Outputs(intermediate=intermediate, preactivation=preactivation)

    def get_output_rows(self, rows: Tensor) -> Tensor:
        """Return the buffer for the last GEMM's output: `rows`, or with `options.fp32_output` a new one in FP32."""
        return self.allocate_rows(rows.shape[1], torch.float32) if self.options.fp32_output else rows

    def make_grouped_gemm(
        self,
        x: TensorOrQuantized,
        weight: TensorOrQuantized,
        bias: Tensor | None,
        options: GemmOptions,
        is_sorted: bool = True,
        overlaps_comm: bool = False,
    ) -> GroupedGemmBuilder:
        """Return a grouped GEMM that writes sorted rows. Unless `is_sorted`, its loads gather the tokens of `x`."""
        return GroupedGemmBuilder(
            self.target,
            x,
            weight,
            bias,
            options,
            self.metadata,
            self.rows_per_expert,
            gather_top_k=0 if is_sorted else self.layout.top_k,
            overlaps_comm=overlaps_comm,
        )

    def should_permute(self, x: TensorOrQuantized) -> bool:
        """Return whether permuting `x` before fc1 is faster than gathering its rows in fc1's loads."""
        return (
            isinstance(x, Tensor)
            and self.experts.gate_up.shape[1] >= PERMUTE_MIN_FC1_COLUMNS
            and self.rows_per_expert >= PERMUTE_MIN_ROWS_PER_EXPERT
        )

    def build_fc1(
        self,
        x: TensorOrQuantized,
        outputs: Fc1Outputs,
        is_sorted: bool,
        dependency: DispatchDependency | None = None,
        overlap_previous: bool = False,
    ) -> list[KernelLaunch]:
        """Return the launches of fc1. With a `dependency`, each tile waits until the dispatch delivers its rows."""
        experts = self.experts
        gemm = self.make_grouped_gemm(
            x, experts.gate_up, experts.gate_up_bias, self.options, is_sorted, overlaps_comm=overlap_previous
        )
        epilogue = gemm.make_epilogue(outputs.intermediate, outputs.preactivation)
        return gemm.build_with(gemm.make_grouped_scheduler(dependency), epilogue, overlap_previous=overlap_previous)

    def make_fc2(
        self, intermediate: Tensor, overlaps_comm: bool = False
    ) -> tuple[GroupedGemmBuilder, list[KernelLaunch]]:
        """Return fc2, and the launches that must precede it to quantize its input if `down` needs that."""
        down = self.experts.down
        operand, launches = build_quantized_input(self.target, intermediate, down, self.metadata.num_padded_rows)
        gemm = self.make_grouped_gemm(
            operand, down, self.experts.down_bias, self.plain_options, overlaps_comm=overlaps_comm
        )
        return gemm, launches


def run_local_experts(
    x: TensorOrQuantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: ExpertWeights,
    max_local_entries: int,
    save_for_backward: bool,
    partials: Fp32Partials = Fp32Partials.NONE,
) -> tuple[Tensor, SavedForBackward]:
    """Compute each token's weighted sum over this rank's experts.

    Args:
        x: [num_tokens, H].
        topk_ids: Local expert ids, [num_tokens, top_k]. A negative id is skipped.
        topk_weights: [num_tokens, top_k].
        experts: This rank's experts.
        max_local_entries: At least the number of ids that select an expert.
        save_for_backward: Whether to keep the pre-activation and the sort's tables.
        partials: Which values stay in FP32.

    Returns:
        The output [num_tokens, H] in `partials.get_sum_dtype(x.dtype)`, and what the backward pass needs.
    """
    sum_dtype = partials.get_sum_dtype(x.dtype)
    if not max_local_entries or not uses_grouped_kernels(x, experts.gate_up):
        experts.validate(x)
        dense_x = to_dense(x, x.dtype).to(sum_dtype)
        return experts_reference(dense_x, topk_ids, topk_weights, experts, partials), SavedForBackward()
    options = partials.apply_to(experts.make_gemm_options(x.dtype, save_for_backward))
    rows_per_expert = max_local_entries / experts.num_local_experts
    layout = experts.make_sort_layout(
        topk_ids, max_local_entries, rows_per_expert, x.dtype, get_arch(x.device), options
    )
    expert_args = experts.make_contiguous().to_builder_args()
    out, sort_buffer, preactivation = run_builder(
        build_experts_forward, x.device, x, topk_ids, topk_weights, layout, options, sum_dtype, *expert_args
    )
    return out, SavedForBackward(sort_buffer=sort_buffer, preactivation=preactivation, layout=layout)


def build_experts_forward(
    target: Target,
    x: TensorOrQuantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    layout: SortLayout,
    options: GemmOptions,
    sum_dtype: torch.dtype,
    *expert_args: Any,
) -> BuildResult:
    """Return `[out, sort_buffer, preactivation]` and the launches. The last two are None unless they are saved."""
    experts = ExpertWeights.from_builder_args(expert_args)
    experts.validate(x)

    # Sort the entries, and quantize or permute the tokens.
    sort_buffer, launches = layout.build_sort(topk_ids, topk_ids)
    forward = ExpertForwardBuilder(
        target, experts, options, layout, sort_buffer, layout.max_local_entries / experts.num_local_experts
    )
    operand, quantize_launches = build_quantized_input(target, x, experts.gate_up)
    launches += quantize_launches
    sorted_rows = forward.allocate_rows(x.shape[1], x.dtype)  # fc1's input if permuted, and then fc2's output
    if isinstance(operand, Tensor) and forward.should_permute(operand):
        launches.append(build_permute(operand, forward.metadata, sorted_rows))
        operand = sorted_rows

    # Run fc1 and fc2.
    fc1_outputs = forward.allocate_fc1_outputs(operand.dtype)
    launches += forward.build_fc1(operand, fc1_outputs, is_sorted=operand is sorted_rows)
    fc2, quantize_launches = forward.make_fc2(fc1_outputs.intermediate)
    fc2_output = forward.get_output_rows(sorted_rows)
    launches += quantize_launches
    launches += fc2.build_launches(fc2_output)

    # Sum each token's rows with its routing weights.
    out = topk_ids.new_empty(x.shape, dtype=sum_dtype)
    launches.append(build_unpermute(fc2_output, forward.metadata.expanded_to_sorted, topk_weights, out))
    return [out, sort_buffer if options.save_preactivation else None, fc1_outputs.preactivation], launches


def experts_reference(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: ExpertWeights,
    partials: Fp32Partials = Fp32Partials.NONE,
) -> Tensor:
    """Compute the output of `run_local_experts` in plain, differentiable torch.

    With `partials`, x holds FP16 values in FP32, so that the output and the gradient of x are FP32.
    """
    acc_dtype = torch.promote_types(x.dtype, torch.float32)
    has_invalid_expert = ((topk_ids >= experts.num_local_experts) & (topk_weights != 0)).any(1, keepdim=True)
    acc = torch.where(has_invalid_expert, torch.nan, torch.zeros_like(x, dtype=acc_dtype))
    parameters = experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias
    stacks: Any = [repeat(None) if stack is None else stack for stack in parameters]
    num_experts = (
        experts.num_local_experts if len(x) else 0
    )  # without tokens nothing synchronizes, so a CUDA graph can capture it
    for expert_id, gate_up, down, gate_up_bias, down_bias in zip(range(num_experts), *stacks, strict=False):
        token_ids, k_indices = torch.where(topk_ids == expert_id)
        preactivation = _linear_reference(x[token_ids], gate_up, gate_up_bias, partials)
        if experts.interleaved:
            preactivation = torch.cat([preactivation[:, ::2], preactivation[:, 1::2]], 1)
        intermediate = activate_reference(preactivation, experts.activation)
        rows = _linear_reference(intermediate, down, down_bias, partials)
        acc.index_add_(0, token_ids, rows.to(acc_dtype) * topk_weights[token_ids, k_indices, None])
    return acc.to(x.dtype)


def _linear_reference(x: Tensor, weight: TensorOrQuantized, bias: Tensor | None, partials: Fp32Partials) -> Tensor:
    """Multiply in FP32 for `Fp32Partials.ROWS`, and otherwise in the experts' dtype."""
    if partials is not Fp32Partials.ROWS:
        return linear_reference(x.half() if partials is Fp32Partials.SUMS else x, weight, bias, None)[0]
    weight = weight.float() if isinstance(weight, Tensor) else weight
    with torch.autocast(x.device.type, enabled=False):
        return linear_reference(x, weight, None if bias is None else bias.float(), None)[0]
