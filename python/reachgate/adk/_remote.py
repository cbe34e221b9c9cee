"""Puts the chain on the calls of a `RemoteA2aAgent` that the gateway serves."""

from typing import Any

from .._introspection import intercept_class
from .._network import aadd_tokens
from .._settings import is_at_gateway


def class_named(instance: object, *names: str) -> type | None:
    """Goes by name, since importing these classes needs optional packages."""
    return next((kind for kind in type(instance).__mro__ if kind.__name__ in names), None)


def is_behind_gateway(agent: Any) -> bool:
    if class_named(agent, "RemoteA2aAgent") is None:
        return False
    if (card := agent._agent_card) is None or is_at_gateway(agent._agent_card_source):
        return is_at_gateway(agent._agent_card_source)
    interfaces = getattr(card, "supported_interfaces", None) or [card]
    return all(is_at_gateway(getattr(each, "url", None)) for each in interfaces)


def connect_to_chain(agent: object) -> None:
    if (kind := class_named(agent, "RemoteA2aAgent")) is not None:
        intercept_class(kind, "_ensure_httpx_client", _client_with_hook)


async def _client_with_hook(agent: Any, ensure_client: Any) -> Any:
    client = await ensure_client()
    if is_behind_gateway(agent) and aadd_tokens not in client.event_hooks["request"]:
        client.event_hooks["request"].append(aadd_tokens)
    return client
