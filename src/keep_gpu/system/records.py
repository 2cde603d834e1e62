"""Read JSON that nobody vouches for into a dataclass, checking each field against its type."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from keep_gpu.units import Timestamp, parse_time

Record = TypeVar("Record")
_Reader = Callable[[Any], Any]  # raises `ValueError` for a value of the wrong type


def read_record(kind: type[Record], data: object) -> Record:
    """Unknown keys are ignored, as a later version may have written them.

    A field that is missing or wrong gets its default. If it has none, this raises `ValueError`.
    """
    values = {}
    given = _checked(dict, data)
    for name, read, required in _fields_of(kind):  # type: ignore[arg-type]
        try:
            values[name] = read(given.get(name))
        except ValueError:
            if required:
                raise ValueError(f"{name!r} is missing or wrong") from None
    return kind(**values)


@functools.cache
def _fields_of(kind: Any) -> list[tuple[str, _Reader, bool]]:
    types = get_type_hints(kind)
    return [
        (each.name, _reader(types[each.name]), each.default is each.default_factory is MISSING)
        for each in fields(kind)
    ]


def _reader(kind: Any) -> _Reader:
    container, parts = get_origin(kind), get_args(kind)
    if container in (Union, UnionType):
        (wanted,) = map(_reader, set(parts) - {NoneType})
        return lambda value: None if value is None else wanted(value)
    if container in (tuple, list):
        item = _reader(parts[0])
        return lambda value: container(_read_each(item, _checked(list, value)))
    if container is dict:
        entry = _reader(parts[1])
        return lambda value: {key: entry(each) for key, each in _checked(dict, value).items()}
    if container is Literal:
        return lambda value: parts[parts.index(value)]
    if kind in _SCALARS:
        return _SCALARS[kind]
    if isinstance(kind, type) and is_dataclass(kind):
        return functools.partial(read_record, kind)
    assert issubclass(kind, Enum)
    return lambda value: kind(value)


def _checked(kind: type, value: object) -> Any:
    if type(value) is not kind:
        raise ValueError(f"not a JSON {kind.__name__}")
    return value


def _read_each(read: _Reader, values: list[object]) -> list[object]:
    """One wrong item does not cost the others."""
    items = []
    for value in values:
        with suppress(ValueError):
            items.append(read(value))
    return items


def _read_int(value: object) -> object:
    if abs(_checked(int, value)) >= 2**63:
        raise ValueError("too large")
    return value


def _read_float(value: object) -> object:
    return value if type(value) is float and math.isfinite(value) else _read_int(value)


def _read_time(value: object) -> object:
    parse_time(_checked(str, value))
    return value


_SCALARS: dict[object, _Reader] = {
    bool: functools.partial(_checked, bool),
    int: _read_int,
    float: _read_float,
    str: functools.partial(_checked, str),
    Timestamp: _read_time,
    Any: lambda value: value,
}
