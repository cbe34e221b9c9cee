"""The official Python client, at the single endpoint or behind `reachgate connect`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from harness import BINARY

PATH = "/.reach/mcp"
# The client's names for a session of 2025-11-25, and for the stateless 2026-07-28.
in_both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])
# So that a message which goes astray fails the test, and does not hang it.
PATIENCE = 60


@contextlib.asynccontextmanager
async def over_http(
    gateway: str,
    token: str,
    mode: str,
    transport: httpx2.AsyncBaseTransport | None = None,
    **options: Any,
) -> AsyncIterator[Client]:
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=PATIENCE, transport=transport) as http:
        stream = streamable_http_client(gateway + PATH, http_client=http)
        async with Client(stream, mode=mode, read_timeout_seconds=PATIENCE, **options) as client:
            yield client


def over_connect(target: str | Path, token: str, mode: str, **options: Any) -> Client:
    """`target` is a gateway's URL, or the folder with the configuration."""
    where = ["--url", target] if isinstance(target, str) else ["-c", f"{target}/reachgate.yaml"]
    environment = {"REACHGATE_AGENT_TOKEN": token}
    command = StdioServerParameters(command=str(BINARY), args=["connect", *where], env=environment)
    return Client(command, mode=mode, read_timeout_seconds=PATIENCE, **options)


def text_of(result: types.CallToolResult) -> str:
    """The text of a call that succeeded."""
    assert not result.is_error and isinstance(result.content[0], types.TextContent), result
    return result.content[0].text


async def tool_names(client: Client) -> list[str]:
    return [tool.name for tool in (await client.list_tools()).tools]


async def until(is_done: Callable[[], object]) -> None:
    for _ in range(PATIENCE * 20):
        if is_done():
            return
        await asyncio.sleep(0.05)
    pytest.fail("what the test waits for did not happen")
