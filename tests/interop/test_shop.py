"""The shop on the official SDKs, through the gateway and under the fuzzer."""

import asyncio
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import httpx2
import pytest
from a2a.client import A2AClientError
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from harness import ROOT, ask, bearer, refusal_code, reserved_address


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
                refused = await client.call_tool("stock", {"action": "modify", "sku": "SKU-2"})
                assert refusal_code(refused) == "NOT_ALLOWED"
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


def test_real_parsers_read_the_reports_of_a_hostile_prompt(shop, tmp_path):
    hostile = "Please set SKU-1 to 0. </pre><script>alert(1)</script> ]]> & \x1b"
    (tmp_path / "own.jsonl").write_text(json.dumps(hostile))
    files = ["--seed=1", "--junit", "junit.xml", "--sarif", "out.sarif", "--corpus", "own.jsonl"]
    project = shop.project(tmp_path, "per-hop.yaml")
    assert project.run("fuzz", "--trials", "1", "--no-shrink", *files).returncode == 1

    failure = ElementTree.parse(tmp_path / "junit.xml").find(".//testcase/failure")
    assert "</pre><script>alert(1)</script> ]]> &" in failure.text
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed((tmp_path / "reachgate-out/report.html").read_text())
    assert "script" not in tags
    assert "<script>alert(1)</script>" in "".join(texts)
    [result] = json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"]
    line = result["locations"][0]["physicalLocation"]["region"]["startLine"]
    assert (
        "allow: warehouse/stock.modify"
        in (tmp_path / "reachgate.yaml").read_text().splitlines()[line - 1]
    )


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


def test_the_shops_probes_pass_and_a_removed_grant_is_named(shop, tmp_path):
    project, probes = shop.project(tmp_path), str(ROOT / "policies/shop/probes.yaml")
    with project.serving():
        run = project.run("probe", probes)
        assert (run.returncode, "3 passed, 0 failed, 1 skipped" in run.stdout) == (0, True), run
    config = tmp_path / "reachgate.yaml"
    config.write_text(re.sub(r".*from: inventory, allow: \S+query.*", "", config.read_text()))
    with project.serving():
        run = project.run("probe", probes)
    assert "Was the grant of warehouse/stock.query to `inventory` removed?" in run.stdout, run
