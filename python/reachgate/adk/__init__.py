"""The adapter for Google ADK: `root_agent = guard(LlmAgent(...))`."""

from ._agents import guard

__all__ = ["guard"]
