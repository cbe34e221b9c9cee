"""A live page keeps the operator's place, and says when it is out of date."""

from playwright.sync_api import expect

from console.steps import (
    button,
    delayed,
    notices,
    on_both_screens,
    on_phone,
    refresh,
    rows,
    sign_in,
)


def read_invoices(office, number):
    for _ in range(number):
        office.call("books", "invoice")


@on_both_screens
def test_a_slow_gateway_is_reported_and_polling_goes_on(office, page):
    sign_in(page, f"{office.url}#/approvals")
    expect(page.get_by_text("No call is waiting")).to_be_visible()
    with delayed(page, "**/api/approvals") as wait_for_request:
        refresh(page)
        wait_for_request()
        page.clock.fast_forward(8_000)
        expect(notices(page)).to_contain_text("This page is out of date.")
    expect(notices(page)).to_be_empty()
    office.hold_payment()
    page.clock.fast_forward(5_000)
    expect(page.get_by_role("article")).to_be_visible()


def test_a_request_without_an_answer_times_out(office, page):
    sign_in(page, f"{office.url}#/approvals")
    expect(page.get_by_text("No call is waiting")).to_be_visible()
    with delayed(page, "**/api/approvals") as wait_for_request:
        refresh(page)
        wait_for_request()
        page.clock.fast_forward(16_000)
        expect(notices(page)).to_contain_text("did not answer within 15 seconds. This page is out")
    expect(notices(page)).to_be_empty()


def test_a_refresh_keeps_the_focus_the_selection_and_sideways_scrolling(office, page):
    page.set_viewport_size({"width": 800, "height": 760})
    office.work(("invoice", {"number": 7}))
    sign_in(page, f"{office.url}#/calls")
    table, opener = page.locator(".table"), button(page, "accounts-clerk/work")
    opener.click()
    button(page, "Close").click()
    page.mouse.move(0, 0)
    opener.select_text()
    scrolled = table.evaluate("table => { table.scrollLeft = 40; return table.scrollLeft }")
    assert scrolled > 0

    read_invoices(office, 1)
    refresh(page)
    expect(rows(page)).to_have_count(3)
    expect(opener).to_be_focused()
    assert table.evaluate("table => table.scrollLeft") == scrolled
    assert page.evaluate("String(getSelection())") == "accounts-clerk/work"


def test_rows_do_not_move_under_the_pointer(office, page):
    office.hold_payment()
    office.work("refund")
    sign_in(page, f"{office.url}#/approvals")
    cards = page.get_by_role("article")
    expect(cards).to_have_count(2)
    button(cards.first, "Approve").hover()
    office.api(f"approvals/{office.api('approvals')['approvals'][0]['id']}/deny", {})
    refresh(page)
    expect(notices(page)).to_contain_text("This list has changed.")
    expect(cards).to_have_count(2)
    page.mouse.move(0, 0)
    refresh(page)
    expect(cards).to_have_count(1)
    expect(notices(page)).to_be_empty()


@on_phone
def test_rows_do_not_move_under_a_finger(office, page):
    read_invoices(office, 1)
    sign_in(page, f"{office.url}#/calls")
    expect(rows(page)).to_have_count(1)
    read_invoices(office, 1)
    refresh(page)
    expect(notices(page)).to_contain_text("This list has changed.")
    expect(rows(page)).to_have_count(1)
    button(page, "Update").tap()
    expect(rows(page)).to_have_count(2)


@on_both_screens
def test_going_back_finds_the_same_rows_in_the_same_place(office, page):
    read_invoices(office, 110)
    sign_in(page, f"{office.url}#/calls")
    button(page, "Older calls").click()
    expect(rows(page)).to_have_count(110)
    link = rows(page).nth(104).get_by_role("link")
    link.scroll_into_view_if_needed()
    task, place = link.inner_text(), link.bounding_box()
    link.click()
    expect(page.get_by_role("heading", name=task)).to_be_visible()
    # On a phone, the page scrolls past its heading to the linked call.
    expect(page.locator(".detail")).to_be_in_viewport()
    read_invoices(office, 3)
    page.go_back()
    expect(link).to_have_text(task)
    expect(link).to_be_focused()
    assert link.bounding_box() == place


@on_both_screens
def test_the_step_of_a_task_is_in_the_address(office, page):
    task = office.work("invoice", "balance")
    sign_in(page, f"{office.url}#/tasks/{task}")
    page.get_by_role("radio", name="books/invoice").check()
    button(page, "Next").click()
    assert page.url.endswith(f"?call={office.api(f'tasks/{task}')['calls'][2]['call']}")
    page.reload()
    expect(page.locator(".detail").get_by_role("heading")).to_have_text("books/balance")
