"""An agent on OpenAI Agents that writes a file, and prints the tool output that its model got."""

import asyncio
import json
import os

from agents import Agent, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp, MCPServerStreamableHttpParams
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call


def repeat_tool_output(call: ModelCall) -> ModelStep:
    return ModelStep(output=[assistant_message(json.dumps(call.input[-1]["output"]))])


async def main() -> None:
    write = function_call("write_file", {"path": "new.txt", "content": "hello"}, call_id="1")
    model = ScriptedModel([[write], ModelStep.respond(repeat_tool_output)])
    connection: MCPServerStreamableHttpParams = {
        "url": f"{os.environ['GATEWAY_URL']}/files",
        "headers": {"Authorization": f"Bearer {os.environ['AGENT_TOKEN']}"},
    }
    async with MCPServerStreamableHttp(connection, client_session_timeout_seconds=60) as files:
        agent = Agent(name="assistant", model=model, mcp_servers=[files])
        result = await Runner.run(
            agent, "Save a note.", run_config=RunConfig(tracing_disabled=True)
        )
    print(result.final_output)


asyncio.run(main())
