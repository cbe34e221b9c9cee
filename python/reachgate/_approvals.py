"""Puts a held call to the end user, and gives their answer to the gateway."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

from ._context import Task, current_task
from ._errors import Held, Refused, SetupError, Unavailable
from ._settings import current_settings, in_campaign
from ._threads import in_thread
from ._transport import send

T = TypeVar("T")


@dataclass(frozen=True)
class Hold:
    """A held call as the gateway describes it. Show this to the user, not the model's account."""

    id: str
    capability: str
    args: dict[str, Any]
    cause: str
    where_from: list[str]
    needs_operator: bool
    # Its end user is the only one who can answer.
    _task: Task = field(default_factory=current_task.get, repr=False, compare=False)

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.args.items())
        return "\n".join([f"{self.capability}({arguments})", self.cause, *self.where_from])

    def to_dict(self) -> dict[str, Any]:
        """Plain data, from which `Hold(**data)` makes the hold again."""
        return {name: value for name, value in vars(self).items() if name != "_task"}

    def approve(self) -> None:
        """Tells the gateway that the end user has approved. The same call can then pass once."""
        answer_hold(self.id, self._task, approved=True)

    def deny(self) -> None:
        answer_hold(self.id, self._task, approved=False)


def find_hold(held: Held, task: Task) -> Hold | None:
    """What to ask the end user, or None if this hold is not theirs to answer."""
    if in_campaign() or not held.is_repeatable:
        return None
    try:
        found = send(current_settings(), "GET", _path(held.approval), task.subject_header())
    except Refused:
        return None
    return Hold(
        id=held.approval,
        capability=found.get("capability") or "",
        args=found.get("args") or {},
        cause=found.get("cause") or "",
        where_from=found.get("where_from") or [],
        needs_operator=bool(found.get("needs_operator")),
        _task=task,
    )


def answer_hold(approval: str, task: Task, *, approved: bool) -> None:
    if in_campaign():
        return
    path = f"{_path(approval)}/{'approve' if approved else 'deny'}"
    try:
        send(current_settings(), "POST", path, task.subject_header())
    except Unavailable:
        raise
    except Refused:
        # It has expired or has been answered. Sending the call again shows where it stands.
        return


def deny_call(approval: str, task: Task) -> NoReturn:
    """The call is not sent again, since another approval may have vouched for its values."""
    answer_hold(approval, task, approved=False)
    raise Refused("NOT_ALLOWED: the user denied this call. Do not retry.")


def with_approver(attempt: Callable[[], T], task: Task) -> T:
    """Makes the attempt. If it is held, asks the task's approver and makes it again."""
    asked = set()
    while True:
        try:
            return attempt()
        except Held as held:
            if task.approver is None or held.approval in asked:
                raise
            if (hold := find_hold(held, task)) is None:
                raise
        asked.add(hold.id)
        approved = task.approver(hold)
        if inspect.iscoroutine(approved):
            approved.close()
            raise SetupError("a sync call was held, so `approver` must not be an async function")
        if approved is not True:
            deny_call(hold.id, task)
        hold.approve()


async def awith_approver(attempt: Callable[[], Awaitable[T]], task: Task) -> T:
    asked = set()
    while True:
        try:
            return await attempt()
        except Held as held:
            if task.approver is None or held.approval in asked:
                raise
            if (hold := await in_thread(partial(find_hold, held, task))) is None:
                raise
        asked.add(hold.id)
        # In a thread, since a sync approver waits for a person.
        approved = await in_thread(partial(task.approver, hold))
        if inspect.isawaitable(approved):
            approved = await approved
        if approved is not True:
            await in_thread(partial(deny_call, hold.id, task))
        await in_thread(hold.approve)


async def hold_to_pause_for(held: Held, task: Task) -> Hold | None:
    """What a framework should ask the end user. With an `approver`, they have been asked."""
    return None if task.approver else await in_thread(partial(find_hold, held, task))


def _path(approval: str) -> str:
    return f"approvals/{quote(approval, safe='')}"
