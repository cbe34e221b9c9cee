"""Sends requests to the gateway over connections that stay open.

It uses `http.client`, which is several times faster than httpx, follows no redirect and ignores
proxy settings. So a token goes to the gateway's address and nowhere else.
"""

import json
import os
import select
import socket
import ssl
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from ._errors import Held, Refused, Unavailable
from ._settings import Settings

_CONNECT_TIMEOUT = 5.0
_MAX_IDLE = 64

_idle: dict[str, deque[HTTPConnection]] = {}
if hasattr(os, "register_at_fork"):
    # Two processes that shared a connection would read each other's decisions.
    os.register_at_fork(after_in_child=_idle.clear)


def send(
    settings: Settings, method: str, path: str, headers: Mapping[str, str], body: bytes = b""
) -> dict[str, Any]:
    """Returns the gateway's answer, or raises `Refused`. No request is ever sent twice."""
    target = f"{urlsplit(settings.url).path}/.reach/v1/{path}"
    own = {"Authorization": f"Bearer {settings.token}", "Content-Type": "application/json"}
    connection = None
    try:
        connection = _take(settings)
        # The gateway refuses a body that is too large before it has read it all.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, target, body, {**headers, **own})
        response = connection.getresponse()
        status, content = response.status, response.read()
    except BaseException as error:
        if connection is not None:
            connection.close()
        if isinstance(error, OSError | HTTPException):
            raise unavailable(settings, f"did not answer ({type(error).__name__})") from None
        raise
    idle = _idle.setdefault(settings.url, deque())
    if status == 200 and connection.sock is not None and len(idle) < _MAX_IDLE:
        idle.append(connection)
    else:
        connection.close()
    return _read_answer(settings, status, content)


def unavailable(settings: Settings, what: str) -> Unavailable:
    return Unavailable(
        f"UNAVAILABLE: the gateway at {settings.url} {what}, so the call did not run. "
        "Do not retry: tell a person."
    )


def _read_answer(settings: Settings, status: int, content: bytes) -> dict[str, Any]:
    try:
        answer = json.loads(content)
    except ValueError:
        answer = None
    match answer:
        case {"error": {"code": str(code), "message": str(message)} as error}:
            rule, approval = error.get("rule"), error.get("approval")
            if code == "APPROVAL_REQUIRED" and isinstance(approval, str):
                raise Held(message, approval=approval, rule=rule)
            if code == "UNAVAILABLE":
                raise Unavailable(message)
            raise Refused(message, code=code, retryable=error.get("retryable") is True, rule=rule)
        case dict() if status == 200 and "error" not in answer:
            return answer
    raise unavailable(settings, f"gave an answer that cannot be read (HTTP {status})")


def _take(settings: Settings) -> HTTPConnection:
    connection = _take_idle(settings.url) or _connect(settings)
    connection.sock.settimeout(settings.timeout)
    return connection


def _take_idle(url: str) -> HTTPConnection | None:
    idle = _idle.get(url)
    while idle:
        try:
            connection = idle.pop()
        except IndexError:
            break
        if not _was_closed(connection.sock):
            return connection
        connection.close()
    return None


def _connect(settings: Settings) -> HTTPConnection:
    url, timeout = urlsplit(settings.url), min(settings.timeout, _CONNECT_TIMEOUT)
    if url.scheme == "https":
        connection: HTTPConnection = HTTPSConnection(url.netloc, timeout=timeout, context=_tls())
    else:
        connection = HTTPConnection(url.netloc, timeout=timeout)
    connection.connect()
    return connection


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _was_closed(idle: socket.socket) -> bool:
    """An idle connection has something to read only if its peer has closed it."""
    if not hasattr(select, "poll"):
        return bool(select.select([idle], [], [], 0)[0])
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))
