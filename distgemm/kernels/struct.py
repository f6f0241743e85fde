"""This module defines the argument types that the host passes to kernels."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, dataclass_transform

from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass_transform(frozen_default=True)
class KernelStruct:
    """A kernel struct is a frozen dataclass with `@triton.jit` methods, which is passed as one kernel argument.

    Triton receives it as a named tuple and does not bind its methods, so a kernel calls `struct.method(struct, ...)`.

    Fields annotated `tl.constexpr` are compile-time constants, and so are the values None, True, False and strings. A
    kernel may pass a struct to a function, but must not assign it to a variable or return it: Triton would turn its
    constants into run-time values.
    """

    __triton_builtin__ = True  # Lets device functions name a struct's class in their annotations.

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    if TYPE_CHECKING:
        # Kernels are duck-typed: they accept any struct that has the members that they use.
        def __getattr__(self, name: str) -> Any: ...


def get_field_names(struct_class: Any) -> list[str]:
    """Return the names of the data fields of a `KernelStruct` subclass, in declaration order."""
    return [field.name for field in fields(struct_class)]


def require_field(struct_class: Any, name: str) -> str:
    """Return `name`, for code that has to refer to a field of `struct_class` by a string.

    Raises:
        AttributeError: If `struct_class` has no such field.
    """
    field_names = get_field_names(struct_class)
    if name not in field_names:
        raise AttributeError(f"{struct_class.__name__} has no field {name!r}; its fields are {field_names}")
    return name


Pointer = Any  # A torch.Tensor on the host, and a pointer to its first element in a kernel.


class AlignedInt(int):
    """This run-time integer carries a divisibility hint: the compiler may assume its power-of-two factor, up to 16."""


class UnswizzledDescriptor(TensorDescriptor):
    """This TMA descriptor has no shared-memory swizzle, so that Gluon can slice its boxes by rows."""
