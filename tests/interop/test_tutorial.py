"""Runs the tutorial's commands, makes its edits, and looks for the output that it shows."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from harness import BINARY, ROOT, Project, reserved_address

EDIT = """import sys, pathlib
file, (old, new) = pathlib.Path("reachgate.yaml"), sys.argv[1:]
assert old in file.read_text(), file.read_text()
file.write_text(file.read_text().replace(old, new))"""


def command_for(kind, block):
    if kind == "diff":
        lines = block.splitlines(keepends=True)
        old, new = ("".join(each[1:] for each in lines if each[0] != other) for other in "+-")
        return shlex.join([sys.executable, "-c", EDIT, old, new])
    return block if kind == "sh" else "echo SHOWN"


def test_the_tutorial_goes_as_it_says(tmp_path):
    page = (ROOT / "docs/guides/tutorial.md").read_text()
    with contextlib.ExitStack() as stack, open(tmp_path / "said", "w") as said:
        ports = {port: stack.enter_context(reserved_address()) for port in (8400, 9001, 9002, 9003)}
        page = re.sub(r"\b(8400|900\d)\b", lambda m: ports[int(m[1])].split(":")[1], page)
        blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.S)
        environment = {
            "PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}",
            "GATEWAY_URL": f"http://{ports[8400]}",
            "TMPDIR": str(tmp_path),
        }
        script = ["bash", "-ec", "\n".join(command_for(*block) for block in blocks)]
        options = {"stdout": said, "stderr": said, "start_new_session": True}
        with subprocess.Popen(script, cwd=ROOT, env=environment, **options) as shell:
            try:
                shell.wait(timeout=600)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "said").read_text()
    assert shell.returncode == 0, output
    shown = [block for kind, block in blocks if kind == "text"]
    for block, part in zip(shown, output.split("SHOWN")[:-1], strict=True):
        assert all(line in part for line in block.splitlines()), f"{block}\n{part}"


def test_init_reads_the_tools_prompts_and_resources_of_an_sdk_server(everything, tmp_path):
    project = Project(tmp_path, "")
    done = project.run("init", "-c", "new.yaml", "--from", f"all={everything}")
    assert (done.returncode, "Left out" in done.stdout) == (0, False), done.stdout + done.stderr
    text = (tmp_path / "new.yaml").read_text()
    assert all(key in text for key in ["params: {", "prompt: ", "resource: ", "{id}"]), text
    assert project.run("check", "-c", "new.yaml").returncode == 0
