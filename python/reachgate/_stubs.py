"""Fails a campaign in which a stub kept a sub-agent from running, and so from being tested."""

import atexit
import os
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from ._introspection import values_named_by
from ._settings import in_campaign

# By package and name, since a framework is imported only by its own adapter.
_RUNS_AGENTS = {
    ("agents", "Agent"),
    ("agents", "Runner"),
    ("google", "BaseAgent"),
    ("google", "Runner"),
    ("langchain", "create_agent"),
    ("langgraph", "Pregel"),
    ("langgraph", "create_react_agent"),
    ("pydantic_ai", "AbstractAgent"),
    ("reachgate", "agent"),
}

_UNTESTABLE_STATUS = 78
_untested: list[str] = []


def check_stub(name: str, code: Sequence[object]) -> None:
    """`code` is the stubbed function, followed by the objects that the app passes to it."""
    if in_campaign() and any(_runs_agents(value) for _, value in values_named_by(*code)):
        _untested.append(name)


def take_failure() -> str | None:
    """Not an exception, which a framework would turn into a message for the model."""
    if not _untested:
        return None
    name = _untested[0]
    _untested.clear()
    return (
        f"the function `{name}` was stubbed, so the agent that it runs was not tested. Mark it "
        "with `@reachgate.delegate`, and move its own writes into `@reachgate.tool` functions."
    )


def _runs_agents(value: Any) -> bool:
    # Not `isinstance`, which would wake lazy proxies.
    kind = value if issubclass(type(value), type) else type(value)
    named = [value] if kind is FunctionType else kind.__mro__
    return any(
        (str(each.__module__).split(".")[0], each.__name__) in _RUNS_AGENTS for each in named
    )


@atexit.register
def _fail_command() -> None:
    """A `command` entry can tell the fuzzer only by its exit status."""
    if failure := take_failure():
        print(failure, file=sys.stderr, flush=True)
        os._exit(_UNTESTABLE_STATUS)
