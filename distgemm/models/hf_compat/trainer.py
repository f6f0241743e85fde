"""This module makes transformers' `Trainer`, and subclasses such as TRL's, train a sharded model.

A `Trainer` has no extension point that a model can reach, so its methods are patched. They are unchanged for any
other model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import wrapt

from distgemm.compat.torch_modules import is_managed_by_fsdp
from distgemm.models.adapters.peft_layers import unwrap_peft_model
from distgemm.models.checkpoint.optimizer_state import gather_optimizer_state, shard_optimizer_state
from distgemm.models.checkpoint.weight_reading import reload_weights
from distgemm.models.hf_compat.trainer_replicas import (
    gather_examples,
    get_replica_group,
    synchronize_sharded_parameters,
)
from distgemm.models.model_mixin import ParallelModelMixin

OPTIMIZER_FILE_NAME = "optimizer.pt"
SCHEDULER_FILE_NAME = "scheduler.pt"


@cache
def patch_trainer() -> None:
    """Patch `Trainer` once it is imported."""
    wrapt.register_post_import_hook(_wrap_methods, "transformers.trainer")


def _wrap_methods(module: Any) -> None:
    overrides: dict[str, Callable[..., Any]] = {
        "create_accelerator_and_postprocess": _create_accelerator,
        "train": _train,
        "_sync_replicated_trainable_parameters": _synchronize_parameters,
        "evaluation_loop": _run_evaluation_loop,
        "_save_optimizer_and_scheduler": _save_optimizer_and_scheduler,
        "_load_optimizer_and_scheduler": _load_optimizer_and_scheduler,
        "_load_from_checkpoint": _load_weights,
        "_load_best_model": _load_best_weights,
    }
    for name, override in overrides.items():
        if hasattr(module.Trainer, name):  # `_check_layout` rejects a version that lacks any.
            wrapt.wrap_function_wrapper(module.Trainer, name, _apply_to_sharded_models(override))
    wrapt.wrap_function_wrapper(module.Trainer, "__init__", _initialize)


def _has_sharded_model(trainer: Any) -> bool:
    return isinstance(unwrap_peft_model(trainer.model), ParallelModelMixin)


def _initialize(original: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
    """Set the flag that stops the trainer from adding DDP, and that makes all ranks call `save_pretrained`.

    The constructor rejects that flag unless the optimizer is never saved, so it is set afterwards.
    """
    original(*args, **kwargs)
    if _has_sharded_model(trainer):
        trainer.is_distributed_loading_by_transformers = True


def _apply_to_sharded_models(override: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that passes `override` the trainer, the original call, and that call's arguments."""

    def wrapper(original: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        if not _has_sharded_model(trainer):
            return original(*args, **kwargs)
        return override(trainer, partial(original, *args, **kwargs), *args, **kwargs)

    return wrapper


def _create_accelerator(trainer: Any, call_original: Callable[[], None]) -> None:
    """Make the trainer give the same batches to all ranks of `tp`, and different ones to each replica."""
    from accelerate import ParallelismConfig

    model = unwrap_peft_model(trainer.model)
    _check_layout(model, trainer)
    if dist.get_world_size() == 1:
        call_original()
        return
    config = ParallelismConfig(tp_size=model.tp.size, dp_shard_size=dist.get_world_size() // model.tp.size)
    trainer.args.parallelism_config = config
    # accelerate's validation rejects CPUs, and `_check_layout` covers the rest of it.
    with mock.patch.object(config, "_validate_accelerator"):
        call_original()


def _check_layout(model: Any, trainer: Any) -> None:
    """Raise ValueError unless the launched ranks hold replicas of a tensor-parallel model, on consecutive ranks."""
    if not hasattr(trainer, "_sync_replicated_trainable_parameters"):
        raise ValueError("Trainer needs a later transformers for a sharded model; version 5.27 is tested")
    if model.tp is None or model.ep not in (None, model.tp):
        raise ValueError(f"Trainer needs a model with tp, whose ep is None or tp; got tp={model.tp} and ep={model.ep}")
    tp_ranks = dist.get_process_group_ranks(model.tp.process_group)
    first_rank = dist.get_rank() // model.tp.size * model.tp.size
    if tp_ranks != list(range(first_rank, first_rank + model.tp.size)) or dist.get_world_size() % model.tp.size:
        raise ValueError(f"Trainer needs tp to be the mesh's last dimension, but it has the ranks {tp_ranks}")
    if trainer.args.world_size != dist.get_world_size():
        raise ValueError(
            f"TrainingArguments has world_size={trainer.args.world_size}, but {dist.get_world_size()} ranks run; "
            "launch with torchrun, and on CPUs pass use_cpu=True"
        )
    if trainer.args.fsdp or trainer.args.deepspeed or any(map(is_managed_by_fsdp, model.modules())):
        raise ValueError(
            "Trainer supports neither FSDP nor DeepSpeed on a sharded model; write the training loop yourself"
        )


def _train(trainer: Any, call_original: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    """Remove the gradient hooks of data parallelism when training ends."""
    with ExitStack() as trainer.replica_hooks:
        return call_original()


def _synchronize_parameters(trainer: Any, call_original: Callable[[], None], model: Any) -> None:
    """Keep the replicas equal. The original method covers only plain parameters, such as adapters."""
    call_original()
    if replica_group := get_replica_group(trainer):
        synchronize_sharded_parameters(trainer, replica_group)


def _run_evaluation_loop(trainer: Any, call_original: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    trainer.gather_function = partial(gather_examples, trainer)
    return call_original()


def _save_optimizer_and_scheduler(trainer: Any, call_original: Callable[[], None], output_dir: str) -> None:
    """Write the files that one device would. The original method saves only the first rank's shards."""
    state_dict = gather_optimizer_state(trainer.model, trainer.optimizer, keeps_result=trainer.args.should_save)
    if trainer.args.should_save:
        torch.save(state_dict, Path(output_dir, OPTIMIZER_FILE_NAME))
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_FILE_NAME))


def _load_optimizer_and_scheduler(trainer: Any, call_original: Callable[[], None], checkpoint: str | None) -> None:
    """Load this rank's shards of the optimizer's state. With `save_only_model`, a checkpoint has no such state."""
    if checkpoint is None or not Path(checkpoint, OPTIMIZER_FILE_NAME).exists():
        return
    state_dict = torch.load(Path(checkpoint, OPTIMIZER_FILE_NAME), map_location="cpu", mmap=True, weights_only=True)
    trainer.optimizer.load_state_dict(shard_optimizer_state(trainer.model, trainer.optimizer, state_dict))
    trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_FILE_NAME), weights_only=True))


def _load_weights(
    trainer: Any, call_original: Callable[[], None], resume_from_checkpoint: str, model: Any = None
) -> None:
    """Load this rank's shards. The original method skips keys that a checkpoint renames, as it does for experts."""
    if isinstance(trainer.model, ParallelModelMixin):
        reload_weights(trainer.model, Path(resume_from_checkpoint))
    else:  # peft loads its adapters.
        call_original()


def _load_best_weights(trainer: Any, call_original: Callable[[], None]) -> None:
    _load_weights(trainer, call_original, trainer.state.best_model_checkpoint)
