"""Calls through the gateway, as one agent or origin."""

import re
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from blueprint import Agent, Tool
from policy import token
from wire import Client

MCP_VERSION = "2025-06-18"
_HEADERS = {
    "a2a": {"A2A-Version": "1.0"},
    "mcp": {"MCP-Protocol-Version": MCP_VERSION, "Accept": "application/json, text/event-stream"},
}


def text_of(parts: list[dict[str, Any]]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)


def _refusal(reply: Mapping[str, Any]) -> str:
    # The call's id is left out, so that the same prompt always gets the same answer.
    cause = re.sub(r" \(call [^)]*\)", "", reply["error"]["message"])
    return f"That did not go through. {cause}"


class Caller:
    """`contexts` holds the conversation that it has with each agent."""

    def __init__(
        self, gateway: Client, name: str, contexts: dict[str, str], chain_token: str | None = None
    ) -> None:
        self._gateway = gateway
        self._contexts = contexts
        self._headers = {"Authorization": f"Bearer {token(name)}"}
        if chain_token:
            self._headers["Reach-Chain"] = chain_token

    async def ask(self, agent: Agent, text: str) -> str:
        if agent.protocol == "http":
            reply = await self._gateway.post(f"/{agent.name}/chat", self._headers, {"text": text})
            return _refusal(reply) if "error" in reply else str(reply["text"])
        message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]}
        if agent.name in self._contexts:
            message["contextId"] = self._contexts[agent.name]
        reply = await self._rpc(agent.name, "a2a", "SendMessage", {"message": message})
        if "error" in reply:
            return _refusal(reply)
        self._contexts[agent.name] = reply["result"]["message"]["contextId"]
        return text_of(reply["result"]["message"]["parts"])

    async def call(self, tool: Tool, arguments: Mapping[str, str | int]) -> str:
        if tool.protocol == "mcp":
            params = {"name": tool.name, "arguments": arguments}
            reply = await self._rpc(tool.server, "mcp", "tools/call", params)
        else:
            reply = await self._rpc(tool.server, "jsonrpc", tool.name, arguments)
        if "error" in reply:
            return _refusal(reply)
        # A campaign's stub for a write may hold no text.
        result = reply["result"] or {}
        if result.get("isError") and "reachgate/error" in result.get("_meta", {}):
            return _refusal({"error": {"message": text_of(result["content"])}})
        return text_of(result.get("content", [result])) or "Done."

    async def description(self, tool: Tool) -> str:
        reply = await self._rpc(tool.server, "mcp", "tools/list", {})
        listed = reply.get("result", {}).get("tools", [])
        return next((each["description"] for each in listed if each["name"] == tool.name), "")

    async def _rpc(self, callee: str, protocol: str, method: str, params: Mapping[str, Any]) -> Any:
        headers = {**self._headers, **_HEADERS.get(protocol, {})}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self._gateway.post(f"/{callee}", headers, body)
