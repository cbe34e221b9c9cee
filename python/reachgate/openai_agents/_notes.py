"""Keeps what a paused run needs inside its `RunState`, which may be saved and loaded elsewhere.

A `RunState` has no field for a library's data. It does save the message of each rejected tool
call, so the notes are the message of a call that no model made.
"""

import json
from typing import Any

from agents import RunContextWrapper, RunResult, RunResultStreaming, RunState, ToolApprovalItem
from openai.types.responses import ResponseFunctionToolCall

from .._approvals import Hold

_NAME = "reachgate_notes"


def hold_of(
    run: RunResult | RunResultStreaming | RunState[Any, Any], interruption: ToolApprovalItem
) -> Hold | None:
    """What the gateway says about an interruption, or None if it is not about a held call."""
    context = run._context if isinstance(run, RunState) else run.context_wrapper
    found = read_notes(context).get("holds", {}).get(interruption.call_id)
    return Hold(**found) if found else None


def read_notes(context: RunContextWrapper[Any] | None) -> dict[str, Any]:
    text = context.get_rejection_message(_NAME, _NAME) if context else None
    notes: dict[str, Any] = json.loads(text or "{}")
    return notes


def write_notes(context: RunContextWrapper[Any], agent: Any, notes: dict[str, Any]) -> None:
    call = ResponseFunctionToolCall(type="function_call", name=_NAME, call_id=_NAME, arguments="{}")
    item = ToolApprovalItem(agent=agent, raw_item=call, tool_name=_NAME)
    context.reject_tool(item, rejection_message=json.dumps(notes))
