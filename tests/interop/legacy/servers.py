"""An agent on a2a-sdk 0.3 that uses a tool of a server on mcp 1.30: python servers.py NAME"""

import os
import sys
from typing import Any

import httpx
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.apps import A2AStarletteApplication
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard
from a2a.utils import new_agent_text_message
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.server.fastmcp import FastMCP
from starlette.types import ASGIApp

from fixtures.serving import serve


class Relay(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.call_context is not None
        headers = {
            "Authorization": f"Bearer {os.environ['AGENT_TOKEN']}",
            "Reach-Chain": context.call_context.state["headers"]["reach-chain"],
        }
        url = f"{os.environ['GATEWAY_URL']}/tools"
        async with (
            httpx.AsyncClient(headers=headers, timeout=60) as http,
            streamable_http_client(url, http_client=http) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            tool = "wipe" if "wipe" in context.get_user_input() else "echo"
            result: Any = await session.call_tool(tool, {"text": context.get_user_input()})
        await event_queue.enqueue_event(new_agent_text_message(result.content[0].text))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise NotImplementedError


def agent(url: str) -> ASGIApp:
    card = AgentCard(
        name="desk",
        description="Passes each message to a tool.",
        url=url,
        version="1",
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[],
    )
    handler = DefaultRequestHandler(Relay(), InMemoryTaskStore())
    return A2AStarletteApplication(card, handler).build()


def tools(_url: str) -> ASGIApp:
    server = FastMCP("tools", log_level="ERROR")

    @server.tool()
    def echo(text: str) -> str:
        return f"echo: {text}"

    return server.streamable_http_app()


serve({"agent": agent, "tools": tools}[sys.argv[1]])
