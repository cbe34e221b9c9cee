"""What is sent, what the upstream answers, and the policy that the gateway enforces on it."""

import json
from dataclasses import dataclass
from typing import Any

SECRET = "0123456789abcdef0123456789abcdef"
NOTE = "The customer asks whether this can still be sent today, and in what quantity. " * 2
SUCCESS = "in stock"
_TASK = {
    "id": "t$request_id",
    "contextId": "c$request_id",
    "status": {"state": "TASK_STATE_COMPLETED"},
    "artifacts": [{"artifactId": "1", "parts": [{"text": SUCCESS}]}],
}
# With nginx's variables. Each A2A call gets a new task and context, whose owner must be kept.
RESULTS: dict[str, Any] = {
    "jsonrpc": {"answer": SUCCESS, "quantity": 12},
    "mcp": {"content": [{"type": "text", "text": SUCCESS}], "isError": False},
    "a2a": {"task": _TASK},
    "hop": "$http_reach_chain",
}


REPLY_SIZES = [2_000, 100_000, 1_000_000, 10_000_000]


def records(size: int) -> dict[str, Any]:
    """A result of about `size` bytes. Its first record has the SKU that every call asks for."""
    items = [
        {"sku": f"SKU-{1042 + number}", "quantity": 12, "state": SUCCESS, "note": NOTE}
        for number in range(size // 240)
    ]
    return {"request": "$request_id", "items": items}


@dataclass(frozen=True)
class Traffic:
    protocol: str = "jsonrpc"
    condition: str | None = None
    effect: str = "read"
    grants: int = 10
    depth: int = 2
    note_size: int = len(NOTE)
    tls: bool = False
    redis: bool = False
    reply_size: int = 0
    """One of REPLY_SIZES, for a JSON-RPC reply that lists records."""
    provenance: str | None = None
    """What a provenance rule makes of the call: a "source" of values, or "guarded" too."""
    tasks: int = 1
    merged: bool = False
    """Whether an MCP call goes to the endpoint that merges the servers."""

    @property
    def path(self) -> str:
        return ".reach/mcp" if self.merged else self.protocol

    @property
    def caller(self) -> str:
        return f"hop{self.depth - 1}"

    def body(self) -> bytes:
        note = (NOTE * (self.note_size // len(NOTE) + 1))[: self.note_size]
        arguments = {"action": "query", "sku": "SKU-1042", "quantity": 3, "note": note}
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"data": arguments}]}
        tool = "mcp__stock" if self.merged else "stock"
        method, params = {
            "jsonrpc": ("stock", arguments),
            "mcp": ("tools/call", {"name": tool, "arguments": arguments}),
            "a2a": ("SendMessage", {"message": message}),
        }[self.protocol]
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.dumps(call).encode()

    def headers(self, token: str) -> dict[str, str]:
        own = {
            "mcp": {
                "Accept": "application/json, text/event-stream",
                "Mcp-Protocol-Version": "2025-11-25",
            },
            "a2a": {"A2A-Version": "1.0"},
        }
        common = {"Authorization": bearer(self.caller), "Reach-Chain": token}
        return common | {"Content-Type": "application/json"} | own.get(self.protocol, {})

    def policy(self, upstream: str) -> dict[str, Any]:
        """hop0 → hop1 → … → each protocol's agent. The hops' tokens linger, for wrk to reuse."""
        hops = [f"hop{number}" for number in range(self.depth)]
        agents: dict[str, Any] = {name: {"auth": {"token": token_of(name)}} for name in hops}
        agents["hop0"]["starts_tasks"] = True
        for name in hops[1:]:
            agents[name] |= {"url": f"{upstream}/hop", "protocol": "jsonrpc"}
            agents[name]["capabilities"] = {"ask": {"effect": "delegate", "linger": "1h"}}
        params = {
            "sku": {"type": "string", "pattern": "^SKU-[0-9]+$"},
            "quantity": {"type": "integer", "minimum": 0},
            "note": "string",
        }
        stock = {"match": {"action": "query"}, "effect": self.effect, "params": params}
        for protocol in ["jsonrpc", "mcp", "a2a"]:
            agents[protocol] = {"url": f"{upstream}/{protocol}", "protocol": protocol}
            agents[protocol]["capabilities"] = {"stock": stock}
        grants: list[dict[str, Any]] = [
            {"from": hops[number - 1], "allow": f"{hops[number]}/ask", "onward": "*"}
            for number in range(1, self.depth)
        ]
        condition = {"when": self.condition} if self.condition else {}
        grants.append({"from": self.caller, "allow": "*/stock"} | condition)
        # The other grants are for the same caller and agent, which is the harder case.
        for number in range(self.grants - len(grants)):
            other = {"effect": "read", "method": f"other{number}"}
            agents["jsonrpc"]["capabilities"][f"other{number}"] = other
            grants.append({"from": self.caller, "allow": f"jsonrpc/other{number}"})
        rate = {"kind": "rate", "calls": "*/stock", "limit": 10**9, "per": "1m", "by": ["caller"]}
        rules: list[dict[str, Any]] = [{"name": "r"} | rate]
        if self.reply_size:
            agents["jsonrpc"]["url"] = f"{upstream}/records/{self.reply_size}"
            agents["jsonrpc"]["capabilities"]["find"] = {"effect": "read"}
            grants.append({"from": self.caller, "allow": "jsonrpc/find"})
        if self.provenance:
            calls = "mcp/stock" if self.provenance == "source" else "jsonrpc/stock"
            guarded = {"kind": "provenance", "calls": calls, "args": "sku"}
            source = {"reply": "jsonrpc/*", "fields": "items[].sku"}
            rules.append({"name": "p", "from": ["request", source]} | guarded)
        # The benchmark's tasks never end, so they need more room than real ones.
        limits = {"provenance_per_origin": "1GiB"} if self.provenance else {}
        return {"version": 1, "agents": agents, "grants": grants, "rules": rules, "limits": limits}


def token_of(agent: str) -> str:
    return f"{agent}-{SECRET}"


def bearer(agent: str) -> str:
    return f"Bearer {token_of(agent)}"
