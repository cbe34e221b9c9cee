"""The manual quotes code that runs, and names tests and pages that exist."""

import re

import pytest

from harness import HERE, ROOT


@pytest.mark.parametrize(
    ("file", "gap", "starts", "count"),
    [
        ("shop/peers.py", "\n\n\n", ("def ", "async def "), 3),
        ("fixtures/traced.py", "\n\n\n", "def ", 1),
        ("frameworks/langgraph_app.py", "\n\n\n", ("@dataclass", "async def tools_", "@app"), 3),
        ("node/peers.ts", "\n\n", "export function ", 4),
    ],
)
def test_the_manual_shows_the_lines_that_run(file, gap, starts, count):
    blocks = (HERE / file).read_text().strip().split(gap)
    functions = [block for block in blocks if block.startswith(starts)]
    assert len(functions) == count
    for function in functions:
        assert function in (ROOT / "docs/guides/agents.md").read_text()


def test_each_promise_names_a_test_that_exists():
    sources = [
        *ROOT.glob("*/src/**/*.rs"),
        *ROOT.glob("tests/e2e/**/*.rs"),
        *HERE.glob("*.py"),
        *HERE.glob("console/*.py"),
        *ROOT.glob("python/tests/*.py"),
    ]
    defined = set(re.findall(r"(?:fn|def) (\w+)\(", "".join(s.read_text() for s in sources)))
    promises = (ROOT / "SECURITY.md").read_text().split("## Promises")[1].split("\n## ")[0]
    named = set(re.findall(r"`(\w+_\w+_\w+)`", promises))
    assert named and named <= defined, named - defined


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("*/*.md"), *ROOT.glob("docs/*/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {anchor}"
