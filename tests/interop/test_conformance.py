"""The MCP conformance suite gives the same results through the gateway as direct."""

import json
import subprocess

import pytest

from harness import HERE, NODE, Project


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
        yield f"{url}/tools"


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
    ("package", "options", "passing_directly"),
    [
        ("conformance-stable", [], 40),
        ("conformance-next", ["--spec-version", "2025-06-18"], 56),
        ("conformance-next", ["--requirements", "2025-11-25"], 74),
        ("conformance-next", ["--requirements", "2026-07-28"], 158),
    ],
)
def test_the_same_results(everything, gateway, tmp_path, package, options, passing_directly):
    direct = results(package, options, everything, tmp_path / "direct")
    through = results(package, options, gateway, tmp_path / "through")
    for name, checks in [("direct", direct), ("through", through)]:
        statuses = [status for each in checks.values() for status in each]
        print(package, *options, name, {s: statuses.count(s) for s in sorted(set(statuses))})
    print("failing directly:", sorted({n.split(":")[0] for n in direct if "FAILURE" in direct[n]}))
    assert sum(each.count("SUCCESS") for each in direct.values()) >= passing_directly
    assert through == direct
