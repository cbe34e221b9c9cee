"""The adapter for LangChain and LangGraph: `agent = guard(create_agent(...))`."""

from ._graph import guard
from ._holds import resume
from ._tools import guard_tools

__all__ = ["guard", "guard_tools", "resume"]
