"""Read and write users' files. Every read has a size limit, and every error names the file and the cause."""

import csv
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import time
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

KIB = 2**10
MIB = 2**20
MAX_CAUSE_LENGTH = 1000  # characters; a parser's message may quote the whole file
PathLike = str | os.PathLike[str]
LOCK_TIMEOUT_SECONDS = 300.0  # below a group's default timeout, since the other ranks wait in a collective
LOCK_POLL_SECONDS = 0.05

# The errors raised by a parser, or by code that uses a parsed value of the wrong type.
PARSE_ERRORS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, csv.Error, re.error
ERROR_TEMPLATES = {
    UnicodeDecodeError: "not UTF-8 text ({})",
    json.JSONDecodeError: "not valid JSON ({})",
    tomllib.TOMLDecodeError: "not valid TOML ({})",
    RecursionError: "nested too deeply",
    KeyError: "{} is missing",
}


@contextmanager
def wrap_parse_errors(
    subject: PathLike, hint: str = "", error_types: tuple[type[Exception], ...] = PARSE_ERRORS
) -> Iterator[None]:
    """Convert an error in the content that the block reads into a ValueError of bounded length.

    Args:
        subject: the file or object that is read. It begins the message.
        hint: how to obtain valid content. It ends the message.
        error_types: the exception types to convert.
    """
    try:
        yield
    except error_types as error:
        template = ERROR_TEMPLATES.get(type(error), "{}")
        cause = template.format(error)[:MAX_CAUSE_LENGTH]
        message = f"{subject}: {cause}"
        if hint:
            message += f". {hint}"
        raise ValueError(message) from error


def expand_path(path: PathLike) -> Path:
    """Expand a leading `~`, which a shell does not expand in `--output=~/file` and Python never expands."""
    return Path(os.path.expanduser(path))


def read_bytes(path: PathLike, limit: int = 16 * MIB) -> bytes:
    """Return a file's content, or raise ValueError if it exceeds `limit` bytes.

    The limit applies to the bytes read, not to the file's reported size, because a pipe has none.
    """
    with open(expand_path(path), "rb") as stream:
        return check_size_limit(limit, stream.read(limit + 1))


def check_size_limit(limit: int, data: bytes) -> bytes:
    """Return `data`, or raise ValueError if it exceeds `limit` bytes."""
    if len(data) > limit:
        limit_text = f"{limit // MIB} MiB" if limit >= MIB else f"{limit // KIB} KiB"
        raise ValueError(f"larger than {limit_text}")
    return data


def parse_json_object(data: bytes) -> dict[str, Any]:
    """Parse a JSON document, and raise ValueError unless its top level is an object."""
    content = json.loads(data)  # given bytes, it detects the encoding and accepts a byte-order mark
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}, not one JSON object")
    return content


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Replace a file atomically: a concurrent reader, or an interrupted run, sees the old content or the new.

    The file keeps its permissions, and a symbolic link keeps pointing to it. A device or a pipe is written in place.

    Raises:
        OSError: the file could not be written, and is unchanged.
    """
    path = expand_path(path)
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")
        else:
            _replace_file(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise create_write_error(path, error.errno) from error


def create_write_error(path: Path, error_number: int | None) -> OSError:
    """Return an error that names `path` and the cause, and has `error_number` as its `errno`."""
    error_number = error_number or errno.EIO
    return OSError(error_number, f"cannot write {path}: {os.strerror(error_number)}")


def _replace_file(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # A process ID would not be unique among the containers or nodes that share the directory.
    temporary_file = file.with_name(f".distgemm-{secrets.token_hex(8)}.tmp")
    try:
        temporary_file.write_text(text, encoding="utf-8")
        with suppress(FileNotFoundError, PermissionError):  # The file is new, or its file system has no modes.
            shutil.copymode(file, temporary_file)
        fsync_path(temporary_file)
        temporary_file.replace(file)
        fsync_path(file.parent)
    finally:
        temporary_file.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if it is missing, and exclude other writers that take this lock.

    The operating system releases the lock of a process that dies.

    Raises:
        TimeoutError: another writer held the lock for `LOCK_TIMEOUT_SECONDS`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock_file = directory / ".distgemm.lock"
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        with lock_file.open("ab") as stream:
            if _try_lock(lock_file, stream.fileno()):
                try:
                    yield
                finally:
                    lock_file.unlink(missing_ok=True)
                return
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"cannot write to {directory}: another process has held {lock_file.name} for "
                f"{LOCK_TIMEOUT_SECONDS:g} s. Give each job its own directory"
            )
        time.sleep(LOCK_POLL_SECONDS)


def _try_lock(lock_file: Path, descriptor: int) -> bool:
    """Return whether the caller may write: it took the lock, or the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The previous holder unlinks the file before it unlocks, so a lock on an unlinked file excludes no writer.
        return os.path.samestat(os.fstat(descriptor), lock_file.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # Lustre mounted without `flock` is one such file system. An error would lose the data that is being saved.
        warnings.warn(
            f"{lock_file.parent} supports no file locks: let only one job at a time write to it", stacklevel=2
        )
        return True
