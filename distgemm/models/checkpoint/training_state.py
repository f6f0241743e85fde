"""This module saves and loads training state, which resumes on any world size.

Tensors go into safetensors files and the rest into state.json, so that nothing is pickled. state.json names the
directory of tensors, and replacing it commits a save.
"""

import hashlib
import os
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distgemm.file_io import PathLike, expand_path, fsync_path, parse_json_object, read_bytes, wrap_parse_errors
from distgemm.models.checkpoint.layout_migration import LayoutMigration
from distgemm.models.checkpoint.quantized import check_not_quantized
from distgemm.models.checkpoint.rank_coordination import all_gather_objects, run_on_all_ranks, run_on_rank_zero
from distgemm.models.checkpoint.safetensors_io import MAX_MANIFEST_BYTES
from distgemm.models.checkpoint.state_file import (
    STATE_NAME,
    VERSION,
    VERSION_1_KEYS,
    StateFile,
    decode_value,
    encode_value,
    read_state_file,
    serialize_state_file,
)
from distgemm.models.checkpoint.tensor_files import (
    ChunkReader,
    FileRecord,
    copy_to_host,
    verify_checksums,
    write_tensors,
)
from distgemm.models.checkpoint.transactions import CheckpointLayout, Transaction, open_transaction
from distgemm.nn.parameters import to_local


def save_checkpoint(path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, **extra: Any) -> None:
    """Save a training state, which loads on any world size. Every launched rank must call it.

    It replaces the previous state in `path` atomically. Buffers that are not sharded are taken from rank 0. An error on
    one rank is raised on all.

    Args:
        path: a directory that all ranks share. It is created if it is missing, and a leading `~` is expanded.
        model: any module whose state dict holds tensors or DTensors, such as a sharded model or `dg.nn` layers.
        optimizer: an optimizer of the model's parameters, or None to save no optimizer state.
        **extra: tensors, numbers, strings, and dicts, lists and tuples of those, such as the step and a scheduler's
            `state_dict()`. They must be equal on all ranks.

    Raises:
        ValueError: the ranks differ in `path`, in `extra` or in the optimizer's settings; a value cannot be saved; or
            the model is quantized or on the meta device.
        FileExistsError: `path` holds a state.json of another program, or of a later distgemm.
        TimeoutError: another job held the directory's lock for too long.
        OSError: a file could not be written. The previous state is intact.
    """
    tree, tensors, fingerprints = run_on_all_ranks(partial(_encode_state, model, optimizer, extra))
    _check_ranks_agree(fingerprints)
    layout = CheckpointLayout(
        journal_name=".distgemm-state.journal", entry_names=(STATE_NAME,), list_data_files=_list_tensor_files
    )
    with open_transaction(expand_path(path), layout) as transaction:
        tensor_directory = transaction.output_directory / f"tensors-{transaction.tag}"
        run_on_rank_zero(partial(_check_replaceable, transaction.directory / STATE_NAME))
        run_on_rank_zero(tensor_directory.mkdir)
        run_on_all_ranks(partial(_check_shared, transaction.directory, tensor_directory))
        records: dict[str, FileRecord] = {}
        for rank_records in all_gather_objects(write_tensors(tensor_directory, tensors)):
            records |= rank_records
        run_on_rank_zero(partial(_commit_state, transaction, tensor_directory, records, tree, tensors))


def load_checkpoint(path: PathLike, model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Restore `model` and `optimizer` in place, once the files are verified. Every launched rank must call it.

    The world size may differ from that of the save. An error on one rank is raised on all.

    Args:
        path: the directory that was given to `save_checkpoint`. A leading `~` is expanded.
        model: a module with the saved names and shapes. One on the meta device needs `to_empty` first.
        optimizer: an optimizer of the saved class, with the same parameter groups, or None to load only the model.

    Returns:
        The `extra` arguments of `save_checkpoint`, with their tensors on the CPU.

    Raises:
        FileNotFoundError: `path` holds no checkpoint, or a file is missing. Nothing has changed.
        ValueError: a file is damaged or does not match `model` or `optimizer`, or the ranks see different checkpoints.
            Nothing has changed.
        RuntimeError: reading failed after the verification, so `model` and `optimizer` are partly overwritten.
    """
    file = expand_path(path) / STATE_NAME
    state_file, chunk_reader = run_on_all_ranks(partial(_open_checkpoint, file, model, optimizer))
    if len(set(all_gather_objects(state_file.checksum))) > 1:
        raise ValueError(
            f"load_checkpoint: path={str(path)!r} holds different checkpoints on different ranks; "
            "give a directory that all ranks share, and that no job is saving to"
        )
    run_on_all_ranks(partial(verify_checksums, state_file.checksums))
    try:
        return run_on_all_ranks(partial(_restore_state, state_file.tree, chunk_reader, model, optimizer))
    except Exception as error:
        # A caller may take the other error types to mean that nothing has changed, and go on training.
        raise RuntimeError(
            f"load_checkpoint: reading path={str(path)!r} failed, and the model and the optimizer are partly "
            f"overwritten; load a checkpoint again before using them. The cause: {error}"
        ) from error


def _get_model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with each tied tensor once, or raise ValueError if a tensor has no storage."""
    check_not_quantized(model)
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} in the model's state dict is a {type(tensor).__name__}, expected a tensor")
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device, where it has no values to save or overwrite; "
                "create the model on a real device, or call model.to_empty(device=...) before load_checkpoint"
            )
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _remove_compile_prefixes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under names that `torch.compile` does not change."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def _describe_optimizer(model: nn.Module, optimizer: Optimizer) -> list[Any]:
    """Return the optimizer's class name, and each group's parameters as their indices in the model."""
    indices = {parameter: index for index, parameter in enumerate(model.parameters())}
    groups = [[indices.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
    return [type(optimizer).__name__, *groups]


def _encode_state(
    model: nn.Module, optimizer: Optimizer | None, extra: dict[str, Any]
) -> tuple[Any, dict[str, Tensor], dict[str, str]]:
    """Return the JSON tree, the tensors that this rank can write, and fingerprints of what all ranks must agree on."""
    tensors = _remove_compile_prefixes(_get_model_tensors(model))
    state: dict[str, Any] = {"extra": extra, "model": {name: list(tensor.shape) for name, tensor in tensors.items()}}
    fingerprints = {"model": _compute_fingerprint(tensors, includes_tensor_values=False)}
    if dist.get_rank() != 0:
        # Buffers such as batch statistics may differ between replicas. As in DistributedDataParallel, rank 0's count.
        tensors = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter | DTensor)}
    if optimizer is not None:
        state["optimizer"] = optimizer.state_dict()
        state["trained"] = _describe_optimizer(model, optimizer)
        fingerprints["optimizer"] = _compute_fingerprint(state["optimizer"], includes_tensor_values=False)
    tree = encode_value(state, "", tensors)
    for name, value in extra.items():
        fingerprints[f"extra[{name!r}]"] = _compute_fingerprint(value, includes_tensor_values=True)
    return tree, tensors, fingerprints


def _compute_fingerprint(value: Any, includes_tensor_values: bool) -> str:
    """Return a digest of `value` that ignores the order of dict keys, and the values of DTensors."""

    def normalize_value(item: Any) -> Any:
        if isinstance(item, Tensor):
            if not includes_tensor_values or isinstance(item, DTensor) or item.numel() == 0:
                return item.shape, item.dtype
            return item.shape, item.dtype, zlib.crc32(copy_to_host(item).view(-1).view(torch.uint8).numpy().data)
        if isinstance(item, dict):
            return {key: normalize_value(item[key]) for key in sorted(item, key=repr)}
        if isinstance(item, list | tuple):
            return [normalize_value(element) for element in item]
        return item

    return hashlib.sha256(repr(normalize_value(value)).encode()).hexdigest()


def _check_ranks_agree(fingerprints: dict[str, str]) -> None:
    """Raise ValueError if any rank's fingerprints differ from those of rank 0."""
    expected, *peer_fingerprints = all_gather_objects(fingerprints)
    for rank, actual in enumerate(peer_fingerprints, 1):
        if differences := expected.items() ^ actual.items():
            name, _ = min(differences)
            raise ValueError(
                f"save_checkpoint: {name} differs between rank 0 and rank {rank}, and only one copy is saved; "
                "pass the same value on all ranks, such as a list of every rank's value from all_gather_object"
            )


def _check_replaceable(file: Path) -> None:
    """Raise FileExistsError if `file` is valid JSON that this version did not write. A damaged file is replaced."""
    try:
        with wrap_parse_errors(file):
            document = parse_json_object(read_bytes(file, MAX_MANIFEST_BYTES))
    except (FileNotFoundError, ValueError):
        return
    if not document.keys() >= VERSION_1_KEYS or document.get("version", 1) not in (1, VERSION):
        raise FileExistsError(
            f"save_checkpoint: {file} is from another program or a later distgemm; "
            "save to another directory, or remove that file"
        )


def _check_shared(directory: Path, tensor_directory: Path) -> None:
    """Raise ValueError unless this rank sees the directory that rank 0 has just created."""
    if not tensor_directory.is_dir():
        for parent in reversed(tensor_directory.absolute().parents):
            with suppress(OSError):
                os.scandir(parent).close()  # NFS caches failed lookups until their directory is opened again.
    if not tensor_directory.is_dir():
        raise ValueError(
            f"save_checkpoint: path={str(directory.absolute())!r} on rank {dist.get_rank()} is not the directory "
            "that rank 0 saves to; give a directory that all ranks share"
        )


def _list_tensor_files(directory: Path) -> set[str]:
    """Return the files that state.json lists, relative to `directory`. A missing or damaged one lists none."""
    try:
        files = read_state_file(directory / STATE_NAME).sizes
    except (FileNotFoundError, ValueError):
        return set()
    return {str(file.relative_to(directory)) for file in files}


def _commit_state(
    transaction: Transaction,
    tensor_directory: Path,
    records: dict[str, FileRecord],
    tree: Any,
    tensors: dict[str, Tensor],
) -> None:
    """Check that the staged files hold every tensor, and commit them."""
    fsync_path(tensor_directory)
    sizes = {tensor_directory / name: record.size for name, record in records.items()}
    chunk_reader = ChunkReader(tensor_directory, sizes)
    with wrap_parse_errors(f"save_checkpoint: the new files for {transaction.directory} are incomplete"):
        for key, tensor in tensors.items():
            chunk_reader.check_tensor(key, list(tensor.shape))
    text = serialize_state_file(tensor_directory.name, records, tree)
    transaction.commit({STATE_NAME: text}, _list_tensor_files(transaction.directory))


def _open_checkpoint(file: Path, model: nn.Module, optimizer: Optimizer | None) -> tuple[StateFile, ChunkReader]:
    """Check all that can be checked without reading tensors' values, and change nothing."""
    if not file.exists():
        raise FileNotFoundError(
            f"{file.parent} holds no checkpoint: it has no {STATE_NAME}. Pickled ones are never read"
        )
    model_tensors = _remove_compile_prefixes(_get_model_tensors(model))
    state_file = read_state_file(file)
    chunk_reader = ChunkReader(state_file.tensor_directory, state_file.sizes)

    def decode_and_check(value: Any) -> Any:
        return decode_value(value, lambda key, shape, _: chunk_reader.check_tensor(key, shape))

    with wrap_parse_errors(file):
        migration = LayoutMigration(state_file.tree, model, model_tensors)
        optimizer_groups = None if optimizer is None else _describe_optimizer(model, optimizer)[1:]
        state_file = replace(state_file, tree=migration.migrate_tree(optimizer_groups))
        chunk_reader.aliases = migration.aliases
        model_shapes = {name: list(tensor.shape) for name, tensor in model_tensors.items()}
        _check_model_shapes(decode_and_check(state_file.tree["model"]), model_shapes)
        for name, shape in model_shapes.items():
            chunk_reader.check_tensor(name, shape)
        state = {name: decode_and_check(value) for name, value in state_file.tree.items()}
        if not isinstance(state["extra"], dict):
            raise ValueError(f"its extra is a {type(state['extra']).__name__}, expected a dict")
        if optimizer is not None:
            _check_optimizer(state, model, optimizer)
        if state_file.saved_checksum not in (None, state_file.checksum):
            raise ValueError(f"its CRC-32 is {state_file.checksum}, but it was saved with {state_file.saved_checksum}")
    return state_file, chunk_reader


def _check_model_shapes(saved_shapes: dict[str, list[int]], model_shapes: dict[str, list[int]]) -> None:
    for name in sorted(saved_shapes.keys() | model_shapes.keys()):
        saved_shape = saved_shapes.get(name, "absent")
        model_shape = model_shapes.get(name, "absent")
        if saved_shape != model_shape:
            raise ValueError(f"{name} is {saved_shape} in the checkpoint, but {model_shape} in the model")


def _check_optimizer(state: dict[str, Any], model: nn.Module, optimizer: Optimizer) -> None:
    """Raise ValueError unless each parameter would get the optimizer state that was saved for it."""
    if state.get("trained") != _describe_optimizer(model, optimizer):
        raise ValueError("it was not saved with an optimizer of the same parameters in the same groups")
    tensors = _remove_compile_prefixes(_get_model_tensors(model))
    names = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]
    if names != [name for name in state["model"] if isinstance(tensors[name], nn.Parameter)]:
        raise ValueError("the model's parameters are in another order, so they would get each other's optimizer state")
    saved_indices = [group["params"] for group in state["optimizer"]["param_groups"]]
    expected_indices = [group["params"] for group in optimizer.state_dict()["param_groups"]]
    if saved_indices != expected_indices or not state["optimizer"]["state"].keys() <= set(chain(*expected_indices)):
        raise ValueError("its optimizer state refers to parameters that the optimizer does not have")


def _find_reusable_tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's tensors that a load can overwrite in place, by key: those that share no storage."""
    tensors: dict[str, Tensor] = {}
    with suppress(ValueError):  # What cannot be saved is replaced.
        encode_value({"optimizer": {"state": optimizer.state_dict()["state"]}}, "", tensors)

    def get_address(tensor: Tensor) -> int:
        return to_local(tensor.detach()).untyped_storage().data_ptr()

    use_counts = Counter(get_address(tensor) for tensor in chain(tensors.values(), model.parameters()))
    return {key: tensor for key, tensor in tensors.items() if use_counts[get_address(tensor)] == 1}


@torch.no_grad()
def _restore_state(
    tree: dict[str, Any], chunk_reader: ChunkReader, model: nn.Module, optimizer: Optimizer | None
) -> dict[str, Any]:
    """Overwrite the model and the optimizer, and return `extra`."""
    model_tensors = _get_model_tensors(model)
    tensors = _remove_compile_prefixes(model_tensors)
    reusable_tensors = {} if optimizer is None else _find_reusable_tensors(model, optimizer)

    def create_tensor(parameter: Tensor | None, key: str, shape: list[int], is_sharded: bool) -> Tensor:
        dtype = chunk_reader.check_tensor(key, shape)
        existing = reusable_tensors.get(key)
        if existing is not None and list(existing.shape) == shape and existing.dtype == dtype:
            tensors[key] = existing
        # A plain scalar, such as Adam's step, stays on the CPU even if its parameter is a scalar too.
        elif parameter is not None and list(parameter.shape) == shape and (shape or is_sharded):
            tensors[key] = torch.empty_like(parameter, dtype=dtype)
        else:
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
        return tensors[key]

    extra = decode_value(tree["extra"], partial(create_tensor, None))
    optimizer_state: dict[str, Any] = {"state": {}}
    if optimizer is not None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        encoded_state = dict(tree["optimizer"]["dict"])
        for index, value in encoded_state.pop("state")["dict"]:
            optimizer_state["state"][index] = decode_value(value, partial(create_tensor, parameters[index]))
        for name, value in encoded_state.items():
            optimizer_state[name] = decode_value(value, partial(create_tensor, None))
    chunk_reader.read_into(tensors)

    # A state dict may hold tensors that were computed for it, as by `get_extra_state`. Overwriting those has no effect.
    registered = {*model.parameters(), *model.buffers()}
    computed_tensors = {name: tensor for name, tensor in model_tensors.items() if tensor not in registered}
    if computed_tensors:
        model.load_state_dict(computed_tensors, strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(optimizer_state)
    return extra
