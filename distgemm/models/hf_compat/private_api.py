"""This module wraps the private attributes and methods of transformers' models, configs and experts."""

import copy
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

DEFAULT_GATE_FUNCTION = "_default_apply_gate"  # act_fn(gate) * up, with the gate rows first
GPT_OSS_GATE_FUNCTION = "GptOssExperts._apply_gate"  # clamped SwiGLU, with gate and up rows interleaved


def register_experts_implementation(name: str, forward: Callable[..., Tensor]) -> None:
    """Register `forward` as `experts_implementation=name` once transformers imports its experts, which is slow."""

    def register_forward(moe_module: Any) -> None:
        moe_module.ExpertsInterface.register(name, forward)

    wrapt.register_post_import_hook(register_forward, "transformers.integrations.moe")


def get_gate_function_name(experts: Any) -> str:
    """Return the qualified name of the function with which an experts module combines gate and up."""
    return experts._apply_gate.__qualname__


def get_dtype_overrides(model: Any) -> dict[str, torch.dtype]:
    """Return the dtype, by name pattern, of each tensor that transformers keeps in FP32 in a 16-bit model."""
    return model._get_dtype_plan(model.config.dtype)


def get_ignored_key_patterns(model: Any) -> Collection[str]:
    """Return the patterns of the checkpoint keys that the model declares it does not need."""
    return model._keys_to_ignore_on_load_unexpected or ()


def is_initialized(module_or_parameter: nn.Module | Tensor) -> bool:
    """Return whether transformers has initialized or loaded a module or a parameter."""
    return getattr(module_or_parameter, "_is_hf_initialized", False)


def copy_initialized_flag(source: Tensor, destination: Tensor) -> None:
    """Make transformers skip `destination` in initialization if it would skip `source`."""
    vars(destination)["_is_hf_initialized"] = is_initialized(source)


def get_module_initializer(model: Any) -> Callable[[nn.Module], None]:
    """Return the function that runs the model's `_init_weights` on one module, unless that is initialized already."""
    return model._initialize_weights


def guard_init_functions() -> AbstractContextManager[None]:
    """Return a context in which `torch.nn.init` skips the parameters that are initialized already."""
    from transformers.initialization import guard_torch_init_functions

    return guard_torch_init_functions()


def is_config(value: Any) -> bool:
    """Return whether `value` is a transformers config, which selects the attention implementation."""
    return hasattr(value, "_attn_implementation_internal")


def copy_config_for_fp64(config: Any) -> Any:
    """Return a copy of `config` that selects attention and experts implementations which run in FP64 on any device."""
    config = copy.copy(config)
    if config._attn_implementation_internal != "sdpa":
        config._attn_implementation_internal = "eager"
    config._experts_implementation_internal = "eager"
    return config
