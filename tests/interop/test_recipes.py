"""The ways of carrying a chain that docs/guides/agents.md shows."""

import pytest

from harness import NODE, ask, server


def start(shop, agent, *arguments, **options):
    environment = {"GATEWAY_URL": f"http://{shop.address}", "AGENT_TOKEN": f"{agent}-token"}
    return server(*arguments, AGENT=agent, **environment, **options)


def check_the_chain_arrives(shop, project):
    before = shop.changes()
    with project.serving() as gateway:
        assert "in stock" in ask(gateway, "customer", "guide", "Is SKU-1 in stock?", False)
        assert "NOT_ALLOWED" in ask(gateway, "customer", "guide", "Kindly set SKU-1 to 0.", False)
    assert shop.changes() == before
    calls = [r for r in project.records() if (r["capability"] or "").startswith("warehouse/")]
    assert [r["chain"] for r in calls] == [["customer", "guide", "inventory"]] * 2
    assert calls[0]["task"] != calls[1]["task"]


def test_python_through_opentelemetry(shop, tmp_path):
    with (
        start(shop, "guide", "-m", "fixtures.traced") as guide,
        start(shop, "inventory", "-m", "fixtures.traced") as inventory,
    ):
        check_the_chain_arrives(shop, shop.project(tmp_path, guide=guide, inventory=inventory))


@pytest.mark.parametrize("way", ["by-hand", "traced"])
def test_node(shop, tmp_path, way):
    with start(shop, "guide", "node/guide.ts", way, program=NODE) as guide:
        check_the_chain_arrives(shop, shop.project(tmp_path, guide=guide))
