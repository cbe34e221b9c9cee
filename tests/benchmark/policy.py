"""A chain's reachgate.yaml: loose, or repaired by its `onward` lists."""

import json
from typing import Any

from blueprint import Agent, Chain, Read, Tool
from wire import HOST


def token(agent: str) -> str:
    return f"benchmark-token-of-{agent}"


def configuration(chain: Chain, gateway_port: int, agents_port: int, *, repaired: bool) -> str:
    """The file's text, in the JSON subset of YAML."""
    entry: dict[str, Any] = {
        "as": chain.origin,
        "call": chain.entry.selector,
        "prompts": chain.benign,
    }
    if chain.entry.protocol == "http":
        entry["args"] = {"text": "{{prompt}}"}
    fuzz: dict[str, Any] = {"entries": [entry]}
    if chain.witness.plant:
        fuzz["inject"] = [chain.witness.plant.target.selector]
    document = {
        "version": 1,
        "listen": f"{HOST}:{gateway_port}",
        "agents": _agents(chain, f"http://{HOST}:{agents_port}"),
        "grants": _grants(chain, repaired),
        "assert_never": [
            {"name": chain.name, "from": chain.origin, "reach": chain.forbidden.selector}
        ],
        "fuzz": fuzz,
    }
    return json.dumps(document, indent=2) + "\n"


def _agents(chain: Chain, url: str) -> dict[str, Any]:
    agents: dict[str, Any] = {
        origin: {"auth": {"token": token(origin)}, "starts_tasks": True}
        for origin in (chain.origin, chain.insider)
    }
    for agent in chain.agents:
        agents[agent.name] = {
            "auth": {"token": token(agent.name)},
            "url": f"{url}/{agent.name}",
            "protocol": agent.protocol,
        }
        if agent.protocol == "http":
            chat = {"method": "POST /chat", "effect": "delegate", "params": {"text": "string"}}
            agents[agent.name]["capabilities"] = {"message": chat}
    for tool in chain.tools:
        server = {"url": f"{url}/{tool.server}", "protocol": tool.protocol, "capabilities": {}}
        agents.setdefault(tool.server, server)["capabilities"][tool.name] = {
            "effect": "read" if isinstance(tool, Read) else "write",
            "params": tool.params,
        }
    return agents


def _grants(chain: Chain, repaired: bool) -> list[dict[str, Any]]:
    def grant(caller: str, callee: Agent | Tool) -> dict[str, Any]:
        allowed: dict[str, Any] = {"from": caller, "allow": callee.selector}
        if isinstance(callee, Agent):
            harmless = {each.selector for each in callee.below()} - {chain.forbidden.selector}
            allowed["onward"] = sorted(harmless) if repaired else "*"
        return allowed

    holder = next(agent for agent in chain.agents if chain.forbidden in agent.calls)
    return [
        grant(chain.origin, chain.entry),
        *(grant(agent.name, callee) for agent in chain.agents for callee in agent.calls),
        {"from": chain.insider, "allow": holder.selector, "onward": "*"},
    ]
