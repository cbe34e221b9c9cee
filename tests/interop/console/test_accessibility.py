"""Every page passes axe-core in light and dark, and fits a phone."""

import json

from playwright.sync_api import expect

from console.office import UNTRUSTED_IBAN, rollout
from console.pinned import pinned_tools
from console.steps import button, confirm, on_both_screens, sign_in
from harness import HERE, bearer

AXE = HERE / "node/node_modules/axe-core/axe.min.js"
VIOLATIONS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .flatMap(({id, nodes}) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""
PHONE_FAULTS = """() => {
  const scope = document.querySelector("dialog") ?? document.body;
  const all = (query) => [...scope.querySelectorAll(query)].filter((e) => e.checkVisibility());
  const box = (e) => (e.closest("label") ?? e).getBoundingClientRect();
  const isBroken = (name) => {
    const range = new Range();
    range.selectNodeContents(name);
    return new Set([...range.getClientRects()].map(({top}) => Math.round(top))).size > 1;
  };
  const controls = all("a, button, input, select, summary");
  return [
    ...controls.filter((e) => Math.min(box(e).width, box(e).height) < 44).map((e) => ["small", e]),
    ...controls.filter((e) => !e.closest(".runs") && (box(e).left < 0 || box(e).right > 390))
      .map((e) => ["off screen", e]),
    ...all(".name").filter(isBroken).map((e) => ["broken", e]),
    ...[document.documentElement, scope, ...all(".table")]
      .filter((e) => e.scrollWidth > Math.min(390, e.clientWidth)).map((e) => ["too wide", e]),
  ].map(([fault, e]) => `${fault}: ${e.outerHTML.slice(0, 120)}`);
}"""


def check(page, screen):
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(VIOLATIONS) == [], f"{page.url} in {scheme}"
    assert "`" not in page.locator("body").inner_text()
    if screen == "phone":
        assert page.evaluate(PHONE_FAULTS) == [], page.url


def fill_every_page(office):
    """Returns a task that has an allowed, a refused and a held call."""
    office.call("books", "invoice", headers=bearer("nobody"))
    office.work("transfer", "refund")
    payment = {"memo": "long " * 100, "payee": {"iban": UNTRUSTED_IBAN}}
    task = office.work("invoice", ("pay", payment), "balance", "balance", "erase")
    probe = {"name": "invoices", "as": "customer", "target": "books/invoice", "input": {}}
    project = office.projects[0]
    config = project.folder / "reachgate.yaml"
    address = office.gateways[0].removeprefix("http://")
    (project.folder / "probing.yaml").write_text(config.read_text().replace("127.0.0.1:0", address))
    (project.folder / "probes.yaml").write_text(json.dumps({"version": 1, "probes": [probe]}))
    ran = project.run("probe", "probes.yaml", "-c", "probing.yaml")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    office.api("block", {"agent": "books", "reason": "under repair"})
    return task


@on_both_screens
def test_every_page_and_dialog(office, page, screen):
    task = fill_every_page(office)
    page.add_init_script(path=AXE)
    sign_in(page, office.url, "nobody-token")
    expect(page.get_by_role("alert")).to_contain_text("no operator")
    check(page, screen)
    sign_in(page, office.url)
    for address, content, opener in [
        ("", "unknown caller", None),
        ("calls", "UNAUTHENTICATED", "books/erase"),
        (f"tasks/{task}", "Waiting for any operator", None),
        ("approvals", "Requested", "Approve"),
        ("writes", "transfer-once", None),
        ("probes", "invoices", None),
        ("tools", "No tool is pinned", None),
        ("nowhere", "no such page", None),
        ("blocks", "under repair", "Unblock"),
    ]:
        page.goto(f"{office.url}#/{address}")
        expect(page.get_by_role("main")).to_contain_text(content)
        for summary in page.locator("main summary:visible").all():
            summary.click()
        check(page, screen)
        if opener:
            button(page, opener).last.click()
            check(page, screen)
    confirm(page, "Unblock")
    expect(page.get_by_text("Nothing is blocked.")).to_be_visible()
    check(page, screen)


@on_both_screens
def test_the_rollouts_page(tmp_path, page, screen):
    page.add_init_script(path=AXE)
    with rollout(tmp_path) as url:
        sign_in(page, f"{url}#/rollouts")
        expect(page.get_by_role("main")).to_contain_text("1 of 2 calls differently")
        check(page, screen)


@on_both_screens
def test_the_tools_page(tmp_path, notes, page, screen):
    page.add_init_script(path=AXE)
    with pinned_tools(tmp_path, notes, "enforce") as (url, _, change):
        change("long " * 50 + "unbroken" * 50)
        sign_in(page, f"{url}#/tools")
        expect(page.get_by_role("insertion")).to_contain_text("unbroken")
        check(page, screen)
