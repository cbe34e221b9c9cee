"""Peers on a2a-sdk 0.3 and mcp 1.30, which need an environment of their own."""
