"""These functions compare the result of a GEMM or a collective with its reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from distgemm.cases.tolerances import MAX_ERROR_RATIO


class Reference(NamedTuple):
    """A reference holds the expected result of an operation, and decides how closely a result must match it."""

    expected: Tensor
    torch_result: Tensor | None = None  # in the operation's dtype; None if the result must be exact

    def assert_matches(self, actual: Tensor) -> None:
        """Raise AssertionError unless `actual` is exact or, given `torch_result`, about as accurate as that."""
        if self.torch_result is not None:
            assert_error_within_reference(actual, self.torch_result, self.expected)
        elif not actual.equal(self.expected.to(actual)):
            assert_equal(actual, self.expected)  # slower, but it reports the index of the mismatch


def assert_equal(actual: Tensor, expected: Tensor) -> None:
    """Raise AssertionError unless `actual` equals `expected` rounded to `actual.dtype`. NaN equals NaN."""
    torch.testing.assert_close(actual.cpu(), expected.cpu().to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_error_within_reference(
    actual: Tensor, torch_result: Tensor, expected: Tensor, factor: float = MAX_ERROR_RATIO
) -> None:
    """Check that `actual` is about as accurate as `torch_result`, in the maximum norm and in the 2-norm.

    Args:
        actual: The result to check.
        torch_result: The same computation by torch, in `actual.dtype`.
        expected: The same computation in higher precision, with `actual.shape`.
        factor: The largest allowed ratio of the two errors. The error of `torch_result` counts as at least that of
            rounding `expected` to `actual.dtype`.

    Raises:
        AssertionError: The shape or the dtype differs, or the error is too large.
    """
    if actual.shape != expected.shape or actual.dtype != torch_result.dtype:
        raise AssertionError(
            f"got {actual.dtype} {list(actual.shape)}, expected {torch_result.dtype} {list(expected.shape)}"
        )
    if expected.numel() == 0:
        return
    expected = expected.detach().to(actual.device, torch.float64)
    for order in (torch.inf, 2):
        error = torch.linalg.vector_norm(actual.detach().to(expected) - expected, order)
        torch_error = torch.linalg.vector_norm(torch_result.detach().to(expected) - expected, order)
        rounding_error = torch.finfo(actual.dtype).eps / 2 * torch.linalg.vector_norm(expected, order)
        if not error <= factor * max(torch_error, rounding_error):  # NaN fails too
            raise AssertionError(
                f"the error in the {order}-norm is {error:.3g}, more than factor={factor:g} times "
                f"the reference implementation's {torch_error:.3g}"
            )


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return `|actual - expected| / |expected|` in the 2-norm."""
    return float((actual - expected).norm() / expected.norm())


def get_reference_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the higher-precision dtype in which to compute the reference for a result in `dtype`."""
    return torch.float64 if dtype == torch.float32 else torch.float32
