"""Finds a framework's objects in an app's code, and intercepts their methods."""

import functools
import inspect
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from ._errors import SetupError

_MARK = "__reachgate_intercepted__"
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Deep enough for a helper that looks an agent up in a dict, without walking the app's data.
_MAX_DEPTH = 5
_MAX_ITEMS = 500
# Where decorators, and LangChain's bindings and sequences, keep what they wrap.
_WRAPPED = ("__wrapped__", "bound", "first", "middle", "last")

_Pairs = tuple[tuple[str, Any], ...]


def intercept(
    instance: object, marks: Mapping[str, Hashable] = {}, /, **interceptors: Callable[..., Any]
) -> None:
    """Routes methods of one object through `interceptor(instance, original, *args, **kwargs)`.

    The object gets a subclass, so that existing references to it and later copies are covered too.
    `marks` become attributes of that subclass.
    """
    if not is_intercepted(instance):
        base: Any = type(instance)
        subclass = _subclass(base, tuple(marks.items()), tuple(interceptors.items()))
        object.__setattr__(instance, "__class__", subclass)


@functools.cache
def intercept_class(kind: type, name: str, interceptor: Callable[..., Any]) -> None:
    """Intercepts a method of every instance, so that those made during a run are seen too."""
    setattr(kind, name, _method(_original(kind, name), interceptor))


def is_intercepted(instance: object) -> bool:
    return hasattr(type(instance), _MARK)


@functools.lru_cache(maxsize=256)
def _subclass(base: type, marks: _Pairs, interceptors: _Pairs) -> type:
    members: dict[str, Any] = {"__module__": base.__module__, "__doc__": base.__doc__, _MARK: True}
    members.update(marks)
    for name, interceptor in interceptors:
        members[name] = _method(_original(base, name), interceptor)
    metaclass: Any = type(base)
    subclass: type = metaclass(base.__name__, (base,), members)
    return subclass


def _original(kind: type, name: str) -> Any:
    if not hasattr(kind, name):
        raise SetupError(
            f"`{kind.__name__}` has no `{name}`: reachgate does not support this version of "
            f"{kind.__module__.split('.')[0]}"
        )
    return getattr(kind, name)


def _method(original: Any, interceptor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return interceptor(self, original.__get__(self), *args, **kwargs)

    @functools.wraps(original)
    async def amethod(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await interceptor(self, original.__get__(self), *args, **kwargs)

    return amethod if inspect.iscoroutinefunction(original) else method


def closure_of(function: object) -> dict[str, Any]:
    """The cells of a function's free variables, by name."""
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def referenced_by(function: object, kinds: Any) -> Iterator[tuple[str, Any]]:
    """The instances of `kinds` that a function's code names, each with its variable's name."""
    # Not `isinstance`, which would wake lazy proxies.
    found = values_named_by(function, opaque=kinds)
    return ((name, value) for name, value in found if issubclass(type(value), kinds))


def values_named_by(
    function: object, *arguments: object, opaque: Any = ()
) -> Iterator[tuple[str, Any]]:
    """What a function's code names, also in its `arguments`, but not inside `opaque` kinds."""
    seen: set[int] = set()
    own = getattr(function, "__code__", None) if arguments else None
    names = frozenset(_names_in(own) if own else ())
    waiting: list[tuple[str, object, frozenset[str], int]] = [
        ("", each, names, 0) for each in (function, *arguments)
    ]
    for name, value, attributes, depth in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        if depth < _MAX_DEPTH and not issubclass(type(value), opaque):
            code = getattr(value, "__func__", value) if inspect.ismethod(value) else value
            if inspect.isfunction(code):
                attributes = frozenset(_names_in(code.__code__))
            for key, member in _members(name, value, attributes):
                waiting.append((key, member, attributes, depth + 1))


def _members(name: str, value: Any, attributes: frozenset[str]) -> list[tuple[str, Any]]:
    kind = type(value)
    if inspect.ismethod(value):
        return [(name, value.__func__), (name, value.__self__)]
    if kind is functools.partial:
        return [(name, each) for each in (value.func, *value.args)] + list(value.keywords.items())
    if inspect.isfunction(value):
        found = []
        for key, cell in closure_of(value).items():
            try:
                found.append((key, cell.cell_contents))
            except ValueError:
                continue
        if not value.__code__.co_filename.startswith(_LIBRARIES):
            found += [(key, value.__globals__.get(key)) for key in sorted(attributes)]
        return found
    if kind is dict and len(value) <= _MAX_ITEMS:
        return [(str(key), each) for key, each in value.items()]
    if kind in (list, tuple) and len(value) <= _MAX_ITEMS:
        return [(name, each) for each in value]
    if issubclass(kind, type):
        return []
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    members = [(key, own[key]) for key in sorted(attributes) if key in own]
    if kind is not ModuleType:
        members += [(name, own[key]) for key in _WRAPPED if key in own]
        methods = (vars(kind).get(key) for key in (*sorted(attributes), "__call__"))
        members += [(name, each.__get__(value)) for each in methods if inspect.isfunction(each)]
    return members


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
