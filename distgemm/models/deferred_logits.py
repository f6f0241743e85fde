"""This module defers the logits of a training call, so that the loss can be fused with the LM head.

The head returns a `DeferredTensor`. The loss function takes the head's operands from it, and the values are computed
only if the model or the caller reads them.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.compat.torch_autograd import call_after_backward, get_version
from distgemm.compat.torch_modules import is_managed_by_fsdp
from distgemm.gemm import linear as gemm
from distgemm.nn.sharded_linear import ShardedLinear
from distgemm.ops.collectives import copy_to_parallel_region, gather_from_parallel_region, scatter_to_parallel_region
from distgemm.ops.deferred_tensor import DeferredTensor
from distgemm.ops.parallel_linear import apply_autocast, parallel_linear
from distgemm.ops.parallel_spec import LOCAL, make_row_spec


class LogitsSource:
    """A source holds the operands of one call of the LM head.

    Attributes:
        operands: the hidden states, the local weight and the local bias, with their gradient functions.
        group: the ranks that shard the vocabulary, or None if there is only one.
        vocab_sizes: each rank's class count.
        gathers: whether the logits cover the whole vocabulary, and not only this rank's shard.
        values: the logits, once they have been read.
    """

    def __init__(
        self, operands: tuple[Any, ...], group: Group | None, vocab_sizes: tuple[int, ...], gathers: bool
    ) -> None:
        self.operands = operands
        self.group = group
        self.vocab_sizes = vocab_sizes
        self.gathers = gathers
        self.values: Tensor | None = None
        self._inputs = [None if operand is None else operand.detach() for operand in operands]
        self._versions: list[int] | None = self._get_versions()  # None once `_inputs` has copies of the parameters

    def get_values(self) -> Tensor:
        """Return the logits. The first call computes them, and is a collective if they are gathered."""
        if self.values is not None:
            return self.values
        if self._versions not in (None, self._get_versions()):
            raise RuntimeError(
                "the logits of a training call are computed when they are first read, but the LM head or its input "
                "has since been modified in place: read them earlier, or shard the model with fused_loss=False"
            )
        x, weight, bias = self._inputs
        assert x is not None
        assert weight is not None
        with torch.autocast(x.device.type, enabled=False):
            values = gemm.linear(x, weight, bias, allow_clusters=self.group is None)[0]
        if self.gathers and self.group:
            values = gather_from_parallel_region(values, self.group, self.vocab_sizes)
        self.values = values
        self._inputs = []
        return values

    def copy_parameters(self) -> None:
        """Keep the head's present values, if the logits may still be read."""
        if self.values is None and self._versions == self._get_versions():
            self._inputs[1:] = [None if tensor is None else tensor.clone() for tensor in self._inputs[1:]]
            self._versions = None

    def copy_parameters_after_backward(self, loss: Tensor) -> None:
        """Call `copy_parameters` when a backward pass of `loss` ends: activations are freed, and an update follows."""
        reference = weakref.ref(self)  # nothing is copied once the caller has dropped the logits

        def copy_if_referenced() -> None:
            if source := reference():
                source.copy_parameters()

        loss.register_hook(lambda _: call_after_backward(copy_if_referenced))

    def _get_versions(self) -> list[int]:
        return [get_version(tensor) for tensor in self._inputs if tensor is not None]


def defer_logits(head: ShardedLinear, x: Tensor, vocab_sizes: tuple[int, ...] = (), gathers: bool = False) -> Tensor:
    """Return the output of `head` on x as a `DeferredTensor`. A head without `vocab_sizes` is replicated."""
    weight, bias = head.get_weight_and_bias()
    operands = apply_autocast(x), apply_autocast(weight), apply_autocast(bias)
    gemm.check_linear(*operands, None)
    group = head.parallel_spec.group if len(vocab_sizes) > 1 else None
    source = LogitsSource(operands, group, vocab_sizes or (len(weight),), gathers)
    if is_managed_by_fsdp(head):  # It frees the weight's memory at the end of either pass.
        source.copy_parameters()
    return _DeferredLogitsFunction.apply(*operands, source)


class _DeferredLogitsFunction(torch.autograd.Function):
    """This function gives deferred logits the gradient of the LM head, for a caller who differentiates them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, source: LogitsSource) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group = source.group
        ctx.gathered_sizes = source.vocab_sizes if source.gathers and source.group else None
        class_count = sum(source.vocab_sizes) if source.gathers else len(weight)
        return DeferredTensor.create(source, (*x.shape[:-1], class_count), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dgrad, needs_wgrad, needs_bias_grad, _ = ctx.needs_input_grad
        if ctx.gathered_sizes:
            grad = scatter_to_parallel_region(grad, ctx.group, ctx.gathered_sizes)
        rows = gemm.flatten_rows(grad).contiguous()
        grad_x = None
        if needs_dgrad:
            spec = make_row_spec(ctx.group) if ctx.group else LOCAL
            grad_x = parallel_linear(rows, weight.mT, None, None, spec).view(x.shape)
        grad_weight = None
        if needs_wgrad:
            x_rows = gemm.flatten_rows(copy_to_parallel_region(x, ctx.group))
            grad_weight = parallel_linear(rows.mT, x_rows.mT, None, None, LOCAL)
        return grad_x, grad_weight, rows.sum(0) if needs_bias_grad else None, None
