import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from console.office import Office

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 760}},
    "phone": {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True},
}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    programs = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=next(filter(None, programs)))


@pytest.fixture
def screen():
    """A test chooses other screens with `on_phone` or `on_both_screens`."""
    return "desktop"


@pytest.fixture
def page(browser, screen):
    """Fails the test if the page throws, breaks its content policy or asks another address."""
    with browser.new_context(**SCREENS[screen]) as context:
        page, faults, origins = context.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        page.clock.install()
        yield page
        assert not faults and len(origins) == 1
        assert page.evaluate("window.ran") is None


@pytest.fixture
def office(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Office(stack, tmp_path)
