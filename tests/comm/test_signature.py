"""Signatures, the errors that are built from them, and the decorator that reports rejected calls."""

import pytest
import torch

from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.signature import encode_signature, format_signature, make_mismatch_error


@pytest.mark.parametrize(
    ("operation", "dtype", "element_count", "expected"),
    [
        ("all_gather", torch.float8_e4m3fn, 12, "all_gather of 12 float8_e4m3fn values"),
        ("broadcast", torch.complex128, 2**30, f"broadcast of {2**28 - 1} or more other values"),
        ("barrier", torch.float32, 1, "barrier"),
        ("moe", torch.bfloat16, 256, "moe(max_tokens=256)"),
        ("moe", torch.bfloat16, 0, "moe"),
    ],
)
def test_a_signature_has_55_bits_and_describes_its_call(operation, dtype, element_count, expected):
    signature = encode_signature(operation, dtype, element_count)
    assert signature.bit_length() == 55
    assert format_signature(signature) == expected


@pytest.mark.parametrize(("peer_max_tokens", "has_hint"), [(8, True), (4, False), (0, False)])
def test_a_moe_mismatch_has_a_hint_only_if_max_tokens_differs(peer_max_tokens, has_hint):
    signature = encode_signature("moe", torch.bfloat16, 4)
    peer_signature = encode_signature("moe", torch.float16, peer_max_tokens)
    error = make_mismatch_error(0, signature, 1, peer_signature)
    assert ("pass all ranks the same max_tokens" in str(error)) == has_hint


def test_decorating_an_operation_without_its_group_or_peer_parameter_raises():
    def all_reduce(x, communicator): ...

    def send(x, group, peer): ...

    def recv(out, group, peer): ...

    for operation, parameter in ((all_reduce, "group"), (send, "dst"), (recv, "src")):
        with pytest.raises(TypeError, match=f"needs a parameter named '{parameter}'"):
            report_validation_errors(operation)
