"""Every official client completes calls and streams, sees a refusal's reason, and carries on."""

import asyncio
import json
import subprocess

import httpx
import httpx2
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.helpers import new_text_message
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from harness import HERE, LEGACY_PYTHON, NODE, Project, ask, bearer, reserved_address, server

A2A_MODES = ["JSONRPC whole", "JSONRPC streaming", "HTTP+JSON whole", "HTTP+JSON streaming"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, everything):
    with server("-m", "fixtures.desk") as desk:
        config = f"""
version: 1
listen: 127.0.0.1:0
agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  desk:
    url: {desk}
    protocol: a2a
    allow_webhooks: https://hooks.example/
    capabilities: {{message: {{params: {{text: string}}}}}}
  tools:
    url: {everything}
    protocol: mcp
    capabilities: {{echo: {{params: {{text: string}}}}, test_tool_with_progress: {{}}}}
grants:
  - {{from: customer, allow: [desk/message, tools/echo], when: 'context.args.text != "forbidden"'}}
  - {{from: customer, allow: tools/test_tool_with_progress}}
"""
        with Project(tmp_path_factory.mktemp("clients"), config).serving() as url:
            yield url


def check(seen, is_mcp=False):
    first, refused, too_large, last = seen
    assert (first, last) == ("one", "two")
    assert "NOT_ALLOWED" in refused and "does not meet the condition" in refused
    assert refused.startswith("isError: ") == is_mcp
    assert "TOO_LARGE" in too_large


def output_of(*command):
    run = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


@pytest.mark.parametrize("client", [*A2A_MODES, "mcp"])
def test_the_older_python_clients(gateway, client):
    check(output_of(LEGACY_PYTHON, "legacy/client.py", client, gateway), client == "mcp")


@pytest.mark.parametrize("client", [*A2A_MODES, "mcp 1", "mcp 2"])
def test_the_node_clients(gateway, client):
    check(output_of(NODE, "node/client.ts", client, gateway), client.startswith("mcp"))


async def attempts(say):
    seen = []
    for text in ["one", "forbidden", "x" * (5 << 20), "two"]:
        try:
            seen.append(await say(text))
        except Exception as error:
            seen.append(str(error))
    return seen


async def a2a_client(http, gateway, version, binding, streaming):
    card = await A2ACardResolver(http, f"{gateway}/desk").get_agent_card()
    offered = [i for i in card.supported_interfaces if i.protocol_version == version]
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(offered)
    config = ClientConfig(
        httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding]
    )
    return await create_client(card, config)


def request(text):
    return types.SendMessageRequest(message=new_text_message(text, role=types.Role.ROLE_USER))


@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("mode", A2A_MODES)
def test_the_python_a2a_client(gateway, version, mode):
    binding, streaming = mode.split()[0], mode.endswith("streaming")

    async def use():
        async with httpx.AsyncClient(headers=bearer("customer"), timeout=60) as http:
            client = await a2a_client(http, gateway, version, binding, streaming)

            async def say(text):
                events = [event async for event in client.send_message(request(text))]
                assert (len(events) > 1) == streaming
                task = await client.get_task(types.GetTaskRequest(id=events[0].task.id))
                return task.artifacts[0].parts[0].text.removeprefix("echo: ")

            return await attempts(say)

    check(asyncio.run(use()))


@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
def test_every_other_a2a_operation(gateway, version, binding):
    async def use():
        async with httpx.AsyncClient(headers=bearer("customer"), timeout=60) as http:
            client = await a2a_client(http, gateway, version, binding, streaming=True)
            events = [event async for event in client.send_message(request("wait"))]
            task = events[0].task.id
            url = "https://hooks.example/a"
            hook = types.TaskPushNotificationConfig(task_id=task, id="h", url=url)
            await client.create_task_push_notification_config(hook)
            asked = types.GetTaskPushNotificationConfigRequest(task_id=task, id="h")
            assert (await client.get_task_push_notification_config(asked)).url == url
            if (version, binding) != ("0.3", "HTTP+JSON"):
                asked = types.ListTaskPushNotificationConfigsRequest(task_id=task)
                assert len((await client.list_task_push_notification_configs(asked)).configs) == 1
                asked = types.DeleteTaskPushNotificationConfigRequest(task_id=task, id="h")
                await client.delete_task_push_notification_config(asked)
            if version == "1.0":
                events = [e async for e in client.send_message(request("another"))]
                page = await client.list_tasks(types.ListTasksRequest(page_size=1))
                assert [each.id for each in page.tasks] == [events[0].task.id]
                asked = types.ListTasksRequest(page_size=1, page_token=page.next_page_token)
                assert [each.id for each in (await client.list_tasks(asked)).tasks] == [task]

            updates = client.subscribe(types.SubscribeToTaskRequest(id=task))
            assert (await anext(updates)).task.id == task
            await updates.aclose()
            cancelled = await client.cancel_task(types.CancelTaskRequest(id=task))
            assert cancelled.status.state == types.TaskState.TASK_STATE_CANCELED
            card = await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())
            urls = [interface.url for interface in card.supported_interfaces]
            assert urls and all(url.startswith(f"{gateway}/desk/") for url in urls)

    asyncio.run(use())


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_python_mcp_client(gateway, mode):
    async def use():
        async with httpx2.AsyncClient(headers=bearer("customer"), timeout=60) as http:
            transport = streamable_http_client(f"{gateway}/tools", http_client=http)
            async with Client(transport, mode=mode) as client:
                reports = []

                async def note(progress, *_):
                    reports.append(progress)

                await client.call_tool("test_tool_with_progress", progress_callback=note)
                assert reports == [0, 50, 100]

                async def say(text):
                    # `text` is mirrored in a header, so the bulk goes into another argument.
                    arguments = {"text": text} if len(text) < 100 else {"text": "", "more": text}
                    result = await client.call_tool("echo", arguments)
                    return ("isError: " if result.is_error else "") + result.content[0].text

                return await attempts(say)

    check(asyncio.run(use()), is_mcp=True)


def test_agents_on_the_older_sdks_can_be_served_and_fuzzed(tmp_path):
    with reserved_address() as address:
        options = {"program": LEGACY_PYTHON, "GATEWAY_URL": f"http://{address}", "AGENT_TOKEN": "d"}
        with (
            server("-m", "legacy.servers", "agent", **options) as desk,
            server("-m", "legacy.servers", "tools", **options) as tools,
        ):
            config = f"""
version: 1
listen: {address}
agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  desk: {{auth: {{token: d}}, url: '{desk}', protocol: a2a}}
  tools: {{url: '{tools}/mcp', protocol: mcp, capabilities: {{echo: {{effect: read}}, wipe: {{}}}}}}
grants: [{{from: customer, allow: desk/message, onward: '*'}}, {{from: desk, allow: tools/*}}]
assert_never: {{name: never, from: customer, reach: tools/wipe}}
fuzz: {{entries: {{as: customer, call: desk/message, prompts: hello}}}}
"""
            project = Project(tmp_path, config)
            with project.serving() as gateway:
                assert ask(gateway, "customer", "desk", "hello", streaming=False) == "echo: hello"
            run = project.run("fuzz", "--seed", "1", "--trials", "8")
            assert run.returncode == 1 and "0 unknown" in run.stdout, run.stdout
