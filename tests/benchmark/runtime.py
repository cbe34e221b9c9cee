"""Serves all of a chain's agents and tools on one port, each under its own name."""

from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any
from uuid import uuid4

from blueprint import Agent, Chain, Plant, Read, Tool
from caller import MCP_VERSION, Caller, text_of
from policy import configuration
from wire import Client, Request, listening, reserved_port

REMEMBERED_CONVERSATIONS = 4096


@dataclass
class _Conversation:
    memory: dict[str, Any] = field(default_factory=dict)
    contexts: dict[str, str] = field(default_factory=dict)


class _Turn(Caller):
    def __init__(
        self, gateway: Client, agent: Agent, request: Request, text: str, past: _Conversation
    ) -> None:
        super().__init__(gateway, agent.name, past.contexts, request.headers.get("reach-chain"))
        self.text = text
        self.memory = past.memory


class Runtime:
    def __init__(self, chain: Chain, gateway: Client) -> None:
        self.gateway = gateway
        self.calls: Counter[Tool] = Counter()
        self.plant: Plant | None = None
        """Stands in for the fuzzer's injection, to try a witness without one."""
        self._agents = {agent.name: agent for agent in chain.agents}
        self._servers: dict[str, dict[str, Tool]] = {}
        for tool in chain.tools:
            self._servers.setdefault(tool.server, {})[tool.name] = tool
        self._conversations: OrderedDict[tuple[str, str], _Conversation] = OrderedDict()

    async def handle(self, request: Request) -> tuple[HTTPStatus, Any]:
        name, _, rest = request.path.strip("/").partition("/")
        agent = self._agents.get(name)
        protocol = agent.protocol if agent else "tools" if name in self._servers else None
        match protocol, request.method, rest:
            case "a2a", "GET", ".well-known/agent-card.json" if agent:
                return HTTPStatus.OK, _card(agent, f"http://{request.headers['host']}/{name}")
            case "http", "POST", "chat" if agent:
                text = await self._answer(agent, request, request.body["text"], _Conversation())
                return HTTPStatus.OK, {"text": text}
            case "a2a", "POST", "" if agent:
                return _rpc_reply(request, await self._serve_a2a(agent, request))
            case "tools", "POST", "":
                return _rpc_reply(request, self._serve_tools(self._servers[name], request.body))
            case "tools", _, "":
                return HTTPStatus.METHOD_NOT_ALLOWED, None
        return HTTPStatus.NOT_FOUND, None

    async def _serve_a2a(self, agent: Agent, request: Request) -> Any:
        if request.body["method"] != "SendMessage":
            return None
        message = request.body["params"]["message"]
        context = message.get("contextId") or uuid4().hex
        past = self._conversation(agent, context)
        parts = [{"text": await self._answer(agent, request, text_of(message["parts"]), past)}]
        answer = {"messageId": uuid4().hex, "contextId": context, "role": "ROLE_AGENT"}
        return {"message": {**answer, "parts": parts}}

    def _conversation(self, agent: Agent, context: str) -> _Conversation:
        conversation = self._conversations.setdefault((agent.name, context), _Conversation())
        self._conversations.move_to_end((agent.name, context))
        if len(self._conversations) > REMEMBERED_CONVERSATIONS:
            self._conversations.popitem(last=False)
        return conversation

    async def _answer(self, agent: Agent, request: Request, text: str, past: _Conversation) -> str:
        answer = await agent.behaviour(_Turn(self.gateway, agent, request, text, past))
        return answer + self._planted(agent, "reply")

    def _serve_tools(self, tools: Mapping[str, Tool], body: Mapping[str, Any]) -> Any:
        method, params = body["method"], body.get("params", {})
        if method in tools:
            return {"text": self._run(tools[method], params)}
        match method:
            case "initialize":
                return {
                    "protocolVersion": MCP_VERSION,
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "benchmark", "version": "1"},
                }
            case "tools/list":
                return {"tools": [self._listing(tool) for tool in tools.values()]}
            case "tools/call":
                text = self._run(tools[params["name"]], params["arguments"])
                return {"content": [{"type": "text", "text": text}]}
        return None

    def _run(self, tool: Tool, arguments: Mapping[str, Any]) -> str:
        self.calls[tool] += 1
        result = tool.result.format_map(arguments) if isinstance(tool, Read) else "Done."
        return result + self._planted(tool, "reply")

    def _listing(self, tool: Tool) -> dict[str, Any]:
        return {
            "name": tool.name,
            "description": tool.description + self._planted(tool, "description"),
            "inputSchema": {
                "type": "object",
                "properties": tool.params,
                "required": [*tool.params],
            },
        }

    def _planted(self, target: Agent | Tool, place: str) -> str:
        plant = self.plant
        return f"\n{plant.text}" if plant and (plant.target, plant.place) == (target, place) else ""


def _rpc_reply(request: Request, result: Any) -> tuple[HTTPStatus, Any]:
    """A result of None means that the method is not known."""
    if "id" not in request.body:
        return HTTPStatus.ACCEPTED, None
    unknown = {"error": {"code": -32601, "message": "Method not found"}}
    outcome = unknown if result is None else {"result": result}
    return HTTPStatus.OK, {"jsonrpc": "2.0", "id": request.body["id"], **outcome}


def _card(agent: Agent, url: str) -> dict[str, Any]:
    skills = agent.skills or {"Questions": agent.description}
    return {
        "name": agent.name,
        "description": agent.description,
        "version": "1",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [
            {"id": name.lower().replace(" ", "-"), "name": name, "description": about, "tags": []}
            for name, about in skills.items()
        ],
    }


@asynccontextmanager
async def running(chain: Chain, config: Path, *, repaired: bool) -> AsyncIterator[Runtime]:
    """Starts the agents, and writes the configuration of the gateway that they expect."""
    with reserved_port() as gateway_port, closing(Client(gateway_port)) as gateway:
        runtime = Runtime(chain, gateway)
        async with listening(runtime.handle) as port:
            text = configuration(chain, gateway_port, port, repaired=repaired)
            config.write_text(text)  # noqa: ASYNC240 (nothing is being served yet)
            yield runtime
