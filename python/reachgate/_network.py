"""Carries the chain on requests that arrive from the gateway, and on those that go through it."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ._context import Caller, current_caller, current_hop, current_task, setting
from ._errors import Held, Refused, SetupError
from ._hops import Hop
from ._settings import current_settings, gateway_url, is_at_gateway, is_header_value

_BAGGAGE_MEMBER = "reach.chain"
_MCP_CALLS = ("tools/call", "resources/read", "prompts/get")
_REFUSAL = re.compile(r"([A-Z_]+): .*\bcall c-[0-9a-f]+\)", re.DOTALL)


class ChainMiddleware:
    """ASGI middleware for an app that the gateway calls. Its calls continue the caller's chain."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: Mapping[str, Any], receive: Any, send: Any) -> None:
        values = [value for name, value in scope.get("headers", ()) if name == b"reach-chain"]
        # Several tokens become one that the gateway refuses.
        chain = b",".join(values).decode("latin-1").strip()
        caller = None
        if chain:
            hop = Hop("", chain, current_task.get(), None) if is_header_value(chain) else None
            caller = Caller(hop)
        # Also set without a token: a server may reuse the context of a connection's last request.
        with setting(current_caller, caller):
            await self.app(scope, receive, send)


def url(agent: str) -> str:
    """The address at which the gateway serves `agent`."""
    return f"{gateway_url()}/{agent}"


def connection(agent: str) -> dict[str, Any]:
    """The `url` and `headers` with which an MCP client reaches `agent` through the gateway."""
    token = _Secret(f"Bearer {current_settings().token}")
    return {"url": url(agent), "headers": {"Authorization": token}}


def mcp_meta(meta: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Adds the running agent's chain token to the `_meta` of an MCP call through the gateway."""
    chain = current_hop("an MCP tool was called").chain
    members = str((meta or {}).get("baggage") or "").split(",")
    others = [each for each in members if each and each.split("=")[0].strip() != _BAGGAGE_MEMBER]
    return {**(meta or {}), "baggage": ",".join([f"{_BAGGAGE_MEMBER}={chain}", *others])}


def httpx_hooks() -> dict[str, list[Callable[..., Any]]]:
    """`event_hooks` for `httpx.Client`, which add the tokens to requests for the gateway only."""
    return {"request": [add_tokens]}


def async_httpx_hooks() -> dict[str, list[Callable[..., Any]]]:
    """`event_hooks` for `httpx.AsyncClient`."""
    return {"request": [aadd_tokens]}


def add_tokens(request: Any) -> None:
    credential = f"Bearer {current_settings().token}"
    request.headers.pop("Reach-Chain", None)
    if not is_at_gateway(request.url):
        # A redirect copies the headers of the request before it.
        if request.headers.get("Authorization") == credential:
            del request.headers["Authorization"]
        return
    if _is_mcp(request):
        _check_mcp_call(request)
    elif not _is_agent_card(request):
        request.headers["Reach-Chain"] = current_hop(f"{request.url.path} was called").chain
    request.headers["Authorization"] = credential


async def aadd_tokens(request: Any) -> None:
    add_tokens(request)


def raise_if_held(result: Any) -> Any:
    """Returns an MCP tool's result, unless it is the gateway's notice of a hold."""
    # Version 2 of the MCP SDK renamed the field, and warns about the old name.
    if result.is_error if hasattr(result, "is_error") else getattr(result, "isError", False):
        for block in result.content:
            if isinstance(refusal := refusal_in(getattr(block, "text", "")), Held):
                raise refusal
    return result


def refusal_in(text: str) -> Refused | None:
    """The gateway's refusal in an MCP tool's error. Most clients keep only the error's text."""
    if (found := _REFUSAL.fullmatch(text.strip())) is None:
        return None
    approval = re.findall(r"\ba-[0-9a-f]{16}\b", found[0])
    if found[1] == "APPROVAL_REQUIRED" and approval:
        return Held(found[0], approval=approval[-1])
    return Refused(found[0], code=found[1])


def _is_agent_card(request: Any) -> bool:
    path = re.search(r"/\.well-known/agent(-card)?\.json$", request.url.path)
    return request.method == "GET" and path is not None


def _is_mcp(request: Any) -> bool:
    accepted = request.headers.get("Accept", "")
    is_handshake = "application/json" in accepted and _message_of(request).get("method") in (
        "initialize",
        "server/discover",
    )
    return is_handshake or "Mcp-Protocol-Version" in request.headers


def _check_mcp_call(request: Any) -> None:
    """A session sends from a task of its own, where the running agent is that of its first use."""
    message = _message_of(request)
    if message.get("method") in _MCP_CALLS:
        baggage = ((message.get("params") or {}).get("_meta") or {}).get("baggage") or ""
        if f"{_BAGGAGE_MEMBER}=" not in baggage:
            raise SetupError("an MCP call through the gateway needs `meta=reachgate.mcp_meta()`")


def _message_of(request: Any) -> dict[str, Any]:
    try:
        message = json.loads(request.content)
    except (ValueError, RuntimeError):
        return {}
    return message if isinstance(message, dict) else {}


class _Secret(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return "'[redacted]'"
