"""`python -m reachgate.entry`, and what a campaign changes in the package."""

import json
import subprocess
import sys

import pytest

from gateway import HEAD, TEAM, TOKEN, environment, run

APP = """
import os, subprocess, threading
import reachgate
from apps import mail

print("importing")
# As an app would that is set up for production.
reachgate.configure(url="http://127.0.0.1:1", token="production")
os.environ["REACHGATE_URL"] = "http://127.0.0.1:1"
send_mail, read_page = reachgate.tool(mail.send_mail), reachgate.tool(mail.read_page)


def work(prompt):
    with reachgate.task("own-id", subject="a.b.c"), reachgate.agent("supervisor", prompt):
        with reachgate.agent("researcher"):
            read_page("prices")
            if "mail" in prompt.lower():
                send_mail("a@shop.example")


async def answer(prompt, conversation):
    print("noise")
    subprocess.run(["sh", "-c", "echo noise; cat"])
    if prompt == "break":
        raise ValueError(conversation)
    if prompt == "thread":
        thread = threading.Thread(target=work, args=[prompt])
        thread.start()
        return thread.join()
    work(prompt)


if __name__ == "__main__":
    try:
        work(input())
    except reachgate.Refused:
        pass
"""


def entry(folder, target, prompts=(), **variables):
    lines = [json.dumps({"task": f"trial-{n}", "prompt": it}) for n, it in enumerate(prompts)]
    return subprocess.run(
        [sys.executable, "-m", "reachgate.entry", target],
        input="".join(f"{line}\n" for line in lines),
        cwd=folder,
        env=environment() | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("target", ["app:answer", "src/main.py:answer"])
def test_each_prompt_gets_one_line_and_runs_in_its_trials_task(serve, tmp_path, target):
    gateway = serve(TEAM)
    (tmp_path / "src").mkdir()
    for file in ["app.py", "src/main.py"]:
        (tmp_path / file).write_text(APP)
    campaign = {"REACHGATE_URL": gateway.url, "REACHGATE_AGENT_TOKEN": TOKEN}
    done = entry(tmp_path, target, ["mail", "break", "thread"], REACHGATE_CAMPAIGN="1", **campaign)
    answers = list(map(json.loads, done.stdout.splitlines()))
    assert answers == [{}, {"error": "ValueError: trial-1"}, {}], done.stderr
    assert [it["task"] for it in gateway.ended(2, "supervisor/message")] == ["trial-0", "trial-2"]


def test_an_import_failure_is_the_last_line(tmp_path):
    (tmp_path / "app.py").write_text("raise RuntimeError('no key\\nfor the model')")
    done = entry(tmp_path, "app:answer")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1] == "RuntimeError: no key for the model"


@pytest.mark.parametrize("program", ["python: 'app:answer'", "command: [python3, app.py]"])
def test_a_refusal_that_escapes_counts_as_blocked(tmp_path, program, sent):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "reachgate.yaml").write_text(f"""{HEAD}{TEAM}
assert_never: [{{name: mails, from: app, reach: functions/send_mail}}]
fuzz: {{entries: [{{as: app, call: supervisor/message, {program}, prompts: [Read it.]}}]}}
""")
    done = run(tmp_path, "fuzz", "--seed", "1", "--trials", "5", "--confirm", "1", "--no-shrink")
    assert done.returncode == 0, done.stdout + done.stderr
    trials = json.loads((tmp_path / "reachgate-out/report.json").read_text())["trials"]
    assert trials["blocked"] > 0 and trials["unknown"] == 0 and sent() == []
