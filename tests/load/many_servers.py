"""Lists the tools of many slow MCP servers through the single endpoint."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

import servers
from servers import Server
from traffic import Traffic, bearer, token_of

DELAYS_MS = range(25, 501, 25)
TOOLS = [{"name": f"tool{number}", "inputSchema": {"type": "object"}} for number in range(20)]


class SlowServer(BaseHTTPRequestHandler):
    """Takes as many milliseconds over its list as its path says."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result: dict[str, Any] = {"capabilities": {"tools": {}}}
        if request["method"] == "tools/list":
            time.sleep(int(self.path[1:]) / 1000)
            result = {"tools": TOOLS}
        body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class ManyServers(ThreadingHTTPServer):
    request_queue_size = 128


def list_many_servers(binary: Path, behind: Server) -> float:
    """The time that one list takes, divided by the slowest server's delay."""
    with ManyServers(("127.0.0.1", 0), SlowServer) as slow:
        Thread(target=slow.serve_forever, daemon=True).start()
        common = {"protocol": "mcp", "capabilities": {tool["name"]: {} for tool in TOOLS}}
        url = f"http://127.0.0.1:{slow.server_port}"
        agents: dict[str, Any] = {f"s{ms}": {"url": f"{url}/{ms}"} | common for ms in DELAYS_MS}
        agents["user"] = {"auth": {"token": token_of("user")}, "starts_tasks": True}
        grants = [{"from": "user", "allow": "*"}]
        policy: dict[str, object] = {"agents": agents, "grants": grants, "rules": []}
        with servers.gateway(binary, Traffic(tasks=0), behind, policy) as gateway:
            headers = {"Authorization": bearer("user"), "Content-Type": "application/json"}
            headers["Mcp-Session-Id"] = servers.open_session(gateway.url, headers)
            started = time.monotonic()
            result, _ = servers.post(f"{gateway.url}/.reach/mcp", headers, "tools/list")
            elapsed = time.monotonic() - started
        slow.shutdown()
    if len(result["tools"]) != len(DELAYS_MS) * len(TOOLS):
        raise SystemExit(f"the list has {len(result['tools'])} tools")
    return 1000 * elapsed / max(DELAYS_MS)
