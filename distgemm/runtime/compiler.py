"""Compile a kernel for a target architecture, which needs no GPU.

Triton takes nested named tuples as arguments. `lower_args` turns kernel structs into those, and `compile_kernel`
derives the signature, the constants and the alignment hints from them.
"""

import fcntl
import threading
from collections import namedtuple
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from zlib import crc32

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.runtime import KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from distgemm.compat.triton_api import GluonASTSource, canonicalize_dtype
from distgemm.kernels.struct import AlignedInt, KernelStruct, UnswizzledDescriptor

MAX_ALIGNMENT = 16
WARP_SIZE = 32

ArgumentPath = tuple[int, ...]  # the index at each level of nested tuples

_compiled: dict[Any, Any] = {}
_compile_lock = threading.Lock()


class KernelCacheMiss(Exception):
    """A kernel is neither in memory nor in Triton's cache. The exception's argument is a unique key of the kernel."""


class _StructLayout(NamedTuple):
    """How the instances of one kernel struct are lowered."""

    tuple_type: Any  # a named tuple of the fields, and then the jit methods
    is_constexpr: dict[str, bool]  # by field name
    methods: list[Any]


def lower_args(value: Any) -> Any:
    """Convert kernel structs, at any depth, to named tuples, and wrap compile-time constants in `tl.constexpr`."""
    if isinstance(value, KernelStruct):
        layout = _get_struct_layout(type(value))  # type: ignore[arg-type]
        members = []
        for name, is_constexpr in layout.is_constexpr.items():
            member = getattr(value, name)
            members.append(tl.constexpr(member) if is_constexpr and member is not None else lower_args(member))
        return layout.tuple_type(*members, *layout.methods)
    if isinstance(value, tuple):
        return tuple(map(lower_args, value))
    return tl.constexpr(value) if isinstance(value, bool | str) else value


@cache
def _get_struct_layout(struct_type: Any) -> _StructLayout:
    attributes = {name: getattr(struct_type, name) for name in dir(struct_type)}
    methods = {name: value for name, value in attributes.items() if isinstance(value, KernelInterface)}
    is_constexpr = {field.name: field.type is tl.constexpr for field in fields(struct_type)}
    tuple_type = namedtuple(struct_type.__name__, [*is_constexpr, *methods])  # type: ignore[misc]
    return _StructLayout(tuple_type=tuple_type, is_constexpr=is_constexpr, methods=list(methods.values()))


def flatten_args(args: tuple[Any, ...], path: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Any]]:
    """Yield each leaf of nested tuples with its path."""
    for index, value in enumerate(args):
        if isinstance(value, tuple):
            yield from flatten_args(value, (*path, index))
        else:
            yield (*path, index), value


def is_constant(leaf: Any) -> bool:
    """Return whether a lowered argument is compiled into the kernel, and so is not a launch parameter."""
    return leaf is None or isinstance(leaf, tl.constexpr | KernelInterface)


def compile_kernel(
    kernel: Any, args: tuple[Any, ...], arch: int, options: dict[str, Any], only_cached: bool = False
) -> Any:
    """Return Triton's compiled kernel for the lowered `args`.

    Raises:
        KernelCacheMiss: `only_cached` is set, and no cache holds the kernel.
    """
    is_gluon = kernel.is_gluon()
    signature = {name: _get_signature(arg, is_gluon) for name, arg in zip(kernel.arg_names, args, strict=True)}
    constants = {}
    hints = {}
    for path, leaf in flatten_args(args):
        if is_constant(leaf):
            constants[path] = leaf.value if isinstance(leaf, tl.constexpr) else leaf
        elif (alignment := _get_alignment(leaf)) > 1:
            hints[path] = [["tt.divisibility", alignment]]

    key = (kernel, arch, repr((signature, constants, hints, options)))
    with _compile_lock, ExitStack() as stack:
        if key not in _compiled:
            source_type = GluonASTSource if is_gluon else ASTSource
            source = source_type(kernel, signature, constants, hints)
            if only_cached:
                source.make_ir = partial(_raise_cache_miss, repr(key))  # the first step after a miss in Triton's cache
            else:
                stack.enter_context(_lock_compilation(repr(key)))
            _compiled[key] = triton.compile(source, GPUTarget("cuda", arch, WARP_SIZE), options)
        return _compiled[key]


def _get_signature(value: Any, is_gluon: bool, is_array_element: bool = False) -> Any:
    """Return Triton's type for a lowered argument.

    Unlike Triton's launcher, this does not specialize on an integer's value, so a new token count needs no new kernel.
    """
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):  # a lowered struct
            return type(value)(*(_get_signature(member, is_gluon) for member in value))
        return tuple(_get_signature(element, is_gluon, is_array_element=True) for element in value)
    if is_constant(value):
        return "constexpr"
    if isinstance(value, TensorDescriptor):
        return _get_descriptor_signature(value, is_gluon)
    if isinstance(value, torch.Tensor):
        return f"*{canonicalize_dtype(value.dtype)}"
    if isinstance(value, float):
        return "fp32"
    return "i64" if is_array_element or abs(value) >= 2**31 else "i32"


def _get_descriptor_signature(descriptor: TensorDescriptor, is_gluon: bool) -> str:
    """Return the type of a TMA descriptor. In Gluon it includes the layout in shared memory."""
    dtype = canonicalize_dtype(descriptor.base.dtype)
    block_shape = list(descriptor.block_shape)
    if not is_gluon:
        return f"tensordesc<{dtype}{block_shape}>"
    layout = gl.NVMMASharedLayout.get_default_for(block_shape, tl.str_to_ty(dtype, None))
    if isinstance(descriptor, UnswizzledDescriptor):
        layout = replace(layout, swizzle_byte_width=0)
    return f"tensordesc<{dtype}{block_shape},{layout!r}>"


def _get_alignment(leaf: Any) -> int:
    """Return the largest power of two, up to MAX_ALIGNMENT, that the compiler may assume divides `leaf`."""
    if isinstance(leaf, torch.Tensor):
        value = leaf.data_ptr()
    elif isinstance(leaf, AlignedInt):
        value = leaf
    else:
        return 1
    value |= MAX_ALIGNMENT
    return value & -value  # the lowest set bit


def _raise_cache_miss(key: str, *_: Any) -> NoReturn:
    raise KernelCacheMiss(key)


@contextmanager
def _lock_compilation(key: str) -> Iterator[None]:
    """Let one of the processes that share a cache compile a kernel. The others then find it there."""
    with ExitStack() as stack:
        with suppress(OSError):  # some file systems have no locks
            lock_directory = Path(triton.knobs.cache.dir) / "distgemm-locks"
            lock_directory.mkdir(parents=True, exist_ok=True)
            lock_path = lock_directory / f"{crc32(key.encode()):08x}"
            fcntl.flock(stack.enter_context(lock_path.open("a")), fcntl.LOCK_EX)
        yield
