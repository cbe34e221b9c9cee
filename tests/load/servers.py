"""Starts the upstream and each proxy. A proxy has one core, and everything else has another."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from traffic import REPLY_SIZES, RESULTS, SECRET, Traffic, bearer, records

PROXY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]


@dataclass
class Server:
    url: str
    pid: int
    folder: Path
    tokens: tuple[str, ...] = ("rg1." + "A" * 54,)
    session: str | None = None
    store: "Server | None" = None

    def cpu_seconds(self) -> list[float]:
        """In its own code, and in the kernel."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:13]]

    def megabytes(self, figure: str = "VmHWM") -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{figure}:")[1].split()[0]) * 1024 / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def started(core: int, port: int, folder: Path, *command: str | Path) -> Iterator[int]:
    said = folder / f"{Path(command[0]).name}.log"
    pinned = ["taskset", "-c", str(core), *map(str, command)]
    with said.open("w") as log, subprocess.Popen(pinned, cwd=folder, stdout=log, stderr=log) as it:
        try:
            while not is_listening(port):
                if it.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start:\n{said.read_text()}")
                time.sleep(0.02)
            yield it.pid
        finally:
            it.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as knock:
        return knock.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def workplace(tls: bool = False) -> Iterator[Path]:
    """On the disk that TMPDIR names, since durable writes measure that disk."""
    with TemporaryDirectory() as name:
        if tls:
            make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
            rest = "/CN=load -addext subjectAltName=IP:127.0.0.1 -keyout tls.pem.key -out tls.pem"
            subprocess.run(f"{make} {rest}".split(), cwd=name, check=True, capture_output=True)
        yield Path(name)


@contextmanager
def any_nginx(core: int, port: int, folder: Path, http: str) -> Iterator[int]:
    temporary = "".join(
        f"{kind}_temp_path .;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events { worker_connections 4096; }"
        f"http {{ {temporary} keepalive_requests 1000000000; client_max_body_size 8m; {http} }}"
    )
    command = ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    with started(core, port, folder, *command) as pid:
        yield pid


@contextmanager
def upstream() -> Iterator[Server]:
    port, routes = free_port(), ""
    for name, result in RESULTS.items():
        reply = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result})
        routes += f"location /{name} {{ return 200 '{reply}'; }}"
    http = f"access_log off; default_type application/json; server {{ listen 127.0.0.1:{port}; "
    with workplace() as folder:
        for size in REPLY_SIZES:
            reply = json.dumps({"jsonrpc": "2.0", "id": 1, "result": records(size)})
            (folder / str(size)).write_text(reply)
            # nginx fills in a variable only in a short text, and serves a file only to a GET.
            from_file = f"alias {folder}/{size}; error_page 405 =200 $uri;"
            serve = f"return 200 '{reply}';" if size < 4000 else from_file
            routes += f"location = /records/{size} {{ {serve} }}"
        with any_nginx(LOAD_CORE, port, folder, f"{http}{routes} }}") as pid:
            yield Server(f"http://127.0.0.1:{port}", pid, folder)


def url_of(traffic: Traffic, port: int) -> str:
    return f"{'https' if traffic.tls else 'http'}://127.0.0.1:{port}"


@contextmanager
def nginx(traffic: Traffic, behind: Server) -> Iterator[Server]:
    port = free_port()
    tls = "ssl; ssl_protocols TLSv1.3; ssl_certificate tls.pem; ssl_certificate_key tls.pem.key"
    http = f"""
        access_log access.log;
        upstream behind {{
            server {behind.url.removeprefix("http://")};
            keepalive 128;
            keepalive_requests 1000000000;
        }}
        server {{
            listen 127.0.0.1:{port} {tls if traffic.tls else ""};
            location / {{
                proxy_pass http://behind;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
            }}
        }}"""
    with workplace(traffic.tls) as folder, any_nginx(PROXY_CORE, port, folder, http) as pid:
        yield Server(url_of(traffic, port), pid, folder)


@contextmanager
def haproxy(traffic: Traffic, behind: Server) -> Iterator[Server]:
    port = free_port()
    with workplace(traffic.tls) as folder:
        (folder / "haproxy.cfg").write_text(f"""
global
    nbthread 1
    maxconn 1000
    log stdout format raw local0
listen proxy
    mode http
    log global
    option httplog
    http-reuse always
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    bind 127.0.0.1:{port} {"ssl crt tls.pem" if traffic.tls else ""}
    server behind {behind.url.removeprefix("http://")}
""")
        with started(PROXY_CORE, port, folder, "haproxy", "-f", "haproxy.cfg") as pid:
            yield Server(url_of(traffic, port), pid, folder)


@contextmanager
def floor(binary: Path, traffic: Traffic, behind: Server) -> Iterator[Server]:
    port = free_port()
    command = [str(binary.parent / "examples/floor"), f"127.0.0.1:{port}", behind.url]
    with workplace() as folder, started(PROXY_CORE, port, folder, *command) as pid:
        yield Server(url_of(traffic, port), pid, folder)


@contextmanager
def gateway(
    binary: Path, traffic: Traffic, behind: Server, more: dict[str, object] | None = None
) -> Iterator[Server]:
    with workplace(traffic.tls) as folder, ExitStack() as stack:
        port, redis = free_port(), None
        config = traffic.policy(behind.url) | {"listen": f"127.0.0.1:{port}"} | (more or {})
        if traffic.tls:
            config["tls"] = {"cert": "tls.pem", "key": "tls.pem.key"}
        if traffic.redis:
            store, program = free_port(), shutil.which("redis-server") or "valkey-server"
            options = f"--bind 127.0.0.1 --port {store} --appendonly yes --appendfsync always"
            pid = stack.enter_context(started(LOAD_CORE, store, folder, program, *options.split()))
            redis = Server(f"redis://127.0.0.1:{store}", pid, folder)
            config["state"] = {"redis": redis.url, "key": SECRET * 2}
        (folder / "reachgate.yaml").write_text(json.dumps(config))
        pid = stack.enter_context(started(PROXY_CORE, port, folder, binary, "serve"))
        server = Server(url_of(traffic, port), pid, folder, store=redis)
        server.tokens = tuple(open_chain(server, traffic) for _ in range(traffic.tasks))
        if traffic.merged:
            server.session = open_session(server.url, traffic.headers(server.tokens[0]))
        yield server


def post(url: str, headers: dict[str, str], method: str) -> tuple[Any, Message]:
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {}}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, body, headers)) as reply:
        return json.load(reply)["result"], reply.headers


def open_session(url: str, headers: dict[str, str]) -> str:
    return post(f"{url}/.reach/mcp", headers, "initialize")[1]["Mcp-Session-Id"]


def open_chain(server: Server, traffic: Traffic) -> str:
    """Makes each earlier hop. The upstream answers with the token that it was given."""
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
    if traffic.tls:
        trust = ssl.create_default_context(cafile=server.folder / "tls.pem")
        handlers.append(urllib.request.HTTPSHandler(context=trust))
    opener, token = urllib.request.build_opener(*handlers), ""

    def call(caller: str, agent: str, method: str) -> str:
        headers = {"Authorization": bearer(caller), "Reach-Chain": token}
        headers["Content-Type"] = "application/json"
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method}).encode()
        with opener.open(urllib.request.Request(f"{server.url}/{agent}", body, headers)) as got:
            return str(json.load(got)["result"])

    for number in range(1, traffic.depth):
        token = call(f"hop{number - 1}", f"hop{number}", "ask")
    if traffic.reply_size:
        call(traffic.caller, "jsonrpc", "find")
    return token
