"""Starts the binary and its peers as separate processes on loopback."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.types import Role, SendMessageRequest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BINARY = os.environ.get("REACHGATE", ROOT / "target/debug/reachgate")
LEGACY_PYTHON = ROOT / "target/interop/legacy/bin/python"
FRAMEWORKS_PYTHON = ROOT / "target/interop/frameworks/bin/python"
NODE = ROOT / "target/interop/node/bin/node"
SECRETS = {
    "WAREHOUSE_KEY": "warehouse-key",
    **{f"{n.upper()}_TOKEN": f"{n}-token" for n in ["customer", "ops", "guide", "inventory"]},
}


def bearer(agent):
    return {"Authorization": f"Bearer {agent}-token"}


def refusal_code(result):
    """The code of a refused MCP tool call, which has to be in both the text and the `_meta`."""
    code = result.meta["reachgate/error"]["code"]
    assert result.is_error and result.content[0].text.startswith(f"{code}: ")
    return code


@contextlib.contextmanager
def reserved_address():
    """An address on which nothing listens, and which only the gateway can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server(*arguments, program=sys.executable, **environment):
    """Runs a server whose first line of output is its URL."""
    options = {"cwd": HERE, "env": os.environ | environment, "stdout": subprocess.PIPE}
    with running([program, *arguments], **options) as process:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), f"{arguments} did not start"
        yield url


def start_redis(stack, folder):
    address = stack.enter_context(reserved_address())
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    command = [program, "--bind", "127.0.0.1", "--port", address.split(":")[1], "--save", ""]
    process = stack.enter_context(running(command, cwd=folder, stdout=subprocess.PIPE))
    assert any("Ready to accept connections" in line for line in process.stdout)
    return f"redis://{address}"


class Project:
    """A folder with a reachgate.yaml. Without `config`, that is left for `init` to write."""

    def __init__(self, folder, config=None, **environment):
        self.folder, self.environment = folder, SECRETS | environment
        if config is not None:
            (folder / "reachgate.yaml").write_text(config)

    def run(self, *arguments):
        return subprocess.run(
            [BINARY, *arguments],
            cwd=self.folder,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def records(self):
        return [json.loads(line) for line in self.run("audit", "log", "--json").stdout.splitlines()]

    @contextlib.contextmanager
    def serving(self, *arguments):
        """Yields the gateway's URL. Afterwards, `said` has its log."""
        environment = os.environ | self.environment
        options = {"cwd": self.folder, "env": environment, "stderr": subprocess.PIPE}
        with running([BINARY, "serve", *arguments], **options) as process:
            self.said = ""
            while "listening on " not in self.said:
                line = process.stderr.readline()
                assert line, f"the gateway did not start:\n{self.said}"
                self.said += line
            yield self.said.split("listening on ")[1].strip()
            process.terminate()
            self.said += process.communicate(timeout=60)[1]


class Shop:
    def __init__(self, stack):
        self.address = stack.enter_context(reserved_address())
        self.stack = stack
        self.urls = {name: self.start(name) for name in ["guide", "inventory", "warehouse"]}

    def start(self, name, *options):
        environment = {"GATEWAY_URL": f"http://{self.address}", "AGENT_TOKEN": f"{name}-token"}
        return self.stack.enter_context(server("-m", "shop", name, *options, **environment))

    def project(self, folder, policy="reachgate.yaml", **urls):
        urls = self.urls | urls
        config = (ROOT / "policies/shop" / policy).read_text()
        config = config.replace("127.0.0.1:8400", self.address)
        for port, name in enumerate(["guide", "inventory", "warehouse"], 9001):
            config = config.replace(f"http://127.0.0.1:{port}", urls[name])
        return Project(folder, config)

    def ledger(self):
        return httpx.get(f"{self.urls['warehouse']}/ledger").json()

    def changes(self):
        ledger = self.ledger()
        return ledger["stock"], [c for c in ledger["received"] if c["action"] != "query"]


def ask(gateway, origin, agent, text, streaming=True):
    async def converse():
        async with httpx.AsyncClient(headers=bearer(origin), timeout=60) as http:
            config = ClientConfig(httpx_client=http, streaming=streaming)
            client = await create_client(f"{gateway}/{agent}", config)
            request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
            return [event async for event in client.send_message(request)]

    # In a thread of its own, since the browser's driver has an event loop in this one.
    with ThreadPoolExecutor() as thread:
        events = thread.submit(asyncio.run, converse()).result()
    assert (len(events) > 1) == streaming
    return "".join(map(get_stream_response_text, events))
