"""Undo the side effects that a dry run has on gradients, module buffers and random generators."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from distgemm.compat.torch_api import disable_torch_function, is_view


@contextmanager
def preserve_state() -> Iterator[None]:
    """On exit, restore the gradients, module buffers and torch generators that this thread has used."""
    snapshot = _Snapshot()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        try:
            with register_module_forward_pre_hook(snapshot.save_module), snapshot:
                yield
        finally:
            snapshot.restore_state()


class _Snapshot(TorchFunctionMode):
    """Saves each piece of state when it is first used, since a closure does not list its tensors and modules."""

    def __init__(self) -> None:
        super().__init__()
        self._thread_id = threading.get_ident()
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._gradients = WeakIdKeyDictionary()  # weak, so that each call's own inputs are freed
        self._buffers = WeakIdKeyDictionary()
        self._generators: dict[torch.Generator, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            for argument in (*args, *kwargs.values()):
                self._save_argument(argument)
            if function in (Tensor.backward, torch.autograd.backward):
                self._save_graph_leaves([args[0]] if isinstance(args[0], Tensor) else args[0])
        return function(*args, **kwargs)

    def save_module(self, module: nn.Module, _: Any) -> None:
        """Save the gradients and buffers of a module that is about to run, and of its submodules."""
        if is_dynamo_compiling() or threading.get_ident() != self._thread_id or module in self._modules:
            return
        self._modules.update(module.modules())
        with disable_torch_function():
            for parameter in module.parameters():
                self._save_gradient(parameter)
            for buffer in module.buffers():
                if not (buffer in self._buffers or is_lazy(buffer) or buffer.is_meta):
                    self._buffers[buffer] = buffer.detach().clone()

    def restore_state(self) -> None:
        """Restore everything that was saved."""
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient
        for generator, state in self._generators.items():
            generator.set_state(state)
        for buffer, values in self._buffers.items():
            if not buffer.equal(values):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(values)

    def _save_argument(self, argument: Any) -> None:
        if isinstance(argument, Tensor):
            # `is_leaf` can raise for a view. A view that is a leaf is found in the graph.
            if argument.requires_grad and not is_view(argument) and argument.is_leaf:
                self._save_gradient(argument)
        elif isinstance(argument, torch.Generator):
            self._generators.setdefault(argument, argument.get_state())
        elif type(argument) in (list, tuple):
            for element in argument:
                self._save_argument(element)

    def _save_graph_leaves(self, roots: Sequence[Any]) -> None:
        """Save the gradients that a backward pass reaches, through any part of the graph that was built earlier."""
        pending: list[Node | None] = [root.grad_fn for root in roots if isinstance(root, Tensor)]
        visited: set[Node] = set()
        while pending:
            node = pending.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                self._save_gradient(leaf)

    def _save_gradient(self, leaf: Tensor) -> None:
        """Detach the gradient from its tensor, so that nothing accumulates into it."""
        if leaf not in self._gradients:
            self._gradients[leaf] = leaf.grad
            leaf.grad = None
