"""What a server sends reaches the right client.

Both clients are the same caller, and choose the same ids and progress tokens. The server makes
their calls overlap.
"""

import asyncio
import contextlib

import pytest
from mcp import types

from endpoint.clients import PATIENCE, in_both_eras, over_connect, over_http, text_of, until
from harness import Project

pytestmark = pytest.mark.anyio
NAMES = ["ann", "bob"]


@pytest.fixture
def gateway(tmp_path, notes):
    config = f"""
version: 1
listen: 127.0.0.1:0
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  left: &notes
    url: {notes.url}
    protocol: mcp
    allow_asks: [sampling, elicitation, roots]
    capabilities: {{all: {{method: '*'}}}}
  right: *notes
grants: [{{from: user, allow: [left/*, right/*]}}]
"""
    with Project(tmp_path, config).serving() as url:
        yield url


@pytest.fixture(params=[over_http, over_connect])
def two_clients(request, gateway):
    @contextlib.asynccontextmanager
    async def connect(mode, options=lambda _name: {}):
        one, other = (request.param(gateway, "user-token", mode, **options(it)) for it in NAMES)
        async with asyncio.timeout(PATIENCE), one as ann, other as bob:
            yield {"ann": ann, "bob": bob}

    return connect


def start(client, tool, label, reports):
    async def note(progress, _total, message):
        reports.append((progress, message))

    return asyncio.create_task(client.call_tool(tool, {"label": label}, progress_callback=note))


def answering_as(name):
    async def sample(*_):
        content = types.TextContent(text=name)
        return types.CreateMessageResult(role="assistant", content=content, model="none")

    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": name})

    async def list_roots(*_):
        return types.ListRootsResult(roots=[types.Root(uri="file:///work", name=name)])

    return {
        "sampling_callback": sample,
        "elicitation_callback": elicit,
        "list_roots_callback": list_roots,
    }


@in_both_eras
async def test_progress(two_clients, notes, mode):
    reports = {name: [] for name in NAMES}
    async with two_clients(mode) as clients:
        calls = [start(clients[name], "left__count", name, reports[name]) for name in NAMES]
        await until(lambda: sum(map(len, reports.values())) >= 4)
        notes.control(release=True)
        assert [text_of(await call) for call in calls] == NAMES
    assert reports == {name: [(1, name), (2, name)] for name in NAMES}


@in_both_eras
async def test_cancellation(two_clients, notes, mode):
    async with two_clients(mode) as clients:
        begun = []
        cancelled, kept = [start(clients[name], "left__wait", name, begun) for name in NAMES]
        also_kept = start(clients["ann"], "right__wait", "ann's other call", begun)
        await until(lambda: len(begun) == 3)
        cancelled.cancel()
        await until(lambda: notes.control()["cancelled"])
        assert notes.control(release=True)["cancelled"] == ["ann"]
        assert [text_of(await kept), text_of(await also_kept)] == ["bob", "ann's other call"]


@in_both_eras
async def test_a_servers_requests(two_clients, mode):
    async with two_clients(mode, answering_as) as clients:
        for kind in ["sampling", "elicitation", "roots"]:
            calls = [clients[name].call_tool("left__ask", {"kind": kind}) for name in NAMES]
            for name, answer in zip(NAMES, await asyncio.gather(*calls), strict=True):
                assert f'"{name}"' in text_of(answer), kind


async def test_two_servers_that_ask_one_client_with_the_same_id(gateway):
    async with over_http(gateway, "user-token", "legacy", **answering_as("ann")) as client:
        sampled, elicited = await asyncio.gather(
            client.call_tool("left__ask", {"kind": "sampling"}),
            client.call_tool("right__ask", {"kind": "elicitation"}),
        )
    assert '"text":"ann"' in text_of(sampled) and '"name":"ann"' in text_of(elicited)


async def test_changed_lists_in_a_session(two_clients, notes):
    heard = {name: [] for name in NAMES}

    def listening(name):
        async def hear(message):
            heard[name].append(message.method.split("/")[1])

        return {"message_handler": hear}

    async with two_clients("legacy", listening) as clients:
        await until(lambda: notes.open_streams() == 4)
        # Each hears of the resources last, after anything that went astray.
        for name, kind in [
            ("ann", "tools"),
            ("bob", "prompts"),
            *((n, "resources") for n in NAMES),
        ]:
            await clients[name].call_tool("right__announce", {"kind": kind})
        await until(lambda: all("resources" in each for each in heard.values()))
    assert heard == {"ann": ["tools", "resources"], "bob": ["prompts", "resources"]}


async def test_changed_lists_for_subscribers(two_clients):
    async with (
        two_clients("auto") as clients,
        clients["ann"].listen(tools_list_changed=True) as anns,
        clients["bob"].listen(prompts_list_changed=True) as bobs,
    ):
        for kind in ["tools", "prompts"]:
            await clients["ann"].call_tool("left__announce", {"kind": kind})
        heard = [type(await anext(events)).__name__ for events in [anns, bobs]]
    assert heard == ["ToolsListChanged", "PromptsListChanged"]
