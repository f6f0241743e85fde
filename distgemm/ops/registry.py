"""This module registers custom operators, which represent our operations in the graphs of `torch.compile`.

Eager calls bypass torch's dispatcher. The operators have no registered gradients: the compiler traces the same
autograd functions that eager calls use.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.comm.group import Group
from distgemm.compat.torch_autograd import is_forward_mode_active
from distgemm.compat.torch_patches import register_ordered_effect
from distgemm.experts.routing import Routing
from distgemm.formats import QuantizedTensor, TensorOrQuantized
from distgemm.formats.schemes import Scheme
from distgemm.gemm.adjacent_weights import concatenate_rows
from distgemm.ops.parallel_spec import ParallelMode

Result = TypeVar("Result")
LIBRARY = torch.library.Library("distgemm", "DEF")
OPERATOR_TAGS = (torch.Tag.pt2_compliant_tag,)


class SchemaCodec(NamedTuple):
    """A codec converts one Python argument to and from the argument types that an operator schema supports.

    Attributes:
        schema_types: The schema type of each value that the argument is packed into.
        pack: Converts the argument to a tuple of those values. Dynamo traces it.
        unpack: Rebuilds the argument from those values. None passes a single value through.
    """

    schema_types: tuple[str, ...]
    pack: Callable[[Any], tuple[Any, ...]] = lambda value: (value,)
    unpack: Callable[..., Any] | None = None


class _QuantizedMetadata(NamedTuple):
    """These are the fields of a `QuantizedTensor` that are not tensors."""

    component_names: list[str]
    scheme: Scheme
    dtype: torch.dtype
    columns: int


def _pack_weight(weight: TensorOrQuantized | list[Tensor]) -> tuple[list[Tensor], str]:
    """Return the component tensors, and the metadata as a Python literal.

    A dense weight has empty metadata. It may be given as a list of matrices, whose rows are concatenated.
    """
    if isinstance(weight, Tensor):
        return [weight], ""
    if isinstance(weight, list):
        return weight, ""
    metadata = ([*weight.components], str(weight.dtype), weight.columns, *weight.scheme)
    return [*weight.components.values()], f"{metadata}"


def _unpack_weight(tensors: list[Tensor], metadata_text: str) -> TensorOrQuantized:
    if not metadata_text:
        return tensors[0] if len(tensors) == 1 else concatenate_rows(tensors)
    metadata = _parse_metadata(metadata_text)
    components = dict(zip(metadata.component_names, tensors, strict=True))
    return QuantizedTensor.from_components_unchecked(components, metadata.scheme, metadata.dtype, metadata.columns)


@cache
def _parse_metadata(metadata_text: str) -> _QuantizedMetadata:
    component_names, dtype_name, columns, *scheme_fields = ast.literal_eval(metadata_text)
    return _QuantizedMetadata(
        component_names=component_names,
        scheme=Scheme(*scheme_fields),
        dtype=getattr(torch, dtype_name.removeprefix("torch.")),
        columns=columns,
    )


_GROUP_CODEC = SchemaCodec(
    ("int?",), pack=lambda group: (None if group is None else group.handle,), unpack=Group.by_handle.get
)
_MODES_BY_VALUE = {mode.value: mode for mode in ParallelMode}  # faster than calling the enum class

# Both tables are keyed by the annotation that an operator's function uses.
SCHEMA_CODECS: dict[Any, SchemaCodec] = {
    Tensor: SchemaCodec(("Tensor",)),
    Tensor | None: SchemaCodec(("Tensor?",)),
    list[Tensor]: SchemaCodec(("Tensor[]",)),
    TensorOrQuantized: SchemaCodec(("Tensor[]", "str"), pack=_pack_weight, unpack=_unpack_weight),
    Group: _GROUP_CODEC,
    Group | None: _GROUP_CODEC,
    ParallelMode: SchemaCodec(("str",), pack=lambda mode: (str(mode),), unpack=_MODES_BY_VALUE.get),
    Routing: SchemaCodec(
        ("SymInt", "str", "bool", "float", "SymInt", "SymInt"), pack=lambda routing: tuple(routing), unpack=Routing
    ),
    str: SchemaCodec(("str",)),
    str | None: SchemaCodec(("str?",)),
    bool: SchemaCodec(("bool",)),
    int: SchemaCodec(("SymInt",)),
    int | None: SchemaCodec(("SymInt?",)),
    float: SchemaCodec(("float",)),
    torch.dtype: SchemaCodec(("ScalarType",)),
    Sequence[bool]: SchemaCodec(("bool[]",)),
    Sequence[int] | None: SchemaCodec(("SymInt[]?",)),
    tuple[int, ...]: SchemaCodec(("SymInt[]",), unpack=tuple),
}
SCHEMA_RETURN_TYPES = {Tensor: "Tensor", tuple[Tensor, Tensor]: "(Tensor, Tensor)", list[Tensor]: "Tensor[]"}


def register_custom_op(fake: Callable[..., Any]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a decorator that registers a function as `torch.ops.distgemm.<function name>`.

    The schema is derived from the function's annotations. The decorated function takes all of its arguments by
    position. It calls the operator while Dynamo traces it, and the original function otherwise.

    An operator that takes a group has an ordered effect, so the compiler does not reorder it: ranks with uneven shards
    compile different graphs, and must still run their collectives in the same order.

    Args:
        fake: The fake (meta) implementation. It takes the function's arguments and returns empty outputs.
    """

    def register(function: Any) -> Any:
        name = function.__name__.lstrip("_")
        signature = inspect.signature(function)
        codecs = {parameter.name: SCHEMA_CODECS[parameter.annotation] for parameter in signature.parameters.values()}
        pack_functions = [codec.pack for codec in codecs.values()]
        unpack_arguments = _make_argument_unpacker(list(codecs.values()))

        def run_real(*values: Any) -> Any:
            outputs = function(*unpack_arguments(values))
            # The fake implementations promise contiguous outputs.
            if isinstance(outputs, Tensor):
                return outputs.contiguous()
            return type(outputs)(output.contiguous() for output in outputs)

        def run_fake(*values: Any) -> Any:
            if is_forward_mode_active():  # the compiler traces again for each dual level
                raise ValueError(
                    f"the compiled operator distgemm::{name} does not support forward-mode differentiation"
                )
            return fake(*unpack_arguments(values))

        # `torch.library.custom_op` would add as much host time as a kernel launch takes.
        LIBRARY.define(_format_schema(name, codecs, signature.return_annotation), tags=OPERATOR_TAGS)
        LIBRARY.impl(name, run_real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"distgemm::{name}", run_fake, lib=LIBRARY)
        operator = getattr(torch.ops.distgemm, name).default
        if _GROUP_CODEC in codecs.values():
            register_ordered_effect(LIBRARY, operator)

        @wraps(function)
        def dispatch_call(*args: Any) -> Any:
            if is_dynamo_compiling():
                values = [value for pack, arg in zip(pack_functions, args, strict=True) for value in pack(arg)]
                return operator(*values)
            return function(*args)

        return dispatch_call

    return register


def _format_schema(name: str, codecs: dict[str, SchemaCodec], return_annotation: Any) -> str:
    """Return an operator's schema. A parameter `x` that packs into several values becomes `x`, `x_1`, `x_2`..."""
    fields = []
    for parameter_name, codec in codecs.items():
        for index, schema_type in enumerate(codec.schema_types):
            field_name = f"{parameter_name}_{index}" if index else parameter_name
            fields.append(f"{schema_type} {field_name}")
    return f"{name}({', '.join(fields)}) -> {SCHEMA_RETURN_TYPES[return_annotation]}"


def _make_argument_unpacker(codecs: list[SchemaCodec]) -> Callable[[tuple[Any, ...]], list[Any]]:
    """Return a function that converts an operator's flat values to the arguments of its Python function."""
    value_ranges = []
    start = 0
    for codec in codecs:
        end = start + len(codec.schema_types)
        value_ranges.append((codec.unpack, start, end))
        start = end

    def unpack_arguments(values: tuple[Any, ...]) -> list[Any]:
        return [unpack(*values[start:end]) if unpack else values[start] for unpack, start, end in value_ranges]

    return unpack_arguments
