"""A surrogate is a small copy of a block, with seeded random weights, the original's code and none of its state."""

import copy
import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.compat.torch_modules import (
    COMPILED_CALL_ATTRIBUTE,
    MODULE_INTERNALS,
    get_buffer_table,
    get_child_table,
    get_forward_hook_tables,
    get_non_persistent_buffer_names,
    get_parameter_table,
)
from distgemm.models.hf_compat.private_api import copy_config_for_fp64, is_config
from distgemm.models.tp_styles import Style, Styles, get_feature_count, is_experts, is_linear, is_transposed_linear

DTYPE = torch.float64  # rounding hides no difference in it, and it has no Triton kernels to compile
WEIGHT_RANK = 16  # of a surrogate linear layer's weight
MAX_EXPERT_DIMENSION = 8  # of the expert count, the hidden size and the intermediate size

CreateParameter = Callable[[nn.Module, str, Tensor], Tensor]  # from the original module, a name and its parameter


class TensorFactory:
    """A factory creates tensors of one dtype on one device, from a private random generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype = DTYPE, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def draw_normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self.dtype)

    def draw_parameter(self, *shape: int) -> Tensor:
        """Return a matrix that keeps its input's magnitude, or a vector of scales around 1."""
        values = self.draw_normal(*shape)
        return values / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + values / 4

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        """Return a copy. A meta tensor gives random floats, true masks or zero indices."""
        if not tensor.is_meta:
            return tensor.detach().to(self.device, self.dtype if tensor.is_floating_point() else None, copy=True)
        if tensor.is_floating_point():
            return self.draw_parameter(*tensor.shape)
        return torch.full((), tensor.dtype == torch.bool, dtype=tensor.dtype, device=self.device).expand(tensor.shape)


def copy_modules(root: nn.Module, factory: TensorFactory, create_parameter: CreateParameter) -> dict[nn.Module, Any]:
    """Return a copy of `root` and of each submodule, by original. The copies have new parameters and no hooks."""
    copies: dict[nn.Module, Any] = {module: object.__new__(type(module)) for module in root.modules()}
    parameters: dict[int, nn.Parameter] = {}
    configs: dict[int, Any] = {}
    for module, module_copy in copies.items():
        nn.Module.__init__(module_copy)
        for name, value in vars(module).items():
            if name not in MODULE_INTERNALS and name != COMPILED_CALL_ATTRIBUTE:
                vars(module_copy)[name] = _copy_attribute(value, copies, configs, factory)
        for name, child in get_child_table(module).items():
            get_child_table(module_copy)[name] = None if child is None else copies[child]
        for name, buffer in get_buffer_table(module).items():
            get_buffer_table(module_copy)[name] = None if buffer is None else factory.copy_tensor(buffer)
        get_non_persistent_buffer_names(module_copy).update(get_non_persistent_buffer_names(module))
        for name, parameter in get_parameter_table(module).items():
            if parameter is not None and id(parameter) not in parameters:
                if parameter.is_floating_point():
                    values = create_parameter(module, name, parameter)
                else:
                    values = factory.copy_tensor(parameter)
                parameters[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
            get_parameter_table(module_copy)[name] = parameters.get(id(parameter))
    return copies


def _copy_attribute(value: Any, copies: dict[nn.Module, Any], configs: dict[int, Any], factory: TensorFactory) -> Any:
    """Return the value of an attribute for a module's copy, in which references to modules lead to their copies."""
    copy_item = partial(_copy_attribute, copies=copies, configs=configs, factory=factory)
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, Tensor):
        return factory.copy_tensor(value)
    if isinstance(value, MethodType):  # a forward that was patched onto the instance
        return MethodType(value.__func__, copy_item(value.__self__))
    if isinstance(value, partial):
        return partial(value.func, *map(copy_item, value.args), **value.keywords)
    if isinstance(value, list | dict | set):
        return copy.copy(value)
    if is_config(value):
        if id(value) not in configs:
            configs[id(value)] = copy_config_for_fp64(value)
        return configs[id(value)]
    return value


def build_surrogate(block: nn.Module, styles: Styles, device: torch.device) -> Any:
    """Return a small FP64 copy of a block. Every call with the same arguments gives the same weights."""
    factory = TensorFactory(device)
    return _build_experts(block, factory) if is_experts(block) else _build_low_rank(block, styles, factory)


def get_linear_shape(linear: Any) -> tuple[int, int]:
    """Return the output and input feature counts of a linear layer."""
    return get_feature_count(linear, is_input=False), get_feature_count(linear, is_input=True)


def _build_low_rank(block: nn.Module, styles: Styles, factory: TensorFactory) -> Any:
    """Factor each linear layer into a weight and a fixed projection, which a hook applies.

    The projection is on the side that is never sharded: the output of a rowwise layer, and the input of any other. So
    all activations keep their real shapes, and a weight has only WEIGHT_RANK values for each sharded feature.
    """
    row_layers = {getattr(block, name) for name, style in styles.items() if style == Style.ROW}

    def create_parameter(module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        if not is_linear(module):
            return factory.draw_parameter(*parameter.shape)
        output_count, input_count = get_linear_shape(module)
        shape = (WEIGHT_RANK, input_count) if module in row_layers else (output_count, WEIGHT_RANK)
        if name == "weight":
            weight = factory.draw_parameter(*shape)
            return weight.T.contiguous() if is_transposed_linear(module) else weight
        # Only rank 0 adds a rowwise layer's bias, so a mirror group would not sum a nonzero one correctly.
        bias = factory.draw_normal(shape[0])
        return torch.zeros_like(bias) if module in row_layers else bias

    copies = copy_modules(block, factory, create_parameter)
    projections: dict[int, Tensor] = {}  # gate and up must share theirs, since they may be fused
    for module, module_copy in copies.items():
        if not is_linear(module):
            continue
        output_count, input_count = get_linear_shape(module)
        if module in row_layers:
            projection = factory.draw_parameter(output_count, WEIGHT_RANK)
            module_copy.register_forward_hook(partial(_project_output, projection))
        else:
            projection = projections.setdefault(input_count, factory.draw_parameter(WEIGHT_RANK, input_count))
            module_copy.register_forward_pre_hook(partial(_project_input, projection))
        if is_transposed_linear(module) and module in row_layers:
            module_copy.nf = WEIGHT_RANK  # Conv1D's output feature count
    return copies[block]


def move_input_projection(mlp: Any) -> None:
    """Apply the projection of gate and up once, ahead of a surrogate MLP. Their hooks would keep them from fusing."""
    for projection in (mlp.gate_proj, mlp.up_proj):
        pre_hooks, _ = get_forward_hook_tables(projection)
        _, hook = pre_hooks.popitem()
    mlp.register_forward_pre_hook(hook)


def _project_input(projection: Tensor, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].to(DTYPE) @ projection.T


def _project_output(projection: Tensor, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    return output @ projection.T


def _build_experts(experts: Any, factory: TensorFactory) -> Any:
    """Reduce the expert count, the hidden size and the intermediate size, in the weights and in the attributes."""
    sizes = {size: min(size, MAX_EXPERT_DIMENSION) for size in experts.down_proj.shape}
    intermediate_size = sizes[experts.down_proj.shape[1 if experts.is_transposed else 2]]
    gate_up_dims = {"gate_up_proj": 2 if experts.is_transposed else 1, "gate_up_proj_bias": 1}

    def create_parameter(module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        shape = [sizes.get(size, size) for size in parameter.shape]
        if name in gate_up_dims:
            shape[gate_up_dims[name]] = 2 * intermediate_size
        return factory.draw_parameter(*shape)

    surrogate = copy_modules(experts, factory, create_parameter)[experts]
    for name, value in vars(surrogate).items():
        if type(value) is int and name.endswith(("_size", "_dim", "_experts")):
            vars(surrogate)[name] = sizes.get(value, value)
    return surrogate
