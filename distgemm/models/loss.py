"""This module computes a sharded model's causal language modeling loss, fused with the LM head where it can be."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.comm.group import Group
from distgemm.compat.torch_modules import get_parameter_table, has_global_hooks
from distgemm.models import mixins
from distgemm.models.deferred_logits import LogitsSource
from distgemm.models.hooks import is_unmodified
from distgemm.nn.fused_loss import linear_cross_entropy
from distgemm.nn.parameters import get_local_shard
from distgemm.nn.vocabulary import vocab_parallel_cross_entropy
from distgemm.ops.deferred_tensor import DeferredTensor
from distgemm.ops.tensor_checks import is_transform_active


def install_loss_function(model: Any, *, gather_logits: bool, fused_loss: bool) -> None:
    """Replace the `loss_function` of a sharded model as these options of `parallelize` require."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    # This is transformers' default. Leaving it unset gives a warning that breaks torch.compile.
    model.loss_type = model.loss_type or "ForCausalLM"
    head = model.get_output_embeddings()
    has_sharded_logits = not gather_logits and isinstance(head, mixins.GatherOutputLinear)
    if has_sharded_logits:
        head.gathers_in_training = False
        model.loss_function = CausalLmLoss(logits_group=model.tp, gathered_loss=ForCausalLMLoss)
    elif fused_loss and model.loss_function is ForCausalLMLoss:
        model.loss_function = CausalLmLoss(logits_group=None, gathered_loss=ForCausalLMLoss)
    if fused_loss and isinstance(head, mixins.LinearMixin):
        parameter_names = tuple(inspect.signature(model.forward).parameters)
        model.register_forward_pre_hook(DeferLogitsHook(parameter_names), with_kwargs=True)
        model.register_forward_hook(_stop_deferring, always_call=True)


@dataclass(frozen=True)
class DeferLogitsHook:
    """This forward pre-hook makes the LM head defer its output, during a training call with labels."""

    parameter_names: tuple[str, ...]  # of the model's forward method, in order

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A compiled graph returns the logits, so it must compute them.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_transform_active():
            return
        arguments = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        if arguments.get("labels") is None or not isinstance(model.loss_function, CausalLmLoss):
            return
        head = model.get_output_embeddings()
        is_dense = isinstance(head, mixins.LinearMixin) and get_parameter_table(head).get("weight") is not None
        if is_dense and is_unmodified(head) and not has_global_hooks():
            head.defers_output = True


def _stop_deferring(model: Any, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    head = model.get_output_embeddings()
    if getattr(head, "defers_output", False):
        head.defers_output = False


@dataclass(frozen=True)
class CausalLmLoss:
    """This is transformers' causal language modeling loss, for deferred, sharded or gathered logits.

    Attributes:
        logits_group: the ranks that each hold a shard of the logits while gradients are enabled, if any.
        gathered_loss: transformers' own function.
    """

    logits_group: Group | None
    gathered_loss: Callable[..., Tensor]

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Return the scalar loss, which is equal on all ranks. The arguments are those of `ForCausalLMLoss`."""
        source = logits.source if isinstance(logits, DeferredTensor) else None
        can_fuse = isinstance(source, LogitsSource) and source.values is None
        if not can_fuse and self.logits_group is None:
            return self.gathered_loss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)

        if isinstance(source, LogitsSource) and can_fuse:
            x, weight, bias = source.operands
            options: dict[str, Any] = {"ignore_index": ignore_index, "divisor": num_items_in_batch}
            loss = linear_cross_entropy(x, weight, bias, shift_labels, source.group, source.vocab_sizes, **options)
            if loss.requires_grad:
                source.copy_parameters_after_backward(loss)
            return loss

        assert self.logits_group is not None
        if not torch.is_grad_enabled():  # The LM head has gathered the logits.
            logits = get_local_shard(logits, {self.logits_group: -1})
        target = shift_labels.view(logits.shape[:-1])
        reduction = "mean" if num_items_in_batch is None else "sum"
        loss = vocab_parallel_cross_entropy(
            logits, target, self.logits_group, ignore_index=ignore_index, reduction=reduction
        )
        return loss if num_items_in_batch is None else loss / num_items_in_batch
