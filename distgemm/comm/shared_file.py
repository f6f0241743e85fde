"""This module creates anonymous shared memory for the processes of one user on one node.

The memory is a memfd. It has no name in any file system, so it cannot outlive its processes, however they end.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SharedFile(NamedTuple):
    """Identifies a memfd to other processes."""

    link: str  # in the creator's /proc/<pid>/fd
    inode: int

    @property
    def path(self) -> str:
        """The path to open. The inode is checked, since in another container the link may lead to another file."""
        inode = os.stat(self.link).st_ino
        if inode != self.inode:
            raise FileNotFoundError(f"{self.link} is not a peer's memory: its inode is {inode}, expected {self.inode}")
        return self.link


@contextmanager
def create_shared_file() -> Iterator[SharedFile]:
    """Create an empty file that can be opened until the context exits. It exists while it is open or mapped."""
    descriptor = os.memfd_create("distgemm")
    try:
        os.fchmod(descriptor, 0o600)
        yield SharedFile(link=f"/proc/{os.getpid()}/fd/{descriptor}", inode=os.fstat(descriptor).st_ino)
    finally:
        os.close(descriptor)
