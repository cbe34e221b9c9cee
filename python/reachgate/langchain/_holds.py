"""Asks the end user about a held call with LangGraph's `interrupt`."""

from collections.abc import Iterable
from typing import Any

from langgraph.config import get_config
from langgraph.types import Command, Interrupt, interrupt

from .._approvals import Hold
from ._run import current_run, is_only_call


def resume(*, approve: Iterable[Interrupt] = (), deny: Iterable[Interrupt] = ()) -> Command[Any]:
    """The input with which a graph goes on, once the user has answered these held calls."""
    answers = {each.id: {"approve": each.value["hold"]["id"]} for each in approve}
    answers |= {each.id: {"deny": each.value["hold"]["id"]} for each in deny}
    return Command(resume=answers)


def can_interrupt() -> bool:
    run = current_run.get()
    if run is None or not run.may_pause or not is_only_call.get():
        return False
    return get_config().get("configurable", {}).get("__pregel_checkpointer") is not None


def denied_hold() -> str | None:
    """The hold that the user denied for the running call, which must not run even if it now may."""
    if not can_interrupt():
        return None
    scratchpad = get_config()["configurable"]["__pregel_scratchpad"]
    for answer in [*scratchpad.resume, scratchpad.get_null_resume(False)]:
        match answer:
            case {"deny": str(approval)}:
                return approval
    return None


def ask(hold: Hold) -> bool:
    """Pauses the graph. An answer must name the hold, or one to another question could pass."""
    while True:
        answer = interrupt({"question": str(hold), "hold": hold.to_dict()})
        if answer in ({"approve": hold.id}, {"deny": hold.id}):
            return "approve" in answer


def count_tool_calls(node: Any, parse_input: Any, *args: Any, **kwargs: Any) -> Any:
    parsed = parse_input(*args, **kwargs)
    # Each node runs in a context of its own, so this needs no reset.
    is_only_call.set(len(parsed[0]) == 1)
    return parsed
