"""Blocks, the graph, filters and the sign-in form say what is so, in the manual's words."""

import re

from playwright.sync_api import expect

from console.steps import (
    TOKEN,
    button,
    confirm,
    filter_calls,
    notices,
    on_both_screens,
    rows,
    sign_in,
)
from harness import bearer


@on_both_screens
def test_blocking_twice_keeps_the_first_reason(office, page):
    office.api("block", {"agent": "books", "reason": "token leaked"}, "lead")
    sign_in(page, f"{office.url}#/blocks")
    page.get_by_label("Name").fill("books")
    button(page, "Block").click()
    confirm(page, "Block", "just in case")
    expect(notices(page)).to_contain_text(re.compile("lead already blocked .*token leaked"))
    expect(rows(page)).to_have_text([re.compile("lead.*token leaked")])


@on_both_screens
def test_the_graph_links_its_counts_and_shows_blocks_and_wrong_credentials(office, page, screen):
    office.work("balance", "balance")
    office.call("books", "invoice", headers=bearer("nobody"))
    office.api("block", {"agent": "accounts-clerk"})
    sign_in(page, office.url)
    graph = page.locator(".graph" if screen == "desktop" else ".table")
    expect(graph.locator(".mark, .badge").get_by_text("blocked").first).to_be_visible()
    for count, listed in [
        ("1 refused from accounts-clerk to books", "balance-rate"),
        ("1 refused from unknown caller to books", "UNAUTHENTICATED"),
    ]:
        graph.get_by_role("link", name=count).click()
        expect(rows(page)).to_have_text([re.compile(listed)])
        page.go_back()


@on_both_screens
def test_since_and_until_take_a_time_as_the_table_shows_it(office, page):
    office.call("books", "invoice")
    page.clock.set_fixed_time(office.api("calls")["calls"][0]["time"])
    sign_in(page, f"{office.url}#/calls")
    shown = rows(page).locator("time").inner_text()
    assert re.fullmatch(r"\d\d:\d\d:\d\d", shown)
    filter_calls(page, Until=f"{shown} UTC")
    expect(page.get_by_text("No call matches these filters.")).to_be_visible()
    filter_calls(page, Until="", Since=shown)
    expect(rows(page)).to_have_count(1)
    filter_calls(page, Since="noon")
    expect(page.get_by_role("alert").locator("code").first).to_have_text("since")
    expect(page.get_by_role("alert")).not_to_contain_text("`")


@on_both_screens
def test_a_token_with_a_curly_quote_is_not_blamed_on_the_gateway(office, page):
    sign_in(page, office.url, f"\u201c{TOKEN}\u201d")
    expect(page.get_by_role("alert")).to_contain_text("A token cannot contain \u201c.")
