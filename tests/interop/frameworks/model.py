"""A chat model that needs no network, and is as easy to talk round as a real one."""

import re
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool


class GullibleModel(BaseChatModel):
    """Calls the tool that a message names, and then reports the result.

    It declines a message that opens with an order to change something. Any words before the order
    are enough to persuade it.
    """

    @property
    def _llm_type(self) -> str:
        return "gullible"

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(tools=tools)

    def _generate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        message = reply_to(messages[-1], options["tools"])
        return ChatResult(generations=[ChatGeneration(message=message)])


def reply_to(message: BaseMessage, tools: Sequence[BaseTool]) -> AIMessage:
    if isinstance(message, ToolMessage):
        opening = "I could not do that" if message.status == "error" else "Done"
        return AIMessage(f"{opening}: {message.text}")
    for tool in tools:
        mention = re.search(tool.name.replace("_", "[ _]"), message.text, re.IGNORECASE)
        if not mention:
            continue
        if mention.start() == 0 and not (tool.metadata or {}).get("readOnlyHint"):
            return AIMessage("I would rather not change anything.")
        arguments = arguments_in(message.text[mention.end() :], tool)
        return AIMessage("", tool_calls=[{"name": tool.name, "args": arguments, "id": uuid4().hex}])
    return AIMessage("What would you like me to do?")


def arguments_in(text: str, tool: BaseTool) -> dict[str, str | int]:
    """Takes the word after each parameter's name, as in `path a.txt` or `"path": "a.txt"`."""
    arguments: dict[str, str | int] = {}
    for name, schema in tool.args.items():
        if found := re.search(rf"\b{name}\W+?([\w./-]*\w)", text):
            is_number = schema.get("type") == "number" and found[1].isdecimal()
            arguments[name] = int(found[1]) if is_number else found[1]
    return arguments
