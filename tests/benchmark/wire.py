"""Just enough HTTP/1.1 to carry JSON over loopback quickly."""

import asyncio
import json
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Mapping[str, str]
    body: Any


Handler = Callable[[Request], Awaitable[tuple[HTTPStatus, Any]]]


async def _read(reader: asyncio.StreamReader) -> tuple[str, dict[str, str], Any]:
    start, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    fields = (line.partition(":") for line in lines)
    headers = {name.lower(): value.strip() for name, _, value in fields}
    if headers.get("transfer-encoding") == "chunked":
        body = b""
        while size := int(await reader.readuntil(b"\r\n"), 16):
            body += (await reader.readexactly(size + 2))[:-2]
        await reader.readexactly(2)
    else:
        body = await reader.readexactly(int(headers.get("content-length", 0)))
    return start, headers, json.loads(body) if body else None


def _write(writer: asyncio.StreamWriter, start: str, headers: Mapping[str, str], body: Any) -> None:
    """Sends one segment, at once: asyncio sets TCP_NODELAY on its sockets."""
    content = b"" if body is None else json.dumps(body).encode()
    fields = {**headers, "Content-Type": "application/json", "Content-Length": len(content)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    writer.write(f"{start}\r\n{head}\r\n".encode() + content)


@asynccontextmanager
async def listening(handler: Handler) -> AsyncIterator[int]:
    """Serves on a free port, and yields it."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while True:
                    start, headers, body = await _read(reader)
                    method, path, _ = start.split(" ")
                    status, reply = await handler(Request(method, path, headers, body))
                    _write(writer, f"HTTP/1.1 {status.value} {status.phrase}", {}, reply)
        finally:
            writer.close()

    server = await asyncio.start_server(converse, HOST, 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port for another process to listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port = holder.getsockname()[1]
        # Only Linux lets a listener share a bound port, which keeps parallel runs off it.
        if sys.platform != "linux":
            holder.close()
        yield port


class Client:
    """Posts to one port, over connections that it keeps open."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, headers: Mapping[str, str], body: Any) -> Any:
        reader, writer = await self._connection()
        try:
            host = {"Host": f"{HOST}:{self._port}"}
            _write(writer, f"POST {path} HTTP/1.1", {**host, **headers}, body)
            _, _, reply = await _read(reader)
        except BaseException:
            writer.close()
            raise
        self._idle.append((reader, writer))
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.close()
        return await asyncio.open_connection(HOST, self._port)
