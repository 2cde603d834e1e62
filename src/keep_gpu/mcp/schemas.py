"""Schemas that every client can read, and arguments as clients really send them."""

from typing import Any

from keep_gpu.errors import SettingsError
from keep_gpu.system.text import did_you_mean

Schema = dict[str, Any]

# Gemini CLI adds the first to a model's arguments, and n8n the others.
_ADDED_BY_CLIENTS = {"wait_for_previous", "toolCallId", "sessionId", "action", "chatInput"}
_KEYWORDS = ("description", "enum", "default", "minimum", "maximum")


def of_arguments(schema: Schema) -> Schema:
    """Each argument has only its first type, since clients drop or refuse unions."""
    return _flattened(schema, first_type_only=True)


def of_result(schema: Schema) -> Schema:
    """Only the outer keys: the records within would take most of what an agent reads of us."""
    return _flattened(schema, first_type_only=False)


def _flattened(schema: Schema, first_type_only: bool) -> Schema:
    properties = {}
    for name, field in schema["properties"].items():
        types = [_resolved(each, schema)["type"] for each in field.get("anyOf", [field])]
        properties[name] = {"type": types[0] if first_type_only or len(types) == 1 else types}
        properties[name] |= {key: field[key] for key in _KEYWORDS if field.get(key) is not None}
    required = {"required": schema["required"]} if "required" in schema else {}
    return {"type": "object", "properties": properties} | required


def _resolved(part: Schema, schema: Schema) -> Any:
    return schema["$defs"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part


def understood(sent: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """The arguments that were meant. The SDK goes on to check them, and reads "2" as a number.

    It would drop a misspelt argument, and the default GPUs would be held.
    """
    known, meant = schema["properties"], {}
    for name, value in sent.items():
        if name in known:
            if value not in (None, ""):
                meant[name] = _understood(name, value, known[name]["type"])
        elif name not in _ADDED_BY_CLIENTS:
            hint = did_you_mean(name, known) or f"; it takes {', '.join(known) or 'none'}"
            raise SettingsError(f"the tool has no argument {name!r}{hint}")
    return meant


def _understood(name: str, value: object, wanted: str) -> object:
    if isinstance(value, bool) and wanted != "boolean":  # the SDK would count true as 1
        raise SettingsError(f"{name}: {str(value).lower()} is not a valid {wanted}")
    value = [*map(_whole, value)] if isinstance(value, list) else _whole(value)
    if isinstance(value, int) and name == "gpus":
        raise SettingsError(
            f"gpus: {value} is ambiguous: write cuda:{value} for that GPU, or give `count`"
        )
    return str(value) if isinstance(value, int) and wanted == "string" else value


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value
