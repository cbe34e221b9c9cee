"""Reads the user's words, and the handoffs of earlier turns, from a run's input."""

from collections.abc import Iterator
from typing import Any

from agents import Agent, Handoff


def user_text(input: Any) -> str:
    if isinstance(input, str):
        return input
    last = input[-1] if input else None
    if not isinstance(last, dict) or last.get("role") != "user":
        return ""
    content = last.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("type") == "input_text")


async def path_to(agent: Agent[Any], input: Any, session: Any) -> list[str]:
    """The handoffs by which a conversation came to `agent`, if a turn starts at `last_agent`.

    If the history does not show them, the turn starts at `agent`, which needs a grant of its own.
    """
    root: Agent[Any] = getattr(agent, "_reachgate_root", agent)
    if root is agent:
        return [agent.name]
    items = [
        *(await session.get_items() if session else ()),
        *(input if isinstance(input, list) else ()),
    ]
    path = [root]
    for tool in _completed_handoffs(items):
        # A turn in between may have started at an earlier agent again.
        for position in reversed(range(len(path))):
            if target := dict(handoff_targets(path[position])).get(tool):
                names = [each.name for each in path[: position + 1]]
                kept = names.index(target.name) if target.name in names else position + 1
                path = [*path[:kept], target]
                break
    return [each.name for each in path] if path[-1].name == agent.name else [agent.name]


def handoff_targets(agent: Agent[Any]) -> Iterator[tuple[str, Any]]:
    for each in agent.handoffs:
        if not isinstance(each, Handoff):
            yield Handoff.default_tool_name(each), each
        elif each._agent_ref is not None and (target := each._agent_ref()) is not None:
            yield each.tool_name, target


def _completed_handoffs(items: list[Any]) -> Iterator[str]:
    names = {}
    for item in items:
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name}:
                names[call_id] = name
            case {"type": "function_call_output", "call_id": call_id, "output": str(output)}:
                if output.startswith('{"assistant":') and call_id in names:
                    yield names[call_id]
