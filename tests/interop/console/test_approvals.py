"""An approval is safe to give, also from a phone and through a slow gateway."""

import json
import re

from playwright.sync_api import expect

from console.office import UNTRUSTED_IBAN
from console.steps import (
    button,
    confirm,
    delayed,
    filter_calls,
    notices,
    on_both_screens,
    on_phone,
    rows,
    sign_in,
)


def send_approval(office, page):
    sign_in(page, f"{office.url}#/approvals")
    button(page, "Approve").click()
    dialog = page.get_by_role("dialog")
    button(dialog, "Approve").click()
    return dialog


@on_both_screens
def test_the_link_in_a_notification_opens_the_held_call_with_its_buttons(office, page):
    office.work("balance", "balance", ("pay", {"payee": {"iban": UNTRUSTED_IBAN}}), "invoice")
    sign_in(page, office.notifications.get(timeout=60)["link"])
    detail = page.locator(".detail")
    expect(detail.get_by_role("heading")).to_have_text("books/pay")
    for verb in ["Approve", "Deny"]:
        expect(button(detail, verb)).to_be_in_viewport()
    button(detail, "Deny").click()
    confirm(page, "Deny")
    expect(notices(page)).to_contain_text("books/pay: Denied by oncall.")
    expect(detail).to_contain_text("Denied by oncall.")
    expect(detail.get_by_role("button")).to_have_count(0)


@on_both_screens
def test_long_arguments_do_not_push_the_deciding_facts_out_of_sight(office, page):
    memo = "Please pay soon.\n" * 200
    payee = {"about": memo, "iban": UNTRUSTED_IBAN}
    office.work("invoice", ("pay", {"memo": memo, "amount": 70, "payee": payee}))
    sign_in(page, f"{office.url}#/approvals")
    button(page, "Approve").click()
    dialog = page.get_by_role("dialog", name="Approve books/pay?")
    expect(dialog.locator(".argument").first).to_contain_text("untrusted")
    for fact in [
        "Approve books/pay?",
        "customer → accounts-clerk",
        f'payee.iban = "{UNTRUSTED_IBAN}"',
        "first seen in note of the reply of books/invoice",
        "amount = 70",
    ]:
        expect(dialog.get_by_text(fact).first).to_be_in_viewport(ratio=1)
    dialog.get_by_text("Show all 3,400 characters").first.click()
    expect(dialog.locator("details[open] pre")).to_have_text(json.dumps(memo))


@on_phone
def test_a_long_item_of_a_list_does_not_hide_the_next(office, page):
    office.work(("refund", {"lines": [{"memo": "long " * 100}, {"iban": UNTRUSTED_IBAN}]}))
    sign_in(page, f"{office.url}#/approvals")
    button(page, "Approve").click()
    line = page.get_by_role("dialog").get_by_text(f'lines[1] = {{"iban":"{UNTRUSTED_IBAN}"}}')
    expect(line).to_be_in_viewport(ratio=1)


def test_invisible_characters_are_escaped_except_where_a_script_needs_them(office, page):
    persian = "\u0645\u06cc\u200c\u0631\u0648\u0645"
    office.work(("refund", {"joined": "a\u200db", "filled": "a\u3164b", "word": persian}))
    sign_in(page, f"{office.url}#/approvals")
    shown = page.locator(".argument")
    expect(shown).to_have_count(3)
    assert set(shown.all_text_contents()) == {
        r'joined = "a\u{200d}b"',
        r'filled = "a\u{3164}b"',
        f'word = "{persian}"',
    }


def test_the_dialog_names_every_rule_that_holds_the_call(office, page):
    office.work("refund")
    sign_in(page, f"{office.url}#/approvals")
    button(page, "Approve").click()
    expect(page.get_by_role("dialog").locator(".ground")).to_contain_text(
        ["Held by the rule first-look", "Also held by the rule second-look"]
    )


def test_a_task_that_shares_a_request_shows_its_own_sources(office, page):
    first = office.hold_payment()
    second = office.work(("pay", {"payee": {"iban": UNTRUSTED_IBAN}}))
    sign_in(page, f"{office.url}#/tasks/{second}")
    page.get_by_role("radio", name="books/pay").check()
    button(page.locator(".detail"), "Approve").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(f"The same call is held in the tasks {first}, {second}.")
    expect(dialog.locator(".untrusted .source")).to_contain_text("payee.iban")
    expect(dialog.locator(".untrusted .source")).not_to_contain_text("books/invoice")


@on_both_screens
def test_an_approval_that_has_been_sent_cannot_seem_to_be_cancelled(office, page):
    office.hold_payment()
    with delayed(page, "**/approve"):
        dialog = send_approval(office, page)
        expect(dialog.get_by_role("status")).to_contain_text("can no longer be cancelled")
        expect(button(dialog, "Cancel")).to_have_count(0)
        button(dialog, "Close").click()
        expect(notices(page)).to_contain_text("Approve books/pay: This has been sent")
    expect(notices(page)).to_contain_text("books/pay: Approved by oncall.")
    expect(notices(page)).not_to_contain_text("has been sent")


def test_a_failure_is_reported_after_the_dialog_has_been_closed(office, page):
    office.hold_payment()
    with delayed(page, "**/approve"):
        send_approval(office, page).press("Escape")
        office.api(f"approvals/{office.api('approvals')['approvals'][0]['id']}/deny", {}, "lead")
    expect(notices(page)).to_contain_text(re.compile("Approve books/pay: .* denied already"))


def test_an_action_without_an_answer_is_said_to_be_in_doubt(office, page):
    office.hold_payment()
    with delayed(page, "**/approve") as wait_for_request:
        dialog = send_approval(office, page)
        wait_for_request()
        page.clock.fast_forward(31_000)
        expect(dialog.get_by_role("alert")).to_contain_text("may or may not have taken effect")


@on_both_screens
def test_the_first_of_two_approvers_is_told_who_is_still_awaited(office, page):
    office.work("refund")
    send_approval(office, page)
    awaited = "Approved by oncall. Still waiting for lead (rule second-look)."
    expect(notices(page)).to_contain_text(awaited)
    expect(page.get_by_role("article")).to_contain_text(awaited)
    expect(page.get_by_role("article").get_by_role("button")).to_have_text(["Deny"])

    button(page, "Sign out").click()
    sign_in(page, page.url, "intern-token")
    expect(page.get_by_role("article")).to_contain_text("You are not one of its approvers.")
    expect(page.get_by_role("article").get_by_role("button")).to_have_count(0)


@on_both_screens
def test_calls_names_what_was_approved_and_leads_to_its_retry(office, page):
    office.hold_payment()
    office.work("refund")
    ids = {held["capability"]: held["id"] for held in office.api("approvals")["approvals"]}
    office.api(f"approvals/{ids['books/pay']}/approve", {})
    office.api(f"approvals/{ids['books/refund']}/deny", {})
    office.hold_payment()
    office.api("block", {"agent": "books"})

    sign_in(page, f"{office.url}#/calls")
    filter_calls(page, "allowed")
    expect(rows(page).locator(".badge")).to_have_text(["allowed"] * 6)
    filter_calls(page, "blocks")
    expect(rows(page)).to_have_text([re.compile('block.*agent="books"')])
    filter_calls(page, "denials")
    expect(rows(page)).to_have_text([re.compile("deny customer → accounts-clerk → books/refund")])
    filter_calls(page, "approvals")
    expect(rows(page)).to_have_text([re.compile("approve customer → accounts-clerk → books/pay")])
    page.get_by_role("link", name="Find the retry").click()
    expect(rows(page).locator(".badge")).to_have_text(["allowed", "action", "held"])
    rows(page).last.get_by_role("link").click()
    expect(page.locator(".detail")).to_contain_text("no longer waits for an answer")
