"""Puts the chain on the calls of MCP tools that are served through the gateway."""

from typing import Any

from agents import FunctionTool

from .._approvals import awith_approver
from .._context import current_hop
from .._errors import Held
from .._introspection import intercept
from .._network import mcp_meta, raise_if_held
from .._settings import is_at_gateway


def connect_to_chain(tool: FunctionTool) -> bool:
    """Returns whether `tool` is an MCP tool that the gateway serves, and so decides."""
    server = tool._mcp_server_ref() if tool._mcp_server_ref is not None else None
    params = getattr(server, "params", None)
    if not isinstance(params, dict) or not is_at_gateway(params.get("url")):
        return False
    intercept(server, call_tool=_call_with_chain)
    return True


async def _call_with_chain(
    server: object, call_tool: Any, tool_name: str, arguments: Any, meta: Any = None
) -> Any:
    result = None

    async def attempt() -> Any:
        nonlocal result
        result = await call_tool(tool_name, arguments, meta=mcp_meta(meta))
        return raise_if_held(result)

    try:
        return await awith_approver(attempt, current_hop(f"`{tool_name}` was called").task)
    except Held:
        return result
