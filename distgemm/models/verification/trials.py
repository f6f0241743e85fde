"""A trial runs one block sharded and unsharded, and compares the outputs and gradients, without communication.

The sharded surrogate runs on a mirror group, where an all-reduce multiplies by the world size N. The unsharded one has
the input of its rowwise layer multiplied by N on this rank's features, and by 0 on the others. If the block can be
sharded, the two compute the same function. If it mixes features or heads of different ranks, they do not.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distgemm.comm.transfer import sizes_to_slices
from distgemm.models.block_planner import BlockPlanner
from distgemm.models.mixins import GatedMLPMixin
from distgemm.models.module_plan import apply_module_plans
from distgemm.models.tp_styles import Style, Styles, is_experts
from distgemm.models.verification.block_inputs import BlockCall, map_arguments, map_call
from distgemm.models.verification.mirror_group import get_mirror_group
from distgemm.models.verification.surrogates import TensorFactory, build_surrogate, move_input_projection
from distgemm.nn.shard_spec import ShardSpec, iter_shard_specs

TOLERANCE = 1e-4  # relative; models compute norms and softmax in FP32 even if their weights are FP64
GRADIENT_FLOOR = 1e-2  # of the largest gradient's norm, for gradients that are zero but for rounding


class TrialResults(NamedTuple):
    """This record holds the results of one forward and backward pass of a surrogate."""

    output: Tensor
    input_gradients: list[Tensor]
    parameter_gradients: dict[str, Tensor]  # zero for the unused parameters
    unused_parameters: list[str]


class SurrogateRunner:
    """A runner copies each mapping argument once, so that a surrogate reads what earlier ones wrote to it."""

    def __init__(self, device: torch.device) -> None:
        self._factory = TensorFactory(device)
        self._mappings: dict[int, Any] = {}

    def run_block(self, block: nn.Module, call: BlockCall) -> TrialResults:
        """Run the forward and the backward pass on copies of the arguments, with a seeded output gradient."""
        inputs: list[Tensor] = []

        def copy_input(tensor: Tensor) -> Tensor:
            tensor_copy = self._factory.copy_tensor(tensor)
            if not tensor.requires_grad:
                return tensor_copy
            inputs.append(tensor_copy.requires_grad_())
            return tensor_copy.clone()  # the block may modify it in place

        call = map_call(call, copy_input, self._get_mapping_copy)
        output = block(*call.args, **call.kwargs)
        output = output if isinstance(output, Tensor) else output[0]

        parameters = {name: parameter for name, parameter in block.named_parameters() if parameter.is_floating_point()}
        leaves = [*inputs, *parameters.values()]
        output_gradient = TensorFactory(output.device, output.dtype, seed=1).draw_normal(*output.shape)
        optional_gradients = torch.autograd.grad(output, leaves, output_gradient, allow_unused=True)
        gradients = [
            torch.zeros_like(leaf) if gradient is None else gradient
            for leaf, gradient in zip(leaves, optional_gradients, strict=True)
        ]
        named_gradients = zip(parameters, optional_gradients[len(inputs) :], strict=True)
        return TrialResults(
            output=output.detach(),
            input_gradients=gradients[: len(inputs)],
            parameter_gradients=dict(zip(parameters, gradients[len(inputs) :], strict=True)),
            unused_parameters=[name for name, gradient in named_gradients if gradient is None],
        )

    def _get_mapping_copy(self, mapping: Any) -> Any:
        if id(mapping) not in self._mappings:
            mapping_copy = copy.copy(mapping)
            mapping_copy.update(
                {key: map_arguments(value, self._factory.copy_tensor) for key, value in mapping.items()}
            )
            self._mappings[id(mapping)] = mapping_copy
        return self._mappings[id(mapping)]


class BlockVerifier:
    """A verifier shards blocks as `plan` does. Call `find_mismatch` in the order in which the model runs them."""

    def __init__(self, plan: BlockPlanner) -> None:
        self._plan = plan
        self._device = plan.groups[0].device
        self._original_runner = SurrogateRunner(self._device)
        self._sharded_runner = SurrogateRunner(self._device)

    def find_mismatch(self, block: nn.Module, styles: Styles, call: BlockCall) -> str | None:
        """Return what differs once the block is sharded, or None. `styles` is empty for experts and norms."""
        original = build_surrogate(block, styles, self._device)
        sharded = self._shard_surrogate(build_surrogate(block, styles, self._device), styles)
        for name, style in styles.items():
            if style == Style.ROW:
                hook = partial(_keep_local_features, getattr(sharded, name).shard_specs["weight"])
                getattr(original, name).register_forward_pre_hook(hook)

        for training in (False, True):
            for module in (*original.modules(), *sharded.modules()):
                module.training = training
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(parameter.is_floating_point())
            expected = self._original_runner.run_block(original, call)
            actual = self._sharded_runner.run_block(sharded, call)
            mismatch = _compare_results(sharded, actual, expected) or _find_unverified_member(styles, expected)
            if mismatch and not (training and self._is_random(original, call, expected)):
                return f"{mismatch} in training mode" if training else mismatch
        return None

    def _shard_surrogate(self, surrogate: Any, styles: Styles) -> Any:
        """Apply the plan to a surrogate. Experts get no group, since only their replaced forward method can differ."""
        tp = self._plan.tp
        mirror = get_mirror_group(tp.rank, tp.size, self._device) if tp and styles else None
        planner = BlockPlanner(surrogate, self._plan.config, tp=mirror, ep=None, alignment=self._plan.alignment)
        if mirror:
            planner.shard_block(surrogate, styles, mirror)
        elif is_experts(surrogate):
            planner.shard_experts(surrogate)
        apply_module_plans(planner.module_plans, ShardSpec.extract_local_shard, self._device)
        if isinstance(surrogate, GatedMLPMixin):
            move_input_projection(surrogate)
        return surrogate

    def _is_random(self, original: nn.Module, call: BlockCall, previous: TrialResults) -> bool:
        """Return whether a second run differs, as it does with dropout. Only evaluation mode is then comparable."""
        return not _is_close(self._original_runner.run_block(original, call).output, previous.output)


def _keep_local_features(spec: ShardSpec, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    """Scale a rowwise layer's input by the world size on this rank's features, and by 0 on the others."""
    assert spec.partition is not None
    (x,) = args
    group = spec.partition.group
    start, size = sizes_to_slices(spec.partition.split_sizes)[group.rank]
    scales = x.new_zeros(x.shape[-1])
    scales[start : start + size] = group.size
    return x.double() * scales


def _compare_results(sharded: nn.Module, actual: TrialResults, expected: TrialResults) -> str | None:
    """Return a description of the first output or gradient that differs, or None."""
    if not _is_close(actual.output, expected.output):
        return "sharding or fusing it changes its output"
    for actual_gradient, expected_gradient in zip(actual.input_gradients, expected.input_gradients, strict=True):
        if not _is_close(actual_gradient, expected_gradient):
            return "sharding or fusing it changes the gradient of its input"

    floor = GRADIENT_FLOOR * max(float(gradient.norm()) for gradient in expected.parameter_gradients.values())
    gradients = {id(sharded.get_parameter(name)): gradient for name, gradient in actual.parameter_gradients.items()}
    for module, name, spec in iter_shard_specs(sharded):
        if spec.source_name not in expected.parameter_gradients:  # a buffer, or a tied parameter's alias
            continue
        expected_shard = spec.extract_local_shard(expected.parameter_gradients[spec.source_name])
        for group, _, _ in spec.iter_rank_slices():  # The unsharded run counts this shard once for each rank.
            expected_shard /= group.size
        if not _is_close(gradients[id(getattr(module, name))], expected_shard, floor):
            return f"sharding or fusing it changes the gradient of {spec.source_name}"
    return None


def _find_unverified_member(styles: Styles, expected: TrialResults) -> str | None:
    """Report a member without a style that got no gradient. Only a trial can show that it acts on each head."""
    for name in expected.unused_parameters:
        if styles.get(name.partition(".")[0], "") is None:
            return f"{name} has no style in tp_plan, and received no gradient to verify"
    return None


def _is_close(actual: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
    """Return whether the tensors agree. They do not if either has a NaN."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= TOLERANCE * (expected.norm() + floor))
