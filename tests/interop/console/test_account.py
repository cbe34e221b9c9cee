"""The console says first what refused or held a call, and then what allowed each hop."""

import contextlib
import re

from playwright.sync_api import expect

from console.office import Office, line_of
from console.steps import button, confirm, on_both_screens, open_tab, refresh, rows, sign_in

FIRST_GRANT = "{from: customer, allow: accounts-clerk/work"


@on_both_screens
def test_what_stopped_a_call_comes_first_with_its_line_and_text(office, page):
    task = office.work("balance", "balance", ("tip", {"amount": 9}), "erase", "refund")
    sign_in(page, f"{office.url}#/tasks/{task}")
    grounds = page.locator(".detail .ground")
    for heading, written, text in [
        ("Refused by the rule balance-rate", "{name: balance-rate", "limit: 1"),
        ("Refused by the rule tip-budget", "{name: tip-budget", "limit: 5"),
        ("Refused by the onward of an earlier hop's grant", FIRST_GRANT, "onward:"),
        ("Held by the rule first-look", "{name: first-look", "kind: approval"),
    ]:
        expect(grounds.first).to_contain_text(f"{heading} {line_of(written)}")
        expect(grounds.first.locator("pre")).to_contain_text(text)
        has_second_rule = "first-look" in heading
        if has_second_rule:
            expect(grounds.nth(1)).to_contain_text("Also held by the rule second-look")
        expect(grounds.nth(2 if has_second_rule else 1)).to_contain_text(
            f"A grant allowed customer → accounts-clerk/work {line_of(FIRST_GRANT)}"
        )
        expect(page.get_by_role("main")).not_to_contain_text(re.compile("`|Earlier hops|Target"))
        button(page, "Next").click()


@on_both_screens
def test_a_record_in_calls_has_the_same_account_and_names_a_block(office, page):
    office.work("balance", "balance")
    office.api("block", {"agent": "books", "reason": "under repair"})
    office.work("invoice")
    sign_in(page, f"{office.url}#/calls?decision=deny")
    grounds = page.get_by_role("dialog").locator(".ground")
    button(page, "books/balance").click()
    expect(grounds.first).to_contain_text(f"rule balance-rate {line_of('{name: balance-rate')}")
    expect(grounds.nth(1)).to_contain_text("allow: accounts-clerk/work")
    button(page, "Close").click()
    button(page, "books/invoice").click()
    expect(grounds.first).to_contain_text(re.compile("Refused by a block.*oncall.*under repair"))


@on_both_screens
def test_a_task_is_whole_whichever_replicas_served_it(tmp_path, page):
    with contextlib.ExitStack() as stack:
        office = Office(stack, tmp_path, replicas=2)
        task = office.hold_payment(memo="long " * 400)
        sign_in(page, f"{office.url}#/calls")
        expect(rows(page)).to_have_count(1)
        one_replica = page.get_by_text("only the calls that one replica served")
        expect(one_replica).to_be_visible()
        open_tab(page, "Graph")
        expect(page.get_by_role("heading", name="Graph")).to_be_visible()
        expect(one_replica).to_be_visible()

        page.goto(f"{office.url}#/tasks/{task}")
        expect(page.get_by_text("Gathered from all 2 replicas.")).to_contain_text(
            "Calls that a stopped replica served are only in its own log."
        )
        expect(page.get_by_role("radio")).to_have_count(3)
        page.get_by_role("radio", name="books/pay").check()
        detail = page.locator(".detail")
        expect(detail.locator(".ground")).to_contain_text(
            ["Held by the rule known-accounts", "customer → accounts-clerk/work", "→ books/pay"]
        )
        expect(detail).to_contain_text("Long arguments are cut here")
        button(detail, "Approve").click()
        confirm(page, "Approve")
        expect(detail).to_contain_text("Approved by oncall")


def test_a_task_says_when_a_replica_did_not_answer(office, page):
    task = office.work("invoice")
    sign_in(page, f"{office.url}#/tasks/{task}")
    expect(page.get_by_role("radio")).to_have_count(2)
    answer = office.api(f"tasks/{task}?all") | {"replicas": 3, "answered": 2}
    page.route("**/api/tasks/*", lambda route: route.fulfill(json=answer))
    refresh(page)
    expect(page.get_by_text("Only 2 of 3 replicas answered")).to_be_visible()


def test_a_task_too_old_to_be_gathered_still_says_what_stopped_its_call(office, page):
    task = office.work("balance", "balance")
    nothing = {"calls": [], "replicas": 1, "answered": 1}
    page.route("**/api/tasks/*", lambda route: route.fulfill(json=nothing))
    sign_in(page, f"{office.url}#/tasks/{task}")
    expect(page.locator(".ground").first).to_contain_text(line_of("{name: balance-rate"))
    expect(page.locator(".ground").first).to_contain_text("limit: 1")
