"""The Tools page shows how a pinned tool has changed, and how to accept that."""

from playwright.sync_api import expect

from console.pinned import pinned_tools
from console.steps import MARKUP, open_tab, refresh, sign_in
from endpoint.notes import REVIEWED


def test_a_change_is_shown_as_text_and_its_command_accepts_it(tmp_path, notes, page):
    with pinned_tools(tmp_path, notes, "enforce") as (url, project, change):
        sign_in(page, url)
        open_tab(page, "Tools")
        expect(page.get_by_role("main")).to_contain_text(
            "pins 6 tools, and the gateway has seen no"
        )

        change(f"{MARKUP} `code` \u202e")
        refresh(page)
        card = page.get_by_role("article")
        expect(card.get_by_role("heading")).to_have_text("notes/write withheld")
        expect(page.get_by_role("navigation")).to_contain_text("Tools 1")
        expect(card.get_by_role("deletion")).to_have_text(f'- "description": "{REVIEWED}",')
        expect(card.get_by_role("insertion")).to_contain_text(f"{MARKUP} `code` \\u{{202e}}")
        expect(card.locator("img, script, pre code")).to_have_count(0)

        program, *arguments = card.locator(".command").inner_text().split()
        assert program == "reachgate" and project.run(*arguments).returncode == 0
        expect(page.get_by_role("main")).to_contain_text("has seen no change")


def test_in_observe_mode_and_without_the_reviewed_text(tmp_path, notes, page):
    with pinned_tools(tmp_path, notes, "observe") as (url, _, change):
        (tmp_path / "reachgate.pins.json").unlink()
        change("Something else.")
        sign_in(page, f"{url}#/tools")
        card = page.get_by_role("article")
        expect(card.get_by_role("heading")).to_have_text("notes/write changed")
        expect(card).to_contain_text("clients still see it")
        expect(card).to_contain_text("lacks the text that was reviewed")
        expect(card.get_by_role("insertion").filter(has_text="Something else.")).to_have_count(1)
        expect(card.get_by_role("deletion")).to_have_count(0)
