"""One run of an ADK runner, and the hand-overs that led to each of its agents."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.events import Event

from .._context import Caller, carried
from .._hops import Hop, aopen
from .._threads import in_thread
from ._remote import is_behind_gateway

current_run: ContextVar[Run | None] = carried("adk")


@dataclass
class Run:
    root: Hop
    allowed: frozenset[str]
    # An agent that is a tool has a session that is thrown away, so it cannot be resumed.
    may_pause: bool
    # The transfers that have been decided, by the name of the agent that has yet to start.
    transfers: dict[str, Hop] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.caller = Caller(self.root)

    async def transfer(self, hop: Hop, source: BaseAgent, name: str, reason: str) -> None:
        following = await step(hop, source.root_agent.find_agent(name) or name, reason)
        if (replaced := self.transfers.get(name)) is not None:
            await in_thread(replaced.release)
        self.transfers[name] = following

    async def resume(self, agent: BaseAgent, events: Iterable[Event]) -> Hop:
        """ADK starts a turn at the agent that spoke last. Its hand-overs are decided again."""
        hop = self.root.retain()
        for each in _path(agent, events):
            try:
                following = await step(hop, each)
            finally:
                await in_thread(hop.release)
            hop = following
        return hop

    def drop_transfers(self) -> None:
        while self.transfers:
            self.transfers.popitem()[1].release()


async def step(hop: Hop, target: Any, text: str = "") -> Hop:
    """The hop in which `target` runs. For a remote agent, the gateway decides the A2A call."""
    if is_behind_gateway(target):
        return hop.retain()
    return await aopen(partial(hop.hand_over, getattr(target, "name", target), text), hop.task)


def _path(agent: BaseAgent, events: Iterable[Event]) -> list[BaseAgent]:
    paths: dict[str, list[BaseAgent]] = {}

    def path_of(each: BaseAgent | None) -> list[BaseAgent]:
        if each is None:
            return []
        return paths.get(each.name) or [*path_of(each.parent_agent), each]

    find = agent.root_agent.find_agent
    for event in events:
        if (name := event.actions.transfer_to_agent) and (target := find(name)):
            before = path_of(find(event.author))
            names = [each.name for each in before]
            paths[name] = before[: names.index(name) + 1] if name in names else [*before, target]
    return path_of(agent)
