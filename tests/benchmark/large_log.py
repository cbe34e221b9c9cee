"""Times the console in headless Chromium on a log of a million calls."""

import argparse
import json
import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

CALLS, CALLS_A_FILE = 1_000_000, 100_000
CONFIG = """version: 1
listen: 127.0.0.1:0
admin: {listen: "127.0.0.1:0", operators: {oncall: {token: oncall-token}}}
agents:
  ann: {auth: {token: ann-token}, starts_tasks: true}
  bank: {url: "http://127.0.0.1:1", protocol: jsonrpc, capabilities: {pay: {}}}
grants: [{from: ann, allow: bank/pay}]
"""
# Each with what is on the page once it has the answer. Only the oldest call is for `zoe`.
VISITS = {
    "The graph": ("", ".graph"),
    "The newest calls": ("calls", "tbody tr"),
    "Refused calls, one in a thousand": ("calls?decision=deny", "tbody tr"),
    "The newest task": (f"tasks/t-{CALLS - 1}", ".timeline"),
    "A search that matches only the oldest call": ("calls?subject=zoe", "tbody tr"),
    "The oldest task, by its id alone": ("tasks/t-0", ".timeline"),
}


def write_log(folder: Path) -> int:
    """Of the shape that the gateway writes. The console does not check the signatures."""
    folder.mkdir(parents=True)
    start = datetime.now(UTC) - timedelta(milliseconds=CALLS)
    for first in range(0, CALLS, CALLS_A_FILE):
        with (folder / f"{first // CALLS_A_FILE + 1:08}.jsonl").open("w") as file:
            for number in range(first, first + CALLS_A_FILE):
                moment = start + timedelta(milliseconds=number)
                common = {"time": f"{moment:%FT%T.%f}"[:-3] + "Z", "call": f"c-{number:016x}"}
                call: dict[str, object] = {
                    "task": f"t-{number}",
                    "chain": ["ann"],
                    "caller": "ann",
                    "subject": "alice" if number else "zoe",
                    "agent": "bank",
                    "capability": "bank/pay",
                    "args": {"amount": number, "note": "for the order of last week " * 10},
                    "decision": "allow" if number % 1000 else "deny",
                }
                ending = {"outcome": "succeeded", "result": "ok", "duration_ms": 1}
                for step, (kind, rest) in enumerate([("call", call), ("outcome", ending)]):
                    line = {"v": 1, "seq": 2 * number + step, "type": kind, **common, **rest}
                    print(json.dumps(line | {"mac": "0" * 64}, separators=(",", ":")), file=file)
    return sum(file.stat().st_size for file in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, metavar="PATH")
    command = [parser.parse_args().binary.resolve(), "serve"]
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        print(f"{write_log(Path(folder, '.reachgate/audit')) / 1e6:.0f} MB")
        Path(folder, "reachgate.yaml").write_text(CONFIG)
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as gateway:
            try:
                said = next(line for line in gateway.stderr or [] if "admin API" in line)
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                for name, (address, shown) in VISITS.items():
                    page = browser.new_page()
                    page.goto(f"http://{said.split()[-1]}/#/{address}")
                    page.get_by_label("Operator token").fill("oncall-token")
                    started = time.monotonic()
                    page.keyboard.press("Enter")
                    page.wait_for_function(f"() => document.querySelector('{shown}')")
                    print(f"| {name} | {time.monotonic() - started:.2f} s |")
                    page.close()
            finally:
                gateway.terminate()


if __name__ == "__main__":
    main()
