"""This module describes one operation of a layer benchmark: the calls that are timed, forward or backward."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.bench.timing import Call
from distgemm.cases.tolerances import COMPILED_RTOL

DIFFERENTIABLE_CALLS = ("distgemm", "cublas", "unfused")


class BackwardSpec(NamedTuple):
    """This record holds what is needed to time a backward pass, in addition to the forward calls."""

    inputs: Sequence[Tensor]  # every tensor that some forward call is differentiated by
    run_transfers: Call  # the communication alone
    run_collectives: Call  # the same with its reductions, for the baseline
    flops: float
    sent_bytes: float


class TimedOperation(NamedTuple):
    """This record holds the calls that are timed against each other, and one rank's FLOPs and bytes.

    The keys of `calls` are:
        distgemm: The operation.
        cublas, unfused: Its GEMMs alone, by cuBLAS and by distgemm.
        wire: Its communication alone.
        baseline: cuBLAS and the collectives, sequentially.
        apart, pipeline: Further baselines, which only some operations have.
    """

    name: str
    calls: dict[str, Call]
    flops: float
    sent_bytes: float  # sent by this rank
    weight_bytes: float
    backward_spec: BackwardSpec | None = None

    def select_calls(self, names: Collection[str]) -> "TimedOperation":
        """Return the operation with only the calls in `names`."""
        return self._replace(calls={name: call for name, call in self.calls.items() if name in names})

    def compile_calls(self) -> "TimedOperation":
        """Return the operation under `torch.compile`. Raises ValueError if distgemm's result then changes."""
        torch.compiler.reset()
        compiled_calls = {
            name: torch.compile(call, fullgraph=name == "distgemm", dynamic=False) for name, call in self.calls.items()
        }
        actual = compiled_calls["distgemm"]().float()
        expected = self.calls["distgemm"]().float()
        if not (actual - expected).norm() <= COMPILED_RTOL * expected.norm():
            raise ValueError(
                f"{self.name}: the compiled result differs from the eager one by more than rtol={COMPILED_RTOL}"
            )
        return self._replace(calls=compiled_calls)

    def build_backward(self) -> "TimedOperation":
        """Return the backward pass, with dgrad and wgrad. This runs each forward call once, untimed."""
        spec = self.backward_spec
        assert spec is not None
        inputs = [tensor.requires_grad_() for tensor in spec.inputs]
        calls: dict[str, Call] = {}
        for name in DIFFERENTIABLE_CALLS:
            if name in self.calls:
                calls[name] = _make_backward_call(self.calls[name], inputs)
        if "wire" in self.calls:
            calls["wire"] = spec.run_transfers
        if "baseline" in self.calls:
            calls["baseline"] = lambda: (calls["cublas"](), spec.run_collectives())
        return TimedOperation(
            name=f"{self.name}_backward",
            calls=calls,
            flops=spec.flops,
            sent_bytes=spec.sent_bytes,
            weight_bytes=2 * self.weight_bytes,  # the weights are read, and their gradients written
            backward_spec=spec,
        )


def _make_backward_call(forward: Call, inputs: Sequence[Tensor]) -> Call:
    """Run `forward` once, and return a call that differentiates its outputs."""
    with torch.enable_grad():
        result = forward()
    all_outputs = result if isinstance(result, tuple) else (result,)
    outputs = [output for output in all_outputs if output.requires_grad]
    grad_outputs = [torch.randn_like(output) for output in outputs]
    return lambda: torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True, allow_unused=True)
