"""A session at the single endpoint goes on whichever replica gets the next request."""

import asyncio
import contextlib
import itertools

import httpx2
import pytest
from mcp import types

from endpoint.clients import in_both_eras, over_http, text_of, tool_names, until
from harness import Project, refusal_code, start_redis

pytestmark = pytest.mark.anyio


class RoundRobin(httpx2.AsyncHTTPTransport):
    """A load balancer that never sends two messages in a row to the same replica."""

    def __init__(self, urls):
        super().__init__()
        self.ports = itertools.cycle(httpx2.URL(url).port for url in urls)

    async def handle_async_request(self, request):
        if request.method == "POST":
            request.url = request.url.copy_with(port=next(self.ports))
        return await super().handle_async_request(request)


@pytest.fixture
def replicas(tmp_path, notes):
    """Each replica's project, by its URL."""
    with contextlib.ExitStack() as stack:
        config = f"""
version: 1
listen: 127.0.0.1:0
state: {{redis: '{start_redis(stack, tmp_path)}', key: a-key-for-the-tests}}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  left: &notes
    url: {notes.url}
    protocol: mcp
    allow_asks: elicitation
    capabilities: {{read: {{}}, write: {{params: {{text: string}}}}, rest: {{method: '*'}}}}
  right: *notes
grants: [{{from: user, allow: [left/*, right/*]}}]
rules:
  - {{name: no-leaks, kind: not_after, calls: right/write, after: left/read, within: 1d, by: task}}
"""
        projects = {}
        for name in ["one", "other"]:
            (tmp_path / name).mkdir()
            project = Project(tmp_path / name, config)
            projects[stack.enter_context(project.serving())] = project
        yield projects


def balanced(replicas, mode, **options):
    return over_http(next(iter(replicas)), "user-token", mode, RoundRobin(replicas), **options)


@in_both_eras
async def test_a_rule_spans_the_replicas_and_the_servers(replicas, notes, mode):
    async with balanced(replicas, mode) as client:
        assert {"left__read", "right__write"} < set(await tool_names(client))
        for text in ["first", "second"]:
            text_of(await client.call_tool("right__write", {"text": text}))
        text_of(await client.call_tool("left__read"))
        for _ in replicas:
            refused = await client.call_tool("right__write", {"text": "too late"})
            assert refusal_code(refused) == "BUSINESS_CONFLICT"
    assert notes.written() == ["first", "second"]
    assert len(notes.received("initialize", "server/discover")) == 2
    one, other = (
        {it["task"] for it in project.records() if it["capability"] == "right/write"}
        for project in replicas.values()
    )
    assert one == other and len(one) == 1


async def test_a_new_session_is_a_new_task(replicas, notes):
    async with balanced(replicas, "legacy") as reader, balanced(replicas, "legacy") as writer:
        text_of(await reader.call_tool("left__read"))
        text_of(await writer.call_tool("right__write", {"text": "unrelated"}))
    assert notes.written() == ["unrelated"]


async def test_an_answer_finds_its_server_through_the_other_replica(replicas):
    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": "ann"})

    urls = list(replicas)
    # The server asks only once it has two calls.
    async with (
        balanced(urls, "legacy", elicitation_callback=elicit) as one,
        balanced(urls[::-1], "legacy", elicitation_callback=elicit) as other,
    ):
        calls = [client.call_tool("left__ask", {"kind": "elicitation"}) for client in [one, other]]
        assert all('"ann"' in text_of(answer) for answer in await asyncio.gather(*calls))


async def test_a_cancellation_finds_its_call_through_the_other_replica(replicas, notes):
    async with balanced(replicas, "legacy") as client:
        call = asyncio.create_task(client.call_tool("left__wait", {"label": "slow"}))
        await until(lambda: notes.received("tools/call"))
        call.cancel()
        await until(lambda: notes.control()["cancelled"])
    assert notes.control()["cancelled"] == ["slow"]
