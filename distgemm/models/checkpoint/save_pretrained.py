"""This module saves a sharded model as a plain Hugging Face checkpoint."""

import copy
import json
import math
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from distgemm.comm import collectives
from distgemm.file_io import PathLike, expand_path, parse_json_object, read_bytes, wrap_parse_errors
from distgemm.models.checkpoint.config import CONFIG_NAME, GENERATION_CONFIG_NAME
from distgemm.models.checkpoint.quantized import check_not_quantized
from distgemm.models.checkpoint.rank_coordination import run_on_all_ranks, run_on_rank_zero
from distgemm.models.checkpoint.safetensors_io import (
    INDEX_NAME,
    INDEX_SUFFIX,
    MAX_MANIFEST_BYTES,
    WEIGHTS_NAME,
    open_safetensors,
    split_into_batches,
    write_safetensors,
)
from distgemm.models.checkpoint.transactions import TAG_PATTERN, CheckpointLayout, Transaction, open_transaction
from distgemm.models.hf_compat.key_conversion import find_checkpoint_keys
from distgemm.nn.parameters import to_local
from distgemm.nn.shard_spec import BlockIndex, ShardSpec, iter_shard_specs

PICKLED_WEIGHTS_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# A file is from `save_pretrained` if the checkpoint's index lists it under such a name. The name alone proves nothing.
SAVED_FILE_PATTERN = re.compile(rf"model-\d{{5,}}-of-\d{{5,}}-{TAG_PATTERN}\.safetensors")


class CheckpointEntry(NamedTuple):
    """An entry is one tensor to write. It is the block at `block_index` of the model's `tensor`."""

    key: str
    shape: tuple[int, ...]
    tensor: Tensor
    spec: ShardSpec
    block_index: BlockIndex

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensor.itemsize


@torch.no_grad()
def save_pretrained(model: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a directory that transformers loads. Every launched rank must call it, and rank 0 writes to its `path`.

    The tensors have transformers' usual names and shapes. The weights and the configs replace those of an earlier save
    atomically. An error on one rank is raised on all.

    Args:
        model: a model from `dg.parallelize` or `dg.from_pretrained`, with or without FSDP2.
        path: the output directory, which is created if it is missing. A leading `~` is expanded.
        overwrite: also replace, and delete, weights that `save_pretrained` did not write.

    Raises:
        FileExistsError: `path` holds such weights, and `overwrite` is False.
        TimeoutError: another job held the directory's lock for too long.
        OSError: a file could not be written. The previous checkpoint is intact.
        ValueError: the model is quantized, is not sharded, or has parameters on the meta device.
    """
    run_on_all_ranks(partial(check_not_quantized, model))
    entries = run_on_all_ranks(partial(_list_entries, model))
    config_texts = run_on_all_ranks(partial(_serialize_configs, model))
    # A file is written from memory, so none is larger than the largest tensor.
    batches = split_into_batches(entries, lambda entry: entry.nbytes)
    layout = CheckpointLayout(
        journal_name=".distgemm-pretrained.journal",
        entry_names=(CONFIG_NAME, GENERATION_CONFIG_NAME, WEIGHTS_NAME, INDEX_NAME),
        list_data_files=_list_weight_files,
    )
    with open_transaction(expand_path(path), layout) as transaction:
        run_on_rank_zero(partial(_list_replaced_files, transaction.directory, overwrite))  # It raises before any write.
        entries_by_file_name = {}
        for file_number, batch in enumerate(batches, 1):
            file_name = f"model-{file_number:05}-of-{len(batches):05}-{transaction.tag}.safetensors"
            entries_by_file_name[file_name] = batch
            tensors = {entry.key: _gather_entry(entry) for entry in batch}
            run_on_rank_zero(partial(write_safetensors, transaction.output_directory / file_name, tensors))
            tensors.clear()
        run_on_rank_zero(partial(_commit_weights, transaction, entries_by_file_name, config_texts, overwrite))


def _list_entries(model: Any) -> list[CheckpointEntry]:
    """Return the tensors to write, with each tied one once. Raise ValueError if a parameter cannot be saved."""
    entries = []
    seen_ids = set()
    for module, name, spec in iter_shard_specs(model):
        tensor = getattr(module, name)
        if id(tensor) in seen_ids:
            continue
        seen_ids.add(id(tensor))
        locations = find_checkpoint_keys(model, {spec.source_name: spec.original_shape})[spec.source_name]
        entries += [
            CheckpointEntry(key=key, shape=location.shape, tensor=tensor, spec=spec, block_index=location.block_index)
            for key, location in locations.items()
        ]
    for name, parameter in model.named_parameters():
        if id(parameter) not in seen_ids or parameter.is_meta:
            raise ValueError(
                f"save_pretrained: {name} (device={parameter.device}) has no values, "
                "or is not from dg.parallelize or dg.from_pretrained"
            )
    return entries


def _gather_entry(entry: CheckpointEntry) -> Tensor:
    """All-gather an entry. Return it as a CPU tensor on rank 0, and an empty tensor on the other ranks."""
    tensor = entry.tensor
    spec = entry.spec
    if isinstance(tensor, DTensor):
        # FSDP2 adds leading mesh dimensions, of which the spec knows nothing.
        num_fsdp_dims = tensor.device_mesh.ndim - len(spec.shard_dims)
        if num_fsdp_dims:
            fsdp_placements = [Replicate() for _ in range(num_fsdp_dims)]
            tensor = tensor.redistribute(placements=[*fsdp_placements, *tensor.placements[num_fsdp_dims:]])
    block = spec.get_local_block(to_local(tensor), entry.block_index)
    for group, dim, rank_slices in spec.iter_rank_slices(entry.block_index):
        split_sizes = [rank_slice.size for rank_slice in rank_slices]
        block = collectives.all_gather(block.movedim(dim, 0), group, split_sizes).movedim(0, dim)
    if dist.get_rank() != 0:
        return torch.empty(0, device="cpu")
    return block.cpu().contiguous().view(entry.shape)


def _serialize_configs(model: Any) -> dict[str, str]:
    """Return the text of each config file, by its name."""
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    vars(config).pop("transformers_weights", None)  # It names a file of the checkpoint that was loaded.
    texts = {CONFIG_NAME: config.to_json_string()}
    if model.can_generate():
        texts[GENERATION_CONFIG_NAME] = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
    return texts


def _list_weight_files(directory: Path) -> set[str]:
    """Return the existing safetensors files that a reader of `directory` may open. A damaged JSON file lists none."""
    file_names = {WEIGHTS_NAME}
    index_names = [INDEX_NAME]
    with suppress(FileNotFoundError, ValueError), wrap_parse_errors(CONFIG_NAME):
        weights_name = parse_json_object(read_bytes(directory / CONFIG_NAME))["transformers_weights"]
        if weights_name.endswith(INDEX_SUFFIX):
            index_names.append(weights_name)
        else:
            file_names.add(weights_name)
    for index_name in index_names:
        # The index is not validated, so that one invalid entry does not hide the files that the others list.
        with suppress(FileNotFoundError, ValueError), wrap_parse_errors(index_name):
            index = parse_json_object(read_bytes(directory / index_name, MAX_MANIFEST_BYTES))
            file_names.update(index["weight_map"].values())
    return {name for name in file_names if str(name).endswith(".safetensors") and (directory / str(name)).is_file()}


def _list_replaced_files(directory: Path, overwrite: bool) -> set[str]:
    """Return the weight files that a save into `directory` deletes, or raise if that needs `overwrite`."""
    file_names = _list_weight_files(directory)
    foreign_names = [name for name in file_names if not SAVED_FILE_PATTERN.fullmatch(name)]
    if not file_names:  # Pickled weights are never deleted, but they would lose their config.
        foreign_names = [name for name in PICKLED_WEIGHTS_NAMES if (directory / name).exists()]
    if foreign_names and not overwrite:
        raise FileExistsError(
            f"save_pretrained: path={str(directory)!r} holds {min(foreign_names)}, which distgemm did not write; "
            "save to another directory, or pass overwrite=True to replace those weights"
        )
    return file_names


def _commit_weights(
    transaction: Transaction,
    entries_by_file_name: dict[str, list[CheckpointEntry]],
    config_texts: dict[str, str],
    overwrite: bool,
) -> None:
    """Check that the staged files are complete, and commit them with their index and the configs."""
    weight_map = {}
    total_bytes = 0
    for file_name, entries in entries_by_file_name.items():
        with open_safetensors(transaction.output_directory / file_name) as tensors:
            for entry in entries:
                stored_shape = tuple(tensors.get_slice(entry.key).get_shape())
                if stored_shape != tuple(entry.shape):
                    raise ValueError(f"{entry.key} has shape {list(stored_shape)}, expected {list(entry.shape)}")
                weight_map[entry.key] = file_name
                total_bytes += entry.nbytes
    index_text = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    replaced_files = _list_replaced_files(transaction.directory, overwrite)
    transaction.commit({**config_texts, INDEX_NAME: index_text}, replaced_files)
