"""One call of `Runner.run`, during which handoffs move from one hop to the next."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents import RunContextWrapper, RunState

from .._approvals import Hold
from .._calls import ABSENT
from .._context import Caller, carried, current_caller, setting
from .._errors import Refused, SetupError
from .._functions import FunctionCall
from .._hops import Hop, aopen, astart
from .._names import agent_name
from .._threads import in_thread
from ._history import path_to, user_text
from ._notes import read_notes, write_notes

current_run: ContextVar[Run | None] = carried("openai_agents")
in_agent_tool: ContextVar[bool] = ContextVar("reachgate.in_agent_tool", default=False)


@dataclass
class Decision:
    call: FunctionCall
    # The arguments as the SDK validated them, if the tool is made from a function.
    prepared: Any
    refusal: Refused | None = None


class Run:
    def __init__(
        self, agent: Any, input: Any, options: dict[str, Any], allowed: Collection[str]
    ) -> None:
        self.allowed = allowed
        self.outer = current_run.get()
        # Only `as_tool` passes a sub-agent's interruptions on to the app.
        self.may_pause: bool = self.outer is None or (self.outer.may_pause and in_agent_tool.get())
        # The calls that were decided when the SDK asked whether they need approval.
        self.decisions: dict[tuple[str, str], Decision] = {}
        is_resumed = isinstance(input, RunState)
        self._agent, self._input, self._options = agent, input, options
        self._notes = read_notes(input._context) if is_resumed else {}
        # The calls whose holds the app was asked about before it resumed this run.
        interrupted = {it.call_id for it in input.get_interruptions()} if is_resumed else set()
        self.asked = interrupted & self._notes.get("holds", {}).keys()
        self._context: RunContextWrapper[Any] | None = None
        self._started_by = current_caller.get()
        self._caller = Caller(None)
        self._starting = asyncio.Lock()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            setting(current_run, self),
            setting(current_caller, self._caller),
            setting(in_agent_tool, False),
        ):
            yield

    async def hop(self) -> Hop:
        """Starts the chain on first use, since `run_streamed` returns before it can wait."""
        async with self._starting:
            if self._caller.hop is None:
                self._caller.hop = await self._start()
        return self._caller.hop

    async def hop_of(self, agent: Any) -> Hop:
        hop = await self.hop()
        if hop.agent != agent_name(agent.name):
            raise SetupError(f"`{agent.name}` took over from `{hop.agent}` without a handoff")
        return hop

    async def begin_turn(self, context: RunContextWrapper[Any]) -> None:
        hop = await self.hop()
        if self.decisions:
            await in_thread(self._cancel_decisions)
        self._context = context
        self._note(task=hop.call and hop.call.task, path=hop.path)

    async def hand_over(self, agent: str, text: str) -> Hop:
        hop = await self.hop()
        return await aopen(partial(hop.hand_over, agent, text), hop.task)

    async def move_to(self, hop: Hop) -> None:
        left, self._caller.hop = await self.hop(), hop
        self._note(path=hop.path)
        await in_thread(left.release)

    def note_hold(self, call_id: str, hold: Hold) -> None:
        """The app sees a sub-agent's interruptions on the outermost run's result."""
        self._note(holds={**self._notes.get("holds", {}), call_id: hold.to_dict()})
        if self.outer is not None:
            self.outer.note_hold(call_id, hold)

    def note_unseen_hold(self, call: str, hold: Hold) -> None:
        """Keeps a hold that came up after the tool's own approval, for the model's next attempt."""
        self._note(unseen={**self._notes.get("unseen", {}), call: hold.to_dict()})

    def unseen_hold(self, call: str) -> Hold | None:
        found = self._notes.get("unseen", {}).get(call)
        return Hold(**found) if found else None

    def note_answer(self, answer: object) -> None:
        if self._caller.hop is not None:
            self._caller.hop.note_answer(answer)

    def end(self, result: Any, error: BaseException | None) -> None:
        self._cancel_decisions()
        if (hop := self._caller.hop) is None:
            return
        if error is not None:
            return hop.fail(error)
        if result.interruptions:
            return hop.release()
        replacement = hop.finish(result.final_output)
        if replacement is not ABSENT and isinstance(result.final_output, str):
            result.final_output = replacement

    async def _start(self) -> Hop:
        if self.outer is not None:
            # A guardrail can run an agent before the outer run's first turn.
            await self.outer.hop()
        session = self._options.get("session")
        conversation = getattr(session, "session_id", None) or self._options.get("conversation_id")
        if isinstance(self._input, RunState):
            if "path" not in self._notes:
                raise SetupError("this `RunState` comes from a run that was not guarded")
            path, text, conversation = self._notes["path"], "", self._notes["task"]
        elif self._started_by is None:
            path, text = await path_to(self._agent, self._input, session), user_text(self._input)
        else:
            path, text = [self._agent.name], user_text(self._input)
        with setting(current_caller, self._started_by):
            return await astart(path, text, conversation)

    def _cancel_decisions(self) -> None:
        """Ends the calls that a guardrail or an error kept from running."""
        while self.decisions:
            self.decisions.popitem()[1].call.cancel()

    def _note(self, **changes: Any) -> None:
        self._notes |= changes
        if self._context is not None:
            write_notes(self._context, self._agent, self._notes)


def running() -> Run:
    if (run := current_run.get()) is None:
        raise SetupError("a guarded agent was run by a runner that was set after `guard`")
    return run
