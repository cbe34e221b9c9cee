"""Which task and which agent the running code belongs to.

Both are context variables, so concurrent requests do not see each other's.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from threading import Event
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import SetupError
from ._settings import in_campaign, is_header_value

if TYPE_CHECKING:
    from ._approvals import Hold
    from ._hops import Hop

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    id: str | None = None
    subject: str | None = field(default=None, repr=False)
    read_only: bool = False
    request: str | None = field(default=None, repr=False)
    approver: Callable[[Hold], bool | Awaitable[bool]] | None = None
    ended: Event = field(default_factory=Event, repr=False, compare=False)

    def subject_header(self) -> dict[str, str]:
        # A campaign's token names the end user itself.
        return {"Reach-Subject": self.subject} if self.subject and not in_campaign() else {}


@dataclass
class Caller:
    """The agent on whose behalf the code runs."""

    hop: Hop | None
    # The name of the decided function that the code is inside, if any.
    function: str | None = None
    has_ended: bool = False


@dataclass
class Inheritance:
    """What a thread got from the code that started it. The thread may go on to serve others."""

    caller: Caller | None
    task: Task
    serves_others: bool = False

    def is_stale(self) -> bool:
        if current_caller.get() is not self.caller:
            return False
        if self.caller is not None:
            return self.serves_others or self.caller.has_ended
        return current_task.get() is self.task and (self.serves_others or self.task.ended.is_set())


# The variables that threads and pool jobs inherit, with their defaults.
CARRIED: dict[ContextVar[Any], Any] = {}


def carried(name: str, default: Any = None) -> ContextVar[Any]:
    variable = ContextVar(f"reachgate.{name}", default=default)
    CARRIED[variable] = default
    return variable


NO_TASK = Task()
current_task: ContextVar[Task] = carried("task", NO_TASK)
current_caller: ContextVar[Caller | None] = carried("caller")
in_unguarded_agent: ContextVar[bool] = carried("in_unguarded_agent", False)
current_inheritance: ContextVar[Inheritance | None] = carried("inheritance")


def task(
    id: str | None = None,
    *,
    subject: str | None = None,
    read_only: bool = False,
    request: str | None = None,
    approver: Callable[[Hold], bool | Awaitable[bool]] | None = None,
) -> AbstractContextManager[None]:
    """Describes the runs that start inside this `with` block, in sync or async code.

    Args:
        id: Names the conversation. Runs with the same id share a task at the gateway.
        subject: The end user's JWT.
        read_only: Makes the gateway refuse every write.
        request: The user's own words, if the agent's input also has other text.
        approver: Asks the end user about a held call, and returns True only if they approve it.
    """
    if subject is not None and not (subject and is_header_value(subject)):
        raise SetupError("`subject` must be the end user's JWT")
    given: dict[str, Any] = {"id": id, "subject": subject, "request": request, "approver": approver}
    outer = NO_TASK if _is_stale() else current_task.get()
    changes = {name: value for name, value in given.items() if value is not None}
    return _running(
        replace(outer, read_only=read_only or outer.read_only, ended=Event(), **changes)
    )


@contextmanager
def _running(task: Task) -> Iterator[None]:
    try:
        with setting(current_task, task):
            yield
    finally:
        task.ended.set()


def _is_stale() -> bool:
    inheritance = current_inheritance.get()
    return inheritance is not None and inheritance.is_stale()


def check_thread(action: str) -> None:
    if _is_stale():
        raise SetupError(
            f"{action} in a thread that has outlived the call that started it, or that takes work "
            "from others, so it is not known for whom. Use a `ThreadPoolExecutor`, or run the work "
            "with the `contextvars.copy_context()` of the code that asks for it."
        )


def current_hop(action: str) -> Hop:
    """Raises outside an agent, since a call without a chain token would count as the user's own."""
    check_thread(action)
    caller = current_caller.get()
    if caller is None or caller.hop is None:
        raise SetupError(
            f"{action} outside any agent. Run it in a guarded agent, or in "
            "`with reachgate.agent(NAME, TEXT)`. An agent does not reach into another process, or "
            "into a thread that was started before it."
        )
    return caller.hop


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


Scope = Callable[[], AbstractContextManager[object]]


def iterate_in(scope: Scope, items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Enters `scope` for each step. Around the whole loop, it would leak to the consumer."""
    try:
        while True:
            with scope():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
    finally:
        with scope():
            items.close()


async def aiterate_in(scope: Scope, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    try:
        while True:
            with scope():
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
            yield item
    finally:
        with scope():
            await items.aclose()
