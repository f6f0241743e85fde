"""This module records the arguments that a model passes to its blocks, by running a copy that has no weights."""

from collections.abc import Callable, Collection, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distgemm.models.tp_styles import is_experts
from distgemm.models.verification.surrogates import TensorFactory, copy_modules

BATCH_SHAPE = (2, 5)  # sequences, and tokens in each
_MATMUL_FUNCTIONS = (torch.addmm, torch.bmm, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class BlockCall(NamedTuple):
    """This record holds the arguments of one call of a block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operations: tuple[Any, ...] = ()  # the torch functions that the block called


def map_arguments(
    value: Any, map_tensor: Callable[[Tensor], Any], map_mapping: Callable[[Any], Any] = lambda mapping: mapping
) -> Any:
    """Apply a function to each tensor and each mutable mapping in nested tuples and lists."""
    if isinstance(value, Tensor):
        return map_tensor(value)
    if isinstance(value, MutableMapping):
        return map_mapping(value)
    if type(value) in (tuple, list):
        return type(value)(map_arguments(item, map_tensor, map_mapping) for item in value)
    return value


def map_call(call: BlockCall, *functions: Callable[[Any], Any]) -> BlockCall:
    """Apply `map_arguments` to each argument of a call."""
    kwargs = {name: map_arguments(value, *functions) for name, value in call.kwargs.items()}
    return call._replace(args=map_arguments(call.args, *functions), kwargs=kwargs)


class _WeightlessMode(TorchFunctionMode):
    """This mode lists the torch functions that run, and gives random results for embeddings and weight GEMMs."""

    def __init__(self, factory: TensorFactory) -> None:
        super().__init__()
        self.operations: list[Any] = []
        self._factory = factory
        self._results: dict[tuple[int, ...], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.append(func)
        if func is F.embedding and len(args) > 1:
            return self._get_result(*args[0].shape, args[1].shape[1])
        if func is F.linear and len(args) > 1:
            return self._get_result(*args[0].shape[:-1], args[1].shape[0])
        # A weight is an expanded scalar here, so all its strides are 0.
        if func in _MATMUL_FUNCTIONS and args[-1].dim() > 1 and not any(args[-1].stride()):
            return self._get_result(*args[-2].shape[:-1], args[-1].shape[-1])
        return func(*args, **(kwargs or {}))

    def _get_result(self, *shape: int) -> Tensor:
        if shape not in self._results:
            self._results[shape] = self._factory.draw_normal(*shape).requires_grad_()
        return self._results[shape].clone()


def record_calls(model: Any, blocks: Collection[nn.Module], device: torch.device, calls: dict[Any, BlockCall]) -> None:
    """Add the first call of each block to `calls`, in execution order. If the model raises, earlier calls are kept.

    A tensor argument requires a gradient if it depends on a weight. Mappings, through which blocks share keys and
    values, keep their identity.
    """
    factory = TensorFactory(device, torch.float32)
    one = torch.ones((), dtype=factory.dtype, device=device)
    copies = copy_modules(model, factory, lambda module, name, parameter: one.expand(parameter.shape))
    mode = _WeightlessMode(factory)
    started: dict[nn.Module, tuple[BlockCall, int]] = {}

    def start_call(block: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = map_call(BlockCall(args=args, kwargs=kwargs), Tensor.clone)
        started[block] = (call, len(mode.operations))

    def finish_call(block: nn.Module, *_: Any) -> None:
        call, first_operation = started.pop(block)
        calls.setdefault(block, call._replace(operations=tuple(mode.operations[first_operation:])))

    for module, module_copy in copies.items():
        module_copy.training = False
        if is_experts(module):
            module_copy.forward = lambda hidden_states, *args, **kwargs: hidden_states.clone()
        elif module in blocks:
            module_copy.register_forward_pre_hook(partial(start_call, module), with_kwargs=True)
            module_copy.register_forward_hook(partial(finish_call, module))
    input_ids = torch.ones(BATCH_SHAPE, dtype=torch.int64, device=device)
    # No backward pass follows, so autograd need not keep any activation.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: one), mode:
        copies[model.base_model](input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
