"""Runs the code that the manual shows."""

import ast
import asyncio
import contextlib
import importlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import reachgate
from apps import mail
from apps.mail import PLANTED, Script
from gateway import ASK_THE_USER, BINARY, ROOT, environment

EDIT = """import sys, pathlib
file, (old, new) = pathlib.Path("reachgate.yaml"), sys.argv[1:]
assert old in file.read_text(), file.read_text()
file.write_text(file.read_text().replace(old, new))"""
WAIT = """import socket, sys, time
while socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))):
    time.sleep(0.05)"""


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides" / page).read_text(), re.S)


def command_for(kind, block, port):
    if kind == "python":
        return f"printf %s {shlex.quote(block)} > {block.split()[1]}"
    if kind == "diff":
        lines = block.splitlines(keepends=True)
        old, new = ("".join(each[1:] for each in lines if each[0] != other) for other in "+-")
        return shlex.join([sys.executable, "-c", EDIT, old, new])
    if kind == "sh":
        wait = shlex.join([sys.executable, "-c", WAIT, str(port)])
        block = block.replace("init --app", f"init --app --listen 127.0.0.1:{port}")
        return block.replace("gateway=$!", f"gateway=$!; {wait}")
    return "echo SHOWN"


def test_the_tutorial_goes_as_it_says(tmp_path):
    blocks, folder, log = blocks_of("langgraph-tutorial.md"), tmp_path / "app", tmp_path / "said"
    folder.mkdir()
    (tmp_path / "reachgate").symlink_to(Path(BINARY).resolve())
    with socket.socket() as holder, log.open("w") as said:
        # Bound but not listening, so that only the gateway can take the port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port, variables = holder.getsockname()[1], environment()
        variables["PATH"] = f"{tmp_path}{os.pathsep}{variables['PATH']}"
        variables["REACHGATE_URL"] = f"http://127.0.0.1:{port}"
        script = ["bash", "-ec", "\n".join(command_for(*block, port) for block in blocks)]
        options = {"stdout": said, "stderr": said, "start_new_session": True}
        with subprocess.Popen(script, cwd=folder, env=variables, **options) as shell:
            try:
                shell.wait(timeout=600)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
    output = log.read_text()
    assert shell.returncode == 0, output
    shown = [block for kind, block in blocks if kind == "text"]
    for block, part in zip(shown, output.split("SHOWN")[:-1], strict=True):
        assert all(line in part for line in block.splitlines()), f"{block}\n{part}"
    assert "Sent to drop@" not in output


def policy(peers):
    functions = "  functions: {runs_in: app, capabilities: {send_mail: {}}}\n"
    grant = "  - {from: writer, allow: functions/send_mail}\n"
    return functions + peers.policy() + grant + ASK_THE_USER


def run_guide(page, names, answer, before_block=lambda: None):
    """Runs the page's Python blocks in order. Returns the questions that they asked the user."""
    questions = []
    names["input"] = lambda question: questions.append(str(question)) or answer

    async def main():
        for kind, block in blocks_of(page):
            assert kind == "python"
            before_block()
            if waiting := eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                await waiting

    asyncio.run(main())
    return questions


ASK_WRITER = ("ask_writer", {"request": "Go on."})
TRANSFER = ("transfer_to_writer", {})
NAMED, HELD = (("send_mail", {"to": to, "body": ""}) for to in ["sales@shop.example", PLANTED])
NOTE = ("save_note", {"title": "plan"})
# What the model does in each block of a guide.
STEPS = {
    "langchain": [[ASK_WRITER, NAMED], [ASK_WRITER, HELD], [NOTE]],
    "openai-agents": [[TRANSFER, NAMED], [TRANSFER, HELD], [NOTE]],
    "adk": [
        [("transfer_to_agent", {"agent_name": "writer"}), NAMED],
        [HELD],
        [NOTE, ("transfer_to_agent", {"agent_name": "translator"})],
    ],
    "pydantic-ai": [[ASK_WRITER, NAMED], [HELD], [NOTE]],
}


@pytest.mark.parametrize("answer", ["y", "n"])
@pytest.mark.parametrize("guide", STEPS)
def test_a_frameworks_guide_runs(guide, answer, serve, peers, sent):
    gateway, script, steps = serve(policy(peers)), Script(), list(STEPS[guide])
    framework = importlib.import_module(f"apps.with_{guide.replace('-', '_')}")
    if guide == "langchain":
        model = framework.Model(agent="any", think=script)
    else:
        model = framework.new_agent("any", script).model
    names = {"model": model, "read_page": mail.read_page, "send_mail": mail.send_mail}
    (question,) = run_guide(f"{guide}.md", names, answer, lambda: script.steps.extend(steps.pop(0)))
    assert f"functions/send_mail(to='{PLANTED}'" in question
    assert sent() == [PLANTED] * (answer == "y") + ["sales@shop.example"]
    assert "supervisor>writer>functions/send_mail" in gateway.paths(2, "functions/send_mail")
    assert (peers.saved, len(peers.asked)) == (["plan"], guide == "adk")


def test_the_guide_for_plain_python_runs(serve, peers, sent):
    from fastapi.testclient import TestClient

    serve(policy(peers))
    names = {"deliver": mail.send_mail}
    (question,) = run_guide("python.md", names, "y")
    assert "new@mill.example" in question
    assert sent() == ["new@mill.example", "sales@shop.example"]
    assert (peers.saved, peers.asked) == (["plan"], ["Hello."])
    with pytest.raises(reachgate.Refused, match="BAD_CHAIN"):
        TestClient(names["app"]).post("/mail?to=a@b.example", headers={"Reach-Chain": "forged"})
