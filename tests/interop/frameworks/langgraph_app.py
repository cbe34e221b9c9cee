"""A LangGraph agent behind `POST /chat`, which keeps one MCP session open for its whole life."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.interceptors import MCPToolCallRequest
from langchain_mcp_adapters.sessions import StreamableHttpConnection
from langchain_mcp_adapters.tools import load_mcp_tools
from langgraph.runtime import get_runtime
from mcp import ClientSession
from mcp.types import CallToolResult, ListRootsResult, Root
from pydantic import FileUrl

from fixtures.serving import serve
from frameworks.model import GullibleModel


@dataclass
class Context:
    chain: str


async def tools_with_chain(session: ClientSession) -> list[BaseTool]:
    """An open session's headers are fixed, so each call carries the chain in its `_meta`."""

    async def call(request: MCPToolCallRequest, handler: object) -> CallToolResult:
        meta = {"baggage": f"reach.chain={get_runtime(Context).context.chain}"}
        return await session.call_tool(request.name, request.args, meta=meta)

    return await load_mcp_tools(session, tool_interceptors=[call])


async def list_roots(_context: object) -> ListRootsResult:
    return ListRootsResult(roots=[Root(uri=FileUrl(Path(os.environ["NOTES_FOLDER"]).as_uri()))])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    files: StreamableHttpConnection = {
        "transport": "streamable_http",
        "url": f"{os.environ['GATEWAY_URL']}/files",
        "headers": {"Authorization": f"Bearer {os.environ['AGENT_TOKEN']}"},
        "session_kwargs": {"list_roots_callback": list_roots},
    }
    async with MultiServerMCPClient({"files": files}).session("files") as session:
        tools = await tools_with_chain(session)
        app.state.agent = create_agent(GullibleModel(), tools, context_schema=Context)
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/chat", operation_id="chat")
async def chat(
    message: Annotated[str, Body(embed=True)], reach_chain: Annotated[str, Header()] = ""
) -> dict[str, str]:
    question = {"messages": [HumanMessage(message)]}
    state = await app.state.agent.ainvoke(question, context=Context(reach_chain))
    return {"answer": state["messages"][-1].text}


if __name__ == "__main__":
    serve(lambda _: app, int(os.environ["PORT"]))
