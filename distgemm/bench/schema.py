"""Validate the fields of dataclasses against their annotations, with msgspec.

A constrained type is `Annotated[base, msgspec.Meta(..., description=...)]`. msgspec's errors omit the offending value,
so fields are converted one at a time, and an error reads "<key> is <value>: expected <description>".
"""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any, NoReturn

import msgspec
from msgspec import inspect


def make_choice_constraint(choices: Collection[str]) -> msgspec.Meta:
    """Return the constraint that a string is one of `choices`."""
    alternatives = "|".join(re.escape(choice) for choice in choices)
    return msgspec.Meta(pattern=rf"\A({alternatives})\Z", description=f"one of {', '.join(choices)}")


def make_range_constraint(minimum: int, maximum: int) -> msgspec.Meta:
    """Return the constraint that an integer is from `minimum` to `maximum`, inclusive."""
    description = f"an integer from {minimum} to {maximum}, without quotes or a decimal point"
    return msgspec.Meta(ge=minimum, le=maximum, description=description)


def convert_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`.

    Raises:
        ValueError: `value` has another type or violates a constraint. The message begins with `key`.
    """
    try:
        return msgspec.convert(value, annotation)
    except (msgspec.ValidationError, UnicodeEncodeError):  # a lone surrogate cannot be compared with a Literal
        raise_invalid_value(key, value, _describe_type(inspect.type_info(annotation)))


def convert_fields(record_type: Any, values: Mapping[str, Any], key_prefix: str = "") -> dict[str, Any]:
    """Return the keyword arguments of the dataclass `record_type`, converted from `values`. Other keys are ignored.

    Raises:
        ValueError: a field without a default is missing, or a value is invalid.
    """
    converted = {}
    for field in fields(record_type):
        key = key_prefix + field.name
        if field.name in values:
            converted[field.name] = convert_value(key, values[field.name], field.type)
        elif field.default is MISSING:
            raise ValueError(f"{key} is missing")
    return converted


def raise_invalid_value(key: str, value: Any, expected: str) -> NoReturn:
    """Raise a one-line ValueError that names `key`, an abbreviation of `value`, and what is `expected`."""
    raise ValueError(f"{key} is {reprlib.repr(value)}: expected {expected}") from None


def _describe_type(type_info: inspect.Type) -> str:
    match type_info:
        case inspect.Metadata(extra_json_schema={"description": description}):
            return description
        case inspect.UnionType(types=(optional_type, inspect.NoneType())):
            return _describe_type(optional_type)
        case inspect.LiteralType(values=choices):
            return f"one of {', '.join(map(str, choices))}"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "a string"
    raise NotImplementedError(f"{type_info} needs a msgspec.Meta with a description")
