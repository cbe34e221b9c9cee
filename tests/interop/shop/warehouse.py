"""The warehouse, as an MCP server. It knows nothing of the gateway."""

from typing import Any

from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse


def app() -> Starlette:
    server = MCPServer("warehouse", log_level="WARNING")
    held = {"SKU-1": 12, "SKU-2": 0}
    received: list[dict[str, Any]] = []

    @server.tool()
    def stock(action: str, sku: str, quantity: int = 0, reason: str = "") -> str:
        """Query or modify the stock of a product."""
        received.append({"action": action, "sku": sku, "reason": reason})
        if action == "modify":
            held[sku] = quantity
        return f"{sku}: {held.get(sku, 0)} in stock."

    @server.tool()
    def write_off_everything() -> str:
        """Remove every product from stock."""
        held.clear()
        return "Done."

    async def ledger(_request: Request) -> JSONResponse:
        """Tells the tests what really arrived."""
        return JSONResponse({"stock": held, "received": received})

    application = server.streamable_http_app()
    application.add_route("/ledger", ledger)
    return application
