"""This module implements `experts_implementation="distgemm"` for transformers."""

from typing import Any, NamedTuple

from torch import Tensor

from distgemm.formats import TensorOrQuantized
from distgemm.kernels.elementwise.activations import SWIGLU_ALPHA, SWIGLU_LIMIT
from distgemm.models.hf_compat.private_api import (
    DEFAULT_GATE_FUNCTION,
    GPT_OSS_GATE_FUNCTION,
    get_gate_function_name,
    register_experts_implementation,
)
from distgemm.ops.moe import moe

# The GEMM epilogue that computes `act_fn(gate) * up`, by the class name of `act_fn`.
GLU_ACTIVATIONS = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "ReLU": "reglu",
}


class GateSpec(NamedTuple):
    """A gate spec says how experts combine their gate and up projections."""

    activation: str
    interleaved: bool  # whether gate and up rows alternate; otherwise all gate rows come first


def register_experts() -> None:
    """Make `experts_implementation="distgemm"` available in transformers, without importing that package."""
    register_experts_implementation("distgemm", run_unsharded_experts)


def run_unsharded_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run transformers' experts module on one device.

    Args:
        hidden_states: [num_tokens, hidden_size].
        top_k_index: the expert ids, as integers [num_tokens, top_k].
        top_k_weights: the routing weights, [num_tokens, top_k].

    Returns:
        [num_tokens, hidden_size], in the dtype of `hidden_states`.

    Raises:
        ValueError: the experts have an output norm, or an activation for which there is no kernel.
    """
    if getattr(experts, "has_post_expert_norm", False):  # Older releases of transformers lack the attribute.
        raise ValueError(
            "experts_implementation='distgemm' does not apply the norm of experts with has_post_expert_norm=True; "
            "use experts_implementation='grouped_mm'"
        )
    return run_experts(experts, hidden_states, top_k_index, top_k_weights, get_gate_spec(experts))


def run_experts(
    experts: Any, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, gate_spec: GateSpec, **parallel_options: Any
) -> Tensor:
    """Call `moe` with the weights of `experts`. `parallel_options` are its `group`, `num_experts` and `tp_group`."""
    gate_up = to_linear_layout(experts.gate_up_proj, experts.is_transposed)
    down = to_linear_layout(experts.down_proj, experts.is_transposed)
    output = moe(
        x,
        gate_up,
        down,
        expert_ids,
        routing_weights,
        gate_up_bias=experts.gate_up_proj_bias if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
        activation=gate_spec.activation,
        interleaved=gate_spec.interleaved,
        **parallel_options,
    )
    return output.to(x.dtype)


def to_linear_layout(weight: TensorOrQuantized, is_transposed: bool) -> TensorOrQuantized:
    """Return `weight` as [..., out_features, in_features]. A quantized weight always has that layout."""
    return weight.mT if is_transposed and isinstance(weight, Tensor) else weight


def get_gate_spec(experts: Any) -> GateSpec:
    """Return the gate spec of transformers' experts module, or raise ValueError if no kernel has its activation."""
    gate_function_name = get_gate_function_name(experts)
    act_fn_name = type(getattr(experts, "act_fn", None)).__name__  # Experts with a custom gate have no `act_fn`.
    if experts.has_gate and gate_function_name == DEFAULT_GATE_FUNCTION and act_fn_name in GLU_ACTIVATIONS:
        return GateSpec(activation=GLU_ACTIVATIONS[act_fn_name], interleaved=False)
    is_gpt_oss = gate_function_name == GPT_OSS_GATE_FUNCTION
    if is_gpt_oss and experts.alpha == SWIGLU_ALPHA.value and experts.limit == SWIGLU_LIMIT.value:
        return GateSpec(activation="clamped_swiglu", interleaved=True)
    raise ValueError(
        f"distgemm has no kernel for the activation of {type(experts).__name__} (act_fn={act_fn_name}, "
        f"gate function {gate_function_name}); run it unsharded, with experts_implementation='grouped_mm'"
    )
