"""The reduction of the ranks' values, which all communication kernels share."""

import triton
import triton.language as tl


@triton.jit
def reduce_in_order(values: tl.tuple, op: tl.constexpr) -> tl.tensor:
    """Reduce one tensor per rank in rank order, so that all ranks get the same bits.

    `op` is "sum" or "max". Floats of fewer than 32 bits are accumulated in FP32.
    """
    dtype: tl.constexpr = values[0].dtype
    acc_dtype: tl.constexpr = tl.float32 if dtype.is_floating() and dtype.primitive_bitwidth < 32 else dtype
    acc = values[0].to(acc_dtype)
    for rank in tl.static_range(1, len(values)):
        value = values[rank].to(acc_dtype)
        # `value != value` makes the maximum propagate NaN.
        acc = acc + value if op == "sum" else tl.where((value > acc) | (value != value), value, acc)
    return acc.to(dtype)
