"""Calling other agents through the gateway. docs/guides/agents.md quotes this file."""

import os
from typing import Any

import httpx
import httpx2
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.server.agent_execution import RequestContext
from a2a.types import Role, SendMessageRequest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult

GATEWAY = os.environ.get("GATEWAY_URL", "http://127.0.0.1:8400")


def onward_headers(context: RequestContext) -> dict[str, str]:
    """This agent's own token, and the chain of the request that it is serving."""
    return {
        "Authorization": f"Bearer {os.environ['AGENT_TOKEN']}",
        "Reach-Chain": context.call_context.state["headers"].get("reach-chain", ""),
    }


async def ask_agent(agent: str, text: str, headers: dict[str, str]) -> str:
    async with httpx.AsyncClient(headers=headers, timeout=60) as http:
        client = await create_client(f"{GATEWAY}/{agent}", ClientConfig(httpx_client=http))
        request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        events = [event async for event in client.send_message(request)]
    return "".join(get_stream_response_text(event) for event in events)


async def call_tool(
    server: str, tool: str, arguments: dict[str, Any], headers: dict[str, str]
) -> CallToolResult:
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60) as http,
        Client(streamable_http_client(f"{GATEWAY}/{server}", http_client=http)) as client,
    ):
        return await client.call_tool(tool, arguments)
