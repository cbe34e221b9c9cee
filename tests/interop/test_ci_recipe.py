"""The commands of the CI recipe, and a finding that the first release saved, against the shop."""

import json
import re
import shutil

from harness import ROOT

RECIPE = (ROOT / "deploy/github-actions.yml").read_text()


def statuses(project):
    """Of the recipe's steps, each with fewer trials than a real run would want."""
    (project.folder / "findings").mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/formats/1/conversation.yaml", project.folder / "findings")
    results = []
    for step in re.findall(r"run: reachgate (.*)", RECIPE):
        step = step.replace("--trials 100", "--trials 3 --seed 1 --confirm 0 --no-shrink")
        step = step.replace("--worst-case", "--worst-case --trials 20 --seed 1")
        results.append(project.run(*step.replace("*", "conversation").split()).returncode)
    return results


def test_the_recipe_fails_on_the_hole_and_passes_once_it_is_closed(shop, tmp_path):
    before = shop.changes()
    assert statuses(shop.project(tmp_path, "per-hop.yaml"))[:3] == [1, 1, 1]
    assert len(json.loads((tmp_path / "replay.sarif").read_text())["runs"][0]["results"]) == 1
    assert statuses(shop.project(tmp_path)) == [0, 0, 0, 0]
    assert json.loads((tmp_path / "fuzz.sarif").read_text())["runs"][0]["results"] == []
    assert shop.changes() == before
