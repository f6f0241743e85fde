"""This module replaces a checkpoint atomically, and deletes no file that a save did not record.

A checkpoint has data files, whose names are unique to one save, and entry files, which readers open by a fixed name
(config.json, the index, state.json). A save holds the directory's lock, and does this:

1. It records a new staging directory in a journal, and writes all its files there.
2. It records its data files and those that they replace, and moves its data files into the directory.
3. It replaces the entry files in one step. That is the commit.
4. It deletes the recorded files that the entry files do not refer to, the staging directory and the journal.

Step 4 also runs after a failure, and at the start of the next save in case the process was killed.
"""

import errno
import filecmp
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from distgemm.file_io import (
    fsync_path,
    lock_directory,
    parse_json_object,
    read_bytes,
    wrap_parse_errors,
    write_atomically,
)
from distgemm.models.checkpoint.rank_coordination import run_on_rank_zero

TAG_PATTERN = "[0-9a-f]{8}"
LINK_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


class Journal(msgspec.Struct):
    """This is the schema of a journal file."""

    tag: str  # of the save that wrote it
    files: set[str]  # the data files to delete, unless the entry files refer to them


@dataclass(frozen=True)
class CheckpointLayout:
    """A layout describes the files of one kind of checkpoint."""

    journal_name: str
    entry_names: tuple[str, ...]
    # Returns the data files that a directory's entry files refer to, as paths relative to it.
    list_data_files: Callable[[Path], set[str]]


@dataclass(frozen=True)
class Transaction:
    """A transaction is one save into `directory`. Only rank 0 calls its methods."""

    directory: Path
    layout: CheckpointLayout
    tag: str

    @property
    def staging_directory(self) -> Path:
        return self.directory / f".distgemm-{self.tag}"

    @property
    def output_directory(self) -> Path:
        """Return the directory in which the save writes its data files and entry files."""
        return self.staging_directory / "new"

    def begin(self) -> None:
        """Clean up after an earlier save that was killed, and create the staging directory."""
        _collect_garbage(self.directory, self.layout)
        self._record_files(())
        self.output_directory.mkdir(parents=True)

    def commit(self, entry_texts: dict[str, str], replaced_files: Collection[str]) -> None:
        """Publish the data files in `output_directory`.

        Args:
            entry_texts: the content of each entry file. The layout's other entry files are removed.
            replaced_files: the previous checkpoint's data files, to be deleted after the commit.
        """
        staged_files = [path for path in self.output_directory.rglob("*") if path.is_file()]
        new_files = [str(file.relative_to(self.output_directory)) for file in staged_files]
        data_paths = list(self.output_directory.iterdir())
        for name, text in entry_texts.items():
            write_atomically(self.output_directory / name, text)
        self._record_files([*new_files, *replaced_files])
        for path in data_paths:
            path.rename(self.directory / path.name)
        fsync_path(self.directory)

        changed_names = [name for name in self.layout.entry_names if self._is_changed(name)]
        if len(changed_names) == 1:
            self._replace_in_order(changed_names)
        elif self._prepare_links(changed_names):
            self._replace_through_links(changed_names)
        else:
            # The last entry file makes the checkpoint loadable, so readers find no checkpoint rather than a mixture.
            (self.directory / changed_names[-1]).unlink(missing_ok=True)
            self._replace_in_order(changed_names)
        fsync_path(self.directory)

    def clean_up(self) -> None:
        """Delete the files of the previous checkpoint or, without a commit, those of this save."""
        try:
            _collect_garbage(self.directory, self.layout)
        except OSError as error:
            warnings.warn(f"unused files stay in {self.directory} until the next save: {error}", stacklevel=2)

    def _record_files(self, names: Collection[str]) -> None:
        """Write this save's tag to the journal, and add `names` to the files that it lists."""
        journal_file = self.directory / self.layout.journal_name
        _, recorded_files = _read_journal(journal_file)
        write_atomically(journal_file, json.dumps({"tag": self.tag, "files": sorted({*recorded_files, *names})}))

    def _is_changed(self, name: str) -> bool:
        """Return whether the commit creates, changes or removes the entry file `name`."""
        old_file = self.directory / name
        new_file = self.output_directory / name
        if old_file.is_file() and new_file.exists():
            return not filecmp.cmp(old_file, new_file, shallow=False)
        return old_file.is_file() or new_file.exists()

    def _replace_in_order(self, names: Sequence[str]) -> None:
        for name in names:
            _move_or_remove(self.output_directory / name, self.directory / name)

    def _prepare_links(self, names: Sequence[str]) -> bool:
        """Make `current/` in the staging directory show the old entry files. Return whether links are supported."""
        old_directory = self.staging_directory / "old"
        old_directory.mkdir()
        try:
            (self.staging_directory / "current").symlink_to(old_directory.name)
            for name in names:
                if (self.directory / name).is_file():
                    os.link((self.directory / name).resolve(), old_directory / name)
        except OSError as error:
            if error.errno in LINK_UNSUPPORTED_ERRNOS:
                return False
            raise
        fsync_path(old_directory)
        fsync_path(self.staging_directory)
        return True

    def _replace_through_links(self, names: Sequence[str]) -> None:
        """Replace several files with one rename, that of the symbolic link through which they are all reached.

        No other step changes what a reader finds. A link to a missing file reads as a missing file.
        """
        for name in names:
            self._replace_with_link(self.directory / name, Path(self.staging_directory.name, "current", name))
        fsync_path(self.directory)
        self._replace_with_link(self.staging_directory / "current", Path(self.output_directory.name))
        fsync_path(self.staging_directory)
        self.resolve_links()

    def _replace_with_link(self, path: Path, target: Path) -> None:
        temporary_link = self.staging_directory / "link"
        temporary_link.symlink_to(target)
        temporary_link.replace(path)

    def resolve_links(self) -> None:
        """Replace each entry file that is a link into the staging directory with the file that it shows."""
        for name in self.layout.entry_names:
            path = self.directory / name
            if path.is_symlink() and path.readlink().is_relative_to(self.staging_directory.name):
                _move_or_remove(self.directory / path.readlink(), path)
        fsync_path(self.directory)


@contextmanager
def open_transaction(directory: Path, layout: CheckpointLayout) -> Iterator[Transaction]:
    """Lock `directory` and begin a save on rank 0. Every launched rank must enter the context."""
    with ExitStack() as stack:

        def begin_on_rank_zero() -> str:
            stack.enter_context(lock_directory(directory))
            transaction = Transaction(directory, layout, tag=secrets.token_hex(4))
            stack.callback(transaction.clean_up)
            transaction.begin()
            return transaction.tag

        yield Transaction(directory, layout, tag=run_on_rank_zero(begin_on_rank_zero))
        run_on_rank_zero(stack.close)


def _move_or_remove(source: Path, destination: Path) -> None:
    if source.exists():
        source.replace(destination)
    else:
        destination.unlink(missing_ok=True)


def _read_journal(journal_file: Path) -> tuple[str | None, set[str]]:
    """Return the tag of the save that wrote the journal, and the files that it lists. A damaged one lists none."""
    with suppress(FileNotFoundError, ValueError), wrap_parse_errors(journal_file):
        journal = msgspec.convert(parse_json_object(read_bytes(journal_file)), Journal)
        # The tag becomes a part of a path, so it must be hexadecimal.
        return bytes.fromhex(journal.tag).hex(), journal.files
    return None, set()


def _collect_garbage(directory: Path, layout: CheckpointLayout) -> None:
    """Run step 4 for the save that the journal records, if there is one."""
    journal_file = directory / layout.journal_name
    tag, recorded_files = _read_journal(journal_file)
    if tag is None:
        return
    transaction = Transaction(directory, layout, tag)
    transaction.resolve_links()
    if transaction.staging_directory.exists():
        shutil.rmtree(transaction.staging_directory)
    used_files = layout.list_data_files(directory)
    if recorded_files and not used_files:
        return  # Without a checkpoint, the recorded files may be the only copy. They stay until a save commits.
    for name in recorded_files - used_files:
        _delete_data_file(directory, name)
    journal_file.unlink()


def _delete_data_file(directory: Path, name: str) -> None:
    """Delete a file, and its subdirectory if that becomes empty. A name that leads outside `directory` is ignored."""
    file = directory / name
    if file.is_dir() or not file.parent.resolve().is_relative_to(directory.resolve()):
        return
    file.unlink(missing_ok=True)
    if file.parent != directory:
        with suppress(OSError):  # It still holds files.
            file.parent.rmdir()
