"""A hop is the open call of one agent. Its chain token makes that agent the caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ._answers import remember, without_answers
from ._approvals import awith_approver, with_approver
from ._calls import ABSENT, Call, describe_error, logger, outcome_of
from ._context import (
    Task,
    check_thread,
    current_caller,
    current_hop,
    current_task,
    in_unguarded_agent,
)
from ._encoding import encode_result
from ._errors import Refused, SetupError, causes
from ._names import agent_name, task_name
from ._settings import campaign_task
from ._threads import in_thread

_warned: set[tuple[str, str]] = set()


class Hop:
    """It stays open while its agent runs, and while any agent that it handed over to does."""

    def __init__(
        self, agent: str, chain: str, task: Task, call: Call | None, previous: Hop | None = None
    ) -> None:
        self.agent = agent
        self.chain = chain
        self.task = task
        self.call = call
        # The agent that handed over to this one. An agent that is used as a tool has none.
        self.previous = previous.retain() if previous else None
        # What the user asked, if this agent answers the user.
        self.request: str | None = previous.request if previous else None
        self._holders = 1
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Hop {self.agent}>"

    def lineage(self) -> Iterator[Hop]:
        hop: Hop | None = self
        while hop is not None:
            yield hop
            hop = hop.previous

    @property
    def path(self) -> list[str]:
        """The hand-overs that led here. A resumed run repeats them, to get the same authority."""
        return [hop.agent for hop in self.lineage()][::-1]

    def retain(self) -> Hop:
        with self._lock:
            self._holders += 1
        return self

    def hand_over(self, agent: str, text: str = "") -> Hop:
        """The hop in which `agent` goes on. For an agent that led here, this is a return."""
        for hop in self.lineage():
            if hop.agent == agent_name(agent):
                return hop.retain()
        return _begin(agent, text, self.task, {"Reach-Chain": self.chain}, previous=self)

    def call_agent(self, agent: str, text: str) -> Hop:
        """Always a new hop, since this agent stays in control of the one that it calls."""
        return _begin(agent, text, self.task, {"Reach-Chain": self.chain})

    def note_answer(self, answer: object) -> None:
        """The app gets this text, and may pass it to another run."""
        if self.request is not None:
            remember(self.task, self.path[0], self.request, answer)

    def finish(self, answer: object) -> Any:
        """Lets go with an answer. Returns what must replace it, or `ABSENT`. Raises `Withheld`."""
        replacement, withheld, encoded = ABSENT, None, encode_result(answer)
        for call in self._let_go():
            try:
                if (replaced := call.succeed(encoded)) is not ABSENT:
                    replacement = encoded = replaced
            except Refused as refusal:
                withheld, encoded = withheld or refusal, None
        if withheld is not None:
            raise withheld
        self.note_answer(encoded)
        return replacement

    def release(self, answer: object = None) -> None:
        """Lets go when there is nothing to withhold, as after a pause or a hand-over."""
        for call in self._let_go():
            call.end("succeeded", encode_result(answer))

    def fail(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit) or is_policy_refusal(error):
            # The agent did not break: its consumer stopped reading, or it passed on a refusal.
            return self.release()
        for call in self._let_go():
            call.end(outcome_of(error), describe_error(error))

    def _let_go(self) -> Iterator[Call]:
        for hop in self.lineage():
            with hop._lock:
                hop._holders -= 1
                if hop._holders != 0:
                    return
            if hop.call is not None:
                yield hop.call


def is_policy_refusal(error: BaseException) -> bool:
    faults = ("UNAVAILABLE", "UNAUTHENTICATED")
    return any(isinstance(each, Refused) and each.code not in faults for each in causes(error))


def start(path: Sequence[str], text: str, conversation: object = None) -> Hop:
    """Starts the last agent of `path`, for the agent that is running or else for the end user.

    The other names in `path` are the hand-overs of an earlier run, which are decided again.
    """
    first, task = _first_step(path[0], text, conversation)
    hop = with_approver(first, task)
    for agent in path[1:]:
        try:
            following = with_approver(partial(hop.hand_over, agent), task)
        except BaseException as error:
            hop.fail(error)
            raise
        hop.release()
        hop = following
    return hop


async def astart(path: Sequence[str], text: str, conversation: object = None) -> Hop:
    hop = await aopen(*_first_step(path[0], text, conversation))
    for agent in path[1:]:
        try:
            following = await aopen(partial(hop.hand_over, agent), hop.task)
        except BaseException as error:
            await in_thread(partial(hop.fail, error))
            raise
        hop.release()
        hop = following
    return hop


async def aopen(step: Callable[[], Hop], task: Task) -> Hop:
    return await awith_approver(lambda: in_thread(step, undo=Hop.release), task)


def _first_step(agent: str, text: str, conversation: object) -> tuple[Callable[[], Hop], Task]:
    if (caller := current_caller.get()) is not None:
        parent = current_hop(f"`{agent}` was started")
        if caller.function is not None:
            _warn_once(caller.function, agent)
        return partial(parent.call_agent, agent, text), parent.task
    check_thread(f"`{agent}` was started")
    task = current_task.get()
    if in_unguarded_agent.get() and task.request is None:
        raise SetupError(
            f"`{agent}` was started by an agent that is not guarded, so its input would count as "
            "the user's words. Pass that agent to `guard`."
        )
    headers = task.subject_header()
    for name in (campaign_task(), task.id, conversation):
        if name is not None:
            headers["Reach-Task"] = task_name(name)
            break
    if task.read_only:
        headers["Reach-Read-Only"] = "true"
    return partial(_begin_chain, agent, text, task, headers), task


def _begin_chain(agent: str, text: str, task: Task, headers: dict[str, str]) -> Hop:
    request = task.request
    if request is None:
        request = without_answers(task, agent_name(agent), str(encode_result(text)))
    hop = _begin(agent, request, task, headers)
    hop.request = request
    return hop


def _begin(
    agent: str, text: str, task: Task, headers: dict[str, str], previous: Hop | None = None
) -> Hop:
    name = agent_name(agent)
    request = {"capability": f"{name}/message", "args": {"text": encode_result(text)}}
    call = Call.begin(request, headers)
    if call.stub is not ABSENT:
        raise Refused(f"NOT_ALLOWED: `{name}` did not run, because a campaign stubs its `message`.")
    return Hop(name, call.chain, task, call, previous)


def _warn_once(function: str, agent: str) -> None:
    if (function, agent) not in _warned:
        _warned.add((function, agent))
        logger.warning(
            "The function `%s` runs the agent `%s`. If the function counts as a write, a campaign "
            "stubs it and cannot test that agent. If it does nothing else, mark it with "
            "`@reachgate.delegate`.",
            function,
            agent,
        )
