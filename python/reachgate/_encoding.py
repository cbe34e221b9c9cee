"""Turns any Python value into JSON that the gateway can read."""

import base64
import dataclasses
import datetime
import enum
import math
from collections import deque
from collections.abc import Iterable, Mapping, MappingView, Set
from decimal import Decimal
from typing import Any

from ._errors import Refused

# The gateway's default `json_depth` is 64, and the request adds levels of its own.
_MAX_DEPTH = 60


def encode_arguments(arguments: object) -> tuple[dict[str, Any], list[str]]:
    """The arguments in full, and the names of those that are secrets such as `SecretStr`."""
    encoder = _Encoder(is_exact=True)
    encoded = encoder.encode(arguments)
    return encoded if isinstance(encoded, dict) else {"value": encoded}, encoder.secret_names


def encode_result(result: object) -> Any:
    """Never fails, because the function has run by now. What is left out vouches for nothing."""
    try:
        return _Encoder(is_exact=False).encode(result)
    except Exception:
        return _placeholder(result)


class _Encoder:
    def __init__(self, *, is_exact: bool) -> None:
        self.is_exact = is_exact
        self.secret_names: list[str] = []
        self._parents: list[int] = []

    def encode(self, value: Any, name: str = "") -> Any:
        if isinstance(value, enum.Enum):
            return self.encode(value.value, name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return _valid_unicode(value)
        if isinstance(value, int | float | Decimal):
            return _number(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _text_of_bytes(bytes(value))
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if id(value) in self._parents or len(self._parents) >= _MAX_DEPTH:
            if self.is_exact:
                raise Refused(
                    "BAD_REQUEST: the arguments are nested too deeply to be checked.",
                    code="BAD_REQUEST",
                )
            return _placeholder(value)
        self._parents.append(id(value))
        try:
            return self._encode_object(value, name)
        finally:
            self._parents.pop()

    def _encode_object(self, value: Any, name: str) -> Any:
        kind = type(value)
        if isinstance(value, Mapping):
            return self._encode_members(value.items())
        if isinstance(value, list | tuple | Set | deque | MappingView):
            return [self.encode(item, name) for item in value]  # type: ignore[union-attr]
        if self.is_exact and hasattr(kind, "get_secret_value"):
            self.secret_names.append(name)
            return self.encode(value.get_secret_value(), name)
        if getattr(kind, "__pydantic_root_model__", False):
            return self.encode(value.root, name)
        if fields := getattr(kind, "model_fields", None) or getattr(kind, "__fields__", None):
            # Not `model_dump`, whose serializers can hide or change what the function gets.
            aliases = {key: field.alias for key, field in fields.items()}
            return self._encode_members((aliases.get(key) or key, item) for key, item in value)
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(kind)]
            return self._encode_members((key, getattr(value, key)) for key in names)
        if hasattr(kind, "tolist"):
            return self.encode(value.tolist(), name)
        # Not `repr`, which may show the credentials inside a client or a connection.
        has_text = any("__str__" in vars(base) for base in kind.__mro__[:-1])
        return _valid_unicode(str(value)) if has_text else _placeholder(value)

    def _encode_members(self, members: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        encoded: dict[str, Any] = {}
        for key, value in members:
            name = str(self.encode(key))
            # The keys 1 and "1" must not hide one another's value.
            while name in encoded:
                name += "_"
            encoded[name] = self.encode(value, name)
        return encoded


def _valid_unicode(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _number(value: int | float | Decimal) -> int | float | str:
    """A number, or text if JSON readers would change it."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(Decimal(value))
    exact = Decimal(value)
    if exact.is_finite() and -(2**63) <= exact < 2**64:
        if exact == int(exact):
            return int(exact)
        if Decimal(repr(float(exact))) == exact:
            return float(exact)
    return str(exact)


def _text_of_bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return base64.b64encode(data).decode()


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"
