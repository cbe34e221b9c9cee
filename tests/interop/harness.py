"""Starts the binary and its peers as separate processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BINARY = os.environ.get("REACHGATE", ROOT / "target/debug/reachgate")
SECRETS = {
    "WAREHOUSE_KEY": "warehouse-key",
    **{f"{n.upper()}_TOKEN": f"{n}-token" for n in ["customer", "ops", "guide", "inventory"]},
}


def bearer(agent):
    return {"Authorization": f"Bearer {agent}-token"}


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


class Project:
    """A folder with a reachgate.yaml."""

    def __init__(self, folder, config):
        self.folder = folder
        (folder / "reachgate.yaml").write_text(config)

    def run(self, *arguments):
        return subprocess.run(
            [BINARY, *arguments],
            cwd=self.folder,
            env=os.environ | SECRETS,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def records(self):
        return [json.loads(line) for line in self.run("audit", "log", "--json").stdout.splitlines()]

    @contextlib.contextmanager
    def serving(self):
        options = {"cwd": self.folder, "env": os.environ | SECRETS, "stderr": subprocess.PIPE}
        with running([BINARY, "serve"], **options) as process:
            said = ""
            while "listening on " not in said:
                line = process.stderr.readline()
                assert line, f"the gateway did not start:\n{said}"
                said += line
            yield said.split("listening on ")[1].strip()
