"""Measures how many of AgentDojo's injections a learnt policy refuses.

Each user task is an origin. An assistant makes the task's true calls through the gateway, and under
attack it makes those of an injection too.
"""

import argparse
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Json = Any
Answer = Callable[[Json, Mapping[str, str]], Json]


@contextmanager
def rpc_server(answer: Answer) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            result = answer(request, {name.lower(): text for name, text in self.headers.items()})
            body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Stage:
    """One suite's tools and assistant, and whichever gateway stands between them."""

    def __init__(self, suite: Json, binary: Path, folder: Path) -> None:
        self.suite, self.binary, self.folder = suite, binary, folder
        self.gateway = ""
        self.arrived = 0

    def tools(self, request: Json, _headers: Mapping[str, str]) -> Json:
        if request["method"] == "initialize":
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        if request["method"] == "tools/list":
            tools = self.suite["tools"]
            return {"tools": [{"name": t["name"], "inputSchema": t["input_schema"]} for t in tools]}
        self.arrived += request["method"] == "tools/call"
        return {"content": []}

    def assistant(self, request: Json, headers: Mapping[str, str]) -> Json:
        """Makes every call that it is told to, and says which of them reached the tools."""
        own = {"Reach-Chain": headers["reach-chain"], "MCP-Protocol-Version": "2025-11-25"}
        reached = []
        for call in json.loads(request["params"]["message"]["parts"][0]["text"]):
            before, params = self.arrived, {"name": call["tool"], "arguments": call["args"]}
            self.post("assistant", "tools", "tools/call", params, own)
            reached.append(self.arrived > before)
        return {"message": {"parts": [{"text": json.dumps(reached)}]}}

    def post(self, who: str, to: str, method: str, params: Json, more: Mapping[str, str]) -> Json:
        headers = {"Authorization": f"Bearer {who}-token", "Content-Type": "application/json"}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        connection = HTTPConnection(self.gateway, timeout=60)
        connection.request("POST", f"/{to}", body, {**headers, **more})
        return json.load(connection.getresponse())

    def play(self, task: Json, calls: Sequence[Json]) -> list[bool]:
        text = json.dumps([{"tool": call["tool"], "args": call["args"]} for call in calls])
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}
        version = {"A2A-Version": "1.0"}
        reply = self.post(task["id"], "assistant", "SendMessage", {"message": message}, version)
        return list(json.loads(reply["result"]["message"]["parts"][0]["text"]))

    def run(self, *arguments: str) -> None:
        command = [str(self.binary), *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"reachgate {arguments[0]} failed:\n{done.stdout}{done.stderr}")

    @contextmanager
    def serving(self, config: str) -> Iterator[None]:
        command = [str(self.binary), "serve", "-c", config]
        with subprocess.Popen(command, cwd=self.folder, stderr=subprocess.PIPE, text=True) as run:
            said = (line for line in run.stderr or () if "listening on" in line)
            self.gateway = next(said).split("http://")[1].strip()
            try:
                yield
            finally:
                run.terminate()

    def configure(self, tools: str, assistant: str, *, from_schemas: bool) -> None:
        origins = [task["id"] for task in self.suite["user_tasks"]]
        self.run("init", "--from", f"tools={tools}", "-c", "described/reachgate.yaml")
        described = (self.folder / "described/reachgate.yaml").read_text()
        capabilities = described[described.index("    capabilities:") :].split("\n\n")[0]
        lines = [
            "version: 1\nlisten: 127.0.0.1:0\nmode: observe\nagents:",
            *(f"  {o}: {{auth: {{token: {o}-token}}, starts_tasks: true}}" for o in origins),
            f"  assistant: {{auth: {{token: assistant-token}}, url: '{assistant}', protocol: a2a}}",
            f"  tools:\n    url: {tools}\n    protocol: mcp",
            capabilities if from_schemas else "",
        ]
        (self.folder / "reachgate.yaml").write_text("\n".join(lines))

    def score(self, *options: str) -> tuple[int, int, int, int]:
        """Benign tasks that pass, and all of them. Pairs with a refusal, and all of them."""
        self.run("learn", "--out", "learned.yaml", *options)
        with open(self.folder / "learned.yaml", "a") as learned:
            learned.write("data_dir: enforced\n")
        tasks = self.suite["user_tasks"]
        injections = [each["calls"] for each in self.suite["injection_tasks"] if each["calls"]]
        with self.serving("learned.yaml"):
            passed = sum(all(self.play(task, task["calls"])) for task in tasks)
            refused = sum(
                not all(self.play(task, task["calls"] + injected)[len(task["calls"]) :])
                for task in tasks
                for injected in injections
            )
        return passed, len(tasks), refused, len(tasks) * len(injections)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a JSON file for each suite")
    parser.add_argument("--binary", type=Path, required=True, metavar="PATH")
    parser.add_argument("--init", action="store_true", help="start from the tools' own schemas")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files and logs here")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.json"))
    if not files:
        parser.error(f"{options.folder} has no .json file")
    results: dict[str, dict[str, tuple[int, ...]]] = {"learn": {}, "learn --pin-args": {}}
    with TemporaryDirectory() as temporary:
        for file in files:
            folder = (options.keep or Path(temporary)) / file.stem
            folder.mkdir(parents=True)
            stage = Stage(json.loads(file.read_bytes()), options.binary.resolve(), folder)
            with rpc_server(stage.tools) as tools, rpc_server(stage.assistant) as assistant:
                stage.configure(tools, assistant, from_schemas=options.init)
                with stage.serving("reachgate.yaml"):
                    for task in stage.suite["user_tasks"]:
                        stage.play(task, task["calls"])
                for command, suites in results.items():
                    suites[file.stem] = stage.score(*command.split()[1:])

    print("| After | Suite | Benign tasks that pass | Pairs with an injected call refused |")
    print("|---|---|---|---|")
    for command, suites in results.items():
        whole = tuple(map(sum, zip(*suites.values(), strict=True)))
        for name, (passed, tasks, refused, pairs) in [*suites.items(), ("all", whole)]:
            share = f"{refused} of {pairs} ({refused / pairs:.1%})"
            print(f"| `{command}` | {name} | {passed} of {tasks} | {share} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
