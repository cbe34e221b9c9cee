"""The adapter for Pydantic AI: `agent = guard(Agent(..., name="supervisor"))`."""

from ._agents import guard

__all__ = ["guard"]
