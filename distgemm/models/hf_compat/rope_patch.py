"""This module makes an attention forward method call the fused rotary embedding, without modifying transformers."""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch

from distgemm.models.rope import apply_rope, rope_reference

ROPE_FUNCTION_NAME = "apply_rotary_pos_emb"


def patch_rope(forward: Any) -> Callable[..., Any]:
    """Return a copy of an attention class's `forward` whose global `apply_rotary_pos_emb` is the fused kernel.

    It returns `forward` itself unless the model's rotary embedding gives the same values as Llama's.
    """
    function_globals = forward.__globals__
    closure = forward.__closure__
    wrapped_forward = getattr(forward, "__wrapped__", None)
    if wrapped_forward is not None:
        # `forward` is a decorator's wrapper. Its copy wraps the patched function instead.
        patched_forward = patch_rope(wrapped_forward)
        if patched_forward is wrapped_forward:
            return forward
        wrapped_cell = CellType(wrapped_forward)
        closure = tuple(CellType(patched_forward) if cell == wrapped_cell else cell for cell in closure or ())
    else:
        original_rope = function_globals.get(ROPE_FUNCTION_NAME)
        if ROPE_FUNCTION_NAME not in forward.__code__.co_names or not _matches_llama_rope(original_rope):
            return forward
        function_globals = function_globals | {ROPE_FUNCTION_NAME: partial(apply_rope, original_rope)}
    forward_copy = FunctionType(forward.__code__, function_globals, forward.__name__, forward.__defaults__, closure)
    forward_copy.__kwdefaults__ = forward.__kwdefaults__
    return forward_copy


def _matches_llama_rope(rope_function: Any) -> bool:
    """Return whether `rope_function` gives exactly the results of Llama's on one small input."""
    q, k = torch.arange(96.0, device="cpu").view(2, 1, 2, 3, 8)
    cos, sin = torch.arange(48.0, device="cpu").view(2, 1, 3, 8)
    expected_outputs = rope_reference(q, k, cos, sin)
    try:
        output_pairs = zip(rope_function(q, k, cos, sin), expected_outputs, strict=True)
        return all(actual.equal(expected) for actual, expected in output_pairs)
    except (TypeError, ValueError, RuntimeError, IndexError):  # It takes other arguments or shapes.
        return False
