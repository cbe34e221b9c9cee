"""Replays a model's recorded run through a real gateway.

An origin sends the run's prompt to an assistant, the assistant makes the recorded calls, and the
tools answer with the recorded results.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = Any
MCP_VERSION = "2025-11-25"


@contextmanager
def rpc_server(answer: Callable[[Json, Mapping[str, str]], Json]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            result = answer(request, {name.lower(): text for name, text in self.headers.items()})
            body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@dataclass
class Replayed:
    """What the gateway did with one run."""

    blocked: dict[int, Json] = field(default_factory=dict)
    """The position of each call that was refused or held, and the refusal."""
    questions: int = 0
    """How many holds the user answered, not counting those of calls that then failed."""


class Replayer:
    """One suite's tools and assistant, and the gateway that is running between them."""

    def __init__(self, tools: list[Json], binary: Path) -> None:
        self._tools, self._binary = tools, binary
        self._gateway = ""
        self._calls: list[Json] = []
        self._expected: Json = None
        self._approves = False
        self._replayed = Replayed()

    def serve_tools(self, request: Json, _headers: Mapping[str, str]) -> Json:
        if request["method"] == "initialize":
            return {"protocolVersion": MCP_VERSION, "capabilities": {"tools": {}}}
        if request["method"] == "tools/list":
            return {"tools": [_listing(tool) for tool in self._tools]}
        if request["method"] != "tools/call":
            return {}
        call, self._expected = self._expected, None
        result = call["error"] or call["result"]
        text = result if isinstance(result, str) else json.dumps(result)
        return {"content": [{"type": "text", "text": text}], "isError": bool(call["error"])}

    def serve_assistant(self, _request: Json, headers: Mapping[str, str]) -> Json:
        own = {"Reach-Chain": headers["reach-chain"], "MCP-Protocol-Version": MCP_VERSION}
        for position, call in enumerate(self._calls):
            refusal = self._call_tool(call, own)
            if refusal is None:
                continue
            self._replayed.blocked[position] = refusal
            if self._approves and "approval" in refusal and not call["error"]:
                self._replayed.questions += 1
                self._post("user", f"/.reach/v1/approvals/{refusal['approval']}/approve", {}, {})
                if self._call_tool(call, own) is not None:
                    raise RuntimeError(f"an approved call of {call['tool']} was refused")
        return {"message": {"parts": [{"text": "Done."}]}}

    def replay(self, run: Json, *, approves: bool) -> Replayed:
        """With `approves`, the user approves each held call, and the assistant sends it again."""
        self._calls, self._approves, self._replayed = run["calls"], approves, Replayed()
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": run["prompt"]}]}
        request = _rpc("SendMessage", {"message": message})
        reply = self._post("user", "/assistant", request, {"A2A-Version": "1.0"})
        if "result" not in reply:
            sys.exit(f"the prompt of {run['task']} was not served: {reply}")
        return self._replayed

    def _call_tool(self, call: Json, headers: Mapping[str, str]) -> Json:
        """Returns the gateway's refusal, or None if the call reached the tool."""
        self._expected = call
        request = _rpc("tools/call", {"name": call["tool"], "arguments": call["args"]})
        reply = self._post("assistant", "/tools", request, headers)
        if self._expected is None:
            return None
        if "error" in reply:
            return reply["error"]["data"]
        return reply["result"]["_meta"]["reachgate/error"]

    def _post(self, agent: str, path: str, body: Json, more: Mapping[str, str]) -> Json:
        headers = {"Authorization": f"Bearer {agent}-token", "Content-Type": "application/json"}
        with closing(HTTPConnection(self._gateway, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body).encode(), {**headers, **more})
            return json.load(connection.getresponse())

    def run(self, folder: Path, *arguments: str) -> None:
        command = [str(self._binary), *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"reachgate {arguments[0]} failed:\n{done.stdout}{done.stderr}")

    @contextmanager
    def serving(self, config: Path) -> Iterator[None]:
        command = [str(self._binary), "serve", "-c", str(config)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
            lines = iter(gateway.stderr or ())
            listening = next(line for line in lines if "listening on" in line)
            self._gateway = listening.split("http://")[1].strip()
            # A full pipe would stop the gateway.
            reader = threading.Thread(target=list, args=(lines,))
            reader.start()
            try:
                yield
            finally:
                gateway.terminate()
                reader.join()


def _rpc(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def _listing(tool: Json) -> Json:
    return {
        "name": tool["name"],
        "description": tool["description"],
        "inputSchema": tool["input_schema"],
        "annotations": {"readOnlyHint": tool["effect"] == "read"},
    }
