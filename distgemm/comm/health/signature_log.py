"""The ranks of one node compare their NCCL calls in shared memory, since a mismatch would hang NCCL or corrupt data.

No rank waits. Each writes its signature for a peer, and then reads the peer's entry with the same sequence number, if
that exists. So the later of two ranks sees both entries, and on a mismatch it launches nothing that could complete the
other's call.
"""

import mmap
import struct
import threading
from collections.abc import Mapping

from distgemm.comm.signature import CommError, make_mismatch_error

LOG_CAPACITY = 2048  # entries for each ordered pair of ranks: more calls than a host can queue ahead of its GPU
# An entry is (signature, size check, checksum). The checksum covers the other two and the sequence number, so that a
# stale or torn entry is ignored.
_ENTRY = struct.Struct("3q")


class SignatureLog:
    """Holds one rank's mapping of the log, whose layout is [writer][reader][LOG_CAPACITY]. It closes `descriptor`."""

    def __init__(self, descriptor: int, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._sequence_numbers = [0] * world_size
        self._fence = threading.Lock()
        with open(descriptor, "r+b") as file:
            file.truncate(world_size * world_size * LOG_CAPACITY * _ENTRY.size)
            self._memory = mmap.mmap(descriptor, 0)

    def record_and_check(self, signature: int, size_checks: Mapping[int, int]) -> CommError | None:
        """Record a call with the peers in `size_checks`, and return the error if a peer has recorded another."""
        for peer, size_check in size_checks.items():
            self._sequence_numbers[peer] += 1
            sequence = self._sequence_numbers[peer]
            offset = self._get_offset(self._rank, peer, sequence)
            _ENTRY.pack_into(self._memory, offset, signature, size_check, hash((sequence, signature, size_check)))
        with self._fence:  # the lock's atomic instruction orders the reads after the writes
            for peer, size_check in size_checks.items():
                sequence = self._sequence_numbers[peer]
                offset = self._get_offset(peer, self._rank, sequence)
                peer_signature, peer_size_check, checksum = _ENTRY.unpack_from(self._memory, offset)
                differs = peer_signature != signature or peer_size_check != size_check
                if differs and checksum == hash((sequence, peer_signature, peer_size_check)):
                    return make_mismatch_error(self._rank, signature, peer, peer_signature)
        return None

    def _get_offset(self, writer: int, reader: int, sequence: int) -> int:
        pair_index = writer * self._world_size + reader
        return (pair_index * LOG_CAPACITY + sequence % LOG_CAPACITY) * _ENTRY.size
