"""Triton's private interfaces, the names that differ between its versions, and builtins that kernels call.

Importing this module installs the patches of Triton.
"""

from typing import Any, TypeGuard, TypeVar

import triton
import triton.language as tl
from triton._utils import canonicalize_dtype as canonicalize_dtype
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource as GluonASTSource
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from distgemm.compat.triton_patches import patch_exit_leak_report, patch_interpreter, patch_kernel_hash
from distgemm.compat.versions import has_version

T = TypeVar("T")

INTERPRETED: bool = triton.knobs.runtime.interpret

WARPS_PER_WARPGROUP = 4

# Gluon renamed these. An old name is not read unless it is needed, since a later Triton may drop it.
partition_barrier = gl.barrier if has_version(triton, ">=3.7") else gl.thread_barrier
if has_version(triton, ">=3.8"):
    tma_load = tma.async_load
    tma_store = tma.async_store
    copy_to_shared = async_copy.async_load
else:
    tma_load = tma.async_copy_global_to_shared
    tma_store = tma.async_copy_shared_to_global
    copy_to_shared = async_copy.async_copy_global_to_shared


patch_kernel_hash()
patch_exit_leak_report()
if INTERPRETED:
    patch_interpreter()


@tl.core.builtin
def get_compile_arch(_semantic: Any = None) -> tl.constexpr:
    """Return the architecture that the kernel is being compiled for, such as 90."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))


@tl.core.builtin
def is_gluon_kernel(_semantic: Any = None) -> tl.constexpr:
    """Return whether the kernel is one of the warp-specialized Gluon main loops."""
    return tl.constexpr(isinstance(_semantic, GluonSemantic))


def _define_builtin(function: T) -> T:
    """Mark a function as a builtin. Unlike with `tl.core.builtin`, the interpreter can call it too."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


@_define_builtin
def arange(count: Any, _semantic: Any = None) -> Any:
    """Return `tl.arange(0, count)`. In Gluon, its layout is inferred from the tensors that it is combined with."""
    language = gl if isinstance(_semantic, GluonSemantic) else tl
    return language.arange(0, count, _semantic=_semantic)


@_define_builtin
def expand_to_layout(values: Any, reference: Any, _semantic: Any = None) -> Any:
    """Return `values[:, :, None]`, in the layout of the 3-D tensor `reference`."""
    if isinstance(_semantic, GluonSemantic):
        values = _semantic.convert_layout(values, gl.SliceLayout(2, reference.type.layout), True)
    return tl.expand_dims(values, 2, _semantic=_semantic)


@_define_builtin
def replace_field(struct: Any, name: Any, value: Any, _semantic: Any = None) -> Any:
    """Return a copy of a kernel struct in which every field called `name`, at any depth, holds `value`."""
    if not isinstance(struct, tl.tuple) or not struct.type.fields:
        return struct
    members = [
        value if field == name else replace_field(member, name, value)
        for field, member in zip(struct.type.fields, struct.values, strict=True)
    ]
    return tl.tuple(members, tl.tuple_type([member.type for member in members], struct.type.fields))


@_define_builtin
def specialize_warps(
    consumer: Any, auxiliaries: Any, counts: Any, registers: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """Split a Gluon CTA into consumer warpgroups and auxiliary partitions, such as the producer.

    Args:
        consumer: a function and its arguments. Each warpgroup runs it, with its index as a last argument.
        auxiliaries: a function and its arguments for each other partition.
        counts: the number of consumer warpgroups, then the number of warps of each auxiliary, which may be 0.
        registers: per thread, for the consumers and for the auxiliaries.
    """
    num_warpgroups, *auxiliary_warps = (int(count.value) for count in counts)
    consumer_registers, auxiliary_registers = registers

    partitions = []
    for warpgroup in range(num_warpgroups):
        partitions.append((consumer[0], tl.tuple([*consumer.values[1:], tl.constexpr(warpgroup)])))
    # The first partition keeps the CTA's default warps, so it has no entry in these lists.
    worker_warps = [WARPS_PER_WARPGROUP] * (num_warpgroups - 1)
    worker_registers = [consumer_registers] * (num_warpgroups - 1)
    for auxiliary, num_warps in zip(auxiliaries, auxiliary_warps, strict=True):
        if num_warps:
            partitions.append((auxiliary[0], tl.tuple(auxiliary.values[1:])))
            worker_warps.append(num_warps)
            worker_registers.append(auxiliary_registers)

    # Rebuilding each struct renews its type, which may be stale.
    partitions = [(function, replace_field(arguments, None, None)) for function, arguments in partitions]
    gl.warp_specialize(partitions, worker_warps, worker_registers, _semantic=_semantic, _generator=_generator)


@_define_builtin
def is_present(value: T | None, _semantic: Any = None) -> TypeGuard[T]:
    """Return `value is not None`, which Triton 3.6 cannot evaluate for a struct that holds a string or a None."""
    unwrapped = value.value if isinstance(value, tl.constexpr) else value
    return tl.constexpr(unwrapped is not None)


def make_interpreter_tensor(values: Any, dtype: Any) -> Any:
    """Convert a numpy array of integers to a tensor of Triton's interpreter."""
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(values.astype(dtype.name, "C"), dtype), tl.block_type(dtype, list(values.shape)))
