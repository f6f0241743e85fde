"""This module defines collective signatures, and the errors that are built from them.

A signature is one 55-bit integer that identifies a call. Ranks compare their signatures to detect mismatched calls.

    bit 54       always 1, so that no signature is 0
    bits 50-53   the index of the operation in OPERATIONS
    bits 46-49   the index of the dtype, or 15 for any other dtype
    bits 18-45   the element count, saturated
    bits 0-17    a digest of the dtype, the element count and the call's other details
"""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch

OPERATIONS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "send/recv",
    "barrier",
    "all_gather_linear",
    "linear_reduce_scatter",
    "linear_all_reduce",
    "all_reduce_rms_norm",
    "moe",
    "Group",
)
UNKNOWN_RANK = -1

_DTYPES = (
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex64,
)
_OTHER_DTYPE_INDEX = 15
_MARKER_BIT = 1 << 54
_OPERATION_SHIFT = 50
_DTYPE_SHIFT = 46
_COUNT_SHIFT = 18
_INDEX_MASK = 15
_MAX_ELEMENT_COUNT = 2**28 - 1
_DIGEST_MASK = 2**18 - 1


class CommError(RuntimeError):
    """A peer failed or timed out, or the ranks called different collectives. The group is unusable afterwards."""


class SignatureFields(NamedTuple):
    """Holds the fields of a signature that mean something to a user."""

    operation: str
    dtype_name: str | None = None
    element_count: int = 0  # for "moe", its max_tokens, or 0

    @property
    def has_max_tokens(self) -> bool:
        return self.operation == "moe" and self.element_count > 0


def compute_digest(*details: Any) -> int:
    """Return a 32-bit hash of the `repr` of `details`. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(details).encode())


@lru_cache(maxsize=4096)
def encode_signature(operation: str, dtype: torch.dtype, element_count: int, *details: Any) -> int:
    """Return the signature of a call. `details` is whatever else the ranks must agree on, such as shapes."""
    dtype_index = _DTYPES.index(dtype) if dtype in _DTYPES else _OTHER_DTYPE_INDEX
    return (
        _MARKER_BIT
        | OPERATIONS.index(operation) << _OPERATION_SHIFT
        | dtype_index << _DTYPE_SHIFT
        | min(element_count, _MAX_ELEMENT_COUNT) << _COUNT_SHIFT
        | compute_digest(dtype, element_count, *details) & _DIGEST_MASK
    )


def decode_signature(signature: int) -> SignatureFields:
    """Return the fields of a signature, without those that are internal to its operation."""
    operation = OPERATIONS[signature >> _OPERATION_SHIFT & _INDEX_MASK]
    if operation in ("barrier", "Group"):
        return SignatureFields(operation=operation)
    element_count = signature >> _COUNT_SHIFT & _MAX_ELEMENT_COUNT
    if operation == "moe":
        return SignatureFields(operation=operation, element_count=element_count)
    dtype_index = signature >> _DTYPE_SHIFT & _INDEX_MASK
    dtype_name = str(_DTYPES[dtype_index]).removeprefix("torch.") if dtype_index < len(_DTYPES) else "other"
    return SignatureFields(operation=operation, dtype_name=dtype_name, element_count=element_count)


def format_signature(signature: int) -> str:
    """Describe a call, as in "all_reduce of 512 float32 values"."""
    fields = decode_signature(signature)
    if fields.has_max_tokens:
        return f"moe(max_tokens={fields.element_count})"
    if fields.dtype_name is None:
        return fields.operation
    suffix = " or more" if fields.element_count == _MAX_ELEMENT_COUNT else ""
    return f"{fields.operation} of {fields.element_count}{suffix} {fields.dtype_name} values"


def make_mismatch_error(rank: int, signature: int, peer: int, peer_signature: int) -> CommError:
    """Return the error for two ranks whose signatures or size checks differ."""
    fields = decode_signature(signature)
    peer_fields = decode_signature(peer_signature)
    call = format_signature(signature)
    if fields == peer_fields:
        return CommError(f"ranks {rank} and {peer} both called {call}, but with different shapes, sizes or options")
    message = f"rank {rank} called {call}, but rank {peer} called {format_signature(peer_signature)}"
    if fields.has_max_tokens and peer_fields.has_max_tokens:
        message += ": pass all ranks the same max_tokens, which must be at least the largest rank's token count"
    return CommError(message)


def make_timeout_error(rank: int, signature: int, peer: int, timeout: float) -> CommError:
    """Return the error for a wait that lasted `timeout` seconds. `peer` may be UNKNOWN_RANK."""
    return CommError(
        f"rank {rank} timed out waiting for {_format_peer(peer)} in {format_signature(signature)}: "
        f"it died, or did not respond within timeout={timeout:g} s"
    )


def make_peer_failure_error(rank: int, signature: int, peer: int, reason: str) -> CommError:
    """Return the error for a wait that ended because `peer` will not take part. `reason` is a `PeerFailure.reason`."""
    return CommError(f"rank {rank} aborted {format_signature(signature)} because rank {peer} {reason}")


def make_interrupt_error(rank: int, signature: int, peer: int) -> CommError:
    """Return the error for a wait that Ctrl-C or an uncaught exception ended. `peer` may be UNKNOWN_RANK."""
    return CommError(
        f"rank {rank} was interrupted while waiting for {_format_peer(peer)} in {format_signature(signature)}"
    )


def summarize_error(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return first_line.removesuffix(": ")


def _format_peer(peer: int) -> str:
    return f"rank {peer}" if peer >= 0 else "a peer"
