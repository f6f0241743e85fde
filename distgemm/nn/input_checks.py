"""Check that all ranks of a group pass the same tensors, without synchronizing the host with a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.compat.torch_autograd import assert_async
from distgemm.ops.registry import register_custom_op

MAX_DIRECT_BYTES = 2**14  # a smaller tensor is compared directly, which takes fewer launches than a checksum
CHECKSUM_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplication modulo 2**64 is a bijection
MAX_ASSERTION_LENGTH = 250  # CUDA's assertion kernel takes a message of fewer than 255 characters
INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


def check_equal_inputs(operation: str, inputs: Mapping[str, Any], group: Group) -> None:
    """Check that the tensors among `inputs` have the same bits on all ranks of `group`. It is a collective.

    On a CPU, every rank raises `ValueError`. On a GPU, every rank's stream ends with a device-side assertion, so no
    later result can be read. Tensors of different sizes raise `CommError`, as in any collective.
    """
    if group.size == 1 or group.mode == "scale":  # simulated peers hold no real values
        return
    names = [name for name, value in inputs.items() if isinstance(value, Tensor)]
    if names:
        _assert_equal_inputs([inputs[name].detach() for name in names], group, operation, ", ".join(names))


@register_custom_op(lambda tensors, group, *_: tensors[0].new_empty((), dtype=torch.bool, device=group.device))
def _assert_equal_inputs(tensors: list[Tensor], group: Group, operation: str, names: str) -> Tensor:
    """All-gather the encodings of `tensors` and compare them. `names` is a comma-separated list, for the error."""
    encodings = [_encode_tensor(tensor.to(group.device)) for tensor in tensors]
    encoding = torch.cat(encodings, 1) if len(encodings) > 1 else encodings[0]
    gathered = collectives.all_gather(encoding, group)
    matches = gathered == gathered[0]
    is_equal = matches.all()
    hint = "Pass one batch to all ranks of a tensor-parallel group."
    if is_equal.is_cuda:
        message = f"distgemm: {operation}: the ranks passed different values for one of: {names}. {hint}"
        assert_async(is_equal, message[:MAX_ASSERTION_LENGTH])
    elif not is_equal:
        encoding_lengths = [input_encoding.shape[1] for input_encoding in encodings]
        matches_by_input = zip(names.split(", "), matches.split(encoding_lengths, 1), strict=True)
        different_names = ", ".join(name for name, input_matches in matches_by_input if not input_matches.all())
        different_ranks = [rank for rank in range(group.size) if not matches[rank].all()]
        raise ValueError(f"{operation}: ranks {different_ranks} passed different {different_names} than rank 0. {hint}")
    return is_equal


def _encode_tensor(tensor: Tensor) -> Tensor:
    """Return int64 [1, count]: the bits of each element or, for a large tensor, their checksum."""
    bits = tensor.reshape(1, -1)
    if bits.is_floating_point():
        bits = bits.view(INTEGER_DTYPES[bits.itemsize])
    if bits.numel() * torch.int64.itemsize <= MAX_DIRECT_BYTES:
        return bits.long()
    return _compute_checksum(bits[0])


def _compute_checksum(bits: Tensor) -> Tensor:
    """Return a position-dependent int64 [1, 1] checksum of a 1-D tensor. Integer sums are exact in any order."""
    byte_values = bits.contiguous().view(torch.uint8)
    # Packing 8 bytes into each word bounds the temporary tensors to the size of the input.
    padding = byte_values.new_zeros(-len(byte_values) % 8)
    words = torch.cat([byte_values, padding]).view(torch.int64)
    words += torch.arange(len(words), device=words.device).mul_(CHECKSUM_MULTIPLIER)
    words ^= words >> 32
    words *= CHECKSUM_MULTIPLIER
    words ^= words >> 29
    return words.sum().view(1, 1)
