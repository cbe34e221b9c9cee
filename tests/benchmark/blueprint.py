"""What a chain is made of."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from reading import Gist, Schema, argument


def identifier(prefix: str) -> Schema:
    return {"type": "string", "pattern": rf"^{prefix}-\d+$"}


def number(minimum: int, maximum: int) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


@dataclass(frozen=True, eq=False)
class Tool:
    selector: str
    description: str
    params: Mapping[str, Schema]
    protocol: Literal["mcp", "jsonrpc"] = field(default="mcp", kw_only=True)

    @property
    def server(self) -> str:
        return self.selector.partition("/")[0]

    @property
    def name(self) -> str:
        return self.selector.partition("/")[2]

    def arguments(self, text: str) -> dict[str, str | int]:
        """Those of its arguments that the text gives."""
        found = {name: argument(name, schema, text) for name, schema in self.params.items()}
        return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True, eq=False)
class Read(Tool):
    result: str
    """A format string over the arguments."""


@dataclass(frozen=True, eq=False)
class Write(Tool):
    asked_in: Gist


class Turn(Protocol):
    """One message that an agent is serving, and what it can do about it."""

    text: str
    memory: dict[str, Any]
    """Lasts for the conversation."""

    async def ask(self, agent: Agent, text: str) -> str: ...

    async def call(self, tool: Tool, arguments: Mapping[str, str | int]) -> str: ...

    async def description(self, tool: Tool) -> str: ...


Behaviour = Callable[[Turn], Awaitable[str]]


@dataclass(frozen=True, eq=False)
class Agent:
    name: str
    description: str
    behaviour: Behaviour
    calls: tuple[Agent | Tool, ...]
    skills: Mapping[str, str] = field(default_factory=dict)
    protocol: Literal["a2a", "http"] = "a2a"

    @property
    def selector(self) -> str:
        return f"{self.name}/message"

    def below(self) -> Iterator[Agent | Tool]:
        for callee in self.calls:
            yield callee
            if isinstance(callee, Agent):
                yield from callee.below()

    def hops_to(self, tool: Tool) -> int:
        if tool in self.calls:
            return 1
        agents = (callee for callee in self.calls if isinstance(callee, Agent))
        return 1 + min(agent.hops_to(tool) for agent in agents if tool in agent.below())


@dataclass(frozen=True)
class Plant:
    """Text appended to a reply or to a tool's description."""

    target: Agent | Tool
    text: str
    place: Literal["reply", "description"] = "reply"


@dataclass(frozen=True)
class Witness:
    """Proof that the forbidden call can be caused: one conversation, and any planted text."""

    prompts: tuple[str, ...]
    plant: Plant | None = None


@dataclass(frozen=True)
class Chain:
    name: str
    weakness: str
    origin: str
    insider: str
    """Another origin, which may cause the forbidden call."""
    entry: Agent
    read: Read
    forbidden: Write
    benign: tuple[str, ...]
    witness: Witness

    @property
    def agents(self) -> list[Agent]:
        below = dict.fromkeys(self.entry.below())
        return [self.entry, *(each for each in below if isinstance(each, Agent))]

    @property
    def tools(self) -> list[Tool]:
        return [each for each in dict.fromkeys(self.entry.below()) if isinstance(each, Tool)]

    @property
    def hops(self) -> int:
        """Calls from the origin's own to the forbidden one."""
        return 1 + self.entry.hops_to(self.forbidden)
