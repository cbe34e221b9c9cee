"""One run of wrk against one server, with every reply checked."""

import json
import subprocess
from dataclasses import dataclass

from servers import LOAD_CORE, Server
from traffic import SUCCESS, Traffic

# A refusal in JSON-RPC has status 200, so the body is what shows a success.
SCRIPT = """
wrk.method, wrk.body = "POST", io.open("body"):read("*a")
bad = 0
function response(status, _, body)
  if status ~= 200 or not body:find("%s", 1, true) then bad = bad + 1 end
end
function setup(thread) worker = thread end
function done(summary, latency)
  local e = summary.errors
  local failed = worker:get("bad") + e.connect + e.read + e.write + e.timeout
  local figures = {summary.requests, failed, summary.duration,
                   latency:percentile(50), latency:percentile(99)}
  print("[" .. table.concat(figures, ",") .. "]")
end
"""
# On eight connections, this is about a thousand requests a second.
PACE = "function delay() return math.random(4, 11) end"
ROTATION = """
local requests, sent = {}, 0
function init()
  for token in io.lines("tokens") do
    wrk.headers["Reach-Chain"] = token
    table.insert(requests, wrk.format())
  end
end
function request() sent = sent + 1; return requests[sent % #requests + 1] end
"""


@dataclass
class Run:
    requests: int
    seconds: float
    user_seconds: float
    kernel_seconds: float
    p50_us: float
    p99_us: float
    megabytes: float

    @property
    def per_cpu_second(self) -> float:
        return self.requests / (self.user_seconds + self.kernel_seconds)


def drive(
    server: Server, traffic: Traffic, seconds: int, connections: int = 64, paced: bool = False
) -> Run:
    (server.folder / "body").write_bytes(traffic.body())
    (server.folder / "tokens").write_text("\n".join(server.tokens))
    rotation = ROTATION * (len(server.tokens) > 1)
    (server.folder / "wrk.lua").write_text(SCRIPT % SUCCESS + rotation + PACE * paced)
    headers = [f"-H{name}: {value}" for name, value in traffic.headers(server.tokens[0]).items()]
    if server.session:
        headers.append(f"-HMcp-Session-Id: {server.session}")
    wrk = f"taskset -c {LOAD_CORE} wrk -t1 -c{connections} -d{seconds}s -T10s -s wrk.lua".split()
    before = server.cpu_seconds()
    command = [*wrk, *headers, f"{server.url}/{traffic.path}"]
    said = subprocess.run(command, cwd=server.folder, check=True, capture_output=True).stdout
    user, kernel = (now - then for now, then in zip(server.cpu_seconds(), before, strict=True))
    requests, failed, microseconds, p50, p99 = json.loads(said.splitlines()[-1])
    if failed or not requests:
        raise SystemExit(f"{failed} of {requests} requests failed: {traffic}")
    return Run(requests, microseconds / 1e6, user, kernel, p50, p99, server.megabytes())


def check_log(server: Server, requests: int) -> None:
    """Each answered request must have its record and its outcome."""
    admitted = succeeded = 0
    for file in (server.folder / ".reachgate/audit").iterdir():
        with file.open("rb") as lines:
            for line in lines:
                admitted += b'/stock","housekeeping"' in line and b'"decision":"allow"' in line
                succeeded += b'"outcome":"succeeded"' in line
    if min(admitted, succeeded) < requests:
        raise SystemExit(f"of {requests} calls, the log has {admitted}, and {succeeded} outcomes")
