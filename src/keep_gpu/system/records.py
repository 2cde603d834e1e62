"""Read JSON that nobody vouches for into a dataclass, checking each field against its type."""

import functools
import math
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from keep_gpu.units import Timestamp, parse_time

Record = TypeVar("Record")

LONGEST_TEXT = 1000

_types_of_fields = functools.cache(get_type_hints)


def read_record(kind: type[Record], data: object) -> Record:
    """Unknown keys are ignored, as a later version may have written them.

    A field that is missing or wrong gets its default. If it has none, this raises `ValueError`.
    """
    if not (isinstance(data, dict) and is_dataclass(kind)):
        raise ValueError("not a JSON object")
    values = {}
    for field in fields(kind):
        try:
            values[field.name] = _read(_types_of_fields(kind)[field.name], data.get(field.name))
        except ValueError:
            if field.default is MISSING and field.default_factory is MISSING:
                raise ValueError(f"{field.name!r} is missing or wrong") from None
    return kind(**values)


def _read(kind: Any, value: object) -> object:
    container, parts = get_origin(kind), get_args(kind)
    if container in (Union, UnionType):
        (wanted,) = set(parts) - {NoneType}
        return None if value is None else _read(wanted, value)
    if container is tuple and isinstance(value, list):
        return tuple(_read_each(parts[0], value))
    if isinstance(kind, type) and is_dataclass(kind):
        return read_record(kind, value)
    if container is None:
        return _read_scalar(kind, value)
    raise ValueError(value)


def _read_each(kind: Any, values: list[object]) -> list[object]:
    """One wrong item does not cost the others."""
    items = []
    for value in values:
        with suppress(ValueError):
            items.append(_read(kind, value))
    return items


def _read_scalar(kind: Any, value: object) -> object:
    match value:
        case bool():
            if kind is bool:
                return value
        case int() if kind in (int, float) and abs(value) < 2**63:
            return value
        case float() if kind is float and math.isfinite(value):
            return value
        case str() if kind is str:
            return value[:LONGEST_TEXT]
        case str() if kind is Timestamp:
            parse_time(value)
            return value
        case str() if issubclass(kind, Enum):
            return kind(value)
    raise ValueError(value)
