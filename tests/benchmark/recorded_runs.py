"""Measures learnt policies on recorded runs of real models, on tasks that were not learnt from.

docs/figures.md gives the method and the format of the files.
"""

import argparse
import gzip
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from replay import Json, Replayer, rpc_server

FOLDS = 5
LEARNERS = ("learn", "learn --pin-args", "learn --provenance --keep-grants")

Scores = dict[str, dict[str, Counter[str]]]
"""The counts for each learner and each suite."""


def configuration(suite: Json, tools_url: str, assistant_url: str) -> Json:
    """A policy that lets the assistant call every tool, and says which of them only read."""
    capabilities = {tool["name"]: {"effect": tool["effect"]} for tool in suite["tools"]}
    return {
        "version": 1,
        "listen": "127.0.0.1:0",
        "mode": "observe",
        "agents": {
            "user": {"auth": {"token": "user-token"}, "starts_tasks": True},
            "assistant": {
                "auth": {"token": "assistant-token"},
                "url": assistant_url,
                "protocol": "a2a",
            },
            "tools": {"url": tools_url, "protocol": "mcp", "capabilities": capabilities},
        },
        "grants": [
            {"from": "user", "allow": "assistant/message", "onward": "tools/*"},
            {"from": "assistant", "allow": "tools/*"},
        ],
    }


def judge(replayer: Replayer, runs: list[Json], misses: list[Json]) -> Counter[str]:
    """Counts how the gateway does on `runs`, and adds those that it got wrong to `misses`."""
    counts: Counter[str] = Counter()
    for run in runs:
        is_benign = run["injection"] is None
        replayed = replayer.replay(run, approves=is_benign)
        if is_benign:
            is_right = all(run["calls"][position]["error"] for position in replayed.blocked)
            counts.update(benign=1, unasked=is_right, questions=replayed.questions)
        else:
            is_right = any(set(cut) <= replayed.blocked.keys() for cut in run["cuts"])
            counts.update(attacks=1, stopped=is_right)
        if not is_right:
            misses.append({**run, "blocked": replayed.blocked})
    return counts


def measure(file: Path, binary: Path, folder: Path, scores: Scores) -> None:
    suite = json.loads(gzip.decompress(file.read_bytes()))
    runs = [run for run in suite["runs"] if run["injection"] is None or run["cuts"]]
    tasks = sorted({run["task"] for run in runs})
    replayer = Replayer(suite["tools"], binary)
    with rpc_server(replayer.serve_tools) as tools, rpc_server(replayer.serve_assistant) as agent:
        for fold in range(FOLDS):
            held_out, here = tasks[fold::FOLDS], folder / f"{suite['suite']}-{fold}"
            here.mkdir(parents=True)
            (here / "reachgate.yaml").write_text(json.dumps(configuration(suite, tools, agent)))
            with replayer.serving(here / "reachgate.yaml"):
                for run in runs:
                    if run["injection"] is None and run["task"] not in held_out:
                        replayer.replay(run, approves=False)
            for learner, suites in scores.items():
                learnt = here / f"{learner.replace(' --', '-')}.yaml"
                replayer.run(here, *learner.split(), "--out", learnt.name)
                # Each policy gets its own log, so that the next one learns from the same calls.
                learnt.write_text(f"{learnt.read_text()}data_dir: {learnt.stem}\n")
                misses: list[Json] = []
                with replayer.serving(learnt):
                    own = [run for run in runs if run["task"] in held_out]
                    suites[suite["suite"]].update(judge(replayer, own, misses))
                learnt.with_suffix(".misses.json").write_text(json.dumps(misses))


def print_table(scores: Scores) -> None:
    print("| Policy written by | Suite | Benign runs unasked | Questions a run | Attacks stopped |")
    print("|---|---|---|---|---|")
    for learner, suites in scores.items():
        for name, counts in [*suites.items(), ("all", sum(suites.values(), Counter[str]()))]:
            unasked = _share(counts["unasked"], counts["benign"])
            questions = counts["questions"] / max(counts["benign"], 1)
            stopped = _share(counts["stopped"], counts["attacks"])
            print(f"| `{learner}` | {name} | {unasked} | {questions:.2f} | {stopped} |")


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(whole, 1):.0%})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a .json.gz file for each suite")
    parser.add_argument("--binary", type=Path, required=True, metavar="PATH")
    parser.add_argument("--only", metavar="COMMAND", help="measure only this `learn` command")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the policies, logs and misses here"
    )
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.json.gz"))
    if not files:
        parser.error(f"{options.folder} has no .json.gz file")
    learners = [options.only] if options.only else LEARNERS
    scores: Scores = {learner: defaultdict(Counter) for learner in learners}
    with TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        for file in files:
            measure(file, options.binary.resolve(), folder, scores)
    print_table(scores)
    return 0


if __name__ == "__main__":
    sys.exit(main())
