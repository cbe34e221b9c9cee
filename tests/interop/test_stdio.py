"""An MCP server on the official SDK, run by the gateway over its standard streams."""

import asyncio
import contextlib
import json
import os
import re
import sys
import time

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from harness import HERE, Project, bearer, refusal_code, reserved_address

MODES = ["legacy", "auto"]


@pytest.fixture
def project(tmp_path):
    config = f"""
version: 1
listen: 127.0.0.1:0
limits: {{stdio_processes: 2}}
agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  ops: {{auth: {{token: ops-token}}, starts_tasks: true}}
  guide: {{auth: {{token: guide-token}}, starts_tasks: true}}
  tools:
    command: [{sys.executable}, -m, fixtures.everything, stdio]
    env: {{PYTHONPATH: {HERE}, OWN_KEY: own-key-value, RATIO: 1.50}}
    allow_asks: elicitation
    capabilities: {{echo: {{}}, rest: {{method: '*'}}}}
grants: [{{from: '*', allow: tools/rest}}, {{from: ops, allow: tools/echo}}]
"""
    return Project(tmp_path, config)


@contextlib.asynccontextmanager
async def connected(gateway, caller, mode, **options):
    async with httpx2.AsyncClient(headers=bearer(caller), timeout=60) as http:
        transport = streamable_http_client(f"{gateway}/tools", http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            yield client


async def process_of(client):
    return json.loads((await client.call_tool("process")).content[0].text)


def wait_until_gone(process_id):
    for _ in range(600):
        try:
            os.kill(process_id, 0)
        except ProcessLookupError:
            return
        time.sleep(0.05)
    pytest.fail(f"process {process_id} is still running")


@pytest.mark.parametrize("mode", MODES)
def test_each_caller_has_its_own_process_with_only_its_own_environment(project, mode):
    async def use(gateway):
        async with (
            connected(gateway, "customer", mode) as one,
            connected(gateway, "ops", mode) as other,
        ):
            assert refusal_code(await one.call_tool("echo", {"text": "a"})) == "NOT_ALLOWED"
            assert "echo" not in [tool.name for tool in (await one.list_tools()).tools]
            with pytest.raises(ExceptionGroup) as refusal:
                async with connected(gateway, "guide", mode):
                    pass
            assert refusal.group_contains(MCPError, match="all 2 of its processes")
            return await process_of(one), await process_of(other)

    with project.serving() as gateway:
        one, other = asyncio.run(use(gateway))
    assert one["id"] != other["id"]
    assert set(one["environment"]) - {"LC_CTYPE"} == {"PATH", "PYTHONPATH", "OWN_KEY", "RATIO"}
    assert one["environment"]["RATIO"] == "1.50"
    assert "`tools` says: my key is [secret]" in project.said
    wait_until_gone(one["id"])


@pytest.mark.parametrize("mode", MODES)
def test_a_crash_is_an_unknown_outcome_and_the_same_client_carries_on(project, mode):
    async def use(gateway):
        async with connected(gateway, "ops", mode) as client:
            before = await process_of(client)
            with pytest.raises(MCPError, match="NETWORK_ERROR"):
                await client.call_tool("crash")
            assert (await process_of(client))["id"] != before["id"]

    with project.serving() as gateway:
        asyncio.run(use(gateway))
    assert [r["outcome"] for r in project.records() if r["method"] == "crash"] == ["unknown"]


def test_its_process_ends_when_a_reload_gives_the_agent_a_url(project):
    async def use(gateway):
        async with connected(gateway, "ops", "auto") as client:
            return await process_of(client)

    file = project.folder / "reachgate.yaml"
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    with reserved_address() as nobody, project.serving() as gateway:
        process = asyncio.run(use(gateway))
        url = f"url: http://{nobody}\n    protocol: mcp"
        file.write_text(re.sub("command: .*\n.*", url, file.read_text()))
        for _ in range(600):
            answer = httpx2.post(f"{gateway}/tools", json=ping, headers=bearer("ops"))
            if "cannot be reached" in answer.text:
                break
            time.sleep(0.05)
        wait_until_gone(process["id"])


def test_clients_that_choose_the_same_ids_get_their_own_answers_and_progress(project):
    async def one_client(gateway, number):
        reports = []

        async def note(progress, *_):
            reports.append(progress)

        async with connected(gateway, "ops", "auto") as client:
            await client.call_tool("test_tool_with_progress", progress_callback=note)
            return reports, (await client.call_tool("echo", {"text": str(number)})).content[0].text

    async def use(gateway):
        return await asyncio.gather(*(one_client(gateway, number) for number in range(10)))

    with project.serving() as gateway:
        assert asyncio.run(use(gateway)) == [([0, 50, 100], str(number)) for number in range(10)]


def test_it_may_ask_only_what_its_entry_allows(project):
    async def accept(*_):
        return types.ElicitResult(action="accept", content={})

    async def sample(*_):
        pytest.fail("the caller was asked for its model")

    async def use(gateway):
        callbacks = {"elicitation_callback": accept, "sampling_callback": sample}
        async with connected(gateway, "ops", "legacy", **callbacks) as client:
            with pytest.raises(MCPError, match="allow_asks: sampling"):
                await client.call_tool("test_sampling", {"prompt": "a"})
            assert "accept" in (await client.call_tool("test_elicitation")).content[0].text
            return await process_of(client)

    with project.serving() as gateway:
        wait_until_gone(asyncio.run(use(gateway))["id"])
