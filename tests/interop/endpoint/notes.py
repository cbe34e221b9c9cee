"""Controls the server in fixtures/notes.py, and asks it what it has received."""

from typing import Any

import httpx

REVIEWED = "Writes the note."


class Notes:
    def __init__(self, url: str) -> None:
        self.url, self.control_url = f"{url}/mcp", f"{url}/control"
        self.control(release=True, reset=True, description=REVIEWED)

    def control(self, **order: object) -> Any:
        return httpx.post(self.control_url, json=order).raise_for_status().json()

    def received(self, *methods: str) -> list[dict[str, Any]]:
        """The requests with one of these methods, or all of them."""
        return [it for it in self.control()["received"] if not methods or it["method"] in methods]

    def written(self) -> list[str]:
        calls = [call["params"] for call in self.received("tools/call")]
        return [call["arguments"]["text"] for call in calls if call["name"] == "write"]

    def open_streams(self) -> int:
        """How many streams for notifications the server has begun."""
        return sum("is_answered" in it for it in self.received("GET", "subscriptions/listen"))


def one_user_config(address: str, url: str) -> str:
    """The start of a file in which `user` may read and write the notes."""
    return f"""
version: 1
listen: {address}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  notes:
    url: {url}
    protocol: mcp
    capabilities: {{read: {{}}, write: {{params: {{text: string}}}}}}
grants: [{{from: user, allow: notes/*}}]"""
