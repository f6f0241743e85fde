"""This module keeps the values that tensor-parallel ranks replicate equal on all of them."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from distgemm.comm.group import Group
from distgemm.compat.random_patches import patch_checkpointed_effects, patch_overridable_random_functions
from distgemm.models import mixins
from distgemm.models.randomness.scopes import NewHookScan, register_random_sources
from distgemm.nn.input_checks import check_equal_inputs

DECODER_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
LOSS_INPUTS = ("labels", "shift_labels")


def synchronize_replicas(model: Any) -> None:
    """Make the ranks of `model.tp` compare their inputs and agree on random values. Nothing is communicated here."""
    if model.tp is None or model.tp.size == 1:
        return
    patch_overridable_random_functions()
    patch_checkpointed_effects()
    _register_input_checks(model)
    register_random_sources(model)
    model.register_forward_pre_hook(NewHookScan())


@dataclass(frozen=True)
class InputCheck:
    """This forward pre-hook compares the arguments called `names` between the ranks."""

    group: Group
    names: tuple[str, ...]
    parameter_names: tuple[str, ...]  # of the module's forward method, in order

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        inputs = {name: arguments.get(name) for name in self.names}
        if isinstance(inputs.get("attention_mask"), dict):  # one mask for each type of layer
            inputs |= {f"attention_mask[{key}]": mask for key, mask in arguments["attention_mask"].items()}
        check_equal_inputs(type(module).__name__, inputs, self.group)


def _register_input_checks(model: Any) -> None:
    """Check each input in the innermost module that takes it, since users also call those modules directly."""
    from transformers import PreTrainedModel

    embedding = model.get_input_embeddings()
    submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    decoder = [submodel for submodel in submodels if embedding in submodel.modules()][-1]
    embedding_checks_ids = isinstance(embedding, mixins.EmbeddingMixin) and embedding.group is not None
    decoder_inputs = tuple(name for name in DECODER_INPUTS if name != "input_ids" or not embedding_checks_ids)
    for module, names in ((decoder, decoder_inputs), (model, LOSS_INPUTS)):
        parameter_names = tuple(inspect.signature(module.forward).parameters)
        check = InputCheck(group=model.tp, names=names, parameter_names=parameter_names)
        module.register_forward_pre_hook(check, with_kwargs=True)
