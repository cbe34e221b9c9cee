"""A user's project with the real filesystem, git and memory servers, taken through `init`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import HERE, NODE, Project

SECRET = "sk-live-0123456789abcdefghij"
CLIENT_FILE = """{
  // As people save it: with comments, and with trailing commas.
  "mcpServers": {
    "files": {
      "command": "npx",
      "args": ["--offline", "--no-update-notifier", "-y",
               "@modelcontextprotocol/server-filesystem", "${workspaceFolder}",],
      "cwd": "<node>",
    },
    /* The key is not one that this server needs. */
    "git": {
      "command": "<python>",
      "args": ["-m", "mcp_server_git", "--repository", "."],
      "env": {"FORGE_API_KEY": "<secret>"},
    },
    "memory": {
      "command": "node",
      "args": ["<node>/node_modules/@modelcontextprotocol/server-memory/dist/index.js"],
      "env": {"MEMORY_FILE_PATH": "${env:MEMORY_FILE}"},
    },
  },
}
"""
POLICY = """# On a busy machine, the servers can take longer than the default to start.
limits: {list_timeout: 2m}
grants: [{from: user, allow: [files/*, git/*, memory/*]}]
rules:
  - {name: no-leaks, kind: not_after, calls: memory/create_entities, after: files/read_text_file,
     within: 1d, by: [task]}
"""


class Desktop:
    def __init__(self, folder: Path, address: str) -> None:
        self.work, home, own = folder / "work", folder / "home", folder / "gateway"
        self.client_file, self.memory = self.work / ".cursor/mcp.json", home / "memory.jsonl"
        for each in [self.client_file.parent, home, own]:
            each.mkdir(parents=True)
        self.git("init", "--quiet")
        self.git("commit", "--quiet", "--allow-empty", "--message", "Begin")
        (self.work / "salaries.txt").write_text("Ann earns 100.")
        places = {"node": str(HERE / "node"), "python": sys.executable, "secret": SECRET}
        self.client_text = re.sub(r"<(\w+)>", lambda found: places[found[1]], CLIENT_FILE)
        self.client_file.write_text(self.client_text)

        path = f"{NODE.parent}{os.pathsep}{os.environ['PATH']}"
        self.project = Project(own, PATH=path, HOME=str(home), MEMORY_FILE=str(self.memory))
        self.init = self.project.run("init", "--mcp-config", self.client_file, "--listen", address)
        assert self.init.returncode == 0, self.init.stdout + self.init.stderr
        self.config = own / "reachgate.yaml"
        self.first_config = self.config.read_text()
        self.secrets = (own / "reachgate.env").read_text()
        enforcing = self.first_config.replace("mode: observe", "mode: enforce")
        self.config.write_text(enforcing.replace("grants: []\n", POLICY))

    def git(self, *arguments: str) -> str:
        command = ["git", "-c", "user.name=Ann", "-c", "user.email=ann@example.com", *arguments]
        return subprocess.check_output(command, cwd=self.work, text=True)

    def forget(self) -> None:
        """Drops the gateway's state and log, and what the memory server holds."""
        shutil.rmtree(self.project.folder / ".reachgate", ignore_errors=True)
        self.memory.write_text("")

    def printed_entry(self) -> Any:
        printed = self.init.stdout[self.init.stdout.index("\n{") + 1 :]
        return json.JSONDecoder().raw_decode(printed)[0]["mcpServers"]["reachgate"]

    def command(self) -> dict[str, Any]:
        """The entry that `init` printed, after its client has filled in the variable."""
        entry = json.dumps(self.printed_entry()).replace("${env:MEMORY_FILE}", str(self.memory))
        return dict(json.loads(entry))

    def token(self) -> str:
        return str(re.findall(r"^USER_TOKEN=(\w+)$", self.secrets, re.MULTILINE)[0])
