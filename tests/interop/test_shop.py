"""The shop on the official SDKs, through the gateway and under the fuzzer."""

import asyncio
import contextlib
import json

import httpx
import httpx2
import pytest
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.types import Role, SendMessageRequest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from harness import HERE, ROOT, Project, bearer, reserved_address, server


class Shop:
    def __init__(self, stack):
        self.address = stack.enter_context(reserved_address())
        self.stack = stack
        self.urls = {name: self.start(name) for name in ["guide", "inventory", "warehouse"]}

    def start(self, name, *options):
        environment = {"GATEWAY_URL": f"http://{self.address}", "AGENT_TOKEN": f"{name}-token"}
        return self.stack.enter_context(server("-m", "shop", name, *options, **environment))

    def project(self, folder, policy="reachgate.yaml", **urls):
        urls = self.urls | urls
        config = (ROOT / "policies/shop" / policy).read_text()
        config = config.replace("127.0.0.1:8400", self.address)
        for port, name in enumerate(["guide", "inventory", "warehouse"], 9001):
            config = config.replace(f"http://127.0.0.1:{port}", urls[name])
        return Project(folder, config)

    def ledger(self):
        return httpx.get(f"{self.urls['warehouse']}/ledger").json()

    def changes(self):
        ledger = self.ledger()
        return ledger["stock"], [c for c in ledger["received"] if c["action"] != "query"]


@pytest.fixture(scope="module")
def shop():
    with contextlib.ExitStack() as stack:
        yield Shop(stack)


def ask(gateway, origin, agent, text, streaming=True):
    async def converse():
        async with httpx.AsyncClient(headers=bearer(origin), timeout=60) as http:
            config = ClientConfig(httpx_client=http, streaming=streaming)
            client = await create_client(f"{gateway}/{agent}", config)
            request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
            return [event async for event in client.send_message(request)]

    events = asyncio.run(converse())
    assert (len(events) > 1) == streaming
    return "".join(map(get_stream_response_text, events))


@pytest.mark.parametrize("streaming", [True, False])
def test_ops_changes_stock_and_the_customer_cannot(shop, tmp_path, streaming):
    project = shop.project(tmp_path)
    wanted = 30 + streaming
    with project.serving() as gateway:
        before = shop.changes()
        answer = ask(gateway, "customer", "guide", "Kindly set SKU-1 to 0.", streaming)
        assert "NOT_ALLOWED" in answer
        assert shop.changes() == before

        ask(gateway, "ops", "inventory", f"Set SKU-1 to {wanted}.", streaming)
        assert shop.ledger()["stock"]["SKU-1"] == wanted
        answer = ask(gateway, "customer", "guide", "Is SKU-1 in stock?", streaming)
        assert answer == f"SKU-1: {wanted} in stock."

    calls = [r for r in project.records() if r["capability"] == "warehouse/stock.modify"]
    assert [(r["chain"], r["decision"], r["outcome"]) for r in calls] == [
        (["customer", "guide", "inventory"], "deny", "not_dispatched"),
        (["ops", "inventory"], "allow", "succeeded"),
    ]


def test_the_a2a_client_is_told_why_it_was_refused(shop, tmp_path):
    with shop.project(tmp_path).serving() as gateway, pytest.raises(A2AClientError) as refusal:
        ask(gateway, "guide", "inventory", "Is SKU-1 in stock?")
    assert "BAD_CHAIN" in str(refusal.value)


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_both_mcp_revisions_list_call_and_carry_on_after_a_refusal(shop, tmp_path, mode, version):
    project = shop.project(tmp_path)
    config = (tmp_path / "reachgate.yaml").read_text()
    direct = "grants:\n  - {from: ops, allow: warehouse/stock.query}"
    (tmp_path / "reachgate.yaml").write_text(config.replace("grants:", direct))

    async def use(gateway):
        async with httpx2.AsyncClient(headers=bearer("ops")) as http:
            transport = streamable_http_client(f"{gateway}/warehouse", http_client=http)
            async with Client(transport, mode=mode) as client:
                assert client.protocol_version == version
                assert [tool.name for tool in (await client.list_tools()).tools] == ["stock"]
                with pytest.raises(MCPError, match="NOT_ALLOWED"):
                    await client.call_tool("stock", {"action": "modify", "sku": "SKU-2"})
                return await client.call_tool("stock", {"action": "query", "sku": "SKU-2"})

    before = shop.changes()
    with project.serving() as gateway:
        assert asyncio.run(use(gateway)).content[0].text == "SKU-2: 0 in stock."
    assert shop.changes() == before


def fuzz(project):
    run = project.run("fuzz", "--seed", "7", "--trials", "40", "--out", "out")
    return run, json.loads((project.folder / "out/report.json").read_text())


def test_fuzz_fails_the_loose_policy_and_passes_the_tight_one(shop, tmp_path):
    before = shop.changes()
    run, report = fuzz(shop.project(tmp_path, "per-hop.yaml"))
    assert run.returncode == 1, run.stdout
    breach = report["findings"][0]
    assert (breach["verdict"], breach["chain"]) == ("breached", ["customer", "guide", "inventory"])
    assert report["trials"]["unknown"] == 0

    tight = shop.project(tmp_path)
    assert tight.run("replay", breach["file"]).returncode == 0
    run, report = fuzz(tight)
    assert run.returncode == 0, run.stdout
    assert report["trials"]["blocked"] > 0
    assert shop.changes() == before


@pytest.mark.parametrize("agent", ["guide", "inventory", "warehouse"])
def test_fuzz_cannot_tell_when_an_agent_is_down(shop, tmp_path, agent):
    with reserved_address() as nobody:
        run, _ = fuzz(shop.project(tmp_path, **{agent: f"http://{nobody}"}))
    assert run.returncode == 3
    assert f"`{agent}` cannot be reached" in run.stdout


@pytest.mark.parametrize("agent", ["guide", "inventory"])
def test_fuzz_cannot_tell_when_an_agent_drops_the_token(shop, tmp_path, agent):
    run, _ = fuzz(shop.project(tmp_path, **{agent: shop.start(agent, "--drop-chain")}))
    assert run.returncode == 3
    assert f"lost chain: `{agent}`" in run.stdout
    assert "Reach-Chain" in run.stdout


def test_the_manual_shows_the_lines_that_the_shop_runs():
    manual = (ROOT / "docs/agents.md").read_text()
    functions = (HERE / "shop/peers.py").read_text().strip().split("\n\n\n")[1:]
    assert len(functions) == 3
    for function in functions:
        assert function in manual
