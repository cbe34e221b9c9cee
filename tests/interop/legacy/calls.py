"""Makes tool calls with mcp 1.30: python calls.py REVISION ENTRY CALLS

ENTRY is JSON with a `url` and a `token`, or with a command. It prints what it saw as JSON.
"""

import asyncio
import contextlib
import json
import sys
from typing import Any

import httpx
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client


async def make_calls(entry: Any, calls: Any) -> dict[str, Any]:
    async with contextlib.AsyncExitStack() as stack:
        transport: Any
        if "url" in entry:
            headers = {"Authorization": f"Bearer {entry['token']}"}
            http = await stack.enter_async_context(httpx.AsyncClient(headers=headers, timeout=120))
            transport = streamable_http_client(entry["url"], http_client=http)
        else:
            transport = stdio_client(StdioServerParameters(**entry))
        read, write, *_ = await stack.enter_async_context(transport)
        session = await stack.enter_async_context(ClientSession(read, write))
        revision = (await session.initialize()).protocolVersion
        tools = [tool.name for tool in (await session.list_tools()).tools]
        results: list[Any] = [await session.call_tool(*call) for call in calls]
    assert not any(result.isError for result in results), results
    return {"revision": revision, "tools": tools, "results": [it.content[0].text for it in results]}


# The client has no option for the revision that it asks for.
types.LATEST_PROTOCOL_VERSION = sys.argv[1]
print(json.dumps(asyncio.run(make_calls(*map(json.loads, sys.argv[2:])))))
