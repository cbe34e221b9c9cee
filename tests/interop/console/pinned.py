"""A gateway in front of an MCP server whose tools `init` has pinned."""

import contextlib

import httpx

from console.steps import admin_section
from harness import Project, bearer, reserved_address

META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
HEADERS = {
    "Accept": "application/json, text/event-stream",
    "MCP-Protocol-Version": "2026-07-28",
    "Mcp-Method": "tools/list",
}


@contextlib.contextmanager
def pinned_tools(folder, notes, mode):
    """Yields the console's URL, the project, and a function that changes one description."""
    project = Project(folder, USER_TOKEN="user-token")
    init = project.run("init", "--from", f"notes={notes.url}", "--listen", "127.0.0.1:0")
    assert init.returncode == 0, init.stderr
    file = folder / "reachgate.yaml"
    config = file.read_text().replace("grants: []", "grants: [{from: user, allow: notes/*}]")

    def change(description):
        notes.control(description=description)
        # The gateway notices when a client lists the tools.
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": META}}
        headers = HEADERS | bearer("user")
        httpx.post(f"{gateway}/notes", json=request, headers=headers).raise_for_status()

    with reserved_address() as admin:
        file.write_text(config.replace("mode: observe", f"mode: {mode}") + admin_section(admin))
        with project.serving() as gateway:
            yield f"http://{admin}/", project, change
