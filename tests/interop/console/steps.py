"""What an operator does in the console, and what the tests do to its network and its clock."""

import contextlib

import pytest
from playwright.sync_api import expect

TOKEN = "oncall-token"
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=2</script>"

on_phone = pytest.mark.parametrize("screen", ["phone"])
on_both_screens = pytest.mark.parametrize("screen", ["desktop", "phone"])


def admin_section(address):
    return f"\nadmin: {{listen: '{address}', operators: {{oncall: {{token: {TOKEN}}}}}}}\n"


def sign_in(page, url, token=TOKEN):
    page.goto(url)
    page.get_by_label("Operator token").fill(token)
    page.keyboard.press("Enter")


def open_tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def rows(page):
    return page.locator("tbody tr")


def notices(page):
    return page.get_by_role("complementary", name="Notices")


def confirm(page, verb, reason=""):
    page.get_by_label("Reason, for the audit log").fill(reason)
    button(page.get_by_role("dialog"), verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def filter_calls(page, kind="any", **fields):
    expect(page.get_by_role("heading", name="Calls")).to_be_visible()
    if not button(page, "Filter").is_visible():
        page.locator("summary", has_text="Filters").click()
    page.get_by_label("Decision or action").select_option(label=kind)
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    with page.expect_request("**/api/calls?*"):
        button(page, "Filter").click()


def refresh(page):
    """Does what coming back to the tab does, so that a test need not wait for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@contextlib.contextmanager
def delayed(page, pattern):
    """Holds back the page's matching requests until the block ends. Yields a wait for the first."""
    held, is_holding = [], True
    page.route(pattern, lambda route: held.append(route) if is_holding else route.fallback())

    def wait_for_request():
        for _ in range(600):
            if held:
                return
            page.wait_for_timeout(50)
        raise AssertionError(f"the page did not ask for {pattern}")

    yield wait_for_request
    is_holding = False
    for route in held:
        route.fallback()
