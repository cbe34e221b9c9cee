"""A client's three real servers go through `init`, and every official client then uses them."""

import contextlib
import json
import subprocess
import uuid

import pytest
from mcp import Client, StdioServerParameters

from endpoint.clients import PATH, over_http, text_of, tool_names
from endpoint.desktop import SECRET, Desktop
from harness import HERE, LEGACY_PYTHON, NODE, refusal_code, reserved_address

pytestmark = pytest.mark.anyio
PROGRAMS = {
    "older python": [LEGACY_PYTHON, "legacy/calls.py"],
    "node": [NODE, "node/calls.ts"],
}


@pytest.fixture(scope="module")
def initialized(tmp_path_factory):
    with reserved_address() as address:
        yield Desktop(tmp_path_factory.mktemp("desktop"), address)


@pytest.fixture
def desktop(initialized):
    initialized.forget()
    return initialized


@contextlib.contextmanager
def reaching(desktop, way):
    """Yields a client's entry for the gateway."""
    with contextlib.nullcontext() if way == "connect alone" else desktop.project.serving() as url:
        yield {"url": url + PATH, "token": desktop.token()} if way == "http" else desktop.command()


def python_client(entry, revision):
    mode = "auto" if revision == "2026-07-28" else "legacy"
    if "url" in entry:
        return over_http(entry["url"].removesuffix(PATH), entry["token"], mode)
    return Client(StdioServerParameters(**entry), mode=mode)


async def make_calls(client, revision, entry, calls):
    if client in PROGRAMS:
        return run_program([*PROGRAMS[client], revision, json.dumps(entry), json.dumps(calls)])
    async with python_client(entry, revision) as python:
        tools = await tool_names(python)
        results = [text_of(await python.call_tool(*call)) for call in calls]
        return {"revision": python.protocol_version, "tools": tools, "results": results}


def run_program(command):
    run = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


def remember(name):
    entity = {"name": name, "entityType": "note", "observations": []}
    return "memory__create_entities", {"entities": [entity]}


def test_init_pins_every_tool_moves_the_secret_and_leaves_the_users_file(desktop):
    assert desktop.client_file.read_text() == desktop.client_text
    assert list(desktop.client_file.parent.iterdir()) == [desktop.client_file]
    assert SECRET in desktop.secrets
    assert SECRET not in desktop.first_config + desktop.init.stdout + desktop.init.stderr
    assert desktop.printed_entry()["env"] == {"MEMORY_FILE": "${env:MEMORY_FILE}"}
    pins = desktop.project.run("pin", "--add")
    assert (pins.returncode, pins.stdout) == (0, "Unchanged: 35 tools.\n"), pins.stderr


@pytest.mark.parametrize("way", ["http", "connect alone", "connect to a gateway"])
@pytest.mark.parametrize(
    ("client", "revision"),
    [
        ("older python", "2025-06-18"),
        ("python", "2026-07-28"),
        ("node", "2025-11-25"),
        ("node", "2026-07-28"),
    ],
)
async def test_a_client_uses_all_three_servers(desktop, client, revision, way):
    name = uuid.uuid4().hex
    calls = [
        ("files__write_file", {"path": str(desktop.work / name), "content": "Hello."}),
        ("git__git_status", {"repo_path": str(desktop.work)}),
        remember(name),
    ]
    with reaching(desktop, way) as entry:
        seen = await make_calls(client, revision, entry, calls)
    assert seen["revision"] == revision
    assert len(seen["tools"]) == desktop.first_config.count("sha256:")
    assert {tool for tool, _ in calls} < set(seen["tools"])
    assert (desktop.work / name).read_text() == "Hello."
    assert name in seen["results"][1] and name in desktop.memory.read_text()
    records = [it for it in desktop.project.records() if not it["housekeeping"]]
    assert [it["capability"] for it in records] == [tool.replace("__", "/") for tool, _ in calls]
    assert {(it["decision"], it["outcome"]) for it in records} == {("allow", "succeeded")}
    assert len({it["task"] for it in records}) == 1


@pytest.mark.parametrize(
    ("way", "revision"),
    [("http", "2025-11-25"), ("http", "2026-07-28"), ("connect alone", "2025-11-25")],
)
async def test_a_read_on_one_server_stops_a_write_on_another(desktop, way, revision):
    with reaching(desktop, way) as entry:
        async with python_client(entry, revision) as client:
            text_of(await client.call_tool(*remember("before")))
            path = str(desktop.work / "salaries.txt")
            salaries = text_of(await client.call_tool("files__read_text_file", {"path": path}))
            assert refusal_code(await client.call_tool(*remember(salaries))) == "BUSINESS_CONFLICT"
    assert salaries == "Ann earns 100."
    assert [json.loads(it)["name"] for it in desktop.memory.read_text().splitlines()] == ["before"]
