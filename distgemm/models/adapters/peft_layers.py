"""This module gives peft's layers their sharded behavior, whether peft adds them before or after sharding."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from distgemm.models import mixins
from distgemm.models.adapters.lora import LoraMixin, check_lora_config
from distgemm.models.model_mixin import ParallelModelMixin
from distgemm.nn.shard_spec import get_shard_specs


class TunerMixin(nn.Module):
    """This mixin makes a peft tuner call its model. peft calls `forward` directly, which skips the model's hooks."""

    model: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


@cache
def register_peft_hook() -> None:
    """From now on, convert each peft layer or tuner that is constructed around a sharded module."""
    register_module_module_registration_hook(_convert_wrapper)


def _convert_wrapper(wrapper: nn.Module, name: str, child: Any) -> None:
    """Convert `wrapper` if it is from peft. It runs whenever any module gets a child, even in its constructor."""
    if name == "base_layer" and get_shard_specs(child) and _is_tuner_layer(wrapper):
        _check_layer_types(wrapper, child, is_linear=isinstance(child, mixins.LinearMixin))
        _add_mixin_once(wrapper, LoraMixin)
    elif name == "model" and isinstance(child, ParallelModelMixin) and _is_tuner(wrapper):
        _add_mixin_once(wrapper, TunerMixin)


def _add_mixin_once(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        mixins.add_mixin(module, mixin)


def _is_tuner_layer(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer)


def _is_tuner(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].tuners.tuners_utils.BaseTuner)


def _check_layer_types(wrapper: nn.Module, base_layer: nn.Module, *, is_linear: bool) -> None:
    from peft.tuners import lora

    if not (is_linear and (type(wrapper) is lora.Linear or isinstance(wrapper, LoraMixin))):
        wrapper_class = type(wrapper)
        raise ValueError(
            f"a sharded model supports peft's LoRA on linear layers only, but got "
            f"{wrapper_class.__module__}.{wrapper_class.__name__} on {type(base_layer).__name__}"
        )


def unwrap_peft_model(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`. Any other model is returned as it is."""
    is_peft_model = "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)
    return model.get_base_model() if is_peft_model else model


@contextmanager
def detach_adapters(outer_model: Any) -> Iterator[None]:
    """Take the LoRA layers out of an unsharded model while it is sharded, and convert them if that succeeds.

    Raises:
        ValueError: the model has adapters of another kind.
    """
    model = unwrap_peft_model(outer_model)
    wrappers: dict[str, Any] = {path: module for path, module in model.named_modules() if _is_tuner_layer(module)}
    for wrapper in wrappers.values():
        _check_layer_types(wrapper, wrapper.base_layer, is_linear=True)
        for adapter_name in wrapper.lora_A:
            check_lora_config(wrapper, model.peft_config[adapter_name])

    for path, wrapper in wrappers.items():
        model.set_submodule(path, wrapper.base_layer)
    try:
        yield
    finally:
        for path, wrapper in wrappers.items():
            model.set_submodule(path, wrapper)

    for wrapper in wrappers.values():
        _convert_wrapper(wrapper, "base_layer", wrapper.base_layer)
        for matrices in (wrapper.lora_A, wrapper.lora_B):
            matrices.to(wrapper.base_layer.weight.device)
        for adapter_name in wrapper.lora_A:
            wrapper.broadcast_adapter(adapter_name)
    if outer_model is not model:
        _convert_wrapper(outer_model.base_model, "model", model)
