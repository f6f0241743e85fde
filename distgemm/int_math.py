"""Integer arithmetic on the host."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divide and round up. `triton.cdiv` is written for kernels, and is many times slower on the host."""
    return -(-dividend // divisor)
