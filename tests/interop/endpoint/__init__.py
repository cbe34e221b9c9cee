"""Tests of the single MCP endpoint, and of the commands that put a client behind it."""
