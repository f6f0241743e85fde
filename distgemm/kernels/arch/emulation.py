"""This module emulates the intrinsics of `ptx.py` for Triton's interpreter.

The interpreter runs kernels as Python, over host memory that the ranks' processes share. Each function here has the
name, parameters and contract of the intrinsic that selects it with `@_emulated_by`.
"""

import ctypes
import time
from typing import Any

import numpy
import torch
import triton.language as tl

from distgemm.compat.triton_api import make_interpreter_tensor
from distgemm.formats.dtypes import E2M1, E4M3, E5M2, decode_scales
from distgemm.formats.packing import unpack_codes

_UINT64_MASK = 2**64 - 1
_POLL_INTERVAL_S = 0.0005
_MULTIMEM_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MX_ELEMENT_TYPES = {element_type.name: element_type for element_type in (E2M1, E4M3, E5M2)}


class KernelTrap(RuntimeError):
    """An interpreted kernel executed `trap`, after it wrote the cause to the status words."""


def _unwrap_constexpr(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _to_array(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return numpy.asarray(value.handle.data)
    return numpy.asarray(_unwrap_constexpr(value))


def _to_int(value: Any) -> int:
    return int(_to_array(value).item())


def _view_uint64(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def no_op(*args: Any, **kwargs: Any) -> int:
    """Emulate a fence, prefetch or sleep. The interpreter runs one CTA at a time, and has no cache or link."""
    return 0


def wait_flags(flags: Any, expected: Any, mask: Any, status: Any, signature: Any, source_ranks: Any) -> int:
    address, count, stride, skip_start, skip_count = map(_to_int, flags)
    first_rank, rank_stride = map(_to_int, source_ranks)
    expected_bits = _to_int(expected)
    compared_bits = _to_int(mask) & _UINT64_MASK
    status_address = _to_int(status)
    start_ns = time.monotonic_ns()
    for index in range(count):
        if skip_start <= index < skip_start + skip_count:
            continue
        rank = first_rank + index * rank_stride
        flag = _view_uint64(address + index * stride)
        while (flag.value ^ expected_bits) & compared_bits:
            timeout_ns = _view_uint64(status_address + 16 * (rank + 1)).value
            if time.monotonic_ns() - start_ns >= timeout_ns:
                _view_uint64(status_address + 8).value = (rank + 2) << 56 | _to_int(signature)
                trap()
            time.sleep(_POLL_INTERVAL_S)
    return 0


def wait_flags_per_thread(
    addresses: Any, mask: Any, expected: Any, status: Any, signature: Any, source_ranks: Any
) -> None:
    addresses, mask, source_ranks = numpy.broadcast_arrays(*map(_to_array, (addresses, mask, source_ranks)))
    for address, rank in zip(addresses[mask].tolist(), source_ranks[mask].tolist(), strict=True):
        wait_flags((address, 1, 0, 0, 0), expected, -1, status, signature, (rank, 0))


def store_flag_release(flag: Any, value: Any, scope: Any) -> None:
    _view_uint64(_to_int(flag)).value = _to_int(value)


def store_words(addresses: Any, words: Any, mask: Any, order: Any) -> None:
    addresses, words, mask = numpy.broadcast_arrays(*map(_to_array, (addresses, words, mask)))
    for address, word in zip(addresses[mask].tolist(), words[mask].tolist(), strict=True):
        _view_uint64(address).value = word


def read_globaltimer() -> int:
    return 0


def trap() -> None:
    raise KernelTrap


def multimem_all_reduce(addresses: Any, mask: Any, peer_bases: Any, dtype_name: Any) -> None:
    """Reduce one contiguous range. The interpreter uses rank 0's addresses as the multicast addresses."""
    dtype = _MULTIMEM_DTYPES[_unwrap_constexpr(dtype_name)]
    active_addresses = _to_array(addresses)[_to_array(mask)]
    if not active_addresses.size:
        return
    offset = int(active_addresses[0]) - _to_int(peer_bases[0])
    buffer_type = ctypes.c_char * (16 * active_addresses.size)
    replicas = [torch.frombuffer(buffer_type.from_address(_to_int(base) + offset), dtype=dtype) for base in peer_bases]
    reduced = torch.stack(replicas).float().sum(0)
    for replica in replicas:
        replica.copy_(reduced)


def fma_half2(a: Any, b: Any, c: Any, half_dtype: Any) -> Any:
    dtype = torch.bfloat16 if half_dtype == tl.bfloat16 else torch.float16
    operands = numpy.broadcast_arrays(*(_to_array(operand).astype("uint32") for operand in (a, b, c)))
    a, b, c = (torch.from_numpy(operand.copy()).view(dtype).double() for operand in operands)
    result = (a * b + c).to(dtype)
    return make_interpreter_tensor(result.view(torch.uint32).numpy(), tl.uint32)


def lop3_and_or(words: Any, mask: Any, bits: Any) -> Any:
    return make_interpreter_tensor(_to_array(words) & _to_array(mask) | _to_array(bits), tl.uint32)


def spread_bytes(byte_pairs: Any) -> Any:
    words = _to_array(byte_pairs).astype("uint32")
    return make_interpreter_tensor(words & 0xFF | words >> 8 << 16, tl.uint32)


def min_u32(values: Any, limit: Any) -> Any:
    return make_interpreter_tensor(numpy.minimum(_to_array(values), _to_array(limit)), tl.uint32)


def broadcast_high_half(words: Any) -> Any:
    return make_interpreter_tensor((_to_array(words) >> 16) * 0x10001, tl.uint32)


def replicate_sign_bits(words: Any) -> Any:
    return make_interpreter_tensor((_to_array(words) >> 7 & 0x1010101) * 0xFF, tl.uint32)


def unpack_half2(words: Any) -> Any:
    low = make_interpreter_tensor(_to_array(words), tl.uint16)
    high = make_interpreter_tensor(_to_array(words) >> 16, tl.uint16)
    return low, high


def sigmoid(x: Any) -> Any:
    return 1 / (1 + tl.exp(-x))


def _dequantize_mx(codes: Any, scales: Any, format_name: Any) -> torch.Tensor:
    """Return one operand of `scaled_mma` as FP32 [rows, block_k]."""
    element_type = _MX_ELEMENT_TYPES[_unwrap_constexpr(format_name)]
    packed_codes = torch.tensor(_to_array(codes), device="cpu")
    values = element_type.decode(unpack_codes(packed_codes, element_type.bits))
    scale_codes = torch.tensor(_to_array(scales), device="cpu")
    if scales.dtype.is_fp8():
        scale_codes = scale_codes.view(E4M3.dtype)
    group_scales = decode_scales(scale_codes)
    group_size = values.shape[1] // group_scales.shape[1]
    return values * group_scales.repeat_interleave(group_size, 1)


def scaled_mma(a: Any, b: Any, acc: Any) -> Any:
    product = _dequantize_mx(*a) @ _dequantize_mx(*b).T
    product_bits = make_interpreter_tensor(product.numpy().view("uint32"), tl.uint32)
    return acc + product_bits.to(tl.float32, bitcast=True)
