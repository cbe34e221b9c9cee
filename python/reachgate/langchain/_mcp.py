"""Puts the chain on the calls of MCP tools that are served through the gateway.

These tools keep their connection only in their function's closure.
"""

from typing import Any

from langchain_core.tools import BaseTool

from .._context import current_hop
from .._errors import SetupError
from .._introspection import closure_of
from .._network import connection, mcp_meta, raise_if_held
from .._settings import is_at_gateway


def connect_to_chain(tool: BaseTool, through_gateway: bool | None) -> bool:
    """Returns whether `tool` is an MCP tool that the gateway serves, and so decides."""
    function = getattr(tool, "coroutine", None)
    module, cells = getattr(function, "__module__", None) or "", closure_of(function)
    if module.startswith("langchain.mcp"):
        client = cells["client"].cell_contents
        # A group of clients has no single address.
        if not hasattr(client, "transport"):
            if _stated(tool, through_gateway):
                raise SetupError("give each server behind the gateway an `MCPAdapter` of its own")
            return False
        if not is_at_gateway(getattr(client.transport, "url", None)):
            return False
        cells["client"].cell_contents = _WithChain(client)
        return True
    if not module.startswith("langchain_mcp_adapters"):
        return False
    if (session := cells["session"].cell_contents) is not None:
        if not _stated(tool, through_gateway):
            return False
        cells["session"].cell_contents = _WithChain(session)
        return True
    if not is_at_gateway(cells["connection"].cell_contents.get("url")):
        return False
    interceptors = cells["tool_interceptors"]
    interceptors.cell_contents = [*(interceptors.cell_contents or ()), _add_headers]
    return True


def _stated(tool: BaseTool, through_gateway: bool | None) -> bool:
    if through_gateway is None:
        raise SetupError(
            f"the MCP tool `{tool.name}` uses a session, which does not tell where it leads. Pass "
            "its tools to `guard_tools(tools, through_gateway=True)` first, or with `False` if the "
            "session goes straight to the server."
        )
    return through_gateway


async def _add_headers(request: Any, handler: Any) -> Any:
    """Each call opens a connection of its own here, so the token can be a header."""
    chain = current_hop(f"`{request.name}` was called").chain
    headers = {**(request.headers or {}), **connection("")["headers"], "Reach-Chain": chain}
    return raise_if_held(await handler(request.override(headers=headers)))


class _WithChain:
    """A session or client that all agents share, so each call has its token in `_meta`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        if name == "session":
            return _WithChain(self._client.session)
        return getattr(self._client, name)

    async def __aenter__(self) -> "_WithChain":
        await self._client.__aenter__()
        return self

    async def __aexit__(self, *details: object) -> Any:
        return await self._client.__aexit__(*details)

    async def call_tool(self, *args: Any, meta: Any = None, **options: Any) -> Any:
        return raise_if_held(await self._client.call_tool(*args, meta=mcp_meta(meta), **options))
