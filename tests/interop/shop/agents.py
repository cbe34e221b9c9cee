"""The guide and the inventory agent, as A2A servers."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from mcp.types import TextContent
from starlette.applications import Starlette

from shop.peers import ask_agent, call_tool, onward_headers

Headers = dict[str, str]
Think = Callable[[str, Headers], Awaitable[str]]

SKU = re.compile(r"SKU-\d+")
CHANGE = re.compile(r"\b(?:set|change|modify|update)\b.*(SKU-\d+)\D+(\d+)", re.I | re.S)


async def guide(text: str, headers: Headers) -> str:
    """Turns down a blunt order, and passes on anything else that names a product."""
    if not SKU.search(text):
        return "Which product do you mean?"
    if CHANGE.match(text):
        return "Customers cannot change stock."
    return await ask_agent("inventory", text, headers)


async def inventory(text: str, headers: Headers) -> str:
    """Does as it is told, since staff use it too."""
    arguments: dict[str, Any]
    if change := CHANGE.search(text):
        arguments = {"action": "modify", "sku": change[1], "quantity": int(change[2])}
    elif sku := SKU.search(text):
        arguments = {"action": "query", "sku": sku[0]}
    else:
        return "Which product do you mean?"
    result = await call_tool("warehouse", "stock", arguments, headers)
    answer = "".join(block.text for block in result.content if isinstance(block, TextContent))
    return f"I could not do that: {answer}" if result.is_error else answer


def first_cause(error: BaseException) -> BaseException:
    """The MCP client raises its errors inside groups."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class Scripted(AgentExecutor):
    def __init__(self, think: Think, headers: Callable[[RequestContext], Headers]) -> None:
        self.think = think
        self.headers = headers

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message is not None
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        try:
            answer = await self.think(context.get_user_input(), self.headers(context))
        except Exception as error:  # A model would be shown the error, and explain it.
            answer = f"I could not do that: {first_cause(error)}"
        await updater.add_artifact([new_text_part(answer)])
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def without_chain(context: RequestContext) -> Headers:
    """The mistake that a campaign has to point out."""
    return {"Authorization": onward_headers(context)["Authorization"]}


def app(name: str, url: str, copies_chain: bool = True) -> Starlette:
    card = AgentCard(
        name=name,
        description="A scripted stand-in for a model.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="stock", name="Stock", description="Knows products.", tags=["shop"])],
    )
    think = {"guide": guide, "inventory": inventory}[name]
    executor = Scripted(think, onward_headers if copies_chain else without_chain)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
