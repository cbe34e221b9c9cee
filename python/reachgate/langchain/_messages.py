"""Reads and edits the messages in a graph's state and in a tool's result."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.types import Command, Send

from .._functions import ResultFormat

_PATH = "reachgate_path"


def messages_in(state: Any) -> list[Any]:
    if isinstance(state, Command):
        state = state.update
    if isinstance(state, Mapping):
        state = state.get("messages")
    elif not isinstance(state, list | str):
        state = getattr(state, "messages", None)
    if state is None:
        return []
    return state if isinstance(state, list) else [state]


def user_text(state: Any) -> str:
    """Only the last message counts. Earlier ones in the user's role may be a model's summaries."""
    try:
        last = convert_to_messages(messages_in(state)[-1:])
    except (ValueError, NotImplementedError):
        return ""
    if not last or not isinstance(last[0], HumanMessage):
        return ""
    return "" if "lc_source" in last[0].additional_kwargs else str(last[0].text)


def record_path(command: Command[Any], tool_call_id: str | None, path: list[str]) -> None:
    """Keeps a hand-over in its tool message, so that a checkpoint has it for a later run."""
    goto = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
    for state in [command, *(each.arg for each in goto if isinstance(each, Send))]:
        for message in messages_in(state):
            if isinstance(message, ToolMessage) and message.tool_call_id == tool_call_id:
                message.response_metadata.setdefault(_PATH, {})[path[-1]] = path
            elif isinstance(message, dict) and message.get("tool_call_id", 0) == tool_call_id:
                message.setdefault("response_metadata", {}).setdefault(_PATH, {})[path[-1]] = path


def recorded_path(state: Any, agent: str) -> list[str] | None:
    """The last series of hand-overs that led to `agent`."""
    for message in reversed(messages_in(state)):
        if isinstance(message, ToolMessage):
            path = message.response_metadata.get(_PATH, {}).get(agent)
            if path and path[-1] == agent:
                return list(path)
    return None


class ToolResults(ResultFormat):
    def __init__(self, tool_call_id: str | None, *, has_artifact: bool) -> None:
        self._tool_call_id = tool_call_id
        self._has_artifact = has_artifact

    def read(self, result: Any) -> Any:
        content = self._content(result)
        if (message := self._message(content)) is not None:
            content = message["content"] if isinstance(message, dict) else message.content
        elif isinstance(content, Command):
            return None
        match content:
            case [{"type": "text", "text": str(text)}]:
                return text
        return content

    def is_error(self, result: Any) -> bool:
        return getattr(self._message(self._content(result)), "status", None) == "error"

    def replace(self, result: Any, value: Any) -> Any:
        message = self._message(self._content(result))
        if message is None:
            artifact = result[1] if isinstance(result, tuple) and len(result) == 2 else None
            return (value, artifact) if self._has_artifact else value
        if isinstance(message, dict):
            message["content"] = value
        else:
            message.content = value
        return result

    def _content(self, result: Any) -> Any:
        return result[0] if self._has_artifact and isinstance(result, tuple) and result else result

    def _message(self, content: Any) -> Any:
        return next(self._messages(content), None)

    def _messages(self, content: Any) -> Iterator[Any]:
        for item in content if isinstance(content, list) else [content]:
            if isinstance(item, BaseMessage):
                yield item
            elif isinstance(item, Command):
                for message in messages_in(item):
                    fields = (
                        message if isinstance(message, dict) else getattr(message, "__dict__", {})
                    )
                    if fields.get("tool_call_id", 0) == self._tool_call_id:
                        yield message
