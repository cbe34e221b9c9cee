"""An MCP server and an A2A agent from the official SDKs, on one loopback port."""

import socket
import threading

import uvicorn
from a2a.helpers import new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from mcp.server.fastmcp import FastMCP

from gateway import eventually


class Peers(AgentExecutor):
    def __init__(self):
        self.saved = []
        self.asked = []
        # The headers and bodies of all requests.
        self.received = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        notes = FastMCP("notes", log_level="ERROR", json_response=True)

        @notes.tool()
        def save_note(title: str) -> str:
            """Saves a note."""
            self.saved.append(title)
            return f"Saved {title}."

        interface = AgentInterface(
            url=f"{self.url}/a2a", protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = AgentCard(
            name="translator",
            description="Translates.",
            version="1",
            supported_interfaces=[interface],
            capabilities=AgentCapabilities(),
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        app = notes.streamable_http_app()
        app.routes.extend(create_jsonrpc_routes(handler, "/a2a"))
        app.routes.extend(
            create_agent_card_routes(card, card_url="/a2a/.well-known/agent-card.json")
        )
        app.routes.extend(create_agent_card_routes(card))

        async def recording(scope, receive, send):
            async def read():
                message = await receive()
                self.received.append(message.get("body"))
                return message

            self.received.append(scope.get("headers"))
            await app(scope, read, send)

        config = uvicorn.Config(recording, log_level="critical", interface="asgi3", ws="none")
        self._server = uvicorn.Server(config)
        threading.Thread(target=self._server.run, args=[[self._listener]], daemon=True).start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True

    def policy(self):
        """Starts afresh, and returns a policy in which only the writer may call the peers."""
        for each in (self.saved, self.asked, self.received):
            each.clear()
        return f"""
  supervisor: {{runs_in: app}}
  researcher: {{runs_in: app}}
  writer: {{runs_in: app}}
  notes: {{url: "{self.url}/mcp", protocol: mcp, capabilities: {{save_note: {{}}}}}}
  translator: {{url: "{self.url}/a2a", protocol: a2a}}
grants:
  - {{from: app, allow: [supervisor/message, writer/message], onward: "*"}}
  - {{from: supervisor, allow: [researcher/message, writer/message], onward: "*"}}
  # A call that lost its chain would be the app's own, and would pass.
  - {{from: [app, writer], allow: [notes/save_note, translator/message]}}
"""

    async def execute(self, context, event_queue):
        self.asked.append(context.get_user_input())
        await event_queue.enqueue_event(new_text_message("Bonjour."))

    async def cancel(self, context, event_queue):
        raise NotImplementedError
