"""This module multiplies one input by a list of weights, such as Q, K and V, or gate and up.

The weights stay separate tensors with separate gradients, and their rows are concatenated for one GEMM. That takes no
copy if they are adjacent in memory. Otherwise a call that has nothing to share runs one GEMM for each weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.formats import QuantizedTensor, cat
from distgemm.gemm.adjacent_weights import concatenate_rows, find_packed_weight, view_adjacent_rows
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.gemm.linear import check_linear, flatten_rows
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, apply_gate_reference, check_activation
from distgemm.ops.fp8 import FORWARD_FORMAT, Fp8TrainingWeight
from distgemm.ops.parallel_linear import apply_autocast, parallel_linear, run_forward
from distgemm.ops.parallel_spec import LOCAL, REPLICATED, ParallelMode, ParallelSpec
from distgemm.ops.tensor_checks import check_subclasses, is_transform_active

LIST_TYPES = (list, tuple)


def parallel_linear_list(x: Any, weights: Any, biases: Any, activation: str | None, spec: ParallelSpec) -> Any:
    """Compute `parallel_linear` for each of `weights`, with one collective in each pass.

    Args:
        weights: Dense or quantized [out_features, in_features]. With a gated activation, the gate and up weights.
        biases: A bias or None for each weight, or None.
        spec: Any mode but those of a row-parallel layer.

    Returns:
        A tuple with the output of each weight. With a gated activation, the one output.
    """
    if weights and type(weights[0]) is Fp8TrainingWeight:
        weights = [weight.master for weight in weights]
        spec = ParallelSpec(spec.mode, spec.group, spec.sizes, spec.replicated_loss, FORWARD_FORMAT)
    biases = [None] * len(weights) if biases is None else biases
    _check_lists(weights, biases, activation)
    tensors = (x, *weights, *biases)
    needs_grad = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    is_dense = all(isinstance(weight, Tensor) for weight in weights)
    is_compiling = is_dynamo_compiling()
    weight = find_packed_weight(weights) if is_compiling or not is_transform_active() else None

    if weight is not None:
        if needs_grad and any(part.requires_grad for part in weights):
            weight = _AdjacentRowsFunction.apply(*weights)
        elif needs_grad and is_dense and x.requires_grad:
            x = _CheckVersionsFunction.apply(x, *weights)
        output = parallel_linear(x, weight, concatenate_biases(weights, biases), activation, spec)
    elif _prefers_separate_gemms(spec, activation, needs_grad):
        return _run_separate_gemms(x, weights, biases, activation, spec)
    elif is_compiling and is_dense and not needs_grad:  # only the operator can see the weights' addresses
        bias = apply_autocast(concatenate_biases(weights, biases))
        cast_weights = [apply_autocast(weight) for weight in weights]
        output = run_forward(flatten_rows(apply_autocast(x)), cast_weights, bias, activation, spec, False)[0]
        output = output if spec.sizes else unflatten_rows(output, x.shape[:-1])
    else:
        weight = _copy_rows(x, weights, biases)
        output = parallel_linear(x, weight, concatenate_biases(weights, biases), activation, spec)
    return split_output(output, weights, activation)


def split_output(output: Tensor, weights: Sequence[Any], activation: str | None) -> Any:
    """Return the result of `parallel_linear_list`, given the output of the concatenated weights."""
    if activation in GLU_ACTIVATIONS:
        return output
    return output.split([weight.shape[0] for weight in weights], -1)


def unflatten_rows(output: Any, leading_shape: Sequence[int]) -> Any:
    """View a matrix [rows, features], or each of a tuple of them, as [*leading_shape, features]."""
    if isinstance(output, tuple):
        return tuple(unflatten_rows(matrix, leading_shape) for matrix in output)
    return output.view(*leading_shape, output.shape[-1])


def _check_lists(weights: Sequence[Any], biases: Any, activation: str | None) -> None:
    check_activation(activation)
    if not weights or type(biases) not in LIST_TYPES or len(biases) != len(weights):
        raise ValueError(
            f"weight is a list of {len(weights)}, which must be 1 or more, so bias must be None or a list of as many"
        )
    for weight, bias in zip(weights, biases, strict=True):
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            bias_shape = None if bias is None else list(bias.shape)
            raise ValueError(
                "each weight must be [out_features, in_features] and its bias [out_features], "
                f"not {list(weight.shape)} and {bias_shape}"
            )
    if activation in GLU_ACTIVATIONS and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        shapes = [list(weight.shape) for weight in weights]
        raise ValueError(f"activation={activation!r} needs weight=[gate, up] with equal shapes, not {shapes}")


def _prefers_separate_gemms(spec: ParallelSpec, activation: str | None, needs_grad: bool) -> bool:
    """Return whether weights that are not known to be adjacent should be multiplied one by one."""
    if spec.mode != ParallelMode.LOCAL and spec.group.size > 1 and (needs_grad or spec.mode != REPLICATED):
        return False  # they share a collective
    if spec.fp8_format or is_batch_invariant():  # the results must not depend on where the weights are
        return False
    if is_dynamo_compiling():  # in training, the compiler fuses the activation with its neighbors
        return needs_grad or activation not in GLU_ACTIVATIONS
    # In training, one GEMM saves summing the gradients of x, which costs more than the copy.
    return not needs_grad


def _run_separate_gemms(x: Any, weights: Any, biases: Any, activation: str | None, spec: ParallelSpec) -> Any:
    epilogue = None if activation in GLU_ACTIVATIONS else activation
    outputs = [parallel_linear(x, weight, bias, epilogue, LOCAL) for weight, bias in zip(weights, biases, strict=True)]
    if spec.sizes:
        outputs = [flatten_rows(output) for output in outputs]
    if activation in GLU_ACTIVATIONS:
        return apply_gate_reference(outputs[0], outputs[1], activation)
    return tuple(outputs)


def _copy_rows(x: Any, weights: Sequence[Any], biases: Sequence[Tensor | None]) -> Any:
    """Return a copy of the weights with their rows concatenated."""
    weights = [apply_autocast(weight) for weight in weights]
    for weight, bias in zip(weights, biases, strict=True):
        check_subclasses("linear", weight=weight, bias=bias)
        if weight.shape[1] != weights[0].shape[1] or weight.device != x.device or weight.dtype != weights[0].dtype:
            check_linear(apply_autocast(x), weight, None, None)
            check_linear(apply_autocast(x), weights[0], None, None)
    if all(isinstance(weight, QuantizedTensor) for weight in weights):
        return cat(weights)
    if any(isinstance(weight, QuantizedTensor) for weight in weights):
        raise ValueError("weight is a list of dense and quantized tensors: quantize all of them, or none")
    return torch.cat(weights)


def concatenate_biases(weights: Sequence[Any], biases: Sequence[Tensor | None]) -> Tensor | None:
    """Return the bias of the concatenated weights, with zeros for a weight that has none. It is None if all are."""
    present = [bias for bias in biases if bias is not None]
    if not present:
        return None
    if len(present) == len(biases) and not (is_dynamo_compiling() or torch.is_grad_enabled() or is_transform_active()):
        return concatenate_rows(present)
    return torch.cat(
        [
            present[0].new_zeros(weight.shape[0]) if bias is None else bias
            for weight, bias in zip(weights, biases, strict=True)
        ]
    )


class _AdjacentRowsFunction(torch.autograd.Function):
    """This function views adjacent weights as one. The backward pass splits the gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)  # so that autograd detects in-place changes to any of them
        return view_adjacent_rows(weights).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split([weight.shape[0] for weight in ctx.saved_tensors])


class _CheckVersionsFunction(torch.autograd.Function):
    """This identity makes the backward pass of x raise if a frozen weight has been modified in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.saved_tensors)
