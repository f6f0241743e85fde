"""This module holds the process-wide switch for batch-invariant mode."""

_enabled = False


def set_batch_invariant(enabled: bool) -> None:
    """Make each output row bitwise independent of the other rows in the batch, in GEMMs and collectives.

    Args:
        enabled: whether to use batch-invariant mode. Pass the same value on all ranks.
    """
    global _enabled
    _enabled = enabled


def is_batch_invariant() -> bool:
    """Return whether batch-invariant mode is enabled."""
    return _enabled
