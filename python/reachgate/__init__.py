"""Has a reachgate gateway decide the calls of agents and functions that run in this process.

The adapters for frameworks are `reachgate.langchain`, `reachgate.openai_agents`, `reachgate.adk`
and `reachgate.pydantic_ai`. Each imports its framework, so none is imported here.
"""

from . import _inheritance
from ._agent import agent
from ._approvals import Hold
from ._context import task
from ._decorators import delegate, tool
from ._errors import Held, ReachgateError, Refused, SetupError, Unavailable, Withheld
from ._network import ChainMiddleware, async_httpx_hooks, connection, httpx_hooks, mcp_meta, url
from ._settings import configure

__all__ = [
    "ChainMiddleware",
    "Held",
    "Hold",
    "ReachgateError",
    "Refused",
    "SetupError",
    "Unavailable",
    "Withheld",
    "agent",
    "async_httpx_hooks",
    "configure",
    "connection",
    "delegate",
    "httpx_hooks",
    "mcp_meta",
    "task",
    "tool",
    "url",
]

_inheritance.install()
