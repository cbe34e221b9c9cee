"""The clients of a2a-sdk 0.3 and mcp 1.30: python client.py CLIENT GATEWAY

Each works, is refused, and works again on the same client. It prints what it saw as JSON.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory, create_text_message_object
from a2a.types import TaskQueryParams
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

HEADERS = {"Authorization": "Bearer customer-token"}
TOO_LARGE = "x" * (5 << 20)


async def attempts(say: Callable[[str], Awaitable[Any]]) -> list[Any]:
    seen = []
    for text in ["one", "forbidden", TOO_LARGE, "two"]:
        try:
            seen.append(await say(text))
        except Exception as error:
            seen.append(str(error))
    return seen


async def a2a(gateway: str, binding: str, streaming: bool) -> list[Any]:
    async with httpx.AsyncClient(headers=HEADERS, timeout=60) as http:
        card = await A2ACardResolver(http, f"{gateway}/desk").get_agent_card()
        config = ClientConfig(
            httpx_client=http, streaming=streaming, supported_transports=[binding]
        )
        client = ClientFactory(config).create(card)

        async def say(text: str) -> str:
            message = create_text_message_object(content=text)
            events: list[Any] = [event async for event in client.send_message(message)]
            assert (len(events) > 1) == streaming
            task: Any = await client.get_task(TaskQueryParams(id=events[-1][0].id))
            return str(task.artifacts[0].parts[0].root.text).removeprefix("echo: ")

        return await attempts(say)


async def mcp(gateway: str) -> list[Any]:
    async with (
        httpx.AsyncClient(headers=HEADERS, timeout=60) as http,
        streamable_http_client(f"{gateway}/tools", http_client=http) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        reports = []

        async def note(progress: float, total: float | None, message: str | None) -> None:
            reports.append(progress)

        await session.call_tool("test_tool_with_progress", progress_callback=note)
        assert reports == [0, 50, 100]

        async def say(text: str) -> str:
            result: Any = await session.call_tool("echo", {"text": text})
            return ("isError: " if result.isError else "") + str(result.content[0].text)

        return await attempts(say)


client, gateway = sys.argv[1:]
binding, _, mode = client.partition(" ")
work = mcp(gateway) if client == "mcp" else a2a(gateway, binding, mode == "streaming")
print(json.dumps(asyncio.run(work)))
