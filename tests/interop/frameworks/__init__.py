"""Agents on LangGraph and OpenAI Agents, which need mcp 1 and so an environment of their own."""
