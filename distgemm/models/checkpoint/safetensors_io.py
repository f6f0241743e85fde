"""This module finds, reads and writes the safetensors files of a checkpoint."""

import math
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distgemm.file_io import (
    MIB,
    PARSE_ERRORS,
    PathLike,
    create_write_error,
    expand_path,
    fsync_path,
    parse_json_object,
    read_bytes,
    wrap_parse_errors,
)
from distgemm.models.checkpoint.config import CONFIG_NAME
from distgemm.models.checkpoint.mapped_tensors import FLOAT_DTYPES, StoredTensor, map_tensor, read_header

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
MAX_MANIFEST_BYTES = 128 * MIB  # of an index or a state.json, which have an entry for each tensor

T = TypeVar("T")


class WeightsIndex(msgspec.Struct):
    """This is the schema of an index file. Its other keys are ignored."""

    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]  # the file name of each tensor


def resolve_model_directory(path: PathLike, revision: str | None = None, **hub_options: Any) -> Path:
    """Return `path` if it is a directory. Otherwise download that model from the hub, and return its snapshot.

    `hub_options` are arguments of `snapshot_download`.

    Raises:
        FileNotFoundError: `path` is neither a directory nor a possible name of a model.
    """
    from huggingface_hub import snapshot_download

    if expand_path(path).is_dir():
        return expand_path(path)
    if not isinstance(path, str) or Path(path).exists() or path.startswith((".", "/", "~")):
        raise FileNotFoundError(
            f"from_pretrained: path={str(path)!r} is not a directory; "
            f"give one that holds {CONFIG_NAME}, or a model's name on the hub"
        )
    # The configs and the index come first, since they say which weight files are needed.
    download = partial(snapshot_download, path, **hub_options)
    directory = Path(download(revision=revision, allow_patterns=["*config.json", "*.index.json"]))
    with wrap_parse_errors(directory / CONFIG_NAME):
        weights_name = parse_json_object(read_bytes(directory / CONFIG_NAME)).get("transformers_weights")
    files = set(read_index(directory, weights_name).values())
    files.add(directory / WEIGHTS_NAME if weights_name is None else find_weights_file(directory, weights_name))
    patterns = [str(file.relative_to(directory)) for file in files]
    # A snapshot's directory is named after its commit, so both downloads are of one revision.
    return Path(download(revision=directory.name, allow_patterns=patterns))


@contextmanager
def open_safetensors(file: Path) -> Iterator[Any]:
    """Open `file` with `safe_open`, which bounds its header and checks every tensor's size against the file's.

    Raises:
        FileNotFoundError: `file` is not a regular file.
        ValueError: it is malformed, or parsing its content fails inside the context.
    """
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing, or is not a file")
    hint = "Copy or download it again; a clone needs Git LFS"
    error_types = (*PARSE_ERRORS, SafetensorError)
    with wrap_parse_errors(f"{file} is damaged or incomplete", hint, error_types), safe_open(file, "pt") as tensors:
        yield tensors


def find_weights_file(directory: Path, weights_name: str | None = None) -> Path:
    """Return the safetensors file or the index that transformers would open first. It may not exist.

    Args:
        weights_name: the config's `transformers_weights`, which takes precedence over the default names.

    Raises:
        ValueError: `weights_name` is not a safetensors file or index inside `directory`.
    """
    if weights_name is None:
        uses_index = (directory / INDEX_NAME).exists() and not (directory / WEIGHTS_NAME).exists()
        return directory / (INDEX_NAME if uses_index else WEIGHTS_NAME)
    if isinstance(weights_name, str) and weights_name.endswith((".safetensors", INDEX_SUFFIX)):
        # Symbolic links are not resolved, since every file in the hub's cache is one.
        file = Path(os.path.abspath(directory / weights_name))
        absolute_directory = os.path.abspath(directory)
        if file.is_relative_to(absolute_directory):
            return directory / file.relative_to(absolute_directory)
    raise ValueError(
        f"{directory / CONFIG_NAME}: transformers_weights={reprlib.repr(weights_name)} must name a *.safetensors or "
        f"*{INDEX_SUFFIX} file inside {directory}. Pickled weights are never read"
    )


def read_index(directory: Path, weights_name: str | None = None) -> dict[str, Path]:
    """Return each tensor's file, or nothing if transformers would not read an index. See `find_weights_file`."""
    index_file = find_weights_file(directory, weights_name)
    if not index_file.name.endswith(INDEX_SUFFIX):
        return {}
    with wrap_parse_errors(index_file):
        index = msgspec.convert(parse_json_object(read_bytes(index_file, MAX_MANIFEST_BYTES)), WeightsIndex)
        file_names = dict.fromkeys(index.weight_map.values())
        files = {name: resolve_in_directory(directory, name, ".safetensors") for name in file_names}
    return {key: files[name] for key, name in index.weight_map.items()}


def resolve_in_directory(directory: Path, name: str, suffix: str = "") -> Path:
    """Return the path that an index or a state.json lists, or raise ValueError unless it is directly in `directory`."""
    if Path(name).name != name or name in ("", "..") or not name.endswith(suffix):
        raise ValueError(f"it lists {name!r}, which does not match {directory / ('*' + suffix)}")
    return directory / name


class SafetensorsCheckpoint:
    """A checkpoint gives its tensors by key. Each is a view of its file, so only the pages that are used are read.

    Attributes:
        files: the file of each tensor.
        shapes: the shape of each tensor.
        dtypes: the dtype of each tensor, as safetensors names it.

    Raises:
        FileNotFoundError: a weights file is missing.
        ValueError: a file is malformed, or the files and the index disagree.
    """

    def __init__(self, directory: Path, weights_name: str | None = None) -> None:
        self.directory = directory
        weights_file = find_weights_file(directory, weights_name)
        if weights_name is not None and not weights_file.is_file():
            raise FileNotFoundError(f"{weights_file} is missing, but {CONFIG_NAME} names it in transformers_weights")
        indexed_files = read_index(directory, weights_name)
        if not weights_file.exists():
            raise FileNotFoundError(
                f"{directory} has no {WEIGHTS_NAME} or {INDEX_NAME}. Pickled weights are never read"
            )

        self._tensors: dict[str, StoredTensor] = {}
        for file in sorted(set(indexed_files.values())) or [weights_file]:
            with open_safetensors(file):
                header = read_header(file)
            # If two files hold one key, the index says which copy counts.
            file_tensors = {key: stored for key, stored in header.items() if indexed_files.get(key, file) == file}
            if duplicate_keys := file_tensors.keys() & self._tensors.keys():
                key = min(duplicate_keys)
                first_file = self._tensors[key].file
                raise ValueError(f"{key} is in {first_file} and {file}, and {weights_file.name} names neither")
            self._tensors |= file_tensors
        if missing_keys := indexed_files.keys() - self._tensors.keys():
            key = min(missing_keys)
            raise ValueError(
                f"{weights_file.name} maps {key} to {indexed_files[key]}, which lacks it: they are from different saves"
            )
        self.files = {key: stored.file for key, stored in self._tensors.items()}
        self.shapes = {key: stored.shape for key, stored in self._tensors.items()}
        self.dtypes = {key: stored.dtype for key, stored in self._tensors.items()}

    def __getitem__(self, key: str) -> Tensor:
        return map_tensor(key, self._tensors[key])

    def infer_dtype(self) -> torch.dtype:
        """Return the dtype that most of the unquantized weights are stored in."""
        element_counts = Counter[torch.dtype]()
        for key, stored in self._tensors.items():
            if stored.dtype in FLOAT_DTYPES and "_scale" not in key:
                element_counts[FLOAT_DTYPES[stored.dtype]] += math.prod(stored.shape)
        return max(element_counts, key=element_counts.__getitem__, default=torch.float32)


def split_into_batches(items: Sequence[T], get_bytes: Callable[[T], int], min_batch_bytes: int = 0) -> list[list[T]]:
    """Split `items` into consecutive batches, none larger than the larger of the largest item and `min_batch_bytes`."""
    batch_bytes = max([min_batch_bytes, *map(get_bytes, items)])
    batches: list[list[T]] = []
    free_bytes = -1
    for item in items:
        if get_bytes(item) > free_bytes:
            batches.append([])
            free_bytes = batch_bytes
        batches[-1].append(item)
        free_bytes -= get_bytes(item)
    return batches


def write_safetensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write contiguous CPU tensors to `file`, and flush it to the disk.

    Raises:
        OSError: the file could not be written.
    """
    try:
        save_file(tensors, file, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        # safetensors reports an I/O error only as text.
        match = re.search(r"(?:os error|code:) (\d+)", str(error))
        raise create_write_error(file, int(match[1]) if match else None) from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read.
    fsync_path(file)
