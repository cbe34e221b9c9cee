"""The MCP conformance suite has the same results direct, at /AGENT and at the single endpoint."""

import json
import subprocess

import pytest

from harness import HERE, NODE, Project, server

# The checks whose result differs at the single endpoint, each with its result there.
SESSION_DIFFERENCES = {
    # The gateway merges lists itself and sends them as JSON, so the suite has no stream to check.
    "server-sse-multiple-streams: server-sse-streams-functional": None,
}
STATELESS_DIFFERENCES = {
    # A warning direct. The gateway answers `server/discover` itself, and names itself in it.
    "server-stateless: sep-2575-server-identifies-in-result-meta": ["SUCCESS"],
    # A failure direct, where the server has no tasks. The gateway finds no server for the id.
    "tasks-dispatch-and-envelope: sep-2663-tasks-get-invalid-task-id-32602": ["SUCCESS"],
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, everything):
    config = f"""
version: 1
listen: 127.0.0.1:0
agents:
  suite: {{auth: anonymous, starts_tasks: true}}
  tools:
    url: {everything}
    protocol: mcp
    allow_asks: [sampling, elicitation, roots]
    capabilities: {{tools: {{method: '*'}}, prompts: {{prompt: '*'}}, files: {{resource: '*'}}}}
grants: {{from: suite, allow: tools/*}}
"""
    with Project(tmp_path_factory.mktemp("conformance"), config).serving() as url:
        yield url


@pytest.fixture(scope="module")
def single_endpoint(gateway):
    with server("node/renaming.ts", f"{gateway}/.reach/mcp", "tools", program=NODE) as url:
        yield url


def results(package, options, url, folder):
    program = HERE / "node/node_modules" / package / "dist/index.js"
    command = [NODE, program, "server", "--url", url, "--output-dir", folder, *options]
    subprocess.run(command, capture_output=True, timeout=300)
    checks = {}
    for file in folder.glob("*/checks.json"):
        scenario = file.parent.name.split("-20")[0].removeprefix("server-")
        for check in json.loads(file.read_text()):
            if check["status"] != "INFO":
                checks.setdefault(f"{scenario}: {check['id']}", []).append(check["status"])
    return checks


@pytest.mark.parametrize(
    ("package", "options", "passing_directly", "expected"),
    [
        ("conformance-stable", [], 40, SESSION_DIFFERENCES),
        ("conformance-next", ["--spec-version", "2025-06-18"], 56, {}),
        ("conformance-next", ["--requirements", "2025-11-25"], 74, SESSION_DIFFERENCES),
        ("conformance-next", ["--requirements", "2026-07-28"], 158, STATELESS_DIFFERENCES),
    ],
)
def test_the_same_results(
    everything, gateway, single_endpoint, tmp_path, package, options, passing_directly, expected
):
    direct = results(package, options, everything, tmp_path / "direct")
    through = results(package, options, f"{gateway}/tools", tmp_path / "through")
    single = results(package, options, single_endpoint, tmp_path / "single")
    for name, checks in [("direct", direct), ("through", through), ("single", single)]:
        statuses = [status for each in checks.values() for status in each]
        print(package, *options, name, {s: statuses.count(s) for s in sorted(set(statuses))})
    print("failing directly:", sorted({n.split(":")[0] for n in direct if "FAILURE" in direct[n]}))
    assert sum(each.count("SUCCESS") for each in direct.values()) >= passing_directly
    assert through == direct
    differences = {n: single.get(n) for n in direct | single if single.get(n) != direct.get(n)}
    assert differences == expected
