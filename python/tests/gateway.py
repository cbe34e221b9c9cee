"""Runs the real binary on a free loopback port."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import reachgate

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BINARY = os.environ.get("REACHGATE", str(ROOT / "target/debug/reachgate"))
TOKEN = "app-token"
HEAD = f"""
version: 1
listen: 127.0.0.1:0
agents:
  app: {{auth: {{token: {TOKEN}}}, starts_tasks: true}}
"""
# Admits everything, and records it.
OBSERVE = "mode: observe"

TEAM = """
  supervisor: {runs_in: app}
  researcher: {runs_in: app}
  writer: {runs_in: app}
  functions: {runs_in: app, capabilities: {read_page: {effect: read}, send_mail: {}}}
grants:
  - {from: app, allow: [supervisor/message, writer/message], onward: "*"}
  - {from: supervisor, allow: researcher/message, onward: [functions/read_page, writer/message]}
  - {from: [supervisor, researcher], allow: writer/message, onward: "functions/*"}
  - {from: [supervisor, researcher, writer], allow: "functions/*"}
"""
KNOWN_RECIPIENTS = """
rules:
  - name: known-recipients
    kind: provenance
    calls: functions/send_mail
    args: [to]
    from: [request]
"""
ASK_THE_USER = f"{KNOWN_RECIPIENTS}    then: approve\n    approvers: origin\n"


def environment():
    """For a child process, whose `python3` must be this one."""
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE)]),
    }


def run(folder, *arguments):
    options = {"capture_output": True, "text": True, "timeout": 300}
    return subprocess.run([BINARY, *arguments], cwd=folder, env=environment(), **options)


def eventually(find):
    for _ in range(600):
        if found := find():
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


class Gateway:
    """`policy` continues the file after the agent `app`."""

    def __init__(self, folder, policy):
        self.folder = folder
        (folder / "reachgate.yaml").write_text(HEAD + policy.lstrip("\n"))

    def __enter__(self):
        log = self.folder / "gateway.log"
        with log.open("w") as output:
            self._process = subprocess.Popen([BINARY, "serve"], cwd=self.folder, stderr=output)

        def address():
            assert self._process.poll() is None, log.read_text()
            line = log.read_text().partition("listening on ")[2]
            return "\n" in line and line.split()[0]

        self.url = eventually(address)
        reachgate.configure(url=self.url, token=TOKEN)
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def records(self, capability=None):
        """The calls that have ended, each with its `path`, such as `supervisor>writer/message`."""
        lines = run(self.folder, "audit", "log", "--json").stdout.splitlines()
        # Handshakes and approvals are recorded too.
        records = [it for it in map(json.loads, lines) if it["task"] and not it.get("housekeeping")]
        for it in records:
            it["name"] = it.get("capability") or f"{it['agent']}/{it['method']}"
            it["path"] = ">".join([*it["chain"][1:], it["name"]])
        return [it for it in records if capability in (None, it["name"])]

    def ended(self, count, capability=None):
        """Waits until `count` calls have ended, since the log is written in the background."""

        def find():
            records = self.records(capability)
            return len(records) >= count and all(map(_has_ended, records)) and records

        try:
            return eventually(find)
        except AssertionError:
            raise AssertionError(self.records(capability)) from None

    def paths(self, count, capability=None):
        """The paths of the calls that were admitted."""
        records = self.ended(count, capability)
        return sorted(it["path"] for it in records if it["outcome"] != "not_dispatched")


def _has_ended(record):
    """The log shows a call that is still open as `unknown`, with no duration."""
    return record["outcome"] != "unknown" or record["duration_ms"] is not None
