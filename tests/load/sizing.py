"""Measures the memory, disk and CPU that a deployment needs. docs/figures.md has the method."""

import argparse
import json
import os
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import jwt
import servers
from cryptography.hazmat.primitives.asymmetric import ec
from drive import drive
from run import heading, row
from servers import LOAD_CORE, PROXY_CORE, Server
from traffic import SECRET, SUCCESS, Traffic, bearer, token_of

# Sends one call for each line of `users`, and exits once that many have been answered.
EACH_USER = """
wrk.method, wrk.body = "POST", '{"jsonrpc":"2.0","id":1,"method":"refund","params":{"cents":60}}'
local users, last, answered, succeeded = io.lines("users"), nil, 0, 0
function request()
  -- wrk asks for one request that it never sends.
  if not begun then begun = true return wrk.format() end
  last = users and users() or nil
  if last then wrk.headers["Reach-Subject"] = last else users = nil end
  return wrk.format()
end
function response(_, _, body)
  answered = answered + 1
  if body:find("%s", 1, true) then succeeded = succeeded + 1 end
  if not users and answered > %d + 5000 then print(succeeded) os.exit() end
end
"""


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def write_users(folder: Path, count: int) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    public = json.loads(jwt.algorithms.ECAlgorithm.to_jwk(key.public_key()))
    (folder / "keys.json").write_text(json.dumps({"keys": [public]}))
    claims = {"iss": "issuer", "aud": "shop", "exp": int(time.time()) + 7200}
    with (folder / "users").open("w") as file:
        for number in range(count):
            print(jwt.encode(claims | {"sub": f"user-{number}"}, key, "ES256"), file=file)


def refund_policy(behind: Server, port: int) -> dict[str, Any]:
    users = {"issuer": "issuer", "audience": "shop", "jwks": "keys.json"}
    web = {"auth": {"token": token_of("web")}, "subject_jwt": users, "starts_tasks": True}
    shop = {"url": f"{behind.url}/jsonrpc", "protocol": "jsonrpc"}
    budget = {"kind": "budget", "sum": "args.cents", "limit": 100, "per": "30d", "by": ["subject"]}
    return {
        "version": 1,
        "listen": f"127.0.0.1:{port}",
        "agents": {"web": web, "shop": shop | {"capabilities": {"refund": {}}}},
        "grants": [{"from": "web", "allow": "shop/refund"}],
        "rules": [{"name": "refunds", "calls": "shop/refund"} | budget],
    }


def refund_each_user(port: int, folder: Path, count: int) -> int:
    """Returns how many refunds succeeded. A user's budget allows one."""
    (folder / "wrk.lua").write_text(EACH_USER % (SUCCESS, count))
    wrk = f"taskset -c {LOAD_CORE} wrk -t1 -c128 -d1h -T60s -s wrk.lua".split()
    headers = [f"-HAuthorization: {bearer('web')}", "-HContent-Type: application/json"]
    command = [*wrk, *headers, f"http://127.0.0.1:{port}/shop"]
    said = subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
    return int(said.split()[-1])


def run_command(folder: Path, *command: str | Path) -> tuple[float, float]:
    """Returns its CPU seconds and its peak memory in MB."""
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def users(binary: Path, behind: Server, count: int) -> None:
    port = servers.free_port()
    with servers.workplace() as folder:
        write_users(folder, count)
        (folder / "reachgate.yaml").write_text(json.dumps(refund_policy(behind, port)))
        with servers.started(PROXY_CORE, port, folder, binary, "serve") as pid:
            server = Server("", pid, folder)
            idle = server.megabytes("VmRSS")
            row("Refunds that succeeded", f"{refund_each_user(port, folder, count):,}")
            row("Memory in MB: idle, peak", f"{idle:.0f}, {server.megabytes():.0f}")
        row("Bytes of journal for each user", size_of(folder / ".reachgate/state.jsonl") // count)
        row("Bytes of audit log for each call", size_of(folder / ".reachgate/audit") // count)
        started = time.monotonic()
        with servers.started(PROXY_CORE, port, folder, binary, "serve") as pid:
            # The port is open before the journal has been read.
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/")
                connection.getresponse()
            row("Seconds until a restarted gateway answers", f"{time.monotonic() - started:.1f}")
            row("Its peak memory in MB", f"{Server('', pid, folder).megabytes():.0f}")
            with (folder / "users").open("r+") as file:
                file.truncate(sum(len(file.readline()) for _ in range(1000)))
            row("Second refunds that succeeded, of 1,000", refund_each_user(port, folder, 1000))
        for words in ["learn --out learned.yaml", "diff reachgate.yaml reachgate.yaml --audit"]:
            seconds, megabytes = run_command(folder, binary, *words.split())
            row(f"`{words.split()[0]}` on that log: seconds, MB", f"{seconds:.0f}, {megabytes:.0f}")


def start_up(binary: Path, count: int) -> None:
    agents: dict[str, Any] = {"web": {"auth": {"token": token_of("web")}, "starts_tasks": True}}
    grants = [{"from": "web", "allow": "a0/ask", "onward": "*"}]
    for number in range(count):
        agents[f"a{number}"] = {
            "auth": {"token": token_of(f"a{number}")},
            "url": "http://127.0.0.1:9",
            "protocol": "jsonrpc",
            "capabilities": {"ask": {"effect": "delegate", "params": {"cents": "integer"}}},
        }
        grant = {"from": f"a{number}", "allow": f"a{(number + 1) % count}/ask", "onward": "*"}
        grants.append(grant | {"when": f"context.args.cents < {number + 100}"})
    port = servers.free_port()
    with servers.workplace() as folder:
        config = {"version": 1, "listen": f"127.0.0.1:{port}", "agents": agents, "grants": grants}
        (folder / "reachgate.yaml").write_text(json.dumps(config, indent=1))
        with servers.started(PROXY_CORE, port, folder, binary, "serve") as pid:
            seconds = sum(Server("", pid, folder).cpu_seconds())
    row(f"CPU seconds to start with {count:,} agents", f"{seconds:.2f}")


def redis(binary: Path, behind: Server) -> None:
    traffic = Traffic(redis=True)
    with servers.gateway(binary, traffic, behind) as server:
        assert server.store
        run = drive(server, traffic, 5)
        per_second = run.requests / sum(server.store.cpu_seconds())
        row("Calls for each CPU second of Redis", f"{per_second:,.0f}")
        row("Calls a second on one core, with Redis", f"{run.requests / run.seconds:,.0f}")


def users_on_redis(binary: Path, behind: Server, count: int) -> None:
    port, store = servers.free_port(), servers.free_port()
    state = {"redis": f"redis://127.0.0.1:{store}", "key": SECRET * 2}
    with servers.workplace() as folder:
        write_users(folder, count)
        config = refund_policy(behind, port) | {"state": state}
        (folder / "reachgate.yaml").write_text(json.dumps(config))
        options = f"--bind 127.0.0.1 --port {store} --appendonly yes".split()
        with (
            servers.started(LOAD_CORE, store, folder, "redis-server", *options) as pid,
            servers.started(PROXY_CORE, port, folder, binary, "serve"),
        ):
            idle = Server("", pid, folder).megabytes("VmRSS")
            refunds = refund_each_user(port, folder, count)
            growth = Server("", pid, folder).megabytes("VmRSS") - idle
    row("Bytes of Redis for each user", f"{1e6 * growth / refunds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--users", type=int, default=1_000_000)
    options = parser.parse_args()
    binary = options.binary.resolve()
    heading("Figure", "Value")
    for count in [200, 2000]:
        start_up(binary, count)
    with servers.upstream() as behind:
        redis(binary, behind)
        users_on_redis(binary, behind, options.users // 10)
        users(binary, behind, options.users)


if __name__ == "__main__":
    main()
