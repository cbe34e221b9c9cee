"""Describes a function's parameters as JSON Schema, from which `learn` writes `params`."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

_SCALARS: dict[object, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_MAX_DEPTH = 6


def schema_of(
    function: Callable[..., Any], parameters: Collection[inspect.Parameter]
) -> dict[str, Any]:
    hints = _hints(function)
    properties, required = {}, []
    for parameter in parameters:
        described = _describe(hints.get(parameter.name), 0)
        if parameter.kind is parameter.VAR_POSITIONAL:
            described = {"type": "array", "items": described}
        elif parameter.kind is parameter.VAR_KEYWORD:
            described = {"type": "object"}
        elif parameter.default is parameter.empty:
            required.append(parameter.name)
        if parameter.default is None and described and "anyOf" not in described:
            described = {"anyOf": [described, {"type": "null"}]}
        properties[parameter.name] = described
    return {"type": "object", "properties": properties, "required": required}


def with_secrets(schema: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Has the gateway redact the members with these names, at any depth."""
    if not names:
        return schema
    marked = {"properties": {name: {"writeOnly": True} for name in names}}
    return {**schema, "$defs": {**schema.get("$defs", {}), "reachgate.secrets": marked}}


def _hints(owner: object) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except Exception:
        # A name may be imported only for the type checker.
        return dict(getattr(owner, "__annotations__", {}))


def _describe(hint: Any, depth: int) -> dict[str, Any]:
    """An empty schema admits anything, so it stands for every type that is not known here."""
    if depth > _MAX_DEPTH:
        return {}
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Literal and all(isinstance(each, str) for each in arguments):
        return {"type": "string", "enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_describe(each, depth + 1) for each in arguments]}
    if not isinstance(origin, type):
        return {}
    if origin in _SCALARS:
        return {"type": _SCALARS[origin]}
    if origin in (list, set, frozenset):
        return {"type": "array", "items": _describe(arguments[0], depth + 1) if arguments else {}}
    if dataclasses.is_dataclass(origin) or typing.is_typeddict(origin):
        members = {name: _describe(each, depth + 1) for name, each in _hints(origin).items()}
        return {"type": "object", "properties": members}
    return {"type": "object"} if origin is dict else {}
