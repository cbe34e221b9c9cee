"""The adapter for OpenAI Agents: `agent = guard(Agent(...))`."""

from ._notes import hold_of
from ._runner import guard

__all__ = ["guard", "hold_of"]
