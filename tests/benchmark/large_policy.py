"""Times `reachgate check` on random policies of 200 agents and 2,000 capabilities."""

import argparse
import json
import subprocess
import time
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

ORIGINS = [f"origin{number}" for number in range(20)]
AGENTS = [f"agent{number}" for number in range(200)]
# For each shape: an agent's grants, the share of all agents in each `onward`, and of grants with a
# condition. No share means a wildcard.
SHAPES: dict[str, tuple[int, float | None, float]] = {
    "wildcards": (10, None, 0),
    "narrow lists": (10, 0.1, 0),
    "half lists": (5, 0.5, 0),
    "wide lists": (3, 0.9, 0),
    "conditions": (5, None, 0.5),
}


def policy(dice: Random, grants: int, onward: float | None, conditions: float) -> str:
    lines = ["version: 1", "agents:"]
    lines += [f"  {name}: {{auth: {{token: {name}}}, starts_tasks: true}}" for name in ORIGINS]
    for name in AGENTS:
        lines.append(f"  {name}:\n    auth: {{token: {name}}}\n    url: http://127.0.0.1:1")
        lines.append("    protocol: jsonrpc\n    capabilities:")
        lines += [f"      do{number}: {{params: {{n: integer}}}}" for number in range(10)]
    lines.append("grants:")
    for caller in ORIGINS + AGENTS:
        for callee in dice.sample(AGENTS, grants):
            chosen = [f"{name}/*" for name in AGENTS if dice.random() < (onward or 0)]
            grant = {"from": caller, "allow": f"{callee}/*", "onward": chosen if onward else "*"}
            if dice.random() < conditions:
                grant["when"] = f"context.args.n < {dice.randrange(1000)}"
            lines.append(f"  - {json.dumps(grant)}")
    lines.append("assert_never:")
    for origin in ORIGINS:
        lines.append(f"  - {{name: {origin}, from: {origin}, reach: {dice.choice(AGENTS)}/do0}}")
    return "\n".join(lines)


def check(binary: Path, file: Path) -> tuple[float, list[str]]:
    """How long it took, and each verdict."""
    started = time.monotonic()
    said = subprocess.run([binary, "check", "--json", "-c", file], stdout=subprocess.PIPE).stdout
    return time.monotonic() - started, [each["verdict"] for each in json.loads(said)["assertions"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, metavar="PATH")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the policies here")
    options = parser.parse_args()
    print("| Shape | File | One assertion | Twenty | Verdicts on those |\n|---|---|---|---|---|")
    with TemporaryDirectory() as temporary:
        for shape, numbers in SHAPES.items():
            file = (options.keep or Path(temporary)) / f"{shape}.yaml"
            verdicts, one, twenty = Counter[str](), 0.0, 0.0
            for seed in range(3):
                text = policy(Random(seed), *numbers)
                file.write_text(text.rsplit("\n", len(ORIGINS) - 1)[0])
                one = max(one, check(options.binary, file)[0])
                file.write_text(text)
                seconds, found = check(options.binary, file)
                twenty = max(twenty, seconds)
                verdicts.update(found)
            told = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
            size = f"{file.stat().st_size / 1e6:.1f} MB"
            print(f"| {shape} | {size} | {one:.1f} s | {twenty:.1f} s | {told} |")


if __name__ == "__main__":
    main()
